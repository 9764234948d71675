"""Reading an image a window at a time, so that a large one is never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_PIXELS = 2**18  # how much of an image a scan holds at once


class Size(NamedTuple):
    """Height first, as in an array's shape. Pillow puts the width first."""

    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def whole(self) -> tuple[slice, slice]:
        """The rows and columns of the window that is all of the image."""
        return slice(0, self.height), slice(0, self.width)

    @property
    def block(self) -> "Size":
        """The size of the largest window that `blocks` gives."""
        return Size(length(next(self.blocks())[0]), self.width)

    def blocks(self, pixels: int = BLOCK_PIXELS) -> Iterator[tuple[slice, slice]]:
        """Windows of a few whole rows each, which cover the image from top to bottom."""
        step = max(1, pixels // self.width)
        for top in range(0, self.height, step):
            yield slice(top, min(top + step, self.height)), slice(0, self.width)

    def middle(self, most: "Size") -> tuple[slice, slice]:
        """The window in the middle of the image that is no larger than `most`."""
        top, left = (max(0, (side - part) // 2) for side, part in zip(self, most, strict=True))
        bottom, right = min(top + most.height, self.height), min(left + most.width, self.width)
        return slice(top, bottom), slice(left, right)

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


@dataclass(frozen=True)
class OpenImage:
    """One sample of a data set of images, for one thread to read.

    Both functions take a window's rows and columns: slices with a start and a stop, inside the
    image. What they return may be shared, and must not be changed.
    """

    size: Size
    pixels: Callable[[slice, slice], NDArray[Any]]  # (rows, columns, channels)
    target: Callable[[slice, slice], Any]  # that window of a mask or image; any other whole
    blank: float = 0  # stands for pixels beyond the edges

    def whole(self) -> tuple[NDArray[Any], Any]:
        """All its pixels, and its target."""
        return self.pixels(*self.size.whole), self.target(*self.size.whole)

    @staticmethod
    def of(image: NDArray[Any], target: Any) -> "OpenImage":
        """For a sample that is in memory already."""
        return OpenImage(
            Size(*image.shape[:2]),
            lambda rows, columns: image[rows, columns],
            lambda rows, columns: target[rows, columns] if np.ndim(target) > 1 else target,
        )


def length(span: slice) -> int:
    return int(span.stop - span.start)


def overlap(span: slice, start: int, stop: int) -> slice:
    """The part of `span` from `start` to `stop`, counted from `start`. It may be empty."""
    first = min(max(span.start, start), stop)
    return slice(first - start, max(min(span.stop, stop), first) - start)


def mirrored(span: slice, side: int) -> slice:
    """The same rows or columns, counted from the other end of a `side`."""
    return slice(side - span.stop, side - span.start)
