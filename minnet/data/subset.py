"""A part of a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minnet.data.dataset import Array, ClassCounts, Dataset, Indices, Task, digest
from minnet.data.windows import OpenImage, Size
from minnet.errors import UsageError


class View(Dataset):
    """Another data set, seen differently. It begins with all the fields of that `whole`."""

    def __init__(self, whole: Dataset) -> None:
        self.whole = whole
        vars(self).update({name: getattr(whole, name) for name in Dataset.__annotations__})

    def __len__(self) -> int:
        return len(self.whole)

    def _set_size(self, size: Sequence[int]) -> None:
        """Of the images, and of their masks."""
        self.input_shape = (*size, self.input_shape[2])
        self.target_shape = tuple(size) if self.masks else self.target_shape


class Subset(View):
    """The samples of `whole` at `indices`. Nothing is copied.

    `keys`, one for each of these samples, replace the `groups` of the whole.
    """

    keys: Array | None = None
    making_bytes = 0  # that the split worked in, beyond a plain draw; they may stay resident

    def __init__(self, whole: Dataset, indices: Indices, keys: Array | None = None) -> None:
        self.keys = keys
        if isinstance(whole, Subset):
            self.making_bytes = whole.making_bytes
            if keys is None and whole.keys is not None:
                self.keys = whole.keys[indices]
            indices = whole.indices[indices]
            whole = whole.whole
        super().__init__(whole)
        self.indices: Indices = np.ascontiguousarray(indices, np.intp)
        if self.own_sizes and len(self):
            self._set_size(np.max(list(self.sizes()), axis=0).tolist())

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.whole.sample(int(self.indices[index]))

    def target(self, index: int) -> Any:
        return self.whole.target(int(self.indices[index]))

    def size(self, index: int) -> Size:
        return self.whole.size(int(self.indices[index]))

    def open(self, index: int) -> OpenImage:
        return self.whole.open(int(self.indices[index]))

    def labels(self) -> Array | None:
        return self._own(self.whole.labels())

    def groups(self) -> Array | None:
        return self._own(self.whole.groups()) if self.keys is None else self.keys

    def time_order(self) -> Array | None:
        return self._own(self.whole.time_order())

    def identifiers(self) -> dict[str, Sequence[str]]:
        columns, indices = self.whole.identifiers(), self.indices.tolist()
        return {name: [cells[index] for index in indices] for name, cells in columns.items()}

    def row_numbers(self) -> Array:
        return self.whole.row_numbers()[self.indices]

    def _own(self, of_whole: Array | None) -> Array | None:
        return None if of_whole is None else of_whole[self.indices]

    def class_counts(self, indices: Indices | None = None) -> ClassCounts:
        return self.whole.class_counts(self.indices if indices is None else self.indices[indices])

    def with_task(self, task: Task) -> "Subset":
        return Subset(self.whole.with_task(task), self.indices, self.keys)

    def outside(self, window: Size | None = None) -> dict[str, int]:
        making = {"making the split": self.making_bytes} if self.making_bytes else {}
        return self.whole.outside(window) | {"split indices": self.indices.nbytes} | making

    def details(self) -> dict[str, Any]:
        return self.whole.details()

    def fingerprint(self) -> str:
        return digest(self.whole.fingerprint(), self.indices.astype("<i8", copy=False))


class Middles(View):
    """The middle of each image of `whole`, at most `side` pixels each way, and of its mask."""

    def __init__(self, whole: Dataset, side: int) -> None:
        super().__init__(whole)
        self._set_size(np.min(list(whole.sizes()), axis=0).clip(max=side).tolist())
        self.own_sizes = False

    def sample(self, index: int) -> tuple[Array, Any]:
        image = self.whole.open(index)
        window = image.size.middle(self.size(index))
        return image.pixels(*window), image.target(*window)


def whole_of(data: Dataset) -> tuple[Dataset, Indices | None]:
    """The data set that holds these samples, and where in it they are (None: all of it)."""
    return (data.whole, data.indices) if isinstance(data, Subset) else (data, None)


def check_seed(seed: object) -> None:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed must be a whole number, 0 or more, not {seed!r}")
