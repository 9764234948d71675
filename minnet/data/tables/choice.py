"""Which of a file's columns are inputs, and which are targets."""

from dataclasses import dataclass, replace

from minnet.advice import phrase
from minnet.data.layout import Column, Layout
from minnet.data.tables.cells import MISSING_WORDS
from minnet.data.tables.grid import Grid
from minnet.data.tables.options import Options, advising
from minnet.errors import DataError
from minnet.notices import counted, listing, plural


@dataclass(frozen=True)
class Wanted:
    """What a trained model needs of a new table."""

    layout: Layout
    target_names: tuple[str, ...]
    classes: tuple[str, ...]  # those that are text


@dataclass(frozen=True)
class Choice:
    inputs: list[int]  # positions in the file
    targets: list[int]
    expected: dict[int, Column]  # the columns whose kind is not left to detection
    note: str = ""  # on how columns were matched
    warning: str = ""


def choose_columns(grid: Grid, options: Options) -> Choice:
    dropped = {grid.position(key, "drop") for key in options.drop}
    kept = [position for position in range(grid.width) if position not in dropped]
    usual = grid.targets or kept[-1:]
    targets = usual if options.target is None else _given_targets(grid, options)
    both = [grid.names[position] for position in targets if position in dropped]
    if both:
        raise DataError(f"{grid.title}: {listing(both)} cannot be both the target and dropped")
    literal = grid.categorical | {grid.position(key, "categorical") for key in options.categorical}
    expected = {at: Column(grid.names[at], "category", literal=True) for at in literal - dropped}
    taken = {*targets, *(grid.targets or ())}
    return Choice([position for position in kept if position not in taken], targets, expected)


def choose_as_recorded(grid: Grid, options: Options, recorded: Wanted) -> Choice:
    """For a training file that is read again: what the options leave open is as it was."""
    choice, layout = choose_columns(grid, options), recorded.layout
    if (grid.width, tuple(choice.targets)) != (layout.count, layout.targets):
        return choice
    expected = dict(zip(layout.inputs, layout.columns, strict=True))
    for at, unit in zip(layout.targets, layout.target_units, strict=False):
        expected |= {at: Column(grid.names[at], unit=unit)} if unit in ("K", "M", "k") else {}
    if recorded.classes:
        expected[layout.targets[0]] = Column(grid.names[layout.targets[0]], "category")
    inputs = [at for at in choice.inputs if at in expected]
    return Choice(inputs, choice.targets, expected | choice.expected)


def _given_targets(grid: Grid, options: Options) -> list[int]:
    if options.target and grid.targets:  # it named a variable, not a column
        return grid.targets
    return list(dict.fromkeys(grid.position(key, "target") for key in options.target or ()))


def choose_like(grid: Grid, options: Options, wanted: Wanted) -> Choice:
    """By name if both tables have names, and otherwise by position."""
    layout = wanted.layout
    by_name = layout.named and grid.header is not None
    if by_name:
        inputs = _by_name(grid, [column.name for column in layout.columns], "input")
        targets = []
        if options.target is None:
            targets = grid.targets or _by_name(grid, list(wanted.target_names), "target")
    else:
        inputs, targets = _by_position(grid, options, layout)
    if options.target is not None:
        targets = _given_targets(grid, options)
    elif not targets:
        raise DataError(
            f"{grid.title}: scoring needs the target too, and no column is known to hold it. "
            "Add it, or name it with "
            + phrase("minnet.read_table(..., target=...)", "--target")
            + "."
        )
    expected = dict(zip(inputs, layout.columns, strict=True))
    if wanted.classes and len(targets) == 1 and targets[0] not in expected:
        literal = not MISSING_WORDS.isdisjoint(wanted.classes)  # the model has a class such as NA
        expected[targets[0]] = Column(grid.names[targets[0]], "category", literal=literal)
    if not layout.named:
        expected = {at: replace(column, name=grid.names[at]) for at, column in expected.items()}
    choice = Choice(inputs, targets, expected)
    if by_name or options.target is not False:
        return choice
    return _naming_unread(choice, grid, options, layout)


def _naming_unread(choice: Choice, grid: Grid, options: Options, layout: Layout) -> Choice:
    """A column too many shifts the rest, so say which columns a match by position leaves out."""
    dropped = {grid.position(key, "drop") for key in options.drop}
    known = {*choice.inputs, *(grid.targets or ()), *dropped}
    unread = [position for position in range(grid.width) if position not in known]
    if not unread:
        return choice
    text = advising(
        f"matched by position, and so without {plural(len(unread), 'column')} {listing(unread)} "
        "(counted from 0), as in training. To leave out others instead, name them with",
        drop=...,
    )
    # With the dropped columns and no targets, or with the targets and no dropped columns?
    two_readings = layout.count != grid.width == len(layout.inputs) + len(layout.targets)
    return replace(choice, warning=text) if two_readings else replace(choice, note=text)


def _by_name(grid: Grid, names: list[str], role: str) -> list[int]:
    found = {name: grid.find(name) for name in names}
    absent = [name for name, position in found.items() if position is None]
    positions = [position for position in found.values() if position is not None]
    if absent or len(set(positions)) < len(names):
        lacking = absent or names
        raise DataError(
            f"{grid.title} lacks the model's {role} {plural(len(lacking), 'column')} "
            f"{listing(lacking)}. "
            f"Its columns are {listing(grid.names, 30)}."
        )
    return positions


def _by_position(grid: Grid, options: Options, layout: Layout) -> tuple[list[int], list[int]]:
    """The file has all the columns of the training file, or all but targets, or inputs alone."""
    width = grid.width - len(grid.targets or ())
    said = options.target or (options.drop and options.target is False)
    if said and not grid.targets:  # the user has said which columns are no inputs
        chosen = choose_columns(grid, options)
        if len(chosen.inputs) == len(layout.inputs):
            return chosen.inputs, chosen.targets
    if width == layout.count:
        return list(layout.inputs), grid.targets or list(layout.targets)
    if width == layout.count - len(layout.targets):
        shifted = [at - sum(target < at for target in layout.targets) for at in layout.inputs]
        return shifted, grid.targets or []
    if width == len(layout.inputs):
        return list(range(width)), grid.targets or []
    raise DataError(
        f"{grid.title} has {counted(width, 'column')}, but the model needs its "
        f"{counted(len(layout.inputs), 'input')}, or all {layout.count} columns of the training "
        "data, in the same order. Columns are matched by name only if both tables have a header."
    )
