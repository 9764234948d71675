"""Finding the table among a file's rows: titles, the header, units, the data."""

import itertools
import re
from collections import Counter
from functools import partial

import numpy as np

from minnet.data.tables.arrow import read_blocks
from minnet.data.tables.body import Body
from minnet.data.tables.cells import UNIT, is_missing, is_value, loosely, parse_number
from minnet.data.tables.dates import is_date
from minnet.data.tables.grid import Grid, check_width
from minnet.data.tables.lines import Line, Lines, head_of, preamble, usual_length
from minnet.data.tables.options import Request, refusal
from minnet.errors import DataError
from minnet.notices import listing, plural

_HEAD_COLUMNS = 60  # looked at to find the header: this many from each end
_HEADER_ROWS = 3  # at most so many make up the names
_YEAR = re.compile(r"(19|20)\d\d")
_DESCRIBES = re.compile(rf"{UNIT.pattern}|[\[(].*[\])]|-|[KNVAW]|\w+/\w+|(?i:int|float|str)\w*")


def find_table(lines: Lines) -> Grid:
    request = lines.request
    header, layout = request.options.header, request.wanted and request.wanted.layout
    if header is None and layout and not layout.named:
        words = all(column.kind == "category" for column in layout.columns)
        header = False if words else None  # a few rows of words look like a header
    given = None if isinstance(header, bool) else header
    head = head_of(line for line in lines.read() if line.number > (given or 0))
    if not head:
        raise DataError(f"{lines.title} is empty")
    check_width(lines.title, max(len(line.cells) for line in head))
    settings = head[: preamble(head) if given is None and not request.former else 0]
    del head[: len(settings)]
    if lines.dialect is None:
        longest = max(line.filled for line in head)
        head = [Line(line.number, (line.cells + [""] * longest)[:longest]) for line in head]
    top = _Top(head, request.former)
    at, start = top.divide(header, set(map(loosely, request.names)))
    if start >= len(head):
        raise DataError(f"{lines.title} has a header but no rows of data")
    data = [line for line in head[start:] if top.fits(line)] or head[start:]
    above = [] if at is None else [head[at]] if request.former else _header_rows(head[:start], at)
    if not above and start and header is None and lines.dialect:
        above = _misfit_header(head[start - 1], head[start], lines.dialect.separator, top.used)
    names, width = None, max(line.filled for line in data)
    if above:
        names = _names(lines, Line(above[0].number, _joined(above)), data)
        width = _named_width(names, data, request)
        names = (names + [""] * width)[:width]
    elif top.length in request.widths:  # its last cells are blank, not absent
        width = max(width, top.length)
    elif width < top.length:
        lines.notes.append("Empty columns at the end are not counted.")
    numbers = [line.number for line in above]
    if skipped := [line.number for line in settings + head[:start] if line.number not in numbers]:
        word = plural(len(skipped), lines.word)
        lines.notes.append(f"Skipped {word} {listing(skipped)} (above the data).")
    labels = [line for line in head[:start] if above and top.fits(line)]
    body = Body(lines, head[start].number, width, above + labels, data)
    grid = Grid(lines.title, names, width, partial(read_blocks, body), lines.word)
    grid.notes = lines.notes
    grid.options = lines.options | {"header": numbers[0] - 1 if above else False}
    grid.header_rows = [line.cells for line in labels if len(labels) > 1]
    return grid


def _named_width(names: list[str], data: list[Line], request: Request) -> int:
    """Columns that are mostly empty hold remarks, if they lie beyond the names or beyond a gap."""
    usual = sorted(line.filled for line in data)[len(data) // 2]
    unnamed = (at for at, name in enumerate(names) if not name)
    gaps = [at for at in unnamed if not any(line.cell(at) for line in data)]
    end = next((at for at in gaps if at >= usual), len(names))
    if request.former or not set(request.known_words).isdisjoint(names[end:]):
        return max(len(names), usual)
    right = names[gaps[-1] + 1 :] if gaps and not (request.wanted or request.options.drop) else []
    if len(right) > 1 and names[: gaps[-1]][-len(right) :] == right:
        problem = f"{request.origin.name} has tables side by side, each of {listing(right)}."
        raise refusal(f"{problem} Put one below the other, or leave columns out with", drop=...)
    return max(end, usual)


def _header_rows(above: list[Line], at: int) -> list[Line]:
    """The fewest rows around the header at `at` that tell the most columns apart."""

    def belongs(position: int) -> bool:
        line = above[position]
        if position > at:
            return not _is_units(line)
        spread = len(line.cells) >= above[at].filled or "" in line.cells[: line.filled]
        widest = max(len(above[at].cells), above[at].filled + 1)
        return position == at or (spread and 1 < line.filled <= widest)

    runs = [
        above[first : first + size]
        for size in range(1, _HEADER_ROWS + 1)
        for first in range(max(0, at - size + 1), min(at, len(above) - size) + 1)
        if all(map(belongs, range(first, first + size)))
        and (size == 1 or above[first + size - 1].number - above[first].number < size)
    ]
    return max(runs, key=lambda rows: len({*_joined(rows)} - {""}))


def _joined(rows: list[Line]) -> list[str]:
    """Each column's lowest name. If those repeat, the groups above them come first: "left x"."""
    if len(rows) == 1:
        return rows[0].cells
    columns = [list(c) for c in itertools.zip_longest(*(r.cells for r in rows), fillvalue="")]
    lowest = [next(filter(None, reversed(column)), "") for column in columns]
    repeated = {name for name, times in Counter(lowest).items() if name and times > 1}
    if not repeated:
        return lowest
    for (left, column), name in zip(itertools.pairwise(columns), lowest[1:], strict=True):
        for level in range(len(rows) - 1):  # a group is written once, above its first column
            if name in repeated and not column[level] and any(column[level + 1 :]):
                column[level] = left[level] if column[:level] == left[:level] else ""
    return [" ".join(dict.fromkeys(filter(None, column))) for column in columns]


def _is_units(line: Line) -> bool:
    cells = [cell for cell in line.cells[:_HEAD_COLUMNS] if cell]
    return 2 * sum(bool(_DESCRIBES.fullmatch(cell)) for cell in cells) > len(cells)


def _misfit_header(line: Line, below: Line, separator: str, width: int) -> list[Line]:
    """What seemed a title may be the header: with another separator, or with names lacking."""
    for names in (separator.join(line.cells).split(other) for other in "\t;,|"):
        if len(names) == width > 1 and all(names):
            return [Line(line.number, [name.strip(' "') for name in names])]
    words = all(cell and not is_value(cell) for cell in line.cells) and not line.is_remark
    several = len(line.cells) > 1 and separator != " "
    return [line] if words and several and line.number + 1 == below.number else []


def _names(lines: Lines, header: Line, data: list[Line]) -> list[str]:
    names = header.cells[: header.filled]
    width = max(line.filled for line in data)
    if names[0] == "#" and len(names) == width + 1:  # as np.savetxt writes it
        names = names[1:]
    names[0] = names[0].removeprefix("# ")
    if len(header.cells) < width:
        row_names = len({line.cells[0] for line in data}) == len(data)
        part_of_a_cell = r"\." if lines.request.former else r"\.|^[(\[]"
        whole = not any(re.search(part_of_a_cell, line.cells[0]) for line in data)
        if len(names) == width - 1 and row_names and whole:  # as R writes it
            return ["", *names]
        raise refusal(
            f"{lines.title}: the header on {lines.word} {header.number} has {len(names)} names, "
            f"but the rows have {width} cells. Name every column, and put quotes around cells "
            "that hold the separator; or if this is a title, pass",
            header=False,
        )
    return names


class _Top:
    """Tells the rows above the data by their having words where the data has values."""

    def __init__(self, head: list[Line], former: bool) -> None:
        self.head, self.former = head, former
        self.length = usual_length(head)
        self.rows = [line for line in head if len(line.cells) == self.length]
        self.used = max(line.filled for line in self.rows)
        lower = self.rows[len(self.rows) // 2 :][-30:]
        everywhere = range(self.used)
        self.valued: list[int] = []  # columns of numbers, dates or times
        self.worded: list[int] = []
        for column in sorted({*everywhere[:_HEAD_COLUMNS], *everywhere[-_HEAD_COLUMNS:]}):
            cells = [row.cells[column] for row in lower if not is_missing(row.cells[column])]
            if cells:
                mostly_values = 2 * sum(map(is_value, cells)) > len(cells)
                (self.valued if mostly_values else self.worded).append(column)

    def fits(self, line: Line) -> bool:
        return line.filled <= self.length and len(line.cells) >= self.used

    def divide(self, has_header: bool | int | None, known: set[str]) -> tuple[int | None, int]:
        """The positions in `head` of the header, if any, and of the first row of data."""
        if not isinstance(has_header, bool | None):  # `head` starts with it
            return 0, 1 + len(list(itertools.takewhile(self._is_label, self.head[1:])))
        labels: list[int] = []  # positions of the rows that could be the header
        first = None  # of the first row that could be data
        for position, line in enumerate(self.head):
            values, words = self._count(line)
            cells = sum(map(bool, line.cells))
            if not self.fits(line):
                if values > words and not line.is_remark and first is None:
                    first = position  # a damaged row, unless a header follows
                if abs(line.filled - self.used) <= 1 and cells > 1 and not labels and not values:
                    labels.append(position)
                continue
            sparse = cells <= min(2, self.used // 2) and cells < len(self.valued + self.worded)
            if self._is_label(line) and not (sparse and not labels):
                labels.append(position)
                first = None
            elif sparse and not labels:
                first = position if first is None and values and not words else first
            else:
                first = position if first is None else first
                break
        if first is None:
            first = labels[-1] + 1 if labels else 0
        if has_header is False:
            fitting = [position for position in labels if self.fits(self.head[position])]
            return None, fitting[0] if fitting else first
        if labels:
            best = max(labels, key=lambda at: self._merit(at, labels, known))
            if self.fits(self.head[best]) or not self._is_header(first, known):
                return best, max(first, best + 1)
        if has_header or self._is_header(first, known):
            return first, first + 1
        return None, first

    def _is_label(self, line: Line) -> bool:
        """Whether it has words where the data has values, numbers the columns, or dates them."""
        values, words = self._count(line)
        if not self.fits(line):
            return False
        if words > values or self.former:
            return words > values and not self._is_sample(line)
        numbers = [cell.strip("()") for cell in line.cells[: self.used]]
        odd = line.cells[0].startswith("(") or any(numbers[at].isdecimal() for at in self.worded)
        if odd and self.used > 2 and numbers == [str(at + 1) for at in range(self.used)]:
            return True
        years = [
            at for at in self.valued if _YEAR.fullmatch(line.cells[at]) or is_date(line.cells[at])
        ]
        below = [row.cells[at] for row in self.rows[-20:] if row is not line for at in years]
        if len(years) < max(values, 2) or len(below) < 4 * len(years):
            return False
        return not any(re.match(r"[12]\W?\d{3}\b", cell) or is_date(cell) for cell in below)

    def _count(self, line: Line) -> tuple[int, int]:
        """How many values, and how many words, the row has in the columns of values."""
        cells = [line.cells[column] for column in self.valued if column < len(line.cells)]
        cells = [cell for cell in cells if not is_missing(cell)]
        values = sum(map(is_value, cells))
        return values, len(cells) - values

    def _merit(self, at: int, labels: list[int], known: set[str]) -> tuple[int, ...]:
        line = self.head[at]
        names = {loosely(cell) for cell in line.cells if cell}
        if self.former:
            return self.fits(line), len(names & known), len(names)
        units = at != labels[0] and _is_units(line)
        apart = self.head[labels[-1]].number - line.number > labels[-1] - at  # by a blank line
        return self.fits(line), len(names & known), not units, len(names), not apart

    def _is_sample(self, line: Line) -> bool:
        """Whether its words are those that rows of data have in the same columns."""

        def recurs(column: int) -> bool:
            rows = (r for r in self.rows if r is not line and r.cells[column] == line.cells[column])
            return any(values >= words for values, words in map(self._count, rows))

        recurring = sum(recurs(column) for column in self.worded if line.cells[column])
        return 2 * recurring > len(self.worded) or (recurring > 0 and not self.valued)

    def _stands_apart(self, line: Line, column: int) -> bool:
        """Whether its number is far from those of the other rows, which are enough to tell."""
        parsed = [parse_number(row.cells[column], ".") for row in self.rows if row is not line]
        below = [quantity.value for quantity in parsed if quantity]
        if len(below) < 8 or not (own := parse_number(line.cells[column], ".")):
            return False
        return abs(2 * own.value - min(below) - max(below)) > 3 * (max(below) - min(below))

    def _is_header(self, position: int, known: set[str]) -> bool:
        """For a first row with no telling words: all text, or names such as 2019, 2020, 2021."""
        if position >= len(self.head) or not self.fits(self.head[position]):
            return False
        line = self.head[position]
        if 2 * len({loosely(cell) for cell in line.cells} & known) > len(known):
            return True
        if self._is_sample(line) or (len(self.rows) < 2 and (known or self.valued)):
            return False
        if not self.valued:
            return True
        words = Counter(row.cells[at] for row in self.rows for at in self.worded[-1:])
        only_its_word_is_rare = list(words.values()).count(1) == 1
        apart = len(self.valued) > 1 and all(self._stands_apart(line, at) for at in self.valued)
        if apart and only_its_word_is_rare and words[line.cells[self.worded[-1]]] == 1:
            return True
        parsed = [parse_number(line.cells[column], ".") for column in self.valued]
        steps = np.diff([quantity.value for quantity in parsed if quantity]).tolist()
        values, names = self._count(line)
        if len(steps) < 2 or min(steps) <= 0 <= max(steps):
            return values == names > 0
        if names or self.worded:
            regular = len(set(steps)) <= 2 and len(steps) > len(set(steps))
            return bool(names) or (regular and only_its_word_is_rare)
        counts_up = line.cells[: self.used] == [str(column) for column in range(self.used)]
        return apart or (counts_up and any("." in cell for cell in self.rows[-1].cells))
