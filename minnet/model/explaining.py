"""How far a model's values may be off, and which columns it depends on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array
from minnet.data import Dataset, Schema, Source
from minnet.errors import UsageError
from minnet.model.description import Description
from minnet.notices import counted
from minnet.optim.settings import number

MOST_ERRORS, MOST_STORED = 2000, 20_000  # that a model keeps: for each target, and over them all
SHUFFLED_ROWS = 2000  # for each column: some of a long table's, or a short table's several times
MOST_COLUMNS, MOST_SCORES = 200, 10_000  # for `importance_is_quick`: columns, and times the outputs


def is_table(data: Dataset | Schema) -> bool:
    """Whether a sample is a row of numbers, with one class or a row of values to predict."""
    target_axes = 1 if data.classes is None else 0
    return len(data.input_shape) == 1 and len(data.target_shape or ()) == target_axes


def gives_intervals(model: Description) -> bool:
    """Whether it predicts a row of quantities for each sample."""
    schema = model.schema
    return schema.classes is None and not model.loss.yes_no and len(schema.target_shape) == 1


class Errors:
    """Gathers the errors of evenly spaced ones among `samples` held-out samples, for intervals."""

    def __init__(self, schema: Schema, samples: int) -> None:
        most = min(MOST_ERRORS, max(100, MOST_STORED // schema.outputs))
        self.step, self.scale, self.seen = -(-samples // most), schema.targets.scale, 0
        self.found: list[Array] = []

    def add(self, start: int, out: Array, targets: Array) -> None:
        kept = slice(-self.seen % self.step, None, self.step)
        self.found.append(np.abs((out[kept] - targets[kept]) / self.scale))
        self.seen += len(out)

    def result(self) -> Array:
        """Their sizes in the user's units, (errors, targets), sorted for each target."""
        errors = np.concatenate(self.found)
        return np.sort(errors[np.isfinite(errors).all(axis=1)], axis=0)


def half_width(model: Description, level: float) -> Array:
    """For each target, the error that a new sample stays within, with a probability of `level`.

    A new error is equally likely to take any rank among n held-out ones, so the bound is the
    one of rank (n + 1) * level. This is conformal prediction (Lei and others, JASA 113, 2018).
    """
    level, errors = number("level", level, positive=True, below=1), model.held_out_errors
    if not gives_intervals(model):
        instead = "" if model.schema.classes is None else " For classes, use predict_proba."
        raise UsageError("intervals are for a model that predicts values for a sample." + instead)
    if errors is None:
        raise UsageError(
            "this model has no held-out errors to make intervals from. Train it with "
            + advice("folds", 5)
            + ", or with "
            + advice("validation", 0.15)
            + "."
        )
    rank = math.ceil(round((len(errors) + 1) * level, 9))
    if rank > len(errors):
        highest = math.floor(1e4 * len(errors) / (len(errors) + 1)) / 1e4
        raise UsageError(
            f"this model has {counted(len(errors), 'held-out error')}, which can vouch for a "
            f"level of at most {highest:g}."
        )
    return errors[max(rank, 1) - 1]


def read_rows(source: Source, rows: Array) -> tuple[Array, Array]:
    """Inputs and targets, as the net sees them."""
    x = np.empty((len(rows), *source.x_shape), source.x_dtype)
    y = np.empty((len(rows), *(source.y_shape or ())), source.y_dtype)
    source.read(rows, x, y)
    return x, y


def log_losses(probabilities: Array, targets: Array) -> Array:
    """For each sample, minus the logarithm of the probability of its class, or of its labels."""
    if targets.ndim == 1:
        right = np.take_along_axis(probabilities, targets[:, None], axis=1)
    else:
        right = np.where(targets > 0.5, probabilities, 1 - probabilities)
    return -np.log(np.maximum(right, np.finfo(right.dtype).tiny)).mean(axis=1, dtype=np.float64)


def importance_is_quick(schema: Schema) -> bool:
    """Enough to be shown unasked. Each column costs a pass, and more with many classes."""
    columns = len(set(schema.column_names))
    return columns <= MOST_COLUMNS and columns * schema.outputs <= MOST_SCORES


def importance(
    model: Description, data: Any, predict: Callable[[Array], Array]
) -> dict[Any, float]:
    """Permutation importance (Breiman, "Random Forests", 2001). `predict` takes scaled rows."""
    schema, random = model.schema, np.random.default_rng(0)
    if not is_table(schema):
        raise UsageError("importance is for the columns of a table, and this model reads none")
    source = schema.source(data)
    x, y = read_rows(source, random.permutation(len(source))[:SHUFFLED_ROWS])
    if schema.classes is not None:
        x, y = x[y >= 0], y[y >= 0]
    if len(x) < 2:
        raise UsageError("importance needs two or more rows with targets that the model knows")
    copies = max(1, SHUFFLED_ROWS // max(x.shape))
    shuffled = np.concatenate([random.permutation(len(x)) for _ in range(copies)])
    x, y = np.concatenate([x] * copies), np.concatenate([y] * copies)

    def score() -> float:
        if not gives_intervals(model):
            return float(log_losses(predict(x), y).mean())
        # Several targets stay scaled, or the one with the smallest unit would decide alone.
        errors = (predict(x) - y) / (schema.targets.scale if schema.outputs == 1 else 1)
        return float(np.sqrt(np.mean(errors**2, axis=0)).mean())

    inputs_of: dict[str | int, list[int]] = {}
    for position, name in enumerate(schema.column_names):
        inputs_of.setdefault(name, []).append(position)
    usual, rises = score(), {}
    for name, inputs in inputs_of.items():
        column = x[:, inputs]
        x[:, inputs] = column[shuffled]
        rises[name] = score() - usual
        x[:, inputs] = column
    return dict(sorted(rises.items(), key=lambda item: -item[1]))
