"""Columns that say which row this is, or when it was, rather than what was measured."""

import re
from collections.abc import Mapping

import numpy as np

from minnet.data.dataset import Array
from minnet.data.layout import Column
from minnet.data.tables.cells import clean, is_missing, spell
from minnet.data.tables.choice import Choice, Wanted
from minnet.data.tables.columns import ColumnReader, plain_numbers, read_cell
from minnet.data.tables.grid import Block, Coded, Grid
from minnet.data.tables.notation import Detection
from minnet.data.tables.options import Options, advising
from minnet.errors import DataError
from minnet.notices import listing

_PERSON = "patient|subject|participant|person|user|customer|client|student|employee|animal"
_THING = f"{_PERSON}|row|line|case|record|sample|serial|order|invoice|account|obs(?:ervation)?"
_NUMBER = "id|no|nr|num|number|code|key|#"
_ID = re.compile(rf"(?i:(?:.*[ _.-]|{_THING}|uu?|gu)?id|id[ _.-].*)|.*[a-z]I[dD]")
_PERSON_ID = re.compile(rf"(?i)(?:{_PERSON})[ _.-]?(?:{_NUMBER})\.?")
_MAY_BE_ID = re.compile(  # if it is different in every row
    rf"(?i)(?:(?:{_THING})[ _.-]?(?:{_NUMBER})?|index|idx|s\.? ?no|no|nr|#|key|mrn|unnamed: 0|)\.?"
)
_AXIS = re.compile(r"(?i)(?:[txyz]\d?|time|age|day|week|month|year|hour|step)s?(?:[ _(\[].*)?")
_CLOCK = re.compile(r"(?i)year|date|datetime|timestamp")  # numbers that stand for dates
_CLOCK_ROWS = 2000
_FEW = 20  # so few different ids, each in many rows, are the codes of categories


class Roles:
    """Decided from the `first` rows. In sorted data, an identifier would give the class away."""

    def __init__(
        self, grid: Grid, choice: Choice, options: Options, wanted: Wanted | None, first: Block
    ) -> None:
        self.grid, self.choice, self.first = grid, choice, first
        self.notes: list[str] = []
        self.together = None  # the column that groups the rows
        if options.keep_together is not None:
            self.together = grid.position(options.keep_together, "keep_together")
        asked = set(choice.expected)
        if options.keep is True:
            is_index = grid.header and grid.given_name(0) in ("", "Unnamed: 0")
            asked.update(at for at in choice.inputs if at or not is_index)
        else:
            asked.update(grid.position(key, "keep") for key in options.keep)
        others = [at for at in range(grid.width) if at not in choice.targets]
        if "header" not in grid.options and not grid.header:  # an array has no identifiers
            others = []
        self.identifiers = {at for at in others if self._names_rows(at)}
        if wanted:
            known = {grid.find(name) for name in wanted.layout.identifiers}
            self.identifiers.update(at for at in others if at in known and at not in choice.inputs)
        elif self.together is None:
            people = [at for at in self.identifiers if _PERSON_ID.fullmatch(grid.names[at])]
            self.together = min((at for at in people if self._repeats(at)), default=None)
        if self.together is not None and self.together not in choice.targets:
            self.identifiers.add(self.together)
        self.left_out = self.identifiers.intersection(choice.inputs) - asked
        if self.left_out:
            keys = [grid.key(at) for at in sorted(self.left_out)]
            kept = [*(() if options.keep is True else options.keep), *keys]
            text = f"Not an input, since it names the rows: {listing(keys)}. To use it, pass"
            self.notes.append(advising(text, keep=kept if len(kept) > 1 else kept[0]))
        del self.first  # its cells are large

    def _texts(self, position: int) -> list[str]:
        return [clean(text) for text in Coded.of(self.first.columns[position]).texts]

    def _repeats(self, position: int) -> bool:
        return 1 < len(self._texts(position)) < len(self.first.lines)

    def _names_rows(self, position: int) -> bool:
        name, rows = self.grid.given_name(position), len(self.first.lines)
        is_id = bool(_ID.fullmatch(name) or _PERSON_ID.fullmatch(name))
        may_be = bool(self.grid.header and _MAY_BE_ID.fullmatch(name) and (name or not position))
        start = [spell(cell).strip() for cell in self.first.columns[position][:3]]
        if not (is_id or may_be or start in (["0", "1", "2"], ["1", "2", "3"])):
            return False
        texts = [text for text in self._texts(position) if not is_missing(text)]
        numbers = plain_numbers([text.replace(",", ".") for text in texts], ".")
        if not texts or (numbers is not None and (numbers != np.rint(numbers)).any()):
            return False
        if is_id:
            return len(texts) > min(_FEW, rows / 2) or bool(_PERSON_ID.fullmatch(name))
        if len(texts) < rows or self.choice.inputs == [position]:
            return False
        counts = numbers is not None and bool((np.diff(numbers) == 1).all())
        if may_be:
            return (counts and rows > 1) or (rows >= 8 and (numbers is not None or bool(name)))
        return counts and rows >= 8 and not _AXIS.fullmatch(name) and not self._is_curve()

    def _is_curve(self) -> bool:
        """Whether the targets are measurements, which a regular grid may well explain."""
        texts = [text.replace(",", ".") for at in self.choice.targets for text in self._texts(at)]
        numbers = plain_numbers([text for text in texts if not is_missing(text)], ".")
        if numbers is None or not texts:  # targets that are given apart may be
            return not texts
        return len(numbers) > min(_FEW, len(self.first.lines) / 2) or bool((numbers % 1).any())


class Clock:
    """Follows a column of dates, and keeps only whether each row's rises (1), stays or falls."""

    def __init__(self, reader: ColumnReader) -> None:
        self.reader, self.last, self.dated = reader, np.nan, 0
        self.steps = bytearray()

    def read(self, block: Block) -> Array:
        try:
            return self.reader.read(block)
        except DataError:  # a dropped column may hold anything
            return np.full(len(block.lines), np.nan)

    def add(self, dates: Array) -> None:
        known = ~np.isnan(dates)
        moments = np.append(self.last, dates[known])
        steps = np.zeros(len(dates), np.int8)  # a row with no date goes with the one before
        steps[known] = np.sign(np.nan_to_num(np.diff(moments)))
        self.steps += steps.data
        self.last, self.dated = moments[-1], self.dated + len(moments) - 1

    def finish(self) -> Array | None:
        """The steps, if most rows have a date and those go one way."""
        steps = np.frombuffer(self.steps, np.int8).copy()
        one_way = int(steps.max()) + int(steps.min()) != 0
        return steps if one_way and 2 * self.dated >= len(steps) else None


def find_clock(
    grid: Grid, choice: Choice, options: Options, columns: Mapping[int, Column], first: Block
) -> Clock | None:
    """The first column of dates, an input or not, that only rises or falls in the `first` rows."""
    for at in (at for at in range(grid.width) if at not in choice.targets):
        notations = [columns[at]] if at in columns else []
        if not notations:
            try:
                notations = Detection(grid, {}, options).see(at, first)
            except DataError:
                continue
        for column in notations:
            if column.kind == "date" or (column.kind == "number" and _CLOCK.fullmatch(column.name)):
                cells = Coded.of(first.columns[at][:_CLOCK_ROWS])
                dates = np.array([read_cell(column, clean(text)) for text in cells.texts], float)
                steps = np.diff(dates[cells.codes][~np.isnan(dates[cells.codes])])
                if (steps >= 0).all() or (steps <= 0).all():
                    return Clock(ColumnReader(grid, at, column, options, most=0))
    return None
