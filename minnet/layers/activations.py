"""Layers that treat each element alone.

Where it can be, a derivative is written in terms of the output y, so that x need not be kept.
"""

from dataclasses import dataclass
from numbers import Real

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed


@dataclass(frozen=True)
class ReLU(Layer):
    """y = max(x, 0).

    It zeroes half its inputs, so the weights before it start with twice the variance (He and
    others, arXiv:1502.01852).
    """

    reach, cheap, gain = 0, True, 2

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.relu(x, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy where y > 0."""
        xp.greater(y, 0, out=dx)
        xp.multiply(dx, dy, out=dx)


@dataclass(frozen=True)
class Tanh(Layer):
    """The hyperbolic tangent."""

    reach, cheap = 0, True

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.tanh(x, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy (1 - y²)."""
        xp.square(y, out=dx)
        xp.subtract(1, dx, out=dx)
        xp.multiply(dx, dy, out=dx)


@dataclass(frozen=True)
class Sigmoid(Layer):
    """y = 1 / (1 + exp(-x))."""

    reach, cheap = 0, True

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        sigmoid(xp, x, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy y (1 - y)."""
        xp.subtract(1, y, out=dx)
        xp.multiply(dx, y, out=dx)
        xp.multiply(dx, dy, out=dx)


def sigmoid(xp: Backend, x: Array, out: Array) -> None:
    xp.negative(x, out=out)
    xp.exp(out, out=out)
    xp.add(out, 1, out=out)
    xp.reciprocal(out, out=out)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and scales up the rest.

    Srivastava and others, "Dropout: A Simple Way to Prevent Neural Networks from Overfitting",
    JMLR 15, 2014.
    """

    p: float = 0.5
    reach, cheap = 0, True

    def scratch(self, shape: Shape) -> Arrays:
        return {"kept": Typed(shape, bool)}

    def forward(self, xp: Backend, x: Array, y: Array, kept: Array, random: Array = None) -> None:
        if random is None:  # in prediction
            xp.copyto(y, x)
            return
        xp.greater_equal(random, int(self.p * 2**32), out=kept)
        xp.copyto(y, kept)
        xp.multiply(y, 1 / (1 - self.p), out=y)
        xp.multiply(y, x, out=y)

    def backward(self, xp: Backend, dy: Array, dx: Array, kept: Array, random: Array) -> None:
        """The same random numbers drop the same elements."""
        self.forward(xp, dy, dx, kept, random)

    def __post_init__(self) -> None:
        if not isinstance(self.p, Real) or not 0 <= self.p < 1:
            raise UsageError(f"Dropout: p must be at least 0 and below 1, not {self.p!r}")
        object.__setattr__(self, "p", float(self.p))
