"""Chooses each pass's chunk, and from it every buffer's size and lifetime.

`arrange` and `_measure` are the core. The rest is for threads and bands.
"""

from itertools import groupby
from math import prod

import numpy as np

from minnet.engine.bands import add_windows, lag_of
from minnet.engine.grains import THREAD_COST, power_of_two
from minnet.engine.program import Program
from minnet.engine.schedule import Buffer, Entry, Pass, Policy, Schedule
from minnet.engine.steps import Tensor
from minnet.memory import align
from minnet.memory.spill import PAGE
from minnet.shapes import ceil_div

BYTE = np.dtype(np.uint8)
FEWEST_STEPS_AHEAD = 3  # with two, the one meeting that is saved does not repay the memory
RUN_AHEAD_COST = THREAD_COST / 4  # in an average step; with less, threads queue for the GIL
TINY_STEP_COST = THREAD_COST / 100  # they also queue if most of the steps are as small as this


def arrange(program: Program, policy: Policy, entries: list[Entry]) -> Pass:
    """Make a pass of these entries: choose its chunk, and what stays outside its loop."""
    looped = [entry for entry in entries if entry.step.looped]
    work = [entry for entry in looped if not entry.step.transfer]
    banded = any(e.step.band_rows for e in looped if e.role not in ("spill", "load"))
    chunk = 1 if banded else _chunk(program, policy, looped)
    ahead = policy.run_ahead and program.xp.threaded and _can_run_ahead(work, chunk, policy.threads)
    if ahead:  # each thread needs only the grain that it is working on
        chunk = min(chunk, work[0].grain * policy.threads)
    pass_ = Pass(chunk=chunk, banded=banded, repeats=banded or chunk < program.batch)

    # With one chunk, a sum is complete as soon as its step has run. Its readers can follow at
    # once, and so free it: that is how a finished gradient leaves for the spill store.
    sums_wait = ahead or not looped or pass_.repeats or program.one_by_one or program.shared
    # A step on the weights alone goes before a loop that repeats, so that it runs only once.
    hoists = ahead or not looped or (pass_.repeats and not policy.filters_per_chunk)
    for entry in entries:
        if entry.step in program.after_loop and sums_wait:
            pass_.after.append(entry)
        elif not entry.step.looped and hoists:
            pass_.before.append(entry)
        else:
            pass_.loop.append(entry)
            entry.in_loop = True
    for is_transfer, run in groupby(pass_.loop, key=lambda entry: entry.step.transfer):
        group, together = list(run), ahead and policy.threads > 1 and not is_transfer
        pass_.groups += [group] if together else [[entry] for entry in group]
    _take_whole_chunks(program, pass_)
    return pass_


def _chunk(program: Program, policy: Policy, looped: list[Entry]) -> int:
    """The samples in flight: whole grains, until the widest tensor reaches `chunk_bytes`."""
    if not looped:
        return program.batch
    grain = max(entry.grain for entry in looped)
    tensors = [t for entry in looped for t in entry.step.tensors() if t.per_sample]
    widest = max(t.nbytes for t in tensors if t.kind != "scratch")
    room = max(grain, policy.chunk_bytes // widest)
    limit = program.chunk_size or program.batch
    if program.batch <= min(room, limit):
        return program.batch
    return min(grain * power_of_two(room / grain), max(grain, limit // grain * grain))


def _can_run_ahead(work: list[Entry], chunk: int, threads: int) -> bool:
    """Whether it is quicker for each thread to take a grain of its own through all these steps."""
    costs = [entry.step.cost * entry.grain for entry in work]
    return (
        len(work) >= FEWEST_STEPS_AHEAD
        and len({entry.grain for entry in work}) == 1
        and ceil_div(chunk, work[0].grain) >= max(2, threads)
        and sum(costs) >= len(work) * RUN_AHEAD_COST
        and sum(cost < TINY_STEP_COST for cost in costs) <= len(work) / 2
        and all(entry.parts <= 2 and not entry.step.splits_sums for entry in work)
    )


def _take_whole_chunks(program: Program, pass_: Pass) -> None:
    """A kernel that gives the same bits however its samples are cut is called once a chunk."""
    xp = program.xp
    for entry in pass_.loop:
        if entry.step.any_grain:
            elements = pass_.chunk * max(t.size for t in entry.step.tensors() if t.per_sample)
            if xp.largest_call is None or elements <= xp.largest_call:
                entry.grain = max(entry.grain, pass_.chunk)


def assign_lifetimes(schedule: Schedule) -> None:
    """Fill in the times, sizes and scratch of a schedule whose entries are in order."""
    for time, entry in enumerate(schedule.entries()):
        entry.time = time
        for buffer in entry.buffers.values():
            buffer.last = entry
    behind = add_windows(schedule)
    groups = {entry: group for one in schedule.passes for group in one.groups for entry in group}
    background = {b for entry in groups if entry.background for b in entry.buffers.values()}
    for buffer in schedule.buffers:
        _measure(schedule, buffer, groups, buffer in background)
    _hand_over(schedule, behind)
    for group in (group for one in schedule.passes for group in one.groups if len(group) > 1):
        _reuse_within(group, background)
    for pass_ in schedule.passes:
        for group in pass_.groups + [[entry] for entry in pass_.before + pass_.after]:
            _add_scratch(schedule, pass_, group)


def _measure(
    schedule: Schedule, buffer: Buffer, groups: dict[Entry, list[Entry]], in_background: bool
) -> None:
    """Set a buffer's size, and the times between which it is alive."""
    tensor, first, last, program = buffer.tensor, buffer.first, buffer.last, schedule.program
    born, dies = schedule.passes[first.pass_number], schedule.passes[last.pass_number]
    if tensor.per_sample:
        buffer.rows = program.batch if buffer.whole_batch else born.chunk
    nbytes = prod(buffer.shape) * tensor.dtype.itemsize
    # The bytes of the batch from one chunk or band to the next; see `Buffer.shift`.
    moves_by = tensor.row_bytes if buffer.window else nbytes if buffer.rows < program.batch else 0
    unit = PAGE if buffer.paged else program.xp.operand_alignment
    if tensor.per_sample and moves_by % unit:
        buffer.slack = unit
    buffer.size = align(PAGE * buffer.paged + nbytes + buffer.slack, program.xp.alignment)

    buffer.start = groups[first][0].time if first.in_loop else first.time
    buffer.end = 1 + (groups[last][-1].time if last.in_loop else last.time)
    # What crosses a loop's edge is needed by every chunk, so it lives for the whole loop. So does
    # what another thread is moving, and what all the bands of a sample add to.
    crosses = born is not dies or first.in_loop != last.in_loop
    lasts = crosses or in_background or (born.banded and tensor.per_sample and not tensor.band_rows)
    if lasts and first.in_loop and born.repeats:
        buffer.start = born.loop[0].time
    if lasts and last.in_loop and dies.repeats:
        buffer.end = dies.loop[-1].time + 1
    if program.one_by_one and tensor in first.step.totals and crosses:
        buffer.start = 0  # it holds the earlier samples' shares


def _add_scratch(schedule: Schedule, pass_: Pass, group: list[Entry]) -> None:
    """Decide how many threads a group gets, and give each a row of working space."""
    head, program = group[0], schedule.program
    samples = pass_.chunk if head.step.looped else 1
    jobs = ceil_div(samples, head.grain) * (head.parts if len(group) == 1 else 1)
    worth = int(sum(e.step.cost * e.step.band_share for e in group) * samples / THREAD_COST)
    threads = 1 if head.step.transfer else max(1, min(schedule.policy.threads, jobs, worth))
    for entry in group:
        entry.threads, entry.from_zero = threads, pass_.banded or program.one_by_one
        several = program.batch > entry.grain or (entry.parts > 1 and not entry.step.splits_sums)
        entry.slots = int(several or entry.from_zero)
        if threads > 1 and len(group) > 1:  # a thread does all a grain's parts before it waits
            entry.slots = entry.parts
        if entry.step.accumulates:
            entry.slots = 0
    if row := max(scratch_places(entry, program.xp.alignment)[1] for entry in group):
        name = head.step.name if len(group) == 1 else f"pass {head.pass_number + 1}"
        tensor = Tensor(f"{name} scratch", (threads, row), BYTE, "scratch")
        buffer = Buffer(tensor, head, group[-1], size=threads * row)
        buffer.start, buffer.end = head.time, group[-1].time + 1
        schedule.buffers.append(buffer)
        for entry in group:
            entry.scratch = buffer


def scratch_places(entry: Entry, alignment: int) -> tuple[dict[tuple[str, int], slice], int]:
    """Where a thread's row has the scratch and the shares of sums, by slot; and its length."""
    step, places, end = entry.step, {}, 0
    sizes = {(name, 0): scratch.nbytes(entry.grain) for name, scratch in step.scratch.items()}
    pieces = entry.parts if step.splits_sums else 1
    for slot in range(entry.slots):
        sizes |= {(name, slot): total.nbytes // pieces for name, total in step.sums.items()}
    for key, size in sizes.items():
        places[key], end = slice(end, end + size), end + align(size, alignment)
    return places, end


def _hand_over(schedule: Schedule, behind: dict[Buffer, int]) -> None:
    """Let a tensor that a loop fills take the bytes of one of equal size that it is using up.

    Once a chunk of the old tensor has been read for the last time, its *heir* can be written there.
    The packer places a buffer and its heirs as one.
    """
    ending: dict[tuple[int, int], list[Buffer]] = {}
    whole = [buffer for buffer in schedule.buffers if buffer.whole_batch]
    for buffer in whole:
        ending.setdefault((buffer.last.pass_number, buffer.tensor.nbytes), []).append(buffer)
    for heir in whole:
        for buffer in ending.get((heir.first.pass_number, heir.tensor.nbytes), []):
            if schedule.passes[heir.first.pass_number].banded and not _trails(heir, buffer, behind):
                continue
            if not buffer.heir and buffer.last.time < heir.first.time and heir.start < buffer.end:
                buffer.heir = heir
                buffer.end = heir.start = heir.first.time
                break


def _reuse_within(group: list[Entry], background: set[Buffer]) -> None:
    """Threads that run ahead are at different steps, so buffers cannot share bytes freely.

    But two of one size have each sample in the same place, and one can follow the other.
    """
    unused: dict[tuple[int, int], list[Buffer]] = {}
    for entry in group:
        own = [b for b in entry.buffers.values() if b.tensor.per_sample and not b.whole_batch]
        own = [buffer for buffer in own if buffer not in background]
        for heir in own:
            if heir.first is entry and (alike := unused.get((heir.tensor.nbytes, heir.size))):
                buffer = alike.pop()
                buffer.heir, buffer.end, heir.start = heir, entry.time, entry.time
        for buffer in own:
            if buffer.last is entry:
                unused.setdefault((buffer.tensor.nbytes, buffer.size), []).append(buffer)


def _trails(heir: Buffer, buffer: Buffer, behind: dict[Buffer, int]) -> bool:
    """Whether each band of `heir` lands on rows of `buffer` that will not be read again."""
    new, old = heir.tensor, buffer.tensor
    alike = (new.band_rows, new.row_bytes) == (old.band_rows, old.row_bytes)
    return alike and buffer in behind and behind[buffer] <= lag_of(heir)
