"""The rows of a text file or a sheet, before it is known which of them are data."""

import csv
import io
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from minnet.data.decoding import Chunk
from minnet.data.tables.cells import clean, is_missing, is_value
from minnet.data.tables.grid import BLOCK_CELLS
from minnet.data.tables.options import Request
from minnet.errors import DataError

_HEAD_ROWS = 200  # looked at to find the dialect and the header
_RULE = re.compile(r"[-=:+| ]*(---|===)[-=:+| ]*")


@dataclass(slots=True)
class Line:
    number: int  # counted from 1
    cells: list[str]

    def cell(self, position: int) -> str:
        """Clean, and empty beyond the end."""
        return clean(self.cells[position]) if position < len(self.cells) else ""

    @property
    def filled(self) -> int:
        """The length without the blank cells at the end."""
        length = len(self.cells)
        while length and not clean(self.cells[length - 1]):
            length -= 1
        return length

    @property
    def is_remark(self) -> bool:
        first = self.cells[0].lstrip()
        return first.startswith(("#", "```", "//", "%", "@")) and not is_missing(first)

    @property
    def is_blank(self) -> bool:
        """Whether it holds nothing, or only a rule such as -----."""
        return not self.filled or bool(_RULE.fullmatch("".join(self.cells[:20])[:200]))


@dataclass(frozen=True)
class Dialect:
    separator: str  # " " is any run of blanks
    quote: str = '"'  # or none
    escape: str | None = None
    padding: str = ""  # that ends the lines, from a spreadsheet that split them at another mark
    spaced: bool = False  # blanks may follow a closing quote
    aligned: bool = False  # single blanks are part of a cell

    @property
    def is_usual(self) -> bool:
        return self.quote == '"' and not (self.escape or self.aligned)

    def split(self, chunks: Iterable[Chunk], title: str) -> Iterator[Line]:
        """Rows of any length, with their line numbers."""
        numbers: list[int] = []  # the lines of the row being read

        def texts() -> Iterator[str]:
            for chunk in chunks:
                for number, text in enumerate(io.StringIO(self.unpadded(chunk.text)), chunk.number):
                    numbers.append(number)
                    yield text

        rows: Iterable[list[str]] = csv.reader(
            texts(),
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.separator != " ",
            strict=True,  # or a stray quote would swallow the rows after it without a word
        )
        if self.separator == " ":
            more = r"(?: \S+)*" if self.aligned else ""
            cell = re.compile(rf"{self.quote}([^{self.quote}]*){self.quote}|(\S+{more})")
            rows = ([quoted or bare for quoted, bare in cell.findall(text)] for text in texts())
        try:
            for cells in rows:
                yield Line(numbers[0], cells)
                numbers.clear()
        except csv.Error as error:
            raise DataError(
                f"{title}, line {numbers[0]} cannot be split into cells: {error}. "
                'Look for a stray quote; inside a quoted cell, " is written "".'
            ) from None

    def unpadded(self, text: str) -> str:
        if self.spaced:
            text = re.sub(rf'" +(?={re.escape(self.separator)}|\n)', '"', text)
        if self.padding:
            text = "\n".join(line.rstrip(self.padding) for line in text.split("\n"))
        return text


@dataclass(frozen=True)
class Lines:
    request: Request
    read: Callable[[], Iterator[Line]]
    options: dict[str, Any]  # of `read_table`, as given or detected
    notes: list[str]
    dialect: Dialect | None = None  # None for a sheet, whose rows may stop short

    @property
    def title(self) -> str:
        return str(self.request.origin.name)

    @property
    def word(self) -> str:
        return "line" if self.dialect else "row"


def head_of(lines: Iterator[Line]) -> list[Line]:
    """The first rows that hold anything, cleaned."""
    head: list[Line] = []
    cells = 0
    for line in lines:
        if not line.is_blank:
            head.append(Line(line.number, [clean(cell) for cell in line.cells]))
            cells += len(line.cells)
        if len(head) >= _HEAD_ROWS or (cells > BLOCK_CELLS and len(head) >= 4):
            break
    return head


def preamble(head: list[Line]) -> int:
    """How many rows of settings, such as `Rate,100`, stand apart above a header."""
    length, has_values = 0, False
    for at, (line, after) in enumerate(itertools.pairwise(head[:-1]), 1):
        cells = list(itertools.dropwhile(operator.not_, line.cells[: line.filled]))
        if len(cells) > 2 or is_value(cells[0]):
            break
        has_values = has_values or is_value(cells[-1])
        names = [cell for cell in after.cells[:50] if not is_missing(cell)]
        apart = after.number > line.number + 1 or len(after.cells) > len(line.cells)
        is_new = all(after.cells != other.cells for other in head[:at])
        if (has_values or at > 3) and apart and is_new and len(names) > 1:
            length = length if any(map(is_value, names)) else at
    return length


def usual_length(head: list[Line]) -> int:
    lengths = Counter(len(line.cells) for line in head if not line.is_remark)
    lengths = lengths or Counter(len(line.cells) for line in head)
    return max(lengths, key=lambda length: (lengths[length], length))
