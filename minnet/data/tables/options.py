"""What is asked of the reader: the options of `read_table`, and what a trained model expects."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import Task
from minnet.data.layout import Column, Layout
from minnet.data.rows import Rows
from minnet.data.tables.cells import spell
from minnet.errors import DataError, UsageError

Key = str | int  # a column's name or position


@dataclass
class Options:
    """`read_table` describes each of these. Where a tuple is kept, one value may be given."""

    target: tuple[Key, ...] | Literal[False] | None = None
    drop: tuple[Key, ...] = ()
    missing: tuple[str, ...] = ()
    categorical: tuple[Key, ...] = ()
    header: bool | int | None = None
    sheet: Key | None = None
    variable: str | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    transpose: bool | None = None
    cache: str | os.PathLike[str] | None = None
    labels: str | os.PathLike[str] | None = None
    keep: tuple[Key, ...] = ()
    keep_together: Key | None = None

    def __post_init__(self) -> None:
        for name in ("drop", "categorical", "keep"):
            setattr(self, name, _keys(getattr(self, name), name))
        if self.target is not None and self.target is not False:
            self.target = _keys(self.target, "target") or False
        self.missing = tuple(str(spell(value)).strip() for value in _several(self.missing))
        self.separator = "\t" if self.separator == "\\t" else self.separator

        header, separator, path = self.header, self.separator, str | os.PathLike
        one_mark = isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
        rules = {
            "header": (isinstance(header, int) and header >= 0, "a yes or no, or its position"),
            "separator": (one_mark, 'one character (" " for any blanks)'),
            "decimal": (self.decimal in (".", ","), '"." or ","'),
            "dates": (self.dates in ("dmy", "mdy", "ymd"), '"dmy", "mdy" or "ymd"'),
            "sheet": (isinstance(self.sheet, Key), "a name or a position"),
            "keep_together": (isinstance(self.keep_together, Key), "one column"),
            "variable": (isinstance(self.variable, str), "a name"),
            "encoding": (_is_encoding(self.encoding), 'a text encoding, such as "cp1252"'),
            "cache": (isinstance(self.cache, path), "a folder"),
            "labels": (isinstance(self.labels, path), "a file"),
        }
        for name, (sound, expected) in rules.items():
            if not sound and (value := getattr(self, name)) is not None:
                raise UsageError(advice(name) + f" must be {expected}, not {value!r}")
        if self.labels is not None:
            if self.target is False:
                raise UsageError(advice("labels") + " gives targets, but none are wanted here")
            self.labels = os.path.abspath(os.path.expanduser(self.labels))

    def plus(self, values: Any, *options: str) -> dict[str, Any]:
        """Advice to add `values` to any of these options, each of which keeps what it holds."""
        lists = {option: [*getattr(self, option), *_several(values)] for option in options}
        return {option: both if len(both) > 1 else both[0] for option, both in lists.items()}


@dataclass(frozen=True)
class Wanted:
    """What a trained model needs of a new table."""

    layout: Layout
    target_names: tuple[str, ...]
    classes: tuple[str, ...]  # those that are text

    @property
    def words(self) -> tuple[str, ...]:
        cells = (word for c in self.layout.columns for word in (c.name, c.unit, *c.categories))
        return (*self.target_names, *self.classes, *self.layout.target_units, *cells)


@dataclass(frozen=True)
class Request:
    """All that is needed to read a table, or to read it again."""

    origin: Any  # a Path, a DataFrame or an array
    options: Options
    wanted: Wanted | None = None
    task: Task | None = None
    y: Rows | None = None  # targets given beside the table
    words: tuple[str, ...] = ()  # that it is known to hold
    notations: Mapping[int, Column] | None = None  # by position, where not left to detection
    former: bool = False  # read it as minnet 0.2 did, for what was stored then

    @property
    def names(self) -> list[str]:
        """Those that a model or the options lead one to expect in the header."""
        if self.wanted:
            layout = self.wanted.layout
            return [column.name for column in layout.columns] if layout.named else []
        keys = (*(self.options.target or ()), *self.options.drop, *self.options.categorical)
        return [key for key in map(str, keys) if not key.lstrip("-").isdecimal()]

    @property
    def known_words(self) -> tuple[str, ...]:
        """Those names, and a model's categories, classes and units. They settle a file's doubts."""
        words = self.wanted.words if self.wanted else self.names
        return tuple(filter(None, [*words, *self.words]))

    @property
    def widths(self) -> set[int]:
        """The numbers of columns that a model can take."""
        if not self.wanted:
            return set()
        layout = self.wanted.layout
        return {layout.count, layout.count - len(layout.targets), len(layout.inputs)}


def advising(text: str, **cures: Any) -> str:
    """A sentence that ends in options, any one of which may help."""
    return text + " " + joined(" or ", (advice(*cure) for cure in cures.items())) + "."


def refusal(text: str, **cures: Any) -> DataError:
    return DataError(advising(text, **cures))


def _keys(value: Any, option: str) -> tuple[Key, ...]:
    for key in (given := _several(value)):
        if not isinstance(key, str | int | np.integer) or isinstance(key, bool):
            raise UsageError(advice(option) + f" takes names or positions of columns, not {key!r}")
    return tuple(str(key) if isinstance(key, str) else int(key) for key in given)


def _several(value: Any) -> list[Any]:
    if isinstance(value, dict):
        raise UsageError(f"expected a value or a list of them, not {value!r}")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def _is_encoding(name: Any) -> bool:
    try:
        return bool("a".encode(name))
    except (LookupError, TypeError, ValueError):
        return False
