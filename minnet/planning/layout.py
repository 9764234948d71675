"""Lays a workload out in one arena: the residents at the bottom, each program in turn above."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from minnet.engine import Planner, Schedule, Tensor
from minnet.engine.choices import SPILL_COST
from minnet.memory import align
from minnet.notices import long_work
from minnet.planning.inputs import room_for
from minnet.planning.outside import INTERPRETER_BYTES, ON_THE_DEVICE, outside_bytes
from minnet.planning.workload import BYTE, Workload

READ_COST = 1000  # operations that take as long as decoding one byte of a sample
LEAST_SAVING = 1 / 16  # of the widest tensor: spilling the optimizer for less only slows each step


@dataclass
class Layout:
    """A place for every byte of a run. Programs never run at once, so they share their bytes."""

    workload: Workload
    prefetch: bool  # whether it has room to read samples ahead
    schedules: dict[str, Schedule] = field(default_factory=dict)  # by program

    def __post_init__(self) -> None:
        inputs, xp = self.workload.inputs, self.workload.xp
        sizes = {"prefetch": inputs.prefetch_bytes * self.prefetch, "staging": inputs.staging_bytes}
        ways_in = [Tensor(name, (size,), BYTE, "inputs") for name, size in sizes.items() if size]
        in_arena, on_host = (ways_in, []) if xp.host_arrays else ([], ways_in)
        tensors = [*self.workload.residents.values(), *in_arena]
        self.held = [t for t in self.workload.residents.values() if t.kind == "inputs"]
        # Each with its bytes. Samples that are held go on top, and the programs above them.
        self.residents, self.floor = self._stack(sorted(tensors, key=self.held.__contains__))
        self.on_host, self.host_top = self._stack(on_host)

    def floor_of(self, program: str) -> int:
        """Where its bytes begin. Once training is over, those of the held samples are free."""
        over = self.held and program in self.workload.afterwards
        return self.residents[self.held[0]].start if over else self.floor

    def _stack(self, tensors: Iterable[Tensor]) -> tuple[dict[Tensor, range], int]:
        places, top = {}, 0
        for tensor in tensors:
            places[tensor] = range(top, top + align(tensor.nbytes, self.workload.xp.alignment))
            top = places[tensor].stop
        return places, top

    def within(self, budget: int, to_beat: float) -> "Layout | None":
        """With each program's fastest schedule that fits above the residents, if all have one."""
        schedules = {}
        for name, planner in self.workload.planners.items():
            slowest = to_beat - self._delay if name == self.workload.purpose else inf
            room = budget - self.floor_of(name)
            if room < 0 or not (found := planner.first_within(room, slowest)):
                return None
            schedules[name] = found
        return replace(self, schedules=schedules)

    def taking(self, pick: Callable[[Planner], Schedule]) -> "Layout":
        """With the schedule that `pick` gives for each program."""
        return replace(self, schedules={n: pick(one) for n, one in self.workload.planners.items()})

    @property
    def main(self) -> Schedule:
        return self.schedules[self.workload.purpose]

    @property
    def peak(self) -> int:
        return max(self.floor_of(name) + one.peak for name, one in self.schedules.items())

    @property
    def slowdown(self) -> float:
        """An estimate of the time, against that with room for everything."""
        return self.main.slowdown + self._delay

    @property
    def _delay(self) -> float:
        """The time lost by not reading ahead, and by spilled vectors, against the arithmetic's."""
        inputs, program = self.workload.inputs, self.workload.program
        delay = SPILL_COST * self.workload.stored_traffic / program.samples / program.cost
        if inputs.prefetch_bytes and not self.prefetch:
            reading = READ_COST * room_for(next(iter(inputs.sources)), 1) / program.cost
            delay += min(reading, 1)  # reading ahead hides no more than the work beside it
        return delay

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

    @property
    def host_bytes(self) -> int:
        """Beside a device's arena: the buffers that samples pass through, and the spill store."""
        return 0 if self.workload.xp.host_arrays else self.host_top + self.spill_bytes

    def outside(self) -> dict[str, int]:
        return outside_bytes(self.workload, max(self.threads, self.readers))

    def process_bytes(self) -> int:
        """All the host memory of a process that runs it."""
        beside = [size for name, size in self.outside().items() if not name.endswith(ON_THE_DEVICE)]
        arena = self.peak if self.workload.xp.host_arrays else self.host_bytes
        return arena + sum(beside) + INTERPRETER_BYTES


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
        self.workload, self._usual, self._leaner = workload, _without_schedules(workload), leaner
        self._preloaded = preloaded and _without_schedules(preloaded)[0].taking(Planner.fastest)

    def within(self, budget: int) -> Layout | None:
        """The fastest layout that fits, if any does."""
        if self._preloaded and self._preloaded.peak <= budget:
            return self._preloaded
        best = None
        for residents in self._every_choice():
            layout = residents.within(budget, best.slowdown if best else inf)
            if layout and (best is None or layout.slowdown < best.slowdown):
                best = layout
            if best and best.slowdown == 1:
                break
        return best

    def nearest(self, budget: int) -> Layout:
        """The fastest within the budget; or if none fits, the fastest of those that need least."""
        layout = self.within(budget) or self.within(self.minimum)
        assert layout
        return layout

    @cached_property
    @long_work("planning")
    def minimum(self) -> int:
        lean = [one.taking(Planner.leanest) for one in self._every_choice() if not one.prefetch]
        # For very few samples, holding them takes less than reading them.
        return min(layout.peak for layout in (*lean, self._preloaded) if layout)

    def __iter__(self) -> Iterator[Layout]:
        """Each layout that some budget would choose, from the largest down."""
        layout = self.within(2**62)  # more than any machine has
        while layout:
            yield layout
            layout = self.within(layout.peak - 1)

    def _every_choice(self) -> Iterator[Layout]:
        yield from self._usual
        yield from self._spilling

    @cached_property
    def _spilling(self) -> list[Layout]:
        """Left out where what they spill is slight beside a tensor of one sample, or one band."""
        tensors = (
            t for step in self.workload.program.steps for t in step.tensors() if t.per_sample
        )
        widest = max(t.band_rows * t.row_bytes if t.band_rows else t.nbytes for t in tensors)
        highest = self._usual[-1].floor - LEAST_SAVING * widest
        each = (_without_schedules(make()) for make in self._leaner)
        return [one for choices in each if choices[-1].floor <= highest for one in choices]


def _without_schedules(workload: Workload) -> list[Layout]:
    """With room to read ahead, if that would help, and without."""
    ahead = [Layout(workload, True)] if workload.inputs.prefetch_bytes else []
    return [*ahead, Layout(workload, False)]
