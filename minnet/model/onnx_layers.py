"""Each built-in layer as ONNX nodes.

ONNX's layers take images as (n, C, H, W), so the graph moves the channels first on the way in,
and last again on the way out.
"""

from typing import Any

import numpy as np

from minnet import layers
from minnet.backend import Array, Shape
from minnet.errors import UsageError
from minnet.nets import Network
from minnet.nets.sites import INPUT, Site

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Writer:
    """Collects a graph's nodes and constants. A value in the graph is known by its name."""

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: dict[str, Array] = {}  # views, not copies
        self.scope = "input"  # begins each new name, to show where it belongs

    def op(self, kind: str, *inputs: str | Array, name: str = "", **attributes: Any) -> str:
        """Add a node, and return its output. An input that is an array becomes a constant."""
        name = name or f"{self.scope}/{kind}_{len(self.nodes)}"
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, values: Array) -> str:
        name = f"{self.scope}/constant_{len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return name


class Layers:
    def __init__(self, writer: Writer, network: Network, vector: Array) -> None:
        self.writer, self.op, self.network, self.vector = writer, writer.op, network, vector
        self.outputs: dict[int, str] = {}  # by the layer's index
        self.indices: dict[Site, str] = {}  # of the pools that are undone

    def through(self, x: str) -> str:
        """The net's output for x, both with their channels last."""
        self.outputs[INPUT] = self._moved(x, self.network.input_shape, CHANNELS_FIRST)
        for site in self.network.sites:
            self.writer.scope = site.name
            x = self._layer(site, *(self.outputs[index] for index in site.inputs))
            self.outputs[site.index] = x
        self.writer.scope = "output"
        return self._moved(x, self.network.output_shape, CHANNELS_LAST)

    def _layer(self, site: Site, x: str, *other: str) -> str:
        op, weights = self.op, [slot.of(self.vector) for slot in site.slots.values()]
        match None if site.layer.written_by_user else site.layer:
            case layers.Dense():
                return op("Gemm", self._flat(x, site.input_shape), *weights, transB=1)
            case layers.Conv2d(_, size, stride):
                filters, pads = weights[0].transpose(3, 2, 0, 1), [size // 2] * 4
                return op("Conv", x, filters, *weights[1:], pads=pads, strides=[stride] * 2)
            case layers.BatchNorm(eps):
                return op("BatchNormalization", x, *weights, epsilon=eps)
            case layers.ReLU():
                return op("Relu", x)
            case layers.Tanh():
                return op("Tanh", x)
            case layers.Sigmoid():
                return op("Sigmoid", x)
            case layers.Dropout():
                return x
            case layers.Flatten():
                return self._flat(x, site.input_shape)
            case layers.GlobalAvgPool():
                return op("Flatten", op("GlobalAveragePool", x))
            case layers.MaxPool(size):
                return self._pool(site, x, size)
            case layers.MaxUnpool():
                return self._unpool(site, x)
            case layers.Upsample():
                return self._upsample(site, x)
            case layers.Residual():
                return op("Add", x, *other)
            case layers.Skip():
                return op("Concat", x, *other, axis=1)
        raise UsageError(
            f"layer {site.position}, {type(site.layer).__name__}, is your own Python code, which "
            "ONNX cannot hold. Only minnet's built-in layers can be exported."
        )

    def _pool(self, site: Site, x: str, size: int) -> str:
        pads = [size - 2, size - 2, 1, 1]  # above, left, below, right: an odd side rounds up
        y = self.op("MaxPool", x, kernel_shape=[size] * 2, strides=[2, 2], pads=pads)
        if site.is_undone:
            self.indices[site] = f"{site.name}/indices"
            self.writer.nodes[-1].output.append(self.indices[site])
        return y

    def _unpool(self, site: Site, x: str) -> str:
        """An index counts through the pool's whole input, so this scatters into flat zeros."""
        assert site.undone
        op, before = self.op, self.outputs[site.undone.inputs[0]]
        zeros = op("ConstantOfShape", op("Reshape", op("Size", before), [1]))
        places, values = op("Reshape", self.indices[site.undone], [-1]), op("Reshape", x, [-1])
        return op("Reshape", op("ScatterElements", zeros, places, values), op("Shape", before))

    def _upsample(self, site: Site, x: str) -> str:
        repeating = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        y = self.op("Resize", x, "", [1.0, 1.0, 2.0, 2.0], mode="nearest", **repeating)
        if site.undone is None:
            return y
        size = self.op("Shape", self.outputs[site.undone.inputs[0]], start=2)
        return self.op("Slice", y, [0, 0], size, [2, 3])

    def _flat(self, x: str, shape: Shape) -> str:
        return self.op("Flatten", self._moved(x, shape, CHANNELS_LAST))

    def _moved(self, x: str, shape: Shape, order: Shape) -> str:
        return self.op("Transpose", x, perm=order) if len(shape) == 3 else x


def takes_any_size(network: Network) -> bool:
    """It takes images, and never flattens one."""
    flattens = (s for s in network.sites if isinstance(s.layer, layers.Dense | layers.Flatten))
    return len(network.input_shape) == 3 and all(len(s.input_shape) == 1 for s in flattens)
