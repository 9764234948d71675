"""What the planner chooses, on nets of real size. Nothing large is run."""

from itertools import pairwise

import numpy as np
import pytest
from budget.tools import MIB, assert_sound, bits, images, train_within

import minnet
from minnet.backend import system
from minnet.engine import choices, planner

MASKS = minnet.synthetic(16_000, (256, 256, 3), 11, masks=True)
PHOTOS = minnet.synthetic(1000, (64, 64, 3), 10)


def segnet_plan(kind, data=MASKS, **options):
    options = {"batch_size": 16, "threads": 2, "budget": "64GiB"} | options
    return minnet.plan(minnet.segnet(kind), data, **options)


@pytest.fixture
def machine(monkeypatch):
    def become(free, cores=2, limit="free memory"):
        monkeypatch.setattr(system, "available_memory", lambda: system.Headroom(free, limit))
        monkeypatch.setattr(system, "usable_cores", lambda: cores)

    become(2**40)
    return become


@pytest.mark.parametrize(
    ("kind", "kept", "recomputed", "spilled"),
    [("vgg16", 3072, 1536, 768), ("basic", 1280, 896, 256)],
)
def test_the_segnets_meet_their_budgets_at_little_cost(machine, kind, kept, recomputed, spilled):
    roomy = segnet_plan(kind)
    assert roomy.peak <= kept * MIB
    assert roomy.extra_work == 0
    tight = segnet_plan(kind, budget=recomputed * MIB)
    tighter = segnet_plan(kind, budget=spilled * MIB, spill=True)
    assert tight.spill_bytes == 0 < tighter.spill_bytes
    for plan in (tight, tighter):
        assert plan.extra_work < 0.5
        assert plan.threads == 2


def test_the_peak_does_not_depend_on_the_number_of_images(machine):
    more = minnet.synthetic(26_000, (256, 256, 3), 11, masks=True)
    assert segnet_plan("vgg16").peak == segnet_plan("vgg16", more).peak


def test_a_net_without_batch_norm_has_one_peak_for_any_large_batch(machine):
    net, data = minnet.cnn((16, 32, 64)), minnet.synthetic(10**6, (512, 512, 3), 10)
    half, whole = (minnet.plan(net, data, batch_size=n, budget="256MiB") for n in (512, 1024))
    assert half.peak == whole.peak <= 256 * MIB
    assert whole.largest_batch is None


@pytest.mark.parametrize(("batch", "size"), [(22, (360, 480)), (1024, (512, 512))])
def test_sizes_are_exact_and_no_call_has_too_many_elements(machine, batch, size):
    data = minnet.synthetic(batch, (*size, 3), 11, masks=True)
    plan = segnet_plan((64,), data, batch_size=batch, budget="900GiB")
    output = next(buffer for buffer in plan.buffers if buffer.name == "0.conv2d.out")
    assert output.size == batch * size[0] * size[1] * 64 * 4
    for entry in plan.layout.schedules["training"].entries():
        samples = plan.chunk_size if entry.step.transfer else entry.grain
        assert all(t.size * (samples if t.per_sample else 1) < 2**31 for t in entry.step.tensors())
    assert_sound(plan)


@pytest.mark.parametrize(
    ("net", "data"),
    [
        (minnet.feedforward(10), PHOTOS),
        (minnet.feedforward((256, 128), "relu"), PHOTOS),
        (minnet.cnn(), PHOTOS),
        (minnet.cnn((16, 32, 64), batch_norm=True), PHOTOS),
        (minnet.segnet((16, 32)), MASKS),
        (minnet.segnet("basic"), minnet.synthetic(100, (90, 120, 3), 11, masks=True)),
        (minnet.segnet("vgg16"), MASKS),
    ],
    ids=["scg", "dense", "cnn", "cnn with batch norm", "small segnet", "basic", "vgg16"],
)
def test_ready_made_nets_pack_within_two_percent(machine, net, data):
    roomy = minnet.plan(net, data, threads=2, spill=True)
    for quarters in range(5):
        budget = roomy.minimum + (roomy.peak - roomy.minimum) * quarters // 4
        plan = minnet.Plan(roomy.request, roomy.request.layouts.within(budget), budget)
        assert plan.peak <= 1.02 * plan.live_peak
        assert_sound(plan)


def test_a_plan_with_budget_and_threads_is_the_same_on_every_machine(machine):
    plans = []
    for free, cores in [(2**40, 64), (2**30, 1)]:
        machine(free, cores)
        choices.proposals.cache_clear()
        plans.append(segnet_plan((16, 32), budget="200MiB", threads=3).to_dict())
    machine(50 * MIB)
    with pytest.warns(minnet.MinnetWarning, match="on this machine"):
        plans.append(segnet_plan((16, 32), budget="200MiB", threads=3).to_dict())
    assert plans[0]["extra_work"] > 0
    assert plans[0] == plans[1] == plans[2]


def test_less_room_is_never_quicker_and_leave_to_spill_never_costs(machine):
    plans = list(segnet_plan("basic").alternatives())
    assert all(a.layout.slowdown <= b.layout.slowdown for a, b in pairwise(plans))
    spilling = segnet_plan("basic", spill=True).request.layouts
    assert all(spilling.within(p.peak).slowdown <= p.layout.slowdown for p in plans)


def test_cheap_remedies_come_before_dear_ones(machine):
    roomy = segnet_plan("basic")
    just_under = segnet_plan("basic", budget=roomy.peak - 1)
    assert (just_under.extra_work, just_under.threads) == (0, 2)
    some = segnet_plan("basic", budget=roomy.peak - 100 * MIB)
    assert sum(choice != "keep" for choice in some.choices.values()) == 1
    assert (some.threads, some.prefetch) == (2, True)


def test_few_policies_are_scheduled_whatever_the_budget(machine, monkeypatch):
    """Scheduling is most of planning's time, so this holds its speed without a clock."""
    made, schedule = [], planner.schedule
    monkeypatch.setattr(planner, "schedule", lambda *given: made.append(1) or schedule(*given))
    for budget in (1536, 768, 640):
        made.clear()
        segnet_plan("vgg16", budget=budget * MIB, spill=True)
        assert 0 < len(made) <= 40


def test_the_plan_covers_validation_whatever_its_length():
    net, crops = minnet.segnet((4,)), minnet.synthetic(4, (64, 64, 3), 3, masks=True)
    ten, hundred = (minnet.synthetic(n, (360, 480, 3), 3, masks=True) for n in (10, 100))
    run = train_within(net, crops, validation=ten, epochs=1, threads=2)
    assert run.plan.steps[run.plan.peak_step].phase == "validation"
    assert run.plan.buffers == minnet.plan(net, crops, validation=hundred, threads=2).buffers
    assert run.plan.peak > minnet.plan(net, crops, threads=2).peak


def test_scoring_afterwards_takes_the_bytes_of_the_samples_that_scg_held():
    x = np.zeros((200, 2000), np.float32)
    run = train_within(minnet.feedforward(2), (x, np.arange(200) / 7), optimizer="scg", epochs=1)
    assert [buffer.size for buffer in run.plan.buffers if buffer.name == "input"] == [x.nbytes] * 2
    assert run.plan.peak < 1.5 * x.nbytes
    assert_sound(run.plan)


@pytest.mark.parametrize("limit", ["free memory", "the container's limit"])
def test_a_budget_above_what_there_is_shrinks_or_is_refused(machine, small, limit):
    net, data = minnet.segnet((8, 8)), images(16)
    options = {"batch_size": 16, "epochs": 1, "threads": 1, "backend": small}
    roomy = minnet.train(net, data, **options)
    least, beside = roomy.plan.minimum, sum(roomy.plan.outside.values())
    between = (least + roomy.plan.peak) // 2

    machine(between + beside, limit=limit)
    with pytest.warns(minnet.MinnetWarning, match=f"{limit} allows only"):
        run = train_within(net, data, budget="1GiB", **options)
    assert run.plan.peak < roomy.plan.peak
    assert bits(run) == bits(roomy)
    assert minnet.plan(net, data, **options).budget < 0.9 * between

    machine(least // 2 + beside, limit=limit)
    for budget in ("1GiB", least - 1, None):
        with pytest.raises(minnet.OutOfMemoryError, match=f"{limit} allows") as refused:
            minnet.train(net, data, budget=budget, **options)
        assert refused.value.needed == least
        assert "budget=" not in str(refused.value)
