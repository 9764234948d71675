"""Everything about a model but its weights, as JSON and back. No code is stored or looked up."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from inspect import ismemberdescriptor
from typing import Any, TypeVar

import numpy as np

from minnet import layers as built_in_layers
from minnet import losses
from minnet.backend import Array
from minnet.data import Schema
from minnet.data.saved import vector_from_json, vector_to_json
from minnet.errors import UsageError
from minnet.layers import Layer, Residual, Skip
from minnet.layers.sequential import Branching, Item
from minnet.losses import Loss
from minnet.model.container import Container
from minnet.nets import Network, Sequential
from minnet.notices import announce

Own = TypeVar("Own")
KEY = "minnet.model"
MAX_LAYERS = 10_000
MAX_DEPTH = 16  # of lists within lists, in a layer's attribute

NUMPY_NUMBERS = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_EXPORTS = [getattr(built_in_layers, name) for name in built_in_layers.__all__]
BUILT_IN = {kind.__name__: kind for kind in _EXPORTS if Layer in kind.__mro__[1:]}
BUILT_IN["Sequential"] = Sequential


class Description:
    """All of a model but its weights."""

    def __init__(self, network: Network, schema: Schema, loss: Loss, errors: Array = None) -> None:
        self.network, self.schema, self.loss = network, schema, loss
        self.held_out_errors = errors  # their sizes (errors, targets), sorted, for intervals

    def to_json(self, aside: list[Any] | None = None) -> dict[str, Any]:
        """Given `aside`, the user's own layers and loss go there, and are named by their place."""
        net, errors = self.network.net, self.held_out_errors
        items = list(net.walk())
        if len(items) > MAX_LAYERS:
            raise UsageError(f"a net of more than {MAX_LAYERS:,} layers cannot be saved")
        if aside is None:
            _by_name(type(layer) for layer in net.every_layer() if not _is_built_in(layer))
        data, scaling = self.schema.to_saved()
        entries = [
            _item_to_json(item, aside) | ({} if position == number else {"position": position})
            for number, (position, item) in enumerate(items)
        ]
        return ({} if errors is None else {"held_out_errors": vector_to_json(errors.ravel())}) | {
            "layers": entries,
            "input_shape": list(self.network.full_shape),  # a crop's, if it was trained on crops
            "data": data,
            "loss": _loss_to_json(self.loss, aside),
            "scaling": {name: vector_to_json(vector) for name, vector in scaling.items()},
        }


def described(file: Container, layers: Any = (), aside: Sequence[Any] = ()) -> Description:
    """`layers` are the user's own classes, and `aside` is as `to_json` left it."""
    saved, own = file.json(KEY), _given_classes(layers)
    entries = saved.get("layers")
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_LAYERS:
        raise file.damaged(f"it must list from 1 to {MAX_LAYERS:,} layers")
    classes = _classes_for(file, entries, own, aside)
    try:
        schema = _schema(saved)
        shape = _input_shape(saved["input_shape"], schema)
        net = _net_from_json(classes, entries, aside)
        network = Network(net, shape, schema.outputs, schema.dtype, saved.get("frozen", ()))
        if network.output_shape[-1] != schema.outputs:
            raise ValueError("the net's outputs do not match the data's")
        loss = _loss_from_json(saved.get("loss"), schema, own, aside)
        if (errors := saved.get("held_out_errors")) is not None:
            errors = vector_from_json(errors).reshape(-1, schema.outputs)
    except Exception as error:  # the user's own classes run here, on the file's values
        how = f"its net cannot be rebuilt ({type(error).__name__}: {str(error)[:300]})"
        raise mismatch(file, how, classes) from error
    return Description(network, schema, loss, errors)


def read_schema(file: Container) -> Schema:
    """What a model knows of its data, which needs none of the user's classes."""
    saved = file.json(KEY)
    try:
        return _schema(saved)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise file.damaged(f"its record of the data cannot be read ({error!s:.300})") from error


def _schema(saved: dict[str, Any]) -> Schema:
    scaling = {name: vector_from_json(values) for name, values in saved["scaling"].items()}
    return Schema.from_saved(saved["data"], scaling)


def mismatch(file: Container, how: str, classes: Iterable[type]) -> Exception:
    """With a sound checksum, the likelier cause is a class that has changed since."""
    own = sorted({kind.__name__ for kind in classes if kind not in BUILT_IN.values()})
    if own:
        return UsageError(f"{file.path}: {how}. Has {' or '.join(own)} changed since it was saved?")
    return file.damaged(how)


def settings_of(thing: Any) -> dict[str, Any]:
    """A layer's attributes, as JSON."""
    names = [item.name for item in fields(thing)] if is_dataclass(thing) else []
    for kind in type(thing).__mro__:
        names += [name for name, item in vars(kind).items() if ismemberdescriptor(item)]  # slots
    held = thing.branches if isinstance(thing, Branching) else ()  # these are listed as layers
    names = [n for n in (*names, *vars(thing)) if not n.startswith("__") and n not in held]
    return {
        name: _encode(getattr(thing, name), f"{type(thing).__name__}.{name}")
        for name in names
        if hasattr(thing, name)
    }


def _is_built_in(layer: Layer) -> bool:
    return type(layer) in BUILT_IN.values() or (
        isinstance(layer, Branching) and not layer.written_by_user
    )


def _is_function(kind: type, name: str) -> bool:
    """A file may not replace a class's code, so such a name is neither saved nor loaded."""
    return callable(getattr(kind, name, None))


def _item_to_json(item: Item, aside: list[Layer] | None) -> dict[str, Any]:
    """The list is flat. An item that holds others follows them, and says how many they are."""
    if isinstance(item, Sequential):
        return {"layer": "Sequential", "settings": {"body": len(item)}}
    if not isinstance(item, Branching):
        return _layer_to_json(item, aside)
    counts = {name: len(branch) for name, branch in item.branches.items() if branch}
    if _is_built_in(item):
        return {"layer": item.built_in_base.__name__, "settings": counts}
    return _layer_to_json(item, aside) | {"holds": counts}


def _net_from_json(classes: list[type], entries: list[Any], aside: Sequence[Layer]) -> Sequential:
    items: list[Item] = []

    def take(count: int) -> list[Item]:
        if not 0 <= count <= len(items):
            raise ValueError("a layer holds more layers than come before it")
        return [items.pop() for _ in range(count)][::-1]

    for kind, entry in zip(classes, entries, strict=True):
        if kind is Residual:
            shortcut = take(entry["settings"].get("shortcut", 0))
            items.append(Residual(*take(entry["settings"]["body"]), shortcut=shortcut))
        elif kind in (Skip, Sequential):
            items.append(kind(*take(entry["settings"]["body"])))
        else:
            layer = _layer_from_json(kind, entry, aside)
            if issubclass(kind, Branching):
                for name in reversed([field.name for field in fields(layer.built_in_base)]):  # type: ignore[arg-type]
                    object.__setattr__(layer, name, tuple(take(entry["holds"].get(name, 0))))
            items.append(layer)
    return Sequential(*items)


def _layer_to_json(layer: Layer, aside: list[Layer] | None) -> dict[str, Any]:
    if aside is not None and not _is_built_in(layer):
        aside.append(layer)
        return {"aside": len(aside) - 1}
    kind, settings = type(layer), settings_of(layer)
    for one in getattr(layer, "__dataclass_fields__", {}).values():
        if one.metadata.get("later") and settings.get(one.name, ...) == one.default:
            del settings[one.name]
    if shadows := [name for name in settings if _is_function(kind, name)]:
        raise UsageError(
            f"{kind.__name__}.{shadows[0]} cannot be saved, as it hides a function of that name in "
            "the class. Give the attribute a name of its own."
        )
    return {"layer" if _is_built_in(layer) else "own_layer": kind.__name__, "settings": settings}


def _layer_from_json(kind: type[Layer], entry: dict[str, Any], aside: Sequence[Layer]) -> Layer:
    if "aside" in entry:
        return aside[int(entry["aside"])]
    if "own_layer" in entry:
        return _restored(kind, entry["settings"])
    return kind(**{name: decode(value) for name, value in entry["settings"].items()})


def _restored(kind: type[Own], settings: dict[str, Any]) -> Own:
    thing = object.__new__(kind)  # its constructor's arguments are unknown, so it is not called
    for name, value in settings.items():
        if name.startswith("__") or _is_function(kind, name):
            raise ValueError(f"{name} is not a setting")
        object.__setattr__(thing, name, decode(value))
    return thing


def _loss_to_json(loss: Loss, aside: list[Any] | None) -> Any:
    if type(loss) in losses.BUILT_IN:
        return loss.name
    if aside is not None:
        aside.append(loss)
        return {"aside": len(aside) - 1}
    try:
        return {"own_loss": type(loss).__name__, "settings": settings_of(loss)}
    except UsageError:  # a model predicts without its loss, so it is still worth saving
        return {"own_loss": type(loss).__name__}


def _loss_from_json(entry: Any, schema: Schema, own: dict[str, type], aside: Sequence[Any]) -> Loss:
    """The first files name no loss."""
    usual = losses.usual_loss(schema.task)
    match entry:
        case {"aside": int(place)}:
            return losses.get_loss(aside[place])
        case {"own_loss": str(name), "settings": settings} if name in own:
            return losses.get_loss(_restored(own[name], settings))
        case {"own_loss": str(name)} if name.isidentifier():
            cure = f" To have it, pass layers=[{name}] to minnet.load." * ("settings" in entry)
            announce(
                f"This model was trained with {name}, a loss that its file cannot hold, so its "
                f"loss is now {usual.name}.{cure}"
            )
            return usual
    loss = usual if entry is None else losses.get_loss(entry)
    if loss.task != schema.task:
        raise ValueError("the loss does not match the data")
    return loss


def _classes_for(
    file: Container, entries: list[Any], own: dict[str, type], aside: Sequence[Layer]
) -> list[type]:
    classes, lacking = [], []
    for entry in entries:
        match entry:
            case {"aside": int(place)} if 0 <= place < len(aside):
                classes.append(type(aside[place]))
            case {"own_layer": str(name)} if name in own:
                classes.append(own[name])
            case {"own_layer": str(name)} if name.isidentifier():
                lacking.append(name)
            case {"layer": str(name)} if name in BUILT_IN:
                classes.append(BUILT_IN[name])
            case _:
                raise file.damaged(f"it lists a layer that this minnet lacks, {entry!r:.80}")
    if lacking:
        names = ", ".join(dict.fromkeys([*own, *lacking]))
        raise UsageError(
            f"{file.path} uses {lacking[0]}, a layer that is not minnet's own, and a model file "
            f"holds no code. Open it with minnet.load(path, layers=[{names}])."
        )
    return classes


def _given_classes(layers: Any) -> dict[str, type]:
    given = list(layers) if isinstance(layers, list | tuple | set) else [layers]
    for kind in given:
        if not (isinstance(kind, type) and issubclass(kind, Layer | Loss)):
            raise UsageError(f"layers must list classes, as in layers=[MyLayer], not {kind!r}")
    return _by_name(given)


def _by_name(classes: Iterable[type]) -> dict[str, type]:
    named: dict[str, type] = {}
    for kind in classes:
        if named.setdefault(kind.__name__, kind) is not kind:
            raise UsageError(
                f"two different classes are both named {kind.__name__}, and a model file knows a "
                "layer by its name. Rename one."
            )
    return named


def _input_shape(saved: Any, schema: Schema) -> tuple[int, ...]:
    sound = all(type(length) is int and 0 < length < 2**31 for length in saved)
    if not sound or len(saved) != len(schema.input_shape) or saved[-1] != schema.input_shape[-1]:
        raise ValueError("the net's inputs do not match the data's")
    return tuple(saved)


def _encode(value: Any, what: str, depth: int = 0) -> Any:
    """JSON has no tuples, so those and dicts are tagged; so are NumPy's numbers, as they round
    differently from Python's.
    """
    if isinstance(value, np.generic):
        if value.dtype.name in NUMPY_NUMBERS:
            return {"numpy": [value.dtype.name, value.item()]}
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth < MAX_DEPTH and type(value) in (list, tuple):
        items = [_encode(item, what, depth + 1) for item in value]
        return items if type(value) is list else {"tuple": items}
    if depth < MAX_DEPTH and type(value) is dict:
        return {"dict": [_encode(list(pair), what, depth + 1) for pair in value.items()]}
    raise UsageError(
        f"{what} cannot be saved, as it holds a {type(value).__name__}. A layer's attributes may "
        "be numbers, text, None, and lists, tuples and dicts of those. Make weights a Parameter, "
        "and put anything else in the class itself."
    )


def decode(value: Any) -> Any:
    match value:
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"dict": pairs}:
            return dict(map(decode, pairs))
        case {"numpy": [str(name), number]} if name in NUMPY_NUMBERS:
            kind = np.dtype(name).type
            if type(number) is not type(kind(0).item()):
                raise ValueError(f"{number!r} is no {name}")
            with np.errstate(over="raise"):
                return kind(number)
        case dict():
            raise ValueError(f"{value!r} is no setting")
        case list():
            return list(map(decode, value))
    return value
