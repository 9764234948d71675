"""What minnet asks of the system, each with a form for Linux, macOS and Windows."""

import errno
import functools
import io
import math
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

PROC = Path("/proc/self")
_NO_LIMIT = 1 << 62  # control groups of version 1 write a number near 2**63
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)

# Forks


def fork_safe_lock() -> threading.RLock:
    """For a module's short tasks. A fork waits for it, so the child also finds them finished."""
    lock = threading.RLock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def in_forked_child(function: Callable[[], None]) -> None:
    """Have every child that this process forks call `function` first."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def _unlock_cached_properties() -> None:
    """In Python 3.11, each `cached_property` has one lock for all the instances of its class."""
    modules = [module for name, module in sys.modules.items() if name.startswith("minnet.")]
    classes = {one for module in modules for one in vars(module).values() if isinstance(one, type)}
    for owner in classes:
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    in_forked_child(_unlock_cached_properties)

# What this process may use, and what it has used

# The mappings of released slabs. They have no pages, but views keep their addresses taken.
retired: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
retired_lock = fork_safe_lock()


class Headroom(NamedTuple):
    """The bytes still to be had, and what limits them, in words for a message."""

    bytes: int
    source: str


def available_memory() -> Headroom:
    """The least of free memory and what the container's limit and `ulimit -v` leave."""
    import psutil

    limits = [Headroom(psutil.virtual_memory().available, "free memory")]
    limits += [Headroom(left, "the container's limit") for left in memory_left()]
    if (addresses := address_space()) is not None:
        with retired_lock:  # a new slab can take theirs
            limits.append(Headroom(addresses + sum(map(len, retired)), "ulimit -v"))
    return min(limits)


def address_space() -> int | None:
    """The bytes that can still be mapped under `ulimit -v`, or `None` if there is no limit."""
    if sys.platform == "win32":
        return None
    else:
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit == resource.RLIM_INFINITY:
            return None
        return max(limit - int(_process(os.getpid()).memory_info().vms), 0)


def usable_cores() -> int:
    """The cores that the process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.ceil(quota) for quota in core_quotas()]
    return max(min([cores or 1, *quotas]), 1)


def resident_bytes() -> int:
    """The process's memory that is in RAM now."""
    return int(_process(os.getpid()).memory_info().rss)


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> Any:
    """Kept, since finding a process takes longer than a small net's epoch."""
    import psutil

    return psutil.Process(pid)


# Mounts and control groups, as Linux lists them. Elsewhere there are none to find.


class Mount(NamedTuple):
    """The folder `root` of a file system, seen at `point`."""

    root: PurePosixPath
    point: Path
    file_system: str
    options: list[str]


def mounts(proc: Path) -> list[Mount]:
    """Every mount, in the order they were made."""
    found = []
    for line in _read(proc / "mountinfo").splitlines():
        place, _, source = line.partition(" - ")
        root, point = map(_unescape, place.split(" ")[3:5])
        fields = source.split(" ")
        found.append(Mount(PurePosixPath(root), Path(point), fields[0], fields[-1].split(",")))
    return found


def memory_left() -> Iterator[int]:
    """The bytes left under each memory limit on the process's group and its ancestors."""
    for group in _groups(PROC, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),  # version 2
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
        ):
            limit = _number(group / limit_file)
            if limit is None or limit >= _NO_LIMIT:
                continue
            usage = _number(group / usage_file) or 0
            counts = dict(re.findall(r"(\w+) (\d+)", _read(group / "memory.stat")))
            # The kernel drops cached files before it kills. These two leave out files in RAM.
            cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            yield max(limit - max(usage - cache, 0), 0)


def core_quotas() -> Iterator[float]:
    """Each limit on processor time, in cores, of the process's group and its ancestors."""
    for group in _groups(PROC, "cpu"):
        words = _read(group / "cpu.max").split()  # version 2
        if not words:
            words = [_read(group / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        if len(words) == 2 and words[0].isdigit() and words[1].isdigit():  # not "max" or -1
            yield int(words[0]) / int(words[1])


@functools.cache
def _groups(proc: Path, controller: str) -> list[Path]:
    """The folders of the process's group and of its visible ancestors, in either version."""
    folders = []
    all_mounts = mounts(proc)
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            serving = [m for m in all_mounts if m.file_system == "cgroup"]
            serving = [m for m in serving if controller in m.options]
        elif not controllers:
            serving = [m for m in all_mounts if m.file_system == "cgroup2"]
        else:
            continue
        group = PurePosixPath(path)
        for mount in serving:
            # A container may see only its own group, mounted as the top.
            inside = group.is_relative_to(mount.root) and ".." not in group.parts
            below = group.relative_to(mount.root) if inside else PurePosixPath()
            folders += [mount.point / level for level in (below, *below.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


# Files

_seeking = fork_safe_lock()


def in_ram(folder: str | os.PathLike[str]) -> bool:
    """Whether files in this folder take memory. Only Linux has such folders unasked."""
    path = Path(folder).resolve()
    holding = [mount for mount in mounts(PROC) if path.is_relative_to(mount.point)]
    holding.sort(key=lambda mount: len(mount.point.parts))  # of equals, the latest is on top
    return bool(holding) and holding[-1].file_system in ("tmpfs", "ramfs", "devtmpfs")


def reserve_file(descriptor: int, nbytes: int) -> None:
    """Give a new, empty file `nbytes` of real disk space, or raise `OSError`."""
    if sys.platform == "linux" and nbytes:
        try:
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    # Setting the length alone could leave a hole, with no space behind it.
    zeros = memoryview(bytes(min(nbytes, 1 << 20)))
    while nbytes:
        nbytes -= os.write(descriptor, zeros[:nbytes])


def read_at(file: io.FileIO, offset: int, memory: memoryview) -> int:
    """Returns the bytes read. Forked processes share a file's position, so it is not used."""
    if sys.platform != "win32" and hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [memory], offset)
    with _seeking:  # Windows, which does not fork
        file.seek(offset)
        return file.readinto(memory) or 0


def start_writeback(descriptor: int, offset: int, nbytes: int) -> None:
    """Start moving written bytes to the disk, without waiting for them."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)


def drop_cache(descriptor: int) -> None:
    """Take a file out of the cache. macOS and Windows charge no process for it, so need not."""
    if sys.platform == "linux":
        os.fdatasync(descriptor)  # only pages that are on the disk can be dropped
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def bypass_cache(descriptor: int, wanted: bool) -> bool:
    """Turn direct I/O on or off, and say if it is now on. Only Linux has it, and not on all disks.

    The disk then reads and writes the caller's memory itself, but only in whole, aligned pages.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT * wanted)
            return wanted
    return False


def lock_file(descriptor: int) -> bool:
    """False if another holds the lock. Some network disks have no locks, and so never refuse."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def unlock_file(descriptor: int) -> None:
    """Closing is not enough: a process forked meanwhile would go on holding the lock."""
    with suppress(OSError):
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync_folder(folder: Path) -> None:
    """Make a renaming outlast a power cut, where the system lets a folder be opened."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
