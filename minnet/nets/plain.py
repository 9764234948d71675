"""The steps of a layer as it is written: one for each of its methods. See `Layer`."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import partial
from math import prod
from typing import Any
from zlib import crc32

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed
from minnet.nets import draws
from minnet.nets.blocks import Blocks, OverlappingBlocks, typed
from minnet.nets.builder import EXACT, Builder, Node, present
from minnet.nets.forms import Form
from minnet.shapes import ceil_div

Named = dict[str, Tensor]


class Method:
    """A layer's method of that `name`, as a step's kernel. `shape` is that of a sample of x."""

    def __init__(self, layer: Layer, name: str, shape: Shape) -> None:
        self.name, self.title, self.shape = name, f"{type(layer).__name__}.{name}", shape
        self.function: Any = getattr(layer, name, None)
        if not callable(self.function):
            raise UsageError(f"{self.title} is missing: a layer needs forward and backward")
        after_xp = list(inspect.signature(self.function).parameters.values())[1:]
        self.arguments = {argument.name: argument.default for argument in after_xp}
        self.facts: set[str] = set()  # its arguments that are neither tensors nor scratch

    def requires(self, name: str) -> bool:
        """Whether it has that argument, and no default of None for it."""
        return self.arguments.get(name) is not None

    def offer(
        self, reads: Named, outputs: Collection[str], facts: Iterable[str], scratch: Arrays
    ) -> Named:
        """Returns the `reads` that it takes. It must take all its outputs."""
        facts = [name for name in facts if name not in reads and name not in scratch]
        optional = [*reads, *scratch, *facts]
        offered = [*optional, *outputs]
        if len(set(offered)) < len(offered):
            raise UsageError(f"{self.title}: two of its arrays share a name among {offered}")
        unknown = [name for name in self.arguments if name not in offered and self.requires(name)]
        missing = [name for name in outputs if name not in self.arguments]
        if unknown or missing:
            problem = f"asks for {unknown[0]!r}" if unknown else f"does not take {missing[0]!r}"
            raise UsageError(
                f"{self.title} {problem}. Here it must take {', '.join(outputs)} after xp, and may "
                f"take {', '.join(optional)}. Give a default of None to what it can do without."
            )
        self.facts = self.arguments.keys() & facts
        return {name: tensor for name, tensor in reads.items() if name in self.arguments}

    def __call__(self, xp: Backend, job: Job, /, **arguments: Any) -> None:
        if "shape" in self.facts:
            arguments["shape"] = self.shape
        if "samples" in self.facts:
            arguments["samples"] = job.total
        if "start" in self.facts:
            arguments["start"] = job.batch.values["start"]
        if self.function(xp, **arguments) is not None:
            raise UsageError(
                f"{self.title} returned a value. It must write its results into the arrays that it "
                "is given, with out=."
            )


class Plain(Form):
    """`layer` is the node's own, or another that computes the same more quickly."""

    def __init__(self, graph: Builder, node: Node, layer: Layer | None = None) -> None:
        super().__init__(graph, node)
        self.layer = layer = layer or node.site.layer
        self.method = partial(Method, layer, shape=node.x.shape)
        self.known = present({"x": node.x, "other": node.other}) | node.weights  # to every method
        if node.undone:
            self.known |= {name: node.undone.saved[name] for name in layer.undoes or ()}
        for name, array in layer.constants(node.x.shape).items():
            # Layers, and images of several sizes, share one arena: so it is named for its values.
            title = f"{layer.kind}.{name} {array.shape} {crc32(array.tobytes()):08x}"
            dtype = None if array.dtype.kind == "f" else array.dtype
            self.known[name] = graph.table(title, array.view, dtype)
        # A layer that looks at neighbouring rows gets whole images, unless they are large.
        large = node.x.band_rows or max(node.x.size, node.y.size) > graph.block
        self.by_rows = bool(node.site.row_scale) and (large or not layer.reach)

    def forward(self) -> None:
        """A step for `forward`. Only a layer such as batch norm has the two before it."""
        graph, node, layer = self.graph, self.node, self.layer
        learning = graph.training and not node.site.frozen
        sums = self._once(layer.batch_sums(node.x.shape), EXACT) if learning else {}
        if sums:
            self._add(self.method("add_up"), "sum", self.known, sums)
            self.known |= sums
        if values := self._once(layer.batch_values(node.x.shape), graph.dtype):
            self._add_prepare(values, cheap=not sums)
            self.known |= values
        method = self.method("forward")
        for name, array in layer.saves(node.x.shape).items():
            if node.needs_dy or node.site.is_undone or method.requires(name):
                node.saved[name] = self._saved(name, typed(array, graph.dtype))
        caches = self._caches(method) if graph.context else {}
        self._add(method, "", self.known, {"y": node.y} | node.saved | caches, layer.cheap)

    def backward(self) -> None:
        """A step for `backward`, which `writes` dx and `sums` the parameters' gradients."""
        node, layer, base = self.node, self.layer, self.layer.built_in_base
        inherited = hasattr(base, "backward") and not layer.overrides("backward")
        if inherited and layer.overrides("forward"):
            raise UsageError(
                f"{type(layer).__name__} overrides forward, so {base.__name__}'s gradient no "
                "longer suits it. Give it a backward too."
            )
        reads = self.known | node.saved | {"y": node.y, "dy": node.dy}
        writes = present({"dx": node.dx, "dother": node.dother})
        sums = {f"d{name}": t for name, t in node.gradients.items() if self._trained(name)}
        if hasattr(layer, "add_up_gradients"):
            reads |= {} if node.site.frozen else self._add_up_gradients(reads, sums)
            sums = {}
        method = self.method("backward")
        # A call on part of an image also sees a margin of rows around it. dx needs dy there, and
        # the sums must leave it out, so they are then two steps.
        apart = {"weight": sums, "": writes} if self._margin(method) else {"": writes | sums}
        for part, outputs in apart.items():
            if outputs:
                self._add(method, part, reads, outputs | self._unused(method, reads | outputs))

    def _add_prepare(self, values: Named, cheap: bool) -> None:
        node, method = self.node, self.method("prepare")
        # The batch's statistics go where a gradient would, for the update to find.
        new = {f"new_{name}": t for name, t in node.gradients.items() if not self._trained(name)}
        known = {name: tensor for name, tensor in self.known.items() if not tensor.per_sample}
        reads = method.offer(known, values | new, ("samples", "shape"), {})
        how: dict[str, Any] = {"cheap": cheap, "replay": not self.layer.written_by_user}
        self.graph.add(node, method, "statistics", reads=reads, writes=values | new, **how)

    def _add_up_gradients(self, reads: Named, gradients: Named) -> Named:
        """`backward` reads these sums whole, so they are tensors of their own, and then copied."""
        method = self.method("add_up_gradients")
        shapes = {f"d{name}": t.shape for name, t in self.known.items() if not t.per_sample}
        wanted = {*gradients, *method.arguments}
        sums = self._once({name: shapes[name] for name in shapes if name in wanted}, EXACT)
        self._add(method, "sum", reads, sums)
        for name, gradient in gradients.items():
            self.add(_copy, name, ["out"], {"source": sums[name], "out": gradient})
        return sums

    def _add(
        self, method: Method, part: str, reads: Named, outputs: Named, cheap: bool = False
    ) -> None:
        """A step that calls the method on one block after another."""
        graph, node, layer = self.graph, self.node, self.layer
        facts = ["samples", "shape"] + ["random"] * graph.training + ["start"] * bool(graph.context)
        reads = method.offer(reads, outputs, facts, layer.scratch(node.x.shape))
        in_place = method.name == "forward"  # whose only outputs without samples are caches
        writes = {name: t for name, t in outputs.items() if t.per_sample or in_place}
        sums = {name: t for name, t in outputs.items() if name not in writes}
        random = "random" in method.facts

        def scratch(shape: Shape) -> Arrays:
            arrays = {n: one for n, one in layer.scratch(shape).items() if n in method.arguments}
            return arrays | draws.scratch(shape) if random else arrays

        def on_block(xp: Backend, job: Job, place: Any, /, **arrays: Array) -> None:
            if random:
                draws.fill(xp, arrays, *place())
            method(xp, job, **arrays)

        y_rows, x_rows = node.site.row_scale.as_integer_ratio() if self.by_rows else (0, 1)
        rows = x_rows, y_rows, {"y", "dy", *layer.saves(node.x.shape)}
        kind: Callable[..., Blocks] = Blocks
        if margin := self._margin(method):
            counted = ["dy"] if part else []
            kind = partial(OverlappingBlocks, margin=margin, layer=layer, counted=counted)
        options = {"tell_place": True, "room": self.room * graph.xp.block_bytes}
        blocks = kind(graph, on_block, node.x, reads, writes, sums, scratch, *rows, **options)
        if random:
            samples, *shape = blocks.largest
            blocks.reads = reads | draws.tables(graph, node, max(samples, prod(shape)))
        # Each matrix of weights is taken to multiply every position of the output.
        matrices = sum(t.size for t in node.weights.values() if len(t.shape) > 1)
        products = 2 * matrices * prod(node.y.shape[:-1]) * (bool(writes) + bool(sums))
        if layer.written_by_user:  # it is checked one whole call at a time, and may print or count
            blocks.add(node, part, products, cheap=cheap, replay=False, blocks=None)
        else:
            blocks.add(node, part, products, cheap=cheap, replay="start" not in method.facts)

    def _margin(self, method: Method) -> int:
        """A row of dx depends on the rows of y within `reach`, and so on x within twice that."""
        if not self.by_rows or method.name == "add_up":
            return 0
        rows = (self.layer.reach or 0) * (1 if method.name == "forward" else 2)
        return ceil_div(rows, self.node.site.row_scale.denominator)

    # Its tensors

    def _trained(self, name: str) -> bool:
        return name in self.layer.tied or self.node.site.slots[name].parameter.trained

    def _unused(self, method: Method, has: Named) -> Named:
        """Tensors for the gradients that `backward` insists on writing, though none needs them."""
        node, unused = self.node, {}
        for name, like in (node.weights | present({"x": node.x, "other": node.other})).items():
            if method.requires(f"d{name}") and f"d{name}" not in has:
                title = f"{node.name}.unused d{name}"
                unused[f"d{name}"] = self.graph.gradient_of(like, title)
        return unused

    def _caches(self, forward: Method) -> Named:
        graph, node, caches = self.graph, self.node, {}
        if self.layer.reach != 0 and "start" not in forward.arguments:
            raise UsageError(
                f"{forward.title} cannot go on from one token to the next. If it treats "
                "each alone, give its class reach = 0; otherwise see Layer.caches."
            )
        for name, shape in self.layer.caches((graph.context, *node.x.shape[1:])).items():
            cache = Tensor(f"{node.name}.{name}", shape, graph.dtype, "caches", resident=True)
            caches[name] = graph.tables.setdefault(cache.name, cache)
        return caches

    def _once(self, arrays: Arrays, dtype: np.dtype[Any]) -> Named:
        """Tensors that the whole batch shares."""
        typed_ones = {name: typed(array, dtype) for name, array in arrays.items()}
        return {name: self.once(name, one.shape, one.dtype) for name, one in typed_ones.items()}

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
