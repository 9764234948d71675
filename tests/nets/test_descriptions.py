"""Nets as descriptions: their sizes, first weights and complaints."""

import numpy as np
import pytest

import minnet
from minnet import Sequential, UsageError
from minnet.layers import BatchNorm, Conv2d, Dense, Dropout, MaxPool, MaxUnpool, ReLU, Tanh
from minnet.nets import Network

TABLE = np.random.default_rng(0).normal(size=(12, 200)), np.arange(12) % 3
IMAGES = np.zeros((12, 8, 8, 3), np.uint8), np.arange(12) % 3
MASKS = IMAGES[0], np.arange(12 * 64).reshape(12, 8, 8) % 3


@pytest.mark.parametrize(("kind", "count"), [("basic", 1_415_040), ("vgg16", 29_425_536)])
def test_segnets_have_the_published_number_of_filter_weights(kind, count):
    slots = Network(minnet.segnet(kind), (360, 480, 3), 11, "float32").slots
    assert sum(slot.size for slot in slots if len(slot.parameter.shape) == 4) == count


def test_first_weights_suit_the_layer_that_follows():
    hidden = [Dense(200), ReLU(), Dense(200), Tanh(), Dense(200), BatchNorm()]
    weights = minnet.build(
        Sequential(
            *hidden,
            Dense(),
        ),
        TABLE,
    ).state_dict()
    for index, gain in [(0, 2), (2, 1), (4, 1 / 3), (6, 1 / 3)]:
        assert weights[f"{index}.weight"].var() * 200 == pytest.approx(gain, rel=0.15)
        assert not weights[f"{index}.bias"].any()


def test_the_seed_decides_the_first_weights():
    one, again, other = (minnet.build(minnet.feedforward(4), TABLE, seed) for seed in (1, 1, 2))
    assert np.array_equal(one.state_dict()["0.weight"], again.state_dict()["0.weight"])
    assert not np.array_equal(one.state_dict()["0.weight"], other.state_dict()["0.weight"])


MISTAKES = {
    "units must be a whole number": lambda: Dense(0),
    "kernel_size must be a whole number": lambda: Conv2d(4, (3, 3)),
    "p must be at least 0 and below 1": lambda: Dropout(1),
    "momentum must be at least 0 and at most 1": lambda: BatchNorm(momentum="high"),
    "size must be above 0": lambda: minnet.layers.Resize((4, 0)),
    r"Write ReLU\(\)": lambda: Sequential(Dense(3), ReLU),
    r"Write Sequential\(\*layers\)": lambda: Sequential([Dense()]),
    "activation must be one of": lambda: minnet.feedforward(3, "gelu"),
    "segnet takes": lambda: minnet.segnet("large"),
    "layer 0: Conv2d needs images": lambda: minnet.build(minnet.cnn(), TABLE),
    "no weights to train": lambda: minnet.build(Sequential(ReLU()), TABLE),
    "no MaxPool before it": lambda: minnet.build(Sequential(MaxUnpool(), Conv2d()), MASKS),
    "that it undoes": lambda: minnet.build(Sequential(MaxPool(), Conv2d(4), MaxUnpool()), MASKS),
    "Undo each MaxPool": lambda: minnet.build(Sequential(MaxPool(), Conv2d()), MASKS),
    "such as segnet": lambda: minnet.build(minnet.cnn(), MASKS),
    "use cnn": lambda: minnet.build(minnet.segnet((4,)), IMAGES),
    "width as None": lambda: minnet.build(Sequential(Dense(5)), TABLE),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=list(MISTAKES))
def test_mistakes_are_named(message, mistake):
    with pytest.raises(UsageError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("no weights named '7.bias'", {"7.bias": np.zeros(3)}),
        ("have shape", {"0.bias": np.zeros(4)}),
        ("not all finite", {"0.bias": np.full(3, np.nan)}),
        ("lack 0.bias", {}),
    ],
)
def test_weights_that_do_not_fit_are_refused(message, change):
    with pytest.raises(minnet.DataError, match=message):
        minnet.build(Sequential(Dense()), TABLE, weights={"0.weight": np.ones((3, 200))} | change)
