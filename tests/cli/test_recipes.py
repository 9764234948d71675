"""The recipe that `minnet train` chooses for images."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

import minnet
from minnet.cli import recipes

MASKS = "photos --masks masks --ignore 11"
BRIEF = "--epochs 1 --augment flip"


def printed(outcome):
    return re.search(r"can be changed\): (.*)", outcome.err)[1]


def flags_in(outcome):
    return dict(re.findall(r"--([\w-]+) ?([^-\s]\S*)?", printed(outcome)))


def weights(folder):
    return {name: value.tobytes() for name, value in minnet.load(folder).state_dict().items()}


@pytest.fixture
def labelled(tmp_path):
    """large/: eight photos of 200x300, in two classes."""
    for index in range(8):
        (folder := tmp_path / "large" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((200, 300), 30 * index, np.uint8)).save(folder / f"{index}.png")


@pytest.mark.parametrize(
    ("count", "size", "crop"),
    [
        (30, (512, 512), (256, 256)),
        (367, (180, 240), None),
        (367, (360, 480), (256, 256)),
        (20, (200, 200), (150, 150)),
        (2, (9000, 9000), (256, 256)),
        (6, (12, 16), None),
    ],
)
def test_few_or_large_images_get_crops_and_enough_steps(count, size, crop):
    flags = recipes.for_masks(minnet.synthetic(count, (*size, 3), 4, masks=True))
    augment = minnet.Augment.parse(flags["augment"])
    samples = count * augment.repeat * flags["epochs"]
    assert augment.crop == crop
    assert samples / flags["batch_size"] >= 450
    assert samples * np.prod(crop or size) < 1.25 * recipes.MASK_PIXELS


def test_the_printed_flags_give_the_same_run_under_any_budget(cli, scenes):
    chosen = printed(cli(f"train {MASKS} {BRIEF} --out bare"))
    assert chosen == printed(cli(f"plan {MASKS} {BRIEF} --budget 40MiB"))
    again = cli(f"train {MASKS} {BRIEF} --out spelled", *shlex.split(chosen))
    assert "can be changed" not in again.err
    assert weights("bare") == weights("spelled")


@pytest.mark.parametrize(
    ("given", "left_out"),
    [
        ("--net segnet", "net"),
        ("--lr 0.1", "lr"),
        ("--optimizer adamw", "optimizer"),
        ("--optimizer sgd", "optimizer lr"),
        ("--momentum 0.9", "optimizer lr"),
        ("--schedule none --augment none", "schedule augment"),
        ("--validation 0", "monitor"),
        ("--optimizer scg", "loss augment optimizer lr schedule batch-size epochs monitor"),
    ],
)
def test_a_flag_replaces_its_own_part(cli, scenes, given, left_out):
    usual = flags_in(cli(f"plan {MASKS}"))
    assert set(left_out.split()) <= set(usual)
    expected = {name: usual[name] for name in usual if name not in left_out.split()}
    assert flags_in(cli(f"plan {MASKS} {given}")) == expected


@pytest.mark.parametrize("data", [MASKS, "large"])
def test_a_stored_run_keeps_its_recipe_when_the_rules_change(
    cli, scenes, labelled, monkeypatch, data
):
    cli(f"train {data} --epochs 1 --out run")
    before = weights("run")
    for name, value in {"MASK_BATCH": 3, "LABEL_BATCH": 3, "SHRUNK_PHOTO": 900}.items():
        monkeypatch.setattr(recipes, name, value)
    monkeypatch.setattr(recipes, "_net", lambda family, widths: f"{family}:3")
    assert "already finished" in cli(f"train {data} --epochs 1 --out run").err
    assert weights("run") == before


def test_large_labelled_photos_are_shrunk_and_never_flipped(cli, labelled):
    flags = flags_in(cli("plan large"))
    assert flags["size"] == "105x157"
    assert "flip" not in flags["augment"]
    assert "size" not in flags_in(cli("plan large --size own"))


def test_one_image_is_enough_to_train_on(cli, scenes):
    assert "only 1 image" in cli(f"train photos/0.png --masks masks/0.png {BRIEF} --no-save").err
