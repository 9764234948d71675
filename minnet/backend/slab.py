"""Blocks of memory. The host's come straight from the system, and can go back at any moment."""

import errno
import mmap
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend import system
from minnet.errors import OutOfMemoryError, UsageError

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later
_MADV_FREE_REUSABLE = 7  # macOS
_MEM_RESET, _PAGE_READWRITE = 0x80000, 4  # Windows


class Slab(ABC):
    """One block of memory, of which arrays are views."""

    nbytes: int

    @abstractmethod
    def view(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """A contiguous array over the bytes from `offset` on."""

    @abstractmethod
    def release(self) -> None:
        """Give the memory back, even if views of it remain."""

    def _check(self, alive: bool, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        if not alive:
            raise UsageError("This memory has been released.")
        if offset < 0 or offset + prod(shape) * np.dtype(dtype).itemsize > self.nbytes:
            raise UsageError(
                f"A slab of {self.nbytes} bytes holds no {dtype} array of shape {shape} "
                f"at {offset}."
            )


class HostSlab(Slab):
    """`nbytes` of page-aligned memory, all committed, so that no later write can run short."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        try:
            self._mapping: mmap.mmap | None = _committed(max(nbytes, 1))
        except (OSError, OverflowError, MemoryError) as error:
            raise OutOfMemoryError(
                f"The system refused {nbytes:,} bytes of memory ({error}). Lower the budget, "
                "close other programs, or raise the limit (ulimit -v, or the container's).",
                needed=nbytes,
            ) from None

    def view(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        self._check(self._mapping is not None, offset, shape, dtype)
        return np.ndarray(shape, dtype, self._mapping, offset)

    def release(self) -> None:
        """Views that remain are safe to touch, but hold nothing of use."""
        mapping, self._mapping = self._mapping, None
        # Closing the mapping would leave its views dangling. It closes itself with the last one.
        if mapping is not None:
            _discard_pages(mapping)
            with system.retired_lock:
                system.retired.add(mapping)


def _committed(nbytes: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, nbytes)
        else:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        # Under `ulimit -v`, a traceback that pins a failed run's views may hold the only
        # addresses there are for the retry. As a last resort, move in under those stale views.
        with system.retired_lock:
            roomy = [mapping for mapping in system.retired if len(mapping) >= nbytes]
            if not roomy:
                raise
            mapping = min(roomy, key=len)
            system.retired.remove(mapping)
    _commit_pages(mapping, nbytes)
    return mapping


def _commit_pages(mapping: mmap.mmap, nbytes: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            if len(mapping) > nbytes:
                mapping.madvise(mmap.MADV_NOHUGEPAGE)  # none may reach past nbytes
            if nbytes >= _HUGE_PAGE:
                mapping.madvise(mmap.MADV_HUGEPAGE, 0, nbytes)
        try:
            mapping.madvise(_MADV_POPULATE_WRITE, 0, nbytes)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
        else:
            return
    np.frombuffer(mapping, np.uint8, nbytes)[:: mmap.PAGESIZE] = 0


def _discard_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "win32":
        import ctypes

        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        size = ctypes.c_size_t(len(mapping))
        ctypes.windll.kernel32.VirtualAlloc(address, size, _MEM_RESET, _PAGE_READWRITE)
        ctypes.windll.kernel32.VirtualUnlock(address, size)  # drops them from the working set
    else:
        with suppress(OSError):  # locked pages stay until the last view goes
            mapping.madvise(_MADV_FREE_REUSABLE if sys.platform == "darwin" else mmap.MADV_DONTNEED)
