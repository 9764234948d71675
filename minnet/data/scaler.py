"""Filling gaps and scaling values on their way into a buffer, without allocating."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minnet.data.dataset import Array, Indices
from minnet.data.rows import ArrayRows, Rows
from minnet.data.scaling import Scaling

BLOCK = 2048  # samples handled at once
ROOMY = 1e30  # float32 can shift and scale by numbers up to this without overflowing


class Scratch:
    """One reader's working space, made in advance so that reading arrays allocates nothing."""

    def __init__(self, size: int) -> None:
        self.indices = np.empty(BLOCK, np.intp)
        self.codes = np.empty(BLOCK, np.int16)
        self.values = np.empty(size, np.float64)
        self.missing = np.empty(size, bool)

    @staticmethod
    def nbytes(size: int) -> int:
        return 10 * BLOCK + 9 * size


class Scaler:
    """out = (values - shift) * scale, with `fill` first in the place of NaN and of each marker.

    It calculates in float32 if the values, the result and its own numbers all fit that.
    """

    def __init__(
        self,
        scaling: Scaling,
        given: np.dtype[Any],
        out: np.dtype[Any],
        fill: Array | None = None,
        markers: Array | None = None,
    ) -> None:
        largest = np.abs([scaling.shift, scaling.scale]).max(initial=0)
        largest = largest if fill is None else max(largest, np.abs(fill).max())
        single = np.result_type(given, out) == np.float32 and largest <= ROOMY
        self.dtype = dtype = np.dtype(np.float32 if single else np.float64)
        self.fill = None if fill is None else fill.astype(dtype)
        self.markers = () if markers is None else markers.astype(dtype)
        self.shift = scaling.shift.astype(dtype) if scaling.shift.any() else None
        self.scale = scaling.scale.astype(dtype) if (scaling.scale != 1).any() else None
        self.copies = fill is None and not scaling.changes_values

    def read(self, rows: Rows, indices: Indices, out: Array, scratch: Scratch) -> None:
        """out[i] = the scaled rows[indices[i]]."""
        out, size = out.reshape(len(indices), *rows.shape[1:]), math.prod(rows.shape[1:])
        if self.copies or (self.fill is None and self.dtype == out.dtype):
            rows.gather(indices, out)
            self._finish(out, out, scratch)
        elif size > len(scratch.values) and isinstance(rows, ArrayRows):
            for position, index in enumerate(indices):
                self.write(rows.array[index], out[position], scratch)
        else:
            step = len(scratch.values) // size
            for start in range(0, len(indices), step):
                part = out[start : start + step]
                work = self._work(part, scratch)
                rows.gather(indices[start : start + step], work)
                self._finish(work, part, scratch)

    def write(self, values: Array, out: Array, scratch: Scratch) -> None:
        """out = the scaled values of one sample."""
        if self.copies:
            out[...] = values
            return
        for piece, part in _cut(values, out, len(scratch.values)):
            work = self._work(part, scratch)
            work[...] = piece
            self._finish(work, part, scratch)

    def _work(self, out: Array, scratch: Scratch) -> Array:
        return out if self.dtype == out.dtype else scratch.values[: out.size].reshape(out.shape)

    def _finish(self, work: Array, out: Array, scratch: Scratch) -> None:
        if self.fill is not None:
            missing = scratch.missing[: work.size].reshape(work.shape)
            for marker in self.markers:
                np.copyto(work, np.nan, where=np.equal(work, marker, out=missing))
            np.copyto(work, self.fill, where=np.isnan(work, out=missing))
        if self.shift is not None:
            work -= self.shift
        if self.scale is not None:
            work *= self.scale
        if work is not out:
            out[...] = work


def look_up(lookup: Array, values: Array, out: Array, scratch: Scratch) -> None:
    """out = lookup[values + 1]."""
    for piece, part in _cut(values, out, len(scratch.values)):
        entries = scratch.values.view(np.intp)[: piece.size].reshape(piece.shape)
        entries[...] = piece
        entries += 1
        lookup.take(entries, out=part, mode="clip")


def _cut(values: Array, out: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Matching parts of two arrays of one shape, each of at most `size` elements."""
    if values.size <= size:
        yield values, out
        return
    step = size // (values.size // len(values))
    for start in range(0, len(values), max(step, 1)):
        if step:
            yield values[start : start + step], out[start : start + step]
        else:
            yield from _cut(values[start], out[start], size)
