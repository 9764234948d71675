"""Sizes a net for some data, and says clearly when the two do not fit."""

from minnet.advice import phrase
from minnet.data import Schema, Source
from minnet.errors import DataError, UsageError
from minnet.nets import Network, Sequential


def network_for(net: Sequential, schema: Schema, source: Source, like: Network | None) -> Network:
    """`like` is the network whose weights this one must be able to use."""
    network = like
    if schema.of_tokens != next(net.every_layer()).takes_tokens:
        raise UsageError(
            "tokens need a net that begins with Embedding(width), such as transformer()"
            if schema.of_tokens
            else "this net takes tokens, so its data must come from "
            + phrase("minnet.read_text or minnet.sequences", "a text file")
        )
    if like and schema.of_tokens and like.input_shape != source.x_shape:
        network = like.shortened(source.x_shape[0])
    elif schema.of_tokens and not like:
        network = Network(net, source.x_shape, schema.outputs, schema.dtype, (), schema.input_shape)
    if network is None or network.input_shape != source.x_shape:
        frozen = like.frozen_layers if like else ()  # they decide the order of the weights
        network = Network(net, source.x_shape, schema.outputs, schema.dtype, frozen)
    if like and [s.parameter for s in like.slots] != [s.parameter for s in network.slots]:
        raise DataError(
            f"these samples have shape {source.x_shape}, but the net's weights are sized for "
            f"{like.input_shape}. Resize them ("
            + phrase("read_images takes size=", "--size")
            + "), or use a net without Flatten."
        )
    if source.y_shape is not None:
        wanted = source.y_shape if schema.classes is None else (*source.y_shape, schema.outputs)
        if network.output_shape != wanted:
            _check_mask_size(schema, source, network)
            raise UsageError(
                f"the net gives outputs of shape {network.output_shape} for each sample, but the "
                f"targets need {wanted}. {_advice(network.output_shape, wanted)}"
            )
    return network


def _check_mask_size(schema: Schema, source: Source, network: Network) -> None:
    """Where the net keeps the images' size, it is the masks that do not fit."""
    images, masks = source.x_shape, source.y_shape
    if not schema.masks or network.output_shape[:2] != images[:2] or masks == images[:2]:
        return
    cure = "Give each mask its image's height and width."
    if masks == images[1:]:
        cure = "Channels come last: move them with np.moveaxis(x, 1, -1)."
    raise DataError(f"the images have shape {images}, but the masks {masks}. {cure}")


def _advice(given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if len(wanted) == 2:
        return "For a score for each token, end the net with Unembedding() or Dense()."
    if len(given) < len(wanted):
        return "Masks need a net that keeps the image's size, such as segnet(...) or unet(...)."
    if len(given) > len(wanted):
        return "For one label per image, use cnn(...), or end the net with Flatten() and Dense()."
    if given[:-1] != wanted[:-1]:
        return (
            "Undo each MaxPool with a MaxUnpool or an Upsample, and each stride with an Upsample."
        )
    return "Leave the last layer's width as None, to take it from the data."
