"""Matrices that turn a small convolution into elementwise products.

In one dimension, `tile` outputs of a `kernel`-tap filter w over `span` inputs x are

    y = output @ ((filter @ w) * (input @ x))

which takes `points` multiplications where the plain way takes tile * kernel. In two dimensions
each matrix is applied down and across.

Winograd tiles are F(tile, kernel) of Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks", CVPR 2016 (arXiv:1509.09308). Larger spans use the discrete Fourier transform (DFT).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from minnet.backend import Array

# Where Winograd's polynomials are evaluated, besides at infinity. Small powers of two round least.
WINOGRAD_POINTS = (1, 0, -1, 0.5, -2, 2, -0.5)
PRODUCTS_PER_COMPLEX = 3  # real multiplications for a complex one, by Gauss's trick


@dataclass(frozen=True)
class Matrices:
    input: Array  # (points, span)
    filter: Array  # (points, kernel)
    output: Array  # (tile, points); its first column is all ones, so a bias can go in there

    def after_upsampling(self) -> "Matrices":
        """For an x that is to be upsampled first, and for its dx. The tile must be even."""
        (_, span), tile = self.input.shape, len(self.output)
        return Matrices(
            self.input @ _repeating(span, halo=(span - tile) // 2),
            self.filter,
            _repeating(tile, halo=0).T @ self.output,
        )


def _repeating(length: int, halo: int) -> Array:
    """The matrix that makes a patch of `length` pixels from the small image's pixels under it."""
    sources = (np.arange(length) - halo) // 2
    return np.equal.outer(sources, np.unique(sources)).astype(float)


@dataclass(frozen=True)
class Transform:
    """Computes `tile` outputs of a filter with `kernel` taps at once, along each axis."""

    tile: int
    kernel: int

    @property
    def span(self) -> int:
        """The inputs that one tile of outputs depends on."""
        return self.tile + self.kernel - 1

    @property
    def is_winograd(self) -> bool:
        """Winograd needs the fewest products, but past a span of 8 it is too inexact."""
        return self.span <= len(WINOGRAD_POINTS) + 1

    @property
    def points(self) -> int:
        """Multiplications for one tile. Of a DFT's frequencies, the first and last are real."""
        if self.is_winograd:
            return self.span
        return 2 + PRODUCTS_PER_COMPLEX * (self.span // 2 - 1)

    @property
    def name(self) -> str:
        return f"{'winograd' if self.is_winograd else 'dft'}({self.tile},{self.kernel})"

    def matrices(self) -> Matrices:
        return (_winograd if self.is_winograd else _dft)(self.tile, self.kernel)


@cache
def _winograd(tile: int, kernel: int) -> Matrices:
    """Evaluate as polynomials at a few points and at infinity, multiply, and interpolate."""
    span = tile + kernel - 1
    points = np.array(WINOGRAD_POINTS[: span - 1], float)

    def powers(count: int) -> Array:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    inputs, filters = np.zeros((span, span)), powers(kernel)
    for row, point in enumerate(points):  # Lagrange's polynomials; the filters take the divisors
        others = np.delete(points, row)
        inputs[row, :-1] = np.poly(others)[::-1]
        filters[row] /= np.prod(point - others)
    inputs[-1] = np.poly(points)[::-1]
    return Matrices(inputs, filters, powers(tile).T)


@cache
def _dft(tile: int, kernel: int) -> Matrices:
    """Multiply spectra, with three real products for each complex one. The span is even."""
    span = tile + kernel - 1
    inputs, filters, outputs = [], [], []
    for frequency in range(span // 2 + 1):
        angles = 2 * np.pi * frequency * np.arange(span) / span
        cos, sin = np.cos(angles), np.sin(angles)
        if frequency in (0, span // 2):
            inputs += [cos]
            filters += [cos / span]
            outputs += [cos]
        else:
            inputs += [cos, sin, cos + sin]
            filters += [2 / span * wave for wave in (cos, sin, cos - sin)]
            outputs += [cos - sin, cos + sin, sin]
    return Matrices(np.array(inputs), np.array(filters)[:, :kernel], np.array(outputs).T[:tile])
