"""A validation label that training never had is a wrong answer, in each epoch as in `evaluate`."""

import numpy as np
import pytest

import minnet
from minnet.layers import Conv2d


@pytest.mark.filterwarnings("ignore:training never had")
@pytest.mark.parametrize("reference", [False, True])
def test_the_history_counts_new_labels_as_wrong_and_skips_ignored_ones(reference):
    x = np.random.default_rng(0).normal(size=(4, 6, 6, 1))
    y = (x[..., 0] > 0).astype(int)
    new = y.copy()
    new[:, 0], new[:, 1] = 7, -1
    net, options = minnet.Sequential(Conv2d(None, 1)), {"optimizer": minnet.SGD(1), "epochs": 2}
    run = minnet.train(net, (x, y), validation=(x, new), reference=reference, **options)
    guesses, scored, at = run.model.predict(x), new != -1, run.best_epoch - 1
    both, either = (
        np.array([join(guesses == label, new == label)[scored].sum() for label in (0, 1)])
        for join in (np.logical_and, np.logical_or)
    )
    wanted = {"accuracy": (guesses == new)[scored].mean(), "mean_iou": (both / either).mean()}
    for name, value in wanted.items():
        assert run.history[f"val_{name}"][at] == pytest.approx(value)
        assert run.model.evaluate((x, new))[name] == pytest.approx(value)
