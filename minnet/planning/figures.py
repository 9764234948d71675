"""What a layout means to the user: every buffer of a run, before any exists."""

import difflib
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from minnet import engine
from minnet.engine import KINDS
from minnet.errors import UsageError
from minnet.planning.layout import Layout
from minnet.planning.outside import INTERPRETER_BYTES, ON_THE_DEVICE, outside_bytes
from minnet.planning.request import Request, largest_batch
from minnet.shapes import ceil_div


@dataclass(frozen=True)
class Buffer:
    """A tensor's bytes, from step `start` up to but not including step `end`."""

    name: str
    kind: str
    offset: int
    size: int  # rounded up to the alignment
    start: int
    end: int
    shape: tuple[int, ...]
    dtype: str
    scope: str  # "run", "batch", "chunk" or "band"; or "once", for one with no axis of samples
    layer: int | str | None  # the position of the layer that writes it
    writer: str
    last_reader: str
    role: str = "compute"  # of its writer: "recompute" or "load" if it has lived before


@dataclass(frozen=True)
class PlannedStep:
    name: str
    phase: str  # "training", "update", "validation", ...
    pass_number: int
    role: str  # "compute", "recompute", "data", "spill" or "load"
    layer: int | str | None
    backward: bool


class Figures:
    """The numbers of a `Plan`, read off its request and its layout. Sizes are in bytes.

    `budget` is what it was planned for.
    """

    def __init__(self, request: Request, layout: Layout, budget: int) -> None:
        self.request, self.layout, self.budget = request, layout, budget
        self._main = next(iter(layout.schedules.values()))

    @property
    def peak(self) -> int:
        """The size of the arena."""
        return self.layout.peak

    @property
    def live_peak(self) -> int:
        """The most bytes alive at once. The rest of `peak` is gaps."""
        return max(self.live)

    @property
    def minimum(self) -> int:
        """The smallest budget that works with these options."""
        return self.request.layouts.minimum

    @cached_property
    def largest_batch(self) -> int | None:
        """That this budget holds; None if it holds any."""
        return largest_batch(self.request, self.budget)

    @property
    def batch_size(self) -> int:
        """The samples behind one step."""
        return self._main.program.samples

    @property
    def chunk_size(self) -> int:
        """Samples in flight in the pass with the widest tensors. Others may hold more."""
        return min(one.chunk for one in self._main.passes)

    @property
    def grain(self) -> int:
        """The most samples in one kernel call. A `chunk_size` below it may change the rounding."""
        programs = [schedule.program for schedule in self.layout.schedules.values()]
        return max(grain for program in programs for grain in program.grain.values())

    @property
    def band_rows(self) -> int | None:
        """The rows of an image that are read at a time; None if images are taken whole."""
        return self._main.program.steps[0].band_rows or None

    @property
    def bands(self) -> int:
        """Into how many bands of rows each image is cut."""
        return ceil_div(self._main.program.steps[0].height, self.band_rows) if self.band_rows else 1

    @property
    def passes(self) -> int:
        """How many times a step loops over its chunks."""
        return len(self._main.passes)

    @property
    def threads(self) -> int:
        """What is left of that option once the run fits."""
        return self.layout.threads

    @property
    def prefetch(self) -> bool:
        """Whether samples are read ahead, which takes room."""
        return self.layout.residents.prefetch

    @property
    def choices(self) -> dict[str, str]:
        """By tensor: "rebuild", "recompute" or "spill", or "keep" if it outlives its pass."""
        kept = {value.tensor.name: "keep" for value in self._main.buffers if value.whole_batch}
        return {**kept, **self._main.policy.choices, **self.layout.workload.resources.force}

    @property
    def extra_work(self) -> float:
        """Recomputation as a share of a step's own arithmetic: 0.25 is a quarter more."""
        return self._main.extra_work

    @property
    def spill_bytes(self) -> int:
        """The size of the spill file, or for a GPU of the spill store on the host."""
        return self.layout.spill_bytes

    @property
    def spill_traffic(self) -> int:
        """Bytes written and read back in each step."""
        return self._main.spill_traffic + self.layout.workload.stored_traffic

    @property
    def spilled_state(self) -> dict[str, int]:
        """The gradient's and the optimizer's vectors that live in the spill store, with sizes."""
        return {name: vector.nbytes for name, vector in self.layout.workload.stored.items()}

    @property
    def host_bytes(self) -> int:
        """For a GPU, the host memory beside `peak`: pinned input buffers and the spill store."""
        on_disk = self.layout.workload.xp.spills_to == "disk"
        return self.layout.residents.host_top + (0 if on_disk else self.spill_bytes)

    @property
    def outside(self) -> dict[str, int]:
        """Bytes allowed for what no arena holds."""
        return outside_bytes(self.layout.workload, max(self.threads, self.layout.readers))

    @property
    def workers(self) -> int:
        """Each has an arena of `peak` bytes."""
        return self.request.resources.workers

    @property
    def machine_bytes(self) -> int:
        """The host memory of all workers on one machine, their interpreters included."""
        arena = self.peak if self.layout.workload.xp.host_arrays else self.host_bytes
        beside = [size for name, size in self.outside.items() if not name.endswith(ON_THE_DEVICE)]
        return self.workers * (arena + sum(beside) + INTERPRETER_BYTES)

    @cached_property
    def steps(self) -> list[PlannedStep]:
        """The time axis of `buffers`. A loop over chunks appears once.

        Each has a `name`, `phase`, `pass_number`, `role`, `layer` and `backward`.
        """
        return [
            PlannedStep(e.step.name, phase, e.pass_number, e.role, e.step.layer, e.step.backward)
            for phase, schedule in self.layout.schedules.items()
            for e in schedule.entries()
        ]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Every lifetime of every tensor, from step `start` up to but not at step `end`.

        Each also has a `name`, `kind`, `offset`, `size`, `shape`, `dtype`, `scope`, `layer`,
        `writer`, `last_reader` and `role`.
        """
        residents, buffers, begin = self.layout.residents, [], 0
        for tensor, offset in residents.offsets.items():
            size, dtype = residents.size(tensor), tensor.dtype.name
            where = (offset, size, 0, len(self.steps))
            buffers.append(
                Buffer(tensor.name, tensor.kind, *where, tensor.shape, dtype, "run", None, "", "")
            )
        for schedule in self.layout.schedules.values():
            values = sorted(schedule.buffers, key=lambda value: value.start)
            buffers += [_buffer(value, residents.top, begin) for value in values]
            begin += len(list(schedule.entries()))
        return buffers

    @cached_property
    def live(self) -> list[int]:
        """The bytes alive at each step."""
        change = [0] * (len(self.steps) + 1)
        for buffer in self.buffers:
            change[buffer.start] += buffer.size
            change[buffer.end] -= buffer.size
        return list(accumulate(change[:-1]))

    @property
    def peak_step(self) -> int:
        """The first of the fullest steps."""
        return self.live.index(self.live_peak)

    def buffer(self, name: str) -> Buffer:
        """The buffer of that name; the first, if it is made more than once."""
        for buffer in self.buffers:
            if buffer.name == name:
                return buffer
        names = list(dict.fromkeys(buffer.name for buffer in self.buffers))
        close = [known for known in names if known.startswith(f"{name}.")]
        close = close[:5] or difflib.get_close_matches(str(name), names)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else ""
        largest = max(self.buffers, key=lambda buffer: buffer.size).name
        raise UsageError(
            f"this plan has no buffer named {name!r}. "
            + (hint or f"plan.buffers lists them all; the largest is {largest!r}.")
        )

    def alive_at(self, step: int) -> list[Buffer]:
        """Largest first."""
        alive = (buffer for buffer in self.buffers if buffer.start <= step < buffer.end)
        return sorted(alive, key=lambda buffer: -buffer.size)

    @property
    def by_kind(self) -> dict[str, int]:
        """The bytes alive at the fullest step, by kind.

        The kinds are weights, gradients, optimizer, activations, indices, inputs and scratch.
        """
        sizes = dict.fromkeys(KINDS, 0)
        for buffer in self.alive_at(self.peak_step):
            sizes[buffer.kind] += buffer.size
        return sizes

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        figures = {name: getattr(self, name) for name in _FIGURES}
        buffers = [asdict(buffer) | {"shape": list(buffer.shape)} for buffer in self.buffers]
        steps = [asdict(step) for step in self.steps]
        backend = self.layout.workload.xp.name
        return figures | {"backend": backend, "buffers": buffers, "steps": steps}


_FIGURES = (
    *("peak", "live_peak", "minimum", "budget", "largest_batch", "batch_size", "chunk_size"),
    *("grain", "bands", "band_rows", "passes", "threads", "prefetch", "by_kind", "choices"),
    *("extra_work", "spill_bytes", "spill_traffic", "spilled_state", "host_bytes", "outside"),
    *("workers", "machine_bytes"),
)


def _buffer(value: engine.Buffer, floor: int, begin: int) -> Buffer:
    tensor, writer = value.tensor, value.first.step
    scope = "batch" if value.whole_batch else "chunk" if tensor.per_sample else "once"
    scope = "band" if value.window else scope
    return Buffer(
        name=tensor.name,
        kind=tensor.kind,
        offset=floor + value.offset,
        size=value.size,
        start=begin + value.start,
        end=begin + value.end,
        shape=value.shape,
        dtype=tensor.dtype.name,
        scope=scope,
        layer=writer.layer,
        writer=writer.name,
        last_reader=value.last.step.name,
        role=value.first.role,
    )
