"""The built-in losses, their gradients and their counts, in one or two kernels.

Each sums as `Partials` describes. The *terms* of a thread are its four totals, three counts for its
column, and Dice's three sums: see losses/totals.py.
"""

from typing import Any

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job, Scratch
from minnet.losses import (
    AbsoluteError,
    Binary,
    CrossEntropy,
    Dice,
    Focal,
    Huber,
    Loss,
    SquaredError,
)
from minnet.losses.classes import LEAST_SIZE
from minnet.nets.builder import EVERY_SAMPLE, Builder
from minnet.tuned.cuda.steps import Partials, add_pieces, in_a_call, stand_in

THREADS = 2**15  # each leaves ten sums, so they are fewer than elsewhere
TOTALS, BY_CLASS = 4, 3
OF_CLASSES = {CrossEntropy: "entropy", Focal: "focal", Dice: "dice"}
OF_VALUES = {SquaredError: "squared", AbsoluteError: "absolute", Huber: "huber", Binary: "binary"}

BEGIN = """
    const int c = at % width;
    double total[4] = {}, count[3] = {}, overlap[3] = {};
    for (unsigned k = at; k < length; k += threads) {
"""
END = """
    }
    for (int n = 0; totals && n < 4; ++n) totals[at * 4 + n] = total[n];
    for (int n = 0; counts && n < 3; ++n) counts[(at / width * 3 + n) * width + c] = count[n];
    for (int n = 0; shares && n < 3; ++n) shares[(at / width * 3 + n) * width + c] = overlap[n];
"""
SUMS = "double* totals, double* counts, double* shares, int width, int length"

VALUES = Kernel(
    "value_loss",
    f"const T* y, const T* targets, T* dy, {SUMS}, "
    "int squared, int absolute, int huber, int binary",
    BEGIN
    + """
        const T score = y[k], target = targets[k], error = score - target;
        double loss = 0;
        T slope = 0;
        if (squared) loss += error * error, slope += 2 * error;
        if (absolute) loss += fabs(error), slope += error > 0 ? 1 : error < 0 ? -1 : error;
        if (huber) {
            const T held = error > 1 ? 1 : error < -1 ? -1 : error;
            loss += held * (2 * double(error) - held) / 2, slope += held;
        }
        if (binary) {
            loss += double(score < 0 ? 0 : score) - score * target + log1p(exp(-fabs(score)));
            slope += 1 / (1 + exp(-score)) - target;
            const bool truth = target > T(0.5), guess = score > 0;
            total[2] += truth == guess, total[3] += 1;
            count[0] += truth, count[1] += guess, count[2] += truth && guess;
        }
        total[0] += loss, total[1] += 1;
        if (dy) dy[k] = slope;
    """
    + END,
)

# Dice's slope in the probability of class c, from the whole batch's sums.
DICE = f"""
    auto dice_slope = [&](int c, int label) {{
        const double size = fmax(batch[c] + batch[width + c], {LEAST_SIZE});
        return T((batch[2 * width + c] / size - (c == label)) / size * 2 / width);
    }};
"""
ROWS = Kernel(
    "class_rows",
    "const T* y, const L* targets, const double* batch, T* rows, int width",
    DICE
    + """
    const T* scores = y + at * width;
    int guess = 0;
    for (int c = 1; c < width; ++c) if (scores[c] > scores[guess]) guess = c;
    T sum = 0, slopes = 0;
    for (int c = 0; c < width; ++c) {
        const T share = exp(scores[c] - scores[guess]);
        sum += share;
        if (batch) slopes += share * dice_slope(c, targets[at]);
    }
    rows[3 * at] = guess, rows[3 * at + 1] = log(sum), rows[3 * at + 2] = slopes / sum;
    """,
)
CLASSES = Kernel(
    "class_loss",
    "const T* y, const L* targets, const T* rows, const T* class_weights, const double* batch, "
    f"const T* batch_weight, T* dy, {SUMS}, int entropy, int focal",
    DICE
    + BEGIN
    + """
        const int row = k / width, label = targets[row], guess = rows[3 * row];
        T slope = 0;
        if (label != -1) total[3] += c == 0, count[1] += c == guess;
        if (label >= 0) {
            const T* scores = y + row * width;
            auto log_p = [&](int c) { return scores[c] - scores[guess] - rows[3 * row + 1]; };
            const T p = exp(log_p(c)), right = exp(log_p(label)), rest = 1 - right;
            const T weight = class_weights ? class_weights[label] : 1;
            const T pull = entropy + (focal ? rest * (rest - 2 * right * log_p(label)) : 0);
            slope = weight * pull * (p - (c == label));
            if (batch) slope += *batch_weight * p * (dice_slope(c, label) - rows[3 * row + 2]);
            if (c == label) {
                total[0] -= double(log_p(c)) * weight * (entropy + focal * rest * rest);
                total[1] += weight, total[2] += c == guess;
                count[0] += 1, count[2] += c == guess, overlap[0] += 1, overlap[2] += p;
            }
            overlap[1] += p;
        }
        if (dy) dy[k] = slope;
    """
    + END,
)


def replace_loss(graph: Builder, loss: Loss) -> None:
    """Stand in for the latest step, if the loss is built in."""
    reads, sums = graph.steps[-1].reads, graph.steps[-1].sums
    kinds, y = {type(term) for term in loss.terms}, reads["y"]
    known: dict[Any, str] = OF_CLASSES if "classes" in reads else OF_VALUES
    if not kinds <= known.keys() or len(kinds) < len(loss.terms):
        return
    width, partials = y.shape[-1], Partials(graph, y, TOTALS + 2 * BY_CLASS, threads=THREADS)
    flags = {flag: kind in kinds for kind, flag in known.items()}

    def launch(xp: CupyBackend, job: Job, room: Array, adder: Array, **arrays: Array) -> None:
        outs = {part: arrays.pop(part) for part in sums}
        pieces = partials.pieces(arrays["y"].size)
        threads, length, found = pieces * width, arrays["y"].size, {}
        for part, out in outs.items():
            rows = threads if part == "totals" else pieces
            found[part], room = room[: rows * out.size].reshape(rows, -1), room[rows * out.size :]
        if known is OF_CLASSES:
            ROWS(xp, length // width, width=width, **arrays)
        given = {"shares" if part == "batch" else part: one for part, one in found.items()}
        kernel = CLASSES if known is OF_CLASSES else VALUES
        kernel(xp, threads, width=width, length=length, **arrays, **given, **flags)
        for part, out in outs.items():
            add_pieces(xp, found[part], adder, out)

    scratch = {"room": partials.scratch}
    if known is OF_CLASSES:
        scratch["rows"] = Scratch(3 * in_a_call(y) // width, graph.dtype, EVERY_SAMPLE)
    stand_in(graph, launch, scratch, partials.adder(per_piece=width))
