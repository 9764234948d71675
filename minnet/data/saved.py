"""Checking a Schema that comes from a file."""

import base64
import math
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from minnet.data.dataset import MAX_CLASSES, MAX_TOKENS, Array, Label, TargetForm
from minnet.data.layout import Layout
from minnet.data.scaling import SCALES, Scaling, Seen
from minnet.errors import DataError

_INPUT_DTYPES = ("uint8", "uint16", "int64", "float32", "float64")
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


def checked_fields(meta: Any, arrays: Any) -> dict[str, Any]:
    """The fields of a Schema, from what `Schema.to_saved` gave."""
    _require(isinstance(meta, dict) and isinstance(arrays, Mapping), "description")
    for key in ("classes", "scale", "input_names", "target_names"):  # these may be None
        _require(key in meta, key)
    input_shape = _shape(meta, "input_shape")
    target_shape = _shape(meta, "target_shape")
    of_tokens = len(target_shape) == 1 and target_shape == input_shape
    classes = _classes(meta["classes"], MAX_TOKENS if of_tokens else MAX_CLASSES)
    form = _choice(meta, "target_form", get_args(TargetForm))
    _require(len(input_shape) in (1, 3), "input_shape")
    if classes is None:
        _require(len(target_shape) >= 1, "target_shape")
        _require(form == "plain" or (form == "flat" and target_shape[-1] == 1), "target_form")
    else:
        _require(len(target_shape) in (0, 2) or of_tokens, "target_shape")
        _require(form != "flat", "target_form")
    width = input_shape[-1]
    outputs = target_shape[-1] if classes is None else 0
    target_scale = _vector(arrays, "target_scale", outputs)
    _require(bool((target_scale > 0).all()), "target_scale")
    return dict(  # noqa: C408
        classes=classes,
        input_shape=input_shape,
        target_shape=target_shape,
        target_form=form,
        input_dtype=_choice(meta, "input_dtype", _INPUT_DTYPES),
        dtype=np.dtype(_choice(meta, "dtype", ("float32", "float64"))),
        scale=_choice(meta, "scale", SCALES),
        details=_details(meta.get("details"), input_shape),
        input_names=_names(meta, "input_names", width),
        target_names=_names(meta, "target_names", None),
        inputs=Scaling(
            _vector(arrays, "input_shift", width), _vector(arrays, "input_scale", width)
        ),
        input_fill=_vector(arrays, "input_fill", width),
        targets=Scaling(_vector(arrays, "target_shift", outputs), target_scale),
        seen=_seen(meta["seen"], width) if "seen" in meta and len(input_shape) == 1 else None,
    )


def _seen(saved: Any, width: int) -> Seen:
    try:
        vectors = {key: vector_from_json(values) for key, values in saved.items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        vectors = {}
    low, high, gaps = (_vector(vectors, key, width) for key in ("low", "high", "gaps"))
    return Seen(low, high, gaps != 0)


def _require(sound: bool, what: str) -> None:
    if not sound:
        raise DataError(f"the model's record of its data is damaged: bad or missing {what}")


def _choice(meta: dict[str, Any], key: str, choices: tuple[Any, ...]) -> Any:
    _require(isinstance(meta.get(key), str | None) and meta.get(key) in choices, key)
    return meta[key]


def _shape(meta: dict[str, Any], key: str) -> tuple[int, ...]:
    shape: Any = meta.get(key)
    _require(isinstance(shape, list) and len(shape) <= 8, key)
    _require(all(type(length) is int and 0 < length < 2**31 for length in shape), key)
    return tuple(shape)


def _classes(classes: Any, most: int) -> list[Label] | None:
    if classes is None:
        return None
    _require(isinstance(classes, list) and 0 < len(classes) <= most, "classes")
    for label in classes:
        _require(isinstance(label, Label), "classes")
        _require(not isinstance(label, float) or math.isfinite(label), "classes")
    _require(len(set(classes)) == len(classes), "classes")
    return list(classes)


def _names(meta: dict[str, Any], key: str, count: int | None) -> tuple[str, ...] | None:
    names = meta[key]
    if names is None:
        return None
    _require(isinstance(names, list) and all(isinstance(name, str) for name in names), key)
    _require(len(names) > 0 and count in (None, len(names)), key)
    return tuple(names)


def _vector(arrays: Mapping[str, Any], key: str, length: int) -> Array:
    vector: Any = arrays.get(key)
    _require(isinstance(vector, np.ndarray) and vector.dtype.kind == "f", key)
    _require(vector.shape == (length,) and bool(np.isfinite(vector).all()), key)
    return np.array(vector, np.float64)


def _details(details: Any, input_shape: tuple[int, ...]) -> dict[str, Any]:
    """Those of images are checked by the image reader, when it uses them."""
    _require(isinstance(details, dict), "details")
    if "table" in details:
        _require((Layout.from_json(details["table"]).width,) == input_shape, "columns")
    match details.get("vocabulary"):
        case None | {"characters": str(), "tokenizer": str()}:
            return dict(details)
    raise DataError("the model's record of its data is damaged: bad vocabulary")
