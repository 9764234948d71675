"""Layers that users write."""

import numpy as np
import pytest
from nets_under_test import check_differences, random_case
from oracle import assert_close, assert_same_bits

import minnet
from minnet import UsageError
from minnet.layers import BatchNorm, Dense, Layer, Parameter, ReLU


class Square(Layer):
    def forward(self, xp, x, y):
        xp.square(x, out=y)

    def backward(self, xp, x, dy, dx):
        xp.multiply(x, dy, out=dx)
        xp.multiply(dx, 2, out=dx)


class Gain(Layer):
    def parameters(self, shape):
        return {"gain": Parameter(shape, mean=1.0, std=0.2)}

    def scratch(self, shape):
        return {"product": shape}

    def forward(self, xp, x, gain, y):
        xp.multiply(x, gain, out=y)

    def backward(self, xp, x, gain, dy, dx, dgain, product):
        xp.multiply(x, dy, out=product)
        xp.sum(product, axis=0, out=dgain)
        xp.multiply(dy, gain, out=dx)


class Linear(Layer):
    def __init__(self, units):
        self.units = units

    def output_shape(self, shape):
        return (self.units,)

    def parameters(self, shape):
        return {"w": Parameter((shape[0], self.units), std=None)}

    def forward(self, xp, x, w, y):
        xp.matmul(x, w, out=y)

    def backward(self, xp, x, w, dy, dx, dw):
        xp.matmul(x.T, dy, out=dw)
        xp.matmul(dy, w.T, out=dx)


@pytest.mark.parametrize(
    ("layers", "shape", "first"),
    [
        ([Square()], (5,), False),
        ([Square(), Dense(2)], (5,), True),
        ([Gain()], (4, 5, 2), False),
        ([Gain(), BatchNorm(), Gain()], (5,), True),
        ([Linear(3), Square(), Linear(2)], (5,), True),
    ],
)
def test_gradients_however_they_are_chunked(layers, shape, first, minnet_backend):
    case = random_case(layers, shape, samples=11, first=first)
    check_differences(case)
    chunked = case.gradients(chunk_size=4, debug=True, backend=minnet_backend)
    assert_close(chunked[1], case.gradients()[1], 1e-11)


def test_they_train_to_the_same_bits_in_the_least_budget():
    x = np.random.default_rng(0).normal(size=(1500, 6))
    net = minnet.Sequential(Gain(), Linear(8), BatchNorm(), Square(), Dense())
    arguments = net, (x, x[:, 0] * x[:, 1])
    options = {"optimizer": minnet.Adam(0.05), "batch_size": 750, "epochs": 30}
    free = minnet.train(*arguments, **options)
    tight = minnet.train(*arguments, **options, budget=free.plan.minimum)
    assert free.history["loss"][-1] < 0.05
    assert_same_bits(free.model, tight.model)


def faulty(**methods):
    return type("Faulty", (Square,), methods)()


MISTAKES = {
    "Faulty.backward is missing": faulty(backward=None),
    "Faulty.forward asks for 'out'": faulty(forward=lambda self, xp, x, out: None),
    "Faulty.forward does not take 'y'": faulty(forward=lambda self, xp, x: x),
    "returned a value": faulty(forward=lambda self, xp, x, y: x),
    "does not take 'dw'": faulty(parameters=lambda self, shape: {"w": Parameter(shape)}),
    "must be a minnet.layers.Parameter": faulty(parameters=lambda self, shape: {"w": shape}),
    "share a name": faulty(scratch=lambda self, shape: {"y": shape}),
    "output_shape, for an input of .*, must give a shape": faulty(
        output_shape=lambda self, shape: (shape[0] / 2,)
    ),
}


@pytest.mark.parametrize(("message", "layer"), MISTAKES.items(), ids=list(MISTAKES))
def test_mistakes_are_named(message, layer):
    with pytest.raises(UsageError, match=message):
        random_case([layer], (4,)).gradients()


def test_debug_names_a_layer_that_rebinds_its_output():
    def forward(self, xp, x, y):
        y = x  # noqa: F841

    with pytest.raises(minnet.MinnetError, match="faulty"):
        random_case([faulty(forward=forward)], (4,)).gradients(debug=True, backend="numpy")


class ForgetsY(Square):
    def forward(self, xp, x, y):
        y = x * x  # noqa: F841


class ForgetsDx(Square):
    def backward(self, xp, x, dy, dx):
        dx = 2 * x * dy  # noqa: F841


class Accumulates(Gain):
    def backward(self, xp, x, gain, dy, dx, dgain):
        dgain += (x * dy).sum(axis=0)
        xp.multiply(dy, gain, out=dx)


@pytest.mark.parametrize("optimizer", ["scg", "adam"])
@pytest.mark.parametrize(
    ("layer", "name"), [(ForgetsY(), "y"), (ForgetsDx(), "dx"), (Accumulates(), "dgain")]
)
def test_an_output_that_is_not_set_stops_even_a_run_without_debug(layer, name, optimizer):
    x = np.random.default_rng(0).normal(size=(12, 3))
    net = minnet.Sequential(Dense(4), layer, Dense())
    with pytest.raises(UsageError, match=f"{layer.kind}.* left some of {name} unwritten"):
        minnet.train(net, (x, x[:, 0]), optimizer=optimizer, epochs=1, backend="numpy")


class Doubled(ReLU):
    def forward(self, xp, x, y):
        super().forward(xp, x, y)
        xp.multiply(y, 2, out=y)


class DoubledBothWays(Doubled):
    def backward(self, xp, y, dy, dx):
        super().backward(xp, y, dy, dx)
        xp.multiply(dx, 2, out=dx)


def test_a_subclass_of_a_built_in_layer_runs_its_own_arithmetic():
    case = random_case([DoubledBothWays()], (5,))
    before = case.model.forward(case.x, layer=0)
    np.testing.assert_array_equal(case.model.forward(case.x), 2 * np.maximum(before, 0))
    check_differences(case)


def test_an_override_that_cannot_be_honoured_is_refused():
    with pytest.raises(UsageError, match=r"Doubled overrides forward.*a backward too"):
        random_case([Doubled()], (5,)).gradients()


def test_a_replaced_forward_does_not_inherit_what_the_built_in_one_declares():
    assert (Doubled.reach, Doubled.cheap) == (None, False)
    assert (ReLU.reach, ReLU.cheap) == (0, True)
