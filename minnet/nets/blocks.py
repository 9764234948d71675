"""Cuts a step's work into blocks: a few samples, a few rows of one, or part of a row.

A block is small enough to stay in the cache, bounds the scratch, and can go to any thread. The cuts
decide the order of sums, and so the rounding. They therefore depend on shapes alone, never on the
budget or the threads.

A `Grid` lists the blocks. `Blocks` makes a step of a function that is written for whole arrays, by
calling it on each of them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Band, Job, Scratch, Tensor
from minnet.engine.grains import power_of_two
from minnet.layers.base import Arrays, Layer, Typed
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import carve, ceil_div, even_step

ROWS_PER_MARGIN = 8  # a block has at least so many, since its margins are computed and thrown away


@dataclass(slots=True)
class Block:
    """The same rectangle of cells in several consecutive samples. In a band, `top` is within it."""

    first: int
    samples: int
    top: int
    rows: int
    left: int
    columns: int
    above: int  # as in `Band`

    @property
    def cells(self) -> int:
        return self.samples * self.rows * self.columns

    @property
    def which(self) -> slice:
        return slice(self.first, self.first + self.samples)

    def of(self, images: Array, scale: int = 1) -> Array:
        """This block of (n, H, W, ...), where a cell is `scale` x `scale` pixels."""
        down = slice(self.top * scale, (self.top + self.rows) * scale)
        return images[self.which, down, self.left * scale : (self.left + self.columns) * scale]


@dataclass(frozen=True)
class Grid:
    """Treats a sample as `height` x `width` cells, such as tiles. The next three size a block."""

    height: int
    width: int
    samples: int
    rows: int
    columns: int
    tile: int = 1  # a band's rows in one row of cells

    @classmethod
    def of(cls, height: int, width: int, cells: int, tile: int = 1) -> "Grid":
        """With blocks of at most so many cells, whose samples divide a grain."""
        samples = power_of_two(cells // (height * width))
        rows, columns = even_step(height, cells // width), even_step(width, cells)
        return cls(height, width, samples, rows, columns, tile)

    @property
    def cells(self) -> int:
        """The most that one sample has in one block."""
        return self.rows * self.columns

    def count(self, samples: int, band: Band | None = None) -> int:
        return ceil_div(samples, self.samples) * prod(self._cuts(self._height(band)))

    def __call__(self, job: Job, samples: int, height: int | None = None) -> Iterator[Block]:
        """This job's blocks. `height` is for cells that have other rows than its own."""
        height = self._height(job.band) if height is None else height
        (down, across), above = self._cuts(height), job.band.above if job.band else 0
        for number in job.share(ceil_div(samples, self.samples) * down * across):
            first = number // (down * across) * self.samples
            top, left = number // across % down * self.rows, number % across * self.columns
            rows, columns = min(self.rows, height - top), min(self.columns, self.width - left)
            yield Block(first, min(self.samples, samples - first), top, rows, left, columns, above)

    def _height(self, band: Band | None) -> int:
        return ceil_div(band.rows, self.tile) if band else self.height

    def _cuts(self, height: int) -> tuple[int, int]:
        return ceil_div(height, self.rows), ceil_div(self.width, self.columns)


@dataclass
class Blocks:
    """A step's kernel, which calls `function(xp, **arrays)` on each block of its job.

    x is the tensor whose shape `scratch` is asked about. For every `x_rows` rows of it, the tensors
    that are `like_y` have `y_rows`: 2 and 1 in a pool. So by default all are cut alike, and the
    function must treat each pixel alone. With no `y_rows`, it gets whole samples.
    """

    graph: Builder
    function: Callable[..., None]
    x: Tensor
    reads: Mapping[str, Tensor]
    writes: Mapping[str, Tensor]
    sums: Mapping[str, Tensor] = field(default_factory=dict)  # a call writes its own block's share
    scratch: Callable[[Shape], Arrays] = lambda shape: {}
    x_rows: int = 1
    y_rows: int = 1
    like_y: Collection[str] = ()
    tell_place: bool = False  # after xp, the function also takes the job, and `place` to call
    room: int = 0  # the bytes of a block's largest array, if not the backend's usual
    margin: int = 0  # see `OverlappingBlocks`

    def __post_init__(self) -> None:
        tensors = {**self.reads, **self.writes}
        self.per_sample = {name: t for name, t in tensors.items() if t.per_sample}
        self.cut = {  # by name: its rows for one row of cells
            name: self.y_rows if name in self.like_y else self.x_rows
            for name, tensor in self.per_sample.items()
            if self.y_rows and len((tensor if name in self.like_y else self.x).shape) > 1
        }
        self.like_x = next((name for name in self.cut if name not in self.like_y), None)
        self._layouts: dict[int, dict[str, Typed]] = {}
        self.sizes = [t.nbytes for t in self.per_sample.values()]  # of each array, for one sample
        self.sizes += map(_nbytes, self._scratch_for(self.x.shape[0]).values())
        # An output with no rows is a sum over them, so all of a sample's go to one thread.
        self.pooled = [name for name in self.writes if self.cut and name not in self.cut]
        # Each block reads all the weights, so it is no smaller than they.
        weights = (t.nbytes for t in tensors.values() if not t.per_sample)
        self.grid = self._grid(max(self.graph.xp.block_bytes, self.room or max(weights, default=0)))

    def _grid(self, room: int) -> Grid:
        own = {self.per_sample[name]: self.cut[name] for name in self.cut if name not in self.halo}
        height = max((ceil_div(t.shape[0], scale) for t, scale in own.items()), default=1)
        band, tile = gcd(*(self.per_sample[n].band_rows for n in self.cut)), gcd(*self.cut.values())
        samples = 1 if band else power_of_two(room // max(self.sizes))
        rows = (
            height
            if self.pooled
            else max(room * height // max(self.sizes), ROWS_PER_MARGIN * self.margin)
        )
        height = ceil_div(band, tile) if band else height
        return Grid(height, 1, samples, even_step(height, rows), 1, tile or 1)

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        return {}

    @property
    def most_rows(self) -> int:
        """Of x, in one call."""
        rows = (self.grid.rows + 2 * self.margin) * self.x_rows
        return min(self.x.shape[0], rows) if self.cut else self.x.shape[0]

    @property
    def largest(self) -> Shape:
        """The shape of x in the largest call, samples included."""
        return (min(self.grid.samples, self.graph.samples), self.most_rows, *self.x.shape[1:])

    def place(self, job: Job, block: Block) -> tuple[int, int]:
        """Where a call's x begins: its sample in the batch, and its element in that sample."""
        band = job.band.top * self.x_rows // self.grid.tile if job.band else 0
        top = max(0, band + (block.top - self.margin) * self.x_rows)
        return job.position + block.first, top * prod(self.x.shape[1:])

    def add(self, owner: Node | str, part: str = "", products: float = 0, **options: Any) -> None:
        """Append the step. `products` counts the operations in its matrix products, if any."""
        sweeps = sum(self.sizes) / self.graph.dtype.itemsize / 2  # each reads one, and writes one
        options = {"blocks": self.grid.count, "cost": ELEMENT_COST * sweeps + products} | options
        options["scratch"] = self._room() | options.get("scratch", {})
        tensors = {"reads": self.reads, "writes": self.writes, "sums": self.sums}
        self.graph.add(owner, self, part, **tensors, halo=self.halo, **options)

    def _room(self) -> dict[str, Scratch]:
        """One thread's scratch."""
        grid, spares = self.grid, {name: self.writes[name] for name in self.pooled}
        if grid.count(1 if self.x.band_rows else self.graph.samples) > 1:  # a job may have several
            spares |= self.sums
        room = {f"spare {name}": Scratch(t.size, t.dtype) for name, t in spares.items()}
        for name, one in self._scratch_for(self.most_rows).items():
            room[name] = Scratch(prod(one.shape), one.dtype, grid.samples)
        return room

    def __call__(self, xp: Backend, job: Job, /, **arrays: Array) -> None:
        # Once an output holds a share, the next goes to spare room, and is added from there.
        spares = {name: arrays.pop(f"spare {name}", None) for name in (*self.sums, *self.pooled)}
        begun = self.pooled if self.pooled and job.band and job.band.top else []
        for number, block in enumerate(self.grid(job, len(arrays[next(iter(self.per_sample))]))):
            own = arrays | {name: arrays[name][block.which] for name in self.per_sample}
            adding = {name: own[name] for name in ([*self.sums, *begun] if number else begun)}
            shares = {name: carve(spares[name], *total.shape) for name, total in adding.items()}
            self._run(xp, job, block, own | shares)
            for name, total in adding.items():
                xp.add(total, shares[name], out=total)

    def _run(self, xp: Backend, job: Job, block: Block, arrays: dict[str, Array]) -> None:
        for name, scale in self.cut.items():
            arrays[name] = arrays[name][:, block.top * scale : (block.top + block.rows) * scale]
        rows = block.rows * self.x_rows if self.cut else self.x.shape[0]
        self._call(xp, job, block, arrays[self.like_x].shape[1] if self.like_x else rows, arrays)

    def _call(
        self, xp: Backend, job: Job, block: Block, rows: int, arrays: dict[str, Array]
    ) -> None:
        for name, one in self._scratch_for(rows).items():
            arrays[name] = carve(arrays[name], block.samples, *one.shape)
        told = (job, partial(self.place, job, block)) if self.tell_place else ()
        self.function(xp, *told, **arrays)

    def _scratch_for(self, rows: int) -> dict[str, Typed]:
        """For so many rows of x."""
        if rows not in self._layouts:
            arrays = self.scratch((rows, *self.x.shape[1:])).items()
            self._layouts[rows] = {name: typed(one, self.graph.dtype) for name, one in arrays}
        return self._layouts[rows]


@dataclass(kw_only=True)
class OverlappingBlocks(Blocks):
    """For a layer's method that looks at neighbouring rows.

    It is called on a block and a `margin` of rows around it as if they were an image, and only the
    block's own rows of the result are kept. To count each row once in a sum, the tensors named in
    `counted` are given as zeros outside the block.
    """

    layer: Layer
    counted: Collection[str]

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        """One more row below, as an even filter makes one more than it is given."""
        read = (name for name in self.cut if name in self.reads and name not in self.counted)
        rows = {name: self.margin * self.cut[name] for name in read}
        return {name: (n, n + (name in self.like_y)) for name, n in rows.items()}

    def _room(self) -> dict[str, Scratch]:
        room = super()._room()
        for name in (name for name in self.cut if name not in self.halo):
            tensor = self.per_sample[name]
            size = self._rows_of(name, self.most_rows) * prod(tensor.shape[1:])
            room[f"window of {name}"] = Scratch(size, tensor.dtype, self.grid.samples)
        return room

    def _run(self, xp: Backend, job: Job, block: Block, arrays: dict[str, Array]) -> None:
        start, halo, results = job.band.top if job.band else 0, self.halo, []
        top = start + block.top  # in the whole image
        first = max(0, top - self.margin)  # the window's top
        end_of_x = min(self.x.shape[0], (top + block.rows + self.margin) * self.x_rows)
        x_rows = end_of_x - first * self.x_rows
        for name, scale in self.cut.items():
            height, *row = self.per_sample[name].shape
            rows = min(self._rows_of(name, x_rows), height - first * scale)
            if name in halo:  # it is read where it lies
                above = (first - max(0, start - self.margin)) * scale
                arrays[name] = arrays[name][:, above : above + rows]
                continue
            kept = arrays[name][:, block.top * scale : (block.top + block.rows) * scale]
            arrays[name] = carve(arrays.pop(f"window of {name}"), block.samples, rows, *row)
            inside = arrays[name][:, (top - first) * scale :][:, : kept.shape[1]]
            if name in self.counted:
                arrays[name].fill(0)
                xp.copyto(inside, kept)
            else:
                results.append((kept, inside))
        self._call(xp, job, block, x_rows, arrays)
        for kept, inside in results:
            xp.copyto(kept, inside)

    def _rows_of(self, name: str, x_rows: int) -> int:
        shape = (x_rows, *self.x.shape[1:])
        return self.layer.output_shape(shape)[0] if name in self.like_y else x_rows


def typed(array: Shape | Typed, usual: np.dtype[Any]) -> Typed:
    return array if isinstance(array, Typed) else Typed(tuple(array), usual)


def _nbytes(array: Typed) -> int:
    return prod(array.shape) * np.dtype(array.dtype).itemsize
