"""Which of a file's columns are inputs, and which are targets."""

from dataclasses import replace
from typing import NamedTuple

from minnet.advice import phrase
from minnet.data.layout import Column, Layout
from minnet.data.tables.cells import MISSING_WORDS
from minnet.data.tables.grid import Grid
from minnet.data.tables.options import Options, Wanted, advising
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
