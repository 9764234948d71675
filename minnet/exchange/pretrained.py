"""Published weights, named as torchvision, timm and Hugging Face's transformers name them.

VGG16's and ResNet-18's, trained on ImageNet, fill a net's first layers. GPT-2's fill all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minnet.advice import advice, phrase
from minnet.backend import Array
from minnet.data.scaling import Scaling
from minnet.errors import DataError, UsageError
from minnet.layers import Attention, Conv2d, Dense, Layer
from minnet.model.model import Model
from minnet.nets import resnet18, segnet, transformer
from minnet.nets.network import as_numbers
from minnet.notices import announce, counted

# The weights expect (pixel / 255 - mean) / deviation, for red, green and blue.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])
NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")

GPT2_KEYS = ["wte.weight", "wpe.weight"]  # the first two, by which its weights are known
GPT2_BLOCK = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
# By the width and layers of each published size: its heads, which the weights do not show.
GPT2_HEADS = {(768, 6): 12, (768, 12): 12, (1024, 24): 16, (1280, 36): 20, (1600, 48): 25}


@dataclass(frozen=True)
class Encoder:
    """The first layers of a published net, in which a batch norm follows each convolution."""

    name: str
    layers: list[Layer]  # as minnet has them, in the order that they run
    pairs: list[tuple[str, str]]  # the published names of each convolution and its batch norm
    has_biases: bool  # the published convolutions do
    classifier: str | None  # the published name of a dense layer that may follow
    nets: str  # minnet's own that begin with it

    @property
    def keys(self) -> list[str]:
        """Those by which its weights are known."""
        return [f"{name}.weight" for pair in self.pairs for name in pair]


def _vgg16() -> Encoder:
    layers = list(segnet("vgg16").every_layer())[:43]  # numbered as torchvision's `features`
    convolutions = [number for number, layer in enumerate(layers) if isinstance(layer, Conv2d)]
    pairs = [(f"features.{number}", f"features.{number + 1}") for number in convolutions]
    nets = phrase('minnet.segnet("vgg16")', "segnet:vgg16")
    return Encoder("vgg16_bn", layers, pairs, has_biases=True, classifier=None, nets=nets)


def _resnet18() -> Encoder:
    pairs = [("conv1", "bn1")]
    for stage in (1, 2, 3, 4):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            pairs += [(f"{block}.conv{n}", f"{block}.bn{n}") for n in (1, 2)]
            if stage > 1 and block.endswith("0"):
                pairs.append((f"{block}.downsample.0", f"{block}.downsample.1"))
    layers = list(resnet18().every_layer())[:-2]
    nets = phrase('minnet.resnet18() or minnet.unet("resnet18")', "resnet18 or unet:resnet18")
    return Encoder("resnet18", layers, pairs, has_biases=False, classifier="fc", nets=nets)


ENCODERS = (_vgg16(), _resnet18())


def set_encoder(model: Model, encoder: Encoder, state: Mapping[str, Any]) -> None:
    """The layers after the encoder keep their first values, but for a classifier that fits."""
    sites = model.network.sites[: len(encoder.layers)]
    _check(model, encoder, state)
    convolutions = [site for site in sites if isinstance(site.layer, Conv2d)]
    for site, (conv, norm) in zip(convolutions, encoder.pairs, strict=True):
        size, _, inputs, outputs = site.slots["weight"].parameter.shape
        shape = (outputs, inputs if site.index else 3, size, size)
        filters, bias = _tensor(encoder, state, f"{conv}.weight", shape), np.zeros(outputs)
        if encoder.has_biases:
            bias = _tensor(encoder, state, f"{conv}.bias", (outputs,))
        if inputs == 1:
            filters, bias = _in_greys_units(filters, bias)
        if inputs != filters.shape[1]:
            filters = for_bands(filters, inputs)
        own = {n: _tensor(encoder, state, f"{norm}.{n}", (outputs,)) for n in NORM_PARAMETERS}
        # Batch norm sees conv + bias - mean, so a convolution needs no bias of its own.
        own["running_mean"] -= bias
        weights = {sites[site.index + 1].slots[name].key: array for name, array in own.items()}
        model.network.load_state_dict(model.vector, weights | {site.slots["weight"].key: filters})
    what = _set_classifier(model, encoder, state)
    announce(f"The encoder starts from {encoder.name}'s weights{what}. " + _scale(model))


def _check(model: Model, encoder: Encoder, state: Mapping[str, Any]) -> None:
    layers = [site.layer for site in model.network.sites[: len(encoder.layers)]]
    if layers != encoder.layers:
        raise UsageError(
            f"these weights are named as {encoder.name}'s ({encoder.pairs[0][0]}.weight), so the "
            "net must be " + encoder.nets + ", or begin with the same encoder"
        )
    if (channels := model.schema.input_shape[-1]) == 2:
        raise DataError(
            f"{encoder.name} takes grey, colour or more bands, and these have {channels} channels"
        )
    # A deeper net of the same family, such as ResNet-34, has all the same names and more.
    known = {name for pair in encoder.pairs for name in pair}
    stages = {name.partition(".")[0] for name in known}
    for key in map(str, state):
        if key.partition(".")[0] in stages and key.rpartition(".")[0] not in known:
            raise DataError(f"the weights have {key}, so they are not {encoder.name}'s")


def _set_classifier(model: Model, encoder: Encoder, state: Mapping[str, Any]) -> str:
    """Returns the words that say what became of it."""
    rest = [site for site in model.network.sites[len(encoder.layers) :] if site.slots]
    given = state.get(f"{encoder.classifier}.weight") if encoder.classifier else None
    if given is None or len(rest) != 1 or not isinstance(rest[0].layer, Dense):
        return ""
    slots = rest[0].slots
    if tuple(np.shape(given)) != slots["weight"].parameter.shape:
        return f", with a new last layer for {counted(rest[0].output_shape[0], 'output')}"
    weights = {
        slot.key: _tensor(encoder, state, f"{encoder.classifier}.{name}", slot.parameter.shape)
        for name, slot in slots.items()
    }
    model.network.load_state_dict(model.vector, weights)
    return ", as does the last layer"


def _scale(model: Model) -> str:
    """Folding this into the first filters would be wrong at the border, whose zeros come later."""
    schema, pixels = model.schema, np.dtype(model.schema.input_dtype)
    if schema.scale != "auto" or pixels.kind != "u":
        return (
            "They expect pixels from 0 to 1, less ImageNet's mean and over its deviation; minnet "
            "does that itself only for integer images with " + advice("scale", "auto") + "."
        )
    mean, deviation, white = IMAGENET_MEAN, IMAGENET_DEVIATION, np.iinfo(pixels).max
    if schema.input_shape[-1] == 1:
        mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
    more = (0, schema.input_shape[-1] - len(mean))
    mean, deviation = np.pad(mean, more, "mean"), np.pad(deviation, more, "mean")
    model.schema = replace(schema, inputs=Scaling(white * mean, 1 / (white * deviation)))
    return "Inputs are normalised as for ImageNet."


def for_bands(filters: Array, bands: int) -> Array:
    """Filters (K, 3, k, k) for colour, adapted so that they begin by seeing the same picture."""
    how = "added up" if bands == 1 else "given to the first three, and the others start from zero"
    announce(
        f"The first convolution's weights are for 3 channels, and these images have "
        f"{counted(bands, 'band')}, so they are {how}."
    )
    if bands == 1:
        return filters.sum(axis=1, keepdims=True, dtype=np.float64)
    return np.pad(filters, ((0, 0), (0, bands - 3), (0, 0), (0, 0)))


def _in_greys_units(filters: Array, bias: Array) -> tuple[Array, Array]:
    """For channels that are all normalised as grey is. It holds away from the image's border."""
    gain = IMAGENET_DEVIATION.mean() / IMAGENET_DEVIATION  # colour = gain * grey + offset
    offset = (IMAGENET_MEAN.mean() - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return filters * gain[:, None, None], bias + np.einsum("ocyx,c->o", filters, offset)


def _tensor(encoder: Encoder, state: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Array:
    given = state.get(key)
    array = None if given is None else as_numbers(key, given)
    if array is None or array.shape != shape:
        found = "" if array is None else f", but one of {array.shape}"
        raise DataError(
            f"the weights have no {key} of shape {shape}{found}. They must be those of "
            f"torchvision's {encoder.name}."
        )
    return array.astype(np.float64)


def set_gpt2(model: Model, state: Mapping[str, Any], head: Any) -> None:
    """One tensor at a time. A shorter model takes the first positions. `head` is any last layer."""

    def tensor(name: str) -> Array:
        if name not in state:
            raise DataError(f"the weights have no {name}, so they are not all of a GPT-2")
        return as_numbers(name, state[name])

    layers = sum(str(key).endswith(".ln_1.weight") for key in state)
    length, width = tensor("wpe.weight").shape
    _check_gpt2(model, width, layers)
    if head is not None and not np.array_equal(as_numbers("lm_head", head), tensor("wte.weight")):
        raise DataError("the weights' lm_head differs from their wte, and this net ties the two")
    parts = [f"h.{number}.{part}" for number in range(layers) for part in GPT2_BLOCK] + ["ln_f"]
    names = GPT2_KEYS + [f"{part}.{name}" for part in parts for name in ("weight", "bias")]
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


def _check_gpt2(model: Model, width: int, layers: int) -> None:
    own = next((one for one in model.net.every_layer() if isinstance(one, Attention)), Attention(1))
    heads = GPT2_HEADS.get((width, layers), 1 if width % own.heads else own.heads)
    if model.net != transformer(width, layers, heads, blockwise=own.blockwise):
        sizes = f"{width}, {layers}, {heads}"
        net = phrase(f"transformer({sizes})", f"transformer:{sizes.replace(' ', '')}")
        raise UsageError("these weights are named as GPT-2's, and the net must be " + net)
