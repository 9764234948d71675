"""Losses on p, the softmax of class scores. The targets are one-hot."""

import numpy as np

from minnet.backend import Array, Backend
from minnet.layers.activations import softmax_backward
from minnet.losses.base import Loss

LEAST_SIZE = 1e-7  # of a class in Dice's denominator, so that an absent one is not 0 / 0


class CrossEntropy(Loss):
    """-log p of the true class."""

    name, task = "cross_entropy", "classification"

    def forward(self, xp: Backend, y: Array, targets: Array, loss: Array, *, log_p: Array) -> None:
        xp.multiply(log_p, targets, out=loss)
        xp.negative(loss, out=loss)

    def backward(self, xp: Backend, y: Array, targets: Array, dy: Array, *, p: Array) -> None:
        xp.subtract(p, targets, out=dy)


class Focal(Loss):
    """-(1 - p)² log p of the true class, so that easy rows count for little.

    Lin and others, "Focal Loss for Dense Object Detection" (arXiv:1708.02002).
    """

    name, task = "focal", "classification"

    def forward(
        self, xp: Backend, y: Array, targets: Array, loss: Array, *, p: Array, log_p: Array
    ) -> None:
        xp.subtract(1, p, out=loss)
        xp.square(loss, out=loss)
        xp.multiply(loss, log_p, out=loss)
        xp.multiply(loss, targets, out=loss)
        xp.negative(loss, out=loss)

    def backward(
        self,
        xp: Backend,
        y: Array,
        targets: Array,
        dy: Array,
        rest: Array,
        *,
        p: Array,
        log_p: Array,
    ) -> None:
        """dy = pull (p - targets), where pull = (1 - p) (1 - p - 2 p log p) at the true class."""
        xp.subtract(1, p, out=rest)
        xp.multiply(p, log_p, out=dy)
        xp.multiply(dy, -2, out=dy)
        xp.add(dy, rest, out=dy)
        xp.multiply(dy, rest, out=dy)
        xp.multiply(dy, targets, out=dy)
        pull = rest[:, :1]
        xp.sum(dy, axis=1, out=pull[:, 0])
        xp.subtract(p, targets, out=dy)
        xp.multiply(dy, pull, out=dy)


class Dice(Loss):
    """The mean over the classes of 1 - 2 overlap / size, in which an absent class counts as 0.

    A class's overlap is Σ targets p over the batch, and its size Σ targets + Σ p. After Milletari,
    Navab and Ahmadi's V-Net (arXiv:1606.04797).
    """

    name, task = "dice", "classification"
    batch_sums = 3

    def add_up(self, xp: Backend, y: Array, targets: Array, terms: Array, *, p: Array) -> None:
        true, expected, overlap = terms
        xp.copyto(expected, p)
        xp.copyto(true, targets)
        xp.multiply(p, targets, out=overlap)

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
        one: Array,
        two: Array,
        *,
        p: Array,
    ) -> None:
        """dp = 2 (overlap / size - targets) / size / classes, which is 0 for an absent class."""
        (true, expected, overlap), size, share = sums, one[0], two[0]
        xp.add(true, expected, out=size)
        xp.maximum(size, LEAST_SIZE, out=size)
        xp.divide(overlap, size, out=share)
        xp.multiply(size, len(true) / 2, out=size)
        xp.subtract(share, targets, out=dy)
        xp.divide(dy, size, out=dy)
        softmax_backward(xp, p, dy, dy, terms=one, line=two[:, 0])
