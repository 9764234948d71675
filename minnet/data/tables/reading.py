"""The ways in: a new table, and a table for a model that is already trained."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minnet.advice import advice
from minnet.data.arrays import ArrayDataset, is_pandas
from minnet.data.dataset import Dataset, Task
from minnet.data.layout import Layout
from minnet.data.rows import Rows
from minnet.data.schema import Schema
from minnet.data.tables.cells import loosely
from minnet.data.tables.options import Key, Options, Request, Wanted, refusal
from minnet.data.tables.table import Table, read
from minnet.data.targets import check_task
from minnet.errors import DataError, UsageError


def read_table(
    path: Any,
    target: Key | Iterable[Key] | Literal[False] | None = None,
    drop: Key | Iterable[Key] = (),
    *,
    missing: Any = (),
    categorical: Key | Iterable[Key] = (),
    header: bool | int | None = None,
    sheet: Key | None = None,
    variable: str | None = None,
    task: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    encoding: str | None = None,
    transpose: bool | None = None,
    cache: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
    keep: Key | Iterable[Key] = (),
    keep_together: Key | None = None,
) -> ArrayDataset:
    """Read a text table, workbook, Parquet, NumPy or MATLAB file or a DataFrame, and describe it.

    Columns are given by name, or by position from 0. An option left at None is worked out.

    target: the column(s) to predict. None is the last, or the label variable; False is none.
    drop, categorical: columns to leave out, and columns to make one-hot though they are numbers.
    missing: further values that mark a missing cell, such as -200.
    header: whether there is one, or the position of its first line, from 0.
    sheet, variable: the sheet of a workbook (by default the first that holds a table), and the
        array that holds the inputs.
    task: "classification" or "regression".
    separator, decimal, dates, encoding: as in ";", ",", "dmy" (or "mdy", "ymd") and "cp1252".
        The separator " " is any run of blanks.
    transpose: whether the samples are the columns of an array.
    cache: the folder for the temporary file of a table too large for memory.
    labels: another file, which holds the targets row by row. `target` names its columns.
    keep: columns to use as inputs though they look like identifiers, such as `patient_id`.
    keep_together: a column; rows that share its value stay on one side of every split.
    """
    options = Options(**{k: v for k, v in locals().items() if k not in ("path", "task")})
    table = read(Request(origin_of(path), options, task=check_task(task)))
    table.name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return table


def origin_of(path: Any) -> Any:
    if is_pandas(path, "DataFrame"):
        return path
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"read_table takes a path or a DataFrame, not this {type(path).__name__}")
    if isinstance(path, str) and path.startswith(("http://", "https://")):
        raise DataError(f"{path} is a web address. Download the file, and give its path.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def table_of_inputs(x: Any, y: Rows | None, task: Task | None, model: Schema | None) -> Dataset:
    """A DataFrame, or an array with text in it, as the x of (x, y)."""
    origin = x if is_pandas(x, "DataFrame") else np.array(x, object)
    wanted = None if model is None or len(model.input_shape) != 1 else _wanted(model, bare=True)
    options = Options(target=False, missing=wanted.layout.missing if wanted else ())
    return read(Request(origin, options, wanted, task, y))


def read_like(path: Any, model: Schema, targets: bool, **changes: Any) -> Dataset:
    """Read a file or DataFrame with the columns and categories that a model was trained on.

    `changes` are fields of `Options`, for what this file leaves in doubt.
    """
    wanted = _wanted(model, bare=is_pandas(path, "DataFrame") and not targets)
    changes["missing"] = (*wanted.layout.missing, *changes.get("missing", ()))
    options = replace(Options(target=None if targets else False), **changes)
    return read(Request(origin_of(path), options, wanted, model.task if targets else None))


def arrange_like(table: Dataset, model: Schema, targets: bool) -> Dataset:
    """A table that was read by itself, with a model's columns. It is reread if they differ."""
    if "table" not in model.details or not isinstance(table, Table):
        return table
    wanted, request = _wanted(model), table.request
    if request.wanted == wanted:
        return table
    options, own = request.options, table.layout.targets
    own_names = None if options.labels else tuple(table.column_names[at] for at in own)
    positions = {loosely(name): position for position, name in enumerate(table.column_names)}
    theirs = tuple(positions.get(loosely(name), -1) for name in wanted.target_names)
    by_name = table.layout.named and wanted.layout.named and not (request.y or options.labels)
    same_units = table.layout.target_units == wanted.layout.target_units or not (targets and own)
    stale = wanted.layout.former and not table.layout.former and table.stamp and table.is_unchanged
    if targets and by_name and theirs and -1 not in theirs and theirs != own:
        options = replace(options, target=theirs)
    elif _same_inputs(table.layout, wanted.layout) and same_units and not stale:
        return table
    elif options.target is None and table.target_names == own_names:
        options = replace(options, target=own)
    options = replace(options, missing=(*options.missing, *wanted.layout.missing))
    task = model.task if targets else None
    arranged = table.read_again(options=options, wanted=wanted, task=task)
    if len(arranged) != len(table) and stale:  # 0.2 took rows such as subtotals for samples
        wanted = replace(wanted, layout=replace(wanted.layout, former=False))
        arranged = table.read_again(options=options, wanted=wanted, task=task)
    if len(arranged) != len(table):
        text = f"read as the model's training data was, this table has {len(arranged):,} rows "
        text += f"instead of {len(table):,}. "
        if stale:
            raise DataError(text + "minnet 0.2 counted its rows otherwise, so pass its path.")
        text += "Pass its path, or read it with " + advice("target", list(wanted.target_names))
        raise refusal(text + " and", missing=list(wanted.layout.missing))
    return arranged


def _same_inputs(ours: Layout, theirs: Layout) -> bool:
    if len(ours.columns) != len(theirs.columns) or not set(theirs.missing) <= set(ours.missing):
        return False
    by_name = ours.named and theirs.named
    return all(
        (a.kind, a.categories, a.unit) == (b.kind, b.categories, b.unit)
        and (a.name == b.name or not by_name)
        for a, b in zip(ours.columns, theirs.columns, strict=True)
    )


def _wanted(model: Schema, bare: bool = False) -> Wanted:
    """`bare` is for data in memory: like the arrays of training, it has no column of targets."""
    if "table" in model.details:
        layout = Layout.from_json(model.details["table"])
    else:
        one_column = model.classes is not None and model.target_form != "one-hot"
        targets = 1 if one_column else model.outputs
        layout = Layout.of_numbers(model.input_shape[0], 0 if bare else targets, model.input_names)
    words = tuple(label for label in model.classes or () if isinstance(label, str))
    return Wanted(layout, model.target_names or (), words)
