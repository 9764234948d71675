"""ReLU, GELU and layer norm in fewer or quicker sweeps."""

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.layers import GELU, LayerNorm, ReLU
from minnet.layers.base import Arrays, Typed
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form
from minnet.shapes import as_rows
from minnet.tuned.chains import written_as


class Masked(ReLU):
    """Comparing is far quicker into bools than into floats."""

    def scratch(self, shape: Shape) -> Arrays:
        return {"positive": Typed(shape, bool)}

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array, positive: Array) -> None:  # type: ignore[override]
        xp.greater(y, 0, out=positive)
        xp.copyto(dx, positive)
        xp.multiply(dx, dy, out=dx)


def gelu(graph: Builder, node: Node) -> Form | None:
    return written_as(Gated)(graph, node) if node.site.layer == GELU(approximate=True) else None


class Gated(GELU):
    """(1 + tanh(u)) / 2 is sigmoid(2 u), and exp takes half as long. It saves dy/dx, not x."""

    def saves(self, shape: Shape) -> Arrays:
        return {"slope": shape}

    def scratch(self, shape: Shape) -> Arrays:
        return {"gate": shape}

    def forward(self, xp: Backend, x: Array, y: Array, gate: Array, slope: Array = None) -> None:
        """slope = gate + (1 - gate) y (2 a + 6 b x²)."""
        squares = gate if slope is None else slope
        xp.square(x, out=squares)
        xp.multiply(squares, -2 * self.B, out=gate)
        xp.subtract(gate, 2 * self.A, out=gate)
        xp.multiply(gate, x, out=gate)
        xp.exp(gate, out=gate)
        xp.add(gate, 1, out=gate)
        xp.divide(x, gate, out=y)
        if slope is not None:  # = 1 + (1 - gate) (y (2 a + 6 b x²) - 1)
            xp.divide(-1, gate, out=gate)
            xp.add(gate, 1, out=gate)
            xp.multiply(slope, 6 * self.B, out=slope)
            xp.add(slope, 2 * self.A, out=slope)
            xp.multiply(slope, y, out=slope)
            xp.subtract(slope, 1, out=slope)
            xp.multiply(slope, gate, out=slope)
            xp.add(slope, 1, out=slope)

    def backward(self, xp: Backend, slope: Array, dy: Array, dx: Array) -> None:  # type: ignore[override]
        xp.multiply(slope, dy, out=dx)


class Normalised(LayerNorm):
    """A mean over channels as a product, which is several times as fast as summing short rows."""

    def constants(self, shape: Shape) -> dict[str, Array]:
        return {"sums": np.full((shape[-1], 1), 1 / shape[-1])}

    def average(self, xp: Backend, x: Array, out: Array, sums: Array) -> None:
        xp.matmul(as_rows(x), sums, out=as_rows(out))
