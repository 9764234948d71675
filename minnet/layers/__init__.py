"""The layers, each written as a textbook has it, and `Layer` for writing your own in the same way.

Arrays have samples first and channels last. A name with a `d` is the loss's gradient with respect
to the one without.
"""

from minnet.layers.activations import GELU, Dropout, ReLU, Sigmoid, Tanh
from minnet.layers.base import Layer, Parameter, Typed
from minnet.layers.branches import Residual, Skip
from minnet.layers.convolution import Conv2d
from minnet.layers.dense import Dense, Flatten
from minnet.layers.normalisation import BatchNorm, LayerNorm
from minnet.layers.pooling import GlobalAvgPool, MaxPool, MaxUnpool, Upsample

__all__ = [
    "GELU",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "Dropout",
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
    "Upsample",
]
