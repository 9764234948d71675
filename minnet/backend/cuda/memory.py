"""A card's memory, pinned host memory, and the way from one to the other."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend.base import Array, Shape
from minnet.backend.slab import HostSlab, Slab
from minnet.errors import BackendError, OutOfMemoryError, UsageError

NO_MEMORY = 2  # cudaErrorMemoryAllocation
PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
SPACING = 256  # bytes, between the starts of uploads
DIRECT = 2**18  # bytes that cross the bus too quickly to be worth sending ahead


class _Stack(threading.local):
    def __init__(self) -> None:
        self.cards: list[int | None] = []  # to go back to


class Selection:
    """Like `with cupy.cuda.Device(index)`, except that it never wakes card 0.

    CUDA reports card 0 as current in a thread that has chosen none. Going "back" to it would make
    a context there, which takes memory, and fails if another process has the card to itself.
    """

    def __init__(self, cupy: Any, index: int) -> None:
        self.id, self.card = index, cupy.cuda.Device(index)
        self._cuda, self._stack = cupy.cuda, _Stack()

    def __enter__(self) -> None:
        current, back = self._cuda.runtime.getDevice(), None
        if current != self.id:
            back = current if current or self._has_context() else None
            self._cuda.runtime.setDevice(self.id)
        self._stack.cards.append(back)

    def __exit__(self, *exception: object) -> None:
        if (back := self._stack.cards.pop()) is not None:
            self._cuda.runtime.setDevice(back)

    def _has_context(self) -> bool:
        with suppress(Exception):  # a driver that cannot say has none worth going back to
            return bool(self._cuda.driver.ctxGetCurrent())
        return False


class _Owner:
    """Every view refers to this, so a slab that is never released is freed after its last view."""


class DeviceSlab(Slab):
    """One `cudaMalloc`. CuPy's pool would round it up, and keep it after the run."""

    def __init__(self, cupy: Any, device: Selection, nbytes: int) -> None:
        self.cupy, self.nbytes = cupy, nbytes
        runtime = cupy.cuda.runtime
        with device:
            try:
                address = runtime.malloc(max(nbytes, 1))
            except runtime.CUDARuntimeError as error:
                if error.status != NO_MEMORY:
                    raise BackendError(f"the device gave no memory: {error}") from error
                free = runtime.memGetInfo()[0]
                raise OutOfMemoryError(
                    f"The device refused {nbytes:,} bytes, and has {free:,} free. Lower the "
                    "budget, or close other programs that use it.",
                    needed=nbytes,
                    budget=free,
                ) from None
        owner = _Owner()
        self._free = weakref.finalize(owner, _when_idle, device, runtime.free, address)
        self._free.atexit = False
        self._memory = cupy.cuda.UnownedMemory(address, max(nbytes, 1), owner, device.id)

    def view(self, offset: int, shape: Shape, dtype: DTypeLike) -> Array:
        """CuPy checks neither its bounds nor its alignment, so this does."""
        self._check(self._free.alive, offset, shape, dtype)
        if offset % np.dtype(dtype).itemsize:
            raise UsageError(f"A card holds no {dtype} array at {offset}, which is not aligned.")
        pointer = self.cupy.cuda.MemoryPointer(self._memory, offset)
        return self.cupy.ndarray(shape, dtype, memptr=pointer)

    def release(self) -> None:
        """Views that remain must not be used."""
        self._free()


class PinnedSlab(HostSlab):
    """Host memory that the device can copy to and from while the host does other work."""

    def __init__(self, cupy: Any, device: Selection, nbytes: int) -> None:
        super().__init__(max(nbytes, 1))
        runtime, pages = cupy.cuda.runtime, self.view(0, (self.nbytes,), np.uint8)
        try:
            with device:
                runtime.hostRegister(pages.ctypes.data, self.nbytes, PORTABLE)
        except runtime.CUDARuntimeError as error:
            super().release()
            raise OutOfMemoryError(
                f"The driver cannot pin {nbytes:,} bytes of host memory ({error}). Spill less, "
                "with a larger budget or a smaller batch.",
                needed=nbytes,
            ) from None
        # This holds the pages, so that they stay mapped for as long as they are pinned.
        self._unpin = weakref.finalize(
            self, _when_idle, device, lambda: runtime.hostUnregister(pages.ctypes.data)
        )
        self._unpin.atexit = False

    def release(self) -> None:
        self._unpin()
        super().release()


def _when_idle(device: Selection, give_back: Callable[..., None], *arguments: int) -> None:
    with device:
        device.card.synchronize()  # queued work may still use the memory
        give_back(*arguments)


class UploadRing:
    """Uploads that make neither the host wait for the card, nor the card for the host.

    A copy waits its turn behind the queued kernels, and until then its source must not change. So
    the source is first copied to pinned memory, of which there are two halves. The host fills one
    while the card drains the other, and waits only if it gets a whole half ahead.

    A large copy crosses the bus at once, on a stream of its own, to the same place in a ring on the
    card. Only the last, quick move from there waits for the kernels.
    """

    def __init__(self, cupy: Any, device: Any, half: int) -> None:
        self._cupy, self._device, self.half = cupy, device, half
        self._pinned = PinnedSlab(cupy, device, 2 * half)
        self._landing: DeviceSlab | None = None
        self._ahead = cupy.cuda.Stream(non_blocking=True)
        self._arrived, *self._drained = (cupy.cuda.Event(disable_timing=True) for _ in range(3))
        self._filling, self._used = 0, 0

    def upload(self, host: Array, out: Array) -> None:
        """Both are flat."""
        most = self.half // out.itemsize
        for start in range(0, len(out), most):
            target = out[start : start + most]
            offset = self._reserve(target.nbytes)
            pinned = self._pinned.view(offset, target.shape, target.dtype)
            np.copyto(pinned, host[start : start + most])
            if target.nbytes <= DIRECT:
                target.set(pinned)
            else:
                self._send_ahead(pinned, offset, target)

    def _send_ahead(self, pinned: Array, offset: int, target: Array) -> None:
        self._landing = self._landing or DeviceSlab(self._cupy, self._device, 2 * self.half)
        landed = self._landing.view(offset, target.shape, target.dtype)
        copy, stream = self._cupy.cuda.runtime.memcpyAsync, self._cupy.cuda.get_current_stream()
        copy(landed.data.ptr, pinned.ctypes.data, target.nbytes, TO_DEVICE, self._ahead.ptr)
        self._arrived.record(self._ahead)
        stream.wait_event(self._arrived)
        copy(target.data.ptr, landed.data.ptr, target.nbytes, ON_DEVICE, stream.ptr)

    def _reserve(self, nbytes: int) -> int:
        if self._used + nbytes > self.half:
            self._drained[self._filling].record()
            self._drained[1 - self._filling].synchronize()  # at once, if it was never recorded
            self._filling, self._used = 1 - self._filling, 0
        offset = self._filling * self.half + self._used
        self._used += nbytes + -nbytes % SPACING
        return offset
