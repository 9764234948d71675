"""What each column is for: an input, a target, or to say which row this is, or when it was."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minnet.advice import phrase
from minnet.data.dataset import Array
from minnet.data.layout import Column, Layout
from minnet.data.tables.cells import MISSING_WORDS, is_missing, plain_numbers, spell
from minnet.data.tables.columns import read_cell
from minnet.data.tables.grid import Block, Grid, coded
from minnet.data.tables.notation import Detection
from minnet.data.tables.options import Options, Request, Wanted, advising
from minnet.errors import DataError
from minnet.notices import counted, listing, plural


class Choice(NamedTuple):
    inputs: list[int]  # positions in the file
    targets: list[int]
    expected: dict[int, Column]  # the columns whose kind is not left to detection


def choose_columns(grid: Grid, options: Options) -> Choice:
    dropped = set(grid.positions(options.drop, "drop"))
    kept = [position for position in range(grid.width) if position not in dropped]
    targets = _given_targets(grid, options)
    if options.target is None:
        targets = list(grid.targets) or kept[-1:]
    if both := [grid.names[position] for position in targets if position in dropped]:
        raise DataError(f"{grid.title}: {listing(both)} cannot be both the target and dropped")
    literal = grid.categorical.union(grid.positions(options.categorical, "categorical"))
    expected = {at: Column(grid.names[at], "category", literal=True) for at in literal - dropped}
    taken = {*targets, *grid.targets}
    return Choice([position for position in kept if position not in taken], targets, expected)


def choose_like(grid: Grid, options: Options, wanted: Wanted) -> Choice:
    """A model's columns: by name if both tables have names, and otherwise by position."""
    layout = wanted.layout
    targets: list[int] = []
    if by_name := layout.named and grid.header is not None:
        inputs = _by_name(grid, [column.name for column in layout.columns], "input")
    else:
        inputs, targets = _by_position(grid, options, layout)
    if options.target is not None:
        targets = _given_targets(grid, options)
    elif grid.targets or by_name:
        targets = list(grid.targets) or _by_name(grid, list(wanted.target_names), "target")
    if options.target is None and not targets:
        cure = phrase("minnet.read_table(..., target=...)", "--target")
        problem = f"{grid.title}: scoring needs the target too, and no column is known to hold it."
        raise DataError(f"{problem} Add it, or name it with " + cure + ".")
    expected = dict(zip(inputs, layout.columns, strict=True))
    if wanted.classes and len(targets) == 1 and targets[0] not in expected:
        literal = not MISSING_WORDS.isdisjoint(wanted.classes)  # the model has a class such as NA
        expected[targets[0]] = Column(grid.names[targets[0]], "category", literal=literal)
    if not layout.named:
        expected = {at: replace(column, name=grid.names[at]) for at, column in expected.items()}
    if not by_name and options.target is False:
        _name_unread(grid, {*inputs, *grid.targets, *grid.positions(options.drop, "drop")}, layout)
    return Choice(inputs, targets, expected)


def _given_targets(grid: Grid, options: Options) -> list[int]:
    if options.target and grid.targets:  # it named a variable, not a column
        return list(grid.targets)
    return grid.positions(options.target or (), "target")


def _by_name(grid: Grid, names: list[str], role: str) -> list[int]:
    positions = [position for position in map(grid.find, names) if position is not None]
    if len(set(positions)) < len(names):
        lacking = [name for name in names if grid.find(name) is None] or names
        raise DataError(
            f"{grid.title} lacks the model's {role} {plural(len(lacking), 'column')} "
            f"{listing(lacking)}. Its columns are {listing(grid.names, 30)}."
        )
    return positions


def _by_position(grid: Grid, options: Options, layout: Layout) -> tuple[list[int], list[int]]:
    """The file has all the columns of the training file, or all but targets, or inputs alone."""
    width = grid.width - len(grid.targets)
    said = options.target or (options.drop and options.target is False)
    if said and not grid.targets:  # the user has said which columns are no inputs
        inputs, targets, _ = choose_columns(grid, options)
        if len(inputs) == len(layout.inputs):
            return inputs, targets
    if width == layout.count:
        return list(layout.inputs), list(layout.targets)
    if width == layout.count - len(layout.targets):
        return [at - sum(target < at for target in layout.targets) for at in layout.inputs], []
    if width == len(layout.inputs):
        return list(range(width)), []
    raise DataError(
        f"{grid.title} has {counted(width, 'column')}, but the model needs its "
        f"{counted(len(layout.inputs), 'input')}, or all {layout.count} columns of the training "
        "data, in the same order. Columns are matched by name only if both tables have a header."
    )


def _name_unread(grid: Grid, known: set[int], layout: Layout) -> None:
    """A column too many shifts the rest, so say which columns a match by position leaves out."""
    if unread := [position for position in range(grid.width) if position not in known]:
        text = (
            f"matched by position, and so without {plural(len(unread), 'column')} "
            f"{listing(unread)} (counted from 0), as in training. To leave out others, pass"
        )
        # With the dropped columns and no targets, or with the targets and no dropped columns?
        two_readings = layout.count != grid.width == len(layout.inputs) + len(layout.targets)
        (grid.warnings if two_readings else grid.notes).append(advising(text, drop=...))


# Identifiers, groups and dates, told from the `first` rows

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
    """In sorted data, they would give the class away."""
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
