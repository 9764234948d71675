"""Every layer against finite differences and against PyTorch."""

import random

import numpy as np
import pytest
from nets_under_test import (
    Case,
    build,
    check_differences,
    check_plain,
    check_pytorch,
    random_case,
    resized,
)

import minnet
from minnet import layers as kinds
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Flatten,
    GlobalAvgPool,
    MaxPool,
    MaxUnpool,
    ReLU,
    Residual,
    Sigmoid,
    Skip,
    Tanh,
    Upsample,
)

ROW, IMAGE = (6,), (7, 9, 3)
LAYERS = {
    "dense": ([Dense(4)], ROW),
    "dense of an image": ([Dense(4)], IMAGE),
    "relu": ([ReLU()], ROW),
    "relu on its own": ([Tanh(), ReLU()], IMAGE),
    "tanh": ([Tanh()], ROW),
    "sigmoid": ([Sigmoid()], IMAGE),
    "conv 1x1": ([Conv2d(4, 1)], IMAGE),
    "conv 3x3": ([Conv2d(4)], IMAGE),
    "conv 5x5 without bias": ([Conv2d(4, 5, bias=False)], IMAGE),
    "conv 7x7 of many channels": ([Conv2d(16, 7)], (17, 15, 16)),
    "conv 2x2": ([Conv2d(4, 2)], IMAGE),
    "conv 4x4 stride 2": ([Conv2d(4, 4, 2)], IMAGE),
    "conv 3x3 stride 2": ([Conv2d(4, 3, 2)], (8, 9, 3)),
    "conv with a stride past its kernel": ([Conv2d(4, 1, 3)], (8, 9, 3)),
    "conv larger than its image": ([Conv2d(4, 9)], (2, 3, 3)),
    "conv of one pixel": ([Conv2d(4)], (1, 1, 3)),
    "batch norm of rows": ([BatchNorm()], ROW),
    "batch norm of images": ([BatchNorm()], IMAGE),
    "batch norm with another eps": ([BatchNorm(eps=0.1)], IMAGE),
    "batch norm and relu": ([BatchNorm(), ReLU()], IMAGE),
    "two batch norms": ([BatchNorm(), BatchNorm(), Tanh()], IMAGE),
    "batch norm after relu": ([ReLU(), BatchNorm()], IMAGE),
    "pool": ([MaxPool()], (6, 8, 3)),
    "pool of odd sides": ([MaxPool()], IMAGE),
    "pool of one row": ([MaxPool()], (1, 5, 3)),
    "relu and pool": ([ReLU(), MaxPool()], IMAGE),
    "unpool": ([MaxPool(), Tanh(), MaxUnpool()], IMAGE),
    "relu, pool and unpool": ([ReLU(), MaxPool(), Sigmoid(), MaxUnpool()], IMAGE),
    "nested unpools": ([MaxPool(), MaxPool(), MaxUnpool(), Conv2d(3), MaxUnpool()], IMAGE),
    "pool 3x3": ([MaxPool(3)], (6, 8, 3)),
    "relu and pool 3x3 of odd sides": ([ReLU(), MaxPool(3)], IMAGE),
    "upsample": ([Upsample()], IMAGE),
    "upsample to an odd size": ([Conv2d(4, 3, 2), Upsample()], IMAGE),
    "residual and relu": ([Residual(Conv2d(3), BatchNorm()), ReLU()], IMAGE),
    "residual with a shortcut": ([Residual(Conv2d(4, 3, 2), shortcut=[Conv2d(4, 1, 2)])], IMAGE),
    "three readers": ([ReLU(), Residual(Residual(Tanh()), Dense(6))], ROW),
    "skip": ([ReLU(), Skip(MaxPool(), Conv2d(2), Upsample())], IMAGE),
    "skip of rows": ([Skip(ReLU(), Dense(2))], ROW),
    "nested": ([minnet.Sequential(Conv2d(2), minnet.Sequential(BatchNorm())), ReLU()], IMAGE),
    "global average": ([GlobalAvgPool()], IMAGE),
    "conv without padding": ([Conv2d(4, padding=0)], IMAGE),
    "conv padded past its kernel": ([Conv2d(4, 2, 2, padding=3)], IMAGE),
    "dilated conv": ([Conv2d(4, 3, 2, dilation=3)], IMAGE),
    "transposed conv": ([kinds.ConvTranspose2d(4)], IMAGE),
    "overlapping transposed conv": ([kinds.ConvTranspose2d(2, 3, 2, False, 1, 1)], IMAGE),
    "growing transposed conv": ([kinds.ConvTranspose2d(2, 3, 1)], IMAGE),
    "bilinear upsample": ([Upsample("bilinear")], IMAGE),
    "bilinear upsample to an odd size": ([MaxPool(), Upsample("bilinear")], IMAGE),
    "upsample with aligned corners": ([MaxPool(), Upsample("bilinear", True)], IMAGE),
    "resizing": ([kinds.Resize((9, 4)), kinds.Resize(1.5, "nearest"), kinds.Resize(0.7)], IMAGE),
    "adaptive average": ([kinds.Resize((3, 12), "area")], IMAGE),
    "padding and cropping": ([kinds.Pad((2, -1), (-3, 1), (1, 2))], IMAGE),
    "average pools": ([kinds.AvgPool(), kinds.AvgPool(3, 1, 1)], IMAGE),
    "pool that rounds down": ([MaxPool(2, 2, 0)], IMAGE),
    "pools that round up": ([MaxPool(3, 2, 0, True), MaxPool(2, 2, 1, True)], (8, 11, 3)),
    "global maximum": ([kinds.GlobalMaxPool()], IMAGE),
    "group norm": ([kinds.GroupNorm(2), kinds.GroupNorm(6, affine=False)], (5, 4, 6)),
    "group norm of rows": ([kinds.GroupNorm(2)], ROW),
    "batch norm without weights": ([kinds.Standardise(), ReLU()], IMAGE),
    "dense without a bias": ([kinds.Projection(4), ReLU()], IMAGE),
    "silu and leaky relu": ([kinds.SiLU(), kinds.LeakyReLU(0.3)], IMAGE),
    "softmaxes": ([kinds.Softmax(), kinds.Softmax(log=True)], IMAGE),
    "flatten": ([Flatten(), Dense(4)], IMAGE),
    "flatten and batch norm": ([Flatten(), BatchNorm(), ReLU(), Dense(4)], IMAGE),
    "batch norm, flatten and relu": ([BatchNorm(), Flatten(), ReLU(), Dense(4)], IMAGE),
}
each_layer = pytest.mark.parametrize(("layers", "shape"), LAYERS.values(), ids=LAYERS)


@each_layer
def test_finite_differences(layers, shape):
    check_differences(random_case(layers, shape))


@each_layer
def test_pytorch_in_float32(layers, shape, minnet_backend):
    check_pytorch(random_case(layers, shape, "float32", 5), 1e-4, backend=minnet_backend)


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if any(word in name for word in ("dense", "relu", "norm"))]
)
def test_the_tuned_forms_against_the_plain_ones(name, minnet_backend):
    case = random_case(*LAYERS[name])
    check_plain(case, backend=resized(minnet_backend, block_bytes=512))


def test_the_plain_forms_against_pytorch(minnet_backend):
    layers = [BatchNorm(), ReLU(), Dense(5), BatchNorm(), ReLU(), Dense(2)]
    case, backend = random_case(layers, IMAGE, samples=5), resized(minnet_backend, block_bytes=512)
    check_pytorch(case, 1e-10, reference=True, backend=backend, chunk_size=2, debug=True)


FIRST = [BatchNorm(), MaxPool(), ReLU(), Flatten(), GlobalAvgPool(), MaxPool(3), Upsample()]
FIRST += [Skip(Conv2d(2)), Skip(Tanh()), Residual(Conv2d(3)), Residual(ReLU(), shortcut=Conv2d(3))]


@pytest.mark.parametrize("first", FIRST)
def test_any_layer_can_come_first(first):
    check_pytorch(random_case([first, Dense(2)], IMAGE, first=True), 1e-10)


IN_BANDS = [
    *(Conv2d(3, dilation=2), Conv2d(3, 4, 2, padding=1), Conv2d(3, 2, 2, padding=0)),
    *(kinds.ConvTranspose2d(3), kinds.ConvTranspose2d(3, 3, 2, True, 1, 1), Upsample("bilinear")),
    *(kinds.AvgPool(), kinds.AvgPool(4), MaxPool(2, 2, 0), MaxPool(3, 1, 1)),
    kinds.AvgPool(4, ceil_mode=True),
    *(kinds.Pad((0, 1), (1, 0)), kinds.Pad((0, -1))),
]


@pytest.mark.parametrize("height", [24, 25, 27])
@pytest.mark.parametrize("layer", IN_BANDS, ids=repr)
def test_bands_give_what_pytorch_does(layer, height):
    case = random_case([layer, Conv2d(2)], (height, 5, 2), samples=2)
    assert minnet.plan(case.model, (case.x, case.y), band_rows=4).bands > 1
    check_pytorch(case, 1e-10, band_rows=4)
    check_pytorch(case, 1e-10, band_rows=4, reference=True)
    check_pytorch(case, 1e-10, backend=resized("numpy", block_bytes=64), reference=True)


def test_a_net_that_begins_in_bands_and_ends_whole_gets_every_mask():
    case = random_case([BatchNorm(), kinds.GroupNorm(1), Conv2d(2)], (12, 5, 2))
    assert minnet.plan(case.model, (case.x, case.y), band_rows=4).bands > 1
    check_pytorch(case, 1e-10, band_rows=4)


@pytest.mark.parametrize("seed", range(25))
def test_random_chains(seed):
    """Neighbours are fused and reordered, so any layer must work beside any other."""
    draw, layers = random.Random(seed), []
    for _ in range(draw.randint(2, 6)):
        conv = Conv2d(draw.choice([3, 16]), draw.choice([1, 2, 3, 5]), draw.choice([1, 1, 2]))
        layers.append(draw.choice([conv, conv, BatchNorm(), ReLU(), ReLU(), Tanh(), MaxPool()]))
    layers += draw.choice([[], [Flatten(), Dense(2)], [GlobalAvgPool()]])
    case = random_case(layers, (draw.randint(1, 20), draw.randint(1, 20), 3), samples=7)
    backend = resized("numpy", block_bytes=draw.choice([2**12, 2**18]))
    check_pytorch(case, 1e-9, backend=backend, chunk_size=draw.choice([None, 1, 3]))


@pytest.mark.parametrize("reference", [False, True])
def test_only_the_first_maximum_gets_the_gradient(reference, minnet_backend):
    # Channel 0 is pooled. Channel 1 numbers the pixels, so its weight's gradient names the winner.
    net = minnet.Sequential(Conv2d(1, 1, bias=False), MaxPool())
    weights = {"0.weight": np.array([1.0, 0.0]).reshape(1, 2, 1, 1)}
    for window, winner in [([[1, 2], [2, 2]], 2), ([[0, 0], [0, 0]], 1), ([[1, 1], [2, 2]], 3)]:
        x = np.stack([window, [[1.0, 2.0], [3.0, 4.0]]], axis=-1)[None]
        y = np.full((1, 1, 1, 1), np.max(window) - 0.5)  # so that dy is 1
        case = Case(build(net, x, y, weights), x, y)
        _, gradients = case.gradients(reference=reference, backend=minnet_backend)
        assert gradients["0.weight"][0, 1, 0, 0] == winner


def test_padding_never_wins(minnet_backend):
    x = -np.arange(1.0, 10.0).reshape(1, 3, 3, 1)
    model = build(minnet.Sequential(MaxPool(), MaxUnpool(), Conv2d(1, 1)), x, x)
    pooled, unpooled = (model.forward(x, layer, backend=minnet_backend) for layer in (0, 1))
    assert pooled.reshape(2, 2).tolist() == [[-1, -3], [-7, -9]]
    assert unpooled.reshape(3, 3).tolist() == [[-1, 0, -3], [0, 0, 0], [-7, 0, -9]]


def test_sigmoid_and_tanh_saturate_quietly():
    x = np.array([[-1e4], [1e4]], np.float32)
    for layer, wanted in [(Sigmoid(), [0, 1]), (Tanh(), [-1, 1])]:
        model = build(minnet.Sequential(layer, Dense()), x, x)
        with np.errstate(all="raise"):
            assert model.forward(x, layer=0).ravel().tolist() == wanted
