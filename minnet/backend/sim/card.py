"""A simulated card: its memory, its queue of work, and a count of all that it is asked to do."""

import ctypes
import mmap
import re
import sys
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from minnet.backend import system
from minnet.backend.base import Array
from minnet.backend.cuda.memory import ON_DEVICE, TO_DEVICE
from minnet.errors import BackendError, OutOfMemoryError, UsageError

INDEX_LIMIT = 2**31
SMALL = 2**22  # a new allocation is filled with NaN this far, since a real one holds anything
WATCHED = 256  # bytes at the start of a queued upload that are checked for changes

Work = Callable[[], object]


@dataclass(frozen=True)
class Profile:
    """A card, with sizes in bytes. `free` is what other programs leave: by default, all of it."""

    name: str
    total: int
    free: int | None = None
    shared_memory: int = 49_152  # for each block of threads

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]*", self.name):
            raise UsageError(f"a profile's name is letters, digits, . and -, not {self.name!r}")
        for size in (self.total, self.usable, self.shared_memory):
            if isinstance(size, bool) or not isinstance(size, int) or size < 0:
                raise UsageError(
                    f"a profile's sizes are whole bytes, not {size!r}. "
                    'minnet.memory.parse_size("4GiB") reads text.'
                )
        if self.usable > self.total:
            raise UsageError(f"a card of {self.total:,} bytes cannot have {self.free:,} free")

    @property
    def usable(self) -> int:
        return self.total if self.free is None else self.free

    @property
    def backend(self) -> str:
        return f"sim:{self.name}" if self.name else "sim"


class CUDARuntimeError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"CUDA error {status}")
        self.status = status


@dataclass
class Counts:
    calls: int = 0  # by the host: a launch, a copy, an event or a whole graph
    graphs: int = 0
    launches: int = 0  # within graphs too
    kernel_bytes: int = 0  # of the arrays that the launches read and write, each counted once
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    waits: int = 0  # times that the host stood still until the device had nothing left to do
    largest_call: int = 0  # elements


class Allocation:
    """Pages that the host commits only as they are written."""

    def __init__(self, nbytes: int) -> None:
        self._mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        self.bytes = np.frombuffer(self._mapping, np.uint8)
        self.bytes[:SMALL] = 0xFF
        self.address, self.freed = int(self.bytes.ctypes.data), False

    def free(self) -> None:
        self.freed = True
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED)


@dataclass
class _Upload:
    number: int  # its place in the queue
    start: Array  # its source's first bytes
    checksum: int


class _Queue(threading.local):
    """Work is done at once, but counts as queued until the host has waited for it."""

    def __init__(self) -> None:
        self.issued = self.finished = 0
        self.uploads: list[_Upload] = []
        self.stream: Any = None  # the current one, unless that is the default
        self.captured: list[Work] | None = None
        self.allocator: Callable[[int], Any] | None = None


class Card:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.counts, self.queue = profile, Counts(), _Queue()
        self.dry = False  # only count: nothing is computed, and every download gives ones
        self.allocations: dict[int, Allocation] = {}  # by address
        self.pinned: dict[int, int] = {}  # sizes by address
        self.accelerators: dict[str, list[Any]] = {"routine": ["cub"], "reduction": ["cub"]}

    # Memory

    @property
    def free_bytes(self) -> int:
        return self.profile.usable - sum(len(a.bytes) for a in list(self.allocations.values()))

    def malloc(self, size: int) -> int:
        if size > self.free_bytes:
            raise CUDARuntimeError(2)
        try:
            if size > 16 * SMALL and size > system.available_memory().bytes:
                raise MemoryError
            allocation = Allocation(size)
        except (OSError, MemoryError):
            raise OutOfMemoryError(
                f"{self.profile.backend} keeps its {size:,} bytes in this machine's memory, which "
                "has no room for them. Lower the budget; planning needs no memory.",
                needed=size,
            ) from None
        self.allocations[allocation.address] = allocation
        return allocation.address

    def free(self, address: int) -> None:
        self.allocations.pop(address).free()

    def allocation_at(self, address: int) -> Allocation:
        for allocation in list(self.allocations.values()):
            if 0 <= address - allocation.address < len(allocation.bytes):
                return allocation
        raise BackendError(f"address {address:#x} is not in live device memory")

    def would_allocate(self, nbytes: int, why: str) -> NoReturn:
        if self.queue.allocator:
            self.queue.allocator(nbytes)
        raise BackendError(
            f"on a GPU, CuPy would allocate {nbytes:,} bytes outside the arena here: {why}"
        )

    # Work

    def enqueue(self, work: Work, calls: int = 1) -> None:
        """Do it now, or keep it for the graph that is being captured."""
        if self.queue.captured is None:
            self.counts.calls += calls
            work()
        else:
            self.queue.captured.append(work)

    def compute(self, arithmetic: Work) -> None:
        if not self.dry:
            with np.errstate(all="ignore"):  # a device raises no warnings
                arithmetic()

    def launch(self, arithmetic: Work, elements: int, nbytes: int, shared_memory: int = 0) -> None:
        if elements >= INDEX_LIMIT:
            raise BackendError(f"a call on {elements:,} elements passes the 32-bit limit")
        if shared_memory > self.profile.shared_memory:
            raise BackendError(
                f"a kernel needs {shared_memory:,} bytes of shared memory for each block, and "
                f"{self.profile.backend} has {self.profile.shared_memory:,}"
            )
        self.enqueue(partial(self._run, arithmetic, elements, nbytes))

    def _run(self, arithmetic: Work, elements: int, nbytes: int) -> None:
        self.counts.launches += 1
        self.counts.largest_call = max(self.counts.largest_call, elements)
        self.counts.kernel_bytes += nbytes
        self.queue.issued += 1
        self.compute(arithmetic)

    def copy(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        """`memcpyAsync`."""
        memory: Any = ctypes.c_char * size
        to, source = (np.frombuffer(memory.from_address(at), np.uint8) for at in (dst, src))
        if kind == ON_DEVICE:
            self.launch(partial(np.copyto, to, source), 1, 2 * size)
        elif kind == TO_DEVICE:
            self.enqueue(partial(self.upload, source, to))
        else:
            self.enqueue(partial(self.download, source, to, blocking=False))

    def upload(self, host: Array, out: Array) -> None:
        np.copyto(out, host)
        self.counts.uploads += 1
        self.counts.uploaded_bytes += host.nbytes
        self.queue.issued += 1
        if self._is_pinned(host):
            start = host.reshape(-1).view(np.uint8)[:WATCHED]
            self.queue.uploads.append(_Upload(self.queue.issued, start, zlib.crc32(start)))
        else:
            self.wait()  # the driver may, to stage it

    def download(self, values: Array, host: Array, blocking: bool) -> None:
        self.counts.downloads += 1
        self.counts.downloaded_bytes += host.nbytes
        self._finish_uploads(self.queue.issued)  # they come before it, so it may overwrite them
        np.copyto(host, host.dtype.type(1) if self.dry else values)
        if blocking or not self._is_pinned(host):
            self.wait()
        else:
            self.queue.issued += 1

    def wait(self, until: int | None = None) -> None:
        """For the work that was queued up to some point; by default, for all of it."""
        queue = self.queue
        until = queue.issued if until is None else until
        self.counts.waits += queue.finished < until == queue.issued
        queue.finished = max(queue.finished, until)
        self._finish_uploads(until)

    def _finish_uploads(self, until: int) -> None:
        done = [upload for upload in self.queue.uploads if upload.number <= until]
        del self.queue.uploads[: len(done)]
        if any(zlib.crc32(upload.start) != upload.checksum for upload in done):
            raise BackendError("pinned memory was changed while an upload from it was queued")

    def _is_pinned(self, host: Array) -> bool:
        address = host.ctypes.data
        return any(0 <= address - start < size for start, size in list(self.pinned.items()))
