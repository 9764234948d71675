"""Layers that shrink an image, and the one that puts a pool's maxima back.

A *tap* is one place in the window, numbered row by row. `unfold` copies out the pixels that each
tap sees, and `fold` adds them back: see windows.py.
"""

from dataclasses import dataclass
from fractions import Fraction

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Typed, check_image, choice, count
from minnet.layers.windows import SQUARES, Sliding, Windows, by_tap

LARGEST_POOL = 16  # so that a byte can number its 16 x 16 taps


@dataclass(frozen=True)
class MaxPool(Sliding):
    """Takes each window's maximum. The first of a tie wins.

    By default it halves an image, rounding up. Windows are 2x2, or with `size=3` those of ResNet:
    3x3, two pixels apart, padded by one. Given `padding`, it is PyTorch's `MaxPool2d`, which
    rounds down unless `ceil_mode` is set.
    """

    size: int = count(2, later=True)
    stride: int = count(2, later=True)
    padding: int | None = count(None, least=0, later=True)
    ceil_mode: bool = choice(False, True, later=True)

    @property
    def windows(self) -> Windows:
        padding = (self.size - 1) // 2 if self.padding is None else self.padding
        return Windows(self.size, self.stride, padding)

    @property
    def rounds_up(self) -> bool:
        return self.size == 2 if self.padding is None else self.ceil_mode

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (*self.windows.grid(shape, self.rounds_up), shape[2])

    def saves(self, shape: Shape) -> Arrays:
        """Which tap won in each window: one byte, where 2x2 float32 values would take sixteen."""
        return {"indices": Typed(self.output_shape(shape), "uint8")}

    def scratch(self, shape: Shape) -> Arrays:
        pooled = self.output_shape(shape)
        return {"taps": self.windows.scratch(pooled), "lost": Typed(pooled, "uint8")}

    def forward(
        self, xp: Backend, x: Array, y: Array, taps: Array, lost: Array, indices: Array = None
    ) -> None:
        taps = self.windows.unfold(xp, x, taps, border=float("-inf"))
        xp.max(taps, axis=0, out=y)
        if indices is not None:
            # A tap has `lost`, which is 1 or 0, if it is not the maximum. The first winner's number
            # counts the losers before it: lost₀ (1 + lost₁ (1 + ...)), from the inside out.
            indices.fill(0)
            for tap in taps[:-1][::-1]:  # if all these lose, the last has won
                xp.not_equal(tap, y, out=lost)
                xp.add(indices, 1, out=indices)
                xp.multiply(indices, lost, out=indices)

    def backward(self, xp: Backend, dy: Array, indices: Array, dx: Array, taps: Array) -> None:
        self.windows.fold(xp, _at_winners(xp, dy, indices, by_tap(taps)), out=dx)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_padding(self)
        if self.padding is None and self.size not in (2, 3):
            raise UsageError(
                f"MaxPool: size must be 2 or 3, not {self.size}, unless it has padding"
            )
        if not 2 <= self.size <= LARGEST_POOL:
            raise UsageError(f"MaxPool: size must be from 2 to {LARGEST_POOL}, not {self.size}")


@dataclass(frozen=True)
class AvgPool(Sliding):
    """Each window's mean, as in PyTorch: sizes round down, and the padding's zeros count.

    By default the windows lie side by side. With `ceil_mode` and no padding, sizes round up, and a
    window that sticks out of the image takes the mean of the pixels that it has.
    """

    size: int = count(2)
    stride: int = count(None)
    padding: int = count(0, least=0)
    ceil_mode: bool = choice(False, True, later=True)

    @property
    def windows(self) -> Windows:
        return Windows(self.size, self.stride, self.padding)

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (*self.windows.grid(shape, self.ceil_mode), shape[2])

    def scratch(self, shape: Shape) -> Arrays:
        return {"taps": self.windows.scratch(self.output_shape(shape))}

    def forward(self, xp: Backend, x: Array, y: Array, taps: Array) -> None:
        xp.sum(self.windows.unfold(xp, x, taps), axis=0, out=y)
        self._divide(xp, y, x.shape, out=y)

    def backward(self, xp: Backend, dy: Array, dx: Array, taps: Array) -> None:
        self._divide(xp, dy, dx.shape, out=by_tap(taps))
        self.windows.fold(xp, by_tap(taps), out=dx)

    def _divide(self, xp: Backend, values: Array, x_shape: Shape, out: Array) -> None:
        """By the pixels in each window. The last row or column of windows may have fewer."""
        xp.divide(values, self.size**2, out=out)
        for axis, last in ((1, out[..., -1:, :, :]), (2, out[..., -1:, :])):
            inside = x_shape[axis] - (values.shape[axis] - 1) * self.stride
            if self.ceil_mode and inside < self.size:
                xp.multiply(last, self.size / inside, out=last)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stride", self.stride or self.size)
        _check_padding(self)
        if self.ceil_mode and self.padding:
            raise UsageError("AvgPool: ceil_mode goes only with a padding of 0")


def _check_padding(pool: MaxPool | AvgPool) -> None:
    if 2 * pool.windows.padding > pool.size:
        raise UsageError(f"{type(pool).__name__}: padding must be at most half the size")


@dataclass(frozen=True)
class MaxUnpool(Layer):
    """Undoes the latest `MaxPool` not yet undone: each value returns to where its maximum was.

    Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks" (arXiv:1311.2901).
    """

    reach, cheap, undoes = 0, True, ("indices",)

    @property
    def row_scale(self) -> Fraction:
        return Fraction(2)

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (2 * shape[0], 2 * shape[1], shape[2])

    def scratch(self, shape: Shape) -> Arrays:
        return {"taps": SQUARES.scratch(shape)}

    def forward(self, xp: Backend, x: Array, indices: Array, y: Array, taps: Array) -> None:
        SQUARES.fold(xp, _at_winners(xp, x, indices, by_tap(taps)), out=y)

    def backward(self, xp: Backend, dy: Array, indices: Array, dx: Array, taps: Array) -> None:
        taps = SQUARES.unfold(xp, dy, taps)
        for number, tap in enumerate(taps):
            xp.equal(indices, number, out=dx)
            xp.multiply(tap, dx, out=tap)
        xp.sum(taps, axis=0, out=dx)


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Each channel's mean over the image.

    A call may get only some of the rows. It then gives their share, and minnet adds the shares up.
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


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """Each channel's maximum over the image. Pixels that tie share the gradient."""

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return shape[2:]

    def scratch(self, shape: Shape) -> Arrays:
        return {"share": shape[2:]}

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.max(x, axis=(1, 2), out=y)

    def backward(self, xp: Backend, x: Array, y: Array, dy: Array, dx: Array, share: Array) -> None:
        xp.equal(x, y[:, None, None], out=dx)
        xp.sum(dx, axis=(1, 2), out=share)
        xp.divide(dy, share, out=share)
        xp.multiply(dx, share[:, None, None], out=dx)


def _at_winners(xp: Backend, values: Array, indices: Array, taps: Array) -> Array:
    """Returns the taps, with each window's value at the one that won there, among zeros."""
    for number, tap in enumerate(taps):
        xp.equal(indices, number, out=tap)
    xp.multiply(taps, values, out=taps)
    return taps
