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

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import Upsample
from minnet.nets.blocks import Block, Grid
from minnet.nets.builder import ELEMENT_COST, Builder, Node, present
from minnet.shapes import carve, ceil_div, even_step, slices
from minnet.tuned.convolution import Convolution
from minnet.tuned.cpu import sliding
from minnet.tuned.cpu.columns import add_product
from minnet.tuned.winograd import Transform

BLOCKS_OF_TILES = 2.5  # products keep their speed beyond the cache, and long calls suit threads
FEWEST_CELLS = 16  # tiles in a block: with fewer rows than this, a product is mostly overhead
LARGE_FILTERS = 2**14  # input times output channels: transformed, they no longer stay in the cache
CELLS_FOR_LARGE = 256  # tiles in a block, to repay fetching such filters, or fewer if their
LARGEST_BLOCK = 32  # transformed values would fill more than this many of the backend's blocks
USUAL_BATCH = 4  # the real one must not sway the choice of tiles, which changes the rounding
MATRICES = ("inward", "outward", "outward_t")


class Branch(NamedTuple):
    """x or `other`, with its gradient if that is wanted, and its matrices."""

    images: Array
    dimages: Array
    inward: Array
    outward: Array
    outward_t: Array
    channels: slice  # its place among the layer's inputs
    scale: int  # how many times smaller than x it is


def branches(given: dict[str, Array]) -> list[Branch]:
    """From the arrays of `Tiled.inputs`."""
    found: list[Branch] = []
    for name in (name for name in ("x", "other") if name in given):
        images, first = given[name], found[0].channels.stop if found else 0
        matrices = (given[f"{name} {matrix}"] for matrix in MATRICES)
        place = slice(first, first + images.shape[3]), given["x"].shape[2] // images.shape[2]
        found.append(Branch._make((images, given.get(f"d{name}"), *matrices, *place)))
    return found


class Tiled(Convolution):
    """One step each way. It does all three phases on a block of tiles, which stays in the cache."""

    def __init__(self, graph: Builder, node: Node, transform: Transform) -> None:
        super().__init__(graph, node)
        self.transform, self.tile = transform, transform.tile
        self.upsamples = Upsample in node.absorbed
        height, width, _ = node.x.shape
        rows = node.x.band_rows or height  # each band has tiles of its own
        tile_width, values_across, taps, filter_across = self.across_a_tile()
        self.down, self.across = ceil_div(rows, self.tile), ceil_div(width, tile_width)
        self.tiles = self.down * self.across * height // rows
        # A step counts a band's rows in its smallest image, which may be one that it upsamples.
        self.band_tile = self.tile // 2 if self.upsamples else self.tile
        self.to_places = partial(np.kron, transform.matrices().filter, filter_across)
        self.places, values = (transform.points * n for n in (len(filter_across), values_across))
        self.filter_size = self.places * self.channels * self.outputs
        self.tile_size = values * max(self.channels, self.outputs)
        self.product_cost = 2 * self.tiles * values * taps * self.channels * self.outputs
        self.channel_cost = ELEMENT_COST * self.tiles * values  # to spread or collect one
        self.cost = self.product_cost + self.channel_cost * (self.channels + self.outputs)

    def across_a_tile(self) -> tuple[int, int, int, Array]:
        """Its pixels, their values once transformed, the taps at each, and the filters' matrix."""
        return self.tile, self.transform.points, 1, self.transform.matrices().filter

    @property
    def estimate(self) -> float:
        """The cost for one sample, with its share of transforming the filters for a usual batch.

        Each band fetches them anew. So the choice, and its memory, do not depend on the height.
        """
        x = self.node.x
        bands = x.shape[0] / x.band_rows if x.band_rows else 1
        return self.cost + bands * 2 * ELEMENT_COST * self.filter_size / USUAL_BATCH

    @cached_property
    def grid(self) -> Grid:
        in_cache = int(BLOCKS_OF_TILES * self.graph.block) // self.tile_size
        return Grid.of(self.down, self.across, self.cells(in_cache), self.band_tile)

    def cells(self, in_cache: int) -> int:
        """The tiles in a block: more than fit, if the filters must be fetched for each block."""
        least = FEWEST_CELLS
        if self.channels * self.outputs >= LARGE_FILTERS:
            least = min(CELLS_FOR_LARGE, LARGEST_BLOCK * self.graph.block // self.tile_size)
        if self.node.x.band_rows:  # two blocks for threads to share
            return min(max(least, in_cache), ceil_div(self.down * self.across, 2))
        small = in_cache >= 2 * self.tiles  # such images have many edges, and each takes calls
        return max(least, 2 * in_cache if small else in_cache)

    @property
    def block_size(self) -> int:
        """The elements that one sample has in a block, once transformed."""
        return self.grid.cells * self.tile_size

    # The steps

    def forward(self) -> None:
        graph, size, samples = self.graph, self.block_size, self.grid.samples
        self.scratch = dict.fromkeys(("one", "two"), Scratch(size, graph.dtype, samples))
        most = max(size * min(samples, graph.samples), self.filter_size)
        self.scratch["three"] = Scratch(most, graph.dtype)
        self.add_forward(self.filters(turned=False))

    def add_forward(self, u: Tensor) -> None:
        halo, given = dict.fromkeys(("x", "other"), self.x_halo), self.inputs() | {"u": u}
        self.add(self.convolve, "", ["y"], given, halo=halo, blocks=self.grid.count, cost=self.cost)

    def backward(self) -> None:
        node, shape = self.node, (self.places, self.channels, self.outputs)
        du = self.once("dfilters", shape) if node.gradients else None
        self.add_backward(self.filters(turned=True) if node.dx or node.dother else None, du)
        if du:  # the matrix's rows are reversed, as convolving dy with x gives the filters turned
            matrix = self.table("filter back", self.to_places().T[::-1])
            given, (parts, work) = {"du": du, "matrix": matrix}, self._by_channels(du)
            kernel = partial(_filter_gradient, parts=parts)
            self.add(kernel, "weight", ["dweight"], given, linear=True, **work)
            self.add_bias_gradient()

    def add_backward(self, u: Tensor | None, du: Tensor | None) -> None:
        given = {**self.inputs(), "u": u, "du": du, "dx": self.node.dx, "dother": self.node.dother}
        halo, cost = {"dy": self.x_halo}, self.cost * (bool(u) + bool(du))
        makes = ["dx", "dother", "du"]
        self.add(self.gradients, "", makes, given, halo=halo, blocks=self.grid.count, cost=cost)

    def inputs(self) -> dict[str, Tensor]:
        """x and any `other`, each with its matrices."""
        given = present({"x": self.node.x, "other": self.node.other})
        for name in list(given):
            upsampling, m = self.upsamples and name == "other", self.transform.matrices()
            m = m.after_upsampling() if upsampling else m
            for title, matrix in zip(MATRICES, (m.input, m.output, m.output.T), strict=True):
                given[f"{name} {title}"] = self.table(title + ", upsampling" * upsampling, matrix)
        return given

    def table(self, name: str, matrix: Array) -> Tensor:
        return self.graph.table(f"{self.transform.name} {name} {matrix.shape}", matrix.copy)

    def filters(self, turned: bool) -> Tensor:
        rows, columns = (self.outputs, self.channels) if turned else (self.channels, self.outputs)
        name = "turned filters" if turned else "filters"
        u = self.once(name, (self.places, rows, columns))
        given = {"u": u, "matrix": self.table("filter", self.to_places())}
        parts, work = self._by_channels(u)
        self.add(
            partial(_transform, turned=turned, parts=parts), name, ["u"], given, cheap=True, **work
        )
        return u

    def _by_channels(self, u: Tensor) -> tuple[list[slice], dict[str, Any]]:
        """A step on the filters takes a few rows of u at a time. Returns those, and its options."""
        (_, rows, columns), taps = u.shape, self.transform.kernel**2
        step = even_step(rows, self.graph.block // (taps * columns))
        self.scratch["spare"], parts = Scratch(taps * step * columns, u.dtype), slices(rows, step)
        return parts, {"blocks": lambda _: len(parts), "cost": ELEMENT_COST * u.size}

    # The kernels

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
        inputs = branches(given)
        for block in self.grid(job, len(y)):
            tiles = carve(one, self.places, block.cells, self.channels)
            products = carve(two, self.places, block.cells, self.outputs)
            self.spread(xp, inputs, "inward", block, two, out=tiles)
            xp.matmul(tiles, u, out=products)
            if bias is not None:  # the first place reaches every pixel of a tile with weight 1
                xp.add(products[0], bias, out=products[0])
            sliding.collect(xp, products, block, inputs[0].outward, one, y)
            self.activate(xp, block.of(y, self.tile))

    def gradients(
        self, xp: Backend, job: Job, dy: Array, one: Array, two: Array, three: Array, **given: Array
    ) -> None:
        """du is the gradient of the transformed filters. For dx, u holds the turned ones."""
        inputs, u, du = branches(given), given.get("u"), given.get("du")
        for number, block in enumerate(self.grid(job, len(dy))):
            dtiles = carve(one, self.places, block.cells, self.outputs)
            tiles = carve(two, self.places, block.cells, self.channels)
            sliding.spread(xp, dy, block, inputs[0].inward, self.tile, two, out=dtiles)
            if u is not None:
                xp.matmul(dtiles, u, out=tiles)
            for own in (own for own in inputs if own.dimages is not None):
                products = tiles[:, :, own.channels]
                sliding.collect(xp, products, block, own.outward, three, own.dimages)
            if du is not None:
                self.spread(xp, inputs, "outward_t", block, three, out=tiles)
                add_product(xp, tiles.swapaxes(1, 2), dtiles, du, three, first=number == 0)

    def spread(
        self, xp: Backend, inputs: list[Branch], matrix: str, block: Block, spare: Array, out: Array
    ) -> None:
        """A block's patches, each transformed by its branch's `matrix`, as (P, tiles, C)."""
        for own in inputs:
            step, tiles = self.tile // own.scale, out[:, :, own.channels]
            sliding.spread(xp, own.images, block, getattr(own, matrix), step, spare, out=tiles)


def _transform(
    xp: Backend,
    job: Job,
    turned: bool,
    parts: list[slice],
    weight: Array,
    matrix: Array,
    u: Array,
    spare: Array,
    scale: Array = None,
) -> None:
    """The weight (k, k, C, K) to u (P, C, K), or turned, to (P, K, C)."""
    source = weight[::-1, ::-1].swapaxes(2, 3) if turned else weight
    for rows in (parts[number] for number in job.share(len(parts))):
        taps = source[:, :, rows]
        if turned or scale is not None:
            taps = carve(spare, *taps.shape)
            xp.copyto(taps, source[:, :, rows])
        if scale is not None:
            xp.multiply(taps, scale, out=taps)
        out = u[:, rows].reshape(1, len(u), -1)
        xp.transform(matrix, taps.reshape(1, matrix.shape[1], -1), out=out)


def _filter_gradient(
    xp: Backend, job: Job, parts: list[slice], du: Array, matrix: Array, dweight: Array
) -> None:
    """du (P, C, K) to (k, k, C, K), once the whole batch is in du."""
    for rows in (parts[number] for number in job.share(len(parts))):
        out = dweight[:, :, rows].reshape(1, len(matrix), -1)
        xp.transform(matrix, du[:, rows].reshape(1, len(du), -1), out=out)
