"""A GPU's table."""

from functools import partial

from minnet.layers import BatchNorm, Conv2d, Dense
from minnet.nets.builder import Table
from minnet.tuned import batchnorm, chains, columns, softmax

TABLE = Table(
    chains={pair: rule for pair, rule in chains.CHAINS.items() if pair[0] is not Dense},
    layers={**chains.LAYERS, Conv2d: columns.Columns, BatchNorm: batchnorm.Affine},
    loss=partial(softmax.add_class_loss, most_rows=2**31),
)
