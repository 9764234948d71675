"""The data set of images paired with masks."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from minnet.data.dataset import IGNORED, Array, ClassCounts, Indices, digest
from minnet.data.images.catalog import Catalog
from minnet.data.images.colors import class_colors
from minnet.data.images.labelling import find_classes
from minnet.data.images.legend import Legend
from minnet.data.images.masks import SCANNED_PIXELS, codes_of
from minnet.data.images.options import MaskOptions
from minnet.data.images.photos import Photos
from minnet.data.images.raster import Raster
from minnet.data.images.survey import Survey
from minnet.data.images.translation import KnownCodes
from minnet.data.windows import Size
from minnet.errors import DataError

UNKNOWN = -2  # the class index of a code that no mask had when the set was opened
MAPPING_BYTES = 40  # for each pixel, while a file's values become class indices


class Segmentation(Photos):
    """Images with a class for each pixel. `mask_paths[i]` belongs to `paths[i]`."""

    reader = "segmentation"

    def __init__(self, survey: Survey, masks: Catalog, naming: dict[str, str]) -> None:
        """It has no classes until `label` gives it some."""
        super().__init__(survey)
        self.mask_catalog, self.mask_paths, self._naming = masks, masks.paths, naming
        self.target_shape = self.input_shape[:2]
        self._bytes_per_pixel += MAPPING_BYTES
        if self.pixels.size is not None and set(survey.sizes) != {self.pixels.size}:
            scanned = min(max(size.pixels for size in survey.sizes), SCANNED_PIXELS)
            self._fixed_bytes += 24 * scanned + MAPPING_BYTES * self.pixels.size.pixels

    def label(self, options: MaskOptions, known: KnownCodes | None) -> Legend:
        """Read every mask and find the classes. `known` are the codes of a model to match."""
        legend = find_classes(self.mask_catalog, self.catalog, self.pixels.size, options, known)
        census, self.classes = legend.census, legend.classes
        # What `again.matched` needs, unless the user or a model has said what the codes mean.
        plain = not (known or legend.table or options.groups or options.threshold)
        self.plain_codes = (census.totals, census.index_colors) if plain else None
        self._options, self._palette = legend.remembered(), legend.palette()
        self._decoder, self._mask_bytes = census.decoder, census.held_bytes

        index_of = legend.class_indices()
        index_of |= {own: index_of[code] for own, code in census.renamed.items()}
        self._codes = np.array(sorted(index_of), np.int32)
        self._indices = np.array([index_of[code] for code in sorted(index_of)], np.int16)
        self._byte_indices = np.array([index_of.get(c, UNKNOWN) for c in range(256)], np.int16)

        # A sparse table of counts: mask i owns the entries from starts[i] to starts[i + 1].
        self._entry_starts = np.array(census.starts, np.int64)
        self._entry_pixels = np.array(census.pixels, np.int64)
        self._entry_classes = self._indices[np.searchsorted(self._codes, census.codes)]
        return legend

    def _target_reader(self, index: int, image: Callable[[], Raster]) -> Callable[..., Any]:
        decoder, masks, size = self._decoder, self.mask_catalog, self.size(index)
        key = ("mask", index)

        @cache
        def rasters() -> tuple[Raster, Raster | None]:
            mask = self._kept.get(key) or masks.unchanged(index, decoder.open(masks, index))
            if index in self._kept and not mask.tiff:
                self._kept[key] = mask
            return mask, image() if index in self.catalog.gapped else None

        if size == self.catalog.size(index):
            return lambda *at: self._classes_of(codes_of(decoder.values(*rasters(), *at)), index)
        resized = cache(lambda: self._classes_of(decoder.resized(*rasters(), size), index))
        return lambda rows, columns: resized()[rows, columns]

    def target(self, index: int) -> Any:
        """(H, W) int16 class indices, -1 where ignored."""
        return self.open(index).target(*self.size(index).whole)

    def _classes_of(self, codes: Array, index: int) -> Array:
        if codes.dtype == np.uint8:
            mask = self._byte_indices[codes]
        else:
            places = np.searchsorted(self._codes[:-1], codes)
            mask = self._indices[places]
            mask[self._codes[places] != codes] = UNKNOWN
        if mask.min(initial=0) == UNKNOWN:
            raise DataError(
                f"the mask {self.mask_paths.file(index)} has a label that it did not have when "
                "the data was opened. Read the data again"
            )
        return np.asarray(mask)

    def unresized(self) -> "Segmentation":
        """The same samples at the size of their files, to score masks as they are delivered."""
        if self.pixels.size is None or (self.catalog.sizes == self.pixels.size).all():
            return self
        other = copy.copy(self)
        other.pixels, other.own_sizes = replace(self.pixels, size=None), True
        other.target_shape = tuple(self.catalog.sizes.max(axis=0).tolist())
        other.input_shape = (*other.target_shape, self.pixels.channels)
        return other

    def class_counts(self, indices: Indices | None = None) -> ClassCounts:
        """Counted when the masks were checked, so no file is read."""
        counts, exposure = np.zeros((2, len(self._palette)), np.int64)
        for index in range(len(self)) if indices is None else indices:
            entries = slice(self._entry_starts[index], self._entry_starts[index + 1])
            labelled = self._entry_classes[entries] != IGNORED
            present = self._entry_classes[entries][labelled]
            pixels = self._entry_pixels[entries][labelled]
            np.add.at(counts, present, pixels)  # the members of a group share a class
            exposure[present] += pixels.sum()
        return ClassCounts(counts, exposure)

    def outside(self, window: Size | None = None) -> dict[str, int]:
        sizes = super().outside(window)
        return sizes | {"image decoder": sizes["image decoder"] + self._mask_bytes}

    def _list_bytes(self) -> int:
        table = self._entry_starts.nbytes + self._entry_pixels.nbytes + self._entry_classes.nbytes
        return self.catalog.nbytes + self.mask_catalog.nbytes - self.catalog.sizes.nbytes + table

    def details(self) -> dict[str, Any]:
        """Adds each class's look in the masks, and the options with every guess settled."""
        colors = class_colors(self.classes or [], {"palette": self._palette})
        looks = zip(self._palette, colors, strict=True)
        return super().details() | {
            "palette": [entry | {"color": list(color)} for entry, color in looks],
            "options": dict(self._options),
            "naming": dict(self._naming),
        }

    def fingerprint(self) -> str:
        pixels = self._entry_pixels.astype(np.int32)
        return digest(super().fingerprint(), self._entry_classes, pixels)
