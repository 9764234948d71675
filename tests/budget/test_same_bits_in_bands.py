"""The budget changes the time, never the result, also where images are taken in bands."""

import random
from collections import Counter

import pytest
from budget.test_same_bits import draw_net, features
from budget.tools import Gate, assert_sound, bits, images, small_backend, train_within
from nets_under_test import resized

import minnet
from minnet import layers
from minnet.engine import recording
from minnet.tuned.cpu import sliding

SEEDS = range(6)


def draw_problem(seed):
    draw = random.Random(seed)
    masks = seed % 3 != 2
    net = draw_net(draw, "masks" if masks else "labels", noisy=True)
    if seed % 3 == 1:
        stride = [layers.Conv2d(4, 3, 2), layers.BatchNorm(), layers.ReLU(), layers.MaxPool(3)]
        block = layers.Residual(layers.Conv2d(4), layers.BatchNorm())
        ups = layers.Upsample(), layers.Upsample()
        net = minnet.Sequential(layers.Skip(*stride, block, *ups), *minnet.unet((3, 9)))
    data = images(3, (draw.randint(19, 27), draw.randint(5, 9), 3), masks, seed)
    recipe = {
        "epochs": 1,
        "batch_size": draw.choice([2, 3]),
        "loss": draw.choice(["cross_entropy", "cross_entropy+dice"]),
        "validation": draw.choice([None, data]),
        "band_rows": 8,
        "backend": resized("sim", block_bytes=4096) if seed % 5 == 4 else small_backend(),
    }
    return net, data, recipe


def check_drawn_run(seed):
    """With a choice drawn for each tensor, which mixes them more than any budget would."""
    net, data, recipe = draw_problem(seed)
    draw, kept = random.Random(-seed), train_within(net, data, threads=1, **recipe)
    sketch = kept.plan.layout.workload.planners["training"].candidates.sketch
    force = {
        name: draw.choice(
            ["keep", "spill", *["rebuild", "recompute"] * (name in sketch.repeatable)]
        )
        for name in sketch.size
    }
    run = train_within(net, data, force=force, threads=3, **recipe)
    assert bits(run) == bits(kept), seed
    assert_sound(run.plan)
    return Counter(features(run.plan) if run.plan.bands > 1 else ())


def test_drawn_runs_give_the_same_bits_whatever_becomes_of_each_tensor(small):
    used = sum(map(check_drawn_run, SEEDS), Counter())
    for name in ["parts", "hand-over", "keep", "rebuild", "recompute", "spill"]:
        assert used[name], (name, used)


def test_every_budget_from_the_minimum_up_gives_the_same_bits(small):
    block = [layers.Conv2d(4), layers.BatchNorm(), layers.ReLU()]
    net, data = minnet.Sequential(*block, layers.Conv2d(None)), images(2, (40, 16, 3))
    options = {"epochs": 1, "band_rows": 8, "threads": 1, "spill": True, "backend": small}
    run, used = minnet.train(net, data, **options), set()
    for plan in run.plan.alternatives():
        assert bits(train_within(net, data, budget=plan.peak, **options)) == bits(run)
        used |= features(plan)
    assert plan.peak == run.plan.minimum
    assert {"spill", "overlap"} <= used


def test_replayed_bands_give_the_same_bits(small, monkeypatch):
    """Dropout, the mean of the pixels and a user's layer each need to know which band it is."""
    body = [layers.Conv2d(8), layers.BatchNorm(), layers.Dropout(0.3), layers.Conv2d(2), Gate()]
    net = minnet.Sequential(*body, layers.GlobalAvgPool(), layers.Dense())
    options = {"epochs": 2, "band_rows": 2, "threads": 2, "backend": small}
    options["force"] = {"0.conv2d.out": "spill"}
    data, spread, calls = images(2, (27, 4, 1), masks=False), sliding.spread_down, []
    monkeypatch.setattr(sliding, "spread_down", lambda *a, **k: calls.append(spread(*a, **k)))
    replayed, fewer = bits(minnet.train(net, data, **options)), len(calls)
    calls.clear()
    monkeypatch.setattr(recording, "ROOM_FOR_BANDS", 0)
    assert bits(minnet.train(net, data, **options)) == replayed
    assert fewer < len(calls)


@pytest.mark.parametrize("neck", [layers.GlobalAvgPool(), layers.Flatten()])
def test_debug_gives_the_same_bits_with_dead_bytes_poisoned(small, neck):
    body = [layers.Conv2d(3), layers.BatchNorm(), layers.ReLU(), layers.Conv2d(3), layers.MaxPool()]
    net, data = minnet.Sequential(*body, neck, layers.Dense()), images(2, (9, 4, 1), masks=False)
    recipe = {"epochs": 1, "band_rows": 4, "backend": small, "validation": data}
    expected = bits(minnet.train(net, data, **recipe))
    force = {"targets": "spill", "0.conv2d.out": "recompute", "4.maxpool.out": "spill"}
    assert bits(train_within(net, data, debug=True, force=force, **recipe)) == expected
