"""Checks `backward` against the slope of the loss."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minnet.api import build, gradients
from minnet.backend import Array, Backend, Shape, default_backend
from minnet.errors import UsageError
from minnet.layers import Conv2d, Dense, Layer
from minnet.model import Model
from minnet.nets import Sequential
from minnet.nets.sites import Site
from minnet.options import whole_number
from minnet.testing.failure import CheckFailed

# A step that crosses a kink, as of ReLU, spoils a difference; a shorter one then steps clear.
STEPS = (1e-5, 1e-6, 1e-7)
ROUNDING = 100 * float(np.finfo(np.float64).eps)  # how well a loss is known, relative to its size


def gradcheck(
    subject: Layer | Sequential | Model,
    data: Any = None,
    *,
    shape: Shape | None = None,
    rtol: float = 1e-5,
    directions: int = 2,
    seed: int = 0,
    task: str | None = None,
    backend: str | Backend | None = None,
    **options: Any,
) -> dict[str, float]:
    """Compare each parameter's gradient with central differences, in float64.

    Give a net or a model with data, or one layer with the `shape` of a sample. Each parameter is
    moved along some random `directions`. `options` go to `minnet.gradients`. Returns the relative
    error by parameter, and raises `CheckFailed` if any is past `rtol`.
    """
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    whole_number("directions", directions)
    if not rtol > 0:
        raise UsageError(f"rtol must be above 0, not {rtol!r}")
    alone = isinstance(subject, Layer)
    if isinstance(subject, Layer):
        subject, data = _surrounded(subject, data, shape, random)
        task = task or "regression"  # the data is not the user's, so there is no guess to announce
    elif data is None:
        raise UsageError("gradcheck needs data for a net, or shape= for a single layer")
    criterion = options.pop("loss", None)
    if isinstance(subject, Model):
        criterion = criterion or subject.loss
        backend, task = backend or subject.backend, subject.schema.task
        net, weights = subject.net, subject.state_dict()
    else:
        net, weights = subject, None
    model = build(
        net, data, seed, weights, loss=criterion, task=task, dtype="float64", backend="numpy"
    )
    if weights is None:  # biases of 0 and scales of 1 would hide mistakes
        trained = model.vector[: model.network.trained]
        trained += random.normal(0, 0.05, len(trained))
    options |= {"seed": seed, "backend": backend or default_backend()}
    state = model.state_dict()
    loss, found = gradients(model, data, **options)
    if alone:
        one_by_one = gradients(model, data, **options | {"chunk_size": 1})[0]
        if abs(one_by_one - loss) > rtol * abs(loss):
            raise CheckFailed(
                f"{type(net[1]).__name__}.forward gives other values when it gets one sample at a "
                "time. It sees only a few samples of a batch at once, so it must not mix them."
            )

    def loss_at(key: str, value: Array) -> float:
        model.network.load_state_dict(model.vector, state | {key: value})
        return gradients(model, data, **options)[0]

    errors = {}
    for key, gradient in found.items():
        errors[key] = 0.0
        for _ in range(directions):
            direction = random.standard_normal(gradient.shape)
            direction /= np.linalg.norm(direction)

            def along(step: float, key: str = key, direction: Array = direction) -> float:
                return loss_at(key, state[key] + step * direction)

            errors[key] = max(errors[key], _error(along, gradient, direction, loss, rtol))
    if any(error > rtol for error in errors.values()):
        message = (_explain_layer if alone else _explain)(model.network.sites, errors, rtol)
        if model.loss.written_by_user and list(errors.values())[-1] > rtol:
            message += (
                f" The last layer's is wrong, so look at {type(model.loss).__name__}.backward."
            )
        raise CheckFailed(message)
    return errors


def _error(
    loss_along: Callable[[float], float],
    gradient: Array,
    direction: Array,
    loss: float,
    rtol: float,
) -> float:
    """How far the slope is from the gradient's. One lost in rounding is judged by that."""
    claimed = float(np.vdot(gradient, direction))
    usual = float(np.sqrt(np.mean(np.square(gradient))))
    least = math.inf
    for step in STEPS:
        slope = (loss_along(step) - loss_along(-step)) / (2 * step)
        noise = ROUNDING * abs(loss) / step
        if math.isfinite(slope + claimed):
            scale = max(usual, abs(slope), noise / rtol, 1e-300)
            least = min(least, abs(slope - claimed) / scale)
        if least <= rtol:
            break
    return least


def _surrounded(
    layer: Layer, data: Any, shape: Shape | None, random: np.random.Generator
) -> tuple[Sequential, Any]:
    """The layer between two others: the first one's gradient then depends on its `dx`."""
    if data is not None or shape is None or len(shape) not in (1, 3):
        raise UsageError(
            "to check one layer, give no data but the shape of a sample: shape=(features,) or "
            "shape=(height, width, channels)"
        )
    first = Conv2d(shape[-1], 1) if len(shape) == 3 else Dense(shape[0])
    x, y = random.standard_normal((5, *shape)), random.standard_normal((5, 3))
    return Sequential(first, layer, Dense()), (x, y)


def _explain(sites: list[Site], errors: dict[str, float], rtol: float) -> str:
    """Gradients flow backwards, so the last wrong one is nearest the fault."""
    wrong = {key: error for key, error in errors.items() if error > rtol}
    owners = {slot.key: site.index for site in sites for slot in site.slots.values()}
    last = max(owners[key] for key in wrong)
    right = min((owners[key] for key in errors if owners[key] > last), default=len(sites) - 1)
    suspects = ", ".join(
        f"{site.position} ({type(site.layer).__name__})" for site in sites[last : right + 1]
    )
    listed = ", ".join(f"{key} by {error:.1e}" for key, error in wrong.items())
    return (
        f"gradients differ from the loss's slope by more than rtol={rtol:g}: {listed}. "
        f"Look at backward in these layers: {suspects}."
    )


def _explain_layer(sites: list[Site], errors: dict[str, float], rtol: float) -> str:
    """In the terms of the layer's own `backward`. Its neighbours are not the user's."""
    wrong: dict[str, float] = {}
    for key, error in errors.items():
        name = ("dx", "d" + key.partition(".")[2], "y")[_position(key)]
        if error > rtol:
            wrong[name] = max(error, wrong.get(name, 0))
    layer = type(sites[-2].layer).__name__
    if "y" in wrong:
        return f"{layer}.forward gives values that are not finite, or that vary from call to call."
    listed = ", ".join(f"{name} by {error:.1e}" for name, error in wrong.items())
    return f"{layer}.backward differs from the loss's slope by more than rtol={rtol:g}: {listed}."


def _position(key: str) -> int:
    return int(key.partition(".")[0])
