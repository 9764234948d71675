"""Finds the fastest schedule of a program that fits in a given number of bytes.

The candidates are tried from the fastest to the slowest, and the first that fits is taken. Their
order does not depend on the budget, so a larger budget never gets a slower plan.
"""

from itertools import takewhile
from math import inf

from minnet.engine.policies import Candidate, Candidates
from minnet.engine.program import Program
from minnet.engine.schedule import Policy, Schedule
from minnet.engine.scheduler import schedule
from minnet.memory import height, live_peak, pack
from minnet.notices import counted, still_working


class Planner:
    """Schedules and packs a program's candidates. That is slow, so each waits until needed.

    `most` has the user's limits on threads and chunks, and the choices that the user has forced.
    """

    def __init__(
        self, program: Program, most: Policy, recompute: bool = True, spill: bool = False
    ) -> None:
        self.program, self.candidates = program, Candidates(program, most, recompute, spill)

    def first_within(self, room: int, slowest: float = inf) -> Schedule | None:
        """The fastest schedule that packs into `room` bytes, if any does and is not too slow."""
        candidates = takewhile(lambda candidate: candidate.slowdown <= slowest, self.candidates)
        return next(filter(None, (self._within(one, room) for one in candidates)), None)

    def fastest(self) -> Schedule:
        return self._scheduled(self.candidates.first)

    def leanest(self) -> Schedule:
        """The schedule with the lowest peak. Likely ones go first, so that most are skipped."""
        best = self.fastest()
        likely = sorted(
            self.candidates, key=lambda c: (bool(c.smallest), c.lower_bound, -c.slowdown)
        )
        for one in likely:
            best = self._within(one, best.peak - 1) or best
        return best

    def quick_bound(self) -> int:
        """Room that is certain to be enough, found with a single attempt at packing."""
        spans = self._scheduled(self.candidates.keeping[-1]).spans()
        return height(spans, pack(spans, effort=0))

    def _within(self, candidate: Candidate, room: int) -> Schedule | None:
        """Its schedule, if that fits.

        It is skipped if the room is below its lower bound, or below what its smallest variant
        needs. If it turns out smaller than those it is never taken, with any room, so that skipping
        cannot make the order depend on the budget.
        """
        least = candidate.lower_bound
        if least <= room and candidate.smallest:
            least = max(least, self._live_peak(candidate.smallest, room))
        if least > room or self._live_peak(candidate, room) > room:
            return None
        result = self._scheduled(candidate)
        return result if least <= result.peak <= room else None

    def _live_peak(self, candidate: Candidate, room: int) -> int:
        """The most bytes alive at once, which no packing beats."""
        if candidate.live_peak is None:
            candidate.live_peak = live_peak(self._scheduled(candidate).spans())
            if candidate.live_peak > room:
                candidate.schedule = None  # they are large, and there are many
        return candidate.live_peak

    def _scheduled(self, candidate: Candidate) -> Schedule:
        if candidate.schedule is None:
            still_working(f"trying schedules of {counted(len(self.program.steps), 'step')}")
            candidate.schedule = schedule(self.program, candidate.policy)
            candidate.schedule.slowdown = candidate.slowdown
        return candidate.schedule
