"""An image taken in bands gives what the whole image gives."""

import numpy as np
import pytest
from nets_under_test import Case, build, check_pytorch, random_case, resized, unsettled
from oracle import assert_close, torch_gradients

import minnet
from minnet.backend import default_backend, get_backend
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    GlobalAvgPool,
    Layer,
    MaxPool,
    MaxUnpool,
    Parameter,
    ReLU,
    Residual,
    Skip,
    Tanh,
    Upsample,
)


def labelled(net, shape, masks=True, samples=2):
    """A quarter of a mask's pixels are ignored."""
    random = np.random.default_rng(0)
    x = random.normal(size=(samples, *shape))
    y = random.integers(-1, 3, x.shape[:3]) if masks else np.arange(samples) % 3
    return Case(build(net, x, y, unsettled(build(net, x, y).state_dict())), x, y)


def check_in_bands(case, band_rows=1, **resources):
    assert case.model.plan(case.x, band_rows=band_rows, **resources).bands > 2
    check_pytorch(case, 1e-9, band_rows=band_rows, **resources)


@pytest.mark.parametrize(
    ("size", "stride"), [(1, 2), (2, 1), (2, 3), (3, 2), (4, 2), (7, 1), (7, 3)]
)
def test_convolutions_that_reach_beyond_the_next_band(size, stride):
    case = random_case([Conv2d(2, size, stride), Tanh(), Conv2d(2, 3)], (14, 5, 2), samples=2)
    check_in_bands(case, backend=resized(default_backend(), block_bytes=512))


@pytest.mark.parametrize(("size", "band_rows"), [(3, 5), (7, 8)])
def test_tiled_convolutions(size, band_rows, minnet_backend):
    case = random_case([Conv2d(24, size), ReLU()], (23, 17, 24), samples=1)
    plan = case.model.plan(case.x, band_rows=band_rows, backend=minnet_backend)
    name = "filters" if minnet.backend.get_backend(minnet_backend).host_arrays else "tiled filters"
    assert plan.buffer(f"1.conv2d.{name}").shape[0] > size**2, "it has transformed filters"
    check_in_bands(case, band_rows, backend=resized(minnet_backend, block_bytes=4096))


@pytest.mark.parametrize(("channels", "size"), [(4, 3), (52, 3), (4, 5)])
def test_a_convolution_reads_a_skips_branches_where_they_lie(channels, size):
    skip = Skip(MaxPool(), Conv2d(channels, 1), Upsample())
    case = random_case([skip, Conv2d(channels, size)], (22, 6, channels), samples=1)
    options = {"band_rows": 6, "backend": resized("numpy", block_bytes=4096)}
    names = " ".join(step.name for step in case.model.plan(case.x, **options).steps)
    assert ("skip" in names, "upsample" in names) == (False, size > 3)
    check_in_bands(case, **options)


NETS = {
    "segnet": (minnet.segnet((4, 8)), (21, 18, 3), True),
    "unet": (minnet.unet((4, 8, 8)), (27, 11, 3), True),
    "cnn": (minnet.cnn((4, 8)), (19, 10, 2), False),
    "cnn with batch norm": (minnet.cnn((4, 8), batch_norm=True), (19, 10, 2), False),
    "mean of the pixels": (
        minnet.Sequential(Conv2d(4), ReLU(), MaxPool(), GlobalAvgPool(), Dense()),
        (13, 6, 2),
        False,
    ),
    "strides and residuals": (
        minnet.Sequential(
            Skip(
                *(Conv2d(4, 7, 2), BatchNorm(), ReLU(), MaxPool(3)),
                Residual(Conv2d(6, 3, 2), BatchNorm(), ReLU(), Conv2d(6), shortcut=Conv2d(6, 1, 2)),
                *(Residual(Conv2d(6), BatchNorm()), ReLU(), Upsample(), Upsample(), Upsample()),
            ),
            Conv2d(None),
        ),
        (37, 13, 2),
        True,
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_whole_nets(name):
    check_in_bands(labelled(*NETS[name]))


@pytest.mark.parametrize("name", ["cnn with batch norm", "strides and residuals"])
@pytest.mark.parametrize("option", [{"reference": True}, {"backend": "sim"}], ids=str)
def test_the_plain_kernels_and_a_devices(name, option):
    check_in_bands(labelled(*NETS[name]), **option)


def test_the_resnet_unet():
    check_in_bands(labelled(minnet.unet("resnet18"), (67, 35, 3), samples=1))


@pytest.mark.parametrize("net", [minnet.unet((4, 8)), minnet.Sequential(Conv2d(4), Conv2d(None))])
def test_dice_is_over_the_whole_batch(net):
    case, loss = labelled(net, (15, 9, 3)), "cross_entropy+dice"
    value, gradients = case.gradients(loss=loss, band_rows=4)
    wanted_value, wanted = torch_gradients(case.model, case.x, case.y, loss=loss)
    assert value == pytest.approx(wanted_value, rel=1e-9)
    assert_close(gradients, wanted, 1e-9)


class Smooth(Layer):
    """y[i] = gain x[i - 1] x[i + 1] down each column, and 0 in the first row and the last."""

    reach = 1

    def parameters(self, shape):
        return {"gain": Parameter(shape[-1:], mean=1, std=0.1)}

    def scratch(self, shape):
        return {"work": shape}

    def forward(self, xp, x, gain, y):
        y.fill(0)
        xp.multiply(x[:, :-2], x[:, 2:], out=y[:, 1:-1])
        xp.multiply(y, gain, out=y)

    def backward(self, xp, x, gain, dy, work, dx, dgain):
        dx.fill(0)
        work.fill(0)
        inner = work[:, 1:-1]
        xp.multiply(dy[:, 1:-1], x[:, 2:], out=dx[:, :-2])
        xp.multiply(dy[:, 1:-1], x[:, :-2], out=inner)
        xp.add(dx[:, 2:], inner, out=dx[:, 2:])
        xp.multiply(dx, gain, out=dx)
        xp.multiply(inner, x[:, 2:], out=inner)
        xp.sum(work.reshape(-1, len(gain)), axis=0, out=dgain)


class Undeclared(Smooth):
    reach = None


@pytest.mark.parametrize(
    "middle",
    [[Smooth()], [MaxPool(), Undeclared()], [Dropout(0.4)], [MaxPool(), Dropout(), MaxUnpool()]],
    ids=["reach", "whole", "dropout", "dropout when pooled"],
)
def test_layers_that_pytorch_lacks_match_the_whole_image(middle):
    case = random_case([*middle, Conv2d(2)], (11, 6, 2))
    assert case.model.plan(case.x, band_rows=2).bands == 6
    (loss, gradients), (wanted_loss, wanted) = case.gradients(band_rows=2), case.gradients()
    assert loss == pytest.approx(wanted_loss, rel=1e-12)
    assert_close(gradients, wanted, 1e-12)
    np.testing.assert_allclose(case.model.forward(case.x, band_rows=2), case.model.forward(case.x))


def test_a_frozen_encoder():
    case = labelled(minnet.unet((4, 8)), (15, 9, 3))
    banded, whole = (case.gradients(freeze="encoder", band_rows=n)[1] for n in (4, None))
    assert_close(banded, whole, 1e-12)


def test_a_layer_that_declares_no_reach_is_named_when_it_prevents_bands():
    data, cpu = minnet.synthetic(1, (4000, 4000, 3), 2, masks=True), get_backend("numpy")
    whole, banded = (
        minnet.Sequential(Conv2d(8), x, Conv2d(None)) for x in (Undeclared(), Smooth())
    )
    assert minnet.plan(banded, data, budget="128MiB", backend=cpu).bands > 1
    with pytest.raises(minnet.OutOfMemoryError, match=r"Layer 1 \(Undeclared\) needs whole images"):
        minnet.plan(whole, data, budget="128MiB", backend=cpu)


@pytest.mark.parametrize("reach", [-1, 0.5, True])
def test_a_reach_must_be_a_number_of_rows(reach):
    layer = Smooth()
    layer.reach = reach
    with pytest.raises(minnet.UsageError, match=r"Smooth\.reach is the rows"):
        random_case([layer], (4, 4, 1))
