"""Receivers of a prediction, which is made in chunks of samples or in bands of an image's rows."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array, Shape, system
from minnet.data import Schema, Source, Subset
from minnet.data.dataset import IGNORED, UNKNOWN
from minnet.data.images.converting import resized_rows
from minnet.data.subset import whole_of
from minnet.data.targets import class_positions
from minnet.data.windows import Size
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
        shape = (band.height, *chunk.shape[2:]) if band else chunk.shape[1:]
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
        if not _copied(chunk, target):
            raise UsageError(
                f"out is {target.dtype}, which cannot hold these {chunk.dtype} results"
            )


def whole_samples(receive: Callable[[int, Array], None]) -> Receiver:
    """A receiver that gathers a sample's bands, and calls `receive` when it has them all."""
    samples: dict[int, Collector] = {}

    def gather(start: int, chunk: Array, band: Band | None) -> None:
        if band:
            samples.setdefault(start, Collector(1, False)).add(0, chunk, band)
        if is_last(band):
            receive(start, samples.pop(start).results if band else chunk)

    return gather


def blanking(schema: Schema, source: Source, receive: Receiver) -> Receiver:
    """A receiver that hands on class -1, or probabilities of NaN, where there is no data."""
    data = source.dataset
    if not (schema.masks and data.measured and data.input_dtype.kind == "f"):
        return receive
    opened = lru_cache(1)(data.open)  # once for all of an image's bands

    def blank(start: int, out: Array, band: Band | None) -> None:
        top = band.top if band else 0
        for index, rows in enumerate(out, start):
            image = opened(index)
            same = image.size == (band.height if band else len(rows), rows.shape[1])
            for part, columns in Size(*rows.shape[:2]).blocks() if same else ():
                pixels = image.pixels(slice(top + part.start, top + part.stop), columns)
                rows[part][np.isnan(pixels).all(axis=2)] = np.nan if rows.ndim == 3 else IGNORED
        receive(start, out, band)

    return blank


def scoring(schema: Schema, source: Source, gatherers: Sequence[Any]) -> Callable[..., None]:
    """A receiver that calls each one's `add(start, guesses, targets)`, at the masks' given size."""

    def add(start: int, out: Array, band: Band | None, targets: Array) -> None:
        for gatherer in gatherers:
            gatherer.add(start, out, targets)

    whole, indices = whole_of(source.dataset)
    full = whole.unresized() if schema.masks and hasattr(whole, "unresized") else whole
    if full is whole:
        return add
    positions = class_positions(full.classes or [], schema.classes or [])
    positions = np.where(positions == IGNORED, UNKNOWN, positions)
    full = full if indices is None else Subset(full, indices)
    truth = Source(schema, full, schema.inputs, positions, True, None, 0)

    def enlarge(start: int, out: Array, band: Band | None, targets: Array) -> None:
        for index, rows in enumerate(out, start):
            sizes = source.size(index), truth.size(index)
            for top, guesses in resized_rows(rows, band.top if band else 0, *sizes):
                wanted = np.empty(guesses.shape, np.int16)
                truth.read_rows(index, slice(top, top + len(guesses)), None, wanted)
                add(index, guesses, None, wanted)

    return enlarge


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


def _check_writable(out: Array) -> Array:
    if not (isinstance(out, np.ndarray) and out.ndim and out.flags.writeable):
        raise UsageError(
            "out must be a NumPy array or memory map that can be written to, with a place for "
            "each sample"
        )
    return out


def _copied(chunk: Array, target: Array) -> bool:
    """Floats go only into floats. Labels go into any type that keeps them, such as bytes."""
    if chunk.dtype.kind == "f" and target.dtype.kind != "f":
        return False
    try:
        target[...] = chunk
    except (TypeError, ValueError):
        return False
    return target.dtype == chunk.dtype or chunk.dtype.kind == "f" or np.array_equal(target, chunk)
