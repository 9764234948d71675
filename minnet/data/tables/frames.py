"""Tables whose columns have types of their own: DataFrames, arrays and Parquet files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.decoding import reading
from minnet.data.tables.cells import spell
from minnet.data.tables.grid import BLOCK_CELLS, Block, Cells, Grid, Needs
from minnet.data.tables.variables import Variable
from minnet.errors import DataError
from minnet.notices import listing


def frame_grid(frame: Any) -> Grid:
    rows, width = frame.shape
    if not rows or not width:
        raise DataError(f"the data is empty: the DataFrame has shape {frame.shape}")

    def columns(part: slice) -> list[Cells]:
        return [_series_cells(series) for _, series in frame.iloc[part].items()]

    header = None if list(frame.columns) == list(range(width)) else list(map(str, frame.columns))
    blocks = _sliced(columns, rows, max(256, BLOCK_CELLS // width))
    grid = Grid("the DataFrame", header, width, blocks)
    grid.categorical = frozenset(at for at, kind in enumerate(frame.dtypes) if kind == "category")
    index = frame.index.to_timestamp() if hasattr(frame.index, "to_timestamp") else frame.index
    grid.dates = index.to_numpy("datetime64[us]") if index.dtype.kind == "M" else None
    corner = frame.iloc[:1].to_numpy()
    if corner.dtype.kind in "iuf" and np.may_share_memory(corner, frame.iloc[:1, 0].to_numpy()):
        grid.view = np.asarray(frame.to_numpy())  # pandas holds all the numbers in one array
    return grid


def array_grid(title: str, x: Variable, y: Variable | None = None) -> Grid:
    """The columns of the inputs, then those of the labels. The fields of records are columns."""
    if len((y or x).shape) > 2:
        raise DataError(f"{title}: {y or x} has too many axes for the targets of a table")

    def columns(part: slice) -> list[Cells]:
        inputs = x.read(part, slice(None))
        found = [inputs[name].squeeze(1) for name in fields] if fields else list(inputs.T)
        found += list(y.read(part, slice(None)).T) if y else []
        if any(column.dtype.kind in "cV" or column.ndim > 1 for column in found):
            raise DataError(f"{title} holds complex numbers or nested records, not real numbers")
        return list(map(_array_cells, found))

    fields = x.read(slice(1), slice(None)).dtype.names if x.shape[1] == 1 else None
    inputs, targets = len(fields) if fields else x.shape[1], y.shape[1] if y else 0
    step = max(4, BLOCK_CELLS * (5 if x.numeric else 1) // (inputs + targets))
    names = [f"{y.name}{at if targets > 1 else ''}" for at in range(targets) if y]
    header = [*fields, *names] if fields else None
    blocks = _sliced(columns, x.shape[0], step)
    return Grid(title, header, inputs + targets, blocks, targets=dict(enumerate(names, inputs)))


def parquet_grid(path: Path) -> Grid:
    """As the DataFrame that was saved: with its categories, and without its index."""
    from pyarrow import float64, types
    from pyarrow.parquet import ParquetFile

    with reading(path, "Parquet"), ParquetFile(path) as file:
        schema = file.schema_arrow
        saved = schema.pandas_metadata or {}
        index = [name for name in schema.names if name in saved.get("index_columns", ())]
        kinds = {column["field_name"]: column["pandas_type"] for column in saved.get("columns", ())}
        dated = [name for name in index if types.is_timestamp(schema.field(name).type)]
        dates = file.read(dated[:1], use_threads=False).column(0).to_numpy() if dated else None
    names = [name for name in schema.names if name not in index]

    def cells(column: Any) -> Cells:
        if types.is_decimal(column.type):
            column = column.cast(float64())
        if types.is_primitive(column.type) and not types.is_boolean(column.type):
            return _array_cells(column.to_numpy(zero_copy_only=False))
        return list(map(spell, column.to_pylist()))

    def blocks(needs: Needs | None) -> Iterator[Block]:
        start, step = 0, max(4, BLOCK_CELLS // max(1, len(names)))
        with reading(path, "Parquet"), ParquetFile(path, buffer_size=1 << 16) as file:
            for batch in file.iter_batches(step, use_threads=False):
                columns = list(map(cells, batch.drop_columns(index).columns))
                yield Block(columns, range(start, start := start + len(batch)))

    categorical = frozenset(at for at, name in enumerate(names) if kinds.get(name) == "categorical")
    notes = [f"Dropped {listing(index)} (the index)."] if index else []
    return Grid(
        path.name, names, len(names), blocks, categorical=categorical, dates=dates, notes=notes
    )


def _sliced(
    columns: Callable[[slice], list[Cells]], rows: int, step: int
) -> Callable[[Needs | None], Iterator[Block]]:
    parts = [range(start, min(rows, start + step)) for start in range(0, rows, step)]
    return lambda needs: (Block(columns(slice(part.start, part.stop)), part) for part in parts)


def _series_cells(series: Any) -> Cells:
    if series.dtype.kind in "iuf":
        return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
    if series.dtype.kind == "c":
        raise DataError(f"column {series.name!r} holds complex numbers. Split it into two.")
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return ["" if missing else spell(value) for value, missing in cells]


def _array_cells(column: Array) -> Cells:
    if column.dtype.kind in "biuf":
        return column.astype(np.float64, copy=False)
    if column.dtype.kind == "m":
        column = column.astype("m8[us]")  # which become Python's own durations
    if column.dtype.kind == "M":
        return [str(text) for text in np.datetime_as_string(column)]
    return [spell(value) for value in column.tolist()]
