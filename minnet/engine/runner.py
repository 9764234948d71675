"""Runs a schedule: first *lowers* it to a list of calls, and then makes them one after another.

Every address is fixed, so each call's views can be bound beforehand, and the list serves every
batch of the same size. The loops nest: passes (`Lowering.calls`), chunks or bands (`_loop`), steps
(`_bind`), and the jobs into which threads share a step out (`_job`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from time import perf_counter
from typing import NamedTuple

from minnet.backend import Array
from minnet.engine.bands import band_at, band_numbers
from minnet.engine.debug import Checks
from minnet.engine.recording import JOB_BYTES, Recorder, Run, recording_bytes
from minnet.engine.schedule import Entry, Pass
from minnet.engine.steps import Batch, Job
from minnet.engine.threads import Team
from minnet.engine.views import Place, Views

REPAYS_RECORDING = 8  # chunks or bands in a loop; a shorter one is recorded only to be kept


@dataclass
class Times:
    """Where the seconds went."""

    data: float = 0.0  # reading samples, or waiting for them
    compute: float = 0.0
    recompute: float = 0.0
    spill: float = 0.0
    workers: float = 0.0  # adding sums across workers, waiting included


class Call(NamedTuple):
    run: Run
    spent_on: str  # a field of `Times`
    capturable: bool = False  # it is only arithmetic on fixed addresses


class Share(NamedTuple):
    """One call of an entry's kernel."""

    entry: Entry
    grain: range  # its samples, counted within the chunk
    job: Job


class Runner:
    """Runs one schedule. If it is to run `often`, its first list of calls is kept already."""

    def __init__(self, views: Views, checks: Checks, team: Team, times: Times, often: bool) -> None:
        self.views, self.checks, self.team, self.times = views, checks, team, times
        self.all_reduce: Callable[[Array], None] | None = None  # adds an array across workers
        program = views.schedule.program
        self.recorder = Recorder(program.xp, 0 if checks.every_step else recording_bytes(program))
        self._often, self._latest = often, (0, 0, 0)
        self._kept: dict[tuple[int, int, int], tuple[Batch, list[Call]]] = {}

    def run(self, batch: Batch, runner_for: Callable[[int], "Runner"] | None = None) -> None:
        """Take one batch through every pass. Where samples differ in size, each has a runner."""
        size = (batch.count, batch.total, batch.first)
        if size not in self._kept and (self._often or size == self._latest):
            self._keep(size, replace(batch))
        self._latest = size
        if size not in self._kept:
            self._make(Lowering(self, batch, keep=False).calls(runner_for))
            return
        bound, calls = self._kept[size]  # the calls' jobs point to that batch
        bound.number, bound.seed, bound.values = batch.number, batch.seed, batch.values
        try:
            self._make(calls)
        finally:
            bound.values = {}  # they lead to the user's data

    def _make(self, calls: Iterable[Call]) -> None:
        spent, before = vars(self.times), perf_counter()
        for run, spent_on, _ in calls:
            run()
            now = perf_counter()
            spent[spent_on] += now - before
            before = now

    def _keep(self, size: tuple[int, int, int], batch: Batch) -> None:
        """Lower the schedule once for batches of this size, unless the list would be too long."""
        schedule, calls = self.views.schedule, []
        if schedule.program.banded or schedule.program.one_by_one:
            return
        jobs = 0
        for entry in schedule.entries():
            chunk = schedule.passes[entry.pass_number].chunk
            each = entry.grain if entry.step.looped and not entry.step.transfer else chunk
            jobs += entry.parts * (-(-batch.count // each) if entry.in_loop else 1)
        if not self.recorder.reserve(jobs * JOB_BYTES):
            return
        lowered = Lowering(self, batch, keep=True).calls()
        for (spent_on, capturable), alike in groupby(lowered, key=lambda call: call[1:]):
            runs = [call.run for call in alike]
            calls.append(
                Call(self.views.xp.capture(runs) if capturable else _joined(runs), spent_on)
            )
        self._kept[size] = batch, calls


class Lowering:
    """Writes out the calls that take one batch through a runner's schedule."""

    def __init__(self, runner: Runner, batch: Batch, keep: bool) -> None:
        self.views, self.checks, self.team = runner.views, runner.checks, runner.team
        self.all_reduce, self.recorder = runner.all_reduce, runner.recorder
        self.xp, self.schedule = runner.views.xp, runner.views.schedule
        self.batch, self.keep = batch, keep

    def calls(self, runner_for: Callable[[int], Runner] | None = None) -> Iterator[Call]:
        passes, count = self.schedule.passes, self.batch.count
        for tensor, make in self.schedule.program.per_batch.items():
            yield Call(partial(self._refill, make, self.views.residents[tensor]), "compute")
        if not self.schedule.program.one_by_one:
            for pass_ in passes:
                yield from self._once(pass_.before)
                yield from self._zero_sums(pass_.loop)
                yield from self._loop(pass_, range(0, count, pass_.chunk))
                yield from self._finish(pass_.loop, pass_.after)
            return
        # Each sample goes through all the passes in turn, and adds to the same sums.
        loops = [entry for pass_ in passes for entry in pass_.loop]
        yield from self._zero_sums(loops)
        for sample in range(count):
            own = Lowering(runner_for(sample), self.batch, keep=False) if runner_for else self
            for pass_ in own.schedule.passes:
                yield from own._once(pass_.before)
                yield from own._loop(pass_, [sample])
        yield from self._finish(loops, passes[-1].after)

    def _refill(self, make: Callable[[Batch], Array], resident: Array) -> None:
        self.xp.upload(make(self.batch), resident)

    def _once(self, entries: list[Entry]) -> Iterator[Call]:
        for entry in entries:
            yield self._bind([entry], Place(), self.recorder if self.keep else None)

    def _zero_sums(self, loop: list[Entry]) -> Iterator[Call]:
        for entry in loop:
            if entry.from_zero or self.batch.count == 0:  # a worker may have no samples
                for total in entry.step.sums.values():
                    yield Call(partial(self.views.whole(entry, total).fill, 0), "compute", True)

    def _finish(self, loop: list[Entry], after: list[Entry]) -> Iterator[Call]:
        """Workers add up each sum, or the smaller output of the linear step that reads it."""
        if not self.all_reduce:
            yield from self._once(after)
            return
        later = {tensor for entry in after if entry.step.linear for tensor in entry.step.inputs}
        for entry in loop:
            for total in entry.step.sums.values():
                if total.root not in later:
                    yield Call(partial(self.all_reduce, self.views.whole(entry, total)), "workers")
        for entry in after:
            yield from self._once([entry])
            for output in entry.step.writes.values() if entry.step.linear else ():
                yield Call(partial(self.all_reduce, self.views.whole(entry, output)), "workers")

    def _loop(self, pass_: Pass, firsts: Sequence[int]) -> Iterator[Call]:
        """The calls for each chunk or band. Steady ones are recorded once, and then reused.

        In the background, a spill starts when its rows are written, and is waited for when the next
        chunk is about to overwrite them. A load starts when the last chunk's rows have been read.
        """
        bands = band_numbers(pass_) if pass_.banded else [None]
        count, mover = self.batch.count, self.team.mover
        places = (Place(n, min(pass_.chunk, count - n), band) for n in firsts for band in bands)
        groups, moved = pass_.groups, {}
        if self.checks.every_step:
            groups = [[entry] for entry in pass_.loop]
        else:
            moved = {b: e for e in pass_.loop if e.background for b in e.buffers.values()}
        recorder = self.recorder
        if not self.keep:  # its recordings last only for this loop
            recorder = Recorder(
                self.xp, recorder.room * (len(firsts) * len(bands) >= REPAYS_RECORDING)
            )
        steady: dict[Entry, Call | None] = {}

        def start(entry: Entry, at: Place) -> Call:
            return Call(partial(mover.start, entry, self._bind([entry], at, None).run), "spill")

        for number, (at, following) in enumerate(pairwise(chain(places, [None]))):
            assert at
            if number == 0:
                yield from (start(move, at) for move in moved.values() if move.role == "load")
            for group in groups:
                used = [(e, b) for e in group for b in e.buffers.values() if b in moved]
                for entry, buffer in used:
                    if buffer.first is entry:
                        yield Call(partial(mover.wait, moved[buffer]), "spill")
                if not (moved and group[0].background):
                    yield self._reuse_or_bind(group, at, recorder, steady)
                elif group[0].role == "spill":
                    yield start(group[0], at)
                for entry, buffer in used:
                    if buffer.last is entry and moved[buffer].role == "load" and following:
                        yield start(moved[buffer], following)
        yield from (Call(partial(mover.wait, move), "spill") for move in moved.values())

    def _reuse_or_bind(
        self, group: list[Entry], at: Place, recorder: Recorder, steady: dict[Entry, Call | None]
    ) -> Call:
        """`steady` has None for a group that needs to know where it is, as reading samples does."""
        is_steady = (steady or recorder.room) and all(
            self.views.is_steady(entry, at) for entry in group
        )
        if is_steady and group[0] not in steady:
            missed, call = recorder.missed, self._bind(group, at, recorder)
            steady[group[0]] = call if recorder.missed == missed else None
            return call
        reused = steady.get(group[0]) if is_steady else None
        return reused or self._bind(group, at, recorder if self.keep else None)

    def _bind(self, group: list[Entry], at: Place, recorder: Recorder | None) -> Call:
        """One call that does a group's steps for a chunk or band, on all their threads."""
        head, copy = group[0], self.xp.copyto
        carried = self.views.carried(head, at) if at.band is not None else []
        runs: list[Run] = [partial(copy, window[: len(rows)], rows) for window, rows in carried]
        jobs = self._jobs(group, at)
        if head.threads == 1 or len(jobs) == 1:
            runs += [run for job in jobs for run in self._job(job, at, 0, None, recorder)]
        elif jobs:
            runs.append(self._shared_out(jobs, at, head.threads, recorder))
        runs += [partial(copy, rows, window[-len(rows) :]) for window, rows in carried]
        run, role = _joined(runs), head.role if len(group) == 1 else "compute"
        if self.checks.every_step:
            run = partial(self.checks.around, head, at, run)
        capturable = all(entry.step.replay for entry in group)
        return Call(run, "spill" if role == "load" else role, capturable)

    def _jobs(self, group: list[Entry], at: Place) -> list[list[Share]]:
        """Cut the work up: by grains if the group has several steps, or else by their parts too."""
        head, band = group[0], None
        if at.band is not None and head.step.band_rows and not (band := band_at(head, at.band)):
            return []
        count = at.samples if head.step.looped else 1
        size, jobs = count if head.step.transfer else head.grain, []
        for start in range(0, count, size):
            grain, shares = range(start, min(start + size, count)), []
            for entry in group:
                parts, blocks = entry.parts, entry.step.blocks
                if blocks and parts > 1:  # a short grain or band may have fewer blocks than that
                    parts = min(parts, blocks(1, band) if band else blocks(len(grain)))
                calls = (Job(self.batch, at.first + start, n, parts, band) for n in range(parts))
                shares += [Share(entry, grain, job) for job in calls]
            jobs += [shares] if len(group) > 1 else [[share] for share in shares]
        return jobs

    def _shared_out(
        self, jobs: list[list[Share]], at: Place, threads: int, recorder: Recorder | None
    ) -> Run:
        """A job is bound to its own thread's scratch. Another that takes it over binds it anew."""
        turns = {share.entry: [0] * share.entry.parts for share in jobs[0]}
        own = [self._job(job, at, n % threads, turns, recorder) for n, job in enumerate(jobs)]

        def work(thread: int, n: int) -> None:
            runs = own[n] if thread == n % threads else self._job(jobs[n], at, thread, turns, None)
            for run in runs:
                run()

        def run_jobs() -> None:
            for counters in turns.values():
                counters[:] = [0] * len(counters)
            self.team.run(work, len(jobs), threads)

        return run_jobs

    def _job(
        self,
        shares: list[Share],
        at: Place,
        thread: int,
        turns: dict[Entry, list[int]] | None,
        recorder: Recorder | None,
    ) -> list[Run]:
        """A job's kernels, each followed in its turn by the adding of its shares to the sums.

        Shares are added one at a time, in an order that only the shapes decide: jobs wait in line,
        by ticket. If a step splits its sums, each slice has a line of its own.
        """
        runs: list[Run] = []
        adding: list[Run] = []
        for entry, grain, job in shares:
            step, totals = entry.step, self.views.totals(entry, job.part)
            arrays = self.views.fixed(entry, thread, job.part)
            arrays = arrays | self.views.samples(entry, at, grain, job.band)
            line, ticket = 0, grain.start // entry.grain * entry.parts + job.part
            if step.splits_sums:
                line, ticket = job.part, grain.start // entry.grain
            if at.first == ticket == 0 and not entry.from_zero:  # the first share is the sum so far
                arrays |= totals
            else:
                if turns and totals:
                    adding.append(partial(self.team.wait_for, turns[entry], line, ticket))
                adding += [partial(self.xp.add, t, arrays[n], out=t) for n, t in totals.items()]
            if turns and totals:
                adding.append(partial(self.team.pass_turn, turns[entry], line))
            call = partial(self.checks.kernel(step), self.xp, job, **arrays)
            runs += recorder.record(call, step.replay) if recorder else [call]
            # With a slot for each part, a thread need not idle while the grain before finishes.
            if entry.slots <= 1 or job.part == job.parts - 1:
                runs, adding = runs + adding, []
        return runs + adding


def _joined(runs: list[Run]) -> Run:
    def run_all() -> None:
        for run in runs:
            run()

    return runs[0] if len(runs) == 1 else run_all
