"""Tables that are already in memory: DataFrames, and arrays of text or records."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.tables.cells import spell
from minnet.data.tables.grid import BLOCK_CELLS, Block, Cells, Grid, Needs
from minnet.errors import DataError


def frame_grid(frame: Any) -> Grid:
    rows, width = frame.shape
    if not rows or not width:
        raise DataError(f"the data is empty: the DataFrame has shape {frame.shape}")
    named = list(frame.columns) != list(range(width))
    header = [str(name) for name in frame.columns] if named else None
    step = max(256, BLOCK_CELLS // width)

    def blocks(needs: Needs | None) -> Iterator[Block]:
        for start in range(0, rows, step):
            part = frame.iloc[start : start + step]
            columns = [_series_cells(series) for _, series in part.items()]
            yield Block(columns, range(start, start + len(part)))

    categorical = frozenset(at for at, kind in enumerate(frame.dtypes) if kind.name == "category")
    return Grid("the DataFrame", header, width, blocks, categorical=categorical, view=_view(frame))


def _view(frame: Any) -> Array | None:
    """The frame's numbers, if pandas holds them in one array."""
    corner = frame.iloc[:1].to_numpy()
    if corner.dtype.kind in "iuf" and np.may_share_memory(corner, frame.iloc[:1, 0].to_numpy()):
        return np.asarray(frame.to_numpy())
    return None


def _series_cells(series: Any) -> Cells:
    if series.dtype.kind in "iuf":
        return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
    if series.dtype.kind == "c":
        raise DataError(f"column {series.name!r} holds complex numbers. Split it into two.")
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return ["" if missing else spell(value) for value, missing in cells]


def array_cells(column: Array) -> Cells:
    if column.dtype.kind in "biuf":
        return column.astype(np.float64, copy=False)
    if column.dtype.kind == "m":
        column = column.astype("m8[us]")  # which become Python's own durations
    if column.dtype.kind == "M":
        return [str(text) for text in np.datetime_as_string(column)]
    return [spell(value) for value in column.tolist()]


def array_grid(array: Array, title: str) -> Grid:
    """`array` is (rows,) or (rows, columns) of anything, or (rows,) of records."""
    fields = array.dtype.names
    columns = [array[name] for name in fields] if fields else list(array.reshape(len(array), -1).T)
    if any(column.ndim != 1 for column in columns):
        raise DataError(f"{title} has nested fields, but a table has one value in each cell")
    step = max(4, BLOCK_CELLS // len(columns))

    def blocks(needs: Needs | None) -> Iterator[Block]:
        for start in range(0, len(array), step):
            part = range(start, min(len(array), start + step))
            yield Block([array_cells(column[start : part.stop]) for column in columns], part)

    return Grid(title, list(fields) if fields else None, len(columns), blocks)
