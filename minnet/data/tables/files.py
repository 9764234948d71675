"""Telling a file's format from its first bytes."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from minnet.advice import advice, joined, phrase
from minnet.data.foreign import reading
from minnet.data.tables import variables
from minnet.data.tables.cells import clean, is_missing, is_value, spell
from minnet.data.tables.dialect import text_lines
from minnet.data.tables.grid import Grid
from minnet.data.tables.heading import find_table
from minnet.data.tables.labels import as_variable
from minnet.data.tables.matrices import Matrices, choose_matrices, matrix_grid
from minnet.data.tables.options import Hints, Options, refusal
from minnet.data.tables.sheets import sheet_lines
from minnet.errors import DataError
from minnet.notices import announce

_SIGNATURES = {
    "xls": rb"\xd0\xcf\x11\xe0",
    "parquet": rb"PAR1.*\0",
    "npy": rb"\x93NUMPY",
    "hdf5": rb"(.{512})?\x89HDF",
    "mat": rb".{124}(\0.|.\0)(IM|MI)",
}
_WORKBOOKS = {"ods": "content.xml", "xls": "xl/workbook.bin", "xlsx": "[Content_Types].xml"}
_ARRAY_READERS = {
    "npy": variables.npy_variables,
    "npz": variables.npz_variables,
    "mat": variables.mat_variables,
    "hdf5": variables.hdf5_variables,
}


def open_file(path: Path, options: Options, hints: Hints) -> Grid | Matrices:
    kind = _format(path)
    if kind == "text":
        return find_table(text_lines(path, options, hints), options, hints)
    if kind in ("xlsx", "xls", "ods"):
        lines = sheet_lines(path, options.sheet, kind, not hints.as_written)
        return find_table(lines, options, hints)
    if kind == "parquet":
        from minnet.data.tables.arrow import parquet_grid

        return parquet_grid(path)
    y = None
    if options.labels is not None:
        labels = _open_labels(options, hints, options.decimal)
        y = labels.x if isinstance(labels, Matrices) else as_variable(labels, options)
    matrices = choose_matrices(path, _ARRAY_READERS[kind](path), y, options, hints)
    is_table = len(matrices.x.shape) == 2
    has_last_column = kind.startswith("np") and is_table
    if matrices.y is None and options.target is None and not (has_last_column or hints.widths):
        cures = {"target": -1, "transpose": True} if is_table else {}
        problem = f"{path.name} holds {matrices.x} and no labels. For none, pass "
        problem += advice("target", False) + "; otherwise say where they are, with"
        raise refusal(problem, labels=..., **cures)
    return matrices


def text_rows(path: Path, **options: Any) -> list[list[str]]:
    """Every cell of a small table as text, with its header but without titles or notes."""
    grid = open_file(path, Options(target=False, header=False, **options), Hints())
    if not isinstance(grid, Grid):
        raise DataError(f"{path.name} holds arrays, not a table of text")
    if grid.notes:
        announce(joined(" ", [f"{path.name}:", *grid.notes]))
    rows = [[clean(spell(cell)) for cell in row] for row in grid.rows()]
    return [grid.header, *rows] if grid.header else rows


def _open_labels(options: Options, hints: Hints, decimal: str | None) -> Grid | Matrices:
    header = options.header if isinstance(options.header, bool) else None
    own = Options(False, header=header, decimal=decimal, encoding=options.encoding, transpose=False)
    path, hints = Path(str(options.labels)), Hints(words=hints.words)
    labels = open_file(path, own, hints)
    if isinstance(labels, Grid) and labels.separator == " " and not labels.header:
        cells = next(labels.rows())
        if not all(is_value(cell) or is_missing(cell) for cell in cells):  # as in "big cat"
            return open_file(path, replace(own, separator="\t"), hints)
    return labels


def labels_grid(inputs: Grid, options: Options, hints: Hints) -> Grid:
    labels = _open_labels(options, hints, "," if inputs.separator == ";" else options.decimal)
    if isinstance(labels, Grid):
        return labels
    y = labels.x.transposed() if labels.x.shape[0] == 1 else labels.x
    return matrix_grid(Path(str(options.labels)), Matrices(y, None, []))


def _format(path: Path) -> str:
    try:
        if path.is_dir():
            cure = phrase(" For images, use read_images.", "")
            raise DataError(f"{path} is a folder, not a table." + cure)
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is a pipe or device. Save the table to a file first.")
        with open(path, "rb") as file:
            start = file.read(520)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    if not start:
        raise DataError(f"{path.name} is empty")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return kind
    if start.startswith(b"PK\x03\x04"):
        with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        for kind, member in _WORKBOOKS.items():
            if member in members:
                return kind
        return "npz" if all(name.endswith(".npy") for name in members) else "text"
    return "mat" if path.suffix.lower() == ".mat" and b"\0" in start else "text"
