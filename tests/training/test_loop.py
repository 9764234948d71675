"""Epochs, validation, early stopping, callbacks, and what a run leaves as it was."""

import threading

import numpy as np
import pytest
from nets_under_test import build
from oracle import assert_close, assert_same_bits
from threadpoolctl import threadpool_info, threadpool_limits

import minnet
from minnet import SGD, Adam, Sequential, feedforward
from minnet.layers import BatchNorm, Dense

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 8))
NOISY = X, (X[:, 0] + RANDOM.normal(size=120) > 0).astype(int)
VALUES = X, 100 + 30 * X[:, 0] * X[:, 1]


@pytest.mark.parametrize("optimizer", ["scg", "adam"])
def test_validation_is_the_split_of_the_same_seed(optimizer, minnet_backend):
    options = {"optimizer": optimizer, "epochs": 3, "seed": 5, "backend": minnet_backend}
    options["monitor"] = "last"
    run = minnet.train(feedforward(4), NOISY, validation=0.25, patience=None, **options)
    rest, part = minnet.split(NOISY, 0.25, seed=5)
    assert_same_bits(run.model, minnet.train(feedforward(4), rest, **options).model)
    scores = run.model.evaluate(part)
    assert list(run.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert run.history["val_loss"][2:] == pytest.approx([scores["loss"]])
    assert run.history["val_accuracy"][2:] == pytest.approx([scores["accuracy"]])


def test_validation_leaves_running_statistics_alone():
    net = Sequential(Dense(4), BatchNorm(), Dense())
    watched = minnet.train(net, VALUES, validation=(X + 9, VALUES[1]), epochs=4, monitor="last")
    assert_same_bits(watched.model, minnet.train(net, VALUES, epochs=4).model)


@pytest.mark.parametrize("options", [{}, {"optimizer": Adam(0.03), "epochs": 200}])
def test_patience_returns_the_best_weights(options, minnet_backend):
    rest, part = minnet.split(NOISY, 0.3)
    options = options | {"backend": minnet_backend}
    run = minnet.train(feedforward(20), rest, validation=part, patience=6, **options)
    losses = run.history["val_loss"]
    assert "patience" in run.stop_reason
    assert run.best_epoch == np.argmin(losses) + 1
    failures = set(losses[run.best_epoch :]) - {min(losses)}  # a rejected step is not one
    assert len(failures) == 6
    assert run.model.evaluate(part)["loss"] == pytest.approx(min(losses))


def test_patience_without_validation_watches_the_loss():
    optimizer = SGD(lambda epoch: 0.1 if epoch < 3 else 0)
    options = {"batch_size": 120, "shuffle": False, "epochs": 50}
    run = minnet.train(feedforward(4), NOISY, optimizer=optimizer, patience=2, **options)
    assert (run.best_epoch, run.epochs) == (4, 6)


@pytest.mark.parametrize("optimizer", ["scg", "sgd"])
def test_callbacks_see_each_epoch_and_can_stop(optimizer):
    seen, options = [], {"optimizer": optimizer, "validation": 0.2, "patience": None}

    def watch(epoch):
        seen.append((epoch.number, epoch.scores["val_loss"], epoch.model.predict_proba(X)))

    callbacks = [watch, lambda epoch: epoch.number == 3]
    run = minnet.train(feedforward(4), NOISY, callbacks=callbacks, **options)
    assert [entry[:2] for entry in seen] == list(enumerate(run.history["val_loss"], 1))
    assert (run.epochs, run.stop_reason) == (3, "a callback stopped it")
    shorter = minnet.train(feedforward(4), NOISY, epochs=2, **options)
    np.testing.assert_array_equal(seen[1][2], shorter.model.predict_proba(X))


def test_a_callback_gives_its_reason_and_other_results_stop_nothing():
    run = minnet.train(
        feedforward(4), NOISY, epochs=9, callbacks=lambda epoch: epoch.stop("enough")
    )
    assert (run.epochs, run.stop_reason) == (1, "enough")
    assert minnet.train(feedforward(4), NOISY, epochs=3, callbacks=lambda epoch: 7).epochs == 3


def test_the_bar_counts_steps_on_standard_error(capsys):
    minnet.train(feedforward(4), NOISY, batch_size=50, epochs=2, progress=True)
    shown = capsys.readouterr()
    assert "6/6" in shown.err
    assert "loss" in shown.err
    assert not shown.out
    minnet.train(feedforward(4), NOISY, batch_size=50, epochs=2)
    assert "6/6" not in capsys.readouterr().err


def test_the_seed_decides_the_order():
    model = minnet.build(feedforward(4), NOISY)

    def weights(**options):
        return minnet.train(model, NOISY, batch_size=8, epochs=1, **options).model.state_dict()

    assert_same_bits(weights(seed=1), weights(seed=1))
    assert_same_bits(weights(seed=1, shuffle=False), weights(seed=2, shuffle=False))
    assert not np.array_equal(weights(seed=1)["0.weight"], weights(seed=2)["0.weight"])


def test_no_epochs_give_the_built_model():
    run = minnet.train(feedforward(4), NOISY, epochs=0, seed=3)
    assert_same_bits(run.model, minnet.build(feedforward(4), NOISY, seed=3))


def test_a_model_trains_on_from_where_it_was(minnet_backend):
    options = {"optimizer": SGD(0.1), "shuffle": False, "backend": minnet_backend}
    half = minnet.train(feedforward(4), VALUES, epochs=2, **options).model
    whole = minnet.train(feedforward(4), VALUES, epochs=4, **options).model
    assert_same_bits(minnet.train(half, VALUES, epochs=2, **options).model, whole)


def test_a_model_keeps_its_scaling_and_classes_on_other_data():
    model = minnet.build(feedforward(4), (X, np.array(["a", "b", "c"] * 40)))
    run = minnet.train(model, (X * 5 + 1, np.array(["c", "b"] * 60)), optimizer=SGD(0), epochs=1)
    assert run.model.classes == ["a", "b", "c"]
    np.testing.assert_array_equal(run.model.forward(X), model.forward(X))


def test_arguments_are_left_as_they_were():
    x, y, weights = X.copy(), NOISY[1].copy(), np.array([1.0, 3.0])
    model = minnet.build(Sequential(Dense(4), BatchNorm(), Dense()), (x, y))
    before = model.state_dict()
    for use in (minnet.train, minnet.plan, minnet.gradients):
        use(model, (x, y), class_weights=weights)
    assert_same_bits(model, before)
    assert_same_bits({0: x, 1: y, 2: weights}, {0: X, 1: NOISY[1], 2: np.array([1.0, 3.0])})
    assert x.flags.writeable


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_is_left_as_it_was(fails):
    def settings():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        draws = np.random.get_state()[1].tobytes(), np.random.get_state()[2]
        return pools, np.geterr(), np.getbufsize(), draws, set(threading.enumerate())

    def callback(epoch):
        if fails:
            raise KeyError("mine")

    data = minnet.synthetic(8, (32, 32, 3), 3, masks=True)
    options = {"epochs": 1, "threads": 2, "progress": True, "callbacks": callback}
    with threadpool_limits(2, "blas"), np.errstate(all="raise"):
        np.setbufsize(4096)
        before = settings()
        if fails:
            with pytest.raises(KeyError, match="mine"):
                minnet.train(minnet.segnet((16,)), data, **options)
        else:
            minnet.train(minnet.segnet((16,)), data, **options).model.evaluate(data)
        assert settings() == before


def test_running_statistics_start_afresh_after_ten_steps():
    x, y = X[:60], X[:60]
    options = {"optimizer": SGD(0), "batch_size": 4, "epochs": 1, "shuffle": False}
    state = minnet.train(build(Sequential(BatchNorm()), x, y), (x, y), **options).model.state_dict()
    later = x[40:].reshape(5, 4, 8)
    np.testing.assert_allclose(state["0.running_mean"], later.mean(axis=(0, 1)))
    np.testing.assert_allclose(state["0.running_var"], later.var(axis=1, ddof=1).mean(axis=0))


def test_scg_gives_batch_norm_the_statistics_of_its_final_weights():
    model = build(Sequential(Dense(4), BatchNorm(), Dense()), *VALUES)
    model = minnet.train(model, VALUES, optimizer="scg", epochs=5).model
    inputs, state = model.forward(X, layer=0), model.state_dict()
    wanted = {"1.running_mean": inputs.mean(axis=0), "1.running_var": inputs.var(axis=0, ddof=1)}
    assert_close({key: state[key] for key in wanted}, wanted, 1e-10)


def test_a_model_that_a_callback_kept_outlives_ctrl_c(minnet_backend):
    kept = []

    def keep_and_interrupt(epoch):
        kept.append(epoch.model)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        minnet.train(
            feedforward(4), VALUES, epochs=9, callbacks=keep_and_interrupt, backend=minnet_backend
        )
    whole = minnet.train(feedforward(4), VALUES, epochs=1, backend=minnet_backend).model
    assert_same_bits(kept[0], whole)
    assert (kept[0].predict(X) == whole.predict(X)).all()


def test_patience_says_so_when_no_epoch_had_a_score():
    net, overflowing = feedforward(64, activation="relu"), (np.sign(X) * 3e38, VALUES[1])
    options = {"optimizer": "adam", "scale": None, "patience": 2}
    with pytest.warns(minnet.MinnetWarning, match="not finite"):
        run = minnet.train(net, VALUES, validation=overflowing, **options)
    assert (run.epochs, run.best_epoch) == (2, None)
    assert "finite number in no epoch" in run.stop_reason


def test_numpy_s_error_settings_do_not_reach_the_running_statistics():
    """A constant input's variance decays until it underflows."""
    data, net = (X * (np.arange(8) > 0), VALUES[1]), Sequential(BatchNorm(), Dense())
    model = minnet.build(net, data)
    state = model.state_dict() | {"0.running_var": np.full(8, 2e-38)}
    model = minnet.build(net, data, weights=state)
    with np.errstate(all="raise"):
        run = minnet.train(model, data, epochs=1, batch_size=12)
    assert run.model.state_dict()["0.running_var"][0] < np.finfo(np.float32).tiny
