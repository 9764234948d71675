"""A convolution by tiles, with the matrices of tuned/winograd.py.

One kernel transforms the tiles of x, cuBLAS multiplies the channels at each point of a tile, and a
second kernel transforms the products into y. A thread does one channel of one tile in its
registers, so each transform reads its input once and writes its output once. The same two kernels
transform the filters and their gradient, as if a filter were an image of one tile.
"""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import kernel
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import Conv2d
from minnet.layers.windows import Windows
from minnet.nets.builder import Builder, Form, Node
from minnet.shapes import carve, ceil_div
from minnet.tuned.cuda.convolution import MOVE_COST, ROOM, Pointwise, Sliding, Unfolded, around
from minnet.tuned.cuda.steps import add_pieces, adds
from minnet.tuned.cuda.windows import (
    FOR_A_WINDOW,
    GEOMETRY,
    geometry,
    rows_above,
    sum_of_windows,
    windows_of,
)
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
    m, windows = np.array(matrix, images.dtype), windows_of(images, **place)
    found = np.einsum("pa,qb,nijabc->pqnijc", m, m, windows, optimize=True)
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
    found = sum_of_windows(np.einsum("pa,qb,pqnijc->nijabc", m, m, tiles, optimize=True), **place)
    found += 0 if bias is None else bias
    images[...] = np.maximum(found, 0) if relu else found


def convolution(graph: Builder, node: Node) -> Form:
    """The form that costs least, by a count of arithmetic and traffic."""
    assert isinstance(node.site.layer, Conv2d)
    windows = node.site.layer.windows
    if windows == Windows(1, 1):
        return Pointwise(graph, node)
    forms: list[Sliding] = [Unfolded(graph, node)]
    if windows == Windows(windows.size, 1, windows.size // 2):
        tiles = (TF32_TILES if graph.tf32 else TILES).get(windows.size, ())
        forms += [Tiled(graph, node, Transform(tile, windows.size)) for tile in tiles]
    return min(forms, key=lambda form: form.cost)


class Tiled(Sliding):
    """For a convolution that keeps the image's size. dx is one too: of dy, with flipped filters."""

    def __init__(self, graph: Builder, node: Node, transform: Transform) -> None:
        super().__init__(graph, node)
        self.tile, self.planes, matrices = transform.tile, transform.points**2, transform.matrices()
        self.input, self.output = _constant(matrices.input), _constant(matrices.output.T)
        self.filter, self.flipped = _constant(matrices.filter), _constant(matrices.filter[:, ::-1])
        self.patches = Windows(transform.span, self.tile, self.windows.padding)
        self.squares = Windows(self.tile, self.tile)

        (height, width, inputs), outputs = node.x.shape, node.y.shape[2]
        self.shape = (self.planes, inputs, outputs)  # of the transformed filters
        down, across = ceil_div(node.y.band_rows or height, self.tile), ceil_div(width, self.tile)
        row = self.planes * across
        # A layer that narrows sharply is usually the last, which runs when memory is fullest.
        self.cut(down, row * (inputs + outputs), ROOM / 2 if inputs > 4 * outputs else ROOM)
        self.most_tiles = self.rows * across * min(self.samples, graph.samples)
        self.scratch = {
            name: Scratch(self.rows * row * channels, graph.dtype, self.samples)
            for name, channels in (("like_x", inputs), ("like_y", outputs))
        }
        points = row * down * height / (node.y.band_rows or height)
        moved = (2 * points + height * width) * (inputs + outputs) + prod(self.shape) / USUAL_GRAIN
        self.cost = 2 * points * inputs * outputs + MOVE_COST * moved

    def forward(self) -> None:
        node, matrix, weight = self.node, self.filter_matrix(), self.node.weights["weight"]
        bias = matrix.view(weight.shape[3:], weight.size) if matrix.size > weight.size else None
        filters = self._transformed(matrix.view(weight.shape), "tiled filters", self.filter)
        reads = {"x": node.x, "filters": filters, "bias": bias}
        self._add(self._y, "", "x", reads=reads, writes={"y": node.y})

    def backward_linear(self) -> None:
        graph, node = self.graph, self.node
        if node.gradients:
            dbias = node.gradients.get("bias")
            dfilters = graph.once(f"{node.name}.dfilters", self.shape)
            reads = {"x": node.x, "dy": node.dy, "ones": dbias and graph.ones(self.most_tiles)}
            sums = {"dfilters": dfilters, "dbias": dbias}
            self._add(self._dfilters, "weight", "x", reads=reads, sums=sums)
            launch = partial(self._whole_filters, from_tiles, self.filter)
            reads, writes = {"tiles": dfilters}, {"w": node.gradients["weight"]}
            graph.add(node, launch, "filters", reads=reads, writes=writes, linear=True)
        if node.dx:
            filters = self._transformed(node.weights["weight"], "flipped filters", self.flipped)
            reads = {"dy": node.dy, "filters": filters}
            self._add(self._dx, "input", "dy", reads=reads, writes={"dx": node.dx})

    def _add(self, launch: Any, part: str, with_halo: str, **tensors: Any) -> None:
        self.add(launch, part, halo={with_halo: self.x_halo}, scratch=self.scratch, **tensors)

    def _transformed(self, weight: Tensor, name: str, matrix: Matrix) -> Tensor:
        tiles = self.graph.once(f"{self.node.name}.{name}", self.shape)
        launch, writes = partial(self._whole_filters, to_tiles, matrix), {"tiles": tiles}
        self.graph.add(self.node, launch, name, reads={"w": weight}, writes=writes, cheap=True)
        return tiles

    # The launches

    def _whole_filters(
        self, transform: Any, matrix: Matrix, xp: CupyBackend, job: Job, w: Array, tiles: Array
    ) -> None:
        images = w.reshape(1, len(w), len(w), -1)
        given = {"images": images, "tiles": tiles, "matrix": matrix, "points": len(matrix)}
        place = geometry(Windows(len(w), len(w)), images, 1, 1, 0)
        transform(xp, images.shape[3], relu=False, **given, **place)

    def _transform(
        self, transform: Any, xp: CupyBackend, images: Array, tiles: Array, **options: Any
    ) -> None:
        """Between a block of y, or its like, and its tiles."""
        down, across = (ceil_div(side, self.tile) for side in images.shape[1:3])
        given = {"images": images, "tiles": tiles, "matrix": self.output} | options
        place = geometry(self.squares, images, down, across, 0)
        transform(xp, tiles[0].size, points=len(self.output), **given, **place)

    def _tiled(
        self, xp: CupyBackend, job: Job, x: Array, y: Array, room: Array, other_room: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """For each block: x transformed, the block of y, and room for the tiles of that."""
        for samples, top, own in self.blocks(y, self.tile):
            down, across = (ceil_div(side, self.tile) for side in own.shape[1:3])
            seen, top = around(x[samples], rows_above(job) + top, own.shape[1], self.x_halo)
            tiles = carve(room, self.planes, len(own) * down * across, x.shape[3])
            given = {"images": seen, "tiles": tiles, "matrix": self.input}
            place = geometry(self.patches, seen, down, across, top)
            to_tiles(xp, tiles[0].size, points=len(self.input), **given, **place)
            yield tiles, own, carve(other_room, *tiles.shape[:2], y.shape[3])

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
        for tiles, own, products in self._tiled(xp, job, x, y, like_x, like_y):
            xp.matmul(tiles, filters, products)
            self._transform(from_tiles, xp, own, products, bias=bias, relu=self.relu)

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
        for tiles, own, products in self._tiled(xp, job, dy, dx, like_y, like_x):
            xp.matmul(tiles, filters.swapaxes(1, 2), products)
            self._transform(from_tiles, xp, own, products, relu=False)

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
        for number, (tiles, own, dtiles) in enumerate(self._tiled(xp, job, x, dy, like_x, like_y)):
            add = adds(job) or number > 0
            self._transform(to_tiles, xp, own, dtiles)
            xp.matmul(tiles.swapaxes(1, 2), dtiles, dfilters, add)
            if dbias is not None:  # a tile's first point is the sum of its pixels
                add_pieces(xp, dtiles[0], ones, dbias, add)


def _constant(matrix: Array) -> Matrix:
    """As a kernel takes it. What should be 0, such as a cosine of π / 2, is made so."""
    return tuple(map(tuple, np.where(abs(matrix) < 1e-14, 0.0, matrix).tolist()))
