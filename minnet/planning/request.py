"""What the user asks for: a purpose, a net, the shapes of some data, and resources."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

from minnet.backend import Array
from minnet.engine import Tensor
from minnet.losses import Loss
from minnet.nets import Graph, Network
from minnet.notices import long_work
from minnet.options import Resources
from minnet.planning.layout import Layouts
from minnet.planning.workload import Workload

STRAIGHT_FROM = 32  # samples: below this, chunks and grains grow with the batch too


@dataclass(frozen=True)
class Request(ABC):
    """Work to plan. `dataclasses.replace` gives the variations that a refusal tries."""

    purpose: str
    network: Network
    source: Any  # to planning, only `inputs.Samples`; whoever runs the plan reads from it
    resources: Resources

    @abstractmethod
    def make_layouts(self) -> Layouts:
        """Write the programs that this work needs. They can then be laid out for any budget."""

    @cached_property
    def layouts(self) -> Layouts:
        return self.make_layouts()

    @property
    def batch_size(self) -> int | None:
        """None where the user does not choose it."""
        return None

    def with_batch_size(self, batch_size: int) -> "Request":
        return self

    def with_resources(self, **changes: Any) -> Self:
        return replace(self, resources=replace(self.resources, **changes))

    def other_ways(self) -> dict[str, "Request"]:
        """Changes to the recipe that would save memory, by the advice that asks for each."""
        return {}

    def about_outside(self, use: str) -> str:
        """Why that item of `Plan.outside` is large, and what makes it smaller."""
        return ""

    def _workload(self) -> Workload:
        return Workload(self.purpose, self.network, self.resources)


@dataclass(frozen=True)
class Inference(Request):
    """One pass forward. `head` makes what is handed out, from the first `layers` layers."""

    head: Callable[[Graph, Tensor], Tensor]
    loss: Loss  # summed if the samples have targets
    layers: int | None = None

    def make_layouts(self) -> Layouts:
        workload = self._workload()
        workload.add_inference(
            self.purpose, self.network, self.source, self.head, self.loss, self.layers
        )
        return Layouts(workload)


@dataclass(frozen=True)
class Gradient(Request):
    """One pass forward and back, over all the data as one batch."""

    loss: Loss
    class_weights: Array | None

    def make_layouts(self) -> Layouts:
        workload = self._workload()
        workload.add_gradient(self.source, len(self.source), self.loss, self.class_weights)
        return Layouts(workload)


@long_work("planning")
def largest_batch(request: Request, budget: int) -> int | None:
    """The batch that fits where one sample more does not: 0 if none does, None if all the data."""
    if request.batch_size is None:
        return None

    def least(batch: int) -> int:
        same = batch == request.batch_size
        return (request if same else request.with_batch_size(batch)).layouts.minimum

    low, high = 1, request.batch_size
    if request.layouts.within(budget):
        low, high = request.batch_size, len(request.source)
        if low == high or request.with_batch_size(high).layouts.within(budget):
            return None
    at_low, at_high = least(low), least(high)
    if at_low > budget:
        return 0
    # Large batches take memory along a straight line, so aim along it, but halve every third time.
    for attempt in count(1):
        if high - low <= 1:
            break
        aim = attempt % 3 and (high > STRAIGHT_FROM or attempt == 1)
        share = (budget - at_low) / (at_high - at_low) if aim else 0.5
        batch = min(max(low + int(share * (high - low)), low + 1), high - 1)
        if (size := least(batch)) <= budget:
            low, at_low = batch, size
        else:
            high, at_high = batch, size
    return low
