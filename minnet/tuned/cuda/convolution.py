"""A convolution as cuBLAS's products, with one kernel on either side of them.

`Unfolded` suits any. It copies each window into a row of a matrix (im2col), which is size² times
as large as x. That is cheap in a first layer, whose x has few channels, and with a stride.
"""

from collections.abc import Iterator

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import kernel
from minnet.engine import Job, Scratch
from minnet.nets.blocks import Block, Grid
from minnet.nets.builder import Builder, Node
from minnet.shapes import as_rows, carve, ceil_div
from minnet.tuned.convolution import Unfolding
from minnet.tuned.cuda import windows
from minnet.tuned.cuda.steps import adds
from minnet.tuned.cuda.windows import FOR_A_PIXEL, GEOMETRY, IN_A_WINDOW, geometry

MOVE_COST = 60  # operations that a card does while one element goes to or from its memory
ROOM = 8  # a convolution's scratch, in blocks: the 6x6 tiles of a full grain of x and y fit


def around(images: Array, block: Block, scale: int, halo: tuple[int, int]) -> tuple[Array, int]:
    """What a block reads of images with `scale` rows for a cell, and where its top lies in that."""
    top = block.above + block.top * scale
    if block.samples > 1:
        return images[block.which], top
    first = max(0, top - halo[0])
    return images[block.which, first : top + block.rows * scale + halo[1]], top - first


@kernel(
    f"const T* x, T* rows, int length, {GEOMETRY}",
    "const int window = at / length, tap = at % length / channels;"
    "const int channel = at % length % channels;"
    + IN_A_WINDOW
    + """
    const int from = pixel(tap / size, tap % size);
    rows[at] = tap == size * size ? 1 : from < 0 ? 0 : x[from];
    """,
)
def unfold(x: Array, rows: Array, length: int, **place: int) -> None:
    """A row is a window, and then a 1 if there is room, which a bias will multiply."""
    taps = windows.windows_of(x, **place).reshape(len(rows), -1)
    rows.fill(1)
    rows[:, : taps.shape[1]] = taps


@kernel(
    f"const T* rows, T* dx, {GEOMETRY}",
    FOR_A_PIXEL
    + """
    T sum = 0;
    for (int tap = 0; tap < size * size; ++tap) {
        const int seen_by = window(tap / size, tap % size);
        if (seen_by >= 0) sum += rows[(seen_by * size * size + tap) * channels + channel];
    }
    dx[at] = sum;
    """,
)
def fold(rows: Array, dx: Array, **place: int) -> None:
    axes = (place[name] for name in ("down", "across", "size", "size", "channels"))
    dx[...] = windows.sum_of_windows(rows.reshape(len(dx), *axes), **place)


class Unfolded(Unfolding):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        (height, width, outputs), taps = node.y.shape, self.windows.size**2 * self.channels
        self.cost = height * width * (2 * taps * outputs + MOVE_COST * (2 * taps + outputs))
        self.options = {"cost": self.cost, "accumulates": True}
        down = node.y.band_rows or max(height, ceil_div(node.x.shape[0], self.windows.stride))
        self.grid = Grid.of(down, width, max(width, ROOM * graph.block // (taps + 1)))  # whole rows
        rows = min(height, self.grid.rows + sum(self.dy_halo))  # a block of dx needs those too
        self.scratch["room"] = Scratch(rows * width * (taps + 1), graph.dtype, self.grid.samples)

    def _unfolded(
        self, xp: CupyBackend, job: Job, x: Array, y: Array, length: int, room: Array
    ) -> Iterator[tuple[Array, Array]]:
        """For each block: its windows and its pixels of y, both as rows."""
        for block in self.grid(job, len(y), y.shape[1]):
            seen, top = around(x, block, self.windows.stride, self.x_halo)
            rows = carve(room, block.cells, length)
            place = geometry(self.windows, seen, block.rows, block.columns, top)
            unfold(xp, rows.size, x=seen, rows=rows, length=length, **place)
            yield rows, as_rows(block.of(y))

    def convolve(
        self, xp: CupyBackend, job: Job, x: Array, filters: Array, y: Array, room: Array
    ) -> None:
        for taps, pixels in self._unfolded(xp, job, x, y, len(filters), room):
            xp.matmul(taps, filters, pixels)
        self.activate(xp, y)

    def filter_gradient(
        self, xp: CupyBackend, job: Job, x: Array, dy: Array, dfilters: Array, room: Array
    ) -> None:
        blocks = self._unfolded(xp, job, x, dy, len(dfilters), room)
        for number, (taps, pixels) in enumerate(blocks):
            xp.matmul(taps.T, pixels, dfilters, add=adds(job) or number > 0)

    def input_gradient(
        self, xp: CupyBackend, job: Job, weight: Array, dy: Array, dx: Array, room: Array
    ) -> None:
        stride, filters = self.windows.stride, as_rows(weight)
        for block in self.grid(job, len(dx), ceil_div(dx.shape[1], stride)):
            own = dx[block.which, block.top * stride : (block.top + block.rows) * stride]
            seen, top = around(dy, block, 1, self.dy_halo)
            rows = carve(room, len(as_rows(seen)), len(filters))
            xp.matmul(as_rows(seen), filters.T, rows)
            place = geometry(self.windows, own, seen.shape[1], seen.shape[2], -top * stride)
            fold(xp, own.size, rows=rows, dx=own, **place)
