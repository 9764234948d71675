"""Lays a workload out in one arena: the residents at the bottom, each program in turn above.

There may be several choices of residents. `Layouts.within` tries each, with the first schedule of
each program that fits above it, and takes the fastest.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from minnet.engine import Planner, Schedule, Tensor, packed_peak
from minnet.engine.choices import SPILL_COST
from minnet.memory import align
from minnet.notices import long_work
from minnet.planning.inputs import room_for
from minnet.planning.workload import BYTE, Workload

READ_COST = 1000  # operations that take as long as decoding one byte of a sample
LEAST_SAVING = 1 / 16  # of the widest tensor: spilling the optimizer for less only slows each step


class Residents:
    """The offsets of what stays for the whole run. A device's input buffers go on the host."""

    def __init__(self, workload: Workload, prefetch: bool) -> None:
        self.workload, self.prefetch = workload, prefetch
        sizes = {
            "prefetch": workload.inputs.prefetch_bytes * prefetch,
            "staging": workload.inputs.staging_bytes,
        }
        buffers = [Tensor(name, (size,), BYTE, "inputs") for name, size in sizes.items() if size]
        tensors = list(workload.residents.values())
        apart = not workload.xp.host_arrays
        self.offsets, self.top = self._stack(tensors if apart else tensors + buffers)
        self.host_offsets, self.host_top = self._stack(buffers if apart else [])

    @property
    def delay(self) -> float:
        """The time lost by not reading ahead, and by spilled vectors, against the arithmetic's."""
        inputs, program = self.workload.inputs, next(iter(self.workload.planners.values())).program
        delay = SPILL_COST * self.workload.stored_traffic / program.samples / program.cost
        if inputs.prefetch_bytes and not self.prefetch:
            reading = READ_COST * room_for(next(iter(inputs.sources)), 1) / program.cost
            delay += min(reading, 1)  # reading ahead hides no more than the work beside it
        return delay

    def size(self, tensor: Tensor) -> int:
        return align(tensor.nbytes, self.workload.xp.alignment)

    def _stack(self, tensors: list[Tensor]) -> tuple[dict[Tensor, int], int]:
        offsets, top = {}, 0
        for tensor in tensors:
            offsets[tensor] = top
            top += self.size(tensor)
        return offsets, top


@dataclass
class Layout:
    """A place for every byte of a run. Programs never run at once, so they share their bytes."""

    residents: Residents
    schedules: dict[str, Schedule]  # by program

    @property
    def workload(self) -> Workload:
        return self.residents.workload

    @property
    def peak(self) -> int:
        return self.residents.top + max(map(packed_peak, self.schedules.values()))

    @property
    def slowdown(self) -> float:
        """An estimate of the time, against that with room for everything."""
        return next(iter(self.schedules.values())).slowdown + self.residents.delay

    @property
    def threads(self) -> int:
        if self.workload.own_sizes:  # another size may use more than the one that is planned
            return self.workload.resources.most_threads
        return max(schedule.threads for schedule in self.schedules.values())

    @property
    def readers(self) -> int:
        """The most threads that may decode samples."""
        return min(schedule.policy.threads for schedule in self.schedules.values())

    @property
    def stored_from(self) -> int:
        """The bytes of the spill store that the programs take in turn. Stored vectors follow."""
        most = max(schedule.spill_bytes for schedule in self.schedules.values())
        return align(most, self.workload.xp.alignment) if self.workload.stored else most

    @property
    def spill_bytes(self) -> int:
        return self.stored_from + sum(vector.nbytes for vector in self.workload.stored.values())


class Layouts:
    """Every way to lay a workload out, in one order whatever the budget.

    `preloaded` is the same work with all its samples held in the arena. It is taken if it fits
    with nothing else given up. Each of `leaner` makes the same work with more of its long vectors
    in the spill store; they are called only if the budget is too small for the fastest layout.
    """

    def __init__(
        self,
        workload: Workload,
        preloaded: Workload | None = None,
        leaner: Sequence[Callable[[], Workload]] = (),
    ) -> None:
        self.workload, self.preloaded = workload, preloaded
        self._usual, self._leaner = _choices_of_residents(workload), leaner

    def within(self, budget: int) -> Layout | None:
        """The fastest layout that fits, if any does."""
        if self.preloaded and self._preloaded.peak <= budget:
            return self._preloaded
        best = None
        for residents in self._every_choice():
            layout = _first_within(residents, budget, best.slowdown if best else inf)
            if layout and (best is None or layout.slowdown < best.slowdown):
                best = layout
            if best and best.slowdown == 1:
                break
        return best

    def nearest(self, budget: int) -> Layout:
        """The best within the budget, or the leanest if none fits."""
        return self.within(budget) or self.leanest

    @cached_property
    def leanest(self) -> Layout:
        """The fastest of those that need least."""
        return self.within(self.minimum) or self._smallest

    @property
    def minimum(self) -> int:
        return self._smallest.peak

    @cached_property
    @long_work("planning")
    def _smallest(self) -> Layout:
        lean = [_layout(one, Planner.leanest) for one in self._every_choice() if not one.prefetch]
        if self.preloaded:  # for very few samples, holding them takes less than reading them
            lean.append(self._preloaded)
        return min(lean, key=lambda layout: layout.peak)

    def _every_choice(self) -> Iterator[Residents]:
        yield from self._usual
        yield from self._spilling

    @cached_property
    def _spilling(self) -> list[Residents]:
        """Left out where what they spill is slight beside one sample's tensors."""
        if not self._leaner:
            return []
        highest = self._usual[-1].top - LEAST_SAVING * _widest_in_flight(self.workload)
        each = (_choices_of_residents(make()) for make in self._leaner)
        return [one for choices in each if choices[-1].top <= highest for one in choices]

    @cached_property
    def _preloaded(self) -> Layout:
        assert self.preloaded
        return _layout(
            Residents(self.preloaded, bool(self.preloaded.inputs.prefetch_bytes)), Planner.fastest
        )

    def __iter__(self) -> Iterator[Layout]:
        """Each layout that some budget would choose, from the largest down."""
        layout = self.within(2**62)  # more than any machine has
        while layout:
            yield layout
            layout = self.within(layout.peak - 1)


def _choices_of_residents(workload: Workload) -> list[Residents]:
    """With room to read ahead, if that would help, and without."""
    ahead = [Residents(workload, True)] if workload.inputs.prefetch_bytes else []
    return [*ahead, Residents(workload, False)]


def _widest_in_flight(workload: Workload) -> int:
    """The bytes of the largest tensor of one sample, or of one band of it."""
    steps = next(iter(workload.planners.values())).program.steps
    tensors = (tensor for step in steps for tensor in step.tensors() if tensor.per_sample)
    return max(t.band_rows * t.row_bytes if t.band_rows else t.nbytes for t in tensors)


def _first_within(residents: Residents, budget: int, to_beat: float) -> Layout | None:
    """Each program's fastest schedule that fits above these residents, if all have one."""
    schedules: dict[str, Schedule] = {}
    room = budget - residents.top
    for name, planner in residents.workload.planners.items():
        slowest = inf if schedules else to_beat - residents.delay  # only the main program's counts
        if room < 0 or not (found := planner.first_within(room, slowest)):
            return None
        schedules[name] = found
    return Layout(residents, schedules)


def _layout(residents: Residents, pick: Callable[[Planner], Schedule]) -> Layout:
    return Layout(
        residents, {name: pick(planner) for name, planner in residents.workload.planners.items()}
    )
