"""Learnable images made on demand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minnet.data.dataset import MAX_CLASSES, Array, Dataset, digest
from minnet.data.subset import check_seed
from minnet.data.windows import OpenImage, Size, length, overlap
from minnet.errors import UsageError

_COLOUR, _STRIPE, _NOISE = 192, 32, 31  # their shares of a pixel's range, 255
_SHAPES = 3  # on each mask's background


class _Box(NamedTuple):
    """A rectangle of one class."""

    label: int
    rows: slice
    columns: slice

    def within(self, rows: slice, columns: slice) -> tuple[slice, slice]:
        """Where it lies in that window."""
        down = overlap(self.rows, rows.start, rows.stop)
        return down, overlap(self.columns, columns.start, columns.stop)


class Synthetic(Dataset):
    """Each class has a colour and stripes of its own, under noise, and the same for any seed."""

    def __init__(
        self, samples: int, shape: tuple[int, ...], classes: int, masks: bool, seed: int
    ) -> None:
        self.samples, self.class_count, self.seed = samples, classes, seed
        self.classes = list(range(classes))
        self.input_shape = shape
        self.input_dtype = np.dtype(np.uint8)
        self.target_shape = shape[:2] if masks else ()

    def __len__(self) -> int:
        return self.samples

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.open(index).whole()

    def open(self, index: int) -> OpenImage:
        generator = np.random.PCG64((self.seed, index))
        size, label = self.size(index), index % self.class_count
        boxes = [_Box(label, *size.whole)]  # each is painted over those before it
        if self.masks:
            random = np.random.Generator(generator)
            boxes += [self._draw_box(random, size) for _ in range(_SHAPES)]
        noise_state = generator.state
        row_bytes = size.width * self.input_shape[2]

        def pixels(rows: slice, columns: slice) -> Array:
            image = np.empty((length(rows), length(columns), self.input_shape[2]), np.uint8)
            for box in boxes:
                image[box.within(rows, columns)] = self._look(box, rows, columns)
            # The noise is one stream of bytes, row after row, drawn 8 at a time.
            step = length(rows) if length(columns) == size.width else 1
            for top in range(0, len(image) if image.size else 0, max(step, 1)):
                part = image[top : top + step]
                start = (rows.start + top) * row_bytes + columns.start * self.input_shape[2]
                generator.state = noise_state
                words = generator.advance(start // 8).random_raw(part.size // 8 + 2)
                noise = words.astype("<u8", copy=False).view(np.uint8)[start % 8 :][: part.size]
                noise &= _NOISE
                part += noise.reshape(part.shape)
            return image

        def target(rows: slice, columns: slice) -> Any:
            if not self.masks:
                return np.int32(label)
            mask = np.empty((length(rows), length(columns)), np.int16)
            for box in boxes:
                mask[box.within(rows, columns)] = box.label
            return mask

        return OpenImage(size, pixels, target)

    def _draw_box(self, random: np.random.Generator, size: Size) -> _Box:
        label = int(random.integers(self.class_count))
        sides = []
        for side in size:
            extent = max(1, round(side * random.uniform(0.3, 0.6)))
            start = int(random.integers(side - extent + 1))
            sides.append(slice(start, start + extent))
        return _Box(label, *sides)

    def _look(self, box: _Box, rows: slice, columns: slice) -> Array:
        """The part of a box that lies in a window, (height, width, channels)."""
        label, channels = box.label, self.input_shape[2]
        down = overlap(rows, box.rows.start, box.rows.stop)
        across = overlap(columns, box.columns.start, box.columns.stop)
        # The colour is the label written in base `levels`, one digit to a channel.
        digits = min(channels, max(1, (self.class_count - 1).bit_length()), 3)
        levels = max(2, math.ceil(self.class_count ** (1 / digits) - 1e-9))
        steps = [label // levels ** (channel % digits) % levels for channel in range(channels)]
        colour = np.array([step * _COLOUR // (levels - 1) for step in steps], np.uint8)
        line = np.tile(colour, (length(across), 1))  # (width, channels)
        period = 2 + label // 2 % 5
        if label % 2:
            line[-across.start % period :: period] += _STRIPE
        patch = np.repeat(line[None], length(down), axis=0)
        if not label % 2:
            patch[-down.start % period :: period] += _STRIPE
        return patch

    def target(self, index: int) -> Any:
        if not self.masks:
            return np.int32(index % self.class_count)
        return self.open(index).target(*self.size(index).whole)

    def labels(self) -> Array | None:
        return None if self.masks else (np.arange(len(self)) % self.class_count).astype(np.int32)

    def outside(self, window: Size | None = None) -> dict[str, int]:
        window = window or self.size(0)
        return {"samples being read": window.pixels * (2 * self.input_shape[2] + 2 * self.masks)}

    def fingerprint(self) -> str:
        recipe = [self.samples, self.input_shape, self.class_count, self.masks, self.seed]
        return digest("synthetic", recipe)


def synthetic(
    samples: int, shape: Sequence[int] | Array, classes: int, masks: bool = False, seed: int = 0
) -> Synthetic:
    """`samples` uint8 images of (height, width) or (height, width, channels), stored nowhere."""
    check_seed(seed)
    if not _is_count(samples):
        raise UsageError(f"samples must be a whole number, 1 or more, not {samples!r}")
    if not _is_count(classes) or not 2 <= classes <= MAX_CLASSES:
        raise UsageError(f"classes must be a number from 2 to {MAX_CLASSES:,}, not {classes!r}")
    sides = list(shape) if isinstance(shape, Sequence | np.ndarray) else []
    if len(sides) not in (2, 3) or not all(map(_is_count, sides)):
        raise UsageError(f"shape is (height, width) or (height, width, channels), not {shape!r}")
    full_shape = (*map(int, shape), 1)[:3]
    return Synthetic(int(samples), full_shape, int(classes), bool(masks), int(seed))


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= 1)
