"""A table of any format as columns of raw cells, a block of rows at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import Array
from minnet.data.layout import MAX_COLUMNS
from minnet.data.tables.cells import clean, loosely, spell
from minnet.data.tables.options import Key, refusal
from minnet.errors import DataError
from minnet.notices import listing

BLOCK_CELLS = 200_000  # of text; as Python strings they take about 15 MB

Cells = Any  # one column of a block: a sequence of text, float64 numbers, or Coded
# The columns that will be looked at, each with its decimal mark if it holds bare numbers, else "".
Needs = dict[int, str]


class Coded(NamedTuple):
    """Cells as their different `texts`, and each cell's position among those."""

    texts: list[str]
    codes: Array


def coded(cells: Cells) -> Coded:
    """Any cells as clean text."""
    if not isinstance(cells, Coded):
        texts = list(map(spell, cells.tolist())) if isinstance(cells, np.ndarray) else cells
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        cells = list(places), np.fromiter(map(places.__getitem__, texts), np.intp, len(texts))
    return Coded(list(map(clean, cells[0])), cells[1])


def texts_of(cells: Cells) -> list[str]:
    """The clean text of each cell."""
    texts, codes = coded(cells)
    return [texts[code] for code in codes.tolist()]


class Block(NamedTuple):
    columns: Sequence[Cells]
    lines: Sequence[int]  # each row's number in the file


@dataclass
class Grid:
    title: str  # the file's name
    header: list[str] | None
    width: int
    blocks: Callable[[Needs | None], Iterator[Block]]  # from the top; None is every cell as it is
    line_word: str = "row"
    targets: dict[int, str] = field(default_factory=dict)  # with names, if the format says which
    categorical: frozenset[int] = frozenset()  # likewise
    view: Array | None = None  # all of it as numbers, if that needs no copy
    dates: Array | None = None  # for each row, if an index holds them and not a column
    options: dict[str, Any] = field(default_factory=dict)  # that would read it so again
    header_rows: Sequence[list[str]] = ()  # a column also answers to its name in any of these
    notes: list[str] = field(default_factory=list)  # what was understood, for the summary
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_width(self.title, self.width)

    @cached_property
    def names(self) -> list[str]:
        return _distinct(self.header or [], self.width)

    def given_name(self, position: int) -> str:
        return clean(self.header[position]) if self.header else ""

    @cached_property
    def _positions(self) -> dict[str, int]:
        positions: dict[str, int] = {}
        for names in (*(_distinct(row, self.width) for row in self.header_rows), self.names):
            loose = [loosely(name) for name in names]
            times = Counter(loose)
            positions |= {name: at for at, name in enumerate(loose) if times[name] == 1}
            positions |= {name: at for at, name in enumerate(names)}
        return positions

    def find(self, name: str) -> int | None:
        """The column of this name, or else the only one that differs just in case or blanks."""
        return self._positions.get(name, self._positions.get(loosely(name)))

    def positions(self, keys: Sequence[Key], option: str) -> list[int]:
        """The columns that an option names. Text such as "3" is a position unless it is a name."""
        return list(dict.fromkeys(self._position(key, option) for key in keys))

    def _position(self, key: Key, option: str) -> int:
        if isinstance(key, str) and (found := self.find(key)) is not None:
            return found
        numeral = str(key).removeprefix("-").isdecimal() and len(str(key)) <= 9
        if numeral and -self.width <= int(key) < self.width:
            return int(key) % self.width
        problem = f"{self.title} has no column {key!r} for " + advice(option)
        if numeral:
            raise DataError(problem + f": its positions are 0 to {self.width - 1}")
        if option == "target" and os.path.isfile(str(key)):
            raise refusal(problem + ". For targets in another file, pass instead", labels=key)
        if self.header is None:
            raise refusal(problem + ". It has no header, so give a position, or", header=True)
        raise DataError(problem + f". Its columns are {listing(self.names, 30)}.")

    def rows(self) -> Iterator[tuple[Any, ...]]:
        return (row for block in self.blocks(None) for row in zip(*block.columns, strict=True))

    def key(self, position: int) -> Key:
        """How advice names a column."""
        return self.names[position] if self.header else position

    def place(self, line: int, position: int) -> str:
        column = f"column {self.names[position]!r}" if self.header else self.names[position]
        return f"{self.title}, {self.line_word} {line}, {column}"


def _distinct(header: list[str], width: int) -> list[str]:
    """A different name for each column. One that has none is called after its position."""
    names: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for position, cell in enumerate((header + [""] * width)[:width]):
        name = base = " ".join(clean(cell).split()) or f"column {position}"
        while name in names:
            repeats[base] += 1
            name = f"{base} ({repeats[base] + 1})"
        names[name] = None
    return list(names)


def check_width(title: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise DataError(
            f"{title} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Samples must be "
            "rows; for wider data pass arrays, (x, y)."
        )
