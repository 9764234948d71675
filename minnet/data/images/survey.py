"""Detecting how to read a set of images, from every file's header and a few files' pixels."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from minnet.advice import advice, joined
from minnet.data.dataset import Array
from minnet.data.images.catalog import Catalog, Reading, open_images
from minnet.data.images.files import Paths, scanning
from minnet.data.images.options import OWN, ImageOptions
from minnet.data.images.pages import FIRST_PAGE, Pages
from minnet.data.images.pixels import BACKGROUNDS, PixelFormat
from minnet.data.images.raster import UPRIGHT, Raster
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import counted, long_work, some

DECODER_STATE_BYTES = 4 * 2**20  # read buffers, zlib's and libjpeg's tables, and their code
LOOKED_AT = 16  # so many images are decoded to judge their transparency, or their depth
FAINT = 1 / 8  # of white: a drawing that differs less from its background is lost in it
LARGE = 2**20  # pixels, beyond which decoding an image costs more than training on a crop of it
DIM = 2**14  # 16-bit files that stay below this are from a camera with fewer bits


class Survey:
    """Names a bad file before training starts, and fills in what the `options` leave open.

    The results are `catalog` and `pixels`, a format that loses no band and no depth.
    """

    @long_work("checking the images")
    def __init__(self, files: Paths, options: ImageOptions) -> None:
        self.options, self.pages = options, options.pages or "auto"
        how = Reading(no_data=options.no_data, clear_is_gap=True, former=options.former)
        self.kinds: dict[object, Raster] = {}  # the first of each type and bands
        self.having: dict[object, list[int]] = defaultdict(list)  # the images of a kind or trait
        self.marks: Counter[float] = Counter()  # how many images have each no-data value
        self.spare_pages = 0
        self.images_in: list[int] = []  # for each file
        self.held_bytes = 0  # of the most demanding image
        self.lengths = ""  # a running digest of the files' lengths
        names, sizes, places = list[str](), list[Size](), dict[int, Pages]()
        for position, file in enumerate(scanning(files)):
            images, spare = open_images(file, self.pages, how)
            lengths = f"{self.lengths}{os.path.getsize(file)}"
            self.lengths = hashlib.sha256(lengths.encode()).hexdigest()
            self.images_in.append(len(images))
            self.spare_pages += spare
            for pages, raster in images.items():
                if pages != FIRST_PAGE:
                    places[len(names)] = pages
                self._add(len(names), raster)
                sizes.append(raster.size)
                names.append(files.name(position))
        self.sizes = Counter(sizes)
        paths, gapped = Paths(files.root, names), frozenset(self.having["gaps"])
        self.catalog = Catalog(paths, np.array(sizes, np.int32), places, how, gapped)
        self.pixels = self._choose_format()
        for raster in self.kinds.values():
            self.pixels.check(raster)
        self._check_depths()

    def _add(self, index: int, raster: Raster) -> None:
        raster.check()
        self.kinds.setdefault(kind := (raster.bands, raster.alpha, raster.dtype), raster)
        masked = raster.coverage or (raster.mask_band and not raster.alpha)
        traits = {
            kind: True,
            "turned": raster.orientation != UPRIGHT,
            "animated": raster.animated,
            "cut": raster.cut,
            "alpha": raster.alpha,
            "16 bits": raster.bits == 16,
            "large": not raster.tiff and raster.size.pixels > LARGE,  # and decoded whole
            "gaps": raster.has_gaps,  # perhaps; the next two say what declares them
            "gaps by alpha": raster.mask_band and raster.alpha,
            "gaps by marks": raster.no_data or masked,
        }
        for trait in filter(traits.get, traits):
            self.having[trait].append(index)
        if raster.no_data and not raster.indexed:
            self.marks.update(raster.no_data)
        self.held_bytes = max(self.held_bytes, raster.held_bytes)

    def _choose_format(self) -> PixelFormat:
        options = self.options
        bits = options.bits or max(raster.bits for raster in self.kinds.values())
        if options.for_model and options.bits is None and bits == 16:
            bits = 8  # a model of float arrays gets pictures from 0 to 255
        settled = options.background and options.channels
        windows = () if settled else (raster.middle() for raster in self._some("alpha"))
        thinned = (x[:: -(-len(x) // 256), :: -(-x.shape[1] // 256)] for x in windows)
        looks = [x / np.float32(np.iinfo(x.dtype).max) for x in thinned]  # from 0 to 1
        channels, bands = options.channels, options.bands
        if bands is None or channels is None:
            channels, bands = self._choose_channels(channels, any(map(_is_data, looks)))
        background = options.background or "white"
        if options.background is None and channels in (1, 3):
            candidates = ["none"] * (2 * sum(map(_is_data, looks)) > len(looks))
            candidates += ["white", "black", "grey"]
            background = min(candidates, key=lambda name: sum(_is_lost(x, name) for x in looks))

        # A no-data value holds for later data too, unless some files may use it as a shade.
        everywhere = self.sizes.total()
        marks = [m for m, n in self.marks.items() if n == everywhere or not -999 < m < 2**16]
        marks = list(dict.fromkeys([*(options.no_data or ()), *marks]))
        clear_is_gap = channels in (1, 3) and not bands and background != "none"
        no_data = None if options.no_data is None else () if options.former else tuple(marks)
        how = Reading(no_data=no_data, clear_is_gap=clear_is_gap, eager=True, former=options.former)
        gapped = range(everywhere) if no_data else () if options.former else self.having["gaps"]
        self.catalog = replace(self.catalog, how=how, gapped=frozenset(gapped))
        declared = self.having["gaps by marks"] or (clear_is_gap and self.having["gaps by alpha"])
        gaps, white = bool(declared) and not options.former, options.white or 65_535
        size = self._choose_size()
        return PixelFormat(size, channels, bits, background, bands, gaps, white, options.former)

    def _choose_size(self) -> Size | None:
        if self.options.size is not None:
            return self.options.size if isinstance(self.options.size, Size) else None
        most = max(self.sizes.values())
        commonest = [size for size, images in self.sizes.items() if images == most]
        commonest.sort(key=lambda size: (size.pixels, size))
        return commonest[(len(commonest) - 1) // 2]

    def _choose_channels(self, channels: int | None, alpha_is_data: bool) -> tuple[int, bool]:
        """The number of channels, and whether they are plain bands."""
        kinds = sorted(self.kinds.values(), key=lambda raster: raster.stored_bands)
        fewest, most = kinds[0].stored_bands, kinds[-1].stored_bands
        # Programs that write TIFF mark a fourth band as alpha unless they are told otherwise.
        marked_alpha = alpha_is_data and fewest == most and kinds[0].tiff
        has_bands = marked_alpha or any(raster.bands not in (1, 3) for raster in kinds)
        if channels is not None:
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

    def _some(self, trait: str) -> Iterator[Raster]:
        indices = self.having[trait]
        return map(self.catalog.open, indices[:: -(-len(indices) // LOOKED_AT) or 1])

    @cached_property
    def peak(self) -> float:
        """The brightest value in some of the 16-bit images, looked for until one is not dim."""
        peak = 0
        for raster in self._some("16 bits"):
            for block in raster.size.blocks():
                values, missing = raster.read(*block)
                known = True if missing is None else ~missing
                peak = max(peak, int(values[:, :, : raster.bands].max(initial=0, where=known)))
                if peak >= DIM:
                    return float(peak)
        return float(peak)

    def _check_depths(self) -> None:
        """8-bit and 16-bit images can be rescaled to match only if it is known what is white."""
        depths = {self.pixels.bits, *(raster.bits for raster in self.kinds.values())}
        if self.options.white or self.pixels.bits > 16 or not depths >= {8, 16}:
            return
        trained = self.options.for_model and self.pixels.bits == 16
        peak = self.options.peak or 0 if trained else self.peak
        if peak < DIM:
            deep = "the model's 16-bit images" if trained else "the 16-bit images here"
            reach = f"reach only {peak:,.0f}" if peak else "may not fill their range"
            likely = min(bits for bits in (12, 14) if peak < 2**bits)
            raise DataError(
                f"{deep} {reach}, so it is not known what matches white in 8-bit ones. Say how "
                "many bits their camera gives, as in " + advice("bits", likely)
            )

    def working_bytes(self) -> tuple[int, int]:
        """Bounds on the memory that reading an image takes: in any case, and per pixel read."""
        target, kinds = self.pixels, self.kinds.values()
        bands = max(target.channels, 3, *(raster.stored_bands for raster in kinds))
        # A window is copied up to four times: as bytes, or as floats if it needs arithmetic.
        value = max(target.dtype.itemsize, *(raster.bits // 8 for raster in kinds))
        per_pixel = 4 * bands * (max(value, 4) if value > 1 or self.having["alpha"] else 1)
        fixed = DECODER_STATE_BYTES + self.held_bytes
        if target.size is not None and set(self.sizes) != {target.size}:
            block = max(size.block.pixels for size in self.sizes)
            narrowed = max(size.height for size in self.sizes) * target.size.width
            fixed += per_pixel * (block + narrowed + target.size.pixels)
        return fixed, per_pixel

    def summary(self) -> str:
        """What the samples are, and what was changed to make them so."""
        target, sizes = self.pixels, sorted(self.sizes, key=lambda size: size.pixels)
        changes: list[str] = []
        if target.size is not None and len(sizes) > 1:
            other = advice("size") + " chooses another, and " + advice("size", OWN) + " none"
            changes.append(f"resized from {len(sizes):,} sizes; " + other)
        elif target.size not in (None, sizes[0]):
            changes.append(f"resized from {sizes[0]}")
        if stacks := sum(images > 1 for images in self.images_in):
            other = advice("pages", "channels") + " would join them"
            changes.append(f"the pages of {counted(stacks, 'file')} are samples; " + other)
        elif any(len(pages) > 1 for pages in self.catalog.pages.values()):
            changes.append("pages are channels; " + advice("pages", "samples") + " would part them")
        color = "colour" if target.channels >= 3 else "grey"
        done = Counter({"turned upright": len(self.having["turned"])})
        for kind, raster in self.kinds.items():
            if not target.bands and (raster.bands >= 3) != (target.channels >= 3):
                done[f"made {color}"] += len(self.having[kind])
            if raster.bits != target.bits <= 16:
                done[f"rescaled to {target.bits} bits"] += len(self.having[kind])
        changes += [f"{number:,} {change}" for change, number in done.items() if number]
        extremes = " to ".join(dict.fromkeys(map(str, (sizes[0], sizes[-1]))))
        shape = f"as {target.size}" if target.size else f"at their own size, {extremes},"
        depth = f"{target.bits}-bit" if target.bits <= 16 else target.dtype.name
        color = f"in {target.channels} bands" if target.bands else color
        text = f"{counted(self.sizes.total(), 'image')} {shape} {depth} {color}"
        changes += self.losses()
        return text + " (" + joined("; ", changes) + ")" if changes else text

    def losses(self) -> list[str]:
        """The parts of the files that are not read."""
        target, losses = self.pixels, list[str]()
        if target.gaps:
            marks = some([f"{mark:g}" for mark in self.marks]) or "the files"
            losses.append(f"no data, marked by {marks}, left out; see " + advice("no_data"))
        alpha = len(self.having["alpha"]) - len(self.having["gaps by alpha"])
        if alpha and target.channels in (1, 3):
            done = "dropped" if target.background == "none" else f"laid on {target.background}"
            losses.append(f"{alpha:,} with transparency {done}")
            if not self.options.for_model:
                losses.append(advice("channels", target.channels + 1) + " keeps it")
        read = target.channels if target.bands else 3
        for raster in self.kinds.values():
            if raster.bands > read or (raster.bands == 2 and not target.bands):
                first = f"{counted(read if raster.bands > read else 1, 'band')} of {raster.bands}"
                losses.append(f"only the first {first} in files such as {raster.path}")
        if (spare := self.spare_pages) and self.pages == "first":
            further = counted(spare, "further page")
            losses.append(f"{further} left out, which " + advice("pages", "samples") + " reads")
        elif spare:
            losses.append(f"{counted(spare, 'page')} left out as smaller copies")
        if animated := len(self.having["animated"]):
            losses.append(f"only the first frame of {counted(animated, 'animation')}")
        if cut := len(self.having["cut"]):
            losses.append(f"{cut:,} cut to 8 bits, which an RGB TIFF or a PNG would not be")
        return losses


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
