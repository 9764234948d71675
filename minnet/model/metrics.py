"""Scores over a whole data set. Each class here can `add` a chunk, and then give its `result`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.data import Schema
from minnet.data.dataset import IGNORED, UNKNOWN
from minnet.losses import Loss
from minnet.losses.totals import overlap_scores
from minnet.planning.workload import LARGEST_CONFUSION
from minnet.shapes import slices

_PIECE = 2**15  # values looked at together


def scores_for(schema: Schema, loss: Loss) -> "ClassScores | YesNoScores | ValueScores":
    if schema.classes is not None:
        return ClassScores(0 if schema.of_tokens else schema.outputs)
    return YesNoScores(schema.outputs) if loss.yes_no else ValueScores(schema)


def _in_pieces(out: Array, targets: Array, width: int) -> Iterator[tuple[Array, Array]]:
    """Both as rows of that width, so few at a time that NumPy's temporaries stay small."""
    out, targets = out.reshape(-1, width), targets.reshape(-1, width)
    for rows in slices(len(out), max(1, _PIECE // width)):
        yield out[rows], targets[rows]


class ClassScores:
    """A label that is new to the model counts as wrong: against the accuracy, and the guess.

    With 0 `classes` there is only the accuracy: for tokens, most of which are never guessed.
    """

    def __init__(self, classes: int) -> None:
        self.right = self.labelled = self.unknown = 0
        self.counts = np.zeros((3, classes), np.int64)  # as in losses/totals.py
        self.confusion = np.zeros((classes if classes <= LARGEST_CONFUSION else 0,) * 2, np.int64)

    def add(self, start: int, out: Array, targets: Array) -> None:
        for guess, label in _in_pieces(out, targets, 1):
            kinds = label, guess[label != IGNORED], label[(label == guess) & (label >= 0)]
            self.labelled, self.right = self.labelled + len(kinds[1]), self.right + len(kinds[2])
            self.unknown += int(np.count_nonzero(label == UNKNOWN))
            for row, found in zip(self.counts, kinds, strict=True) if self.counts.size else ():
                row += np.bincount(found[found >= 0], minlength=len(row))
            if self.confusion.size:
                both = (label >= 0) & (guess >= 0)  # an overflow gives no guess
                np.add.at(self.confusion, (label[both], guess[both]), 1)

    def result(self) -> dict[str, Any]:
        scores: dict[str, Any] = {"accuracy": self.right / self.labelled}
        scores |= overlap_scores(self.counts) if self.counts.size else {}
        scores |= {"unknown": self.unknown} if self.unknown else {}
        return scores | ({"confusion": self.confusion} if self.confusion.size else {})


class YesNoScores:
    """Each label is scored as a class of its own: the samples, or pixels, where it is yes."""

    def __init__(self, labels: int) -> None:
        self.counts, self.rows = np.zeros((3, labels), np.int64), 0

    def add(self, start: int, out: Array, targets: Array) -> None:
        for guesses, wanted in _in_pieces(out, targets, self.counts.shape[1]):
            true, guess = wanted > 0.5, guesses > 0
            self.counts += [found.sum(axis=0) for found in (true, guess, true & guess)]
            self.rows += len(wanted)

    def result(self) -> dict[str, Any]:
        true, guessed, right = self.counts
        accuracy = 1 - (true + guessed - 2 * right) / self.rows
        scores = {"accuracy": float(accuracy.mean()), "accuracy_each": accuracy}
        return scores | overlap_scores(self.counts)


class ValueScores:
    """In the user's units. With several targets, a score without "_each" is their mean."""

    def __init__(self, schema: Schema) -> None:
        self.scale, self.count = schema.scaling()["target_scale"], 0
        self.error, self.distance = np.zeros((2, schema.outputs))  # summed: squared, and absolute
        self.mean, self.spread, self.origin = np.zeros((3, schema.outputs))

    def add(self, start: int, out: Array, targets: Array) -> None:
        for outputs, wanted in _in_pieces(out, targets, len(self.error)):
            values = wanted.astype(np.float64)
            misses = np.abs(outputs - values)
            self.distance += misses.sum(axis=0)
            self.error += np.square(misses, out=misses).sum(axis=0)
            if not self.count:
                self.origin[:] = values[0]
            values -= self.origin  # so that a constant target has a spread of exactly zero
            # Chan's update of the mean and the summed squares about it
            shift, total = values.mean(axis=0) - self.mean, self.count + len(values)
            self.spread += len(values) * (values.var(axis=0) + shift**2 * self.count / total)
            self.mean += shift * len(values) / total
            self.count = total

    def result(self) -> dict[str, Any]:
        mse = self.error / self.count / self.scale**2
        with np.errstate(divide="ignore", invalid="ignore"):
            r2 = np.where(self.spread > 0, 1 - self.error / self.spread, self.error == 0)
        mae = self.distance / self.count / np.abs(self.scale)
        each = {"mse": mse, "rmse": np.sqrt(mse), "mae": mae, "r2": r2}
        means = {name: float(values.mean()) for name, values in each.items()}
        return means | {f"{name}_each": values for name, values in each.items()}
