"""The layers, each written as a textbook has it, and `Layer` for writing your own in the same way.

Arrays have samples first and channels last. A name with a `d` is the loss's gradient with respect
to the one without.
"""

from minnet.layers.activations import GELU, Dropout, ReLU, Sigmoid, Tanh
from minnet.layers.attention import Attention
from minnet.layers.base import Layer, Parameter, Typed
from minnet.layers.branches import Residual, Skip
from minnet.layers.convolution import Conv2d
from minnet.layers.dense import Dense, Flatten
from minnet.layers.embedding import Embedding, Unembedding
from minnet.layers.normalisation import BatchNorm, LayerNorm
from minnet.layers.pooling import GlobalAvgPool, MaxPool, MaxUnpool, Upsample

__all__ = [
    "GELU",
    "Attention",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "MaxUnpool",
    "Parameter",
    "ReLU",
    "Residual",
    "Sigmoid",
    "Skip",
    "Tanh",
    "Typed",
    "Unembedding",
    "Upsample",
]
