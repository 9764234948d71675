"""A form is one way to write a layer's steps: as the layer is written (plain.py), or more quickly.

A backend's `Table` chooses among them.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from numpy.typing import DTypeLike

from minnet.backend import Shape
from minnet.engine import Scratch, Tensor
from minnet.layers.base import Arrays
from minnet.losses import Loss
from minnet.nets.blocks import Blocks
from minnet.nets.builder import Builder, Node, Tensors, present


class Form(ABC):
    """One way to write the steps of one layer, forward and backward."""

    room = 0  # for the largest array of a call, in the backend's blocks; 0 leaves that to `Blocks`

    def __init__(self, graph: Builder, node: Node) -> None:
        self.graph, self.node = graph, node
        self.known: dict[str, Tensor] = {}  # tensors of its own, beside the node's
        self.scratch: dict[str, Scratch] = {}

    @abstractmethod
    def forward(self) -> None:
        """Add the steps that make `node.y`."""

    @abstractmethod
    def backward(self) -> None:
        """Add those that make the node's `gradients`, dx and dother, as far as it has them."""

    def absorb_loss(self, targets: Tensor, totals: Tensor) -> Tensor | None:
        """The last layer may sum the cross-entropy itself, and make no y. Returns its guesses."""
        return None

    def once(self, name: str, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor of the node's that the whole batch shares."""
        return self.graph.once(f"{self.node.name}.{name}", shape, dtype)

    def block_scratch(self, shape: Shape) -> Arrays:
        """More scratch for kernels that are called on blocks, as `Layer.scratch` gives it."""
        return {}

    def add(
        self,
        kernel: Callable[..., None],
        part: str,
        makes: Collection[str],
        given: Tensors | None = None,
        **options: Any,
    ) -> None:
        """Append a step. As a layer's method does, the kernel names the arrays that it wants.

        They are the node's, those `known`, and scratch. It also gets all that are `given`, where a
        None withholds one. It writes those that it `makes`, or sums them if they have no samples.

        A kernel that takes `job` cuts its own work. Any other is called on blocks of pixels, and
        may ask for `ones`, as many as those are.
        """
        graph, node, named = self.graph, self.node, inspect.signature(kernel).parameters

        def wanted(arrays: Mapping[str, Any]) -> dict[str, Any]:
            return {name: array for name, array in arrays.items() if name in named}

        reads = present({**wanted(node.tensors() | self.known), **(given or {})})
        looped = any(tensor.per_sample for tensor in reads.values())
        writes = {name: reads.pop(name) for name in makes if name in reads}
        sums = {n: writes.pop(n) for n, t in [*writes.items()] if looped and not t.per_sample}
        options["scratch"] = wanted(self.scratch)
        if "job" in named:
            graph.add(node, kernel, part, reads=reads, writes=writes, sums=sums, **options)
            return

        def scratch(shape: Shape) -> Arrays:
            return wanted(self.block_scratch(shape))

        room = self.room * graph.xp.block_bytes
        blocks = Blocks(graph, kernel, node.x, reads, writes, sums, scratch, room=room)
        if "ones" in named:
            blocks.reads = reads | {"ones": graph.ones(prod(blocks.largest[:-1]))}
        blocks.add(node, part, **options)


Rewrite = Callable[[Builder, Node, Node], list[Node] | None]
Choice = Callable[[Builder, Node], Form | None]


@dataclass(frozen=True)
class Table:
    """A backend's quicker ways. An entry declines by returning None, and only for shapes or layers.

    `chains` are tried first and in order, each on every pair of layers in which the second is the
    only reader of the first. It returns the nodes that replace the two. Then `layers` gives each
    node its form. `loss` may replace each step of a loss, as soon as that is written. `update`
    takes a function of training/updating.py and the optimizer, and returns a quicker one.
    """

    chains: Mapping[tuple[type, type], Rewrite]
    layers: Mapping[type, Choice]
    loss: Callable[[Builder, Loss], None] | None = None
    update: Callable[..., Callable[..., None] | None] | None = None
