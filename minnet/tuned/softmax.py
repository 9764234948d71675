"""Cross-entropy, focal loss, Dice and their sums in one step, which finds the softmax once.

A row is one sample, or one pixel of a mask. Blocks are worked on transposed, as (classes, rows),
so that every loop runs along the many rows and not the few classes.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.losses import CrossEntropy, Dice, Focal, Loss
from minnet.losses.classes import LEAST_SIZE
from minnet.losses.totals import Totals
from minnet.nets.builder import EXACT, Builder
from minnet.nets.scoring import LOSS_COST
from minnet.shapes import carve
from minnet.tuned.blocks import RowBlocks

TOTALS = len(Totals._fields)
PLANES, LINES = 3, 8  # working arrays of (classes, rows), and of (rows,)


@dataclass(frozen=True)
class Terms:
    """Which losses are added up."""

    cross_entropy: bool
    focal: bool
    dice: bool


@dataclass(slots=True)
class Softmax:
    """A block's probabilities, `exp / total`, beside its labels."""

    exp: Array  # (classes, rows): of the scores, less each row's largest
    truth: Array  # (classes, rows): one-hot, and all zero in an ignored row
    spare: Array  # (classes, rows)
    labelled: Array  # 1, or 0 in an ignored row
    weight: Array  # of the row's class, or 0 in an ignored row
    total: Array  # of `exp` over the classes
    score: Array  # the true class's, less the row's largest
    chance: Array  # the true class's probability; only for focal and Dice
    lines: Array  # (3, rows), spare


def add_class_loss(
    graph: Builder,
    name: str,
    loss: Loss,
    reads: dict[str, Tensor],
    sums: dict[str, Tensor],
    dy: Tensor | None,
    most_rows: int,
) -> bool:
    kinds = {type(term) for term in loss.terms}
    if not kinds <= {CrossEntropy, Focal, Dice}:
        return False
    reads = reads.copy()
    y, labels, width = reads["y"], reads["targets"], reads["y"].shape[-1]
    rows = RowBlocks.of(y, width, min(graph.block // width, most_rows))

    def per_row(size: int, dtype: np.dtype[np.generic] | type) -> Scratch:
        return Scratch(rows.rows * size, dtype, rows.samples)

    scratch = {"planes": per_row(PLANES * width, graph.dtype), "lines": per_row(LINES, graph.dtype)}
    if sums:
        scratch["exact"], scratch["small"] = per_row(TOTALS, EXACT), Scratch(TOTALS, EXACT)
        scratch["marks"], scratch["flags"] = per_row(width + 1, labels.dtype), per_row(width, bool)
        reads["ranks"] = graph.table(
            "ranks", lambda: np.arange(width, 0, -1)[:, None], labels.dtype
        )
    if len(sums) > 1:
        scratch["per_class"] = Scratch(3 * width, graph.dtype)
    if "batch" in reads:
        reads["slopes"] = graph.once("dice.slopes", (3, width))
        graph.add(
            "dice slopes",
            dice_slopes,
            reads={"sums": reads.pop("batch"), "weight": reads.pop("batch_weight")},
            writes={"slopes": reads["slopes"]},
            scratch={"spare": Scratch(2 * width, EXACT)},
        )
    terms = Terms(CrossEntropy in kinds, Focal in kinds, Dice in kinds)
    graph.add(
        name,
        partial(class_loss, rows=rows, terms=terms),
        reads=reads,
        writes={"dy": dy},
        sums=sums,
        scratch=scratch,
        blocks=rows.count,
        cost=LOSS_COST * y.size,
    )
    return True


def class_loss(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    terms: Terms,
    y: Array,
    targets: Array,
    classes: Array,
    planes: Array,
    lines: Array,
    class_weights: Array = None,
    totals: Array = None,
    exact: Array = None,
    ranks: Array = None,
    marks: Array = None,
    flags: Array = None,
    small: Array = None,
    batch: Array = None,
    counts: Array = None,
    per_class: Array = None,
    slopes: Array = None,
    dy: Array = None,
) -> None:
    """y (..., K) scores, targets (...) with -1 ignored; `classes` is the column 0 ... K - 1.

    It fills whichever it is given of `totals`, `batch`, `counts` (see totals.py) and dy.
    """
    for sums in (totals, batch, counts):
        if sums is not None:
            sums.fill(0)
    arrays = (y, targets) if dy is None else (y, targets, dy)
    for scores, wanted, *dscores in rows(job, *arrays):
        count, width = scores.shape
        wanted = wanted.reshape(count)
        wide, narrow = carve(planes, PLANES, width, count), carve(lines, LINES, count)
        _shift(xp, scores, wide[0], narrow[0])
        if totals is not None:
            guesses = _first_best(xp, wide[0], ranks, flags, marks)
        block = _softmax(xp, terms, wanted, classes, class_weights, wide, narrow)
        if totals is not None:
            figures = carve(exact, TOTALS, count)
            _row_losses(xp, terms, block, out=figures[0])
            xp.copyto(figures[1], block.weight)
            xp.equal(guesses, wanted, out=figures[2])
            xp.copyto(figures[3], block.labelled)
            xp.sum(figures, axis=1, out=small)
            xp.add(totals, small, out=totals)
            if counts is not None:
                xp.equal(classes, guesses, out=block.spare)
                _add_counts(xp, block.truth, block.spare, block.labelled, per_class, counts)
        if batch is not None:
            _add_dice_sums(xp, block, per_class, batch)
        if dscores:
            _gradient(xp, terms, block, slopes)
            xp.copyto(dscores[0], block.exp.T)


def _first_best(xp: Backend, shifted: Array, ranks: Array, flags: Array, marks: Array) -> Array:
    """Each row's first class with the top score. `ranks` is the column K ... 1.

    `argmax` gives the same, but it starts a loop for each row, and takes six times as long.
    """
    width, count = shifted.shape
    is_top, marks = carve(flags, width, count), carve(marks, width + 1, count)
    ranked, guesses = marks[:width], marks[width]
    xp.equal(shifted, 0, out=is_top)
    xp.multiply(is_top, ranks, out=ranked)
    xp.max(ranked, axis=0, out=guesses)
    xp.subtract(width, guesses, out=guesses)
    return guesses


def _softmax(
    xp: Backend,
    terms: Terms,
    labels: Array,
    classes: Array,
    class_weights: Array,
    planes: Array,
    lines: Array,
) -> Softmax:
    """The first of the planes holds the shifted scores."""
    exp, truth, spare = planes
    labelled, weight, total, score, chance = lines[:5]
    xp.equal(classes, labels, out=truth)
    xp.greater_equal(labels, 0, out=labelled)
    if class_weights is None:
        weight = labelled
    else:
        xp.matmul(class_weights[None], truth, out=weight[None])
    xp.multiply(truth, exp, out=spare)
    xp.sum(spare, axis=0, out=score)
    xp.exp(exp, out=exp)
    xp.sum(exp, axis=0, out=total)
    if terms.focal or terms.dice:
        xp.exp(score, out=chance)
        xp.divide(chance, total, out=chance)
    return Softmax(exp, truth, spare, labelled, weight, total, score, chance, lines[5:])


def _row_losses(xp: Backend, terms: Terms, block: Softmax, out: Array) -> None:
    """Cross-entropy is -log p of the true class, and focal loss is (1 - p)² times that."""
    line = block.lines[0]
    xp.log(block.total, out=out)
    xp.multiply(out, block.weight, out=out)
    xp.multiply(block.score, block.weight, out=line)
    xp.subtract(out, line, out=out)
    if terms.focal:
        xp.subtract(1, block.chance, out=line)
        xp.square(line, out=line)
        xp.add(line, int(terms.cross_entropy), out=line)
        xp.multiply(out, line, out=out)
    elif not terms.cross_entropy:
        xp.multiply(out, 0, out=out)  # not `fill`: scores that overflowed must still show as NaN


def _gradient(xp: Backend, terms: Terms, block: Softmax, slopes: Array) -> None:
    """Replaces `block.exp` by the gradient of the summed loss, in the scores.

    That of cross-entropy or focal loss is a multiple, `pull`, of (p - truth). Dice's gradient in p
    is g = labelled * miss - truth * hit, which the softmax turns into p (g - Σ p g).
    """
    share, scale, pull = block.lines
    if terms.focal:
        _focal_pull(xp, terms, block, out=pull)
    else:
        xp.multiply(block.weight, int(terms.cross_entropy), out=pull)
    if terms.dice:
        hit, miss = slopes[0:1], slopes[1:2]
        xp.matmul(hit, block.truth, out=scale[None])
        xp.multiply(scale, block.chance, out=scale)
        xp.add(pull, scale, out=pull)
        xp.divide(block.labelled, block.total, out=share)
        xp.matmul(miss, block.exp, out=scale[None])
        xp.multiply(scale, share, out=scale)
        xp.subtract(pull, scale, out=scale)
        xp.divide(scale, block.total, out=scale)
        xp.matmul(slopes[1:].T, block.lines[:2], out=block.spare)  # miss * share + scale
        xp.multiply(block.exp, block.spare, out=block.exp)
    else:
        xp.divide(pull, block.total, out=scale)
        xp.multiply(block.exp, scale, out=block.exp)
    xp.multiply(block.truth, pull, out=block.truth)
    xp.subtract(block.exp, block.truth, out=block.exp)


def _focal_pull(xp: Backend, terms: Terms, block: Softmax, out: Array) -> None:
    """weight (1 - p) (1 - p - 2 p log p), and one more weight if cross-entropy is added."""
    rest = block.lines[0]
    xp.subtract(1, block.chance, out=rest)
    xp.log(block.total, out=out)
    xp.subtract(out, block.score, out=out)
    xp.multiply(out, block.chance, out=out)
    xp.multiply(out, 2, out=out)
    xp.add(out, rest, out=out)
    xp.multiply(out, rest, out=out)
    xp.add(out, int(terms.cross_entropy), out=out)
    xp.multiply(out, block.weight, out=out)


def _add_dice_sums(xp: Backend, block: Softmax, spare: Array, dice_sums: Array) -> None:
    sums, share = carve(spare, *dice_sums.shape), block.lines[0]
    xp.divide(block.labelled, block.total, out=share)
    xp.matmul(block.labelled[None], block.truth.T, out=sums[0:1])
    xp.matmul(share[None], block.exp.T, out=sums[1:2])
    xp.matmul(block.chance[None], block.truth.T, out=sums[2:3])
    xp.add(dice_sums, sums, out=dice_sums)


def _add_counts(
    xp: Backend, truth: Array, guessed: Array, labelled: Array, spare: Array, counts: Array
) -> None:
    """`truth` and `guessed` are one-hot, (classes, rows). `guessed` is overwritten."""
    sums = carve(spare, *counts.shape)
    xp.matmul(labelled[None], truth.T, out=sums[0:1])
    xp.matmul(labelled[None], guessed.T, out=sums[1:2])
    xp.multiply(guessed, truth, out=guessed)
    xp.matmul(labelled[None], guessed.T, out=sums[2:3])
    xp.add(counts, sums, out=counts)


def dice_slopes(
    xp: Backend, job: Job, sums: Array, weight: Array, slopes: Array, spare: Array
) -> None:
    """How a class's Dice loss, 1 - 2 overlap / size, changes with a row's probability of it.

    slopes (3, K) is `hit`, its fall in a row of that class; `miss`, its rise in any labelled row;
    and ones. They are scaled by the batch's weight, which the update divides by.
    """
    true, expected, overlap = sums
    size, slope = carve(spare, 2, len(true))
    xp.add(true, expected, out=size)
    xp.maximum(size, LEAST_SIZE, out=size)
    xp.greater(true, 0, out=slope)
    xp.multiply(slope, weight, out=slope)
    xp.multiply(slope, 2 / len(true), out=slope)
    xp.divide(slope, size, out=slope)
    xp.copyto(slopes[0], slope)
    xp.multiply(slope, overlap, out=slope)
    xp.divide(slope, size, out=slopes[1])
    slopes[2].fill(1)


def _shift(xp: Backend, scores: Array, out: Array, line: Array) -> None:
    """The scores transposed, less each one's maximum, so that exp cannot overflow."""
    xp.copyto(out, scores.T)
    xp.max(out, axis=0, out=line)
    xp.subtract(out, line, out=out)
