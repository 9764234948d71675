"""The layers, each written as a textbook has it, and `Layer` for writing your own in the same way.

Arrays have samples first and channels last. A name with a `d` is the loss's gradient with respect
to the one without.
"""

from minnet.layers.activations import (
    GELU,
    ChannelDropout,
    Dropout,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from minnet.layers.attention import Attention
from minnet.layers.base import Layer, Parameter, Typed
from minnet.layers.branches import Residual, Skip
from minnet.layers.convolution import Conv2d, ConvTranspose2d
from minnet.layers.dense import Dense, Flatten, Projection
from minnet.layers.embedding import Embedding, Unembedding
from minnet.layers.normalisation import BatchNorm, GroupNorm, LayerNorm, Standardise
from minnet.layers.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool, MaxUnpool
from minnet.layers.resizing import Pad, Resize, Upsample
from minnet.layers.sequential import OnlySize, Reuse

__all__ = [
    "GELU",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "ChannelDropout",
    "Conv2d",
    "ConvTranspose2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "MaxUnpool",
    "OnlySize",
    "Pad",
    "Parameter",
    "Projection",
    "ReLU",
    "Residual",
    "Resize",
    "Reuse",
    "SiLU",
    "Sigmoid",
    "Skip",
    "Softmax",
    "Standardise",
    "Tanh",
    "Typed",
    "Unembedding",
    "Upsample",
]
