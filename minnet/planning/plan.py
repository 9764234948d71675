"""The plan that users get: what a layout means, with every buffer of a run, before any exists."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minnet.engine import KINDS
from minnet.errors import UsageError
from minnet.memory import format_size
from minnet.planning.layout import Layout
from minnet.planning.request import Request, largest_batch
from minnet.shapes import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    scope: str = "run"  # or "batch", "chunk" or "band"; or "once", if it has no axis of samples
    layer: int | str | None = None  # the position of the layer that writes it
    writer: str = ""
    last_reader: str = ""
    role: str = "compute"  # of its writer: "recompute" or "load" if it has lived before


@dataclass(frozen=True)
class PlannedStep:
    name: str
    phase: str  # "training", "update", "validation", ...
    pass_number: int
    role: str  # "compute", "recompute", "data", "spill" or "load"
    layer: int | str | None
    backward: bool


class Plan:
    """What `minnet.plan` returns: a place for every byte of a run, before any is allocated."""

    peak: int  # The size of the arena. All sizes are in bytes.
    budget: int  # That it was planned for.
    batch_size: int  # The samples behind one step.
    chunk_size: int  # Samples in flight in the pass with the widest tensors. Others may hold more.
    grain: int  # The most samples in one kernel call. A `chunk_size` below it may change rounding.
    band_rows: int | None  # The rows of an image that are read at a time; None if it is whole.
    bands: int  # Into how many bands of rows each image is cut.
    passes: int  # How many times a step loops over its chunks.
    threads: int  # What is left of that option once the run fits.
    prefetch: bool  # Whether samples are read ahead, which takes room.
    workers: int  # Each has an arena of `peak` bytes.
    # By tensor: "rebuild", "recompute" or "spill", or "keep" if it outlives its pass.
    choices: dict[str, str]
    extra_work: float  # Recomputation as a share of a step's arithmetic: 0.25 is a quarter more.
    spill_bytes: int  # The size of the spill file, or for a GPU of the spill store on the host.
    spill_traffic: int  # Bytes written and read back in each step.
    # The gradient's and the optimizer's vectors that live in the spill store, with their sizes.
    spilled_state: dict[str, int]
    outside: dict[str, int]  # Bytes allowed for what no arena holds.
    host_bytes: int  # For a GPU, the host memory beside `peak`: input buffers and the spill store.
    machine_bytes: int  # The host memory of all workers on one machine, interpreters included.

    def __init__(self, request: Request, layout: Layout, budget: int) -> None:
        self.request, self.layout, self.budget, self.peak = request, layout, budget, layout.peak
        main, workload, read = layout.main, layout.workload, layout.main.program.steps[0]
        self.batch_size, self.passes = main.program.samples, len(main.passes)
        self.chunk_size = min(one.chunk for one in main.passes)
        self.grain = max(max(one.program.grain.values()) for one in layout.schedules.values())
        self.band_rows = read.band_rows or None
        self.bands = ceil_div(read.height, read.band_rows) if read.band_rows else 1
        self.threads, self.prefetch = layout.threads, layout.prefetch
        self.workers = request.resources.workers
        kept = {buffer.tensor.name: "keep" for buffer in main.buffers if buffer.whole_batch}
        self.choices = {**kept, **main.policy.choices, **workload.resources.force}
        self.extra_work = main.extra_work
        self.spill_bytes = layout.spill_bytes
        self.spill_traffic = main.spill_traffic + workload.stored_traffic
        self.spilled_state = {name: vector.nbytes for name, vector in workload.stored.items()}
        self.outside, self.host_bytes = layout.outside(), layout.host_bytes
        self.machine_bytes = self.workers * layout.process_bytes()

    @property
    def minimum(self) -> int:
        """The smallest budget that works with these options."""
        return self.request.layouts.minimum

    @cached_property
    def largest_batch(self) -> int | None:
        """That this budget holds; None if it holds any."""
        return largest_batch(self.request, self.budget)

    def alternatives(self) -> Iterator["Plan"]:
        """The plan for every budget, from the largest peak down to `minimum`."""
        return (Plan(self.request, layout, layout.peak) for layout in self.request.layouts)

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
        layout, buffers, begin = self.layout, [], 0
        running = sum(step.phase not in layout.workload.afterwards for step in self.steps)
        for t, at in layout.residents.items():
            end = running if t in layout.held else len(self.steps)
            buffers.append(Buffer(t.name, t.kind, at.start, len(at), 0, end, t.shape, t.dtype.name))
        for phase, schedule in layout.schedules.items():
            for one in sorted(schedule.buffers, key=lambda one: one.start):
                tensor, writer = one.tensor, one.first.step
                scope = "batch" if one.whole_batch else "chunk" if tensor.per_sample else "once"
                buffer = Buffer(
                    name=tensor.name,
                    kind=tensor.kind,
                    offset=layout.floor_of(phase) + one.offset,
                    size=one.size,
                    start=begin + one.start,
                    end=begin + one.end,
                    shape=one.shape,
                    dtype=tensor.dtype.name,
                    scope="band" if one.window else scope,
                    layer=writer.layer,
                    writer=writer.name,
                    last_reader=one.last.step.name,
                    role=one.first.role,
                )
                buffers.append(buffer)
            begin += len(list(schedule.entries()))
        return buffers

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

    @cached_property
    def live(self) -> list[int]:
        """The bytes alive at each step."""
        change = [0] * (len(self.steps) + 1)
        for buffer in self.buffers:
            change[buffer.start] += buffer.size
            change[buffer.end] -= buffer.size
        return list(accumulate(change[:-1]))

    @property
    def live_peak(self) -> int:
        """The most bytes alive at once. The rest of `peak` is gaps."""
        return max(self.live)

    @property
    def peak_step(self) -> int:
        """The first of the fullest steps."""
        return self.live.index(self.live_peak)

    @property
    def by_kind(self) -> dict[str, int]:
        """The bytes alive at the fullest step, by kind: weights, gradients, activations, ..."""
        alive = self.alive_at(self.peak_step)
        return {kind: sum(one.size for one in alive if one.kind == kind) for kind in KINDS}

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        names = [*Plan.__annotations__, "minimum", "largest_batch", "live_peak", "by_kind"]
        return {name: getattr(self, name) for name in names} | {
            "backend": self.layout.workload.xp.name,
            "buffers": [asdict(buffer) | {"shape": list(buffer.shape)} for buffer in self.buffers],
            "steps": [asdict(step) for step in self.steps],
        }

    def explain(self, name: str) -> str:
        """A buffer's size as arithmetic, with the reasons. A kind, like "optimizer", works too."""
        from minnet.report import explain

        return explain(self, name)

    def plot(self) -> "Figure":
        """The arena map, above the live bytes by kind."""
        from minnet.report import plot_plan

        return plot_plan(self)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML file that works offline."""
        from minnet.report import write_report

        return write_report(self, path)

    def _repr_html_(self) -> str:
        from minnet.report import plan_html

        return plan_html(self)

    def __str__(self) -> str:
        from minnet.planning.summary import summary

        return summary(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.request.purpose}: peak {format_size(self.peak)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Steps hold functions that do not pickle, so a copy is planned afresh."""
        return _unpickle, (replace(self.request), max(self.budget, self.peak))


def _unpickle(request: Request, budget: int) -> Plan:
    """Stored pickles name this function, so it must stay here under this name."""
    return Plan(request, request.layouts.nearest(budget), budget)
