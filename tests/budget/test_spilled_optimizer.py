"""The gradient and the optimizer's state in the spill store."""

import numpy as np
import pytest
from budget.tools import assert_sound, bits, images, nothing_left, train_within

import minnet
from minnet.layers import BatchNorm, Dense, ReLU
from minnet.memory import fail

STREAM = {"force": {"optimizer": "spill"}}
WIDE = minnet.Sequential(*[Dense(96), BatchNorm(), ReLU()] * 8, Dense())
ROWS = np.random.default_rng(0).normal(size=(12, 7)), np.arange(12) % 3


@pytest.mark.parametrize("backend", ["numpy", "sim"])
@pytest.mark.parametrize(
    ("net", "data", "optimizer"),
    [
        (minnet.unet((3, 9)), images(5), minnet.AdamW()),
        (minnet.cnn((3,)), images(5, masks=False), minnet.SGD(0.01, 0.9, 1e-3)),
        (minnet.feedforward(5), ROWS, minnet.SGD()),
    ],
    ids=["unet", "cnn", "dense"],
)
def test_the_bits_are_those_of_a_run_that_keeps_it_all(net, data, optimizer, backend):
    options = {"optimizer": optimizer, "batch_size": 3, "epochs": 2, "backend": backend}
    with nothing_left():
        run = train_within(net, data, debug=True, **options, **STREAM)
    assert set(run.plan.spilled_state) == {"gradients", *optimizer.state}
    assert run.plan.by_kind["optimizer"] == 0
    assert_sound(run.plan)
    assert bits(run) == bits(minnet.train(net, data, **options))


def test_a_refusal_offers_it_and_little_more_than_the_weights_must_stay():
    options = {"batch_size": 4, "epochs": 1, "threads": 1}
    kept = minnet.train(WIDE, ROWS, **options)
    weights = kept.plan.buffer("weights").size
    assert kept.plan.minimum > 4 * weights
    with pytest.raises(minnet.OutOfMemoryError, match="spill=True"):
        minnet.plan(WIDE, ROWS, budget=int(1.5 * weights), **options)
    run = train_within(WIDE, ROWS, budget=int(1.5 * weights), spill=True, **options)
    assert run.plan.spill_bytes >= 3 * run.model.network.trained * 4
    assert "In the spill store for the whole run: gradients" in str(run.plan)
    assert bits(run) == bits(kept)
    assert not minnet.plan(WIDE, ROWS, spill=True, **options).spilled_state


@pytest.mark.parametrize("backend", ["numpy", "sim"])
@pytest.mark.parametrize(("first", "then"), [(STREAM, {}), ({}, STREAM)], ids=["out", "in"])
def test_a_checkpoint_moves_between_spilled_and_kept_state(first, then, backend, tmp_path):
    options = {"batch_size": 4, "backend": backend}
    minnet.train(WIDE, ROWS, epochs=1, checkpoint=tmp_path, **options, **first)
    resumed = minnet.train(WIDE, ROWS, epochs=2, checkpoint=tmp_path, **options, **then)
    assert len(resumed.usage) == 1
    assert bits(resumed) == bits(minnet.train(WIDE, ROWS, epochs=2, **options))


def test_a_step_that_would_overflow_is_still_not_taken():
    options = {"optimizer": minnet.SGD(1e30), "batch_size": 4, "epochs": 1}
    with pytest.warns(minnet.MinnetWarning, match="would overflow"):
        run = minnet.train(WIDE, ROWS, **options, **STREAM)
    np.testing.assert_equal(run.model.state_dict(), minnet.build(WIDE, ROWS).state_dict())


def test_a_write_that_fails_in_the_update_leaves_the_last_whole_checkpoint(tmp_path):
    net, options = minnet.feedforward(5), {"optimizer": "adam", "batch_size": 12, **STREAM}
    with fail("spill_write") as writes:
        whole = minnet.train(net, ROWS, epochs=2, **options)
    with nothing_left(), fail("spill_write", at=writes.count - 1), pytest.raises(OSError):
        minnet.train(net, ROWS, epochs=2, checkpoint=tmp_path, **options)
    assert bits(minnet.train(net, ROWS, epochs=2, checkpoint=tmp_path, **options)) == bits(whole)


def test_it_cannot_be_recomputed():
    with pytest.raises(minnet.UsageError, match="kept or spilled"):
        minnet.plan(WIDE, ROWS, force={"optimizer": "recompute"})
