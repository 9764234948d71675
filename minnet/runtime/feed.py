"""Carries samples from the data into the arena, ahead of need where reading is slow."""

import threading
from collections.abc import Sequence
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array, Backend
from minnet.data import Source
from minnet.engine.threads import join_all, start_all
from minnet.memory import align, trip
from minnet.planning.inputs import arrays_of, reader_count, room_for

_IN_ORDER = 1024  # samples read at a time when there is no list of indices


def _carve(source: Source, buffer: Array) -> list[Array]:
    """Arrays for as many inputs, and targets, as the bytes hold."""
    samples = len(buffer) // sum(prod(shape) * dtype.itemsize for shape, dtype in arrays_of(source))
    while room_for(source, samples) > len(buffer):
        samples -= 1
    arrays, offset = [], 0
    for shape, dtype in arrays_of(source):
        size = samples * prod(shape) * dtype.itemsize
        arrays.append(buffer[offset : offset + size].view(dtype).reshape(samples, *shape))
        offset += align(size, 64)
    return arrays


class Feed:
    """Gives the samples at `order`, one after another. A device's pass through `staging`."""

    def __init__(
        self, xp: Backend, source: Source, order: Any, epoch: int, staging: Array | None
    ) -> None:
        self.xp, self.source, self.epoch = xp, source, epoch
        self.order: Sequence[int] = order  # an array of indices, or a range
        self.buffers = [] if staging is None else _carve(source, staging)
        self.staging, self.taken = staging, 0
        self._begun = {"x": 0, "y": 0}  # samples whose first rows have been read, of x and of y

    def read(self, x: Array, y: Array | None) -> None:
        most = len(self.buffers[0]) if self.buffers else len(x)
        most = min(most, _IN_ORDER) if isinstance(self.order, range) else most
        for start in range(0, len(x), most):
            outs = [out[start : start + most] for out in (x, y) if out is not None]
            hosts = [buffer[: len(outs[0])] for buffer in self.buffers] or outs
            self._fill(self.taken, *hosts)
            if self.buffers:
                for host, out in zip(hosts, outs, strict=True):
                    self.xp.upload(host, out)
            self.taken += len(outs[0])

    def read_rows(self, top: int, x: Array | None, y: Array | None) -> None:
        """Fill arrays of one sample with its rows from `top`. Row 0 begins the next sample.

        Images and masks are counted apart, since a mask's rows are needed later than its image's.
        """
        if x is not None and top == 0:
            trip("sample_read")
        for name, out in (("x", x), ("y", y)):
            if out is None:
                continue
            is_image = out.ndim > 2
            if top == 0:
                self._begun[name] += 1
            index = int(self.order[self._begun[name] - 1])
            rows = out[0] if is_image else out  # a label is read whole, as if it were one row
            step = len(rows) if self.staging is None else len(self.staging) // rows[:1].nbytes
            for start in range(0, len(rows), step):
                part = host = rows[start : start + step]
                if self.staging is not None:
                    host = self.staging[: part.nbytes].view(part.dtype).reshape(part.shape)
                arrays = {"x": None, "y": None, name: host if is_image else host[0, ...]}
                span = slice(top + start, top + start + len(part))
                self.source.read_rows(index, span, arrays["x"], arrays["y"], self.epoch)
                if host is not part:
                    self.xp.upload(host, part)

    def close(self) -> None:
        self.buffers, self.staging = [], None
        self.source.close()

    def _fill(self, position: int, x: Array, y: Array | None = None) -> None:
        indices = self.order[position : position + len(x)]
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop)  # type: ignore[assignment]
        trip("sample_read", len(x))
        self.source.read(np.asarray(indices), x, y, self.epoch)


class Prefetcher(Feed):
    """Threads decode sample k into slot k mod n of a ring, so timing cannot change the order."""

    def __init__(
        self, xp: Backend, source: Source, order: Any, epoch: int, ring: Array, threads: int
    ) -> None:
        super().__init__(xp, source, order, epoch, ring)
        self._asked: SimpleQueue[int | None] = SimpleQueue()  # positions; None ends a reader
        # For each slot: that it is filled, or what went wrong
        self._filled = [SimpleQueue[BaseException | None]() for _ in self.buffers[0]]
        self._closing, slots = False, len(self._filled)
        self._threads = [
            threading.Thread(target=self._decode, name="minnet reader", daemon=True)
            for _ in range(min(reader_count(source, threads), slots))
        ]
        self._ask(range(slots))
        start_all(self._threads, self.close, cure="pass " + advice("prefetch", False))

    def read(self, x: Array, y: Array | None) -> None:
        """A device gets as many samples at a time as lie together in the ring."""
        row, slots = 0, len(self._filled)
        while row < len(x):
            slot = self.taken % slots
            count = 1 if self.xp.host_arrays else min(len(x) - row, slots - slot)
            for filled in self._filled[slot : slot + count]:
                if error := filled.get():
                    try:
                        raise error
                    finally:
                        del error  # its traceback holds this frame
            for buffer, out in zip(self.buffers, (x, y), strict=False):
                assert out is not None
                self.xp.upload(buffer[slot : slot + count], out[row : row + count])
            self._ask(range(self.taken + slots, self.taken + slots + count))
            row, self.taken = row + count, self.taken + count

    def close(self) -> None:
        self._closing = True
        for _ in self._threads:
            self._asked.put(None)
        join_all(self._threads)
        self._filled = []
        super().close()

    def _ask(self, positions: range) -> None:
        for position in range(positions.start, min(positions.stop, len(self.order))):
            self._asked.put(position)

    def _decode(self) -> None:
        with np.errstate(all="ignore"):
            np.setbufsize(1024)
            while (position := self._asked.get()) is not None and not self._closing:
                slot = position % len(self._filled)
                try:
                    self._fill(position, *(buffer[slot : slot + 1] for buffer in self.buffers))
                    self._filled[slot].put(None)
                except BaseException as error:  # raised in its turn, by `read`
                    self._filled[slot].put(error)
