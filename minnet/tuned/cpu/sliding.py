"""The transforms of tiled.py, which read and write the images where they lie.

Copying patches out costs as much as transforming them. Here a matrix slides over the
image instead. Down the image it multiplies whole rows of pixels, in a few long products. Across,
it multiplies one tile's columns at a time, in a tall stack of tiny products that NumPy loops over.

In between lies `half`, (n, rows of tiles, points, pixels across, C), transformed down only.
"""

from collections.abc import Iterator
from itertools import groupby

from minnet.backend import Array, Backend
from minnet.nets.blocks import Block
from minnet.shapes import carve


def spread(
    xp: Backend, x: Array, block: Block, matrix: Array, step: int, spare: Array, out: Array
) -> None:
    """out (P, tiles, C) = matrix @ patch @ matrix.T, for patches that lie `step` pixels apart."""
    (points, span), channels = matrix.shape, x.shape[3]
    halo = (span - step) // 2
    half = carve(
        spare, block.samples, block.rows, points, block.columns * step + 2 * halo, channels
    )
    spread_down(xp, x, block, matrix, step, block.left * step - halo, out=half)
    *outer, across, channel = half.strides
    shape = (block.samples, block.rows, points, block.columns, span, channels)
    patches = xp.windows(half, shape, (*outer, step * across, across, channel))
    xp.matmul(matrix, patches, out=_by_tile(out, block, points))


def collect(
    xp: Backend, products: Array, block: Block, matrix: Array, spare: Array, y: Array
) -> None:
    """The block's pixels of y = matrix @ tile @ matrix.T, for each of products (P, tiles, K)."""
    (step, points), channels = matrix.shape, y.shape[3]
    half = carve(spare, block.samples, block.rows, points, block.columns, step, channels)
    xp.matmul(matrix, _by_tile(products, block, points), out=half)
    half = half.reshape(block.samples, block.rows, points, -1, channels)
    collect_down(xp, half, block, matrix, block.left * step, y)


def spread_down(
    xp: Backend, x: Array, block: Block, matrix: Array, step: int, left: int, out: Array
) -> None:
    """Fill `half` from the columns of x that start at `left`, with zeros beyond the edges."""
    span, width = matrix.shape[1], out.shape[3]
    halo = (span - step) // 2
    top = block.top * step - halo + (block.above if halo else 0)
    inside = _inside(left, width, x.shape[2])
    for padding in (out[:, :, :, : inside.start], out[:, :, :, inside.stop :]):
        if padding.size:
            padding.fill(0)
    for rows, used, pixels in _rows_of_tiles(xp, x, block, top, left, step, span, width):
        xp.transform(matrix[:, used], pixels, out=_as_rows(out[:, rows, :, inside]))


def collect_down(
    xp: Backend, half: Array, block: Block, matrix: Array, left: int, y: Array
) -> None:
    """Transform `half` back into the columns of y that start at `left`."""
    step, width = len(matrix), half.shape[3]
    inside, top = _inside(left, width, y.shape[2]), block.top * step
    for rows, used, pixels in _rows_of_tiles(xp, y, block, top, left, step, step, width):
        xp.transform(matrix[used], _as_rows(half[:, rows, :, inside]), out=pixels)


def _rows_of_tiles(
    xp: Backend, images: Array, block: Block, top: int, left: int, step: int, span: int, width: int
) -> Iterator[tuple[slice, slice, Array]]:
    """The block's rows of tiles, in groups that the image's top and bottom edges cut alike.

    Gives a group's rows of tiles, which of the `span` rows of pixels in each are inside the image,
    and a view of those: (n, rows of tiles, rows of pixels, pixels across * C).
    """
    _, height, image_width, channels = images.shape
    across = _inside(left, width, image_width)
    cuts = [_inside(top + row * step, span, height) for row in range(block.rows)]
    row = 0
    for used, alike in groupby(cuts):
        count = len(list(alike))
        first_row = block.first * height + top + row * step + used.start
        start = (first_row * image_width + left + across.start) * channels
        shape = (
            block.samples,
            count,
            used.stop - used.start,
            (across.stop - across.start) * channels,
        )
        down = image_width * channels * images.itemsize
        strides = (height * down, step * down, down, images.itemsize)
        yield slice(row, row + count), used, xp.windows(images.reshape(-1)[start:], shape, strides)
        row += count


def _inside(start: int, length: int, size: int) -> slice:
    """Which of the `length` pixels from `start` lie between 0 and `size`."""
    return slice(max(0, -start), min(length, size - start))


def _as_rows(half: Array) -> Array:
    return half.reshape(*half.shape[:3], -1)


def _by_tile(tiles: Array, block: Block, points: int) -> Array:
    """(P, tiles, C) seen as (n, rows of tiles, points down, tiles across, points across, C)."""
    tiles = tiles.reshape(points, points, block.samples, block.rows, block.columns, -1)
    return tiles.transpose(2, 3, 0, 4, 1, 5)
