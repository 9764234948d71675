"""Finding each image's label: the name of its subfolder, or a cell of a table."""

import math
import os
import re
import shlex
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

from minnet.advice import advice, phrase
from minnet.data.dataset import Task
from minnet.data.images.files import PathLike, absolute, find_images, finder, is_junk
from minnet.data.images.pairing import names_pair_up
from minnet.data.tables.cells import is_missing, is_value
from minnet.data.tables.files import text_rows
from minnet.errors import DataError
from minnet.notices import announce, counted, listing, some, warn

LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
NO_LABEL = {"", "?", "nan", "NaN"}
YES_NO = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
MASK_FOLDER = re.compile("mask|annot|^anns?$|label|seg|truth|(?<![a-z])gt", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?|frames?)", re.IGNORECASE)
# A word of its own, as in seg_train or TrainSet, and not as in strain.
TRAINING = re.compile(r"((?<![A-Za-z])(train|TRAIN)|Train)(ing|ING)?(set|data)?(?![a-z])")
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|testing)(set|data)?(?![a-z])")


def read_labels(
    path: PathLike, names: list[str], task: Task | None, target: Any = None, **options: Any
) -> tuple[dict[str, Any], Any]:
    """The label of each of the images `names` that has one, and the column or columns used."""
    rows = text_rows(absolute(path), **options)
    if not rows or len(rows[0]) < 2:
        raise DataError(f"{path} must be a table with a column of file names and one of labels")
    image = finder(names)

    def evidence(cells: Iterable[str]) -> int:
        """A plain number counts half, since row numbers also happen to name numbered images."""
        plain = {image(cell): bool(re.fullmatch(r"0|[1-9]\d*", cell)) for cell in cells}
        return sum(2 - plain[name] for name in plain if name)

    found = [evidence(column) for column in zip(*rows, strict=True)]
    files = found.index(max(found))
    if not found[files]:
        raise DataError(
            f"no column of {path} names any of the images ({some(names)}). Its first row is "
            f"{listing(rows[0])}. Give each image's file name, and its label beside it"
        )
    titles: list[Any] = rows.pop(0) if image(rows[0][files]) is None else list(range(len(found)))
    columns = {titles[at]: [row[at] for row in rows] for at in range(len(found)) if at != files}
    chosen = _choose(path, columns, titles, target)
    if len(chosen) == 1:
        cells = _without_gaps(columns[chosen[0]])
    else:  # one column for each class, or for each yes/no label
        marks = zip(*(map(_yes_or_no, columns[title]) for title in chosen), strict=True)
        cells = [None if None in row else row for row in marks]
        if task != "regression" and all(sum(row) == 1 for row in cells if row):
            cells = [row and str(chosen[row.index(1)]) for row in cells]

    labels: dict[str, Any] = {}
    for name, label in zip((image(row[files]) for row in rows), cells, strict=True):
        if name and label and labels.setdefault(name, label) != label:
            raise DataError(
                f"{path} labels {name} both {labels[name]!r} and {label!r}. Give each image one"
            )
    if not labels:
        raise DataError(f"{path} names the images, but gives none of them a label")
    if unlabelled := [name for name in names if name not in labels]:
        images = counted(len(unlabelled), "image")
        warn(f"left out {images} with no label in {path}: {some(unlabelled)}")
    if absent := [row[files] for row in rows if image(row[files]) is None]:
        warn(f"{counted(len(absent), 'row')} of {path} named no image here: {listing(absent)}")
    where = f"column {chosen[0]!r}" if len(chosen) == 1 else f"the columns {listing(chosen)}"
    announce(f"{path}: the labels are in {where}.")
    if len(chosen) > 1:
        return labels, chosen
    return dict(zip(labels, _typed(list(labels.values())), strict=True)), chosen[0]


def _choose(path: PathLike, columns: dict[Any, list[str]], titles: list[Any], target: Any) -> Any:
    """The title of the column of labels, or the titles of several that hold only 0 and 1."""
    others = [title for title in columns if title != ""]
    marked = [t for t in others if {*map(_yes_or_no, filter(None, columns[t]))} <= {0, 1}]
    if target is None:
        named = [title for title in others if str(title).lower() in LABEL_COLUMNS]
        chosen = named if len(named) == 1 else others
    else:
        spelled = {str(titles.index(t)): t for t in others} | {str(t): t for t in others}
        listed = target if isinstance(target, list | tuple) else str(target).split(",")
        listed = [target] if str(target) in spelled else listed
        chosen = [spelled.get(str(title).strip()) for title in listed]
    if not chosen or None in chosen or (len(chosen) > 1 and not set(chosen) <= set(marked)):
        likely = ",".join(map(str, marked if len(marked) > 1 else others[-1:])) or "label"
        raise DataError(
            f"say which column of {path} holds the labels ({listing(others)}), as in "
            + advice("target", likely)
        )
    return chosen


def _yes_or_no(cell: str) -> int | None:
    return YES_NO.get(cell.lower())


def _without_gaps(cells: list[str]) -> list[Any]:
    gaps = set(filter(is_missing, set(cells)))
    if not all(map(is_value, set(cells) - gaps)):  # among words, NA may be a class
        gaps &= NO_LABEL
    return [None if cell in gaps else cell for cell in cells]


def _typed(cells: list[str]) -> list[Any]:
    """As numbers, if they all are. A leading zero, as in 007, marks a name."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return cells
    if not all(map(math.isfinite, numbers)) or any(re.match(r"0\d|.*_", cell) for cell in cells):
        return cells
    return list(map(int, numbers)) if all(map(float.is_integer, numbers)) else numbers


def classified_names(root: Path) -> list[str]:
    """The images below `root` that are in a class's subfolder."""
    names = find_images(root)
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        tables = [str(path) for folder in (root, root.parent) for path in folder.glob("*.csv")]
        table = advice("labels", tables[0] if len(tables) == 1 else ...)
        masks: str = phrase("use read_segmentation", "give --masks")
        if any(root.glob("*.json")):  # shapes, as labelme and Roboflow leave them
            masks = _reading_masks(root, root)
        raise DataError(
            f"{root} has images, but no subfolders of images. Put each class in a subfolder of "
            "its own, or give a table of labels with " + table + "; for images with masks, " + masks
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
    for images, masks in product(others[:8], suspects[:8]):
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
