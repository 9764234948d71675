"""The ways in which kernels become steps.

A layer keeps the steps that it would have on any backend, and a kernel *stands in* for each. Only
the convolutions write steps of their own.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job, Scratch, Step, Tensor
from minnet.nets.builder import EXACT, Builder, Node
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
    accumulates: bool = False,
) -> None:
    """Let `launch` do the graph's latest step, with any scratch and tables of its own.

    The step's plain kernel stays behind it, to give the simulator its values.
    """
    plain = graph.steps[-1]
    names = [*plain.reads, *plain.writes, *plain.sums]

    def kernel(xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
        before: dict[str, Array] = {}  # the sums so far, as the simulator has them
        if accumulates and adds(job):
            sums = {name: arrays[name] for name in plain.sums}
            xp.simulate(lambda **sums: before.update(deepcopy(sums)), **sums)
        launch(xp, job, **arrays)
        xp.simulate(partial(_on_the_host, plain, job, before), **{n: arrays[n] for n in names})

    step = replace(
        plain, kernel=kernel, reads={**plain.reads, **(tables or {})}, scratch=scratch or {}
    )
    step.accumulates, step.any_grain = accumulates, step.looped and not (scratch or plain.sums)
    graph.steps[-1] = step


def _on_the_host(step: Step, job: Job, before: dict[str, Array], /, **arrays: Array) -> None:
    room = {name: np.empty(one.size * one.samples, one.dtype) for name, one in step.scratch.items()}
    step.kernel(NUMPY, job, **arrays, **room)
    for name, earlier in before.items():
        arrays[name] += earlier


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
        kernel(xp, arrays[name].size, **numbers, **arrays)

    return launch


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

    def adder(self, per_piece: int = 1) -> dict[str, Tensor]:
        """The table of ones for `add_pieces`."""
        return {"adder": self.graph.ones(self.most * per_piece, self.dtype)}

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
