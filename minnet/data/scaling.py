"""Fitting shifts and scales to the training split."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from minnet.data.dataset import Array
from minnet.errors import DataError

SCALES = ("auto", "minmax", "standard", None)
FAR = 2  # a value is far outside a range if it lies this many of its widths beyond it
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
