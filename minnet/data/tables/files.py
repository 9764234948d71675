"""Opening a table of any format, with its labels if another file holds them."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from minnet.advice import advice, joined, phrase
from minnet.data.arrays import is_pandas
from minnet.data.decoding import reading
from minnet.data.tables import variables
from minnet.data.tables.cells import clean, is_missing, is_value, spell
from minnet.data.tables.dialect import text_lines
from minnet.data.tables.frames import array_grid, frame_grid, parquet_grid
from minnet.data.tables.grid import Grid
from minnet.data.tables.heading import find_table
from minnet.data.tables.labels import as_variable, with_labels
from minnet.data.tables.matrices import Matrices, choose_matrices
from minnet.data.tables.options import Options, Request, refusal
from minnet.data.tables.sheets import sheet_lines
from minnet.data.tables.variables import Variable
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


def open_table(request: Request) -> Grid | Matrices:
    """The cells of the table, with those of its labels. Only images stay `Matrices`."""
    found = _open(request)
    if isinstance(found, Matrices):
        if len(found.x.shape) > 2:
            return found
        return replace(array_grid(request.origin.name, found.x, found.y), notes=found.notes)
    if request.options.labels is None:
        return found
    semicolons = found.options.get("separator") == ";"
    labels = _open_labels(request, "," if semicolons else request.options.decimal)
    if isinstance(labels, Variable):
        column = labels.transposed() if labels.shape[0] == 1 else labels
        labels = array_grid(Path(request.options.labels).name, column)
    return with_labels(found, labels, request)


def text_rows(path: Path, **options: Any) -> list[list[str]]:
    """Every cell of a small table as text, with its header but without titles or notes."""
    grid = _open(Request(path, Options(target=False, header=False, **options)))
    if not isinstance(grid, Grid):
        raise DataError(f"{path.name} holds arrays, not a table of text")
    if grid.notes:
        announce(joined(" ", [f"{path.name}:", *grid.notes]))
    rows = [[clean(spell(cell)) for cell in row] for row in grid.rows()]
    return [grid.header, *rows] if grid.header else rows


def _open(request: Request) -> Grid | Matrices:
    path, options = request.origin, request.options
    if is_pandas(path, "DataFrame"):
        return frame_grid(path)
    if not isinstance(path, Path):
        return array_grid("x", Variable.of("x", path))
    kind = _format(path)
    if kind not in _ARRAY_READERS:
        if options.transpose:
            cure = f" is for arrays. Save {path.name} with a row for each sample."
            raise DataError(advice("transpose") + cure)
        if kind == "parquet":
            return parquet_grid(path)
        return find_table(text_lines(request) if kind == "text" else sheet_lines(request, kind))
    y = None if options.labels is None else _open_labels(request, options.decimal)
    y = as_variable(y, options) if isinstance(y, Grid) else y
    matrices = choose_matrices(_ARRAY_READERS[kind](path), y, request)
    is_table = len(matrices.x.shape) == 2
    has_last_column = kind.startswith("np") and is_table
    if matrices.y is None and options.target is None and not (has_last_column or request.wanted):
        cures = {"target": -1, "transpose": True} if is_table else {}
        problem = f"{path.name} holds {matrices.x} and no labels. For none, pass "
        problem += advice("target", False) + "; otherwise say where they are, with"
        raise refusal(problem, labels=..., **cures)
    return matrices


def _open_labels(request: Request, decimal: str | None) -> Grid | Variable:
    given = request.options
    header = given.header if isinstance(given.header, bool) else None
    own = Options(False, header=header, decimal=decimal, encoding=given.encoding, transpose=False)
    request = Request(Path(str(given.labels)), own, words=request.known_words)
    labels = _open(request)
    if isinstance(labels, Matrices):
        return labels.x
    # Blanks separate several numbers, but "big cat" is one label.
    at_blanks = labels.options.get("separator") == " " and not labels.header
    if at_blanks and not all(is_value(cell) or is_missing(cell) for cell in next(labels.rows())):
        return find_table(text_lines(replace(request, options=replace(own, separator="\t"))))
    return labels


def _format(path: Path) -> str:
    """Its first bytes say, and not its name."""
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
