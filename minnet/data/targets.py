"""Deciding whether targets are classes or values, and numbering the classes."""

import numbers
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, cast, get_args

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, MAX_CLASSES, Array, Label, TargetForm, Task
from minnet.data.rows import Rows
from minnet.errors import DataError, UsageError
from minnet.notices import counted, listing, plural
from minnet.shapes import shape_text

FEW = 20  # this many different whole numbers, or fewer, may be labels
FREQUENT = 3  # more of them are labels if each occurs this often
DOZEN = 12  # up to this many are labels whatever their histogram, as months and grades are
MAX_MASK_VALUE = 65_535


@dataclass(frozen=True)
class Coding:
    """How the user's targets become class indices or rows of values."""

    classes: list[Label] | None
    shape: tuple[int, ...]  # of one coded target
    form: TargetForm = "plain"
    stored: list[float] | None = None  # what stands for each class in y, if not its label

    @cached_property
    def mask_lookup(self) -> Array:
        """Entry v + 1 is the class index of mask value v; the first and last are IGNORED."""
        values = np.array(self.classes, np.intp)
        lookup = np.full(values.max() + 3, IGNORED, np.int16)
        lookup[values + 1] = np.arange(len(values))
        return lookup

    @cached_property
    def _index(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.stored or self.classes or ())}

    def encode(self, y: Array) -> Array:
        """The user's targets (n, ...) as (n, *shape). A label not seen before is IGNORED."""
        if self.form == "one-hot" and self.shape:  # masks: a pixel with no 1 has no class
            return np.where(y.any(axis=-1), y.argmax(axis=-1), IGNORED).astype(np.int16)
        if self.form == "one-hot":
            return np.asarray(y.argmax(axis=1), np.int32)
        y = y.reshape(len(y), *self.shape)
        if self.classes is None:
            return y if y.dtype.kind == "f" else y.astype(np.float64)
        if self.shape:
            return self.mask_lookup.take(y.astype(np.intp) + 1, mode="clip")
        values, positions = np.unique(y, return_inverse=True)
        codes = [self._index.get(value, IGNORED) for value in values.tolist()]
        return np.array(codes, np.int32)[positions]

    def describe(self) -> str:
        if self.classes is None:
            values = plural(prod(self.shape), "value")
            return f"regression of {shape_text(self.shape)} {values} per sample"
        what = "masks with" if self.shape else "classification into"
        return f"{what} {counted(len(self.classes), 'class')} ({listing(self.classes)})"

    def describe_guess(self) -> str:
        """The same, with the option that overrides it where one could."""
        if self.classes is None and len(self.shape) == 3 and self.shape[-1] > 1:
            return f"{self.describe()}; for classes, give masks of class numbers instead"
        if self.shape and self.classes and self.classes[-1] == 255 and len(self.classes) > 2:
            return f"{self.describe()}; 255 is a class, so replace it with -1 if it means void"
        other = "classification" if self.classes is None else "regression"
        can_change = not isinstance(self.classes[0], str) if self.classes else self.shape == (1,)
        return self.describe() + ("; " + advice("task", other) + " overrides" if can_change else "")


def check_task(task: Any) -> Task | None:
    if task not in (None, *get_args(Task)):
        raise UsageError(f'task must be "classification" or "regression", not {task!r}')
    return cast(Task | None, task)


def plain_targets(y: Array) -> Array:
    """Targets as numbers or text, whatever Python objects held them."""
    if y.dtype.kind == "S":
        return np.char.decode(y, "utf-8", "replace")
    if y.dtype.kind in "OT":
        cells = y.ravel().tolist()
        for position, cell in enumerate(cells):
            known = isinstance(cell, str | numbers.Real | np.bool_)
            if not known or cell != cell:
                raise DataError(
                    f"the target of sample {position // (y.size // len(y))} is {cell!r}, which is "
                    "neither a number nor text. Remove that sample or give it a target."
                )
        y = np.array(cells).reshape(y.shape)
    if y.dtype.kind not in "biufU":
        raise DataError(f"targets must be real numbers or text, not {y.dtype}")
    return y


def choose_coding(y: Rows, task: Task | None, images: bool) -> Coding:
    """Look through all of `y`. `images` says whether the inputs are images."""
    shape = y.shape[1:]
    if 0 in shape:
        raise DataError(f"the targets are empty: their shape is {y.shape}")
    single = shape in ((), (1,))
    form: TargetForm = "column" if len(shape) in (1, 3) else "plain"
    if y.dtype.kind == "U":
        if task == "regression" or not single:
            need = "regression needs numbers" if single else "text must be one label per sample"
            raise DataError(f"the targets are text, such as {y.row(0).tolist()!r}, but {need}")
        return Coding(_classes(_count_values(y)), (), form)
    whole = _check_finite(y)
    if task != "regression":
        if single and (whole or task):
            counts = _count_values(y)
            if task or _look_like_labels(counts):
                return Coding(_classes(counts), (), form)
        elif len(shape) == 1 and whole and all(map(_is_one_hot, y.pieces())):
            return Coding(list(range(shape[0])), (), "one-hot")
        elif images and whole and len(shape) >= 2 and shape[2:] in ((), (1,)):
            return Coding(_mask_classes(y), shape[:2], form)
        elif images and whole and len(shape) == 3 and _are_one_hot_masks(y, gaps=bool(task)):
            return Coding(list(range(shape[2])), shape[:2], "one-hot")
    if task == "classification":
        raise DataError(
            f"targets of shape {y.shape} are not classes. Give one label per sample, one-hot "
            "rows, or for images masks: whole numbers, (samples, height, width), or one-hot."
        )
    return value_coding(shape, images)


def value_coding(shape: tuple[int, ...], images: bool) -> Coding:
    """Regression targets always have a last axis: the net's outputs."""
    if shape == () or (images and len(shape) == 2):
        return Coding(None, (*shape, 1), "flat")
    return Coding(None, shape)


def _check_finite(y: Rows) -> bool:
    """Refuse NaN and infinity, and say whether all the numbers are whole."""
    if y.dtype.kind != "f":
        return True
    if place := y.find(lambda piece: ~np.isfinite(piece)):
        raise DataError(
            f"the target of sample {place[0]} is {y.row(place[0])[place[1:]]}. "
            "Remove that sample or give it a target."
        )
    return not y.find(lambda piece: piece != np.rint(piece))


def _count_values(y: Rows) -> Counter[Any]:
    """How often each value occurs. Stops once there are more than can be classes."""
    counts: Counter[Any] = Counter()
    for piece in y.pieces():
        values, times = np.unique(piece, return_counts=True)
        counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
        if len(counts) > MAX_CLASSES:
            break
    return counts


def _look_like_labels(counts: Counter[Any]) -> bool:
    if _form_a_heap(counts):
        return False
    if len(counts) <= FEW:  # but ten prices in ten rows are few only because the rows are
        small = min(counts) >= -1 and max(counts) <= FEW
        has_gaps = max(counts) - min(counts) >= len(counts)
        if has_gaps and len(counts) == counts.total() > 3:  # such as y = 2x, on a few rows
            return False
        return small or len(counts) <= max(2, counts.total() // 2)
    return len(counts) <= MAX_CLASSES and min(counts.values()) >= FREQUENT


def _form_a_heap(counts: Counter[Any]) -> bool:
    """Whether the histogram is one broad hill, as that of ages is. Labels have no such order.

    The shape holds for any draw of the rows, whereas the number of different values does not.
    """
    heights = np.array([counts[value] for value in sorted(counts)])
    peak = heights.max()
    climbed = np.diff(heights, prepend=0).clip(min=0).sum()  # equals `peak` for a perfect hill
    broad = len(heights) > DOZEN and 3 * peak < heights.sum()
    return bool(broad and 2 * max(heights[0], heights[-1]) < peak and climbed < 1.75 * peak)


def _classes(counts: Counter[Any]) -> list[Label]:
    if len(counts) > MAX_CLASSES:
        raise DataError(
            f"the targets have more than {MAX_CLASSES:,} different values, the limit on classes. "
            "If they are quantities, pass " + advice("task", "regression") + "."
        )
    return sorted(counts)


def _is_one_hot(rows: Array) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _are_one_hot_masks(y: Rows, gaps: bool) -> bool:
    """With `gaps`, a pixel may have no 1 at all."""
    for piece in y.pieces():
        pixels = piece.reshape(-1, piece.shape[-1])
        if not _is_one_hot(pixels[pixels.any(axis=1)] if gaps else pixels):
            return False
    return True


def _mask_classes(y: Rows) -> list[Label]:
    counts = _count_values(y)
    counts.pop(IGNORED, None)
    if not counts:
        raise DataError("every pixel of every mask is ignored (-1), so there is nothing to learn")
    for value in (min(counts), max(counts)):
        if not 0 <= value <= MAX_MASK_VALUE:
            raise DataError(
                f"a mask holds {value}, but masks hold 0 to {MAX_MASK_VALUE:,}, and -1 where "
                "ignored. If these are quantities, pass " + advice("task", "regression") + "."
            )
    return _classes(counts)


def class_positions(labels: list[Label], classes: list[Label]) -> Array:
    """Where each label is among `classes`, or IGNORED. The text "2" matches the number 2."""
    exact = {label: position for position, label in enumerate(classes)}
    spelled = {_spelling(label): position for position, label in enumerate(classes)}
    found = [exact.get(label, spelled.get(_spelling(label), IGNORED)) for label in labels]
    return np.array(found, np.intp)


def _spelling(label: Label) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    text = str(label)
    return text.lower() if text.lower() in ("true", "false") else text
