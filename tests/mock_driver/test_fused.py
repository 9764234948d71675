"""Every CUDA kernel, run as C, against the plain layers, losses and optimizers on NumPy."""

import gc
from functools import partial

import numpy as np
import pytest
from nets_under_test import (
    EXAMPLES,
    IMAGE,
    check_plain,
    random_case,
    resized,
)
from oracle import assert_close

import minnet
from minnet.backend.cuda.kernel import Kernel
from minnet.layers import (
    Attention,
    AvgPool,
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    MaxPool,
    MaxUnpool,
    ReLU,
    Residual,
    Unembedding,
    Upsample,
)
from minnet.testing.comparison import relative_errors
from minnet.tuned.attention import TILE
from minnet.tuned.cuda import TABLE

RANDOM = np.random.default_rng(0)
OPTIMIZERS = [
    minnet.SGD(0.01),
    minnet.SGD(0.01, momentum=0.9, weight_decay=0.1),
    minnet.Adam(0.01, eps=1e-3, weight_decay=0.1),
    minnet.AdamW(0.01, eps=1e-3, weight_decay=1.0),
]
CLASSES = RANDOM.normal(size=(5, 6, 7, 3)), RANDOM.integers(-1, 4, (5, 6, 7))
VALUES = RANDOM.normal(size=(50, 3)), RANDOM.normal(size=(50, 4)) * 2
LOSSES = {
    "cross_entropy+focal+dice": (Conv2d(None, 1), CLASSES, {"class_weights": [1, 2, 0.5, 3]}),
    "cross_entropy": (Conv2d(None, 1), CLASSES, {}),
    **dict.fromkeys(("mse", "mae", "huber"), (Dense(), VALUES, {})),
    "binary": (Dense(), (VALUES[0], (VALUES[1] > 0) * 1.0), {}),
}


def small_card():
    return resized("cupy", block_bytes=2**13, grain_bytes=2**14)


def check_layers():
    examples = [layers for kind in TABLE.layers for layers in EXAMPLES.get(kind, ())]
    examples += [[Conv2d(3, padding=4)], [Conv2d(3, 1, 2)], [Conv2d(3, 2, 3, dilation=2)]]
    chained = [Conv2d(16), ReLU(), Residual(Conv2d(16, 5), BatchNorm()), ReLU()]
    for layers in (*examples, chained):
        check_plain(random_case(layers, IMAGE), backend=small_card())


def check_attention():
    """Two tiles of queries, and a short one that is kept; more samples than heads, and fewer."""
    causal, both_ways = Attention(2), Attention(4, causal=False)
    for layer, samples, length in ((causal, 3, TILE + 5), (both_ways, 2, TILE + 5), (causal, 3, 9)):
        data = minnet.sequences(RANDOM.integers(0, 7, samples * length + 1), length, 7)
        build = partial(minnet.build, minnet.Sequential(Embedding(8), layer, Unembedding()), data)
        weights = {key: RANDOM.normal(0, 0.5, w.shape) for key, w in build().state_dict().items()}
        gradients = partial(minnet.gradients, build(weights=weights, dtype="float64"), data)
        found, wanted = gradients(backend="cupy"), gradients(backend="numpy", reference=True)
        assert found[0] == pytest.approx(wanted[0], rel=1e-12)
        assert_close(found[1], wanted[1], 1e-10)


def check_losses():
    """Their gradients, and every sum and count that a run reports."""
    for loss, (layer, data, options) in LOSSES.items():
        options = options | {"loss": loss, "validation": data, "epochs": 2, "dtype": "float64"}
        train = partial(minnet.train, minnet.Sequential(layer), data, optimizer="sgd", **options)
        found, wanted = train(backend=small_card()), train(backend="numpy", reference=True)
        assert_close(found.model.state_dict(), wanted.model.state_dict(), 1e-10)
        for name, values in wanted.history.items():
            assert found.history[name] == pytest.approx(values, rel=1e-10), (loss, name)


def check_optimizers(dtype="float64", rtol=1e-10):
    """Pixels of four levels are full of ties, and odd sizes cut the last windows and tiles."""
    data = RANDOM.integers(0, 4, (5, 13, 15, 8), np.uint8) * 80, np.arange(5) % 3
    layers = MaxPool(), Conv2d(8, 1), MaxUnpool(), Conv2d(16, bias=False), BatchNorm(), ReLU()
    train = partial(minnet.train, minnet.Sequential(*layers, Dense()), data, dtype=dtype, epochs=3)
    for optimizer in OPTIMIZERS:
        found, wanted = (
            train(optimizer=optimizer, batch_size=5, **where).model.state_dict()
            for where in ({"backend": small_card()}, {"backend": "numpy", "reference": True})
        )
        errors = relative_errors(found, wanted)
        assert max(errors.values()) < rtol, (optimizer, errors)


def test_every_kernel_computes_what_the_plain_forms_do(monkeypatch):
    launched, launch = set(), Kernel.__call__

    def watched(kernel, *arguments, **given):
        launched.add(kernel)
        launch(kernel, *arguments, **given)

    monkeypatch.setattr(Kernel, "__call__", watched)
    for check in (check_layers, check_attention, check_losses, check_optimizers):
        check()
    every = [one for one in gc.get_objects() if type(one) is Kernel]
    assert len(every) > 20
    assert [kernel.name for kernel in every if kernel not in launched] == []


def test_bands_give_the_gradients_of_whole_images():
    layers = Conv2d(8), Dropout(0.3), MaxPool(3), Conv2d(8, 3, 2), LayerNorm(), Upsample()
    case = random_case([*layers, AvgPool(3, 2, 1), Conv2d(8, 4), Conv2d(4, 7)], (75, 14, 8))
    assert minnet.plan(case.model, (case.x, case.y), backend="cupy", band_rows=16).bands > 2
    check_plain(case, backend=small_card(), band_rows=16)


def test_generation_goes_on_from_the_caches_as_on_the_cpu():
    data = minnet.sequences(RANDOM.integers(0, 7, 25), 8, 7)
    model = minnet.build(minnet.transformer(8, 1, 2), data, dtype="float64", backend="numpy")
    found, wanted = (one.generate([3, 1, 4], 12, 0.05) for one in (model.on("cupy"), model))
    assert found.tolist() == wanted.tolist()


def test_they_do_so_in_float32_too():
    check_optimizers("float32", 1e-4)


def test_batch_norm_keeps_a_small_spread_about_a_large_mean():
    x = np.random.default_rng(0).normal(1000, 0.1, (4, 32, 32, 3)).astype(np.float32)
    net, data = minnet.Sequential(BatchNorm(), Dense()), (x, np.arange(4) % 2)
    state = minnet.train(net, data, optimizer="scg", scale=None, epochs=1, backend="cupy")
    wanted = x.var(axis=(0, 1, 2), ddof=1, dtype=np.float64)
    np.testing.assert_allclose(state.model.state_dict()["0.running_var"], wanted, rtol=1e-4)


@pytest.mark.parametrize("place", range(4))
def test_relu_and_pooling_do_not_hide_a_nan(place):
    """The NaN is made inside the net, as inf - inf, at one pixel of the window."""
    x = np.zeros((1, 2, 2, 2), np.float32)
    x[0, place // 2, place % 2] = 3e38
    net = minnet.Sequential(Conv2d(2, 1), Conv2d(1, 1), ReLU(), MaxPool())
    data = x, np.full((1, 1, 1, 1), 0.5, np.float32)
    weights = minnet.build(net, data, scale=None).state_dict()
    weights["0.weight"].fill(2)
    weights["1.weight"].flat = 1, -1
    model = minnet.build(net, data, scale=None, weights=weights, backend="cupy")
    assert np.isnan(minnet.gradients(model, data)[0])
