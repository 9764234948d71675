"""The tiled convolution for few channels: tiles down the image, plain sums across it.

With few channels the products are cheap, and transforming across the image (sliding.py) costs more
than the products that it saves. So a tile here is a strip, as wide as its block. It is transformed
down only, and at each of its points the filter is one row of k taps: u is (points * k, C, K).

A block's strips are padded and laid end to end as `lines`, (points, pixels, C). A pixel's k
neighbours then lie side by side in memory, and nothing need be copied to multiply them.

The arguments are those of tiled.py. A cell of the grid is `CELL` pixels of one strip.
"""

from minnet.backend import Array, Backend
from minnet.engine import Job
from minnet.shapes import carve, ceil_div
from minnet.tuned.blocks import GridBlocks, Region, add_product
from minnet.tuned.cpu import sliding

CELL = 2  # so that a block starts and ends on whole pixels of an image of half the size
TAIL = 3  # times k: the zeros after the lines, into which the last windows reach


def forward(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    relu: bool,
    x: Array,
    u: Array,
    inward: Array,
    outward: Array,
    y: Array,
    one: Array,
    two: Array,
    b: Array = None,
    other: Array = None,
    other_inward: Array = None,
) -> None:
    tile, points = outward.shape
    size, channels = len(u) // points, x.shape[3]
    for block in grid(job, len(x)):
        left, columns = CELL * block.left, CELL * block.columns
        lines, strips = _new_lines(one, block, points, size, u.shape[1])
        if other is None:
            sliding.spread_down(xp, x, block, inward, tile, left - size // 2, out=strips)
        else:
            _spread_into(xp, x, block, inward, tile, 1, two, out=strips[..., :channels])
            scale = x.shape[2] // other.shape[2]
            _spread_into(xp, other, block, other_inward, tile, scale, two, strips[..., channels:])
        products = _correlate(xp, lines, u.reshape(points, -1, u.shape[2]), 1, two)
        if b is not None:
            xp.add(products[0], b, out=products[0])  # this point reaches each row with weight 1
        products = _as_strips(products, block, strips.shape[3])
        sliding.collect_down(xp, products[:, :, :, :columns], block, outward, left, y)
        if relu:
            samples, top = slice(block.first, block.first + block.samples), block.top * tile
            pixels = y[samples, top : top + block.rows * tile, left : left + columns]
            xp.relu(pixels, out=pixels)


def backward(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    x: Array,
    dy: Array,
    inward: Array,
    outward_t: Array,
    one: Array,
    two: Array,
    three: Array,
    du: Array = None,
    u: Array = None,
    outward: Array = None,
    dx: Array = None,
    other: Array = None,
    other_outward_t: Array = None,
    other_outward: Array = None,
    dother: Array = None,
) -> None:
    """dy is spread once, for the gradients of the filters and of each input."""
    points, tile = outward_t.shape
    size, outputs = len(u if du is None else du) // points, dy.shape[3]
    inputs = [(x, dx, outward_t, outward, slice(x.shape[3]))]
    if other is not None:
        inputs.append((other, dother, other_outward_t, other_outward, slice(x.shape[3], None)))
    for number, block in enumerate(grid(job, len(x))):
        dlines, dstrips = _new_lines(one, block, points, size, outputs)
        sliding.spread_down(xp, dy, block, inward, tile, CELL * block.left - size // 2, dstrips)
        free = three
        for images, dimages, matrix_t, matrix, channels in inputs:
            scale = x.shape[2] // images.shape[2]
            left, columns = CELL * block.left // scale, CELL * block.columns // scale
            width = dstrips.shape[3] // scale
            if scale == 2:  # a repeated pixel gets the gradients of both its copies
                pairs, flat = carve(three, *dlines.shape), dlines.reshape(-1)
                xp.add(flat[:-outputs], flat[outputs:], out=pairs.reshape(-1)[:-outputs])
                dlines, free = pairs, one
            if dimages is not None:
                turned = u.reshape(points, size * outputs, -1)[:, :, channels]
                products = _as_strips(_correlate(xp, dlines, turned, scale, two), block, width)
                sliding.collect_down(xp, products[:, :, :, :columns], block, matrix, left, dimages)
            if du is None:  # the layer is frozen
                continue

            lines = carve(two, points, block.samples * block.rows * width, images.shape[3])
            strips = _as_strips(lines, block, width)
            strips[:, :, :, columns:].fill(0)
            sliding.spread_down(
                xp, images, block, matrix_t, tile // scale, left, out=strips[:, :, :, :columns]
            )
            point, pixel, channel = dlines.strides
            shape, strides = (
                (points, size, lines.shape[1], outputs),
                (pixel, scale * pixel, channel),
            )
            shifted = xp.windows(dlines, shape, (point, *strides))  # by each tap
            total = du.reshape(points, size, -1, outputs)[:, :, channels]
            add_product(xp, lines.swapaxes(1, 2)[:, None], shifted, total, free, first=number == 0)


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


def _spread_into(
    xp: Backend,
    images: Array,
    block: Region,
    matrix: Array,
    tile: int,
    scale: int,
    spare: Array,
    out: Array,
) -> None:
    """Fill some channels of the strips from images, each of whose pixels is `scale` wide."""
    padding = (out.shape[3] - CELL * block.columns) // 2
    reach = ceil_div(padding, scale)
    own = carve(spare, *out.shape[:3], CELL * block.columns // scale + 2 * reach, out.shape[4])
    left = CELL * block.left // scale - reach
    sliding.spread_down(xp, images, block, matrix, tile // scale, left, out=own)
    for copy in range(scale):
        pixels, first = out[:, :, :, copy::scale], (copy - padding) // scale + reach
        xp.copyto(pixels, own[:, :, :, first : first + pixels.shape[3]])


def _new_lines(
    scratch: Array, block: Region, points: int, size: int, channels: int
) -> tuple[Array, Array]:
    """Room for a block's padded strips: as lines, and the same memory as strips."""
    width = CELL * block.columns + size - 1
    lines = carve(scratch, points, block.samples * block.rows * width + TAIL * size, channels)
    lines[:, -TAIL * size :].fill(0)
    return lines, _as_strips(lines, block, width)


def _as_strips(lines: Array, block: Region, width: int) -> Array:
    """A view of lines as (n, strips, points, width, C), which is sliding.py's `half`."""
    used = lines[:, : block.samples * block.rows * width]
    return used.reshape(len(lines), block.samples, block.rows, width, -1).transpose(1, 2, 0, 3, 4)
