"""What every kind of data looks like to the rest of minnet."""

import hashlib
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from minnet.data.windows import OpenImage, Size
from minnet.errors import DataError
from minnet.notices import counted, long_work, still_working
from minnet.shapes import shape_text

Array = NDArray[Any]
Indices = NDArray[np.intp]
Label = bool | int | float | str
Task = Literal["classification", "regression"]
# How the user's y differs from the targets that a Dataset gives: not at all; labels with a last
# axis of one; one-hot rows or pixels; values that lacked the last axis.
TargetForm = Literal["plain", "column", "one-hot", "flat"]

IGNORED = -1  # the class index of a sample or pixel that the loss skips
UNKNOWN = -2  # and of a label new to the model: the loss skips it, and scores count it as wrong
MAX_CLASSES = 32_767  # so that a mask fits int16
MAX_TOKENS = 2**20  # in a vocabulary


@dataclass(frozen=True)
class ClassCounts:
    """How often each class occurs. Both arrays are (classes,)."""

    counts: NDArray[np.int64]  # labelled samples, or pixels of masks
    exposure: NDArray[np.int64]  # labelled pixels of the masks that show the class, or all samples


class Dataset(ABC):
    """Samples as decoded, before any scaling.

    A subclass sets the fields below and writes `__len__` and `sample`. It pickles small: paths
    rather than the contents of files.
    """

    name: str = ""  # the file or folder that it was read from, as it was given
    classes: list[Label] | None = None  # the user's own labels; None for regression
    input_shape: tuple[int, ...]  # (columns,) or (height, width, channels)
    input_dtype: np.dtype[Any]  # of a sample as it is read
    target_shape: tuple[int, ...] | None = None  # () labels, (H, W) masks, (k,) values, or none
    slow: bool = True  # reading decodes files or runs the user's code
    parallel: bool = True  # several threads may read at once
    target_form: TargetForm = "plain"  # how the user's y was shaped, such as "one-hot"
    input_names: tuple[str, ...] | None = None  # of a table's columns, after one-hot
    target_names: tuple[str, ...] | None = None  # of the columns to predict
    indicators: tuple[int, ...] = ()  # the input columns that are one-hot categories
    own_sizes: bool = False  # images differ in size; the two shapes give the most rows and columns
    measured: bool = False  # pixels have no usual range, so they are standardised; NaN is no data
    of_tokens: bool = False  # a sample is a sequence of integers, and its targets are the next ones

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int) -> tuple[Array, Any]:
        """The input and target at 0 <= index < len(self). The target is None if there is none."""

    def __getitem__(self, index: SupportsIndex) -> tuple[Array, Any]:
        position, samples = operator.index(index), len(self)
        if not -samples <= position < samples:
            raise IndexError(f"there is no sample {position}: the data has {samples}")
        return self.sample(position % samples)

    def __iter__(self) -> Iterator[tuple[Array, Any]]:
        return (self.sample(index) for index in range(len(self)))

    @property
    def masks(self) -> bool:
        """Whether each pixel has a class of its own."""
        return self.classes is not None and len(self.target_shape or ()) == 2

    @property
    def task(self) -> Task:
        """Either "classification" or "regression"."""
        return "regression" if self.classes is None else "classification"

    def with_task(self, task: Task) -> "Dataset":
        """The same samples with their targets understood for the other task."""
        raise DataError(f"{self!r} is for {self.task}, and cannot be used for {task}")

    def target(self, index: int) -> Any:
        """One sample's target. Override it where that is cheaper than reading the input too."""
        return self.sample(index)[1]

    def size(self, index: int) -> Size:
        """One image's height and width. Nothing is read."""
        return Size(*self.input_shape[:2])

    def sizes(self) -> set[Size]:
        """Every size that `size` gives."""
        return set(map(self.size, range(len(self) if self.own_sizes else 1)))

    def target_size(self, size: Size) -> Size:
        """The size of the mask, or image to predict, that goes with an image of that `size`."""
        sides = (self.target_shape or ())[:2]
        return Size(*sides) if len(sides) == 2 and sides != self.input_shape[:2] else size

    def open(self, index: int) -> OpenImage:
        """One image, to read by windows. Override it where a part costs less than the whole."""
        return OpenImage.of(*self.checked_sample(index))

    def checked_sample(self, index: int) -> tuple[Array, Any]:
        """A user's subclass may give an input of another shape than it declared."""
        x, y = self.sample(index)
        if x.shape != self.input_shape:
            raise DataError(f"sample {index} is {x.shape}, not {self.input_shape}")
        return x, y

    def target_blocks(self, index: int) -> Iterator[Array]:
        """One sample's target; a mask comes a few rows at a time."""
        if len(self.input_shape) < 3 or not self.masks:
            yield np.asarray(self.target(index))
        else:
            image = self.open(index)
            yield from (image.target(*block) for block in self.target_size(image.size).blocks())

    def labels(self) -> Array | None:
        """Each sample's class index, (samples,). None unless a sample has one class."""
        if self.classes is None or self.target_shape != ():
            return None
        return np.fromiter(map(self.target, range(len(self))), np.int32, len(self))

    def groups(self) -> Array | None:
        """An integer key for each sample. Samples that share one stay on one side of a split."""
        return None

    def time_order(self) -> Array | None:
        """For a table in date order, each row's rank in time. Equal dates share a rank."""
        return None

    def identifiers(self) -> dict[str, Sequence[str]]:
        """The columns that name the samples, by heading, with their cells as written."""
        return {}

    def row_numbers(self) -> Array:
        """Each sample's row in its file, counted from 1."""
        return np.arange(1, len(self) + 1)

    @long_work("counting the classes")
    def class_counts(self, indices: Indices | None = None) -> ClassCounts:
        """Count the classes over all samples, or over those at `indices`."""
        if self.classes is None:
            raise DataError("this data has no classes to count: its targets are not labels")
        labels = self.labels()
        if labels is not None:
            counts = count_classes(labels if indices is None else labels[indices], self.classes)
            return ClassCounts(counts, np.full_like(counts, counts.sum()))
        counts = np.zeros(len(self.classes), np.int64)
        exposure = np.zeros_like(counts)
        for index in range(len(self)) if indices is None else indices:
            in_mask = np.zeros_like(counts)
            for block in self.target_blocks(int(index)):
                still_working(f"mask {index + 1:,} of {len(self):,}")
                in_mask += count_classes(block, self.classes)
            counts += in_mask
            exposure[in_mask > 0] += in_mask.sum()
        return ClassCounts(counts, exposure)

    def outside(self, window: Size | None = None) -> dict[str, int]:
        """Bytes that reading holds outside the arena, by purpose, with one reading thread.

        With `window`, images are read through `open`, at most that much at a time.
        """
        return {}

    def details(self) -> dict[str, Any]:
        """What a model must remember, as JSON, to read new files as these were read."""
        return {}

    def fingerprint(self) -> str:
        """A digest that tells a checkpoint whether this is the data it was trained on.

        This default reads 16 evenly spaced samples; a subclass that knows more says more.
        """
        parts: list[object] = [len(self), self.input_shape, self.classes]
        for index in np.unique(np.linspace(0, len(self) - 1, 16).astype(int)):
            parts.append(self._sample_digest(int(index)))
        return digest(*parts)

    def _sample_digest(self, index: int) -> str:
        """Image files override this, so as not to hold a large one whole."""
        x, y = self.sample(index)
        return digest(x, None if y is None else np.asarray(y))

    def __repr__(self) -> str:
        if self.target_shape is None:
            targets = "no targets"
        elif self.classes is None:
            targets = f"targets of {shape_text(self.target_shape)}"
        else:
            targets = ("masks of " if self.masks else "") + counted(len(self.classes), "class")
        inputs = f"{shape_text(self.input_shape)} {self.input_dtype}"
        inputs = "up to " * self.own_sizes + inputs
        return f"<{type(self).__name__}: {counted(len(self), 'sample')} of {inputs}, {targets}>"


def count_classes(labels: Array, classes: list[Label]) -> NDArray[np.int64]:
    """How many of the class indices in `labels` name each class; ignored ones count for none."""
    counts = np.bincount(labels[labels != IGNORED], minlength=len(classes))
    return counts.astype(np.int64)


def digest(*parts: object) -> str:
    """A hash of arrays, bytes and JSON values that is the same in every process.

    An iterator gives the bytes of one part in pieces.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        elif isinstance(part, Iterator):
            for piece in part:
                hasher.update(piece)
        else:
            hasher.update(part if isinstance(part, bytes) else json.dumps(part).encode())
    return hasher.hexdigest()[:32]
