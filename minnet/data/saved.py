"""Checking a Schema that comes from a file."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from minnet.checked import Rule, checked
from minnet.data.dataset import MAX_CLASSES, MAX_TOKENS, Array, Label, TargetForm
from minnet.data.layout import Layout
from minnet.data.scaling import Scaling, Seen
from minnet.errors import DataError

_LONG = 10_000  # values; as JSON numbers, each takes over 100 bytes while being written


def vector_to_json(vector: Array) -> list[float] | str:
    """A list of numbers; or if there are many, their little-endian float64 bytes in base64."""
    if len(vector) > _LONG:
        return base64.b64encode(vector.astype("<f8").tobytes()).decode()
    return [float(value) for value in vector]


def vector_from_json(saved: list[float] | str) -> Array:
    if isinstance(saved, str):
        return np.frombuffer(base64.b64decode(saved, validate=True), "<f8")
    return np.array(saved, np.float64)


def _are_labels(labels: list[Any]) -> bool:
    finite = (isinstance(label, Label) and label not in (np.inf, -np.inf) for label in labels)
    return all(finite) and 0 < len({label for label in labels if label == label}) == len(labels)


Shape = list[Annotated[int, Rule("a length", lambda length: 0 < length < 2**31)]]
# These lists may be long, so each is checked at once, and not item by item.
LABELS = Rule("different labels", _are_labels)
NAMES = Rule("names", lambda names: set(map(type, names)) == {str})


@dataclass
class _Saved:
    """A Schema without its vectors. The readers check their own `details` when they use them."""

    classes: Annotated[list, LABELS] | None  # type: ignore[type-arg]
    input_shape: Annotated[Shape, Rule("a row or an image", lambda shape: len(shape) in (1, 3))]
    target_shape: Annotated[Shape, Rule("up to 8 lengths", lambda shape: len(shape) <= 8)]
    target_form: TargetForm
    input_dtype: Literal["uint8", "uint16", "int64", "float32", "float64"]
    dtype: Literal["float32", "float64"]
    scale: Literal["auto", "minmax", "standard", None]
    details: dict  # type: ignore[type-arg]
    input_names: Annotated[list, NAMES] | None  # type: ignore[type-arg]
    target_names: Annotated[list, NAMES] | None  # type: ignore[type-arg]

    def __post_init__(self) -> None:
        inputs, shape, form = self.input_shape, self.target_shape, self.target_form
        if self.classes is None:
            sound = bool(shape) and (form == "plain" or (form == "flat" and shape[-1] == 1))
        elif len(shape) == 1:
            sound = shape == inputs and len(self.classes) <= MAX_TOKENS and form != "flat"
        else:
            sound = len(shape) in (0, 2) and len(self.classes) <= MAX_CLASSES and form != "flat"
        if not sound:
            raise ValueError("classes, target_shape and target_form must agree")
        if self.input_names and len(self.input_names) != inputs[-1]:
            raise ValueError("input_names must name each input")
        if "table" in self.details and [Layout.from_json(self.details["table"]).width] != inputs:
            raise ValueError("the columns must agree with input_shape")


SAVED_FIELDS = tuple(_Saved.__annotations__)


def checked_fields(meta: Any, arrays: Any) -> dict[str, Any]:
    """The fields of a Schema, from what `Schema.to_saved` gave."""
    try:
        saved = checked(_Saved, meta)
        width, outputs = saved.input_shape[-1], 0 if saved.classes else saved.target_shape[-1]
        shift, scale, fill = _vectors(arrays, width, "input_shift", "input_scale", "input_fill")
        targets = Scaling(*_vectors(arrays, outputs, "target_shift", "target_scale"))
        if not (targets.scale > 0).all():
            raise ValueError("target_scale must be above 0")
        seen = None
        if "seen" in meta and len(saved.input_shape) == 1:
            vectors = {key: vector_from_json(values) for key, values in meta["seen"].items()}
            low, high, gaps = _vectors(vectors, width, "low", "high", "gaps")
            seen = Seen(low, high, gaps != 0)
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"the model's record of its data is damaged: {error}") from None
    fields = {key: tuple(item) if type(item) is list else item for key, item in vars(saved).items()}
    fields |= {"classes": saved.classes, "dtype": np.dtype(saved.dtype), "input_fill": fill}
    return fields | {"inputs": Scaling(shift, scale), "targets": targets, "seen": seen}


def _vectors(arrays: Mapping[str, Any], length: int, *keys: str) -> list[Array]:
    for key in keys:
        vector: Any = arrays.get(key)
        floats = isinstance(vector, np.ndarray) and vector.dtype.kind == "f"
        if not (floats and vector.shape == (length,) and np.isfinite(vector).all()):
            raise ValueError(f"{key} must be {length} finite numbers")
    return [np.array(arrays[key], np.float64) for key in keys]
