"""A convolution of any kind as one product (im2col): copy each window into a column.

x (n, H, W, C), w (k, k, C, K), y (n, H', W', K). As a matrix, the filters are (k * k * C, K); a
bias is one more row, which is multiplied by a row of ones.

It works in blocks of pixels, since the columns are k * k times as large as the image. Two scratch
buffers hold a block: `planes` its padded input with channels first, and `columns` its windows.
"""

from collections.abc import Iterator
from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch
from minnet.layers.windows import Windows
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import carve, ceil_div
from minnet.tuned.blocks import GridBlocks, Region, add_product
from minnet.tuned.convolution import Convolution, as_matrix


class Columns(Convolution):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        self.windows = self.layer.windows
        size, stride, span = self.windows.size, self.windows.stride, self.windows.span
        (height, width, outputs), channels = node.y.shape, node.x.shape[2]
        taps = size * size * channels
        cells = max(64, 2 * graph.block // (taps + outputs))
        self.grid = grid = GridBlocks.of(node.y.band_rows or height, width, cells)
        seen = ((grid.rows - 1) * stride + span) * ((grid.columns - 1) * stride + span)
        self.scratch = {
            "planes": Scratch(seen * channels, graph.dtype, grid.samples),
            "columns": Scratch(grid.cells * (taps + 1), graph.dtype, grid.samples),
        }
        self.cost = height * width * (2 * taps * outputs + ELEMENT_COST * (taps + outputs))
        # Row j of y sees `span` rows of x, from j * stride - padding.
        padding, rest = self.windows.padding, max(1, span - self.windows.padding)
        self.x_halo = {"x": (padding, max(0, rest - stride))}
        self.dy_halo = {"dy": ((rest - 1) // stride, ceil_div(padding, stride))}

    def forward(self) -> None:
        node, grid = self.node, self.grid
        self.graph.add(
            node,
            partial(forward, grid=grid, windows=self.windows, relu=self.relu),
            reads={"x": node.x, "filters": self.filter_matrix()},
            writes={"y": node.y},
            scratch=self.scratch,
            halo=self.x_halo,
            blocks=grid.count,
            cost=self.cost,
        )

    def backward_linear(self) -> None:
        graph, node = self.graph, self.node
        if node.gradients:
            dfilters = as_matrix(node.gradients)
            graph.add(
                node,
                partial(weight_backward, grid=self.grid, windows=self.windows),
                "weight",
                reads={"x": node.x, "dy": node.dy},
                sums={"dfilters": dfilters},
                scratch=self.scratch | {"spare": Scratch(dfilters.size, graph.dtype)},
                halo=self.x_halo,
                blocks=self.grid.count,
                cost=self.cost,
            )
        if node.dx:
            graph.add(
                node,
                partial(input_backward, grid=self.grid, windows=self.windows),
                "input",
                reads={"w": node.weights["weight"], "dy": node.dy},
                writes={"dx": node.dx},
                scratch=self.scratch,
                halo=self.dy_halo,
                cost=self.cost,
            )


def forward(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    windows: Windows,
    relu: bool,
    x: Array,
    filters: Array,
    y: Array,
    planes: Array,
    columns: Array,
) -> None:
    """y = columns.T @ filters."""
    for block in grid(job, len(x)):
        taps = carve(columns, len(filters), block.cells)
        _to_columns(xp, x, block, windows, planes, out=taps)
        outputs = block.of(y).reshape(block.cells, -1)
        xp.matmul(taps.T, filters, out=outputs)
        if relu:
            xp.relu(outputs, out=outputs)


def weight_backward(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    windows: Windows,
    x: Array,
    dy: Array,
    dfilters: Array,
    planes: Array,
    columns: Array,
    spare: Array,
) -> None:
    """dfilters = columns @ dy, summed over this job's blocks."""
    for number, block in enumerate(grid(job, len(x))):
        taps = carve(columns, len(dfilters), block.cells)
        _to_columns(xp, x, block, windows, planes, out=taps)
        doutputs = block.of(dy).reshape(block.cells, -1)
        add_product(xp, taps, doutputs, dfilters, spare, first=number == 0)


def input_backward(
    xp: Backend,
    job: Job,
    grid: GridBlocks,
    windows: Windows,
    w: Array,
    dy: Array,
    dx: Array,
    planes: Array,
    columns: Array,
) -> None:
    """dcolumns = filters @ dy.T, and each pixel of dx adds up the windows that held it (col2im).

    Neighbouring blocks add into the same pixels, so one job does all the blocks. For a band of
    dx, those are the blocks of dy's halo too, and what falls outside the band is left out.
    """
    (size, _, channels, outputs), stride, padding = w.shape, windows.stride, windows.padding
    dx.fill(0)
    for block in grid.all_of(dy, job.band):
        dtaps = carve(columns, size * size * channels, block.cells)
        xp.matmul(w.reshape(-1, outputs), block.of(dy).reshape(block.cells, -1).T, out=dtaps)
        dtaps = dtaps.reshape(size, size, channels, block.samples, block.rows, block.columns)
        dplanes = _planes(planes, block, windows, channels)
        dplanes.fill(0)
        for row, column, window in _windows(dplanes, block, windows):
            xp.add(window, dtaps[row, column], out=window)
        top, left = (block.top - block.above) * stride - padding, block.left * stride - padding
        above, before = max(0, -top), max(0, -left)
        inside = dx[
            block.first : block.first + block.samples,
            top + above : max(0, top + dplanes.shape[2]),
            left + before : max(0, left + dplanes.shape[3]),
        ]
        found = dplanes[:, :, above : above + inside.shape[1], before : before + inside.shape[2]]
        xp.add(inside, found.transpose(1, 2, 3, 0), out=inside)


def _to_columns(
    xp: Backend, x: Array, block: Region, windows: Windows, planes: Array, out: Array
) -> None:
    """Fill out (taps, pixels) with the windows. With channels first, whole rows are copied."""
    size, stride, padding, channels = windows.size, windows.stride, windows.padding, x.shape[3]
    framed = _planes(planes, block, windows, channels)
    top, left = block.above + block.top * stride - padding, block.left * stride - padding
    _frame(
        xp, x[block.first : block.first + block.samples], top, left, framed.transpose(1, 2, 3, 0)
    )
    taps = carve(out.reshape(-1), size, size, channels, block.samples, block.rows, block.columns)
    channel, sample, down, across = framed.strides
    apart = windows.dilation
    strides = (apart * down, apart * across, channel, sample, stride * down, stride * across)
    xp.copyto(taps, xp.windows(framed, taps.shape, strides))
    if taps.size < out.size:
        out[-1].fill(1)


def _planes(scratch: Array, block: Region, windows: Windows, channels: int) -> Array:
    """(C, n, rows, columns): room for every input pixel in the windows of a block."""
    height, width = ((n - 1) * windows.stride + windows.span for n in (block.rows, block.columns))
    return carve(scratch, channels, block.samples, height, width)


def _windows(planes: Array, block: Region, windows: Windows) -> Iterator[tuple[int, int, Array]]:
    """For each row and column of the filter, the input pixels that it multiplies."""
    stride, apart = windows.stride, windows.dilation
    for row in range(windows.size):
        for column in range(windows.size):
            window = planes[:, :, row * apart :: stride, column * apart :: stride]
            yield row, column, window[:, :, : block.rows, : block.columns]


def _frame(xp: Backend, images: Array, top: int, left: int, out: Array) -> None:
    """Fill `out` with the part of the images from (top, left), and zeros beyond their edges."""
    height, width = out.shape[1:3]
    above, before = min(max(0, -top), height), min(max(0, -left), width)
    inside = images[:, top + above : max(0, top + height), left + before : max(0, left + width)]
    below, after = above + inside.shape[1], before + inside.shape[2]
    if above:
        out[:, :above].fill(0)
    if below < height:
        out[:, below:].fill(0)
    if before:
        out[:, :, :before].fill(0)
    if after < width:
        out[:, :, after:].fill(0)
    xp.copyto(out[:, above:below, before:after], inside)
