"""The rows of data in blocks, without blank rows, remarks, repeated headers, totals and notes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np

from minnet import older
from minnet.data.dataset import Array
from minnet.data.tables.cells import (
    any_number,
    clean,
    is_missing,
    is_value,
    parse_number,
    plain_numbers,
)
from minnet.data.tables.dates import is_date
from minnet.data.tables.grid import BLOCK_CELLS, Block
from minnet.data.tables.lines import Line, Lines
from minnet.data.tables.options import refusal
from minnet.notices import counted, listing, plural

_LONGEST_FOOTER = 30  # rows
_ROUNDING = 0.005  # the largest share by which rounding parts a total from the sum of its parts
_MOST_DECIMALS = 6
_SUMMARY = re.compile(
    r"(?:(?:.+ |sub-?)?totals?|(?:sub-?)?totals? .+|sum|(?:zwischen|gesamt)?summe|(?:ins)?gesamt"
    r"|totale|totaal|mean|average|avg|median|mittelwert|moyenne|std?\.? ?dev\.?)(?: ?[(±].*)?:?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?:min|max)(?:imum)?|count|n|sd|std|sem?|var(?:iance)?", re.IGNORECASE)


class Body:
    """`above` are the rows of the header, and `sample` the first regular rows from `start` on."""

    def __init__(
        self, lines: Lines, start: int, width: int, above: list[Line], sample: list[Line]
    ) -> None:
        self.lines, self.start, self.width, self.block_cells = lines, start, width, BLOCK_CELLS
        self.former, known = lines.request.former, lines.request.known_words
        self.length = max(width, len(sample[len(sample) // 2].cells))  # with a margin at the end
        self.filled = min(width, sorted(line.filled for line in sample)[len(sample) // 2])
        self.headers = [line.cells[: line.filled] for line in above]
        self.first_names = {"", *(cells[0] for cells in self.headers)}
        self.first_cells = {line.cells[0].lower() for line in sample[:-1]}
        full = [line for line in sample if line.filled >= self.filled]
        marked = [at for at, line in enumerate(full) if _SUMMARY.fullmatch(_label(line)[1])]
        plain = [line for at, line in enumerate(full) if at not in marked]
        columns = list(zip(*(line.cells[: min(50, width)] for line in plain[:20]), strict=False))
        self.valued = {at for at, c in enumerate(columns) if 2 * sum(map(is_value, c)) > len(c)}
        self.worded = {at for at, c in enumerate(columns) if all(c)} - self.valued
        self.counted = all(line.cells[0].isdecimal() for line in plain)
        self.grouped = _group_columns(plain) if above and not self.former else 0
        # The labels of rows that are mostly seen to add up others.
        labelled = Counter(_label(full[at])[1] for at in marked)
        sums = Counter(_label(full[at])[1] for at in self._sums(full, marked) if at in marked)
        self.totals = {label for label in sums if 2 * sums[label] > labelled[label]} - set(known)
        # A word such as Average is a category if it stands in a row like any other, amid the data.
        plain = [line for line in plain if not _STATISTIC.fullmatch(_label(line)[1])]
        self.categories = {*known, *(_label(line)[1] for line in plain)}
        amid = [line for line in full if plain and line.number < plain[-1].number]
        self.categories |= {_label(line)[1] for line in amid if not self.is_subtotal(line)}

    def gather(
        self, lines: Iterator[Line], to_end: bool = True, whole: bool = False
    ) -> Iterator[Block]:
        """The data among `lines`, which may run `to_end` of the file, or be the `whole` of it."""
        rows, size = self._rows(lines, to_end), max(4, self.block_cells // max(self.width, 4))
        rows = self._filled_down(rows) if self.grouped else rows
        while part := list(itertools.islice(rows, size)):
            if whole and len(part) < size:
                part = self._without_sums(part)
            numbers, whole = [line.number for line in part], False
            yield Block(list(zip(*(line.cells for line in part), strict=True)), numbers)
            del part  # before the next is made

    def _filled_down(self, rows: Iterator[Line]) -> Iterator[Line]:
        where = "first column" if self.grouped == 1 else f"first {self.grouped} columns"
        self._note(f"An empty cell in the {where} is read as the one above it.")
        names = [""] * self.grouped
        for line in rows:
            names = line.cells[: self.grouped] = [line.cell(at) or n for at, n in enumerate(names)]
            yield line

    def _rows(self, lines: Iterator[Line], to_end: bool) -> Iterator[Line]:
        footer: list[Line] = []  # rows that are a footer if no data follows them
        subtotals: list[Line] = []
        empty = 0  # the first row of empty cells, as against a blank line; -1 once it is noted

        def amid_the_data(rows: list[Line]) -> Iterator[Line]:
            for row in rows:
                if self.former or not self.is_subtotal(row):
                    yield row if len(row.cells) == self.width else self._fit(row)
                elif len(subtotals) < _LONGEST_FOOTER:
                    subtotals.append(row)

        for line in lines:
            if line.number < self.start:
                continue
            cells = line.cells
            if footer or len(cells) != self.width or not cells[-1] or self.is_odd(cells[0]):
                if self.is_filler(line):
                    if not (empty or line.filled) and max(len(cells), 1) == self.width:
                        empty = line.number
                    continue
                if len(footer) < _LONGEST_FOOTER and self._may_be_footer(line, footer):
                    footer.append(line)
                    continue
                yield from amid_the_data([*footer, line])
                footer.clear()
            else:
                yield line
            if empty > 0:
                self._note(f"Skipped empty rows amid the data, from {self.lines.word} {empty}.")
                empty = -1
        if to_end:
            self._skipped(footer, "below the data")
        else:
            yield from amid_the_data(footer)
        self._skipped(subtotals, "totals")

    def _skipped(self, rows: list[Line], what: str) -> None:
        if rows:
            numbers = listing(row.number for row in rows)
            self._note(f"Skipped {plural(len(rows), self.lines.word)} {numbers} ({what}).")

    def _note(self, note: str) -> None:
        if note not in self.lines.notes and len(self.lines.notes) < 10:
            self.lines.notes.append(note)

    def is_odd(self, first: str) -> bool:
        """Whether a full row that starts so needs a closer look."""
        first = first.strip()
        if first in self.first_names or first.startswith(("---", "===")):
            return True
        return first[0].isalpha() and bool(_SUMMARY.fullmatch(first) or _STATISTIC.fullmatch(first))

    def is_filler(self, line: Line) -> bool:
        filled = line.filled
        if line.is_blank or (line.is_remark and (len(line.cells) != self.width or filled == 1)):
            return not (filled == 1 == self.width == len(line.cells))
        return list(map(clean, line.cells[:filled])) in self.headers

    def is_subtotal(self, line: Line) -> bool:
        """A row labelled as a total that cannot be a sample, wherever it stands."""
        at, label = _label(line)
        if label in self.totals or label in self.categories or not _SUMMARY.fullmatch(label):
            return label in self.totals
        blanks = not all(map(line.cell, self.worded))
        of_what = re.sub(r"(?i)^total (for )?| total$", "", label)  # as in "North total"
        only_totals = of_what in self.categories or re.match("(?i)sub|zwischen|grand", label)
        return at in self.valued or blanks or line.filled < self.filled or bool(only_totals)

    def _may_be_footer(self, line: Line, footer: list[Line]) -> bool:
        at, label = _label(line)
        if self.former:
            return older.may_be_footer(self, line, label)
        if _SUMMARY.fullmatch(label):
            return label in self.totals or label not in self.categories or line.filled < self.filled
        if _STATISTIC.fullmatch(label) and (footer or at in self.valued):
            return True
        texts = [text for text in map(clean, line.cells) if not is_missing(text)]
        if len(line.cells) == 1 < self.width and re.match(r"\(\d+ rows", label):  # from a database
            return True
        if self.width == 1 or not texts or is_value(label) or label in self.categories:
            return False
        if label.endswith(":") or re.match(r"\*|(?i:source|note)s?\b", label):
            return len(texts) < self.width or not any(map(is_value, texts))
        if len(texts) == 1:
            return " " in label or (at in self.valued and self.width > 2)
        return " " in label and len(line.cells) < self.width and not any(map(is_value, texts))

    def _without_sums(self, rows: list[Line]) -> list[Line]:
        """Whatever their labels: at either end, or in rows that stand out, if most are sums."""
        marked = [
            at
            for at, (above, line) in enumerate(itertools.pairwise(rows), 1)
            if (line.number > above.number + 1 and not any(map(is_date, line.cells[:50])))
            or not all(map(line.cell, {0, *self.worded}))
            or line.cells[0].startswith(above.cells[0] + " ")
        ]
        sums = self._sums(rows, marked)
        if 2 * len(sums) < len(marked):
            sums &= {0, len(rows) - 1}
        self._skipped([rows[at] for at in sorted(sums)], "the sums")
        return [line for at, line in enumerate(rows) if at not in sums]

    def _sums(self, rows: list[Line], marked: list[int]) -> set[int]:
        """Of the `marked` rows and the first and last, those that add up or average others."""
        marks, numbers = set(marked), cache(lambda column: _numbers(rows, column))

        def sums_up(at: int, others: Array | slice) -> bool:
            evidence = float(at in marks)  # a column that adds up is worth as much as a mark
            for column in sorted(self.valued):
                if not any_number(rows[at].cell(column)):
                    continue
                stated, parts = numbers(column)[at], numbers(column)[others]
                parts = parts[np.isfinite(parts)]
                count, least = np.count_nonzero(parts), 2 if at in marks else 4
                if count >= least and _adds_up(parts, stated):
                    evidence += bool(stated)
                elif at in marks and count >= 4 and abs(parts.mean() - stated) < parts.std() / 100:
                    evidence += 0.5
                else:
                    return False
            return evidence >= 2

        plain, ends = np.setdiff1d(range(len(rows)), marked), {0, len(rows) - 1} if rows else set()
        runs = {at: slice(before + 1, at) for before, at in itertools.pairwise([-1, *marked])}
        with np.errstate(all="ignore"):
            totals = {at for at in ends.union(marked[-3:]) if sums_up(at, plain[plain != at])}
            return totals | {at for at, run in runs.items() if sums_up(at, run)}

    def _fit(self, line: Line) -> Line:
        """In a sheet, or a file saved from one, cells to the right of the header are remarks."""
        is_sheet, beyond = self.lines.dialect is None, line.filled > self.width
        if beyond and self.headers and (is_sheet or len(line.cells) == self.length):
            self._note(f"Skipped the cells to the right of the {self.width} named columns.")
        elif beyond or (len(line.cells) < self.width and not is_sheet):
            raise refusal(
                f"{self.lines.title}, {self.lines.word} {line.number} has "
                f"{counted(len(line.cells), 'cell')}, but the table has "
                f"{counted(self.width, 'column')}: "
                f"{listing(line.cells)}. Mend or remove it; a cell that holds the separator needs "
                "quotes. If the separator or header was misjudged, pass",
                separator=...,
                header=...,
            )
        return Line(line.number, (line.cells + [""] * self.width)[: self.width])


def _adds_up(parts: Array, total: float) -> bool:
    """But for the rounding of each number, by half of its last digit."""
    off = abs(parts.sum() - total)
    if not off <= _ROUNDING * abs(total):
        return False
    return bool(off <= (len(parts) + 1) / 2 * max(_last_digit(parts), _last_digit(total)))


def _last_digit(values: Array | float) -> float:
    """What the last digit is worth, in the most exact of these numbers."""
    exact = (n for n in range(_MOST_DECIMALS) if np.all(np.round(values, n) == values))
    return 10.0 ** -next(exact, _MOST_DECIMALS)


def _numbers(rows: list[Line], column: int) -> Array:
    texts = [row.cell(column) for row in rows]
    mark = "," if re.search(r",(\d\d?|\d{4,})\b", " ".join(texts)) else "."
    if (bare := plain_numbers(texts, mark)) is not None:
        return bare
    return np.array([(parse_number(text, mark) or [np.nan])[0] for text in texts])


def _group_columns(rows: list[Line]) -> int:
    """How many columns on the left name each group once, as merged cells are exported."""
    count, starts = 0, {0}
    while True:
        names = {at: name for at, row in enumerate(rows) if (name := row.cell(count))}
        numbers = [number.value for number in map(any_number, names.values()) if number]
        measured = (np.diff(numbers) != 1).any()  # years and trials count up
        once = count or len(set(names.values())) == len(names)  # inner names recur in each group
        if measured or not (once and starts <= names.keys() and 1 < len(names) <= len(rows) / 2):
            return count
        count, starts = count + 1, set(names)


def _label(line: Line) -> tuple[int, str]:
    """The first cell that holds anything, and its position."""
    return next(((at, text) for at, text in enumerate(map(clean, line.cells)) if text), (0, ""))
