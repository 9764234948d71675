"""The steps of a layer as it is written: one for each of its methods. See `Layer`."""

from math import prod
from typing import Any
from zlib import crc32

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed
from minnet.nets import draws
from minnet.nets.blocks import Block, Blocks, OverlappingBlocks, typed
from minnet.nets.builder import EXACT, Builder, Form, Node, given
from minnet.nets.methods import Method
from minnet.shapes import ceil_div

Named = dict[str, Tensor]


class Plain(Form):
    """`layer` is the node's own, or another that computes the same more quickly."""

    def __init__(self, graph: Builder, node: Node, layer: Layer | None = None) -> None:
        super().__init__(graph, node)
        self.layer = layer or node.site.layer
        self.known = given({"x": node.x, "other": node.other}) | node.weights  # to every method
        if node.undone:
            self.known |= {name: node.undone.saved[name] for name in self.layer.undoes or ()}
        self.known |= self._constants()
        self.like_y = {"y", "dy", *self.layer.saves(node.x.shape)}  # these have the rows of y
        # A layer that looks at neighbouring rows gets whole images, unless they are large.
        large = node.x.band_rows or max(node.x.size, node.y.size) > graph.block
        self.by_rows = bool(node.site.row_scale) and (large or not self.layer.reach)

    def forward(self) -> None:
        graph, node, layer = self.graph, self.node, self.layer
        learning = graph.training and not node.site.frozen
        sums = self._once(layer.batch_sums(node.x.shape), EXACT) if learning else {}
        if sums:
            self._add(Method(layer, "add_up"), "sum", self.known, {}, sums)
            self.known |= sums
        if values := self._once(layer.batch_values(node.x.shape), graph.dtype):
            self._add_prepare(values, cheap=not sums)
            self.known |= values
        method = Method(layer, "forward")
        for name, array in layer.saves(node.x.shape).items():
            if node.needs_dy or node.site.is_undone or method.requires(name):
                node.saved[name] = self._saved(name, typed(array, graph.dtype))
        caches = self._caches(method) if graph.context else {}
        self._add(method, "", self.known, {"y": node.y} | node.saved | caches, {}, layer.cheap)

    def backward(self) -> None:
        graph, node, layer = self.graph, self.node, self.layer
        if layer.overrides("forward") and not layer.overrides("backward"):
            self._refuse_inherited_backward()
        reads = self.known | node.saved | {"y": node.y, "dy": node.dy}
        writes = given({"dx": node.dx, "dother": node.dother})
        sums = {f"d{name}": t for name, t in node.gradients.items() if self._trained(name)}
        if hasattr(layer, "add_up_gradients"):
            if not node.site.frozen:
                reads |= self._add_up_gradients(reads, sums)
            sums = {}
        method = Method(layer, "backward")
        if self._margin(method) and sums:
            # A sum counts the rows of dy, and dx has its own. So each is a step.
            self._add(method, "weight", reads, {}, sums)
            sums = {}
        if writes or sums:
            for name, like in self._unwanted(method, reads | writes).items():
                if like.per_sample:
                    writes[name] = graph.gradient_of(like, f"{node.name}.unused {name}")
            self._add(method, "", reads, writes, sums)

    def _add_prepare(self, values: Named, cheap: bool) -> None:
        node, method, facts = self.node, Method(self.layer, "prepare"), ("samples", "shape")
        # The batch's statistics go where a gradient would, for the update to find.
        new = {f"new_{name}": t for name, t in node.gradients.items() if not self._trained(name)}
        known = {name: tensor for name, tensor in self.known.items() if not tensor.per_sample}
        taken = method.takes(known, values | new, facts)
        self.graph.add(
            node,
            method.as_kernel(taken.intersection(facts), node.x.shape),
            "statistics",
            reads={name: tensor for name, tensor in known.items() if name in taken},
            writes=values | new,
            cheap=cheap,
            replay=not self.layer.written_by_user,
        )

    def _add_up_gradients(self, reads: Named, gradients: Named) -> Named:
        """`backward` reads these sums whole, so they are tensors of their own, and then copied."""
        graph, node, method = self.graph, self.node, Method(self.layer, "add_up_gradients")
        shapes = {f"d{name}": t.shape for name, t in self.known.items() if not t.per_sample}
        wanted = {*gradients, *method.arguments}
        sums = self._once({name: shapes[name] for name in shapes if name in wanted}, EXACT)
        self._add(method, "sum", reads, {}, sums)
        for name, gradient in gradients.items():
            graph.add(node, _copy, name, reads={"source": sums[name]}, writes={"out": gradient})
        return sums

    # A step for one method

    def _add(
        self,
        method: Method,
        part: str,
        reads: Named,
        writes: Named,
        sums: Named,
        cheap: bool = False,
    ) -> None:
        """It calls the method on one block after another, with those arrays that it takes."""
        node, layer = self.node, self.layer
        working, unwanted = (
            layer.scratch(node.x.shape),
            self._unwanted(method, reads | writes | sums),
        )
        on_offer = [name for name in self._facts() if name not in reads and name not in working]
        taken = method.takes(reads, writes | sums | unwanted, (*working, *on_offer))
        reads = {name: tensor for name, tensor in reads.items() if name in taken}
        facts, margin = taken.intersection(on_offer), self._margin(method)
        kernel = method.as_kernel(facts, node.x.shape)

        def scratch(shape: Shape) -> Arrays:
            arrays = {name: one for name, one in layer.scratch(shape).items() if name in taken}
            return arrays | draws.scratch(shape) if "random" in facts else arrays

        def on_block(xp: Backend, block: Block, /, **arrays: Array) -> None:
            if "random" in facts:
                draws.fill(xp, arrays, *self._place_of(block, margin))
            kernel(xp, block.job, **arrays)

        kind = OverlappingBlocks if margin else Blocks
        cuts = self._cuts(reads | writes, unwanted, margin, bool(sums))
        blocks = kind(self.graph, on_block, node.x, reads, writes, sums, scratch, **cuts)
        if "random" in facts:
            longest = max(prod(blocks.largest_shape()), min(blocks.samples, self.graph.samples))
            blocks.reads = reads | draws.tables(self.graph, node, longest)
        # Each matrix of weights is taken to multiply every position of the output.
        matrices = sum(t.size for t in node.weights.values() if len(t.shape) > 1)
        products = 2 * matrices * prod(node.y.shape[:-1]) * (bool(writes) + bool(sums))
        if layer.written_by_user:  # it is checked one whole call at a time, and may print or count
            blocks.add(node, part, products, cheap=cheap, replay=False, blocks=None)
        else:
            blocks.add(node, part, products, cheap=cheap, replay="start" not in facts)

    def _facts(self) -> list[str]:
        """What a method may ask for beside its tensors and scratch."""
        facts = ["samples", "shape"]
        if self.graph.training:
            facts.append("random")
        if self.graph.context:
            facts.append("start")
        return facts

    def _unwanted(self, method: Method, has: Named) -> Named:
        """Gradients that `backward` must be given though none needs them, and what each is of."""
        if method.name != "backward":
            return {}
        of = self.node.weights | given({"x": self.node.x, "other": self.node.other})
        insisted = {
            f"d{name}": tensor for name, tensor in of.items() if method.requires(f"d{name}")
        }
        return {name: tensor for name, tensor in insisted.items() if name not in has}

    def _cuts(self, tensors: Named, unwanted: Named, margin: int, sums: bool) -> dict[str, Any]:
        """The settings of `Blocks`. For every `x_rows` rows of x, a block has `y_rows` of y."""
        y_rows, x_rows = self.node.site.row_scale.as_integer_ratio()
        images = [name for name, t in tensors.items() if t.per_sample and len(t.shape) > 1]
        if images and self.like_y.isdisjoint(images):
            x_rows = 1  # the method sees only x, so the stride does not matter
        scales = {name: y_rows if name in self.like_y else x_rows for name in images}
        cuts = {
            "scales": scales if self.by_rows else {},
            "x_scale": x_rows if "x" in images else self.node.site.row_scale.denominator,
            "discarded": unwanted,
            "tell_block": True,
        }
        if not margin:
            return cuts
        return cuts | {
            "margin": margin,
            "output_shape": self.layer.output_shape,
            "like_y": frozenset(self.like_y),
            "counted": frozenset({"dy"} if sums else ()),
        }

    def _margin(self, method: Method) -> int:
        """A row of dx depends on the rows of y within `reach`, and so on x within twice that."""
        if not self.by_rows or method.name == "add_up":
            return 0
        rows = (self.layer.reach or 0) * (1 if method.name == "forward" else 2)
        return ceil_div(rows, self.node.site.row_scale.denominator)

    def _place_of(self, block: Block, margin: int) -> tuple[int, int]:
        """Where a block of x begins: its sample in the batch, and its element in that sample."""
        job, node = block.job, self.node
        top = max(0, (job.band.top if job.band else 0) + block.top - margin)
        element = top * node.site.row_scale.denominator * prod(node.x.shape[1:])
        return job.position + block.samples.start, element

    def _refuse_inherited_backward(self) -> None:
        base = self.layer.built_in_base
        if hasattr(base, "backward"):
            raise UsageError(
                f"{type(self.layer).__name__} overrides forward, so {base.__name__}'s gradient no "
                "longer suits it. Give it a backward too."
            )

    # Its tensors

    def _trained(self, name: str) -> bool:
        return name in self.layer.tied or self.node.site.slots[name].parameter.trained

    def _constants(self) -> Named:
        """Images of several sizes share one arena, so each table is named for its values too."""
        tables = {}
        for name, array in self.layer.constants(self.node.x.shape).items():
            title = f"{self.node.name}.{name} {array.shape} {crc32(array.tobytes()):08x}"
            dtype = None if array.dtype.kind == "f" else array.dtype
            tables[name] = self.graph.table(title, array.view, dtype)
        return tables

    def _caches(self, forward: Method) -> Named:
        graph, node, caches = self.graph, self.node, {}
        if self.layer.reach != 0 and "start" not in forward.arguments:
            raise UsageError(
                f"{forward.title} cannot go on from one token to the next. If it treats "
                "each alone, give its class reach = 0; otherwise see Layer.caches."
            )
        for name, shape in self.layer.caches((graph.context, *node.x.shape[1:])).items():
            cache = Tensor(f"{node.name}.{name}", shape, graph.dtype, "activations", resident=True)
            caches[name] = graph.tables.setdefault(cache.name, cache)
        return caches

    def _once(self, arrays: Arrays, dtype: np.dtype[Any]) -> Named:
        """Tensors that the whole batch shares."""
        tensors = {}
        for name, array in arrays.items():
            one = typed(array, dtype)
            tensors[name] = self.graph.once(f"{self.node.name}.{name}", one.shape, one.dtype)
        return tensors

    def _saved(self, name: str, array: Typed) -> Tensor:
        y = self.node.y
        if self.node.site.row_scale and (len(array.shape) < 2 or array.shape[0] != y.shape[0]):
            raise UsageError(
                f"{type(self.layer).__name__}.saves gives {name} the shape {array.shape}, but a "
                f"layer with a reach must save a row for each of the {y.shape[0]} in its output"
            )
        kind = "activations" if np.dtype(array.dtype).kind == "f" else "indices"
        return y.like(f"{self.node.name}.{name}", kind, array.dtype, array.shape)


def _copy(xp: Backend, job: Job, source: Array, out: Array) -> None:
    xp.copyto(out, source)
