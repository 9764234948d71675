"""One page of a TIFF, read with tifffile. Only the strips or tiles under a window are decoded."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, BinaryIO

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike
from minnet.data.images.raster import ORIENTATION_TAG, UPRIGHT, Raster, check_pixels, reading
from minnet.data.windows import Size, length, overlap
from minnet.errors import DataError

KEPT_BYTES = 8 * 2**20  # of decoded strips or tiles, since neighbouring windows overlap
CODEC_BYTES = 8 * 2**20  # tifffile, and the code and tables of a decoder
JPEG = ("OJPEG", "JPEG", "JPEG_LOSSY", "ALT_JPEG")
NO_DATA_TAG = 42113  # GDAL's
_PARSING = threading.RLock()  # a logger's filters must not change while another thread logs


@contextmanager
def open_tiff(path: PathLike) -> Iterator[Any]:
    """tifffile logs what it finds odd, such as a no-data tag. Here that is an error, or nothing."""
    from tifffile import TiffFile

    logger, thread = logging.getLogger("tifffile"), threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _PARSING, reading(path):
        logger.addFilter(from_elsewhere)
        try:
            with TiffFile(path) as file:
                yield file
        finally:
            logger.removeFilter(from_elsewhere)


def needs_pillow(page: Any) -> bool:
    """Whether the page's colours must be converted to RGB, which tifffile leaves undone."""
    kind, jpeg = _name(page.photometric), _name(page.compression) in JPEG
    premultiplied = [_name(extra) for extra in page.extrasamples] == ["ASSOCALPHA"]
    if kind == "RGB" and premultiplied and page.bitspersample == 8:
        return True
    return kind in ("SEPARATED", "CIELAB") or (kind == "YCBCR" and not jpeg)


def check_page(path: PathLike, page: Any) -> None:
    """Refuse a page that has been cut short, or that is sound but of no use as an image."""
    from tifffile import TIFF

    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise EOFError("its pixels run past the end of the file")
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


class TiffPage(Raster):
    """Keeps no file open. A *segment* is a strip or a tile, of all bands or of one."""

    tiff = True

    def __init__(self, path: PathLike, page: Any, labels: bool, former: bool) -> None:
        self.path, self._page, self._decode = path, page, page.decode
        self._planes, _, height, width, self._interleaved = page.shaped
        self.stored_size = Size(height, width)
        self._segment = Size(min(page.rowsperstrip, height), width)
        if page.is_tiled:
            self._segment = Size(page.tilelength, page.tilewidth)
        self.dtype = self._dtype = np.dtype(np.uint8) if page.dtype == bool else page.dtype
        plain = page.compression == page.predictor == page.fillorder == 1 and not page.is_tiled
        self._plain = plain and page.bitspersample == 8 * self._dtype.itemsize
        if not self._plain:
            check_pixels(path, self._segment)
        orientation = int(page.tags.valueof(ORIENTATION_TAG, UPRIGHT))
        self.orientation = orientation if 1 <= orientation <= 8 else UPRIGHT
        self.lossy = _name(page.compression) in JPEG
        self._describe_bands(page, labels, former)

        self._kept: dict[int, Array] = {}  # the most recently used come last
        segment_bytes = self._segment.pixels * self._interleaved * self._dtype.itemsize
        two_rows = 2 * self._planes * -(-width // self._segment.width)
        self._most_kept = min(max(two_rows, KEPT_BYTES // segment_bytes), len(page.dataoffsets))
        # While one segment is decoded there are its bytes, its pixels and a copy.
        decoded = 0 if self._plain else (self._most_kept + 3) * segment_bytes
        self.held_bytes = CODEC_BYTES + decoded + 100 * len(page.dataoffsets)

    def _describe_bands(self, page: Any, labels: bool, former: bool) -> None:
        kind, bands = _name(page.photometric), self._planes * self._interleaved
        marked = any(_name(extra).endswith("ALPHA") for extra in page.extrasamples[-1:])
        picture = bands == (4 if kind in ("RGB", "YCBCR") else 2) and self.bits <= 16
        self.alpha = marked and picture
        # Programs mark the fourth of four bands as alpha unless they are told otherwise.
        self.mask_band = marked and not picture and bands != 4 and not former
        self.bands = bands - self.alpha - self.mask_band
        self._inverted = former and kind == "MINISWHITE" and self.bits == 8
        few_bits = (1,) if labels and not former else (1, 2, 4)  # spread from black to white
        self._gain = 255 // (2**page.bitspersample - 1) if page.bitspersample in few_bits else 1
        self._colors = None
        if kind == "PALETTE":
            # The format asks for 16 bits a colour, and some programs write 8.
            colors = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
            inverting = np.array_equal(colors[::-1], np.arange(256).repeat(3).reshape(-1, 3))
            for_display = (inverting or (page.parent.is_imagej and not labels)) and not former
            self._gain = 1
            if labels and not for_display:
                self.palette = colors
            elif not for_display:
                self._colors, self.bands, self.dtype, self.indexed = colors, 3, colors.dtype, True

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
                if not self._page.databytecounts[index]:  # a sparse file leaves empty ones out
                    part[...] = self._left_out()
                elif self._plain:
                    self._read_plain(file, self._page.dataoffsets[index], *inside, part)
                else:
                    part[...] = self._decoded(file, index)[inside]
        return window.reshape(*shape, self._planes * self._interleaved)

    def _left_out(self) -> float:
        if NO_DATA_TAG in self._page.tags and self._dtype.kind == "f":
            return np.nan
        return self.no_data[0] if self.no_data and NO_DATA_TAG in self._page.tags else 0

    def _read_plain(
        self, file: BinaryIO, offset: int, rows: slice, columns: slice, out: Array
    ) -> None:
        """An uncompressed strip may be the whole image, so read only the rows that are wanted."""
        dtype, width = self._dtype.newbyteorder(self._page.parent.byteorder), self._segment.width
        step = max(1, len(out)) if length(columns) == width else 1
        for top in range(0, len(out), step):
            part, start = out[top : top + step], (rows.start + top) * width + columns.start
            file.seek(offset + start * self._interleaved * dtype.itemsize)
            part[...] = np.frombuffer(file.read(part.nbytes), dtype).reshape(part.shape)

    def _decoded(self, file: BinaryIO, index: int) -> Array:
        """One segment, (rows, columns, interleaved bands)."""
        page, segment = self._page, self._kept.pop(index, None)
        if segment is None:
            if len(self._kept) >= self._most_kept:
                del self._kept[next(iter(self._kept))]
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index])
            tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
            segment = self._decode(data, index, **tables)[0][0]
        self._kept[index] = segment
        return segment

    def shown(self, stored: Array) -> Array:
        if self._colors is not None:
            return np.concatenate([self._colors[stored[:, :, 0]], stored[:, :, 1:]], 2, dtype="u1")
        pixels = stored[:, :, : self.stored_bands]
        pixels = pixels if self._gain == 1 else pixels * np.uint8(self._gain)
        return np.dstack([255 - pixels[:, :, 0], pixels[:, :, 1:]]) if self._inverted else pixels


def _name(value: Any) -> str:
    """tifffile gives a tag's value as an enum if it knows it, and otherwise as a number."""
    return str(getattr(value, "name", value))
