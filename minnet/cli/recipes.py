"""The recipe that `minnet train` chooses for images, from their number and size alone.

It never looks at the budget, the machine or the clock, so a command always means the same run.
docs/recipes.md states these rules, and what they score.
"""

import math
from typing import Any

import numpy as np

from minnet.data import Dataset
from minnet.data.windows import Size

Flags = dict[str, Any]  # by name, each as the command line takes it

# What a recipe for images may set, beside the net and the optimizer's settings
PARTS = (
    "loss",
    "class_weights",
    "augment",
    "optimizer",
    "schedule",
    "batch_size",
    "epochs",
    "monitor",
)
FEWEST_EPOCHS, MOST_EPOCHS = 10, 40

UNET_WIDTHS = (16, 32, 64, 128)
MASK_BATCH = 4
MASK_PIXELS = 320_000_000  # to train on in all, so that two cores need about a quarter of an hour
MOST_PASSES = 60  # over the pixels of a small set
FEWEST_STEPS = 500
WIDEST_CROP = 256  # over twice as far as the U-Net sees
FEW_IMAGES = 100  # so few are cropped even when they are small, for variety

CNN_WIDTHS = (32, 64, 128, 128)
LABEL_BATCH = 32
LABEL_STEPS = 3000
LAST_MAP = 4  # pooling stops before a side falls below this
LARGEST_PHOTO = 160**2  # pixels; larger ones are shrunk to about the next figure
SHRUNK_PHOTO = 128**2


def for_masks(data: Dataset) -> Flags:
    """A U-Net, on crops of images that are large or few. Dice and weights protect rare classes."""
    sizes = [data.size(index) for index in range(len(data))]
    smallest = Size(min(size.height for size in sizes), min(size.width for size in sizes))
    crop = Size(*(_crop_side(side, len(data) < FEW_IMAGES) for side in smallest))
    is_cropped = any(size != crop for size in sizes)

    pixels = sum(size.pixels for size in sizes)
    passes = min(MASK_PIXELS / pixels, MOST_PASSES)
    crops = max(passes * pixels / crop.pixels, FEWEST_STEPS * MASK_BATCH)
    epochs = _epochs(passes)  # no more, since each ends by validating on whole images
    repeat = round(crops / (epochs * len(data)))

    augment = ["flip", f"crop:{crop}" if is_cropped else "shift"]
    if data.input_dtype == np.uint8:  # deeper pixels are measurements, whose level has a meaning
        augment += ["brightness", "contrast"]
    if repeat > 1:
        augment.append(f"repeat:{repeat}")
    return {
        "net": _net("unet", UNET_WIDTHS[: min(crop).bit_length()]),
        "loss": "cross_entropy+dice",
        # Between two classes Dice is enough, and weights would only thicken the rarer one.
        "class_weights": "median" if len(data.classes or ()) > 2 else None,
        "augment": ",".join(augment),
        "optimizer": "adamw",
        "lr": 0.005,
        "schedule": "cosine",
        "batch_size": MASK_BATCH,
        "epochs": epochs,
        "monitor": "val_mean_iou",
    }


def _crop_side(side: int, few: bool) -> int:
    if few and side >= WIDEST_CROP // 2:
        side = side * 3 // 4
    return min(side, WIDEST_CROP)


def for_labels(data: Dataset) -> Flags:
    """A CNN as deep as the images allow. It gets no flips, which would turn a b into a d."""
    side = min(data.input_shape[:2])
    depth = max(1, (side // LAST_MAP).bit_length() - 1)
    shift = max(1, side // 16)
    return {
        "net": _net("cnn", CNN_WIDTHS[:depth]),
        "batch_norm": True,
        "augment": f"shift:{shift}" if data.classes else None,  # a value may be a position
        "optimizer": "adamw",
        "lr": 0.003,
        "schedule": "cosine",
        "batch_size": LABEL_BATCH,
        "epochs": _epochs(LABEL_STEPS * LABEL_BATCH / len(data)),
    }


def shrunk_size(data: Dataset) -> str | None:
    """The --size for labelled photos that are too large to learn from as they are."""
    size = Size(*data.input_shape[:2])
    if size.pixels <= LARGEST_PHOTO:
        return None
    factor = math.sqrt(SHRUNK_PHOTO / size.pixels)
    return str(Size(*(max(1, round(side * factor)) for side in size)))


def _epochs(passes: float) -> int:
    return min(max(round(passes), FEWEST_EPOCHS), MOST_EPOCHS)


def _net(family: str, widths: tuple[int, ...]) -> str:
    return f"{family}:{','.join(map(str, widths))}"
