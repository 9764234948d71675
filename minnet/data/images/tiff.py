"""TIFF files, read with tifffile. Only the strips or tiles under a window are decoded.

A file's pages may be samples, channels, rows, masks of validity or smaller copies.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, product
from operator import add
from typing import Any, BinaryIO

import numpy as np

from minnet import older
from minnet.advice import advice
from minnet.data.dataset import Array
from minnet.data.images.files import PathLike
from minnet.data.images.options import ImageOptions
from minnet.data.images.pictures import Picture
from minnet.data.images.position import PLACE_TAGS, Tag
from minnet.data.images.raster import (
    ORIENTATION_TAG,
    UPRIGHT,
    Pages,
    Raster,
    Windows,
    check_pixels,
)
from minnet.data.windows import Size, length, overlap
from minnet.errors import DataError

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # in either byte order; then BigTIFF's
METADATA_TAG, NO_DATA_TAG = 42112, 42113  # GDAL's
NO_DATA_COLOR = re.compile(r'<Item name="NODATA_VALUES">([^<]*)')  # in that metadata
JPEG = ("OJPEG", "JPEG", "JPEG_LOSSY", "ALT_JPEG")
PAGES_ARE_ROWS: Pages = ()
FEW_BANDS = 16  # as many as a multispectral camera has, and narrower than any real page
KEPT_BYTES = 8 * 2**20  # of decoded strips or tiles, since neighbouring windows overlap
CODEC_BYTES = 8 * 2**20  # tifffile, and the code and tables of a decoder
_PARSING = threading.RLock()  # a logger's filters must not change while another thread logs


@contextmanager
def open_tiff(source: PathLike | BinaryIO) -> Iterator[Any]:
    """tifffile logs what it finds odd, such as a no-data tag. Here that is an error, or nothing."""
    from tifffile import TiffFile

    logger, thread = logging.getLogger("tifffile"), threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _PARSING:
        logger.addFilter(from_elsewhere)
        try:
            with TiffFile(source, offset=0) as file:
                yield file
        finally:
            logger.removeFilter(from_elsewhere)


def open_pages(
    path: PathLike,
    stream: BinaryIO,
    options: ImageOptions,
    wanted: list[Pages] | None,
    labels: bool,
) -> list[Raster]:
    """The images of a file that is open as `stream`. See `open_images`."""

    def open_page(position: int) -> Raster:
        page = _checked(path, file.pages[position].aspage())
        if _needs_pillow(page):
            return Picture(path, stream, labels, position)
        raster = TiffPage(path, page, labels)
        return older.tiff_page(raster, labels) if options.former else raster

    with open_tiff(stream) as file:
        file.pages.cache = True  # each is looked at several times
        images, spare = (wanted, 0) if wanted else _list_images(path, file, options.pages or "auto")
        tags, rasters = file.pages.first.tags, []
        color = NO_DATA_COLOR.search(str(tags.valueof(METADATA_TAG)))
        declared = color[1].split() if color else str(tags.valueof(NO_DATA_TAG, "")).split()
        place = _place_tags(file.pages.first)
        for pages in images:
            raster = _joined(list(map(open_page, pages))) if pages else _from_rows(path, file)
            raster.pages, raster.tiff, raster.declared = pages, True, declared
            own = _place_tags(file.pages[pages[0]].aspage()) if pages and pages[0] else ()
            raster.place_tags = own or place
            if options.gaps and pages:
                raster.coverage = _mask_page(raster, file)
            rasters.append(raster)
        rasters[0].spare_pages = spare
        return rasters


def _list_images(path: PathLike, file: Any, meaning: str) -> tuple[list[Pages], int]:
    """The pages of each image, and how many pages none of them uses.

    `meaning` is what the pages are: "samples", "channels", "first" (only that one counts), or
    "auto" for channels where the file says so and samples otherwise.
    """
    total, first = len(file.pages), file.pages[0]
    # Each page points to the next, and tifffile stops quietly where that chain breaks.
    file.filehandle.seek(file.pages.next_page_offset)
    if any(file.filehandle.read(file.tiff.offsetsize)):
        raise EOFError(f"it breaks off after page {total}")
    if total == 1 and file.is_imagej and file.series[0].size > first.size:
        raise DataError(
            f"{path} is an ImageJ stack that lists only its first page, as those over 4 GiB do. "
            "Save it as OME-TIFF or BigTIFF"
        )
    if meaning in ("auto", "channels") and _pages_are_rows(file):
        _checked(path, file.pages[-1].aspage())
        return [PAGES_ARE_ROWS], 0
    further = () if meaning == "first" else range(1, total)
    full = [0, *(at for at in further if not _is_copy(file.pages[at].aspage(), first))]
    grid = np.reshape(full, (1, -1) if meaning == "channels" else (-1, 1))
    if meaning == "auto" and len(full) > 1 and (file.is_imagej or file.is_ome or file.is_shaped):
        series = file.series[0]  # these formats name their axes
        axes = series.axes[: series.ndim - first.ndim]
        if "C" in axes and np.prod(shape := series.shape[: len(axes)]) == len(full):
            grid = np.moveaxis(grid.reshape(shape), axes.index("C"), -1)
    masks = sum(page.aspage().is_mask for page in file.pages[1:2])
    return list(map(tuple, grid.reshape(-1, grid.shape[-1]).tolist())), total - len(full) - masks


def _is_copy(page: Any, first: Any) -> bool:
    """Whether a page is a thumbnail, a level of a pyramid or a mask of transparency."""
    if page.subfiletype and (page.is_reduced or page.is_mask):
        return True
    shrunk = first.imagewidth / page.imagewidth  # slide scanners do not mark their levels
    return bool(shrunk > 1.5 and abs(first.imagelength / shrunk - page.imagelength) < 2)


def _mask_page(raster: Raster, file: Any) -> Raster | None:
    """The page that says where an image has data. It follows it, among its smaller copies."""
    with suppress(IndexError):
        for position in count(raster.pages[-1] + 1):
            page = file.pages[position].aspage()
            if not _is_copy(page, file.pages[raster.pages[0]].aspage()):
                break
            if page.is_mask and page.shaped[2:4] == raster.stored_size:
                return TiffPage(raster.path, page, labels=True)
    return None


def _place_tags(page: Any) -> tuple[Tag, ...]:
    """Text is given as bytes, since tifffile writes only ASCII otherwise."""
    tags = [page.tags[code] for code in PLACE_TAGS if code in page.tags]
    values = (tag.value.encode() if type(tag.value) is str else tag.value for tag in tags)
    return tuple((tag.code, tag.dtype, tag.count, next(values)) for tag in tags)


def _joined(pages: list[Raster]) -> Raster:
    """Pages that are the channels of one image."""
    first = pages[0]
    if len(pages) == 1:
        return first
    if len({(page.stored_size, page.dtype) for page in pages}) > 1:
        raise DataError(
            f"the pages of {first.path} differ in size or type, so they cannot be channels. "
            "Try " + advice("pages", "samples")
        )

    def read(rows: slice, columns: slice) -> Array:
        return np.dstack([page.shown(page.stored(rows, columns)) for page in pages])

    shape = (*first.stored_size, sum(page.stored_bands for page in pages))
    held = CODEC_BYTES + sum(max(0, page.held_bytes - CODEC_BYTES) for page in pages)
    raster = Windows(first.path, shape, first.dtype, read, held)
    raster.orientation = first.orientation
    return raster


def _pages_are_rows(file: Any) -> bool:
    """Given an array (height, width, 5), tifffile writes `height` pages of `width` by 5."""
    if len(file.pages) == 1 or not file.is_shaped or file.series[0].axes != "QYX":
        return False
    height, width, bands = file.series[0].shape
    narrow = bands <= FEW_BANDS or 4 * bands <= min(height, width)
    return bool(height == len(file.pages) and bands < min(height, width) and narrow)


def _from_rows(path: PathLike, file: Any) -> Raster:
    shape, dtype = file.series[0].shape, file.series[0].dtype

    def read(rows: slice, columns: slice) -> Array:
        window = np.empty((length(rows), length(columns), shape[2]), dtype)
        with open_tiff(path) as again:
            for row in range(len(window)):
                window[row] = again.pages[rows.start + row].asarray()[columns]
        return window

    return Windows(path, shape, dtype, read, CODEC_BYTES + 4096 * shape[0])  # each page's tags


def _checked(path: PathLike, page: Any) -> Any:
    """Refuse a page that has been cut short, or that is sound but of no use as an image."""
    from tifffile import TIFF

    if max(map(add, page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise EOFError("its pixels run past the end of the file")
    if max(page.shaped) >= 2**31:
        raise ValueError(f"it claims a shape of {page.shape}")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise DataError(
            f"{path} is compressed with {_name(page.compression)}, which minnet cannot decode. "
            "Save it with LZW or deflate"
        )
    if page.dtype is None or page.dtype.kind not in "buif" or page.imagedepth > 1:
        raise DataError(
            f"{path} holds {page.dtype} values of shape {page.shape}. Save it as pages of real "
            "numbers, or load it yourself and pass an array"
        )
    return page


def _needs_pillow(page: Any) -> bool:
    """Whether the page's colours must be converted to RGB, which tifffile leaves undone."""
    kind = _name(page.photometric)
    if kind == "RGB":  # with premultiplied alpha
        return list(map(_name, page.extrasamples)) == ["ASSOCALPHA"] and page.bitspersample == 8
    converted = kind == "YCBCR" and _name(page.compression) in JPEG  # by the decoder
    return kind in ("SEPARATED", "CIELAB", "YCBCR") and not converted


class TiffPage(Raster):
    """Keeps no file open. A *segment* is a strip or a tile, of all bands or of one."""

    gain = 1  # spreads values of a few bits from black to white
    lookup: Array | None = None  # what the values of the first band are shown as

    def __init__(self, path: PathLike, page: Any, labels: bool) -> None:
        self.path, self.page = path, page
        self._planes, _, height, width, self._interleaved = page.shaped
        self.stored_size = Size(height, width)
        self._segment = Size(min(page.rowsperstrip, height), width)
        if page.is_tiled:
            self._segment = Size(page.tilelength, page.tilewidth)
        self.dtype = self._dtype = np.dtype(np.uint8) if page.dtype == bool else page.dtype
        plain = page.compression == page.predictor == page.fillorder == 1 and not page.is_tiled
        self._plain = plain and page.bitspersample == 8 * self._dtype.itemsize
        orientation = int(page.tags.valueof(ORIENTATION_TAG, UPRIGHT))
        self.orientation = orientation if 1 <= orientation <= 8 else UPRIGHT
        self.lossy = _name(page.compression) in JPEG
        self.lerc = _name(page.compression) == "LERC" and self.dtype.kind == "f"
        self._describe_bands(page, labels)

        self.held_bytes = CODEC_BYTES + 100 * len(page.dataoffsets)
        if not self._plain:
            check_pixels(path, self._segment)
            self._decode, self._kept = page.decode, dict[int, Array]()  # the latest used come last
            segment_bytes = self._segment.pixels * self._interleaved * self._dtype.itemsize
            two_rows = 2 * self._planes * -(-width // self._segment.width)
            self._most_kept = min(max(two_rows, KEPT_BYTES // segment_bytes), len(page.dataoffsets))
            # While one segment is decoded there are its bytes, its pixels and a copy.
            self.held_bytes += (self._most_kept + 3) * segment_bytes

    def _describe_bands(self, page: Any, labels: bool) -> None:
        kind, bands = _name(page.photometric), self._planes * self._interleaved
        marked = any(_name(extra).endswith("ALPHA") for extra in page.extrasamples[-1:])
        picture = bands == (4 if kind in ("RGB", "YCBCR") else 2) and self.bits <= 16
        self.alpha = marked and picture
        # Of four deep bands, map programs mark the last as alpha only if it is; others always.
        meant = bands != 4 or (page.is_geotiff and "tifffile" not in page.software)
        self.mask_band = marked and not picture and meant
        self.bands = bands - self.alpha - self.mask_band
        if kind == "PALETTE":
            inverting = np.array_equal(self.colors[::-1], np.arange(256).repeat(3).reshape(-1, 3))
            if not (inverting or (page.parent.is_imagej and not labels)):  # those are for display
                self.use_palette(labels)
        elif page.bitspersample in ((1,) if labels else (1, 2, 4)):
            self.gain = 255 // (2**page.bitspersample - 1)

    @property
    def colors(self) -> Array:
        """The format asks for 16 bits a colour, and some programs write 8."""
        colors: Array = self.page.colormap.T
        return (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)

    def use_palette(self, labels: bool) -> None:
        if labels:
            self.palette = self.colors
        else:
            self.lookup, self.indexed, self.bands, self.dtype = self.colors, True, 3, np.dtype("u1")

    def stored(self, rows: slice, columns: slice) -> Array:
        height, width = self._segment
        down, across = -(-self.stored_size.height // height), -(-self.stored_size.width // width)
        shape = (length(rows), length(columns))
        window = np.zeros((*shape, self._planes, self._interleaved), self._dtype)
        touched = product(
            range(rows.start // height, -(-rows.stop // height)),
            range(columns.start // width, -(-columns.stop // width)),
            range(self._planes),
        )
        with open(self.path, "rb") as file:
            for row, column, plane in touched:
                index = (plane * down + row) * across + column
                top, left = row * height, column * width
                part = window[
                    overlap(slice(top, top + height), rows.start, rows.stop),
                    overlap(slice(left, left + width), columns.start, columns.stop),
                    plane,
                ]
                inside = overlap(rows, top, top + height), overlap(columns, left, left + width)
                if not self.page.databytecounts[index]:  # a sparse file leaves empty ones out
                    part[...] = self._left_out()
                elif self._plain:
                    self._read_plain(file, self.page.dataoffsets[index], *inside, part)
                else:
                    part[...] = self._decoded(file, index)[inside]
        return window.reshape(*shape, self._planes * self._interleaved)

    def _left_out(self) -> float:
        if NO_DATA_TAG not in self.page.tags:
            return 0
        return np.nan if self._dtype.kind == "f" else next(iter(self.no_data), 0)

    def _read_plain(
        self, file: BinaryIO, offset: int, rows: slice, columns: slice, out: Array
    ) -> None:
        """An uncompressed strip may be the whole image, so read only the rows that are wanted."""
        dtype, width = self._dtype.newbyteorder(self.page.parent.byteorder), self._segment.width
        step = max(1, len(out)) if length(columns) == width else 1
        for top in range(0, len(out), step):
            part, start = out[top : top + step], (rows.start + top) * width + columns.start
            file.seek(offset + start * self._interleaved * dtype.itemsize)
            part[...] = np.frombuffer(file.read(part.nbytes), dtype).reshape(part.shape)

    def _decoded(self, file: BinaryIO, index: int) -> Array:
        """One segment, (rows, columns, interleaved bands)."""
        page, segment = self.page, self._kept.pop(index, None)
        if segment is None:
            if len(self._kept) >= self._most_kept:
                del self._kept[next(iter(self._kept))]
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index])
            tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
            segment = self._decode(data, index, **tables)[0][0]
            if self.lerc:  # it keeps NaN in a mask of its own, which tifffile drops
                from imagecodecs import lerc_decode

                if (valid := lerc_decode(data, masks=True)[1]) is not None:
                    segment = np.where(valid.reshape(-1, *segment.shape[:2], 1)[0], segment, np.nan)
        self._kept[index] = segment
        return segment

    def shown(self, stored: Array) -> Array:
        pixels = stored[:, :, : self.stored_bands]
        pixels = pixels if self.gain == 1 else pixels * np.uint8(self.gain)
        if self.lookup is None:
            return pixels
        return np.concatenate([self.lookup[pixels[:, :, 0]], pixels[:, :, 1:]], 2, dtype="u1")


def _name(value: Any) -> str:
    """tifffile gives a tag's value as an enum if it knows it, and otherwise as a number."""
    return str(getattr(value, "name", value))
