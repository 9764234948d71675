"""Turning whatever the user calls data into a Dataset."""

import os
from typing import Any

from minnet.advice import advice
from minnet.data.arrays import (
    ArrayDataset,
    as_shown,
    check_axes,
    input_rows,
    is_pandas,
    names_of,
    target_rows,
    to_array,
)
from minnet.data.dataset import Array, Dataset, Task
from minnet.data.objects import ObjectDataset
from minnet.data.rows import Rows
from minnet.data.schema import Schema
from minnet.data.tables import table_of_inputs
from minnet.data.tables.table import Table
from minnet.data.targets import check_task
from minnet.errors import DataError
from minnet.notices import announce, counted, listing


def as_dataset(data: Any, task: str | None = None, *, channels_last: bool = False) -> Dataset:
    """Data to train on: (x, y), an object with len(d) and d[i] -> (x, y), or a Dataset.

    Images that seem to have their channels first are refused, unless `channels_last` says not.
    """
    dataset = labelled(data, check_task(task))
    coding = getattr(dataset, "coding", None)
    if dataset.classes is not None and len(dataset.classes) < 2:
        raise DataError(
            f"every target is {listing(dataset.classes)}, and telling classes apart needs two or "
            "more. If the targets are quantities, pass " + advice("task", "regression") + "."
        )
    if dataset is not data and not channels_last:
        check_axes(dataset.input_shape)
    if dataset is not data and task is None and coding is not None:
        announce(f"{counted(len(dataset), 'sample')}; " + coding.describe_guess() + ".")
    return dataset


def labelled(data: Any, task: Task | None, model: Schema | None = None) -> Dataset:
    """`data` with its targets, saying nothing of the task. `model` gives a table's columns."""
    if isinstance(data, Dataset):
        if data.target_shape is None:
            raise DataError(f"{data!r} can be predicted, but training and scoring need targets")
        return data if task is None or task == data.task else data.with_task(task)
    if _is_pair(data):
        return from_arrays(data[0], data[1], task, model)
    if isinstance(data, str | os.PathLike):
        raise DataError(
            f"{os.fspath(data)!r} is a path. Read it first, with minnet.read_table, "
            "minnet.read_images or minnet.read_segmentation."
        )
    if is_pandas(data, "DataFrame"):
        raise DataError(
            "say which column is the target: minnet.read_table(frame, " + advice("target") + "...)"
        )
    several_arrays = isinstance(data, tuple) and data and hasattr(data[0], "__array__")
    if not is_indexed(data) or hasattr(data, "__array__") or several_arrays:
        raise DataError(
            "data must be a pair (x, y), or an object with len(d) and d[i] -> (x, y), "
            f"not this {type(data).__name__}"
        )
    return ObjectDataset(data, task)


def from_arrays(x: Any, y: Any, task: Task | None, model: Schema | None = None) -> Dataset:
    """Inputs with their targets, or without if `y` is None."""
    if model is not None and is_pandas(y, "DataFrame"):
        y = _in_order(y, model.target_names or ())
    if task is None and is_pandas(y, "Series") and y.dtype.name == "category":
        task = "classification"
    targets = None if y is None else target_rows(y)
    _check_pandas_pair(x, y, training=model is None)
    x = x.to_numpy() if is_pandas(x, "Series") else as_shown(x)
    array = None if isinstance(x, Dataset) or is_pandas(x, "DataFrame") else to_array(x, "x")
    if isinstance(x, Dataset):
        dataset = _with_targets(x, targets, task)
    elif array is None or _is_raw_table(array, model):
        dataset = table_of_inputs(x, targets, task, model)
    else:
        details = model.details if model else {}
        measured = details.get("bits") in (32, 64) or bool(details.get("no_data_values"))
        rows = input_rows(array, isinstance(x, list | tuple))
        dataset = ArrayDataset(rows, targets, task, measured)
    dataset.target_names = names_of(y)
    return dataset


def _is_raw_table(x: Array, model: Schema | None) -> bool:
    """Whether `x` holds text, or a model's categories as numbers that are not yet one-hot."""
    if x.dtype.kind in "OUT":
        return x.ndim in (1, 2) and x.size > 0
    if model is None or x.ndim != 2 or x.shape[1:] == model.input_shape:
        return False
    return bool(x.shape[1] == len(model.columns))


def _in_order(y: Any, names: tuple[str, ...]) -> Any:
    """A DataFrame of targets with the model's columns, in the model's order."""
    given = names_of(y) or ()
    if given == names or sorted(given) != sorted(set(names)):
        return y
    return y.iloc[:, [given.index(name) for name in names]]


def _with_targets(x: Dataset, y: Rows | None, task: Task | None) -> Dataset:
    """A table from a file that has no labels, with the labels given beside it."""
    if not isinstance(x, Table) or x.target_shape is not None or y is None:
        raise DataError(
            f"x in (x, y) is {x!r}. Pass such data by itself; only arrays, DataFrames and tables "
            "read with " + advice("target", False) + " are paired with targets."
        )
    if len(x) != len(y):
        turned = x.input_shape == (len(y),)
        cure = "Read it with " + advice("transpose", True) if turned else "Give one target for each"
        raise DataError(
            f"the table has {counted(len(x), 'row')}, and y has {len(y):,}. " + cure + "."
        )
    return x.read_again(y=y, task=task)


def _check_pandas_pair(x: Any, y: Any, training: bool) -> None:
    """Two slips that would train without complaint, and give a useless model."""
    if not all(is_pandas(part, "DataFrame") or is_pandas(part, "Series") for part in (x, y)):
        return
    reordered = len(x) == len(y) and not x.index.equals(y.index)
    if reordered and x.index.is_unique and x.index.isin(y.index).all():
        raise DataError(
            "x and y have the same index in different orders. To pair their rows by index, pass "
            "y.loc[x.index]; or by position, y.to_numpy()."
        )
    if training and is_pandas(x, "DataFrame") and x.shape[1] > len(names_of(y) or ()):
        for name, target in y.items() if is_pandas(y, "DataFrame") else [(y.name, y)]:
            if name in list(x.columns) and target.equals(x[name]):
                raise DataError(
                    f"the target {name!r} is an input too. Pass x.drop(columns={name!r})."
                )


def is_indexed(data: object) -> bool:
    sized = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return sized and not isinstance(data, dict | bytes)


def _is_pair(data: object) -> bool:
    """Tell (x, y) from a list of two samples."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if data[1] is None:
        raise DataError("y is None, but training and scoring need targets")
    return not all(isinstance(item, tuple) and len(item) == 2 for item in data)
