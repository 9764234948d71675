"""Layers that treat each element alone, and the softmax, which treats each pixel or row alone.

Where it can be, a derivative is written in terms of the output y, so that x need not be kept.
"""

from dataclasses import dataclass
from functools import cache
from math import erfc, exp, inf, pi, sqrt

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.layers.base import Arrays, Layer, Typed, choice, fraction


@dataclass(frozen=True)
class ReLU(Layer):
    """y = max(x, 0).

    It zeroes half its inputs, so the weights before it start with twice the variance (He and
    others, arXiv:1502.01852).
    """

    reach, cheap, init_gain, output_range = 0, True, 2, (0, inf)

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.relu(x, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy where y > 0."""
        xp.greater(y, 0, out=dx)
        xp.multiply(dx, dy, out=dx)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """y = max(x, slope x), for a slope from 0 to 1 (Maas, Hannun and Ng, ICML 2013)."""

    slope: float = fraction(0.01)
    reach, cheap, init_gain = 0, True, 2

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.multiply(x, self.slope, out=y)
        xp.maximum(x, y, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy where y > 0, and slope dy elsewhere."""
        xp.greater(y, 0, out=dx)
        xp.maximum(dx, self.slope, out=dx)
        xp.multiply(dx, dy, out=dx)


@dataclass(frozen=True)
class Tanh(Layer):
    """The hyperbolic tangent."""

    reach, cheap, output_range = 0, True, (-1, 1)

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

    reach, cheap, output_range = 0, True, (0, 1)

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        sigmoid(xp, x, out=y)

    def backward(self, xp: Backend, y: Array, dy: Array, dx: Array) -> None:
        """dx = dy y (1 - y)."""
        xp.subtract(1, y, out=dx)
        xp.multiply(dx, y, out=dx)
        xp.multiply(dx, dy, out=dx)


@dataclass(frozen=True)
class SiLU(Layer):
    """y = x sigmoid(x) (Elfwing and others, Neural Networks 107, 2018)."""

    reach, cheap, init_gain = 0, True, 2

    def scratch(self, shape: Shape) -> Arrays:
        return {"gate": shape}

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        sigmoid(xp, x, out=y)
        xp.multiply(y, x, out=y)

    def backward(self, xp: Backend, x: Array, dy: Array, dx: Array, gate: Array) -> None:
        """With s = sigmoid(x), dx = dy s (1 + x (1 - s))."""
        sigmoid(xp, x, out=gate)
        xp.subtract(1, gate, out=dx)
        xp.multiply(dx, x, out=dx)
        xp.add(dx, 1, out=dx)
        xp.multiply(dx, gate, out=dx)
        xp.multiply(dx, dy, out=dx)


def sigmoid(xp: Backend, x: Array, out: Array) -> None:
    xp.negative(x, out=out)
    xp.exp(out, out=out)
    xp.add(out, 1, out=out)
    xp.reciprocal(out, out=out)


@dataclass(frozen=True)
class GELU(Layer):
    """y = x Φ(x), where Φ is the normal distribution function.

    With `approximate`, Φ(x) = (1 + tanh(a x + b x³)) / 2, which is quicker, and what GPT-2 uses.
    Hendrycks and Gimpel, "Gaussian Error Linear Units" (arXiv:1606.08415).
    """

    approximate: bool = choice(False, True)
    reach, cheap, init_gain = 0, True, 2
    A, B = sqrt(2 / pi), 0.044715 * sqrt(2 / pi)

    def scratch(self, shape: Shape) -> Arrays:
        return {"spare": shape, "slope": shape}

    def forward(self, xp: Backend, x: Array, y: Array, spare: Array) -> None:
        self._distribution(xp, x, spare, out=y)
        xp.multiply(y, x, out=y)

    def backward(
        self, xp: Backend, x: Array, dy: Array, dx: Array, spare: Array, slope: Array
    ) -> None:
        """dx = dy (Φ + x Φ')."""
        self._distribution(xp, x, spare, out=dx)
        if self.approximate:  # Φ' = Φ (1 - Φ) (2 a + 6 b x²)
            xp.square(x, out=spare)
            _polynomial(xp, (6 * self.B, 2 * self.A), spare, out=spare)
            xp.subtract(1, dx, out=slope)
            xp.multiply(slope, dx, out=slope)
            xp.multiply(slope, spare, out=slope)
        else:
            _bell(xp, x, out=slope)
            xp.divide(slope, sqrt(2 * pi), out=slope)
        xp.multiply(slope, x, out=slope)
        xp.add(dx, slope, out=dx)
        xp.multiply(dx, dy, out=dx)

    def _distribution(self, xp: Backend, x: Array, spare: Array, out: Array) -> None:
        if not self.approximate:
            _normal_distribution(xp, x, spare, out)
            return
        xp.square(x, out=out)
        _polynomial(xp, (self.B, self.A), out, out=out)
        xp.multiply(out, x, out=out)
        xp.tanh(out, out=out)
        _polynomial(xp, (0.5, 0.5), out, out=out)


def _normal_distribution(xp: Backend, x: Array, spare: Array, out: Array) -> None:
    """Φ(x), with no erf: Φ(-|x|) is exp(-x²/2) times a smooth function of t = 8 / (|x| + 4) - 1."""
    xp.absolute(x, out=spare)
    xp.add(spare, 4, out=spare)
    xp.divide(8, spare, out=spare)
    xp.subtract(spare, 1, out=spare)
    _polynomial(xp, _tail_coefficients(degree=22 if x.itemsize == 8 else 9), spare, out=out)
    _bell(xp, x, out=spare)
    xp.multiply(out, spare, out=out)
    xp.subtract(0.5, out, out=out)  # Φ(x) = 1/2 + sign(x) (1/2 - Φ(-|x|))
    xp.sign(x, out=spare)
    xp.multiply(out, spare, out=out)
    xp.add(out, 0.5, out=out)


@cache
def _tail_coefficients(degree: int) -> tuple[float, ...]:
    """That function as a polynomial, fitted up to |x| = 12. Past that, the tail is below 1e-32."""
    x = 8 / (np.polynomial.chebyshev.chebpts2(degree + 1) * 0.75 + 1.25) - 4
    values = [erfc(one / sqrt(2)) / 2 * exp(one**2 / 2) for one in x]
    return tuple(np.linalg.solve(np.vander(8 / (x + 4) - 1), values).tolist())


def _bell(xp: Backend, x: Array, out: Array) -> None:
    xp.square(x, out=out)
    xp.multiply(out, -0.5, out=out)
    xp.exp(out, out=out)


def _polynomial(xp: Backend, coefficients: tuple[float, ...], x: Array, out: Array) -> None:
    """By Horner's rule, from the highest power down. If it is a line, `out` may be x."""
    xp.multiply(x, coefficients[0], out=out)
    for coefficient in coefficients[1:-1]:
        xp.add(out, coefficient, out=out)
        xp.multiply(out, x, out=out)
    xp.add(out, coefficients[-1], out=out)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and scales up the rest.

    Srivastava and others, "Dropout: A Simple Way to Prevent Neural Networks from Overfitting",
    JMLR 15, 2014.
    """

    p: float = fraction(0.5, but=(1,))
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


@dataclass(frozen=True)
class ChannelDropout(Dropout):
    """Zeroes whole channels of an image: PyTorch's `Dropout2d` (Tompson and others, CVPR 2015)."""

    reach, cheap = None, False  # type: ignore[assignment]

    def forward(self, xp: Backend, x: Array, y: Array, kept: Array, random: Array = None) -> None:
        first_pixel = (slice(None), *[slice(1)] * (x.ndim - 2))
        numbers = None if random is None else random[first_pixel]
        super().forward(xp, x, y, kept[first_pixel], numbers)


@dataclass(frozen=True)
class Softmax(Layer):
    """y = exp(x) / Σ exp(x) over the channels, or with `log` its logarithm.

    A classifier needs none at its end, since the loss has its own.
    """

    log: bool = choice(False, True)
    reach = 0

    def scratch(self, shape: Shape) -> Arrays:
        return {"terms": shape, "line": shape[:-1]}

    def forward(self, xp: Backend, x: Array, y: Array, terms: Array, line: Array) -> None:
        if self.log:
            softmax(xp, x, terms, line, log=y)
        else:
            softmax(xp, x, y, line)

    def backward(
        self, xp: Backend, y: Array, dy: Array, dx: Array, terms: Array, line: Array
    ) -> None:
        if not self.log:
            softmax_backward(xp, y, dy, dx, terms, line)
            return
        xp.sum(dy, axis=-1, out=line)  # dx = dy - exp(y) Σ dy
        xp.exp(y, out=dx)
        xp.multiply(dx, line[..., None], out=dx)
        xp.subtract(dy, dx, out=dx)


def softmax(xp: Backend, x: Array, p: Array, line: Array, log: Array = None) -> None:
    """p = exp(x) / Σ exp(x) along the last axis, and its `log` if wanted. Either may be x."""
    shifted = p if log is None else log
    xp.max(x, axis=-1, out=line)
    xp.subtract(x, line[..., None], out=shifted)  # so that exp cannot overflow
    xp.exp(shifted, out=p)
    xp.sum(p, axis=-1, out=line)
    xp.divide(p, line[..., None], out=p)
    if log is not None:
        xp.log(line, out=line)
        xp.subtract(log, line[..., None], out=log)


def softmax_backward(
    xp: Backend, p: Array, dp: Array, dx: Array, terms: Array, line: Array
) -> None:
    """dx = p (dp - Σ p dp). It may be dp itself."""
    xp.multiply(p, dp, out=terms)
    xp.sum(terms, axis=-1, out=line)
    xp.subtract(dp, line[..., None], out=dx)
    xp.multiply(dx, p, out=dx)
