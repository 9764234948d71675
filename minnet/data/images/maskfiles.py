"""Each sample's mask, be it a page, an array or a drawing, decoded to codes (see colors.py)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array
from minnet.data.images.annotations import read_drawings
from minnet.data.images.colors import COLOR
from minnet.data.images.converting import as_picture, resized_rows
from minnet.data.images.files import ANNOTATION_EXTENSIONS, OTHER_EXTENSIONS, Paths
from minnet.data.images.opening import Catalog, open_images
from minnet.data.images.options import MID_GREY, ImageOptions
from minnet.data.images.pairing import Pairs
from minnet.data.images.raster import FIRST_PAGE, Pages, Raster, array_raster, reading
from minnet.data.images.shapes import draw
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import counted

SCANNED_PIXELS = 2**22  # of a mask at once, while a set is checked
FEW_VALUES = 32  # a mask seldom shows more classes, and a photo seldom has fewer values


@dataclass(frozen=True)
class Masks:
    """The mask of each of the `images`, and how its pixels become codes."""

    catalog: Catalog
    images: Catalog
    palette_colors: bool = False  # read a palette's colours, not its indices
    threshold: int | None = None
    black_drawn: bool = False  # read opaque black as white, to tell it from what is transparent
    keeps_no_data: bool = False  # the value that a file declares as no data is a class
    drawings: tuple[bytes, ...] = ()  # of masks that are shapes, as `draw` takes them
    shape_names: Mapping[int, str] = field(default_factory=dict)  # their labels, by mask value

    def open(self, index: int) -> Raster:
        path = self.catalog.paths.file(index)
        if self.drawings:
            return draw(path, self.drawings[index], self.shape_names)
        if path.lower().endswith(".npy"):
            return _open_array(path)
        return self._checked(self.catalog.open(index, eager=True))

    def each(self) -> Iterator[Raster]:
        """All the masks in turn. A stack is opened once for all its pages."""
        catalog = self.catalog
        for samples in catalog.files():
            if len(samples) == 1:
                yield self.open(samples[0])
                continue
            pages = [catalog.pages.get(index, FIRST_PAGE) for index in reversed(samples)]
            stack = open_images(catalog.paths.file(samples[0]), catalog.options, pages, True)
            while stack:  # so that what each has decoded is let go
                yield self._checked(stack.pop())

    def _checked(self, raster: Raster) -> Raster:
        if raster.bands not in (1, 3):
            raise DataError(
                f"the mask {raster.path} has {raster.bands} bands. A mask has one, of class "
                "numbers, or three of colour. Check that images and masks are not swapped"
            )
        if raster.declared:  # map programs declare 0 even where it is the background
            kept = (m for m in raster.no_data if m < 0 or (m > 0 and not self.keeps_no_data))
            raster.doubted, raster.no_data = 0 in raster.no_data, tuple(kept)
        return raster

    def values(self, mask: Raster, image: Raster | None, rows: slice, columns: slice) -> Array:
        """A window as (h, w) uint8 or int32 codes, or as (h, w, 3) uint8 colours.

        It is void where the mask has no data, or its `image` has none.
        """
        window, missing = mask.read(rows, columns)
        void = image.gaps(rows, columns) if image else None
        if missing is not None:
            void = np.logical_or(missing.all(axis=2), False if void is None else void)
            window = np.where(void[:, :, None], 0, window)
        if self.threshold is not None:
            values = (self._levels(mask, window) >= self.threshold) * np.uint8(255)
        elif (values := self._opaque(mask, window, self.palette_colors)).dtype != np.uint8:
            low, high = values.min(initial=0), values.max(initial=0)
            whole = values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
            if values.ndim == 3 or not whole or low < IGNORED or high >= COLOR:
                raise DataError(
                    f"the mask {mask.path} holds values from {low} to {high}. Labels are whole "
                    f"numbers from 0 to {COLOR - 1:,}, one to a pixel, or -1 for none. Check that "
                    "images and masks are not swapped"
                )
            values = values.astype(np.int32)
        if void is None or not void.any():
            return values
        return np.where(void, np.int32(IGNORED), codes_of(values))

    def _levels(self, mask: Raster, window: Array) -> Array:
        """How bright each pixel is, (h, w)."""
        values = self._opaque(mask, window, palette_colors=True)
        if values.ndim == 2 or values.dtype != np.uint8 or not values.size:
            return values if values.ndim == 2 else values.mean(axis=2)
        return np.asarray(as_picture(values).convert("L"))

    def _opaque(self, mask: Raster, window: Array, palette_colors: bool) -> Array:
        """Without alpha. Any colour may hide under a transparent pixel, so that is made 0."""
        values = window[:, :, : window.shape[2] - mask.alpha]
        if mask.palette is not None and palette_colors:
            values = mask.palette[values[:, :, 0]]
        elif values.shape[2] == 3 and values.dtype == np.uint16:  # the smallest are class numbers
            values = np.where(values > 255, values >> 8, values).astype(np.uint8)
        if mask.alpha:
            if self.black_drawn:
                values = np.where(values.any(axis=2, keepdims=True), values, np.uint8(255))
            values = values * (window[:, :, -1:] > 0)
        return values[:, :, 0] if values.shape[2] == 1 else values

    def resized(self, mask: Raster, image: Raster | None, size: Size) -> Array:
        """All the mask's codes, at another size."""
        blocks = ((self.values(mask, image, *block), block[0].start) for block in scan(mask))
        parts = (part for block in blocks for _, part in resized_rows(*block, mask.size, size))
        return np.concatenate(list(map(codes_of, parts)))

    def split_level(self, indices: Iterable[int] | None = None) -> int | None:
        """The threshold that best parts dark from bright in some masks; None if they are blank.

        This is Otsu's method: the two sides' means lie furthest apart, weighted by their sizes.
        """
        masks = self.each() if indices is None else map(self.open, indices)
        blocks = (self._levels(mask, mask.read(*at)[0]) for mask in masks for at in scan(mask))
        varied = (block for block in blocks if block.dtype.kind != "f" and np.ptp(block))
        counts = np.zeros(2**16)
        for block in islice(varied, 16):
            counts += np.bincount(block.astype(np.int32).clip(0, 2**16 - 1).ravel(), None, 2**16)
        (levels,) = counts.nonzero()
        if len(levels) < 2:
            return None
        counts = counts[levels]
        dark, dark_sum = counts.cumsum()[:-1], (counts * levels).cumsum()[:-1]
        bright = counts.sum() - dark
        low, high = dark_sum / dark, (counts @ levels - dark_sum) / bright
        best = np.argmax(dark * bright * (high - low) ** 2)
        middle = math.ceil((low[best] + high[best]) / 2)
        return MID_GREY if abs(middle - MID_GREY) < MID_GREY / 8 else middle


def guess_pages(pairs: Pairs) -> str:
    """What the first image's pages are, going by how many pages its mask has."""
    image, masks = pairs.images.file(0), len(_pages(pairs.masks.file(0)))
    ways = ("auto", "samples", "channels")
    return next((way for way in ways if len(_pages(image, way)) == masks), "auto")


def _pages(path: str, meaning: str = "samples") -> list[Pages]:
    if path.lower().endswith(ANNOTATION_EXTENSIONS):
        return [FIRST_PAGE]
    return [raster.pages for raster in open_images(path, ImageOptions(pages=meaning, gaps=False))]


def list_masks(pairs: Pairs, images: Catalog, known: Mapping[int, str]) -> Masks:
    """A mask for each of the `images`. Shapes whose labels are `known` get those values."""
    names, places = list[str](), dict[int, Pages]()
    for position, samples in enumerate(images.files()):
        file, image = pairs.masks.file(position), pairs.images.file(position)
        single = len(samples) == 1 and file.lower().endswith(OTHER_EXTENSIONS)  # no need to look
        found = [FIRST_PAGE] if single or images.options.pages == "first" else _pages(file)
        if len(found) != len(samples):
            cure = "Give a page of the mask for each"
            if len(found) == 1:
                cure += ", or read the image's pages as one with " + advice("pages", "channels")
            elif len(found) == len(_pages(image)):
                cure = "Read each page as a sample with " + advice("pages", "samples")
            raise DataError(
                f"the mask {file} has {counted(len(found), 'page')}, and {image} holds "
                f"{counted(len(samples), 'image')}. " + cure
            )
        places |= {at: pages for at, pages in enumerate(found, len(names)) if pages != FIRST_PAGE}
        names += [pairs.masks.name(position)] * len(samples)
    how = ImageOptions(background="none", former=images.options.former)
    paths = Paths(pairs.masks.root, names)
    masks = Masks(Catalog(paths, images.sizes, places, how, labels=True), images)
    if names[0].lower().endswith(ANNOTATION_EXTENSIONS[1:]):
        drawings, labels = read_drawings(paths, images, known, pairs.listed)
        return replace(masks, drawings=drawings, shape_names=labels)
    if all(_seem_swapped(masks, index) for index in range(min(3, len(names)))):
        raise DataError(
            f"the images in {images.paths.root} look like masks, and the masks in "
            f"{pairs.masks.root} like photos: they seem to be swapped. Give the photos first"
        )
    return masks


def _seem_swapped(masks: Masks, index: int) -> bool:
    """Whether an image has a few flat values, and its mask many rough ones."""

    def distinct(pixels: Array) -> int:
        return max(len(np.unique(band)) for band in np.moveaxis(pixels, 2, 0))

    values = distinct(mask := masks.open(index).middle(256))
    if values <= FEW_VALUES or (mask[:, 1:] == mask[:, :-1]).all(axis=2).mean() > 0.5:
        return False
    return distinct(masks.images.open(index).middle(256)) <= min(FEW_VALUES, values / 4)


def _open_array(path: str) -> Raster:
    """A .npy file of (height, width) labels, or of (height, width, 3) colours."""
    with reading(path):
        with open(path, "rb") as file:
            if b"'|O'" in file.readline(4096):  # the header's word for Python objects
                raise DataError(
                    f"the mask {path} holds pickled objects, as Cellpose's _seg.npy does, and "
                    "minnet unpickles nothing. Save the array of labels alone, or as a PNG"
                )
        pixels: Any = np.lib.format.open_memmap(path, mode="r")
    if pixels.ndim == 3 and len(pixels) == 1 and pixels.shape[2] > 4:
        pixels = pixels[0]
    is_color = pixels.shape[2:] == (3,) and pixels.dtype == np.uint8
    plain = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,)) and pixels.dtype.kind in "buif"
    if not pixels.size or not (plain or is_color):
        raise DataError(
            f"the mask {path} is an array of {pixels.shape} {pixels.dtype}. Save one class number "
            "for each pixel, (height, width); from one layer for each class, argmax gives that"
        )
    return array_raster(path, pixels.view("u1") if pixels.dtype == bool else pixels)


def scan(mask: Raster) -> Iterator[tuple[slice, slice]]:
    return mask.size.blocks(SCANNED_PIXELS)


def codes_of(values: Array) -> Array:
    """(h, w) codes: uint8 where they fit, otherwise int32."""
    if values.ndim == 2:
        return values
    red, green, blue = values[:, :, 0], values[:, :, 1], values[:, :, 2]
    codes = np.full(red.shape, COLOR >> 24, np.int32)
    for channel in (red, green, blue):
        codes <<= 8
        codes |= channel
    np.copyto(codes, red, where=(red == green) & (green == blue))
    return codes
