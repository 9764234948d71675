"""Uploads that make neither the host wait for the card, nor the card for the host."""

from typing import Any

import numpy as np

from minnet.backend.base import Array
from minnet.backend.cuda.slabs import DeviceSlab, PinnedSlab

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
SPACING = 256
DIRECT = 2**18  # bytes that cross the bus too quickly to be worth sending ahead


class UploadRing:
    """A copy waits its turn behind the queued kernels, and until then its source must not change.

    So the source is first copied to pinned memory, of which there are two halves. The host fills
    one while the card drains the other, and waits only if it gets a whole half ahead.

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
