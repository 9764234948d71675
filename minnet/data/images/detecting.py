"""Detecting how to read a set of images, from every file's header and a few files' pixels."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import Array
from minnet.data.depth import DIM
from minnet.data.images.converting import converted
from minnet.data.images.files import Paths, scanning
from minnet.data.images.opening import Catalog, open_images
from minnet.data.images.options import BACKGROUNDS, OWN, ImageOptions
from minnet.data.images.raster import FIRST_PAGE, UPRIGHT, Pages, Raster
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import counted, long_work, some

DECODER_STATE_BYTES = 4 * 2**20  # read buffers, zlib's and libjpeg's tables, and their code
LOOKED_AT = 16  # so many images are decoded to judge their transparency, or their depth
FAINT = 1 / 8  # of white: a drawing that differs less from its background is lost in it
LARGE = 2**20  # pixels, beyond which decoding an image costs more than training on a crop of it


class Inventory:
    """What a set of files holds. A bad one is named here, before training starts.

    The result is `catalog`, with the `given` options filled in so that no band or depth is lost.
    """

    @long_work("checking the images")
    def __init__(self, files: Paths, given: ImageOptions) -> None:
        self.kinds: dict[object, Raster] = {}  # the first of each type and bands
        self.having: dict[object, list[int]] = defaultdict(list)  # the images of a kind or trait
        self.marks: Counter[float] = Counter()  # how many images have each no-data value
        self.spare_pages = 0
        self.held_bytes = 0  # of the most demanding image
        self.lengths = ""  # a running digest of the files' lengths
        names, sizes, pages = list[str](), list[Size](), dict[int, Pages]()
        for position, file in enumerate(scanning(files)):
            for raster in open_images(file, given):
                if raster.pages != FIRST_PAGE:
                    pages[len(names)] = raster.pages
                self._add(len(names), raster)
                sizes.append(raster.size)
                names.append(files.name(position))
            lengths = f"{self.lengths}{os.path.getsize(file)}"
            self.lengths = hashlib.sha256(lengths.encode()).hexdigest()
        self.sizes = Counter(sizes)
        self.catalog = Catalog(Paths(files.root, names), np.array(sizes, np.int32), pages, given)
        # Each of these looks at some pixels, read with what is settled by then.
        for settle in (self._with_shape, self._with_gaps, self._with_depth):
            self.catalog = replace(self.catalog, options=settle(self.catalog.options))

    def _add(self, index: int, raster: Raster) -> None:
        self.kinds.setdefault(kind := (raster.bands, raster.alpha, raster.dtype), raster)
        traits = {
            kind: True,
            "turned": raster.orientation != UPRIGHT,
            "animated": raster.animated,
            "cut": raster.cut,
            "alpha": raster.alpha,
            "transparent": raster.alpha and not raster.mask_band,
            "deep": raster.bits > 8,
            "large": not raster.tiff and raster.size.pixels > LARGE,  # and decoded whole
            "gaps by alpha" if raster.alpha and not raster.no_data else "gaps": raster.marks_gaps,
        }
        for trait in filter(traits.get, traits):
            self.having[trait].append(index)
        if raster.no_data and not raster.indexed:
            self.marks.update(raster.no_data)
        self.held_bytes = max(self.held_bytes, raster.held_bytes)
        self.spare_pages += raster.spare_pages

    def _some(self, trait: str) -> Iterator[Raster]:
        indices = self.having[trait]
        return map(self.catalog.open, indices[:: -(-len(indices) // LOOKED_AT) or 1])

    def _with_shape(self, options: ImageOptions) -> ImageOptions:
        """The size, the channels, and what becomes of transparency."""
        size, channels, background = options.size, options.channels, options.background
        if size is None and len(self.sizes) > 1:
            most = max(self.sizes.values())
            commonest = [size for size, images in self.sizes.items() if images == most]
            commonest.sort(key=lambda size: (size.pixels, size))
            size = commonest[(len(commonest) - 1) // 2]
        looks = [] if background and channels else list(map(_look, self._some("alpha")))
        if (bands := options.bands) is None:
            channels, bands = self._choose_channels(channels, any(map(_is_data, looks)))
        if not background and channels in (1, 3):
            candidates = ["none"] * (2 * sum(map(_is_data, looks)) > len(looks))
            candidates += ["white", "black", "grey"]
            background = min(candidates, key=lambda name: sum(_is_lost(x, name) for x in looks))
        options = replace(options, size=size, channels=channels, bands=bands)
        return replace(options, background=background or "white", pages=options.pages or "auto")

    def _choose_channels(self, channels: int, alpha_is_data: bool) -> tuple[int, bool]:
        """The number of channels, and whether they are plain bands."""
        kinds = sorted(self.kinds.values(), key=lambda raster: raster.stored_bands)
        fewest, most = kinds[0].stored_bands, kinds[-1].stored_bands
        # Programs that write TIFF mark a fourth band as alpha unless they are told otherwise.
        marked_alpha = alpha_is_data and fewest == most and kinds[0].tiff
        has_bands = marked_alpha or any(raster.bands not in (1, 3) for raster in kinds)
        if channels:
            return channels, channels > 4 or (channels in (2, 4) and has_bands)
        if not has_bands:
            return max(raster.bands for raster in kinds), False
        if fewest < most == 4 and fewest != 2:  # pictures, some with a spare band; see `losses`
            return 3, False
        if fewest != most:
            raise DataError(
                f"{kinds[-1].path} has {most} bands, and {kinds[0].path} has {fewest}. Give files "
                "with the same bands, or leave the further ones out with "
                + advice("channels", fewest)
            )
        return most, True

    def _with_gaps(self, options: ImageOptions) -> ImageOptions:
        """A no-data value holds for later data too, unless some files may use it as a shade."""
        if options.no_data is None or options.former:
            return replace(options, gaps=False)
        everywhere = self.sizes.total()
        marks = [m for m, n in self.marks.items() if n == everywhere or not -999 < m < 2**16]
        gaps = bool(self.having["gaps"] or (self.having["gaps by alpha"] and options.clear_is_gap))
        return replace(options, no_data=tuple(dict.fromkeys([*options.no_data, *marks])), gaps=gaps)

    def _with_depth(self, options: ImageOptions) -> ImageOptions:
        """8-bit and 16-bit images can be rescaled to match only if it is known what is white."""
        depths = {raster.bits for raster in self.kinds.values()}
        bits = options.bits or max(depths)
        if options.for_model and not options.bits and bits == 16:
            bits = 8  # a model of float arrays gets pictures from 0 to 255
        options = replace(options, bits=bits, scale_known=options.scale_known or depths == {8})
        for raster in self.kinds.values():
            converted(raster, options)  # which refuses what it cannot convert
        trained = options.for_model and bits == 16
        mixed = bits <= 16 and min(bits, *depths) == 8 < max(bits, *depths)
        if (
            mixed
            and not options.white
            and (peak := options.peak if trained else self._peak()) < DIM
        ):
            deep = "the model's 16-bit images" if trained else "the 16-bit images here"
            reach = f"reach only {peak:,.0f}" if peak else "may not fill their range"
            raise DataError(
                f"{deep} {reach}, so it is not known what matches white in 8-bit ones. Say how "
                "many bits their camera gives, as in " + advice("bits", 12 if peak < 2**12 else 14)
            )
        if bits != 16 or options.former:
            return replace(options, peak=0)
        return replace(options, peak=options.peak or self._peak() or float(options.white or 65_535))

    def _peak(self) -> float:
        """The brightest value in some of the deep images, looked for until one is not dim."""
        peak = 0
        for raster in self._some("deep"):
            for block in raster.size.blocks():
                values, missing = raster.read(*block)
                known = True if missing is None else ~missing
                peak = max(peak, int(values[:, :, : raster.bands].max(initial=0, where=known)))
                if peak >= DIM:
                    return float(peak)
        return float(peak)

    def working_bytes(self) -> tuple[int, int]:
        """Bounds on the memory that reading an image takes: in any case, and per pixel read."""
        options, kinds = self.catalog.options, self.kinds.values()
        bands = max(options.channels, 3, *(raster.stored_bands for raster in kinds))
        # A window is copied up to four times: as bytes, or as floats if it needs arithmetic.
        value = max(options.dtype.itemsize, *(raster.bits // 8 for raster in kinds))
        per_pixel = 4 * bands * (max(value, 4) if value > 1 or self.having["alpha"] else 1)
        fixed = DECODER_STATE_BYTES + self.held_bytes
        if (size := options.resize_to) and self.catalog.resized:
            block = max(own.block.pixels for own in self.sizes)
            fixed += per_pixel * (block + self.catalog.largest.height * size.width + size.pixels)
        return fixed, per_pixel

    def summary(self) -> str:
        """What the samples are, and what was changed to make them so."""
        options, sizes = self.catalog.options, sorted(self.sizes, key=lambda size: size.pixels)
        changes: list[str] = []
        if options.resize_to and len(sizes) > 1:
            other = advice("size") + " chooses another, and " + advice("size", OWN) + " none"
            changes.append(f"resized from {len(sizes):,} sizes; " + other)
        elif self.catalog.resized:
            changes.append(f"resized from {sizes[0]}")
        if stacks := sum(len(samples) > 1 for samples in self.catalog.files()):
            other = advice("pages", "channels") + " would join them"
            changes.append(f"the pages of {counted(stacks, 'file')} are samples; " + other)
        elif any(len(pages) > 1 for pages in self.catalog.pages.values()):
            changes.append("pages are channels; " + advice("pages", "samples") + " would part them")
        color = "colour" if options.channels >= 3 else "grey"
        done = Counter({"turned upright": len(self.having["turned"])})
        for kind, raster in self.kinds.items():
            if not options.bands and (raster.bands >= 3) != (options.channels >= 3):
                done[f"made {color}"] += len(self.having[kind])
            if raster.bits != options.bits <= 16:
                done[f"rescaled to {options.bits} bits"] += len(self.having[kind])
        changes += [f"{number:,} {change}" for change, number in done.items() if number]
        changes += self.losses()
        extremes = " to ".join(dict.fromkeys(map(str, (sizes[0], sizes[-1]))))
        own = f"at {'its' if self.sizes.total() == 1 else 'their'} own size, {extremes},"
        shape = own if options.size == OWN else f"as {options.size or extremes}"
        depth = f"{options.bits}-bit" if options.bits <= 16 else options.dtype.name
        color = f"in {options.channels} bands" if options.bands else color
        text = f"{counted(self.sizes.total(), 'image')} {shape} {depth} {color}"
        return text + " (" + joined("; ", changes) + ")" if changes else text

    def losses(self) -> list[str]:
        """The parts of the files that are not read."""
        options, losses = self.catalog.options, list[str]()
        if options.gaps:
            marks = some([f"{mark:g}" for mark in self.marks]) or "the files"
            losses.append(f"no data, marked by {marks}, left out; see " + advice("no_data"))
        if (alpha := len(self.having["transparent"])) and options.channels in (1, 3):
            done = "dropped" if options.background == "none" else f"laid on {options.background}"
            losses.append(f"{alpha:,} with transparency {done}")
            if not options.for_model:
                losses.append(advice("channels", options.channels + 1) + " keeps it")
        read = options.channels if options.bands else 3
        for raster in self.kinds.values():
            if raster.bands > read or (raster.bands == 2 and not options.bands):
                first = f"{counted(read if raster.bands > read else 1, 'band')} of {raster.bands}"
                losses.append(f"only the first {first} in files such as {raster.path}")
        if (spare := self.spare_pages) and options.pages == "first":
            further = counted(spare, "further page")
            losses.append(f"{further} left out, which " + advice("pages", "samples") + " reads")
        elif spare:
            losses.append(f"{counted(spare, 'page')} left out as smaller copies")
        if animated := len(self.having["animated"]):
            losses.append(f"only the first frame of {counted(animated, 'animation')}")
        if cut := len(self.having["cut"]):
            losses.append(f"{cut:,} cut to 8 bits, which an RGB TIFF or a PNG would not be")
        return losses


def _look(raster: Raster) -> Array:
    """Up to 256 by 256 of the pixels of an image with alpha, from 0 to 1."""
    x = raster.middle()
    x, white = x[:: -(-len(x) // 256), :: -(-x.shape[1] // 256)], np.iinfo(x.dtype).max
    look: Array = x / np.float32(white)
    if raster.mask_band:  # a map's alpha may be 255 for opaque, whatever its depth
        look[x[:, :, -1] == 255, -1] = 1
    return look


def _is_data(image: Array) -> bool:
    """Real transparency is mostly all or nothing. A band such as infrared lies in between."""
    alpha, lit = image[:, :, -1], image[:, :, :-1].any(axis=2)
    if lit.any() and alpha.max() < 1:  # never opaque, so a black collar is not counted
        alpha = alpha[lit]
    return bool(((alpha > 0) & (alpha < 1)).mean() > 0.5)


def _is_lost(image: Array, background: str) -> bool:
    """Whether an image that is drawn with its alpha would come out blank."""
    colors, alpha, level = image[:, :, :-1], image[:, :, -1:], BACKGROUNDS[background]
    shown = colors if level is None else colors * alpha + level * (1 - alpha)
    return bool(np.ptp(alpha) > FAINT and np.ptp(shown, axis=(0, 1)).max() < FAINT)
