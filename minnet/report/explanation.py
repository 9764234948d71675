"""A buffer's size as arithmetic, and the reasons for it, from its shape, type, kind and role."""

from collections.abc import Sequence
from math import prod

import numpy as np

from minnet.memory import format_size
from minnet.notices import counted
from minnet.planning import Buffer, Plan, summary
from minnet.planning.summary import FATES, TERMS
from minnet.report.legend import KINDS, MEANINGS
from minnet.shapes import shape_text

MOST_ROWS = 12
SCOPES = {
    "run": "It stays for the whole run.",
    "once": "It has no axis of samples, so neither the batch nor the chunk changes its size.",
    "batch": "It holds the whole batch, because a later pass reads it.",
    "band": "It holds one band of one image, after any earlier rows that are still needed.",
}
# What the axes count, in the buffers that hold neither samples nor a flat vector
AXES = {
    "scratch": ("thread", "value"),
    "hessian": ("weight", "weight"),
    "cholesky": ("weight", "weight"),
    "jacobian": ("sample", "output", "weight"),
}


class Text(str):
    """Text that shows as its lines at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def explain(plan: Plan, name: str) -> str:
    """The text of `plan.explain(name)`, for a buffer, a kind or a vector in the spill store."""
    lives = [buffer for buffer in plan.buffers if buffer.name == name]
    if not lives and name in list(KINDS):
        return Text("\n".join(_kind(plan, name)))
    lines = _spilled(plan, name) if name in list(plan.spilled_state) else []
    if lives or not lines:
        lines += _buffer(plan, plan.buffer(name))  # which refuses an unknown name
    if any(buffer.role != "compute" for buffer in lives):  # validation reuses names too
        lines.append(f"It is made again or read back: plan.buffers has its {len(lives)} lifetimes.")
    return Text("\n".join(lines))


def arithmetic(plan: Plan, buffer: Buffer) -> str:
    """As in "4 samples x 5 values x 4 bytes (float32) = 80 bytes"."""
    shape, nouns = buffer.shape, AXES.get(_last_word(buffer.name), ())
    if len(nouns) == len(shape):
        factors = list(map(counted, shape, nouns))
    elif buffer.scope in ("batch", "chunk", "band") or buffer.name in ("input", "targets"):
        factors = [counted(shape[0], "sample"), *_one_sample(plan, buffer)]
    else:
        factors = _lengths(shape)
    item = counted(np.dtype(buffer.dtype).itemsize, "byte")
    return f"{' x '.join([*factors, item])} ({buffer.dtype}) = {counted(_unpadded(buffer), 'byte')}"


def reasons(plan: Plan, buffer: Buffer, choices: dict[str, str]) -> str:
    """What it is, why it has that many samples, and what becomes of it under `plan.choices`."""
    phase = plan.steps[buffer.start].phase
    in_main = phase == plan.request.purpose
    of = f"the batch of {plan.batch_size:,}" if in_main else f"the data for {phase}"
    chunked = f"It holds one chunk of {of}; each chunk reuses its bytes."
    found = [_meaning(buffer.name), SCOPES.get(buffer.scope, chunked)]
    if buffer.name == "weights":
        found += summary.frozen_text(plan)
    if in_main and (fate := FATES[choices.get(buffer.name, "keep")]) != "kept":
        found.append(f"In this plan it is {fate}: {TERMS[fate]}.")
    elif buffer.role == "recompute":
        found.append("It is made again here, and not stored since it was last used.")
    ends = plan.steps[buffer.start].name, plan.steps[buffer.end - 1].name
    if steps_in_use(plan, buffer):
        found.append("Threads are at different steps at once, so it stays for all of their steps.")
    elif buffer.scope != "run" and ends != (buffer.writer, buffer.last_reader):
        found.append("A loop repeats its steps, so it stays for the whole of the loop.")
    return " ".join(filter(None, found))


def steps_in_use(plan: Plan, buffer: Buffer) -> list[int]:
    """The start and end of a chunk's use of a buffer, if threads make it last longer than that."""
    if plan.threads == 1 or buffer.scope != "chunk":
        return []
    life = range(buffer.start, buffer.end)
    start = next((at for at in life if plan.steps[at].name == buffer.writer), life[0])
    last = next((at for at in life[::-1] if plan.steps[at].name == buffer.last_reader), life[-1])
    return [start, last + 1] if 0 < last + 1 - start < len(life) else []


def map_notes(plan: Plan) -> list[str]:
    """What a map of the arena cannot show by itself."""
    threads = (
        f"Each of {plan.threads} threads takes samples of its own through the steps, at its own "
        "pace, so their buffers are all alive at once. Each is drawn pale where one sample is not "
        "using it. One thread would need only the solid parts."
    )
    overlap = any(steps_in_use(plan, buffer) for buffer in plan.buffers)
    return summary.chunks_text(plan) + summary.feature_notes(plan) + [threads] * overlap


def _buffer(plan: Plan, buffer: Buffer) -> list[str]:
    lines = [f"{buffer.name} ({buffer.kind}): {_exact(buffer.size)}"]
    lines.append(f"  {arithmetic(plan, buffer)}")
    if padding := buffer.size - _unpadded(buffer):
        alignment = plan.request.resources.backend.alignment
        lines.append(f"  + {counted(padding, 'byte')} of padding, up to a multiple of {alignment}")
    lines.append(reasons(plan, buffer, plan.choices))
    if buffer.name in ("weights", "gradients") and buffer.name not in plan.spilled_state:
        lines += _parameters(plan, with_frozen=buffer.name == "weights")
    if buffer.scope == "run":
        return [*lines, f"It lies at offset {buffer.offset:,}."]
    lines.append(f"Written by {buffer.writer}; last read by {buffer.last_reader}.")
    last = buffer.end - 1
    steps = f"steps {buffer.start} to {last}" if last > buffer.start else f"step {last}"
    return [*lines, f"Alive in {steps}, at offset {buffer.offset:,}."]


def _one_sample(plan: Plan, buffer: Buffer) -> list[str]:
    """The factors of one sample. Only a net of images has heights and widths."""
    shape = buffer.shape[1:]
    if len(plan.request.source.x_shape) < 3 or len(shape) not in (2, 3) or buffer.kind == "scratch":
        return _lengths(shape)
    height = counted(shape[0], "row") if buffer.scope == "band" else f"{shape[0]:,} high"
    return [height, f"{shape[1]:,} wide", *(counted(length, "channel") for length in shape[2:])]


def _lengths(shape: tuple[int, ...]) -> list[str]:
    return [counted(shape[0], "value")] if len(shape) == 1 else [f"{n:,}" for n in shape]


def _parameters(plan: Plan, with_frozen: bool) -> list[str]:
    """What a flat vector is made of, largest first."""
    network = plan.request.network
    frozen = {slot for site in network.sites if site.frozen for slot in site.slots.values()}
    slots = [slot for slot in network.slots if with_frozen or slot not in frozen]
    rows = [
        (
            slot.key,
            shape_text(slot.parameter.shape),
            counted(slot.size, "value"),
            format_size(slot.size * network.dtype.itemsize),
            "frozen" if slot in frozen else "" if slot.parameter.trained else "not trained",
        )
        for slot in sorted(slots, key=lambda slot: -slot.size)
    ]
    return _table(rows, "<<>><")


def _kind(plan: Plan, kind: str) -> list[str]:
    alive = [buffer for buffer in plan.alive_at(plan.peak_step) if buffer.kind == kind]
    rows = [(one.name, format_size(one.size), arithmetic(plan, one)) for one in alive]
    return [
        f"{kind}: {_exact(plan.by_kind[kind])} at the peak, step {plan.steps[plan.peak_step].name}",
        f"{KINDS[kind].meaning.capitalize()}.",
        *(_table(rows, "<><") or ["No such buffer is alive at that step."]),
        *(summary.matrices_text(plan) + summary.state_text(plan) if kind == "optimizer" else []),
    ]


def _spilled(plan: Plan, name: str) -> list[str]:
    size, dtype = plan.spilled_state[name], plan.request.network.dtype
    factors = f"{counted(size // dtype.itemsize, 'value')} x {counted(dtype.itemsize, 'byte')}"
    return [
        f"{name}: {_exact(size)}, in the spill store",
        f"  {factors} ({dtype}) = {counted(size, 'byte')}",
        f"{_meaning(name)} The update reads it into the arena a piece at a time.".strip(),
    ]


def _table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    lines = summary.table(rows[:MOST_ROWS], sides) if rows else []
    more = [f"and {len(rows) - MOST_ROWS:,} more"] * (len(rows) > MOST_ROWS)
    return [f"  {line}" for line in lines + more]


def _meaning(name: str) -> str:
    meaning = MEANINGS.get(name) or MEANINGS.get(f".{_last_word(name)}")
    return f"It is {meaning}." if meaning else ""


def _last_word(name: str) -> str:
    return name.replace(" ", ".").replace("_", ".").rpartition(".")[2]


def _unpadded(buffer: Buffer) -> int:
    return prod(buffer.shape) * np.dtype(buffer.dtype).itemsize


def _exact(size: int) -> str:
    return format_size(size) + (f" ({size:,} bytes)" if size >= 1024 else "")
