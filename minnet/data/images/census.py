"""Taking stock of a whole set of masks: which codes they hold, and how many pixels of each."""

from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array
from minnet.data.images.catalog import Catalog, open_image
from minnet.data.images.colors import COLOR, color_code
from minnet.data.images.files import scanning
from minnet.data.images.masks import MID_GREY, MaskDecoder, codes_of, in_patches, scan
from minnet.data.images.pixels import resized_rows
from minnet.data.images.raster import Raster
from minnet.data.images.sidecars import find_grid
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import long_work

MAX_MASK_CLASSES = 4096  # different values or colours, over all the masks of a set
MISPLACED = 0.75  # pixels, which is more than half of one along both axes
PLACES_SOUGHT = 16  # if so many masks have no position, no file of one is sought beside the rest
SPECK = 16  # pixels of one code in one mask, up to which they may be slips of the brush


class Census:
    """Reads every mask. `size` is what they will be resized to; None leaves them as they are."""

    @long_work("checking the masks")
    def __init__(self, decoder: MaskDecoder, masks: Catalog, images: Catalog, size: Size | None):
        self.decoder, self.masks, self.images, self.size = decoder, masks, images, size
        self.totals: dict[int, int] = {}  # pixels by code, before resizing
        self.first_file: dict[int, str] = {}  # where each code was first seen
        self.solid: set[int] = set()  # the codes that are more than specks in some mask
        self.renamed: dict[int, int] = {}  # see `rename`
        self.index_colors: dict[int, int] = {}  # the colour code of each palette index in use
        self._index_and_color: set[tuple[int, int]] = set()  # every combination in use
        self.first: dict[str, str] = {}  # the first file with each of the traits in `_note`
        self.marks: set[float] = set()  # the values other than 0 that files declare as no data
        self.held_bytes = 0
        self.busiest, self.busiest_codes = 0, 0  # the mask with the most codes, and how many
        # A sparse table of pixels at `size`: mask i owns entries starts[i] to starts[i + 1].
        self.codes, self.pixels, self.starts = array("i"), array("q"), array("q", [0])
        for index, file in enumerate(scanning(masks.paths)):
            raster = decoder.open(masks, index)
            self._check(index, raster)
            self._add(index, raster, file)

    def again(self, **changes: Any) -> "Census":
        """The same masks, read with those changes to the decoder."""
        return Census(replace(self.decoder, **changes), self.masks, self.images, self.size)

    def _check(self, index: int, raster: Raster) -> None:
        size, expected = raster.size, self.images.size(index)
        if size != expected:
            cure = "Export the mask at its image's size"
            if size == expected[::-1]:
                cure = "Images are turned upright as their EXIF data says; turn the mask to match"
            image = self.images.paths.file(index)
            raise DataError(
                f"the mask {raster.path} is {size}, but its image {image} is {expected}. {cure}"
            )
        if (shift := self._shift(index, raster)) > MISPLACED:
            raise DataError(
                f"by their positions on the map, the mask {raster.path} lies up to {shift:,.1f} "
                f"pixels from its image {self.images.paths.file(index)}. Warp it to the image's "
                "grid; or if their pixels do match, save it without a position"
            )
        if raster.lossy and self.decoder.threshold is None:
            raise DataError(
                f"the mask {raster.path} is a JPEG, whose compression turns each label into "
                "dozens. Export the masks again as PNG; or, " + self.threshold_advice()
            )

    def _shift(self, index: int, mask: Raster) -> float:
        """How many pixels a mask's corners lie from its image's, if both have a position."""
        sought = index < PLACES_SOUGHT or "placed" in self.first or mask.place_tags
        grid = find_grid(mask.path, mask.place_tags) if sought else None
        if grid is None or self.masks.drawings:
            return 0
        self.first.setdefault("placed", str(mask.path))
        image = open_image(*self.images.place(index))
        if (wanted := find_grid(image.path, image.place_tags)) is None or not wanted[:, :2].any():
            return 0
        corners = np.array(list(product((0, mask.size.width), (0, mask.size.height), [1])))
        return float(np.hypot(*(grid - wanted) @ corners.T).max() / np.hypot(*wanted[:, :2]).max())

    def split_level(self) -> int | None:
        return self.decoder.split_level(self.masks, range(len(self.masks.paths)))

    def threshold_advice(self) -> str:
        level = self.split_level() or MID_GREY
        return "if they show one class on a background, pass " + advice("threshold", level)

    def _add(self, index: int, raster: Raster, file: str) -> None:
        counts: Counter[int] = Counter()
        at_size: Counter[int] = Counter()
        image = self.images.open(index) if index in self.images.gapped else None
        for rows, columns in scan(raster):
            values = self.decoder.values(raster, image, rows, columns)
            in_block = _count(values, file)
            self._find_solid(values, in_block)
            counts.update(in_block)
            if self.size is None or self.size == raster.size:
                at_size.update(in_block)
            elif parts := dict(resized_rows(values, rows.start, raster.size, self.size)):
                at_size.update(_count(np.concatenate(list(parts.values())), file))
            if raster.alpha and _has_black_on_clear(raster.read(rows, columns)[0]):
                self.first.setdefault("black on clear", file)
        for code, pixels in counts.items():
            self.totals[code] = self.totals.get(code, 0) + pixels
            self.first_file.setdefault(code, file)
        if len(self.totals) > MAX_MASK_CLASSES:
            raise _too_many(f"the masks up to {file} have")
        if len(counts) > self.busiest_codes:
            self.busiest, self.busiest_codes = index, len(counts)
        self.held_bytes = max(self.held_bytes, raster.held_bytes)
        self.marks.update(raster.no_data)
        self._note(raster, counts.keys() - {IGNORED}, file)
        self.codes.extend(at_size)
        self.pixels.extend(at_size.values())
        self.starts.append(len(self.codes))

    def _find_solid(self, values: Array, counts: dict[int, int]) -> None:
        self.solid |= {code for code, pixels in counts.items() if pixels > SPECK}
        if not self.solid.issuperset(counts):
            codes = codes_of(values)
            self.solid.update(np.unique(codes[:-1, :-1][in_patches(codes)]).tolist())

    def _note(self, raster: Raster, codes: set[int], file: str) -> None:
        palette, colors = raster.palette, dict[int, int]()
        by_index = not self.decoder.palette_colors and self.decoder.threshold is None
        if palette is not None and by_index:  # 255 is void, which each tool paints its own way
            colors = {index: color_code(palette[index].tolist()) for index in codes - {255}}
            self._index_and_color.update(colors.items())
            self.index_colors = colors | self.index_colors
        traits = {
            "palette": palette is not None,
            "indices" if palette is not None and by_index else "plain": True,
            "two alike": len(set(colors.values())) < len(colors),  # of its indices, in colour
            "recolored": not colors.items() <= self.index_colors.items(),
            "skips a number": len(codes - {0}) != max(codes, default=IGNORED),
            "1 and 255": {1, 255} <= codes,
            "declares 0": raster.doubted,
            "animated": raster.animated,
        }
        self.first = dict.fromkeys(filter(traits.get, traits), file) | self.first

    def rename(self, codes: Mapping[int, int]) -> None:
        """From now on, speak of some of the files' codes as others, or as IGNORED."""
        before = {code: self.renamed.get(code, code) for code in {*self.renamed, *self.codes}}
        self.renamed = {own: codes.get(code, code) for own, code in before.items()}
        totals: Counter[int] = Counter()
        for code, pixels in self.totals.items():
            totals[codes.get(code, code)] += pixels
        self.totals = dict(totals)
        self.first_file = {codes.get(code, code): file for code, file in self.first_file.items()}
        self.solid = {codes.get(code, code) for code in self.solid}

    @property
    def colored(self) -> bool:
        return max(self.totals, default=IGNORED) >= COLOR

    def indices_mislead(self) -> bool:
        """Whether palette indices mean different things in different files.

        Image optimisers cause this: they give each file the smallest palette that holds it.
        """
        if "indices" not in self.first or "two alike" in self.first:
            return False
        colors = {color for _, color in self._index_and_color}
        moved = len(colors) < len(self._index_and_color)  # one colour under two indices
        # A palette of well-spread greys beside plain files stands for those greys.
        greys = self.index_colors.values()
        shrunk = "plain" in self.first and all(grey < COLOR for grey in greys)
        shrunk = shrunk and any(grey != index for index, grey in self.index_colors.items())
        return (moved and "recolored" in self.first) or self.colored or shrunk


def _has_black_on_clear(window: Array) -> bool:
    drawn = window[:, :, -1] > 0
    return not drawn.all() and bool((drawn & ~window[:, :, :-1].any(axis=2)).any())


def _count(values: Array, path: str) -> dict[int, int]:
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
