"""Layer norm and GELU in fewer sweeps. Each saves what backward needs in place of its input."""

from functools import partial

import numpy as np

from minnet.backend import Array, Backend
from minnet.layers import GELU
from minnet.nets.blocks import Blocks
from minnet.nets.builder import Builder, Form, Node, given
from minnet.shapes import as_rows


class Normalised(Form):
    """A mean over channels is a product, which is several times as fast as summing short rows."""

    def forward(self) -> None:
        graph, node, x = self.graph, self.node, self.node.x
        width = x.shape[-1]
        shares = graph.table(f"shares of {width}", partial(np.full, (width, 1), 1 / width))
        writes = {"scale": x.like(f"{node.name}.scale", "activations", x.dtype, (*x.shape[:-1], 1))}
        if node.needs_dy:
            writes["normal"] = x.like(f"{node.name}.normal", "activations", x.dtype)
        node.saved, kernel = writes, partial(_normalise, eps=vars(node.site.layer)["eps"])
        reads = {"x": x, "shares": shares, **node.weights}
        Blocks(graph, kernel, x, reads, writes | {"y": node.y}).add(node, cheap=True)

    def backward(self) -> None:
        node = self.node
        Blocks(
            self.graph,
            _normalise_backward,
            node.x,
            node.saved | {"dy": node.dy, "weight": node.weights["weight"]},
            given({"dx": node.dx}),
            {f"d{name}": gradient for name, gradient in node.gradients.items()},
            lambda shape: {"terms": shape, "means": (2, *shape[:-1])},
        ).add(node)


def _normalise(
    xp: Backend,
    eps: float,
    x: Array,
    shares: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    y: Array,
    normal: Array = None,
) -> None:
    """`scale` is 1 / deviation."""
    x, y, scale, normal = map(as_rows, (x, y, scale, y if normal is None else normal))
    xp.matmul(x, shares, out=scale)
    xp.subtract(x, scale, out=normal)
    xp.matmul(normal[:, None], normal[..., None], out=scale[..., None])
    xp.add(scale, eps * len(shares), out=scale)
    xp.divide(len(shares), scale, out=scale)
    xp.sqrt(scale, out=scale)
    xp.multiply(normal, scale, out=normal)
    xp.multiply(normal, weight, out=y)
    xp.add(y, bias, out=y)


def _normalise_backward(
    xp: Backend,
    normal: Array,
    scale: Array,
    dy: Array,
    weight: Array,
    terms: Array,
    means: Array,
    dx: Array = None,
    dweight: Array = None,
    dbias: Array = None,
) -> None:
    normal, scale, dy, terms = map(as_rows, (normal, scale, dy, terms))
    xp.multiply(dy, normal, out=terms)
    if dweight is not None:
        xp.sum(terms, axis=0, out=dweight)
        xp.sum(dy, axis=0, out=dbias)
    if dx is None:
        return
    dx, means = as_rows(dx), means.reshape(2, -1, 1)
    xp.matmul(dy, weight[:, None], out=means[0])
    xp.matmul(terms, weight[:, None], out=means[1])
    xp.divide(means, len(weight), out=means)
    xp.multiply(normal, means[1], out=terms)
    xp.add(terms, means[0], out=terms)
    xp.multiply(dy, weight, out=dx)
    xp.subtract(dx, terms, out=dx)
    xp.multiply(dx, scale, out=dx)


def gelu(graph: Builder, node: Node) -> Form | None:
    return Gated(graph, node) if node.site.layer == GELU(approximate=True) else None


class Gated(Form):
    """(1 + tanh(u)) / 2 is sigmoid(2 u), and exp takes half as long as tanh."""

    def forward(self) -> None:
        node, x = self.node, self.node.x
        if node.needs_dy:
            node.saved["slope"] = x.like(f"{node.name}.slope", "activations", x.dtype)
        writes = {"y": node.y} | node.saved
        blocks = Blocks(self.graph, _gelu, x, {"x": x}, writes, scratch=lambda s: {"gate": s})
        blocks.add(node, cheap=True)

    def backward(self) -> None:
        node = self.node
        reads = node.saved | {"dy": node.dy}
        Blocks(self.graph, _gelu_backward, node.x, reads, given({"dx": node.dx})).add(node)


def _gelu(xp: Backend, x: Array, y: Array, gate: Array, slope: Array = None) -> None:
    """slope = gate + (1 - gate) y (2 a + 6 b x²)."""
    squares = gate if slope is None else slope
    xp.square(x, out=squares)
    xp.multiply(squares, -2 * GELU.B, out=gate)
    xp.subtract(gate, 2 * GELU.A, out=gate)
    xp.multiply(gate, x, out=gate)
    xp.exp(gate, out=gate)
    xp.add(gate, 1, out=gate)
    xp.divide(x, gate, out=y)
    if slope is not None:  # = 1 + (1 - gate) (y (2 a + 6 b x²) - 1)
        xp.divide(-1, gate, out=gate)
        xp.add(gate, 1, out=gate)
        xp.multiply(slope, 6 * GELU.B, out=slope)
        xp.add(slope, 2 * GELU.A, out=slope)
        xp.multiply(slope, y, out=slope)
        xp.subtract(slope, 1, out=slope)
        xp.multiply(slope, gate, out=slope)
        xp.add(slope, 1, out=slope)


def _gelu_backward(xp: Backend, slope: Array, dy: Array, dx: Array) -> None:
    xp.multiply(slope, dy, out=dx)
