"""NumPy's table."""

from functools import partial

from minnet.layers import GELU, BatchNorm, Conv2d, Dense, Embedding, LayerNorm, ReLU, Skip, Upsample
from minnet.nets.builder import Table
from minnet.tuned import batchnorm, chains, softmax, vocabulary
from minnet.tuned.cpu import dense, tiling, transformer

MOST_ROWS = 4096  # in a block of the loss, however few the classes: each has a dozen values

TABLE = Table(
    chains={
        (Skip, Conv2d): tiling.read_both_branches,
        (Upsample, Conv2d): tiling.upsample_in_tiles,
        **chains.CHAINS,
    },
    layers={
        **chains.LAYERS,
        Embedding: partial(vocabulary.Lookup, by_index=True),
        Conv2d: tiling.convolution,
        Dense: dense.ByUnits,
        BatchNorm: batchnorm.Affine,
        LayerNorm: transformer.Normalised,
        GELU: transformer.gelu,
        ReLU: chains.MaskedReLU,
    },
    loss=partial(softmax.add_class_loss, most_rows=MOST_ROWS),
)
