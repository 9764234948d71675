"""Shifts and scales: fitted to the training split, and applied without allocating."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minnet.data.dataset import Array, Indices
from minnet.data.rows import ArrayRows, Rows
from minnet.errors import DataError

SCALES = ("auto", "minmax", "standard", None)
FAR = 2  # a value is far outside a range if it lies this many of its widths beyond it
BLOCK = 2048  # samples handled at once
ROOMY = 1e30  # float32 can shift and scale by numbers up to this without overflowing
_MOST_VALUES = 2**18  # that are held in float64 at once


@dataclass(frozen=True, eq=False)
class Scaling:
    """scaled = (value - shift) * scale. Both are float64, one entry per column or channel."""

    shift: Array
    scale: Array

    def __post_init__(self) -> None:
        self.shift.flags.writeable = self.scale.flags.writeable = False

    @staticmethod
    def uniform(width: int, scale: float = 1.0) -> "Scaling":
        return Scaling(np.zeros(width), np.full(width, scale))

    @cached_property
    def changes_values(self) -> bool:
        return bool(self.shift.any() or (self.scale != 1).any())


@dataclass(frozen=True, eq=False)
class Seen:
    """What each column of a table held in training."""

    low: Array
    high: Array
    gaps: Array  # whether any cell was missing

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """Beyond these a value is far outside. A constant column has no range to judge by."""
        margin = np.where(self.high > self.low, FAR * (self.high - self.low), np.inf)
        return self.low - margin, self.high + margin


class Statistics:
    """Mean, deviation and range along the last axis, skipping NaN, gathered piece by piece."""

    def __init__(self, pieces: Iterable[Array], width: int) -> None:
        self.count = np.zeros(width)
        self.mean = np.zeros(width)
        self.squares = np.zeros(width)  # of the distances from the mean
        self.low = np.full(width, np.nan)
        self.high = np.full(width, np.nan)
        self.single = True  # whether float32 holds every value exactly
        with np.errstate(over="ignore", invalid="ignore"):
            for piece in pieces:
                self.single = self.single and np.can_cast(piece.dtype, np.float32)
                rows, step = piece.reshape(-1, width), max(1, _MOST_VALUES // max(1, width))
                for start in range(0, len(rows), step):
                    self._add(rows[start : start + step].astype(np.float64))
        self.low, self.high = np.nan_to_num(self.low), np.nan_to_num(self.high)
        overflowed = np.flatnonzero(~np.isfinite(self.squares))
        if len(overflowed):
            raise DataError(f"column {overflowed[0]} holds numbers too large to scale (over 1e150)")

    def _add(self, values: Array) -> None:
        """Chan's update, which stays accurate however far the values lie from zero."""
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))
        missing = np.isnan(values)
        count = len(values) - missing.sum(axis=0)
        values[missing] = 0
        mean = values.sum(axis=0) / np.maximum(count, 1)
        values -= mean
        values[missing] = 0
        share = count / np.maximum(self.count + count, 1)
        gap = mean - self.mean
        self.squares += np.einsum("ij,ij->j", values, values) + gap * gap * self.count * share
        self.mean += gap * share
        self.count += count

    def scaling(self, method: str, if_constant: float) -> Scaling:
        """To mean 0 and deviation 1 ("standard"), or to the range 0 to 1 ("minmax")."""
        if method == "minmax":
            shift, spread = self.low, self.high - self.low
        else:
            shift, spread = self.mean, np.sqrt(self.squares / np.maximum(self.count, 1))
        precision = np.finfo(np.float32 if self.single else np.float64)
        # A column that varies by rounding alone is constant; dividing would blow the noise up.
        varies = self.high - self.low > 2 * float(precision.eps) * np.abs(self.mean)
        varies &= spread > float(precision.tiny)
        scale = np.divide(1, spread, out=np.full_like(spread, if_constant), where=varies)
        if self.single:  # so that float32 and float64 copies of the data are shifted alike
            shift = shift.astype(np.float32)
        return Scaling(shift.astype(np.float64), scale)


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
