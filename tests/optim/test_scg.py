import math
import warnings

import numpy as np
import pytest
from support import extra

import minnet
from minnet import SCG

UNBOUNDED = SCG(goal=-math.inf)
_rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0]
HESSIAN = _rotation * np.geomspace(1, 100, 12) @ _rotation.T
PULL = np.arange(12.0)


def rosenbrock(w):
    x, y = w
    gradient = [-400 * x * (y - x**2) - 2 * (1 - x), 200 * (y - x**2)]
    return 100 * (y - x**2) ** 2 + (1 - x) ** 2, np.array(gradient)


def quadratic(w):
    return w @ HESSIAN @ w / 2 - PULL @ w, HESSIAN @ w - PULL


def double_well(w):
    return (w**4 - w**2).sum(), 4 * w**3 - 2 * w


BOWLS = {
    "rosenbrock": (rosenbrock, np.array([-1.2, 1.0]), np.ones(2)),
    "quadratic": (quadratic, np.ones(12), np.linalg.solve(HESSIAN, PULL)),
}


@pytest.mark.parametrize(("function", "start", "minimum"), BOWLS.values(), ids=BOWLS)
def test_it_reaches_the_known_minimum(function, start, minimum):
    before = start.copy()
    point, _, reason = UNBOUNDED.minimize(function, start, iterations=200)
    np.testing.assert_allclose(point, minimum, atol=1e-5)
    assert "gradient" in reason
    assert np.array_equal(start, before)


@pytest.mark.parametrize("name", BOWLS)
def test_it_reaches_what_paramz_reaches(name):
    function, start, _ = BOWLS[name]
    with warnings.catch_warnings(action="ignore"):
        theirs, values, *_ = extra("paramz.optimization.scg").SCG(
            lambda w: function(w)[0],
            lambda w: function(w)[1],
            start.copy(),
            maxiters=5000,
            **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-16),
        )
    point, value, _ = UNBOUNDED.minimize(function, start)
    np.testing.assert_allclose(point, theirs, atol=1e-4)
    assert value <= values[-1] + 1e-9


def test_on_a_quadratic_it_takes_the_steps_of_conjugate_gradients():
    """After k of them, the best point in the span of g, Hg, ... H^(k-1) g."""
    span = np.column_stack([np.linalg.matrix_power(HESSIAN, k) @ PULL for k in range(5)])
    basis = np.linalg.qr(span)[0]
    best = basis @ np.linalg.solve(basis.T @ HESSIAN @ basis, basis.T @ PULL)
    point, *_ = UNBOUNDED.minimize(quadratic, np.zeros(12), iterations=5)
    np.testing.assert_allclose(point, best, atol=1e-5)


def test_negative_curvature_is_crossed():
    assert UNBOUNDED.minimize(double_well, [0.1])[1] == pytest.approx(-0.25, abs=1e-12)


def test_a_stationary_start_stops_at_once():
    calls = []
    point, _, reason = UNBOUNDED.minimize(lambda w: calls.append(1) or double_well(w), [0.0])
    assert (point[0], len(calls)) == (0, 1)
    assert "gradient" in reason


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_step_that_overflows_is_rejected(dtype):
    def cliff(w):
        return (100 - w + np.exp(w - 100)).sum(), np.exp(w - 100) - 1

    point, value, _ = SCG().minimize(cliff, np.zeros(1, dtype))
    assert point[0] == pytest.approx(100, abs=1e-2)
    assert value == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda w: ((w**4).sum(), 4 * w**3),
        lambda w: (np.exp(w).sum(), np.exp(w)),
        lambda w: (np.abs(w).sum(), np.sign(w)),
        lambda w: (1e-161 * w.sum(), np.full_like(w, 1e-161)),
        lambda w: (-(w**2).sum(), -2 * w),
        lambda w: (w.sum(), -np.ones_like(w)),
    ],
    ids=["flat bottom", "no bottom", "kink", "faint slope", "hill", "wrong gradient"],
)
def test_with_no_tolerance_it_still_ends_cleanly(function, dtype):
    start = np.array([1.0, -0.7], dtype)
    point, value, _ = SCG(goal=-math.inf, min_gradient=0).minimize(function, start, 600)
    assert np.isfinite(point).all()
    assert value <= function(start)[0]


def test_a_goal_may_be_negative():
    _, value, reason = SCG(goal=-0.2).minimize(double_well, [0.1])
    assert value <= -0.2
    assert "goal of -0.2" in reason


def bits(count):
    x = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)
    return x, x.sum(axis=1).astype(int) % 2


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_four_bit_parity(task, minnet_backend):
    x, y = bits(4)
    options = {"optimizer": SCG(goal=1e-3), "task": task, "backend": minnet_backend}
    run = minnet.train(minnet.feedforward(8), (x, y), **options)
    assert np.array_equal(np.round(run.model.predict(x)), y)
    assert "goal" in run.stop_reason


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_xor_is_learnt(dtype):
    solved = 0
    for seed in range(20):
        run = minnet.train(minnet.feedforward(3), bits(2), seed=seed, dtype=dtype, epochs=60)
        losses = np.array(run.history["loss"])
        assert np.isfinite(losses).all()
        assert (np.diff(losses) <= 0).all()
        assert all(np.isfinite(array).all() for array in run.model.state_dict().values())
        assert any(word in run.stop_reason for word in ("goal", "gradient", "no step", "epochs"))
        solved += run.history["accuracy"][-1] == 1
    assert solved >= 15


def test_a_linear_net_finds_the_least_squares_fit():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(300, 5)), random.normal(size=300)
    model = minnet.train(minnet.feedforward(()), (x, y), optimizer="scg", dtype="float64").model
    design = np.column_stack([x, np.ones(300)])
    np.testing.assert_allclose(model.predict(x), design @ np.linalg.lstsq(design, y)[0], atol=1e-5)


def test_weight_decay_makes_a_linear_net_ridge_regression():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(30, 5)), random.normal(2, size=30)
    options = {"optimizer": SCG(weight_decay=0.5), "dtype": "float64", "scale": None}
    run = minnet.train(minnet.feedforward(()), (x, y), **options)
    design = np.column_stack([x, np.ones(30)])
    ridge = np.linalg.solve(2 * design.T @ design / 30 + 0.5 * np.eye(6), 2 * design.T @ y / 30)
    np.testing.assert_allclose(run.model.host_vector(), ridge, atol=1e-5)
    assert run.history["loss"][-1] == pytest.approx(np.mean((design @ ridge - y) ** 2), rel=1e-4)
