"""Runs a schedule: first *lowers* it to a list of calls, and then makes them one after another.

Every address is fixed, so each call's views can be bound beforehand, and the list serves every
batch of the same size. The loops nest: passes (`_calls`), then chunks or bands (`_loop`), then
steps, each of which binding.py makes one call of.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from time import perf_counter

from minnet.backend import Array, Backend
from minnet.backend.base import joined
from minnet.engine.bands import band_numbers
from minnet.engine.binding import Binder, Call
from minnet.engine.recording import JOB_BYTES, Recorder, recording_bytes
from minnet.engine.schedule import Entry, Pass
from minnet.engine.steps import Batch
from minnet.engine.views import Place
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
    """Runs one schedule. A list of calls is kept if its size comes twice, or at once if `often`."""

    def __init__(self, binder: Binder, times: Times, often: bool) -> None:
        self.binder, self.views, self.times = binder, binder.views, times
        self.xp, self.schedule = binder.xp, binder.views.schedule
        self.all_reduce: Callable[[Array], None] | None = None  # adds an array across workers
        room = 0 if binder.inspector else recording_bytes(self.schedule.program)
        self._recorder, self._often, self._latest = Recorder(self.xp, room), often, (0, 0, 0)
        self._kept: dict[tuple[int, int, int], tuple[Batch, list[Call]]] = {}

    def run(self, batch: Batch, runner_for: Callable[[int], "Runner"] | None = None) -> None:
        """Take one batch through every pass. Where samples differ in size, each has a runner."""
        size = (batch.count, batch.total, batch.first)
        if size not in self._kept and (self._often or size == self._latest) and self._room(batch):
            bound = replace(batch)  # the calls' jobs point to it
            self._kept[size] = bound, self._captured(self._calls(bound, keep=True))
        self._latest = size
        if size not in self._kept:
            self._make(self._calls(batch, False, runner_for))
            return
        bound, calls = self._kept[size]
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

    def _calls(
        self, batch: Batch, keep: bool, runner_for: Callable[[int], "Runner"] | None = None
    ) -> Iterator[Call]:
        """The calls that take one batch through the schedule. `keep` says if they will be kept."""
        passes = self.schedule.passes
        for tensor, make in self.schedule.program.per_batch.items():
            yield Call(partial(_refill, self.xp, self.views.residents[tensor], make, batch))
        if not self.schedule.program.one_by_one:
            for pass_ in passes:
                yield from self._once(pass_.before, batch, keep)
                yield from self._zero_sums(pass_.loop, batch)
                yield from self._loop(pass_, range(0, batch.count, pass_.chunk), batch, keep)
                yield from self._finish(pass_.loop, pass_.after, batch, keep)
            return
        # Each sample goes through all the passes in turn, and adds to the same sums.
        loops = [entry for pass_ in passes for entry in pass_.loop]
        yield from self._zero_sums(loops, batch)
        for sample in range(batch.count):
            own = runner_for(sample) if runner_for else self
            for pass_ in own.schedule.passes:
                yield from own._once(pass_.before, batch, keep)
                yield from own._loop(pass_, [sample], batch, keep)
        yield from self._finish(loops, passes[-1].after, batch, keep)

    def _once(self, entries: list[Entry], batch: Batch, keep: bool) -> Iterator[Call]:
        for entry in entries:
            yield self.binder.bind([entry], Place(batch), self._recorder if keep else None)

    def _zero_sums(self, loop: list[Entry], batch: Batch) -> Iterator[Call]:
        for entry in loop:
            if entry.from_zero or batch.count == 0:  # a worker may have no samples
                for total in entry.step.sums.values():
                    yield Call(partial(self.views.whole(entry, total).fill, 0), capturable=True)

    def _finish(
        self, loop: list[Entry], after: list[Entry], batch: Batch, keep: bool
    ) -> Iterator[Call]:
        """The steps after a loop. Any workers first add their sums together.

        If a `linear` step reads a sum, they add its output instead, which is smaller.
        """
        later = {tensor for entry in after if entry.step.linear for tensor in entry.step.inputs}
        for entry in loop:
            for total in entry.step.sums.values():
                if self.all_reduce and total.root not in later:
                    yield Call(partial(self.all_reduce, self.views.whole(entry, total)), "workers")
        for entry in after:
            yield from self._once([entry], batch, keep)
            for output in entry.step.writes.values():
                if self.all_reduce and entry.step.linear:
                    yield Call(partial(self.all_reduce, self.views.whole(entry, output)), "workers")

    def _loop(self, pass_: Pass, firsts: Sequence[int], batch: Batch, keep: bool) -> Iterator[Call]:
        """The calls for each chunk, or for each band of each sample."""
        bands = band_numbers(pass_) if pass_.banded else [None]
        places = (
            Place(batch, n, min(pass_.chunk, batch.count - n), band)
            for n in firsts
            for band in bands
        )
        recorder = self._recorder
        if not keep:  # then its recordings last only for this loop
            repays = len(firsts) * len(bands) >= REPAYS_RECORDING
            recorder = Recorder(self.xp, recorder.room if repays else 0)
        call = partial(self.binder.reuse_or_bind, recorder=recorder, always=keep, steady={})
        if self.binder.inspector:
            return (call([entry], at) for at in places for entry in pass_.loop)
        if any(entry.background for entry in pass_.loop):
            return self._overlapped(pass_, places, call)
        if len(firsts) > 2 and not keep and self._predicts_on_a_device(pass_):
            return self._sharing_graphs(pass_, places)
        return (call(group, at) for at in places for group in pass_.groups)

    # The rest only saves time.

    def _room(self, batch: Batch) -> bool:
        """Reserve room for this batch's list of calls. False if it would be too long to keep."""
        program, jobs = self.schedule.program, 0
        if program.banded or program.one_by_one:
            return False
        for entry in self.schedule.entries():
            chunk = self.schedule.passes[entry.pass_number].chunk
            each = entry.grain if entry.step.looped and not entry.step.transfer else chunk
            jobs += entry.parts * (ceil_div(batch.count, each) if entry.in_loop else 1)
        return self._recorder.reserve(jobs * JOB_BYTES)

    def _captured(self, calls: Iterable[Call]) -> list[Call]:
        """The same, with each stretch of like calls made one. On a GPU, that is a graph."""
        if not self.xp.host_arrays:  # the host cannot time a device's work, so one graph takes all
            calls = (
                call._replace(spent_on="compute") if call.capturable else call for call in calls
            )
        capture = joined if any_armed() else self.xp.capture  # `fail` counts each spill as made
        stretches = groupby(calls, key=lambda call: (call.spent_on, call.capturable))
        return [
            Call((capture if capturable else joined)([call.run for call in alike]), spent_on)
            for (spent_on, capturable), alike in stretches
        ]

    def _predicts_on_a_device(self, pass_: Pass) -> bool:
        """Then each chunk is read into the same place, and no step asks which chunk it is."""
        program = self.schedule.program
        if self.xp.host_arrays or any_armed() or pass_.banded or program.first_backward:
            return False
        reads = any(entry.role == "data" and entry.step.outputs for entry in pass_.loop)
        return reads and len(program.passes) == 1

    def _sharing_graphs(self, pass_: Pass, places: Iterator[Place]) -> Iterator[Call]:
        """What lies between reading a chunk and handing it out is captured once."""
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
                graphs[key] = Call(self.xp.capture([call.run for call in calls]))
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


def _refill(xp: Backend, resident: Array, make: Callable[[Batch], Array], batch: Batch) -> None:
    xp.upload(make(batch), resident)
