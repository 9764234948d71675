"""Where tensors wait while the arena has no room for them: a file, or for a GPU, host memory.

A small file stays in the system's cache. For a large one the cache only adds a copy, so whole pages
go straight between the array and the disk, if they begin at the same place in a page of each.
"""

import mmap
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Self

from minnet.advice import advice
from minnet.backend import Array, Backend, system
from minnet.errors import StorageError, UsageError
from minnet.memory.faults import trip
from minnet.memory.sizes import format_size, parse_size
from minnet.notices import warn

CACHE_LIMIT = 256 << 20  # the most bytes of one file that may sit in the system's cache
PAGE = 4096  # bytes: the unit of transfers that bypass that cache
_FEWEST_PAGES = 16  # that repay a trip to the disk of their own
_PIECE = 8 << 20  # the most bytes in one system call
_CURE = (
    "Free some space, give " + advice("spill") + " a folder on another disk, or raise the budget."
)


def check_spill_folder(folder: str | os.PathLike[str] | None, nbytes: int) -> Path:
    """The folder that a spill file of `nbytes` would use, checked without making anything.

    `None` picks a temporary folder, on a disk if there is one.
    """
    path = temporary_folder(nbytes) if folder is None else Path(folder).expanduser()
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise StorageError(f"The spill folder {path} {problem}. Make it, or choose another.")
    if not _is_writable(path):
        raise StorageError(f"The spill folder {path} cannot be written to. Choose another.")
    free = shutil.disk_usage(path).free
    if free < nbytes:
        raise StorageError(
            f"Spilling needs {format_size(nbytes, up=True)} in {path}, "
            f"which has {format_size(free)} free. " + _CURE
        )
    if system.in_ram(path):
        warn(
            f"The spill folder {path} is in RAM, so the {format_size(nbytes)} spilled there "
            "still take memory, outside the budget. Give "
            + advice("spill")
            + " a folder on a disk."
        )
    return path


def is_large(nbytes: int) -> bool:
    """Whether a spill file of this size is too large for the cache, on any machine."""
    return nbytes > CACHE_LIMIT


def _is_writable(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def temporary_folder(nbytes: int = 0) -> Path:
    """The system's temporary folder; or, if that is in RAM or too full, another on a disk."""
    usual = Path(tempfile.gettempdir())
    for folder in (usual, Path("/var/tmp"), Path(os.path.expanduser("~/.cache"))):
        on_disk = _is_writable(folder) and not system.in_ram(folder)
        if on_disk and shutil.disk_usage(folder).free >= nbytes:
            return folder
    return usual


class SpillFile:
    """`nbytes` reserved on disk, in a file with no name, so that even a crash leaves nothing.

    Threads may share it; their transfers take turns.
    """

    def __init__(self, nbytes: int, folder: str | os.PathLike[str] | None = None) -> None:
        self.nbytes = parse_size(nbytes)
        self.folder = check_spill_folder(folder, self.nbytes)
        self._lock = threading.Lock()
        # A small file can stay in the cache, and need never reach the disk.
        self._cache_limit = min(CACHE_LIMIT, max(system.available_memory().bytes // 8, _PIECE))
        self._cached = 0  # bytes moved since the cache was last emptied
        self._may_bypass = is_large(self.nbytes) and mmap.PAGESIZE == PAGE
        self._direct = False  # whether the file is now set to bypass the cache
        try:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure("make", error) from error
        try:
            system.reserve_file(self._file.fileno(), self.nbytes)
        except BaseException as error:  # this can take long enough for a Ctrl-C
            self.close()
            if isinstance(error, OSError):
                raise self._failure("reserve", error) from error
            raise

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, offset: int, array: Array) -> None:
        """Store a contiguous host array at `offset`."""
        data = self._bytes_of(array, offset)
        trip("spill_write")
        self._transfer("write", offset, data, array.ctypes.data)

    def read(self, offset: int, array: Array) -> None:
        """Fill a contiguous host array from `offset`."""
        data = self._bytes_of(array, offset)
        if data.readonly:
            raise UsageError("A spill file cannot be read into an array that is read-only.")
        trip("spill_read")
        self._transfer("read", offset, data, array.ctypes.data)

    def close(self) -> None:
        """Give the disk space back."""
        with self._lock:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bytes_of(self, array: Array, offset: int) -> memoryview:
        if self.closed:
            raise UsageError("This spill file has been closed. Make a new one.")
        if not array.flags.c_contiguous:
            raise UsageError("Only contiguous arrays can be spilled, and this one has strides.")
        if offset < 0 or offset + array.nbytes > self.nbytes:
            raise UsageError(
                f"Bytes {offset} to {offset + array.nbytes} are outside "
                f"a spill file of {self.nbytes}."
            )
        return memoryview(array.reshape(-1).view("uint8"))

    def _transfer(self, action: str, offset: int, data: memoryview, address: int) -> None:
        move = self._file.write if action == "write" else self._file.readinto
        done = 0
        with self._lock:
            try:
                self._file.seek(offset)
                while done < len(data):
                    length, direct = self._next_piece(offset, address, done, len(data))
                    if direct != self._direct:
                        self._direct = system.bypass_cache(self._file.fileno(), direct)
                    moved = move(data[done : done + length])  # may be fewer than asked for
                    if not moved:
                        raise OSError(f"it stopped at byte {offset + done}")
                    if not self._direct:
                        self._limit_cache(offset + done, moved, written=action == "write")
                    done += moved
            except OSError as error:
                raise self._failure(action, error) from error

    def _next_piece(self, offset: int, address: int, done: int, total: int) -> tuple[int, bool]:
        """How many bytes to move after the first `done`, and whether they can bypass the cache."""
        to_page = -(offset + done) % PAGE
        pages = (total - done - to_page) // PAGE
        if not self._may_bypass or (address - offset) % PAGE or pages < _FEWEST_PAGES:
            return _PIECE, False
        return (to_page, False) if to_page else (min(pages * PAGE, _PIECE), True)

    def _limit_cache(self, offset: int, nbytes: int, written: bool) -> None:
        """Drop the file's cached pages now and then, since a container counts them as memory."""
        if self.nbytes <= self._cache_limit:
            return
        if written:
            system.start_writeback(self._file.fileno(), offset, nbytes)
        self._cached += nbytes
        if self._cached >= self._cache_limit:
            system.drop_cache(self._file.fileno())
            self._cached = 0

    def _failure(self, action: str, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot {action} the spill file of {format_size(self.nbytes)} in {self.folder} "
            f"({error.strerror or error}). " + _CURE
        )


class HostStore:
    """Where a device spills to. Like a new spill file, it holds zeros from byte `zeros` on."""

    def __init__(self, xp: Backend, nbytes: int, zeros: int) -> None:
        self.xp, self.slab = xp, xp.allocate_host(nbytes)
        self.slab.view(zeros, (nbytes - zeros,), "uint8").fill(0)

    def write(self, offset: int, array: Array) -> None:
        trip("spill_write")
        self.xp.stash(array, self.slab.view(offset, array.shape, array.dtype))

    def read(self, offset: int, array: Array) -> None:
        trip("spill_read")
        self.xp.unstash(self.slab.view(offset, array.shape, array.dtype), array)

    def close(self) -> None:
        self.slab.release()
