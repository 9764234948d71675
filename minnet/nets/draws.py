"""Random numbers without a generator.

Each is a hash of the run's seed, the step, the layer, the sample and the element. So a repeated
step, another chunking and another backend all draw the same ones.
"""

from functools import partial
from math import prod

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Batch, Tensor
from minnet.layers.base import Typed
from minnet.nets.builder import Builder, Node
from minnet.shapes import carve

KEYS = "random keys"
GOLDEN_RATIO = 0x9E3779B1  # about 2³² / φ: its multiples spread evenly over 32 bits
STEP_BITS = 40  # the seed goes above them


def tables(graph: Builder, node: Node, longest: int) -> dict[str, Tensor]:
    """What `fill` reads: 0, 1, 2, ..., and the layer's key, which is made anew for each batch."""
    counting = graph.counting(longest)
    layers = [site.index for site in graph.network.sites if site.layer.is_random]
    keys = Tensor(KEYS, (len(layers),), np.dtype(np.uint32), "scratch", resident=True)
    keys.per_batch = partial(_keys, layers)
    key = graph.tables.setdefault(KEYS, keys).view((1,), layers.index(node.site.index))
    return {"random counting": counting, "random key": key}


def scratch(shape: Shape) -> dict[str, Typed]:
    return {"random": Typed(shape, np.uint32), "random spare": Typed((prod(shape) + 1,), np.uint32)}


def _keys(layers: list[int], batch: Batch) -> Array:
    step = _mix_key((batch.seed << STEP_BITS) + batch.number)
    return np.array([_mix_key(step + layer) % 2**32 for layer in layers], np.uint32)


def fill(xp: Backend, arrays: dict[str, Array], sample: int, element: int) -> None:
    """Fill `arrays["random"]`, from that sample of the batch and that element of each on.

    It takes the rest of its `tables` and `scratch` out of `arrays`, which then suit the layer.
    """
    key, counting = arrays.pop("random key"), arrays.pop("random counting")
    out = arrays["random"].reshape(len(arrays["random"]), -1)
    spare = arrays.pop("random spare").reshape(-1)
    samples, elements = out.shape
    seeds, spare = carve(spare, samples, 1), spare[samples:]
    xp.add(counting[:samples, None], sample, out=seeds)
    xp.add(seeds, key, out=seeds)
    _mix(xp, seeds, spare)
    xp.add(counting[:elements], element % 2**32, out=out)
    xp.multiply(out, GOLDEN_RATIO, out=out)
    xp.bitwise_xor(out, seeds, out=out)
    _mix(xp, out, spare)


def _mix(xp: Backend, bits: Array, spare: Array) -> None:
    """Scramble uint32 values in place, with the constants of MurmurHash3's finaliser."""
    shifted = carve(spare, *bits.shape)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        xp.right_shift(bits, shift, out=shifted)
        xp.bitwise_xor(bits, shifted, out=bits)
        xp.multiply(bits, factor, out=bits)


def _mix_key(key: int) -> int:
    """Scramble a Python integer of any size into 64 bits, with SplitMix64's constants."""
    key %= 2**64 - 59  # a prime, so that the high bits count too
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        key = (key ^ key >> shift) * factor % 2**64
    return key ^ key >> 31
