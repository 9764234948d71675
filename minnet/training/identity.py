"""What makes two runs the same run, and what only changes their rounding."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from minnet.backend.blas import blas_kernel
from minnet.data.saved import vector_from_json
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.container import PIECE
from minnet.model.description import Description, decode
from minnet.notices import listing
from minnet.optim import Position
from minnet.options import RECIPE, SEPARATE
from minnet.planning import Plan
from minnet.training.request import Training

LONGEST_VALUE = 200  # letters of an option that a message shows


class DifferentRunError(UsageError):
    """A checkpoint's folder holds another run. `differences` names what differs."""

    def __init__(self, message: str, differences: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.differences = differences


@dataclass(frozen=True)
class Identity:
    """As a checkpoint holds it. A request's scaling stays as arrays, since its text can be long."""

    model: dict[str, Any]  # the "layers", "loss" and "scaling" of a Description
    run: dict[str, Any]  # the recipe, and digests of the data and the starting model

    @staticmethod
    def of(request: Training) -> "Identity":
        recipe, held_out = request.recipe, request.validation
        run = {
            "recipe": recipe.plain(),
            "chosen": request.chosen,
            "samples": len(request.source),
            "training data": request.source.dataset.fingerprint(),
            "validation data": held_out.dataset.fingerprint() if held_out else None,
            "starting model": _digest(request.start) if request.start else None,
        }
        model = describe(request)
        short = json.loads(json.dumps({name: model[name] for name in ("layers", "loss")}))
        return Identity(short | {"scaling": request.schema.scaling()}, json.loads(json.dumps(run)))

    def differences(self, then: "Identity") -> list[str]:
        """Causes only: another split has other samples, and that goes without saying."""
        old, new = then.run, self.run
        before, now = _terms(old["recipe"]), _terms(new["recipe"])
        if before["optimizer"] != now["optimizer"]:  # whose settings then differ too
            now = {name: now[name] for name in now if name in RECIPE}
        # A default that has followed another option is no cause.
        given = {
            name: now[name] for name in now if name not in set(old["chosen"]) & set(new["chosen"])
        }
        found = changes(before, given) or changes(before, now)
        if before["loss"] == now["loss"]:  # a user's may name itself
            found += changes(_loss_settings(then.model), _loss_settings(self.model))
        found += _net_changes(then.model["layers"], self.model["layers"])
        if old["starting model"] != new["starting model"]:
            origin = "another model" if old["starting model"] else "a net, not from a model"
            found.append(f"the starting model differs (it began from {origin})")
        causes = ["validation", "test", "task", "scale"]
        causes += ["seed", "split"] * any(isinstance(now[name], float) for name in causes)
        if any(before.get(name) != now[name] for name in causes):
            return found
        if old["samples"] != new["samples"]:
            sizes = f"{old['samples']:,} samples and now has {new['samples']:,}"
            return [*found, f"the training data had {sizes}"]
        for name in ("training data", "validation data"):
            if old[name] != new[name]:
                return [*found, f"the {name} has changed"]
        if not found and not _same_scaling(then.model["scaling"], self.model["scaling"]):
            found.append("the scaling fitted to the training data has changed")
        return found


def describe(request: Training) -> dict[str, Any]:
    """The model, as a checkpoint describes it."""
    model = Description(request.network, request.schema, request.recipe.loss).to_json()
    if request.network.frozen_layers:  # a checkpoint holds the flat vector, in their order
        model["frozen"] = request.network.frozen_layers
    return model


def _terms(recipe: dict[str, Any]) -> dict[str, Any]:
    """What of a plain recipe must stay as it is. For `epochs` and `lr`, see below."""
    terms: dict[str, Any] = recipe | recipe["optimizer"]
    terms["optimizer"], epochs = terms.pop("name"), terms.pop("epochs")
    terms["schedule"] = terms["schedule"] and f"{terms['schedule']} over {epochs} epochs"
    terms["test"] = None if terms.get("test") == SEPARATE else terms.get("test")
    terms.pop("lr", None)
    return terms


def progress_differences(request: Training, at: Position) -> list[str]:
    """`epochs` and `lr` may change, so long as they agree with what has been done."""
    optimizer, epochs, begun = request.recipe.optimizer, request.recipe.epochs, at.begun
    if epochs < begun:
        return [f"epochs is {epochs}, and it has already reached epoch {begun}"]
    conflict = optimizer.conflict(at)
    return [conflict] if conflict else []


def rounding_of(plan: Plan, workers: int) -> dict[str, Any]:
    resources = plan.request.resources
    return {
        "the backend": resources.backend.name,
        "the grain": plan.grain,
        "a band's rows": plan.band_rows,
        "workers": workers,
        "reference": resources.reference,
        "TF32": resources.precision == "tf32" or None,  # None, as in checkpoints that predate it
        "the BLAS kernel": blas_kernel() if resources.backend.host_arrays else None,
        "NumPy": np.__version__,
    }


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {_shown(old.get(name))} and is now {_shown(value)}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def _shown(value: Any) -> str:
    """Whole if it fits, since two values may differ anywhere. A long list is cut at an item."""
    text = repr(value)
    if isinstance(value, list) and len(text) > LONGEST_VALUE:
        return f"[{listing(value)}]"
    return text[:LONGEST_VALUE]


def _loss_settings(model: dict[str, Any]) -> dict[str, str]:
    """Those of a user's loss, as text, in which NaN equals NaN."""
    loss = model.get("loss")
    settings = loss.get("settings", {}) if isinstance(loss, dict) else {}
    return {f"the loss's {name}": repr(decode(value)) for name, value in settings.items()}


def _net_changes(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    if len(old) != len(new):
        return [f"the net had {len(old)} layers and now has {len(new)}"]
    for index, (then, now) in enumerate(zip(old, new, strict=True)):
        if json.dumps(then, sort_keys=True) != json.dumps(now, sort_keys=True):  # NaN equals NaN
            position = now.get("position", index)
            return [f"layer {position} of the net was {_call(then)} and is now {_call(now)}"]
    return []


def _call(layer: dict[str, Any]) -> str:
    settings = ", ".join(f"{name}={decode(value)!r}" for name, value in layer["settings"].items())
    return f"{layer.get('layer') or layer['own_layer']}({settings:.100})"


def _same_scaling(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """It has seen every sample, as a fingerprint may not. Its last digits vary by machine."""
    pairs = ((vector_from_json(old[name]), new[name]) for name in new)
    return all(len(a) == len(b) and np.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in pairs)


def _digest(model: Model) -> str:
    """Of the weights in the order that they have when no layer is frozen."""
    hasher = hashlib.sha256()
    for slot in sorted(model.network.slots, key=lambda slot: not slot.parameter.trained):
        values = slot.of(model.vector).reshape(-1)
        for start in range(0, slot.size, PIECE):
            hasher.update(model.backend.to_host(values[start : start + PIECE]).data)
    return hasher.hexdigest()
