"""From layers to steps, and the ready-made nets.

sites.py, network.py   a net meets its data: every shape, and one flat vector of weights
graph.py               walks the layers forward and back, and has each write its steps
forms.py, plain.py     the steps of a layer as it is written; tuned/ has quicker ones for some
blocks.py              cuts a step's work into pieces that fit the cache
scoring.py, heads.py   what follows the last layer: the loss (with scorers.py), or a prediction
"""

from minnet.layers.sequential import Position, Sequential
from minnet.nets.graph import Graph
from minnet.nets.network import Network
from minnet.nets.ready_made import cnn, feedforward, resnet18, segnet, transformer, unet

__all__ = [
    "Graph",
    "Network",
    "Position",
    "Sequential",
    "cnn",
    "feedforward",
    "resnet18",
    "segnet",
    "transformer",
    "unet",
]
