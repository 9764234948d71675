"""Memory in Matplotlib. No figure is registered with pyplot, or changes Matplotlib's settings."""

import io
import re
import textwrap
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from minnet.memory import Arena, format_size
from minnet.planning import Plan
from minnet.planning.summary import short_name
from minnet.report.collect import step_records
from minnet.report.explanation import map_notes, steps_in_use
from minnet.report.legend import INK, KINDS, MUTED, RULE

LETTER = 0.0078  # the width of a small label's letter, as a share of a plot's width
LINE = 0.04  # its height, as a share of the map's
NOTE_LETTERS = 130  # in a line under the map
NEAR = 1.5  # a budget is drawn if it is within this many times the peak


class NotebookFigure(Figure):
    """Shows in a notebook even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def plot_plan(plan: Plan) -> Figure:
    """The figure of `plan.plot()`."""
    figure = new_figure(10, 7.2)
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    top = 1.08 * (plan.budget if plan.budget <= NEAR * plan.peak else plan.peak)
    for axes in (above, below):
        axes.set(xlim=(0, len(plan.steps)), ylim=(0, top))
        _in_bytes(axes.yaxis, top)
        plain(axes)
    _draw_map(above, plan, top)
    _draw_live(below, plan, top)
    present = {buffer.kind for buffer in plan.buffers}
    keys = [Patch(color=kind.color, label=name) for name, kind in KINDS.items() if name in present]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _draw_map(axes: Axes, plan: Plan, top: float) -> None:
    steps = len(plan.steps)
    boxes = [Rectangle((b.start, b.offset), b.end - b.start, b.size) for b in plan.buffers]
    colors = [KINDS[buffer.kind].color for buffer in plan.buffers]
    edges = [0.6 * (b.size > top / 100 and b.end - b.start > steps / 150) for b in plan.buffers]
    axes.add_collection(PatchCollection(boxes, facecolors=colors, edgecolors="w", linewidths=edges))
    idle = []
    for buffer in plan.buffers:
        start, end = steps_in_use(plan, buffer) or (buffer.start, buffer.end)
        spans = (buffer.start, start), (end, buffer.end)
        idle += [Rectangle((a, buffer.offset), b - a, buffer.size) for a, b in spans if a < b]
        if name := _fitted(buffer.name, (end - start) / steps, buffer.size / top):
            x, y = (start + end) / 2, buffer.offset + buffer.size / 2
            _label(axes, x, y, name, KINDS[buffer.kind].ink)
    axes.add_collection(PatchCollection(idle, facecolors="w", alpha=0.75, linewidths=0))
    start = 0
    for stage, members in groupby(step.stage for step in step_records(plan)):
        length = len(list(members))
        if start:
            axes.axvline(start, color=MUTED, linewidth=0.7, linestyle=":")
        if length / steps > _width(stage):
            _label(axes, start + length / 2, 0.97 * top, stage, MUTED)
        start += length
    axes.set_title(f"The arena: {format_size(plan.peak)} for {plan.request.purpose}", loc="left")
    axes.set_ylabel("address")
    lines = [line for note in map_notes(plan) for line in textwrap.wrap(note, NOTE_LETTERS)]
    axes.set_xlabel("\n".join(lines), loc="left", size=9, color=MUTED, multialignment="left")


def _draw_live(axes: Axes, plan: Plan, top: float) -> None:
    edges = np.arange(len(plan.steps) + 1)
    floor = np.zeros(len(plan.steps))
    for name, kind in KINDS.items():
        ceiling = floor.copy()
        for buffer in plan.buffers:
            if buffer.kind == name:
                start, end = steps_in_use(plan, buffer) or (buffer.start, buffer.end)
                ceiling[start:end] += buffer.size
        axes.stairs(ceiling, edges, baseline=floor, fill=True, color=kind.color, label=name)
        floor = ceiling
    held = KINDS["activations"].color  # for threads that are at other steps
    axes.stairs(plan.live, edges, baseline=floor, fill=True, color=held, alpha=0.25)
    if plan.budget <= top:
        axes.axhline(plan.budget, color=INK, linestyle="--", linewidth=1)
    axes.plot(plan.peak_step + 0.5, plan.live_peak, "o", color=INK, markeredgecolor="w")
    fullest = f"{format_size(plan.live_peak)} at {plan.steps[plan.peak_step].name}"
    axes.set_title(f"Live bytes: at most {fullest}", loc="left", parse_math=False)
    line = "dashed" if plan.budget <= top else "off the scale"
    axes.set_title(f"budget {format_size(plan.budget)} ({line})", loc="right", size=9, color=MUTED)
    axes.set(xlabel="step", ylabel="alive")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_arena(arena: Arena) -> Figure:
    """The figure of `arena.plot()`."""
    figure, end = new_figure(10, 2.2), max(arena.capacity, 1)
    axes = figure.subplots()
    for gap in arena.gaps:
        axes.barh(0, len(gap), 1, gap.start, color="w", edgecolor=RULE, hatch="//")
        _label_stretch(axes, gap.start, len(gap), end, "free", INK)
    for block in arena.blocks:
        kind = KINDS.get(block.kind, KINDS["optimizer"])
        axes.barh(0, block.size, 1, block.offset, color=kind.color, edgecolor="w")
        _label_stretch(axes, block.offset, block.size, end, block.name, kind.ink)
    axes.axvline(arena.peak, color=INK, linestyle="--", linewidth=1, clip_on=False)
    state = f"{format_size(arena.used)} used, largest gap {format_size(arena.largest_gap)}"
    title = f"Arena of {format_size(arena.capacity)}: {'released' if arena.released else state}"
    axes.set_title(title, loc="left")
    axes.set_title(f"peak {format_size(arena.peak)} (dashed)", loc="right", size=9, color=MUTED)
    axes.set(xlim=(0, end), ylim=(-0.6, 0.6), yticks=[], xlabel="address")
    _in_bytes(axes.xaxis, end)
    plain(axes)
    axes.spines["left"].set_visible(False)
    return figure


def _label_stretch(axes: Axes, offset: int, size: int, end: int, name: str, ink: str) -> None:
    name = name if len(name) <= 20 else name[:19] + "…"
    if size / end > _width(max(name, format_size(size), key=len)):
        _label(axes, offset + size / 2, 0, f"{name}\n{format_size(size)}".strip(), ink)
    elif size / end > 2 * LETTER:
        _label(axes, offset + size / 2, 0, name, ink, rotation=90)


def new_figure(width: float, height: float) -> Figure:
    figure = NotebookFigure(figsize=(width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def _label(axes: Axes, x: float, y: float, text: str, ink: str, rotation: float = 0) -> None:
    """Dollar signs in a user's name are not mathematics."""
    label = axes.text(x, y, text, color=ink, size=8.5, rotation=rotation, parse_math=False)
    label.set(ha="center", va="center", usetex=False, in_layout=False)


def _fitted(name: str, width: float, height: float) -> str:
    """A buffer's name on as few lines as fit that share of the map, or "" if it cannot fit."""
    short = short_name(name)
    for lines in ([name], [short], re.split(r" |(?=\.\w+$)", short)):
        if len(lines) * LINE < height and max(map(_width, lines)) < width:
            return "\n".join(lines)
    return ""


def _width(text: str) -> float:
    return LETTER * (len(text) + 1)


def _in_bytes(axis: Axis, top: float) -> None:
    """Ticks at a power of two."""
    axis.set_major_locator(MultipleLocator(2 ** max(0, int(top / 3).bit_length() - 1)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_size(int(value))))


def plain(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
