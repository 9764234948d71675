"""Which images a TIFF holds. Its pages may be samples, channels, rows, masks or smaller copies."""

from contextlib import suppress
from itertools import count
from typing import Any, BinaryIO

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import Array
from minnet.data.images.files import PathLike
from minnet.data.images.pictures import Picture
from minnet.data.images.raster import Raster
from minnet.data.images.sidecars import PLACE_TAGS, Tag
from minnet.data.images.tiff import CODEC_BYTES, TiffPage, check_page, needs_pillow, open_tiff
from minnet.data.windows import Size, length
from minnet.errors import DataError

Pages = tuple[int, ...]  # the positions in a file of the pages that make one image
FIRST_PAGE: Pages = (0,)
PAGES_ARE_ROWS: Pages = ()
FEW_BANDS = 16  # as many as a multispectral camera has, and narrower than any real page


def list_pages(path: PathLike, file: Any, meaning: str) -> tuple[list[Pages], int]:
    """The images of an open file, and how many of its pages none of them uses.

    `meaning` is what the pages are: "samples", "channels", "first" (only that one counts), or
    "auto" for channels where the file says so and samples otherwise.
    """
    _check_chain(path, file)
    if meaning in ("auto", "channels") and _pages_are_rows(file):
        check_page(path, file.pages[-1])
        return [PAGES_ARE_ROWS], 0
    file.pages.cache = True  # each is looked at several times
    images = [FIRST_PAGE] if meaning == "first" else _group(file, meaning)
    masks = sum(page.aspage().is_mask for page in file.pages[1:2])
    return images, len(file.pages) - sum(map(len, images)) - masks


def open_pages(
    path: PathLike, stream: BinaryIO, file: Any, pages: Pages, labels: bool, former: bool
) -> Raster:
    """One image of a file, which is open both as a `stream` of bytes and by tifffile."""
    chosen = [file.pages[position].aspage() for position in pages or FIRST_PAGE]
    parts: list[Raster] = []
    for position, page in zip(pages, chosen, strict=False):
        check_page(path, page)
        if needs_pillow(page):
            parts.append(Picture(path, stream, labels, position))
        else:
            parts.append(TiffPage(path, page, labels, former))
    raster = _Rows(path, file) if not parts else parts[0] if len(parts) == 1 else _Channels(parts)
    raster.place_tags = _place_tags(chosen[0]) or _place_tags(file.pages.first)
    return raster


def _place_tags(page: Any) -> tuple[Tag, ...]:
    """Text is given as bytes, since tifffile writes only ASCII otherwise."""
    tags = [page.tags[code] for code in PLACE_TAGS if code in page.tags]
    values = (tag.value.encode() if type(tag.value) is str else tag.value for tag in tags)
    return tuple((tag.code, tag.dtype, tag.count, next(values)) for tag in tags)


def mask_page(raster: Raster, file: Any, pages: Pages) -> Raster | None:
    """The page that says where an image has data. It follows it, among its smaller copies."""
    with suppress(IndexError):
        for position in count(pages[-1] + 1):
            page = file.pages[position].aspage()
            if page.is_mask and page.shaped[2:4] == raster.stored_size:
                return TiffPage(raster.path, page, labels=True, former=False)
            if not _is_copy(page, file.pages[pages[0]].aspage()):
                break
    return None


def _check_chain(path: PathLike, file: Any) -> None:
    """Each page points to the next, and tifffile stops quietly where that chain breaks."""
    pages = len(file.pages)
    file.filehandle.seek(file.pages.next_page_offset)
    if not pages or any(file.filehandle.read(file.tiff.offsetsize)):
        raise EOFError(f"it breaks off after page {pages}")
    if pages == 1 and file.is_imagej and file.series[0].size > file.pages[0].size:
        raise DataError(
            f"{path} is an ImageJ stack that lists only its first page, as those over 4 GiB do. "
            "Save it as OME-TIFF or BigTIFF"
        )


def _group(file: Any, meaning: str) -> list[Pages]:
    """The pages of each sample."""
    first = file.pages[0]
    full = [at for at, page in enumerate(file.pages) if not (at and _is_copy(page.aspage(), first))]
    if meaning == "auto" and len(full) > 1 and (file.is_imagej or file.is_ome or file.is_shaped):
        series = file.series[0]  # these formats name their axes
        axes = series.axes[: series.ndim - first.ndim]
        if "C" in axes and np.prod(series.shape[: len(axes)]) == len(full):
            grid = np.moveaxis(np.reshape(full, series.shape[: len(axes)]), axes.index("C"), -1)
            return list(map(tuple, grid.reshape(-1, grid.shape[-1]).tolist()))
    return [tuple(full)] if meaning == "channels" else [(position,) for position in full]


def _is_copy(page: Any, first: Any) -> bool:
    """Whether a page is a thumbnail, a level of a pyramid or a mask of transparency."""
    if page.is_reduced or page.is_mask:
        return True
    shrunk = first.imagewidth / page.imagewidth  # slide scanners do not mark their levels
    return bool(shrunk > 1.5 and abs(first.imagelength / shrunk - page.imagelength) < 2)


class _Channels(Raster):
    """Pages that are the channels of one image."""

    tiff = True

    def __init__(self, pages: list[Raster]) -> None:
        first, self._pages = pages[0], pages
        if len({(page.stored_size, page.dtype) for page in pages}) > 1:
            raise DataError(
                f"the pages of {first.path} differ in size or type, so they cannot be channels. "
                "Try " + advice("pages", "samples")
            )
        self.path, self.stored_size, self.dtype = first.path, first.stored_size, first.dtype
        self.bands, self.orientation = sum(page.stored_bands for page in pages), first.orientation
        self.held_bytes = CODEC_BYTES + sum(max(0, page.held_bytes - CODEC_BYTES) for page in pages)

    def stored(self, rows: slice, columns: slice) -> Array:
        return np.dstack([page.shown(page.stored(rows, columns)) for page in self._pages])


def _pages_are_rows(file: Any) -> bool:
    """Given an array (height, width, 5), tifffile writes `height` pages of `width` by 5."""
    if len(file.pages) == 1 or not file.is_shaped or file.series[0].axes != "QYX":
        return False
    height, width, bands = file.series[0].shape
    narrow = bands <= FEW_BANDS or 4 * bands <= min(height, width)
    return bool(height == len(file.pages) and bands < min(height, width) and narrow)


class _Rows(Raster):
    """Pages that are the rows of one image."""

    tiff = True

    def __init__(self, path: PathLike, file: Any) -> None:
        height, width, self.bands = file.series[0].shape
        self.path, self.stored_size, self.dtype = path, Size(height, width), file.series[0].dtype
        self.held_bytes = CODEC_BYTES + 4096 * height  # each page's tags

    def stored(self, rows: slice, columns: slice) -> Array:
        window = np.empty((length(rows), length(columns), self.bands), self.dtype)
        with open_tiff(self.path) as file:
            for row in range(len(window)):
                window[row] = file.pages[rows.start + row].asarray()[columns]
        return window
