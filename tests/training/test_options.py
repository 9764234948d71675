import numpy as np
import pytest
from oracle import assert_same_bits

import minnet
from minnet import SCG, Adam, Sequential, UsageError, feedforward
from minnet.layers import BatchNorm, Dense, Dropout

TABLE = np.random.default_rng(0).normal(size=(40, 3)), (np.arange(40) % 4 == 0).astype(int)
IMAGES = minnet.synthetic(8, (8, 8, 3), 2)
MASKS = minnet.synthetic(8, (8, 8, 3), 2, masks=True)
DENSE, DROPPING = feedforward(2), Sequential(Dropout(), Dense())


@pytest.mark.parametrize(
    ("net", "data", "options", "wanted"),
    [
        (DENSE, TABLE, {}, (SCG(), 60, None, None)),  # for each of its folds
        (DENSE, TABLE, {"validation": 0}, (SCG(), 1000, None, None)),
        (DENSE, TABLE, {"validation": 0.2}, (SCG(), 1000, None, 50)),
        (DENSE, TABLE, {"batch_size": 8, "validation": 0.2}, (Adam(), 10, 8, None)),
        (DENSE, IMAGES, {}, (SCG(), 1000, None, None)),
        (DENSE, IMAGES, {"augment": minnet.Augment(flip=True)}, (Adam(), 10, 32, None)),
        (DROPPING, TABLE, {}, (Adam(0.01), 200, 32, 20)),
        (Sequential(BatchNorm(), Dense()), TABLE, {}, (Adam(0.01), 200, 32, 20)),
        (minnet.cnn(2), IMAGES, {}, (Adam(), 10, 32, None)),
        (minnet.segnet((2,)), MASKS, {}, (Adam(), 10, 4, None)),
    ],
)
def test_defaults(net, data, options, wanted):
    recipe = minnet.plan(net, data, **options).request.recipe
    assert (recipe.optimizer, recipe.epochs, recipe.batch_size, recipe.patience) == wanted


def test_no_dtype_means_float32():
    assert minnet.build(DENSE, TABLE, dtype=None).state_dict()["0.bias"].dtype == np.float32
    assert minnet.build(DENSE, TABLE, dtype=np.float64).forward(TABLE[0]).dtype == np.float64


def test_balanced_weights_even_out_the_classes():
    named, listed = (
        minnet.train(DENSE, TABLE, epochs=3, class_weights=weights).model
        for weights in ("balanced", [40 / 60, 40 / 20])
    )
    assert_same_bits(named, listed)


MISTAKES = [
    ({"epoch": 3}, "Did you mean epochs"),
    ({"lr": 0.1}, "Give it to the optimizer"),
    ({"epochs": 2.5}, "epochs must be a whole number"),
    ({"batch_size": 0}, "batch_size must be a whole number"),
    ({"patience": True}, "patience must be a whole number"),
    ({"seed": -1}, "seed must be a whole number"),
    ({"shuffle": "no"}, "shuffle must be True or False"),
    ({"dtype": "float16"}, "dtype must be"),
    ({"dtype": "f4,(,"}, "dtype must be"),
    ({"scale": "unit"}, "scale must be"),
    ({"task": "ranking"}, "task must be"),
    ({"optimizer": "rmsprop"}, "optimizer must be"),
    ({"optimizer": Adam}, r"write Adam\(\)"),
    ({"optimizer": "scg", "batch_size": 8}, "whole training set"),
    ({"validation": 1.0}, "validation must be"),
    ({"validation": 20}, "validation must be"),
    ({"validation": True}, "validation must be"),
    ({"validation": -0.1}, "validation must be"),
    ({"class_weights": [1, 2, 3]}, "class"),
    ({"class_weights": [1, -2]}, "class"),
    ({"class_weights": [0, 0]}, "class"),
    ({"threads": 0}, "threads must be a whole number"),
    ({"budget": "plenty"}, "plenty"),
    ({"callbacks": [3]}, "callbacks must be functions"),
    ({"spill": 3}, "spill must be"),
    ({"backend": "abacus"}, "abacus"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES, ids=[str(m[0]) for m in MISTAKES])
def test_mistakes_are_named(options, message):
    for use in (minnet.train, minnet.plan):
        with pytest.raises(minnet.MinnetError, match=message):
            use(DENSE, TABLE, **options)


def test_scg_says_why_it_refuses_randomness():
    with pytest.raises(UsageError, match="dropout would change it"):
        minnet.train(DROPPING, TABLE, optimizer="scg")
    with pytest.raises(UsageError, match="augment would change it"):
        minnet.train(DENSE, IMAGES, optimizer="scg", augment=minnet.Augment(flip=True))


@pytest.mark.parametrize("change", [{"dtype": "float64"}, {"scale": None}, {"task": "regression"}])
def test_a_model_keeps_its_terms(change):
    with pytest.raises(UsageError, match="and keeps it"):
        minnet.train(minnet.build(DENSE, TABLE), TABLE, **change)


def test_a_net_is_needed():
    with pytest.raises(UsageError, match="must be a net"):
        minnet.train(TABLE, DENSE)


def test_validation_of_another_size_must_suit_the_weights():
    with pytest.raises(minnet.DataError, match="shape"):
        minnet.plan(minnet.cnn(2), IMAGES, validation=minnet.synthetic(4, (12, 12, 3), 2))
