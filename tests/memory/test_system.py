import mmap
import subprocess
import sys

import numpy as np
import pytest

from minnet.backend import slab, system
from minnet.backend.slab import HostSlab
from minnet.backend.system import Headroom
from minnet.errors import OutOfMemoryError, UsageError

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stand in for /proc/self and the control groups, with files given as {path: text}."""

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).replace("@", str(tmp_path)) + "\n")
        monkeypatch.setattr(system, "PROC", tmp_path)

    return make


def test_views_are_plain_arrays_within_the_slab():
    memory = HostSlab(100)
    view = memory.view(0, (5, 5), "float32")
    assert type(view) is np.ndarray
    assert view.ctypes.data % mmap.PAGESIZE == 0
    view[4] = 2
    assert memory.view(96, (), "float32") == 2
    for offset in (-4, 4):
        with pytest.raises(UsageError):
            memory.view(offset, (25,), "float32")
    assert HostSlab(0).view(0, (0, 3), "float32").shape == (0, 3)


@linux_only
@pytest.mark.parametrize("advice", [slab._MADV_POPULATE_WRITE, 9999], ids=["new", "old kernel"])
def test_a_slab_commits_its_bytes_and_no_huge_page_more(monkeypatch, advice):
    monkeypatch.setattr(slab, "_MADV_POPULATE_WRITE", advice)
    before = system.resident_bytes()
    memory = HostSlab(32 * MIB + 5000)
    assert abs(system.resident_bytes() - before - memory.nbytes) < MIB


@pytest.mark.parametrize("nbytes", [2**60, 2**70])
def test_an_impossible_slab_is_out_of_memory(nbytes):
    with pytest.raises(OutOfMemoryError) as caught:
        HostSlab(nbytes)
    assert caught.value.needed == nbytes


UNDER_ULIMIT = """
import resource, psutil
from minnet.backend import system
from minnet.errors import OutOfMemoryError
from minnet.memory import Arena

MIB = 2**20
limit = psutil.Process().memory_info().vms + 100 * MIB
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

def run(nbytes, fails):
    with Arena(nbytes) as arena:
        array = arena.alloc(nbytes, "uint8")
        array[:] = 1
        if fails:
            raise KeyError
        return int(array.sum()) // MIB

try:
    run(128 * MIB, False)
except OutOfMemoryError:
    print("refused by", system.available_memory().source)
try:
    run(80 * MIB, True)
except KeyError:
    print(system.address_space() < 21 * MIB, 90 * MIB < system.available_memory().bytes < limit)
    print(run(80 * MIB, False), run(70 * MIB, False))
print(system.address_space() > 90 * MIB)
"""


@linux_only
def test_a_retry_inside_except_works_under_ulimit():
    done = subprocess.run([sys.executable, "-c", UNDER_ULIMIT], capture_output=True, text=True)
    assert done.stdout == "refused by ulimit -v\nTrue True\n80 70\nTrue\n", done.stderr


@linux_only
def test_version_2_counts_ancestors_and_reclaimable_cache(machine):
    machine(
        {
            "cgroup": "0::/pod/job",
            "mountinfo": "1 0 0:1 / @/groups rw shared:9 - cgroup2 cgroup2 rw",
            "groups/pod/job/memory.max": "max",
            "groups/pod/job/cpu.max": "max 100000",
            "groups/pod/memory.max": 9000,
            "groups/pod/memory.current": 8000,
            "groups/pod/memory.stat": "file 5000\nshmem 2500\ninactive_file 2000\nactive_file 500",
            "groups/pod/cpu.max": "50000 100000",
        }
    )
    assert system.available_memory() == Headroom(3500, "the container's limit")
    assert list(system.core_quotas()) == [0.5]
    assert system.usable_cores() == 1


@linux_only
def test_version_1_mounted_from_the_containers_own_group(machine):
    machine(
        {
            "cgroup": "4:memory:/docker/a/job\n2:cpu,cpuacct:/docker/a\n0::/",
            "mountinfo": "1 0 0:1 /docker/a @/memory rw - cgroup cgroup rw,memory\n"
            "2 0 0:2 /docker/a @/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/job/memory.limit_in_bytes": 9000,
            "memory/job/memory.usage_in_bytes": 4000,
            "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 100000,
        }
    )
    assert list(system.memory_left()) == [6000]
    assert list(system.core_quotas()) == [1.5]


def test_a_system_without_proc_has_only_its_own_limits(machine, tmp_path):
    machine({})
    assert system.available_memory().source != "the container's limit"
    assert system.usable_cores() >= 1
    assert not system.in_ram(tmp_path)


@linux_only
def test_the_innermost_mount_says_whether_a_folder_is_in_ram(machine, tmp_path):
    machine(
        {
            "mountinfo": "1 0 0:1 / / rw - ext4 /dev/a rw\n"
            "2 1 0:2 / @/in\\040ram rw - tmpfs tmpfs rw\n"
            "3 2 0:3 / @/in\\040ram/disk rw - ext4 /dev/b rw"
        }
    )
    (tmp_path / "link").symlink_to(tmp_path / "in ram")
    names = ["in ram/x", "link", "in ram/disk/x", "in ramble"]
    assert [system.in_ram(tmp_path / name) for name in names] == [True, True, False, False]
