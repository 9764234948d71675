"""The budget changes the time, never the result."""

import random
from collections import Counter

import numpy as np
import pytest
from budget.tools import Gate, assert_sound, bits, images, small_backend, train_within

import minnet
from minnet import layers

SEEDS = range(12)


def draw_net(draw, kind, noisy):
    """`kind` is "table", "labels" or "masks"."""

    def extras():
        choices = [layers.BatchNorm(), layers.BatchNorm(), layers.Dropout(0.3) if noisy else None]
        chosen = [draw.choice([*choices, None])]
        chosen += [draw.choice([layers.ReLU(), layers.ReLU(), layers.Tanh(), layers.Sigmoid()])]
        chosen += [draw.choice([Gate(), layers.Dropout(0.2) if noisy else None, None, None])]
        return [layer for layer in chosen if layer]

    def block(width, stride=1):
        size = draw.choice([1, 3, 3, 5, 7])
        return [layers.Conv2d(width, size, stride, bias=draw.random() < 0.5), *extras()]

    if kind == "table":
        widths = [draw.randint(3, 70) for _ in range(draw.randint(1, 3))]
        body = [layer for width in widths for layer in (layers.Dense(width), *extras())]
        return minnet.Sequential(*body, layers.Dense())
    widths = [draw.choice([3, 5, 16, 24]) for _ in range(draw.randint(1, 2))]
    body = []
    for width in widths:
        body += block(width, 1 if kind == "masks" else draw.choice([1, 1, 2]))
        if draw.random() < 0.5:  # equal tensors in passes that follow each other
            body += [layers.BatchNorm(), layers.Conv2d(width), layers.BatchNorm(), layers.ReLU()]
        body.append(layers.MaxPool())
    if kind == "labels":
        neck = draw.choice([layers.Flatten(), layers.GlobalAvgPool()])
        return minnet.Sequential(*body, neck, layers.Dense(6), *extras(), layers.Dense())
    for width in reversed(widths[:1] + widths[:-1]):
        body += [layers.MaxUnpool(), *block(width)]
    return minnet.Sequential(*body, layers.Conv2d(None, 1))


def draw_branches(draw, net):
    """The net, with some of its layers' outputs sent through branches that keep their shape."""
    grown = []
    for layer in net:
        grown.append(layer)
        if isinstance(layer, layers.Dense) and layer.units:
            body = [layers.Dense(layer.units), layers.BatchNorm()]
            grown += [layers.Residual(*body), layers.Skip(layers.Tanh())]
        elif isinstance(layer, layers.Conv2d) and layer.channels and draw.random() < 0.6:
            conv, norm = layers.Conv2d(layer.channels), layers.BatchNorm()
            residual = layers.Residual(conv, norm, shortcut=draw.choice([[], [conv]]))
            skip = layers.Skip(layers.MaxPool(draw.choice([2, 3])), conv, norm, layers.Upsample())
            grown += draw.choice([[residual, layers.ReLU()], [minnet.Sequential(skip, conv)]])
    return minnet.Sequential(*grown)


def draw_frozen(draw, net):
    """The encoder, or any of the layers with weights but the last."""
    weighted = layers.Conv2d | layers.Dense | layers.BatchNorm
    positions = [position for position, item in net.walk() if isinstance(item, weighted)]
    return draw.choice(["encoder", [at for at in positions[:-1] if draw.random() < 0.4]])


def draw_problem(seed):
    draw = random.Random(seed)
    kind = ["masks", "labels", "masks", "table"][seed % 4]
    optimizer = draw.choice([minnet.Adam(), minnet.SGD(0.01, 0.9, 1e-3), minnet.Adam(), "scg"])
    samples = draw.randint(40, 90) if kind == "table" else draw.randint(7, 12)
    shape = (draw.randint(5, 13), draw.randint(5, 13), draw.choice([1, 3]))
    if kind == "table":
        x = np.random.default_rng(seed).standard_normal((samples, draw.randint(5, 200)))
        data = x, draw.choice([np.arange(samples) % 3, x[:, :2] * 1.5])
    elif draw.random() < 0.5:  # read ahead, on other threads
        data = minnet.synthetic(samples, shape, 3, masks=kind == "masks", seed=seed)
    else:
        data = images(samples, shape, kind == "masks", seed)
    recipe = {
        "optimizer": optimizer,
        "epochs": 1,
        "batch_size": None if optimizer == "scg" else draw.randint(samples // 2, samples - 1),
        "dtype": draw.choice(["float32", "float32", "float64"]),
        "validation": draw.choice([None, data]),
        "seed": seed,
        "backend": small_backend(draw.choice([512, 2048, 8192]), draw.choice([4096, 16384])),
    }
    if kind == "table" and data[1].ndim == 2:
        recipe["loss"] = ["huber", "mae+mse", "binary"][seed // 4 % 3]
        data = (x, data[1] > 0) if recipe["loss"] == "binary" else data
        recipe["validation"] = recipe["validation"] and data
    else:
        recipe["loss"] = [None, "focal", "cross_entropy+dice", "dice", "focal+dice"][seed % 5]
    net = draw_net(draw, kind, noisy=optimizer != "scg")
    if seed % 3 == 1 or seed % 6 == 0:
        net = draw_branches(draw, net)
    if seed % 5 < 2:
        recipe["freeze"] = draw_frozen(draw, net)
    return net, data, recipe


def draw_plans(seed, net, data, recipe):
    """Resources for runs: the minimum, any budget above, and one that holds everything."""
    draw = random.Random(-seed)
    for turn in range(3):
        resources = {
            "threads": draw.randint(1, 4),
            "spill": draw.random() < 0.6,
            "recompute": draw.random() < 0.8,
            "prefetch": draw.random() < 0.8,
        }
        roomy = minnet.plan(net, data, budget="1GiB", **recipe, **resources)
        budget = draw.randint(roomy.minimum, roomy.peak) if turn else roomy.minimum
        budget = roomy.peak if turn == 2 else budget
        yield resources | {"budget": budget}


def features(plan):
    schedule = plan.layout.schedules["training"]
    entries, groups = list(schedule.entries()), [s for one in schedule.passes for s in one.groups]
    found = {
        "chunks": plan.chunk_size < plan.batch_size,
        "threads": plan.threads > 1,
        "parts": any(entry.parts > 1 and entry.threads > 1 for entry in entries),
        "hand-over": any(buffer.heir for buffer in schedule.buffers),
        "run-ahead": any(len(group) > 1 and group[0].threads > 1 for group in groups),
        "filters per chunk": schedule.policy.filters_per_chunk,
        "overlap": any(entry.background for entry in schedule.entries()),
        "spilled state": plan.spilled_state,
        "prefetch": plan.prefetch,
        "dice": "dice" in repr(plan.request.recipe.loss).lower(),
        "frozen": plan.request.network.frozen,
        "residual": any(".residual" in step.name for step in plan.steps),
        "skip": any(".upsample" in step.name for step in plan.steps),
    }
    return {name for name, present in found.items() if present} | set(plan.choices.values())


def test_drawn_runs_give_the_same_bits_under_any_resources(small):
    used = Counter()
    for seed in SEEDS:
        net, data, recipe = draw_problem(seed)
        expected = bits(train_within(net, data, threads=1, **recipe))
        for resources in draw_plans(seed, net, data, recipe):
            run = train_within(net, data, **recipe, **resources)
            assert bits(run) == expected, (seed, resources)
            assert run.plan.extra_work <= 2
            assert_sound(run.plan)
            used.update(features(run.plan))
    # Equal bits prove nothing about machinery that never ran.
    machinery = ["chunks", "threads", "parts", "hand-over", "run-ahead", "filters per chunk"]
    machinery += ["overlap", "spilled state", "dice", "frozen", "residual", "skip"]
    for name in [*machinery, "prefetch", "keep", "rebuild", "recompute", "spill"]:
        assert used[name], (name, used)


@pytest.mark.parametrize("seed", SEEDS[1:4])
def test_debug_gives_the_same_bits_with_dead_bytes_poisoned(small, seed):
    net, data, recipe = draw_problem(seed)
    expected = bits(minnet.train(net, data, **recipe))
    resources = list(draw_plans(seed, net, data, recipe))[seed % 3]
    assert bits(train_within(net, data, debug=True, **recipe, **resources)) == expected


def test_every_alternative_is_the_plan_for_its_budgets_and_gives_the_same_bits(small):
    net, data = minnet.segnet((8,)), minnet.synthetic(6, (9, 11, 3), 3, masks=True)
    options = {"batch_size": 6, "epochs": 1, "threads": 2, "spill": True, "backend": small}
    run = minnet.train(net, data, **options)
    plans, above = list(run.plan.alternatives()), 2 * run.plan.peak
    assert len(plans) > 6
    assert (plans[0].peak, plans[-1].peak) == (run.plan.peak, run.plan.minimum)
    for plan in plans:
        assert plan.peak < above
        assert_sound(plan)
        assert minnet.plan(net, data, budget=above - 1, **options).buffers == plan.buffers
        again = train_within(net, data, budget=plan.peak, **options)
        assert again.plan.buffers == plan.buffers
        assert bits(again) == bits(run)
        above = plan.peak


@pytest.mark.parametrize("choice", ["recompute", "rebuild", "spill"])
def test_any_tensor_can_be_forced(small, choice):
    net, data = minnet.segnet((4,)), images(4, (7, 9, 3))
    options = {"batch_size": 4, "epochs": 1, "threads": 2, "backend": small}
    kept = minnet.train(net, data, **options)
    names = [name for name in kept.plan.choices if choice == "spill" or name.endswith("2d.out")]
    assert len(names) >= 2
    for force in [{name: choice} for name in names] + [dict.fromkeys(names, choice)]:
        run = train_within(net, data, force=force, **options)
        assert run.plan.choices.items() >= force.items()
        assert run.plan.spill_traffic if choice == "spill" else run.plan.extra_work
        assert bits(run) == bits(kept), force


def test_a_small_segnet_with_one_tensor_recomputed_and_one_spilled(tmp_path):
    net, data = minnet.segnet((8, 16)), images(10, (21, 27, 3))
    force = {"0.conv2d.out": "recompute", "4.conv2d.out": "spill"}
    run = train_within(net, data, epochs=2, force=force, spill=tmp_path)
    assert {step.role for step in run.plan.steps} >= {"recompute", "spill", "load"}
    assert bits(run) == bits(minnet.train(net, data, epochs=2))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("force", "complaint"),
    [
        ({"0.conv2d.out": "drop"}, "'drop' is not"),
        ({"conv1": "spill"}, "not one of .*0.conv2d.out"),
        ({"input": "recompute"}, "kept or spilled"),
    ],
)
def test_what_cannot_be_forced_is_named(force, complaint):
    with pytest.raises(minnet.UsageError, match=complaint):
        minnet.plan(minnet.segnet((4,)), images(), force=force)


def test_recomputation_moves_running_statistics_once_and_draws_the_same_dropout(small):
    block = [layers.Conv2d(6), layers.BatchNorm(), layers.ReLU(), layers.Dropout(0.4)]
    net, data = minnet.Sequential(*block, *block, layers.Conv2d(None, 1)), images(12)
    options = {"batch_size": 4, "epochs": 1, "backend": small}
    kept = minnet.train(net, data, recompute=False, **options)
    force = {"0.conv2d.out": "recompute", "4.conv2d.out": "recompute"}
    again = minnet.train(net, data, force=force, **options)
    assert kept.plan.extra_work == 0 < again.plan.extra_work
    assert kept.model.state_dict()["5.running_mean"].any()
    assert bits(again) == bits(kept)


def test_threads_that_run_ahead_add_both_parts_of_a_grain_in_order(small):
    net, data = minnet.unet((4, 8)), images(7)
    options = {"batch_size": 7, "epochs": 3, "backend": small_backend(4096, 2048)}
    ahead = train_within(net, data, threads=3, **options)
    assert any(
        entry.slots == 2 and entry.step.sums
        for entry in ahead.plan.layout.schedules["training"].entries()
    )
    assert bits(ahead) == bits(train_within(net, data, threads=1, **options))


def test_real_sizes_give_the_same_bits_at_the_minimum():
    """With the backend's own grains and tiles, and filters larger than their images."""
    net, data = minnet.segnet((16, 128, 128)), minnet.synthetic(9, (45, 60, 3), 4, masks=True)
    options = {"batch_size": 9, "epochs": 1, "spill": True}
    roomy = train_within(net, data, threads=3, **options)
    least = minnet.plan(net, data, threads=2, **options).minimum
    assert roomy.plan.threads > 1
    assert bits(train_within(net, data, threads=2, budget=least, **options)) == bits(roomy)


def test_prediction_evaluation_and_gradients_have_plans_of_their_own(small):
    net, data = minnet.segnet((6, 8)), images(9)
    run = minnet.train(net, data, epochs=1, backend=small)
    model, scores = run.model, run.model.evaluate(data)
    probabilities, (loss, gradients) = model.predict_proba(data[0]), minnet.gradients(model, data)
    for evaluate in (False, True):
        plan = model.plan(data if evaluate else data[0], evaluate=evaluate, threads=2)
        assert plan.by_kind["gradients"] == plan.by_kind["optimizer"] == 0
        assert plan.minimum < min(plan.peak, run.plan.minimum)
        for smaller in plan.alternatives():
            assert_sound(smaller)
            resources = {"budget": smaller.peak, "threads": 2}
            if evaluate:
                np.testing.assert_equal(model.evaluate(data, **resources), scores)
            else:
                assert (model.predict(data[0], **resources) == probabilities.argmax(-1)).all()
    with pytest.raises(minnet.OutOfMemoryError, match="evaluation needs at least") as refused:
        model.evaluate(data, budget=plan.minimum - 1, threads=2)
    assert refused.value.needed == plan.minimum
    with pytest.raises(minnet.OutOfMemoryError) as refused:
        minnet.gradients(model, data, budget=1, spill=True)
    lean = minnet.gradients(model, data, budget=refused.value.needed, spill=True)
    np.testing.assert_equal(lean, (loss, gradients))


def test_scg_has_the_same_grain_whether_it_holds_its_samples_or_reads_them():
    """The targets are the widest tensor, and the first pass only carries them in."""
    random = np.random.default_rng(0)
    data = random.normal(size=(600, 8)), random.normal(size=(600, 3000))
    net = minnet.Sequential(layers.Dense(4), layers.BatchNorm(), layers.Dense())
    options = {"optimizer": "scg", "epochs": 2, "threads": 1}
    held = train_within(net, data, **options)
    read = train_within(net, data, budget=held.plan.peak - 1, **options)
    assert (held.plan.buffer("input").scope, read.plan.buffer("input").scope) == ("run", "batch")
    assert bits(read) == bits(held)


def test_scg_can_be_made_to_spill_the_samples_that_it_would_hold():
    net = minnet.Sequential(layers.Dense(4), layers.BatchNorm(), layers.Dense())
    data, options = images(masks=False), {"optimizer": "scg", "epochs": 2}
    run = train_within(net, data, force={"input": "spill"}, **options)
    assert run.plan.choices["input"] == "spill"
    assert bits(run) == bits(minnet.train(net, data, **options))


def test_a_chunk_of_one_grain_changes_no_validation_score():
    net, data = minnet.cnn((16, 32)), images(64, (28, 28, 1), masks=False)
    options = {"epochs": 3, "batch_size": 32, "validation": data, "dtype": "float64"}
    free = minnet.train(net, data, **options)
    assert bits(minnet.train(net, data, chunk_size=free.plan.grain, **options)) == bits(free)
