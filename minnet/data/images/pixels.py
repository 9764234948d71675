"""Bringing images of any size, type and number of bands to one shape and type."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import Array
from minnet.data.images.pictures import MODES, Picture
from minnet.data.images.raster import MAX_PIXELS, UPRIGHT, Raster
from minnet.data.windows import BLOCK_PIXELS, Size
from minnet.errors import DataError, UsageError
from minnet.notices import counted

DTYPES = {8: np.uint8, 16: np.uint16, 32: np.float32, 64: np.float64}  # by bits
BACKGROUNDS = {"white": 1.0, "black": 0.0, "grey": 0.5, "none": None}  # as shares of white
LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in grey, as in Pillow

SizeLike = int | str | tuple[int, int] | list[int]


@dataclass(frozen=True)
class PixelFormat:
    """The shape and type in which every image of a data set is delivered."""

    size: Size | None  # None leaves each image at its own
    channels: int
    bits: int
    background: str = "none"  # what shows through transparent pixels; "none" drops the alpha
    bands: bool = False  # channels are the file's bands as they are, not grey or RGB with alpha
    gaps: bool = False  # some pixels have no data, so even whole numbers come as floats, with NaN
    white: int = 65_535  # the 16-bit value that stands for 255
    former: bool = True  # see Reading

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.gaps and self.bits <= 16 else DTYPES[self.bits])

    def check(self, raster: Raster) -> None:
        """Refuse an image that cannot be given this format without inventing or losing values."""
        if self.bands and raster.stored_bands < self.channels:
            raise DataError(
                f"{raster.path} has {counted(raster.stored_bands, 'band')}, and {self.channels} "
                "are needed. Give files that have them all"
            )
        if raster.dtype.kind == "f" and self.bits <= 16:
            raise DataError(
                f"{raster.path} holds floating-point pixels, and {self.bits}-bit ones are needed. "
                "Convert it; or to train on floats, pass " + advice("bits", raster.bits)
            )

    def reader(self, raster: Raster) -> Callable[[slice, slice], Array]:
        """A function from a window's rows and columns to its pixels, (rows, columns, channels)."""
        self.check(raster)
        if self.size is None or self.size == raster.size:
            return lambda *window: self._finish(self._prepared(raster, *window), raster)
        resized = cache(lambda: self._finish(self._resized(raster, self.size), raster))
        return lambda rows, columns: resized()[rows, columns]

    def _prepared(self, raster: Raster, rows: slice, columns: slice) -> Array:
        """What comes before any resizing: the bands, the background, and NaN for no data."""
        values, missing = raster.read(rows, columns)
        level = BACKGROUNDS[self.background]
        if self.bands:
            values = values[:, :, : self.channels]
        elif not raster.alpha:
            values = values[:, :, : 3 if raster.bands >= 3 else 1]
        elif self.channels in (1, 3) or (raster.bits == 16 and level is None):
            values = values[:, :, :-1] if level is None else laid_on(values, level)
        if values.dtype == np.uint8 and values.shape[2] != self.channels and values.size:
            values = np.atleast_3d(np.asarray(as_picture(values).convert(MODES[self.channels])))
        if missing is not None and self.dtype.kind == "f":
            values = np.where(missing[:, :, : values.shape[2]], np.float32("nan"), values)
        if raster.bits > 16 >= self.bits and ((values < 0) | (values > 65_535)).any():
            raise DataError(
                f"{raster.path} holds values from {np.nanmin(values)} to {np.nanmax(values)}, and "
                "16 bits hold 0 to 65535. Rescale it; or to train on such values, pass "
                + advice("bits", 32)
            )
        return values

    def _resized(self, raster: Raster, size: Any) -> Array:
        """Bilinearly, from the pixels that have data."""
        plain = raster.bits == 8 and not raster.has_gaps
        plain = plain and not (raster.alpha and self.background != "none")
        if plain and isinstance(raster, Picture) and raster.orientation == UPRIGHT:
            image, mode = raster.decoded(), MODES[self.channels]  # the usual case, with no copy
            return _resize_picture(image if image.mode == mode else image.convert(mode), size)
        weighted = raster.has_gaps and self.dtype.kind == "f" and not self.former
        parts, whole = [], raster.size.block == raster.size
        for block in raster.size.blocks():  # each is narrowed, so that no large image is held
            values = self._prepared(raster, *block)
            if weighted:
                values = np.dstack([np.nan_to_num(values), ~np.isnan(values)])
            parts.append(values if whole else self._resize(values, Size(len(values), size.width)))
        values = self._resize(np.concatenate(parts), size)
        with np.errstate(invalid="ignore"):  # 0 / 0 where none of them has any
            return np.divide(*np.dsplit(values, 2)) if weighted else values

    def _resize(self, values: Array, size: Size) -> Array:
        if values.dtype == np.uint8 and not self.bands:
            return _resize_picture(as_picture(values), size)
        # Beyond 8-bit colour, Pillow takes one band at a time.
        values = values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)
        planes = np.dsplit(values, values.shape[2])
        return np.dstack([_resize_picture(as_picture(plane), size) for plane in planes])

    def _finish(self, values: Array, raster: Raster) -> Array:
        """What comes after: the channels of deep images, and the type."""
        if values.shape[2] != self.channels:
            values = self._recolored(values.astype(np.result_type(values, np.float32)), raster)
        if self.bits == 16 and raster.bits == 8:
            values = values * np.float32(self.white / 255)
        elif self.bits == 8 and raster.bits > 8:
            values = np.minimum(values.astype(np.float32) / np.float32(self.white / 255), 255)
        if self.bits <= 16 and values.dtype.kind == "f":
            values = np.rint(values)
        return values.astype(self.dtype, copy=False)

    def _recolored(self, values: Array, raster: Raster) -> Array:
        """Grey or RGB, with or without alpha, as another of those four."""
        planes = list(np.moveaxis(values, 2, 0))
        opaque = np.full_like(planes[0], 255 if raster.bits == 8 else 65_535)
        alpha = planes.pop() if len(planes) in (2, 4) else opaque
        if self.channels < 3 and len(planes) == 3:
            planes = [LUMA[0] * planes[0] + LUMA[1] * planes[1] + LUMA[2] * planes[2]]
        elif self.channels >= 3 and len(planes) == 1:
            planes *= 3
        return np.dstack([*planes, alpha][: self.channels])


def laid_on(values: Array, level: float) -> Array:
    """Pixels whose last band is alpha, over a background of that share of white."""
    white = np.iinfo(values.dtype).max
    opacity = values[:, :, -1:] / np.float32(white)
    mixed: Array = values[:, :, :-1] * opacity
    mixed += level * white * (1 - opacity)
    return np.rint(mixed, out=mixed).astype(values.dtype)


def as_picture(values: Array) -> Any:
    """(height, width, 1 to 4) values as a Pillow image."""
    from PIL import Image

    return Image.fromarray(values[:, :, 0] if values.shape[2] == 1 else values)


def _resize_picture(image: Any, size: Size) -> Array:
    from PIL.Image import Resampling

    return np.atleast_3d(np.asarray(image.resize((size.width, size.height), Resampling.BILINEAR)))


def nearest(side: int, new_side: int) -> Array:
    """For each row, or column, of a resized mask, the one that it is taken from."""
    from PIL import Image

    positions = Image.fromarray(np.arange(side, dtype=np.int32)[None])
    return np.asarray(positions.resize((new_side, 1), Image.Resampling.NEAREST)).ravel()


def resized_rows(block: Array, top: int, size: Size, new_size: Size) -> Iterator[tuple[int, Array]]:
    """What the rows from `top` of a mask give to its copy of `new_size`, in pieces, each with its
    first row there. Each pixel is taken from the nearest: a blend of two labels is a third."""
    if size == new_size:
        yield top, block
        return
    down, across = map(nearest, size, new_size)
    first, last = np.searchsorted(down, [top, top + len(block)]).tolist()
    for rows, _ in Size(last - first, new_size.width).blocks(BLOCK_PIXELS // block[0, 0].size):
        yield first + rows.start, block[down[first:last][rows] - top].take(across, axis=1)


def parse_size(size: Any, option: str = "size") -> Size:
    """(height, width), "HEIGHTxWIDTH", or one number for a square."""
    try:
        if isinstance(size, str):
            sides = [int(side) for side in size.lower().replace("×", "x").split("x")]
        else:
            sides = [operator.index(side) for side in (size if np.ndim(size) else [size])]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2) or min(sides) < 1 or isinstance(size, bool):
        raise UsageError(
            f'{option} is (height, width) in pixels, as in (90, 120) or "90x120", not {size!r}'
        )
    parsed = Size(sides[0], sides[-1])
    if parsed.pixels > MAX_PIXELS:
        raise UsageError(f"{option} {parsed} is above the limit of {MAX_PIXELS:,} pixels")
    return parsed
