"""Where PyTorch lays out a layer's weights differently. Model files keep them in its order."""

from minnet.backend import Array, Shape
from minnet.layers import BatchNorm, Conv2d, ConvTranspose2d, Dense, Flatten, LayerNorm
from minnet.nets.sites import INPUT, Site


def in_pytorch_order(
    site: Site, name: str, array: Array, image: Shape | None
) -> tuple[Array, Shape]:
    """A view of a parameter with its elements in PyTorch's order, and PyTorch's shape for it.

    `image` is what the layer's input was before it was flattened.
    """
    match site.layer, name:
        case Conv2d() | ConvTranspose2d(), "weight":
            view = array.transpose(3, 2, 0, 1)
            return view, view.shape
        case Dense(), "weight":
            image = site.input_shape if len(site.input_shape) == 3 else image
            return _channels_first(array, image), array.shape
        case BatchNorm() | LayerNorm(), _:
            return _channels_first(array, image), array.shape
    return array, array.shape


def flattened_images(sites: list[Site]) -> list[Shape | None]:
    """For each site, the image whose elements its input still has in order, if it is one."""
    after: dict[int, Shape | None] = {INPUT: None}
    for site in sites:
        after[site.index] = after[site.inputs[0]]
        if isinstance(site.layer, Flatten) and len(site.input_shape) == 3:
            after[site.index] = site.input_shape
        elif isinstance(site.layer, Dense) or site.output_shape != site.input_shape:
            after[site.index] = None
    return [after[site.inputs[0]] for site in sites]


def _channels_first(array: Array, image: Shape | None) -> Array:
    """A view whose last axis, if it is a flattened image, runs in PyTorch's (C, H, W) order."""
    if image is None:
        return array
    height, width, channels = image
    return array.reshape(*array.shape[:-1], height * width, channels).swapaxes(-1, -2)
