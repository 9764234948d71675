"""What steps are written with: a layer's tensors (`Node`), and a `Builder` that collects them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend import Array, Backend, Shape
from minnet.engine import Step, Tensor
from minnet.layers import Layer
from minnet.nets.network import Network
from minnet.nets.sites import Site

Tensors = Mapping[str, Tensor | None]  # a None is left out

ELEMENT_COST = 50  # a pass over one element takes about as long as this many operations in BLAS
EVERY_SAMPLE = 2**31  # more than any grain has
EXACT = np.dtype(np.float64)


@dataclass(eq=False)
class Node:
    """One layer's tensors. dy is the loss's gradient with respect to y, and so on.

    A value that flows through the net is known by the index of the site that makes it. A node that
    also does the work of its neighbours takes over their `inputs` or their `output`.
    """

    site: Site
    inputs: tuple[int, ...]
    output: int
    output_shape: Shape
    weights: dict[str, Tensor]
    gradients: dict[str, Tensor]  # by the names of the weights; empty unless they are trained
    needs_dy: bool  # it learns, or a layer before it does
    undone: "Node | None"  # the halving that it undoes
    tied_to: "Node" = field(init=False)  # whose weights it shares, if its layer is `tied`
    absorbed: dict[type[Layer], "Node"] = field(default_factory=dict)  # those neighbours
    # Set for a ReLU that the layer before it applies in place, so that y is x. It names the dx.
    applied: str = ""
    saved: dict[str, Tensor] = field(default_factory=dict)  # by forward, for backward
    x: Tensor = field(init=False)
    y: Tensor = field(init=False)
    dy: Tensor = field(init=False)
    dx: Tensor | None = None  # None if no layer before it learns
    other: Tensor | None = None  # where two branches join: the second one's output
    dother: Tensor | None = None

    @property
    def name(self) -> str:
        return self.site.name

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has so far, by the names that a layer's methods use."""
        flows = {name: vars(self).get(name) for name in ("x", "other", "y", "dy", "dx", "dother")}
        gradients = {f"d{name}": gradient for name, gradient in self.gradients.items()}
        return present(flows) | self.weights | gradients | self.saved


class Builder:
    """Collects steps. No grain will have more than `samples` samples.

    `tables` collects the constants that the steps read, and several builders may share it.
    """

    def __init__(
        self,
        network: Network,
        xp: Backend,
        tables: dict[str, Tensor],
        samples: int,
        training: bool,
        reference: bool,
    ) -> None:
        self.network, self.dtype = network, network.dtype
        self.xp, self.tables, self.samples = xp, tables, samples
        self.training, self.reference = training, reference
        self.block: int = xp.block_bytes // self.dtype.itemsize  # elements that fit in the cache
        self.steps: list[Step] = []
        self.going_back = False
        self.tf32 = False  # products round their operands to 10 bits of fraction
        self.banded = False  # the input comes in bands of rows
        self.context = 0  # in generation: the tokens that the layers' caches hold
        self.guesses: Tensor | None = None  # of the classes, if the loss has made them

    def add(
        self,
        owner: Node | str,
        kernel: Callable[..., None],
        part: str = "",
        *,
        reads: Tensors | None = None,
        writes: Tensors | None = None,
        sums: Tensors | None = None,
        **options: Any,
    ) -> None:
        """Append a `Step`, named for its layer, its direction and the `part` of the work."""
        name = owner.name if isinstance(owner, Node) else owner
        name = " ".join(filter(None, (name, "backward" * self.going_back, part)))
        options.setdefault("replay", not options.get("transfer"))
        step = Step(name, kernel, present(reads), present(writes), present(sums), **options)
        step.backward = self.going_back
        if isinstance(owner, Node):
            step.layer = owner.site.position
            if self.reference and self.going_back and step.looped:
                step = replace(step, holds=(owner.y,))
        if self.reference and step.looped:
            step.cheap = False
        self.steps.append(step)

    def gradient_of(self, tensor: Tensor, name: str = "") -> Tensor:
        name = name or tensor.name.removesuffix(".out") + ".dout"
        if not tensor.per_sample:
            return self.once(name, tensor.shape)
        if tensor.base and tensor.base.band_rows:  # a whole view of an image that is in bands
            return tensor.base.like(name, "gradients", self.dtype).view(tensor.shape)
        return tensor.like(name, "gradients", self.dtype)

    def once(self, name: str, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor that the whole batch shares, so it has no axis for samples."""
        return Tensor(name, shape, np.dtype(dtype or self.dtype), "scratch")

    def table(self, name: str, make: Callable[[], Array], dtype: DTypeLike | None = None) -> Tensor:
        """A small constant, which stays in the arena for the whole run."""
        if name not in self.tables:
            dtype = np.dtype(dtype or self.dtype)
            self.tables[name] = Tensor(
                name, make().shape, dtype, "scratch", resident=True, constant=make
            )
        return self.tables[name]

    def ones(self, length: int, dtype: DTypeLike | None = None) -> Tensor:
        """Multiplying a matrix by these sums its columns."""
        dtype = np.dtype(dtype or self.dtype)
        return self._series("ones" if dtype == self.dtype else "exact ones", np.ones, dtype, length)

    def counting(self, length: int) -> Tensor:
        """0, 1, 2, ..."""
        return self._series("counting", np.arange, np.dtype(np.uint32), length)

    def _series(self, name: str, make: Any, dtype: np.dtype[Any], length: int) -> Tensor:
        """One table serves every length: it grows to the longest that is asked for."""
        table = self.tables.setdefault(name, Tensor(name, (0,), dtype, "scratch", resident=True))
        if table.size < length:
            table.shape, table.nbytes = (length,), length * dtype.itemsize
            table.constant = partial(make, length, dtype=dtype)
        return table.view((length,))


def present(tensors: Tensors | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (tensors or {}).items() if tensor}
