"""The schedule, the score that picks the best epoch, and what a run says of rare classes."""

import math

import numpy as np
import pytest
from oracle import assert_same_bits

import minnet
from minnet import AdamW, UsageError, layers
from minnet.advice import advice_in
from minnet.training import balance

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(8, 20, 20, 1))
MASKS = (IMAGES[..., 0] > 0.3).astype(int) + (IMAGES[..., 0] > 1)
DATA, PIXELWISE = (IMAGES, MASKS), minnet.Sequential(layers.Conv2d(None, 1))
RECIPE = {
    "loss": "cross_entropy+dice",
    "optimizer": AdamW(0.1),
    "schedule": "cosine",
    "monitor": "val_mean_iou",
    "validation": 0.25,
    "epochs": 4,
}


def test_monitor_returns_its_best_epoch_with_or_without_patience():
    def spoil(epoch):
        if epoch.number == 2:
            epoch.model.vector[:] *= -5

    options = {"optimizer": AdamW(0.3), "validation": DATA, "epochs": 5, "callbacks": spoil}
    options |= {"monitor": "val_mean_iou", "backend": "numpy"}
    for patience, epochs in [(None, 5), (2, 4)]:
        run = minnet.train(PIXELWISE, DATA, patience=patience, **options)
        scores = run.history["val_mean_iou"]
        assert (run.epochs, run.best_epoch, np.argmax(scores)) == (epochs, 2, 1)
        assert run.model.evaluate(DATA)["mean_iou"] == max(scores) > scores[-1]
    assert "val_mean_iou has not improved since epoch 2" in run.stop_reason


def test_the_loss_decides_between_epochs_with_the_same_score():
    data = np.array([[-1.0], [1.0]]), np.array(["down", "up"])
    options = {"optimizer": AdamW(0.1), "validation": data, "monitor": "val_accuracy"}
    run = minnet.train(minnet.feedforward(4), data, epochs=12, **options)
    assert run.history["val_accuracy"][-3:] == [1, 1, 1]
    assert run.best_epoch == np.argmin(run.history["val_loss"]) + 1 == 12


def test_labels_get_a_mean_iou_only_if_it_is_monitored():
    data = IMAGES.reshape(-1, 1)[:60], MASKS.reshape(-1)[:60]
    options = {"validation": data, "epochs": 3}
    assert "val_mean_iou" not in minnet.train(minnet.feedforward(2), data, **options).history
    run = minnet.train(minnet.feedforward(2), data, monitor="val_mean_iou", **options)
    assert run.model.evaluate(data)["mean_iou"] == max(run.history["val_mean_iou"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"monitor": "val_loss"}, "validation=0.15"),
        ({"monitor": "iou", "validation": 0.5}, "val_accuracy, val_mean_iou"),
        ({"schedule": "linear"}, 'schedule="cosine"'),
        ({"schedule": "cosine", "optimizer": "scg"}, "no learning rate"),
    ],
)
def test_options_that_cannot_be_met_are_refused_by_the_plan(options, words):
    with pytest.raises(UsageError, match=words):
        minnet.plan(PIXELWISE, DATA, **options)


def test_a_run_resumes_within_its_schedule_and_only_with_its_recipe(tmp_path):
    whole = minnet.train(PIXELWISE, DATA, **RECIPE)
    minnet.train(PIXELWISE, DATA, **RECIPE, checkpoint=tmp_path, callbacks=lambda e: e.number == 2)
    changes = {"loss": "dice", "schedule": None, "monitor": "val_loss", "epochs": 5}
    for name, value in changes.items():
        with pytest.raises(UsageError, match=f"different run: .*{name}"):
            minnet.plan(PIXELWISE, DATA, **RECIPE | {name: value}, checkpoint=tmp_path)
    resumed = minnet.train(PIXELWISE, DATA, **RECIPE, checkpoint=tmp_path)
    assert_same_bits(resumed.model, whole.model)
    assert resumed.history == whole.history
    assert minnet.load(tmp_path).loss.name == "cross_entropy+dice"


@pytest.mark.parametrize("validation", [None, 0.25])
def test_the_cures_for_one_percent_of_foreground_work(validation, monkeypatch):
    random, said = np.random.default_rng(1), []
    monkeypatch.setattr(balance, "announce", said.append)
    masks = (random.random((8, 30, 30)) < 0.01).astype(int)
    data = (masks + random.normal(0, 0.15, masks.shape))[..., None], masks
    options = {"optimizer": minnet.SGD(2), "epochs": 10, "batch_size": 1, "validation": validation}
    blank = {"0.weight": np.zeros((2, 1, 1, 1)), "0.bias": np.zeros(2)}
    start = minnet.build(PIXELWISE, data, weights=blank)
    plain = minnet.train(start, data, **options).model.evaluate(data)
    assert plain["accuracy"] > 0.98
    assert math.isnan(plain["precision"][1])
    rare, missed = said
    assert "badly out of balance: 1 has" in rare
    assert "The class 1 is in the" in missed
    assert advice_in(rare) == advice_in(missed) != []
    for cure in advice_in(rare):
        said.clear()
        run = minnet.train(start, data, **options, **{cure.option: cure.value})
        assert run.model.evaluate(data)["iou"][1] > 0.6
        assert not said


def test_rare_labels_in_a_table_are_named(capsys):
    x, labels = RANDOM.normal(size=(100, 2)), np.array(["well"] * 98 + ["ill"] * 2)
    minnet.train(minnet.feedforward(2), (x, labels), epochs=1)
    assert "'ill' has 2% of the samples" in capsys.readouterr().err
    minnet.train(minnet.feedforward(2), (x, x[:, 0] > 0), epochs=1)
    assert "balance" not in capsys.readouterr().err


def test_a_run_resumes_with_a_loss_that_holds_a_function(tmp_path):
    class Scaled(minnet.Loss):
        def __init__(self, factor):
            self.factor, self.scale = factor, lambda xp, out: xp.multiply(out, factor, out=out)

        def forward(self, xp, y, targets, loss):
            xp.square(y, out=loss)
            self.scale(xp, loss)

        def backward(self, xp, y, targets, dy):
            xp.add(y, y, out=dy)
            self.scale(xp, dy)

    def train(loss, epochs):
        data, options = (np.eye(4), np.arange(4) / 3), {"optimizer": "sgd", "checkpoint": tmp_path}
        return minnet.train(minnet.feedforward(2), data, loss=loss, epochs=epochs, **options)

    first, second = Scaled(2), Scaled(2)
    train(first, 1)
    assert len(train(second, 2).usage) == 1
    with pytest.raises(UsageError, match="loss was"):
        train(Scaled(3), 2)


def test_a_loss_that_names_itself_resumes_only_with_its_settings(tmp_path):
    class Named(minnet.Loss):
        name = "named"

        def __init__(self, slope):
            self.slope = slope

        def forward(self, xp, y, targets, loss):
            xp.multiply(y, self.slope, out=loss)

        def backward(self, xp, y, targets, dy):
            dy.fill(self.slope)

    minnet.train(PIXELWISE, DATA, loss=Named(1), epochs=1, checkpoint=tmp_path)
    assert minnet.train(PIXELWISE, DATA, loss=Named(1), epochs=2, checkpoint=tmp_path).epochs == 2
    with pytest.raises(UsageError, match="the loss's slope was '1' and is now '2'"):
        minnet.plan(PIXELWISE, DATA, loss=Named(2), checkpoint=tmp_path)


def never_guessing_2():
    weights = {"0.weight": np.array([0, 1, 0.0]).reshape(3, 1, 1, 1), "0.bias": [0.0, 0, -9]}
    return minnet.build(PIXELWISE, DATA, weights=weights)


def test_dice_alone_is_not_advised_to_take_class_weights(monkeypatch):
    monkeypatch.setattr(balance, "announce", (said := []).append)
    minnet.train(never_guessing_2(), DATA, loss="dice", epochs=1)
    assert [(cure.option, cure.value) for cure in advice_in(*said)] == [
        ("loss", "cross_entropy+dice")
    ]


def test_a_resumed_run_names_the_classes_that_its_best_epoch_missed(tmp_path):
    options = {"optimizer": minnet.SGD(0), "validation": DATA, "monitor": "val_loss"}
    for epochs in (1, 2, 2):
        run = minnet.train(never_guessing_2(), DATA, epochs=epochs, checkpoint=tmp_path, **options)
        assert run.best_epoch == 1
        assert "Never predicted: 1 of 3 classes (2)" in str(run)


@pytest.mark.parametrize("optimizer", ["scg", "adam"])
def test_huge_unscaled_inputs_diverge_with_advice_that_cures(optimizer):
    net, data = minnet.feedforward(2, "relu"), (1e30 * IMAGES[0, :, :3, 0], IMAGES[1, 0, :, 0])
    with pytest.warns(minnet.MinnetWarning, match="diverged") as caught:
        minnet.train(net, data, optimizer=optimizer, scale=None)
    assert ("lower lr" in str(caught[0].message)) == (optimizer == "adam")
    (cure,) = advice_in(caught[0].message)
    assert minnet.train(net, data, optimizer=optimizer, epochs=2, scale=cure.value).epochs == 2


def test_a_last_step_that_ruins_the_validation_loss_is_warned_of():
    data = IMAGES[0, :, :3, 0], MASKS[0, :, 0]
    options = {"optimizer": minnet.SGD(1e15), "epochs": 1, "validation": data}
    with pytest.warns(minnet.MinnetWarning, match="validation loss is not finite.*lower lr"):
        minnet.train(minnet.feedforward((8, 8, 8), "relu"), data, **options)


def test_class_weights_that_leave_nothing_to_learn_are_named():
    start, data = minnet.build(PIXELWISE, DATA), (IMAGES, MASKS // 2)
    with pytest.warns(minnet.MinnetWarning, match="untrained.*any class weight"):
        minnet.train(start, data, class_weights=[0, 0, 1], epochs=1)
    with pytest.raises(minnet.DataError, match="any class weight"):
        minnet.train(start, data, class_weights=[0, 0, 1], optimizer="scg")
