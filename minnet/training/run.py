"""What training returns, and what a callback sees."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minnet.data import Dataset
from minnet.engine import Times
from minnet.errors import MinnetError
from minnet.memory import format_size
from minnet.model.model import Model
from minnet.notices import counted
from minnet.optim import Optimizer
from minnet.planning import Plan
from minnet.planning.summary import table
from minnet.training.baselines import compared, guess_scores
from minnet.training.hints import hints
from minnet.training.request import training_of
from minnet.training.scores import (
    Folds,
    Scores,
    describe_part,
    error_table,
    guess_table,
    missed_text,
    never_predicted,
    open_choices,
    part_name,
    parts_of,
    scaled_note,
    training_scores,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIME_NAMES = {
    "compute": "arithmetic",
    "recompute": "recomputing",
    "data": "reading data",
    "spill": "spilling",
    "workers": "adding across workers",
}


@dataclass(frozen=True)
class Memory:
    peak: int  # the high-water mark that the arena itself recorded


@dataclass(frozen=True)
class Usage:
    """What one epoch took."""

    seconds: float
    times: Times
    resident: int  # the process's bytes in memory, at its end; if it was brief, a few epochs before
    cpu: float  # cores kept busy, on average
    device: dict[str, float] = field(default_factory=dict)  # a GPU's memory, utilisation and power
    cards: tuple[dict[str, float], ...] = ()  # the same for each worker's, by rank


@dataclass(repr=False)
class Run:
    """What `train` returns. Print it for a summary."""

    model: Model  # trained
    history: dict[str, list[float]]  # an entry for each epoch: "loss", "val_loss", ...
    stop_reason: str  # why there were no more epochs
    plan: Plan  # that it followed
    memory: Memory  # its `peak` is what the arena itself recorded
    usage: list[Usage]  # seconds, times, resident, cpu and device, of each epoch run by this call
    best_epoch: int | None = None  # the one whose weights the model has; None if those are the last
    rank: int = 0  # which worker this process is
    command: str | None = None  # that repeats the run, if the shell began it
    folds: Folds | None = None  # with them, `history` and `usage` are those of one fit
    _held_out: Scores | None = None  # None if the run diverged
    # The classes that the model's epoch saw and never predicted, where the loop counted that
    _missed: Sequence[int] = ()

    @cached_property
    def scores(self) -> Scores:
        """`evaluate` of the "test" data, and in a regression of "validation" or else "training".

        With folds, "folds" has the scores of each sample by the net that did not train on it.

        The training data is scored when first asked for, so that `train` makes no extra pass.
        """
        if self._held_out is None:
            return {}
        return training_scores(self.model, self.plan) | self._held_out

    @cached_property
    def baselines(self) -> Scores:
        """To set the scores beside, on the part of the data that judges the model best.

        "guess" always answers with the commonest class or the mean. With folds of a table,
        "linear" is a linear model on the same folds.
        """
        found = {"linear": self.folds.linear} if self.folds and self.folds.linear else {}
        with suppress(MinnetError):  # the data may have gone since
            found["guess"] = guess_scores(self.model, _leading_part(self)[1])
        return found

    @property
    def optimizer(self) -> Optimizer:
        """That trained the model. Its `name` is for people."""
        return (
            self.folds.chosen.optimizer if self.folds else training_of(self.plan).recipe.optimizer
        )

    @property
    def recipe(self) -> dict[str, Any]:
        """Every option that decided the result, defaults included, as values that JSON can hold."""
        return training_of(self.plan).recipe.plain()

    @property
    def call(self) -> str:
        """The Python that repeats this run, given its net or model and its data."""
        request = training_of(self.plan)
        subject = "model" if request.start else "net"
        options = request.recipe.as_code() | {
            name: repr(value) for name, value in request.resources.that_round().items()
        }
        if self.folds:  # naming these would narrow the search
            options = {n: options[n] for n in options if n not in open_choices(self.plan)}
        keywords = ", ".join(f"{name}={code}" for name, code in options.items())
        return f"minnet.train({subject}, data, {keywords})"

    @property
    def hints(self) -> list[str]:
        """Sentences on whether the model is likely to overfit, and what might do better."""
        return hints(self.plan, self.history)

    @property
    def epochs(self) -> int:
        """How many were finished."""
        return len(self.history["loss"])

    @property
    def times(self) -> Times:
        """The seconds spent on data, compute, recompute, spill and workers, over all epochs."""
        names = [item.name for item in fields(Times)]
        return Times(*(sum(getattr(epoch.times, name) for epoch in self.usage) for name in names))

    def plot(self) -> "Figure":
        """How good the model is, its loss and scores by epoch, and where the time went."""
        from minnet.report import plot_run

        return plot_run(self)

    def report(self, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
        """Write one HTML file that works offline: scores, predictions, curves, recipe and plan.

        It shows a few of the data's images; of a table it shows rows only with `rows`.
        """
        from minnet.report import write_report

        return write_report(self, path, rows=rows)

    def _repr_html_(self) -> str:
        from minnet.report import run_html

        return run_html(self)

    def __str__(self) -> str:
        return run_summary(self)

    def __repr__(self) -> str:
        last = "".join(
            f", {name} {values[-1]:.4g}" for name, values in self.history.items() if values
        )
        peak = format_size(self.memory.peak)
        epochs = counted(self.epochs, "epoch")
        return f"<Run: {epochs}{last}, peak {peak}; {self.stop_reason}>"


@dataclass
class Epoch:
    """Given to each callback after each epoch. To end the run, call `stop` or return True."""

    number: int  # from 1
    scores: dict[str, float]  # this epoch's entries in the history
    history: dict[str, list[float]]  # the run's, so far
    model: Model  # with the weights as they are now; `model.on("numpy")` keeps a copy
    stop_reason: str | None = None  # set by `stop`

    def stop(self, reason: str = "a callback stopped it") -> None:
        """End the run after this epoch."""
        self.stop_reason = reason


def run_summary(run: Run) -> str:
    seconds = seconds_by_use(run)
    total = sum(seconds.values())
    length = counted(run.epochs, "epoch")
    lines = score_lines(run)
    if run.folds:
        return "\n".join(
            [
                *lines,
                str(run.folds),
                _memory_line(run),
                f"Time: {format_seconds(run.folds.seconds)}.",
            ]
        )
    lines.append(f"Trained for {length} with {run.optimizer.name}. Stopped: {run.stop_reason}.")
    if run.epochs:
        epochs = notable_epochs(run)
        rows = [("", *(f"epoch {epoch}" for epoch in epochs))]
        for name, values in run.history.items():
            if len(values) == run.epochs:  # a callback may have added a list of its own
                rows.append((name, *(f"{values[epoch - 1]:.4g}" for epoch in epochs)))
        lines += [f"  {line}" for line in table(rows, "<" + ">" * len(epochs))]
    if run.best_epoch is not None:
        lines.append(f"The model has the weights of epoch {run.best_epoch}, the best.")
    lines.append(_memory_line(run))
    if total:
        shares = [f"{use} {spent / total:.0%}" for use, spent in seconds.items()]
        lines.append(f"Time: {format_seconds(total)} ({', '.join(shares)}).")
    return "\n".join(lines + run.hints)


def _memory_line(run: Run) -> str:
    return (
        f"Memory: peak {format_size(run.memory.peak)}, planned {format_size(run.plan.peak)}, "
        f"budget {format_size(run.plan.budget)}."
    )


def score_lines(run: Run) -> list[str]:
    """How good the model is, on the fairest data first."""
    schema, parts = run.model.schema, parts_of(run.plan)
    known = _history_scores(run) | run.scores
    scores = {part: known[part] for part in parts if part in known}
    best = next(iter(parts))
    if best not in scores:
        return []
    lead = f"Scores on {describe_part(run.plan, best)}"
    named = {part_name(run.plan, part): found for part, found in scores.items()}
    if "rmse" in scores[best]:
        scaled = f"; the loss is{note}" if (note := scaled_note(schema)) else ""
        rows = [
            *error_table(named, schema),
            f"RMSE and MAE are in the targets' own units{scaled}.",
        ]
    else:
        missed = never_predicted(scores[best]) if best in run.scores else list(run._missed)
        rows = guess_table(named, schema) + [missed_text(schema, missed)] * bool(missed)
        if "training" in scores:
            rows.append("The training data was scored during the epoch, as the model learnt.")
    return [f"{lead}:", *(f"  {row}" for row in rows + baseline_lines(run))]


def baseline_lines(run: Run) -> list[str]:
    """The model's score beside a guess's and a linear model's, and whether it is any better."""
    part, data = _leading_part(run)
    own = (_history_scores(run) | run.scores).get(part)
    return compared(own, run.baselines, data, part) if own else []


def _leading_part(run: Run) -> tuple[str, Dataset]:
    part, source = next(iter(parts_of(run.plan).items()))
    return part, source.dataset


def _history_scores(run: Run) -> Scores:
    """What the model's epoch recorded of its guesses, on the validation data if there is any."""
    prefix, part = ("val_", "validation") if "val_loss" in run.history else ("", "training")
    moved_since = run.stop_reason.startswith("diverged") and run.best_epoch is None
    if not run.history.get(f"{prefix}accuracy") or moved_since or run.folds:
        return {}
    names = [name for name in ("accuracy", "mean_iou") if prefix + name in run.history]
    at = (run.best_epoch or run.epochs) - 1
    return {part: {name: run.history[prefix + name][at] for name in names}}


def notable_epochs(run: Run) -> list[int]:
    """The first, the best and the last, counted from 1."""
    return sorted({1, run.best_epoch or 1, run.epochs}) if run.epochs else []


def seconds_by_use(run: Run) -> dict[str, float]:
    """Where the time went in the epochs that this process ran, largest first."""
    seconds = {TIME_NAMES.get(name, name): spent for name, spent in asdict(run.times).items()}
    seconds["everything else"] = sum(epoch.seconds for epoch in run.usage) - sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return {use: spent for use, spent in ranked if spent > 0}


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
