"""The data set of images with one label each, or with several yes/no labels."""

import copy
from typing import Any

import numpy as np

from minnet.data.dataset import MAX_CLASSES, Array, Task, digest
from minnet.data.images.photos import Photos
from minnet.data.images.survey import Survey
from minnet.errors import DataError

MOST_NUMBERED = 20  # whole numbers; more, with few images each, are quantities such as ages


class LabelledPhotos(Photos):
    """`labels` has one for each sample; a tuple is yes/no labels. `column` is where they stood in
    a table, if they did."""

    reader = "images"

    def __init__(self, survey: Survey, labels: list[Any], column: Any) -> None:
        super().__init__(survey)
        self._column = column
        self._distinct: list[Any] = sorted(set(labels))
        index_of = {label: index for index, label in enumerate(self._distinct)}
        self._labels = np.fromiter(map(index_of.get, labels), np.int32, len(self))
        self._labels.flags.writeable = False
        first, count = self._distinct[0], len(self._distinct)
        many = isinstance(first, int) and count > max(MOST_NUMBERED, len(self) / 4)
        self.target_names = tuple(map(str, column)) if isinstance(first, tuple) else None
        values = many or isinstance(first, float | tuple)
        self._set_task("regression" if values else "classification")

    def _set_task(self, task: Task) -> None:
        if self.target_names:
            self.target_shape = (len(self.target_names),)
        elif task == "regression":
            self.classes, self.target_shape, self.target_form = None, (1,), "flat"
        elif (count := len(self._distinct)) > MAX_CLASSES:
            raise DataError(f"there are {count:,} classes, and the limit is {MAX_CLASSES:,}")
        else:
            self.classes, self.target_shape, self.target_form = self._distinct, (), "plain"

    def with_task(self, task: Task) -> Any:
        if isinstance(self._distinct[0], str | tuple):
            return super().with_task(task)
        other = copy.copy(self)
        other._set_task(task)
        return other

    def target(self, index: int) -> Any:
        if self.classes is None:
            return np.array(self._distinct[self._labels[index]], np.float64, ndmin=1)
        return self._labels[index]

    def labels(self) -> Array | None:
        return None if self.classes is None else self._labels

    def _list_bytes(self) -> int:
        return super()._list_bytes() + self._labels.nbytes

    def details(self) -> dict[str, Any]:
        table = {} if self._column is None else {"target": self._column, "task": self.task}
        return super().details() | table | ({"yes_no": True} if self.target_names else {})

    def fingerprint(self) -> str:
        if self._column is None:  # the files' names hold their labels
            return super().fingerprint()
        return digest(super().fingerprint(), self._labels, self._distinct)
