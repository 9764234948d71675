"""Runs a schedule in an arena: shares the jobs among threads, and adds sums in a fixed order.

The loops nest: each pass (`run`), each chunk and each stage (`_run_loop`), each grain or part of
one (`_spread`), and at last the kernel (`_calls`).
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from time import perf_counter
from typing import Protocol

from minnet.backend import Array
from minnet.engine.bands import ticks
from minnet.engine.overlap import run_overlapped
from minnet.engine.replay import Call, Replay
from minnet.engine.rolling import Roller
from minnet.engine.schedule import Buffer, Op, Pass, Round, Schedule
from minnet.engine.steps import Batch, Job, Tensor
from minnet.engine.tasks import Task
from minnet.engine.threads import Team
from minnet.memory import Arena
from minnet.memory.spill import PAGE

ONCE = Round(0, 1)  # for an op outside any loop


@dataclass
class Times:
    """Where the seconds went."""

    data: float = 0.0  # reading samples, or waiting for them
    compute: float = 0.0
    recompute: float = 0.0
    spill: float = 0.0
    workers: float = 0.0  # adding sums across workers, waiting included


class Watcher(Protocol):
    """Stands around each op, as the checks of `debug=True` do."""

    def watch(self, op: Op, now: Round, run: Callable[[], None]) -> None:
        """Call `run`, which does `op` for one round of its loop."""


class Executor:
    """Runs one schedule, whose buffers go in `arena` from `floor` up, above the `residents`."""

    def __init__(
        self,
        schedule: Schedule,
        arena: Arena,
        floor: int,
        residents: Mapping[Tensor, Array],
        team: Team,
        times: Times,
        repeats: bool = False,
    ) -> None:
        self.schedule, self.team, self.times = schedule, team, times
        self.xp = schedule.program.xp
        self.residents = residents
        self.arrays = _place(schedule.buffers, arena, floor)
        self.tasks = {  # each op with its arrays looked up
            op: Task(op, self.xp, self.array_of, schedule.passes[op.pass_number].banded)
            for op in schedule.ops()
        }
        # The roller runs the ops that take bands.
        self.roller = Roller(self.xp, team, self.arrays, Replay(schedule.program))
        self.stages = {pass_: _joined_stages(pass_) for pass_ in schedule.passes}
        self.replay = Replay(schedule.program, repeats)  # records each job's NumPy calls
        self.watcher: Watcher | None = None
        self.all_reduce: Callable[[Array], None] | None = None  # adds an array across workers
        # Sums that nothing reads, as a frozen layer's gradient. Only their own step has the bytes.
        steps = schedule.program.steps
        self.unread = {t for s in steps for t in s.totals} - {t for s in steps for t in s.inputs}

    def array_of(self, op: Op, tensor: Tensor) -> Array:
        """The view of the arena that holds a tensor when `op` runs."""
        if op.scratch and tensor is op.scratch.tensor:
            return self.arrays[op.scratch]
        root = tensor.root
        array = self.residents[root] if root.resident else self.arrays[op.buffers[root]]
        if tensor.per_sample:
            return array.reshape(len(array), *tensor.shape)
        return array.reshape(-1)[tensor.start : tensor.start + tensor.size].reshape(tensor.shape)

    def run(self, batch: Batch) -> None:
        """Take one batch through every pass."""
        for tensor, array in self.residents.items():
            if tensor.per_batch:
                self.xp.upload(tensor.per_batch(batch), array)
        if self.schedule.program.one_by_one:
            self.run_one_by_one(batch, lambda number: self)
            return
        if not self.watcher:
            batch = self.replay.begin(batch)
        for pass_ in self.schedule.passes:
            self._run_once(pass_.before, batch)
            self._begin_sums(pass_.loop, batch)
            self._run_loop(pass_, batch)
            self._finish(pass_.loop, pass_.after, batch)
        self.replay.end()

    def run_one_by_one(self, batch: Batch, executor_for: Callable[[int], "Executor"]) -> None:
        """Take each sample through all the passes, adding to the same sums.

        Samples of other sizes have other executors, which share this one's resident sums.
        """
        loops = [op for pass_ in self.schedule.passes for op in pass_.loop]
        self._begin_sums(loops, batch)
        for number in range(batch.count):
            executor, sample = executor_for(number), replace(batch, count=1)
            sample.first += number
            for pass_ in executor.schedule.passes:
                executor._run_once(pass_.before, sample)
                executor._run_loop(pass_, sample)
        self._finish(loops, self.schedule.passes[-1].after, batch)

    def _run_once(self, ops: list[Op], batch: Batch) -> None:
        for op in ops:
            self._run_stage([op], batch, ONCE)

    def _run_loop(self, pass_: Pass, batch: Batch) -> None:
        for op in pass_.loop:
            if op.step.sums:  # it is the first job's turn to add again; see `_calls`
                turns = self.tasks[op].turns
                turns[:] = [0] * len(turns)
        starts, bands = range(0, batch.count, pass_.chunk), ticks(pass_) if pass_.banded else [None]
        rounds = (
            Round(n, min(pass_.chunk, batch.count - n), tick) for n in starts for tick in bands
        )
        if pass_.overlapped and not self.watcher:  # which looks at one op at a time
            self.times.spill += run_overlapped(
                pass_,
                rounds,
                compute=lambda stage, now: self._run_stage(stage, batch, now),
                move=lambda stage, now: self._spread(stage, batch, now),
            )
        else:
            for now in rounds:
                for stage in self.stages[pass_]:
                    self._run_stage(stage, batch, now)
        if pass_.banded:
            self.roller.forget()

    def _begin_sums(self, loop: list[Op], batch: Batch) -> None:
        for op in loop:
            if op.from_zero or batch.count == 0:  # a worker may have no samples
                for name, total in self.tasks[op].totals.items():
                    if op.step.sums[name].root not in self.unread:
                        total.fill(0)

    def _finish(self, loop: list[Op], after: list[Op], batch: Batch) -> None:
        if self.all_reduce:
            self._finish_with_workers(loop, after, batch, self.all_reduce)
        else:
            self._run_once(after, batch)

    def _finish_with_workers(
        self, loop: list[Op], after: list[Op], batch: Batch, add: Callable[[Array], None]
    ) -> None:
        """All-reduce each sum, or the smaller output of the linear step that reads it."""

        def share(op: Op, tensors: list[Tensor]) -> None:
            started = perf_counter()
            for tensor in tensors:
                add(self.array_of(op, tensor))
            self.times.workers += perf_counter() - started

        later = {tensor for op in after if op.step.linear for tensor in op.step.inputs}
        for op in loop:
            wanted = (total for total in op.step.sums.values() if total.root not in self.unread)
            share(op, [total for total in wanted if total.root not in later])
        for op in after:
            self._run_stage([op], batch, ONCE)
            if op.step.linear:
                share(op, list(op.step.writes.values()))

    def _run_stage(self, stage: list[Op], batch: Batch, now: Round) -> None:
        """`_spread`, timed."""
        started, role = perf_counter(), stage[0].role
        if self.watcher:
            for op in stage:
                self.watcher.watch(op, now, partial(self._spread, [op], batch, now))
        else:
            self._spread(stage, batch, now)
        seconds = perf_counter() - started
        if role == "compute" or len(stage) > 1:
            self.times.compute += seconds
        elif role == "data":
            self.times.data += seconds
        elif role == "recompute":
            self.times.recompute += seconds
        else:
            self.times.spill += seconds

    def _spread(self, stage: list[Op], batch: Batch, now: Round) -> None:
        """Share a chunk out: by grains if the stage has several steps, otherwise by their parts."""
        head, first = stage[0], now.first
        if now.tick is not None and head.step.band_rows:
            self.roller.run(self.tasks[head], batch, first, now.tick, not self.watcher)
            return
        count = now.samples if head.step.looped else 1
        grain = count if head.step.transfer else head.grain
        per_grain = head.parts if len(stage) == 1 else 1  # jobs

        def calls(thread: int, number: int) -> Iterator[Call]:
            start, own = number // per_grain * grain, number % per_grain
            samples = min(grain, count - start)
            for op in stage:
                task = self.tasks[op]
                parts, waiting = task.parts(samples), []
                for part in range(own, parts, per_grain):
                    job = Job(batch, first + start, part, parts)
                    kernel, *adding = self._calls(task, thread, job, start, samples)
                    yield kernel
                    if op.slots > 1:  # or it would idle while the grain before does its last part
                        waiting += adding
                    else:
                        yield from adding
                yield from waiting

        def work(thread: int, number: int) -> None:
            """Make each of those calls. A recording uses the scratch of the job's own thread."""
            owner = number % head.threads
            recorded = self.replay.recording((head, first, number), calls, owner, number)
            for call in recorded if recorded and thread == owner else calls(thread, number):
                call()

        self.team.run(work, -(-count // grain) * per_grain, head.threads)

    def _calls(self, task: Task, thread: int, job: Job, start: int, samples: int) -> Iterator[Call]:
        """The calls of one job: its kernel, and then in its turn the adding of its shares."""
        arrays = task.arguments[thread] | task.samples(job.start - start, start, samples)
        if not task.totals:
            yield partial(task.kernel, self.xp, job, **arrays)
            return

        # Shares are added one at a time, in an order that only the shapes decide: jobs wait in
        # line, by ticket. If the step splits its sums, each slice has a line of its own.
        op, totals = task.op, task.totals
        arrays |= task.slots[thread][job.part if op.slots > 1 else 0]
        line, ticket = 0, job.start // op.grain * op.parts + job.part
        if op.step.splits_sums:
            line, ticket = job.part, job.start // op.grain
            totals = {name: total[line] for name, total in totals.items()}
        if ticket == 0 and not op.from_zero:  # the first share is the total so far
            yield partial(task.kernel, self.xp, job, **(arrays | totals))
        else:
            yield partial(task.kernel, self.xp, job, **arrays)
            if op.threads > 1:
                yield partial(self.team.wait_for, task.turns, line, ticket)
            for name, total in totals.items():
                yield partial(self.xp.add, total, arrays[name], out=total)
        if op.threads > 1:
            yield partial(self.team.pass_turn, task.turns, line)


def _joined_stages(pass_: Pass) -> list[list[Op]]:
    """Where one thread has one grain, steps follow each other anyway. As one job they cost less."""
    stages: list[list[Op]] = []
    joining = False
    for stage in pass_.stages:
        op = stage[0]
        alone = op.threads == 1 and op.grain >= pass_.chunk and not pass_.banded
        joins = alone and op.role == "compute" and op.step.looped
        if joins and joining:
            stages[-1] += stage
        else:
            stages.append(stage.copy())
        joining = joins
    return stages


def _place(buffers: list[Buffer], arena: Arena, floor: int) -> dict[Buffer, Array]:
    """Walk through the lifetimes once, so that the arena checks each offset and sees the peak."""
    arrays: dict[Buffer, Array] = {}
    events = [(buffer.start, True, buffer) for buffer in buffers]
    events += [(buffer.end, False, buffer) for buffer in buffers]
    for _, begins, buffer in sorted(events, key=lambda event: event[:2]):
        if begins:
            tensor = buffer.tensor
            spare = PAGE * buffer.paged + buffer.slack
            length = prod(buffer.shape) + spare // tensor.dtype.itemsize
            arrays[buffer] = arena.place(
                floor + buffer.offset, length, tensor.dtype, name=tensor.name, kind=tensor.kind
            )
        else:
            arena.free(arrays[buffer])
    for buffer, flat in arrays.items():
        skip = -flat.ctypes.data % PAGE // flat.itemsize if buffer.paged else 0
        arrays[buffer] = flat[skip : skip + prod(buffer.shape)].reshape(buffer.shape)
    return arrays
