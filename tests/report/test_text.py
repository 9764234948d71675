"""Explanations and summaries, against arithmetic done here."""

import math
import re

import numpy as np
import pytest

import minnet
from minnet.errors import UsageError
from minnet.layers import BatchNorm, Conv2d, Dense, Dropout, Flatten, MaxPool, ReLU, Residual
from minnet.memory import format_size
from minnet.planning.summary import minimum_text


def numbers(text):
    return [int(found.replace(",", "")) for found in re.findall(r"(?<![\w.])\d[\d,]*", text)]


@pytest.fixture(scope="module")
def dense():
    data = np.zeros((100, 7), np.float32), np.linspace(0, 1, 100)
    options = {"batch_size": 20, "chunk_size": 4, "reference": True, "backend": "numpy"}
    return minnet.plan(minnet.feedforward(5), data, budget="1MiB", threads=1, **options)


def test_an_activation_by_hand(dense):
    lines = dense.explain("0.dense.out").splitlines()
    assert lines[:3] == [
        "0.dense.out (activations): 128 B",
        "  4 samples x 5 values x 4 bytes (float32) = 80 bytes",
        "  + 48 bytes of padding, up to a multiple of 64",
    ]
    assert "one chunk of the batch of 20" in lines[3]
    assert lines[4].startswith("Written by 0.dense; last read by ")


def test_weights_and_optimizer_state_by_hand(dense):
    for name in ("weights", "gradients"):
        assert "46 values x 4 bytes (float32) = 184 bytes" in dense.explain(name)
        assert re.search(r"0\.weight +5x7 +35 values +140 B", dense.explain(name))
    assert dense.explain("optimizer").startswith("optimizer: 384 B at the peak")
    assert "Adam" in dense.explain("mean")


def test_every_explanation_multiplies_out_to_the_buffer(plan, run):
    for one in (plan, run.plan):
        for name in {buffer.name for buffer in one.buffers}:
            lines = one.explain(name).splitlines()
            *factors, product = numbers(lines[1])
            padding = numbers(lines[2])[0] if lines[2].startswith("  +") else 0
            assert math.prod(factors) == product, lines
            assert product + padding == one.buffer(name).size, lines


def test_an_explanation_says_what_becomes_of_a_tensor(plan):
    words = {"keep": "whole batch", "rebuild": "is rebuilt", "recompute": "is recomputed"}
    assert len(set(plan.choices.values())) > 1
    for name, choice in plan.choices.items():
        assert words[choice] in plan.explain(name)
    assert "made again" in plan.explain("1.batchnorm.out")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("0.dens.out", "'0.dense.out'"),
        ("0.dense", "'0.dense.out'"),
        ("zz", "plan.buffers"),
        (0, ""),
    ],
)
def test_an_unknown_name_gets_close_matches(dense, name, hint):
    with pytest.raises(UsageError, match=f"no buffer named.*{re.escape(hint)}"):
        dense.explain(name)


def test_the_table_says_why_a_layer_has_no_buffer():
    net = minnet.Sequential(Conv2d(4), BatchNorm(), ReLU(), Flatten(), Dropout(0.5), Dense())
    data = minnet.synthetic(8, (8, 8, 3), 2)
    training = str(minnet.plan(net, data))
    assert re.search(r"2  ReLU .*fused into layer 1", training)
    assert re.search(r"3  Flatten .*same bytes", training)
    assert re.search(r"total +634\n", training)  # 108 + 4, 4 + 4, 512 + 2
    predicting = str(minnet.build(net, data).plan(data))
    assert re.search(r"1  BatchNorm .*folded into layer 0", predicting)
    assert re.search(r"2  ReLU .*fused into layer 0", predicting)
    assert "fused into layer" not in str(minnet.plan(net, data, reference=True))


def test_a_summary_defines_the_fates_that_it_uses(plan):
    text = str(plan)
    assert text.isascii()  # for any console
    for fate in ("kept", "rebuilt", "recomputed", "spilled"):
        assert (f"\n{fate}: " in text) == bool(re.search(rf"\.\w+ {fate}", text))


def test_the_minimum_never_seems_above_the_peak():
    assert minimum_text(25_216, 25_216) == "24.6 KiB (25,216 bytes)"  # 24.625 KiB
    assert minimum_text(25_216, 2**20) == "24.7 KiB"


def test_branches_are_indented_under_their_positions(tuning):
    text = str(tuning)
    assert "\n| in 6.body:\n| 0  MaxPool" in text
    assert re.search(r"\n\| 3  ReLU .* fused into layer 1\n", text)
    assert " ...1.conv2d.out " in text and tuning.buffer("6.body.1.conv2d.out")
    assert re.search(r"\n6 +Skip .*joins input and body", text)


def test_a_transformers_like_blocks_are_shown_once():
    data = minnet.sequences(np.arange(33) % 5, 8)
    text = str(minnet.plan(minnet.transformer(8, 3, 2), data))
    assert "\nblock 1, and likewise 2 to 3:\n| | in 1.0.body:\n| | 0  LayerNorm" in text
    assert text.count("Attention") == 1 and re.search(r"\n4 +LayerNorm", text)
    uneven = str(minnet.plan(minnet.transformer(8, 3, 2), data, freeze=[1]))
    assert re.findall("\nblock.*", uneven) == ["\nblock 1:", "\nblock 2, and likewise 3:"]


def test_generation_is_planned_in_the_order_that_it_runs_with_its_caches_apart():
    model = minnet.build(minnet.transformer(8, 2, 2), minnet.sequences(np.arange(33) % 5, 8))
    plan = model.plan([1, 2, 3], generate=4)
    assert (plan.steps[0].phase, plan.steps[-1].phase) == ("filling the cache", "generation")
    assert {buffer.kind for buffer in plan.buffers if "cache" in buffer.name} == {"caches"}
    assert re.search(r"Unembedding +1x5 +4.unembedding.out", str(plan))


def test_the_buffers_where_a_net_branches_say_so():
    net = minnet.Sequential(Conv2d(2), ReLU(), MaxPool(), Residual(Conv2d(2)), Flatten(), Dense())
    plan = minnet.plan(net, minnet.synthetic(4, (8, 8, 1), 2), backend="numpy")
    assert re.search(r"\n1 +ReLU .* done after the pooling\n", str(plan))
    assert "share of the gradient" in plan.explain("3.body.0.conv2d.dx")


def test_bands_frozen_layers_and_spilled_state_are_explained(tuning):
    rows = tuning.buffer("0.conv2d.out").shape[1]
    assert re.search(rf"\n0 +Conv2d .* {rows} of 64 rows, frozen", str(tuning))
    assert f"1 sample x {rows} rows x 16 wide" in tuning.explain("0.conv2d.out")
    assert "Frozen: " in tuning.explain("weights")
    for name, size in tuning.spilled_state.items():
        assert f"= {size:,} bytes" in tuning.explain(name)
        assert "in the spill store" in tuning.explain(name)
        assert f"{name} {format_size(size)}" in tuning.explain("optimizer")
    piece = next(one.name for one in tuning.buffers if one.name.endswith(" gradients"))
    assert "one layer's slopes" in tuning.explain(piece)


def test_lms_matrices_are_explained(values):
    plan = values[0].plan  # 7 x 2 + 2 weights, and 2 x 2 + 2
    for text in (str(plan), plan.explain("optimizer")):
        assert "hessian J'J is 22 x 22" in text and "jacobian J is 60 x 22" in text
    assert "22 weights x 22 weights x 8 bytes" in plan.explain("hessian")
    assert "30 samples x 2 outputs x 22 weights" in plan.explain("jacobian")


def test_chunks_that_differ_by_pass_are_explained():
    data, options = minnet.synthetic(32, (128, 128, 3), 3, masks=True), {"backend": "numpy"}
    uneven = minnet.plan(minnet.segnet((16,) * 3), data, budget="1GiB", threads=1, **options)
    assert f"Chunks differ by pass: {uneven.chunk_size} where" in str(uneven)


def test_a_run_as_text(run, table):
    text = str(run)
    assert re.search(rf"val_loss .*{run.history['val_loss'][-1]:.4g}\n", text)
    assert run.stop_reason in text and f"peak {format_size(run.memory.peak)}" in text
    assert "0 epochs" in str(minnet.train(minnet.feedforward(2), table, epochs=0))


@pytest.mark.parametrize("choice", ["keep", "recompute", "spill"])
def test_only_a_buffer_that_is_not_kept_is_said_to_come_back(choice):
    net, data = minnet.segnet((4,)), minnet.synthetic(10, (8, 8, 3), classes=2, masks=True)
    plan = minnet.plan(net, data, validation=0.2, force={"0.conv2d.out": choice})
    assert ("made again or read back" in plan.explain("0.conv2d.out")) == (choice != "keep")
