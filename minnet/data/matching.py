"""The one way in for a model's data: files, arrays and DataFrames are treated as in training."""

import os
from typing import Any

import numpy as np

from minnet.data.arrays import as_shown, is_pandas, to_array
from minnet.data.convert import from_arrays, is_indexed, labelled
from minnet.data.dataset import IGNORED, UNKNOWN, Array, Dataset
from minnet.data.depth import on_trained_scale
from minnet.data.images import Augment, read_photos
from minnet.data.images import read_like as read_folder_like
from minnet.data.images.matching import matched
from minnet.data.objects import ObjectDataset
from minnet.data.schema import Schema
from minnet.data.screening import refuse_empty_columns
from minnet.data.source import Source
from minnet.data.subset import Subset, whole_of
from minnet.data.tables import arrange_like, read_like
from minnet.data.targets import class_positions
from minnet.data.text import token_source
from minnet.errors import DataError, UsageError
from minnet.notices import listing, plural, warn
from minnet.shapes import shape_text


def open_source(schema: Schema, data: Any, targets: bool, augment: Any, seed: int) -> Source:
    if schema.of_tokens:
        if augment is not None:
            raise UsageError("augment flips, shifts and crops images, but this data is tokens")
        return token_source(schema, data, targets)
    if isinstance(data, Dataset) and data.of_tokens:
        raise DataError("this data is sequences of tokens, and the model was not trained on those")
    dataset = _match_columns(schema, _open(schema, data, targets), targets)
    _check_inputs(schema, dataset)
    refuse_empty_columns(schema, dataset)
    positions = _match_targets(schema, dataset) if targets else None
    if augment is not None:
        augment = _check_augment(schema, dataset, augment)
    if len(schema.input_shape) == 3:
        schema = on_trained_scale(schema, dataset)
    return Source(schema, dataset, schema.inputs, positions, targets, augment, seed)


def _open(schema: Schema, data: Any, targets: bool) -> Dataset:
    is_table = len(schema.input_shape) == 1
    is_path = isinstance(data, str | os.PathLike)
    if is_table and (is_path or is_pandas(data, "DataFrame")):
        return read_like(data, schema, targets)
    if targets and is_path and schema.details.get("reader") == "images":
        data = read_folder_like(schema.details, data)
    if targets:
        return labelled(data, schema.task, schema)
    if isinstance(data, Dataset):
        return data
    data = as_shown(data, schema.details.get("background"))
    first = data[0] if isinstance(data, list | tuple) and data else None
    if data is None or isinstance(data, dict) or isinstance(first, dict):
        raise DataError(
            f"there is no predicting from {'None' if data is None else 'a dict'}. Give an array "
            "or a file; or for named columns, a DataFrame."
        )
    if is_path or (not is_table and isinstance(first, str | os.PathLike)):
        photos = read_photos(data, schema.image_details)
        if schema.masks:
            photos.announce_resizing()
        return photos
    if isinstance(data, tuple) and len(data) == 2 and _is_batch(schema, first):
        data, first = first, None  # (x, y), as it was given to train
    has_pairs = isinstance(first, tuple) and len(first) == 2 and hasattr(first[0], "__array__")
    array_like = isinstance(data, list | tuple) or hasattr(data, "__array__")
    if is_indexed(data) and not hasattr(data, "toarray") and (has_pairs or not array_like):
        return ObjectDataset(data, targets=False)
    return from_arrays(_with_batch_axis(schema, data), None, None, schema)


def _is_batch(schema: Schema, x: Any) -> bool:
    dimensions = getattr(x, "ndim", 0)
    grey = schema.input_shape[-1] == 1 and dimensions == len(schema.input_shape) == 3
    return bool(dimensions == len(schema.input_shape) + 1 or (grey and x.shape[-1] != 1))


def _with_batch_axis(schema: Schema, x: Any) -> Any:
    """A lone sample becomes a batch of one."""
    if is_pandas(x, "DataFrame"):
        return x
    if is_pandas(x, "Series") and schema.input_shape != (1,):
        return x.to_frame().T.infer_objects()
    array, shape = to_array(x, "x"), schema.input_shape
    if len(shape) == 1:
        table = schema.details.get("table")
        several = (len(table["columns"]) if table else shape[0]) > 1
        lone = array.ndim == 0 or (array.ndim == 1 and several and array.size > 0)
    else:
        colour = array.ndim == 3 and array.shape[-1] == shape[-1] and shape[-1] > 1
        lone = array.ndim == 2 or colour or (array.shape == shape and shape[1] > 1)
    if array.dtype.kind == "U":
        array = np.array(x, object)  # keeps the numbers among the text as numbers
    return array[None] if lone else array


def _match_columns(schema: Schema, dataset: Dataset, targets: bool) -> Dataset:
    """Put a table's columns and categories in the model's order, and images in its terms."""
    whole, indices = whole_of(dataset)
    if len(schema.input_shape) == 1:
        arranged = arrange_like(whole, schema, targets)
    else:
        arranged = matched(whole, schema.image_details)
    if arranged is whole:
        return dataset
    keys = getattr(dataset, "keys", None)
    return arranged if indices is None else Subset(arranged, indices, keys)


def _check_inputs(schema: Schema, dataset: Dataset) -> None:
    given, trained = dataset.input_shape, schema.input_shape
    if len(given) == len(trained) and given[-1] == trained[-1]:
        return
    if len(given) != len(trained):
        raise DataError(
            f"the model was trained on samples of {shape_text(trained)}, but these are "
            f"{shape_text(given)}. Samples come first, and channels last."
        )
    what = "columns" if len(given) == 1 else "channels"
    hint = "Samples come first: transpose x." if (len(dataset),) == trained else ""
    raise DataError(
        f"the model was trained on {trained[-1]} {what}, but this data has {given[-1]}. "
        + (hint or f"Give it the same {what} as in training.")
    )


def _match_targets(schema: Schema, dataset: Dataset) -> Array | None:
    """The model's class for each of the data's, or None for regression."""
    given, trained = dataset.target_shape or (), schema.target_shape
    values_differ = schema.classes is None and given[-1:] != trained[-1:]
    if len(given) != len(trained) or values_differ:
        raise DataError(
            f"the model's targets have shape {trained} for each sample, but these have {given}"
        )
    if schema.classes is None or dataset.classes is None:
        return None
    if dataset.target_form == "one-hot" and len(dataset.classes) == len(schema.classes):
        return np.arange(len(schema.classes))  # its columns are the model's classes, in order
    positions = class_positions(dataset.classes, schema.classes)
    if (positions == IGNORED).any():
        occurs = dataset.class_counts().counts > 0
        unknown = [dataset.classes[i] for i in np.flatnonzero(occurs & (positions == IGNORED))]
        if len(unknown) == occurs.sum():
            raise DataError(
                f"none of these labels ({listing(unknown)}) is a class of the model "
                f"({listing(schema.classes)}). Label the data as the training data was."
            )
        if unknown:
            labels = plural(len(unknown), "label")
            warn(f"training never had the {labels} {listing(unknown, 20)}, which no guess matches")
    return np.where(positions == IGNORED, UNKNOWN, positions)


def _check_augment(schema: Schema, dataset: Dataset, spec: Any) -> Any:
    augment = spec if isinstance(spec, Augment) else Augment.parse(spec)
    if augment is None:
        return None
    if len(schema.input_shape) == 1:
        raise UsageError("augment flips, shifts and crops images, but this data is a table")
    target_shape = dataset.target_shape or ()
    if len(target_shape) > 1 and not (dataset.masks and target_shape == dataset.input_shape[:2]):
        raise UsageError(
            "augment can move a mask of the image's size along with it, but not targets of "
            f"{shape_text(target_shape)}. Leave it out, or augment in a data object of your own."
        )
    return augment
