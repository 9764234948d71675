"""Planning a deep net takes no recursion, and work in step with its layers."""

import numpy as np
import pytest
from budget.tools import MIB, assert_sound, bits, images, train_within

import minnet
from minnet import notices
from minnet.engine import choices, planner, policies
from minnet.layers import BatchNorm, Conv2d, Dense, ReLU, Residual, Tanh


def chain(depth):
    return minnet.Sequential(*[Conv2d(4), BatchNorm(), ReLU()] * depth, Conv2d(None, 1))


def branching(depth):
    block = Residual(Conv2d(4), BatchNorm(), ReLU())
    return minnet.Sequential(Conv2d(4), *[block] * (depth // 2), Conv2d(None, 1))


def test_four_hundred_layers_in_one_pass_are_recomputed():
    net = minnet.Sequential(*[Dense(64), Tanh()] * 200, BatchNorm(), Dense())
    data = np.zeros((20_000, 4), np.float32), np.arange(20_000) % 3
    options = {"batch_size": 20_000, "optimizer": "adam", "threads": 1}
    plan = minnet.plan(net, data, budget="100MiB", **options)
    assert plan.peak <= 100 * MIB
    assert 0 < plan.extra_work < 0.5


@pytest.mark.parametrize("make", [chain, branching])
def test_the_schedules_and_sketches_tried_do_not_grow_with_the_depth(make, monkeypatch):
    tried, schedule, propose = [], planner.schedule, choices.Sketch.propose
    monkeypatch.setattr(planner, "schedule", lambda *a: tried.append("schedule") or schedule(*a))
    monkeypatch.setattr(choices.Sketch, "propose", lambda *a: tried.append("cost") or propose(*a))
    plan = minnet.plan(make(choices.DEEP * 2), images(64), batch_size=64, threads=1, spill=True)
    assert plan.minimum < plan.peak / 4
    assert tried.count("schedule") < 30
    assert tried.count("cost") < 150


@pytest.mark.parametrize("make", [chain, branching])
def test_evenly_spaced_choices_keep_the_bits_and_what_is_forced(make, monkeypatch, small):
    monkeypatch.setattr(choices, "DEEP", 4)
    monkeypatch.setattr(policies, "proposals", choices.proposals.__wrapped__)  # past the cache
    net, data = make(10), images(6)
    options = {"batch_size": 6, "epochs": 1, "threads": 1, "backend": small}
    options["force"] = {"0.conv2d.out": "keep"}
    roomy = minnet.train(net, data, **options)
    lean = train_within(net, data, budget=roomy.plan.minimum, **options)
    assert_sound(lean.plan)
    assert lean.plan.choices["0.conv2d.out"] == "keep"
    assert {"rebuild", "recompute"} & set(lean.plan.choices.values())
    assert bits(lean) == bits(roomy)


def test_long_work_says_that_it_goes_on(monkeypatch, capsys):
    data = minnet.synthetic(2, (8, 8, 3), 3, masks=True)
    options = {"scale": "standard", "class_weights": "balanced"}
    minnet.plan(chain(2), data, **options)
    assert "Still" not in capsys.readouterr().err
    monkeypatch.setattr(notices, "PATIENCE", 0)
    minnet.plan(chain(3), data, **options)
    said = capsys.readouterr().err
    for doing in ("measuring the data", "counting the classes", "planning"):
        assert said.count(f"Still {doing} after") == 1
