"""The data set of image files."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from minnet.advice import phrase
from minnet.data.dataset import Array, Dataset, digest
from minnet.data.images.options import EDITION, OWN
from minnet.data.images.raster import Raster
from minnet.data.images.survey import DIM, Survey
from minnet.data.windows import OpenImage, Size, length
from minnet.notices import announce, counted

# Roboflow and Augmentor give each copy of an image a random ending, after its old extension.
RANDOM_ENDING = re.compile(r"\.rf\.[0-9a-f]{32}.*|\.\w{3,4}_[0-9a-f]{8}-[-0-9a-f]{27}$")
# These words mark a copy only if the original is there too.
COPY_ENDING = re.compile(
    r"([-_ ]+(aug[a-z]*|copy|[hv]?flip[a-z]*|rot(ated?|ation)?)[-_ ]?\(?\d*\)?)+$", re.IGNORECASE
)
COMPARED_BYTES = 2**22  # from the middle of files of one length, to tell whether they are copies
KEPT_BYTES = 2**28  # of large images stay decoded while crops are taken from them; but at least one


class Photos(Dataset):
    """Image files, decoded when asked for. `paths[i]` is the file behind sample i."""

    reader = "photos"
    arguments: Mapping[str, Any] = {}  # the folders and options that were given, for `as_recorded`
    _facts: Mapping[str, Any] = {}  # for `details`
    _to_keep: Mapping[int, int] = {}  # the bytes of each sample that stays decoded

    def __init__(self, survey: Survey) -> None:
        options, pixels, how = survey.options, survey.pixels, survey.catalog.how
        self.catalog, self.paths, self.pixels = survey.catalog, survey.catalog.paths, pixels
        self.own_sizes = pixels.size is None and len(survey.sizes) > 1
        largest = pixels.size or self.catalog.sizes.max(axis=0).tolist()
        self.input_shape, self.input_dtype = (*largest, pixels.channels), pixels.dtype
        self._resized = options.size is not None or len(survey.sizes) > 1
        self._pages, self._lengths = survey.pages, survey.lengths
        self._fixed_bytes, self._bytes_per_pixel = survey.working_bytes()
        peak = None
        if pixels.bits == 16 and not how.former:
            peak = options.peak or survey.peak or float(pixels.white)
        facts = {
            "edition": None if how.former else EDITION,
            "no_data_values": None if how.no_data == () else list(how.no_data or ()),
            "white": options.white,
            "pixel_peak": peak,
        }
        self._facts = {name: fact for name, fact in facts.items() if fact is not None}
        dim = peak is not None and peak < DIM
        self.measured = pixels.dtype.kind == "f" or dim or (pixels.bands and pixels.bits == 16)
        self._kept: dict[object, Raster] = {}
        large = survey.having["large"]
        pixel_bytes = 5 if pixels.bits == 8 else 12  # of an image and its mask, decoded
        costs = [pixel_bytes * self.catalog.size(index).pixels for index in large]
        fitting = max(1, int(np.searchsorted(np.cumsum(costs), KEPT_BYTES)))
        self._to_keep = dict(zip(large[:fitting], costs, strict=False))

    def __len__(self) -> int:
        return len(self.paths)

    def size(self, index: int) -> Size:
        return self.pixels.size or self.catalog.size(index)

    def open(self, index: int) -> OpenImage:
        # Nothing is opened for one who wants only a label.
        raster = cache(lambda: self._kept.get(index) or self.catalog.open(index))
        reader = cache(lambda: self.pixels.reader(raster()))

        def pixels(rows: slice, columns: slice) -> Array:
            if index in self._to_keep and length(columns) < self.size(index).width:
                self._kept[index] = raster()
            return reader()(rows, columns)

        blank = np.nan if self.input_dtype.kind == "f" and not self.pixels.former else 0
        return OpenImage(self.size(index), pixels, self._target_reader(index, raster), blank)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _kept={})

    def _target_reader(self, index: int, image: Callable[[], Raster]) -> Callable[..., Any]:
        return lambda rows, columns: self.target(index)

    def sample(self, index: int) -> tuple[Array, Any]:
        x, y = self.open(index).whole()
        return np.require(x, requirements=["C", "W"]), y

    def target(self, index: int) -> Any:
        return None

    def groups(self) -> Array | None:
        """The pages of a stack belong together, and so do an image and its copies."""
        if self.catalog.how.former:
            return None
        files = [self.paths.file(index) for index in range(len(self))]
        stems = {file: os.path.splitext(file)[0] for file in files}
        lengths = {file: os.path.getsize(file) for file in stems}
        present, equally_long = set(stems.values()), Counter(lengths.values())
        names, first_with, same_as = {}, dict[object, str](), {}
        for file, stem in stems.items():
            plain = COPY_ENDING.sub("", stem)
            names[file] = name = RANDOM_ENDING.sub("", plain if plain in present else stem)
            if equally_long[lengths[file]] > 1:
                with open(file, "rb") as opened:
                    opened.seek(max(0, lengths[file] - COMPARED_BYTES) // 2)
                    contents = lengths[file], hashlib.sha1(opened.read(COMPARED_BYTES)).digest()
                if first_with.setdefault(contents, name) != name:
                    same_as[name] = first_with[contents]
        originals = [same_as.get(names[file], names[file]) for file in files]
        distinct, keys = np.unique(originals, return_inverse=True)
        return keys if len(distinct) < len(self) else None

    def announce_resizing(self) -> None:
        """Say so if masks will be predicted at another size than their images have."""
        size = self.pixels.size
        if resized := size and int((self.catalog.sizes != size).any(axis=1).sum()):
            announce(
                f"Resized {counted(resized, 'image')} to {size}, the size in training. "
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
        """`size` is None where the files happened to have one size, and were left at it."""
        size = self.pixels.size
        return {
            "reader": self.reader,
            "input_shape": list(self.input_shape),
            "dtype": self.input_dtype.name,
            "size": OWN if size is None else list(size) if self._resized else None,
            "channels": self.pixels.channels,
            "bits": self.pixels.bits,
            "bands": self.pixels.bands,
            "pages": self._pages,
            "background": self.pixels.background,
            **self._facts,
        }

    def fingerprint(self) -> str:
        """Covers every name and file length, and not where the folder is."""
        return digest(super().fingerprint(), self.paths.packed, self._lengths)

    def _sample_digest(self, index: int) -> str:
        """The same as for the whole sample, but holding only a few rows at a time."""
        image = self.open(index)

        def in_pieces(read: Any, dtype: Any, shape: tuple[int, ...]) -> Iterator[bytes]:
            rows = (read(*block).tobytes() for block in image.size.blocks())
            return chain([f"{np.dtype(dtype).str}{shape}".encode()], rows)

        x = in_pieces(image.pixels, self.input_dtype, (*image.size, self.pixels.channels))
        if self.masks:
            return digest(x, in_pieces(image.target, np.int16, tuple(image.size)))
        return digest(x, None if self.target_shape is None else np.asarray(self.target(index)))


class ClassFolders(Photos):
    """The pickled runs of 0.1 look for this name here. It lets their model and history open."""

    target_shape = ()
