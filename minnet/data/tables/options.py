"""The options of `read_table`, and the limits on what it reads."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from minnet.advice import advice, joined
from minnet.errors import DataError, UsageError

MAX_CATEGORIES = 10_000  # in a column that `categorical` names
USUAL_CATEGORIES = 256  # in any other; a column with more is taken for names or free text

Key = str | int  # a column's name or position


@dataclass(frozen=True)
class Options:
    """`read_table` describes each of these."""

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
    keep: tuple[Key, ...] | Literal[True] = True  # True is all but pandas' index
    keep_together: Key | None = None

    def __post_init__(self) -> None:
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
            object.__setattr__(self, "labels", os.path.abspath(os.path.expanduser(self.labels)))

    def plus(self, option: str, *values: Any) -> Any:
        """What to advise for an option that takes a list: it must keep what it holds already."""
        both = [*getattr(self, option), *values]
        return both if len(both) > 1 else both[0]


@dataclass(frozen=True)
class Hints:
    """What a model or the options lead one to expect of a file. They settle its doubts."""

    names: frozenset[str] = frozenset()  # in the header
    widths: frozenset[int] = frozenset()
    words: tuple[str, ...] = ()  # names, and a model's categories and classes
    trained: dict[str, Any] = field(default_factory=dict)  # the options of the model's own file
    as_written: bool = False  # merged cells are not filled, nor subtotals skipped


def advising(text: str, **cures: Any) -> str:
    """A sentence that ends in options, any one of which may help."""
    return text + " " + joined(" or ", (advice(*cure) for cure in cures.items())) + "."


def refusal(text: str, **cures: Any) -> DataError:
    return DataError(advising(text, **cures))


def keys(value: Any, option: str) -> tuple[Key, ...]:
    """One name or position, or several."""
    for key in (given := several(value)):
        if not isinstance(key, str | int | np.integer) or isinstance(key, bool):
            raise UsageError(advice(option) + f" takes names or positions of columns, not {key!r}")
    return tuple(str(key) if isinstance(key, str) else int(key) for key in given)


def several(value: Any) -> list[Any]:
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
