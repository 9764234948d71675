"""How a kernel finds the pixels of a window, or the windows of a pixel.

A kernel that takes `GEOMETRY` sees images of (n, height, width, channels), and in each of them
`down` x `across` windows. The first window has its corner at (top, left), which may lie outside.
Each thread writes only its own results, so nothing is added from two sides at once.
"""

from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.layers.windows import Windows

GEOMETRY = """constant size, constant stride, constant dilation, int height, int width,
    int channels, int down, int across, int top, int left"""

# After `window` and `channel`. pixel(a, b) is the element at that tap, or -1 outside the image.
IN_A_WINDOW = """
    const int sample = window / (down * across);
    const int first_row = top + window / across % down * stride;
    const int first_column = left + window % across * stride;
    auto pixel = [&](int a, int b) {
        const int row = first_row + a * dilation, column = first_column + b * dilation;
        const bool inside = 0 <= row && row < height && 0 <= column && column < width;
        return inside ? ((sample * height + row) * width + column) * channels + channel : -1;
    };
"""
FOR_A_WINDOW = "const int window = at / channels, channel = at % channels;" + IN_A_WINDOW

# window(a, b) is the one that sees this thread's pixel at that tap, or -1 if none does.
FOR_A_PIXEL = """
    const int channel = at % channels, column = at / channels % width - left;
    const int row = at / channels / width % height - top, sample = at / channels / width / height;
    auto window = [&](int a, int b) {
        const int i = row - a * dilation, j = column - b * dilation;
        const bool seen = i >= 0 && i % stride == 0 && i / stride < down
            && j >= 0 && j % stride == 0 && j / stride < across;
        return seen ? (sample * down + i / stride) * across + j / stride : -1;
    };
"""


def geometry(windows: Windows, images: Array, down: int, across: int, top: int) -> dict[str, Any]:
    """The values of `GEOMETRY`. The windows' own rows begin at row `top` of the images."""
    _, height, width, channels = images.shape
    return (
        {"size": windows.size, "stride": windows.stride, "dilation": windows.dilation}
        | {"height": height, "width": width, "channels": channels, "down": down, "across": across}
        | {"top": top - windows.padding, "left": -windows.padding}
    )


def windows_of(images: Array, **place: int) -> Array:
    """For the simulator: (n, down, across, size, size, channels), with zeros outside the images."""
    samples, _, _, channels = images.shape
    outside = np.zeros((samples, 1, channels), images.dtype)
    return np.hstack([images.reshape(samples, -1, channels), outside])[:, _pixels(**place)]


def sum_of_windows(windows: Array, **place: int) -> Array:
    """The transpose of `windows_of`: each pixel gets the sum of the taps that see it."""
    pixels, height, width = _pixels(**place), place["height"], place["width"]
    images = np.zeros((len(windows), height * width + 1, place["channels"]), windows.dtype)
    for a, b in np.ndindex(pixels.shape[2:]):
        images[:, pixels[..., a, b]] += windows[..., a, b, :]
    return images[:, :-1].reshape(len(windows), height, width, -1)


def _pixels(size: int, stride: int, dilation: int, height: int, width: int, **place: int) -> Array:
    """(down, across, size, size): the number of the pixel at each tap, or -1."""
    i, j, a, b = np.ogrid[: place["down"], : place["across"], :size, :size]
    row, column = (place[edge] + n * stride for edge, n in (("top", i), ("left", j)))
    row, column = row + a * dilation, column + b * dilation
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(inside, row * width + column, -1)
