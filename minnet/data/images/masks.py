"""Decoding masks to codes (see colors.py)."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from minnet.data.dataset import IGNORED, Array
from minnet.data.images.annotations import ITS_IMAGE, read_annotations
from minnet.data.images.catalog import Catalog, open_image
from minnet.data.images.colors import COLOR
from minnet.data.images.pixels import as_picture, resized_rows
from minnet.data.images.raster import ArrayRaster, Raster, reading
from minnet.data.images.shapes import draw
from minnet.data.windows import Size
from minnet.errors import DataError

MID_GREY = 128
SCANNED_PIXELS = 2**22  # of a mask at once, while a set is checked


@dataclass(frozen=True)
class MaskDecoder:
    """How the pixels of a mask file become codes."""

    palette_colors: bool = False  # read a palette's colours, not its indices
    threshold: int | None = None
    black_drawn: bool = False  # read opaque black as white, to tell it from what is transparent
    shape_names: Mapping[int, str] = field(default_factory=dict)  # for the labels of shapes
    keeps_no_data: bool = False  # the value that a file declares as no data is a class

    def open(self, masks: Catalog, index: int) -> Raster:
        path, pages = masks.place(index)
        if masks.drawings:
            return draw(path, masks.drawings[index], self.shape_names)
        if path.lower().endswith(".json"):  # labelme's, in a data set from an older pickle
            shapes = read_annotations(path).shapes[ITS_IMAGE]
            return draw(path, json.dumps([masks.size(index), shapes]).encode(), self.shape_names)
        if path.lower().endswith(".npy"):
            return _open_array(path)
        how = masks.how if masks.how.labels else replace(masks.how, labels=True)  # an older pickle
        raster = open_image(path, pages, how)
        if raster.bands not in (1, 3):
            raise DataError(
                f"the mask {raster.path} has {raster.bands} bands. A mask has one, of class "
                "numbers, or three of colour. Check that images and masks are not swapped"
            )
        if not masks.how.former:  # map programs declare 0 even where it is the background
            raster.doubted = 0 in raster.no_data
            kept = (m for m in raster.no_data if m < 0 or (m > 0 and not self.keeps_no_data))
            raster.no_data = tuple(kept)
        return raster

    def values(self, raster: Raster, image: Raster | None, rows: slice, columns: slice) -> Array:
        """A window as (h, w) uint8 or int32 codes, or as (h, w, 3) uint8 colours.

        It is void where the mask has no data, or its `image` has none.
        """
        window, missing = raster.read(rows, columns)
        void = np.zeros((1, 1), bool) if image is None else image.gaps(rows, columns)
        if missing is not None:
            void = void | missing.all(axis=2)
            window = np.where(void[:, :, None], 0, window)
        values = self._decoded(raster, window)
        return np.where(void, np.int32(IGNORED), codes_of(values)) if void.any() else values

    def _decoded(self, raster: Raster, window: Array) -> Array:
        if self.threshold is not None:
            return (self._levels(raster, window) >= self.threshold) * np.uint8(255)
        values = self._opaque(raster, window, self.palette_colors)
        if values.dtype == np.uint8:
            return values
        low, high = values.min(initial=0), values.max(initial=0)
        whole = values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
        if values.ndim == 3 or not whole or low < IGNORED or high >= COLOR:
            raise DataError(
                f"the mask {raster.path} holds values from {low} to {high}. Labels are whole "
                f"numbers from 0 to {COLOR - 1:,}, one to a pixel, or -1 for none. Check that "
                "images and masks are not swapped"
            )
        return values.astype(np.int32)

    def _levels(self, raster: Raster, window: Array) -> Array:
        """How bright each pixel is, (h, w)."""
        values = self._opaque(raster, window, palette_colors=True)
        if values.ndim == 2 or values.dtype != np.uint8 or not values.size:
            return values if values.ndim == 2 else values.mean(axis=2)
        return np.asarray(as_picture(values).convert("L"))

    def _opaque(self, raster: Raster, window: Array, palette_colors: bool) -> Array:
        """Without alpha. Any colour may hide under a transparent pixel, so that is made 0."""
        values = window[:, :, : window.shape[2] - raster.alpha]
        if raster.palette is not None and palette_colors:
            values = raster.palette[values[:, :, 0]]
        elif values.shape[2] == 3 and values.dtype == np.uint16:
            values = (values >> 8).astype(np.uint8)
        if raster.alpha:
            if self.black_drawn:
                values = np.where(values.any(axis=2, keepdims=True), values, np.uint8(255))
            values = values * (window[:, :, -1:] > 0)
        return values[:, :, 0] if values.shape[2] == 1 else values

    def resized(self, raster: Raster, image: Raster | None, size: Size) -> Array:
        """All the mask's codes, at another size."""
        blocks = ((self.values(raster, image, *block), block[0].start) for block in scan(raster))
        parts = (part for block in blocks for _, part in resized_rows(*block, raster.size, size))
        return np.concatenate(list(map(codes_of, parts)))

    def split_level(self, masks: Catalog, indices: Iterable[int]) -> int | None:
        """The threshold that best parts dark from bright in some masks; None if they are blank.

        This is Otsu's method: the two sides' means lie furthest apart, weighted by their sizes.
        """
        rasters = (self.open(masks, index) for index in indices)
        blocks = (self._levels(one, one.read(*at)[0]) for one in rasters for at in scan(one))
        varied = (block for block in blocks if block.dtype.kind != "f" and np.ptp(block))
        counts = np.zeros(2**16)
        for block in islice(varied, 16):
            counts += np.bincount(block.astype(np.int32).clip(0, 2**16 - 1).ravel(), None, 2**16)
        (levels,) = counts.nonzero()
        if len(levels) < 2:
            return None
        counts = counts[levels]
        dark, dark_sum = counts.cumsum()[:-1], (counts * levels).cumsum()[:-1]
        bright = counts.sum() - dark
        low, high = dark_sum / dark, (counts @ levels - dark_sum) / bright
        best = np.argmax(dark * bright * (high - low) ** 2)
        middle = math.ceil((low[best] + high[best]) / 2)
        return MID_GREY if abs(middle - MID_GREY) < MID_GREY / 8 else middle


def scan(raster: Raster) -> Iterator[tuple[slice, slice]]:
    return raster.size.blocks(SCANNED_PIXELS)


def _open_array(path: str) -> Raster:
    """A .npy file of (height, width) labels, or of (height, width, 3) colours."""
    with reading(path):
        with open(path, "rb") as file:
            if b"'|O'" in file.readline(4096):  # the header's word for Python objects
                raise DataError(
                    f"the mask {path} holds pickled objects, as Cellpose's _seg.npy does, and "
                    "minnet unpickles nothing. Save the array of labels alone, or as a PNG"
                )
        pixels: Any = np.lib.format.open_memmap(path, mode="r")
    if pixels.ndim == 3 and len(pixels) == 1 and pixels.shape[2] > 4:
        pixels = pixels[0]
    is_color = pixels.shape[2:] == (3,) and pixels.dtype == np.uint8
    plain = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,)) and pixels.dtype.kind in "buif"
    if not pixels.size or not (plain or is_color):
        raise DataError(
            f"the mask {path} is an array of {pixels.shape} {pixels.dtype}. Save one class number "
            "for each pixel, (height, width); from one layer for each class, argmax gives that"
        )
    return ArrayRaster(path, np.atleast_3d(pixels.view("u1") if pixels.dtype == bool else pixels))


def codes_of(values: Array) -> Array:
    """(h, w) codes: uint8 where they fit, otherwise int32."""
    if values.ndim == 2:
        return values
    red, green, blue = values[:, :, 0], values[:, :, 1], values[:, :, 2]
    codes = np.full(red.shape, COLOR >> 24, np.int32)
    for channel in (red, green, blue):
        codes <<= 8
        codes |= channel
    np.copyto(codes, red, where=(red == green) & (green == blue))
    return codes


def in_patches(codes: Array) -> Array:
    """Whether each pixel is the corner of a 2x2 patch of one code, (h - 1, w - 1)."""
    corner = codes[:-1, :-1]
    same: Array = (
        (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    )
    return same
