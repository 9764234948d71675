"""Random changes to a training image. Whatever moves the image moves its mask alike."""

import hashlib
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from minnet.advice import advice
from minnet.data.dataset import IGNORED, Array
from minnet.data.images.raster import parse_size
from minnet.data.windows import OpenImage, Size, length, mirrored, overlap
from minnet.errors import UsageError

USUAL_SHIFT = 10  # pixels, but at most an eighth of a side
USUAL_CHANGE = 0.2  # of brightness or contrast, either way
LATER_OPTIONS = ("rotate90", "brightness", "contrast", "repeat")
OPTIONS = ("flip", "shift", "crop", "flip_vertical", *LATER_OPTIONS)


@dataclass(frozen=True)
class Augment:
    """How training images are varied. The draws depend on seed, epoch and sample alone."""

    flip: bool = False  # left to right, half of the time
    shift: int | bool = 0  # up to so many pixels along each axis; True suits the image's size
    crop: tuple[int, int] | None = None  # (height, width) of a window placed at random
    flip_vertical: bool = False
    rotate90: bool = False  # by 0 to 3 quarter turns; by 0 or 2 where the others would not fit
    brightness: float = 0.0  # multiplies the values by a factor from 1 - this to 1 + this
    contrast: float = 0.0  # the same, for their distances from each channel's mean
    repeat: int = 1  # times that an epoch takes each image, as for many crops of a large one

    def __post_init__(self) -> None:
        for name in ("flip", "flip_vertical", "rotate90"):
            if getattr(self, name) not in (True, False):
                raise UsageError(f"augment's {name} is True or False, not {getattr(self, name)!r}")
            object.__setattr__(self, name, bool(getattr(self, name)))
        for name in ("brightness", "contrast"):
            change = USUAL_CHANGE if getattr(self, name) is True else getattr(self, name)
            if not isinstance(change, Real) or not 0 <= float(change) < 1:
                raise UsageError(f"augment's {name} is a share from 0 to below 1, not {change!r}")
            object.__setattr__(self, name, float(change))
        if not isinstance(self.shift, int | np.integer) or self.shift < 0:
            raise UsageError(f"augment's shift is a whole number of pixels, not {self.shift!r}")
        repeat = self.repeat
        if isinstance(repeat, bool) or not isinstance(repeat, int | np.integer) or repeat < 1:
            raise UsageError(f"augment's repeat is a whole number, 1 or more, not {repeat!r}")
        object.__setattr__(self, "repeat", int(repeat))
        if self.shift is not True:
            object.__setattr__(self, "shift", int(self.shift))
        if self.crop is not None:
            object.__setattr__(self, "crop", tuple(parse_size(self.crop, "augment's crop")))

    def __eq__(self, other: object) -> bool:
        """Through `to_dict`, since Python takes shift=True and shift=1 for equal."""
        return isinstance(other, Augment) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """As JSON, which `parse` reads back. Checkpoints compare this, and older ones lack the
        later keys, so those appear only when they are set."""
        return {
            "flip": self.flip,
            "shift": "auto" if self.shift is True else self.shift,
            "crop": None if self.crop is None else list(self.crop),
            "flip_vertical": self.flip_vertical,
        } | {name: value for name, value in self._changed().items() if name in LATER_OPTIONS}

    def _changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        usual = {item.name: item.default for item in fields(self)}
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    @classmethod
    def parse(cls, spec: Any) -> "Augment | None":
        """From True, a dict, a list of names or "flip,shift:10,crop:64x64"."""
        if spec is None or spec is False:
            return None
        if spec is True:
            return cls(flip=True, shift=True)
        if isinstance(spec, Augment):
            return None if spec == cls() else spec
        if isinstance(spec, list | tuple | set | frozenset):
            spec = ",".join(map(str, spec))
        if isinstance(spec, str):
            if spec.strip().lower() in ("true", "false", "none"):
                return cls.parse(spec.strip().lower() == "true")
            spec = _parse_text(spec)
        if not isinstance(spec, Mapping) or not set(spec) <= set(OPTIONS):
            unknown = [key for key in spec if key not in OPTIONS] if isinstance(spec, dict) else []
            raise UsageError(
                f"augment does not know {unknown[0] if unknown else spec!r}. It takes True, or any "
                f"of {', '.join(OPTIONS)}, as in " + advice("augment", "flip,shift:10,crop:64x64")
            )
        augment = cls(**{**spec, "shift": True} if spec.get("shift") == "auto" else spec)
        return None if augment == cls() else augment

    def shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of an image, (H, W) or (H, W, C), once it is cropped."""
        if len(input_shape) not in (2, 3):
            raise UsageError(
                f"augment needs images, and each sample has shape {tuple(input_shape)}. "
                "Leave it out, or reshape the samples to (height, width, channels)"
            )
        height, width = self.crop or input_shape[:2]
        if height > input_shape[0] or width > input_shape[1]:
            fitting = Size(min(height, input_shape[0]), min(width, input_shape[1]))
            settings = (self._changed() | {"crop": fitting}).items()
            cure = ",".join(key if value is True else f"{key}:{value}" for key, value in settings)
            raise UsageError(
                f"augment's crop of {height}x{width} is larger than the images, which leave room "
                f"for {Size(*input_shape[:2])}. Read them larger, or try " + advice("augment", cure)
            )
        return (height, width, *input_shape[2:])

    def vary(self, image: OpenImage, is_mask: bool, seed: int, epoch: int, index: int) -> OpenImage:
        """A window of the result reads only what it needs of the original."""
        key = f"{seed} {epoch} {index}".encode()
        draws = struct.unpack("<6Q", hashlib.blake2b(key, digest_size=48).digest())
        turns, *changes = struct.unpack("<3Q", hashlib.blake2b(key, digest_size=24).digest())
        size, blank = Size(*self.shape(image.size)), image.blank
        if self.rotate90:
            fits_sideways = size.height <= image.size.width and size.width <= image.size.height
            image = _turned(image, is_mask, turns % 4 if fits_sideways else turns & 2)
        down = self._place(image.size.height, size.height, self.flip_vertical, draws[:3])
        across = self._place(image.size.width, size.width, self.flip, draws[3:])

        pixels = image.pixels
        if self.brightness or self.contrast:
            brightness, contrast = (
                1 + reach * (draw / 2**63 - 1)  # the draws lie from 0 to 2**64
                for reach, draw in zip((self.brightness, self.contrast), changes, strict=True)
            )
            pixels = _relit(pixels, down.source, across.source, brightness, contrast)

        def move(read: Callable[..., Array], fill: float, rows: slice, columns: slice) -> Array:
            sources, places = zip(down.trace(rows), across.trace(columns), strict=True)
            seen = read(*sources)
            dtype = np.promote_types(seen.dtype, np.int8) if fill < 0 else seen.dtype
            moved = np.full((length(rows), length(columns), *seen.shape[2:]), fill, dtype)
            moved[places] = seen[:: down.step, :: across.step]
            return moved

        target = partial(move, image.target, IGNORED) if is_mask else image.target
        return OpenImage(size, partial(move, pixels, blank), target)

    def _place(self, side: int, extent: int, flip: bool, draws: tuple[int, ...]) -> "_Span":
        """Lay a window of `extent` along one `side` of the image, hanging over by the shift."""
        reach = min(USUAL_SHIFT, max(side // 8, 1)) if self.shift is True else self.shift
        reach = min(reach, extent - 1)  # some of the image always stays in view
        start = draws[0] % (side - extent + 1) + draws[1] % (2 * reach + 1) - reach
        source = slice(max(start, 0), min(start + extent, side))
        target = slice(source.start - start, source.stop - start)
        return _Span(source, target, -1 if flip and draws[2] % 2 else 1)


class _Span(NamedTuple):
    """Which rows, or columns, of the image go where in the varied image."""

    source: slice
    target: slice
    step: int  # -1 flips them

    def trace(self, wanted: slice) -> tuple[slice, slice]:
        """Where some of the varied image's rows come from, and where among them those go."""
        part = overlap(wanted, self.target.start, self.target.stop)
        if self.step < 0:
            part = mirrored(part, length(self.target))
        source = slice(self.source.start + part.start, self.source.start + part.stop)
        return source, overlap(self.target, wanted.start, wanted.stop)


def _turned(image: OpenImage, is_mask: bool, turns: int) -> OpenImage:
    """Turned anticlockwise by so many quarters."""
    if turns == 0:
        return image
    height, width = image.size

    def turn(read: Callable[..., Array]) -> Callable[..., Array]:
        return lambda rows, columns: np.rot90(read(columns, mirrored(rows, width)))

    target = turn(image.target) if is_mask else image.target
    return _turned(OpenImage(Size(width, height), turn(image.pixels), target), is_mask, turns - 1)


def _relit(
    read: Callable[..., Array], rows: slice, columns: slice, brightness: float, contrast: float
) -> Callable[..., Array]:
    """Changes what `read` gives. Contrast is about the mean of those `rows` and `columns`."""

    @cache
    def mean() -> Any:
        total, count = np.zeros(()), np.zeros(())
        for block, _ in Size(length(rows), length(columns)).blocks():
            values = read(slice(rows.start + block.start, rows.start + block.stop), columns)
            known = values == values  # NaN marks a pixel with no data
            total = total + values.sum(axis=(0, 1), dtype=np.float64, where=known)
            count = count + known.sum(axis=(0, 1))
        return total / np.maximum(count, 1)

    def changed(rows: slice, columns: slice) -> Array:
        given = read(rows, columns)
        values = given.astype(np.result_type(given, np.float32))
        values *= brightness * contrast
        if contrast != 1:
            values += (brightness * (1 - contrast) * mean()).astype(values.dtype)
        if given.dtype.kind == "u":
            np.rint(values.clip(0, np.iinfo(given.dtype).max, out=values), out=values)
        return values.astype(given.dtype, copy=False)

    return changed


def _parse_text(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for part in filter(None, map(str.strip, text.lower().split(","))):
        name, *value = re.split(r"\s*[:=]\s*", part, maxsplit=1)
        name = name.replace("-", "_")
        if name == "crop" and not value:
            raise UsageError("a crop needs a size, as in " + advice("augment", "crop:64x64"))
        options[name] = _number_or_text(value[0]) if value else True
    return options


def _number_or_text(text: str) -> int | float | str:
    if text.isdecimal():
        return int(text)
    return float(text) if re.fullmatch(r"\d*\.\d+", text) else text
