"""Reading one column in a known notation. Nothing is guessed: a cell that breaks it is refused."""

import math
import re
from typing import Any

import numpy as np

from minnet import older
from minnet.data.dataset import MAX_CLASSES, Array
from minnet.data.layout import Column, numbers_in
from minnet.data.tables.cells import (
    FLAGS,
    MISSING_WORDS,
    is_missing,
    parse_number,
    plain_numbers,
    same_unit,
)
from minnet.data.tables.dates import Duration, parse_date, parse_time, plain_dates
from minnet.data.tables.grid import Block, Cells, Coded, Grid, coded
from minnet.data.tables.options import Request, refusal
from minnet.errors import DataError

MAX_CATEGORIES = 10_000  # in a column that `categorical` names
USUAL_CATEGORIES = 256  # in any other; a column with more is taken for names or free text

_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_SHARES = {"%": 100, "‰": 1000}
_NOUNS = {"number": "a number", "flag": "true or false", "date": "a date", "time": "a time"}


def read_cell(column: Column, text: str) -> float | None:
    """The value of clean text that is no gap, or None if it is not written as the column is."""
    if column.kind == "date":
        orders = [column.order] if column.order else ["dmy", "mdy"]
        readings = {parse_date(text, order, column.unit) for order in orders}
        return readings.pop() if len(readings) == 1 else None
    if column.kind == "time":
        return parse_time(text, column.order, lone=True)
    if isinstance(text, Duration):  # among numbers it counts days, as a sheet stores it
        return text.seconds / 86_400
    if text.lower() in FLAGS:
        return FLAGS[text.lower()]
    quantity = parse_number(text, column.decimal, column.order == "K")
    if not quantity or (quantity.unit and not same_unit(quantity.unit, column.unit)):
        return None
    if column.unit in _SHARES and not quantity.unit and 0 < abs(quantity.value) <= 1:
        return None  # among percentages, a bare 0.02 may be a spreadsheet's 2%
    return None if column.kind == "flag" and quantity.value not in (0, 1) else quantity.value


class ColumnReader:
    """Gives float64 values, NaN where missing. Categories are numbered as they first appear."""

    strict = True  # if not, a cell that cannot be read is a gap
    gap_words: frozenset[str] = frozenset()  # such as NA, which may have been meant as a category

    def __init__(
        self, grid: Grid, position: int, column: Column, request: Request, is_target: bool = False
    ) -> None:
        self.grid, self.position, self.column = grid, position, column
        self.request, self.is_target = request, is_target
        self.missing = request.options.missing
        self.missing_values = numbers_in(self.missing)
        self.categories = {name: code for code, name in enumerate(column.categories)}
        self.guessed = not (column.literal or request.wanted)
        # Categories are counted to one beyond this, enough to say why free text is dropped.
        self.most = 4 * USUAL_CATEGORIES if self.guessed else MAX_CATEGORIES
        self.most = MAX_CLASSES if is_target else self.most

    def read(self, block: Block) -> Array:
        cells = block.columns[self.position]
        values = self._quickly(cells)
        if values is None:
            texts, codes = coded(cells)
            parse = self._category if self.column.kind == "category" else self._value
            parsed = list(map(parse, texts))
            if None in parsed and self.strict:
                code = parsed.index(None)
                raise self._unreadable(texts[code], block.lines[int((codes == code).argmax())])
            values = np.array(parsed, np.float64)[codes]
        if self.missing_values and self.column.kind == "number":
            return np.where(np.isin(values, self.missing_values), np.nan, values)
        return values

    def _quickly(self, cells: Cells) -> Array | None:
        """For cells that are all bare numbers, or all ISO dates."""
        if isinstance(cells, Coded):
            values = self._quickly(cells.texts)
            return None if values is None else values[cells.codes]
        typed = isinstance(cells, np.ndarray)
        if self.column.kind == "number" and self.column.unit not in _SHARES:
            return cells if typed else plain_numbers(cells, self.column.decimal)
        if self.column.kind == "date" and not typed and set(self.missing).isdisjoint(cells):
            return plain_dates(cells)
        return None

    def _value(self, text: str) -> float | None:
        if is_missing(text) or text in self.missing:
            return math.nan
        text = older.cell(self.column.kind, text) if self.request.former else text
        value = read_cell(self.column, text)
        marks_a_gap = value is None and any(n in self.missing_values for n in numbers_in((text,)))
        return math.nan if marks_a_gap else value

    def _category(self, text: str) -> float:
        whole = _WHOLE.fullmatch(text)
        spelling = whole[1] if whole else str(text)
        if text in ("", "?") or text in self.missing or spelling in self.missing:
            return math.nan
        if text in MISSING_WORDS and not self.column.literal:
            self.gap_words |= {text}
            return math.nan
        if len(self.categories) > self.most:
            return self.categories.get(spelling, self.most)
        return self.categories.setdefault(spelling, len(self.categories))

    def bare_mark(self, block: Block) -> str:
        """The decimal mark, if these rows hold nothing but bare numbers and gaps."""
        column, cells = self.column, block.columns[self.position]
        if column.kind != "number" or column.unit or isinstance(cells, np.ndarray):
            return ""
        filled = [cell for cell in cells[:200] if not is_missing(cell)]
        return column.decimal if plain_numbers(filled, column.decimal) is not None else ""

    def is_free_text(self, rows: int) -> bool:
        """Whether the categories seem to be names or remarks, since few of them recur."""
        count = len(self.categories)
        return self.guessed and (count > max(20, rows / 2) or count == rows >= 8)

    def how_many(self) -> str:
        count = len(self.categories)
        return (f"over {self.most:,}" if count > self.most else f"{count:,}") + " different values"

    def naming(self, *options: str) -> dict[str, Any]:
        """Advice to add this column to any of the options."""
        return self.request.options.plus(self.grid.key(self.position), *options)

    def _unreadable(self, text: str, line: int) -> DataError:
        column, quantity = self.column, parse_number(text, self.column.decimal)
        problem, unit = f"{self.grid.place(line, self.position)}: {text[:60]!r}", column.unit
        if quantity and not quantity.unit and unit in _SHARES:
            either = f"{quantity.value:g}{unit} or {quantity.value * _SHARES[unit]:g}{unit}"
            return DataError(f"{problem} could mean {either}. Write it with its {unit} sign.")
        cures: dict[str, Any] = {"header": True} if self.grid.header is None and line <= 2 else {}
        cures |= self.request.options.plus(text[:200], "missing")
        if not self.request.wanted:
            cures |= self.naming("categorical", *[] if self.is_target else ["drop"])
        other_mark, noun = "," if column.decimal == "." else ".", _NOUNS[column.kind]
        if column.kind == "date":
            cures["dates"] = ...
        elif column.kind == "number":
            if parse_number(text, other_mark) and not quantity:
                cures["decimal"] = other_mark
            noun += unit and f" in {unit}"
        return refusal(
            f"{problem} is not {noun} like the rest of the column. Correct it, or pass", **cures
        )
