"""The data sets of image files: without labels, with one label each, and with masks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from minnet.advice import phrase
from minnet.data.dataset import (
    IGNORED,
    MAX_CLASSES,
    Array,
    ClassCounts,
    Dataset,
    Indices,
    Task,
    digest,
)
from minnet.data.depth import DIM
from minnet.data.images.colors import class_colors
from minnet.data.images.converting import converted
from minnet.data.images.detecting import Inventory
from minnet.data.images.files import related
from minnet.data.images.legend import Legend
from minnet.data.images.maskfiles import SCANNED_PIXELS, codes_of
from minnet.data.images.options import OWN
from minnet.data.images.raster import Raster
from minnet.data.windows import OpenImage, Size, length
from minnet.errors import DataError
from minnet.notices import announce, counted

KEPT_BYTES = 2**28  # of large images stay decoded while crops are taken from them; but at least one
MOST_NUMBERED = 20  # whole numbers; more, with few images each, are quantities such as ages
UNSEEN = -2  # the class index of a code that no mask had when the set was opened
MAPPING_BYTES = 40  # for each pixel, while a mask's values become class indices


class Photos(Dataset):
    """Image files, decoded when asked for. `paths[i]` is the file behind sample i."""

    reader = "photos"
    arguments: Mapping[str, Any] = {}  # the folders and options that were given, to read them again
    white = 0  # the value that stands for white in the samples, if that is known

    def __init__(self, found: Inventory) -> None:
        self.catalog, self.paths = found.catalog, found.catalog.paths
        options = self.catalog.options
        self.own_sizes = options.size == OWN and len(found.sizes) > 1
        self.input_shape = (*(options.resize_to or self.catalog.largest), options.channels)
        self.input_dtype = options.dtype
        deep_bands = bool(options.bands) and options.bits == 16
        dim = 0 < options.peak < DIM and options.white != 65_535
        self.measured = options.dtype.kind == "f" or deep_bands or dim
        if options.scale_known and options.bits <= 16:
            self.white = 255 if options.bits == 8 else options.white or 65_535
        self._lengths = found.lengths
        self._fixed_bytes, self._bytes_per_pixel = found.working_bytes()
        large = found.having["large"]
        pixel_bytes = 5 if options.bits == 8 else 12  # of an image and its mask, decoded
        costs = [pixel_bytes * self.catalog.size(index).pixels for index in large]
        fitting = max(1, int(np.searchsorted(np.cumsum(costs), KEPT_BYTES)))
        self._to_keep = dict(zip(large[:fitting], costs, strict=False))  # bytes, by sample
        self._kept: dict[object, Raster] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def __len__(self) -> int:
        return len(self.paths)

    def size(self, index: int) -> Size:
        return self.catalog.options.resize_to or self.catalog.size(index)

    def open(self, index: int) -> OpenImage:
        catalog, size = self.catalog, self.size(index)

        @cache
        def raster() -> Raster:  # nothing is opened for one who wants only a label
            return self._kept.get(index) or catalog.unchanged(index, catalog.open(index, True))

        reader = cache(lambda: converted(raster(), catalog.options))

        def pixels(rows: slice, columns: slice) -> Array:
            if index in self._to_keep and length(columns) < size.width:
                self._kept[index] = raster()
            return reader()(rows, columns)

        blank = np.nan if catalog.options.heeds_gaps else 0
        return OpenImage(size, pixels, self._target_reader(index, raster), blank)

    def _target_reader(self, index: int, image: Callable[[], Raster]) -> Callable[..., Any]:
        return lambda rows, columns: self.target(index)

    def sample(self, index: int) -> tuple[Array, Any]:
        x, y = self.open(index).whole()
        return np.require(x, requirements=["C", "W"]), y

    def target(self, index: int) -> Any:
        return None

    def groups(self) -> Array | None:
        return None if self.catalog.options.former else related(self.paths)

    def announce_resizing(self) -> None:
        """Say so if masks will be predicted at another size than their images have."""
        if resized := self.catalog.resized:
            announce(
                f"Resized {counted(resized, 'image')} to {self.size(0)}, the size in training. "
                + phrase("minnet.data.read_photos(..., own_size=True)", "--size own")
                + " predicts at full resolution."
            )

    def outside(self, window: Size | None = None) -> dict[str, int]:
        window = window or Size(*self.input_shape[:2])
        decoder = self._fixed_bytes + self._bytes_per_pixel * window.pixels
        decoder += sum(self._to_keep.values()) * (window.width < self.input_shape[1])
        return {"image decoder": decoder, "file list": self._list_bytes()}

    def _list_bytes(self) -> int:
        return self.catalog.nbytes

    def details(self) -> dict[str, Any]:
        shape = {"input_shape": list(self.input_shape), "dtype": self.input_dtype.name}
        return {"reader": self.reader} | shape | self.catalog.options.remembered()

    def fingerprint(self) -> str:
        """Covers every name and file length, and not where the folder is."""
        return digest(super().fingerprint(), self.paths.packed, self._lengths)

    def _sample_digest(self, index: int) -> str:
        """The same as for the whole sample, but holding only a few rows at a time."""
        image = self.open(index)

        def in_pieces(read: Any, dtype: Any, shape: tuple[int, ...]) -> Iterator[bytes]:
            rows = (read(*block).tobytes() for block in image.size.blocks())
            return chain([f"{np.dtype(dtype).str}{shape}".encode()], rows)

        x = in_pieces(image.pixels, self.input_dtype, (*image.size, self.input_shape[2]))
        if self.masks:
            return digest(x, in_pieces(image.target, np.int16, tuple(image.size)))
        return digest(x, None if self.target_shape is None else np.asarray(self.target(index)))


class LabelledPhotos(Photos):
    """`labels` has one for each sample; a tuple is yes/no labels. `column` is where they stood in
    a table, if they did."""

    reader = "images"

    def __init__(self, found: Inventory, labels: list[Any], column: Any) -> None:
        super().__init__(found)
        self._column = column
        self._distinct: list[Any] = sorted(set(labels))
        index_of = {label: index for index, label in enumerate(self._distinct)}
        self._labels = np.fromiter(map(index_of.get, labels), np.int32, len(self))
        self._labels.flags.writeable = False
        first, count = self._distinct[0], len(self._distinct)
        many = isinstance(first, int) and count > max(MOST_NUMBERED, len(self) / 4)
        self.target_names = tuple(map(str, column)) if isinstance(first, tuple) else None
        values = many or isinstance(first, float | tuple)
        self._set_task("regression" if values else "classification")

    def _set_task(self, task: Task) -> None:
        if self.target_names:
            self.target_shape = (len(self.target_names),)
        elif task == "regression":
            self.classes, self.target_shape, self.target_form = None, (1,), "flat"
        elif (count := len(self._distinct)) > MAX_CLASSES:
            raise DataError(f"there are {count:,} classes, and the limit is {MAX_CLASSES:,}")
        else:
            self.classes, self.target_shape, self.target_form = self._distinct, (), "plain"

    def with_task(self, task: Task) -> Any:
        if isinstance(self._distinct[0], str | tuple):
            return super().with_task(task)
        other = copy.copy(self)
        other._set_task(task)
        return other

    def target(self, index: int) -> Any:
        if self.classes is None:
            return np.array(self._distinct[self._labels[index]], np.float64, ndmin=1)
        return self._labels[index]

    def labels(self) -> Array | None:
        return None if self.classes is None else self._labels

    def _list_bytes(self) -> int:
        return super()._list_bytes() + self._labels.nbytes

    def details(self) -> dict[str, Any]:
        table = {} if self._column is None else {"target": self._column, "task": self.task}
        return super().details() | table | ({"yes_no": True} if self.target_names else {})

    def fingerprint(self) -> str:
        if self._column is None:  # the files' names hold their labels
            return super().fingerprint()
        return digest(super().fingerprint(), self._labels, self._distinct)


class Segmentation(Photos):
    """Images with a class for each pixel. `mask_paths[i]` belongs to `paths[i]`."""

    reader = "segmentation"

    def __init__(self, found: Inventory, legend: Legend, naming: dict[str, str]) -> None:
        super().__init__(found)
        self.target_shape, self._naming = self.input_shape[:2], naming
        self._fixed_bytes += legend.census.held_bytes
        self._bytes_per_pixel += MAPPING_BYTES
        if self.catalog.resized:
            scanned = min(max(size.pixels for size in found.sizes), SCANNED_PIXELS)
            self._fixed_bytes += 24 * scanned + MAPPING_BYTES * self.size(0).pixels
        self.label(legend)

    def label(self, legend: Legend) -> None:
        """Take the masks, and their classes, from `legend`."""
        census, self.classes = legend.census, legend.classes
        catalog = census.masks.catalog  # gaps are not sought again if there were none
        catalog = replace(catalog, options=replace(catalog.options, gaps="gaps" in census.first))
        self.mask_files, self.mask_paths = replace(census.masks, catalog=catalog), catalog.paths
        # To match them to a model's later, unless the user or a model has said what they mean.
        self.plain_codes = None if legend.explained else (census.totals, census.index_colors)
        self._options, self._palette = legend.remembered(), legend.palette()

        index_of = legend.class_indices()
        self._codes = np.array(sorted(index_of), np.int32)
        self._indices = np.array([index_of[code] for code in sorted(index_of)], np.int16)
        self._byte_indices = np.array([index_of.get(c, UNSEEN) for c in range(256)], np.int16)

        # A sparse table of counts: mask i owns the entries from starts[i] to starts[i + 1].
        self._entry_starts = np.array(census.starts, np.int64)
        self._entry_pixels = np.array(census.pixels, np.int64)
        self._entry_classes = self._indices[np.searchsorted(self._codes, census.codes)]

    def _target_reader(self, index: int, image: Callable[[], Raster]) -> Callable[..., Any]:
        masks, size, key = self.mask_files, self.size(index), ("mask", index)

        @cache
        def rasters() -> tuple[Raster, Raster | None]:
            mask = self._kept.get(key) or masks.catalog.unchanged(index, masks.open(index))
            if index in self._kept and not mask.tiff:
                self._kept[key] = mask
            return mask, image() if self.catalog.options.heeds_gaps else None

        if size == self.catalog.size(index):
            return lambda *at: self._classes_of(codes_of(masks.values(*rasters(), *at)), index)
        resized = cache(lambda: self._classes_of(masks.resized(*rasters(), size), index))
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
            mask[self._codes[places] != codes] = UNSEEN
        if mask.min(initial=0) == UNSEEN:
            raise DataError(
                f"the mask {self.mask_paths.file(index)} has a label that it did not have when "
                "the data was opened. Read the data again"
            )
        return np.asarray(mask)

    def unresized(self) -> "Segmentation":
        """The same samples at the size of their files, to score masks as they are delivered."""
        if not self.catalog.resized:
            return self
        other, largest = copy.copy(self), self.catalog.largest
        other.catalog = replace(self.catalog, options=replace(self.catalog.options, size=OWN))
        other.own_sizes, other.target_shape = True, tuple(largest)
        other.input_shape = (*largest, self.input_shape[2])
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

    def _list_bytes(self) -> int:
        table = self._entry_starts.nbytes + self._entry_pixels.nbytes + self._entry_classes.nbytes
        drawings = sum(50 + len(drawing) for drawing in self.mask_files.drawings)
        masks = self.mask_files.catalog.nbytes - self.catalog.sizes.nbytes  # which the two share
        return self.catalog.nbytes + masks + table + drawings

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
