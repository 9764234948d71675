"""Holding new rows against the range, and the gaps, that each column had in training."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minnet.advice import phrase
from minnet.data.arrays import ArrayDataset
from minnet.data.dataset import Array, Dataset, Indices
from minnet.data.fitting import pieces
from minnet.data.scaling import Seen, Statistics
from minnet.data.schema import Schema
from minnet.data.subset import whole_of
from minnet.errors import DataError
from minnet.notices import counted, listing, plural, warn


def refuse_empty_columns(schema: Schema, data: Dataset) -> None:
    """A mean may stand in for a cell, but not for a whole column that training always had."""
    whole, _ = whole_of(data)
    if schema.seen is None or not isinstance(whole, ArrayDataset):
        return
    if not whole.incomplete and schema.markers is None:
        return
    empty = ~schema.seen.gaps
    for piece in _values(schema, whole):
        empty &= np.isnan(piece).all(axis=0)
        if not empty.any():
            return
    columns = schema.column_names
    names = list(dict.fromkeys(columns[at] for at in np.flatnonzero(empty)))
    if names := [name for name in names if name not in getattr(whole, "new_categories", ())]:
        raise DataError(
            f"the {plural(len(names), 'column')} {listing(names)} of this data "
            f"{'has' if len(names) == 1 else 'have'} no values at all, and had no gaps in "
            "training. Fill in the values (a workbook must be saved with its formulas' results), "
            "or train a model without them."
        )


def far_rows(schema: Schema, data: Dataset) -> Iterator[tuple[Indices, Indices]]:
    """A few at a time: the rows with a value far outside its column's range, and that column."""
    if schema.seen is None or not isinstance(whole_of(data)[0], ArrayDataset):
        return
    (low, high), start = schema.seen.limits, 0
    for piece in _values(schema, data):
        if len(low) < piece.size:  # flat comparisons are several times quicker
            low, high = np.tile(low, len(piece)), np.tile(high, len(piece))
        values = piece.reshape(-1)
        far = (values < low[: piece.size]) | (values > high[: piece.size])
        if far.any():
            far = far.reshape(piece.shape)
            rows = np.flatnonzero(far.any(axis=1))
            yield start + rows, far[rows].argmax(axis=1)
        start += len(piece)


def warn_of_far_rows(schema: Schema, data: Dataset) -> None:
    found = far_rows(schema, data)
    if schema.seen is None or (first := next(found, None)) is None:
        return
    row, column = int(first[0][0]), int(first[1][0])
    count = len(first[0]) + sum(len(rows) for rows, _ in found)
    warn(
        f"{count:,} of {counted(len(data), 'row')} {'lies' if count == 1 else 'lie'} far outside "
        f"the training data, where the model can only guess. The first has "
        f"{data.sample(row)[0][column]:g} in column {schema.column_names[column]!r}, which ran "
        f"from {schema.seen.low[column]:g} to {schema.seen.high[column]:g}. "
        + phrase("model.out_of_range(x)", "The column out_of_range")
        + " marks them."
    )


def having_seen(schema: Schema, data: Dataset) -> Schema:
    """The schema of a model that trains on with `data`, and so knows its range and gaps too."""
    old = schema.seen
    if old is None or not isinstance(whole_of(data)[0], ArrayDataset):
        return schema
    new = Statistics(_values(schema, data), len(old.low))
    low = np.where(new.count > 0, np.minimum(old.low, new.low), old.low)
    high = np.where(new.count > 0, np.maximum(old.high, new.high), old.high)
    return replace(schema, seen=Seen(low, high, old.gaps | (new.count < len(data))))


def _values(schema: Schema, data: Dataset) -> Iterator[Array]:
    """The rows a piece at a time, with NaN wherever a cell is missing."""
    markers = schema.markers_as(data.input_dtype)
    for piece in pieces(data, targets=False):
        if markers is not None:
            piece = np.where((piece == markers[:, None]).any(axis=0), np.nan, piece)
        yield piece
