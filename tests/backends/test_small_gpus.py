"""Whole runs and plans on the simulated cards."""

import numpy as np
import pytest
from oracle import assert_same_bits

import minnet
from minnet import layers
from minnet.backend import get_backend, system
from minnet.memory import fail
from minnet.testing import compare_backends

GIB = 2**30


def test_scg_on_5626_samples_of_500_trains_on_the_smallest_card():
    x = np.random.default_rng(0).normal(size=(5626, 500)).astype("float32")
    data, counts = (x, np.tanh(x[:, :20].mean(axis=1))), get_backend("sim:gt650m").card.counts
    before = counts.uploaded_bytes
    run = minnet.train(minnet.feedforward(10), data, epochs=15, backend="sim:gt650m")
    assert run.history["loss"][-1] < run.history["loss"][0] / 10
    assert run.memory.peak == run.plan.peak
    assert x.nbytes < counts.uploaded_bytes - before < 2 * x.nbytes  # once, not at each iteration


def test_scg_on_500_samples_of_5626_trains_on_the_smallest_card():
    x = np.random.default_rng(0).normal(size=(500, 5626)).astype("float32")
    run = minnet.train(minnet.feedforward(10), (x, x[:, 0]), epochs=15, backend="sim:gt650m")
    assert run.history["loss"][-1] < run.history["loss"][0] / 10


def test_vgg16_segnet_plans_on_8gb_and_with_spilling_on_1gib():
    net, data = minnet.segnet("vgg16"), minnet.synthetic(64, (256, 256, 3), 11, masks=True)
    assert minnet.plan(net, data, batch_size=16, backend="sim:8gb").peak < 6.8 * GIB
    small = minnet.plan(net, data, batch_size=16, backend="sim:gt650m", spill=True)
    assert small.peak < GIB
    assert small.host_bytes > small.spill_bytes > 0


def test_a_spill_that_the_host_cannot_hold_is_refused_before_anything_is_allocated(monkeypatch):
    net, data = minnet.segnet((4,)), minnet.synthetic(4, (9, 9, 3), 2, masks=True)
    options = {"epochs": 1, "backend": "sim", "force": {"0.conv2d.out": "spill"}}
    needed = minnet.plan(net, data, **options).host_bytes
    monkeypatch.setattr(system, "available_memory", lambda: system.Headroom(needed, "a limit"))
    assert minnet.train(net, data, **options).plan.spill_bytes
    monkeypatch.setattr(system, "available_memory", lambda: system.Headroom(needed - 1, "a limit"))
    with fail("allocation") as allocations, pytest.raises(minnet.OutOfMemoryError) as refused:
        minnet.train(net, data, **options)
    assert "host memory" in str(refused.value)
    assert (refused.value.needed, refused.value.budget) == (needed, needed - 1)
    assert allocations.count == 0


def test_the_machine_s_total_leaves_out_what_is_on_the_card():
    net, data = minnet.feedforward(2000), minnet.synthetic(4, (32, 32, 3), 2)
    small, large = (minnet.plan(net, data, backend=card) for card in ("sim:gt650m", "sim:8gb"))
    assert sum(small.outside.values()) < sum(large.outside.values())  # the margin for cuBLAS
    assert small.machine_bytes == large.machine_bytes
    narrow = minnet.plan(minnet.feedforward(2), data, backend="sim:8gb", epochs=1)
    assert narrow.peak < large.peak
    calls = large.outside["recorded calls"] - narrow.outside["recorded calls"]  # on the host
    assert narrow.machine_bytes + calls == large.machine_bytes > large.host_bytes


def test_a_batch_of_1024_large_images_makes_no_call_past_32_bits():
    data = minnet.synthetic(2048, (512, 512, 3), 10)
    plan = minnet.plan(minnet.cnn((16, 32, 64)), data, batch_size=1024, backend="sim:rtx8000")
    assert plan.peak < 43.1 * GIB
    assert max(buffer.size for buffer in plan.buffers) < 2**31  # in bytes, so in elements too


def test_one_sample_past_32_bits_is_taken_in_bands_or_refused_while_planning():
    def plan(pool):
        net = minnet.Sequential(layers.Conv2d(512), pool, layers.Dense())
        return minnet.plan(net, minnet.synthetic(4, (2048, 2048, 1), 2), backend="sim:rtx8000")

    assert plan(layers.GlobalAvgPool()).bands > 1
    with pytest.raises(minnet.UsageError, match="2,147,483,648 elements in a single call"):
        plan(layers.GlobalMaxPool())  # which needs the whole image


def test_weights_past_32_bits_are_refused_while_planning():
    net, data = minnet.feedforward((40_000, 40_000, 40_000)), minnet.synthetic(4, (2, 2, 1), 2)
    with pytest.raises(minnet.UsageError, match="in a single call"):
        minnet.plan(net, data, optimizer="sgd", backend="sim:rtx8000")


def test_every_card_gives_the_same_bits():
    net, data = minnet.cnn(4, batch_norm=True), minnet.synthetic(6, (9, 9, 3), 2)
    one, other = (minnet.train(net, data, epochs=1, backend=b) for b in ("sim:8gb", "sim:64MiB"))
    assert_same_bits(one.model, other.model)


def test_initial_weights_shuffles_and_dropout_are_those_of_numpy(minnet_backend):
    net = minnet.Sequential(layers.Dense(8), layers.Dropout(0.5), layers.Dense())
    data = minnet.synthetic(20, (3, 3, 1), 2)
    runs = {
        (backend, epochs): minnet.train(
            net, data, epochs=epochs, batch_size=3, dtype="float64", backend=backend
        )
        for backend in ("numpy", minnet_backend)
        for epochs in (0, 2)
    }
    assert_same_bits(runs["numpy", 0].model, runs[minnet_backend, 0].model)
    wanted = runs["numpy", 2].history["loss"]
    assert runs[minnet_backend, 2].history["loss"] == pytest.approx(wanted, rel=1e-10)


def test_wide_convolutions_in_several_blocks_agree(monkeypatch):
    monkeypatch.setattr(get_backend("sim"), "block_bytes", 2**18)
    net = minnet.Sequential(layers.Conv2d(256), layers.Conv2d(256), layers.Dense())
    x = np.random.default_rng(0).normal(size=(3, 9, 10, 8))
    compare_backends(net, (x, x[:, 0, 0]), ("numpy", "sim"))
