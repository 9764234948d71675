"""Data given as the user's own object, with len(d) and d[i] -> (x, y)."""

from typing import Any

import numpy as np

from minnet.data.arrays import as_shown, sample_dtype, target_rows, to_array
from minnet.data.dataset import IGNORED, MAX_CLASSES, Array, Dataset, Indices, Label, Task
from minnet.data.rows import ArrayRows, Rows
from minnet.data.targets import Coding, choose_coding, plain_targets, value_coding
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import counted, listing


class ObjectDataset(Dataset):
    """Checks each sample of a user's object as it is read.

    If the object has `classes`, its targets are indices into them, and nothing is scanned.
    """

    parallel = False
    coding: Coding | None = None

    def __init__(self, data: Any, task: Task | None = None, targets: bool = True) -> None:
        self.data = data
        self.samples = len(data)
        if self.samples == 0:
            raise DataError(f"the data is empty: this {type(data).__name__} has no samples")
        self.labelled = targets
        self.declared = False  # whether `classes` came from the object
        self._labels: Array | None = None
        x, y = self._fetch(0)
        if not 1 <= x.ndim <= 3 or x.size == 0:
            raise DataError(
                f"the input of sample 0 has shape {x.shape}, but must be (columns,), "
                "(height, width) or (height, width, channels)"
            )
        self.input_shape = x.shape
        self.input_dtype = sample_dtype(ArrayRows(x[None]))
        self.given_shape, self.given_dtype = y.shape, y.dtype  # of a target as the object gives it
        if targets:
            self.coding = self._choose_coding(y, task)
            self.classes, self.target_shape = self.coding.classes, self.coding.shape
            self.target_form = self.coding.form

    def _choose_coding(self, first: Array, task: Task | None) -> Coding:
        images = len(self.input_shape) == 3
        classes = getattr(self.data, "classes", None)
        if classes is not None and task != "regression":
            self.declared = True
            return _declared_coding(classes, first.shape)
        if first.dtype.kind != "U":
            fractional = first.dtype.kind == "f" and bool((first != np.rint(first)).any())
            says_values = classes is None and hasattr(self.data, "classes")
            if task == "regression" or (task is None and (fractional or says_values)):
                return value_coding(first.shape, images)
        if first.ndim >= 2:
            return choose_coding(_TargetImages(self), task, images)
        y = target_rows(np.array([self.given_target(index) for index in range(len(self))]))
        coding = choose_coding(y, task, images)
        if coding.shape == ():
            self._labels = coding.encode(y.array)
        return coding

    def _fetch(self, index: int) -> tuple[Array, Array]:
        item = self.data[index]
        pair = isinstance(item, tuple | list) and len(item) == 2
        if not self.labelled:
            pair = pair and (isinstance(item, tuple) or np.ndim(item[0]) > 0)
            item = (item[0] if pair else item, 0)
        elif not pair:
            raise DataError(f"sample {index} must be a pair (x, y), not this {type(item).__name__}")
        x = to_array(as_shown(item[0]), f"the input of sample {index}")
        y = to_array(item[1], f"the target of sample {index}")
        if x.dtype.kind not in "biuf":
            raise DataError(f"the input of sample {index} must hold real numbers, not {x.dtype}")
        try:
            y = plain_targets(y[None]).reshape(y.shape)
        except DataError:
            raise DataError(f"the target of sample {index} is neither numbers nor text") from None
        for what, values in (("input", x), ("target", y)):
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise DataError(f"the {what} of sample {index} holds NaN or infinity")
        return (x[..., None] if x.ndim in (0, 2) else x), y

    def given_target(self, index: int) -> Array:
        y = self._fetch(index)[1]
        _check_shape("target", index, y.shape, self.given_shape)
        return y

    def __len__(self) -> int:
        return self.samples

    def sample(self, index: int) -> tuple[Array, Any]:
        x, y = self._fetch(index)
        _check_shape("input", index, x.shape, self.input_shape)
        _check_shape("target", index, y.shape, self.given_shape)
        kept = x.astype(self.input_dtype, copy=False)
        if self.input_dtype.kind == "u" and kept is not x and (kept != x).any():
            raise DataError(
                f"the input of sample {index} does not fit {self.input_dtype}, as that of "
                "sample 0 did. Return the same dtype for all: uint8, uint16 or float32."
            )
        return kept, None if self.coding is None else self._encode(self.coding, y, index)

    def _encode(self, coding: Coding, y: Array, index: int) -> Any:
        if coding.classes is None:
            if y.dtype.kind == "U":
                raise DataError(f"the target of sample {index} is text, but must be a number")
            return coding.encode(y[None])[0]
        if coding.form == "one-hot":
            return coding.encode(y[None])[0]
        if self.declared and y.dtype.kind != "U":
            codes = y.reshape(coding.shape).astype(np.int64)
            valid = (codes >= IGNORED) & (codes < len(coding.classes))
            valid &= codes == y.reshape(coding.shape)
        else:
            codes = coding.encode(y[None])[0]
            valid = codes != IGNORED
            if coding.shape:
                valid |= y.reshape(coding.shape) == IGNORED
        if not valid.all():
            wrong = np.unique(y.reshape(coding.shape)[~valid]).tolist()
            raise DataError(
                f"the target of sample {index} holds {listing(wrong)}, but the data has "
                f"{counted(len(coding.classes), 'class')} ({listing(coding.classes)}). "
                "With `classes`, a target is a position in that list, or -1 to be ignored."
            )
        return codes.astype(np.int16 if coding.shape else np.int32)[()]

    def labels(self) -> Array | None:
        if self._labels is None:
            self._labels = super().labels()
        return self._labels

    def with_task(self, task: Task) -> "ObjectDataset":
        return ObjectDataset(self.data, task)

    def outside(self, window: Size | None = None) -> dict[str, int]:
        values = int(np.prod(self.input_shape)) + int(np.prod(self.given_shape))
        return {"samples being read": 3 * 8 * values, "targets": 4 * len(self)}


class _TargetImages(Rows):
    """An object's image-shaped targets, to be scanned without keeping them."""

    def __init__(self, data: ObjectDataset) -> None:
        self.data = data
        self.shape = (len(data), *data.given_shape)
        self.dtype = data.given_dtype

    def gather(self, indices: Indices, out: Array) -> None:
        for position, index in enumerate(indices):
            out[position] = self.data.given_target(int(index))


def _declared_coding(classes: Any, shape: tuple[int, ...]) -> Coding:
    if isinstance(classes, int | np.integer):
        classes = range(min(int(classes), MAX_CLASSES + 1))
    names = [name.item() if isinstance(name, np.generic) else name for name in classes]
    labels: list[Label] = [name if isinstance(name, Label) else str(name) for name in names]
    if not 0 < len(set(labels)) == len(labels) <= MAX_CLASSES:
        raise DataError(f"`classes` must list 1 to {MAX_CLASSES:,} labels, each of them once")
    if shape in ((), (1,)):
        return Coding(labels, (), "column" if shape else "plain")
    if shape == (len(labels),):
        return Coding(labels, (), "one-hot")
    if len(shape) >= 2 and shape[2:] in ((), (1,)):
        return Coding(labels, shape[:2], "column" if shape[2:] else "plain")
    if shape[2:] == (len(labels),):
        return Coding(labels, shape[:2], "one-hot")
    raise DataError(f"the data has `classes`, but a target of shape {shape} is no label or mask")


def _check_shape(what: str, index: int, shape: tuple[int, ...], first: tuple[int, ...]) -> None:
    if shape != first:
        raise DataError(
            f"the {what} of sample {index} has shape {shape}, but that of sample 0 has {first}. "
            "Give all samples one shape."
        )
