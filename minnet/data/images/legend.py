"""Deciding which class each mask code stands for: naming, ignoring and grouping."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import IGNORED, Array, Label
from minnet.data.images.census import MAX_MASK_CLASSES, Census
from minnet.data.images.colors import COLOR, VOID, code_color, color_name, parse_color
from minnet.data.images.maskfiles import Masks
from minnet.data.images.options import OWN, MaskOptions
from minnet.data.images.translation import KnownCodes
from minnet.errors import DataError, UsageError
from minnet.notices import announce, counted, some, warn

STRAY_SHARE = 0.01  # unlisted codes on at most this share of the pixels are slips of the brush
MANY_CLASSES = 48  # in one mask; the largest public sets have fewer
MANY_OBJECTS = 12  # in one mask, where every mask counts up from 1
TO_KEEP = advice("ignore", False) + " would make it a class"


def find_legend(masks: Masks, options: MaskOptions, known: KnownCodes | None) -> "Legend":
    """Read every mask, and settle what its codes mean. `known` are those of a model to match."""
    table = masks.shape_names or options.colors or options.names
    census = Census(
        replace(
            masks,
            palette_colors=options.palette == "colors" or options.colors is not None,
            threshold=options.threshold,
            black_drawn=options.black_drawn,
            keeps_no_data=options.keeps_no_data or options.ignore is False,
        )
    )
    if file := census.first.get("animated"):
        announce(f"{file} is an animation, and only its first frame is read.")
    if not options.literal:
        census = census.settle_transparency(may_guess=known is None and table is None)
    census = census.settle_threshold(may_change=not options.literal)
    if options.palette is None:
        census = census.settle_palette()
    if known and options.threshold is None and not masks.drawings:
        census = known.match(census)
    if table is None and (options.literal or not census.ignore_strays(known.all if known else ())):
        census.check_edges()
    if options.threshold is not None:  # both are classes, even if these masks lack one
        census.totals = {0: 0, 255: 0} | census.totals
    return Legend(census, table, options, known)


class Legend:
    """The classes of a set of masks, once the user's `ignore` and `groups` are applied.

    `table` has the user's names by code.
    """

    def __init__(
        self,
        census: Census,
        table: Mapping[int, str] | None,
        options: MaskOptions,
        known: KnownCodes | None,
    ) -> None:
        self.census, self.table, self.options, self.known = census, table, options, known
        # Whether codes are colours, the greys too.
        told_colors = table is options.colors if table else known and known.by_color
        self.by_color = census.colored or bool(told_colors)
        self.explained = bool(known or table or options.groups or options.threshold)
        found = {code: self._show(code) for code in sorted(census.totals.keys() - {IGNORED})}
        self.label_of: dict[int, Label] = found if table is None else {**table}
        self.grouped = self._group_codes(options.groups or {})  # the group of each code in one
        self.notes: list[str] = []
        if marks := [f"{mark:g}" for mark in sorted(census.marks)]:
            self.notes.append(f"{some(marks)} is declared as no data (" + TO_KEEP + ")")
        self.ignored = self._guess_void() if options.ignore is None else self._ignore()
        if table is not None:
            self._check_unlisted(table)
        if options.groups is not None:
            left = self.label_of.keys() - {*self.grouped, *self.ignored}
            if labels := list(dict.fromkeys(self.label_of[code] for code in sorted(left))):
                self.notes.append(f"in no group, so ignored: {some(labels)}")
            self.label_of = {**self.grouped}
        for code in self.ignored:
            self.label_of.pop(code, None)
        self.classes = list(dict.fromkeys(self.label_of.values()))
        if (count := len(self.classes)) > MAX_MASK_CLASSES:
            raise DataError(f"there are {count:,} classes; masks may have {MAX_MASK_CLASSES:,}")
        if table is None and known is None:
            self._check_objects()
        file = census.first.get("declares 0")
        if file and options.ignore is None and 0 in self.label_of and 0 in census.totals:
            warn(
                f"{file} declares 0 as no data, but 0 is the usual background too, so it is read "
                "as a class. "
                + advice("ignore", 0)
                + " makes it void, and "
                + advice("ignore", False)
                + " keeps it"
            )

    def remembered(self) -> dict[str, Any]:
        """Options, as JSON, under which other masks get the same labels with nothing guessed."""
        masks, groups = self.census.masks, dict[str, list[Label]]()
        for code, name in self.grouped.items():
            groups.setdefault(name, []).append(self._show(code))
        # Lists of pairs rather than mappings, whose order a JSON writer may change.
        entries = [[self._show(code), name] for code, name in (self.table or {}).items()]
        return {
            "ignore": list(map(self._show, self.ignored)),
            "palette": "colors" if self.by_color or masks.palette_colors else "indices",
            "groups": [[name, codes] for name, codes in groups.items()] or None,
            "colors" if self.by_color else "names": entries or None,
            "threshold": masks.threshold,
            "mask_suffix": self.options.mask_suffix,
            "skip_unpaired": self.options.skip_unpaired,
            "black_drawn": masks.black_drawn,
            "keeps_no_data": masks.keeps_no_data,
        } | ({"literal": True} if self.options.literal else {})

    def class_indices(self) -> dict[int, int]:
        """The class index, or IGNORED, of every code in the files."""
        index_of = {label: index for index, label in enumerate(self.classes)}
        indices = dict.fromkeys([*self.census.totals, *self.ignored], IGNORED)
        indices |= {code: index_of[label] for code, label in self.label_of.items()}
        return indices | {own: indices[code] for own, code in self.census.renamed.items()}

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
            painted = color != code and "two alike" not in self.census.first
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
        if not isinstance(item, int | np.integer) or item is True:
            raise UsageError(f"{option} takes mask values, class names or colours, not {item!r}")
        return [int(item)]

    def _group_codes(self, groups: dict[str, list[Any]]) -> dict[int, str]:
        grouped: dict[int, str] = {}
        for name, members in groups.items():
            one_color = self.by_color and parse_color(members) is not None
            for member in [members] if one_color else members:
                for code in self._find(member, "groups"):
                    if grouped.setdefault(code, name) != name:
                        raise DataError(f"groups puts {member} in {grouped[code]} and in {name}")
        return grouped

    def _ignore(self) -> list[int]:
        ignore, codes = self.options.ignore, list[int]()
        one_color = self.by_color and parse_color(ignore) is not None
        several = isinstance(ignore, Iterable) and not isinstance(ignore, str) and not one_color
        for item in [] if ignore is False else ignore if several else [ignore]:
            named = isinstance(item, str)
            members = [code for code, name in self.grouped.items() if named and name == item]
            codes += members or self._find(item, "ignore")
        if codes := [code for code in codes if 0 <= code < 2 * COLOR]:
            shown = [self.label_of.get(code, self._show(code)) for code in codes]
            absent = self.census.totals.keys().isdisjoint(codes)
            self.notes.append(f"{some(shown)} ignored{' (no mask has any)' if absent else ''}")
        return codes

    def _guess_void(self) -> list[int]:
        """255 is void beside class numbers, and a class beside 0 alone or other shades of grey."""
        if self.by_color or VOID in self.grouped or VOID in (self.table or ()):
            return []
        census, others = self.census, self.census.totals.keys() - {VOID, IGNORED}
        highest = max(others, default=0)
        numbered = 0 < highest < max(48, 4 * len(others)) or (highest and "indices" in census.first)
        void = highest <= VOID and (numbered or not others or self.table is not None)
        to_void = advice("ignore", VOID) + " makes 255 void"
        if VOID in census.totals:
            note = "is taken for void (" + TO_KEEP if void else "is a class (" + to_void
            self.notes.append(f"{VOID} " + note + ")")
            if others == {0, 1} and "1 and 255" not in census.first:
                both = (
                    f"some masks hold 0 and 1, and others 0 and 255, as {census.first[VOID]} does"
                )
                warn(f"{both}. " + advice("threshold", 1) + " reads both as one class; " + to_void)
        return [VOID] if void else []

    def _check_unlisted(self, table: Mapping[int, str]) -> None:
        totals = self.census.totals
        unlisted = sorted(set(totals) - {*table, *self.ignored, IGNORED}, key=lambda c: -totals[c])
        if not unlisted:
            return
        share = sum(totals[code] for code in unlisted) / sum(totals.values())
        text = (
            f"{'colors' if self.by_color else 'names'} does not list "
            f"{some([self._show(code) for code in unlisted])}, found on {share:.2%} of the "
            f"pixels, first in {self.census.first[unlisted[0]]}"
        )
        if share > STRAY_SHARE:
            cure = advice("ignore", [self._show(code) for code in (*self.ignored, *unlisted)])
            cure = cure if len(unlisted) <= 8 else "it as " + advice("ignore")
            raise DataError(f"{text}. Add what is missing, or pass " + cure)
        warn(f"{text}. Those pixels are ignored")

    def _check_objects(self) -> None:
        """Warn of masks that give each object a number, as instance segmentation does."""
        census = self.census
        codes, fewest = min(census.busiest_codes, len(self.classes)), np.diff(census.starts).min()
        counted_up = "skips a number" not in census.first and codes > max(MANY_OBJECTS, fewest)
        if codes > MANY_CLASSES or counted_up:
            warn(
                f"the mask {census.masks.catalog.paths.file(census.busiest)} has "
                f"{census.busiest_codes} different values, and each is read as a class. If they "
                "number its objects, make those one class with " + advice("threshold", 1)
            )

    def check_classes_left(self, counts: Array) -> None:
        """`counts` are the pixels of each class, once the masks are resized."""
        census, (present,) = self.census, counts.nonzero()
        if len(present) == 0:
            raise DataError(
                f"every pixel of the masks in {census.root} is void, so there is nothing to learn ("
                + self.summary()
                + "). Check the masks, "
                + advice("ignore")
                + " and "
                + advice("groups")
            )
        seen = [code for code, pixels in census.totals.items() if pixels]
        if len(present) > 1 or not (len(seen) == 1 or (len(self.classes) > 1 and not self.known)):
            return
        cure = "Check the masks"
        if len({self.label_of[code] for code in seen if code in self.label_of}) > 1:
            cure = "Resizing loses the others: try " + advice("size", OWN)
        elif census.masks.threshold and (level := census.masks.split_level()):
            cure = "Try " + advice("threshold", level)
        only = self.classes[present[0]]
        warn(f"every labelled pixel of the masks in {census.root} is of one class, {only}. " + cure)
