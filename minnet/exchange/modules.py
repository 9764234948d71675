"""A PyTorch module as a `Model`, and a model's weights back in the module."""

import sys
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from minnet.backend import Shape, get_backend
from minnet.data import Dataset, Schema, fit_schema
from minnet.data.scaling import Scaling
from minnet.errors import DataError, UsageError
from minnet.exchange.from_torch import Translation
from minnet.exchange.tracing import exported, pytorch
from minnet.layers import BatchNorm, Layer, Pad, Sigmoid, Softmax
from minnet.losses import Loss
from minnet.model import Model
from minnet.model.criteria import suit_schema
from minnet.model.shapes import network_for
from minnet.nets import Network, Position, Sequential
from minnet.notices import announce, counted, some

AWKWARD = (319, 321)  # odd after each of six halvings, the one rounding down and the other up


def is_module(subject: object) -> bool:
    """Without importing PyTorch: whoever has a module has done that."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(subject, torch.nn.Module)


class Imported:
    """A module's layers, for samples of this shape, which has its channels last."""

    def __init__(self, module: Any, shape: Shape) -> None:
        self.module, self.shape = module, shape
        program = exported(module, shape)
        self.translation = Translation(program)
        self.network = _network(self.translation, shape)
        if len(shape) == 3 and not self._follow_other_sizes():
            self.translation = Translation(program, one_size=True)
            self.network = _network(self.translation, shape)
        self.weights = {key: attrgetter(own)(module) for key, own in self.translation.keys.items()}

    def _follow_other_sizes(self) -> bool:
        """A trace holds sizes as plain numbers, so hold the layers against a second trace.

        Sizes that the module computes from others are guessed there, and the guesses are kept if
        they also give the first trace's layers. Returns False if, at another size, the layers would
        give a result that is not the module's.
        """
        guessed, unconfirmed = False, False
        for size in (AWKWARD, (2 * self.shape[0], 2 * self.shape[1])):
            shape, ours = (*size, self.shape[2]), None
            with suppress(UsageError):  # the layers may not fit together at this size
                ours = _network(self.translation, shape)
            if ours and ours.size != self.network.size:
                return True  # the weights suit one size, as after Flatten
            try:
                program = exported(self.module, shape)
            except UsageError:  # it takes only some sizes
                unconfirmed |= ours is not None
                continue
            if not guessed and self._keep_guesses(program):
                return True
            guessed = True
            if ours:
                try:
                    return _wiring(_network(Translation(program), shape)) == _wiring(ours)
                except UsageError:
                    return False
        return not unconfirmed

    def _keep_guesses(self, program: Any) -> bool:
        with suppress(UsageError):  # a wrong guess may not even fit together
            free = Translation(program, guessing=True)
            if _wiring(network := _network(free, self.shape)) == _wiring(self.network):
                self.translation, self.network = free, network
                return True
        return False

    def model(
        self, data: Dataset, loss: Loss, scale: str | None, dtype: Any, augment: Any = None
    ) -> Model:
        """On the host, with copies of the weights. By default it has their precision."""
        dtype = dtype or ("float64" if next(self.module.parameters()).itemsize == 8 else None)
        schema = self._with_classes(suit_schema(_schema(data, scale, dtype), loss))
        net = Sequential(*self._suiting(schema, loss))
        network = network_for(net, schema, schema.source(data, augment=augment), like=None)
        model = Model(network, schema, get_backend(), loss)
        network.load_state_dict(model.vector, self.weights)
        return model

    def other_task(self, data: Dataset) -> str | None:
        """Whole numbers may be labels or quantities, and the module's width tells which."""
        several = self.network.output_shape[-1] > 1
        if data.classes is None:
            return "classification" if several and data.target_form == "flat" else None
        numbers = all(type(label) is int for label in data.classes)
        return "regression" if numbers and not several and len(data.classes) > 2 else None

    def _with_classes(self, schema: Schema) -> Schema:
        """Labels that are numbers name the module's outputs, even if some never occur."""
        outputs = max(2, self.network.output_shape[-1])
        if schema.classes is None or len(schema.classes) == outputs:
            return schema
        if not set(schema.classes) <= set(range(outputs)):
            raise DataError(
                f"the module has {counted(self.network.output_shape[-1], 'output')}, and the data "
                f"{len(schema.classes):,} classes ({some(list(map(str, schema.classes)))}). "
                "Give the module a last layer of that width."
            )
        return replace(schema, classes=list(range(outputs)))

    def _suiting(self, schema: Schema, loss: Loss) -> list[Layer]:
        """The layers, so ended that they give the scores that the loss expects."""
        layers, classes = list(self.translation.layers), schema.classes is not None
        one_score = classes and self.network.output_shape[-1] == 1
        if layers[-1] == (Sigmoid() if loss.yes_no or one_score else classes and Softmax()):
            last = layers.pop().kind
            announce(f"The module's last {last} is left to the loss, and to predict_proba.")
        # The softmax of (0, z) is (1 - sigmoid z, sigmoid z).
        return [*layers, Pad(channels=(1, 0))] if one_score else layers

    def frozen(self) -> list[Position]:
        """The layers that the module does not train."""
        frozen = []
        for site in self.network.sites:
            keys = [slot.key for slot in site.slots.values() if slot.parameter.trained]
            learns = {self.weights[key].requires_grad for key in keys}
            in_eval = site.position in self.translation.in_eval
            if True in learns and (False in learns or in_eval):
                raise UsageError(
                    f"{self.translation.keys[keys[0]].rpartition('.')[0]} is partly frozen. minnet "
                    "freezes a layer whole: give it requires_grad_(False), or let it all train()."
                )
            if False in learns or in_eval:
                frozen.append(site.position)
        norms = {p for p in frozen if isinstance(self.network.site_at(p).layer, BatchNorm)}
        if norms - self.translation.in_eval:
            announce("The module's frozen batch norms use their running statistics, as in eval().")
        return frozen


def _network(translation: Translation, shape: Shape) -> Network:
    return Network(Sequential(*translation.layers), shape, 1, np.float32)


def _wiring(network: Network) -> list[tuple[Layer | type, tuple[int, ...]]]:
    """Each layer with its inputs. A join goes by its type, since it holds positions."""
    return [(type(s.layer) if s.inputs[1:] else s.layer, s.inputs) for s in network.sites]


def _schema(data: Dataset, scale: str | None, dtype: Any) -> Schema:
    """A module expects the numbers that it would get in PyTorch, so "auto" scales only bytes."""
    if scale != "auto" or len(data.input_shape) != 3 or data.input_dtype != np.uint8:
        return fit_schema(data, scale=None if scale == "auto" else scale, dtype=dtype)
    schema = fit_schema(data, dtype=dtype)
    if schema.classes is None and len(schema.target_shape) != 3:
        schema = replace(schema, targets=Scaling.uniform(schema.outputs))
    return replace(schema, inputs=Scaling.uniform(data.input_shape[-1], 1 / 255))


def put_back(model: Model, module: Any) -> None:
    """The module is traced again, so a model needs no record of its names."""
    if not is_module(module):
        raise UsageError(f"to_torch takes a torch.nn.Module, not a {type(module).__name__}")
    imported, torch = Imported(module, model.network.input_shape), pytorch()
    theirs, ours = _wiring(imported.network), _wiring(model.network)
    # Only the end may differ, by layers with no weights: see `_suiting`.
    weighted = 1 + max(
        s.index for n in (imported.network, model.network) for s in n.sites if s.slots
    )
    if theirs[:weighted] != ours[:weighted]:
        raise UsageError(
            f"this {type(module).__name__} has other layers than the model, so it cannot take the "
            "weights. For a new module, call to_torch() with no argument."
        )
    views = model.network.pytorch_views(model.host_vector())
    for slot, (_, view, shape) in zip(imported.network.slots, views, strict=True):
        with torch.no_grad():
            imported.weights[slot.key].copy_(torch.from_numpy(view.reshape(shape)))
