"""Puts a prediction together from the chunks, or the bands of rows, in which it is made."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array, Shape, system
from minnet.engine import Band
from minnet.errors import DataError, OutOfMemoryError, UsageError
from minnet.memory import format_size

SURELY_FITS = 2**24  # bytes, for which it is not worth asking the system
Receiver = Callable[[int, Array, Band | None], None]  # the first sample's number, results, rows


class Collector:
    """Holds the results for `count` samples, in `out` if that is given.

    Images of mixed sizes give results of mixed sizes, which go in a list.
    """

    def __init__(self, count: int, mixed: bool, out: Array = None) -> None:
        self.count, self.mixed, self.given = count, mixed, out is not None
        self.results: Array = [] if mixed and out is None else out
        if self.given and not (mixed and isinstance(out, list | tuple)):
            _check_writable(out)
        if self.given and len(out) != count:
            raise UsageError(f"out has room for {len(out):,} samples, and there are {count:,}")

    def add(self, start: int, chunk: Array, band: Band | None) -> None:
        shape = _sample_shape(chunk, band)
        if self.results is None:
            self.results = _allocate((self.count, *shape), chunk.dtype)
        if not self.mixed:
            target = self.results[start : start + len(chunk)]
        else:
            if not self.given and start == len(self.results):
                self.results.append(_allocate(shape, chunk.dtype))
            target = _check_writable(self.results[start])[None]
        if target.shape[1:] != shape:
            raise UsageError(
                f"sample {start}'s result has shape {shape}, and its place in out has "
                f"{target.shape[1:]}"
            )
        target = target[:, band.top : band.top + band.rows] if band else target
        if target.dtype == chunk.dtype or target.dtype.kind == chunk.dtype.kind == "f":
            target[...] = chunk
        elif not _copied_exactly(chunk, target):
            raise UsageError(
                f"out is {target.dtype}, which cannot hold these {chunk.dtype} results"
            )


def whole_samples(receive: Callable[[int, Array], None]) -> Receiver:
    """A receiver that gathers a sample's bands, and calls `receive` when it has them all."""
    sample: Array = None

    def gather(start: int, chunk: Array, band: Band | None) -> None:
        nonlocal sample
        if band is None:
            receive(start, chunk)
            return
        if band.top == 0:
            sample = np.empty((1, *_sample_shape(chunk, band)), chunk.dtype)
        sample[:, band.top : band.top + band.rows] = chunk
        if is_last(band):
            receive(start, sample)
            sample = None

    return gather


def check_finite(start: int, out: Array) -> None:
    """Huge inputs can overflow. Values then show NaN or infinity, and labels -1."""

    def sound(values: Array) -> bool:
        if values.dtype.kind == "i":
            return bool(values.min() >= 0)
        return math.isfinite(values.min()) and math.isfinite(values.max())

    if not sound(out):
        sample = start + list(map(sound, out)).index(False)
        raise DataError(
            f"the net's outputs are not finite for sample {sample}. Look for huge values in it. "
            "If they are right, train with " + advice("dtype", "float64") + "."
        )


def is_last(band: Band | None) -> bool:
    return band is None or band.top + band.rows == band.height


def _allocate(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Refuses a result that memory cannot hold, before the system would end the process for it."""
    needed = math.prod(shape) * dtype.itemsize
    room = needed if needed < SURELY_FITS else system.available_memory().bytes
    if needed <= room:
        with suppress(MemoryError):
            return np.empty(shape, dtype)
    raise OutOfMemoryError(
        f"the result, {shape} of {dtype}, takes {format_size(needed)}, which is more memory than "
        "there is. Pass out= a memory map of that shape, from np.lib.format.open_memmap; or take "
        "it in parts, with predict_chunks.",
        needed,
        room,
    )


def _sample_shape(chunk: Array, band: Band | None) -> Shape:
    return (band.height, *chunk.shape[2:]) if band else tuple(chunk.shape[1:])


def _check_writable(out: Array) -> Array:
    if not (isinstance(out, np.ndarray) and out.ndim and out.flags.writeable):
        raise UsageError(
            "out must be a NumPy array or memory map that can be written to, with a place for "
            "each sample"
        )
    return out


def _copied_exactly(chunk: Array, target: Array) -> bool:
    """Copy into another type, such as class numbers into bytes, and say if nothing was lost."""
    if chunk.dtype.kind == "f":
        return False
    try:
        target[...] = chunk
    except (TypeError, ValueError):
        return False
    return bool(np.array_equal(target, chunk))
