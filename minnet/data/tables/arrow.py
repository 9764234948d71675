"""What PyArrow reads: the bulk of a long text table, and Parquet files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from minnet.data.foreign import reading
from minnet.data.tables.cells import MISSING_NUMBERS, MISSING_WORDS
from minnet.data.tables.frames import array_cells
from minnet.data.tables.grid import BLOCK_CELLS, Block, Cells, Coded, Grid, Needs
from minnet.notices import listing

_TEXT = pa.dictionary(pa.int32(), pa.string())  # each different cell is decoded once


def parse(text: str, separator: str, width: int, length: int, needs: Needs) -> list[Cells] | None:
    """The needed columns of rows of `length` cells, which are empty after the first `width`.

    None if some row is otherwise, or a column of numbers holds anything else.
    """
    mark = next(iter(Counter(filter(None, needs.values())).most_common(1)), ".")[0]
    types = {str(at): pa.float64() if needs[at] == mark else _TEXT for at in needs}
    types |= {str(at): pa.null() for at in range(width, length)}
    data, names = text.encode(), list(map(str, range(length)))
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pa.csv.ParseOptions(delimiter=separator),
            pa.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=list(MISSING_WORDS | MISSING_NUMBERS),
                decimal_point=mark,
            ),
            pa.system_memory_pool(),  # Arrow's own pool keeps what it has freed
        )
    except ValueError:
        return None
    batches = table.combine_chunks().to_batches()
    return _columns(batches[0], list(needs), width) if batches else None


def _columns(batch: Any, positions: Sequence[int], width: int) -> list[Cells]:
    """The batch's first columns, placed at `positions`. `to_numpy` would import pandas."""
    floats = [at for at, kind in enumerate(batch.schema.types) if kind == pa.float64()]
    numbers = batch.select(floats).to_tensor(null_to_nan=True, row_major=False) if floats else ()
    found = dict(zip(floats, np.asarray(numbers).T, strict=True))
    columns: list[Cells] = [()] * width
    for at, position in enumerate(positions):
        columns[position] = found[at] if at in found else _cells(batch[at])
    return columns


def _cells(column: Any) -> Cells:
    if column.type == _TEXT and not column.null_count:
        return Coded(column.dictionary.to_pylist(), np.from_dlpack(column.indices))
    if pa.types.is_decimal(column.type):
        return _cells(column.cast(pa.float64()))
    if pa.types.is_primitive(column.type) and column.type != pa.bool_():
        return array_cells(column.to_numpy(zero_copy_only=False))
    return array_cells(np.fromiter(column.to_pylist(), object))


def parquet_grid(path: Path) -> Grid:
    """As the DataFrame that was saved: with its categories, and without its index."""
    from pyarrow.parquet import ParquetFile

    with reading(path, "Parquet"), ParquetFile(path) as file:
        schema = file.schema_arrow
        saved = schema.pandas_metadata or {}
        index = [name for name in schema.names if name in saved.get("index_columns", ())]
        kinds = {column["field_name"]: column["pandas_type"] for column in saved.get("columns", ())}
    names = [name for name in schema.names if name not in index]

    def blocks(needs: Needs | None) -> Iterator[Block]:
        start, step = 0, max(4, BLOCK_CELLS // max(1, len(names)))
        with reading(path, "Parquet"), ParquetFile(path, buffer_size=1 << 16) as file:
            for batch in file.iter_batches(step, use_threads=False):
                columns = _columns(batch.drop_columns(index), range(len(names)), len(names))
                yield Block(columns, range(start, start := start + len(batch)))

    categorical = frozenset(at for at, name in enumerate(names) if kinds.get(name) == "categorical")
    notes = [f"Dropped {listing(index)} (the index)."] if index else []
    return Grid(path.name, names, len(names), blocks, categorical=categorical, notes=notes)
