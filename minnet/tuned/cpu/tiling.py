"""Chooses each convolution's algorithm, and writes the steps of the tiled ones (tiled.py).

The method is that of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks"
(arXiv:1509.09308): transform each tile of the image, multiply, and transform back.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

from minnet.backend import Array
from minnet.engine import Scratch, Tensor
from minnet.layers import Conv2d, Upsample
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import ceil_div, even_step
from minnet.tuned.blocks import GridBlocks
from minnet.tuned.chains import absorbing
from minnet.tuned.columns import Columns
from minnet.tuned.convolution import Convolution, Pointwise
from minnet.tuned.cpu import strips, tiled
from minnet.tuned.winograd import Matrices, Transform

TILES = {3: (2, 4, 5, 6), 5: (4, 8), 7: (4, 8)}  # by kernel size: the output tiles worth trying
FEWEST_CHANNELS = 8  # with fewer inputs there are too few products to repay the transforms
FEW_TILES = 256  # an image with no more than this is not worth cutting up for large filters
BLOCKS_OF_TILES = 2.5  # products keep their speed beyond the cache, and long calls suit threads
FEWEST_CELLS = 16  # tiles in a block: with fewer rows than this, a product is mostly overhead
LARGE_FILTERS = 2**14  # input times output channels: transformed, they no longer stay in the cache
CELLS_FOR_LARGE = 256  # tiles in a block, to repay fetching such filters, or fewer if their
LARGEST_BLOCK = 32  # transformed values would fill more than this many of the backend's blocks
USUAL_BATCH = 4  # the real one must not sway the choice of tiles, which changes the rounding
STRIP_TERMS = 900_000  # in one product of a block of strips: BLAS is quickest under a million
NARROW = 24  # C K / (C + K), up to which transforming across costs more than it saves
WIDE = 2**16  # input times output channels, from which the products outweigh all else

MATRICES: dict[str, tuple[str, Callable[[Matrices], Array]]] = {
    "inward": ("input", lambda m: m.input),
    "outward": ("output", lambda m: m.output),
    "outward_t": ("output transposed", lambda m: m.output.T),
}


def convolution(graph: Builder, node: Node) -> Convolution:
    """The algorithm with the lowest estimated cost.

    Algorithms round differently, so the choice may depend on shapes and on nothing else.
    """
    columns = Columns(graph, node)
    if columns.layer.stride > 1 or not columns.layer.is_centred:
        return columns
    if columns.layer.kernel_size == 1:
        return Pointwise(graph, node, most_terms=STRIP_TERMS)
    best = min(tilings(graph, node), key=lambda tiled: tiled.estimate, default=None)
    return best if best and (node.other or best.estimate < columns.cost) else columns


def read_both_branches(graph: Builder, skip: Node, conv: Node) -> list[Node] | None:
    """Tiles can read a Skip's two branches where they lie, so that they are never joined."""
    layer = conv.site.layer
    assert isinstance(layer, Conv2d)
    tiles = tile_sizes(layer.kernel_size, conv.site.input_shape[-1])
    if layer.stride > 1 or not layer.is_centred or not tiles:
        return None
    conv.inputs = skip.inputs
    return [absorbing(conv, skip)]


def upsample_in_tiles(graph: Builder, upsample: Node, conv: Node) -> list[Node] | None:
    """Repeating pixels is linear, so the second branch's own matrices can do it."""
    is_cropped = any(side % 2 for side in upsample.output_shape[:2])
    # In bands, a larger filter would need different halos at the two sizes.
    same_halo = not graph.banded or conv.weights["weight"].shape[0] == 3
    repeats = upsample.site.layer.reach == 0
    if conv.inputs[1:] != (upsample.output,) or is_cropped or not same_halo or not repeats:
        return None
    conv.inputs = (conv.inputs[0], *upsample.inputs)
    return [absorbing(conv, upsample)]


def tile_sizes(kernel: int, channels: int) -> tuple[int, ...]:
    """Those worth considering for a layer with so many input channels."""
    if channels < FEWEST_CHANNELS or kernel == 1 or kernel % 2 == 0:
        return ()
    return TILES.get(kernel, (kernel + 1,))


def tilings(graph: Builder, node: Node) -> list["Tiled"]:
    """Each way of tiling this layer that is worth considering."""
    size, _, channels, outputs = node.weights["weight"].shape
    tiles = [tile for tile in tile_sizes(size, channels) if tile % 2 == 0 or not _upsamples(node)]
    narrow = channels * outputs <= NARROW * (channels + outputs)
    if size == 3 and narrow:
        return [Strips(graph, node, Transform(tile, size)) for tile in tiles]
    fused = [Tiled(graph, node, Transform(tile, size)) for tile in tiles]
    return [Staged(graph, node, one.transform) if one.is_mostly_filters else one for one in fused]


def _upsamples(node: Node) -> bool:
    """Whether the layer also does the work of an Upsample at the end of a Skip's body."""
    return Upsample in node.absorbed


class Tiled(Convolution):
    """One step each way. It transforms, multiplies and transforms back a block of tiles at once."""

    kernels: ModuleType = tiled

    def __init__(self, graph: Builder, node: Node, transform: Transform) -> None:
        super().__init__(graph, node)
        self.transform = transform
        height, width, _ = node.x.shape
        self.channels, self.outputs = node.weights["weight"].shape[2:]
        self.other = node.other
        rows = node.x.band_rows or height  # each band has tiles of its own
        tile_width, self.points_across = self.across_a_tile()
        self.down, self.across = ceil_div(rows, transform.tile), ceil_div(width, tile_width)
        self.tiles = self.down * self.across * height // rows
        # A step counts a band's rows in its smallest image, which may be one that it upsamples.
        self.band_tile = transform.tile // 2 if _upsamples(node) else transform.tile
        self.halo = (transform.kernel // 2, transform.kernel // 2)
        self.places = transform.points * self.points_across
        self.filter_size = self.places * self.channels * self.outputs
        self.tile_size = self.places * max(self.channels, self.outputs)
        self.product_cost = 2 * self.tiles * self.filter_size
        self.channel_cost = ELEMENT_COST * self.tiles * self.places  # to spread or collect one
        self.cost = self.product_cost + self.channel_cost * (self.channels + self.outputs)

    def across_a_tile(self) -> tuple[int, int]:
        """Its pixels, and the places at which the filters are multiplied."""
        return self.transform.tile, self.transform.points

    @property
    def estimate(self) -> float:
        """The cost for one sample, with its share of transforming the filters for a usual batch.

        Each band fetches them anew. So the choice, and its memory, do not depend on the height.
        """
        x = self.node.x
        bands = x.shape[0] / x.band_rows if x.band_rows else 1
        return self.cost + bands * 2 * ELEMENT_COST * self.filter_size / USUAL_BATCH

    @property
    def is_mostly_filters(self) -> bool:
        few = self.tiles <= FEW_TILES and not self.node.x.band_rows
        return few and self.channels * self.outputs >= WIDE

    @property
    def cells_in_cache(self) -> int:
        return int(BLOCKS_OF_TILES * self.graph.block) // self.tile_size

    @property
    def grid(self) -> GridBlocks:
        """As many tiles as fit the cache; more, if the filters must be fetched for each block."""
        least, cells = FEWEST_CELLS, self.cells_in_cache
        if self.channels * self.outputs >= LARGE_FILTERS:
            least = min(CELLS_FOR_LARGE, LARGEST_BLOCK * self.graph.block // self.tile_size)
        if self.node.x.band_rows:  # two blocks for threads to share
            least, cells = (min(n, ceil_div(self.down * self.across, 2)) for n in (least, cells))
        elif (
            cells >= 2 * self.tiles
        ):  # small images have many edges, and each takes calls of its own
            cells *= 2
        return GridBlocks.of(self.down, self.across, max(least, cells), self.band_tile)

    @property
    def block_size(self) -> int:
        """The elements that one sample has in a block, once transformed."""
        return self.grid.cells * self.tile_size

    def buffers(self, *names: str) -> dict[str, Scratch]:
        return dict.fromkeys(names, Scratch(self.block_size, self.graph.dtype, self.grid.samples))

    def forward(self) -> None:
        node, grid = self.node, self.grid
        u, b = self.forward_filters()
        reads = {"x": node.x, "u": u, "b": b, "other": self.other}
        self.graph.add(
            node,
            partial(self.kernels.forward, grid=grid, relu=self.relu),
            reads=reads | self.matrices("inward", "outward", "other_inward"),
            writes={"y": node.y},
            scratch=self.buffers("one", "two"),
            halo={"x": self.halo, "other": self.halo},
            blocks=grid.count,
            cost=self.cost,
        )

    def backward_linear(self) -> None:
        graph, node, grid, du = self.graph, self.node, self.grid, self.filter_sums()
        reads = {"x": node.x, "dy": node.dy, "other": self.other}
        reads |= self.matrices("inward", "outward_t", "other_outward_t")
        if passes_back := node.dx or node.dother:
            reads |= {"u": self.filters(turned=True)} | self.matrices("outward", "other_outward")
        most = self.block_size * min(grid.samples, graph.samples)
        three = Scratch(max(most, self.filter_size), graph.dtype)
        graph.add(
            node,
            partial(self.kernels.backward, grid=grid),
            reads=reads,
            writes={"dx": node.dx, "dother": node.dother},
            sums={"du": du},
            scratch=self.buffers("one", "two") | {"three": three},
            halo={"dy": self.halo},
            blocks=grid.count,
            cost=self.cost * (bool(du) + bool(passes_back)),
        )
        self.filter_gradient(du)

    # The filters

    def forward_filters(self) -> tuple[Tensor, Tensor | None]:
        scale, bias = self.scale_and_bias()
        return self.filters(turned=False, scale=scale), bias

    def filters(self, turned: bool, scale: Tensor | None = None) -> Tensor:
        graph, node = self.graph, self.node
        rows, columns = (self.outputs, self.channels) if turned else (self.channels, self.outputs)
        name = "turned filters" if turned else "filters"
        u = graph.once(f"{node.name}.{name}", (self.places, rows, columns))
        step = self.channel_step(rows, columns)
        matrix = self.filter_table("filter", lambda matrix: matrix)
        graph.add(
            node,
            partial(tiled.transform_filters, step=step, turned=turned),
            name,
            reads={"w": node.weights["weight"], "matrix": matrix, "scale": scale},
            writes={"u": u},
            scratch={"spare": Scratch(self.transform.kernel**2 * step * columns, graph.dtype)},
            blocks=lambda _: ceil_div(rows, step),
            cost=ELEMENT_COST * u.size,
            cheap=True,
        )
        return u

    def filter_sums(self) -> Tensor | None:
        if not self.node.gradients:
            return None
        shape = (self.places, self.channels, self.outputs)
        return self.graph.once(f"{self.node.name}.dfilters", shape)

    def filter_gradient(self, du: Tensor | None) -> None:
        if not du:
            return
        rows, step = self.channels, self.channel_step(self.channels, self.outputs)
        # Its rows are reversed, since convolving dy with x gives the filters turned round.
        matrix = self.filter_table("filter back", lambda matrix: matrix.T[::-1])
        self.graph.add(
            self.node,
            partial(tiled.filter_gradient, step=step),
            "weight",
            reads={"du": du, "matrix": matrix},
            writes={"dw": self.node.gradients["weight"]},
            blocks=lambda _: ceil_div(rows, step),
            cost=ELEMENT_COST * du.size,
            linear=True,
        )
        self.add_bias_gradient()

    def channel_step(self, rows: int, columns: int) -> int:
        return even_step(rows, self.graph.block // (self.transform.kernel**2 * columns))

    # The transform's matrices, as tables in the arena

    def matrices(self, *names: str) -> dict[str, Tensor]:
        """By the kernels' names for them. Those for `other` are left out if there is none."""
        wanted = (name for name in names if self.other or not name.startswith("other_"))
        return {name: self.matrix(name) for name in wanted}

    def matrix(self, name: str) -> Tensor:
        title, pick = MATRICES[name.removeprefix("other_")]
        if name.startswith("other_") and _upsamples(self.node):
            return self.table(f"{title}, upsampling", lambda m: pick(m.after_upsampling()))
        return self.table(title, pick)

    def filter_table(self, name: str, make: Callable[[Array], Array]) -> Tensor:
        """Made from the matrix that takes a filter's taps to its places."""
        return self.table(name, lambda m: make(np.kron(m.filter, m.filter)))

    def table(self, name: str, make: Callable[[Matrices], Array]) -> Tensor:
        transform = self.transform
        return self.graph.table(f"{transform.name} {name}", lambda: make(transform.matrices()))


class Strips(Tiled):
    """For few channels: tiles that are transformed down only (strips.py)."""

    kernels = strips

    def __init__(self, graph: Builder, node: Node, transform: Transform) -> None:
        super().__init__(graph, node, transform)
        values = transform.points * strips.CELL  # of a cell, for each channel
        self.tile_size = values * max(self.channels, self.outputs)
        self.product_cost *= strips.CELL
        transforms = ELEMENT_COST * self.tiles * values * (self.channels + self.outputs)
        self.cost = self.product_cost + transforms

    def across_a_tile(self) -> tuple[int, int]:
        return strips.CELL, self.transform.kernel

    @property
    def grid(self) -> GridBlocks:
        terms = strips.CELL * self.channels * self.outputs  # that a cell adds to each product
        cells = min(self.cells_in_cache, max(self.across, STRIP_TERMS // terms))
        return GridBlocks.of(self.down, self.across, max(FEWEST_CELLS, cells), self.band_tile)

    @property
    def block_size(self) -> int:
        grid, size = self.grid, self.transform.kernel
        pixels = grid.rows * (strips.CELL * grid.columns + size - 1) + strips.TAIL * size
        return pixels * self.tile_size // strips.CELL

    def filter_table(self, name: str, make: Callable[[Array], Array]) -> Tensor:
        taps = np.eye(self.transform.kernel)
        return self.table(f"strip {name}", lambda m: make(np.kron(m.filter, taps)))


class Staged(Tiled):
    """For filters that are larger than the images: three steps, each over the whole grain.

    The filters are then read from memory once for a grain, not once for each block of tiles.
    """

    @property
    def grid(self) -> GridBlocks:
        return GridBlocks.of(self.down, self.across, self.cells_in_cache)

    @property
    def group(self) -> int:
        """How many of a transformed tile's values one thread multiplies at a time."""
        return self.transform.points

    def forward(self) -> None:
        node = self.node
        u, b = self.forward_filters()
        tiles = self.spread("tiles", "inward", node.x, self.other)
        self.collect(self.multiply("products", tiles, u), "outward", node.y, b=b, relu=self.relu)

    def backward_linear(self) -> None:
        node, du = self.node, self.filter_sums()
        dtiles = self.spread("dtiles", "inward", node.dy)
        if node.dx or node.dother:
            dproducts = self.multiply("dproducts", dtiles, self.filters(turned=True))
        if node.dx:
            self.collect(dproducts, "outward", node.dx)
        if node.dother:
            self.collect(dproducts, "other_outward", node.dother, "other", first=node.x.shape[2])
        if not du:
            return
        tiles = self.spread("input tiles", "outward_t", node.x, self.other)
        self.graph.add(
            node,
            partial(tiled.multiply_backward, group=self.group),
            "dfilters",
            reads={"tiles": tiles, "dtiles": dtiles},
            sums={"du": du},
            blocks=lambda _: self.places // self.group,
            splits_sums=True,
            cost=self.product_cost,
        )
        self.filter_gradient(du)

    def spread(self, name: str, matrix: str, x: Tensor, other: Tensor | None = None) -> Tensor:
        tiles = self.transformed(name, self.channels if other else x.shape[2])
        reads = {"x": x, "matrix": self.matrix(matrix), "other": other}
        self.graph.add(
            self.node,
            partial(tiled.spread, grid=self.grid, tile=self.transform.tile),
            name,
            reads=reads | {"other_matrix": other and self.matrix(f"other_{matrix}")},
            writes={"tiles": tiles},
            scratch=self.buffers("two"),
            blocks=self.grid.count,
            cost=self.channel_cost * tiles.shape[2],
            cheap=True,
        )
        return tiles

    def multiply(self, name: str, tiles: Tensor, u: Tensor) -> Tensor:
        products = self.transformed(name, u.shape[2])
        self.graph.add(
            self.node,
            partial(tiled.multiply, group=self.group),
            name,
            reads={"tiles": tiles, "u": u},
            writes={"products": products},
            blocks=lambda _: self.places // self.group,
            splits_sums=True,
            cost=self.product_cost,
            cheap=True,
        )
        return products

    def collect(
        self,
        products: Tensor,
        matrix: str,
        y: Tensor,
        part: str = "",
        first: int = 0,
        b: Tensor | None = None,
        relu: bool = False,
    ) -> None:
        self.graph.add(
            self.node,
            partial(tiled.collect, grid=self.grid, relu=relu, first=first),
            part,
            reads={"products": products, "outward": self.matrix(matrix), "b": b},
            writes={"y": y},
            scratch=self.buffers("one", "two"),
            blocks=self.grid.count,
            cost=self.channel_cost * y.shape[2],
        )

    def transformed(self, name: str, channels: int) -> Tensor:
        shape = (self.places, self.tiles, channels)
        return Tensor(f"{self.node.name}.{name}", shape, self.graph.dtype, "scratch", True)
