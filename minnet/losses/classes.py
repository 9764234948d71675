"""Losses on p, the softmax of class scores. The targets are one-hot."""

import numpy as np

from minnet.backend import Array, Backend
from minnet.losses.base import Loss

LEAST_SIZE = 1e-7  # of a class in Dice's denominator, so that an absent one is not 0 / 0


class CrossEntropy(Loss):
    """-log p of the true class."""

    name, task = "cross_entropy", "classification"

    def forward(
        self, xp: Backend, y: Array, targets: Array, loss: Array, p: Array, spare: Array
    ) -> None:
        softmax(xp, y, p, log_p=loss, spare=spare)
        xp.multiply(loss, targets, out=loss)
        xp.negative(loss, out=loss)

    def backward(
        self, xp: Backend, y: Array, targets: Array, dy: Array, log_p: Array, spare: Array
    ) -> None:
        """dy = p - targets."""
        softmax(xp, y, dy, log_p, spare)
        xp.subtract(dy, targets, out=dy)


class Focal(Loss):
    """-(1 - p)² log p of the true class, so that easy rows count for little.

    Lin and others, "Focal Loss for Dense Object Detection" (arXiv:1708.02002).
    """

    name, task = "focal", "classification"

    def forward(
        self, xp: Backend, y: Array, targets: Array, loss: Array, p: Array, rest: Array
    ) -> None:
        CrossEntropy().forward(xp, y, targets, loss, p, rest)
        xp.subtract(1, p, out=rest)
        xp.square(rest, out=rest)
        xp.multiply(loss, rest, out=loss)

    def backward(
        self, xp: Backend, y: Array, targets: Array, dy: Array, pull: Array, rest: Array
    ) -> None:
        """dy = pull (p - targets), where pull = (1 - p) (1 - p - 2 p log p) at the true class."""
        softmax(xp, y, dy, log_p=pull, spare=rest)
        xp.subtract(1, dy, out=rest)
        xp.multiply(pull, dy, out=pull)
        xp.multiply(pull, -2, out=pull)
        xp.add(pull, rest, out=pull)
        xp.multiply(pull, rest, out=pull)
        xp.multiply(pull, targets, out=pull)
        xp.subtract(dy, targets, out=dy)
        xp.multiply(dy, _row_sums(xp, pull, rest), out=dy)


class Dice(Loss):
    """The mean over the classes of 1 - 2 overlap / size, in which an absent class counts as 0.

    A class's overlap is Σ targets p over the batch, and its size Σ targets + Σ p. After Milletari,
    Navab and Ahmadi's V-Net (arXiv:1606.04797).
    """

    name, task = "dice", "classification"
    batch_sums = 3

    def add_up(self, xp: Backend, y: Array, targets: Array, terms: Array, spare: Array) -> None:
        true, expected, overlap = terms
        softmax(xp, y, expected, log_p=overlap, spare=spare)
        xp.copyto(true, targets)
        xp.multiply(expected, targets, out=overlap)

    def of_sums(self, sums: Array) -> float:
        true, expected, overlap = sums
        each = 1 - 2 * overlap / np.maximum(true + expected, LEAST_SIZE)
        return float(np.mean(each * (true > 0)))

    def backward(
        self,
        xp: Backend,
        y: Array,
        targets: Array,
        dy: Array,
        sums: Array,
        dp: Array,
        size: Array,
        spare: Array,
    ) -> None:
        """dp = 2 (overlap / size - targets) / size / classes, and then dy = p (dp - Σ p dp)."""
        true, expected, overlap = sums
        softmax(xp, y, dy, log_p=dp, spare=spare)
        xp.add(true, expected, out=size)
        xp.maximum(size, LEAST_SIZE, out=size)
        xp.divide(overlap, size, out=dp)
        xp.subtract(dp, targets, out=dp)
        xp.divide(dp, size, out=dp)
        xp.multiply(dp, 2 / len(true), out=dp)  # an absent class has no overlap, and so no slope
        xp.multiply(dp, dy, out=size)
        xp.subtract(dp, _row_sums(xp, size, spare), out=dp)
        xp.multiply(dy, dp, out=dy)


def softmax(xp: Backend, y: Array, p: Array, log_p: Array, spare: Array) -> None:
    """p = exp(y) / Σ exp(y) along each row, and its logarithm."""
    largest = spare.reshape(-1)[: len(y)]
    xp.max(y, axis=1, out=largest)
    xp.subtract(y, largest[:, None], out=log_p)  # so that exp cannot overflow
    xp.exp(log_p, out=p)
    total = _row_sums(xp, p, spare)
    xp.divide(p, total, out=p)
    xp.log(total, out=total)
    xp.subtract(log_p, total, out=log_p)


def _row_sums(xp: Backend, values: Array, spare: Array) -> Array:
    """Returns them as a column, in `spare`."""
    sums = spare.reshape(-1)[: len(values)]
    xp.sum(values, axis=1, out=sums)
    return sums[:, None]
