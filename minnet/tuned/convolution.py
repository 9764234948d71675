"""What the tuned convolutions share, and the simplest of them: the 1x1.

x is (n, H, W, C), the weight (k, k, C, K), and y (n, H', W', K). If a batch norm has been folded
into the layer, its weights include a `scale` for the filters.
"""

from collections.abc import Callable
from typing import Any

from minnet.backend import Array, Backend
from minnet.engine import Job, Tensor
from minnet.layers import Conv2d
from minnet.layers.dense import linear
from minnet.layers.windows import Windows
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import as_rows, ceil_div
from minnet.tuned.chains import Host


def windows_of(node: Node) -> Windows:
    assert isinstance(node.site.layer, Conv2d)
    return node.site.layer.windows


def keeps_size(windows: Windows) -> bool:
    """They lie one pixel apart, each centred on a pixel, and their taps are side by side."""
    return windows == Windows(windows.size, 1, windows.size // 2) and windows.size % 2 == 1


class Convolution(Host):
    cost: float  # of one of its products, for one sample

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        self.windows = windows = windows_of(node)
        self.channels, self.outputs = node.weights["weight"].shape[2:]
        # Row j of y sees `span` rows of x, from j * stride - padding.
        before, rest, stride = windows.padding, windows.span - windows.padding, windows.stride
        self.x_halo = before, max(0, rest - stride)
        self.dy_halo = max(0, rest - 1) // stride, ceil_div(before, stride)

    def scaled_weights(self) -> dict[str, Tensor]:
        """The weight and any bias, side by side as in the flat vector, with no scale left over."""
        weights = self.node.weights
        if "scale" not in weights:
            return weights
        weight, bias = weights["weight"], weights["bias"]
        filters = self.once("filters", (weight.size // bias.size + 1, bias.size))
        self.add(_scale, "filters", ["filters"], {"filters": filters}, cheap=True)
        return {"weight": filters.view(weight.shape), "bias": filters.view(bias.shape, weight.size)}

    def add_bias_gradient(self) -> None:
        if "bias" in self.node.gradients:
            self.add(_bias_gradient, "bias", ["dbias"])


def _scale(xp: Backend, job: Job, weight: Array, scale: Array, bias: Array, filters: Array) -> None:
    xp.multiply(as_rows(weight), scale, out=filters[:-1])
    xp.copyto(filters[-1], bias)


def _bias_gradient(xp: Backend, dy: Array, ones: Array, dbias: Array) -> None:
    xp.column_sums(as_rows(dy), ones, out=dbias)


class Pointwise(Convolution):
    """A 1x1 convolution is a dense layer that sees every pixel."""

    def forward(self) -> None:
        x, y = self.node.x, self.node.y
        self.cost = 2 * x.size * self.outputs + ELEMENT_COST * (x.size + y.size)
        self.add(self._y, "", ["y"], self.scaled_weights(), cost=self.cost)

    def _y(self, xp: Backend, x: Array, weight: Array, y: Array, bias: Array = None) -> None:
        linear(xp, x, as_rows(weight).T, bias, y)
        self.activate(xp, y)

    def backward(self) -> None:
        node = self.node
        cost = self.cost * (bool(node.gradients) + bool(node.dx))
        given = {"x": node.x if node.gradients else None}
        self.add(self._gradients, "", ["dweight", "dx"], given, cost=cost)
        self.add_bias_gradient()

    def _gradients(
        self,
        xp: Backend,
        weight: Array,
        dy: Array,
        x: Array = None,
        dweight: Array = None,
        dx: Array = None,
    ) -> None:
        if dweight is not None:
            xp.matmul(as_rows(x).T, as_rows(dy), out=as_rows(dweight))
        if dx is not None:
            xp.matmul(as_rows(dy), as_rows(weight).T, out=as_rows(dx))


class Unfolding(Convolution):
    """The steps of im2col, which copies each window out so that the layer is one product.

    As a matrix, the `filters` are (k * k * C, K). A bias is one more row, which meets a 1 at the
    end of each window. A backend gives the three kernels.
    """

    convolve: Callable[..., None]
    filter_gradient: Callable[..., None]
    input_gradient: Callable[..., None]
    options: dict[str, Any]  # of the steps

    def forward(self) -> None:
        given = {"filters": _as_matrix(self.scaled_weights())}
        self.add(self.convolve, "", ["y"], given, halo={"x": self.x_halo}, **self.options)

    def backward(self) -> None:
        if self.node.gradients:
            given, halo = {"dfilters": _as_matrix(self.node.gradients)}, {"x": self.x_halo}
            self.add(self.filter_gradient, "weight", given, given, halo=halo, **self.options)
        if self.node.dx:  # neighbouring blocks add into the same pixels, so one job does them all
            options = self.options | {"halo": {"dy": self.dy_halo}, "blocks": None}
            self.add(self.input_gradient, "input", ["dx"], {}, **options)


def _as_matrix(parameters: dict[str, Tensor]) -> Tensor:
    """A view, since a bias follows its weight."""
    weight = parameters["weight"]
    return weight.view((weight.size // weight.shape[3] + ("bias" in parameters), weight.shape[3]))
