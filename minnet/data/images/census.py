"""Detecting how to read a set of masks, from the codes that they hold and the pixels of each."""

from array import array
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array
from minnet.data.images.colors import COLOR, VOID, color_code, color_name
from minnet.data.images.converting import resized_rows
from minnet.data.images.files import scanning
from minnet.data.images.maskfiles import Masks, codes_of, scan
from minnet.data.images.options import MID_GREY
from minnet.data.images.position import has_grid_files
from minnet.data.images.raster import Raster
from minnet.errors import DataError
from minnet.notices import announce, counted, long_work, some, warn

MAX_MASK_CLASSES = 4096  # different values or colours, over all the masks of a set
MISPLACED = 0.75  # pixels, which is more than half of one along both axes
SPECK = 16  # pixels of one code in one mask, up to which they may be slips of the brush
SPECKS_SHARE = 0.001  # of all pixels, up to which they are
BLURRED_CODES = 8  # so many codes that are found only along edges are not classes


class Census:
    """Reads every mask. Each method that settles a doubt returns the census to go on with."""

    @long_work("checking the masks")
    def __init__(self, masks: Masks) -> None:
        self.masks, self.root = masks, masks.catalog.paths.root
        self.totals: dict[int, int] = {}  # pixels by code, before resizing
        self.first: dict[int | str, str] = {}  # the first file with each code, and with each trait
        self.solid: set[int] = set()  # the codes that are more than specks in some mask
        self.renamed: dict[int, int] = {}  # see `rename`
        self.index_colors: dict[int, int] = {}  # the colour code of each palette index in use
        self._index_and_color: set[tuple[int, int]] = set()  # every combination in use
        self.marks: set[float] = set()  # the values other than 0 that files declare as no data
        self.held_bytes = 0
        self.busiest, self.busiest_codes = 0, 0  # the mask with the most codes, and how many
        # A sparse table of pixels, once resized: mask i owns entries starts[i] to starts[i + 1].
        self.codes, self.pixels, self.starts = array("i"), array("q"), array("q", [0])
        self._grid_files, files = has_grid_files(masks.catalog.paths), scanning(masks.catalog.paths)
        for index, (file, mask) in enumerate(zip(files, masks.each(), strict=True)):
            self._check(index, mask)
            self._note(mask, self._count(index, mask, file) - {IGNORED}, file)

    def again(self, **changes: Any) -> "Census":
        """The same masks, read with those changes."""
        return Census(replace(self.masks, **changes))

    def _check(self, index: int, mask: Raster) -> None:
        images = self.masks.images
        if mask.size != (expected := images.size(index)):
            cure = "Export the mask at its image's size"
            if mask.size == expected[::-1]:
                cure = "Images are turned upright as their EXIF data says; turn the mask to match"
            raise DataError(
                f"the mask {mask.path} is {mask.size}, but its image {images.paths.file(index)} "
                f"is {expected}. {cure}"
            )
        if mask.lossy and self.masks.threshold is None:
            raise DataError(
                f"the mask {mask.path} is a JPEG, whose compression turns each label into dozens. "
                "Export the masks again as PNG; or, " + self._threshold_advice()
            )
        sought = self._grid_files or mask.place_tags
        if self.masks.drawings or not sought or (grid := mask.position.grid()) is None:
            return
        self.first.setdefault("placed", str(mask.path))
        if (wanted := images.open(index).position.grid()) is None:
            return
        corners = np.array(list(product((0, mask.size.width), (0, mask.size.height), [1])))
        shift = np.hypot(*(grid - wanted) @ corners.T).max() / np.hypot(*wanted[:, :2]).max()
        if shift > MISPLACED:
            raise DataError(
                f"by their positions on the map, the mask {mask.path} lies up to {shift:,.1f} "
                f"pixels from its image {images.paths.file(index)}. Warp it to the image's grid; "
                "or if their pixels do match, save it without a position"
            )

    def _count(self, index: int, mask: Raster, file: str) -> set[int]:
        """Adds the mask's pixels to the totals and the table, and returns its codes."""
        images, own = self.masks.images, mask.size
        image = images.open(index) if images.options.heeds_gaps else None
        size, codes, resized = images.options.resize_to or own, set[int](), dict[int, int]()
        for rows, columns in scan(mask):
            values = self.masks.values(mask, image, rows, columns)
            counts = _tally(values, file)
            codes.update(counts)
            for code, pixels in counts.items():
                self.totals[code] = self.totals.get(code, 0) + pixels
                self.first.setdefault(code, file)
            if not self.solid.issuperset(counts):
                self.solid.update(code for code, pixels in counts.items() if pixels > SPECK)
            if not self.solid.issuperset(counts):
                self.solid.update(_in_patches(codes_of(values)).tolist())
            if size != own:
                parts = [part for _, part in resized_rows(values, rows.start, own, size)]
                counts = _tally(np.concatenate(parts), file) if parts else {}
            resized |= {code: resized.get(code, 0) + pixels for code, pixels in counts.items()}
            if mask.alpha and _has_black_on_clear(mask.read(rows, columns)[0]):
                self.first.setdefault("black on clear", file)
        if len(self.totals) > MAX_MASK_CLASSES:
            raise _too_many(f"the masks up to {file} have")
        if len(codes) > self.busiest_codes:
            self.busiest, self.busiest_codes = index, len(codes)
        self.codes.extend(resized)
        self.pixels.extend(resized.values())
        self.starts.append(len(self.codes))
        return codes

    def _note(self, mask: Raster, codes: set[int], file: str) -> None:
        self.held_bytes = max(self.held_bytes, mask.held_bytes)
        self.marks.update(mask.no_data)
        traits = {
            "plain": True,
            "palette": mask.palette is not None,
            "skips a number": len(codes - {0}) != max(codes, default=IGNORED),
            "1 and 255": 1 in codes and 255 in codes,
            "gaps": mask.marks_gaps,
            "declares 0": mask.doubted,
            "animated": mask.animated,
        }
        if mask.palette is not None and not (self.masks.palette_colors or self.masks.threshold):
            # Each tool paints void its own way.
            colors = {index: color_code(mask.palette[index].tolist()) for index in codes - {VOID}}
            self._index_and_color.update(colors.items())
            self.index_colors = colors | self.index_colors
            traits |= {
                "plain": False,
                "indices": True,
                "two alike": len(set(colors.values())) < len(colors),  # of its indices, in colour
                "recolored": not colors.items() <= self.index_colors.items(),
            }
        for trait in filter(traits.get, traits):
            self.first.setdefault(trait, file)

    def rename(self, codes: Mapping[int, int]) -> None:
        """From now on, speak of some of the files' codes as others, or as IGNORED."""
        before = {code: self.renamed.get(code, code) for code in {*self.renamed, *self.codes}}
        self.renamed = {own: codes.get(code, code) for own, code in before.items()}
        totals: Counter[int] = Counter()
        for code, pixels in self.totals.items():
            totals[codes.get(code, code)] += pixels
        self.totals = dict(totals)
        self.first |= {new: self.first[code] for code, new in codes.items()}
        self.solid = {codes.get(code, code) for code in self.solid}

    @property
    def colored(self) -> bool:
        return max(self.totals, default=IGNORED) >= COLOR

    def _threshold_advice(self) -> str:
        level = self.masks.split_level() or MID_GREY
        return "if they show one class on a background, pass " + advice("threshold", level)

    def settle_transparency(self, may_guess: bool) -> "Census":
        """Transparent pixels are read as black, which would erase what is drawn in black."""
        file = self.first.get("black on clear")
        if file is None or self.masks.black_drawn:
            return self
        others, catalog = self.totals.keys() - {0}, self.masks.catalog
        if others and "placed" in self.first:  # a map that has 0 is transparent for want of data
            options = replace(catalog.options, background="white")  # see `clear_is_gap`
            return self.again(catalog=replace(catalog, options=options))
        if others and not (may_guess and min(others) >= COLOR):
            announce(f"{file} has both black and transparent pixels: both are 0.")
            return self
        announce(f"{file} is drawn in black on nothing, so black is read as white.")
        return self.again(black_drawn=True)

    def settle_threshold(self, may_change: bool) -> "Census":
        """Mid-grey is meant to lie between the two levels, but misses red on black, or 0 and 1."""
        if self.masks.threshold != MID_GREY:
            return self
        level = self.masks.split_level(np.flatnonzero(np.diff(self.starts) == 1).tolist())
        if level is None or level == MID_GREY:
            return self
        blank, cure = f"come out blank at {MID_GREY}", advice("threshold", level)
        if len(self.totals.keys() - {IGNORED}) > 1 or not may_change:
            warn(f"{self.root}: some masks {blank}. To keep their marks, pass " + cure)
            return self
        announce(f"{self.root}: all the masks would {blank}, so they are read with " + cure)
        return self.again(threshold=level)

    def settle_palette(self) -> "Census":
        """Image optimisers give each file the smallest palette that holds it, so that an index
        means different things in different files."""
        first, colors = self.first, {color for _, color in self._index_and_color}
        moved = len(colors) < len(self._index_and_color) and "recolored" in first
        # A palette of well-spread greys beside plain files stands for those greys.
        shrunk = "plain" in first and max(self.index_colors.values(), default=0) < COLOR
        shrunk = shrunk and any(grey != index for index, grey in self.index_colors.items())
        if "indices" in first and "two alike" not in first and (moved or shrunk or self.colored):
            problem = f"{self.root}: the masks do not share one palette, so they are read by colour"
            announce(problem + ", unless you pass " + advice("palette", "indices") + ".")
            return self.again(palette_colors=True)
        if file := first.get("recolored"):
            warn(
                f"{file} colours its palette indices differently from earlier masks. The indices "
                "are read as the labels; to read the colours, pass " + advice("palette", "colors")
            )
        return self

    def ignore_strays(self, classes: Collection[int]) -> bool:
        """Ignore a few specks of odd colours, other than known `classes`. Were there any?

        A rare class number is a class, so this applies only to colours, and to greys among black
        and white.
        """
        specks = self.totals.keys() - self.solid - {IGNORED, *classes}
        rest = self.totals.keys() - specks
        if max(rest, default=0) < COLOR and rest != {0, 255}:
            specks = {code for code in specks if code >= COLOR}
        pixels, strays = sum(self.totals[code] for code in specks), sorted(specks)
        if not specks or len(rest) < 2 or pixels > SPECKS_SHARE * sum(self.totals.values()):
            return False
        warn(
            f"ignoring {counted(pixels, 'stray pixel')} of {some(list(map(color_name, strays)))}, "
            f"such as in {self.first[strays[0]]}. If they are classes, list all the classes with "
            + advice("colors")
        )
        self.rename(dict.fromkeys(strays, IGNORED))
        return True

    def check_edges(self) -> None:
        """Catch masks that were smoothed or once JPEG: most of their codes fill no 2x2 patch."""
        if self.busiest_codes <= BLURRED_CODES:
            return
        mask = self.masks.open(self.busiest)
        codes = codes_of(self.masks.values(mask, None, *next(scan(mask))))
        thin = ~np.isin(codes, _in_patches(codes))
        thin_codes = len(np.unique(codes[thin]))
        if thin_codes < max(BLURRED_CODES, self.busiest_codes / 2) or thin.mean() > 0.25:
            return
        text = (
            f"the mask {mask.path} has {self.busiest_codes} different values, and {thin_codes} of "
            "them only in specks and along edges, as after smoothing or JPEG compression. Export "
            "the masks again without either; or, " + self._threshold_advice()
        )
        text += (
            ". If all are classes, list them with " + advice("names") + " or " + advice("colors")
        )
        if codes.max() >= 255:
            raise DataError(text)
        warn(text)


def _in_patches(codes: Array) -> Array:
    """The codes that fill a patch of 2x2 somewhere."""
    corner = codes[:-1, :-1]
    same = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    return np.unique(corner[same])


def _has_black_on_clear(window: Array) -> bool:
    drawn = window[:, :, -1] > 0
    return not drawn.all() and bool((drawn & ~window[:, :, :-1].any(axis=2)).any())


def _tally(values: Array, path: str) -> dict[int, int]:
    """The number of pixels with each code. Checkpoints' fingerprints depend on the order."""
    from PIL import Image

    found: list[tuple[int, Any]] | None = Image.fromarray(values).getcolors(MAX_MASK_CLASSES)
    if found is None:
        raise _too_many(f"the mask {path} has")
    return {color_code(value) if values.ndim == 3 else value: pixels for pixels, value in found}


def _too_many(subject: str) -> DataError:
    return DataError(
        f"{subject} more than {MAX_MASK_CLASSES:,} different values, which is the limit on "
        "classes. Check that images and masks are not swapped, and that the masks were not "
        "smoothed. If each object has a number of its own, pass " + advice("threshold", 1)
    )
