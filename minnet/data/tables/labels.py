"""Targets that are kept in a file of their own, and paired with the inputs row by row."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minnet.data.tables.cells import plain_numbers, spell
from minnet.data.tables.grid import Block, Cells, Grid, Needs, texts_of
from minnet.data.tables.options import Key, Options, Request, refusal
from minnet.data.tables.variables import Variable
from minnet.errors import DataError
from minnet.notices import counted


def with_labels(grid: Grid, labels: Grid, request: Request) -> Grid:
    """The columns of `grid`, then the targets. A column that both have, such as an id, is a key."""
    keys = {}  # from a position in `labels` to one in `grid`
    if labels.header and grid.header and labels.width > 1:
        named = [(at, grid.find(name)) for at, name in enumerate(labels.names)]
        keys = {at: theirs for at, theirs in named if theirs is not None}
    learnt = request.wanted.target_names if request.wanted else ()
    known = learnt if labels.header and None not in map(labels.find, learnt) else ()
    chosen = _targets(labels, request.options.target or known, keys)
    keys = {at: theirs for at, theirs in keys.items() if at not in chosen}

    def blocks(needs: Needs | None) -> Iterator[Block]:
        if needs is not None:
            needs = {at: needs[at] for at in needs if at < grid.width}
            needs |= dict.fromkeys(keys.values(), "")
        rows, parts, paired = labels.rows(), grid.blocks(needs), 0
        for block in parts:
            part = list(itertools.islice(rows, len(block.lines)))
            if len(part) < len(block.lines):
                inputs = paired + sum(len(rest.lines) for rest in [block, *parts])
                raise _unequal(grid, inputs, labels, paired + len(part))
            columns: list[Cells] = [
                cells if isinstance(cells[0], str) else np.array(cells)
                for cells in zip(*part, strict=True)
            ]
            for at, theirs in keys.items():
                _check_key(grid, theirs, block, labels, columns[at])
            paired += len(part)
            yield Block([*block.columns, *(columns[at] for at in chosen)], block.lines)
        if left := sum(1 for _ in rows):
            raise _unequal(grid, paired, labels, paired + left)

    names = [labels.names[at] for at in chosen]
    both = replace(grid, width=grid.width + len(chosen), blocks=blocks, view=None)
    both.header = grid.header and grid.header + names
    both.targets = dict(enumerate(names, grid.width))
    both.categorical |= {grid.width + chosen.index(at) for at in labels.categorical & {*chosen}}
    both.notes += [f"The targets are from {labels.title}.", *labels.notes]
    return both


def as_variable(labels: Grid, options: Options) -> Variable:
    """The targets as one array, for inputs that are an array too."""
    chosen = _targets(labels, options.target or (), {})
    cells = np.array([[spell(row[at]) for at in chosen] for row in labels.rows()])
    numbers = plain_numbers(cells.ravel().tolist(), options.decimal or ".")
    return Variable.of(labels.title, cells if numbers is None else numbers.reshape(cells.shape))


def _targets(labels: Grid, given: tuple[Key, ...], keys: dict[int, int]) -> list[int]:
    """Those given, or all but the keys and the unnamed row numbers that pandas and R add."""
    named = [at for at in range(labels.width) if labels.given_name(at) or not labels.header]
    found = labels.positions(given, "target") or sorted({*named} - {*keys})
    if not found:
        raise refusal(f"{labels.title} has no column of its own. Name one with", target=...)
    return found


def _check_key(grid: Grid, position: int, block: Block, labels: Grid, cells: Cells) -> None:
    pairs = zip(block.lines, texts_of(block.columns[position]), texts_of(cells), strict=True)
    for line, ours, theirs in pairs:
        if ours != theirs:
            raise DataError(
                f"{grid.place(line, position)} is {ours!r}, but {labels.title} has {theirs!r} "
                "there. Rows are paired in their order, so sort both files alike."
            )


def _unequal(grid: Grid, inputs: int, labels: Grid, targets: int) -> DataError:
    problem = f"{grid.title} has {counted(inputs, 'row')}, but {labels.title} has {targets:,}."
    if abs(inputs - targets) == 1 and bool(grid.header) != bool(labels.header):
        return refusal(f"{problem} If only one seemed to have a header, pass", header=...)
    return DataError(f"{problem} Give one target for each row, and NA where it is not known.")
