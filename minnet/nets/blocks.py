"""Makes a step of a function that is written for whole arrays.

The function is called on blocks: a few samples, or a few rows of one. A block is small enough to
stay in the cache, bounds the scratch, and can go to any thread. The cuts decide the order of sums,
and so the rounding. They therefore depend on shapes alone, never on the budget or the threads.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import gcd, prod
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Band, Job, Scratch, Tensor
from minnet.engine.grains import power_of_two
from minnet.layers.base import Arrays, Typed
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import carve, ceil_div, even_step

ROWS_PER_MARGIN = 8  # a block has at least so many, since its margins are computed and thrown away


@dataclass(frozen=True)
class Block:
    job: Job
    samples: slice  # of the job's
    count: int  # of those samples
    top: int  # its rows are counted in the smallest image, from the start of the job's band
    bottom: int


@dataclass
class Blocks:
    """A step's kernel, which calls `function(xp, **arrays)` on each block of its job.

    x is the tensor whose shape `scratch` is asked about. `scales` names the tensors that are cut by
    rows, each with its rows for one row of a block: 2 for a pool's x, and 1 for its y. By default
    all are cut alike, so the function must treat each pixel alone.
    """

    graph: Builder
    function: Callable[..., None]
    x: Tensor
    reads: Mapping[str, Tensor]
    writes: Mapping[str, Tensor]
    sums: Mapping[str, Tensor] = field(default_factory=dict)  # a call writes its own block's share
    scratch: Callable[[Shape], Arrays] = lambda shape: {}
    scales: Mapping[str, int] | None = None
    x_scale: int = 1
    discarded: Mapping[str, Tensor] = field(default_factory=dict)  # outputs that nobody wants
    tell_block: bool = False  # the function also takes the `Block`, after xp
    room: int = 0  # the bytes of a block's largest array, if not those of the weights

    def __post_init__(self) -> None:
        self.tensors = {**self.reads, **self.writes}
        self.per_sample = {name: t for name, t in self.tensors.items() if t.per_sample}
        if self.scales is None:
            self.scales = dict.fromkeys(self.per_sample, 1) if len(self.x.shape) > 1 else {}
        self.cut = {name: self.scales[name] for name in self.per_sample if name in self.scales}
        # An output with no rows is a sum over them, so all of a sample's go to one thread.
        self.pooled = [name for name in self.writes if self.cut and name not in self.cut]
        own = (name for name in self.cut if name not in self.halo)
        self.height = max((ceil_div(self.tensors[n].shape[0], self.cut[n]) for n in own), default=1)
        self.band_rows = gcd(*(self.tensors[name].band_rows for name in self.cut))
        self.sizes = [t.nbytes for t in self.per_sample.values()]  # of each array, for one sample
        self.sizes += [_nbytes(one) for one in self._scratch_for(self.x.shape).values()]
        self.samples, self.rows = self._block_size()

    def _block_size(self) -> tuple[int, int]:
        """Its samples and rows. Each block reads all the weights, so it is no smaller than they."""
        weights = (t.nbytes for t in self.tensors.values() if not t.per_sample)
        room = max(self.graph.xp.block_bytes, self.room or max(weights, default=0))
        samples = 1 if self.band_rows else power_of_two(room // max(self.sizes))
        rows = self.height if self.pooled else room * self.height // max(self.sizes)
        return samples, even_step(self.band_rows or self.height, max(rows, self.fewest_rows))

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        return {}

    @property
    def fewest_rows(self) -> int:
        return 1

    def add(self, owner: Node | str, part: str = "", products: float = 0, **options: Any) -> None:
        """Append the step. `products` counts the operations in its matrix products, if any."""
        sweeps = sum(self.sizes) / self.graph.dtype.itemsize / 2  # each reads one, and writes one
        options = {"blocks": self.count, "cost": ELEMENT_COST * sweeps + products} | options
        tensors = {"reads": self.reads, "writes": self.writes, "sums": self.sums}
        self.graph.add(
            owner, self, part, **tensors, scratch=self._room(), halo=self.halo, **options
        )

    def count(self, samples: int, band: Band | None = None) -> int:
        rows = band.rows if band else self.height
        return ceil_div(samples, self.samples) * ceil_div(rows, self.rows)

    def __call__(self, xp: Backend, job: Job, /, **arrays: Array) -> None:
        samples = len(arrays[next(iter(self.per_sample))])
        # Once an output holds a share, the next goes to spare room, and is added from there.
        begun = self.pooled if self.pooled and job.band and job.band.top else []
        for number, block in enumerate(self._blocks_of(job, samples)):
            adding = [*self.sums, *begun] if number else begun
            own = {name: arrays[name] for name in (*self.reads, *self.writes, *self.sums)}
            own |= {name: own[name][block.samples] for name in self.per_sample}
            for name, like in self.discarded.items():
                if not like.per_sample:
                    own[name] = carve(arrays[_spare(name)], *like.shape)
            shares = {name: carve(arrays[_spare(name)], *own[name].shape) for name in adding}
            self._run(xp, block, own | shares, arrays)
            for name, share in shares.items():
                xp.add(own[name], share, out=own[name])

    def _blocks_of(self, job: Job, samples: int) -> Iterator[Block]:
        """A job's share of the blocks, which are numbered down each group of samples in turn."""
        height = job.band.rows if job.band else self.height
        for number in job.share(self.count(samples, job.band)):
            group, down = divmod(number, ceil_div(height, self.rows))
            first, top = group * self.samples, down * self.rows
            count = min(self.samples, samples - first)
            yield Block(job, slice(first, first + count), count, top, min(height, top + self.rows))

    def _run(
        self, xp: Backend, block: Block, own: dict[str, Array], room: Mapping[str, Array]
    ) -> None:
        for name, scale in self.cut.items():
            own[name] = own[name][:, block.top * scale : block.bottom * scale]
        shape = self.x.shape
        if self.cut:
            like_x = (own[name].shape[1] for name in self.cut if self._is_like_x(name))
            shape = (next(like_x, (block.bottom - block.top) * self.x_scale), *shape[1:])
        self._call(xp, block, shape, own, room)

    def _call(
        self,
        xp: Backend,
        block: Block,
        shape: Shape,
        own: dict[str, Array],
        room: Mapping[str, Array],
    ) -> None:
        for name, one in self._scratch_for(shape).items():
            own[name] = carve(room[name], block.count, *one.shape)
        if self.tell_block:
            self.function(xp, block, **own)
        else:
            self.function(xp, **own)

    def _is_like_x(self, name: str) -> bool:
        return (self.cut[name], self.tensors[name].shape[0]) == (self.x_scale, self.x.shape[0])

    def largest_shape(self) -> Shape:
        """Of one sample of x in a block."""
        rows = min(self.x.shape[0], self.rows * self.x_scale) if self.cut else self.x.shape[0]
        return (rows, *self.x.shape[1:])

    def _room(self) -> dict[str, Scratch]:
        """One thread's scratch."""
        working = self._scratch_for(self.largest_shape())
        room = {n: Scratch(prod(one.shape), one.dtype, self.samples) for n, one in working.items()}
        spares = {name: like for name, like in self.discarded.items() if not like.per_sample}
        most_samples = 1 if self.band_rows else self.graph.samples
        if most_samples > self.samples or (self.band_rows or self.height) > self.rows:
            spares |= self.sums  # since a job may have several blocks
        spares |= {name: self.tensors[name] for name in self.pooled if self.x.band_rows}
        return room | {_spare(name): Scratch(t.size, t.dtype) for name, t in spares.items()}

    def _scratch_for(self, shape: Shape) -> dict[str, Typed]:
        return {name: typed(one, self.graph.dtype) for name, one in self.scratch(shape).items()}


@dataclass
class OverlappingBlocks(Blocks):
    """For a function that looks at neighbouring rows.

    It is called on a block and a `margin` of rows around it as if they were an image, and only the
    block's own rows of the result are kept. To count each row once in a sum, the tensors named in
    `counted` are given as zeros outside the block.
    """

    margin: int = 1
    output_shape: Callable[[Shape], Shape] = lambda shape: shape
    like_y: frozenset[str] = frozenset()  # the tensors with the rows of the output
    counted: frozenset[str] = frozenset()

    @property
    def discarded_images(self) -> dict[str, Tensor]:
        return {name: like for name, like in self.discarded.items() if like.per_sample}

    @property
    def halo(self) -> dict[str, tuple[int, int]]:
        """One more row below, as an even filter makes one more than it is given."""
        read = (name for name in self.cut if name in self.reads and name not in self.counted)
        rows = {name: self.margin * self.cut[name] for name in read}
        return {name: (n, n + (name in self.like_y)) for name, n in rows.items()}

    @property
    def fewest_rows(self) -> int:
        return ROWS_PER_MARGIN * self.margin

    def _run(
        self, xp: Backend, block: Block, own: dict[str, Array], room: Mapping[str, Array]
    ) -> None:
        start = block.job.band.top if block.job.band else 0
        top, bottom = start + block.top, start + block.bottom  # in the whole image
        first = max(0, top - self.margin)  # the window's top
        end_of_x = min(self.x.shape[0], (bottom + self.margin) * self.x_scale)
        shape = (end_of_x - first * self.x_scale, *self.x.shape[1:])
        halo, results = self.halo, []
        for name, scale in self.cut.items():
            tensor = self.tensors[name]
            rows = min(self._rows_of(name, shape), tensor.shape[0] - first * scale)
            if name in halo:  # it is read where it lies
                above = (first - max(0, start - self.margin)) * scale
                own[name] = own[name][:, above : above + rows]
                continue
            kept = own[name][:, block.top * scale : block.bottom * scale]
            own[name] = carve(room[_window(name)], block.count, rows, *tensor.shape[1:])
            inside = own[name][:, (top - first) * scale :][:, : kept.shape[1]]
            if name in self.counted:
                own[name].fill(0)
                xp.copyto(inside, kept)
            else:
                results.append((kept, inside))
        for name, tensor in self.discarded_images.items():
            own[name] = carve(room[_window(name)], block.count, shape[0], *tensor.shape[1:])
        self._call(xp, block, shape, own, room)
        for kept, inside in results:
            xp.copyto(kept, inside)

    def _rows_of(self, name: str, shape: Shape) -> int:
        return self.output_shape(shape)[0] if name in self.like_y else shape[0]

    def largest_shape(self) -> Shape:
        rows = (self.rows + 2 * self.margin) * self.x_scale
        return (min(self.x.shape[0], rows), *self.x.shape[1:])

    def _room(self) -> dict[str, Scratch]:
        room, shape = super()._room(), self.largest_shape()
        windows = {name: self.tensors[name] for name in self.cut if name not in self.halo}
        for name, tensor in (windows | self.discarded_images).items():
            size = self._rows_of(name, shape) * prod(tensor.shape[1:])
            room[_window(name)] = Scratch(size, tensor.dtype, self.samples)
        return room


def typed(array: Shape | Typed, usual: np.dtype[Any]) -> Typed:
    return array if isinstance(array, Typed) else Typed(tuple(array), usual)


def _nbytes(array: Typed) -> int:
    return prod(array.shape) * np.dtype(array.dtype).itemsize


def _spare(name: str) -> str:
    return f"spare {name}"  # with a blank, so that it is no argument's name


def _window(name: str) -> str:
    return f"window of {name}"
