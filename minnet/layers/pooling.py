"""Layers that shrink an image, and those that bring it back to size."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed, check_count, check_image
from minnet.layers.windows import Windows, by_tap
from minnet.shapes import ceil_div

SQUARES = Windows(size=2, stride=2)


@dataclass(frozen=True)
class MaxPool(Layer):
    """Halves an image, rounding up, by taking each window's maximum. The first of a tie wins.

    Windows are 2x2, or with `size=3` those of ResNet: 3x3, two pixels apart, padded by one.
    """

    size: int = 2
    stride = 2

    @property
    def windows(self) -> Windows:
        return Windows(self.size, self.stride, padding=(self.size - 1) // 2)

    @property
    def reach(self) -> int:  # type: ignore[override]
        return self.windows.reach

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (ceil_div(shape[0], 2), ceil_div(shape[1], 2), shape[2])

    def saves(self, shape: Shape) -> Arrays:
        """Which tap won in each window. That is one byte, where keeping x would take sixteen."""
        return {"indices": Typed(self.output_shape(shape), "uint8")}

    def scratch(self, shape: Shape) -> Arrays:
        return _scratch(self.windows, self.output_shape(shape))

    def forward(
        self, xp: Backend, x: Array, y: Array, taps: Array, flags: Array, indices: Array = None
    ) -> None:
        taps = self.windows.unfold(xp, x, taps, border=float("-inf"))
        xp.max(taps, axis=0, out=y)
        if indices is not None:
            # Count the taps that lose before the first winner: lost₀ (1 + lost₁ (1 + ...)).
            indices.fill(0)
            for tap in taps[:-1][::-1]:
                xp.not_equal(tap, y, out=flags)
                xp.add(indices, 1, out=indices)
                xp.multiply(indices, flags.view("uint8"), out=indices)

    def backward(
        self, xp: Backend, dy: Array, indices: Array, dx: Array, taps: Array, flags: Array
    ) -> None:
        _to_winners(xp, self.windows, dy, indices, taps, flags, out=dx)

    def __post_init__(self) -> None:
        check_count(self, "size")
        if self.size not in (2, 3):
            raise UsageError(f"MaxPool: size must be 2 or 3, not {self.size}")


class _Doubling(Layer):
    """Makes each pixel 2x2. If an earlier, odd size was halved to this one, y is cropped to it."""

    reach, cheap = 0, True

    @property
    def row_scale(self) -> Fraction:
        return Fraction(2)

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (2 * shape[0], 2 * shape[1], shape[2])

    def scratch(self, shape: Shape) -> Arrays:
        return _scratch(SQUARES, shape)


@dataclass(frozen=True)
class MaxUnpool(_Doubling):
    """Undoes the innermost open `MaxPool`: each value returns to where its maximum was.

    Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks" (arXiv:1311.2901).
    """

    undoes = ("indices",)

    def forward(
        self, xp: Backend, x: Array, indices: Array, y: Array, taps: Array, flags: Array
    ) -> None:
        _to_winners(xp, SQUARES, x, indices, taps, flags, out=y)

    def backward(
        self, xp: Backend, dy: Array, indices: Array, dx: Array, taps: Array, flags: Array
    ) -> None:
        taps = SQUARES.unfold(xp, dy, taps)
        for number, tap in enumerate(taps):
            _where_won(xp, indices, number, flags, out=dx)
            xp.multiply(tap, dx, out=tap)
        xp.sum(taps, axis=0, out=dx)


@dataclass(frozen=True)
class Upsample(_Doubling):
    """Repeats each pixel 2x2. If an earlier, odd size was halved to this one, it crops to that."""

    undoes = ()

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        for row, column in product((0, 1), repeat=2):
            corner = y[:, row::2, column::2]
            xp.copy_pixels(corner, x[:, : corner.shape[1], : corner.shape[2]])

    def backward(self, xp: Backend, dy: Array, dx: Array, taps: Array) -> None:
        xp.sum(SQUARES.unfold(xp, dy, taps), axis=0, out=dx)


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Each channel's mean over the image.

    Its output has no rows, so what it makes of some rows is their share: the shares are added up.
    """

    reach = 0

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return shape[2:]

    def forward(self, xp: Backend, x: Array, y: Array, shape: Shape) -> None:
        xp.sum(x.reshape(len(x), -1, shape[2]), axis=1, out=y)
        xp.divide(y, shape[0] * shape[1], out=y)

    def backward(self, xp: Backend, dy: Array, dx: Array, shape: Shape) -> None:
        xp.divide(dy[:, None, None], shape[0] * shape[1], out=dx)


def _scratch(windows: Windows, pooled: Shape) -> Arrays:
    return {"taps": windows.scratch(pooled), "flags": Typed(pooled, bool)}


def _to_winners(
    xp: Backend,
    windows: Windows,
    values: Array,
    indices: Array,
    scratch: Array,
    flags: Array,
    out: Array,
) -> None:
    """Put each window's value at the pixel that won there, among zeros."""
    taps = by_tap(scratch)
    for number, tap in enumerate(taps):
        _where_won(xp, indices, number, flags, out=tap)
    xp.multiply(taps, values, out=taps)
    windows.fold(xp, taps, out=out)


def _where_won(xp: Backend, indices: Array, tap: int, flags: Array, out: Array) -> None:
    xp.equal(indices, tap, out=flags)
    xp.copyto(out, flags)
