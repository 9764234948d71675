"""A plan as text."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from minnet.advice import joined, phrase
from minnet.layers.sequential import Branching
from minnet.memory import format_size
from minnet.nets.sites import Site
from minnet.notices import counted, long_work, some
from minnet.planning.plan import Buffer, Plan
from minnet.shapes import ceil_div, shape_text

Fate = Literal["kept", "rebuilt", "recomputed", "spilled"]
FATES: dict[str, Fate] = {
    "keep": "kept",
    "rebuild": "rebuilt",
    "recompute": "recomputed",
    "spill": "spilled",
}
TERMS = {
    "chunk": "the samples in flight at once",
    "band": "a few rows of one image, which each layer makes from the rows around them",
    "pass": "one loop over the chunks; batch norm ends one, as it needs the whole batch",
    "kept": "held for the whole batch until a later pass has read it",
    "rebuilt": "dropped on the way forward, then made once more for backward",
    "recomputed": "never stored: backward, or each pass that needs it, makes it again",
    "spilled": "moved out of the arena (to disk, or from a GPU to the host) and read back",
}
NESTING = "| "  # before a layer's number, for each branch that it lies within
ENDINGS = {  # of buffers' names
    "dnormal": "the gradient of a batch norm's output, once back through the ReLU fused into it",
    "dlinear": "the gradient of a layer's output, once back through the ReLU fused into it",
    "dx": "one layer's share of the gradient of an input that another branch reads too",
    "dother": "a join's share of the gradient of its second input, which another branch reads too",
    "dsum": "the gradient of an output where the net branches: the sum of the branches' shares",
    "filters": "a convolution's weights, rearranged for its kernel",
    "dfilters": "the gradient of a convolution's weights, as its kernel arranges them",
}


@dataclass(frozen=True)
class LayerRow:
    """A line of the plan's table."""

    index: int | str  # its position
    layer: str
    output: str  # one sample's shape
    weights: int
    buffer: str | None  # the name of its output, if that has bytes of its own
    samples: int  # in that buffer
    size: int
    notes: str
    depth: int = 0  # how many blocks and branches it lies within
    branch: str = ""  # the position of the branch that begins with it
    block: str = ""  # the heading of the block that begins with it


@long_work("planning")
def summary(plan: Plan) -> str:
    xp = plan.layout.workload.xp
    lines = [
        f"Plan for {plan.request.purpose} on {xp.name}: peak {format_size(plan.peak)} "
        f"({plan.peak:,} bytes), budget {format_size(plan.budget)}, "
        f"minimum {minimum_text(plan.minimum, plan.peak)}",
        _shape_of_a_step(plan),
        *chunks_text(plan),
        *bands_text(plan),
        "",
        *_layer_table(plan),
        "",
        *at_the_peak(plan),
    ]
    if gaps := plan.peak - plan.live_peak:
        lines.append(_kind_line("gaps", gaps, "between buffers, and not in use at this step"))
    lines += ["", *frozen_text(plan), *matrices_text(plan), *state_text(plan), _extra_work(plan)]
    if plan.host_bytes:
        lines.append(
            f"On the device {format_size(plan.peak)}; on the host {format_size(plan.host_bytes)}."
        )
    if plan.workers > 1:
        lines.append(
            f"{plan.workers} workers, each with this peak and its share of the batch: "
            f"{format_size(plan.machine_bytes)} on one machine, interpreters included."
        )
        lines += _shared_state(plan)
    return joined("\n", [*lines, _outside(plan), "", *_terms(plan)])


def feature_notes(plan: Plan) -> list[str]:
    """What a map of the arena cannot show by itself."""
    return [*bands_text(plan), *frozen_text(plan), *matrices_text(plan), *state_text(plan)]


def chunks_text(plan: Plan) -> list[str]:
    most = max(one.chunk for one in plan.layout.main.passes)
    if most == plan.chunk_size:
        return []
    return [
        f"Chunks differ by pass: {plan.chunk_size:,} where the tensors are largest, "
        f"and up to {most:,} elsewhere."
    ]


def bands_text(plan: Plan) -> list[str]:
    """A sentence for each program that takes its images in bands, or at their own sizes."""
    lines = []
    for name, schedule in plan.layout.schedules.items():
        read = schedule.program.steps[0]
        mixed = name in plan.layout.workload.own_sizes
        if read.band_rows or mixed:
            size = shape_text(read.outputs[0].shape[:2])
            image = f"its images one at a time. The {size} one needs most, and goes"
            bands = ceil_div(read.height, read.band_rows or 1)
            how = f"in {bands:,} bands of {read.band_rows:,} rows" if read.band_rows else "whole"
            lines.append(
                f"{name.capitalize()} takes {image if mixed else f'each {size} image'} {how}."
            )
    return lines


def at_the_peak(plan: Plan) -> list[str]:
    """What holds the memory, by kind, with the largest buffers of each."""
    step, alive = plan.steps[plan.peak_step], plan.alive_at(plan.peak_step)
    lines = [f"At the peak ({step.phase}, step {step.name}):"]
    for kind, size in sorted(plan.by_kind.items(), key=lambda item: -item[1]):
        buffers = [f"{b.name} {format_size(b.size)}" for b in alive if b.kind == kind]
        if buffers:
            lines.append(_kind_line(kind, size, some(buffers, 2)))
    return lines


def layer_rows(plan: Plan) -> list[LayerRow]:
    main: dict[str, Buffer] = {}  # the largest of each name, in the main program
    for buffer in sorted(plan.buffers, key=lambda buffer: buffer.size):
        if plan.steps[buffer.start].phase == plan.request.purpose:
            main[buffer.name] = buffer
    fates: dict[str, list[str]] = {}  # by layer
    for tensor, choice in sorted(plan.choices.items(), reverse=True):
        name, _, ending = tensor.rpartition(".")
        fates.setdefault(name, []).append(f".{ending} {FATES[choice]}")
    rows, begun = [], {""}
    hosts = plan.layout.workload.hosts
    for site in plan.layout.workload.network.sites:
        output = main.get(f"{site.name}.out")
        branch = str(site.position).rpartition(".")[0]
        notes = _what_it_joins(site)
        if output is None:
            notes.append(_why_no_buffer(site, hosts.get(site.index), branch))
        elif output.scope == "band" and len(output.shape) == 4:
            notes.append(f"{output.shape[1]:,} of {counted(site.output_shape[0], 'row')}")
        if output and output.shape[2:] != site.output_shape[1:]:
            notes = ["done after the pooling"]
        notes += ["frozen"] * (site.frozen and plan.request.purpose == "training")
        notes += fates.get(site.name, [])
        row = LayerRow(
            index=site.position,
            layer=type(site.layer).__name__,
            output=shape_text(site.output_shape),
            weights=sum(slot.size for slot in site.slots.values() if slot.parameter.trained),
            buffer=output.name if output else None,
            samples=output.shape[0] if output else 0,
            size=output.size if output else 0,
            notes=", ".join(notes),
            depth=sum(part.isdigit() for part in branch.split(".")),
            branch="" if branch in begun or branch.isdigit() else branch,
        )
        begun.add(branch)
        rows.append(row)
    return _in_blocks(rows)


def _in_blocks(rows: list[LayerRow]) -> list[LayerRow]:
    """A `Sequential` in the net is a block. Of like blocks in a row, the first stands for all."""
    shown = []
    parts = [list(part) for _, part in groupby(rows, lambda row: str(row.index).split(".")[0])]
    for _, (first, *others) in groupby(parts, _likeness):
        if block := re.match(r"(\d+)\.\d", str(first[0].index)):
            number, more = int(block[1]), len(others)
            rest = f"{number + 1} to {number + more}" if more > 1 else number + 1
            heading = f"block {number}" + f", and likewise {rest}" * bool(more)
            first, others = [replace(first[0], block=heading), *first[1:]], []
        shown += [row for part in (first, *others) for row in part]
    return shown


def _likeness(rows: list[LayerRow]) -> list[LayerRow]:
    """All that they say but the outermost part of their positions."""
    return [replace(r, index=str(r.index).partition(".")[2], buffer="", branch="") for r in rows]


def minimum_text(minimum: int, peak: int) -> str:
    """Rounded up, so that it works as a budget; or with its bytes, lest it seem above the peak."""
    rounded = format_size(minimum, up=True)
    misleading = format_size(minimum) == format_size(peak) != rounded
    return f"{format_size(minimum)} ({minimum:,} bytes)" if misleading else rounded


def table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Columns padded to one width. `sides` has "<" or ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def short_name(name: str) -> str:
    """A buffer's name without its branch: "...4.conv2d.out" for "6.body.7.body.4.conv2d.out"."""
    return re.sub(r"^(?:\d+\.(?:body\.|shortcut\.)?)+(?=\d+\.)", "...", name)


def _what_it_joins(site: Site) -> list[str]:
    if not isinstance(site.layer, Branching):
        return []
    names = (name if items else "input" for name, items in site.layer.branches.items())
    return ["joins " + " and ".join(names)]


def _why_no_buffer(site: Site, host: Site | None, branch: str) -> str:
    if host is None:
        return "made a few tokens at a time" if site.layer.tied else "a view of the same bytes"
    own, _, number = str(host.position).rpartition(".")
    layer = f"layer {number if own == branch else host.position}"
    if host.index > site.index:
        return f"done by {layer}"
    return f"folded into {layer}'s weights" if site.slots else f"fused into {layer}"


def _kind_line(kind: str, size: int, detail: str) -> str:
    return f"  {kind:<12}{format_size(size):>10}   {detail}"


def _shape_of_a_step(plan: Plan) -> str:
    each = " for each worker," if plan.workers > 1 else ""
    text = (
        f"Batch {plan.batch_size:,}{each} in chunks of {plan.chunk_size:,}, "
        f"{counted(plan.passes, 'pass')} a step, {counted(plan.threads, 'thread')}"
        f"{', prefetching' if plan.prefetch else ''}."
    )
    if plan.request.batch_size is None:
        return text
    if plan.largest_batch is not None:
        return f"{text} This budget holds a batch of {plan.largest_batch:,}."
    if plan.passes > 1:  # with more data, there would be a limit
        return f"{text} This budget could hold all the data as one batch."
    return f"{text} This budget holds any batch."


def _layer_table(plan: Plan) -> list[str]:
    rows = [("", "layer", "output", "weights", "buffer", "samples", "size", "notes")]
    layers = layer_rows(plan)
    for row in layers:
        weights = f"{row.weights:,}" if row.weights else ""
        held = ("", "", "")
        if row.buffer:
            held = (short_name(row.buffer), f"{row.samples:,}", format_size(row.size))
        number = NESTING * row.depth + str(row.index).rpartition(".")[2]
        rows.append((number, row.layer, row.output, weights, *held, row.notes))
    rows.append(("", "total", "", f"{plan.layout.workload.network.weight_count:,}", "", "", "", ""))
    if not any(row.notes for row in layers):
        rows[0] = (*rows[0][:-1], "")
    nested = any(row.depth for row in layers)
    heading, *body, total = table(rows, ("<" if nested else ">") + "<<><>><")
    lines = [heading]
    for row, line in zip(layers, body, strict=True):
        lines += [f"{row.block}:"] * bool(row.block)
        lines += [f"{NESTING * row.depth}in {row.branch}:"] * bool(row.branch) + [line]
    return [*lines, total]


def frozen_text(plan: Plan) -> list[str]:
    network, workload = plan.layout.workload.network, plan.layout.workload
    if not network.frozen or plan.request.purpose != "training":
        return []
    count = network.weight_count - network.trained
    vectors = (workload.residents | workload.stored).values()
    state = sum(one.kind == "optimizer" and one.size == network.trained for one in vectors)
    saved = (network.frozen + state * count) * network.dtype.itemsize
    line = (
        f"Frozen: {count:,} of {counted(network.weight_count, 'weight')}, which saves "
        f"{format_size(saved)} of gradients and optimizer state."
    )
    first = next(site for site in network.sites if site.slots and not site.frozen)
    if any(site.frozen for site in network.sites[: first.index]):
        line += f" Backward stops at layer {first.position}."
    return [line]


def matrices_text(plan: Plan) -> list[str]:
    if "hessian" not in plan.layout.workload.residents:
        return []
    jacobian, hessian = plan.buffer("jacobian"), plan.buffer("hessian")
    samples, targets, weights = jacobian.shape
    return [
        f"LM's jacobian J is {samples * targets:,} x {weights:,}, a row for each target in a chunk "
        f"and a column for each weight: {format_size(jacobian.size)}.",
        f"LM's hessian J'J is {weights:,} x {weights:,}, whatever the data: "
        f"{format_size(hessian.size)}. Twice the weights take four times that.",
    ]


def _shared_state(plan: Plan) -> list[str]:
    workload = plan.layout.workload
    state = [t for t in (workload.residents | workload.stored).values() if t.kind == "optimizer"]
    if not state or state[0].size >= workload.trained:
        return []
    own, whole = (
        len(state) * n * state[0].dtype.itemsize for n in (state[0].size, workload.trained)
    )
    return [
        f"Each keeps its slice of the optimizer's state: {format_size(own)}, where one process "
        f"would keep {format_size(whole)}."
    ]


def state_text(plan: Plan) -> list[str]:
    """Which of the long vectors are outside the arena."""
    if not (state := plan.spilled_state):
        return []
    vectors = ", ".join(f"{name} {format_size(size)}" for name, size in state.items())
    return [f"In the spill store for the whole run: {vectors}."]


def _extra_work(plan: Plan) -> str:
    costs = []
    if plan.extra_work:
        share = f"{plan.extra_work:.0%}" if plan.extra_work >= 0.01 else "under 1%"
        costs.append(f"{share} more arithmetic, to recompute")
    if plan.spill_bytes:
        traffic, store = format_size(plan.spill_traffic), format_size(plan.spill_bytes)
        costs.append(f"{traffic} moved for each batch, through a spill store of {store}")
    return f"Extra work: {'; '.join(costs) or 'none'}."


def _outside(plan: Plan) -> str:
    sizes = plan.outside
    names = sorted(sizes, key=lambda name: -sizes[name])
    most = " and ".join(f"{name} ({format_size(sizes[name])})" for name in names[:2])
    return f"Allowed outside the arena: {format_size(sum(sizes.values()))}, led by {most}."


def _terms(plan: Plan) -> list[str]:
    used = {"chunk", *(FATES[choice] for choice in plan.choices.values())}
    used |= {"band"} if plan.band_rows else set()
    used |= {"pass"} if plan.passes > 1 else set()
    lines = [f"{term}: {meaning}." for term, meaning in TERMS.items() if term in used]
    endings = {name.rpartition(".")[2] for name in plan.choices}
    lines += [f".{ending}: {meaning}." for ending, meaning in ENDINGS.items() if ending in endings]
    if nested := next((str(row.index) for row in layer_rows(plan) if row.branch), None):
        branch, _, number = nested.rpartition(".")
        lines.append(
            f"in {branch}: a branch, whose layer {number} has the position {nested}. "
            'A buffer\'s "..." stands for its branch.'
        )
    largest = plan.alive_at(plan.peak_step)[0].name
    how = phrase(f'plan.explain("{largest}")', f"minnet plan ... --explain {shlex.quote(largest)}")
    return [*lines, how + " gives a size as arithmetic."]
