"""Walks a network forward and back, and collects each layer's steps. Nothing is computed."""

from collections import defaultdict
from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Step, Tensor
from minnet.nets.blocks import Blocks
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form, Table
from minnet.nets.network import Network
from minnet.nets.plain import Plain
from minnet.nets.sites import INPUT, Site

NO_TUNING = Table(chains={}, layers={})


class Graph(Builder):
    """Call `forward`, add a loss, call `backward`, and take the steps with `finish`.

    `weights` and `gradient` are flat vectors for the whole net. With no gradient, it predicts.
    With no `tuning`, it is the reference: the layers as they are written, with every output kept.
    """

    def __init__(
        self,
        network: Network,
        xp: Backend,
        weights: Tensor,
        gradient: Tensor | None,
        tables: dict[str, Tensor],
        samples: int,
        tuning: Table | None,
    ) -> None:
        super().__init__(network, xp, tables, samples, gradient is not None, tuning is None)
        self.tuning = tuning or NO_TUNING
        self.nodes: list[Node] = []  # one for each site
        for site in network.sites:
            self.nodes.append(self._node(site, weights, gradient))
        self.values: dict[int, Tensor] = {}  # by the index of the site that makes each
        self.forms: dict[Node, Form] = {}  # in the order that they run

    def _node(self, site: Site, weights: Tensor, gradient: Tensor | None) -> Node:
        """Give a layer its views of the flat vectors."""
        own, gradients = {}, {}
        for name, slot in site.slots.items():
            own[name] = weights.view(slot.parameter.shape, slot.start)
            if gradient and not site.frozen:
                start = self.network.start_in_gradient(slot)
                gradients[name] = gradient.view(slot.parameter.shape, start)
        needs_dy = bool(gradients) or any(map(self._needs_gradient, site.inputs))
        undone = self.nodes[site.undone.index] if site.undone else None
        node = Node(
            site, site.inputs, site.index, site.output_shape, own, gradients, needs_dy, undone
        )
        for name in site.layer.tied:
            node.tied_to = first = self.nodes[0]
            own[name] = first.weights[name]
            if first.gradients:  # its share is summed apart, and added in the end
                gradients[name] = self.once(f"{site.name}.d{name}", own[name].shape)
        return node

    def _needs_gradient(self, value: int) -> bool:
        return value != INPUT and self.nodes[value].needs_dy

    def _is_shared(self, value: int) -> bool:
        return value != INPUT and len(self.network.sites[value].readers) > 1

    def finish(self) -> list[Step]:
        """Hand the steps over. They point back here, and would otherwise wait for the collector."""
        steps, self.steps, self.forms = self.steps, [], {}
        return steps

    # Forward

    def forward(self, x: Tensor, scale: float, layers: int | None = None) -> Tensor:
        """Through the first `layers` layers. Integer images are first multiplied by `scale`."""
        as_it_is = x.dtype == self.dtype or self.nodes[0].site.layer.takes_tokens
        self.values[INPUT] = x if as_it_is else self._to_float(x, scale)
        self.banded = bool(x.band_rows)
        for node in self._chained(self.nodes[:layers]):
            self._name_tensors(node)
            choose = self.tuning.layers.get(type(node.site.layer), Plain)
            self.forms[node] = choose(self, node) or Plain(self, node)  # a tuned one may decline
            if not node.applied:
                self.forms[node].forward()
            self.values[node.output] = node.y
        return node.y

    def _chained(self, nodes: list[Node]) -> list[Node]:
        """The nodes that are left when the backend has joined or swapped neighbours."""
        for kinds, rewrite in self.tuning.chains.items():
            done = nodes[:1]
            for node in nodes[1:]:
                last = done[-1]
                adjacent = last.output in node.inputs and not self._is_shared(last.output)
                pair = type(last.site.layer), type(node.site.layer)
                if adjacent and pair == kinds and (replacing := rewrite(self, last, node)):
                    done[-1:] = replacing
                else:
                    done.append(node)
            nodes = done
        return nodes

    def _name_tensors(self, node: Node) -> None:
        inputs = [self.values[value] for value in node.inputs]
        rows = int(inputs[0].band_rows * node.site.row_scale)
        # A layer that needs whole samples reads a view, since a view is never in bands.
        node.x, *other = (x.view(x.shape) if x.band_rows and not rows else x for x in inputs)
        node.other = other[0] if other else None
        node.y = node.x.like(f"{node.name}.out", "activations", self.dtype, node.output_shape)
        node.y.band_rows = rows if len(node.output_shape) == 3 else 0
        node.y = node.x if node.applied else node.y

    def _to_float(self, pixels: Tensor, scale: float) -> Tensor:
        values = pixels.like("input.scaled", "activations", self.dtype)
        blocks = Blocks(self, partial(_scale, scale=scale), pixels, {"x": pixels}, {"y": values})
        blocks.add("scale input", cheap=True)
        return values

    # Backward

    def backward(self, dy: Tensor) -> None:
        """From the gradient of the net's output, back to the first layers that learn."""
        self.going_back = True
        shares: dict[int, list[Tensor]] = defaultdict(list)  # of a value's gradient, by its readers
        shares[next(reversed(self.forms)).output].append(dy)
        for node, form in reversed(self.forms.items()):
            if not node.needs_dy:
                continue
            node.dy = self._total(node, shares.pop(node.output))
            node.dx = self._new_gradient(node, node.inputs[0], node.x, "dx")
            if node.other:
                node.dother = self._new_gradient(node, node.inputs[1], node.other, "dother")
            form.backward()
            for value, share in zip(node.inputs, (node.dx, node.dother), strict=False):
                if share:
                    shares[value].append(share)
        self._add_tied_gradients()
        self.going_back = False

    def _add_tied_gradients(self) -> None:
        for node in self.nodes:
            for name in node.gradients.keys() & node.site.layer.tied:
                total, share = node.tied_to.gradients[name], node.gradients[name]
                reads = {"one": total, "other": share}
                self.add(
                    node,
                    lambda xp, job, **arrays: _add(xp, **arrays),
                    "tie",
                    reads=reads,
                    writes={"out": total},
                )

    def _new_gradient(self, node: Node, value: int, x: Tensor, name: str) -> Tensor | None:
        """It is named after x, unless it is only one reader's share of x's gradient."""
        if not self._needs_gradient(value):
            return None
        return self.gradient_of(
            x, f"{node.name}.{name}" if self._is_shared(value) else node.applied
        )

    def _total(self, node: Node, shares: list[Tensor]) -> Tensor:
        """An output that several layers read gets the sum of their gradients."""
        # A reader that needs whole samples wrote a view, whose root is in the bands of y.
        total, *others = (share.root if node.y.band_rows else share for share in shares)
        for number, share in enumerate(others, 1):
            name = f"{node.name}.dsum" + (str(number) if number > 1 else "")
            before, total = total, self.gradient_of(node.y, name)
            blocks = Blocks(self, _add, node.y, {"one": before, "other": share}, {"out": total})
            blocks.add(node, "branches")
        return total


def _scale(xp: Backend, x: Array, y: Array, scale: float) -> None:
    xp.copyto(y, x)
    xp.multiply(y, scale, out=y)


def _add(xp: Backend, one: Array, other: Array, out: Array) -> None:
    xp.add(one, other, out=out)
