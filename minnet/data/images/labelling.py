"""From a set of mask files and the user's options to the class of every pixel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED
from minnet.data.images.catalog import Catalog
from minnet.data.images.census import Census
from minnet.data.images.colors import (
    COLOR,
    color_name,
    parse_color,
    read_colors,
    read_groups,
    read_names,
)
from minnet.data.images.doubts import check_edges, check_objects, ignore_strays
from minnet.data.images.legend import Legend
from minnet.data.images.masks import MID_GREY, MaskDecoder
from minnet.data.images.shapes import name_shapes
from minnet.data.images.translation import KnownCodes
from minnet.data.windows import Size
from minnet.errors import DataError, UsageError
from minnet.notices import announce, some, warn

TABLE_OPTIONS = ("colors", "names", "groups")  # remembered as lists of pairs, never as paths


@dataclass(frozen=True)
class MaskOptions:
    """As `read_segmentation` describes them."""

    ignore: Any = None
    colors: Any = None
    groups: Any = None
    names: Any = None
    threshold: Any = None
    palette: str | None = None
    mask_suffix: str | None = None
    skip_unpaired: bool = False
    black_drawn: bool | None = None  # see MaskDecoder
    keeps_no_data: bool = False
    literal: bool | None = None  # as in minnet 0.1: specks are classes, and black is always 0

    def checked(self) -> "MaskOptions":
        """With the threshold as a grey level, and the three tables read."""
        threshold = self.threshold
        if self.colors is not None and (
            self.names is not None or threshold or self.palette == "indices"
        ):
            by_value = advice("names") + ", " + advice("threshold") + " and "
            raise UsageError(
                advice("colors")
                + " reads masks by colour, and "
                + by_value
                + advice("palette", "indices")
                + " read them by value. Give one or the other"
            )
        if self.palette not in (None, "indices", "colors"):
            raise UsageError(f'palette is "indices" or "colors", not {self.palette!r}')
        if threshold is None or isinstance(threshold, bool):
            threshold = MID_GREY if threshold else None
        elif not isinstance(threshold, int | np.integer) or not 1 <= threshold <= 65_535:
            raise UsageError(f"threshold is the lowest white level, such as 128, not {threshold!r}")
        if not isinstance(self.mask_suffix, str | None):
            raise UsageError(f'mask_suffix is text such as "_L", not {self.mask_suffix!r}')
        return replace(
            self,
            threshold=None if threshold is None else int(threshold),
            names=None if self.names is None else read_names(self.names),
            colors=None if self.colors is None else read_colors(self.colors),
            groups=None if self.groups is None else read_groups(self.groups),
        )

    @staticmethod
    def like(details: Mapping[str, Any]) -> "MaskOptions":
        """The reverse of `remembered`, from a data set's `details()`."""
        try:
            saved = dict(details.get("options", {}))
            plain = vars(MaskOptions()).keys() - TABLE_OPTIONS
            options: dict[str, Any] = {name: saved[name] for name in plain if name in saved}
            options["literal"] = saved.get("literal", bool(saved) and "black_drawn" not in saved)
            options |= {name: dict(saved[name]) for name in TABLE_OPTIONS if saved.get(name)}
        except (TypeError, ValueError) as error:
            raise DataError("the model's record of how its masks were read is damaged") from error
        return MaskOptions(**options)

    def remembered(self, legend: Legend) -> dict[str, Any]:
        """Options, as JSON, under which other masks get the same labels with nothing guessed."""

        def spell(code: int) -> int | str:
            return color_name(code) if legend.by_color or code >= COLOR else code

        decoder = legend.census.decoder
        groups: dict[str, list[int | str]] = {}
        for code, name in legend.grouped.items():
            groups.setdefault(name, []).append(spell(code))
        # Lists of pairs rather than mappings, whose order a JSON writer may change.
        entries = [[spell(code), name] for code, name in (legend.table or {}).items()]
        return {
            "ignore": [spell(code) for code in legend.ignored],
            "palette": "colors" if legend.by_color or decoder.palette_colors else "indices",
            "groups": [[name, codes] for name, codes in groups.items()] or None,
            "colors" if legend.by_color else "names": entries or None,
            "threshold": decoder.threshold,
            "mask_suffix": self.mask_suffix,
            "skip_unpaired": self.skip_unpaired,
            "black_drawn": decoder.black_drawn,
            "keeps_no_data": decoder.keeps_no_data,
        } | ({"literal": True} if self.literal else {})


def known_codes(details: Mapping[str, Any]) -> KnownCodes:
    options = MaskOptions.like(details)
    ignored = options.ignore if isinstance(options.ignore, list) else []
    members = [member for group in (options.groups or {}).values() for member in group]
    spelled = [*ignored, *members, *(options.names or ()), *(options.colors or ())]
    codes = (item if isinstance(item, int) else parse_color(item) for item in spelled)
    return KnownCodes(details, {code for code in codes if code is not None})


def find_classes(
    masks: Catalog,
    images: Catalog,
    size: Size | None,
    options: MaskOptions,
    known: KnownCodes | None,
) -> Legend:
    """Read every mask, and settle what its codes mean. `known` are those of a model to match."""
    table = options.colors or options.names
    if shapes := masks.drawings:
        table = name_shapes(shapes, options.names or {})
    decoder = MaskDecoder(
        palette_colors=options.palette == "colors" or options.colors is not None,
        threshold=options.threshold,
        black_drawn=bool(options.black_drawn),
        shape_names=(table or {}) if shapes else {},
        keeps_no_data=options.keeps_no_data or options.ignore is False,
    )
    census = Census(decoder, masks, images, size)
    if census.animated:
        announce(f"{census.animated} is an animation, and only its first frame is read.")
    if not options.literal:
        census = _settle_transparency(census, may_guess=known is None and table is None)
    census = _settle_threshold(census, may_change=not options.literal)
    if options.palette is None:
        census = _settle_palette(census)
    if known is not None and options.threshold is None and not shapes:
        census = _match_model(census, known)
    kept = known.all if known else ()
    if table is None and (options.literal or not ignore_strays(census, kept)):
        check_edges(census)
    if options.threshold is not None:  # both are classes, even if these masks lack one
        census.totals = {0: 0, 255: 0} | census.totals
    by_color = census.colored or (options.colors is not None and not shapes)
    by_color = by_color or (known is not None and known.by_color and table is None)
    legend = Legend(census, table, by_color).settle(options.ignore, options.groups)
    if table is None and known is None:
        check_objects(census, len(legend.classes))
    if census.doubted and options.ignore is None and 0 in legend.label_of and 0 in census.totals:
        warn(
            f"{census.doubted} declares 0 as no data, but 0 is also the usual background, so it is "
            "read as a class. If it marks unlabelled pixels, pass "
            + advice("ignore", 0)
            + "; if it is a class, "
            + advice("ignore", False)
            + " says so"
        )
    return legend


def _again(census: Census, **changes: Any) -> Census:
    return Census(replace(census.decoder, **changes), census.masks, census.images, census.size)


def _settle_transparency(census: Census, may_guess: bool) -> Census:
    """Transparent pixels are read as black, which would erase what is drawn in black."""
    if census.black_on_clear is None or census.decoder.black_drawn:
        return census
    others = census.totals.keys() - {0}
    if others and not (may_guess and min(others) >= COLOR):
        announce(f"{census.black_on_clear} has both black and transparent pixels: both are 0.")
        return census
    announce(f"{census.black_on_clear} is drawn in black on nothing, so black is read as white.")
    return _again(census, black_drawn=True)


def _settle_threshold(census: Census, may_change: bool) -> Census:
    """Mid-grey is meant to lie between the two levels, but misses red on black, or 0 and 1."""
    if census.decoder.threshold != MID_GREY:
        return census
    blank = np.flatnonzero(np.diff(census.starts) == 1).tolist()
    level = census.decoder.split_level(census.masks, blank)
    if level is None or level == MID_GREY:
        return census
    if len(census.totals.keys() - {IGNORED}) > 1 or not may_change:
        warn(
            f"{census.masks.paths.root}: in some masks, all that is drawn is on one side of "
            f"{MID_GREY}, so they come out blank. To keep it, pass " + advice("threshold", level)
        )
        return census
    announce(
        f"{census.masks.paths.root}: every pixel of the masks is on one side of {MID_GREY}, so "
        "they are read with " + advice("threshold", level) + "."
    )
    return _again(census, threshold=level)


def _settle_palette(census: Census) -> Census:
    if census.indices_mislead():
        announce(
            f"{census.masks.paths.root}: the masks do not share one palette, so they are read by "
            "colour (" + advice("palette", "indices") + " reads the indices)."
        )
        return _again(census, palette_colors=True)
    if census.recolored_file:
        warn(
            f"{census.recolored_file} colours its palette indices differently from earlier masks. "
            "The indices are read as the labels; "
            + advice("palette", "colors")
            + " would read the colours"
        )
    return census


def _match_model(census: Census, known: KnownCodes) -> Census:
    """Rename the codes to the model's, if its masks held these labels in another form."""
    best = known.translate(census.totals)
    moved = census.palettes_tell_apart and known.contradicts(census.index_colors)
    if census.has_palettes and census.palettes_tell_apart and (moved or best.explained < 1):
        other = _again(census, palette_colors=not census.decoder.palette_colors)
        translation = known.translate(other.totals)
        if moved or translation.explained > best.explained:
            census, best = other, translation
    if best.codes:
        pairs = [f"{_shown(own)} as {_shown(code)}" for own, code in sorted(best.codes.items())]
        announce(
            f"{census.masks.paths.root}: these masks are saved unlike the model's, and are read "
            f"{best.how}: {some(pairs)}."
        )
        census.rename(best.codes)
    return census


def _shown(code: int) -> str:
    return color_name(code) if code >= COLOR else "void" if code < 0 else str(code)
