"""The ways in which kernels become steps.

Most layers keep the steps that `Plain` writes for them, and a kernel *stands in* for the method.
Where the steps themselves differ, as batch norm's do, `add_kernel` and `Partials` write them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job, Scratch, Step, Tensor
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, Node
from minnet.nets.plain import Plain
from minnet.shapes import carve, ceil_div

Launch = Callable[..., None]  # as a step's kernel is called: (xp, job, **arrays)

MOST_THREADS = 2**17  # that share a sum: enough to keep a large card's memory busy
FEWEST_TERMS = 8  # for one thread, or adding up the threads' sums would be most of the work


def stand_in(
    graph: Builder,
    launch: Launch,
    scratch: Mapping[str, Scratch] | None = None,
    tables: Mapping[str, Tensor] | None = None,
) -> None:
    """Let `launch` do the graph's latest step, with any scratch and tables of its own.

    The step's plain kernel stays behind it, to give the simulator its values.
    """
    plain = graph.steps[-1]
    names = [*plain.reads, *plain.writes, *plain.sums]

    def kernel(xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
        launch(xp, job, **arrays)
        xp.simulate(partial(_on_the_host, plain, job), **{name: arrays[name] for name in names})

    reads, any_grain = {**plain.reads, **(tables or {})}, not (scratch or plain.sums)
    graph.steps[-1] = replace(
        plain, kernel=kernel, reads=reads, scratch=scratch or {}, any_grain=any_grain
    )


def _on_the_host(step: Step, job: Job, /, **arrays: Array) -> None:
    room = {name: np.empty(one.size * one.samples, one.dtype) for name, one in step.scratch.items()}
    step.kernel(NUMPY, job, **arrays, **room)


class Fused(Plain):
    """A layer whose `forward` and `backward` are each one launch."""

    def __init__(self, graph: Builder, node: Node, forward: Launch, backward: Launch) -> None:
        super().__init__(graph, node)
        self.launch_forward, self.launch_backward = forward, backward

    def forward(self) -> None:
        super().forward()
        stand_in(self.graph, self.launch_forward)

    def backward(self) -> None:
        super().backward()
        stand_in(self.graph, self.launch_backward)


def for_each(name: str, kernel: Kernel, **numbers: Any) -> Launch:
    """Launches a kernel with one thread for each element of the array of that name."""

    def launch(xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
        kernel(xp, arrays[name].size, samples=job.total, **numbers, **arrays)

    return launch


def add_kernel(
    graph: Builder, node: Node, kernel: Kernel, part: str = "", cheap: bool = False, **given: Any
) -> None:
    """A step with a thread for each element of its first output. It only reads what is `const`."""
    kinds = {name: kind for kind, name in kernel.declared()}
    tensors = {name: given.pop(name) for name in kinds if isinstance(given.get(name), Tensor)}
    reads = {name: t for name, t in tensors.items() if kinds[name].startswith("const ")}
    writes = {name: t for name, t in tensors.items() if name not in reads}
    graph.add(
        node,
        for_each(next(iter(writes)), kernel, **given),
        part,
        reads=reads,
        writes=writes,
        cost=ELEMENT_COST / 2 * sum(t.size for t in tensors.values() if t.per_sample),
        cheap=cheap,
        any_grain=any(tensor.per_sample for tensor in writes.values()),
    )


@dataclass
class Partials:
    """Sums down the columns of x, with no atomics, in an order that only the shapes decide.

    The rows are dealt out into *pieces*. A kernel has a thread for each column of each piece, which
    adds up `terms` things. A product with ones then adds up the pieces.
    """

    graph: Builder
    x: Tensor
    terms: int
    dtype: np.dtype[Any] = EXACT
    threads: int = MOST_THREADS

    def __post_init__(self) -> None:
        self.width = self.x.shape[-1]
        each = in_a_call(self.x)
        whole = each * (1 if self.x.band_rows else self.graph.samples)
        self.most = self.pieces(whole, self.threads // self.width)
        in_one = self.pieces(each)
        samples = ceil_div(self.most, in_one)
        self.scratch = Scratch(in_one * self.terms * self.width, self.dtype, samples)

    def pieces(self, elements: int, most: int | None = None) -> int:
        wanted = ceil_div(elements // self.width, FEWEST_TERMS)
        return max(1, min(wanted, self.most if most is None else most))

    def ones(self, per_piece: int = 1) -> Tensor:
        return self.graph.ones(self.most * per_piece, self.dtype)

    def carve(self, scratch: Array, x: Array) -> Array:
        """(pieces, terms, columns), for this much of x."""
        return carve(scratch, self.pieces(x.size), self.terms, self.width)


def in_a_call(x: Tensor) -> int:
    """The most elements of one sample that a call gets: all of them, or a band's."""
    return x.size // x.shape[0] * x.band_rows if x.band_rows else x.size


def adds(job: Job) -> bool:
    """Whether a step that `accumulates` has begun its sums."""
    return bool(job.start or (job.band and job.band.top))


def add_pieces(xp: CupyBackend, pieces: Array, ones: Array, out: Array, add: bool = False) -> None:
    """out is the sum along the first axis."""
    rows = pieces.reshape(len(pieces), -1)
    xp.matmul(ones[: len(rows)].reshape(1, -1), rows, out.reshape(1, -1), add)
