"""The one record of what was done to the training data, which all later data goes through."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from minnet.advice import phrase
from minnet.data.dataset import Array, Dataset, Label, TargetForm, Task
from minnet.data.layout import Column, Layout, numbers_in
from minnet.data.saved import SAVED_FIELDS, checked_fields, vector_to_json
from minnet.data.scaling import Scaling, Seen
from minnet.data.targets import class_positions
from minnet.data.windows import Size
from minnet.errors import UsageError
from minnet.notices import listing

if TYPE_CHECKING:
    from minnet.data.source import Source

_WEIGHTS = phrase("class_weights", "--class-weights")


@dataclass(frozen=True, eq=False)
class Schema:
    """Translates between the user's terms and the net's. `fit_schema` makes one."""

    classes: list[Label] | None
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    target_form: TargetForm
    input_dtype: str  # of the training samples as decoded
    dtype: np.dtype[Any]  # of the net's arithmetic
    scale: str | None
    details: dict[str, Any]
    input_names: tuple[str, ...] | None
    target_names: tuple[str, ...] | None
    inputs: Scaling
    input_fill: Array  # (columns,), in the user's units
    targets: Scaling  # empty for classes
    seen: Seen | None = None  # for tables, but for those of older models

    def __post_init__(self) -> None:
        self.input_fill.flags.writeable = False

    @property
    def task(self) -> Task:
        return "regression" if self.classes is None else "classification"

    @property
    def masks(self) -> bool:
        return self.classes is not None and len(self.target_shape) == 2

    @property
    def of_tokens(self) -> bool:
        return self.classes is not None and len(self.target_shape) == 1

    @property
    def outputs(self) -> int:
        """The length of the last axis of the net's output."""
        return self.target_shape[-1] if self.classes is None else len(self.classes)

    @property
    def resize_to(self) -> Size | None:
        """The size that images are brought to, as the training files were or happened to be.

        Masks are made at the image's own size unless training resized.
        """
        size = self.details.get("size", "own")
        if size == "own" or (size is None and self.masks):
            return None
        return Size(*self.input_shape[:2])

    @property
    def image_details(self) -> dict[str, Any]:
        """How to read image files for this model, even if it was trained on arrays."""
        of_arrays = {"input_shape": list(self.input_shape), "dtype": self.input_dtype}
        own_size = {"size": "own"} if self.masks else {}
        return of_arrays | own_size | self.details

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """Of the table that training read, if it read one. A category is one column here."""
        return Layout.from_json(self.details["table"]).columns if "table" in self.details else ()

    @cached_property
    def column_names(self) -> list[str | int]:
        """For each input of a table, its column's name, or failing that its position."""
        names = [column.name for column in self.columns for _ in column.input_names]
        return list(names or self.input_names or range(self.input_shape[-1]))

    @cached_property
    def markers(self) -> Array | None:
        """Each number that meant a missing cell, (markers, inputs); NaN where it does not apply."""
        values = numbers_in(self.details.get("table", {}).get("missing", ()))
        if not values:
            return None
        numeric = [column.kind == "number" for column in self.columns for _ in column.input_names]
        return np.where(numeric, np.array(values)[:, None], np.nan)

    def markers_as(self, dtype: np.dtype[Any]) -> Array | None:
        """The `markers` as an array of that type holds them: float32 has no exact -99.9."""
        if self.markers is None:
            return None
        with np.errstate(over="ignore"):
            return self.markers.astype(dtype)

    def scaling(self) -> dict[str, Array]:
        """Float64 arrays with one entry per column or channel (the last axis).

        A missing input is first replaced by input_fill. The net then sees
        (x - input_shift) * input_scale. For regression, the user's value is
        output / target_scale + target_shift; for classes those two are empty.
        """
        return {
            "input_shift": self.inputs.shift.copy(),
            "input_scale": self.inputs.scale.copy(),
            "input_fill": self.input_fill.copy(),
            "target_shift": self.targets.shift.copy(),
            "target_scale": self.targets.scale.copy(),
        }

    def source(
        self, data: Any, *, targets: bool = True, augment: Any = None, seed: int = 0
    ) -> "Source":
        """Any data in the model's terms. With `targets=False`, inputs to predict."""
        from minnet.data.matching import open_source

        return open_source(self, data, targets, augment, seed)

    def decode(self, array: Array) -> Array:
        """Class indices as the user's labels, or scaled outputs in the user's units."""
        if self.classes is None:
            values = array
            if self.targets.changes_values:  # in float64, so that a large offset loses no digits
                values = array / self.targets.scale
                values += self.targets.shift
            return values[..., 0] if self.target_form == "flat" else values
        if self.target_form == "one-hot":
            return np.asarray(array[..., None] == np.arange(self.outputs), self.dtype)
        labels: Array = self._label_array()[array]
        return labels[..., None] if self.target_form == "column" else labels

    def _label_array(self) -> Array:
        mixed = len({type(label) for label in self.classes or ()}) > 1
        labels = np.array(self.classes, object if mixed else None)
        if self.masks:  # the index -1, for a pixel without data, gives -1 or empty text
            blank = np.full(1, -1 if labels.dtype.kind in "if" else "", labels.dtype)
            labels = np.concatenate([labels, blank])
        if self.masks and labels.dtype.kind == "i" and np.abs(labels).max() < 2**15:
            return labels.astype(np.int16)
        return labels

    def class_weights(self, spec: Any, train: Dataset) -> Array | None:
        """One weight per class, from a list, a dict by label, "balanced" or "median"."""
        if spec is None:
            return None
        if self.classes is None:
            raise UsageError(_WEIGHTS + " needs classes, but the task is regression")
        if isinstance(spec, str) and spec in ("balanced", "median"):
            return self._counted_weights(spec, train)
        if isinstance(spec, dict) and set(spec) <= set(self.classes):
            spec = [spec.get(label, 1.0) for label in self.classes]
        try:
            weights = np.array(spec, np.float64)
        except (TypeError, ValueError):
            weights = np.empty(0)
        if weights.shape != (self.outputs,):
            raise UsageError(
                _WEIGHTS + f' must be "balanced", "median" or {self.outputs} numbers, one for '
                f"each class ({listing(self.classes)}), not {spec!r}"
            )
        if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
            raise UsageError(_WEIGHTS + f" must be finite, 0 or more, and not all 0: {spec!r}")
        return weights

    def _counted_weights(self, method: str, train: Dataset) -> Array:
        """A class that never occurs has weight 0."""
        found = train.class_counts()
        positions = class_positions(train.classes or [], self.classes or [])
        present = (found.counts > 0) & (positions >= 0)
        counts = found.counts[present]
        weights = np.zeros(self.outputs)
        if method == "balanced":
            weights[positions[present]] = counts.sum() / (len(counts) * counts)
        else:  # Eigen and Fergus's median frequency balancing
            frequency = counts / found.exposure[present]
            weights[positions[present]] = np.median(frequency) / frequency
        return weights

    def to_saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """JSON values and arrays, for a model file."""
        meta = {name: getattr(self, name) for name in SAVED_FIELDS} | {"dtype": self.dtype.name}
        meta = {name: list(item) if type(item) is tuple else item for name, item in meta.items()}
        if seen := self.seen:
            vectors = {"low": seen.low, "high": seen.high, "gaps": seen.gaps}
            meta["seen"] = {name: vector_to_json(vector) for name, vector in vectors.items()}
        return meta, self.scaling()

    @staticmethod
    def from_saved(meta: Any, arrays: Any) -> "Schema":
        """The reverse of `to_saved`. Anything damaged raises a DataError."""
        return Schema(**checked_fields(meta, arrays))
