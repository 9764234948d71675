"""Reading every row of a grid, and deciding which columns are of use."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice, repeat

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import MAX_CLASSES, Array, Label
from minnet.data.layout import Column, Layout
from minnet.data.rows import ArrayRows, Rows
from minnet.data.tables.cells import loosely
from minnet.data.tables.choice import (
    choose_columns,
    choose_like,
    find_clock,
    find_groups,
    find_identifiers,
)
from minnet.data.tables.columns import MAX_CATEGORIES, USUAL_CATEGORIES, ColumnReader
from minnet.data.tables.grid import Block, Grid, check_width
from minnet.data.tables.notation import Detection
from minnet.data.tables.options import Request, advising, refusal
from minnet.data.tables.store import SampleRows, Span, Store
from minnet.errors import DataError
from minnet.notices import counted, listing

_SENTINELS = (-99, -200, -999, -9999, -99999)  # often written where a measurement is missing
_TARGET_NAMES = ("label", "labels", "target", "class", "outcome", "diagnosis", "species", "y")


class Contents:
    """A table's inputs `x` and targets `y` as numbers. Notes and warnings go to the grid.

    The `stored` rows hold each input, and then any other column that splits need.
    """

    def __init__(self, grid: Grid, request: Request) -> None:
        self.grid, self.request, self.options = grid, request, request.options
        self.lines: list[Sequence[int]] = []  # each sample's number in the file, block by block
        self.new_categories: set[str] = set()  # the columns that have any that a model lacks
        self.stored, self.y = self._store(self._detect())
        self.labels = self._labels()
        useful = [at for at, reader in enumerate(self.inputs) if self._is_useful(reader)]
        self._require_inputs(useful)
        self.layout = self._layout([self.inputs[index] for index in useful])
        check_width(f"{grid.title}, with its categories one-hot,", self.layout.width)
        self.x = self._samples(useful)
        if not request.wanted:
            self._note_inputs(useful)

    def _detect(self) -> Iterable[Block]:
        """Settle each column's role and notation from the first rows. Gives all rows, to read."""
        grid, request, options, wanted = self.grid, self.request, self.options, self.request.wanted
        choice = choose_like(grid, options, wanted) if wanted else choose_columns(grid, options)
        expected = {**(request.notations or {}), **choice.expected}
        if not (sample := list(islice(grid.blocks(None), 2))):
            raise DataError(f"{grid.title} has no rows of data")
        first, more = sample[0], len(sample) > 1

        self.identifiers = find_identifiers(grid, choice, request, first)
        self.together = find_groups(grid, self.identifiers, request, first)
        if self.together is not None and self.together not in choice.targets:
            self.identifiers.add(self.together)
        asked = {*expected, *grid.positions(options.keep, "keep")}
        left_out = self.identifiers.intersection(choice.inputs) - asked
        if keys := list(map(grid.key, sorted(left_out))):
            text = f"Not an input, since it names the rows: {listing(keys)}. To use it, pass"
            grid.notes.append(advising(text, **options.plus(keys, "keep")))
        inputs = [at for at in choice.inputs if at not in left_out]

        columns = Detection(grid, expected, options).columns(inputs + choice.targets, first, more)
        empty = {position for position, column in columns.items() if column.kind == "empty"}
        for position in empty.intersection(choice.targets):
            problem = f"{grid.title}: the target, {grid.names[position]!r}, has no values."
            raise refusal(f"{problem} Choose another with", target=...)
        self._note_dropped("empty", [at for at in sorted(empty) if grid.given_name(at)])
        units = (wanted.layout.target_units or repeat("")) if wanted else ()
        for at, unit in zip(choice.targets, units, strict=False):  # as the model learnt them
            if columns[at].kind == "number" and columns[at].unit != unit:
                columns[at] = replace(columns[at], unit=unit, order="")
        inputs = [at for at in inputs if at not in empty]
        self.inputs = [ColumnReader(grid, at, columns[at], request) for at in inputs]
        self.targets = [ColumnReader(grid, at, columns[at], request, True) for at in choice.targets]
        self._require_inputs(self.inputs)

        self.readers = self.inputs.copy()  # one for each stored column
        self.clock = self.keys = None  # which of those hold the dates, and the groups
        if clock := find_clock(grid, choice, columns, options, first):
            if clock[0] not in inputs:
                self.readers.append(ColumnReader(grid, *clock, request))
                self.readers[-1].strict = False
            self.clock = [reader.position for reader in self.readers].index(clock[0])
        if self.together is not None:
            self.keys, key = len(self.readers), Column("", "category", literal=True)
            self.readers.append(ColumnReader(grid, self.together, key, request))
            self.readers[-1].most = sys.maxsize
        if not more:
            return sample
        return grid.blocks({r.position: r.bare_mark(first) for r in self.targets + self.readers})

    def _store(self, blocks: Iterable[Block]) -> tuple[Rows, Rows | None]:
        grid = self.grid
        plain = [r.position if r.column.kind == "number" else -1 for r in self.readers]
        view = grid.view if plain == list(range(grid.width)) and not self.options.missing else None
        self.gaps = np.zeros(len(self.readers), np.int64)  # missing cells of each input
        self.lowest = np.full(len(self.readers), np.nan)
        unlabelled, first_line = 0, 0
        inputs, targets = Store(self.options.cache), Store(self.options.cache)
        with closing(inputs), closing(targets):
            for block in blocks:
                x, y = _numbers(self.readers, block), _numbers(self.targets, block)
                lines, lacking = block.lines, np.isnan(y).any(axis=1)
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
            if not self.lines:
                raise DataError(f"{grid.title} has no rows with a target")
            if unlabelled:
                grid.warnings.append(
                    f"Left out {counted(unlabelled, 'row')} without a target, the first at "
                    f"{grid.line_word} {first_line}." + self._on_gap_words(self.targets)
                )
            stored = inputs.finish() if view is None else ArrayRows(view)
            return stored, targets.finish() if self.targets else None

    def _labels(self) -> list[Label] | None:
        """What each stored value of the target stands for, unless it is a number."""
        texts = [reader for reader in self.targets if reader.column.kind == "category"]
        if not texts:
            return [False, True] if [r.column.kind for r in self.targets] == ["flag"] else None
        reader, names, rows = texts[0], list(texts[0].categories), len(self.stored)
        if len(self.targets) > 1:
            raise DataError(
                f"{self.grid.title}: several targets must all be numbers, but "
                f"{reader.column.name!r} is text. Train one model for it, and another for the rest."
            )
        if len(names) > MAX_CLASSES or reader.is_free_text(rows):
            raise refusal(
                f"{self.grid.title}: the target, {reader.column.name!r}, has {reader.how_many()} "
                f"in {rows:,} rows ({listing(names, 3)}), so they are names rather than classes, "
                f"of which the limit is {MAX_CLASSES:,}. Pass",
                target=...,
                **({} if len(names) > MAX_CLASSES else reader.naming("categorical")),
            )
        self._check_spelling(reader)
        return list(map(int if all(map(_is_integer, names)) else str, names))

    def _is_useful(self, reader: ColumnReader) -> bool:
        """Names and free text are no inputs."""
        column, count, rows = reader.column, len(reader.categories), len(self.stored)
        if column.kind != "category" or column.categories:
            return True
        if column.literal and count > MAX_CATEGORIES:
            text = f"{column.name!r} is past the limit of {MAX_CATEGORIES:,} categories. Group"
            raise refusal(f"{self.grid.title}: {text} them, or pass", **reader.naming("drop"))
        if not count:
            self._note_dropped("empty", [reader.position])
        elif reader.is_free_text(rows) or (reader.guessed and count > USUAL_CATEGORIES):
            cure = advice("categorical", *reader.naming("categorical").values()) + " keeps it"
            self._note_dropped(f"text with {reader.how_many()}; " + cure, [reader.position])
            if count >= min(rows, reader.most) and max(map(len, reader.categories)) <= 60:
                self.identifiers.add(reader.position)
            return False
        return bool(count)

    def _layout(self, inputs: list[ColumnReader]) -> Layout:
        grid, columns = self.grid, tuple(map(self._with_categories, inputs))
        read, options = [*columns, *(reader.column for reader in self.targets)], dict(grid.options)
        marks = {column.decimal for column in read if column.kind == "number"}
        orders = {column.order for column in read if column.kind == "date"} - {""}
        if len(marks) == 1 and options:
            options["decimal"] = marks.pop()
        if len(orders) == 1:
            options["dates"] = orders.pop()
        if self.together is not None:
            options["keep_together"] = grid.key(self.together)
        units = tuple(r.column.unit if r.column.kind == "number" else "" for r in self.targets)
        return Layout(
            columns,
            named=grid.header is not None,
            count=grid.width,
            inputs=tuple(reader.position for reader in inputs),
            targets=tuple(reader.position for reader in self.targets),
            missing=self.options.missing,
            target_units=units if any(units) else (),
            identifiers=tuple(grid.names[at] for at in sorted(self.identifiers)),
            options=() if self.request.former else tuple(options.items()),
            former=self.request.former,
        )

    def _with_categories(self, reader: ColumnReader) -> Column:
        column, found = reader.column, list(reader.categories)
        if found and not column.categories:
            self._check_spelling(reader)
            order = int if all(map(_is_integer, found)) else str
            return replace(column, categories=tuple(sorted(found, key=order)))
        if new := found[len(column.categories) :]:
            self.new_categories.add(column.name)
            self.grid.warnings.append(
                f"training never had the category {listing(new)} in column {column.name!r}; such "
                "cells are treated as missing."
            )
        return column

    def _samples(self, useful: list[int]) -> Rows:
        spans: list[Span] = []
        for index, column in zip(useful, self.layout.columns, strict=True):
            if places := {name: place for place, name in enumerate(column.categories)}:
                lookup = [places.get(name, -1) for name in self.inputs[index].categories]
                spans.append(Span(index, index + 1, len(places), np.array([*lookup, -1])))
            elif spans and spans[-1].lookup is None and spans[-1].stop == index:
                spans[-1] = Span(spans[-1].start, index + 1, spans[-1].width + 1)
            else:
                spans.append(Span(index, index + 1, 1))
        unchanged = spans[0].lookup is None and spans[0].width == self.stored.shape[1]
        return self.stored if unchanged else SampleRows(self.stored, spans)

    def _require_inputs(self, left: Sequence[object]) -> None:
        if not left:
            grid = self.grid
            problem = f"{grid.title} has no column left to be an input; it was read as"
            said = joined(" ", [problem, f"{listing(grid.names)}.", *grid.notes, "Check"])
            raise refusal(said, separator=..., target=..., drop=...)

    # What the user should hear

    def _check_spelling(self, reader: ColumnReader) -> None:
        """Whether "Yes" and "yes" are one thing is for the user to say."""
        spellings = defaultdict(list)
        for name in reader.categories:
            spellings[loosely(name)].append(name)
        alike = [name for names in spellings.values() if len(names) > 1 for name in names]
        if any(len(name) > 1 for name in alike):
            self.grid.warnings.append(
                f"{reader.column.name!r} has values that differ only in case, blanks or a final "
                f"period: {listing(alike)}. They are kept apart; if they are one, spell them alike."
            )

    def _on_gap_words(self, readers: list[ColumnReader]) -> str:
        """NA may be North America."""
        words = sorted({word for reader in readers for word in reader.gap_words})
        if not words or self.request.wanted:
            return ""
        keys = [self.grid.key(reader.position) for reader in readers if reader.gap_words]
        text = f" {listing(words)} counts as missing; if it is a category, pass"
        return advising(text, **self.options.plus(keys, "categorical"))

    def _note_inputs(self, useful: list[int]) -> None:
        columns, notes = self.layout.columns, self.grid.notes
        numbers = [column for column in columns if column.kind == "number"]
        units = [f"{column.name} ({column.unit})" for column in numbers if column.unit]
        remarks = {
            "One-hot:": [c.name for c in columns if c.kind == "category"],
            "Days since 1970:": [c.name for c in columns if c.kind == "date"],
            "Hours:": [c.name for c in columns if c.kind == "time"],
            "K is a thousand and M a million in": [c.name for c in numbers if c.order],
            "Every number is taken to be in one unit in": units,
        }
        notes += [f"{text} {listing(names, 5)}." for text, names in remarks.items() if names]
        if holed := [self.inputs[index] for index in useful if self.gaps[index]]:
            gaps = counted(int(self.gaps[useful].sum()), "missing cell")
            names = listing((reader.column.name for reader in holed), 5)
            notes.append(f"The mean fills {gaps}, in {names}." + self._on_gap_words(holed))
        for value in _SENTINELS:
            times = int((self.lowest[useful] == value).sum())
            if times >= (1 if value <= -999 else 2) and 50 * times > len(useful):
                cure = self.options.plus(value, "missing")
                notes.append(advising(f"If {value} marks gaps, pass", **cure))
        # The last column was taken, but in many files the labels come first.
        named = any(loosely(reader.column.name) in _TARGET_NAMES for reader in self.targets)
        if self.options.target is None and not (self.grid.targets or named):
            for name in (c.name for c in columns if loosely(c.name) in _TARGET_NAMES[:-1]):
                notes.append(advising(f"To predict {name!r} instead, pass", target=name))

    def _note_dropped(self, reason: str, positions: list[int]) -> None:
        if positions:
            names = listing(self.grid.names[position] for position in positions)
            self.grid.notes.append(f"Dropped {names} (" + reason + ").")


def _numbers(readers: list[ColumnReader], block: Block) -> Array:
    numbers = np.empty((len(block.lines), len(readers)), order="F")
    for index, reader in enumerate(readers):
        numbers[:, index] = reader.read(block)
    if (infinite := np.isinf(numbers.T)).any():
        index, row = np.argwhere(infinite)[0]
        place = readers[index].grid.place(block.lines[row], readers[index].position)
        cure = readers[index].request.options.plus(["inf", "-inf"], "missing")
        raise refusal(f"{place} is infinite. Correct it, or pass", **cure)
    return numbers


def _compact(lines: Sequence[int]) -> Sequence[int]:
    unbroken = range(lines[0], lines[-1] + 1)
    return unbroken if len(unbroken) == len(lines) else array("I", lines)


def _is_integer(text: str) -> bool:
    return len(text) < 19 and text.removeprefix("-").isdecimal() and str(int(text)) == text
