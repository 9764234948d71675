"""Several yes/no labels at once, and predictions that overflow."""

import numpy as np
import pytest
from support import extra

import minnet
from minnet import layers

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
ANSWERS = X + RANDOM.normal(0, 0.5, X.shape) > [0, 0.5, -0.5]


def test_scores_are_scikit_learns(tmp_path, minnet_backend):
    metrics, data = extra("sklearn.metrics"), (X, ANSWERS)
    options = {"loss": "binary", "validation": data, "epochs": 8, "backend": minnet_backend}
    run = minnet.train(minnet.feedforward(3), data, monitor="val_mean_iou", **options)
    model = minnet.load(run.model.save(tmp_path), backend=minnet_backend)
    guesses, chances, scores = model.predict(X), model.predict_proba(X), model.evaluate(data)
    np.testing.assert_allclose(chances, 1 / (1 + np.exp(-model.forward(X))), rtol=1e-5)
    assert (guesses == (chances > 0.5)).all()
    assert model.predict(X[:0]).shape == model.predict_proba(X[:0]).shape == (0, 3)
    wanted = {
        "loss": metrics.log_loss(ANSWERS.ravel(), chances.ravel()),
        "accuracy": 1 - metrics.hamming_loss(ANSWERS, guesses),
        "mean_iou": metrics.jaccard_score(ANSWERS, guesses, average="macro"),
    }
    assert wanted["accuracy"] > 0.8
    for name, value in wanted.items():
        assert scores[name] == pytest.approx(value, rel=1e-5)
        assert run.history[f"val_{name}"][run.best_epoch - 1] == pytest.approx(value, rel=1e-5)
    each = metrics.precision_recall_fscore_support(ANSWERS, guesses)[:3]
    np.testing.assert_allclose([scores[name] for name in ("precision", "recall", "dice")], each)


def test_one_label_and_masks_keep_their_shapes():
    model = minnet.train(minnet.feedforward(2), (X, ANSWERS[:, 0]), loss="binary", epochs=2).model
    assert model.predict(X).shape == (60,)
    images, net = X.reshape(3, 4, 5, 3), minnet.Sequential(layers.Conv2d(None, 1))
    for masks in (images > 0, (images[..., 0] > 0).astype(np.uint8)):
        data = images, masks
        options = {"optimizer": minnet.Adam(0.3), "epochs": 15, "validation": data}
        run = minnet.train(net, data, loss="binary", **options)
        assert (run.model.predict(images) == masks).mean() > 0.9
        assert run.history["val_mean_iou"][-1] == run.model.evaluate(data)["mean_iou"]


def test_a_label_that_is_never_predicted_is_named(capsys):
    images, net = X.reshape(3, 4, 5, 3), minnet.Sequential(layers.Conv2d(None, 1))
    weights = {"0.weight": np.zeros((3, 3, 1, 1)), "0.bias": np.array([5.0, -5, 5])}
    minnet.train(
        minnet.build(net, (images, images > 0), 0, weights, loss="binary"), (images, images > 0)
    )
    assert "The label 1 is in the training data but never predicted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "method"),
    [("focal", "predict"), ("focal", "predict_proba"), ("mse", "predict"), ("binary", "predict")],
)
def test_a_sample_that_overflows_is_named(loss, method, minnet_backend):
    targets = X.argmax(axis=1) if loss == "focal" else ANSWERS
    weights = {"0.weight": np.ones((3, 3)), "0.bias": np.zeros(3)}
    net, x = minnet.Sequential(layers.Dense()), X.copy()
    model = minnet.build(net, (X, targets), 0, weights, loss=loss, scale=None)
    x[[21, 40]] = 3e38
    with pytest.raises(minnet.DataError, match="not finite for sample 21"):
        getattr(model, method)(x, backend=minnet_backend, chunk_size=8)


def test_the_plan_of_an_evaluation_counts_the_confusion_matrix():
    data = np.zeros((2048, 1)), np.arange(2048)
    model = minnet.build(minnet.feedforward(1), data, task="classification")
    assert (
        model.plan(data, evaluate=True).outside["confusion matrix"]
        == model.evaluate(data)["confusion"].nbytes
    )


@pytest.mark.parametrize("last", [layers.Sigmoid(), layers.ReLU()])
def test_a_last_layer_that_could_never_say_no_is_refused(last):
    with pytest.raises(minnet.UsageError, match=r"its own sigmoid.*leave it out"):
        minnet.plan(minnet.Sequential(layers.Dense(), last), (X, ANSWERS), loss="binary")
