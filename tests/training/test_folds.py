import pickle

import numpy as np
import pytest
from oracle import assert_same_bits
from support import extra

import minnet
from minnet import layers
from minnet.advice import Advice, advice_in
from minnet.data import as_dataset, splitting
from minnet.training import folds, search

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
Y = 100 * np.tanh(X[:, 0]) + 20 * X[:, 1] + RANDOM.normal(0, 10, 60)
LABELS = np.where(Y > 0, "up", "down")
NET = minnet.feedforward(3)
QUICK = {"folds": 3, "epochs": 4, "optimizer": minnet.SCG(weight_decay=0.01)}


@pytest.fixture(autouse=True)
def short_paths(monkeypatch):
    monkeypatch.setattr(search, "PRIORS", (30, 3, 0.3))
    monkeypatch.setattr(folds, "PATH_EPOCHS", 10)
    monkeypatch.setattr(search, "LONGER", (2,))
    monkeypatch.setattr(minnet.training.automatic, "PATH_EPOCHS", 10)


def with_its_nets(net, data, **options):
    """The run, and the last net that each of its fits left."""
    seen = []
    run = minnet.train(net, data, callbacks=lambda epoch: seen.append(epoch.model), **options)
    return run, list({id(model): model for model in seen}.values())


@pytest.mark.parametrize("hidden", [(), 3, (3, 2, 4)])
def test_the_model_is_the_mean_of_nets_that_each_score_the_fold_they_never_saw(hidden):
    run, nets = with_its_nets(minnet.feedforward(hidden), (X, Y), dtype="float64", **QUICK)
    assert len(nets) == 3
    np.testing.assert_allclose(run.model.predict(X), np.mean([n.predict(X) for n in nets], 0))
    unseen = np.empty(60)
    for net, rows in zip(nets, splitting.folds(as_dataset((X, Y)), 3, 0), strict=True):
        unseen[rows] = net.predict(X[rows])
    np.testing.assert_allclose(run.folds.predictions[:, 0], unseen)
    assert run.scores["folds"]["rmse"] == pytest.approx(np.sqrt(np.mean((unseen - Y) ** 2)))
    low, high = run.model.predict_interval(X, 0.8)
    np.testing.assert_allclose(high - low, 2 * np.sort(abs(unseen - Y))[48])  # 61 x 0.8, rounded up


def test_noise_is_not_learnt_by_default_and_the_net_keeps_its_shape():
    x, y = RANDOM.normal(size=(600, 10)), (RANDOM.random(600) < 0.15).astype(int)
    net, known, new = minnet.feedforward(10), (x[:100], y[:100]), (x[100:], y[100:])
    run = minnet.train(net, known)
    assert run.model.net == net and run.recipe["folds"] == 5
    assert run.model.evaluate(new)["loss"] < 1.1 * -(0.15 * np.log(0.15) + 0.85 * np.log(0.85))
    assert minnet.train(net, known, epochs=100).model.evaluate(new)["loss"] > 1
    assert "no better than guessing" in str(run) and "A linear model gives" in str(run)


@pytest.mark.parametrize("named", [{"optimizer": "scg"}, {"epochs": 2}, {"validation": 0}])
def test_naming_how_to_train_asks_for_one_net(named):
    assert minnet.plan(NET, (X, Y), **named).request.recipe.folds is None


def test_large_tables_take_one_split_and_adam():
    recipe = minnet.plan(NET, (RANDOM.normal(size=(10_001, 1)),) * 2).request.recipe
    assert (recipe.folds, recipe.optimizer.name, recipe.validation) == (None, "Adam", 0.1)


@pytest.mark.parametrize("optimizer", ["scg", "lm", "bayes"])
def test_the_decay_with_the_least_loss_is_chosen(optimizer):
    run = minnet.train(NET, (X, Y), folds=2, optimizer=optimizer, epochs=10)
    tried = [trial for trial in run.folds.trials if trial.net != "linear"]
    assert len({trial.optimizer.weight_decay for trial in tried}) == len(tried)
    assert (len(tried) == 1) == (optimizer == "bayes")
    assert run.scores["folds"]["loss"] == pytest.approx(min(trial.loss for trial in tried))
    assert run.scores["folds"]["r2"] > 0.85


@pytest.mark.parametrize("optimizer", [minnet.LM(weight_decay=0.5), minnet.SCG(weight_decay=0.5)])
def test_weight_decay_gives_ridge_regression(optimizer):
    options = {"optimizer": optimizer, "scale": None, "dtype": "float64"}
    weights = minnet.train(minnet.feedforward(()), (X, Y), **options).model.host_vector()
    x = np.column_stack([X, np.ones(60)])
    np.testing.assert_allclose(weights, np.linalg.solve(x.T @ x + 15 * np.eye(4), x.T @ Y), 1e-3)


@pytest.mark.parametrize(
    ("net", "y", "options"),
    [
        (NET, Y, {"folds": 2, "epochs": 3, "net_shape": "any", "test": 0.2}),
        (NET, LABELS, {"folds": 2, "epochs": 3, "net_shape": "same"}),
        (minnet.feedforward((20, 20)), LABELS, QUICK | {"folds": 6, "test": 0.2}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_peak_is_planned_and_the_least_budget_gives_the_same_bits(net, y, options):
    plan = minnet.plan(net, (X, y), **options)
    free, tight = (minnet.train(net, (X, y), budget=b, **options) for b in (None, plan.minimum))
    assert (free.memory.peak, tight.memory.peak) == (plan.peak, plan.minimum)
    assert_same_bits(free.model, tight.model)
    assert {"folds", *options.keys() & {"test"}} == set(tight.scores)
    with pytest.raises(minnet.OutOfMemoryError) as refusal:
        minnet.train(net, (X, y), budget=plan.minimum - 1, **options)
    assert refusal.value.needed == plan.minimum


def test_with_no_budget_the_longest_fold_has_room_for_its_rows_too():
    x, y = np.random.default_rng(0).normal(size=(137, 5000)), np.arange(137) % 4
    plan = minnet.plan(NET, (x, y), folds=5, backend="numpy")
    assert plan.peak == max(fit.layouts.within(2**30).peak for fit in plan.request.fits.values())


def test_an_interrupted_search_resumes_to_the_same_bits(tmp_path):
    options, seen = {"folds": 2, "epochs": 4}, []
    whole = minnet.train(NET, (X, LABELS), **options)

    def interrupt(epoch):
        seen.append(epoch)
        if len(seen) == 14:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        minnet.train(NET, (X, LABELS), checkpoint=tmp_path, callbacks=interrupt, **options)
    with pytest.raises(minnet.UsageError, match="will resume"):
        minnet.load(tmp_path)
    with pytest.raises(minnet.UsageError, match="folds was 2"):
        minnet.train(NET, (X, LABELS), checkpoint=tmp_path, epochs=4)
    resumed = minnet.train(NET, (X, LABELS), checkpoint=tmp_path, **options)
    assert 0 < resumed.folds.epochs_run <= whole.folds.epochs_run - 14
    assert_same_bits(resumed.model, whole.model)
    assert_same_bits(minnet.load(tmp_path), whole.model)


def test_the_recorded_call_repeats_the_search():
    run = minnet.train(NET, (X, Y), folds=2)
    again = eval(run.call, {"minnet": minnet, "net": NET, "data": (X, Y)})
    assert_same_bits(pickle.loads(pickle.dumps(again)).model, run.model)


def test_repeated_rows_do_not_flatter_the_score():
    x, y = X[:20].repeat(4, axis=0), (np.arange(20) % 2).repeat(4)
    options = {"folds": 4, "optimizer": minnet.SCG(weight_decay=1e-5), "epochs": 60}
    assert (
        minnet.train(minnet.feedforward(10), (x, y), **options).scores["folds"]["accuracy"] < 0.75
    )


def test_a_table_in_date_order_keeps_one_split_of_its_latest_rows():
    run = minnet.train(NET, (X, Y), split="latest", **QUICK)
    assert run.folds.data.indices.tolist() == list(range(48, 60))
    assert run.model.net == NET and "the latest 12 samples" in str(run)
    assert "\n  latest rows " in str(run) and "\n  folds " not in str(run)


def test_other_nets_are_scored_by_folds_and_then_trained_on_everything():
    data = RANDOM.normal(size=(12, 4, 4, 1)), np.arange(12) % 2
    run = minnet.train(minnet.cnn(2), data, folds=2, epochs=1)
    assert run.scores["folds"]["confusion"].sum() == 12
    assert_same_bits(run.model, minnet.train(minnet.cnn(2), data, epochs=1).model)


def test_ten_rows_with_a_constant_column_and_a_class_of_one():
    x, y = np.column_stack([np.arange(10.0), np.ones(10)]), ["a"] * 5 + ["b"] * 4 + ["c"]
    run = minnet.train(NET, (x, y), folds=5, net_shape="any", epochs=5)
    assert run.model.predict(x[[0, 8]]).tolist() == ["a", "b"]
    with pytest.raises(minnet.DataError, match="10 samples cannot be cut into 11 folds"):
        minnet.train(NET, (x, y), folds=11)
    with pytest.raises(minnet.UsageError, match="one process"):
        minnet.train(NET, (x, y), folds=2, workers=2)


def test_a_step_is_found_and_its_model_is_an_ordinary_one(tmp_path):
    x = RANDOM.uniform(size=(120, 2)).astype(np.float32)
    y = np.floor(3 * x[:, 0]) % 2 + RANDOM.normal(0, 0.05, 120)
    run = minnet.train(NET, (x, y), folds=2, net_shape="any", optimizer="scg", epochs=20)
    assert run.scores["folds"]["rmse"] < 0.6 * run.baselines["linear"]["rmse"]
    loaded = minnet.load(run.model.save(tmp_path))
    np.testing.assert_array_equal(loaded.predict_interval(x), run.model.predict_interval(x))
    session = extra("onnxruntime").InferenceSession(loaded.export(tmp_path / "m.onnx"))
    exported = session.run(None, {session.get_inputs()[0].name: x})[0]
    np.testing.assert_allclose(exported.ravel(), loaded.predict(x), atol=1e-4)


def test_two_nets_whose_mean_beats_both_become_one_ordinary_model(tmp_path):
    random = np.random.default_rng(1)
    x = random.normal(size=(90, 3)).astype(np.float32)
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + random.normal(0, 0.3, 90)
    options = QUICK | {"epochs": 30, "net_shape": "any"}
    least = minnet.plan(NET, (x, y), **options).minimum
    run, nets = with_its_nets(NET, (x, y), budget=least, **options)
    chosen, alone = run.folds.chosen, [t for t in run.folds.trials if not t.partner]
    assert chosen.loss < min(trial.loss for trial in alone) and "mean of those 6 nets" in str(run)

    folds_of = {trial.net: nets[3 * at : 3 * at + 3] for at, trial in enumerate(alone)}
    each = np.array([[n.predict(x) for n in folds_of[k]] for k in (chosen.net, chosen.partner)])
    loaded = minnet.load(run.model.save(tmp_path))
    np.testing.assert_allclose(loaded.predict(x), each.mean(axis=(0, 1)), atol=1e-5)
    for fold, rows in enumerate(splitting.folds(as_dataset((x, y)), 3, 0)):
        unseen = each[:, fold, rows].mean(axis=0)
        np.testing.assert_allclose(run.folds.predictions[rows, 0], unseen, atol=1e-5)
    assert_same_bits(minnet.train(NET, (x, y), **options).model, run.model)
    session = extra("onnxruntime").InferenceSession(loaded.export(tmp_path / "m.onnx"))
    exported = session.run(None, {session.get_inputs()[0].name: x})[0]
    np.testing.assert_allclose(exported.ravel(), loaded.predict(x), atol=1e-4)


def test_intervals_from_validation_data_cover_new_values():
    x = RANDOM.normal(size=(6000, 1))
    y = x * [1, 100] + RANDOM.standard_t(3, (6000, 2)) * [1, 50]
    model = minnet.train(minnet.feedforward(()), (x[:3000], y[:3000]), validation=0.8).model
    low, high = model.predict_interval(x[3000:])
    assert ((low < y[3000:]) & (y[3000:] < high)).mean(axis=0) == pytest.approx(0.9, abs=0.025)
    with pytest.raises(minnet.UsageError, match=r"at most 0\.999"):
        model.predict_interval(x, 0.99999)
    with pytest.raises(minnet.UsageError, match="no held-out errors") as caught:
        minnet.train(model, (x, y), epochs=1).model.predict_interval(x)
    assert Advice("folds", 5) in advice_in(caught.value)


def test_importance_is_the_rise_in_error_and_a_category_is_one_column():
    kinds = RANDOM.choice(["a", "b", "c"], 400)
    columns = {"noise": RANDOM.normal(size=400), "kind": kinds, "size": RANDOM.normal(size=400)}
    frame = extra("pandas").DataFrame(columns)
    y = 10 * frame["size"] + 3.0 * (kinds == "b")
    model = minnet.train(minnet.Sequential(layers.Dense()), (frame, y), epochs=50).model
    rises = model.importance((frame, y))
    assert list(rises) == ["size", "kind", "noise"]
    # The fit is exact, and a shuffled term differs from the true one by √2 of its deviation.
    wanted = np.sqrt(2) * np.array([10 * frame["size"].std(), 3 * (kinds == "b").std(), 0])
    assert list(rises.values()) == pytest.approx(wanted, rel=0.05, abs=0.01)
