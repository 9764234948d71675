"""A table as a Dataset, and the steps from a file or DataFrame to one."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from minnet import older
from minnet.advice import advice, joined, phrase
from minnet.data.arrays import ArrayDataset, check_axes, input_rows, is_pandas, target_rows
from minnet.data.dataset import Array, Label, Task
from minnet.data.layout import Column, Layout
from minnet.data.rows import Rows
from minnet.data.tables.cells import clean
from minnet.data.tables.choice import Wanted, choose_as_recorded, choose_columns, choose_like
from minnet.data.tables.contents import Contents
from minnet.data.tables.files import labels_grid, open_file
from minnet.data.tables.frames import array_grid, frame_grid
from minnet.data.tables.grid import Coded, Grid
from minnet.data.tables.labels import with_labels
from minnet.data.tables.matrices import Matrices, matrix_grid
from minnet.data.tables.options import Hints, Options
from minnet.data.targets import Coding, choose_coding
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import announce, counted, listing, warn

READER_BYTES = 80 << 20  # two parsers, and a few blocks of cells
_CHANGED = "{} has changed since it was read. Read it again."


@dataclass(frozen=True)
class Request:
    """All that is needed to read a table, or to read it again."""

    origin: Any  # a Path, a DataFrame or an array
    options: Options
    wanted: Wanted | None = None
    task: Task | None = None
    y: Rows | None = None  # targets given beside the table
    recorded: Wanted | None = None  # what a stored run made of this same table
    former: Mapping[int, Column] | None = None  # the notations that an older pickle relies on


class Table(ArrayDataset):
    """`input_names` and `target_names` say what each value of a sample is."""

    lines: Sequence[Sequence[int]] = ()  # each sample's number in the file, block by block
    date_steps: Array | None = None  # see `Clock`
    group_keys: Array | None = None
    identifier_columns: Sequence[int] = ()
    new_categories: Set[str] = frozenset()  # the columns with a category that the model lacks

    def __init__(self, request: Request, contents: Contents) -> None:
        grid = contents.grid
        self.request, self.layout = request, contents.layout
        self.stamp = _stamp(request.origin)
        self.column_names = grid.names
        self.stored_labels = contents.labels
        self.input_names = tuple(name for c in self.layout.columns for name in c.input_names)
        one_hot = [bool(c.categories) for c in self.layout.columns for _ in c.categories or "1"]
        self.indicators = tuple(np.flatnonzero(one_hot).tolist())
        if contents.targets:
            names = grid.target_names or [reader.column.name for reader in contents.targets]
            self.target_names = tuple(names)
        self.incomplete = bool(contents.gaps.any() or request.wanted)  # a new category is a gap
        self.new_categories = contents.new_categories
        self.lines = contents.lines
        self.date_steps = contents.clock.finish() if contents.clock else None
        self.identifier_columns = sorted(contents.roles.identifiers)
        if (together := contents.roles.together) is not None:
            self.group_keys = _group_keys(self._cells(grid, together), len(contents.x))
        super().__init__(contents.x, contents.y if request.y is None else request.y, request.task)

    def groups(self) -> Array | None:
        return self.group_keys

    def time_order(self) -> Array | None:
        if self.date_steps is None:
            return None
        ranks: Array = np.cumsum(self.date_steps, dtype=np.int32)
        return ranks - int(ranks.min())

    def row_numbers(self) -> Array:
        return self._lines() + (not self._has_lines())  # arrays count their rows from 0

    def _has_lines(self) -> bool:
        return "header" in dict(self.layout.options)

    def identifiers(self) -> dict[str, Sequence[str]]:
        """They are read from the file again, so that training does not hold them."""
        if not self.identifier_columns:
            return {}
        self._require_unchanged()
        grid = open_table(self.request)
        assert isinstance(grid, Grid)
        return {grid.names[at]: list(self._cells(grid, at)) for at in self.identifier_columns}

    def _lines(self) -> Array:
        return np.fromiter(chain(*self.lines or [range(len(self))]), np.int64)

    def _cells(self, grid: Grid, position: int) -> Iterator[str]:
        """Each sample's cell in a column, as it is written."""
        lines = self._lines()
        for block in grid.blocks({position: ""}):
            cells, numbers = Coded.of(block.columns[position]), np.asarray(block.lines)
            kept = lines[np.searchsorted(lines, numbers).clip(max=len(lines) - 1)] == numbers
            yield from (str(clean(cells.texts[code])) for code in cells.codes[kept].tolist())

    def as_recorded(self, details: Mapping[str, Any], classes: Any) -> ArrayDataset:
        """This table as a stored run read it, given that run's `details` and `classes`."""
        if "table" not in details or self.request.wanted:
            return self
        layout, words = Layout.from_json(details["table"]), words_of(classes)
        ours = (self.layout.columns, self.layout.target_units, words_of(self.classes))
        as_written = self._has_lines() and not layout.options  # see `_hints`
        if ours == (layout.columns, layout.target_units, words) and not as_written:
            return self
        return self.read_again(replace(self.request, recorded=Wanted(layout, (), words)))

    def _find_missing(self) -> bool:
        return self.incomplete

    def _choose_coding(self, y: Rows, task: Task | None) -> Coding:
        if self.request.y is not None:
            return super()._choose_coding(y, task)
        names = self.stored_labels
        if names and task == "regression" and not all(isinstance(name, bool) for name in names):
            raise DataError(
                f"the target {listing(self.target_names or ())} holds categories "
                f"({listing(names)}), but regression needs numbers"
            )
        coding = choose_coding(y, task or ("classification" if names else None), images=False)
        if y.shape[1] > 1:
            return coding
        if coding.classes is None:
            return replace(coding, form="flat")
        # The coding matches stored values, so it lists them in the order of their labels.
        labels = {value: _label(float(value), names) for value in coding.classes}
        return Coding(sorted(labels, key=labels.__getitem__), ())

    def _code_targets(self, task: Task | None) -> None:
        super()._code_targets(task)
        if self.request.y is None and self.classes and self.target_form == "plain":
            labels = [_label(float(value), self.stored_labels) for value in self.classes]
            fractional = any(isinstance(label, float) for label in labels)
            self.classes = [float(label) for label in labels] if fractional else labels
            self.coding = Coding(self.classes, ())

    def details(self) -> dict[str, Any]:
        return {"table": self.layout.to_json()}

    def outside(self, window: Size | None = None) -> dict[str, int]:
        """What the reader has freed may stay resident, so it is allowed for too."""
        columns, file_size = len(self.column_names), self.stamp[0] if self.stamp else 0
        reader = min(READER_BYTES, 32 * file_size) + 800 * columns  # a few cells of each, as text
        held = [self.group_keys, self.date_steps, *self.lines]
        rows = {"row numbers": sum(sys.getsizeof(part) for part in held if part is not None)}
        return super().outside() | rows | {"column names": 400 * columns, "table reader": reader}

    def _require_unchanged(self) -> None:
        if _stamp(self.request.origin) != self.stamp:
            raise DataError(_CHANGED.format(self.request.origin))

    def read_again(self, request: Request) -> ArrayDataset:
        self._require_unchanged()
        table = read(request, summary=False)
        table.name = getattr(self, "name", "")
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
        return _reopen, (replace(self.request, task=task), self.fingerprint())


def _reopen(request: Request, fingerprint: str) -> ArrayDataset:
    if "former" not in vars(request):  # an earlier version pickled it
        request = older.table_request(request, fingerprint)
    table = read(request, summary=False, warnings=False)
    if table.fingerprint() != fingerprint:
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


def words_of(classes: Any) -> tuple[str, ...]:
    return tuple(label for label in classes or () if isinstance(label, str))


def _group_keys(cells: Iterator[str], rows: int) -> Array:
    """A number for each different cell. A row whose cell is empty is a group of its own."""
    first: dict[str | int, int] = {}
    keys = (first.setdefault(cell or row, len(first)) for row, cell in enumerate(cells))
    return np.fromiter(keys, np.int32, rows)


def _label(value: float, names: list[Label] | None) -> Label:
    if names is not None:
        return names[int(value)]
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def read(request: Request, summary: bool = True, warnings: bool = True) -> ArrayDataset:
    """For a model, the summary is only what had to be guessed about the file."""
    options, wanted = request.options, request.wanted
    grid = open_table(request)
    if isinstance(grid, Matrices):
        return _images(request, grid)
    if wanted:
        choice = choose_like(grid, options, wanted)
    elif request.recorded:
        choice = choose_as_recorded(grid, options, request.recorded)
    else:
        choice = choose_columns(grid, options)
    choice = replace(choice, expected={**(request.former or {}), **choice.expected})
    contents = Contents(grid, choice, options, wanted)
    table = Table(request, contents)
    if summary and not wanted:
        announce(_summary(table, contents))
    elif summary and grid.notes:
        announce(joined(" ", [f"{grid.title}:", *grid.notes]))
    if warnings:
        if choice.note:
            announce(f"{grid.title}: " + choice.note)
        for text in filter(None, [choice.warning, *contents.warnings]):
            warn(f"{grid.title}: " + text)
    return table


def _hints(request: Request) -> Hints:
    options, wanted = request.options, request.wanted or request.recorded
    as_written = request.former is not None
    if wanted is None:
        keys = map(str, (*(options.target or ()), *options.drop, *options.categorical))
        named = tuple(key for key in keys if not key.lstrip("-").isdecimal())
        return Hints(frozenset(named), words=named, as_written=as_written)
    layout = wanted.layout
    names = [column.name for column in layout.columns] if layout.named else []
    widths = {layout.count, layout.count - len(layout.targets), len(layout.inputs)}
    cells = (word for column in layout.columns for word in (column.unit, *column.categories))
    words = (*wanted.target_names, *wanted.classes, *names, *filter(None, cells))
    as_written |= not (request.wanted or layout.options)  # an older run records no options
    words, trained = words + layout.target_units, dict(layout.options)
    return Hints(frozenset(names), frozenset(widths), words, trained, as_written)


def open_table(request: Request) -> Grid | Matrices:
    """The cells of the table, with those of its labels. Only images stay `Matrices`."""
    origin, options, wanted = request.origin, request.options, request.wanted
    unnamed = wanted and not wanted.layout.named and options.header is None
    if wanted and unnamed and all(column.kind == "category" for column in wanted.layout.columns):
        options = replace(options, header=False)  # a few rows of words look like a header
    hints = _hints(request)
    if isinstance(origin, Path):
        grid = open_file(origin, options, hints)
    else:
        grid = frame_grid(origin) if is_pandas(origin, "DataFrame") else array_grid(origin, "x")
    if isinstance(grid, Matrices):
        return grid if len(grid.x.shape) > 2 else matrix_grid(origin, grid)
    if options.labels is None:
        return grid
    labels = labels_grid(grid, request.options, hints)
    return with_labels(grid, labels, options, wanted.target_names if wanted else ())


def _images(request: Request, matrices: Matrices) -> ArrayDataset:
    """A file whose inputs have more than two axes holds images."""
    options = request.options
    columns = options.drop or options.categorical or (options.target and not matrices.y)
    if columns or options.missing:
        raise DataError(f"{matrices.x} holds images, which have no columns to choose among")
    y = None
    if matrices.y is not None:
        labels = matrices.y.whole()
        y = target_rows(labels[:, 0] if labels.shape[1:] == (1,) else labels)
    images = ArrayDataset(input_rows(matrices.x.whole(), owned=True), y, request.task)
    check_axes(images.input_shape)
    task = "; " + images.coding.describe_guess() if images.coding else ""
    found = f"{request.origin.name}: {counted(len(images), 'image')}" + task + "."
    announce(joined(" ", [found, *matrices.notes]))
    return images


def _summary(table: Table, contents: Contents) -> str:
    grid, columns = contents.grid, table.layout.columns
    names = [column.name for column in columns]
    shown = listing(names) if len(names) <= 3 else f"{names[0]!r} ... {names[-1]!r}"
    rows, inputs = counted(len(table), "row"), counted(len(columns), "input")
    line = f"{grid.title}: {rows}; {inputs} ({shown})"
    if table.coding is not None and table.request.y is None:
        guessed = table.request.task is None and table.stored_labels is None
        task = table.coding.describe_guess() if guessed else table.coding.describe()
        line += f"; target {listing(table.target_names or (), 4)}: " + task
    options = joined(phrase(", ", " "), (advice(*option) for option in table.layout.options))
    notes = joined(" ", grid.notes + contents.notes)
    return joined("\n", filter(None, [line + ".", options and "Read with " + options, notes]))
