"""Bringing an image of any size, type and number of bands to the shape and type in the options."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import Array
from minnet.data.images.options import BACKGROUNDS, ImageOptions
from minnet.data.images.pictures import MODES, Picture
from minnet.data.images.raster import UPRIGHT, Raster, ReadWindow
from minnet.data.windows import BLOCK_PIXELS, Size
from minnet.errors import DataError
from minnet.notices import counted

LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in grey, as in Pillow


def converted(raster: Raster, options: ImageOptions) -> ReadWindow:
    """A function from a window's rows and columns to its pixels, (rows, columns, channels).

    An image is refused if it cannot be converted without inventing or losing values.
    """
    if options.bands and raster.stored_bands < options.channels:
        raise DataError(
            f"{raster.path} has {counted(raster.stored_bands, 'band')}, and {options.channels} "
            "are needed. Give files that have them all"
        )
    if raster.dtype.kind == "f" and options.bits <= 16:
        raise DataError(
            f"{raster.path} holds floating-point pixels, and {options.bits}-bit ones are needed. "
            "Convert it; or to train on floats, pass " + advice("bits", raster.bits)
        )
    size = options.resize_to
    if size is None or size == raster.size:
        return lambda *window: _finished(_prepared(raster, options, *window), raster, options)
    resized = cache(lambda: _finished(_resized(raster, options, size), raster, options))
    return lambda rows, columns: resized()[rows, columns]


def _prepared(raster: Raster, options: ImageOptions, rows: slice, columns: slice) -> Array:
    """What comes before any resizing: the bands, the background, and NaN for no data."""
    values, missing = raster.read(rows, columns)
    level, channels = BACKGROUNDS[options.background], options.channels
    if options.bands:
        values = values[:, :, :channels]
    elif not raster.alpha:
        values = values[:, :, : 3 if raster.bands >= 3 else 1]
    elif channels in (1, 3) or (raster.bits == 16 and level is None):
        values = values[:, :, :-1] if level is None or raster.mask_band else _laid_on(values, level)
    if values.dtype == np.uint8 and values.shape[2] != channels and values.size:
        values = np.atleast_3d(np.asarray(as_picture(values).convert(MODES[channels])))
    if missing is not None and options.dtype.kind == "f":
        values = np.where(missing[:, :, : values.shape[2]], np.float32("nan"), values)
    if raster.bits > 16 >= options.bits and ((values < 0) | (values > 65_535)).any():
        raise DataError(
            f"{raster.path} holds values from {np.nanmin(values)} to {np.nanmax(values)}, and 16 "
            "bits hold 0 to 65535. Rescale it; or to train on such values, pass "
            + advice("bits", 32)
        )
    return values


def _resized(raster: Raster, options: ImageOptions, size: Size) -> Array:
    """Bilinearly, from the pixels that have data."""

    def resize(values: Array, size: Size) -> Array:
        if values.dtype == np.uint8 and not options.bands:
            return _resize_picture(as_picture(values), size)
        # Beyond 8-bit colour, Pillow takes one band at a time.
        values = values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)
        planes = np.dsplit(values, values.shape[2])
        return np.dstack([_resize_picture(as_picture(plane), size) for plane in planes])

    plain = raster.bits == 8 and not raster.has_gaps
    plain = plain and not (raster.alpha and options.background != "none")
    if plain and isinstance(raster, Picture) and raster.orientation == UPRIGHT:
        image, mode = raster.decoded(), MODES[options.channels]  # the usual case, with no copy
        return _resize_picture(image if image.mode == mode else image.convert(mode), size)
    weighted = raster.has_gaps and options.heeds_gaps
    parts, whole = [], raster.size.block == raster.size
    for block in raster.size.blocks():  # each is narrowed, so that no large image is held
        values = _prepared(raster, options, *block)
        if weighted:
            values = np.dstack([np.nan_to_num(values), ~np.isnan(values)])
        parts.append(values if whole else resize(values, Size(len(values), size.width)))
    values = resize(np.concatenate(parts), size)
    with np.errstate(invalid="ignore"):  # 0 / 0 where none of them has any
        return np.divide(*np.dsplit(values, 2)) if weighted else values


def _finished(values: Array, raster: Raster, options: ImageOptions) -> Array:
    """What comes after: the channels of deep images, and the type."""
    if values.shape[2] != options.channels:  # grey or RGB, with or without alpha, as another
        planes = list(np.moveaxis(values.astype(np.result_type(values, np.float32)), 2, 0))
        opaque = np.full_like(planes[0], 255 if raster.bits == 8 else 65_535)
        alpha = planes.pop() if len(planes) in (2, 4) else opaque
        if options.channels < 3 and len(planes) == 3:
            planes = [LUMA[0] * planes[0] + LUMA[1] * planes[1] + LUMA[2] * planes[2]]
        elif options.channels >= 3 and len(planes) == 1:
            planes *= 3
        values = np.dstack([*planes, alpha][: options.channels])
    step = (options.white or 65_535) / 255
    if options.bits == 16 and raster.bits == 8:
        values = values * np.float32(step)
    elif options.bits == 8 and raster.bits > 8:
        values = np.minimum(values.astype(np.float32) / np.float32(step), 255)
    if options.bits <= 16 and values.dtype.kind == "f":
        values = np.rint(values)
    return values.astype(options.dtype, copy=False)


def _laid_on(values: Array, level: float) -> Array:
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
