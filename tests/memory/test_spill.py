import errno
import mmap
import os
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, starmap

import numpy as np
import pytest

from minnet.backend import system
from minnet.backend.slab import HostSlab
from minnet.errors import MinnetWarning, StorageError, UsageError
from minnet.memory import SpillFile, check_spill_folder, fail, spill

MIB = 2**20


class Unreliable:
    """A file that moves at most 7 bytes a call, on a disk with `room` bytes left."""

    def __init__(self, file, room):
        self.file, self.room = file, room

    def __getattr__(self, name):
        return getattr(self.file, name)

    def write(self, data):
        if self.room <= 0:
            disk_is_full()
        self.room -= 7
        return self.file.write(data[:7])

    def readinto(self, data):
        return self.file.readinto(data[:7])


def disk_is_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def opened(monkeypatch):
    """The temporary files made, each of them unreliable."""
    files, make = [], tempfile.TemporaryFile

    def make_unreliable(**options):
        files.append(Unreliable(make(**options), room=500))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", make_unreliable)
    return files


def test_arrays_come_back_with_no_copy_and_a_bounded_cache(tmp_path, monkeypatch):
    drops, drop = [], system.drop_cache
    monkeypatch.setattr(spill, "CACHE_LIMIT", 4 * MIB)
    monkeypatch.setattr(system, "drop_cache", lambda file: drops.append(drop(file)))
    array = np.random.default_rng(0).random((9, MIB // 8))
    back = np.empty_like(array)
    with SpillFile(10 * MIB, tmp_path) as file:
        tracemalloc.start()
        file.write(13, array)
        file.read(13, back)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(back, array)
    assert peak < 64 * 1024
    assert len(drops) == 2
    assert not list(tmp_path.iterdir())


def test_whole_pages_bypass_the_cache_however_the_transfers_are_cut(tmp_path, monkeypatch):
    with open(tmp_path / "probe", "wb") as probe:
        if mmap.PAGESIZE != spill.PAGE or not system.bypass_cache(probe.fileno(), True):
            pytest.skip("this system always uses its cache")
    cached = []
    monkeypatch.setattr(spill, "CACHE_LIMIT", MIB)
    monkeypatch.setattr(SpillFile, "_limit_cache", lambda *given, written: cached.append(given[2]))
    random, size = np.random.default_rng(0), 2 * MIB + 7
    array, back = (HostSlab(size + 1).view(0, (size + 1,), "uint8") for _ in range(2))

    def pieces():
        return starmap(slice, pairwise([0, *sorted(random.integers(size, size=3)), size]))

    with SpillFile(size, tmp_path) as file:
        for skew in (0, 1, 0):  # memory that is out of step with the file must take the cache
            array[:] = random.integers(256, size=len(array))
            cached.clear()
            for piece in pieces():
                file.write(piece.start, array[piece])
            for piece in pieces():
                file.read(piece.start, back[skew:][piece])
            assert np.array_equal(back[skew:][:size], array[:size])
            assert sum(cached) // (size // 2) == 2 * skew


def test_short_transfers_from_many_threads(tmp_path, opened):
    rows = np.arange(96, dtype="float32").reshape(8, 12)
    back = np.empty_like(rows)
    with SpillFile(rows.nbytes, tmp_path) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(file.write, range(0, rows.nbytes, 48), rows))
        file.read(0, back)
    assert np.array_equal(back, rows)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always write zeros")
@pytest.mark.parametrize("has_fallocate", [True, False])
def test_space_is_really_reserved(tmp_path, monkeypatch, has_fallocate):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if not has_fallocate:
        monkeypatch.setattr(os, "posix_fallocate", unsupported)
    with open(tmp_path / "file", "wb") as file:
        system.reserve_file(file.fileno(), MIB + 5)
    status = (tmp_path / "file").stat()
    assert status.st_blocks * 512 >= status.st_size == MIB + 5


def test_too_little_space_is_refused_with_figures(tmp_path):
    with pytest.raises(StorageError, match=r"needs 900 PiB in .* which has .*B free"):
        SpillFile(900 * 2**50, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_up(tmp_path, monkeypatch, opened):
    with SpillFile(1024, tmp_path) as file, pytest.raises(StorageError, match="No space left"):
        file.write(0, np.zeros(128))
    monkeypatch.setattr(system, "reserve_file", disk_is_full)
    with pytest.raises(StorageError, match=r"reserve the spill file of 1\.00 KiB"):
        SpillFile(1024, tmp_path)
    assert [file.closed for file in opened] == [True, True]
    assert not list(tmp_path.iterdir())


def test_a_folder_in_ram_warns_and_is_not_the_default(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "in_ram", lambda folder: folder == tmp_path)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path))
    with pytest.warns(MinnetWarning, match="is in RAM"):
        check_spill_folder(tmp_path, 1024)
    if sys.platform != "win32":
        assert check_spill_folder(None, 1024) != tmp_path


def test_misuse_is_refused(tmp_path):
    with pytest.raises(StorageError, match="does not exist"):
        check_spill_folder(tmp_path / "absent", 1)
    with SpillFile(64, tmp_path) as file:
        with pytest.raises(UsageError, match="outside"):
            file.write(1, np.zeros(8))
        with pytest.raises(UsageError, match="contiguous"):
            file.read(0, np.zeros(8)[::2])
        with pytest.raises(UsageError, match="read-only"):
            file.read(0, np.frombuffer(bytes(8)))
        with fail("spill_write", at=1), pytest.raises(StorageError, match="spill write 1"):
            file.write(0, np.zeros(8))
    with pytest.raises(UsageError, match="closed"):
        file.write(0, np.zeros(8))
