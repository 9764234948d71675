"""Reading one column in a known notation. Nothing is guessed: a cell that breaks it is refused."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.data.layout import Column, numbers_in
from minnet.data.tables.cells import (
    FLAGS,
    MISSING_WORDS,
    clean,
    is_missing,
    parse_number,
    same_unit,
)
from minnet.data.tables.dates import Duration, parse_date, parse_time
from minnet.data.tables.grid import Block, Cells, Coded, Grid
from minnet.data.tables.options import Options, refusal
from minnet.errors import DataError

_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_ISO_DATE = re.compile(r"([12]\d{3}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?)?", re.ASCII)
_SECOND = np.timedelta64(1, "s")
_SHARES = {"%": 100, "‰": 1000}
_NOUNS = {"number": "a number", "flag": "true or false", "date": "a date", "time": "a time"}


def plain_numbers(cells: Sequence[str], decimal: str) -> Array | None:
    """The quick way, for cells that are all bare numbers."""
    joined = "\0".join(cells)
    if "_" in joined or (decimal == "," and "." in joined):  # float("1_2") is 12
        return None
    texts = joined.replace(",", ".").split("\0") if decimal == "," else cells
    try:
        return np.fromiter(map(float, texts), np.float64) if len(texts) == len(cells) else None
    except ValueError:
        return None


def plain_dates(cells: Sequence[str]) -> Array | None:
    """The same for ISO dates with no zone."""
    if not all(map(_ISO_DATE.fullmatch, cells)):
        return None
    try:
        return np.asarray((np.array(cells, "M8[us]") - np.datetime64(0, "us")) / _SECOND / 86_400)
    except ValueError:
        return None


def read_cell(column: Column, text: str) -> float | None:
    """The value of clean text that is no gap, or None if it is not written as the column is."""
    if column.kind == "date":
        readings = {parse_date(text, order) for order in ({column.order} - {""} or ("dmy", "mdy"))}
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

    ways_out: tuple[str, ...] = ()  # the options that could take this column if it is unreadable
    gap_words: frozenset[str] = frozenset()  # such as NA, which may have been meant as a category

    def __init__(
        self, grid: Grid, position: int, column: Column, options: Options, most: int
    ) -> None:
        self.grid, self.position, self.column = grid, position, column
        self.options, self.missing = options, options.missing
        self.missing_values = numbers_in(self.missing)
        self.most = most  # categories; counting stops one beyond
        self.categories = {name: code for code, name in enumerate(column.categories)}

    def read(self, block: Block) -> Array:
        cells = block.columns[self.position]
        values = self._quickly(cells)
        if values is None:
            coded = Coded.of(cells)
            parse = self._category if self.column.kind == "category" else self._value
            parsed = [parse(clean(text)) for text in coded.texts]
            if None in parsed:
                row = int((coded.codes == parsed.index(None)).argmax())
                raise self._unreadable(clean(coded[row]), block.lines[row])
            values = np.array(parsed, np.float64)[coded.codes]
        if self.missing_values and self.column.kind == "number":
            return np.where(np.isin(values, self.missing_values), np.nan, values)
        return values

    def _quickly(self, cells: Cells) -> Array | None:
        kind = self.column.kind
        if kind not in ("number", "date") or self.column.unit in _SHARES:
            return None
        if isinstance(cells, np.ndarray):
            return cells if kind == "number" else None
        texts = cells.texts if isinstance(cells, Coded) else cells
        if kind == "number":
            values = plain_numbers(texts, self.column.decimal)
        else:
            values = plain_dates(texts) if set(self.missing).isdisjoint(texts) else None
        return values[cells.codes] if values is not None and isinstance(cells, Coded) else values

    def _value(self, text: str) -> float | None:
        if is_missing(text) or text in self.missing:
            return math.nan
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

    def naming(self, *options: str) -> dict[str, Any]:
        """Advice to add this column to each of the options."""
        return {name: self.options.plus(name, self.grid.key(self.position)) for name in options}

    def _unreadable(self, text: str, line: int) -> DataError:
        column, quantity = self.column, parse_number(text, self.column.decimal)
        if quantity and not quantity.unit and column.unit in _SHARES:
            scaled = quantity.value * _SHARES[column.unit]
            return DataError(
                f"{self.grid.place(line, self.position)}: {text!r} could mean "
                f"{quantity.value:g}{column.unit} or {scaled:g}{column.unit}, as the column is in "
                f"{column.unit}. Write it with its {column.unit} sign."
            )
        cures = {"missing": self.options.plus("missing", text[:200])} | self.naming(*self.ways_out)
        other_mark = "," if column.decimal == "." else "."
        if column.kind == "number" and not quantity and parse_number(text, other_mark):
            cures["decimal"] = other_mark
        if column.kind == "date":
            cures["dates"] = ...
        if self.grid.header is None and line <= 2:
            cures = {"header": True} | cures
        unit = f" in {column.unit}" if column.unit else ""
        return refusal(
            f"{self.grid.place(line, self.position)}: {text[:60]!r} is not "
            f"{_NOUNS[column.kind]}{unit} like the rest of the column. Correct it, or pass",
            **cures,
        )
