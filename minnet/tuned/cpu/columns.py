"""A convolution of any kind as one product (im2col): copy each window into a column.

It works in blocks of pixels, since the columns are k * k times as large as the image. Two scratch
buffers hold a block: `planes` its padded input with channels first, and `columns` its windows.
"""

from collections.abc import Iterator
from itertools import product

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch
from minnet.nets.blocks import Block, Grid
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import as_rows, carve
from minnet.tuned.convolution import Unfolding

FEWEST_PIXELS = 64  # in a block: with fewer, a product is mostly overhead


class Columns(Unfolding):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        (height, width, outputs), taps = node.y.shape, self.windows.size**2 * self.channels
        cells = max(FEWEST_PIXELS, 2 * graph.block // (taps + outputs))
        self.grid = grid = Grid.of(node.y.band_rows or height, width, cells)
        seen = self._side(grid.rows) * self._side(grid.columns)
        self.scratch = {
            "planes": Scratch(seen * self.channels, graph.dtype, grid.samples),
            "columns": Scratch(grid.cells * (taps + 1), graph.dtype, grid.samples),
            "spare": Scratch((taps + 1) * outputs, graph.dtype),
        }
        self.cost = height * width * (2 * taps * outputs + ELEMENT_COST * (taps + outputs))
        self.options = {"blocks": grid.count, "cost": self.cost}

    def convolve(
        self,
        xp: Backend,
        job: Job,
        x: Array,
        filters: Array,
        y: Array,
        planes: Array,
        columns: Array,
    ) -> None:
        for block in self.grid(job, len(x)):
            taps = self._unfolded(xp, x, block, planes, carve(columns, len(filters), block.cells))
            outputs = as_rows(block.of(y))
            xp.matmul(taps.T, filters, out=outputs)
            self.activate(xp, outputs)

    def filter_gradient(
        self,
        xp: Backend,
        job: Job,
        x: Array,
        dy: Array,
        dfilters: Array,
        planes: Array,
        columns: Array,
        spare: Array,
    ) -> None:
        for number, block in enumerate(self.grid(job, len(x))):
            taps = self._unfolded(xp, x, block, planes, carve(columns, len(dfilters), block.cells))
            add_product(xp, taps, as_rows(block.of(dy)), dfilters, spare, first=number == 0)

    def input_gradient(
        self,
        xp: Backend,
        job: Job,
        weight: Array,
        dy: Array,
        dx: Array,
        planes: Array,
        columns: Array,
    ) -> None:
        """dcolumns = filters @ dy.T, and each pixel of dx adds up the windows that held it.

        For a band of dx, the blocks are those of dy's halo too, and what falls outside is left out.
        """
        size, stride, padding = self.windows.size, self.windows.stride, self.windows.padding
        dx.fill(0)
        for block in self.grid(job, len(dy), dy.shape[1]):
            dtaps = carve(columns, size * size * self.channels, block.cells)
            xp.matmul(as_rows(weight), as_rows(block.of(dy)).T, out=dtaps)
            dplanes = self._planes(planes, block)
            dplanes.fill(0)
            dtaps = dtaps.reshape(size * size, self.channels, block.samples, block.rows, -1)
            for seen, dtap in zip(self._seen(dplanes, block), dtaps, strict=True):
                xp.add(seen, dtap, out=seen)
            top, left = (block.top - block.above) * stride - padding, block.left * stride - padding
            pixels, found = _overlap(dx[block.which], top, left, dplanes)
            xp.add(pixels, found, out=pixels)

    def _unfolded(self, xp: Backend, x: Array, block: Block, planes: Array, out: Array) -> Array:
        """Fill out (taps, pixels) with the windows. With channels first, whole rows are copied."""
        size, stride, padding = self.windows.size, self.windows.stride, self.windows.padding
        framed, apart = self._planes(planes, block), self.windows.dilation
        top, left = block.above + block.top * stride - padding, block.left * stride - padding
        pixels, inside = _overlap(x[block.which], top, left, framed)
        if inside.size < framed.size:
            framed.fill(0)
        xp.copyto(inside, pixels)
        shape = (size, size, self.channels, block.samples, block.rows, block.columns)
        channel, sample, down, across = framed.strides
        strides = (apart * down, apart * across, channel, sample, stride * down, stride * across)
        taps = carve(out.reshape(-1), *shape)
        xp.copyto(taps, xp.windows(framed, shape, strides))
        if taps.size < out.size:
            out[-1].fill(1)
        return out

    def _side(self, windows: int) -> int:
        """The pixels under so many windows in a row."""
        return (windows - 1) * self.windows.stride + self.windows.span

    def _planes(self, scratch: Array, block: Block) -> Array:
        """(C, n, rows, columns): room for every input pixel in the windows of a block."""
        sides = self._side(block.rows), self._side(block.columns)
        return carve(scratch, self.channels, block.samples, *sides)

    def _seen(self, planes: Array, block: Block) -> Iterator[Array]:
        """For each tap of the filter, the input pixels that it multiplies."""
        stride, offsets = self.windows.stride, range(0, self.windows.span, self.windows.dilation)
        for row, column in product(offsets, repeat=2):
            yield planes[:, :, row::stride, column::stride][:, :, : block.rows, : block.columns]


def _overlap(images: Array, top: int, left: int, planes: Array) -> tuple[Array, Array]:
    """The pixels that both have, if the planes' corner is at (top, left) in the images."""
    above, before, (height, width) = max(0, -top), max(0, -left), planes.shape[2:]
    pixels = images[:, top + above : max(0, top + height), left + before : max(0, left + width)]
    inside = planes[:, :, above : above + pixels.shape[1], before : before + pixels.shape[2]]
    return pixels, inside.transpose(1, 2, 3, 0)


def add_product(xp: Backend, a: Array, b: Array, total: Array, spare: Array, first: bool) -> None:
    """total = a @ b for a job's first block, and total += a @ b for the others."""
    result = total if first else carve(spare, *total.shape)
    xp.matmul(a, b, out=result)
    if not first:
        xp.add(total, result, out=total)
