"""From a set of mask files and the user's options to the class of every pixel."""

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED
from minnet.data.images.catalog import Catalog
from minnet.data.images.census import Census
from minnet.data.images.colors import (
    COLOR,
)
from minnet.data.images.doubts import check_edges, check_objects, ignore_strays
from minnet.data.images.legend import Legend
from minnet.data.images.masks import MID_GREY, MaskDecoder
from minnet.data.images.options import MaskOptions
from minnet.data.images.shapes import name_shapes
from minnet.data.images.translation import KnownCodes
from minnet.data.windows import Size
from minnet.notices import announce, warn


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
    if file := census.first.get("animated"):
        announce(f"{file} is an animation, and only its first frame is read.")
    if not options.literal:
        census = _settle_transparency(census, may_guess=known is None and table is None)
    census = _settle_threshold(census, may_change=not options.literal)
    if options.palette is None:
        census = _settle_palette(census)
    if known is not None and options.threshold is None and not shapes:
        census = known.match(census)
    kept = known.all if known else ()
    if table is None and (options.literal or not ignore_strays(census, kept)):
        check_edges(census)
    if options.threshold is not None:  # both are classes, even if these masks lack one
        census.totals = {0: 0, 255: 0} | census.totals
    by_color = census.colored or (options.colors is not None and not shapes)
    by_color = by_color or (known is not None and known.by_color and table is None)
    legend = Legend(census, table, by_color, options)
    if table is None and known is None:
        check_objects(census, len(legend.classes))
    file = census.first.get("declares 0")
    if file and options.ignore is None and 0 in legend.label_of and 0 in census.totals:
        problem = f"{file} declares 0 as no data, but 0 is the usual background too, so it is read "
        cures = advice("ignore", 0) + " makes it void, and " + advice("ignore", False) + " keeps it"
        warn(problem + "as a class. " + cures)
    return legend


def _settle_transparency(census: Census, may_guess: bool) -> Census:
    """Transparent pixels are read as black, which would erase what is drawn in black."""
    file = census.first.get("black on clear")
    if file is None or census.decoder.black_drawn:
        return census
    others = census.totals.keys() - {0}
    if others and not (may_guess and min(others) >= COLOR):
        announce(f"{file} has both black and transparent pixels: both are 0.")
        return census
    announce(f"{file} is drawn in black on nothing, so black is read as white.")
    return census.again(black_drawn=True)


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
    return census.again(threshold=level)


def _settle_palette(census: Census) -> Census:
    if census.indices_mislead():
        problem = f"{census.masks.paths.root}: the masks do not share one palette, so they are read"
        announce(problem + " by colour, unless you pass " + advice("palette", "indices") + ".")
        return census.again(palette_colors=True)
    if file := census.first.get("recolored"):
        warn(
            f"{file} colours its palette indices differently from earlier masks. The indices are "
            "read as the labels; to read the colours, pass " + advice("palette", "colors")
        )
    return census
