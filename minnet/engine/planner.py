"""Finds the fastest schedule of a program that fits in a given number of bytes.

The candidates are tried from the fastest to the slowest, and the first that fits is taken. Their
order does not depend on the budget, so a larger budget never gets a slower plan.
"""

from itertools import takewhile
from math import inf

from minnet.engine.policies import Allowed, Candidate, Candidates
from minnet.engine.program import Program
from minnet.engine.schedule import Buffer, Schedule
from minnet.engine.scheduler import schedule
from minnet.memory import QUICK, height, live_peak, pack
from minnet.notices import counted, still_working


class Planner:
    """Schedules and packs a program's candidates. That is slow, so each waits until needed."""

    def __init__(self, program: Program, allowed: Allowed) -> None:
        self.program, self.candidates = program, Candidates(program, allowed)
        self._schedules: dict[Candidate, Schedule] = {}
        self._live_peaks: dict[Candidate, int] = {}

    def first_within(self, room: int, slowest: float = inf) -> Schedule | None:
        """The fastest schedule that packs into `room` bytes, if any does and is not too slow."""
        candidates = takewhile(lambda candidate: candidate.slowdown <= slowest, self.candidates)
        return next(filter(None, (self._within(one, room) for one in candidates)), None)

    def fastest(self) -> Schedule:
        first = self._scheduled(self.candidates.first)
        packed_peak(first)
        return first

    def leanest(self) -> Schedule:
        """The schedule with the lowest peak. Likely ones go first, so that most are skipped."""
        best = self.fastest()
        for one in sorted(
            self.candidates, key=lambda c: (bool(c.smallest), c.lower_bound, -c.slowdown)
        ):
            best = self._within(one, packed_peak(best) - 1) or best
        return best

    def quick_bound(self) -> int:
        """Room that is certain to be enough, found with a single attempt at packing."""
        spans = _spans(_chains(self._scheduled(self.candidates.keeping[-1])))
        return height(spans, pack(spans, effort=0))

    def _within(self, candidate: Candidate, room: int) -> Schedule | None:
        """Its packed schedule, if that fits.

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
        return result if least <= packed_peak(result) <= room else None

    def _live_peak(self, candidate: Candidate, room: int) -> int:
        """The most bytes alive at once, which no packing beats."""
        if candidate not in self._live_peaks:
            self._live_peaks[candidate] = live_peak(_spans(_chains(self._scheduled(candidate))))
            if self._live_peaks[candidate] > room:
                del self._schedules[candidate]  # they are large, and there are many
        return self._live_peaks[candidate]

    def _scheduled(self, candidate: Candidate) -> Schedule:
        if candidate not in self._schedules:
            still_working(f"trying schedules of {counted(len(self.program.steps), 'step')}")
            self._schedules[candidate] = schedule(self.program, candidate.policy)
            self._schedules[candidate].slowdown = candidate.slowdown
        return self._schedules[candidate]


def packed_peak(result: Schedule) -> int:
    """Give every buffer its offset, once, and return the highest address in use."""
    if result.peak is None:
        chains = _chains(result)
        spans = _spans(chains)
        offsets = pack(spans, effort=QUICK)
        for chain, offset in zip(chains, offsets, strict=True):
            for buffer in chain:
                buffer.offset = offset
        result.peak = height(spans, offsets)
    return result.peak


def _chains(result: Schedule) -> list[list[Buffer]]:
    """Each buffer with its heirs: to the packer they are one buffer."""
    heirs = {buffer.heir for buffer in result.buffers}
    chains = [[buffer] for buffer in result.buffers if buffer not in heirs]
    for chain in chains:
        while heir := chain[-1].heir:
            chain.append(heir)
    return chains


def _spans(chains: list[list[Buffer]]) -> list[tuple[int, int, int]]:
    """(start, end, bytes) of each: all that the packer needs to know."""
    return [(chain[0].start, chain[-1].end, chain[0].size) for chain in chains]
