"""Reading every row of a grid, and deciding which columns are of use."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import MAX_CLASSES, Array, Label
from minnet.data.layout import Column, Layout
from minnet.data.rows import ArrayRows, Rows
from minnet.data.tables.cells import is_missing, loosely
from minnet.data.tables.choice import Choice, Wanted
from minnet.data.tables.columns import ColumnReader, plain_numbers
from minnet.data.tables.grid import Block, Cells, Grid, check_width
from minnet.data.tables.notation import Detection
from minnet.data.tables.options import MAX_CATEGORIES, USUAL_CATEGORIES, Options, advising, refusal
from minnet.data.tables.roles import Roles, find_clock
from minnet.data.tables.store import SampleRows, Span, Store
from minnet.errors import DataError
from minnet.notices import counted, listing

_SENTINELS = (-99, -200, -999, -9999, -99999)  # often written where a measurement is missing
_TARGET_NAMES = ("label", "labels", "target", "class", "outcome", "diagnosis", "species", "y")


class Contents:
    """A table's inputs and targets as numbers, with what the user should hear about them."""

    def __init__(self, grid: Grid, choice: Choice, options: Options, wanted: Wanted | None) -> None:
        self.grid, self.options, self.wanted = grid, options, wanted
        self.notes: list[str] = []
        self.warnings: list[str] = []
        blocks = grid.blocks(None)
        if (first := next(blocks, None)) is None:
            raise DataError(f"{grid.title} has no rows of data")
        more = next(blocks, None) is not None
        del blocks
        self.roles = Roles(grid, choice, options, wanted, first)
        self.notes += self.roles.notes
        chosen = [at for at in choice.inputs if at not in self.roles.left_out]
        needed = chosen + choice.targets
        columns = Detection(grid, choice.expected, options).columns(needed, first, more)
        empty = {position for position, column in columns.items() if column.kind == "empty"}
        for position in empty.intersection(choice.targets):
            problem = f"{grid.title}: the target, {grid.names[position]!r}, has no values."
            raise refusal(f"{problem} Choose another with", target=...)
        self._note_dropped("empty", [at for at in sorted(empty) if grid.given_name(at)])
        self.inputs = [self._reader(at, columns[at]) for at in chosen if at not in empty]
        if wanted:  # a target must be in the unit that the model learnt
            units = wanted.layout.target_units or repeat("")
            for at, unit in zip(choice.targets, units, strict=False):
                columns[at] = replace(columns[at], unit=unit)
        self.targets = [self._reader(at, columns[at], MAX_CLASSES) for at in choice.targets]
        self._require_inputs(bool(self.inputs))
        self.gaps = np.zeros(len(self.inputs), np.int64)  # missing cells of each input
        self.lowest = np.full(len(self.inputs), np.nan)
        self.new_categories: set[str] = set()  # the columns that have any that a model lacks
        self.lines: list[Sequence[int]] = []  # each sample's number in the file, block by block
        self.clock = find_clock(grid, choice, options, columns, first)
        needs = {self.clock.reader.position: ""} if self.clock else {}
        needs |= {at: _bare_mark(columns[at], first.columns[at]) for at in columns if more}
        rows = grid.blocks(needs) if more else [first]
        del first
        stored, self.y = self._store(rows)
        if options.target is None and not (wanted or grid.targets):
            self._note_other_target()
        self.labels = self._labels(len(stored))
        self.x, self.layout = self._samples(stored)

    def _reader(self, position: int, column: Column, most: int = MAX_CATEGORIES) -> ColumnReader:
        if not (column.literal or self.wanted) and most == MAX_CATEGORIES:
            most = 4 * USUAL_CATEGORIES  # it will be dropped: count just enough to say why
        reader = ColumnReader(self.grid, position, column, self.options, most)
        if not self.wanted:
            reader.ways_out = ("categorical",) if most == MAX_CLASSES else ("categorical", "drop")
        return reader

    def _store(self, blocks: Iterable[Block]) -> tuple[Rows, Rows | None]:
        view = self.grid.view
        as_given = [reader.position for reader in self.inputs if reader.column.kind == "number"]
        if as_given != list(range(self.grid.width)) or self.options.missing:
            view = None
        inputs = Store(len(self.inputs), self.options.cache)
        targets = Store(len(self.targets), self.options.cache)
        positions = [reader.position for reader in self.inputs]
        unlabelled, first_line = 0, 0
        try:
            for block in blocks:
                x, y = _numbers(self.inputs, block), _numbers(self.targets, block)
                lines, lacking = block.lines, np.isnan(y).any(axis=1)
                if self.clock:
                    at = self.clock.reader.position
                    dates = x[:, positions.index(at)] if at in positions else self.clock.read(block)
                    self.clock.add(dates[~lacking])
                if lacking.any():
                    first_line = first_line if unlabelled else lines[int(lacking.argmax())]
                    unlabelled += int(lacking.sum())
                    x, y, lines = x[~lacking], y[~lacking], np.array(lines)[~lacking].tolist()
                self.lines += [_compact(lines)] if lines else []
                self.gaps += np.isnan(x).sum(axis=0)
                self.lowest = np.fmin(self.lowest, np.fmin.reduce(x, initial=np.nan))
                targets.add(y)
                if view is None:
                    inputs.add(x)
                del block  # before the next is made
            if not targets.rows:
                raise DataError(f"{self.grid.title} has no rows with a target")
        except BaseException:
            inputs.discard()
            targets.discard()
            raise
        if unlabelled:
            self.warnings.append(
                f"Left out {counted(unlabelled, 'row')} without a target, the first at "
                f"{self.grid.line_word} {first_line}." + self._on_gap_words(self.targets)
            )
        stored = inputs.finish() if view is None else ArrayRows(view)
        return stored, targets.finish() if self.targets else None

    def _on_gap_words(self, readers: list[ColumnReader]) -> str:
        """NA may be North America."""
        words = sorted({word for reader in readers for word in reader.gap_words})
        if not words or self.wanted:
            return ""
        keys = [self.grid.key(reader.position) for reader in readers if reader.gap_words]
        text = f" {listing(words)} counts as missing; if it is a category, pass"
        return advising(text, categorical=self.options.plus("categorical", *keys))

    def _labels(self, rows: int) -> list[Label] | None:
        """What each stored value of the target stands for, unless it is a number."""
        for reader in self.targets:
            name, count = reader.column.name, len(reader.categories)
            if reader.column.kind == "category" and len(self.targets) > 1:
                raise DataError(
                    f"{self.grid.title}: several targets must all be numbers, but {name!r} is "
                    "text. Train one model for it, and another for the rest."
                )
            guessed = not (reader.column.literal or self.wanted)
            if count > MAX_CLASSES or (guessed and _is_free_text(count, rows)):
                raise refusal(
                    f"{self.grid.title}: the target, {name!r}, has {_how_many(reader)} different "
                    f"values in {rows:,} rows ({listing(reader.categories, 3)}), so they are names "
                    f"rather than classes, of which the limit is {MAX_CLASSES:,}. Pass",
                    target=...,
                    **({} if count > MAX_CLASSES else reader.naming("categorical")),
                )
        if len(self.targets) != 1 or self.targets[0].column.kind not in ("flag", "category"):
            return None
        if self.targets[0].column.kind == "flag":
            return [False, True]
        self._check_spelling(self.targets[0])
        texts = list(self.targets[0].categories)
        return [int(text) for text in texts] if all(map(_is_integer, texts)) else list(texts)

    def _samples(self, stored: Rows) -> tuple[Rows, Layout]:
        spans: list[Span] = []
        kept: dict[int, Column] = {}
        useful = self._useful(len(stored))
        for index in useful:
            reader = self.inputs[index]
            column = reader.column
            if column.kind == "category":
                column = replace(column, categories=self._categories(reader))
                places = {name: place for place, name in enumerate(column.categories)}
                lookup = np.array([*(places.get(name, -1) for name in reader.categories), -1])
                spans.append(Span(index, index + 1, len(places), lookup))
            elif spans and spans[-1].lookup is None and spans[-1].stop == index:
                spans[-1] = Span(spans[-1].start, index + 1, spans[-1].width + 1)
            else:
                spans.append(Span(index, index + 1, 1))
            kept[reader.position] = column
        self._require_inputs(bool(kept))
        targets = tuple(reader.position for reader in self.targets)
        named, missing = self.grid.header is not None, self.options.missing
        units = tuple(r.column.unit if r.column.kind == "number" else "" for r in self.targets)
        units = units if any(units) else ()
        columns = tuple(kept.values())
        identifiers = tuple(self.grid.names[at] for at in sorted(self.roles.identifiers))
        rest = (missing, units, identifiers, tuple(self._options(columns).items()))
        layout = Layout(columns, named, self.grid.width, tuple(kept), targets, *rest)
        check_width(f"{self.grid.title}, with its categories one-hot,", layout.width)
        if not self.wanted:
            self._note_inputs(useful)
        unchanged = spans[0].lookup is None and spans[0].width == stored.shape[1]
        return (stored if unchanged else SampleRows(stored, spans)), layout

    def _options(self, inputs: tuple[Column, ...]) -> dict[str, str | int]:
        """What was given or detected, as the options that would leave nothing to detect."""
        columns, options = [*inputs, *(r.column for r in self.targets)], dict(self.grid.options)
        marks = {column.decimal for column in columns if column.kind == "number"}
        orders = {column.order for column in columns if column.kind == "date"} - {""}
        if len(marks) == 1 and options:
            options["decimal"] = marks.pop()
        if len(orders) == 1:
            options["dates"] = orders.pop()
        if self.roles.together is not None:
            options["keep_together"] = self.grid.key(self.roles.together)
        return options

    def _useful(self, rows: int) -> list[int]:
        """The inputs to keep: not names or free text."""
        useful = []
        for index, reader in enumerate(self.inputs):
            column, count = reader.column, len(reader.categories)
            if self.wanted or column.categories:
                useful.append(index)
            elif column.literal and count > reader.most:
                text = f"{column.name!r} is past the limit of {MAX_CATEGORIES:,} categories. Group"
                raise refusal(f"{self.grid.title}: {text} them, or pass", **reader.naming("drop"))
            elif column.kind == "category" and not count:
                self._note_dropped("empty", [reader.position])
            elif not column.literal and (count > USUAL_CATEGORIES or _is_free_text(count, rows)):
                cure = advice("categorical", *reader.naming("categorical").values()) + " keeps it"
                reason = f"text with {_how_many(reader)} different values; " + cure
                self._note_dropped(reason, [reader.position])
                if count >= min(rows, reader.most) and max(map(len, reader.categories)) <= 60:
                    self.roles.identifiers.add(reader.position)
            else:
                useful.append(index)
        return useful

    def _categories(self, reader: ColumnReader) -> tuple[str, ...]:
        known = reader.column.categories
        if not known:
            self._check_spelling(reader)
            numeric = all(map(_is_integer, reader.categories))
            return tuple(sorted(reader.categories, key=int if numeric else str))
        new = list(reader.categories)[len(known) :]
        if new:
            self.new_categories.add(reader.column.name)
            self.warnings.append(
                f"training never had the category {listing(new)} in column "
                f"{reader.column.name!r}; such cells are treated as missing."
            )
        return known

    def _check_spelling(self, reader: ColumnReader) -> None:
        """Whether "Yes" and "yes" are one thing is for the user to say."""
        spellings = defaultdict(list)
        for name in reader.categories:
            spellings[loosely(name)].append(name)
        alike = [name for names in spellings.values() if len(names) > 1 for name in names]
        if any(len(name) > 1 for name in alike):
            self.warnings.append(
                f"{reader.column.name!r} has values that differ only in case, blanks or a final "
                f"period: {listing(alike)}. They are kept apart; if they are one, spell them alike."
            )

    def _note_inputs(self, useful: list[int]) -> None:
        columns = [self.inputs[index].column for index in useful]
        kinds = {"category": "One-hot", "date": "Days since 1970", "time": "Hours"}
        for kind, title in kinds.items():
            if names := [column.name for column in columns if column.kind == kind]:
                self.notes.append(f"{title}: {listing(names, 5)}.")
        if names := [column.name for column in columns if column.order == "K"]:
            self.notes.append(f"K is a thousand and M a million in {listing(names, 5)}.")
        if units := [f"{column.name} ({column.unit})" for column in columns if column.unit]:
            self.notes.append(f"Every number is taken to be in one unit in {listing(units, 5)}.")
        if gaps := int(self.gaps[useful].sum()):
            names = [self.inputs[index].column.name for index in useful if self.gaps[index]]
            self.notes.append(
                f"The mean fills {counted(gaps, 'missing cell')}, in {listing(names, 5)}."
                + self._on_gap_words([self.inputs[index] for index in useful])
            )
        for value in _SENTINELS:
            times = int((self.lowest[useful] == value).sum())
            if times >= (1 if value <= -999 else 2) and 50 * times > len(useful):
                missing = self.options.plus("missing", value)
                self.notes.append(advising(f"If {value} marks gaps, pass", missing=missing))

    def _note_other_target(self) -> None:
        """The last column was taken, but in many files the labels come first."""
        if any(loosely(reader.column.name) in _TARGET_NAMES for reader in self.targets):
            return
        for name in (reader.column.name for reader in self.inputs):
            if loosely(name) in _TARGET_NAMES and name.lower() != "y":
                self.notes.append(advising(f"To predict {name!r} instead, pass", target=name))

    def _note_dropped(self, reason: str, positions: list[int]) -> None:
        if positions:
            names = listing(self.grid.names[position] for position in positions)
            self.notes.append(f"Dropped {names} (" + reason + ").")

    def _require_inputs(self, any_left: bool) -> None:
        if not any_left:
            read_as = f"it was read as {listing(self.grid.names)}."
            said = [f"{self.grid.title} has no column left to be an input;", read_as, *self.notes]
            raise refusal(joined(" ", [*said, "Check"]), separator=..., target=..., drop=...)


def _numbers(readers: list[ColumnReader], block: Block) -> Array:
    numbers = np.empty((len(block.lines), len(readers)), order="F")
    for index, reader in enumerate(readers):
        numbers[:, index] = reader.read(block)
    for index, row in np.argwhere(np.isinf(numbers).T)[:1]:
        reader = readers[index]
        place = reader.grid.place(block.lines[row], reader.position)
        missing = reader.options.plus("missing", "inf", "-inf")
        raise refusal(f"{place} is infinite. Correct it, or pass", missing=missing)
    return numbers


def _compact(lines: Sequence[int]) -> Sequence[int]:
    unbroken = range(lines[0], lines[-1] + 1)
    return unbroken if len(unbroken) == len(lines) else array("I", lines)


def _bare_mark(column: Column, cells: Cells) -> str:
    """The decimal mark, if these cells hold nothing but bare numbers and gaps."""
    if column.kind not in ("number", "empty") or column.unit or isinstance(cells, np.ndarray):
        return ""
    filled = [cell for cell in cells[:200] if not is_missing(cell)]
    return column.decimal if plain_numbers(filled or ["0"], column.decimal) is not None else ""


def _is_free_text(different: int, rows: int) -> bool:
    return different > max(20, rows / 2) or different == rows >= 8


def _how_many(reader: ColumnReader) -> str:
    count = len(reader.categories)
    return f"over {reader.most:,}" if count > reader.most else f"{count:,}"


def _is_integer(text: str) -> bool:
    return len(text) < 19 and text.removeprefix("-").isdecimal() and str(int(text)) == text
