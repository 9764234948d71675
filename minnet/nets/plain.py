"""The steps of a layer as it is written: one for each of its methods. See `Layer`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed
from minnet.nets import draws
from minnet.nets.blocks import Block, Blocks, OverlappingBlocks, typed
from minnet.nets.builder import EXACT, Builder, Form, Node, given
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
        for name, array in self.layer.constants(node.x.shape).items():
            dtype, title = None if array.dtype.kind == "f" else array.dtype, f"{node.name}.{name}"
            self.known[name] = graph.table(f"{title} {array.shape}", array.view, dtype)
        self.like_y = {"y", "dy", *self.layer.saves(node.x.shape)}
        # A layer that looks at neighbouring rows gets whole images, unless they are large.
        large = node.x.band_rows or max(node.x.size, node.y.size) > graph.block
        self.by_rows = bool(node.site.row_scale) and (large or not self.layer.reach)

    def forward(self) -> None:
        graph, node, layer, shape = self.graph, self.node, self.layer, self.node.x.shape
        learning = graph.training and not node.site.frozen
        if sums := self._once(layer.batch_sums(shape) if learning else {}, EXACT):
            self._add("add_up", "sum", self.known, {}, sums)
            self.known |= sums
        if values := self._once(layer.batch_values(shape), graph.dtype):
            # The batch's statistics go where a gradient would, for the update to find.
            new = {
                f"new_{name}": t for name, t in node.gradients.items() if not self._trained(name)
            }
            self._add_prepare(values | new, cheap=not sums)
            self.known |= values
        for name, array in layer.saves(shape).items():
            if node.needs_dy or node.site.is_undone or self._requires("forward", name):
                node.saved[name] = self._saved(name, typed(array, graph.dtype))
        writes = {"y": node.y} | node.saved | (self._caches() if graph.context else {})
        self._add("forward", "", self.known, writes, {}, cheap=layer.cheap)

    def backward(self) -> None:
        graph, node, layer = self.graph, self.node, self.layer
        if layer.overrides("forward") and not layer.overrides("backward"):
            self._refuse_inherited_backward()
        reads = self.known | node.saved | {"y": node.y, "dy": node.dy}
        sums = {f"d{name}": t for name, t in node.gradients.items() if self._trained(name)}
        if hasattr(layer, "add_up_gradients"):
            reads |= {} if node.site.frozen else self._add_up_gradients(reads, sums)
            sums = {}
        writes = given({"dx": node.dx, "dother": node.dother})
        if self._margin("backward") and sums:
            # A sum counts the rows of dy, and dx has its own. So each is a step.
            self._add("backward", "weight", reads, {}, sums)
            sums = {}
        if writes or sums:
            for name, like in given({"dx": node.x, "dother": node.other}).items():
                if name not in writes and self._requires("backward", name):
                    writes[name] = graph.gradient_of(like, f"{node.name}.unused {name}")
            self._add("backward", "", reads, writes, sums)

    def _add_up_gradients(self, reads: Named, gradients: Named) -> Named:
        """`backward` reads these sums whole, so they are tensors of their own, and then copied."""
        graph, node, taken = self.graph, self.node, self._arguments("add_up_gradients")
        shapes = {f"d{name}": t.shape for name, t in self.known.items() if not t.per_sample}
        sums = self._once({n: s for n, s in shapes.items() if n in gradients or n in taken}, EXACT)
        self._add("add_up_gradients", "sum", reads, {}, sums)
        for name, gradient in gradients.items():
            graph.add(node, _copy, name, reads={"source": sums[name]}, writes={"out": gradient})
        return sums

    def _add_prepare(self, writes: Named, cheap: bool) -> None:
        known = {name: tensor for name, tensor in self.known.items() if not tensor.per_sample}
        taken = self._taken("prepare", known, writes, ("samples", "shape"))
        method = self._method("prepare", taken)

        def kernel(xp: Backend, job: Job, /, **arrays: Array) -> None:
            method(xp, job, **arrays)

        reads = {name: tensor for name, tensor in known.items() if name in taken}
        options: dict[str, Any] = {"cheap": cheap, "replay": not self.layer.written_by_user}
        self.graph.add(self.node, kernel, "statistics", reads=reads, writes=writes, **options)

    def _add(
        self, name: str, part: str, reads: Named, writes: Named, sums: Named, cheap: bool = False
    ) -> None:
        """One step, which calls the method of that `name` with those arrays that it takes."""
        graph, node, layer = self.graph, self.node, self.layer
        working = layer.scratch(node.x.shape)
        # A method may insist on writing what this step does not need.
        unwanted = {f"d{n}": t for n, t in node.weights.items() if name == "backward"}
        unwanted |= given({"dx": node.x, "dother": node.other}) if name == "backward" else {}
        unwanted = {
            n: t
            for n, t in unwanted.items()
            if n not in reads | writes | sums and self._requires(name, n)
        }
        extras = [
            "samples",
            "shape",
            *["random"] * graph.training,
            *["start"] * bool(graph.context),
        ]
        extras = [extra for extra in extras if extra not in {*reads, *working}]
        taken = self._taken(name, reads, writes | sums | unwanted, (*working, *extras))
        reads = {n: tensor for n, tensor in reads.items() if n in taken}
        method = self._method(name, taken.intersection(extras))
        random = "random" in taken.intersection(extras)

        def scratch(shape: Shape) -> Arrays:
            arrays = {n: array for n, array in layer.scratch(shape).items() if n in taken}
            return arrays | (_room_to_draw(shape) if random else {})

        def function(xp: Backend, block: Block, /, **arrays: Array) -> None:
            if random:
                self._draw(xp, block, margin, arrays)
            method(xp, block.job, **arrays)

        margin, scale = self._margin(name), node.site.row_scale
        images = {n: t for n, t in (reads | writes).items() if t.per_sample and len(t.shape) > 1}
        scales = {n: scale.numerator if n in self.like_y else scale.denominator for n in images}
        if len(set(scales.values())) == 1 and not self.like_y.intersection(scales):
            scales = dict.fromkeys(scales, 1)  # it sees only x, so the stride does not matter
        options: dict[str, Any] = {
            "scratch": scratch,
            "scales": scales if self.by_rows else {},
            "x_scale": scales.get("x", scale.denominator),
            "discarded": {n: t for n, t in unwanted.items() if not t.per_sample},
            "tell_block": True,
        }
        if margin:
            options |= {
                "margin": margin,
                "output_shape": layer.output_shape,
                "like_y": frozenset(self.like_y),
                "counted": frozenset({"dy"} if sums else ()),
                "thrown_away": {n: t for n, t in unwanted.items() if t.per_sample},
            }
        kind = OverlappingBlocks if margin else Blocks
        blocks = kind(graph, function, node.x, reads, writes, sums, **options)
        if random:
            elements = prod(blocks.largest_shape())
            reads["random counting"] = graph.counting(
                max(elements, min(blocks.samples, graph.samples))
            )
            reads["random key"] = draws.key(graph, node)
        # Each matrix of weights is taken to multiply every position of the output.
        matrices = sum(t.size for t in node.weights.values() if len(t.shape) > 1)
        products = 2 * matrices * prod(node.y.shape[:-1]) * (bool(writes) + bool(sums))
        # A user's code is checked one whole call at a time, and may print or count.
        own = {"blocks": None, "replay": False} if layer.written_by_user else {}
        own |= {"replay": False} if "start" in taken else {}
        blocks.add(node, part, products, cheap=cheap, **own)

    def _margin(self, method: str) -> int:
        """A row of dx depends on the rows of y within `reach`, and so on x within twice that."""
        if not self.by_rows or method == "add_up":
            return 0
        rows = (self.layer.reach or 0) * (1 if method == "forward" else 2)
        return ceil_div(rows, self.node.site.row_scale.denominator)

    def _draw(self, xp: Backend, block: Block, margin: int, arrays: dict[str, Array]) -> None:
        job, x = block.job, self.node.x
        top = max(0, (job.band.top if job.band else 0) + block.top - margin)
        before = top * self.node.site.row_scale.denominator * prod(x.shape[1:])
        key, counting = arrays.pop("random key"), arrays.pop("random counting")
        out, spare = arrays["random"].reshape(block.count, -1), arrays.pop("random spare")
        sample = job.position + block.samples.start
        draws.draw(xp, key, counting, sample, before, out, spare.reshape(-1))

    # A method's arguments

    def _arguments(self, method: str) -> Mapping[str, inspect.Parameter]:
        function = getattr(self.layer, method, None)
        if not callable(function):
            raise UsageError(
                f"{self._title(method)} is missing: a layer needs forward and backward"
            )
        return dict(list(inspect.signature(function).parameters.items())[1:])

    def _requires(self, method: str, name: str) -> bool:
        argument = self._arguments(method).get(name)
        return argument is not None and argument.default is not None

    def _taken(
        self, method: str, reads: Named, outputs: Named, others: tuple[str, ...]
    ) -> set[str]:
        """The names that a method takes, of those on offer. It must take all its outputs."""
        title, arguments = self._title(method), self._arguments(method)
        offered = [*reads, *outputs, *others]
        if len(set(offered)) < len(offered):
            raise UsageError(f"{title}: two of its arrays share a name among {offered}")
        unknown = [
            name for name in arguments if name not in offered and self._requires(method, name)
        ]
        missing = [name for name in outputs if name not in arguments]
        if unknown or missing:
            problem = f"asks for {unknown[0]!r}" if unknown else f"does not take {missing[0]!r}"
            raise UsageError(
                f"{title} {problem}. Here it must take {', '.join(outputs)} after xp, and may take "
                f"{', '.join((*reads, *others))}. Give a default of None to what it can do without."
            )
        return set(offered).intersection(arguments)

    def _method(self, name: str, extras: set[str]) -> Callable[..., None]:
        """The method, called as `(xp, job, **arrays)`."""
        method = getattr(self.layer, name)
        if "shape" in extras:
            method = partial(method, shape=self.node.x.shape)

        def call(xp: Backend, job: Job, /, **arrays: Any) -> None:
            if "samples" in extras:
                arrays["samples"] = job.total
            if "start" in extras:
                arrays["start"] = job.batch.values["start"]
            if method(xp, **arrays) is not None:
                raise UsageError(
                    f"{self._title(name)} returned a value. It must write its results into the "
                    "arrays that it is given, with out=."
                )

        return call

    def _title(self, method: str) -> str:
        return f"{type(self.layer).__name__}.{method}"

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

    def _caches(self) -> Named:
        graph, node, caches = self.graph, self.node, {}
        if self.layer.reach != 0 and "start" not in self._arguments("forward"):
            raise UsageError(
                f"{self._title('forward')} cannot go on from one token to the next. If it treats "
                "each alone, give its class reach = 0; otherwise see Layer.caches."
            )
        for name, shape in self.layer.caches((graph.context, *node.x.shape[1:])).items():
            cache = Tensor(f"{node.name}.{name}", shape, graph.dtype, "activations", resident=True)
            caches[name] = graph.tables.setdefault(cache.name, cache)
        return caches

    def _once(self, arrays: Arrays, dtype: np.dtype[Any]) -> Named:
        types = {name: typed(array, dtype) for name, array in arrays.items()}
        return {
            n: self.graph.once(f"{self.node.name}.{n}", t.shape, t.dtype) for n, t in types.items()
        }

    def _saved(self, name: str, array: Typed) -> Tensor:
        y = self.node.y
        if self.node.site.row_scale and (len(array.shape) < 2 or array.shape[0] != y.shape[0]):
            raise UsageError(
                f"{self._title('saves')} gives {name} the shape {array.shape}, but a layer with a "
                f"reach must save a row for each of the {y.shape[0]} in its output"
            )
        kind = "activations" if np.dtype(array.dtype).kind == "f" else "indices"
        return y.like(f"{self.node.name}.{name}", kind, array.dtype, array.shape)


def _room_to_draw(shape: Shape) -> dict[str, Typed]:
    return {"random": Typed(shape, np.uint32), "random spare": Typed((prod(shape) + 1,), np.uint32)}


def _copy(xp: Backend, job: Job, source: Array, out: Array) -> None:
    xp.copyto(out, source)
