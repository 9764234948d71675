"""Square windows that slide over images, as convolutions and pools use them.

A *tap* is one place in the window. `unfold` lays the images out as `taps`, of shape
(size², n, rows, columns, channels): for each tap, the pixel that it sees in every window. This is
known as im2col, and `fold`, its gradient, as col2im.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from minnet.backend import Array, Backend, Shape
from minnet.layers.base import Layer
from minnet.shapes import ceil_div


@dataclass(frozen=True)
class Windows:
    """Window (i, j) has its corner at pixel (i, j) * `stride` - `padding`."""

    size: int
    stride: int
    padding: int = 0
    dilation: int = 1  # the pixels from one tap to the next

    @property
    def span(self) -> int:
        """A window's side, in pixels."""
        return self.dilation * (self.size - 1) + 1

    @property
    def reach(self) -> int | None:
        """How far a window sticks out above or below the `stride` rows that are its own.

        None if the padding is such that the rows of windows do not keep step with the image's.
        """
        if not 0 <= self.span - 2 * self.padding <= self.stride:
            return None
        return max(self.padding, self.span - self.padding - self.stride)

    @property
    def overhang(self) -> int:
        """How far the last window may stick out past the padding, if sizes are rounded up."""
        return min(self.stride, self.span - self.padding) - 1

    def grid(self, shape: Shape, rounding_up: bool = False) -> Shape:
        """The rows and columns of windows."""
        past = self.overhang * rounding_up
        room = (side + 2 * self.padding + past - self.span for side in shape[:2])
        return tuple(max(0, length // self.stride + 1) for length in room)

    def scratch(self, shape: Shape) -> Shape:
        """Room for the taps of one sample that has (rows, columns, channels) of windows."""
        return (self.size**2, *shape)

    def unfold(self, xp: Backend, images: Array, scratch: Array, border: float = 0) -> Array:
        """Returns the taps, in `scratch`. Those that lie outside the image see `border`."""
        taps = by_tap(scratch)
        for tap, (pixels, rows, columns) in zip(taps, self.seen(images, taps), strict=True):
            edges = tap[:, : rows.start], tap[:, rows.stop :]
            for edge in (*edges, tap[:, :, : columns.start], tap[:, :, columns.stop :]):
                if edge.size:
                    edge.fill(border)
            xp.copy_pixels(tap[:, rows, columns], pixels)
        return taps

    def fold(self, xp: Backend, taps: Array, out: Array) -> None:
        """Each pixel of `out` becomes the sum of the taps that see it."""
        out.fill(0)
        for tap, (pixels, rows, columns) in zip(taps, self.seen(out, taps), strict=True):
            xp.add(pixels, tap[:, rows, columns], out=pixels)

    def seen(self, images: Array, taps: Array) -> Iterator[tuple[Array, slice, slice]]:
        """For each tap: the pixels that it sees, and the rows and columns of windows that do."""
        down, across = (self._along(images.shape[axis], taps.shape[axis + 1]) for axis in (1, 2))
        for rows, columns in product(down, across):
            yield images[:, rows[0], columns[0]], rows[1], columns[1]

    def _along(self, pixels: int, windows: int) -> list[tuple[slice, slice]]:
        """For each tap along one axis: the pixels that it sees, and in which windows."""
        pairs = []
        for offset in range(-self.padding, self.span - self.padding, self.dilation):
            first = ceil_div(max(0, -offset), self.stride)
            last = max(first, min(windows, ceil_div(pixels - offset, self.stride)))
            seen = slice(first * self.stride + offset, last * self.stride + offset, self.stride)
            pairs.append((seen, slice(first, last)))
        return pairs


SQUARES = Windows(size=2, stride=2)  # 2x2, side by side


class Sliding(Layer):
    """A layer with a pixel of y for each of its `windows` over x."""

    wants_batches = True

    @property
    def windows(self) -> Windows:
        raise NotImplementedError

    @property
    def reach(self) -> int | None:  # type: ignore[override]
        return self.windows.reach


def by_tap(scratch: Array) -> Array:
    """Scratch comes as (n, taps, ...). Its contents are arbitrary, so use it as (taps, n, ...)."""
    return scratch.reshape(scratch.shape[1], len(scratch), *scratch.shape[2:])
