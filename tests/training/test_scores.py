import numpy as np
import pytest
from oracle import assert_same_bits
from support import extra

import minnet
from minnet import layers
from minnet.advice import Advice, advice_in

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
Y = X[:, :2] * [1000, 0.01] + [5, -7] + RANDOM.normal(size=(60, 2)) * [300, 0.01]
NET = minnet.feedforward(2)


def test_errors_are_scikit_learns_in_the_targets_own_units():
    metrics, run = extra("sklearn.metrics"), minnet.train(NET, (X, Y), epochs=5, dtype="float64")
    oracles = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    guesses, rows = run.model.predict(X), [line.split() for line in str(run).splitlines()]
    each = [oracle(Y, guesses, multioutput="raw_values") for oracle in oracles.values()]
    for scores in (run.model.evaluate((X, Y), chunk_size=16), run.scores["training"]):
        for (name, oracle), wanted in zip(oracles.items(), each, strict=True):
            np.testing.assert_allclose(scores[f"{name}_each"], wanted, rtol=1e-9)
            assert scores[name] == pytest.approx(oracle(Y, guesses))
    for target in (0, 1):
        assert ["training", str(target), *(f"{values[target]:.4g}" for values in each)] in rows


@pytest.mark.parametrize("y", [Y, (Y[:, 0] > 0).astype(int)], ids=["values", "classes"])
def test_test_rows_are_set_aside_first_and_never_trained_on(y):
    options = {"epochs": 3, "validation": 0.2, "seed": 4}
    rest, part = minnet.split((X, y), 0.25, seed=4)
    plain = minnet.train(NET, rest, **options)
    for run in (
        minnet.train(NET, (X, y), test=0.25, **options),
        minnet.train(NET, rest, test=part, **options),
    ):
        assert_same_bits(run.model, plain.model)
        assert run.scores["test"]["loss"] == pytest.approx(plain.model.evaluate(part)["loss"])
        assert "test" in str(run)
    assert "test" not in plain.scores


def test_the_least_budget_also_scores_and_to_the_same_bits():
    options = {"epochs": 1, "batch_size": 1, "test": 0.5}
    least = minnet.plan(NET, (X, Y), **options).minimum
    tight, free = (minnet.train(NET, (X, Y), budget=size, **options) for size in (least, None))
    assert tight.scores["test"]["mae"] == free.scores["test"]["mae"]


def test_the_plan_has_room_for_test_images_that_are_larger_than_the_training_ones():
    small, large = (
        (np.ones((2, n, n, 1)), np.eye(n, dtype=int)[None].repeat(2, 0)) for n in (4, 99)
    )
    net = minnet.segnet((2,))
    least = minnet.plan(net, small).minimum
    with pytest.raises(minnet.OutOfMemoryError, match="no test") as refusal:
        minnet.plan(net, small, test=large, budget=least)
    run = minnet.train(net, small, test=large, budget=refusal.value.needed, epochs=1)
    assert run.memory.peak == run.plan.minimum == refusal.value.needed
    assert run.scores["test"]["confusion"].sum() == 2 * 99**2


@pytest.mark.filterwarnings("error")
def test_a_regression_on_crops_is_not_scored_on_whole_images():
    data = RANDOM.normal(size=(4, 9, 9, 1)), X[:4, 0]
    assert minnet.train(minnet.cnn(2), data, augment="crop:4x4", epochs=1).scores == {}


def test_another_test_share_is_another_run(tmp_path):
    minnet.train(NET, (X, Y), epochs=1, test=0.2, checkpoint=tmp_path)
    with pytest.raises(minnet.UsageError, match=r"run: test was 0.2 and is now None\."):
        minnet.train(NET, (X, Y), epochs=2, checkpoint=tmp_path)


def test_a_test_share_that_cannot_be_had_is_named():
    with pytest.raises(minnet.UsageError, match="test must be a fraction"):
        minnet.plan(NET, (X, Y), test=15)
    with pytest.raises(minnet.DataError, match="too few") as caught:
        minnet.plan(NET, (X[:2], ["a", "b"]), test=0.5)
    assert advice_in(caught.value) == [Advice("test")]


@pytest.mark.parametrize(
    ("hidden", "options", "overfits", "bayes"),
    [
        (10, {}, True, True),
        (2, {}, False, True),
        (10, {"validation": 0.2}, False, True),
        (10, {"optimizer": minnet.SCG(weight_decay=0.01)}, False, True),
        (10, {"optimizer": "bayes"}, False, False),
        (10, {"loss": "mae"}, True, False),
        (10, {"budget": "40KiB"}, True, False),
        (100, {}, True, False),
        (10, {"optimizer": "adam"}, False, False),
    ],
)
def test_a_run_names_its_optimizer_and_hints_at_a_better_recipe(hidden, options, overfits, bayes):
    run = minnet.train(minnet.feedforward(hidden), (X, Y), epochs=2, **options)
    assert f"with {run.optimizer.name}." in str(run)
    assert ("likely to overfit" in str(run)) == overfits
    assert any(Advice("optimizer", "bayes") in advice_in(hint) for hint in run.hints) == bayes


def test_a_frozen_net_is_scored_in_the_room_of_a_batch_that_is_no_power_of_two():
    net = minnet.Sequential(layers.Conv2d(4), layers.MaxPool(3), layers.Dense())
    data = RANDOM.integers(0, 256, (14, 12, 12, 1), np.uint8), X[:14, 0]
    options = {"batch_size": 3, "epochs": 1, "optimizer": "sgd", "freeze": "encoder"}
    run = minnet.train(net, data, budget=minnet.plan(net, data, **options).minimum, **options)
    assert list(run.scores) == ["training"]


def test_the_summary_sets_the_score_beside_a_guess_and_says_when_it_is_no_better():
    dummy, labels = extra("sklearn.dummy"), (X[:, 0] > 0.5).astype(int)
    learnt = minnet.train(NET, (X, labels), epochs=20)
    share = dummy.DummyClassifier().fit(X, labels).score(X, labels)
    assert learnt.baselines == {"guess": {"accuracy": pytest.approx(share)}}
    assert f"commonest class gives an accuracy of {share:.1%}" in str(learnt)
    assert "no better" not in str(learnt)
    noise = minnet.train(NET, (X[:30], Y[30:, 0]), epochs=20, test=(X[30:], Y[:30, 0]))
    assert noise.baselines["guess"]["rmse"] == pytest.approx(Y[:30, 0].std())
    assert "no better than guessing" in str(noise)


def test_masks_are_set_beside_a_guess_too():
    masks = np.zeros((4, 4, 4), int)
    masks[:, 0] = 1
    data, net = (np.ones((4, 4, 4, 1)), masks), minnet.Sequential(layers.Conv2d(None, 1))
    run = minnet.train(net, data, validation=data, epochs=20, optimizer=minnet.SGD(lr=0.5))
    assert run.baselines["guess"] == {"accuracy": 0.75, "mean_iou": 0.375}
    assert "mean IoU of 0.375" in str(run) and "no better than guessing" in str(run)


def test_held_out_scores_do_not_vouch_for_what_a_starting_model_has_seen():
    x = np.random.default_rng(0).normal(size=(20, 2))
    options = {"epochs": 1, "validation": 0.2}
    first = minnet.train(minnet.feedforward(2), (x, x[:, 0]), **options)
    again = minnet.train(first.model, (x, x[:, 0]), **options)
    assert "began from" in str(again) and "began from" not in str(first)
