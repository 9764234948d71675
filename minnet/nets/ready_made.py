"""The nets that come with minnet."""

from collections.abc import Iterable, Sequence
from numbers import Integral

from minnet.errors import UsageError
from minnet.layers import (
    GELU,
    Attention,
    BatchNorm,
    Conv2d,
    Dense,
    Embedding,
    Flatten,
    GlobalAvgPool,
    Layer,
    LayerNorm,
    MaxPool,
    MaxUnpool,
    ReLU,
    Residual,
    Sigmoid,
    Skip,
    Tanh,
    Unembedding,
    Upsample,
)
from minnet.layers.sequential import Sequential

ACTIVATIONS = {"tanh": Tanh, "relu": ReLU, "sigmoid": Sigmoid}
VGG16_ENCODER = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
VGG16_DECODER = ((512, 512, 512), (512, 512, 256), (256, 256, 128), (128, 64), (64,))
RESNET18_DECODER = (16, 32, 64, 128)  # the widths after each skip, from the largest image down
GPT2_SIZES = {"gpt2": (768, 12, 12), "distilgpt2": (768, 6, 12)}  # width, layers and heads


def feedforward(hidden: int | Sequence[int] = 10, activation: str = "tanh") -> Sequential:
    """Dense layers of these widths, then one with as many outputs as the data has."""
    if isinstance(activation, int):
        raise UsageError(f"give the widths as one tuple: feedforward(({hidden}, {activation}))")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise UsageError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    layers: list[Layer] = []
    for width in _widths(hidden):
        layers += [Dense(width), ACTIVATIONS[activation]()]
    return Sequential(*layers, Dense())


def cnn(widths: int | Sequence[int] = (32, 64), batch_norm: bool = False) -> Sequential:
    """A 3x3 convolution, ReLU and pool for each width, then one dense layer."""
    if isinstance(batch_norm, int) and batch_norm > 1:
        raise UsageError(f"give the widths as one tuple: cnn(({widths}, {batch_norm}))")
    layers: list[Layer] = []
    for width in _widths(widths):
        layers += _normalised(width, 3) if batch_norm else [Conv2d(width), ReLU()]
        layers.append(MaxPool())
    return Sequential(*layers, Flatten(), Dense())


def segnet(kind: str | int | Sequence[int] = "basic") -> Sequential:
    """SegNet: "basic", "vgg16", or a small one by widths.

    Badrinarayanan, Kendall and Cipolla, "SegNet: A Deep Convolutional Encoder-Decoder
    Architecture for Image Segmentation" (arXiv:1511.00561).
    """
    if not isinstance(kind, str):
        widths = _widths(kind)
        decoder = [[width] for width in reversed(widths[:1] + widths[:-1])]
        return _segnet([[width] for width in widths], decoder, size=3, head=1)
    if kind == "basic":
        return _segnet([[64]] * 4, [[64]] * 4, size=7, head=1, decoder_relu=False)
    if kind == "vgg16":
        return _segnet(VGG16_ENCODER, VGG16_DECODER, size=3, head=3)
    raise UsageError(f'segnet takes "basic", "vgg16" or widths such as (16, 32), not {kind!r}')


def _segnet(
    encoder: Sequence[Sequence[int]],
    decoder: Sequence[Sequence[int]],
    size: int,
    head: int,
    decoder_relu: bool = True,
) -> Sequential:
    layers: list[Layer] = []
    for stage in encoder:
        for width in stage:
            layers += _normalised(width, size)
        layers.append(MaxPool())
    for stage in decoder:
        layers.append(MaxUnpool())
        for width in stage:
            layers += _normalised(width, size, decoder_relu)
    return Sequential(*layers, Conv2d(None, head))


def unet(widths: str | int | Sequence[int] = (16, 32, 64, 128)) -> Sequential:
    """A U-Net with a level for each width, or with "resnet18" as its encoder.

    Ronneberger, Fischer and Brox, "U-Net: Convolutional Networks for Biomedical Image
    Segmentation" (arXiv:1505.04597). This one pads its convolutions, normalises them, and
    upsamples by repeating pixels.
    """
    if isinstance(widths, str):
        if widths != "resnet18":
            raise UsageError(f'unet takes "resnet18" or widths such as (16, 32), not {widths!r}')
        layers = _u_shape(_resnet18_levels(), RESNET18_DECODER)
        layers += [Upsample(), *_double(RESNET18_DECODER[0])]  # its first level is at half size
        return Sequential(*layers, Conv2d(None, 1))
    if not (widths := _widths(widths)):
        raise UsageError("unet needs at least one width")
    levels = [_double(widths[0]), *([MaxPool(), *_double(width)] for width in widths[1:])]
    return Sequential(*_u_shape(levels, widths[:-1]), Conv2d(None, 1))


def resnet18() -> Sequential:
    """The 18-layer classifier of He, Zhang, Ren and Sun (arXiv:1512.03385)."""
    layers = [layer for level in _resnet18_levels() for layer in level]
    return Sequential(*layers, GlobalAvgPool(), Dense())


def transformer(
    width: int | str = 128, layers: int = 4, heads: int = 4, *, blockwise: bool = True
) -> Sequential:
    """GPT-2's architecture, for `sequences` and `read_text`. "gpt2" and "distilgpt2" name sizes.

    Radford and others, "Language Models are Unsupervised Multitask Learners" (2019). It has no
    dropout. `blockwise` is as for `Attention`.
    """
    if isinstance(width, str):
        if width not in GPT2_SIZES:
            raise UsageError(f'transformer takes "gpt2", "distilgpt2" or a width, not {width!r}')
        width, layers, heads = GPT2_SIZES[width]
    if isinstance(layers, bool) or not isinstance(layers, Integral) or layers < 1:
        raise UsageError(f"transformer: layers must be a whole number from 1 up, not {layers!r}")
    embedding, attention = Embedding(width), Attention(heads, blockwise=blockwise)
    attention.output_shape((1, width))  # which checks the two against each other
    block = Sequential(
        Residual(LayerNorm(), attention),
        Residual(LayerNorm(), Dense(4 * width), GELU(approximate=True), Dense(width)),
    )
    return Sequential(embedding, *[block] * layers, LayerNorm(), Unembedding())


def _u_shape(encoder: Sequence[list[Layer]], decoder: Sequence[int]) -> list[Layer]:
    """Built from the bottom up: each level holds all those below it in a Skip."""
    layers = encoder[-1]
    for level, width in zip(encoder[-2::-1], reversed(decoder), strict=True):
        layers = [*level, Skip(*layers, Upsample()), *_double(width)]
    return layers


def _resnet18_levels() -> list[list[Layer]]:
    """Each begins by halving the image."""
    levels = [_normalised(64, 7, stride=2), [MaxPool(3), *_residual(64), *_residual(64)]]
    return levels + [[*_residual(width, 2), *_residual(width)] for width in (128, 256, 512)]


def _residual(width: int, stride: int = 1) -> list[Layer]:
    body = _normalised(width, 3, stride=stride) + _normalised(width, 3, relu=False)
    shortcut = _normalised(width, 1, relu=False, stride=stride) if stride > 1 else []
    return [Residual(*body, shortcut=shortcut), ReLU()]


def _double(width: int) -> list[Layer]:
    return _normalised(width, 3) + _normalised(width, 3)


def _normalised(width: int, size: int, relu: bool = True, stride: int = 1) -> list[Layer]:
    """Batch norm would cancel a bias, so the convolution has none."""
    return [Conv2d(width, size, stride, bias=False), BatchNorm(), *([ReLU()] if relu else [])]


def _widths(widths: int | Iterable[int]) -> list[int]:
    return list(widths) if isinstance(widths, Iterable) else [widths]
