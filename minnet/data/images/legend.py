"""Deciding which class each mask code stands for: naming, ignoring and grouping."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from minnet.advice import advice, joined
from minnet.data.dataset import IGNORED, Label
from minnet.data.images.census import MAX_MASK_CLASSES, Census
from minnet.data.images.colors import COLOR, code_color, color_name, parse_color
from minnet.errors import DataError, UsageError
from minnet.notices import counted, some, warn

VOID = 255  # what Pascal VOC, Cityscapes and many after them give to unlabelled pixels
STRAY_SHARE = 0.01  # unlisted codes on at most this share of the pixels are slips of the brush


@dataclass
class Legend:
    """The classes of a set of masks."""

    census: Census
    table: dict[int, str] | None  # the user's names, by code
    by_color: bool  # codes are colours, the greys among them too
    label_of: dict[int, Label] = field(init=False)  # leaves out the codes that are ignored
    classes: list[Label] = field(init=False)
    ignored: list[int] = field(default_factory=list)  # the codes that `ignore` came to
    grouped: dict[int, str] = field(default_factory=dict)  # the group of each code that has one
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.table is not None:
            self.label_of = dict(self.table)
        else:
            codes = sorted(set(self.census.totals) - {IGNORED})
            self.label_of = {code: self._show(code) for code in codes}

    def settle(self, ignore: Any, groups: dict[str, list[Any]] | None) -> "Legend":
        """Apply the user's `ignore` and `groups`, and list the classes."""
        grouped = self._group_codes(groups or {})
        if marks := [f"{mark:g}" for mark in sorted(self.census.marks)]:
            declared = f"{some(marks)} is declared as no data ("
            self.notes.append(declared + advice("ignore", False) + " would make it a class)")
        if ignore is None:
            self._guess_void(grouped)
        else:
            self._ignore(ignore, grouped)
        if self.table is not None:
            self._check_unlisted(self.table)
        for code in self.ignored:
            self.label_of.pop(code, None)
        if groups is not None:
            left = [label for code, label in self.label_of.items() if code not in grouped]
            if left:
                self.notes.append(f"in no group, so ignored: {some(list(dict.fromkeys(left)))}")
            self.label_of = {code: grouped[code] for code in grouped if code not in self.ignored}
        self.classes = list(dict.fromkeys(self.label_of.values()))
        if len(self.classes) > MAX_MASK_CLASSES:
            raise DataError(
                f"there are {len(self.classes):,} classes, and the limit for masks is "
                f"{MAX_MASK_CLASSES:,}"
            )
        return self

    def class_indices(self) -> dict[int, int]:
        """The class index, or IGNORED, of every code that is known."""
        index_of = {label: index for index, label in enumerate(self.classes)}
        indices = dict.fromkeys([*self.census.totals, *self.ignored], IGNORED)
        return indices | {code: index_of[label] for code, label in self.label_of.items()}

    def palette(self) -> list[dict[str, Any]]:
        """Each class's label, with the colour and the value that it has in the masks, if any."""
        entries: dict[Label, dict[str, Any]] = {}
        # A group looks like the member whose name it has, or else like its first.
        named = self.table or {}
        for code, label in self.label_of.items():
            if label in entries and named.get(code) != label:
                continue
            color = code if self.by_color else self.census.index_colors.get(code)
            # A palette that only repeats its index as a grey would paint everything black.
            painted = color != code and self.census.palettes_tell_apart
            visible = color is not None and (self.by_color or painted)
            entries[label] = {
                "label": label,
                "color": list(code_color(color or 0)) if visible else None,
                "value": None if self.by_color else code,
            }
        return list(entries.values())

    def summary(self) -> str:
        listed = f"{counted(len(self.classes), 'class')}: {some(self.classes, 12)}"
        return joined("; ", [listed, *self.notes])

    def _show(self, code: int) -> Label:
        return color_name(code) if self.by_color or code >= COLOR else code

    def _find(self, item: Any, option: str) -> list[int]:
        """The codes meant by a class name, a mask value or a colour."""
        if isinstance(item, str):
            for same in (str, str.casefold):
                names = self.label_of.items()
                if codes := [code for code, name in names if same(str(name)) == same(item)]:
                    return codes
            if item.removeprefix("-").isdecimal():
                return [int(item)]
        if (code := parse_color(item)) is not None:
            return [code]
        if isinstance(item, str):
            known = list(dict.fromkeys(self.label_of.values()))
            sources = advice("colors") + " or " + advice("names")
            raise DataError(
                f"{option} names {item!r}, which is none of the classes ({some(known, 40)})"
                + ("" if self.table else ". Classes get names from " + sources)
            )
        try:
            return [operator.index(item)]
        except TypeError:
            raise UsageError(
                f"{option} takes mask values, class names or colours, not {item!r}"
            ) from None

    def _group_codes(self, groups: dict[str, list[Any]]) -> dict[int, str]:
        grouped: dict[int, str] = {}
        for name, members in groups.items():
            one_color = self.by_color and parse_color(members) is not None
            for member in [members] if one_color else members:
                for code in self._find(member, "groups"):
                    if grouped.setdefault(code, name) != name:
                        raise DataError(f"groups puts {member} in {grouped[code]} and in {name}")
        self.grouped = grouped
        return grouped

    def _ignore(self, ignore: Any, grouped: dict[int, str]) -> None:
        if ignore is True:
            raise UsageError("ignore takes a mask value, a class name or a colour, not True")
        one_color = self.by_color and parse_color(ignore) is not None
        several = isinstance(ignore, Iterable) and not isinstance(ignore, str) and not one_color
        items = [] if ignore is False else list(ignore) if several else [ignore]
        for item in items:
            members = [code for code, name in grouped.items() if name == str(item)]
            is_group = members and isinstance(item, str)
            self.ignored += members if is_group else self._find(item, "ignore")
        self.ignored = [code for code in self.ignored if 0 <= code < 2 * COLOR]
        if self.ignored:
            shown = [self.label_of.get(code, self._show(code)) for code in self.ignored]
            absent = not any(code in self.census.totals for code in self.ignored)
            self.notes.append(f"{some(shown)} ignored{' (no mask has any)' if absent else ''}")

    def _guess_void(self, grouped: dict[int, str]) -> None:
        """255 is void beside class numbers, and a class beside 0 alone or other shades of grey."""
        others = set(self.census.totals) - {VOID, IGNORED}
        if self.by_color or VOID in grouped or VOID in (self.table or ()):
            return
        highest = max(others, default=0)
        numbered = self.table is not None or 0 < highest < max(48, 4 * len(others))
        numbered = numbered or not others or (highest > 0 and "palette" in self.census.kinds)
        if not numbered or highest > VOID:
            if VOID in self.census.totals:
                self.notes.append(
                    f"{VOID} is a class (" + advice("ignore", VOID) + " would make it void)"
                )
            return
        self.ignored = [VOID]
        if VOID in self.census.totals:
            cure = advice("ignore", False)
            self.notes.append(f"{VOID} is taken for void (" + cure + " would make it a class)")
            if others == {0, 1} and not self.census.one_meets_255:
                warn(
                    f"some masks hold 0 and 1, and others 0 and {VOID}, such as "
                    f"{self.census.first_file[VOID]}. If both mark the same thing, pass "
                    + advice("threshold", 1)
                    + f"; if {VOID} is void, pass "
                    + advice("ignore", VOID)
                )

    def _check_unlisted(self, table: dict[int, str]) -> None:
        totals = self.census.totals
        unlisted = sorted(set(totals) - {*table, *self.ignored, IGNORED}, key=lambda c: -totals[c])
        if not unlisted:
            return
        share = sum(totals[code] for code in unlisted) / sum(totals.values())
        text = (
            f"{'colors' if self.by_color else 'names'} does not list "
            f"{some([self._show(code) for code in unlisted])}, found on {share:.2%} of the "
            f"pixels, first in {self.census.first_file[unlisted[0]]}"
        )
        if share > STRAY_SHARE:
            cure = advice("ignore", [self._show(code) for code in (*self.ignored, *unlisted)])
            cure = cure if len(unlisted) <= 8 else "it as " + advice("ignore")
            raise DataError(f"{text}. Add what is missing, or pass " + cure)
        warn(f"{text}. Those pixels are ignored")
