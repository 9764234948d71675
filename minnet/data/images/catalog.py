"""The one way to open an image file, and the list of where each sample's image is."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike, Paths
from minnet.data.images.pages import FIRST_PAGE, Pages, list_pages, open_pages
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


def open_image(path: PathLike, pages: Pages = FIRST_PAGE, how: Reading | None = None) -> Raster:
    """An image's pixels, validity and position. Training, scoring and prediction all come here."""
    how = how or Reading()
    with reading(path):
        if is_tiff(path):
            with open_tiff(path) as file:
                return _with_gaps(open_pages(path, file, pages, how.labels, how.former), file, how)
        return _with_gaps(Picture(path, how.labels, eager=how.eager), None, how)


def _with_gaps(raster: Raster, file: Any, how: Reading) -> Raster:
    """Settle what marks no data, from the open TIFF `file` and from the files beside the image."""
    marks = [file.pages.first.tags.valueof(NO_DATA_TAG)] if file else []
    if how.former:  # heeded only the tag, and not for unsigned pixels
        marks, raster.coverage = marks * (raster.dtype.kind in "if"), None
    else:
        marks = declared_no_data(raster.path) or marks
        if os.path.isfile(beside := f"{raster.path}.msk") and raster.coverage is None:
            raster.coverage = open_image(beside)
        unusual = raster.alpha or raster.clear is not None or raster.orientation != UPRIGHT
        if unusual and raster.position:  # in a map nothing is turned, and nothing shows through
            raster.orientation = UPRIGHT
            raster.mask_band |= raster.alpha and how.clear_is_gap and how.no_data is not None
            marks += [raster.clear] * (isinstance(raster.clear, int) and not raster.alpha)
    if how.no_data is None:
        raster.coverage = None
    else:
        numbers = [float(str(mark).replace(",", ".")) for mark in marks if mark not in (None, "")]
        numbers += () if raster.indexed else how.no_data
        raster.no_data = tuple(possible(numbers, raster.dtype))
    if raster.coverage:
        if raster.coverage.stored_size != raster.stored_size:
            raise DataError(f"{raster.coverage.path} has another size than its image. Remove it")
        raster.held_bytes += raster.coverage.held_bytes
    return raster


def possible(marks: list[float], dtype: np.dtype[Any]) -> Iterator[float]:
    """The no-data values that pixels of this type can have. Vast floats need no mention."""
    for mark in dict.fromkeys(map(float, marks)):
        if dtype.kind == "f":
            yield from [mark] if abs(mark) < VAST else []
        elif mark % 1 == 0 and np.iinfo(dtype).min <= mark <= np.iinfo(dtype).max:
            yield int(mark)


def is_tiff(path: PathLike) -> bool:
    """By its first bytes, whatever its name."""
    with reading(path):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            raise DataError(f"{path} is empty, or not a file. Replace or remove it")
        with open(path, "rb", buffering=0) as file:
            return file.read(4) in TIFF_STARTS


def list_images(path: PathLike, pages: str) -> tuple[list[Pages], int]:
    """The images of a file, and how many pages are left over. See `list_pages`."""
    return list_pages(path, pages) if is_tiff(path) else ([FIRST_PAGE], 0)


def photo_size(path: PathLike) -> Size:
    """A photo's upright (height, width), from its header."""
    return open_image(path, list_images(path, "auto")[0][0]).size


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
        return self.unchanged(index, open_image(*self.place(index), self.how))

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
