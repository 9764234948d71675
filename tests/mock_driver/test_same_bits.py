"""Every kind of net and optimizer gives the same bits, and the same products, under any budget."""

from collections import defaultdict
from functools import partial
from math import gcd

import mockgpu
import numpy as np
import pytest
from budget.tools import Gate, bits, train_within
from nets_under_test import resized

import minnet
from minnet.layers import BatchNorm, Conv2d, Dense, Dropout, GlobalAvgPool, MaxPool, ReLU, Residual

RANDOM = np.random.default_rng(0)
# Sizes are odd, so that samples lie at every alignment.
MASKS = RANDOM.normal(size=(6, 21, 23, 3)), RANDOM.integers(0, 3, (6, 21, 23))
FEW_MASKS = RANDOM.normal(size=(2, 41, 23, 3)), RANDOM.integers(0, 3, (2, 41, 23))
PHOTOS = MASKS[0], np.arange(6) % 3
TABLE = RANDOM.normal(size=(201, 7)), RANDOM.normal(size=(201, 3))
STEPS = {"epochs": 2, "batch_size": 6}
SEGNET, UNET, DENSE = minnet.segnet((9, 15)), minnet.unet((9, 15)), minnet.feedforward(33)
RESIDUAL = minnet.Sequential(
    *(Conv2d(9, 3, stride=2), BatchNorm(), ReLU(), MaxPool(3)),
    Residual(Conv2d(15, stride=2), BatchNorm(), shortcut=(Conv2d(15, 1, stride=2),)),
    *(ReLU(), Gate(), Dropout(0.25), GlobalAvgPool(), Dense()),
)

CASES = {
    "SegNet, Adam": (SEGNET, MASKS, STEPS),
    "U-Net, SGD": (UNET, MASKS, STEPS | {"optimizer": minnet.SGD(0.01, 0.9)}),
    "residual, AdamW": (RESIDUAL, PHOTOS, STEPS | {"optimizer": "adamw", "schedule": "cosine"}),
    "frozen encoder": (UNET, MASKS, STEPS | {"freeze": "encoder"}),
    "Dice": (SEGNET, MASKS, STEPS | {"loss": "cross_entropy+dice"}),
    "focal": (SEGNET, MASKS, STEPS | {"loss": "focal"}),
    "binary": (RESIDUAL, (PHOTOS[0], np.eye(6)[:, :3]), STEPS | {"loss": "binary"}),
    "MAE": (DENSE, TABLE, {"epochs": 2, "loss": "mae"}),
    "clipped": (minnet.cnn((9, 15)), PHOTOS, STEPS | {"clip": 0.01}),
    "Huber": (DENSE, TABLE, {"epochs": 2, "loss": "huber"}),
    "SegNet in bands": (SEGNET, FEW_MASKS, {"epochs": 1, "batch_size": 2, "band_rows": 8}),
    "U-Net in bands": (UNET, FEW_MASKS, {"epochs": 1, "batch_size": 2, "band_rows": 8}),
    "dense, SCG": (DENSE, TABLE, {"epochs": 3}),
    "dense, LM": (DENSE, TABLE, {"epochs": 2, "optimizer": "lm"}),
    "dense, Bayes": (DENSE, TABLE, {"epochs": 2, "optimizer": "bayes"}),
}


def alignments(work, log):
    """What `work` returns, and for each shape of product, how its operands were aligned.

    Without `clip`, a step of SGD or Adam uses its sums of squares only to see an overflow coming,
    and cuts them as suits a spill. So there, products of a row and a column are left out.
    """
    mockgpu.lib.log_gemms(bytes(log))
    try:
        result = work()
    finally:
        mockgpu.lib.log_gemms(None)
    found = defaultdict(set)
    for line in log.read_text().splitlines():
        *shape, a, b, out = map(int, line.split())
        found[tuple(shape)].add(tuple(gcd(address, 16) for address in (a, b, out)))
    recipe = result.plan.request.recipe if isinstance(result, minnet.Run) else None
    if recipe and not (recipe.optimizer.whole_set or recipe.clip):
        found = {shape: ones for shape, ones in found.items() if shape[2:4] != (1, 1)}
    assert found
    return result, found


def small_card():
    """With grains of one image, as large images have."""
    return resized("cupy", grain_bytes=2**12)


@pytest.mark.parametrize(("net", "data", "recipe"), CASES.values(), ids=CASES)
def test_the_budget_changes_neither_bits_nor_alignment(net, data, recipe, tmp_path):
    options = recipe | {"backend": small_card(), "spill": True}
    roomy = minnet.plan(net, data, **options)
    budgets = (roomy.peak, (roomy.peak + roomy.minimum) // 2, roomy.minimum)
    (first, aligned), *others = (
        alignments(partial(train_within, net, data, budget=b, **options), tmp_path / "log")
        for b in budgets
    )
    assert others[-1][0].memory.peak < first.memory.peak
    for run, found in others:
        assert bits(run) == bits(first)
        assert found == aligned
    wanted = minnet.train(net, data, backend="numpy", **recipe)
    np.testing.assert_allclose(first.history["loss"], wanted.history["loss"], rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", minnet.SGD(0.01, 0.9)], ids=["AdamW", "SGD"])
def test_spilling_the_optimizer_changes_neither_bits_nor_alignment(optimizer, tmp_path):
    train = partial(train_within, UNET, MASKS, optimizer=optimizer, backend=small_card(), **STEPS)
    kept, aligned = alignments(train, tmp_path / "log")
    spilled, found = alignments(partial(train, force={"optimizer": "spill"}), tmp_path / "log")
    assert spilled.plan.spilled_state and not kept.plan.spilled_state
    assert bits(spilled) == bits(kept)
    assert found == aligned


def test_a_run_resumes_to_the_same_bits(tmp_path):
    train = partial(minnet.train, SEGNET, MASKS, batch_size=6, backend=small_card())
    train(epochs=1, checkpoint=tmp_path, force={"optimizer": "spill"})
    assert bits(train(epochs=2, checkpoint=tmp_path)) == bits(train(epochs=2))


def test_prediction_in_bands_equals_numpys_of_whole_images():
    model = minnet.build(UNET, FEW_MASKS, backend="numpy")
    found = model.on("cupy").predict_proba(FEW_MASKS[0], band_rows=8)
    np.testing.assert_allclose(found, model.predict_proba(FEW_MASKS[0]), atol=1e-4)


def test_prediction_has_the_same_alignment_under_any_budget(tmp_path):
    model, x = minnet.build(SEGNET, MASKS, backend=small_card()), MASKS[0]
    (roomy, aligned), (lean, found) = (
        alignments(partial(model.predict_proba, x, budget=b), tmp_path / "log")
        for b in (None, model.plan(x).minimum)
    )
    assert roomy.tobytes() == lean.tobytes()
    assert found == aligned
    assert any(min(one) < 16 for ones in found.values() for one in ones)


def test_alignment_would_differ_if_chunks_did_not_shift(tmp_path):
    xp = resized(small_card(), operand_alignment=1)
    options = STEPS | {"backend": xp, "spill": True}
    roomy, lean = (
        alignments(partial(minnet.train, SEGNET, MASKS, budget=b, **options), tmp_path / "log")
        for b in (None, minnet.plan(SEGNET, MASKS, **options).minimum)
    )
    assert roomy[1] != lean[1]
