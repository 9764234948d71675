"""Layers that give an image another size: by interpolating, or by padding and cropping."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, check_image, choice, setting
from minnet.layers.windows import SQUARES
from minnet.shapes import carve


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and [isinstance(n, int) for n in value] == [True, True]


def _is_size(value: Any) -> bool:
    return min(value) > 0 if _is_pair(value) else isinstance(value, int | float) and 0 < value < inf


def _as_size(value: Any) -> Any:
    return tuple(value) if _is_pair(value) else value


@dataclass(frozen=True)
class Upsample(Layer):
    """Doubles an image's size, by repeating pixels or by "bilinear" interpolation as in PyTorch.

    With `crop`, if an earlier, odd size was halved to this one, y is cropped to it.
    """

    mode: str = choice("nearest", "bilinear", later=True)
    align_corners: bool = choice(False, True, later=True)
    crop: bool = choice(True, False, later=True)

    @property
    def reach(self) -> int | None:  # type: ignore[override]
        """With aligned corners, where a row lies depends on the image's height."""
        return None if self.align_corners else int(self.mode == "bilinear")

    @property
    def cheap(self) -> bool:  # type: ignore[override]
        return self.mode == "nearest"

    @property
    def undoes(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return () if self.crop else None

    @property
    def row_scale(self) -> Fraction:
        return Fraction(2)

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (2 * shape[0], 2 * shape[1], shape[2])

    def constants(self, shape: Shape) -> dict[str, Array]:
        return Resize(2, "bilinear", True).constants(shape) if self.align_corners else {}

    def scratch(self, shape: Shape) -> Arrays:
        spares = dict.fromkeys(("spare", "blurred"), self.output_shape(shape))
        return {"taps": SQUARES.scratch(shape)} | ({} if self.mode == "nearest" else spares)

    def forward(
        self,
        xp: Backend,
        x: Array,
        y: Array,
        spare: Array = None,
        down: Array = None,
        across: Array = None,
    ) -> None:
        """To interpolate halfway is to repeat each pixel, and then blur."""
        if down is not None:
            _mix(xp, x, down[: y.shape[1]], across[: y.shape[2]], spare, out=y)
            return
        for row, column in product((0, 1), repeat=2):
            corner = y[:, row::2, column::2]
            xp.copy_pixels(corner, x[:, : corner.shape[1], : corner.shape[2]])
        if spare is not None:
            _blur(xp, y, spare, out=y)

    def backward(
        self,
        xp: Backend,
        dy: Array,
        dx: Array,
        taps: Array,
        spare: Array = None,
        blurred: Array = None,
        down: Array = None,
        across: Array = None,
    ) -> None:
        """The blur is symmetric, so it is its own gradient."""
        if down is not None:
            _mix(xp, dy, down[: dy.shape[1]].T, across[: dy.shape[2]].T, spare, out=dx)
            return
        if spare is not None:
            given, dy = dy, carve(blurred.reshape(-1), *dy.shape)
            _blur(xp, given, spare, out=dy)
        xp.sum(SQUARES.unfold(xp, dy, taps), axis=0, out=dx)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_corners(self)


def _blur(xp: Backend, images: Array, spare: Array, out: Array) -> None:
    """By (1, 2, 1) / 4, down and then across. At an edge, a pixel is its own neighbour."""
    half = carve(spare.reshape(-1), *images.shape)
    for given, made in ((images, half), (half.swapaxes(1, 2), out.swapaxes(1, 2))):
        xp.multiply(given, 2, out=made)
        for part, neighbours in (
            (made[:, 1:], given[:, :-1]),
            (made[:, :-1], given[:, 1:]),
            (made[:, :1], given[:, :1]),
            (made[:, -1:], given[:, -1:]),
        ):
            xp.add(part, neighbours, out=part)
    xp.multiply(out, 1 / 16, out=out)


@dataclass(frozen=True)
class Resize(Layer):
    """PyTorch's `interpolate`, to a `size` of (height, width), or by a factor. It takes no bands.

    Each pixel of y is a weighted mean of x's, so y = down @ x @ across.T for two fixed matrices.
    The `mode` is "nearest", "bilinear" or "area", which is adaptive average pooling.
    """

    size: tuple[int, int] | float = setting(2, "above 0, or two such integers", _is_size, _as_size)
    mode: str = choice("bilinear", "nearest", "area")
    align_corners: bool = choice(False, True)
    size_of: int | str | None = None

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        if isinstance(self.size, tuple):
            return (*self.size, shape[2])
        return (int(shape[0] * self.size), int(shape[1] * self.size), shape[2])

    def to_size(self, shape: Shape, size: Shape) -> Layer:
        if self.mode != "area" and size == (2 * shape[0], 2 * shape[1]):
            return Upsample(self.mode, self.align_corners, crop=False)  # which can take bands
        return Resize((size[0], size[1]), self.mode, self.align_corners)

    def constants(self, shape: Shape) -> dict[str, Array]:
        down, across = map(self._matrix, shape[:2], self.output_shape(shape))
        return {"down": down, "across": across}

    def _matrix(self, given: int, made: int) -> Array:
        """Each pixel's share in each of the new ones, along one axis."""
        old, new = np.arange(given), np.arange(made)[:, None]
        step = given / made if isinstance(self.size, tuple) else 1 / self.size
        if self.mode == "nearest":
            shares = old == np.floor(new * step + 1e-9)  # which mends a whole number's rounding
        elif self.mode == "area":
            shares = (old >= new * given // made) & (old * made < (new + 1) * given)
        else:
            corners = new * (given - 1) / max(made - 1, 1)
            places = corners if self.align_corners else (new + 0.5) * step - 0.5
            shares = np.maximum(0, 1 - abs(old - places))
        return shares / shares.sum(axis=1, keepdims=True)

    def scratch(self, shape: Shape) -> Arrays:
        height, width, channels = self.output_shape(shape)
        return {"spare": (max(height * shape[1], shape[0] * width) * channels,)}

    def forward(
        self, xp: Backend, x: Array, down: Array, across: Array, y: Array, spare: Array
    ) -> None:
        _mix(xp, x, down, across, spare, out=y)

    def backward(
        self, xp: Backend, dy: Array, down: Array, across: Array, dx: Array, spare: Array
    ) -> None:
        _mix(xp, dy, down.T, across.T, spare, out=dx)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_corners(self)


def _mix(xp: Backend, images: Array, down: Array, across: Array, spare: Array, out: Array) -> None:
    samples, height, width, channels = images.shape
    half = carve(spare.reshape(-1), samples, len(down), width * channels)
    xp.transform(down, images.reshape(samples, height, -1), out=half)
    lines = out.reshape(prod(out.shape[:2]), -1, channels)
    xp.transform(across, half.reshape(-1, width, channels), out=lines)


@dataclass(frozen=True)
class Pad(Layer):
    """Adds so many zeros (before, after) along each axis. A negative number crops.

    Given `size_of`, it pads or crops evenly to that size, with any odd pixel at the end.
    """

    rows: tuple[int, int] = setting((0, 0), "two integers", _is_pair, tuple)
    columns: tuple[int, int] = setting((0, 0), "two integers", _is_pair, tuple)
    channels: tuple[int, int] = setting((0, 0), "two integers", _is_pair, tuple)
    size_of: int | str | None = None

    @property
    def reach(self) -> int | None:  # type: ignore[override]
        return 0 if self.rows[0] == 0 and abs(self.rows[1]) <= 1 else None

    @property
    def amounts(self) -> tuple[tuple[int, int], ...]:
        return self.rows, self.columns, self.channels

    def output_shape(self, shape: Shape) -> Shape:
        if self.rows != (0, 0) or self.columns != (0, 0):
            check_image(self, shape)
        return tuple(
            n + sum(pair) for n, pair in zip(shape, self.amounts[-len(shape) :], strict=True)
        )

    def to_size(self, shape: Shape, size: Shape) -> Layer:
        down, across = size[0] - shape[0], size[1] - shape[1]
        top, left = int(down / 2), int(across / 2)
        return Pad((top, down - top), (left, across - left), self.channels)

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        _place(xp, x, [before for before, _ in self.amounts], out=y)

    def backward(self, xp: Backend, dy: Array, dx: Array) -> None:
        _place(xp, dy, [-before for before, _ in self.amounts], out=dx)


def _place(xp: Backend, images: Array, corner: list[int], out: Array) -> None:
    """Lay the images on zeros, from that corner on. What sticks out is lost."""
    corner = corner[1 - images.ndim :]
    source = images[:, *(slice(max(0, -start), None) for start in corner)]
    target = out[:, *(slice(max(0, start), None) for start in corner)]
    overlap = tuple(map(slice, map(min, source.shape, target.shape)))
    out.fill(0)
    xp.copyto(target[overlap], source[overlap])


def _check_corners(layer: Upsample | Resize) -> None:
    if layer.align_corners and layer.mode != "bilinear":
        raise UsageError(f'{type(layer).__name__}: align_corners is only for the mode "bilinear"')
