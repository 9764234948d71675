"""A GPU's table. Start with steps.py, which says how a few lines of CUDA C become a step."""

from minnet import layers
from minnet.nets.forms import Table
from minnet.tuned import chains, side_by_side, vocabulary
from minnet.tuned.cuda import (
    attention,
    batchnorm,
    elementwise,
    losses,
    norms,
    pooling,
    tiled,
    updates,
)

TABLE = Table(
    chains={
        **{pair: rule for pair, rule in chains.CHAINS.items() if pair[0] is not layers.Dense},
        (layers.BatchNorm, layers.ReLU): batchnorm.with_relu,
    },
    layers={
        layers.Conv2d: tiled.quickest,
        layers.ConvTranspose2d: side_by_side.transposed,
        layers.BatchNorm: batchnorm.Normalised,
        layers.LayerNorm: norms.Norm,
        layers.GroupNorm: norms.Norm,
        layers.Attention: attention.OnTheCard.form,
        layers.ReLU: elementwise.relu,
        layers.Tanh: elementwise.tanh,
        layers.Sigmoid: elementwise.sigmoid,
        layers.LeakyReLU: elementwise.leaky_relu,
        layers.SiLU: elementwise.silu,
        layers.GELU: elementwise.gelu,
        layers.Dropout: elementwise.dropout,
        layers.Flatten: chains.View,
        layers.Residual: elementwise.Sum,
        layers.Skip: elementwise.skip,
        layers.MaxPool: pooling.pooling,
        layers.AvgPool: pooling.pooling,
        layers.MaxUnpool: pooling.doubling,
        layers.Upsample: pooling.doubling,
        layers.Embedding: elementwise.Lookup,
        layers.Unembedding: vocabulary.Scores,
    },
    loss=losses.replace_loss,
    update=updates.stand_in,
)
