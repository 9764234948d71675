"""What every image file is read as: windows of upright pixels, their validity, and a position."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike
from minnet.data.images.position import Position, Tag, find_position
from minnet.data.windows import Size, length, mirrored
from minnet.errors import DataError, MinnetError, UsageError

MAX_PIXELS = 2**27  # 134 million, in what must be decoded at once
PIXEL_LIMIT = (
    f"the limit is {MAX_PIXELS:,} pixels for what must be decoded whole. "
    "Save it as a tiled TIFF, which is read in parts"
)
UPRIGHT = 1  # of the 8 orientations that EXIF and TIFF define
ORIENTATION_TAG = 274
VAST = 3.4e38  # about the largest float32: no measurement, but a usual mark for none

Pages = tuple[int, ...]  # the positions in a file of the pages that make one image
FIRST_PAGE: Pages = (0,)
ReadWindow = Callable[[slice, slice], Array]
SizeLike = int | str | tuple[int, int] | list[int]


class Raster(ABC):
    """One image of a file, for one thread to read. Nothing is decoded until it is asked for."""

    path: PathLike
    stored_size: Size
    bands: int  # not counting alpha
    dtype: np.dtype[Any]
    held_bytes: int  # at most this much is held while any of it is read
    pages = FIRST_PAGE
    alpha = False  # a further band says how opaque each pixel is
    orientation = UPRIGHT
    palette: Array | None = None  # (entries, 3) colours, where the pixels are read as indices
    indexed = False  # the stored values are indices, and the pixels their colours
    lossy = tiff = False
    place_tags: tuple[Tag, ...] = ()
    # What of the file is not read:
    spare_pages = 0  # counted with its first image
    animated = False  # further frames
    cut = False  # the lower 8 of 16 bits, which its decoder drops
    # The ways to mark where there is no data, beside NaN:
    declared: Sequence[str] = ()  # the values that the file names: for all bands, or one for each
    clear: Any = None  # a PNG's one transparent value, which counts among those in a map
    no_data: tuple[float, ...] = ()  # the values that are heeded in all bands
    by_band: Array | None = None  # or one for each band, where they differ
    mask_band = False  # 0 in the file's last band
    coverage: "Raster | None" = None  # 0 in another image
    doubted = False  # it is a mask that declares 0 as no data, which is not heeded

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
    def marks_gaps(self) -> bool:
        return bool(self.no_data or self.mask_band or self.coverage) or self.by_band is not None

    @property
    def has_gaps(self) -> bool:
        """Whether some pixels may have no data."""
        return self.dtype.kind == "f" or self.marks_gaps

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
        values = stored[:, :, : 1 if self.indexed else self.bands]
        floats = values.dtype.kind == "f"
        missing: Any = np.zeros(values.shape, bool)
        if floats:
            missing = ~(np.abs(values) < np.float32(VAST))
        for mark in self.no_data:
            # A huge mark is often written with six digits only.
            rough = floats and abs(mark) > 1e9
            missing |= np.isclose(values, mark, rtol=1e-5) if rough else values == mark
        if self.by_band is not None:
            missing |= values == (self.by_band.astype(values.dtype) if floats else self.by_band)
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


class Windows(Raster):
    """Pixels of this `shape`, (height, width, bands), whose windows a function reads."""

    def __init__(
        self, path: PathLike, shape: Sequence[int], dtype: Any, read: ReadWindow, held_bytes: int
    ) -> None:
        self.path, self.dtype, self._read, self.held_bytes = path, dtype, read, held_bytes
        self.stored_size, self.bands = Size(*shape[:2]), shape[2]

    def stored(self, rows: slice, columns: slice) -> Array:
        return self._read(rows, columns)


def array_raster(path: PathLike, pixels: Array) -> Raster:
    pixels = np.atleast_3d(pixels)
    return Windows(path, pixels.shape, pixels.dtype, lambda *at: pixels[at], pixels.nbytes)


@cache
def bits_of(dtype: np.dtype[Any]) -> int:
    """8 or 16 for unsigned pixels; for others, the bits of a float that holds them exactly."""
    if dtype in (np.uint8, np.uint16):
        return 8 * dtype.itemsize
    return 32 if np.can_cast(dtype, np.float32) else 64


def possible(marks: Iterable[float], dtype: np.dtype[Any]) -> tuple[float, ...]:
    """The no-data values that pixels of this type can have. Vast floats need no mention."""
    marks = dict.fromkeys(map(float, marks))
    if dtype.kind == "f":
        return tuple(mark for mark in marks if abs(mark) < VAST)
    whole = (int(mark) for mark in marks if mark % 1 == 0)
    return tuple(mark for mark in whole if np.iinfo(dtype).min <= mark <= np.iinfo(dtype).max)


def check_pixels(path: PathLike, size: Size) -> None:
    """Refuse, before decoding it, what would have to be decoded whole and is too large."""
    if size.pixels > MAX_PIXELS:
        raise DataError(f"{path} holds {size} pixels in one piece, and {PIXEL_LIMIT}")


def parse_size(size: Any, option: str = "size") -> Size:
    """(height, width), "HEIGHTxWIDTH", or one number for a square."""
    try:
        if isinstance(size, str):
            sides = [int(side) for side in size.lower().replace("×", "x").split("x")]
        else:
            sides = [operator.index(side) for side in (size if np.ndim(size) else [size])]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2) or min(sides) < 1 or isinstance(size, bool):
        raise UsageError(
            f'{option} is (height, width) in pixels, as in (90, 120) or "90x120", not {size!r}'
        )
    parsed = Size(sides[0], sides[-1])
    if parsed.pixels > MAX_PIXELS:
        raise UsageError(f"{option} {parsed} is above the limit of {MAX_PIXELS:,} pixels")
    return parsed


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
