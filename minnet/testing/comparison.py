"""Runs one net on several backends and peers, and finds where they part."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minnet.api import Net, build
from minnet.backend import Array, Backend
from minnet.errors import UsageError
from minnet.exchange.modules import is_module
from minnet.model import Model
from minnet.nets import Position
from minnet.nets.sites import Site
from minnet.testing.failure import CheckFailed
from minnet.testing.parties import Trial, present_parties

DEFAULT_RTOL = {"float64": 1e-9, "float32": 1e-3}
FLOOR = 1e-3  # a gradient below this share of the largest is judged by that, as it may be all noise


@dataclass(frozen=True)
class Difference:
    """How far one array on one backend is from the first backend's."""

    backend: str
    layer: Position
    layer_name: str
    what: str  # "output", "loss", or a gradient, as in "gradient of 0.weight"
    error: float  # the largest difference, over the largest value
    rtol: float = 0.0  # the most that is allowed

    def __str__(self) -> str:
        where = f"layer {self.layer} ({self.layer_name})"
        return f"{self.backend}: {where}, {self.what}, off by {self.error:.1e}"


@dataclass(frozen=True)
class Comparison:
    """`differences` are in the order of computing: outputs, the loss, then gradients backwards."""

    reference: str  # the first backend, which the others are held against
    rtol: float  # the largest error allowed, as a share of an array's largest value
    differences: list[Difference]  # one for each array on each other backend
    not_compared: list[str] = field(default_factory=list)  # what a peer could not run

    @property
    def first(self) -> Difference | None:
        """The earliest that is past its `rtol`."""
        return next((found for found in self.differences if found.error > found.rtol), None)

    @property
    def worst(self) -> Difference:
        """The one with the largest error for its `rtol`."""
        return max(self.differences, key=lambda found: found.error / (found.rtol or 1e-100))

    def __str__(self) -> str:
        within = f"{self.reference}, with rtol={self.rtol:g}"
        verdict = f"The first to part from {within}, is {self.first}. The worst is {self.worst}."
        if self.first is None:
            verdict = f"All agree with {within}. The largest difference is on {self.worst}."
        return "\nNot compared on ".join([verdict, *self.not_compared])


class BackendsDiffer(CheckFailed):
    """The `CheckFailed` of `compare_backends`, with the whole result as `comparison`."""

    comparison: Comparison


def compare_backends(
    net: Net | Model,
    data: Any,
    backends: Iterable[str | Backend] | None = None,
    *,
    rtol: float | None = None,
    dtype: Any = None,
    seed: int = 0,
    task: str | None = None,
    **options: Any,
) -> Comparison:
    """Compare every layer's output and gradients with the first backend's, from the same weights.

    Beside minnet's backends there are "reference", the plain layers; "torch"; and "onnx", which
    gives only outputs, in float32, and is held to 1e-3. By default it takes all that are present.
    A net or a PyTorch module is built in float64 unless `dtype` is given; a model keeps its own.
    `options` are resource options. Past `rtol` it raises `BackendsDiffer`, which has the result as
    `comparison`.
    """
    named = present_parties() if backends is None else backends
    chosen = [] if isinstance(named, str | Backend) else list(named)
    if len(chosen) < 2:
        raise UsageError('compare_backends needs two or more, as in backends=("numpy", "sim")')
    if rtol is not None and not rtol >= 0:
        raise UsageError(f"rtol must be 0 or more, not {rtol!r}")
    module = net if is_module(net) else None
    if not isinstance(net, Model):
        net = build(net, data, seed, task=task, dtype=dtype or "float64", backend="numpy")
    elif dtype is not None or task is not None:
        raise UsageError("a model keeps its dtype and task. To change them, pass model.net")
    rtol = DEFAULT_RTOL[net.schema.dtype.name] if rtol is None else rtol
    trial, sites = Trial(net, data, seed, options), net.network.sites
    first, *others = parties = list(map(trial.run, chosen))
    others += [trial.run_module(module)] if module is not None and "torch" in chosen else []
    owners = {slot.key: site for site in sites for slot in site.slots.values()}
    differences = []

    def note(party: str, site: Site, what: str, error: float) -> None:
        limit = max(rtol, DEFAULT_RTOL["float32"]) if "onnx" in (party, first.name) else rtol
        name = type(site.layer).__name__
        differences.append(Difference(party, site.position, name, what, error, limit))

    for index, wanted in first.outputs.items():
        for other in (other for other in others if index in other.outputs):
            note(other.name, sites[index], "output", relative_error(other.outputs[index], wanted))
    for other in (other for other in others if None not in (first.loss, other.loss)):
        note(other.name, sites[-1], "loss", relative_error(other.loss, first.loss))
        errors = relative_errors(other.gradients, first.gradients)
        for key in (key for key in reversed(owners) if key in errors):
            note(other.name, owners[key], f"gradient of {key}", errors[key])

    left_out = [f"{party.name}: {what}" for party in parties for what in party.left_out]
    if not differences:
        raise UsageError("there is nothing that two of these can run. " + "; ".join(left_out))
    comparison = Comparison(first.name, rtol, differences, left_out)
    if comparison.first:
        failure = BackendsDiffer(str(comparison))
        failure.comparison = comparison
        raise failure
    return comparison


def relative_error(found: Array, wanted: Array, floor: float = 0.0) -> float:
    """Infinite if either holds a value that is not finite."""
    with np.errstate(all="ignore"):
        difference = float(np.max(np.abs(np.subtract(found, wanted))))
    if not math.isfinite(difference):
        return math.inf
    return difference / max(float(np.max(np.abs(wanted))), floor, 1e-300)


def relative_errors(found: Mapping[str, Array], wanted: Mapping[str, Array]) -> dict[str, float]:
    floor = FLOOR * max(float(np.max(np.abs(array))) for array in wanted.values())
    return {key: relative_error(found[key], array, floor) for key, array in wanted.items()}
