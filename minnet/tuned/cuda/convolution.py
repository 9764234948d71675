"""A convolution as cuBLAS's products, with one kernel on either side of them.

`Unfolded` suits any. It copies each window into a row of a matrix (im2col), which is size² times
as large as x. That is cheap in a first layer, whose x has few channels, and with a stride.
"""

from collections.abc import Iterator
from typing import Any

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import kernel
from minnet.engine import Job, Scratch
from minnet.nets.builder import Builder, Node
from minnet.shapes import as_rows, carve, ceil_div, even_step
from minnet.tuned import convolution
from minnet.tuned.cuda.elementwise import WithReLU
from minnet.tuned.cuda.steps import adds
from minnet.tuned.cuda.windows import (
    FOR_A_PIXEL,
    GEOMETRY,
    IN_A_WINDOW,
    geometry,
    rows_above,
    sum_of_windows,
    windows_of,
)

MOVE_COST = 60  # operations that a card does while one element goes to or from its memory
ROOM = 8  # a convolution's scratch, in blocks: the 6x6 tiles of a full grain of x and y fit


class Pointwise(WithReLU, convolution.Pointwise):
    pass


class Sliding(WithReLU, convolution.Convolution):
    """It works through a grain in blocks: a few samples, or a few rows of one."""

    cost: float

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        self.windows = windows = self.layer.windows
        # Row j of y sees `span` rows of x, from j * stride - padding.
        before, rest, stride = windows.padding, windows.span - windows.padding, windows.stride
        self.x_halo = before, max(0, rest - stride)
        self.dy_halo = max(0, rest - 1) // stride, ceil_div(before, stride)

    def cut(self, down: int, row: int, room: float) -> None:
        """Choose the blocks, for images of `down` rows that each need `row` elements of scratch."""
        rows = max(1, int(room * self.graph.block) // row)
        self.samples = 1 << (max(1, rows // down).bit_length() - 1)  # so that it divides a grain
        self.rows = even_step(down, rows)

    def blocks(self, images: Array, scale: int = 1) -> Iterator[tuple[slice, int, Array]]:
        """Each block's samples, its top, and its part of images that have `scale` rows for one."""
        for first in range(0, len(images), self.samples):
            samples = slice(first, first + self.samples)
            step = self.rows * scale if self.samples == 1 else images.shape[1]
            for top in range(0, images.shape[1], step):
                yield samples, top, images[samples, top : top + step]

    def add(self, launch: Any, part: str, **options: Any) -> None:
        self.graph.add(self.node, launch, part, cost=self.cost, accumulates=True, **options)


def around(images: Array, top: int, rows: int, halo: tuple[int, int]) -> tuple[Array, int]:
    """Those rows of a single image, with their halo, and where `top` lies among them."""
    if len(images) > 1:
        return images, top
    first = max(0, top - halo[0])
    return images[:, first : top + rows + halo[1]], top - first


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
    windows = windows_of(x, **place).reshape(len(rows), -1)
    rows.fill(1)
    rows[:, : windows.shape[1]] = windows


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
    dx[...] = sum_of_windows(rows.reshape(len(dx), *axes), **place)


class Unfolded(Sliding):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        (height, width, outputs), stride = node.y.shape, self.windows.stride
        taps = self.windows.size**2 * node.x.shape[2]
        self.cost = height * width * (2 * taps * outputs + MOVE_COST * (2 * taps + outputs))
        down = node.y.band_rows or max(height, ceil_div(node.x.shape[0], stride))
        self.cut(down, width * (taps + 1), ROOM)
        # A block of dx needs the windows of its halo too.
        rows = min(height, self.rows + sum(self.dy_halo))
        self.scratch = {"room": Scratch(rows * width * (taps + 1), graph.dtype, self.samples)}

    def forward(self) -> None:
        node = self.node
        reads, halo = {"x": node.x, "filters": self.filter_matrix()}, {"x": self.x_halo}
        self.add(self._y, "", reads=reads, writes={"y": node.y}, halo=halo, scratch=self.scratch)

    def backward_linear(self) -> None:
        node, scratch = self.node, self.scratch
        if node.gradients:
            reads, halo = {"x": node.x, "dy": node.dy}, {"x": self.x_halo}
            sums = {"dfilters": convolution.as_matrix(node.gradients)}
            self.add(self._dw, "weight", reads=reads, sums=sums, halo=halo, scratch=scratch)
        if node.dx:
            reads, writes = {"w": node.weights["weight"], "dy": node.dy}, {"dx": node.dx}
            halo = {"dy": self.dy_halo}
            self.add(self._dx, "input", reads=reads, writes=writes, halo=halo, scratch=scratch)

    def _unfolded(
        self, xp: CupyBackend, job: Job, x: Array, y: Array, length: int, room: Array
    ) -> Iterator[tuple[Array, Array]]:
        """For each block: its windows and its pixels of y, both as rows."""
        stride = self.windows.stride
        for samples, top, own in self.blocks(y):
            _, down, across, _ = own.shape
            top = rows_above(job) + top * stride
            seen, top = around(x[samples], top, down * stride, self.x_halo)
            rows = carve(room, len(as_rows(own)), length)
            place = geometry(self.windows, seen, down, across, top)
            unfold(xp, rows.size, x=seen, rows=rows, length=length, **place)
            yield rows, as_rows(own)

    def _y(
        self, xp: CupyBackend, job: Job, x: Array, filters: Array, y: Array, room: Array
    ) -> None:
        for windows, pixels in self._unfolded(xp, job, x, y, len(filters), room):
            xp.matmul(windows, filters, pixels)
        if self.relu:
            xp.relu(y, out=y)

    def _dw(
        self, xp: CupyBackend, job: Job, x: Array, dy: Array, dfilters: Array, room: Array
    ) -> None:
        blocks = self._unfolded(xp, job, x, dy, len(dfilters), room)
        for number, (windows, pixels) in enumerate(blocks):
            xp.matmul(windows.T, pixels, dfilters, add=adds(job) or number > 0)

    def _dx(self, xp: CupyBackend, job: Job, w: Array, dy: Array, dx: Array, room: Array) -> None:
        stride, filters = self.windows.stride, as_rows(w)
        for samples, top, own in self.blocks(dx, stride):
            top, down = rows_above(job) + top // stride, ceil_div(own.shape[1], stride)
            seen, top = around(dy[samples], top, down, self.dy_halo)
            rows = carve(room, len(as_rows(seen)), len(filters))
            xp.matmul(as_rows(seen), filters.T, rows)
            place = geometry(self.windows, own, seen.shape[1], seen.shape[2], -top * stride)
            fold(xp, own.size, rows=rows, dx=own, **place)
