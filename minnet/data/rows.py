"""Samples stored side by side, read a few at a time and never copied whole."""

import hashlib
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minnet.data.dataset import Array, Indices

PIECE = 1 << 16  # elements that a scan holds at once
LARGE_IMAGE = 2**19  # values, beyond which an image is never held whole
_SMALL = 2048  # bytes of the temporaries that `gather` allows itself


class Rows(ABC):
    """Something shaped like an array of samples, (samples, ...)."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def gather(self, indices: Indices, out: Array) -> None:
        """out[i] = self[indices[i]], cast to the dtype of the C-contiguous `out`."""

    def take(self, indices: Indices) -> Array:
        out = np.empty((len(indices), *self.shape[1:]), self.dtype)
        self.gather(indices, out)
        return out

    def row(self, index: int) -> Array:
        row: Array = self.take(np.array([index], np.intp))[0]
        return row

    def pieces(self, indices: Indices | None = None) -> Iterator[Array]:
        """All rows, or those at `indices`, as small arrays."""
        step = max(1, PIECE // max(1, math.prod(self.shape[1:])))
        count = len(self if indices is None else indices)
        for start in range(0, count, step):
            stop = min(count, start + step)
            yield self.take(np.arange(start, stop) if indices is None else indices[start:stop])

    def find(self, test: Callable[[Array], Array]) -> tuple[int, ...] | None:
        """The position of the first value for which `test` holds."""
        before = 0
        for piece in self.pieces():
            if (found := test(piece)).any():
                return tuple(map(int, np.unravel_index(before + int(found.argmax()), self.shape)))
            before += piece.size
        return None

    def held(self) -> int:
        """Bytes that minnet, rather than the user, keeps for these rows."""
        return 0

    def checksum(self) -> str:
        hasher = hashlib.sha256(f"{self.dtype.str}{self.shape}".encode())
        for piece in self.pieces():
            hasher.update(piece.tobytes())
        return hasher.hexdigest()


class ArrayRows(Rows):
    """An array of any dtype, order and strides. A memory map pickles as its file's name."""

    def __init__(self, array: Array, owned: bool = False) -> None:
        self.array = np.asarray(array)
        self.shape = array.shape
        self.dtype = array.dtype
        self.owned = owned

    def gather(self, indices: Indices, out: Array) -> None:
        array = self.array
        if array.dtype == out.dtype and array.flags.c_contiguous and array.flags.aligned:
            array.take(indices, axis=0, out=out, mode="clip")  # otherwise take copies `array`
            return
        step = _SMALL // indices.itemsize
        for start in range(0, len(indices), step):
            self._gather_few(indices[start : start + step], out[start : start + step])

    def _gather_few(self, indices: Indices, out: Array) -> None:
        if is_run(indices):
            out[...] = self.array[indices[0] : indices[-1] + 1]
            return
        step = _SMALL // max(1, self.array[:1].nbytes)
        if step < 8:
            for position, index in enumerate(indices):
                out[position] = self.array[index]
        else:
            for start in range(0, len(indices), step):
                out[start : start + step] = self.array[indices[start : start + step]]

    def pieces(self, indices: Indices | None = None) -> Iterator[Array]:
        """A piece may be a view. A large image comes a few rows at a time, (1, rows, ...)."""
        size = math.prod(self.shape[1:])
        if size > LARGE_IMAGE and len(self.shape) > 2:
            step = max(1, PIECE * self.shape[1] // size)
            for index in range(len(self)) if indices is None else indices:
                for top in range(0, self.shape[1], step):
                    yield self.array[index : index + 1, top : top + step]
        elif indices is None:
            step = max(1, PIECE // max(1, size))
            yield from (self.array[start : start + step] for start in range(0, len(self), step))
        else:
            yield from super().pieces(indices)

    def held(self) -> int:
        return self.array.nbytes if self.owned else 0

    def __reduce__(self) -> tuple[Any, ...]:
        root: Any = self.array
        while isinstance(root.base, np.ndarray):
            root = root.base
        mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        if not mapped or root.filename is None or root.mode == "c":  # "c" keeps edits in memory
            return ArrayRows, (self.array, self.owned)
        offset = root.offset + self.array.ctypes.data - root.ctypes.data
        return _map_again, (str(root.filename), self.shape, self.dtype, offset, self.array.strides)


def _map_again(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: tuple[int, ...]
) -> ArrayRows:
    return ArrayRows(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))


def is_run(indices: Indices) -> bool:
    """Whether the indices count up by one."""
    spans = indices[-1] - indices[0] == len(indices) - 1
    return bool(spans and (indices[1:] > indices[:-1]).all())
