"""Data given as arrays: (x, y)."""

import copy
import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from minnet.data.dataset import Array, Dataset, Task, digest
from minnet.data.rows import ArrayRows, Rows
from minnet.data.targets import Coding, choose_coding, plain_targets
from minnet.data.windows import OpenImage, Size
from minnet.errors import DataError
from minnet.notices import counted

MOST_USUAL_CHANNELS = 4  # red, green, blue and one more


class ArrayDataset(Dataset):
    """Inputs and targets that lie side by side, in memory or in a file."""

    slow = False
    coding: Coding | None = None
    codes: Array | None = None  # (samples,) class indices, where a sample has one class

    def __init__(
        self, x: Rows, y: Rows | None, task: Task | None = None, measured: bool = False
    ) -> None:
        if y is not None and len(x) != len(y):
            raise DataError(_count_mismatch(x.shape, y.shape))
        self.x, self.y, self.measured = x, y, measured
        self.input_shape = x.shape[1:]
        self.input_dtype = sample_dtype(x)
        self.incomplete = self._find_missing()  # whether any input is NaN
        self._code_targets(task)

    def _choose_coding(self, y: Rows, task: Task | None) -> Coding:
        return choose_coding(y, task, images=len(self.input_shape) == 3)

    def _code_targets(self, task: Task | None) -> None:
        if self.y is None:
            return
        self.coding = coding = self._choose_coding(self.y, task)
        self.classes = coding.classes
        self.target_shape = coding.shape
        self.target_form = coding.form
        self.codes = None
        if coding.shape == ():
            pieces = [coding.encode(piece).astype(np.int16) for piece in self.y.pieces()]
            self.codes = np.concatenate(pieces)
            self.codes.flags.writeable = False

    def _find_missing(self) -> bool:
        """NaN is a missing cell of a table. Infinity, and NaN in an image, are refused."""
        if self.x.dtype.kind != "f" or not self.x.find(lambda piece: ~np.isfinite(piece)):
            return False
        table = len(self.input_shape) == 1
        place = self.x.find(np.isinf if table or self.measured else lambda x: ~np.isfinite(x))
        if place is None:
            return True
        if not table:
            raise DataError(
                f"sample {place[0]} holds NaN or infinity, but images must be finite. Mend it."
            )
        column = self.input_names[place[1]] if self.input_names else place[1]
        raise DataError(
            f"sample {place[0]} holds {self.x.row(place[0])[place[1]]} in column {column!r}. "
            "Give a number, or NaN for a missing cell."
        )

    def __len__(self) -> int:
        return len(self.x)

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.x.row(index).astype(self.input_dtype, copy=False), self.target(index)

    def target(self, index: int) -> Any:
        if self.codes is not None:
            return np.int32(self.codes[index])
        if self.y is None or self.coding is None:
            return None
        return self.coding.encode(self.y.take(np.array([index], np.intp)))[0]

    def open(self, index: int) -> OpenImage:
        x, y, coding = self.x, self.y, self.coding
        if not isinstance(x, ArrayRows) or not isinstance(y, ArrayRows | None):
            return super().open(index)

        def pixels(rows: slice, columns: slice) -> Array:
            return x.array[index, rows, columns].astype(self.input_dtype, copy=False)

        def target(rows: slice, columns: slice) -> Any:
            if y is None or coding is None or len(coding.shape) < 2:
                return self.target(index)
            window = y.array[index, rows, columns]
            shape = (*window.shape[:2], *coding.shape[2:])
            return replace(coding, shape=shape).encode(window[None])[0]

        return OpenImage(self.size(index), pixels, target)

    def labels(self) -> Array | None:
        return self.codes

    def with_task(self, task: Task) -> "ArrayDataset":
        other = copy.copy(self)
        other._code_targets(task)
        return other

    def outside(self, window: Size | None = None) -> dict[str, int]:
        labels = 0 if self.codes is None else self.codes.nbytes
        targets = 0 if self.y is None else self.y.held()
        sizes = {"data in memory": self.x.held(), "targets": labels + targets}
        if window:  # a converted pixel, and its label while it is coded
            sizes["samples being read"] = 8 * (self.input_shape[-1] + 3) * window.pixels
        elif self.y is not None and self.masks and self.target_form == "one-hot":
            values = math.prod(self.input_shape) + math.prod(self.y.shape[1:])
            sizes["samples being read"] = 3 * 8 * values
        return {name: size for name, size in sizes.items() if size}

    def fingerprint(self) -> str:
        return digest(self.x.checksum(), self.y and self.y.checksum(), self.classes)


def is_pandas(value: object, kind: str) -> bool:
    """Whether `value` is a pandas "DataFrame" or "Series", without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, kind))


def as_shown(x: Any, background: Any = None) -> Any:
    """Pillow images, alone or in a list, as their files are read: upright, and grey or RGB.

    `background` is the name of the colour that shows through transparency; by default white.
    """
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(x, list | tuple) and x and isinstance(x[0], pillow.Image):
        return [as_shown(image, background) for image in x]
    if not pillow or not isinstance(x, pillow.Image):
        return x
    from PIL.ImageOps import exif_transpose

    image: Any = exif_transpose(x)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data and background != "none":
        under = pillow.new("RGBA", image.size, background or "white")
        drawn = image.convert("RGBA")
        image = pillow.alpha_composite(under, drawn)
        if background is None and image.tobytes() == under.tobytes() and drawn.getbbox():
            raise DataError("a Pillow image is white on transparent. Lay it on a dark background")
    return np.asarray(image.convert("L" if grey else "RGB"))


def to_array(value: Any, what: str) -> Array:
    """`value` as an array, without a copy if it already is one."""
    if hasattr(value, "toarray"):
        raise DataError(f"{what} is a sparse matrix. Pass its .toarray().")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError(f"{what} is a masked array. Pass its .filled(np.nan), or -1 for masks.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} cannot be read as one array of equal samples: {error}") from None


def input_rows(x: Array, owned: bool = False) -> ArrayRows:
    """`x` as (samples, columns) or (samples, height, width, channels)."""
    if not 1 <= x.ndim <= 4:
        raise DataError(
            f"x has shape {x.shape}, but must be (samples, columns), (samples, height, width) "
            "or (samples, height, width, channels)"
        )
    if x.size == 0:
        raise DataError(f"the data is empty: x has shape {x.shape}")
    if x.dtype.kind not in "biuf":
        raise DataError(f"x must hold real numbers, not {x.dtype}")
    return ArrayRows(x[..., None] if x.ndim in (1, 3) else x, owned)


def seem_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether images seem to be (channels, height, width), as PyTorch holds them."""
    if len(shape) != 3 or min(shape[1:]) <= max(shape[0], MOST_USUAL_CHANNELS):
        return False
    signal = shape[0] == 1 and shape[1] > 4 * shape[2]  # one long row, of many channels
    return (shape[0] <= MOST_USUAL_CHANNELS or shape[1] == shape[2]) and not signal


def check_axes(shape: tuple[int, ...]) -> None:
    if seem_channels_first(shape):
        raise DataError(
            f"images of shape {shape} seem to have their channels first. Move them last, with "
            f"np.moveaxis(x, -3, -1). If they do have {shape[2]} channels, pass the arrays through "
            "minnet.data.as_dataset((x, y), channels_last=True)."
        )


def target_rows(y: Any) -> ArrayRows:
    array = to_array(y, "y")
    if array.ndim == 0:
        raise DataError(f"y must hold a target for each sample, but is {y!r}")
    if array.dtype.kind == "U" and not isinstance(y, np.ndarray):
        array = np.array(y, object)  # or a NaN among the labels would become the class "nan"
    return ArrayRows(plain_targets(array) if array.size else array)


def names_of(y: Any) -> tuple[str, ...] | None:
    """The names that pandas has for these columns."""
    if is_pandas(y, "DataFrame"):
        return tuple(str(name) for name in y.columns)
    return (str(y.name),) if is_pandas(y, "Series") and y.name is not None else None


def sample_dtype(x: Rows) -> np.dtype[Any]:
    """Images of whole numbers are 8 or 16 bits, whatever holds them; all else is a float."""
    if len(x.shape) == 4 and x.dtype.kind in "iu":
        if x.dtype.kind == "u" and x.dtype.itemsize <= 2:
            return x.dtype.newbyteorder("=")
        low = high = 0
        for piece in x.pieces():
            low, high = min(low, int(piece.min())), max(high, int(piece.max()))
        if low >= 0 and high <= 65_535:
            return np.dtype(np.uint8 if high <= 255 else np.uint16)
    return np.dtype(np.float32 if np.can_cast(x.dtype, np.float32) else np.float64)


def _count_mismatch(x: tuple[int, ...], y: tuple[int, ...]) -> str:
    problem = f"x has {counted(x[0], 'sample')} and y has {y[0]:,} (their shapes are {x} and {y})."
    if len(x) == 2 and len(y) == 2 and x[1] == y[1] and x[1] != y[0]:
        return f"{problem} Samples come first: transpose both, (x.T, y.T)."
    if x[-1] == y[0]:
        cure = "x.T" if len(x) == 2 else "np.moveaxis(x, -1, 0)"
        return f"{problem} Samples come first: transpose x, with {cure}."
    if y[-1] == x[0]:
        return f"{problem} Samples come first: transpose y, with y.T."
    return f"{problem} Give one target for each sample, samples first (transpose if need be)."
