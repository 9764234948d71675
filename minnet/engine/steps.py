"""What a program is made of: tensors, which have no memory yet, and steps that use them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend import Array, Shape
from minnet.shapes import ceil_div

KINDS = (  # what a tensor may be for
    *("weights", "gradients", "optimizer", "activations"),
    *("caches", "indices", "inputs", "scratch"),
)


@dataclass(eq=False)
class Tensor:
    """A named array. The shape of a `per_sample` one leaves out the samples."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    kind: str  # one of KINDS, by which a plan reports its memory
    per_sample: bool = False
    resident: bool = False  # stays in the arena for the whole run, as the weights do
    constant: Callable[[], Array] | None = None  # makes the contents, for a resident table
    per_batch: "Callable[[Batch], Array] | None" = None  # makes a small resident's, for each batch
    base: "Tensor | None" = None  # the tensor that this is a view of
    start: int = 0  # where the view begins, in elements
    band_rows: int = 0  # for an image that is taken in bands: its rows in one band
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.size * self.dtype.itemsize

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def root(self) -> "Tensor":
        """The tensor that owns the bytes: this one, unless it is a view."""
        return self.base or self

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.shape[0]

    def view(self, shape: Shape, start: int = 0) -> "Tensor":
        """The same bytes in another shape. A view is always whole, never taken in bands."""
        return replace(self, shape=shape, base=self.root, start=self.start + start, band_rows=0)

    def like(self, name: str, kind: str, dtype: DTypeLike, shape: Shape | None = None) -> "Tensor":
        """A new tensor with the same samples and rows, and by default the same shape."""
        shape = self.shape if shape is None else shape
        return Tensor(name, shape, np.dtype(dtype), kind, per_sample=True, band_rows=self.band_rows)


@dataclass(frozen=True)
class Band:
    """The rows of a large image that one call makes, counted in the smallest of its step's images.

    Their *halo* is the neighbouring rows that the call must read as well, as a convolution does.
    """

    top: int
    rows: int
    height: int  # of that whole image
    above: int = 0  # rows of halo before them, in the arrays that have one: fewer at the top


@dataclass(frozen=True)
class Scratch:
    """Flat working space for one thread: `size` elements for each of up to `samples` samples."""

    size: int
    dtype: DTypeLike
    samples: int = 1

    def nbytes(self, grain: int) -> int:
        return self.size * min(grain, self.samples) * np.dtype(self.dtype).itemsize


@dataclass(eq=False)
class Step:
    """A kernel and the tensors that it uses. It has no other effect, so it can be run again.

    It is called as `kernel(xp, job, **arrays)`, where `xp` is the backend, NumPy or CuPy. There is
    an array for each name in `reads`, `writes`, `sums` and `scratch`. A sum runs over the whole
    batch, as a weight's gradient does: each call writes its share, the sum over its own samples,
    and the runner adds those up in a fixed order.

    A step that runs once for the batch may change a tensor in place, by reading and writing it.

    If its images are taken in bands, a call gets the same few rows of each, and of those named in
    `halo` also the neighbouring rows, as far as the image has them.
    """

    name: str
    kernel: Callable[..., None]
    reads: Mapping[str, Tensor] = field(default_factory=dict)  # by the kernel's argument names
    writes: Mapping[str, Tensor] = field(default_factory=dict)
    sums: Mapping[str, Tensor] = field(default_factory=dict)
    scratch: Mapping[str, Scratch] = field(default_factory=dict)
    cost: float = 0  # per sample, in floating-point operations or their worth in time
    cheap: bool = False  # its outputs are made again by later passes, and not stored
    transfer: bool = False  # moves samples in or out: one call per chunk, and never repeated
    backward: bool = False
    layer: int | str | None = None  # its position in the net, for reports
    holds: tuple[Tensor, ...] = ()  # kept alive but not read, as `reference=True` keeps outputs
    halo: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # rows above, and below
    # The rest only saves time or room.
    replay: bool = False  # its kernel only calls `xp`, alike each time, so that can be recorded
    blocks: Callable[..., int] | None = None  # into how many parts threads can cut n samples
    splits_sums: bool = False  # part i writes slice i of each sum, so parts need not take turns
    # It adds to its sums in place, and clears them for the first sample, so no share needs room.
    accumulates: bool = False  # each part must then have elements of its own
    any_grain: bool = False  # it rounds alike however many samples it gets, so give it a chunk
    linear: bool = False  # linear in its inputs, so workers all-reduce its smaller output instead

    def __post_init__(self) -> None:
        # Reads, writes and sums as the scheduler sees them: only the tensors that need a buffer.
        self.inputs = _roots(*self.reads.values(), *self.holds)
        self.outputs = [root for root in _roots(*self.writes.values()) if root not in self.inputs]
        self.totals = _roots(*self.sums.values())
        # A looped step runs for each chunk of samples; any other runs once for the batch.
        self.looped = any(tensor.per_sample for tensor in self.tensors())
        images = {n: t for n, t in (*self.reads.items(), *self.writes.items()) if t.band_rows}
        self.band_rows = gcd(*(tensor.band_rows for tensor in images.values()))  # 0 if it has none
        self.images = [  # each with its name, its scale, and the rows of halo above and below
            (name, tensor, self.scale(tensor), *self.halo.get(name, (0, 0)))
            for name, tensor in images.items()
        ]
        # The rows that its bands must cover.
        own = [tensor for name, tensor in images.items() if name not in self.halo]
        self.height = max((ceil_div(t.shape[0], self.scale(t)) for t in own), default=0)

    def scale(self, image: Tensor) -> int:
        """An image's rows for each of the step's own: 2 for the input of a pool, say."""
        return image.band_rows // self.band_rows

    @property
    def band_share(self) -> float:
        """How much of a sample one call works on."""
        return min(1, self.band_rows / self.height) if self.band_rows else 1

    def tensors(self) -> Iterator[Tensor]:
        for group in (self.reads, self.writes, self.sums):
            yield from group.values()


def _roots(*tensors: Tensor) -> list[Tensor]:
    """The tensors behind these views, each once, without the residents."""
    return list(dict.fromkeys(tensor.root for tensor in tensors if not tensor.resident))


@dataclass(slots=True)
class Batch:
    """Which samples one run of a program works on. Their values arrive through a step."""

    count: int  # that this process works on
    total: int  # over all workers
    first: int = 0  # the position of this process's first sample among them
    number: int = 0  # optimizer steps before this one
    seed: int = 0
    values: Mapping[str, Any] = field(default_factory=dict)  # for kernels: the feed, the rate


@dataclass(slots=True)
class Job:
    """Tells a kernel which samples it has. Threads may share their work, in several `parts`."""

    batch: Batch
    start: int  # the position of the grain's first sample, among this process's
    part: int = 0
    parts: int = 1
    band: Band | None = None  # if the call is for only some rows of one sample

    def share(self, blocks: int) -> range:
        """Which of so many blocks are this job's."""
        return range(self.part * blocks // self.parts, (self.part + 1) * blocks // self.parts)

    @property
    def total(self) -> int:
        """Samples in the whole batch, over all workers."""
        return self.batch.total

    @property
    def position(self) -> int:
        """Of the grain's first sample in the whole batch."""
        return self.batch.first + self.start
