"""What a model remembers of a table's columns."""

import re
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from minnet.errors import DataError

MAX_COLUMNS = 250_000  # in a file, and again once categories are one-hot
KINDS = ("number", "flag", "date", "time", "category")
# A date's day, month and year; a time that is minutes:seconds; a number with K for thousands.
ORDERS = ("", "dmy", "mdy", "ymd", "ms", "K")


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    kind: str = "number"  # one of KINDS; or "empty", while a file is being read
    decimal: str = "."
    unit: str = ""  # for dates, the first year that two digits can mean, unless that is 1969
    order: str = ""  # one of ORDERS
    categories: tuple[str, ...] = ()
    literal: bool = False  # named by `categorical`, so that "NA" is a category like any other

    @property
    def input_names(self) -> list[str]:
        if self.kind == "category":
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name]

    def to_json(self) -> Any:
        """Only what differs from the defaults: a table may have many thousands of columns."""
        values = {field.name: getattr(self, field.name) for field in _FIELDS}
        changed = {f.name: values[f.name] for f in _FIELDS if values[f.name] != f.default}
        if self.categories:
            changed["categories"] = list(self.categories)
        return changed if len(changed) > 1 else self.name

    @staticmethod
    def from_json(saved: Any) -> "Column":
        if isinstance(saved, str):
            return Column(saved)
        _require(isinstance(saved, dict) and "name" in saved)
        _require(set(saved) <= {field.name for field in _FIELDS})
        column = Column(**{**saved, "categories": _texts(saved.get("categories", []))})
        _texts([column.name, column.kind, column.decimal, column.unit, column.order])
        _require(column.kind in KINDS and column.decimal in (".", ","))
        _require(column.order in ORDERS and isinstance(column.literal, bool))
        _require(column.kind != "date" or re.fullmatch(r"(19[0-9][0-9])?", column.unit) is not None)
        _require(bool(column.categories) == (column.kind == "category"))
        _require(len(set(column.categories)) == len(column.categories))
        return column


_FIELDS = fields(Column)


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]  # the inputs
    named: bool  # whether the file had a header
    count: int  # of the file's columns
    inputs: tuple[int, ...]  # the positions in the file of `columns`
    targets: tuple[int, ...]
    missing: tuple[str, ...]
    target_units: tuple[str, ...] = ()  # empty if no target has one
    identifiers: tuple[str, ...] = ()  # the columns that name the rows, and so are no inputs
    options: tuple[tuple[str, str | int], ...] = ()  # of `read_table`, as given or detected
    former: bool = True  # whether it was read as in minnet 0.2, whose records have no such field

    @property
    def width(self) -> int:
        """The length of a sample."""
        return sum(len(column.categories) or 1 for column in self.columns)

    @staticmethod
    def of_numbers(width: int, targets: int, names: tuple[str, ...] | None = None) -> "Layout":
        """For a model trained on arrays: a file holds these `names`, or inputs and then targets."""
        columns = tuple(map(Column, names or (f"column {at}" for at in range(width))))
        at = tuple(range(width + targets))
        return Layout(columns, bool(names), len(at), at[:width], at[width:], (), former=False)

    def to_json(self) -> dict[str, Any]:
        saved = {field.name: getattr(self, field.name) for field in fields(self)}
        saved["columns"] = [column.to_json() for column in self.columns]
        saved["options"] = dict(self.options)
        return {key: list(value) if type(value) is tuple else value for key, value in saved.items()}

    @staticmethod
    def from_json(saved: Any) -> "Layout":
        _require(isinstance(saved, dict))
        saved = {"target_units": [], "identifiers": [], "options": {}, "former": True, **saved}
        _require(set(saved) == {field.name for field in fields(Layout)})
        count = saved["count"]
        _require(type(count) is int and 0 < count <= MAX_COLUMNS)
        _require(all(isinstance(saved[key], list) for key in ("columns", "inputs", "targets")))
        positions = saved["inputs"] + saved["targets"]
        _require(all(type(position) is int and 0 <= position < count for position in positions))
        _require(len(set(positions)) == len(positions) and isinstance(saved["named"], bool))
        _require(len(saved["inputs"]) == len(saved["columns"]))
        columns = tuple(map(Column.from_json, saved["columns"]))
        inputs, targets = tuple(saved["inputs"]), tuple(saved["targets"])
        missing, units = _texts(saved["missing"]), _texts(saved["target_units"])
        _require(len(units) in (0, len(targets)))
        _require(isinstance(saved["options"], dict) and isinstance(saved["former"], bool))
        rest = (missing, units, _texts(saved["identifiers"]), tuple(saved["options"].items()))
        return Layout(columns, saved["named"], count, inputs, targets, *rest, saved["former"])


def numbers_in(texts: tuple[str, ...]) -> tuple[float, ...]:
    """Those of the marks for a missing cell that are numbers."""
    numbers = []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".")))
    return tuple(numbers)


def _texts(saved: Any) -> tuple[str, ...]:
    _require(isinstance(saved, list) and all(isinstance(text, str) for text in saved))
    return tuple(saved)


def _require(sound: bool) -> None:
    if not sound:
        raise DataError("the model's record of its table's columns is damaged")
