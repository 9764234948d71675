"""Finding each image's label in a table of file names and labels."""

import math
import re
from collections.abc import Iterable
from typing import Any

from minnet.advice import advice
from minnet.data.dataset import Task
from minnet.data.images.files import PathLike, absolute, finder
from minnet.data.tables.cells import is_missing, is_value
from minnet.data.tables.files import text_rows
from minnet.errors import DataError
from minnet.notices import announce, counted, listing, some, warn

LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
NO_LABEL = {"", "?", "nan", "NaN"}
YES_NO = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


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
