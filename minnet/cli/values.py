"""From the text of a flag to the value of an option, and back."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

from minnet.errors import UsageError
from minnet.nets import Sequential, cnn, feedforward, resnet18, segnet, transformer, unet
from minnet.nets.ready_made import GPT2_SIZES
from minnet.optim import LM, SCG, SGD, Adam, Optimizer, get_optimizer
from minnet.options import SEPARATE

NETS = (
    "feedforward:10, feedforward:256,128, cnn:32,64, resnet18, unet:16,32,64,128, unet:resnet18, "
    "segnet:basic, segnet:vgg16, segnet:16,32, "
    "transformer:128,4,4 (width, layers, heads) or transformer:distilgpt2"
)
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_net(net: str, activation: str | None = None, batch_norm: bool = False) -> Sequential:
    family, _, detail = net.strip().lower().partition(":")
    if activation is not None and family != "feedforward":
        raise UsageError(f"--activation is for feedforward nets, and this is {net!r}")
    if batch_norm and family != "cnn":
        raise UsageError(f"--batch-norm is for cnn nets, and this is {net!r}")
    if family == "segnet" and detail in ("", "basic", "vgg16"):
        return segnet(detail or "basic")
    if family == "unet" and detail in ("", "resnet18"):
        return unet(detail) if detail else unet()
    if family == "resnet18" and not detail:
        return resnet18()
    widths = _whole_numbers(detail) if detail else []
    if family == "transformer" and detail in GPT2_SIZES:
        return transformer(detail)
    if family == "transformer" and widths is not None and len(widths) <= 3:
        return transformer(*widths)
    if widths is None or family not in ("feedforward", "cnn", "segnet", "unet"):
        raise UsageError(f"--net takes a net such as {NETS}; not {net!r}")
    if family == "feedforward":
        return feedforward(widths or 10, activation or "tanh")
    if family == "cnn":
        return cnn(widths or (32, 64), batch_norm)
    return unet(widths) if family == "unet" else segnet(widths)


def parse_shape(text: str) -> list[int]:
    shape = _whole_numbers(text.lower())
    if shape is None or len(shape) > 3:
        raise UsageError(
            "--shape is a number of columns, as in 5626, or HEIGHTxWIDTH or "
            f"HEIGHTxWIDTHxCHANNELS, as in 360x480x3; not {text!r}"
        )
    return shape


def _whole_numbers(text: str) -> list[int] | None:
    parts = [part.strip() for part in re.split("[,x]", text)]
    sound = all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts)
    return [int(part) for part in parts] if sound else None


def items(texts: Iterable[str]) -> list[str]:
    """A flag may be repeated, or hold several items with commas between, quoted as in CSV."""
    found: list[str] = []
    for text in texts:
        try:
            found += next(csv.reader([text], skipinitialspace=True)) or [""]
        except csv.Error:  # a line break, so it is one name
            found.append(text)
    return found


def parse_optimizer(name: str | None, settings: dict[str, Any]) -> Optimizer | None:
    """With no name, the first that has all the settings."""
    if name is None and not settings:
        return None
    named = None if name is None else get_optimizer(name)
    kinds = (type(named),) if named else (Adam, SGD, SCG, LM)
    implied = {"bayes": named.bayes} if isinstance(named, LM) else {}
    takes = {kind: [item.name for item in fields(kind)] for kind in kinds}
    for kind, names in takes.items():
        if set(settings) <= set(names):
            return kind(**implied | settings)
    raise UsageError(
        f"{', '.join(map(flag_name, settings))}: not the settings of {name or 'one optimizer'}. "
        + "; ".join(f"{k.__name__} takes {', '.join(map(flag_name, takes[k]))}" for k in takes)
    )


def means_none(text: str) -> bool:
    return text.lower() in ("none", "false")


def _number_or_text(text: str) -> int | str:
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text


def _header(text: str) -> bool | int:
    answers = {"yes": True, "true": True, "no": False, "false": False, "none": False}
    header = answers.get(text.lower(), _number_or_text(text))
    if isinstance(header, str) or header < 0:
        raise UsageError(f"--header is yes, no or the position of its line from 0, not {text!r}")
    return header


def _class_weights(text: str) -> str | list[float]:
    try:
        return text if text in ("balanced", "median") else list(map(float, text.split(",")))
    except ValueError:
        raise UsageError(
            f"--class-weights is balanced, median or a number for each class, as in 1,9; "
            f"not {text!r}"
        ) from None


def _force(texts: Iterable[str]) -> dict[str, str]:
    choices = {}
    for text in items(texts):
        tensor, equals, choice = text.partition("=")
        if not equals:
            raise UsageError(f"--force takes TENSOR=CHOICE, as in 0.conv2d.out=spill; not {text!r}")
        choices[tensor] = choice
    return choices


def _or_none(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if means_none(text) else read(text)


_READERS: dict[str, Callable[[Any], Any]] = {  # the other flags are passed on as they are
    **dict.fromkeys(("drop", "keep", "categorical", "missing"), lambda texts: tuple(items(texts))),
    **dict.fromkeys(("scale", "schedule"), _or_none(str)),
    "target": lambda texts: texts != ["none"] and tuple(items(texts)),
    "ignore": lambda texts: texts != ["none"] and list(map(_number_or_text, items(texts))),
    "header": _header,
    "separator": lambda text: SEPARATORS.get(text, text),
    "patience": lambda epochs: epochs or None,
    "freeze": _or_none(lambda text: items([text])),
    "class_weights": _or_none(_class_weights),
    "force": _force,
}


def as_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: _READERS[name](flags[name]) for name in flags if name in _READERS}
    options = {**flags, **options}
    if (folder := options.pop("spill_folder", None)) and options.get("spill", True):
        options["spill"] = folder
    return options


def as_flags(recipe: dict[str, Any]) -> dict[str, Any]:
    """A plain recipe as the flags that would give it, but for data that it names only as such."""
    flags = {name: value for name, value in recipe.items() if value is not None}
    settings = dict(flags["optimizer"])
    flags |= {"optimizer": settings.pop("name").lower(), **settings}
    for name in flags.keys() & {"freeze", "class_weights"}:
        flags[name] = ",".join(map(str, flags[name]))
    if augment := recipe["augment"]:
        flags["augment"] = ",".join(_augment_item(*item) for item in augment.items() if item[1])
    off = {"patience": 0, "validation": "0", "scale": "none"}
    return {name: value for name, value in (off | flags).items() if value not in (None, SEPARATE)}


def _augment_item(name: str, value: Any) -> str:
    if value is True or value == "auto":
        return name
    return f"{name}:{'x'.join(map(str, value)) if name == 'crop' else value}"
