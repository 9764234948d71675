"""Nets that branch: their arithmetic, their positions and their files."""

import pickle
import random

import numpy as np
import pytest
from nets_under_test import build, check_pytorch, random_case, resized
from oracle import assert_same_bits

import minnet
from minnet import Sequential, UsageError
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Layer,
    MaxPool,
    MaxUnpool,
    ReLU,
    Residual,
    Skip,
    Tanh,
    Upsample,
)
from minnet.nets import Network
from minnet.report.collect import record_of
from minnet.report.record import load_record, to_json
from minnet.testing import CheckFailed, compare_backends, gradcheck

DATA = minnet.synthetic(4, (7, 9, 3), 3, masks=True)
NET = Sequential(
    Conv2d(4),
    Residual(Conv2d(5), BatchNorm(), shortcut=[Conv2d(5, 1)]),
    Sequential(ReLU(), Skip(MaxPool(3), Conv2d(2, bias=False), Upsample())),
    Conv2d(None, 1),
)


def draw_layers(draw, depth):
    """They keep the image's size, and end with 3 channels."""
    layers = []
    for _ in range(draw.randint(1, 3)):
        choices = [[Conv2d(3, draw.choice([1, 3]))], [BatchNorm()], [ReLU()], [ReLU()], [Tanh()]]
        if depth:
            inner, halve = draw_layers(draw, depth - 1), [MaxPool(), MaxPool(3), Conv2d(3, 3, 2)]
            choices += [
                [Residual(*inner)],
                [Residual(*inner, shortcut=draw_layers(draw, depth - 1))],
                [Skip(*inner), Conv2d(3)],
                [Skip(draw.choice(halve), *inner, Upsample()), Conv2d(3)],
                [Sequential(*inner)],
            ] * 2
        layers += draw.choice(choices)
    return layers


@pytest.mark.parametrize("seed", range(12))
def test_random_branches_against_pytorch(seed, minnet_backend):
    draw = random.Random(seed)
    shape = (draw.randint(5, 14), draw.randint(5, 14), 3)
    case = random_case([*draw_layers(draw, 2), Conv2d(2)], shape, first=seed % 3 == 0)
    backend = resized(minnet_backend, block_bytes=draw.choice([2**9, 2**18]))
    check_pytorch(case, 1e-9, backend=backend, chunk_size=draw.choice([None, 2]), debug=seed < 2)


@pytest.mark.parametrize("block_bytes", [64, 2**18])
def test_overlapping_windows_give_a_tie_to_its_first_pixel(block_bytes, minnet_backend):
    # Channel 0 is pooled. Channel 1 is random, so its weight's gradient tells the winners apart.
    case = random_case([Conv2d(1, 1, bias=False), MaxPool(3)], (9, 6, 2), first=True)
    case.x[..., 0] = case.x[..., 0].round() - 5  # below the padding's zeros, were it zeros
    case.model = case.with_weights({"0.weight": np.array([1.0, 0.0]).reshape(1, 2, 1, 1)})
    check_pytorch(case, 1e-12, backend=resized(minnet_backend, block_bytes=block_bytes))


@pytest.mark.parametrize("net", [minnet.unet(), minnet.unet("resnet18")], ids=["plain", "resnet18"])
def test_a_unet_keeps_any_size(net):
    for size in [(1, 1), (2, 2), (1, 7), (3, 3), (4, 2), (33, 17), (90, 120)]:
        assert Network(net, (*size, 3), 5, "float32").output_shape == (*size, 5)


def test_upsampling_finds_a_size_that_took_two_steps_to_reach():
    net = Sequential(Conv2d(2, 1, 4), Upsample(), Upsample())
    assert [site.output_shape[:2] for site in Network(net, (7, 16, 1), 1, "float32").sites] == [
        (2, 4),
        (4, 8),
        (7, 16),
    ]


def test_an_unpool_passes_over_a_pool_that_was_upsampled():
    net = Sequential(MaxPool(), Residual(MaxPool(), Upsample()), MaxUnpool(), Conv2d())
    assert Network(net, (9, 9, 1), 1, "float32").site_at(2).undone.position == 0


def test_keys_plans_and_forward_share_their_positions():
    model = minnet.build(NET, DATA)
    assert [key for key in model.state_dict() if key.endswith("weight")] == [
        "0.weight",
        "1.body.0.weight",
        "1.body.1.weight",
        "1.shortcut.0.weight",
        "2.1.body.1.weight",
        "3.weight",
    ]
    plan = minnet.plan(NET, DATA)
    assert plan.buffer("1.body.0.conv2d.out").layer == "1.body.0"
    assert "\n| | in 2.1.body:\n| | 0  " in str(plan) and "\n| | 2  Upsample" in str(plan)
    body, shortcut, total = (model.forward(DATA, at) for at in ("1.body.1", "1.shortcut.0", 1))
    np.testing.assert_allclose(body + shortcut, total, atol=1e-6)
    joined = np.concatenate([model.forward(DATA, "2.0"), model.forward(DATA, "2.1.body.2")], -1)
    for position in (2, -2, "2", "2.1"):
        np.testing.assert_array_equal(model.forward(DATA, position), joined)
    with pytest.raises(UsageError, match=r'no layer .1\.body\.2.*such as "1\.body\.0"'):
        model.forward(DATA, "1.body.2")


def test_files_pickles_checkpoints_and_reports(tmp_path):
    whole = minnet.train(NET, DATA, epochs=2)
    minnet.train(NET, DATA, epochs=1, checkpoint=tmp_path)
    resumed = minnet.train(NET, DATA, epochs=2, checkpoint=tmp_path)
    saved = minnet.load(whole.model.save(tmp_path / "net.safetensors"))
    for model in (resumed.model, saved, minnet.load(tmp_path), pickle.loads(pickle.dumps(saved))):
        assert model.net == NET
        assert_same_bits(model, whole.model)
    (tmp_path / "run.json").write_text(to_json(record_of(whole)), encoding="utf-8")
    rows = load_record(tmp_path / "run.json").plans[0].layers
    assert [row.index for row in rows[:5]] == [0, "1.body.0", "1.body.1", "1.shortcut.0", 1]
    other = Sequential(NET[0], Residual(Conv2d(5, 1), BatchNorm(), shortcut=Conv2d(5, 1)), *NET[2:])
    with pytest.raises(UsageError, match=r"layer 1\.body\.0 of the net was"):
        minnet.train(other, DATA, epochs=2, checkpoint=tmp_path)


class Halved(Layer):
    """Its backward is wrong."""

    def forward(self, xp, x, y):
        xp.multiply(x, 0.5, out=y)

    def backward(self, xp, dy, dx):
        xp.copyto(dx, dy)


def test_the_checks_name_layers_inside_branches(tmp_path):
    assert "1.body.0.weight" in gradcheck(Residual(Dense(3), Tanh()), shape=(3,))
    net = Sequential(Residual(Conv2d(3), Halved(), Conv2d(3)), Conv2d())
    with pytest.raises(CheckFailed, match=r"0\.body\.1 \(Halved\)"):
        gradcheck(net, DATA)
    found = compare_backends(net, DATA, ["numpy", "sim"]).differences
    assert [one.layer for one in found[:4]] == ["0.body.0", "0.body.1", "0.body.2", 0]
    path = minnet.build(net, DATA).save(tmp_path)
    assert type(minnet.load(path, layers=[Halved]).net[0].body[1]) is Halved


def test_a_layer_inside_a_branch_counts_in_the_choice_of_optimizer():
    x = np.random.default_rng(0).normal(size=(8, 3))
    with pytest.raises(UsageError, match="dropout"):
        minnet.plan(Sequential(Residual(Dropout()), Dense()), (x, x), optimizer="scg")


def test_a_thousand_layers_need_no_recursion():
    x = np.random.default_rng(0).normal(size=(2, 2))
    model = build(Sequential(*[Residual(Tanh())] * 500, Dense()), x, x)
    wanted = x
    for _ in range(500):
        wanted = wanted + np.tanh(wanted)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).forward(x, layer=499), wanted)


def nested(depth):
    net = Sequential(Dense())
    for _ in range(depth):
        net = Sequential(net)
    return net


MISTAKES = {
    "Residual needs at least one layer": lambda: Residual(),
    r"Write Skip\(\*layers\)": lambda: Skip([ReLU()]),
    r"Write ReLU\(\)": lambda: Residual(Tanh(), shortcut=ReLU),
    "size must be 2 or 3": lambda: MaxPool(4),
    "unet takes": lambda: minnet.unet("resnet50"),
    "nested at most": lambda: nested(2000),
    "layer 0: Residual adds": lambda: minnet.build(Sequential(Residual(Conv2d(4))), DATA),
    "layer 0.0: Skip joins": lambda: minnet.build(Sequential(Sequential(Skip(MaxPool()))), DATA),
    "Use Upsample": lambda: minnet.build(Sequential(MaxPool(3), MaxUnpool(), Conv2d()), DATA),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=list(MISTAKES))
def test_mistakes_are_named(message, mistake):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_a_reuse_must_look_back_and_leave_nothing_unused():
    with pytest.raises(minnet.UsageError, match="layer 1 refers to 2, which is no layer before"):
        minnet.build(Sequential(Conv2d(3), minnet.layers.Reuse(2), Conv2d()), DATA)
    with pytest.raises(minnet.UsageError, match="layer 0's output is never used"):
        minnet.build(Sequential(Conv2d(3), minnet.layers.Reuse("input"), Conv2d()), DATA)
