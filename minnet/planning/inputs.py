"""The steps that bring samples into the arena, and the room that they need on their way."""

from collections.abc import Collection
from math import prod
from typing import Any, Protocol

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.memory import align
from minnet.nets import Graph
from minnet.nets.bands import Bands

MOST_READERS = 8
PREFETCH_BYTES = 8 * 2**20  # a batch is read ahead, or as much of one as this holds

Size = tuple[int, int]  # of an image: height, width


class Samples(Protocol):
    """All that planning knows of some data: shapes and sizes. `data.Source` describes each."""

    x_shape: Shape
    x_dtype: np.dtype[Any]
    x_scale: float
    y_shape: Shape | None
    y_dtype: np.dtype[Any] | None
    slow: bool
    parallel: bool
    own_sizes: bool
    of_tokens: bool
    origin: int

    def __len__(self) -> int: ...

    def sizes(self) -> Collection[Size]: ...

    def target_size(self, size: Size) -> Size: ...

    def outside(self, window: Size | None = None) -> dict[str, int]: ...


class Inputs:
    """Adds a program's first step, which gives [x, targets], and collects what reading needs."""

    def __init__(self, xp: Backend, prefetch: bool) -> None:
        self.xp, self.prefetch = xp, prefetch
        self.sources: dict[Samples, Size | None] = {}  # with the largest window, if read by rows
        self.prefetch_bytes = 0  # of the ring that samples are read ahead into, if there is room
        self.staging_bytes = 0  # through which samples reach a device

    def read(self, graph: Graph, source: Samples, bands: Bands, held: bool = False) -> list[Tensor]:
        """Whole samples, a chunk at a time; or `held` as residents, which the caller fills."""
        if bands.rows or source.own_sizes:
            return self._by_rows(graph, source, bands)
        one, batch = room_for(source, 1), graph.samples
        if source.slow and self.prefetch:
            ring = room_for(source, max(2, min(batch, PREFETCH_BYTES // one)))
            self.prefetch_bytes = max(self.prefetch_bytes, ring)
        if self.xp.staging_bytes:
            staging = room_for(source, max(1, min(batch, self.xp.staging_bytes // one)))
            self.staging_bytes = max(self.staging_bytes, staging)
        self.sources.setdefault(source)

        tensors = []
        for name, (shape, dtype) in zip(("input", "targets"), arrays_of(source), strict=False):
            tensors.append(Tensor(name, shape, dtype, "inputs", per_sample=True, resident=held))
            if held:
                whole = Tensor(name, (batch, *shape), dtype, "inputs", resident=True)
                tensors[-1].base = graph.tables.setdefault(name, whole)
        named = dict(zip("xy", tensors, strict=False))
        if held:  # a pass's tensors decide its grain, so they must be those of a run that reads
            graph.add("read", lambda *_, **__: None, reads=named, transfer=True, replay=True)
        else:
            graph.add("read", _read, writes=named, transfer=True)
        return tensors

    def _by_rows(self, graph: Graph, source: Samples, bands: Bands) -> list[Tensor]:
        """For images that come one at a time, in bands or at their own size. None is read ahead."""
        shape, out = graph.network.input_shape, graph.network.output_shape
        x = Tensor("input", shape, source.x_dtype, "inputs", True, band_rows=bands.rows)
        tensors, label, mask = [x], None, None
        if source.y_shape is not None and source.y_dtype is not None:
            y = Tensor("targets", out[: len(source.y_shape)], source.y_dtype, "inputs", True)
            if len(y.shape) > 1:
                mask, y.band_rows = y, bands.output_rows
            else:
                label = y
            tensors.append(y)
        graph.add("read", _read_rows, writes={"x": x, "y": label}, transfer=True)
        if mask:  # in a step of its own, which can lag as far behind as the loss does
            graph.add("read targets", _read_rows, writes={"y": mask}, transfer=True)

        rows = max(tensor.band_rows or tensor.shape[0] for tensor in (x, mask) if tensor)
        self.sources[source] = max((rows, shape[1]), self.sources.get(source) or (0, 0), key=prod)
        if self.xp.staging_bytes:  # rows pass through it a few at a time
            row = max(t.nbytes if t is label else t.row_bytes for t in tensors)
            staging = max(row, min(self.xp.staging_bytes, row * rows))
            self.staging_bytes = max(self.staging_bytes, staging)
        return tensors


def room_for(source: Samples, samples: int) -> int:
    """The bytes of a buffer that holds so many samples."""
    return sum(align(samples * prod(s) * dtype.itemsize, 64) for s, dtype in arrays_of(source))


def reader_count(source: Samples, threads: int) -> int:
    """How many threads decode this source's samples."""
    return min(threads, MOST_READERS) if source.parallel else 1


def arrays_of(source: Samples) -> list[tuple[Shape, np.dtype[Any]]]:
    """The shape and type of a sample's input, and of its target if it has one."""
    parts = [(source.x_shape, source.x_dtype)]
    if source.y_shape is not None and source.y_dtype is not None:
        parts.append((source.y_shape, source.y_dtype))
    return parts


def _read(xp: Backend, job: Job, x: Array, y: Array = None) -> None:
    job.batch.values["feed"].read(x, y)


def _read_rows(xp: Backend, job: Job, x: Array = None, y: Array = None) -> None:
    """One band of one sample; or a chunk of whole masks, if the net's last layers take no bands."""
    for sample in range(len(y if x is None else x)):
        arrays = (None if array is None else array[sample : sample + 1] for array in (x, y))
        job.batch.values["feed"].read_rows(job.band.top if job.band else 0, *arrays)
