"""Scores over a whole data set, gathered a chunk at a time."""

from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.data import Schema
from minnet.data.dataset import IGNORED, UNKNOWN
from minnet.losses import Loss
from minnet.losses.totals import overlap_scores
from minnet.planning.workload import LARGEST_CONFUSION

_PIECE = 2**15  # values looked at together


def scores_for(
    schema: Schema, loss: Loss
) -> "ClassScores | TokenScores | YesNoScores | ValueScores":
    if schema.of_tokens:
        return TokenScores()
    for_values = YesNoScores if loss.yes_no else ValueScores
    return (for_values if schema.classes is None else ClassScores)(schema)


class ClassScores:
    """A label that is new to the model counts as wrong: against the accuracy, and the guess."""

    def __init__(self, schema: Schema) -> None:
        self.classes = count = schema.outputs
        self.counts = np.zeros((3, count), np.int64)  # as in kernels/totals.py
        self.unknown = 0
        self.confusion = np.zeros((count, count), np.int64) if count <= LARGEST_CONFUSION else None

    def add(self, start: int, out: Array, targets: Array) -> None:
        guesses, labels = out.reshape(-1), targets.reshape(-1)
        for begin in range(0, len(labels), _PIECE):
            label, guess = labels[begin : begin + _PIECE], guesses[begin : begin + _PIECE]
            self.unknown += int(np.count_nonzero(label == UNKNOWN))
            kinds = label, guess[label != IGNORED], label[label == guess]
            for row, found in zip(self.counts, kinds, strict=True):
                row += np.bincount(found[found >= 0], minlength=self.classes)
            if self.confusion is not None:
                both = (label >= 0) & (guess >= 0)  # an overflow gives no guess
                np.add.at(self.confusion, (label[both], guess[both]), 1)

    def result(self) -> dict[str, Any]:
        true, _, right = self.counts.sum(axis=1)
        scores = {"accuracy": float(right / (true + self.unknown)), **overlap_scores(self.counts)}
        scores |= {"unknown": self.unknown} if self.unknown else {}
        return scores | ({} if self.confusion is None else {"confusion": self.confusion})


class TokenScores:
    """How often the likeliest token is the next. Most never are, so none has its own score."""

    right = count = 0

    def add(self, start: int, out: Array, targets: Array) -> None:
        self.right += int(np.count_nonzero(out == targets))
        self.count += targets.size

    def result(self) -> dict[str, Any]:
        return {"accuracy": self.right / self.count}


class YesNoScores:
    """Each label is scored as a class of its own: the samples, or pixels, where it is yes."""

    def __init__(self, schema: Schema) -> None:
        self.labels, self.rows = schema.outputs, 0
        self.counts = np.zeros((3, self.labels), np.int64)

    def add(self, start: int, out: Array, targets: Array) -> None:
        guesses, wanted = out.reshape(-1, self.labels), targets.reshape(-1, self.labels)
        step = max(1, _PIECE // self.labels)
        for begin in range(0, len(wanted), step):
            true, guess = wanted[begin : begin + step] > 0.5, guesses[begin : begin + step] > 0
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
        self.scale = schema.scaling()["target_scale"]
        self.count = 0
        self.error, self.distance = np.zeros((2, schema.outputs))  # summed: squared, and absolute
        self.mean, self.spread, self.origin = np.zeros((3, schema.outputs))

    def add(self, start: int, out: Array, targets: Array) -> None:
        width = len(self.error)
        outputs, wanted = out.reshape(-1, width), targets.reshape(-1, width)
        step = max(1, _PIECE // width)
        for begin in range(0, len(wanted), step):
            values = wanted[begin : begin + step].astype(np.float64)
            misses = np.abs(outputs[begin : begin + step] - values)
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
