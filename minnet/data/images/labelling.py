"""Settling what a set of masks means, and catching those that are not what they seem."""

from collections.abc import Collection

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array
from minnet.data.images.catalog import Catalog
from minnet.data.images.census import Census
from minnet.data.images.colors import COLOR, color_name
from minnet.data.images.legend import Legend
from minnet.data.images.masks import MID_GREY, MaskDecoder, codes_of, in_patches, scan
from minnet.data.images.options import MaskOptions
from minnet.data.images.shapes import name_shapes
from minnet.data.images.translation import KnownCodes
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import announce, counted, some, warn

BLURRED_CODES = 8  # so many codes that are found only along edges are not classes
STRAY_SHARE = 0.001  # of all pixels, up to which specks of odd colours are slips of the brush
FEW_VALUES = 32  # a mask seldom shows more classes, and a photo seldom has fewer values
MANY_CLASSES = 48  # in one mask; the largest public sets have fewer
MANY_OBJECTS = 12  # in one mask, where every mask counts up from 1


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
    if table is None and (options.literal or not _ignore_strays(census, kept)):
        _check_edges(census)
    if options.threshold is not None:  # both are classes, even if these masks lack one
        census.totals = {0: 0, 255: 0} | census.totals
    by_color = census.colored or (options.colors is not None and not shapes)
    by_color = by_color or (known is not None and known.by_color and table is None)
    legend = Legend(census, table, by_color, options)
    if table is None and known is None:
        _check_objects(census, len(legend.classes))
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
    root, cure = census.masks.paths.root, advice("threshold", level)
    if len(census.totals.keys() - {IGNORED}) > 1 or not may_change:
        warn(f"{root}: some masks come out blank at {MID_GREY}. To keep their marks, pass " + cure)
        return census
    announce(f"{root}: all the masks would be blank at {MID_GREY}, so they are read with " + cure)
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


def check_not_swapped(images: Catalog, masks: Catalog) -> None:
    """Refuse a set whose first images have a few flat values, and whose masks many rough ones."""
    if masks.drawings:
        return
    for index in range(min(3, len(images.paths))):
        mask = MaskDecoder().open(masks, index).middle(256)
        values = _distinct(mask)
        if values <= FEW_VALUES or (mask[:, 1:] == mask[:, :-1]).all(axis=2).mean() > 0.5:
            return
        if _distinct(images.open(index).middle(256)) > min(FEW_VALUES, values / 4):
            return
    raise DataError(
        f"the images in {images.paths.root} look like masks, and the masks in {masks.paths.root} "
        "like photos: they seem to be swapped. Give the photos first"
    )


def _distinct(pixels: Array) -> int:
    """The most values that any band has."""
    return max(len(np.unique(band)) for band in np.moveaxis(pixels, 2, 0))


def _ignore_strays(census: Census, classes: Collection[int]) -> bool:
    """Ignore a few specks of odd colours, other than known `classes`. Were there any?

    A rare class number is a class, so this applies only to colours, and to greys among black and
    white.
    """
    totals = census.totals
    specks = totals.keys() - census.solid - {IGNORED, *classes}
    rest = totals.keys() - specks
    if max(rest, default=0) < COLOR and rest != {0, 255}:
        specks = {code for code in specks if code >= COLOR}
    pixels = sum(totals[code] for code in specks)
    if not specks or len(rest) < 2 or pixels > STRAY_SHARE * sum(totals.values()):
        return False
    strays = sorted(specks)
    warn(
        f"ignoring {counted(pixels, 'stray pixel')} of {some(list(map(color_name, strays)))}, such "
        f"as in {census.first_file[strays[0]]}. If they are classes, list all the classes with "
        + advice("colors")
    )
    census.rename(dict.fromkeys(strays, IGNORED))
    return True


def _check_edges(census: Census) -> None:
    """Catch masks that were smoothed or once JPEG: most of their codes fill no 2x2 patch."""
    if census.busiest_codes <= BLURRED_CODES:
        return
    raster = census.decoder.open(census.masks, census.busiest)
    codes = codes_of(census.decoder.values(raster, None, *next(scan(raster))))
    thin = ~np.isin(codes, np.unique(codes[:-1, :-1][in_patches(codes)]))
    thin_codes = len(np.unique(codes[thin]))
    if thin_codes < max(BLURRED_CODES, census.busiest_codes / 2) or thin.mean() > 0.25:
        return
    text = (
        f"the mask {raster.path} has {census.busiest_codes} different values, and {thin_codes} of "
        "them only in specks and along edges, as after smoothing or JPEG compression. Export the "
        "masks again without either; or, " + census.threshold_advice()
    )
    text += ". If all are classes, list them with " + advice("names") + " or " + advice("colors")
    if codes.max() >= 255:
        raise DataError(text)
    warn(text)


def _check_objects(census: Census, classes: int) -> None:
    """Warn of masks that give each object a number, as instance segmentation does."""
    codes = min(census.busiest_codes, classes)
    fewest = int(np.diff(census.starts).min())
    counted_up = "skips a number" not in census.first and codes > MANY_OBJECTS and fewest < codes
    if codes > MANY_CLASSES or counted_up:
        warn(
            f"the mask {census.masks.paths.file(census.busiest)} has {census.busiest_codes} "
            "different values, and each is read as a class. If they number its objects, make "
            "those one class with " + advice("threshold", 1)
        )


def check_classes_left(legend: Legend, counts: Array, masks: object, for_model: bool) -> None:
    """`counts` are the pixels of each class, once the masks are resized."""
    census, (present,) = legend.census, counts.nonzero()
    if len(present) == 0:
        problem = f"every pixel of the masks in {masks} is void, so there is nothing to learn ("
        options = advice("ignore") + " and " + advice("groups")
        raise DataError(problem + legend.summary() + "). Check the masks, " + options)
    seen = [code for code, pixels in census.totals.items() if pixels]
    if len(present) > 1 or not (len(seen) == 1 or (len(legend.classes) > 1 and not for_model)):
        return
    cure = "Check the masks"
    if len({legend.label_of[code] for code in seen if code in legend.label_of}) > 1:
        cure = "Resizing loses the others: try " + advice("size", "own")
    elif census.decoder.threshold and (level := census.split_level()):
        cure = "Try " + advice("threshold", level)
    only = legend.classes[present[0]]
    warn(f"every labelled pixel of the masks in {masks} is of one class, {only}. " + cure)
