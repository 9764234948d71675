"""Bringing images that were not read for a model into that model's terms."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minnet import older
from minnet.data.dataset import IGNORED, Array, Dataset
from minnet.data.images.converting import converted, nearest
from minnet.data.images.datasets import Photos, Segmentation
from minnet.data.images.legend import find_legend
from minnet.data.images.options import ImageOptions, MaskOptions
from minnet.data.images.raster import Windows, bits_of, possible
from minnet.data.images.readers import read_like
from minnet.data.images.translation import KnownCodes
from minnet.data.subset import View
from minnet.data.windows import OpenImage, Size
from minnet.notices import announce, quietly


def matched(data: Dataset, like: Mapping[str, Any]) -> Dataset:
    """`data` as the model's files were read: `like` is that model's `image_details`."""
    marks = like.get("no_data_values") or []
    if isinstance(data, Photos):
        data = _with_marks(data, marks)
        if isinstance(data, Segmentation):
            return _with_known_codes(older.named_like(data, like), like)
        return data
    if isinstance(data, View) or len(data.input_shape) != 3 or not (marks or "reader" in like):
        return data
    size = ImageOptions.like(like).resize_to if "reader" in like else None
    size = None if data.sizes() == {size} else size
    marks = possible(marks, data.input_dtype)
    if size and like["reader"] == Segmentation.reader:
        announce(f"The images are resized to {size}, as in training, and so are their masks.")
    has_nan = data.measured and data.input_dtype.kind == "f"
    return Prepared(data, size, marks) if size or marks or has_nan else data


def _with_marks(data: Photos, marks: list[float]) -> Photos:
    """Files may hold the model's no-data values without declaring them."""
    own = data.catalog.options.no_data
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
    other, options = copy.copy(data), replace(MaskOptions.like(like), threshold=None).changed()
    other.label(find_legend(data.mask_files, options, known))
    return other


class Prepared(View):
    """Images in memory, with their no-data values and size treated as those of files are."""

    def __init__(self, whole: Dataset, size: Size | None, marks: tuple[float, ...]) -> None:
        super().__init__(whole)
        bits, channels = bits_of(whole.input_dtype), whole.input_shape[2]
        self._options = ImageOptions(
            size, channels, bits, background="none", no_data=marks, bands=True, gaps=bool(marks)
        )
        self.input_dtype, self.slow = self._options.dtype, True
        self.measured |= bool(marks)
        if size:
            self._set_size(size)
            self.own_sizes = False

    def size(self, index: int) -> Size:
        return self._options.resize_to or self.whole.size(index)

    def open(self, index: int) -> OpenImage:
        image, size = self.whole.open(index), self.size(index)
        shape = (*image.size, self.input_shape[2])
        raster = Windows("an array", shape, self.whole.input_dtype, image.pixels, 0)
        raster.no_data = self._options.no_data or ()
        down, across = map(nearest, image.size, size)

        def mask(rows: slice, columns: slice) -> Array:
            y, x = down[rows], across[columns]
            if not (len(y) and len(x)):
                return np.empty((len(y), len(x)), np.int16)
            window = slice(y[0], y[-1] + 1), slice(x[0], x[-1] + 1)
            labels = np.where(raster.gaps(*window), np.int16(IGNORED), image.target(*window))
            return np.asarray(labels[np.ix_(y - y[0], x - x[0])])

        return OpenImage(
            size, converted(raster, self._options), mask if self.masks else image.target
        )

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.open(index).whole()

    def labels(self) -> Array | None:
        return self.whole.labels()

    def unresized(self) -> Dataset:
        marks = self._options.no_data or ()
        return Prepared(self.whole, None, marks) if self._options.size else self

    def outside(self, window: Size | None = None) -> dict[str, int]:
        window = window or Size(*self.input_shape[:2])
        full = Size(*self.whole.input_shape[:2])
        held = full.block.pixels + full.height * self.input_shape[1] if self._options.size else 0
        working = 32 * self.input_shape[2] * (window.pixels + held)  # as a few copies in floats
        return self.whole.outside(full if held else window) | {"resizing": working}
