"""A convolution by tiles, with the matrices of tuned/winograd.py.

One kernel transforms the tiles of x, cuBLAS multiplies the channels at each point of a tile, and a
second kernel transforms the products into y. A thread does one channel of one tile in its
registers, so each transform reads its input once and writes its output once. The same two kernels
transform the filters and their gradient, as if a filter were an image of one tile.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel, kernel
from minnet.engine import Job, Scratch, Tensor
from minnet.layers.windows import Windows
from minnet.nets.blocks import Grid
from minnet.nets.builder import Builder, Node
from minnet.shapes import carve, ceil_div
from minnet.tuned.convolution import Convolution, Pointwise, keeps_size, windows_of
from minnet.tuned.cuda import windows
from minnet.tuned.cuda.convolution import MOVE_COST, ROOM, Unfolded, around
from minnet.tuned.cuda.steps import add_pieces, adds
from minnet.tuned.cuda.windows import FOR_A_WINDOW, GEOMETRY, geometry
from minnet.tuned.winograd import Transform

TILES = {3: (4, 6), 5: (4,), 7: (8,)}  # by the filter's size. Larger ones outgrow the registers
TF32_TILES = {3: (4,), 5: (8,), 7: (8,)}  # Winograd's span of 8 would magnify TF32's rounding
USUAL_GRAIN = 8  # samples that share one reading of the filters, in choosing a tile

Matrix = tuple[tuple[float, ...], ...]

# The loops are unrolled, so the matrix's zeros cost nothing and the arrays stay in registers.
EACH = """
    #define EACH(name, count) _Pragma("unroll") for (int name = 0; name < count; ++name)
    #define MIX(sum, factor, term) if (factor != 0) sum += factor * term
"""


@kernel(
    f"const T* images, T* tiles, constant matrix, constant points, {GEOMETRY}",
    EACH
    + FOR_A_WINDOW
    + """
    T patch[size][size];
    EACH(a, size) EACH(b, size) patch[a][b] = pixel(a, b) < 0 ? 0 : images[pixel(a, b)];
    EACH(p, points) {
        T row[size] = {};
        EACH(a, size) EACH(b, size) MIX(row[b], matrix[p][a], patch[a][b]);
        EACH(q, points) {
            T sum = 0;
            EACH(b, size) MIX(sum, matrix[q][b], row[b]);
            tiles[(p * points + q) * threads + at] = sum;
        }
    }
    """,
)
def to_tiles(images: Array, tiles: Array, matrix: Matrix, **place: int) -> None:
    """tiles (points², tiles, channels) is matrix @ window @ matrix.T, for each window."""
    m, patches = np.array(matrix, images.dtype), windows.windows_of(images, **place)
    found = np.einsum("pa,qb,nijabc->pqnijc", m, m, patches, optimize=True)
    tiles[...] = found.reshape(tiles.shape)


@kernel(
    "const T* tiles, const T* bias, T* images, int relu, constant matrix, constant points, "
    + GEOMETRY,
    EACH
    + FOR_A_WINDOW
    + """
    T patch[size][size] = {};
    EACH(p, points) {
        T row[size] = {};
        EACH(q, points) {
            const T value = tiles[(p * points + q) * threads + at];
            EACH(b, size) MIX(row[b], matrix[q][b], value);
        }
        EACH(a, size) EACH(b, size) MIX(patch[a][b], matrix[p][a], row[b]);
    }
    const T shift = bias ? bias[channel] : 0;
    EACH(a, size) EACH(b, size) {
        const T value = patch[a][b] + shift;
        if (pixel(a, b) >= 0) images[pixel(a, b)] = relu && value < 0 ? 0 : value;
    }
    """,
)
def from_tiles(
    tiles: Array, images: Array, matrix: Matrix, relu: bool, bias: Array = None, **place: int
) -> None:
    """Each window becomes matrix.T @ tile @ matrix. They lie side by side."""
    m = np.array(matrix, images.dtype)
    tiles = tiles.reshape(len(m), len(m), len(images), place["down"], place["across"], -1)
    patches = np.einsum("pa,qb,pqnijc->nijabc", m, m, tiles, optimize=True)
    found = windows.sum_of_windows(patches, **place) + (0 if bias is None else bias)
    images[...] = np.maximum(found, 0) if relu else found


def quickest(graph: Builder, node: Node) -> Convolution:
    """The form that costs least, by a count of arithmetic and traffic."""
    size, forms = windows_of(node).size, list[Convolution]([Unfolded(graph, node)])
    if keeps_size(windows_of(node)):
        if size == 1:
            return Pointwise(graph, node)
        tiles = (TF32_TILES if graph.tf32 else TILES).get(size, ())
        forms += [Tiled(graph, node, Transform(tile, size)) for tile in tiles]
    return min(forms, key=lambda form: form.cost)


class Tiled(Convolution):
    """For a convolution that keeps the image's size. dx is one too: of dy, with flipped filters."""

    def __init__(self, graph: Builder, node: Node, transform: Transform) -> None:
        super().__init__(graph, node)
        self.tile, self.planes, matrices = transform.tile, transform.points**2, transform.matrices()
        self.input, self.output = _constant(matrices.input), _constant(matrices.output.T)
        self.filter, self.flipped = _constant(matrices.filter), _constant(matrices.filter[:, ::-1])
        self.patches = Windows(transform.span, self.tile, self.windows.padding)
        self.squares = Windows(self.tile, self.tile)

        (height, width, inputs), outputs = node.x.shape, self.outputs
        self.shape = (self.planes, inputs, outputs)  # of the transformed filters
        down, across = ceil_div(node.y.band_rows or height, self.tile), ceil_div(width, self.tile)
        # A layer that narrows sharply is usually the last, which runs when memory is fullest.
        room = ROOM * graph.block // (2 if inputs > 4 * outputs else 1)
        self.grid = Grid.of(down, across, max(across, room // self.planes // (inputs + outputs)))
        for name, channels in (("like_x", inputs), ("like_y", outputs)):
            size = self.planes * self.grid.cells * channels
            self.scratch[name] = Scratch(size, graph.dtype, self.grid.samples)
        points = self.planes * across * down * height / (node.y.band_rows or height)
        moved = (2 * points + height * width) * (inputs + outputs) + prod(self.shape) / USUAL_GRAIN
        self.cost = 2 * points * inputs * outputs + MOVE_COST * moved

    def forward(self) -> None:
        weights = self.scaled_weights()
        filters = self._transformed(weights["weight"], "tiled filters", self.filter)
        self._add(self._y, "", "x", ["y"], filters=filters, bias=weights.get("bias"))

    def backward(self) -> None:
        graph, node, grid = self.graph, self.node, self.grid
        if node.gradients:
            dfilters, most = self.once("dfilters", self.shape), min(grid.samples, graph.samples)
            ones = graph.ones(grid.cells * most) if "bias" in node.gradients else None
            self._add(
                self._dfilters, "weight", "x", ["dfilters", "dbias"], dfilters=dfilters, ones=ones
            )
            launch = partial(_whole_filters, way=from_tiles, matrix=self.filter)
            given = {"tiles": dfilters, "weight": node.gradients["weight"]}
            self.add(launch, "filters", ["weight"], given, linear=True)
        if node.dx:
            filters = self._transformed(node.weights["weight"], "flipped filters", self.flipped)
            self._add(self._dx, "input", "dy", ["dx"], filters=filters)

    def _add(
        self, launch: Any, part: str, with_halo: str, makes: list[str], **given: Tensor | None
    ) -> None:
        halo = {with_halo: self.x_halo}
        self.add(launch, part, makes, given, halo=halo, cost=self.cost, accumulates=True)

    def _transformed(self, weight: Tensor, name: str, matrix: Matrix) -> Tensor:
        tiles = self.once(name, self.shape)
        launch = partial(_whole_filters, way=to_tiles, matrix=matrix)
        self.add(launch, name, ["tiles"], {"weight": weight, "tiles": tiles}, cheap=True)
        return tiles

    # The launches

    def _tiled(
        self, xp: CupyBackend, job: Job, x: Array, y: Array, room: Array, other_room: Array
    ) -> Iterator[tuple[Array, Array, Callable[..., None]]]:
        """For each block: x transformed, room for the tiles of y, and a way between those and y."""
        for block in self.grid(job, len(y), ceil_div(y.shape[1], self.tile)):
            (seen, top), own = around(x, block, self.tile, self.x_halo), block.of(y, self.tile)
            tiles = carve(room, self.planes, block.cells, x.shape[3])
            others = carve(other_room, self.planes, block.cells, y.shape[3])
            place = geometry(self.patches, seen, block.rows, block.columns, top)
            _launch(xp, seen, tiles, self.input, place, to_tiles)
            place = geometry(self.squares, own, block.rows, block.columns, 0)
            yield tiles, others, partial(_launch, xp, own, others, self.output, place)

    def _y(
        self,
        xp: CupyBackend,
        job: Job,
        x: Array,
        filters: Array,
        y: Array,
        like_x: Array,
        like_y: Array,
        bias: Array = None,
    ) -> None:
        for tiles, products, transform in self._tiled(xp, job, x, y, like_x, like_y):
            xp.matmul(tiles, filters, products)
            transform(from_tiles, bias=bias, relu=self.relu)

    def _dx(
        self,
        xp: CupyBackend,
        job: Job,
        dy: Array,
        filters: Array,
        dx: Array,
        like_x: Array,
        like_y: Array,
    ) -> None:
        for tiles, products, transform in self._tiled(xp, job, dy, dx, like_y, like_x):
            xp.matmul(tiles, filters.swapaxes(1, 2), products)
            transform(from_tiles)

    def _dfilters(
        self,
        xp: CupyBackend,
        job: Job,
        x: Array,
        dy: Array,
        dfilters: Array,
        like_x: Array,
        like_y: Array,
        dbias: Array = None,
        ones: Array = None,
    ) -> None:
        blocks = self._tiled(xp, job, x, dy, like_x, like_y)
        for number, (tiles, dtiles, transform) in enumerate(blocks):
            add = adds(job) or number > 0
            transform(to_tiles)
            xp.matmul(tiles.swapaxes(1, 2), dtiles, dfilters, add)
            if dbias is not None:  # a tile's first point is the sum of its pixels
                add_pieces(xp, dtiles[0], ones, dbias, add)


def _launch(
    xp: CupyBackend,
    images: Array,
    tiles: Array,
    matrix: Matrix,
    place: Any,
    way: Kernel,
    **more: Any,
) -> None:
    """`way` is `to_tiles` or `from_tiles`."""
    given = {"images": images, "tiles": tiles, "matrix": matrix, "relu": False} | place | more
    way(xp, tiles[0].size, points=len(matrix), **given)


def _whole_filters(
    xp: CupyBackend, job: Job, way: Kernel, matrix: Matrix, weight: Array, tiles: Array
) -> None:
    size = len(weight)
    images = weight.reshape(1, size, size, -1)
    _launch(xp, images, tiles, matrix, geometry(Windows(size, size), images, 1, 1, 0), way)


def _constant(matrix: Array) -> Matrix:
    """As a kernel takes it. What should be 0, such as a cosine of π / 2, is made so."""
    return tuple(map(tuple, np.where(abs(matrix) < 1e-14, 0.0, matrix).tolist()))
