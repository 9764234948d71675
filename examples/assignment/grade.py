"""Grades the assignment: `pytest examples/assignment/grade.py [--answers=FILE]`.

Its name does not begin with test_, so pytest runs it only when asked to.
"""

import inspect
import math
import numbers
import tracemalloc

import numpy as np
import pytest

import minnet
from minnet.layers import Dense
from minnet.testing import CheckFailed, compare_backends, gradcheck

EVERYWHERE = {"budget": "256MiB", "threads": 1, "backend": "numpy"}  # the same plan on any machine


def require(condition, message):
    if not condition:
        pytest.fail(message, pytrace=False)


def number(value):
    require(isinstance(value, numbers.Real), f"Return one number, and not {value!r}.")
    return value


def peak_of(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_1_fixed_bytes(answers):
    for widths, optimizer, hint in [
        ([15, 16, 16], "sgd", "Count the biases and the gradients, at 4 bytes each."),
        ([15, 16, 16], "adam", "How many numbers does Adam keep for each weight?"),
        ([15, 16, 16], "scg", "SCG keeps three numbers for each weight."),
        ([7, 5, 3], "adam", "Round each vector up to 64 bytes, and then add them."),
        ([100, 30, 20, 9, 2], "scg", "A net may have any number of layers."),
    ]:
        data = np.zeros((4, widths[0])), np.full((4, widths[-1]), 0.5)
        net = minnet.feedforward(tuple(widths[1:-1]))
        plan = minnet.plan(net, data, optimizer=optimizer, task="regression", **EVERYWHERE)
        wanted = plan.buffer("weights").size + plan.buffer("gradients").size
        wanted += plan.by_kind["optimizer"]
        found = number(answers.fixed_bytes(list(widths), optimizer))
        require(
            found == wanted,
            f"fixed_bytes({widths}, {optimizer!r}) gave {found}, and the plan has {wanted}. {hint}",
        )


def test_2_fullest_step(answers):
    for lifetimes, wanted, hint in [
        ([(0, 3, 10), (1, 2, 10), (4, 5, 15)], 1, "Add up the sizes, and return the step."),
        ([(0, 2, 1), (1, 2, 1), (3, 4, 9)], 3, "Count bytes, and not buffers."),
        ([(0, 2, 10), (2, 4, 10), (5, 6, 15)], 5, "A buffer is no longer alive at its end."),
        ([(6, 7, 10), (2, 4, 10), (8, 9, 10)], 2, "Of steps that tie, give the earliest."),
    ]:
        found = number(answers.fullest_step(list(lifetimes)))
        require(found == wanted, f"fullest_step({lifetimes}) gave {found}, not {wanted}. {hint}")

    plan = minnet.plan(minnet.cnn((8, 8)), minnet.synthetic(8, (16, 16, 3), 2), **EVERYWHERE)
    found = answers.fullest_step([(one.start, one.end, one.size) for one in plan.buffers])
    require(found == plan.peak_step, f"A real plan is fullest at {plan.peak_step}, not at {found}.")


def test_3_batch_variance(answers):
    far = 10**9
    for chunks, hint in [
        ([[0, 2, 10, 12]], "Divide by n, as np.var does, and loop over the chunks only once."),
        ([[0, 2], [10, 12]], "The chunks' means differ, and that is variance too."),
        ([[0], [2, 10, 12], [5, 7]], "A longer chunk counts for more."),
        (
            [[far, far + 2], [far + 10, far + 12]],
            "mean(x²) - mean(x)² loses its digits here. Work with distances from a mean.",
        ),
    ]:
        wanted = np.concatenate(chunks, dtype="float64").var()
        found = number(answers.batch_variance(np.array(chunk, "float64") for chunk in chunks))
        require(
            math.isclose(found, wanted, rel_tol=1e-6),
            f"The chunks {chunks} gave {found}, and their variance is {wanted}. {hint}",
        )

    count, length = 100, 4000
    peak = peak_of(answers.batch_variance, (np.arange(float(length)) for _ in range(count)))
    require(
        peak < count * length * 8 / 4,
        f"The values are right, but you held {peak / (length * 8):.0f} chunks' worth of memory. "
        "Carry a few numbers from one chunk to the next, and let the chunk go.",
    )


def test_4_smallest_budget(answers):
    net, data = minnet.segnet((8, 16)), minnet.synthetic(32, (48, 64, 3), 4, masks=True)

    def plan_within(budget):
        return minnet.plan(net, data, batch_size=32, **EVERYWHERE | {"budget": budget})

    plan = plan_within(EVERYWHERE["budget"])
    for allowed in (0.3, 0, 2):
        found = number(answers.smallest_budget(plan, allowed))
        said = f"With extra_work={allowed} you gave {found:,} bytes"
        require(found >= plan.minimum, f"{said}, and nothing fits in that. Use each plan's peak.")
        work = plan_within(found).extra_work
        require(work <= allowed, f"{said}, but that budget costs {work:.2f} in extra work.")
        require(
            found == plan.minimum or plan_within(found - 1).extra_work > allowed,
            f"{said}, but less would do. Look through all of plan.alternatives().",
        )


def test_5_softsign(answers):
    layer = answers.Softsign()
    x = np.linspace(-4, 4, 36).reshape(9, 4)
    alone, net = minnet.Sequential(layer, Dense()), minnet.Sequential(Dense(4), layer, Dense())
    data = minnet.synthetic(9, (2, 2, 1), classes=2)
    try:
        model = minnet.build(alone, (x, x), task="regression", scale=None, backend="numpy")
        require(
            np.allclose(model.forward(x, layer=0), x / (1 + abs(x))),
            "forward must leave x / (1 + |x|) in y. Write through out=, and try a negative x.",
        )
        gradcheck(layer, shape=(5,), backend="numpy")
        minnet.train(net, data, optimizer="sgd", epochs=1, debug=True, **EVERYWHERE)
        compare_backends(net, data, backends=("numpy", "sim"))
    except (CheckFailed, minnet.MinnetError) as error:
        problem = str(error)
    else:
        problem = None
    require(problem is None, problem)
    require(
        "x" not in inspect.signature(layer.backward).parameters,
        "The layer is right, but backward asks for x, which keeps it alive. Find the slope from y.",
    )


def test_6_attend(answers):
    query = np.array([1.0, 0.0])
    for scores, hint in [
        ([[0, 1, 2]], "The weights must add up to 1."),
        ([[0, 1], [3, 2]], "When a higher score comes, shrink both of the sums so far."),
        ([[900, 901], [903, 902]], "exp overflows here. Subtract the top score first."),
        ([[900, 901], [3, 2]], "Subtract the top score so far, and not the tile's own."),
    ]:
        keys = np.array([[[score, 5.0] for score in tile] for tile in scores])
        values = np.arange(keys.size, dtype="float64").reshape(keys.shape)
        weights = np.exp(np.ravel(scores) - np.max(scores))
        wanted = weights @ values.reshape(-1, 2) / weights.sum()
        with np.errstate(all="ignore"):
            found = answers.attend(query, zip(keys, values, strict=True))
        require(
            np.shape(found) == wanted.shape and np.allclose(found, wanted),
            f"Tiles with the scores {scores} gave {found}, and not {wanted}. {hint}",
        )

    count, length = 200, 1000
    tiles = ((np.ones((length, 2)), np.ones((length, 2))) for _ in range(count))
    require(
        peak_of(answers.attend, query, tiles) < count * length * 8 / 4,
        "The values are right, but your memory grows with the number of keys. Carry only the top "
        "score and two sums from one tile to the next.",
    )
