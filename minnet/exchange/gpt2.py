"""GPT-2's published weights, named as Hugging Face's transformers names them."""

from collections.abc import Mapping
from typing import Any

from minnet.advice import advice, phrase
from minnet.errors import DataError, UsageError
from minnet.layers import Attention
from minnet.model.model import Model
from minnet.nets.network import as_numbers
from minnet.nets.ready_made import GPT2_SIZES, transformer

BLOCK = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
HEAD_WIDTH = 64  # in every published size. The weights do not show it


def gpt2_prefix(state: Mapping[str, Any]) -> str | None:
    """What comes before each name, if these are such weights."""
    return next((p for p in ("", "transformer.") if f"{p}wte.weight" in state), None)


def set_gpt2(model: Model, state: Mapping[str, Any], prefix: str) -> None:
    """One tensor at a time. A model of a shorter length takes the first positions."""

    def tensor(name: str) -> Any:
        if prefix + name not in state:
            raise DataError(f"the weights have no {prefix}{name}, so they are not all of a GPT-2")
        return as_numbers(name, state[prefix + name])

    layers = sum(str(key).endswith(".ln_1.weight") for key in state)
    length, width = tensor("wpe.weight").shape
    _check_net(model, width, layers)
    parts = [f"h.{number}.{part}" for number in range(layers) for part in BLOCK] + ["ln_f"]
    names = ["wte.weight", "wpe.weight"] + [f"{p}.{n}" for p in parts for n in ("weight", "bias")]
    for slot, name in zip(model.network.slots, names, strict=True):
        array, wanted = tensor(name), slot.parameter.shape[0]
        if name == "wte.weight" and len(array) != wanted:
            raise DataError(
                f"these weights are for a vocabulary of {len(array):,} tokens, and the data's has "
                f"{wanted:,}. Read a text with the weights' own "
                + advice("tokenizer")
                + phrase(f", or give sequences vocabulary={len(array)}.", ".")
            )
        if name == "wpe.weight" and length < wanted:
            raise DataError(f"these weights are for a length of at most {length:,}, not {wanted:,}")
        array = array.T if name.startswith("h.") else array[:wanted]  # theirs are (inputs, outputs)
        model.network.load_state_dict(model.vector, {slot.key: array})


def _check_net(model: Model, width: int, layers: int) -> None:
    own = next((one for one in model.net.every_layer() if isinstance(one, Attention)), Attention(1))
    published = next((s for s in GPT2_SIZES.values() if s[:2] == (width, layers)), None)
    heads = width // HEAD_WIDTH if published or width % own.heads else own.heads
    if model.net != transformer(width, layers, max(1, heads), blockwise=own.blockwise):
        net = phrase(
            f"transformer({width}, {layers}, {heads})", f"transformer:{width},{layers},{heads}"
        )
        raise UsageError("these weights are named as GPT-2's, and the net must be " + net)
