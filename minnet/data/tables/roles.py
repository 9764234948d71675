"""Columns that say which row this is, or when it was, rather than what was measured.

They are told from the `first` rows. In sorted data, an identifier would give the class away.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from minnet.data.dataset import Array
from minnet.data.layout import Column
from minnet.data.tables.cells import is_missing, plain_numbers, spell
from minnet.data.tables.choice import Choice
from minnet.data.tables.columns import read_cell
from minnet.data.tables.grid import Block, Grid, coded
from minnet.data.tables.notation import Detection
from minnet.data.tables.options import Options, Request
from minnet.errors import DataError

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


def find_identifiers(grid: Grid, choice: Choice, request: Request, first: Block) -> set[int]:
    if "header" not in grid.options and not grid.header:  # an array has none
        return set()
    known = {*map(grid.find, request.wanted.layout.identifiers)} if request.wanted else set()
    known -= set(choice.inputs)
    others = set(range(grid.width)) - set(choice.targets)
    return {at for at in others if at in known or _names_rows(grid, at, choice, first)}


def find_groups(grid: Grid, identifiers: set[int], request: Request, first: Block) -> int | None:
    """The column whose equal cells keep rows together: the given one, or a person's id."""
    if request.options.keep_together is not None:
        return grid.positions([request.options.keep_together], "keep_together")[0]
    people = (at for at in sorted(identifiers) if _PERSON_ID.fullmatch(grid.names[at]))
    rows = len(first.lines)
    return next((at for at in people if 1 < len(coded(first.columns[at]).texts) < rows), None)


def _names_rows(grid: Grid, position: int, choice: Choice, first: Block) -> bool:
    name, rows = grid.given_name(position), len(first.lines)
    is_id = _ID.fullmatch(name) or _PERSON_ID.fullmatch(name)
    may_be = grid.header and _MAY_BE_ID.fullmatch(name) and (name or not position)
    start = [spell(cell).strip() for cell in first.columns[position][:3]]
    if not (is_id or may_be or start in (["0", "1", "2"], ["1", "2", "3"])):
        return False
    different, numbers = _values(first, [position])
    if not different or (numbers is not None and (numbers != np.rint(numbers)).any()):
        return False
    if is_id:
        return different > min(_FEW, rows / 2) or bool(_PERSON_ID.fullmatch(name))
    if different < rows or choice.inputs == [position]:
        return False
    counts = numbers is not None and bool((np.diff(numbers) == 1).all())
    if may_be:
        return (counts and rows > 1) or (rows >= 8 and (numbers is not None or bool(name)))
    if not counts or rows < 8 or _AXIS.fullmatch(name):
        return False
    # A regular grid may well explain targets that are measurements, as those given apart may be.
    different, targets = _values(first, choice.targets)
    few = 0 < different <= min(_FEW, rows / 2)
    return targets is None or (few and not (targets % 1).any())


def _values(block: Block, positions: list[int]) -> tuple[int, Array | None]:
    """How many different cells these columns have, and those cells if all are bare numbers."""
    texts = [t for at in positions for t in coded(block.columns[at]).texts if not is_missing(t)]
    return len(texts), plain_numbers([text.replace(",", ".") for text in texts], ".")


def find_clock(
    grid: Grid, choice: Choice, columns: Mapping[int, Column], options: Options, first: Block
) -> tuple[int, Column] | None:
    """The first column of dates, an input or not, that only rises or falls."""
    unread = Detection(grid, {}, options)
    for at in sorted(set(range(grid.width)) - set(choice.targets)):
        with suppress(DataError):  # a dropped column may hold anything
            for column in [columns[at]] if at in columns else unread.see(at, first):
                numbered = column.kind == "number" and _CLOCK.fullmatch(column.name)
                if column.kind == "date" or numbered:
                    texts, codes = coded(first.columns[at][:_CLOCK_ROWS])
                    dates = np.array([read_cell(column, text) for text in texts], float)[codes]
                    if goes_one_way(dates[~np.isnan(dates)]):
                        return at, column
    return None


def goes_one_way(dates: Array) -> bool:
    return bool((dates[1:] >= dates[:-1]).all() or (dates[1:] <= dates[:-1]).all())
