"""What every image file is read as: windows of upright pixels, their validity, and a position."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike
from minnet.data.images.sidecars import Position, Tag, find_position
from minnet.data.windows import Size, length, mirrored
from minnet.errors import DataError, MinnetError

MAX_PIXELS = 2**27  # 134 million, in what must be decoded at once
PIXEL_LIMIT = (
    f"the limit is {MAX_PIXELS:,} pixels for what must be decoded whole. "
    "Save it as a tiled TIFF, which is read in parts"
)
UPRIGHT = 1  # of the 8 orientations that EXIF and TIFF define
ORIENTATION_TAG = 274
VAST = 3.4e38  # about the largest float32: no measurement, but a usual mark for none


class Raster(ABC):
    """One image of a file, for one thread to read. Nothing is decoded until it is asked for."""

    path: PathLike
    stored_size: Size
    bands: int  # not counting alpha
    dtype: np.dtype[Any]
    held_bytes: int  # at most this much is held while any of it is read
    alpha = False  # a further band says how opaque each pixel is
    orientation = UPRIGHT
    palette: Array | None = None  # (entries, 3) colours, where the pixels are read as indices
    indexed = False  # the stored values are indices, and the pixels their colours
    lossy = tiff = False
    animated = False  # the file has further frames, which are not read
    cut = False  # the file has 16 bits a channel, and its decoder gives 8
    clear: Any = None  # the one value that is transparent, if a PNG has such
    place_tags: tuple[Tag, ...] = ()
    doubted = False  # it is a mask that declares 0 as no data, which is not heeded
    # The three ways to mark where there is no data, beside NaN:
    no_data: tuple[float, ...] = ()  # by these values
    mask_band = False  # by 0 in the file's last band
    coverage: "Raster | None" = None  # by 0 in another image

    @property
    def size(self) -> Size:
        """Upright. From the fifth orientation on, an image is stored on its side."""
        return Size(*self.stored_size[::-1]) if self.orientation >= 5 else self.stored_size

    @property
    def stored_bands(self) -> int:
        return self.bands + self.alpha

    @property
    def bits(self) -> int:
        return bits_of(self.dtype)

    @property
    def has_gaps(self) -> bool:
        """Whether some pixels may have no data."""
        return bool(self.no_data or self.mask_band or self.coverage or self.dtype.kind == "f")

    @cached_property
    def position(self) -> Position:
        with reading(self.path):
            return find_position(self.path, self.place_tags)

    def read(self, rows: slice, columns: slice) -> tuple[Array, Array | None]:
        """A window of the upright image, (rows, columns, stored bands), which may be read-only.

        With it comes where there is no data, by band or for all bands at once; or None.
        """
        if self.orientation >= 5:
            rows, columns = columns, rows
        down = -1 if self.orientation in (3, 4, 6, 7) else 1
        across = -1 if self.orientation in (2, 3, 7, 8) else 1
        rows = rows if down > 0 else mirrored(rows, self.stored_size.height)
        columns = columns if across > 0 else mirrored(columns, self.stored_size.width)

        def upright(window: Array) -> Array:
            window = window[::down, ::across]
            return window.swapaxes(0, 1) if self.orientation >= 5 else window

        with reading(self.path):
            stored = self.stored(rows, columns)
            missing = upright(self._missing(stored, rows, columns)) if self.has_gaps else None
        return upright(self.shown(stored)), missing

    def gaps(self, rows: slice, columns: slice) -> Array:
        """The pixels of a window that have data in no band, (rows, columns)."""
        gaps = np.zeros((length(rows), length(columns)), bool)
        for part, _ in Size(*gaps.shape).blocks() if self.has_gaps and gaps.size else ():
            _, missing = self.read(slice(rows.start + part.start, rows.start + part.stop), columns)
            assert missing is not None
            gaps[part] = missing.all(axis=2)
        return gaps

    def middle(self, side: int = 1024) -> Array:
        """The pixels of a window of at most `side` by `side`, to judge a large image by."""
        return self.read(*self.size.middle(Size(side, side)))[0]

    def _missing(self, stored: Array, rows: slice, columns: slice) -> Array:
        values = stored[:, :, :-1] if self.alpha or self.mask_band else stored
        floats = values.dtype.kind == "f"
        missing: Any = np.zeros(values.shape, bool)
        if floats:
            missing = ~(np.abs(values) < np.float32(VAST))
        for mark in self.no_data:
            # A huge mark is often written with six digits only.
            rough = floats and abs(mark) > 1e9
            missing |= np.isclose(values, mark, rtol=1e-5) if rough else values == mark
        if self.alpha or values.dtype == np.uint8:  # pure red has two bands of 0, and is a colour
            missing = missing.all(axis=2, keepdims=True)
        if self.mask_band:
            missing |= stored[:, :, -1:] == 0
        if self.coverage:
            missing |= ~self.coverage.stored(rows, columns).any(axis=2, keepdims=True)
        return np.asarray(missing)

    @abstractmethod
    def stored(self, rows: slice, columns: slice) -> Array:
        """A window of the image as it lies in the file."""

    def shown(self, stored: Array) -> Array:
        """The pixels that those values stand for."""
        return stored

    def check(self) -> None:  # noqa: B027
        """Refuse a file that has been cut short, without decoding it."""


class ArrayRaster(Raster):
    """Pixels that are in an array, (height, width, bands)."""

    def __init__(self, path: PathLike, pixels: Array) -> None:
        self.path, self.pixels, self.dtype = path, pixels, pixels.dtype
        self.stored_size, self.bands = Size(*pixels.shape[:2]), pixels.shape[2]
        self.held_bytes = pixels.nbytes

    def stored(self, rows: slice, columns: slice) -> Array:
        return self.pixels[rows, columns]


@cache
def bits_of(dtype: np.dtype[Any]) -> int:
    """8 or 16 for unsigned pixels; for others, the bits of a float that holds them exactly."""
    if dtype in (np.uint8, np.uint16):
        return 8 * dtype.itemsize
    return 32 if np.can_cast(dtype, np.float32) else 64


def check_pixels(path: PathLike, size: Size) -> None:
    """Refuse, before decoding it, what would have to be decoded whole and is too large."""
    if size.pixels > MAX_PIXELS:
        raise DataError(f"{path} holds {size} pixels in one piece, and {PIXEL_LIMIT}")


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Whatever fails in the block becomes an error that names the file."""
    try:
        yield
    except MinnetError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except MemoryError as error:
        raise DataError(f"there is not enough free memory to decode {path}") from error
    except Exception as error:  # parsers raise a dozen kinds on a damaged file
        raise DataError(
            f"{path} is truncated or damaged ({error}). Replace or remove it"
        ) from error
