"""NumPy's tuned kernels against the plain ones, however their work is cut up."""

import numpy as np
import pytest
from nets_under_test import check_plain, check_pytorch, random_case, resized
from oracle import assert_same_bits

import minnet
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    MaxPool,
    MaxUnpool,
    ReLU,
    Sigmoid,
    Skip,
    Tanh,
    Upsample,
)
from minnet.tuned import cpu
from minnet.tuned.cpu.convolution import TILES, Staged, Strips, Tiled
from minnet.tuned.winograd import Transform

TRANSFORMS = [Transform(tile, size) for size, tiles in TILES.items() for tile in tiles]
TRANSFORMS.append(Transform(10, 9))  # a kernel size with no entry of its own
each_transform = pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda t: t.name)
each_form = pytest.mark.parametrize("form", [Tiled, Staged, Strips])


@pytest.fixture
def force(monkeypatch):
    """Makes convolutions of the transform's size use it, except under `reference=True`."""

    def force(form, transform):
        choose, used = cpu.TABLE.layers[Conv2d], []

        def algorithm(graph, node):
            if node.site.layer.kernel_size != transform.kernel:
                return choose(graph, node)
            used.append(node)
            return form(graph, node, transform)

        monkeypatch.setitem(cpu.TABLE.layers, Conv2d, algorithm)
        uses.append(used)

    uses = []
    with minnet.backend.using("numpy"):
        yield force
    assert all(uses), "the forced algorithm was never asked for"


@each_transform
def test_the_matrices_correlate(transform):
    random, matrices = np.random.default_rng(0), transform.matrices()
    x, w = random.normal(size=transform.span), random.normal(size=transform.kernel)
    y = matrices.output @ ((matrices.filter @ w) * (matrices.input @ x))
    np.testing.assert_allclose(y, np.correlate(x, w), rtol=1e-11)


@each_form
@each_transform
def test_tiles_with_bias_and_relu_in_small_blocks(force, form, transform):
    force(form, transform)
    shape = (4 * transform.tile + 1, 5 * transform.tile - 1, 3)  # 25 tiles, ragged both ways
    case = random_case([Conv2d(4, transform.kernel), ReLU()], shape, samples=2)
    check_plain(case, backend=resized("numpy", block_bytes=4096))


@each_form
@each_transform
def test_tiles_first_with_batch_norm_and_a_short_last_grain(force, form, transform):
    force(form, transform)
    layers = [Conv2d(2, transform.kernel, bias=transform.tile % 4 == 0), BatchNorm(), ReLU()]
    case = random_case(layers, (9, 11, 5), samples=7, first=True)
    check_plain(case, backend=resized("numpy", grain_bytes=5 * case.x[0].nbytes), debug=True)


@each_form
@each_transform
def test_tiles_larger_than_the_image_without_bias(force, form, transform):
    force(form, transform)
    check_plain(random_case([Conv2d(1, transform.kernel, bias=False)], (1, 3, 2)))


@each_transform
def test_tiles_are_exact_enough_in_float32(force, transform):
    force(Tiled, transform)
    check_pytorch(random_case([Conv2d(16, transform.kernel)], (19, 21, 16), "float32"), 1e-4)


@each_form
def test_tiles_shared_between_threads(force, form):
    """One sample is work enough here to be cut into parts."""
    force(form, Transform(4, 3))
    case = random_case([Conv2d(48), BatchNorm(), ReLU()], (101, 123, 32), samples=1)
    check_plain(case, threads=2, backend="numpy")
    assert_same_bits(*(case.gradients(threads=n, backend="numpy")[1] for n in (1, 2)))


CUT_UP = {
    "1x1": ([Conv2d(5, 1), ReLU()], (9, 11, 3)),
    "1x1 and batch norm": ([Conv2d(5, 1, bias=False), BatchNorm()], (9, 11, 3)),
    "stride": ([Conv2d(4, 3, 2), BatchNorm(), ReLU()], (19, 23, 3)),
    "even kernel": ([Conv2d(4, 2), ReLU()], (9, 11, 3)),
    "rows longer than a block": ([Conv2d(2, 4, 2), MaxPool()], (3, 301, 2)),
    "relu and pool": ([Conv2d(4), ReLU(), MaxPool()], (9, 11, 3)),
    "unpool": ([BatchNorm(), ReLU(), MaxPool(), Tanh(), MaxUnpool()], (9, 11, 3)),
    "batch norm of a prime number of pixels": ([BatchNorm(), Sigmoid()], (211, 1, 20)),
    "dense": ([ReLU(), Dense(70), BatchNorm(), ReLU(), Dropout(0.3), Dense(3)], (90,)),
}


@pytest.mark.parametrize("block_bytes", [512, 16384])
@pytest.mark.parametrize(("layers", "shape"), CUT_UP.values(), ids=CUT_UP)
def test_blocks_and_short_grains_change_only_rounding(layers, shape, block_bytes, minnet_backend):
    case = random_case(layers, shape, samples=5)
    backend = resized(minnet_backend, block_bytes=block_bytes, grain_bytes=4 * case.x[0].nbytes)
    check_plain(case, backend=backend)


@each_form
def test_tiles_in_several_blocks_allocate_nothing(force, form):
    force(form, Transform(4, 3))
    random = np.random.default_rng(0)
    data = random.normal(size=(2, 24, 24, 8)), np.arange(2)
    net = minnet.Sequential(Conv2d(256, bias=False), Conv2d(256, bias=False), MaxPool(), Dense())
    model = minnet.build(net, data, backend="numpy")
    watched = minnet.gradients(model, data, debug=True)  # raises if a step allocates
    assert_same_bits(watched[1], minnet.gradients(model, data)[1])


@each_form
@pytest.mark.parametrize("transform", [Transform(6, 3), Transform(4, 5), Transform(8, 7)], ids=str)
@pytest.mark.parametrize("shape", [(14, 26, 3), (13, 10, 3)], ids=["doubled", "cropped"])
def test_tiles_read_both_branches_of_a_skip(force, form, transform, shape):
    force(form, transform)
    skip = Skip(MaxPool(), Conv2d(6, 1), Upsample())
    case = random_case([skip, Conv2d(4, transform.kernel), ReLU()], shape, samples=2)
    check_plain(case, backend=resized("numpy", block_bytes=4096))


@pytest.mark.parametrize("samples", [512, 700])
def test_a_narrow_dense_layer_on_many_rows(samples):
    check_plain(random_case([Dense(10), ReLU(), Dense(3)], (8,), samples=samples))


def test_a_unet_stores_nothing_joined_or_upsampled():
    data = minnet.synthetic(2, (16, 16, 3), 3, masks=True)
    plan = minnet.plan(minnet.unet((8, 16)), data, backend="numpy")
    steps = [op.step.name for op in plan.layout.schedules["training"].entries()]
    assert any("conv2d" in name for name in steps)
    assert not any("skip" in name or "upsample" in name for name in steps)
