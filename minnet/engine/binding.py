"""Makes one call of a step at one place in its loop: its kernel on each grain, and its sums."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from minnet.backend.base import joined
from minnet.engine.bands import band_at
from minnet.engine.debug import Inspector
from minnet.engine.recording import Recorder, Run
from minnet.engine.schedule import Entry
from minnet.engine.steps import Job
from minnet.engine.threads import Team
from minnet.engine.views import Place, Views
from minnet.engine.watched import checked


class Call(NamedTuple):
    run: Run
    spent_on: str = "compute"  # a field of `Times`
    capturable: bool = False  # it is only arithmetic on fixed addresses


class Share(NamedTuple):
    """One call of an entry's kernel."""

    entry: Entry
    grain: range  # its samples, counted within the chunk
    job: Job


class Binder:
    """Binds steps to their views. Read `bind` first.

    The layers at the positions in `users` are the user's own, so their kernels are checked.
    """

    def __init__(
        self,
        views: Views,
        team: Team,
        users: Collection[int | str] = (),
        inspector: Inspector | None = None,
    ) -> None:
        self.views, self.xp, self.team, self.inspector = views, views.xp, team, inspector
        # Where arrays are not the host's, reading them back would stall the device.
        steps = views.schedule.program.steps if self.xp.host_arrays else []
        own = (step for step in steps if step.layer in users and not step.transfer)
        self._checked = {step: checked(step, debug=bool(inspector)) for step in own}

    def bind(self, group: list[Entry], at: Place, recorder: Recorder | None) -> Call:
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
        run, role = joined(runs), head.role if len(group) == 1 else "compute"
        if self.inspector:
            run = partial(self.inspector.around, head, at, run, head.step in self._checked)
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
                for part in range(parts):
                    job = Job(at.batch, at.first + start, part, parts, band)
                    shares.append(Share(entry, grain, job))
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
            step, totals = entry.step, self.views.totals(entry, job.part) if entry.step.sums else {}
            arrays = self.views.fixed(entry, thread, job.part)
            arrays = arrays | self.views.samples(entry, at, grain, job.band)
            line, ticket = 0, grain.start // entry.grain * entry.parts + job.part
            if step.splits_sums or step.accumulates:
                line, ticket = job.part, grain.start // entry.grain
            if step.accumulates:
                arrays |= totals
                runs += [partial(self.team.wait_for, turns[entry], line, ticket)] if turns else []
            elif at.first == ticket == 0 and not entry.from_zero:  # the first share is the sum
                arrays |= totals
            else:
                if turns and totals:
                    adding.append(partial(self.team.wait_for, turns[entry], line, ticket))
                adding += [partial(self.xp.add, t, arrays[n], out=t) for n, t in totals.items()]
            if turns and totals:
                adding.append(partial(self.team.pass_turn, turns[entry], line))
            call = partial(self._checked.get(step, step.kernel), self.xp, job, **arrays)
            runs += recorder.record(call, step.replay) if recorder else [call]
            # With a slot for each part, a thread need not idle while the grain before finishes.
            if entry.slots <= 1 or job.part == job.parts - 1:
                runs, adding = runs + adding, []
        return runs + adding

    def reuse_or_bind(
        self,
        group: list[Entry],
        at: Place,
        recorder: Recorder,
        always: bool,
        steady: dict[Entry, Call | None],
    ) -> Call:
        """Most chunks and bands lie where the one before did, so one recording serves them all.

        `steady` collects those; None marks a step that must know its place, as reading does.
        Other calls are recorded only if they `always` are, because their list will be kept.
        """
        head = group[0]
        if (steady or recorder.room) and all(self.views.is_steady(entry, at) for entry in group):
            if head not in steady:
                missed, call = recorder.missed, self.bind(group, at, recorder)
                steady[head] = call if recorder.missed == missed else None
                return call
            if reused := steady[head]:
                return reused
        return self.bind(group, at, recorder if always else None)
