"""Where spilled bytes go: a file on the CPU, and host memory for a device."""

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine.spilling import StoredVector
from minnet.memory import SpillFile, trip
from minnet.planning.layout import Layout


class HostStore:
    """Where a device spills to. Like a new spill file, it holds zeros from byte `zeros` on."""

    def __init__(self, xp: Backend, nbytes: int, zeros: int) -> None:
        self.xp, self.slab = xp, xp.allocate_host(nbytes) if nbytes else None
        if self.slab and zeros < nbytes:
            self.slab.view(zeros, (nbytes - zeros,), np.dtype(np.uint8)).fill(0)

    def write(self, offset: int, array: Array) -> None:
        trip("spill_write")
        self.xp.stash(array, self._view(offset, array))

    def read(self, offset: int, array: Array) -> None:
        trip("spill_read")
        self.xp.unstash(self._view(offset, array), array)

    def close(self) -> None:
        if self.slab:
            self.slab.release()

    def _view(self, offset: int, like: Array) -> Array:
        assert self.slab
        return self.slab.view(offset, like.shape, like.dtype)


def spill_store(layout: Layout) -> SpillFile | HostStore:
    resources = layout.workload.resources
    if layout.spill_bytes and resources.backend.spills_to == "disk":
        return SpillFile(layout.spill_bytes, resources.spill_folder)
    return HostStore(resources.backend, layout.spill_bytes, zeros=layout.stored_from)


def stored_vectors(layout: Layout, store: SpillFile | HostStore) -> dict[str, StoredVector]:
    """The vectors that stay in the store, one after another above what the schedules spill."""
    vectors, offset = {}, layout.stored_from
    for name, tensor in layout.workload.stored.items():
        vectors[name] = StoredVector(tensor, store, offset)
        offset += tensor.nbytes
    return vectors
