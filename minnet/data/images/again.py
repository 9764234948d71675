"""Bringing data that was not read for a model into that model's terms."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array, Dataset
from minnet.data.images.catalog import possible
from minnet.data.images.options import ImageOptions, MaskOptions
from minnet.data.images.photos import Photos
from minnet.data.images.pixels import PixelFormat, nearest
from minnet.data.images.raster import Raster, bits_of
from minnet.data.images.readers import read_like
from minnet.data.images.segmentation import Segmentation
from minnet.data.images.translation import KnownCodes
from minnet.data.subset import View
from minnet.data.windows import OpenImage, Size
from minnet.errors import DataError
from minnet.notices import announce, quietly


def matched(data: Dataset, like: Mapping[str, Any]) -> Dataset:
    """`data` as the model's files were read: `like` is that model's `image_details`."""
    marks = like.get("no_data_values") or []
    if isinstance(data, Photos):
        data = _with_marks(data, marks)
        return _with_known_codes(data, like) if isinstance(data, Segmentation) else data
    if isinstance(data, View) or len(data.input_shape) != 3 or not (marks or "reader" in like):
        return data
    options = ImageOptions.like(like)
    depth = 8 * data.input_dtype.itemsize if data.input_dtype.kind == "u" else None
    if like["dtype"] == "float32" and {depth, options.bits} == {8, 16}:  # no-data made them floats
        raise DataError(
            f"the model was trained on {options.bits}-bit images, and these are {depth}-bit. "
            "Convert them; or give files, and " + advice("bits")
        )
    size = options.size if isinstance(options.size, Size) and "reader" in like else None
    size = None if data.sizes() == {size} else size
    marks = possible(marks, data.input_dtype)
    if size and like["reader"] == Segmentation.reader:
        announce(f"The images are resized to {size}, as in training, and so are their masks.")
    has_nan = data.measured and data.input_dtype.kind == "f"
    return Prepared(data, size, marks) if size or marks or has_nan else data


def _with_marks(data: Photos, marks: list[float]) -> Photos:
    """Files may hold the model's no-data values without declaring them."""
    own = data.catalog.how.no_data
    if own is None or set(marks) <= set(own) or not data.arguments:
        return data
    with quietly():
        return read_like(data.details(), **{**data.arguments, "no_data": [*marks, *own]})


def _with_known_codes(data: Segmentation, like: Mapping[str, Any]) -> Segmentation:
    """Masks may hold a model's labels in another form."""
    if data.plain_codes is None or like.get("palette") in (None, data.details()["palette"]):
        return data
    known, (totals, index_colors) = KnownCodes(like), data.plain_codes
    translation = known.translate(totals)
    by_palette = index_colors and (known.by_color or translation.explained < 1)
    if not (translation.codes or by_palette or known.contradicts(index_colors)):
        return data
    other = copy.copy(data)
    other.label(replace(MaskOptions.like(like), threshold=None).checked(), known)
    return other


class Prepared(View):
    """Images in memory, with their no-data values and size treated as those of files are."""

    def __init__(self, whole: Dataset, size: Size | None, marks: tuple[float, ...]) -> None:
        super().__init__(whole)
        bits, channels = bits_of(whole.input_dtype), whole.input_shape[2]
        self._pixels = PixelFormat(size, channels, bits, bands=True, gaps=bool(marks), former=False)
        self._marks, self.input_dtype, self.slow = marks, self._pixels.dtype, True
        self.measured |= bool(marks)
        if size:
            self._set_size(size)
            self.own_sizes = False

    def size(self, index: int) -> Size:
        return self._pixels.size or self.whole.size(index)

    def open(self, index: int) -> OpenImage:
        image, size = self.whole.open(index), self.size(index)
        raster = _Windows(image, self.whole.input_shape[2], self.whole.input_dtype, self._marks)
        down, across = map(nearest, image.size, size)

        def mask(rows: slice, columns: slice) -> Array:
            y, x = down[rows], across[columns]
            if not (len(y) and len(x)):
                return np.empty((len(y), len(x)), np.int16)
            window = slice(y[0], y[-1] + 1), slice(x[0], x[-1] + 1)
            labels = np.where(raster.gaps(*window), np.int16(IGNORED), image.target(*window))
            return np.asarray(labels[np.ix_(y - y[0], x - x[0])])

        return OpenImage(size, self._pixels.reader(raster), mask if self.masks else image.target)

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.open(index).whole()

    def labels(self) -> Array | None:
        return self.whole.labels()

    def unresized(self) -> Dataset:
        return Prepared(self.whole, None, self._marks) if self._pixels.size else self

    def outside(self, window: Size | None = None) -> dict[str, int]:
        window = window or Size(*self.input_shape[:2])
        full = Size(*self.whole.input_shape[:2])
        held = full.block.pixels + full.height * self.input_shape[1] if self._pixels.size else 0
        working = 32 * self.input_shape[2] * (window.pixels + held)  # as a few copies in floats
        return self.whole.outside(full if held else window) | {"resizing": working}


class _Windows(Raster):
    def __init__(self, image: OpenImage, bands: int, dtype: Any, marks: tuple[float, ...]) -> None:
        self.path, self.stored_size, self._image = "an array", image.size, image
        self.bands, self.dtype, self.no_data = bands, dtype, marks

    def stored(self, rows: slice, columns: slice) -> Array:
        return self._image.pixels(rows, columns)
