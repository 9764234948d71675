"""NumPy's table."""

from minnet import layers
from minnet.nets.forms import Table
from minnet.tuned import attention, batchnorm, chains, side_by_side, vocabulary
from minnet.tuned.chains import written_as
from minnet.tuned.cpu import convolution, dense, elementwise, pooling

TABLE = Table(
    chains={
        (layers.Skip, layers.Conv2d): convolution.read_both_branches,
        (layers.Upsample, layers.Conv2d): convolution.upsample_in_tiles,
        **chains.CHAINS,
    },
    layers={
        layers.Dense: dense.ByUnits,
        layers.Conv2d: convolution.quickest,
        layers.ConvTranspose2d: side_by_side.transposed,
        layers.BatchNorm: batchnorm.Affine,
        layers.LayerNorm: written_as(elementwise.Normalised),
        layers.Attention: attention.InTiles.form,
        layers.ReLU: written_as(elementwise.Masked, room=2),
        layers.GELU: elementwise.gelu,
        layers.Dropout: lambda graph, node: None if graph.training else chains.View(graph, node),
        layers.Flatten: chains.View,
        layers.Residual: chains.Sum,
        layers.MaxPool: pooling.max_pool,
        layers.MaxUnpool: written_as(pooling.Unpool, pooling.ROOM),
        layers.Embedding: vocabulary.Lookup,
        layers.Unembedding: vocabulary.Scores,
    },
)
