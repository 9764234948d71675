"""A run knows its whole recipe, and a stored run keeps the defaults that it began with."""

import json

import numpy as np
import pytest
from oracle import assert_same_bits

import minnet
from minnet.options import RECIPE
from minnet.training.identity import DifferentRunError

X = np.random.default_rng(0).normal(size=(40, 3))
NOISE = X, np.random.default_rng(1).integers(0, 2, 40)
IMAGES = minnet.synthetic(12, (6, 6, 1), 2)
RUNS = [
    (minnet.feedforward(3), NOISE, {"epochs": 4, "validation": 0.2, "patience": None}),
    (minnet.feedforward(3), (X, X[:, 0]), {"epochs": 2, "optimizer": "bayes", "scale": None}),
    (
        minnet.cnn((2,)),
        IMAGES,
        {"augment": "flip,crop:4x4", "class_weights": "balanced", "schedule": "cosine", "seed": 3},
    ),
]


@pytest.mark.parametrize(("net", "data", "options"), RUNS)
def test_the_recipe_and_the_call_each_repeat_the_run(net, data, options):
    run = minnet.train(net, data, **options)
    assert list(run.recipe) == list(RECIPE)
    again = minnet.train(net, data, **json.loads(json.dumps(run.recipe)))
    for other in (again, eval(run.call, {"minnet": minnet, "net": net, "data": data})):
        assert_same_bits(other.model, run.model)
        assert other.recipe == run.recipe


def test_a_stored_run_outlasts_a_change_of_default(tmp_path, monkeypatch):
    net, options = minnet.feedforward(3), {"validation": 0.2}
    whole = minnet.train(net, NOISE, epochs=4, **options)
    minnet.train(net, NOISE, epochs=2, checkpoint=tmp_path, **options)
    monkeypatch.setattr(minnet.SCG, "default_patience", 1)
    resumed = minnet.train(net, NOISE, epochs=4, checkpoint=tmp_path, **options)
    assert (resumed.recipe, resumed.history) == (whole.recipe, whole.history)


def test_leaving_out_an_option_that_was_given_makes_another_run(tmp_path):
    minnet.train(minnet.feedforward(3), NOISE, epochs=1, seed=5, checkpoint=tmp_path)
    with pytest.raises(DifferentRunError, match="seed was 5 and is now 0"):
        minnet.train(minnet.feedforward(3), NOISE, epochs=1, checkpoint=tmp_path)


@pytest.mark.parametrize("patience", [None, 20])
def test_validation_returns_the_best_epoch_unless_the_last_is_asked_for(patience, tmp_path):
    options = {"optimizer": minnet.Adam(0.02), "epochs": 60, "patience": patience}
    rest, part = minnet.split(NOISE, 0.3)
    net = minnet.feedforward(10)
    best = minnet.train(net, rest, validation=part, **options)
    last = minnet.train(net, rest, validation=part, monitor="last", checkpoint=tmp_path, **options)
    losses = best.history["val_loss"]
    assert last.history == best.history
    assert (best.best_epoch, last.best_epoch) == (np.argmin(losses) + 1, None)
    assert min(losses) < 0.9 * losses[-1]
    assert best.model.evaluate(part)["loss"] == pytest.approx(min(losses), rel=1e-5)
    assert last.model.evaluate(part)["loss"] == pytest.approx(losses[-1], rel=1e-5)
    assert_same_bits(minnet.load(tmp_path), last.model)
