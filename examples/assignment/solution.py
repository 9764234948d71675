"""A solution to the assignment. The tasks are set out in answers.py."""

import math
from itertools import pairwise

import numpy as np

from minnet.layers import Layer

STATE_VECTORS = {"sgd": 0, "adam": 2, "scg": 3}


def fixed_bytes(widths, optimizer):
    count = sum((inputs + 1) * units for inputs, units in pairwise(widths))
    vector = math.ceil(count * 4 / 64) * 64
    return (2 + STATE_VECTORS[optimizer]) * vector


def fullest_step(lifetimes):
    def alive(step):
        return sum(size for start, end, size in lifetimes if start <= step < end)

    # The total only rises where a buffer starts, and max gives the first of equals.
    return max(sorted(start for start, _, _ in lifetimes), key=alive)


def batch_variance(chunks):
    count, mean, squares = 0, 0.0, 0.0  # squares: the summed squared distances from the mean
    for chunk in chunks:
        shift, share = chunk.mean() - mean, len(chunk) / (count + len(chunk))
        squares += len(chunk) * chunk.var() + shift**2 * count * share
        mean += shift * share
        count += len(chunk)
    return squares / count


def smallest_budget(plan, extra_work):
    return min(way.peak for way in plan.alternatives() if way.extra_work <= extra_work)


class Softsign(Layer):
    def forward(self, xp, x, y):
        xp.absolute(x, out=y)
        y += 1
        xp.divide(x, y, out=y)

    def backward(self, xp, y, dy, dx):
        # The slope is 1 / (1 + |x|)², which is (1 - |y|)².
        xp.absolute(y, out=dx)
        dx -= 1
        xp.square(dx, out=dx)
        dx *= dy


def attend(query, tiles):
    top, total, mixed = -math.inf, 0.0, 0.0  # the two sums are relative to exp(top)
    for keys, values in tiles:
        scores = keys @ query
        before, top = top, max(top, scores.max())
        shrink, weights = np.exp(before - top), np.exp(scores - top)
        total = total * shrink + weights.sum()
        mixed = mixed * shrink + weights @ values
    return mixed / total
