"""The planned peak, checked from outside."""

import sys
import tracemalloc

import numpy as np
import pytest
from budget.tools import MIB, Gate, bits, images, in_fresh_process, train_within

import minnet
from minnet import layers

CONVOLUTIONS = [layers.Conv2d(16, 5), layers.BatchNorm(), layers.Dropout(0.2), Gate()]
OTHERS = [layers.Conv2d(16, stride=2), layers.Sigmoid(), layers.GlobalAvgPool(), layers.Dense()]
STEPS = {
    "scg": (minnet.feedforward(64), False, {"optimizer": "scg"}),
    "cnn": (minnet.cnn((16, 32)), False, {"optimizer": minnet.SGD(0.01, 0.9, 1e-4)}),
    "every layer": (minnet.Sequential(*CONVOLUTIONS, *OTHERS), False, {"dtype": "float64"}),
    "segnet": (minnet.segnet((16, 32)), True, {"force": {"4.conv2d.out": "spill"}}),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", STEPS)
def test_steps_after_the_first_allocate_next_to_nothing(name, threads):
    net, masks, options = STEPS[name]
    data, rises = images(8, (48, 50, 3), masks), []

    def trace(epoch):
        if tracemalloc.is_tracing():
            rises.append(tracemalloc.get_traced_memory()[1])
        else:
            tracemalloc.start()

    try:
        options = options | {"epochs": 2, "threads": threads, "validation": data}
        run = train_within(net, data, callbacks=trace, **options)
    finally:
        tracemalloc.stop()
    assert 0 < rises[0] < 64 * 1024 * run.plan.threads < data[0].nbytes


@pytest.mark.parametrize("options", [{}, {"budget": "36MiB", "spill": True}], ids=["kept", "spilt"])
def test_resident_memory_grows_by_the_peak_and_no_more_than_the_allowance(options):
    seen = in_fresh_process("growth", options)
    assert seen["peak"] <= seen["growth"] <= seen["peak"] + seen["outside"]
    assert seen["afterwards"] <= seen["outside"] < 32 * MIB
    assert max(seen["peak"], seen["spilled"]) > seen["outside"]  # or a second copy could hide
    assert bool(seen["spilled"]) == bool(options)


def test_one_large_image_is_trained_on_and_predicted_with_no_copy_of_it(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1, 4000, 1000, 1))
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.uint8, x.shape[:3])
    x[:] = np.random.default_rng(0).random(x.shape, np.float32)
    masks, net = (x[..., 0] > 0.5).astype(np.int32), minnet.Sequential(layers.Conv2d(None, 1))
    tracemalloc.start()  # which sees neither the arena nor the maps
    try:
        run = train_within(net, (x, masks), epochs=1, band_rows=64, threads=1)
        run.model.predict(x, out=out, band_rows=64, threads=1)
        beside = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.plan.peak + beside < x.nbytes


def test_a_checkpoint_of_very_many_columns_stays_within_the_allowance(tmp_path):
    seen = in_fresh_process("wide_run_resumed", str(tmp_path))
    assert seen["growth"] <= seen["allowed"] < 128 * MIB
    assert seen["error"] < 1e-15


def test_memory_stays_flat_without_the_collector():
    seen = in_fresh_process("without_the_collector")
    assert seen["epochs"][-1] - seen["epochs"][5] < MIB / 2
    # The process grows once by nearly 1 MiB, at a run that varies. A leak would grow every time.
    *usual, largest = np.sort(np.diff(seen["runs"][3:]))
    assert sum(usual) < MIB / 2
    assert largest < 1.25 * MIB


def test_scg_trains_on_more_data_than_its_budget():
    x = np.random.default_rng(0).standard_normal((500, 5626), dtype=np.float32)
    net, data = minnet.feedforward(10), (x, np.arange(500) % 4)
    expected = bits(minnet.train(net, data, epochs=3))
    for threads in (1, 2):
        run = train_within(net, data, epochs=3, budget="4MiB", threads=threads)
        assert run.plan.peak <= 4 * MIB < x.nbytes
        assert bits(run) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce ulimit -v")
def test_under_ulimit_a_run_is_planned_for_what_is_there_or_refused():
    seen = in_fresh_process("under_ulimit")
    assert seen["peak"] < 200 * MIB
    assert "ulimit -v allows only" in seen["warning"]
    assert "all that ulimit -v allows" in seen["refusal"]
    assert "budget=" not in seen["refusal"]


def test_each_reader_has_an_allowance_and_a_split_is_counted_once(tmp_path):
    from PIL import Image

    for number in range(8):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (40, 30)).save(tmp_path / str(number % 2) / f"{number}.png")
    net, data = minnet.cnn((4,)), minnet.read_images(tmp_path)
    one, four = (minnet.plan(net, data, threads=threads).outside for threads in (1, 4))
    assert four["image decoder"] == 4 * one["image decoder"] > 0
    assert minnet.plan(net, data, validation=0.25).outside["file list"] == one["file list"]
