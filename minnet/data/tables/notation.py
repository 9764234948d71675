"""Detecting how each column is written.

A notation is a Column: a kind with its unit, and a decimal mark or the order of a date's parts.
Every notation of the column's kind is tried on its cells, and one that fails where another does not
is ruled out. If two are left that read a cell differently, the user is asked.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np

from minnet.advice import advice
from minnet.data.layout import Column
from minnet.data.tables.cells import (
    FLAGS,
    UNIT,
    Quantity,
    any_number,
    is_missing,
    is_value,
    plain_numbers,
    same_unit,
)
from minnet.data.tables.columns import read_cell
from minnet.data.tables.dates import SERIAL, is_date, is_time, parse_time
from minnet.data.tables.grid import Block, Cells, Grid, coded, texts_of
from minnet.data.tables.options import Options, refusal
from minnet.errors import DataError

_SAMPLE = 2000  # different cells of a column that are looked at in each block
_SHAPE = str.maketrans("23456789", "1" * 8)  # numbers of one shape fit the same notations
_YEAR_2030 = 21_915  # in days since 1970
_DATE_NAME = re.compile(
    r"(?i:(^|[ _.])(date|datum)($|[ _.])|^(day|datetime|(year.?)?month|monat)$)|[a-z]Date$"
)
_K_OR_M_IS_A_UNIT = re.compile(
    r"(?i)temperat|kelvin|concentr|molar|(?<![a-z])(temp|conc|t)(?![a-z])"
)
_AMOUNT = re.compile(r"[<>≤≥~≈]=? ?-?[\d.,]+|-?[\d.,]+ ?(\*+|[±(].*|[-–/] ?[\d.,]+)|\d+ \d/\d+")
_LIST = re.compile(
    r"[\[({] *N([,; ]+N)+,? *[\])}]|N([,;|]? +N|[,;|]N){3,}".replace("N", r"[-+.\de]+")
)


@dataclass(slots=True)
class _Notations:
    """Those that still fit a column; none while it is empty."""

    left: list[Column] = field(default_factory=list)
    doubt: str = ""  # a cell that they read differently
    line: int = 0  # of that cell
    grouped: bool = False  # whether its points may well group thousands

    def narrow(self, texts: Iterable[str]) -> None:
        tried = [self.doubt]
        for text in texts:
            self.left = [c for c in self.left if read_cell(c, text) is not None] or self.left
            if len(self.left) == 1:
                self.doubt = ""
                return
            tried.append(text)
        self.doubt = next((t for t in tried if len({read_cell(c, t) for c in self.left}) > 1), "")


class Detection:
    """`expected` holds the columns whose kind a model or the `categorical` option has fixed."""

    def __init__(self, grid: Grid, expected: Mapping[int, Column], options: Options) -> None:
        self.grid, self.expected, self.options = grid, expected, options
        self.separator = grid.options.get("separator")
        self.found: dict[int, _Notations] = {}
        self.marks: set[str] = set()  # the decimal marks that some column leaves no doubt about

    def columns(self, positions: list[int], first: Block, more: bool) -> dict[int, Column]:
        """Blocks after the `first` are read only while some column is in doubt."""
        for position in positions:
            self.see(position, first)
        if more and (unsettled := list(filter(self._is_open, positions))):
            for block in self.grid.blocks(dict.fromkeys(unsettled, "")):
                for position in unsettled:
                    self.see(position, block)
                if not (unsettled := list(filter(self._is_open, unsettled))):
                    break
        return {position: self._choose(position) for position in positions}

    def see(self, position: int, block: Block) -> list[Column]:
        """The notations that are left after these rows."""
        found, cells = self.found.setdefault(position, _Notations()), block.columns[position]
        expected, name = self.expected.get(position), self.grid.names[position]
        if expected and expected.kind in ("category", "flag"):
            found.left = [expected]
            return found.left
        bare = type(cells) is tuple and not self.options.missing and _are_bare(cells)
        points = bare and not found.left and self.marks == {"."} and self.separator != ";"
        numeric = (not expected or expected.kind == "number") and not _DATE_NAME.search(name)
        if numeric and (points or isinstance(cells, np.ndarray)):  # the quick way, for wide tables
            found.left = [replace(expected, decimal=".") if expected else Column(name)]
            return found.left
        counts = Counter(cells[:_SAMPLE]) if bare else self._count(cells)
        if not found.left and (counts or expected or isinstance(cells, np.ndarray)):
            found.left = self._spellings(expected or self._kind(position, counts), counts)
        if len(found.left) < 2:
            return found.left
        numbers, doubt = found.left[0].kind == "number", found.doubt
        found.narrow(_with_marks(counts) if numbers else counts)
        if numbers and len(found.left) == 1:
            self.marks.add(found.left[0].decimal)
        if found.doubt not in ("", doubt):
            found.grouped = numbers and not expected and _seem_grouped(counts)
            found.line = block.lines[texts_of(cells).index(found.doubt)]
        return found.left

    def _count(self, cells: Cells) -> Counter[str]:
        """How often each of the first different cells occurs, without the gaps."""
        (texts, codes), counts = coded(cells), Counter[str]()
        for text, times in zip(texts[:_SAMPLE], np.bincount(codes).tolist(), strict=False):
            if not (is_missing(text) or text in self.options.missing):
                counts[text] += times
        return counts

    def _kind(self, position: int, counts: Counter[str]) -> Column:
        """A few odd cells among values do not make a category: reading them will name them."""
        name = self.grid.names[position]
        as_dates = (read_cell(Column(name, "date"), text) for text in counts)
        if counts and _DATE_NAME.search(name) and all(as_dates):  # 20240131, or a sheet's 45322
            return Column(name, "date")
        if not counts or plain_numbers(list(counts), ".") is not None:
            return Column(name)
        if all(text.lower() in (*FLAGS, "0", "1") for text in counts):
            return Column(name, "flag")
        # Beside one date 45322 is a date too, and beside one time 45m is a time.
        dated = list(filter(is_date, counts))
        dated += filter(SERIAL.fullmatch, counts) if dated else []
        any_time = any(map(is_time, counts))
        timed = [t for t in counts if any_time and parse_time(t, "ms", lone=True) is not None]
        dates, times = (sum(counts[text] for text in texts) for texts in (dated, timed))
        if max(dates, times) > counts.total() / 2 and not _only_look_like_months(counts):
            if _seem_exchanged(dated):
                raise DataError(
                    f"{self.grid.title}: in {name!r}, only the dates whose day and month could be "
                    "exchanged are stored as dates, so a spreadsheet has probably exchanged them. "
                    "Read the file that it imported instead."
                )
            return Column(name, "date" if dates >= times else "time")
        if 2 * sum(map(_is_list, counts)) > len(counts) > 1:
            raise refusal(
                f"{self.grid.title}: each cell of {name!r} holds a list of numbers "
                f"({next(iter(counts))[:30]!r}). Give each number a column, or pass",
                **self.options.plus(self.grid.key(position), "drop", "categorical"),
            )
        return _number_or_category(name, counts)

    def _spellings(self, column: Column, texts: Collection[str]) -> list[Column]:
        if column.kind == "number":
            marks = self.options.decimal or ".,"
            return [Column(column.name, "number", m, column.unit, column.order) for m in marks]
        if column.kind == "date":
            pairs = all(re.match(r"\d\d-\d\d-\d\d\b", text) for text in texts)
            orders = ["dmy", "mdy", "ymd"] if pairs or column.order == "ymd" else ["dmy", "mdy"]
            orders = [self.options.dates] if self.options.dates else orders
            found = [replace(column, order=order) for order in orders]
            return found if column in self.expected.values() else [_dated(c, texts) for c in found]
        if column.kind == "time" and not column.order:
            # Beside 1:02:10, 45:30 may be in minutes. Among times of day, 13:30 is not.
            hours = [t.split(":")[0] for t in texts if re.fullmatch(r"\d+:\d\d:[\d.,]+", t)]
            past_a_day = any(re.fullmatch(r"(2[5-9]|[3-5]\d):\d\d", text) for text in texts)
            short = all(len(h.lstrip("0") if past_a_day else h) < 2 for h in hours)
            if (hours and short) or any(is_time(t) and parse_time(t) is None for t in texts):
                return [column, replace(column, order="ms")]
        return [column]

    def _is_open(self, position: int) -> bool:
        found = self.found[position]
        if len(found.left) < 2 or found.left[0].kind != "number":
            return bool(found.doubt or not found.left)
        if not found.doubt:  # whole numbers so far; with semicolons, commas may yet come
            return not self.marks and self.separator == ";"
        return len(self.marks) != 1 and ("," in found.doubt or self.separator != ",")

    def _choose(self, position: int) -> Column:
        found, expected = self.found[position], self.expected.get(position)
        if len(found.left) < 2:
            return found.left[0] if found.left else Column(self.grid.names[position], "empty")
        column, doubt = found.left[0], found.doubt
        problem = f"{self.grid.place(found.line, position)}: {doubt!r} could "
        if column.kind == "number":
            return replace(column, decimal=self._mark(found, expected, problem))
        orders = [notation.order for notation in found.left]
        if expected and expected.order in orders:
            return expected
        if not doubt:
            return replace(column, order="")
        if column.kind == "time":
            raise DataError(problem + "be hours:minutes or minutes:seconds. Write it as h:mm:ss.")
        if "." in doubt[:3]:  # nobody writes the month first with points
            return column
        problem += "have its day, month and year in more than one order. Pass "
        drop = self.options.plus(self.grid.key(position), "drop")
        raise refusal(problem + advice("dates", orders[0]) + " or", dates=orders[-1], **drop)

    def _mark(self, found: _Notations, expected: Column | None, problem: str) -> str:
        """For a column that fits both: that of the other columns, the model, or the separator."""
        doubt = found.doubt
        if len(self.marks) == 1:
            (mark,) = self.marks
            if doubt and (mark == "," or "," in doubt) and len(self.grid.notes) < 4:
                column = replace(found.left[0], decimal=mark)
                self.grid.notes.append(
                    f"{doubt!r} in {column.name!r} is read as {read_cell(column, doubt):g}, "
                    "by the other columns' decimal mark."
                )
            return mark
        points = "," not in doubt and "," not in self.marks and not found.grouped
        if not doubt or (points and self.separator == ","):
            return "."
        if expected and (points or expected.decimal == ","):
            return expected.decimal
        if points and self.separator != ";":
            return "."
        problem += "have a decimal mark or a thousands separator. Pass " + advice("decimal", ",")
        raise refusal(problem + " or", decimal=".")


# Numbers


def _are_bare(cells: tuple[str, ...]) -> bool:
    """Such cells need no cleaning, and have no gaps."""
    return bool(re.fullmatch(r"[-.\de]+", "".join(cells))) and plain_numbers(cells, ".") is not None


def _with_marks(texts: Iterable[str]) -> Iterable[str]:
    """One of each shape among the numbers that have a point or a comma."""
    shapes = set()
    for text in texts:
        if ("." in text or "," in text) and (type(text), text.translate(_SHAPE)) not in shapes:
            shapes.add((type(text), text.translate(_SHAPE)))
            yield text


def _seem_grouped(texts: Iterable[str]) -> bool:
    """As 25.500 does beside 300: what pads a fraction with zeros would have written 300.000."""
    whole = [sum(map(str.isdecimal, text)) for text in texts if "." not in text]
    return max(whole, default=0) == 3 and any(re.search(r"\.\d\d0\D*$", text) for text in texts)


def _number_or_category(name: str, counts: Counter[str]) -> Column:
    order = "K" if _has_magnitudes(name, counts) else ""
    unjoined = (text for text in counts if not re.search(r"\d-[^\W\d]", text))  # 2-door is not -2
    quantities = {text: found for text in unjoined if (found := any_number(text, bool(order)))}
    if not quantities:
        return Column(name, "category")
    unit, *others = (unit for unit, _ in Counter(q.unit for q in quantities.values()).most_common())
    if not unit and others in (["$"], ["€"], ["£"]):
        unit = others[0]
    values = {t: q.value for t, q in quantities.items() if not q.unit or same_unit(q.unit, unit)}
    words = [text for text in counts if text not in values]
    share = sum(counts[text] for text in values) / counts.total()
    usual_unit = not unit or UNIT.fullmatch(unit)
    amounts = (word in quantities and UNIT.fullmatch(quantities[word].unit) for word in words)
    if not words or (usual_unit and all(amounts)):
        are_numbers = True  # amounts in other units are no categories either
    elif len(values) <= 10 and all(map(float.is_integer, values.values())) and not order:  # codes?
        are_numbers = share > 0.5 and sum(counts[word] for word in words) < 3 and bool(usual_unit)
    else:
        most = share > 0.9 or (len(words) <= 20 and (share > 0.5 or len(values) > 3 * len(words)))
        are_numbers = most or all(is_value(word) or _AMOUNT.fullmatch(word) for word in words)
    if not are_numbers:
        return Column(name, "category")
    return Column(name, unit=unit if _is_implied(unit, quantities.values()) else "", order=order)


def _is_implied(unit: str, quantities: Collection[Quantity]) -> bool:
    """Whether the bare numbers can be in `unit` too: 7 beside 5 kg, but not 1.2 beside 500 g."""
    bare = [abs(value) for value, written in quantities if value and not written]
    rest = [abs(value) for value, written in quantities if written]
    if not (unit and bare) or not any(map(str.isalpha, unit)):
        return True
    return bool(UNIT.fullmatch(unit) and min(rest) / 10 <= np.median(bare) <= max(rest) * 10)


def _has_magnitudes(name: str, texts: Iterable[str]) -> bool:
    """Whether K and M are thousands and millions here, rather than kelvins or moles per litre."""
    suffixes, attached, certain = set(), False, False
    for text in texts:
        plain, scaled = any_number(text), any_number(text, magnitudes=True)
        if scaled and scaled != plain and (suffix := re.search(r"\d( ?)([A-Za-z]+)", text)):
            suffixes.add(suffix[2])
            attached = attached or not suffix[1]
            certain = certain or bool(scaled.unit or re.search(r"[.,]\d\d?B$", text))  # $5m, 1.5B
    if certain or suffixes - set("KmMbBGT"):
        return True
    alone = attached and not _K_OR_M_IS_A_UNIT.search(name)
    return bool(suffixes & {"K", "M"}) and (len(suffixes) > 1 or alone)


def _is_list(text: str) -> bool:
    """Numbers that start with 0 are a telephone's, or some other code."""
    return bool(_LIST.fullmatch(text)) and not (is_value(text) or re.search(r"(^|\s)0\d", text))


# Dates


def _dated(column: Column, texts: Iterable[str]) -> Column:
    """Years of two digits are put in the century that keeps them together: 55 beside 72 is 1955."""

    def days(since: str) -> list[float]:
        read = (read_cell(replace(column, unit=since), text) for text in islice(texts, 200))
        return [day for day in read if day is not None]

    if max(days(""), default=0) < _YEAR_2030 or days("") == days("1930"):
        return column
    return replace(column, unit=min(("1940", "", "1925", "1910"), key=lambda y: np.ptp(days(y))))


def _only_look_like_months(texts: Collection[str]) -> bool:
    """2011-12 beside 2012-13 is a season, and Jan-05 before Jan-06 and Jan-07 is a day."""
    years = (re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text) for text in texts)
    if all(pair and (int(pair[1]) + 1) % 100 == int(pair[2]) for pair in years):
        return True
    days = all(re.fullmatch(r"[^\W\d]+-([0-2]\d|3[01])", text) for text in texts)
    rises = [one < after for one, after in pairwise(texts) if one[:-2] == after[:-2]]
    return days and 2 * len(rises) > len(texts) and len(set(rises)) == 1


def _seem_exchanged(dates: list[str]) -> bool:
    """A sheet set to month-first makes dates of 01/02/2024, wrongly, but leaves 13/02/2024."""
    days = [int(text[8:10]) for text in dates if re.match(r"\d{4}-\d\d-\d\d", text)]
    texts = [m for text in dates if (m := re.match(r"(\d\d?)[-./](\d\d?)[-./]", text))]
    left = all(max(int(text[1]), int(text[2])) > 12 for text in texts)
    return min(len(days), len(texts)) >= 4 and left and max(days) <= 12
