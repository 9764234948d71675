"""Detecting how each column is written.

A notation is a Column: a kind with its unit, and a decimal mark or the order of a date's parts.
Every notation of the column's kind is tried on its cells, and one that fails where another does not
is ruled out. If two are left that read a cell differently, the user is asked.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from minnet.advice import advice
from minnet.data.layout import Column
from minnet.data.tables.cells import FLAGS, UNIT, any_number, clean, is_missing, is_value, same_unit
from minnet.data.tables.columns import plain_numbers, read_cell
from minnet.data.tables.dates import is_date, is_time, parse_time
from minnet.data.tables.grid import Block, Cells, Coded, Grid
from minnet.data.tables.options import Options, refusal
from minnet.errors import DataError

_SAMPLE = 2000  # different cells of a column that are looked at in each block
_DATE_NAME = re.compile(
    r"(?i:(^|[ _.])(date|datum)($|[ _.])|^(day|datetime|(year.?)?month|monat)$)|[a-z]Date$"
)
_K_OR_M_IS_A_UNIT = re.compile(
    r"(?i)temperat|kelvin|concentr|molar|(?<![a-z])(temp|conc|t)(?![a-z])"
)
_AMOUNT = re.compile(r"[<>≤≥~≈]=? ?-?[\d.,]+|-?[\d.,]+ ?(\*+|±.*|[-–/] ?[\d.,]+)|\d+ \d/\d+")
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

    def narrow(self, texts: list[str]) -> None:
        for text in texts:
            if len(self.left) == 1:
                break
            self.left = [c for c in self.left if read_cell(c, text) is not None] or self.left
        doubts = (t for t in [self.doubt, *texts] if len({read_cell(c, t) for c in self.left}) > 1)
        self.doubt = next(doubts, "") if len(self.left) > 1 else ""


class Detection:
    """`expected` holds the columns whose kind a model or the `categorical` option has fixed."""

    def __init__(self, grid: Grid, expected: Mapping[int, Column], options: Options) -> None:
        self.grid, self.expected, self.options = grid, expected, options
        self.found: dict[int, _Notations] = {}
        self.marks: set[str] = set()  # the decimal marks that some column leaves no doubt about

    def columns(self, positions: Iterable[int], first: Block, more: bool) -> dict[int, Column]:
        """Blocks after the `first` are read only while some column is in doubt."""
        for position in positions:
            self.see(position, first)
        if more and (unsettled := self._unsettled(positions)):
            for block in self.grid.blocks(dict.fromkeys(unsettled, "")):
                for position in unsettled:
                    self.see(position, block)
                if not (unsettled := self._unsettled(unsettled)):
                    break
        return {position: self._choose(position) for position in positions}

    def see(self, position: int, block: Block) -> list[Column]:
        """The notations that are left after these rows."""
        found, cells = self.found.setdefault(position, _Notations()), block.columns[position]
        expected, name = self.expected.get(position), self.grid.names[position]
        if expected and expected.kind in ("category", "flag"):
            found.left = [expected]
        elif not found.left and (bare := self._bare(cells, expected or Column(name))):
            found.left = bare
        else:
            counts = self._count(cells)
            if not found.left and (counts or expected or isinstance(cells, np.ndarray)):
                found.left = self._spellings(expected or self._kind(position, counts), counts)
            numbers, doubt = len(found.left) > 1 and found.left[0].kind == "number", found.doubt
            found.narrow([text for text in counts if not numbers or "." in text or "," in text])
            if numbers and len(found.left) == 1:
                self.marks.add(found.left[0].decimal)
            if found.doubt and found.doubt != doubt:
                found.grouped = numbers and not expected and _seem_grouped(counts)
                found.line = block.lines[[*map(clean, Coded.of(cells))].index(found.doubt)]
        return found.left

    def _bare(self, cells: Cells, column: Column) -> list[Column]:
        """The notations of numbers that need no closer look, and none for any other cells."""
        if _DATE_NAME.search(column.name):
            return []
        if isinstance(cells, np.ndarray):
            return [replace(column, decimal=".")]
        if column.kind != "number" or self.options.missing or is_missing(cells[0].strip()):
            return []
        if not isinstance(cells, tuple) or plain_numbers(cells, ".") is None:
            return []
        if self.marks == {"."} and self.grid.separator != ";":
            return [replace(column, decimal=".")]
        return [] if "." in "".join(cells) else self._spellings(column, Counter())

    def _count(self, cells: Cells) -> Counter[str]:
        """How often each of the first different cells occurs, without the gaps."""
        if isinstance(cells, tuple) and not self.options.missing:
            numbers = plain_numbers(cells, ".")
            if numbers is not None and not np.isnan(numbers).any() and " " not in "".join(cells):
                return Counter(cells[:_SAMPLE])
        coded, counts = Coded.of(cells), Counter[str]()
        for text, times in zip(coded.texts[:_SAMPLE], np.bincount(coded.codes), strict=False):
            if not (is_missing(text := clean(text)) or text in self.options.missing):
                counts[text] += int(times)
        return counts

    def _kind(self, position: int, counts: Counter[str]) -> Column:
        """A few odd cells among values do not make a category: reading them will name them."""
        name, total = self.grid.names[position], counts.total()
        as_numbers = (read_cell(Column(name, "date"), text) for text in counts)
        if (
            counts and _DATE_NAME.search(name) and all(as_numbers)
        ):  # 20240131, 202401, a sheet's 45322
            return Column(name, "date")
        if not counts or plain_numbers(list(counts), ".") is not None:
            return Column(name)
        if all(text.lower() in FLAGS for text in counts):
            return Column(name, "flag")
        dated = [text for text in counts if is_date(text)]
        timed = [text for text in counts if is_time(text)]
        if timed:  # then 45m is one too
            timed = [text for text in counts if parse_time(text, "ms", lone=True) is not None]
        dates, times = (sum(counts[text] for text in texts) for texts in (dated, timed))
        if max(dates, times) > total / 2 and not all(map(_is_season, counts)):
            self._refuse_swapped(name, dated)
            return Column(name, "date" if dates >= times else "time")
        if 2 * sum(map(_is_list, counts)) > len(counts) > 1:
            key = self.grid.key(position)
            raise refusal(
                f"{self.grid.title}: each cell of {name!r} holds a list of numbers "
                f"({next(iter(counts))[:30]!r}). Give each number a column, or pass",
                drop=self.options.plus("drop", key),
                categorical=self.options.plus("categorical", key),
            )
        return _number_or_category(name, counts)

    def _refuse_swapped(self, name: str, dates: list[str]) -> None:
        """A sheet set to month-first makes dates of 01/02/2024, wrongly, but leaves 13/02/2024."""
        days = [int(text[8:10]) for text in dates if re.match(r"\d{4}-\d\d-\d\d", text)]
        texts = [m for text in dates if (m := re.match(r"(\d\d?)[-./](\d\d?)[-./]", text))]
        left = all(max(int(text[1]), int(text[2])) > 12 for text in texts)
        if min(len(days), len(texts)) >= 4 and left and max(days) <= 12:
            raise DataError(
                f"{self.grid.title}: in {name!r}, only the dates whose day and month could be "
                "exchanged are stored as dates, so a spreadsheet has probably exchanged them. "
                "Read the file that it imported instead."
            )

    def _spellings(self, column: Column, counts: Counter[str]) -> list[Column]:
        if column.kind == "number":
            marks = self.options.decimal or ".,"
            return [Column(column.name, "number", m, column.unit, column.order) for m in marks]
        if column.kind == "date":
            given = self.options.dates and [self.options.dates]
            pairs = all(re.match(r"\d\d-\d\d-\d\d\b", text) for text in counts)
            orders = ("dmy", "mdy", "ymd") if pairs or column.order == "ymd" else ("dmy", "mdy")
            return [replace(column, order=order) for order in given or orders]
        if column.kind == "time" and not column.order:
            # Beside 1:02:10, 45:30 may be in minutes. Among times of day, 13:30 is not.
            hours = [
                text.split(":")[0] for text in counts if re.fullmatch(r"\d+:\d\d:[\d.,]+", text)
            ]
            past_a_day = any(re.fullmatch(r"(2[5-9]|[3-5]\d):\d\d", text) for text in counts)
            short = all(len(h.lstrip("0") if past_a_day else h) < 2 for h in hours)
            if (hours and short) or any(read_cell(column, text) is None for text in counts):
                return [column, replace(column, order="ms")]
        return [column]

    def _unsettled(self, positions: Iterable[int]) -> list[int]:
        def settled(found: _Notations) -> bool:
            if len(found.left) < 2 or found.left[0].kind != "number":
                return bool(found.left) and not found.doubt
            if not found.doubt:  # whole numbers so far; with semicolons, commas may yet come
                return bool(self.marks) or self.grid.separator != ";"
            return len(self.marks) == 1 or ("," not in found.doubt and self.grid.separator == ",")

        return [position for position in positions if not settled(self.found[position])]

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
        drop = self.options.plus("drop", self.grid.key(position))
        raise refusal(problem + advice("dates", orders[0]) + " or", dates=orders[-1], drop=drop)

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
        if not doubt or (points and self.grid.separator == ","):
            return "."
        if expected and (points or expected.decimal == ","):
            return expected.decimal
        if points and self.grid.separator != ";":
            return "."
        problem += "have a decimal mark or a thousands separator. Pass " + advice("decimal", ",")
        raise refusal(problem + " or", decimal=".")


def _number_or_category(name: str, counts: Counter[str]) -> Column:
    order = "K" if _has_magnitudes(name, counts) else ""
    unjoined = (text for text in counts if not re.search(r"\d-[^\W\d]", text))  # 2-door is not -2
    quantities = {text: found for text in unjoined if (found := any_number(text, bool(order)))}
    units = Counter(quantity.unit for quantity in quantities.values())
    if not units:
        return Column(name, "category")
    unit, *others = (unit for unit, _ in units.most_common())
    if not unit and len(others) == 1 and others[0] in ("$", "€", "£"):
        unit = others[0]
    number = Column(name, unit=unit, order=order)
    values = {t: q.value for t, q in quantities.items() if not q.unit or same_unit(q.unit, unit)}
    words = [text for text in counts if text not in values]
    # Amounts in other units or notations are no categories either.
    amounts = [t for t in words if t in quantities and UNIT.fullmatch(quantities[t].unit)]
    if len(amounts) == len(words) and (not words or not unit or UNIT.fullmatch(unit)):
        return number
    share = sum(counts[text] for text in values) / counts.total()
    if len(values) <= 10 and all(value.is_integer() for value in values.values()):  # codes, perhaps
        rare = sum(counts[word] for word in words) < 3
        strays = share > 0.5 and rare and (not unit or bool(UNIT.fullmatch(unit)))
    elif len(words) <= 20:
        strays = share > 0.5 or len(values) > 3 * len(words) or _are_amounts(words)
    else:
        strays = share > 0.9 or _are_amounts(words)
    return number if strays else Column(name, "category")


def _seem_grouped(texts: Iterable[str]) -> bool:
    """As 25.500 does beside 300: what pads a fraction with zeros would have written 300.000."""
    digits = [re.sub(r"[^\d.]", "", text) for text in texts]
    whole = [len(number) for number in digits if "." not in number]
    return max(whole, default=0) == 3 and any(re.search(r"\.\d\d0$", number) for number in digits)


def _is_list(text: str) -> bool:
    """Numbers that start with 0 are a telephone's, or some other code."""
    return bool(_LIST.fullmatch(text)) and not (is_value(text) or re.search(r"(^|\s)0\d", text))


def _is_season(text: str) -> bool:
    """2011-12 is no month among 2012-13 and the like."""
    years = re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text)
    return bool(years and (int(years[1]) + 1) % 100 == int(years[2]))


def _are_amounts(texts: list[str]) -> bool:
    return all(is_value(text) or _AMOUNT.fullmatch(text) for text in texts)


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
