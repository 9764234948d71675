"""Calls a layer's methods, giving each the arrays that its arguments name."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

from minnet.backend import Backend, Shape
from minnet.engine import Job
from minnet.errors import UsageError
from minnet.layers.base import Layer


class Method:
    """The method of that `name`, such as "forward". Its `arguments` are those after xp."""

    def __init__(self, layer: Layer, name: str) -> None:
        self.name, self.title = name, f"{type(layer).__name__}.{name}"
        self.function: Any = getattr(layer, name, None)
        if not callable(self.function):
            raise UsageError(f"{self.title} is missing: a layer needs forward and backward")
        after_xp = list(inspect.signature(self.function).parameters.values())[1:]
        self.arguments = {argument.name: argument.default for argument in after_xp}

    def requires(self, name: str) -> bool:
        """Whether it has that argument, and no default of None for it."""
        return self.arguments.get(name) is not None

    def takes(
        self, reads: Collection[str], outputs: Collection[str], others: Iterable[str]
    ) -> set[str]:
        """The names that it takes, of those on offer. It must take all its outputs."""
        optional = [*reads, *others]
        offered = [*optional, *outputs]
        if len(set(offered)) < len(offered):
            raise UsageError(f"{self.title}: two of its arrays share a name among {offered}")
        unknown = [name for name in self.arguments if name not in offered and self.requires(name)]
        missing = [name for name in outputs if name not in self.arguments]
        if unknown or missing:
            problem = f"asks for {unknown[0]!r}" if unknown else f"does not take {missing[0]!r}"
            raise UsageError(
                f"{self.title} {problem}. Here it must take {', '.join(outputs)} after xp, and may "
                f"take {', '.join(optional)}. Give a default of None to what it can do without."
            )
        return set(offered).intersection(self.arguments)

    def as_kernel(self, facts: Collection[str], shape: Shape) -> Callable[..., None]:
        """Called as `(xp, job, **arrays)`. `facts` names its arguments that are not arrays."""

        def kernel(xp: Backend, job: Job, /, **arguments: Any) -> None:
            if "shape" in facts:
                arguments["shape"] = shape
            if "samples" in facts:
                arguments["samples"] = job.total
            if "start" in facts:
                arguments["start"] = job.batch.values["start"]
            if self.function(xp, **arguments) is not None:
                raise UsageError(
                    f"{self.title} returned a value. It must write its results into the arrays "
                    "that it is given, with out=."
                )

        return kernel
