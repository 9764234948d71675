"""Images that keep their own sizes share one plan, and each gives what it would alone."""

from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same_bits
from PIL import Image

import minnet
from minnet.advice import advice_in

NET = minnet.unet((8, 8))
SIZES = [(12, 30), (33, 9), (12, 30), (20, 21)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The data set, and its images and masks as arrays of one sample."""
    root, random, arrays = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0), []
    for number, size in enumerate(SIZES):
        pair = [
            random.integers(n, size=s, dtype=np.uint8) for n, s in [(256, (*size, 3)), (3, size)]
        ]
        for folder, array in zip(("images", "masks"), pair, strict=True):
            (root / folder).mkdir(exist_ok=True)
            Image.fromarray(array).save(root / folder / f"{number}.png")
        arrays.append([array[None] for array in pair])
    return minnet.read_segmentation(root / "images", root / "masks", size="own"), arrays


@pytest.mark.parametrize(("band_rows", "backend"), [(16, "numpy"), (None, "sim")])
def test_each_image_is_predicted_and_scored_at_its_own_size(scenes, band_rows, backend):
    data, arrays = scenes
    model = minnet.build(NET, data, dtype="float64", backend=backend)
    least = model.plan(data, evaluate=True, band_rows=band_rows).minimum
    masks = model.predict(data, band_rows=band_rows, budget=least)
    assert [mask.tolist() for mask in masks] == [model.predict(x)[0].tolist() for x, _ in arrays]
    scores = model.evaluate(data, band_rows=band_rows, budget=least)
    alone = [model.evaluate(tuple(pair)) for pair in arrays]
    pixels = [height * width for height, width in SIZES]
    assert scores["loss"] == pytest.approx(np.average([s["loss"] for s in alone], weights=pixels))
    assert (scores["confusion"] == sum(one["confusion"] for one in alone)).all()


def test_training_needs_crops_and_validates_whole_under_any_budget(scenes):
    data, _ = scenes
    with pytest.raises(minnet.UsageError, match="Train on crops") as refused:
        minnet.train(NET, data)
    (crop,) = advice_in(refused.value)
    recipe = {crop.option: crop.value, "validation": data, "epochs": 1, "batch_size": 1}
    run = minnet.train(NET, data, loss="dice", **recipe)
    assert run.history["val_loss"] == [pytest.approx(run.model.evaluate(data)["loss"])]
    assert "Validation takes its images one at a time" in str(run.plan)
    lean = minnet.train(NET, data, loss="dice", budget=run.plan.minimum, **recipe)
    assert lean.memory.peak == lean.plan.peak
    assert lean.history == run.history
    assert_same_bits(lean.model, run.model)


def test_a_net_that_cannot_take_one_of_the_sizes_says_which(scenes):
    data, _ = scenes
    model = minnet.build(minnet.cnn((4,)), minnet.synthetic(2, (33, 30, 3), 2))
    with pytest.raises(
        minnet.DataError, match=r"are 33x9, and the net's weights are sized for 33x30"
    ):
        model.predict(data)


def test_a_model_that_trains_on_at_own_sizes_then_predicts_at_them(scenes):
    data, _ = scenes
    root = Path(data.paths[0]).parents[1]
    start = minnet.build(
        NET, minnet.read_segmentation(root / "images", root / "masks", size=(6, 6))
    )
    trained = minnet.train(start, data, augment="crop:8x8", epochs=0).model
    assert start.predict(list(data.paths)).shape == (4, 6, 6)
    assert [mask.shape for mask in trained.predict(list(data.paths))] == SIZES
