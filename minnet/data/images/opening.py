"""The one way to open an image file, and the list of where each sample's image is."""

import os
import stat
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike, Paths
from minnet.data.images.options import ImageOptions
from minnet.data.images.pictures import Picture
from minnet.data.images.position import declared_no_data
from minnet.data.images.raster import FIRST_PAGE, UPRIGHT, Pages, Raster, possible, reading
from minnet.data.images.tiff import TIFF_STARTS, open_pages
from minnet.data.windows import Size
from minnet.errors import DataError


def open_images(
    path: PathLike,
    options: ImageOptions,
    wanted: list[Pages] | None = None,
    labels: bool = False,
    eager: bool = False,
) -> list[Raster]:
    """The pixels, validity and position of a file's images: all of them, or those `wanted`.

    Training, scoring and prediction all come here. With `labels` the file is a mask, so palette
    indices stay indices. `eager` says that all its pixels are about to be read.
    """
    with reading(path):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            raise DataError(f"{path} is empty, or not a file. Replace or remove it")
        with open(path, "rb") as file:
            if file.read(4) in TIFF_STARTS:  # whatever its name
                rasters = open_pages(path, file, options, wanted, labels)
            else:
                rasters = [picture := Picture(path, file, labels, 0, eager)]
                if not (wanted or picture.ends_properly):
                    picture.decoded()  # cameras append data to good files, so let the decoder judge
        for raster in rasters:
            _settle_gaps(raster, options)
        return rasters


def _settle_gaps(raster: Raster, options: ImageOptions) -> None:
    """Settle what marks no data, from what the file and those beside it declare."""
    if options.former:  # heeded only a TIFF's tag, and not for unsigned pixels
        if raster.dtype.kind in "if" and options.no_data is not None:
            raster.no_data = possible(map(_number, raster.declared), raster.dtype)
        raster.declared, raster.coverage = (), None
        return
    if raster.orientation != UPRIGHT and raster.position:
        raster.orientation = UPRIGHT  # map programs turn nothing
    if options.no_data is None or not options.gaps:
        raster.declared, raster.mask_band, raster.coverage = (), False, None
        return
    if (raster.alpha or raster.clear is not None) and raster.position:
        if raster.alpha:  # nothing shows through a map
            raster.mask_band = options.clear_is_gap
        elif isinstance(raster.clear, int):
            raster.declared = [str(raster.clear)]
    raster.declared = declared_no_data(raster.path) or raster.declared
    numbers = list(map(_number, raster.declared))
    if len(numbers) == raster.bands and len(set(map(str, numbers))) > 1:
        raster.by_band, numbers = np.array(numbers), []
    numbers += () if raster.indexed else options.no_data
    raster.no_data = possible(numbers, raster.dtype)
    if raster.coverage is None and os.access(beside := f"{raster.path}.msk", os.F_OK):
        raster.coverage = open_images(beside, ImageOptions(gaps=False), [FIRST_PAGE])[0]
    if raster.coverage:
        if raster.coverage.stored_size != raster.stored_size:
            raise DataError(f"{raster.coverage.path} has another size than its image. Remove it")
        raster.held_bytes += raster.coverage.held_bytes


def _number(text: str) -> float:
    """Old Windows programs write infinity and NaN as 1.#INF and 1.#QNAN."""
    return np.nan if "#" in text or not text.strip() else float(text.replace(",", "."))


def photo_size(path: PathLike) -> Size:
    """A photo's upright (height, width), from its header."""
    return open_images(path, ImageOptions(gaps=False))[0].size


@dataclass(frozen=True)
class Catalog:
    """Each sample's file, pages and size. A file with several images is listed once for each."""

    paths: Paths
    sizes: Array  # (samples, 2) int32
    pages: dict[int, Pages]  # unless that is the first page alone
    options: ImageOptions
    labels: bool = False  # the files are masks

    def size(self, index: int) -> Size:
        return Size(*self.sizes[index].tolist())

    @property
    def largest(self) -> Size:
        """The most rows, and the most columns."""
        return Size(*self.sizes.max(axis=0).tolist())

    @property
    def resized(self) -> int:
        """How many of the images are delivered at another size than they have."""
        size = self.options.resize_to
        return int((self.sizes != size).any(axis=1).sum()) if size else 0

    def files(self) -> list[range]:
        """The samples of each file."""
        count = len(self.paths)
        starts = [index for index in range(count) if self.pages.get(index, ())[:1] in ((), (0,))]
        return [range(start, stop) for start, stop in pairwise([*starts, count])]

    def open(self, index: int, eager: bool = False) -> Raster:
        pages = self.pages.get(index, FIRST_PAGE)
        return open_images(self.paths.file(index), self.options, [pages], self.labels, eager)[0]

    def unchanged(self, index: int, raster: Raster) -> Raster:
        """The sample's raster, once it is known to have the size that it had."""
        if raster.size != self.size(index):
            raise DataError(
                f"{raster.path} is {raster.size}, and was {self.size(index)} when the data was "
                "opened. Put it back, or read the data again"
            )
        return raster

    @property
    def nbytes(self) -> int:
        return self.paths.nbytes + self.sizes.nbytes + 150 * len(self.pages)  # a dict's entry
