"""Checking that a folder's subfolders are classes, and not splits, or images beside their masks."""

import os
import re
import shlex
from pathlib import Path

from minnet.advice import advice, phrase
from minnet.data.images.files import find_images, is_junk
from minnet.data.images.pairing import names_pair_up
from minnet.errors import DataError
from minnet.notices import some, warn

MASK_FOLDER = re.compile("mask|annot|^anns?$|label|seg|truth|(?<![a-z])gt", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?|frames?)", re.IGNORECASE)
# A word of its own, as in seg_train or TrainSet, and not as in strain.
TRAINING = re.compile(r"((?<![A-Za-z])(train|TRAIN)|Train)(ing|ING)?(set|data)?(?![a-z])")
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|testing)(set|data)?(?![a-z])")


def classified_names(root: Path) -> list[str]:
    """The images below `root` that are in a class's subfolder."""
    names = find_images(root)
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        tables = sorted(path for folder in (root, root.parent) for path in folder.glob("*.csv"))
        table = advice("labels", str(tables[0])) if len(tables) == 1 else advice("labels")
        masks: str = phrase("use read_segmentation", "give --masks")
        if any(root.glob("*.json")):  # shapes, as labelme and Roboflow leave them
            masks = _reading_masks(root, root)
        raise DataError(
            f"{root} has images, but no subfolders of images. Put each class in a subfolder of "
            "its own, or give a table of their labels with "
            + table
            + "; for images with masks, "
            + masks
        )
    if loose:
        warn(f"left out of {root}, as they are in no class's subfolder: {some(loose)}")
    names = [name for name in names if "/" in name]
    inside: dict[str, list[str]] = {}
    for name in names:
        folder, _, rest = name.partition("/")
        inside.setdefault(folder, []).append(rest)
    present = {entry.name for entry in root.iterdir() if entry.is_dir() and not is_junk(entry.name)}
    if empty := sorted(present - inside.keys()):
        warn(f"these subfolders of {root} hold no images, and are not classes: {some(empty)}")
    if not _warn_of_masks(root, inside):
        _warn_of_splits(root, inside)
    return names


def _warn_of_masks(root: Path, inside: dict[str, list[str]]) -> bool:
    """Is there a folder of images beside one of their masks?"""
    suspects = [name for name in inside if MASK_FOLDER.search(name)]
    others = sorted(inside.keys() - suspects, key=lambda name: (not TRAINING.search(name), name))
    # Of train, val, trainannot and valannot, the first and third.
    suspects.sort(key=lambda name: "train" not in name.lower())
    for images in others[:8]:
        for masks in suspects[:8]:
            if IMAGE_FOLDER.fullmatch(images) or names_pair_up(inside[images], inside[masks]):
                warn(
                    f"{images} and {masks} in {root} are read as classes. If {masks} holds the "
                    "masks of the images, you meant " + _reading_masks(root / images, root / masks)
                )
                return True
    return False


def _reading_masks(images: Path, masks: Path) -> str:
    shell = shlex.join([str(images), "--masks", str(masks)])
    return phrase(f"read_segmentation({str(images)!r}, {str(masks)!r})", shell)


def _warn_of_splits(root: Path, inside: dict[str, list[str]]) -> None:
    training = [name for name in inside if TRAINING.search(name)]
    words = {name: re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in inside}
    held_out = sorted((name for name in inside if HELD_OUT.search(words[name])), reverse=True)
    splits = 2 * len({*training, *held_out}) >= len(inside) and (held_out or len(inside) == 1)
    if len(inside) == 1 and all("/" in name for names in inside.values() for name in names):
        training, held_out = list(inside), []  # a folder around the classes
    elif not splits or not (training or len(held_out) == len(inside)):
        return

    def classes_in(folder: str) -> str:
        """An archive often unpacks to seg_train/seg_train/."""
        common = os.path.commonpath([os.path.dirname(name) for name in inside[folder]])
        return str(root / folder / (common if common == folder else ""))

    first = classes_in((training or held_out)[0])
    python, shell = f"read_images({first!r})", shlex.quote(first)
    if training and held_out:
        shell += f" --validation {shlex.quote(classes_in(held_out[0]))}"
    found = f"the classes of {root} are {some(list(inside))}, which sound like splits"
    found = found if len(inside) > 1 else f"the only class of {root} is {some(list(inside))}"
    warn(f"{found}. You may have meant " + phrase(python, shell))
