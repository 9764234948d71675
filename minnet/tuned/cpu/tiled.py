"""The fast convolution, for stride 1: Winograd or DFT tiles (see winograd.py).

A transformed tile has P = points * points values, called places. Summed over channels, the products
at one place are a matrix product, (tiles, C) @ (C, K). So a layer has three phases:

    spread     cut the images into overlapping patches, and transform each with `inward`
    multiply   at each place, by the transformed filters u (P, C, K)
    collect    transform the products back with `outward`, and lay the tiles side by side

dx is the same convolution of dy, with the filters rotated by 180 degrees ("turned"). dw is a
convolution of dy with x as the filter, so dy is spread once for both. `one`, `two` and `three` are
scratch buffers, each of which holds a block's transformed tiles.

After a `Skip`, the input's first channels are in x and the rest in `other`, so the two are never
joined in memory. `other` may be an image of half the size, which stands for its own upsampling:
repeating pixels is linear, so it is folded into that image's own matrices.
"""

from minnet.backend import Array, Backend
from minnet.engine import Job
from minnet.shapes import carve, ceil_div
from minnet.tuned.blocks import GridBlocks, Region, add_product
from minnet.tuned.cpu import sliding


def transform_filters(
    xp: Backend,
    job: Job,
    step: int,
    turned: bool,
    w: Array,
    matrix: Array,
    u: Array,
    spare: Array,
    scale: Array = None,
) -> None:
    """w (k, k, C, K) to u (P, C, K), or turned, to (P, K, C); `step` channels at a time."""
    source = w[::-1, ::-1].swapaxes(2, 3) if turned else w
    for number in job.share(ceil_div(u.shape[1], step)):
        channels = slice(number * step, (number + 1) * step)
        taps = source[:, :, channels]
        if turned or scale is not None:
            copy = carve(spare, *taps.shape)
            xp.copyto(copy, taps)
            if scale is not None:
                xp.multiply(copy, scale, out=copy)
            taps = copy
        out = u[:, channels].reshape(1, len(u), -1)
        xp.transform(matrix, taps.reshape(1, matrix.shape[1], -1), out=out)


def filter_gradient(xp: Backend, job: Job, step: int, du: Array, matrix: Array, dw: Array) -> None:
    """du (P, C, K) to dw (k, k, C, K), once the whole batch is in du."""
    for number in job.share(ceil_div(du.shape[1], step)):
        channels = slice(number * step, (number + 1) * step)
        out = dw[:, :, channels].reshape(1, len(matrix), -1)
        xp.transform(matrix, du[:, channels].reshape(1, len(du), -1), out=out)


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
    """All three phases for one block at a time, so that its tiles stay in the cache."""
    for block in grid(job, len(x)):
        tiles = carve(one, len(u), block.cells, u.shape[1])
        _spread(xp, x, block, inward, len(outward), two, tiles, other, other_inward)
        products = carve(two, len(u), block.cells, u.shape[2])
        xp.matmul(tiles, u, out=products)
        _collect(xp, products, block, outward, y, one, b, relu)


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
    """du (P, C, K) is the gradient of the transformed filters. For dx, u holds the turned ones."""
    places, channels, outputs = u.swapaxes(1, 2).shape if du is None else du.shape
    tile = outward_t.shape[1]
    for number, block in enumerate(grid(job, len(x))):
        dtiles = carve(one, places, block.cells, outputs)
        _spread(xp, dy, block, inward, tile, two, out=dtiles)
        tiles = carve(two, places, block.cells, channels)
        if u is not None:
            xp.matmul(dtiles, u, out=tiles)
        if dx is not None:
            _collect(xp, tiles[:, :, : x.shape[3]], block, outward, dx, three)
        if dother is not None:
            _collect(xp, tiles[:, :, x.shape[3] :], block, other_outward, dother, three)
        if du is not None:
            _spread(xp, x, block, outward_t, tile, three, tiles, other, other_outward_t)
            add_product(xp, tiles.swapaxes(1, 2), dtiles, du, three, first=number == 0)


# Where the filters are larger than the images, each phase is a step over the whole grain. The
# filters are then read once, and threads share out the places instead of the tiles.


def spread(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    tile: int,
    x: Array,
    matrix: Array,
    tiles: Array,
    two: Array,
    other: Array = None,
    other_matrix: Array = None,
) -> None:
    """The first phase alone: x to tiles."""
    for block in grid(job, len(x)):
        out = _of_block(tiles, grid, block)
        _spread(xp, x, block, matrix, tile, two, out, other, other_matrix)


def multiply(xp: Backend, job: Job, group: int, tiles: Array, u: Array, products: Array) -> None:
    """The second phase alone. Jobs take `group` places at a time."""
    tiles, products = _by_place(tiles), _by_place(products)
    for number in job.share(len(u) // group):
        places = slice(number * group, (number + 1) * group)
        xp.matmul(tiles[places], u[places], out=products[places])


def multiply_backward(
    xp: Backend, job: Job, group: int, tiles: Array, dtiles: Array, du: Array
) -> None:
    """du = tiles.T @ dtiles at this job's places. It holds only those, and is flat."""
    tiles, dtiles = _by_place(tiles), _by_place(dtiles)
    share = job.share(len(tiles) // group)
    places = slice(share.start * group, share.stop * group)
    out = du.reshape(-1, tiles.shape[2], dtiles.shape[2])
    xp.matmul(tiles[places].swapaxes(1, 2), dtiles[places], out=out)


def collect(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    relu: bool,
    first: int,
    products: Array,
    outward: Array,
    y: Array,
    one: Array,
    two: Array,
    b: Array = None,
) -> None:
    """The third phase alone: products to y, from their channel `first` on."""
    for block in grid(job, len(y)):
        found = _of_block(products, grid, block)[:, :, first : first + y.shape[3]]
        if b is not None:  # a step must not add the bias into what it reads
            copy = carve(two, *found.shape)
            xp.copyto(copy, found)
            found = copy
        _collect(xp, found, block, outward, y, one, b, relu)


def _spread(
    xp: Backend,
    x: Array,
    block: Region,
    matrix: Array,
    tile: int,
    spare: Array,
    out: Array,
    other: Array = None,
    other_matrix: Array = None,
) -> None:
    """A block's patches, transformed, as (P, tiles, C)."""
    sliding.spread(xp, x, block, matrix, tile, spare, out[:, :, : x.shape[3]])
    if other is not None:
        step = tile * other.shape[2] // x.shape[2]
        sliding.spread(xp, other, block, other_matrix, step, spare, out[:, :, x.shape[3] :])


def _collect(
    xp: Backend,
    products: Array,
    block: Region,
    outward: Array,
    y: Array,
    spare: Array,
    b: Array = None,
    relu: bool = False,
) -> None:
    """Transform (P, tiles, K) back into a block's pixels."""
    if b is not None:
        everywhere = products[0]  # the place that reaches every pixel of a tile with weight 1
        xp.add(everywhere, b, out=everywhere)
    sliding.collect(xp, products, block, outward, spare, y)
    if relu:
        pixels = block.of(y, len(outward))
        xp.relu(pixels, out=pixels)


def _by_place(tiles: Array) -> Array:
    """The engine sees a grain as (n, P, tiles, C); its bytes are laid out as (P, n * tiles, C)."""
    return tiles.reshape(tiles.shape[1], -1, tiles.shape[3])


def _of_block(tiles: Array, grid: GridBlocks, block: Region) -> Array:
    start = (block.first * grid.height + block.top) * grid.width + block.left
    return _by_place(tiles)[:, start : start + block.cells]
