"""An allowance for what no arena holds."""

from collections import Counter

from minnet.engine.recording import ROOM_FOR_BANDS, recording_bytes
from minnet.planning.inputs import reader_count
from minnet.planning.workload import Workload

MIB = 2**20
INTERPRETER_BYTES = 80 * MIB  # a process with Python, NumPy, minnet and MPI loaded
PER_STEP = 16 * 2**10  # the Python objects behind a step, over all the schedules tried for it
ON_THE_DEVICE = "on the device"  # how a backend names what is not in the host's memory
PER_READER = ("image decoder", "samples being read", "augmentation")
SHARED_BY_PARTS = ("data in memory", "targets", "file list", "column names", "table reader")
HELD_ALREADY = (*SHARED_BY_PARTS, "split indices", "making the split")


def outside_bytes(workload: Workload, threads: int) -> dict[str, int]:
    sizes = Counter(workload.xp.outside(threads))
    programs = [planner.program for planner in workload.planners.values()]
    steps = sum(len(p.steps) * (2 if p.name in workload.own_sizes else 1) for p in programs)
    sizes["Python objects"] = 8 * MIB + PER_STEP * steps * (1 + 2 * (steps > 100))
    sizes["recorded calls"] = sum(  # images of another size may be taken in bands
        ROOM_FOR_BANDS if p.name in workload.own_sizes else recording_bytes(p) for p in programs
    )
    seen = set()  # the two parts of a split share what they were split from
    for source, window in workload.inputs.sources.items():
        ahead = workload.inputs.prefetch_bytes and not window
        for name, size in source.outside(window).items():
            if ahead and name in PER_READER:
                size *= reader_count(source, threads)
            if not (source.origin in seen and name in SHARED_BY_PARTS):
                sizes[name] += size
        seen.add(source.origin)
    sizes.update(workload.outside)
    return dict(sizes)


def yet_to_come(workload: Workload, threads: int) -> dict[str, int]:
    """What the allowance has in the host's memory, and is not there before the run starts."""
    sizes = outside_bytes(workload, threads).items()
    return {n: size for n, size in sizes if n not in HELD_ALREADY and not n.endswith(ON_THE_DEVICE)}


def yet_to_take(workload: Workload, threads: int) -> int:
    """The bytes of that which will compete with the arena."""
    return sum(yet_to_come(workload, threads).values()) if workload.xp.host_arrays else 0
