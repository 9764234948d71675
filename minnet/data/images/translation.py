"""Matching masks to a model whose own masks held the same labels in another form.

Labels may be saved as class numbers, as palette indices or as colours. A model remembers the value
and the colour of each class, and the way of matching that explains the most pixels is taken.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from minnet.data.dataset import IGNORED
from minnet.data.images.census import Census
from minnet.data.images.colors import (
    COLOR,
    VOID,
    code_color,
    color_code,
    color_name,
    palette_entries,
    parse_color,
    standard_color,
)
from minnet.data.images.converting import LUMA
from minnet.data.images.options import MaskOptions
from minnet.notices import announce, some

ENOUGH = 0.9  # of the pixels must be explained; a set may have a class that the model lacks


class Translation(NamedTuple):
    codes: dict[int, int]  # the model's code for each of the masks' that is not the same
    how: str
    explained: float  # the share of the pixels that then has a code known to the model


class KnownCodes:
    """The codes of a model's masks, from its `details`."""

    def __init__(self, details: Mapping[str, Any]) -> None:
        entries = list(palette_entries(details).values())
        colors = [color_code(entry["color"] or (0, 0, 0)) for entry in entries]
        self.by_color = any(entry.get("value") is None for entry in entries)
        self.classes = colors if self.by_color else [entry["value"] for entry in entries]
        options = MaskOptions.like(details)  # they may ignore, name or group further codes
        ignored = options.ignore if isinstance(options.ignore, list) else []
        named = chain(
            ignored, *(options.groups or {}).values(), options.names or options.colors or ()
        )
        others = (item if isinstance(item, int) else parse_color(item) for item in named)
        self.all = {*self.classes, *(code for code in others if code is not None), IGNORED}
        self.by_look = dict(zip(colors, self.classes, strict=True))
        # Classes whose masks had no colours were given the standard ones, in order.
        standard = [color_code(standard_color(number)) for number in range(len(colors))]
        self._painted = colors != standard or self.classes == list(range(len(colors)))

    def match(self, census: Census) -> Census:
        """The census with the model's codes, if its masks held these labels in another form."""
        best, readable = self.translate(census.totals), "two alike" not in census.first
        moved = self.contradicts(census.index_colors)
        if "palette" in census.first and readable and (moved or best.explained < 1):
            other = census.again(palette_colors=not census.masks.palette_colors)
            translation = self.translate(other.totals)
            if moved or translation.explained > best.explained:
                census, best = other, translation
        if best.codes:
            pairs = [" as ".join(map(_shown, pair)) for pair in sorted(best.codes.items())]
            announce(
                f"{census.root}: these masks are saved unlike the model's, and are "
                f"read {best.how}: {some(pairs)}."
            )
            census.rename(best.codes)
        return census

    def contradicts(self, index_colors: Mapping[int, int]) -> bool:
        """Whether a palette shows the model's colours, but under other indices."""
        meant = {index: self.by_look.get(color) for index, color in index_colors.items()}
        moved = any(index != value for index, value in meant.items())
        return self._painted and not self.by_color and moved and None not in meant.values()

    def translate(self, totals: Mapping[int, int]) -> Translation:
        """`totals` are the pixels of each code. Of equally good ways, the first is taken."""

        def tried(how: str, codes: dict[int, int]) -> Translation:
            codes = {code: codes[code] for code in totals if codes.get(code, code) != code}
            known = sum(n for code, n in totals.items() if codes.get(code, code) in self.all)
            if len({codes.get(code, code) for code in totals}) < len(totals):
                known = 0  # it would make two labels one
            return Translation(codes, how, known / sum(totals.values()))

        ways = (tried(*way) for way in self._ways(totals.keys() - {IGNORED}))
        best = max(ways, key=lambda way: way.explained)
        return best if best.explained >= ENOUGH else tried("", {})

    def _ways(self, found: set[int]) -> Iterator[tuple[str, dict[int, int]]]:
        mark = max(found, default=0)
        if len(self.classes) == 2 and self.classes[0] == 0 and found == {0, mark}:
            other_kind = mark >= COLOR and not self.by_color
            if mark in (1, 255) or other_kind:
                yield "as one class on a background", {mark: self.classes[1]}
        yield "", {}
        if mark >= COLOR or self._painted:
            void = {color_code(standard_color(VOID)): VOID if VOID in self.all else IGNORED}
            yield "by the classes' colours", void | self.by_look
        greys = {_grey(color): code for color, code in self.by_look.items()}
        if mark < COLOR and self._painted and len(greys) == len(self.by_look):
            yield "as the greys of the classes' colours", greys
        if mark < COLOR and self.by_color:
            yield "as class numbers, from 0", {VOID: IGNORED} | dict(enumerate(self.classes))


def _grey(color: int) -> int:
    return round(sum(share * part for share, part in zip(LUMA, code_color(color), strict=True)))


def _shown(code: int) -> str:
    return color_name(code) if code >= COLOR else "void" if code < 0 else str(code)
