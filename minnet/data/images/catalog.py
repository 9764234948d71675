"""The one way to open an image file, and the list of where each sample's image is."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike, Paths
from minnet.data.images.pages import FIRST_PAGE, Pages, list_pages, mask_page, open_pages
from minnet.data.images.pictures import Picture
from minnet.data.images.raster import UPRIGHT, VAST, Raster, reading
from minnet.data.images.sidecars import declared_no_data
from minnet.data.images.tiff import NO_DATA_TAG, open_tiff
from minnet.data.windows import Size
from minnet.errors import DataError

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # in either byte order; then BigTIFF's


@dataclass(frozen=True)
class Reading:
    """What a file's values mean."""

    labels: bool = False  # it is a mask, so palette indices stay indices
    no_data: tuple[float, ...] | None = ()  # besides what the file declares; None heeds only NaN
    clear_is_gap: bool = False  # what is transparent in a map has no data
    eager: bool = False  # all the pixels are about to be read
    former: bool = False  # as before minnet 0.3, whose models and runs depend on it


def open_images(
    path: PathLike, pages: Pages | str, how: Reading
) -> tuple[dict[Pages, Raster], int]:
    """The pixels, validity and position of a file's images, and how many pages are left over.

    `pages` are those of one image, or their meaning in `list_pages`. Training, scoring and
    prediction all come here.
    """
    with _opened(path) as file:
        if file.read(4) not in TIFF_STARTS:
            return {FIRST_PAGE: _with_gaps(Picture(path, file, how.labels, 0, how.eager), how)}, 0
        with open_tiff(path) as tiff:
            images, spare = (
                list_pages(path, tiff, pages) if isinstance(pages, str) else ([pages], 0)
            )
            mark, rasters = tiff.pages.first.tags.valueof(NO_DATA_TAG), {}
            for image in images:
                raster = open_pages(path, file, tiff, image, how.labels, how.former)
                if how.no_data is not None and not how.former:
                    raster.coverage = mask_page(raster, tiff, image)
                rasters[image] = _with_gaps(raster, how, mark)
            return rasters, spare


def open_image(path: PathLike, pages: Pages | str = FIRST_PAGE, how: Reading = Reading()) -> Raster:
    """The first of `open_images`."""
    return next(iter(open_images(path, pages, how)[0].values()))


def _with_gaps(raster: Raster, how: Reading, mark: str | None = None) -> Raster:
    """Settle what marks no data, from a TIFF's `mark` and from the files beside the image."""
    marks: list[Any] = [mark]
    if how.former:  # heeded only the tag, and not for unsigned pixels
        marks, raster.coverage = marks * (raster.dtype.kind in "if"), None
    elif (raster.alpha or raster.clear is not None or raster.orientation != UPRIGHT) and (
        raster.position
    ):
        raster.orientation = UPRIGHT  # in a map nothing is turned, and nothing shows through
        raster.mask_band |= raster.alpha and how.clear_is_gap and how.no_data is not None
        marks += [raster.clear] * (isinstance(raster.clear, int) and not raster.alpha)
    if how.no_data is None:
        raster.coverage = None
        return raster
    if not how.former:
        marks = declared_no_data(raster.path) or marks
        if raster.coverage is None and os.access(beside := f"{raster.path}.msk", os.F_OK):
            raster.coverage = open_image(beside)
    numbers = [float(str(mark).replace(",", ".")) for mark in marks if mark not in (None, "")]
    raster.no_data = possible([*numbers, *(() if raster.indexed else how.no_data)], raster.dtype)
    if raster.coverage:
        if raster.coverage.stored_size != raster.stored_size:
            raise DataError(f"{raster.coverage.path} has another size than its image. Remove it")
        raster.held_bytes += raster.coverage.held_bytes
    return raster


def possible(marks: Iterable[float], dtype: np.dtype[Any]) -> tuple[float, ...]:
    """The no-data values that pixels of this type can have. Vast floats need no mention."""
    marks = dict.fromkeys(map(float, marks))
    if dtype.kind == "f":
        return tuple(mark for mark in marks if abs(mark) < VAST)
    whole = (int(mark) for mark in marks if mark % 1 == 0)
    return tuple(mark for mark in whole if np.iinfo(dtype).min <= mark <= np.iinfo(dtype).max)


@contextmanager
def _opened(path: PathLike) -> Iterator[BinaryIO]:
    with reading(path):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            raise DataError(f"{path} is empty, or not a file. Replace or remove it")
        with open(path, "rb") as file:
            yield file


def is_tiff(path: PathLike) -> bool:
    """By its first bytes, whatever its name."""
    with _opened(path) as file:
        return file.read(4) in TIFF_STARTS


def photo_size(path: PathLike) -> Size:
    """A photo's upright (height, width), from its header."""
    return open_image(path, "auto").size


@dataclass(frozen=True)
class Catalog:
    """Each sample's file, pages and size. A file with several images is listed once for each."""

    paths: Paths
    sizes: Array  # (samples, 2) int32
    pages: dict[int, Pages] = field(default_factory=dict)  # unless that is the first page alone
    how: Reading = Reading(former=True)  # the default is what an older pickle meant
    gapped: frozenset[int] = frozenset()  # the samples that may have pixels without data
    drawings: tuple[bytes, ...] = ()  # of masks that are shapes: see shapes.py

    def size(self, index: int) -> Size:
        return Size(*self.sizes[index].tolist())

    def place(self, index: int) -> tuple[str, Pages]:
        return self.paths.file(index), self.pages.get(index, FIRST_PAGE)

    def open(self, index: int) -> Raster:
        how = self.how if index in self.gapped or self.how.former else self._without_gaps
        return self.unchanged(index, open_image(*self.place(index), how))

    @cached_property
    def _without_gaps(self) -> Reading:
        """This spares the search for them, which costs more than decoding a small image."""
        return replace(self.how, no_data=None)

    def unchanged(self, index: int, raster: Raster) -> Raster:
        """The sample's raster, once it is known to have the size that it had."""
        if raster.size != self.size(index):
            raise DataError(
                f"{raster.path} is {raster.size}, and was {self.size(index)} when the data was "
                "opened. Put it back, or read the data again"
            )
        return raster

    def files(self) -> list[range]:
        """The samples of each file."""
        count = len(self.paths)
        starts = [index for index in range(count) if self.pages.get(index, ())[:1] in ((), (0,))]
        return [range(start, stop) for start, stop in pairwise([*starts, count])]

    @property
    def nbytes(self) -> int:
        entries = 150 * len(self.pages) + 100 * len(self.gapped)
        entries += sum(50 + len(drawing) for drawing in self.drawings)
        return self.paths.nbytes + self.sizes.nbytes + entries
