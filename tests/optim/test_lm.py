import tracemalloc

import numpy as np
import pytest
from budget.tools import assert_sound, bits, small_backend, train_within
from oracle import torch_twin
from support import extra

import minnet
from minnet import LM, layers
from minnet.advice import Advice, advice_in
from minnet.backend import get_backend
from minnet.engine import Batch
from minnet.optim import cholesky
from minnet.runtime.session import open_session

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
Y = np.column_stack([np.tanh(X[:, 0] - X[:, 1]), np.tanh(X[:, 2])]) + RANDOM.normal(0, 0.1, (60, 2))
NET = minnet.feedforward(4)
EXACTLY = {"dtype": "float64", "scale": None}
MIXED = minnet.Sequential(
    *(layers.Dense(5), layers.ReLU(), layers.Dense(4), layers.Sigmoid()),
    *(layers.Projection(3), layers.Tanh(), layers.Flatten(), layers.Dense()),
)


def torch_errors(model):
    """The errors and their Jacobian, as functions of the flat weights."""
    torch, twin = extra("torch"), torch_twin(model)
    shapes = {key: value.shape for key, value in twin.named_parameters()}

    def errors(w):
        pieces = w.split([shape.numel() for shape in shapes.values()])
        state = {key: piece.reshape(shapes[key]) for key, piece in zip(shapes, pieces, strict=True)}
        return (torch.func.functional_call(twin, state, torch.tensor(X)) - torch.tensor(Y)).ravel()

    def jacobian(w):
        return torch.autograd.functional.jacobian(errors, torch.tensor(w), vectorize=True).numpy()

    return lambda w: errors(torch.tensor(w)).numpy(), jacobian


@pytest.mark.parametrize("options", [{}, {"chunk_size": 16}, {"reference": True}], ids=str)
def test_the_sums_are_those_of_pytorchs_jacobian(options):
    model = minnet.build(MIXED, (X, Y), **EXACTLY)
    plan = minnet.plan(model, (X, Y), optimizer="lm", **{"chunk_size": 32} | options)
    with open_session(plan.layout, model.slab) as session:
        with session.feed(plan.request.source, range(60)) as feed:
            session.run("training", Batch(60, 60), feed=feed)
        jj, je = (session.xp.to_host(session.arrays[name]) for name in ("hessian", "gradients"))
    e, j = (function(model.host_vector()) for function in torch_errors(model))
    np.testing.assert_allclose(jj, j.T @ j, rtol=1e-10, atol=1e-13)
    np.testing.assert_allclose(je, j.T @ e, rtol=1e-10, atol=1e-13)


def test_bayes_takes_the_steps_of_foresee_and_hagan():
    model = minnet.build(NET, (X, Y), **EXACTLY)
    errors, jacobian = torch_errors(model)
    w, alpha, beta, mu = model.host_vector().copy(), 1e-4, 1, 0.005
    eye = np.eye(len(w))

    def f(w):
        return beta * errors(w) @ errors(w) + alpha * w @ w

    for _ in range(4):
        j = jacobian(w)
        curvature, slope = beta * j.T @ j + alpha * eye, beta * j.T @ errors(w) + alpha * w
        while f(trial := w - np.linalg.solve(curvature + mu * eye, slope)) >= f(w):
            mu *= 10
        w, mu, decay = trial, mu / 10, alpha / beta
        gamma = len(w) - alpha * np.trace(np.linalg.inv(curvature))
        beta = (Y.size - gamma) / (2 * errors(w) @ errors(w))
        alpha = min(gamma / (2 * w @ w), 2 * decay * beta)
    run = minnet.train(model, (X, Y), optimizer="bayes", epochs=4)
    np.testing.assert_allclose(run.model.host_vector(), w, rtol=1e-6)


def test_it_reaches_scipys_minimum():
    net = minnet.feedforward(2)
    model = minnet.train(net, (X, Y), epochs=30, **EXACTLY).model  # into one minimum's valley
    errors, jacobian = torch_errors(model)
    start, tight = model.host_vector().copy(), dict.fromkeys(("ftol", "xtol", "gtol"), 1e-13)
    theirs = extra("scipy.optimize").least_squares(errors, start, jacobian, method="lm", **tight)
    run = minnet.train(model, (X, Y), optimizer="lm")
    assert run.history["loss"][-1] == pytest.approx(np.mean(theirs.fun**2), rel=1e-9)
    np.testing.assert_allclose(run.model.host_vector(), theirs.x, atol=1e-4)
    assert run.epochs < 50


@pytest.mark.parametrize("size", [1, 32, 33, 70])
def test_the_inverse_factor_is_numpys(size):
    j = np.random.default_rng(size).normal(size=(50, size))
    a, r = j.T @ j, np.full((size, size), np.nan)
    spare = np.full(cholesky.cholesky_spare(size), np.nan)
    cholesky.inverse_cholesky(get_backend("numpy"), a, 0.5, r, spare)
    wanted = np.linalg.inv(np.linalg.cholesky(a + 0.5 * np.eye(size)))
    np.testing.assert_allclose(r, wanted, atol=1e-12)
    cholesky.inverse_cholesky(get_backend("numpy"), -a, 0.5, r, spare)
    assert np.isnan(r[-1, -1])


def test_bayes_follows_a_wavy_curve_and_ignores_noise():
    x = np.linspace(-1, 1, 41)[:, None]
    y = np.sin(9 * x) * np.exp(-(x**2)) + x
    net = minnet.feedforward(10)
    run = minnet.train(net, (x, y), optimizer="bayes", epochs=100)
    assert run.model.evaluate((x, y))["mse"] < 0.005**2

    noisy = x + np.random.default_rng(0).normal(0, 0.3, x.shape)
    bayes, plain = (minnet.train(net, (x, noisy), optimizer=o, epochs=150) for o in ("bayes", "lm"))
    assert bayes.model.evaluate((x, x))["mse"] < plain.model.evaluate((x, x))["mse"] / 2
    assert "effective weights" in bayes.stop_reason


@pytest.mark.parametrize("optimizer", ["lm", "bayes"])
def test_every_budget_and_thread_count_gives_the_same_bits(optimizer):
    options = {"optimizer": optimizer, "epochs": 3, "validation": 0.2, "backend": small_backend()}
    plans = list(minnet.plan(MIXED, (X, Y), threads=2, **options).alternatives())
    assert len(plans) > 1
    expected = bits(train_within(MIXED, (X, Y), threads=1, **options))
    for plan in plans:
        assert_sound(plan)
        assert bits(train_within(MIXED, (X, Y), budget=plan.peak, threads=2, **options)) == expected


def test_a_simulated_gpu_agrees_and_debug_finds_no_fault():
    options = {"optimizer": "bayes", "epochs": 2, "dtype": "float64", "debug": True}
    cpu, gpu = (train_within(MIXED, (X, Y), backend=b, **options) for b in ("numpy", "sim:8gb"))
    np.testing.assert_allclose(gpu.model.host_vector(), cpu.model.host_vector(), atol=1e-9)


def test_frozen_layers_have_no_columns():
    model = minnet.build(NET, (X, Y), **EXACTLY)
    run = minnet.train(model, (X, Y), optimizer="lm", freeze="encoder")
    hidden = np.column_stack([model.forward(X, layer=1), np.ones(60)])
    np.testing.assert_allclose(
        run.model.predict(X), hidden @ np.linalg.lstsq(hidden, Y)[0], atol=1e-6
    )
    assert run.plan.buffer("hessian").shape == (10, 10)


def test_no_matrix_is_made_outside_the_arena():
    highest = {}

    def trace(epoch):  # only an epoch is traced: the final scoring makes a reader of its own
        highest[epoch.number] = tracemalloc.get_traced_memory()[1]
        if epoch.number == 3:
            tracemalloc.start()

    try:
        run = train_within(
            minnet.feedforward(50),
            (X, Y),
            optimizer="bayes",
            epochs=4,
            callbacks=trace,
            backend="numpy",
        )
    finally:
        tracemalloc.stop()
    assert 0 < highest[4] < 64 * 1024 < run.plan.buffer("hessian").size / 10


@pytest.mark.parametrize("optimizer", ["lm", "bayes"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(optimizer, tmp_path):
    options = {"optimizer": optimizer, "validation": 0.2}
    minnet.train(NET, (X, Y), epochs=3, checkpoint=tmp_path, **options)
    resumed = minnet.train(NET, (X, Y), epochs=6, checkpoint=tmp_path, **options)
    assert len(resumed.usage) == 3
    assert bits(resumed) == bits(minnet.train(NET, (X, Y), epochs=6, **options))


@pytest.mark.parametrize("optimizer", ["lm", "bayes"])
@pytest.mark.parametrize("rows", [1, 8, 60])
def test_constant_targets_and_exact_fits_end_cleanly(optimizer, rows):
    for y in (np.full(rows, 2.5), X[:rows, 0]):
        run = minnet.train(minnet.feedforward(()), (X[:rows], y), optimizer=optimizer)
        np.testing.assert_allclose(run.model.predict(X[:rows]), y, atol=1e-3)
        assert run.epochs < 100


@pytest.mark.parametrize(
    ("net", "data", "options", "words"),
    [
        (NET, (X, np.arange(60) % 3), {}, "these targets are classes"),
        (NET, (X, Y), {"loss": "huber"}, "the loss is huber"),
        (minnet.cnn(2), (np.ones((4, 4, 4, 1)), Y[:4]), {}, "has a Conv2d"),
        (minnet.feedforward(200), (X, Y), {"budget": "4MiB"}, "hessian"),
        (minnet.feedforward(9000), (X, Y), {"backend": "sim:8gb"}, "hessian of 54,002 weights"),
    ],
)
def test_what_it_cannot_do_is_refused_with_an_offer_of_scg(net, data, options, words):
    with pytest.raises(minnet.MinnetError, match=words) as caught:
        minnet.train(net, data, optimizer="lm", **options)
    assert Advice("optimizer", "scg") in advice_in(caught.value)
    minnet.plan(net, data, optimizer="scg", **options)


def test_whole_numbers_that_were_taken_for_classes_are_offered_regression():
    data = X, np.arange(len(X)) % 4
    with pytest.raises(minnet.UsageError, match="scg") as caught:
        minnet.plan(NET, data, optimizer="lm")
    assert Advice("task", "regression") in advice_in(caught.value)
    minnet.plan(NET, data, optimizer="lm", task="regression")


def test_matlabs_names_are_understood():
    names = {"trainlm": LM(), "TRAINBR": LM(bayes=True), "trainscg": minnet.SCG()}
    for name, optimizer in names.items():
        assert minnet.plan(NET, (X, Y), optimizer=name).request.recipe.optimizer == optimizer


@pytest.mark.parametrize("setting", [{"bayes": "yes"}, {"damping": 0}, {"tolerance": 1}], ids=str)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(minnet.UsageError, match=next(iter(setting))):
        LM(**setting)
