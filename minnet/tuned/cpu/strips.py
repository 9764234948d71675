"""The tiled convolution for few channels: tiles down the image, plain sums across it.

With few channels the products are cheap, and transforming across the image (sliding.py) costs more
than the products that it saves. So a tile here is a strip, as wide as its block. It is transformed
down only, and at each of its points the filter is one row of k taps: u is (points * k, C, K).

A block's strips are padded and laid end to end as `lines`, (points, pixels, C). A pixel's k
neighbours then lie side by side in memory, and nothing need be copied to multiply them.

The names are those of tiled.py. A cell of the grid is `CELL` pixels of one strip.
"""

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job
from minnet.nets.blocks import Block
from minnet.shapes import carve, ceil_div
from minnet.tuned.cpu import sliding
from minnet.tuned.cpu.columns import add_product
from minnet.tuned.cpu.tiled import FEWEST_CELLS, Branch, Tiled, branches

CELL = 2  # so that a block starts and ends on whole pixels of an image of half the size
TAIL = 3  # times k: the zeros after the lines, into which the last windows reach
MOST_TERMS = 900_000  # in one product of a block: BLAS is quickest under a million


class Strips(Tiled):
    def across_a_tile(self) -> tuple[int, int, int, Array]:
        return CELL, CELL, self.transform.kernel, np.eye(self.transform.kernel)

    def cells(self, in_cache: int) -> int:
        quickest = MOST_TERMS // (CELL * self.channels * self.outputs)
        return max(FEWEST_CELLS, min(in_cache, max(self.across, quickest)))

    @property
    def block_size(self) -> int:
        grid, size = self.grid, self.transform.kernel
        pixels = grid.rows * (CELL * grid.columns + size - 1) + TAIL * size
        return pixels * self.tile_size // CELL

    def convolve(
        self,
        xp: Backend,
        job: Job,
        u: Array,
        y: Array,
        one: Array,
        two: Array,
        bias: Array = None,
        **given: Array,
    ) -> None:
        inputs, tile = branches(given), self.tile
        for block in self.grid(job, len(y)):
            left, columns = CELL * block.left, CELL * block.columns
            lines, strips = self._new_lines(one, block, self.channels)
            if len(inputs) == 1:
                self._spread(xp, inputs[0].images, block, inputs[0].inward, out=strips)
            else:
                for own in inputs:
                    self._spread_among(xp, own, block, two, out=strips[..., own.channels])
            products = _correlate(xp, lines, u.reshape(len(lines), -1, self.outputs), 1, two)
            if bias is not None:  # the first point reaches each row with weight 1
                xp.add(products[0], bias, out=products[0])
            products = _as_strips(products, block, strips.shape[3])[:, :, :, :columns]
            sliding.collect_down(xp, products, block, inputs[0].outward, left, y)
            rows = slice(block.top * tile, (block.top + block.rows) * tile)
            self.activate(xp, y[block.which, rows, left : left + columns])

    def gradients(
        self, xp: Backend, job: Job, dy: Array, one: Array, two: Array, three: Array, **given: Array
    ) -> None:
        """dy is spread once, for the gradients of the filters and of each input."""
        inputs, u, du = branches(given), given.get("u"), given.get("du")
        points, size, outputs = self.transform.points, self.transform.kernel, self.outputs
        for number, block in enumerate(self.grid(job, len(dy))):
            (dlines, dstrips), free = self._new_lines(one, block, outputs), three
            self._spread(xp, dy, block, inputs[0].inward, out=dstrips)
            for images, dimages, _, outward, outward_t, channels, scale in inputs:
                left, columns = CELL * block.left // scale, CELL * block.columns // scale
                width = dstrips.shape[3] // scale
                if scale == 2:  # a repeated pixel gets the gradients of both its copies
                    pairs, flat = carve(three, *dlines.shape), dlines.reshape(-1)
                    xp.add(flat[:-outputs], flat[outputs:], out=pairs.reshape(-1)[:-outputs])
                    dlines, free = pairs, one
                if u is not None and dimages is not None:
                    turned = u.reshape(points, size * outputs, -1)[:, :, channels]
                    found = _as_strips(_correlate(xp, dlines, turned, scale, two), block, width)
                    sliding.collect_down(xp, found[..., :columns, :], block, outward, left, dimages)
                if du is None:  # the layer is frozen
                    continue

                lines = carve(two, points, block.samples * block.rows * width, images.shape[3])
                strips, step = _as_strips(lines, block, width), self.tile // scale
                strips[:, :, :, columns:].fill(0)
                sliding.spread_down(
                    xp, images, block, outward_t, step, left, strips[..., :columns, :]
                )
                point, pixel, channel = dlines.strides
                strides = (point, pixel, scale * pixel, channel)
                by_tap = xp.windows(dlines, (points, size, lines.shape[1], outputs), strides)
                total = du.reshape(points, size, -1, outputs)[:, :, channels]
                add_product(xp, lines.swapaxes(1, 2)[:, None], by_tap, total, free, not number)

    def _new_lines(self, scratch: Array, block: Block, channels: int) -> tuple[Array, Array]:
        """Room for a block's padded strips: as lines, and the same memory as strips."""
        width, tail = CELL * block.columns + self.transform.kernel - 1, TAIL * self.transform.kernel
        pixels = block.samples * block.rows * width + tail
        lines = carve(scratch, self.transform.points, pixels, channels)
        lines[:, -tail:].fill(0)
        return lines, _as_strips(lines, block, width)

    def _spread(self, xp: Backend, images: Array, block: Block, inward: Array, out: Array) -> None:
        left = CELL * block.left - self.windows.padding
        sliding.spread_down(xp, images, block, inward, self.tile, left, out)

    def _spread_among(
        self, xp: Backend, own: Branch, block: Block, spare: Array, out: Array
    ) -> None:
        """Fill only some channels of the strips, from pixels that are each `scale` wide."""
        padding, scale = self.windows.padding, own.scale
        reach = ceil_div(padding, scale)
        half = carve(spare, *out.shape[:3], CELL * block.columns // scale + 2 * reach, out.shape[4])
        left = CELL * block.left // scale - reach
        sliding.spread_down(xp, own.images, block, own.inward, self.tile // scale, left, out=half)
        for copy in range(scale):
            pixels, first = out[:, :, :, copy::scale], (copy - padding) // scale + reach
            xp.copyto(pixels, half[:, :, :, first : first + pixels.shape[3]])


def _correlate(xp: Backend, lines: Array, taps: Array, stride: int, scratch: Array) -> Array:
    """(points, pixels, K): taps (points, k * C, K) times the window at every `stride`th pixel.

    The rows of a matrix may not overlap, so the windows are dealt out in turn among k matrices.
    """
    points, pixels, channels = lines.shape
    size = taps.shape[1] // channels
    each = ceil_div((pixels - TAIL * size) // stride, size)
    point, pixel, channel = lines.strides
    strides = (point, stride * pixel, size * stride * pixel, channel)
    windows = xp.windows(lines, (points, size, each, size * channels), strides)
    products = carve(scratch, points, each, size, taps.shape[2])
    xp.matmul(windows, taps[:, None], out=products.swapaxes(1, 2))
    return products.reshape(points, each * size, -1)


def _as_strips(lines: Array, block: Block, width: int) -> Array:
    """A view of lines as (n, strips, points, width, C), which is sliding.py's `half`."""
    used = lines[:, : block.samples * block.rows * width]
    return used.reshape(len(lines), block.samples, block.rows, width, -1).transpose(1, 2, 0, 3, 4)
