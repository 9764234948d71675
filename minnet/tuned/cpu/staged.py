"""The tiled convolution for filters that are larger than the images: each phase is a step.

The filters are then read from memory once for a grain, not once for each block of tiles, and
threads share out the places in place of the tiles. The names are those of tiled.py.
"""

from functools import partial
from typing import Any

from minnet.backend import Array, Backend
from minnet.engine import Job, Tensor
from minnet.nets.blocks import Block
from minnet.nets.builder import Tensors
from minnet.tuned.cpu import sliding
from minnet.tuned.cpu.tiled import Tiled, branches


class Staged(Tiled):
    def cells(self, in_cache: int) -> int:
        return in_cache

    def add_forward(self, u: Tensor) -> None:
        inputs = self.inputs()
        tiles = self._add_spread("tiles", "inward", inputs, self.channels)
        products = self._add_multiply("products", tiles, u, self.node.weights.get("bias"))
        self._add_collect("", products, 0, inputs["x outward"], self.node.y)

    def add_backward(self, u: Tensor | None, du: Tensor | None) -> None:
        node, inputs = self.node, self.inputs()
        alone = {**inputs, "x": node.dy, "other": None}
        dtiles = self._add_spread("dtiles", "inward", alone, self.outputs)
        if u:
            dproducts = self._add_multiply("dproducts", dtiles, u, None)
        if node.dx:
            self._add_collect("", dproducts, 0, inputs["x outward"], node.dx)
        if node.dother:
            first = node.x.shape[2]
            self._add_collect("other", dproducts, first, inputs["other outward"], node.dother)
        if du:
            tiles = self._add_spread("input tiles", "outward_t", inputs, self.channels)
            given = {"tiles": tiles, "dtiles": dtiles, "du": du}
            self.add(self._multiply_back, "dfilters", ["du"], given, **self._by_places)

    def _add_spread(self, name: str, matrix: str, inputs: Tensors, channels: int) -> Tensor:
        tiles, kernel = self._transformed(name, channels), partial(self._spread, matrix=matrix)
        given, cost = {**inputs, "tiles": tiles}, self.channel_cost * channels
        self.add(kernel, name, ["tiles"], given, blocks=self.grid.count, cost=cost, cheap=True)
        return tiles

    def _add_multiply(self, name: str, tiles: Tensor, u: Tensor, bias: Tensor | None) -> Tensor:
        products = self._transformed(name, u.shape[2])
        given = {"tiles": tiles, "u": u, "bias": bias, "products": products}
        self.add(self._multiply, name, ["products"], given, cheap=True, **self._by_places)
        return products

    @property
    def _by_places(self) -> dict[str, Any]:
        """The options of a step whose jobs each take some rows of a transformed tile."""
        rows = self.transform.points
        return {"blocks": lambda _: rows, "splits_sums": True, "cost": self.product_cost}

    def _add_collect(
        self, part: str, products: Tensor, first: int, outward: Tensor, out: Tensor
    ) -> None:
        """From the products' channel `first` on."""
        kernel = partial(self._collect, first=first, relu=self.relu and out is self.node.y)
        given, cost = {"products": products, "outward": outward, "out": out}, self.channel_cost
        self.add(kernel, part, ["out"], given, blocks=self.grid.count, cost=cost * out.shape[2])

    def _transformed(self, name: str, channels: int) -> Tensor:
        shape = (self.places, self.tiles, channels)
        return Tensor(f"{self.node.name}.{name}", shape, self.graph.dtype, "scratch", True)

    # The kernels

    def _spread(
        self, xp: Backend, job: Job, matrix: str, tiles: Array, two: Array, **given: Array
    ) -> None:
        for block in self.grid(job, len(tiles)):
            self.spread(xp, branches(given), matrix, block, two, self._of_block(tiles, block))

    def _multiply(
        self, xp: Backend, job: Job, tiles: Array, u: Array, products: Array, bias: Array = None
    ) -> None:
        places, products = self._places_of(job), _by_place(products)
        xp.matmul(_by_place(tiles)[places], u[places], out=products[places])
        if bias is not None and not places.start:
            xp.add(products[0], bias, out=products[0])

    def _multiply_back(self, xp: Backend, job: Job, tiles: Array, dtiles: Array, du: Array) -> None:
        """du holds only this job's places, and is flat."""
        places, du = self._places_of(job), du.reshape(-1, self.channels, self.outputs)
        xp.matmul(_by_place(tiles)[places].swapaxes(1, 2), _by_place(dtiles)[places], out=du)

    def _collect(
        self,
        xp: Backend,
        job: Job,
        first: int,
        products: Array,
        outward: Array,
        out: Array,
        one: Array,
        relu: bool,
    ) -> None:
        for block in self.grid(job, len(out)):
            found = self._of_block(products, block)[:, :, first : first + out.shape[3]]
            sliding.collect(xp, found, block, outward, one, out)
            if relu:
                self.activate(xp, block.of(out, self.tile))

    def _places_of(self, job: Job) -> slice:
        rows, points = job.share(self.transform.points), self.transform.points
        return slice(rows.start * points, rows.stop * points)

    def _of_block(self, tiles: Array, block: Block) -> Array:
        start = (block.first * self.down + block.top) * self.across + block.left
        return _by_place(tiles)[:, start : start + block.cells]


def _by_place(tiles: Array) -> Array:
    """The engine sees a grain as (n, P, tiles, C); its bytes are laid out as (P, n * tiles, C)."""
    return tiles.reshape(tiles.shape[1], -1, tiles.shape[3])
