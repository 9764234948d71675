"""A run in Matplotlib: its curves, predicted against true, confusions, scores by class."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from minnet.model.model import Model
from minnet.report.collect import curve_labels
from minnet.report.figures import new_figure, plain
from minnet.report.legend import CURVES, INK, KINDS, MUTED, RULE, TRAINING, VALIDATION
from minnet.report.quality import CLASSES_IN_ORDER, data_quality, run_quality
from minnet.report.record import Confusion, Quality, TargetScore
from minnet.training.run import Run, format_seconds, seconds_by_use
from minnet.training.scores import number_text, scaled_note, shortened

WIDTH, CURVES_HEIGHT = 12, 3.4  # inches
TARGETS_ACROSS = 3
LONGEST_NAME, LONGEST_LINE = 22, 135  # letters
SHADES = LinearSegmentedColormap.from_list("share", ["#ffffff", TRAINING])


def plot_run(run: Run) -> Figure:
    """The figure of `run.plot()`."""
    scores = [name for name in CURVES if {name, f"val_{name}"} & set(run.history)]
    quality = run_quality(run)
    heights = (_height(quality), CURVES_HEIGHT)
    figure = new_figure(WIDTH, sum(heights))
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
    *curves, time = below.subplots(1, len(scores) + 1)
    for axes, score in zip(curves, scores, strict=True):
        _draw_curves(axes, run, score)
    seconds = seconds_by_use(run)
    bars = time.barh(list(seconds), list(seconds.values()), color=TRAINING, height=0.6)
    time.bar_label(bars, [format_seconds(spent) for spent in seconds.values()], padding=4)
    time.set_title("Where the time went", loc="left")
    time.set_xlabel("seconds")
    time.margins(x=0.4)
    time.invert_yaxis()
    plain(time)
    _draw_quality(above, quality)
    return figure


def plot_scores(
    model: Model, data: Any, scores: dict[str, Any] | None = None, **resources: Any
) -> Figure:
    """The pictures that head `run.plot()`, for any data. `scores` spare a second `evaluate`."""
    quality = data_quality(model, data, scores, resources)
    figure = new_figure(WIDTH, _height(quality))
    _draw_quality(figure.add_subfigure(figure.add_gridspec()[0]), quality)
    return figure


def _draw_curves(axes: Axes, run: Run, score: str) -> None:
    epochs, marker, labels = range(1, run.epochs + 1), "o" * (run.epochs <= 30), curve_labels(run)
    lines = {score: ("training", "-", TRAINING), f"val_{score}": ("validation", "--", VALIDATION)}
    finite: list[float] = []
    for key, (part, dashes, color) in lines.items():
        if values := run.history.get(key):
            axes.plot(epochs, values, marker + dashes, c=color, ms=4, label=labels.get(key, part))
            finite += filter(math.isfinite, values)
    if run.best_epoch:
        axes.axvline(run.best_epoch, color=MUTED, linestyle=":", label="best epoch")
    if score == "loss" and finite and 0 < 30 * min(finite) < max(finite):
        axes.set_yscale("log")
    axes.set_title(CURVES[score] + scaled_note(run.model.schema) * (score == "loss"), loc="left")
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(axis="y", color=RULE)
    if axes.lines:
        axes.legend(frameon=False)
    plain(axes)


def _height(quality: Quality) -> float:
    """In inches."""
    if quality.targets:
        return 0.8 + 3.6 * math.ceil(len(quality.targets) / TARGETS_ACROSS)
    return 3.2 + 0.2 * min(len(quality.classes), CLASSES_IN_ORDER) if quality.classes else 0.6


def _draw_quality(figure: SubFigure, quality: Quality) -> None:
    note = shortened(
        " ".join([quality.note, *quality.baselines, quality.warning]), 4 * LONGEST_LINE
    )
    lines = [quality.headline, *textwrap.wrap(note, LONGEST_LINE)]
    title = "\n".join(line.strip() for line in lines if line)
    figure.suptitle(title, x=0.01, ha="left", size=11, parse_math=False)
    if targets := quality.targets:
        across = min(len(targets), TARGETS_ACROSS)
        for number, target in enumerate(targets, start=1):
            axes = figure.add_subplot(math.ceil(len(targets) / across), across, number)
            _draw_points(axes, target)
        if quality.selection:
            figure.supxlabel(quality.selection, size=9, color=MUTED)
    elif quality.confusion:
        left, right = figure.subplots(1, 2, width_ratios=(2, 3))
        _draw_classes(left, quality)
        _draw_confusion(right, quality.confusion, quality.unit)
    elif quality.classes:
        _draw_classes(figure.add_subplot(), quality)


def _draw_points(axes: Axes, target: TargetScore) -> None:
    axes.scatter(target.true, target.predicted, s=14, color=TRAINING, alpha=0.55, linewidths=0)
    limits = [*axes.get_xlim(), *axes.get_ylim()]
    ends = (min(limits), max(limits))
    axes.plot(ends, ends, "--", color=MUTED, linewidth=1)
    axes.set(xlim=ends, ylim=ends, xlabel="true", ylabel="predicted", aspect="equal")
    axes.locator_params(nbins=5)
    rmse, r2 = (math.nan if value is None else value for value in (target.rmse, target.r2))
    title = f"{_name(target.name)}\nRMSE {number_text(rmse)}, R² {r2:.3f}"
    axes.set_title(title, loc="left", parse_math=False)
    plain(axes)


def _draw_classes(axes: Axes, quality: Quality) -> None:
    shown = quality.classes[:CLASSES_IN_ORDER]
    rows = np.arange(len(shown))
    bars = {
        "recall": ([one.recall for one in shown], TRAINING),
        "precision": ([one.precision for one in shown], KINDS["optimizer"].color),
        "IoU": ([one.iou for one in shown], KINDS["activations"].color),
    }
    for place, (label, (shares, color)) in enumerate(bars.items()):
        widths = [share or 0 for share in shares]
        axes.barh(rows + 0.27 * (place - 1), widths, 0.27, color=color, label=label)
    for row, one in enumerate(shown):
        if one.weak:
            flag = "never predicted" if one.never_predicted else "seldom right"
            axes.text(0.99, row, flag, ha="right", va="center", color=VALIDATION, weight="bold")
        elif one.recall is None:
            axes.text(0.01, row, "not in the data", va="center", color=MUTED)
    axes.set_yticks(rows, [_name(one.name) for one in shown], parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5), axisbelow=True)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color=RULE)
    axes.set_title(f"Scores by {quality.noun}\n{quality.selection}".strip(), loc="left", size=11)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=3, frameon=False)
    plain(axes)


def _draw_confusion(axes: Axes, confusion: Confusion, unit: str) -> None:
    counts, names = np.array(confusion.counts), [_name(name) for name in confusion.names]
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.imshow(shares, cmap=SHADES, vmin=0, vmax=1, aspect="auto")
    as_counts = counts.max() < 1000
    for row, column in np.argwhere(counts if as_counts else shares >= 0.005):
        share = shares[row, column]
        text = str(counts[row, column]) if as_counts else f"{100 * share:.0f}"
        ink = "w" if share > 0.6 else INK
        axes.text(column, row, text, ha="center", va="center", size=8, color=ink, in_layout=False)
    places = range(len(names))
    for place in places:  # the right answers
        axes.add_patch(Rectangle((place - 0.5, place - 0.5), 1, 1, fill=False, edgecolor=INK))
    axes.set_xticks(places, names, parse_math=False)
    if max(map(len, names)) > 3:
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    cells = unit if as_counts else f"% of each true class's {unit}"
    axes.set_title(f"Confusion matrix, in {cells}\n{confusion.note}".strip(), loc="left", size=11)


def _name(text: str) -> str:
    return shortened(text, LONGEST_NAME)
