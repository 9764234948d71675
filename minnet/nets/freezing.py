"""Which layers `freeze=` names."""

from collections.abc import Iterable
from itertools import accumulate
from numbers import Integral
from typing import Any

from minnet.advice import advice
from minnet.errors import UsageError
from minnet.layers.sequential import Position
from minnet.nets.sites import Site
from minnet.notices import some

ENCODER = "encoder"


def frozen_positions(sites: list[Site], freeze: Any) -> list[Position]:
    """`freeze` is None, "encoder", a prefix of keys such as "3.body", or a list of those."""
    prefixes = _prefixes(freeze)
    if not prefixes:
        return []
    weighted = [site for site in sites if site.slots]
    encoder_end = _encoder_end(sites) if ENCODER in prefixes else 0
    unused, frozen = prefixes - {ENCODER}, []
    for site in weighted:
        named = {slot.key: prefixes & _beginnings(slot.key) for slot in site.slots.values()}
        unused = unused.difference(*named.values())
        trained = [slot.key for slot in site.slots.values() if slot.parameter.trained]
        if site.index < encoder_end or all(named[key] for key in trained or named):
            frozen.append(site.position)
        elif any(named.values()):
            whole = advice("freeze", str(site.position))
            raise UsageError("a layer is frozen whole or not at all, so write " + whole)
    if unused:
        raise UsageError(
            advice("freeze", min(unused)) + f' names no weights. Give "{ENCODER}", or how their '
            f"keys begin: this net has weights at {some([str(s.position) for s in weighted], 8)}."
        )
    if len(frozen) in (0, len(weighted)):
        problem = "leaves no weights to train" if frozen else "finds no layer before the last"
        raise UsageError(advice("freeze", freeze) + f" {problem}")
    return frozen


def _prefixes(freeze: Any) -> set[str]:
    if freeze is None or freeze is False:
        return set()
    several = isinstance(freeze, Iterable) and not isinstance(freeze, str)
    items = list(freeze) if several else [freeze]
    if any(isinstance(item, bool) or not isinstance(item, str | Integral) for item in items):
        raise UsageError(
            f'freeze takes "{ENCODER}", or how keys begin, as in ["0", "3.body"]; not {freeze!r}'
        )
    return {str(item).removesuffix(".") for item in items}


def _beginnings(key: str) -> set[str]:
    """Whole parts only, so that "1" does not name layer 10."""
    return set(accumulate(key.split("."), "{}.{}".format))


def _encoder_end(sites: list[Site]) -> int:
    """The index of the first layer to enlarge the image, or else of the last with weights."""
    grown = (s for s in sites if len(s.input_shape) == len(s.output_shape) == 3)
    decoder = (
        s.index for s in grown if s.row_scale > 1 or s.output_shape[0] > 1.5 * s.input_shape[0] + 1
    )
    return next(decoder, max(site.index for site in sites if site.slots))
