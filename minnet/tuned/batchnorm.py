"""Batch norm in fewer sweeps, with its statistics folded into a few coefficients.

    y = gamma (x - mean) / sqrt(variance + eps) + beta = x scale + shift

The batch may not fit in memory at once, so forward and backward each take three steps: add up
per-channel sums over all samples, turn the sums into coefficients, and apply those to each sample.

The C channels' coefficients are stored several times over, to span a row of `width` elements,
because a loop over only a few dozen channels would be mostly overhead. Sums and statistics are
float64. Of the scratch arrays, `block` holds a block of x, `wide` one row, `small` a few values
per channel, and `exact` the same in float64.
"""

from functools import partial
from math import prod

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import BatchNorm
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, Node
from minnet.shapes import carve
from minnet.tuned.blocks import RowBlocks
from minnet.tuned.chains import WithReLU, where_positive

ROW = 2048  # elements: long enough to hide a loop's overhead, short enough to stay in the cache


class Affine(WithReLU):
    """It treats a sample as rows of `repeats` whole pixels."""

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        self.channels, self.pixels = node.x.shape[-1], prod(node.x.shape[:-1])
        most = max(1, min(self.pixels, ROW // self.channels))
        run = node.x.shape[1] if node.x.band_rows else self.pixels  # a band may be a single row
        self.repeats = next(n for n in range(most, 0, -1) if run % n == 0)
        self.width = self.repeats * self.channels
        self.rows = RowBlocks.of(node.x, self.width, graph.block // self.width)

    @property
    def ones(self) -> Tensor:
        return self.graph.ones(self.rows.most(self.graph.samples) * self.repeats)

    def block(self, dtype: np.dtype[np.generic]) -> Scratch:
        return Scratch(self.rows.rows * self.width, dtype, self.rows.samples)

    def forward(self) -> None:
        graph, node = self.graph, self.node
        affine = self._statistics() if node.gradients else scale_and_shift(graph, node, self.width)
        node.saved["affine"] = affine
        graph.add(
            node,
            partial(normalise, rows=self.rows, relu=self.relu),
            reads={"x": node.x, "affine": affine},
            writes={"y": node.y},
            blocks=self.rows.count,
            cost=1.5 * ELEMENT_COST * node.x.size,
            cheap=True,
        )

    def _statistics(self) -> Tensor:
        graph, node, channels, weights = self.graph, self.node, self.channels, self.node.weights
        sums = graph.once(f"{node.name}.sums", (2, channels), EXACT)
        stats = node.saved["stats"] = graph.once(f"{node.name}.stats", (2, channels), EXACT)
        affine = graph.once(f"{node.name}.affine", (3, self.width))
        exact = Scratch(2 * channels, EXACT)
        graph.add(
            node,
            partial(moments, rows=self.rows),
            "sum",
            reads={"x": node.x, "ones": self.ones},
            sums={"sums": sums},
            scratch={
                "block": self.block(graph.dtype),
                "wide": Scratch(self.width, graph.dtype),
                "small": Scratch(2 * channels, graph.dtype),
                "exact": exact,
            },
            blocks=self.rows.count,
            cost=1.5 * ELEMENT_COST * node.x.size,
        )
        graph.add(
            node,
            partial(statistics, pixels=self.pixels, eps=_eps(node)),
            "statistics",
            reads={
                "sums": sums,
                "gamma": weights["weight"],
                "beta": weights["bias"],
                "running": _pair(weights["running_mean"]),
            },
            # The batch's statistics go where a gradient would, for the update to find.
            writes={
                "stats": stats,
                "affine": affine,
                "seen": _pair(node.gradients["running_mean"]),
            },
            scratch={"exact": exact},
        )
        return affine

    def backward_linear(self) -> None:
        """For a frozen layer, whose statistics do not depend on x."""
        node = self.node
        self.graph.add(
            node,
            partial(frozen_backward, rows=self.rows),
            reads={"dy": node.dy, "affine": node.saved["affine"]},
            writes={"dx": node.dx},
            blocks=self.rows.count,
            cost=ELEMENT_COST * node.x.size,
        )

    def backward(self) -> None:
        """One that learns goes back through its ReLU while it adds up its sums."""
        graph, node = self.graph, self.node
        if not node.gradients:
            super().backward()
            return
        channels, block = self.channels, self.block(graph.dtype)
        sums = graph.once(f"{node.name}.dsums", (2, channels), EXACT)
        line = graph.once(f"{node.name}.line", (3, self.width))
        passed = graph.gradient_of(node.y, f"{node.name}.dnormal") if self.relu else None
        graph.add(
            node,
            partial(gradient_moments, rows=self.rows),
            "sum",
            reads={
                "x": node.x,
                "y": passed and node.y,
                "dy": node.dy,
                "affine": node.saved["affine"],
                "ones": self.ones,
            },
            writes={"passed": passed},
            sums={"sums": sums},
            scratch={"block": block, "small": Scratch(2 * channels, graph.dtype)}
            | ({"flags": self.block(np.dtype(bool))} if passed else {}),
            blocks=self.rows.count,
            cost=3 * ELEMENT_COST * node.x.size,
        )
        graph.add(
            node,
            partial(gradient_statistics, pixels=self.pixels),
            "statistics",
            reads={"sums": sums, "stats": node.saved["stats"], "gamma": node.weights["weight"]},
            writes={
                "dgamma": node.gradients["weight"],
                "dbeta": node.gradients["bias"],
                "line": line,
            },
            scratch={"exact": Scratch(3 * channels, EXACT)},
        )
        if node.dx:
            graph.add(
                node,
                partial(backward, rows=self.rows),
                reads={"x": node.x, "dy": passed or node.dy, "line": line},
                writes={"dx": node.dx},
                scratch={"block": block},
                blocks=self.rows.count,
                cost=2 * ELEMENT_COST * node.x.size,
            )


def scale_and_shift(graph: Builder, node: Node, width: int, bias: Tensor | None = None) -> Tensor:
    """(2, width), from the running statistics. `bias` is that of a layer before this one."""
    affine, weights = graph.once(f"{node.name}.affine", (2, width)), node.weights
    reads = {"gamma": weights["weight"], "beta": weights["bias"], "b": bias}
    reads["running"] = _pair(weights["running_mean"])
    kernel = partial(frozen, eps=_eps(node))
    graph.add(node, kernel, "affine", reads=reads, writes={"affine": affine}, cheap=True)
    return affine


def _eps(node: Node) -> float:
    assert isinstance(node.site.layer, BatchNorm)
    return node.site.layer.eps


def _pair(mean: Tensor) -> Tensor:
    """A running mean together with the variance that follows it."""
    return mean.view((2, mean.size))


def moments(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    x: Array,
    ones: Array,
    sums: Array,
    block: Array,
    wide: Array,
    small: Array,
    exact: Array,
) -> None:
    """sums (2, C): each channel's sum of x and of x².

    Squares of values far from zero would drown the variance in float32. So the mean of the first
    block, the pivot, is subtracted first, and put back in float64.
    """
    channels, count = sums.shape[1], 0
    pair, (pivot, term) = small.reshape(2, channels), exact.reshape(2, channels)
    sums.fill(0)
    for (values,) in rows(job, x):
        if count == 0:
            xp.column_sums(values.reshape(-1, channels), ones, out=pair[0])
            xp.divide(pair[0], values.size // channels, out=wide.reshape(-1, channels))
            xp.copyto(pivot, wide[:channels])
        count += values.size // channels
        centred = carve(block, *values.shape)
        xp.subtract(values, wide, out=centred)
        xp.column_sums(centred.reshape(-1, channels), ones, out=pair[0])
        xp.square(centred, out=centred)
        xp.column_sums(centred.reshape(-1, channels), ones, out=pair[1])
        xp.add(sums, pair, out=sums)
    # With d = x - pivot:  Σx = Σd + n pivot,  and  Σx² = Σd² + pivot (Σd + Σx).
    total, squares = sums
    xp.multiply(pivot, count, out=term)
    xp.add(term, total, out=term)
    xp.add(total, term, out=total)
    xp.multiply(total, pivot, out=total)
    xp.add(squares, total, out=squares)
    xp.copyto(total, term)


def statistics(
    xp: Backend,
    job: Job,
    pixels: int,
    eps: float,
    sums: Array,
    gamma: Array,
    beta: Array,
    running: Array,
    stats: Array,
    affine: Array,
    seen: Array,
    exact: Array,
) -> None:
    """Turn the whole batch's sums into the coefficients that normalise it.

    stats (2, C): the mean and 1 / sqrt(variance + eps), for backward.
    affine (3, width): scale, shift and mean.
    seen (2, C): this batch's mean and unbiased variance, for the running average.
    """
    count = job.total * pixels
    mean, inverse = stats
    variance, term = exact.reshape(2, -1)
    xp.divide(sums[0], count, out=mean)
    xp.divide(sums[1], count, out=variance)
    xp.square(mean, out=term)
    xp.subtract(variance, term, out=variance)
    xp.maximum(variance, 0, out=variance)
    if count > 1:
        xp.copyto(seen[0], mean)
        xp.multiply(variance, count / (count - 1), out=seen[1])
    else:  # one value says nothing of the spread
        xp.copyto(seen, running)
    xp.add(variance, eps, out=variance)
    xp.sqrt(variance, out=variance)
    xp.reciprocal(variance, out=inverse)
    xp.multiply(inverse, gamma, out=term)
    scale, shift, centre = affine.reshape(3, -1, len(mean))
    xp.copyto(scale, term)
    xp.multiply(term, mean, out=term)
    xp.subtract(beta, term, out=shift)
    xp.copyto(centre, mean)


def frozen(
    xp: Backend,
    job: Job,
    eps: float,
    gamma: Array,
    beta: Array,
    running: Array,
    affine: Array,
    b: Array = None,
) -> None:
    """affine (2, width): scale and shift from the running statistics, as prediction uses.

    `b` is the bias of the layer before, if that is to be folded into the shift.
    """
    scale, shift = affine.reshape(2, -1, len(gamma))
    xp.add(running[1], eps, out=scale)
    xp.sqrt(scale, out=scale)
    xp.divide(gamma, scale, out=scale)
    xp.subtract(0 if b is None else b, running[0], out=shift)
    xp.multiply(shift, scale, out=shift)
    xp.add(shift, beta, out=shift)


def normalise(
    xp: Backend, job: Job, rows: RowBlocks, relu: bool, x: Array, affine: Array, y: Array
) -> None:
    """y = x scale + shift, and then ReLU if `relu` is set."""
    scale, shift = affine[0], affine[1]
    for inputs, outputs in rows(job, x, y):
        xp.multiply(inputs, scale, out=outputs)
        xp.add(outputs, shift, out=outputs)
        if relu:
            xp.relu(outputs, out=outputs)


def gradient_moments(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    x: Array,
    dy: Array,
    affine: Array,
    ones: Array,
    sums: Array,
    block: Array,
    small: Array,
    y: Array = None,
    passed: Array = None,
    flags: Array = None,
) -> None:
    """sums (2, C): each channel's sum of dy and of dy (x - mean).

    If a ReLU follows, y is its output. Then dy first goes back through it, into `passed`.
    """
    channels = sums.shape[1]
    pair = small.reshape(2, channels)
    sums.fill(0)
    for inputs, doutputs, *relu in rows(job, *((x, dy) if y is None else (x, dy, y, passed))):
        if relu:
            where_positive(xp, relu[0], doutputs, flags, out=relu[1])
            doutputs = relu[1]
        xp.column_sums(doutputs.reshape(-1, channels), ones, out=pair[0])
        centred = carve(block, *inputs.shape)
        xp.subtract(inputs, affine[2], out=centred)
        xp.multiply(centred, doutputs, out=centred)
        xp.column_sums(centred.reshape(-1, channels), ones, out=pair[1])
        xp.add(sums, pair, out=sums)


def gradient_statistics(
    xp: Backend,
    job: Job,
    pixels: int,
    sums: Array,
    stats: Array,
    gamma: Array,
    dgamma: Array,
    dbeta: Array,
    line: Array,
    exact: Array,
) -> None:
    """Turn the whole batch's sums into dgamma, dbeta and the coefficients of dx.

    line (3, width) is such that dx = line[0] dy + line[1] x + line[2].
    """
    count = job.total * pixels
    mean, inverse = stats
    scale, slope, offset = exact.reshape(3, -1)
    xp.copyto(dbeta, sums[0])
    xp.multiply(sums[1], inverse, out=slope)
    xp.copyto(dgamma, slope)
    xp.multiply(inverse, gamma, out=scale)
    # dx = scale (dy + slope (x - mean) - Σdy / count)
    xp.multiply(slope, inverse, out=slope)
    xp.divide(slope, -count, out=slope)
    xp.multiply(slope, mean, out=offset)
    xp.multiply(offset, count, out=offset)
    xp.add(offset, sums[0], out=offset)
    xp.divide(offset, -count, out=offset)
    of_dy, of_x, constant = line.reshape(3, -1, len(mean))
    xp.copyto(of_dy, scale)
    xp.multiply(scale, slope, out=of_x)
    xp.multiply(scale, offset, out=constant)


def backward(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    x: Array,
    dy: Array,
    line: Array,
    dx: Array,
    block: Array,
) -> None:
    """dx = line[0] dy + line[1] x + line[2]."""
    of_dy, of_x, constant = line
    for inputs, doutputs, dinputs in rows(job, x, dy, dx):
        term = carve(block, *inputs.shape)
        xp.multiply(inputs, of_x, out=term)
        xp.add(term, constant, out=term)
        xp.multiply(doutputs, of_dy, out=dinputs)
        xp.add(dinputs, term, out=dinputs)


def frozen_backward(
    xp: Backend, job: Job, rows: RowBlocks, dy: Array, affine: Array, dx: Array
) -> None:
    for doutputs, dinputs in rows(job, dy, dx):
        xp.multiply(doutputs, affine[0], out=dinputs)
