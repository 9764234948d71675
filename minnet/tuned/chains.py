"""Ways to save sweeps through memory that suit any backend: views, and layers done together."""

from abc import abstractmethod
from functools import partial

from minnet.backend import Array, Backend, Shape
from minnet.engine import Tensor
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    MaxPool,
    ReLU,
    Residual,
    Unembedding,
)
from minnet.layers.base import Arrays, Typed
from minnet.nets.blocks import Blocks
from minnet.nets.builder import Builder, Choice, Form, Node, Rewrite
from minnet.nets.plain import Plain
from minnet.shapes import carve
from minnet.tuned import vocabulary


def absorbing(host: Node, guest: Node) -> Node:
    host.absorbed[type(guest.site.layer)] = guest
    return host


def apply_in_place(graph: Builder, host: Node, following: Node) -> list[Node] | None:
    """The host applies the layer that follows, while its output is still in the cache."""
    if type(following.site.layer) in host.absorbed:
        return None
    host.output = following.output
    return [absorbing(host, following)]


def fold(graph: Builder, conv: Node, norm: Node) -> list[Node] | None:
    """A batch norm with fixed statistics only scales the filters before it."""
    return None if norm.needs_dy else apply_in_place(graph, conv, norm)


def pool_first(graph: Builder, relu: Node, pool: Node) -> list[Node] | None:
    """That leaves ReLU a quarter of the work.

    Any index that this changes is that of a zero, whose gradient ReLU stops; but an unpool would
    use it.
    """
    if pool.site.is_undone:
        return None
    relu.inputs, pool.inputs = pool.inputs, relu.inputs
    relu.output, pool.output = pool.output, relu.output
    relu.output_shape = pool.output_shape
    return [pool, relu]


class WithReLU(Form):
    """The form of a layer that may have absorbed a ReLU."""

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        self.relu = ReLU in node.absorbed

    def backward(self) -> None:
        graph, node = self.graph, self.node
        if self.relu:
            dlinear = graph.gradient_of(node.y, f"{node.name}.dlinear")
            self.relu_backward(dlinear)
            node.dy = dlinear
        self.backward_linear()

    def relu_backward(self, out: Tensor) -> None:
        relu_backward(self.graph, self.node, out, "relu")

    @abstractmethod
    def backward_linear(self) -> None:
        """The steps back through the layer itself."""


class MaskedReLU(Plain):
    def backward(self) -> None:
        assert self.node.dx
        relu_backward(self.graph, self.node, self.node.dx)


def relu_backward(graph: Builder, node: Node, out: Tensor, part: str = "") -> None:
    def scratch(shape: Shape) -> Arrays:
        return {"flags": Typed(shape, bool)}

    reads = {"y": node.y, "dy": node.dy}
    Blocks(graph, where_positive, node.y, reads, {"out": out}, scratch=scratch).add(node, part)


def where_positive(xp: Backend, y: Array, dy: Array, flags: Array, out: Array) -> None:
    """out = dy where y > 0, and 0 elsewhere. Comparing is far quicker into bools than floats."""
    positive = carve(flags.reshape(-1), *y.shape)
    xp.greater(y, 0, out=positive)
    xp.copyto(out, positive)
    xp.multiply(out, dy, out=out)


class Sum(WithReLU):
    """A `Residual`. Each branch gets dy as it is, so there is no step back."""

    def forward(self) -> None:
        node = self.node
        assert node.other
        reads = {"x": node.x, "other": node.other}
        Blocks(self.graph, partial(_add, relu=self.relu), node.x, reads, {"y": node.y}).add(node)

    def backward_linear(self) -> None:
        node = self.node
        node.dx, node.dother = node.dx and node.dy, node.dother and node.dy


def _add(xp: Backend, x: Array, other: Array, y: Array, relu: bool) -> None:
    xp.add(x, other, out=y)
    if relu:
        xp.relu(y, out=y)


class View(Plain):
    """y is another view of x's bytes, so it has no steps."""

    def forward(self) -> None:
        x, y = self.node.x, self.node.y
        self.node.y = x if x.shape == y.shape else x.view(y.shape)

    def backward(self) -> None:
        node = self.node
        if node.dy.root.band_rows == node.x.root.band_rows:
            node.dx = node.dy.view(node.x.shape)
        else:  # a `Sum` has handed on its own dy, which cannot be taken in x's bands
            super().backward()


CHAINS: dict[tuple[type, type], Rewrite] = {
    (ReLU, MaxPool): pool_first,
    (Conv2d, BatchNorm): fold,
    **{(host, ReLU): apply_in_place for host in (Conv2d, Dense, BatchNorm, Residual)},
}
LAYERS: dict[type, Choice] = {
    Flatten: View,
    Dropout: lambda graph, node: None if graph.training else View(graph, node),
    Residual: Sum,
    Embedding: vocabulary.Lookup,
    Unembedding: vocabulary.Scores,
}
