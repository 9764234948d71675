"""From the text of a flag to the value of an option."""

import csv
import re
from collections.abc import Iterable

from minnet.errors import UsageError
from minnet.nets import Sequential, cnn, feedforward, resnet18, segnet, transformer, unet
from minnet.nets.ready_made import GPT2_SIZES

NETS = (
    "feedforward:10, feedforward:256,128, cnn:32,64, resnet18, unet:16,32,64,128, unet:resnet18, "
    "segnet:basic, segnet:vgg16, segnet:16,32, "
    "transformer:128,4,4 (width, layers, heads) or transformer:distilgpt2"
)


def parse_net(text: str, activation: str | None, batch_norm: bool) -> Sequential:
    family, _, detail = text.strip().lower().partition(":")
    if activation is not None and family != "feedforward":
        raise UsageError(f"--activation is for feedforward nets, and this is {text!r}")
    if batch_norm and family != "cnn":
        raise UsageError(f"--batch-norm is for cnn nets, and this is {text!r}")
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
        raise UsageError(f"--net takes a net such as {NETS}; not {text!r}")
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


def number_or_text(text: str) -> int | str:
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text


def means_none(text: str) -> bool:
    return text.lower() in ("none", "false")


def parse_header(text: str) -> bool | int:
    answers = {"yes": True, "true": True, "no": False, "false": False, "none": False}
    header = answers.get(text.lower(), number_or_text(text))
    if isinstance(header, str) or header < 0:
        raise UsageError(f"--header is yes, no or the position of its line from 0, not {text!r}")
    return header


def parse_class_weights(text: str) -> str | list[float] | None:
    if means_none(text):
        return None
    if text in ("balanced", "median"):
        return text
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(
            f"--class-weights is balanced, median or a number for each class, as in 1,9; "
            f"not {text!r}"
        ) from None


def parse_force(texts: Iterable[str]) -> dict[str, str]:
    choices = {}
    for text in items(texts):
        tensor, equals, choice = text.partition("=")
        if not equals:
            raise UsageError(f"--force takes TENSOR=CHOICE, as in 0.conv2d.out=spill; not {text!r}")
        choices[tensor] = choice
    return choices
