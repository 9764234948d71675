"""A simulated GPU: the CuPy backend's own code, on a strict NumPy stand-in for CuPy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from minnet.backend.base import ELEMENTWISE
from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.sim import arrays
from minnet.backend.sim.card import Card, CUDARuntimeError, Profile, Work
from minnet.backend.sim.cublas import Cublas


class SimBackend(CupyBackend):
    """`card.counts` holds the transfers, launches and waits so far."""

    def __init__(self, profile: Profile) -> None:
        self.card = Card(profile)
        super().__init__(profile.backend, stand_in(self.card), Cublas(self.card))
        self.card_id = f"of process {os.getpid()}"

    @contextmanager
    def running(self) -> Iterator[None]:
        with NUMPY.running(), super().running():  # the host's BLAS stands in for cuBLAS
            yield

    @contextmanager
    def in_thread(self, tf32: bool = False) -> Iterator[None]:
        with NUMPY.in_thread(), super().in_thread(tf32):
            yield

    def sharing(self, workers: int) -> int:
        return 1  # each process simulates a card of its own

    def simulate(self, plain: Callable[..., None], /, **given: Any) -> None:
        given |= {n: arrays.live(a) for n, a in given.items() if isinstance(a, arrays.DeviceArray)}
        self.card.enqueue(partial(self.card.compute, partial(plain, **given)), calls=0)


def stand_in(card: Card) -> SimpleNamespace:
    """What `import cupy` would give on a machine with this one card. The backend uses no more."""
    cub = card.accelerators
    return SimpleNamespace(
        **{name: arrays.elementwise(getattr(np, name)) for name in ELEMENTWISE - {"copyto"}},
        RawKernel=arrays.raw_kernel,
        copyto=arrays.copyto,
        may_share_memory=arrays.may_share_memory,
        ndarray=arrays.DeviceArray,
        cuda=SimpleNamespace(
            Device=partial(Device, card),
            Event=partial(Event, card),
            MemoryPointer=arrays.MemoryPointer,
            UnownedMemory=partial(arrays.Memory, card),
            get_allocator=lambda: card.queue.allocator or (lambda size: None),
            using_allocator=partial(_using_allocator, card),
            Stream=partial(Stream, card),
            get_current_stream=lambda: card.queue.stream or Stream(card),
            runtime=_runtime(card),
        ),
        _core=SimpleNamespace(
            get_routine_accelerators=lambda: cub["routine"],
            get_reduction_accelerators=lambda: cub["reduction"],
            set_routine_accelerators=lambda accelerators: cub.update(routine=accelerators),
            set_reduction_accelerators=lambda accelerators: cub.update(reduction=accelerators),
        ),
    )


class Device:
    pci_bus_id = "0000:00:00.0"

    def __init__(self, card: Card, device: int) -> None:
        self._card, self.id = card, device

    def synchronize(self) -> None:
        self._card.wait()


class Event:
    """A point in the queue."""

    def __init__(self, card: Card, *, disable_timing: bool = False) -> None:
        self._card, self._after = card, 0

    def record(self, stream: Any = None) -> None:
        self._card.counts.calls += 1
        self._after = self._card.queue.issued

    def synchronize(self) -> None:
        self._card.counts.calls += 1
        self._card.wait(self._after)


class Stream:
    """All share the one queue. A graph is the work that was captured, with its numbers frozen."""

    def __init__(self, card: Card, *, non_blocking: bool = False) -> None:
        self._card, self.ptr = card, int(non_blocking)

    def __enter__(self) -> "Stream":
        self._card.queue.stream = self
        return self

    def __exit__(self, *exception: object) -> None:
        self._card.queue.stream = None

    def wait_event(self, event: Event) -> None:
        self._card.counts.calls += 1

    def begin_capture(self) -> None:
        self._card.queue.captured = []

    def end_capture(self) -> SimpleNamespace:
        captured, self._card.queue.captured = self._card.queue.captured or [], None
        return SimpleNamespace(launch=partial(self._replay, captured))

    def _replay(self, captured: list[Work]) -> None:
        self._card.counts.calls += 1
        self._card.counts.graphs += 1
        for work in captured:
            work()


def _runtime(card: Card) -> SimpleNamespace:
    properties = {
        "name": f"simulated {card.profile.name or 'GPU'}".encode(),
        "sharedMemPerBlock": card.profile.shared_memory,
        "maxThreadsPerBlock": 1024,
        "totalGlobalMem": card.profile.total,
    }
    return SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: 12_000,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda device: properties,
        memGetInfo=lambda: (card.free_bytes, card.profile.total),
        memcpyAsync=card.copy,
        malloc=lambda size: card.malloc(size),
        free=lambda ptr: card.free(ptr),
        hostRegister=lambda ptr, size, flags: card.pinned.update({ptr: size}),
        hostUnregister=lambda ptr: card.pinned.pop(ptr),
    )


@contextmanager
def _using_allocator(card: Card, allocator: Callable[[int], Any]) -> Iterator[None]:
    before, card.queue.allocator = card.queue.allocator, allocator
    try:
        yield
    finally:
        card.queue.allocator = before
