"""Opening a table of any format, with its labels if another file holds them."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minnet.advice import advice, joined, phrase
from minnet.data.arrays import is_pandas
from minnet.data.decoding import reading
from minnet.data.tables import variables
from minnet.data.tables.cells import clean, is_missing, is_value, plain_numbers, spell
from minnet.data.tables.dialect import text_lines
from minnet.data.tables.frames import array_grid, frame_grid, parquet_grid
from minnet.data.tables.grid import Block, Cells, Grid, Needs, texts_of
from minnet.data.tables.heading import find_table
from minnet.data.tables.matrices import Matrices, choose_matrices
from minnet.data.tables.options import Key, Options, Request, refusal
from minnet.data.tables.sheets import sheet_lines
from minnet.data.tables.variables import Variable
from minnet.errors import DataError
from minnet.notices import announce, counted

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
    return _with_labels(found, labels, request)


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
    y = _as_variable(y, options) if isinstance(y, Grid) else y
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


# Targets in a file of their own, paired with the inputs row by row


def _with_labels(grid: Grid, labels: Grid, request: Request) -> Grid:
    """The columns of `grid`, then the targets. A column that both have, such as an id, is a key."""
    keys = {}  # from a position in `labels` to one in `grid`
    if labels.header and grid.header and labels.width > 1:
        named = [(at, grid.find(name)) for at, name in enumerate(labels.names)]
        keys = {at: theirs for at, theirs in named if theirs is not None}
    learnt = request.wanted.target_names if request.wanted else ()
    known = learnt if labels.header and None not in map(labels.find, learnt) else ()
    chosen = _targets(labels, request.options.target or known, keys)
    keys = {at: theirs for at, theirs in keys.items() if at not in chosen}

    def blocks(needs: Needs | None) -> Iterator[Block]:
        if needs is not None:
            needs = {at: needs[at] for at in needs if at < grid.width}
            needs |= dict.fromkeys(keys.values(), "")
        rows, parts, paired = labels.rows(), grid.blocks(needs), 0
        for block in parts:
            part = list(itertools.islice(rows, len(block.lines)))
            if len(part) < len(block.lines):
                inputs = paired + sum(len(rest.lines) for rest in [block, *parts])
                raise _unequal(grid, inputs, labels, paired + len(part))
            columns: list[Cells] = [
                cells if isinstance(cells[0], str) else np.array(cells)
                for cells in zip(*part, strict=True)
            ]
            for at, theirs in keys.items():
                _check_key(grid, theirs, block, labels, columns[at])
            paired += len(part)
            yield Block([*block.columns, *(columns[at] for at in chosen)], block.lines)
        if left := sum(1 for _ in rows):
            raise _unequal(grid, paired, labels, paired + left)

    names = [labels.names[at] for at in chosen]
    both = replace(grid, width=grid.width + len(chosen), blocks=blocks, view=None)
    both.header = grid.header and grid.header + names
    both.targets = dict(enumerate(names, grid.width))
    both.categorical |= {grid.width + chosen.index(at) for at in labels.categorical & {*chosen}}
    both.notes += [f"The targets are from {labels.title}.", *labels.notes]
    return both


def _as_variable(labels: Grid, options: Options) -> Variable:
    """The targets as one array, for inputs that are an array too."""
    chosen = _targets(labels, options.target or (), {})
    cells = np.array([[spell(row[at]) for at in chosen] for row in labels.rows()])
    numbers = plain_numbers(cells.ravel().tolist(), options.decimal or ".")
    return Variable.of(labels.title, cells if numbers is None else numbers.reshape(cells.shape))


def _targets(labels: Grid, given: tuple[Key, ...], keys: dict[int, int]) -> list[int]:
    """Those given, or all but the keys and the unnamed row numbers that pandas and R add."""
    named = [at for at in range(labels.width) if labels.given_name(at) or not labels.header]
    found = labels.positions(given, "target") or sorted({*named} - {*keys})
    if not found:
        raise refusal(f"{labels.title} has no column of its own. Name one with", target=...)
    return found


def _check_key(grid: Grid, position: int, block: Block, labels: Grid, cells: Cells) -> None:
    pairs = zip(block.lines, texts_of(block.columns[position]), texts_of(cells), strict=True)
    for line, ours, theirs in pairs:
        if ours != theirs:
            raise DataError(
                f"{grid.place(line, position)} is {ours!r}, but {labels.title} has {theirs!r} "
                "there. Rows are paired in their order, so sort both files alike."
            )


def _unequal(grid: Grid, inputs: int, labels: Grid, targets: int) -> DataError:
    problem = f"{grid.title} has {counted(inputs, 'row')}, but {labels.title} has {targets:,}."
    if abs(inputs - targets) == 1 and bool(grid.header) != bool(labels.header):
        return refusal(f"{problem} If only one seemed to have a header, pass", header=...)
    return DataError(f"{problem} Give one target for each row, and NA where it is not known.")
