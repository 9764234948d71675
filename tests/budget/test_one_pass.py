"""Recomputing and spilling in nets that have no batch norm, and so take one pass."""

from dataclasses import replace

import numpy as np
import pytest
from budget.tools import assert_sound, bits, images, train_within

import minnet
from minnet.backend import get_backend
from minnet.engine import Batch, Planner, Program, Step, Tensor, Times
from minnet.engine.binding import Binder
from minnet.engine.runner import Runner
from minnet.engine.schedule import Policy
from minnet.engine.spilling import StoredVector, spill_when_written
from minnet.engine.threads import Team
from minnet.engine.views import Views
from minnet.layers import Conv2d, Dense, Dropout, Flatten, MaxPool, ReLU, Residual, Tanh
from minnet.memory import Arena, SpillFile

BRANCHING = minnet.Sequential(
    *(Conv2d(4), ReLU(), Residual(Conv2d(4), Tanh(), Dropout(0.2)), MaxPool(), Conv2d(3)),
    *(Flatten(), Dense(5), Tanh(), Dense()),
)


def chain(depth, channels):
    return minnet.Sequential(*[Conv2d(channels), ReLU()] * depth, Conv2d(None, 1))


def test_a_deep_chain_needs_a_fraction_of_what_keeping_it_does():
    net, data = chain(48, 24), minnet.synthetic(4, (96, 112, 3), 4, masks=True)
    kept, recomputed, spilled = (
        minnet.plan(net, data, batch_size=4, threads=1, **options).minimum
        for options in ({"recompute": False}, {}, {"spill": True})
    )
    assert kept > 48 * 96 * 112 * 24 * 4
    assert recomputed < 0.45 * kept
    assert spilled < 0.25 * kept


@pytest.mark.parametrize("more", [{}, {"band_rows": 4}, {"backend": "sim"}], ids=str)
def test_the_least_budget_gives_the_same_bits(small, more):
    net, data = chain(9, 6), images(3, (24, 8, 3))
    options = {"batch_size": 3, "epochs": 1, "threads": 1, "backend": small} | more
    roomy = minnet.train(net, data, **options)
    for remedy, role in (({}, "recompute"), ({"spill": True, "recompute": False}, "load")):
        least = minnet.plan(net, data, **options, **remedy).minimum
        lean = train_within(net, data, budget=least, **options, **remedy)
        assert role in {step.role for step in lean.plan.steps}
        assert_sound(lean.plan)
        assert bits(lean) == bits(roomy)


@pytest.mark.parametrize("choice", ["recompute", "spill"])
def test_every_layers_output_can_be_forced(small, choice):
    data = images(3, (6, 6, 3), masks=False)
    options = {"batch_size": 3, "epochs": 1, "threads": 1, "backend": small}
    kept = minnet.train(BRANCHING, data, **options)
    names = [f"{site.name}.out" for site in kept.model.network.sites]
    everything = train_within(BRANCHING, data, force=dict.fromkeys(names, choice), **options)
    assert bits(everything) == bits(kept)
    for name in names:
        plan = minnet.plan(BRANCHING, data, force={name: choice}, **options)
        assert plan.choices[name] == choice
        assert plan.spill_traffic or choice != "spill"
    fused = minnet.plan(BRANCHING, data, force={"1.relu.out": choice}, **options)
    roles = [buffer.role for buffer in fused.buffers if buffer.name == "0.conv2d.out"]
    assert roles == ["compute", "load" if choice == "spill" else choice]


def test_two_choices_for_one_buffer_are_refused():
    with pytest.raises(minnet.UsageError, match=r"0\.conv2d\.out is given two choices"):
        minnet.plan(chain(2, 4), images(), force={"0.conv2d.out": "keep", "1.relu.out": "spill"})


def test_an_output_that_is_never_stored_counts_as_recomputed_and_cannot_be_spilled():
    net, data = minnet.unet((16, 32)), images(2, (16, 16, 3))
    plan = minnet.plan(net, data, force={"6.skip.out": "recompute"})
    assert "6.skip.out" not in {buffer.name for buffer in plan.buffers}
    with pytest.raises(minnet.UsageError, match=r"6\.skip\.out is never stored"):
        minnet.plan(net, data, force={"6.skip.out": "spill"})
    assert minnet.plan(net, data, force={"6.skip.out": "spill"}, reference=True).spill_traffic


def test_a_view_of_samples_that_are_held_is_forced_by_the_inputs_name():
    net, data = minnet.Sequential(Flatten(), Dense()), images(masks=False)
    with pytest.raises(minnet.UsageError, match=r"0\.flatten\.out is the input's own bytes"):
        minnet.plan(net, data, optimizer="scg", force={"0.flatten.out": "spill"})
    assert minnet.plan(net, data, optimizer="scg", force={"input": "spill"}).spill_traffic


def test_where_nothing_goes_backward_force_is_refused_and_not_ignored():
    data, force = images(), {"0.conv2d.out": "spill"}
    run = minnet.train(chain(2, 4), data, epochs=1, test=0.25, force=force)
    assert run.scores["test"]
    for call, given in ((run.model.predict, data[0]), (run.model.evaluate, data)):
        with pytest.raises(minnet.UsageError, match=r"force says .* has no backward"):
            call(given, force=force)


def test_the_spill_store_holds_a_chunk_and_not_the_batch():
    data, force = minnet.synthetic(64, (8, 8, 3), 3, masks=True), {"0.conv2d.out": "spill"}
    plan = minnet.plan(chain(2, 4), data, batch_size=64, chunk_size=2, force=force)
    assert plan.spill_bytes == 2 * 8 * 8 * 4 * 4


@pytest.mark.parametrize("batch", [1, 4])
def test_each_finished_gradient_leaves_if_the_batch_is_one_chunk(small, batch):
    net = minnet.Sequential(*[Dense(128), Tanh()] * 10, Dense())
    data = np.random.default_rng(0).normal(size=(4, 128)), np.arange(4) % 3
    options = {"optimizer": "adamw", "batch_size": batch, "epochs": 1, "backend": small}
    options |= {"threads": 1, "validation": None}
    kept = minnet.train(net, data, **options)
    budget = int(1.4 * kept.plan.buffer("weights").size)
    assert bits(train_within(net, data, budget=budget, spill=True, **options)) == bits(kept)


def test_a_gradient_that_two_distant_steps_add_to_is_spilled_when_both_have():
    def fill(xp, job, x):
        x[:] = job.start + np.arange(1, len(x) + 1)[:, None]

    def add_up(xp, job, x, total):
        xp.sum(x, axis=0, out=total)

    def add(xp, job, before, other, after):
        xp.add(before, other, out=after)

    xp, x = get_backend("numpy"), Tensor("x", (4,), np.dtype(np.float32), "inputs", True)
    vector = Tensor("g", (9,), x.dtype, "gradients", resident=True)
    other, rest = replace(x, name="other", per_sample=False), replace(vector, shape=(1,))
    tied, own = vector.view((4,)), vector.view((4,), 4)
    steps = [Step("read", fill, writes={"x": x}, transfer=True)]
    steps += [Step("sum", add_up, {"x": x}, sums={"total": t}) for t in (tied, own, other)]
    steps += [Step("tie", add, {"before": tied, "other": other}, {"after": tied})]
    program = Program("tied", spill_when_written(steps, vector, 8, rest), xp, 3)
    schedule, found = Planner(program, Policy(2**20, threads=1)).fastest(), np.empty(8, x.dtype)
    with Arena(schedule.peak, xp) as arena, SpillFile(32) as file:
        views, stored = Views(schedule, arena, 0, {}), StoredVector(vector, file, 0)
        runner = Runner(Binder(views, Team(xp, 1)), Times(), often=False)
        runner.run(Batch(3, 3, values={"stored": {"g": stored}}))
        stored.read(0, found)
    assert found.tolist() == [12] * 4 + [6] * 4


def test_threads_that_run_ahead_take_no_memory_that_they_do_not_use():
    net, data = chain(32, 24), minnet.synthetic(8, (96, 112, 3), 4, masks=True)
    one, two = (minnet.plan(net, data, batch_size=8, chunk_size=4, threads=n) for n in (1, 2))
    outputs = 32 * 96 * 112 * 24 * 4
    assert one.peak <= two.peak
    assert all(plan.peak < 1.3 * outputs * plan.chunk_size for plan in (one, two))


@pytest.mark.parametrize("backend", ["numpy", "sim"])
def test_in_bands_the_least_budget_does_not_grow_with_the_height(backend):
    def least(height):
        data = minnet.synthetic(1, (height, 64, 3), 4, masks=True)
        options = {"band_rows": 32, "spill": True, "backend": backend, "threads": 1}
        return minnet.plan(minnet.unet((8, 16)), data, **options).minimum

    assert least(64_001) < 1.05 * least(641)


def test_in_bands_the_height_does_not_sway_the_choice_of_convolution():
    def least(height):
        data = minnet.synthetic(1, (height, 2, 3), 4, masks=True)
        return minnet.plan(chain(2, 256), data, band_rows=1, threads=1).minimum

    assert least(64_001) < 1.05 * least(5)
