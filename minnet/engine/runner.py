"""Runs a schedule: first *lowers* it to a list of calls, and then makes them one after another.

Every address is fixed, so each call's views can be bound beforehand, and the list serves every
batch of the same size. The loops nest: passes (`Lowering.calls`), then chunks or bands (`_loop`),
then steps, each of which binding.py makes one call of.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from time import perf_counter

from minnet.backend import Array
from minnet.engine.bands import band_numbers
from minnet.engine.binding import Binder, Call, joined
from minnet.engine.debug import Checks
from minnet.engine.recording import JOB_BYTES, Recorder, recording_bytes
from minnet.engine.schedule import Entry, Pass
from minnet.engine.steps import Batch
from minnet.engine.threads import Team
from minnet.engine.views import Place, Views
from minnet.memory.faults import any_armed
from minnet.shapes import ceil_div

REPAYS_RECORDING = 8  # chunks or bands in a loop; a shorter one is recorded only to be kept


@dataclass
class Times:
    """Where the seconds went."""

    data: float = 0.0  # reading samples, or waiting for them
    compute: float = 0.0
    recompute: float = 0.0
    spill: float = 0.0
    workers: float = 0.0  # adding sums across workers, waiting included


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
            jobs += entry.parts * (ceil_div(batch.count, each) if entry.in_loop else 1)
        if not self.recorder.reserve(jobs * JOB_BYTES):
            return
        xp, lowered = self.views.xp, Lowering(self, batch, keep=True).calls()
        if not xp.host_arrays:  # the host cannot time a device's work, so one graph takes it all
            lowered = (c._replace(spent_on="compute") if c.capturable else c for c in lowered)
        capture = joined if any_armed() else xp.capture  # `fail` counts each spill as it is made
        for (spent_on, capturable), alike in groupby(lowered, key=_kind_of):
            runs = [call.run for call in alike]
            calls.append(Call(capture(runs) if capturable else joined(runs), spent_on))
        self._kept[size] = batch, calls


def _kind_of(call: Call) -> tuple[str, bool]:
    return call.spent_on, call.capturable


class Lowering:
    """Writes out the calls that take one batch through a runner's schedule."""

    def __init__(self, runner: Runner, batch: Batch, keep: bool) -> None:
        self.views, self.recorder = runner.views, runner.recorder
        self.all_reduce = runner.all_reduce
        self.binder = Binder(runner.views, runner.checks, runner.team, batch)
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
            yield self.binder.bind([entry], Place(), self.recorder if self.keep else None)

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
        """The calls for each chunk, or for each band of each sample."""
        bands, count = band_numbers(pass_) if pass_.banded else [None], self.batch.count
        places = (Place(n, min(pass_.chunk, count - n), band) for n in firsts for band in bands)
        recorder = self.recorder
        if not self.keep:  # then its recordings last only for this loop
            repays = len(firsts) * len(bands) >= REPAYS_RECORDING
            recorder = Recorder(self.xp, recorder.room if repays else 0)
        call = partial(self.binder.reuse_or_bind, recorder=recorder, always=self.keep, steady={})
        if self.binder.checks.every_step:
            return (call([entry], at) for at in places for entry in pass_.loop)
        if any(entry.background for entry in pass_.loop):
            return self._overlapped(pass_, places, call)
        if len(firsts) > 2 and self._can_share_graphs(pass_):
            return self._sharing_graphs(pass_, places)
        return (call(group, at) for at in places for group in pass_.groups)

    def _can_share_graphs(self, pass_: Pass) -> bool:
        """Whether this is a device's prediction, which reads each chunk into the same place."""
        if self.keep or self.xp.host_arrays or any_armed() or pass_.banded:
            return False
        program = self.schedule.program
        reads = any(entry.step.transfer and entry.step.outputs for entry in pass_.loop)
        return reads and len(program.passes) == 1 and not program.first_backward

    def _sharing_graphs(self, pass_: Pass, places: Iterator[Place]) -> Iterator[Call]:
        """In prediction, what lies between reading a chunk and handing it out is captured once."""
        graphs: dict[object, Call] = {}
        runs = [list(run) for _, run in groupby(pass_.loop, lambda entry: entry.step.replay)]
        shifting = [b for entry in pass_.loop for b in entry.buffers.values() if b.slack]
        for at, run in ((at, run) for at in places for run in runs):
            calls = (self.binder.bind([entry], at, None) for entry in run)
            if not (run[0].step.replay and at.first and at.samples == pass_.chunk):
                yield from calls
                continue
            key = run[0], *(buffer.shift(at.first) for buffer in shifting)
            if key not in graphs:
                graphs[key] = Call(self.xp.capture([call.run for call in calls]), "compute")
            yield graphs[key]

    def _overlapped(
        self, pass_: Pass, places: Iterator[Place], call: Callable[[list[Entry], Place], Call]
    ) -> Iterator[Call]:
        """The same loop, while another thread spills and loads.

        A spill starts when its rows are written, and is waited for when the next chunk is about to
        overwrite them. The next chunk's load starts when this one's rows have been read.
        """
        mover = self.binder.team.mover
        moves = {b: e for e in pass_.loop if e.background for b in e.buffers.values()}
        loads = {buffer: move for buffer, move in moves.items() if move.role == "load"}

        def start(move: Entry, at: Place) -> Call:
            return Call(partial(mover.start, move, call([move], at).run), "spill")

        def wait(move: Entry) -> Call:
            return Call(partial(mover.wait, move), "spill")

        for at, following in pairwise(chain([None], places, [None])):
            if at is None:  # before the first chunk
                yield from (start(load, following) for load in loads.values() if following)
                continue
            for group in pass_.groups:
                used = [(e, b) for e in group for b in e.buffers.values() if b in moves]
                yield from (wait(moves[b]) for entry, b in used if b.first is entry)
                if group[0] not in loads.values():
                    yield start(group[0], at) if group[0].background else call(group, at)
                for entry, buffer in used:
                    if following and buffer.last is entry and buffer in loads:
                        yield start(loads[buffer], following)
        yield from map(wait, moves.values())
