"""Each built-in layer as ONNX nodes.

ONNX's layers take images as (n, C, H, W), so the graph moves the channels first on the way in,
and last again on the way out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minnet import layers
from minnet.backend import Array, Shape
from minnet.errors import UsageError
from minnet.layers.windows import Windows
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
    """`stand_in` gives the name of a further input, to replace a layer that ONNX cannot hold."""

    def __init__(
        self,
        writer: Writer,
        network: Network,
        vector: Array,
        stand_in: Callable[[Site], str] | None = None,
    ) -> None:
        self.writer, self.op, self.network, self.vector = writer, writer.op, network, vector
        self.stand_in = stand_in or _refuse
        self.outputs: dict[int, str] = {}  # by the layer's index
        self.indices: dict[Site, str] = {}  # of the pools that are undone

    def through(self, x: str) -> str:
        """The net's output for x, both with their channels last."""
        self.outputs[INPUT] = self._moved(x, self.network.input_shape, CHANNELS_FIRST)
        for site in self.network.sites:
            self.writer.scope = site.name
            self.outputs[site.index] = self._layer(site, *(self.outputs[i] for i in site.inputs))
        self.writer.scope = "output"
        return self.output_of(site)

    def output_of(self, site: Site) -> str:
        return self._moved(self.outputs[site.index], site.output_shape, CHANNELS_LAST)

    def _layer(self, site: Site, x: str, *other: str) -> str:
        op, weights = self.op, [slot.of(self.vector) for slot in site.slots.values()]
        layer, shape = site.layer, site.input_shape
        match None if layer.written_by_user or len(shape) == 2 else layer:
            case layers.Dense():
                return op("Gemm", self._flat(x, shape), *weights, transB=1)
            case layers.Conv2d(windows=windows):
                return op("Conv", x, *_filters(*weights), **_sliding(windows))
            case layers.ConvTranspose2d(windows=windows, output_padding=extra):
                filters, settings = _filters(*weights), _sliding(windows)
                return op("ConvTranspose", x, *filters, output_padding=[extra] * 2, **settings)
            case layers.BatchNorm(eps):
                neutral = [np.ones(shape[-1]), np.zeros(shape[-1])]  # where it has no weights
                return op("BatchNormalization", x, *(neutral + weights)[-4:], epsilon=eps)
            case layers.LayerNorm(eps):
                y = self._moved(x, shape, CHANNELS_LAST)
                y = op("LayerNormalization", y, *weights, epsilon=eps)
                return self._moved(y, shape, CHANNELS_FIRST)
            case layers.GroupNorm(groups, eps):
                y, neutral = op("Reshape", x, [0, groups, -1]), [np.ones(groups), np.zeros(groups)]
                y = op("InstanceNormalization", y, *neutral, epsilon=eps)
                y = op("Reshape", y, op("Shape", x))
                for kind, vector in zip(("Mul", "Add"), weights, strict=False):
                    y = op(kind, y, vector.reshape(-1, *[1] * (len(shape) - 1)))
                return y
            case layers.ReLU() | layers.Tanh() | layers.Sigmoid():
                return op(layer.built_in_base.__name__.capitalize(), x)
            case layers.LeakyReLU(slope):
                return op("LeakyRelu", x, alpha=slope)
            case layers.SiLU():
                return op("Mul", x, op("Sigmoid", x))
            case layers.GELU(approximate=False):
                doubled = op("Add", op("Erf", op("Mul", x, [0.5**0.5])), [1.0])
                return op("Mul", op("Mul", x, [0.5]), doubled)
            case layers.GELU(A=a, B=b):  # (1 + tanh z) / 2 is the sigmoid of 2 z
                factor = op("Add", op("Mul", op("Mul", x, x), [2 * b]), [2 * a])
                return op("Mul", x, op("Sigmoid", op("Mul", x, factor)))
            case layers.Softmax(log):
                return op("LogSoftmax" if log else "Softmax", x, axis=1)
            case layers.Dropout():
                return x
            case layers.Flatten():
                return self._flat(x, shape)
            case layers.GlobalAvgPool():
                return op("Flatten", op("GlobalAveragePool", x))
            case layers.GlobalMaxPool():
                return op("Flatten", op("GlobalMaxPool", x))
            case layers.AvgPool(windows=windows, ceil_mode=rounds_up):
                settings = _sliding(windows, windows.overhang * rounds_up)
                return op("AveragePool", x, count_include_pad=int(not rounds_up), **settings)
            case layers.MaxPool(windows=windows, rounds_up=rounds_up):
                y = op("MaxPool", x, **_sliding(windows, windows.overhang * rounds_up))
                if site.is_undone:
                    self.indices[site] = f"{site.name}/indices"
                    self.writer.nodes[-1].output.append(self.indices[site])
                return y
            case layers.MaxUnpool() if site.undone in self.indices:
                return self._unpool(site, x)
            case layers.Upsample(mode, corners):
                return self._upsample(site, x, mode, corners)
            case layers.Resize():
                down, across = layer.constants(shape).values()
                return op("MatMul", op("MatMul", down, x), across.T)
            case layers.Pad(rows, columns, channels):
                amounts = np.array([(0, 0), channels, rows, columns][: len(shape) + 1]).T
                y = op("Pad", x, amounts.clip(min=0).ravel())
                return op("Pad", y, amounts.clip(max=0).ravel()) if amounts.min() < 0 else y
            case layers.Residual():
                return op("Add", x, *other)
            case layers.Skip():
                return op("Concat", x, *other, axis=1)
        return self._moved(self.stand_in(site), site.output_shape, CHANNELS_FIRST)

    def _unpool(self, site: Site, x: str) -> str:
        """An index counts through the pool's whole input, so this scatters into flat zeros."""
        assert site.undone
        op, before = self.op, self.outputs[site.undone.inputs[0]]
        zeros = op("ConstantOfShape", op("Reshape", op("Size", before), [1]))
        places, values = op("Reshape", self.indices[site.undone], [-1]), op("Reshape", x, [-1])
        return op("Reshape", op("ScatterElements", zeros, places, values), op("Shape", before))

    def _upsample(self, site: Site, x: str, mode: str, corners: bool) -> str:
        places = "align_corners" if corners else "half_pixel"
        kind = "nearest" if mode == "nearest" else "linear"
        y = self.op(
            "Resize", x, "", [1.0, 1.0, 2.0, 2.0], mode=kind, coordinate_transformation_mode=places
        )
        if site.undone is None:
            return y
        size = self.op("Shape", self.outputs[site.undone.inputs[0]], start=2)
        return self.op("Slice", y, [0, 0], size, [2, 3])

    def _flat(self, x: str, shape: Shape) -> str:
        return self.op("Flatten", self._moved(x, shape, CHANNELS_LAST))

    def _moved(self, x: str, shape: Shape, order: Shape) -> str:
        return self.op("Transpose", x, perm=order) if len(shape) == 3 else x


def _sliding(windows: Windows, overhang: int = 0) -> dict[str, Any]:
    pads = [windows.padding] * 2 + [windows.padding + overhang] * 2  # above, left, below, right
    settings = {"kernel_shape": [windows.size] * 2, "strides": [windows.stride] * 2, "pads": pads}
    return settings | ({"dilations": [windows.dilation] * 2} if windows.dilation > 1 else {})


def _filters(weight: Array, *bias: Array) -> list[Array]:
    return [weight.transpose(3, 2, 0, 1), *bias]


def _refuse(site: Site) -> str:
    name = f"layer {site.position}, {type(site.layer).__name__},"
    if site.layer.written_by_user:
        raise UsageError(
            f"{name} is your own Python code, which ONNX cannot hold. Only minnet's built-in "
            "layers can be exported."
        )
    raise UsageError(f"{name} cannot be exported: minnet writes ONNX for tables and images only")


def takes_any_size(network: Network) -> bool:
    """It takes images, and its file has no size built in."""
    sized = layers.Dense | layers.Flatten | layers.Resize
    for layer in network.net.every_layer():
        if layer.size_of is not None or isinstance(layer, layers.OnlySize):
            return False
    fixed = (site for site in network.sites if isinstance(site.layer, sized))
    return len(network.input_shape) == 3 and all(len(s.input_shape) == 1 for s in fixed)
