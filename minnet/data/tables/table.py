"""A table as a Dataset."""

import sys
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from minnet import older
from minnet.advice import advice, joined, phrase
from minnet.data.arrays import ArrayDataset, check_axes, input_rows, target_rows
from minnet.data.dataset import Array, Task
from minnet.data.rows import Rows
from minnet.data.tables.choice import goes_one_way
from minnet.data.tables.contents import Contents
from minnet.data.tables.files import open_table
from minnet.data.tables.grid import Grid, texts_of
from minnet.data.tables.matrices import Matrices
from minnet.data.tables.options import Request
from minnet.data.targets import Coding, choose_coding
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import announce, counted, listing, warn

READER_BYTES = 80 << 20  # two parsers, and a few blocks of cells
_CHANGED = "{} has changed since it was read. Read it again."
_reopen = older.pickled_table  # the name by which older pickles ask for their table


class Table(ArrayDataset):
    """`input_names` and `target_names` say what each value of a sample is."""

    lines: Sequence[Sequence[int]] = ()  # each sample's number in the file, block by block
    from_zero = True  # as an array counts its rows, but not a text or a sheet
    clock: int | None = None  # the column of `stored` with dates that seem to be in order
    keys: int | None = None  # and that with each row's group
    index_dates: Array | None = None  # for each sample, where the table's index holds dates
    identifier_columns: Sequence[int] = ()
    new_categories: Set[str] = frozenset()  # the columns with a category that the model lacks

    def __init__(self, grid: Grid, request: Request) -> None:
        contents = Contents(grid, request)
        self.request, self.stamp, self.column_names = request, _stamp(request.origin), grid.names
        self.layout, self.lines = contents.layout, contents.lines
        self.stored_labels, self.from_zero = contents.labels, "header" not in grid.options
        self.input_names = tuple(name for c in self.layout.columns for name in c.input_names)
        one_hot = [bool(c.categories) for c in self.layout.columns for _ in c.categories or "1"]
        self.indicators = tuple(np.flatnonzero(one_hot).tolist())
        targets = tuple(grid.targets.get(at, grid.names[at]) for at in self.layout.targets)
        self.target_names = targets or None
        self.incomplete = bool(contents.gaps.any() or request.wanted)  # a new category is a gap
        self.new_categories = contents.new_categories
        self.stored, self.clock, self.keys = contents.stored, contents.clock, contents.keys
        self.index_dates = None if grid.dates is None else grid.dates[self._lines()]
        self.identifier_columns = sorted(contents.identifiers)
        super().__init__(contents.x, contents.y if request.y is None else request.y, request.task)

    def _find_missing(self) -> bool:
        return self.incomplete

    def _choose_coding(self, y: Rows, task: Task | None) -> Coding:
        names = self.stored_labels
        if self.request.y is not None or y.shape[1] > 1:
            return super()._choose_coding(y, task)
        if names and task == "regression" and names != [False, True]:
            raise DataError(
                f"the target {listing(self.target_names or ())} holds categories "
                f"({listing(names)}), but regression needs numbers"
            )
        coding = choose_coding(y, task or ("classification" if names else None), images=False)
        if coding.classes is None:
            return replace(coding, form="flat")
        values = list(map(float, coding.classes))
        whole = all(value.is_integer() and abs(value) < 2**53 for value in values)
        labels = [names[int(v)] if names else int(v) if whole else v for v in values]
        stored = dict(zip(labels, values, strict=True))
        return Coding(sorted(stored), (), stored=[stored[label] for label in sorted(stored)])

    def groups(self) -> Array | None:
        if self.keys is None:
            return None
        keys = self._column(self.keys)
        alone = -1 - np.arange(len(keys))  # a row whose cell is empty is a group of its own
        return np.where(np.isnan(keys), alone, keys).astype(np.int32)

    def time_order(self) -> Array | None:
        """If most rows have a date, and those go one way. One without goes with the row before."""
        if self.clock is not None:
            dates = self._column(self.clock)
        elif self.index_dates is not None:
            dates = (self.index_dates - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        else:
            return None
        known = ~np.isnan(dates)
        dates = dates[known]
        if 2 * len(dates) < len(self) or dates[0] == dates[-1] or not goes_one_way(dates):
            return None
        ranks = np.unique(dates, return_inverse=True)[1].astype(np.int32)
        return np.asarray(ranks.take(np.cumsum(known) - 1, mode="clip"))

    def _column(self, index: int) -> Array:
        return np.concatenate([piece[:, index].copy() for piece in self.stored.pieces()])

    def row_numbers(self) -> Array:
        return self._lines() + self.from_zero

    def identifiers(self) -> dict[str, Sequence[str]]:
        """They are read from the file again, so that training does not hold them."""
        if not self.identifier_columns:
            return {}
        self._require_unchanged()
        grid, lines = open_table(self.request), self._lines()
        assert isinstance(grid, Grid)
        found: dict[int, list[str]] = {at: [] for at in self.identifier_columns}
        for columns, numbers in grid.blocks(dict.fromkeys(found, "")):
            are_samples = lines.take(np.searchsorted(lines, numbers), mode="clip") == numbers
            for at, cells in found.items():
                cells += map(str, compress(texts_of(columns[at]), are_samples))
        return {grid.names[at]: cells for at, cells in found.items()}

    def _lines(self) -> Array:
        return np.fromiter(chain(*self.lines or [range(len(self))]), np.int64)

    def details(self) -> dict[str, Any]:
        return {"table": self.layout.to_json()}

    def outside(self, window: Size | None = None) -> dict[str, int]:
        """What the reader has freed may stay resident, so it is allowed for too."""
        columns, file_size = len(self.column_names), self.stamp[0] if self.stamp else 0
        reader = min(READER_BYTES, 32 * file_size) + 800 * columns  # a few cells of each, as text
        rows = {"row numbers": sum(map(sys.getsizeof, self.lines))}
        return super().outside() | rows | {"column names": 400 * columns, "table reader": reader}

    @property
    def is_unchanged(self) -> bool:
        return _stamp(self.request.origin) == self.stamp

    def _require_unchanged(self) -> None:
        if not self.is_unchanged:
            raise DataError(_CHANGED.format(self.request.origin))

    def read_again(self, **changes: Any) -> ArrayDataset:
        """With these fields of its request changed."""
        self._require_unchanged()
        table = read(replace(self.request, **changes), summary=False)
        table.name = self.name
        return table

    def __deepcopy__(self, memo: object = None) -> "Table":
        """Its rows never change, so copies share them."""
        other = Table.__new__(Table)
        vars(other).update(vars(self))
        return other

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A table that came from a file pickles as the request to read it."""
        if self.stamp is None:
            return super().__reduce_ex__(protocol)
        task = None if self.y is None else self.task
        return unpickled, (replace(self.request, task=task), self.fingerprint())


def unpickled(request: Request, fingerprint: str) -> Table:
    grid = open_table(request)
    if not isinstance(grid, Grid) or (table := Table(grid, request)).fingerprint() != fingerprint:
        raise DataError(_CHANGED.format(request.origin))
    return table


def _stamp(origin: Any) -> list[int] | None:
    """Something that changes when the file does."""
    if not isinstance(origin, Path):
        return None
    try:
        status = origin.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def read(request: Request, summary: bool = True) -> ArrayDataset:
    """For a model, the summary is only what had to be guessed about the file."""
    if request.wanted and request.wanted.layout.former and not request.former:
        with suppress(DataError):  # a file that 0.2 refused is read as it is today
            return read(replace(request, former=True), summary)
    grid = open_table(request)
    if isinstance(grid, Matrices):
        return _images(request, grid)
    table = Table(grid, request)
    if summary and not request.wanted:
        options = joined(phrase(", ", " "), (advice(*option) for option in table.layout.options))
        lines = [_summary(table, grid), options and "Read with " + options, joined(" ", grid.notes)]
        announce(joined("\n", filter(None, lines)))
    elif summary and grid.notes:
        announce(joined(" ", [f"{grid.title}:", *grid.notes]))
    for text in grid.warnings:
        warn(f"{grid.title}: " + text)
    return table


def _summary(table: Table, grid: Grid) -> str:
    names = [column.name for column in table.layout.columns]
    shown = listing(names) if len(names) <= 3 else f"{names[0]!r} ... {names[-1]!r}"
    line = f"{grid.title}: {counted(len(table), 'row')}; {counted(len(names), 'input')} ({shown})"
    if table.coding is not None and table.request.y is None:
        guessed = table.request.task is None and table.stored_labels is None
        task = table.coding.describe_guess() if guessed else table.coding.describe()
        line += f"; target {listing(table.target_names or (), 4)}: " + task
    return line + "."


def _images(request: Request, matrices: Matrices) -> ArrayDataset:
    """A file whose inputs have more than two axes holds images."""
    options, (x, y, notes) = request.options, matrices
    if options.drop or options.categorical or options.missing or (options.target and not y):
        raise DataError(f"{x} holds images, which have no columns to choose among")
    labels = None
    if y is not None:
        labels = target_rows(y.whole()[:, 0] if y.shape[1:] == (1,) else y.whole())
    images = ArrayDataset(input_rows(x.whole(), owned=True), labels, request.task)
    check_axes(images.input_shape)
    task = "; " + images.coding.describe_guess() if images.coding else ""
    found = f"{request.origin.name}: {counted(len(images), 'image')}" + task + "."
    announce(joined(" ", [found, *notes]))
    return images
