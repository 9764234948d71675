"""What every tuned convolution shares, and the simplest of them: the 1x1."""

from functools import partial
from math import prod

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import BatchNorm, Conv2d
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import carve
from minnet.tuned.batchnorm import scale_and_shift
from minnet.tuned.blocks import RowBlocks, add_product
from minnet.tuned.chains import WithReLU


class Convolution(WithReLU):
    """It may have absorbed a batch norm with fixed statistics, which it folds into its filters."""

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        assert isinstance(node.site.layer, Conv2d)
        self.layer = node.site.layer

    def scale_and_bias(self) -> tuple[Tensor | None, Tensor | None]:
        """What multiplies the filters, and what is then added to y."""
        bias, channels = self.node.weights.get("bias"), self.node.y.shape[-1]
        if norm := self.node.absorbed.get(BatchNorm):
            both = scale_and_shift(self.graph, norm, channels, bias)
            return both.view((channels,)), both.view((channels,), start=channels)
        return None, bias

    def filter_matrix(self) -> Tensor:
        """The weights as `as_matrix` has them, with any batch norm folded in."""
        node, (scale, bias) = self.node, self.scale_and_bias()
        if scale is None:
            return as_matrix(node.weights)
        weight = node.weights["weight"]
        folded = self.graph.once(
            f"{node.name}.filters", (weight.size // scale.size + 1, scale.size)
        )
        reads = {"w": weight, "scale": scale, "shift": bias}
        self.graph.add(node, _fold, "filters", reads=reads, writes={"filters": folded}, cheap=True)
        return folded

    def add_bias_gradient(self) -> None:
        graph, node = self.graph, self.node
        if "bias" in node.gradients:
            channels = node.y.shape[2]
            rows = RowBlocks.of(node.y, channels, graph.block // channels)
            graph.add(
                node,
                partial(_bias_backward, rows=rows),
                "bias",
                reads={"dy": node.dy, "ones": graph.ones(rows.most(graph.samples))},
                sums={"db": node.gradients["bias"]},
                scratch={"spare": Scratch(channels, graph.dtype)},
                blocks=rows.count,
                cost=ELEMENT_COST / 2 * node.y.size,
            )


def as_matrix(parameters: dict[str, Tensor]) -> Tensor:
    """The filters as (size * size * inputs, outputs), with any bias as one more row.

    That is a view, since a bias follows its weight in the flat vector.
    """
    weight = parameters["weight"]
    outputs = weight.shape[3]
    return weight.view((weight.size // outputs + ("bias" in parameters), outputs))


def _fold(xp: Backend, job: Job, w: Array, scale: Array, shift: Array, filters: Array) -> None:
    """Fold the next batch norm into the filters: w * scale, with shift as the bias row."""
    xp.multiply(w.reshape(-1, len(scale)), scale, out=filters[:-1])
    xp.copyto(filters[-1], shift)


def _bias_backward(
    xp: Backend, job: Job, rows: RowBlocks, dy: Array, ones: Array, db: Array, spare: Array
) -> None:
    """db is the sum of dy over samples and pixels."""
    for number, (block,) in enumerate(rows(job, dy)):
        add_product(xp, carve(ones, 1, len(block)), block, db[None], spare, first=number == 0)


class Pointwise(Convolution):
    """A 1x1 convolution is one matrix product over the pixels, at most `most_terms` at a time."""

    def __init__(self, graph: Builder, node: Node, most_terms: int = 0) -> None:
        super().__init__(graph, node)
        channels, outputs = node.x.shape[2], node.y.shape[2]
        self.shape = (channels, outputs)
        rows, quickest = graph.block // max(channels, outputs), most_terms // (channels * outputs)
        if quickest >= rows // 2:
            rows = min(rows, quickest)
        self.rows = RowBlocks.of(node.x, channels, rows)
        self.cost = 2 * node.x.size * outputs + ELEMENT_COST * (node.x.size + node.y.size)

    def forward(self) -> None:
        node, filters = self.node, self.filter_matrix()
        has_bias = filters.shape != self.shape
        b = filters.view(self.shape[1:], start=prod(self.shape)) if has_bias else None
        self.graph.add(
            node,
            partial(_pointwise, rows=self.rows, relu=self.relu),
            reads={"x": node.x, "w": filters.view(self.shape), "b": b},
            writes={"y": node.y},
            blocks=self.rows.count,
            cost=self.cost,
        )

    def backward_linear(self) -> None:
        node, w, dw = self.node, self.node.weights["weight"], self.node.gradients.get("weight")
        self.graph.add(
            node,
            partial(_pointwise_backward, rows=self.rows),
            reads={"x": dw and node.x, "w": w.view(self.shape), "dy": node.dy},
            writes={"dx": node.dx},
            sums={"dw": dw and dw.view(self.shape)},
            scratch={"spare": Scratch(w.size, self.graph.dtype)} if dw else {},
            blocks=self.rows.count,
            cost=self.cost * (bool(dw) + bool(node.dx)),
        )
        self.add_bias_gradient()


def _pointwise(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    relu: bool,
    x: Array,
    w: Array,
    y: Array,
    b: Array = None,
) -> None:
    """x (n, H, W, C), w (C, K), y (n, H, W, K)."""
    for inputs, outputs in rows(job, x, y):
        xp.matmul(inputs, w, out=outputs)
        if b is not None:
            xp.add(outputs, b, out=outputs)
        if relu:
            xp.relu(outputs, out=outputs)


def _pointwise_backward(
    xp: Backend,
    job: Job,
    rows: RowBlocks,
    w: Array,
    dy: Array,
    x: Array = None,
    dw: Array = None,
    spare: Array = None,
    dx: Array = None,
) -> None:
    """dw = x.T @ dy and dx = dy @ w.T, with each pixel as a row."""
    wanted = [array for array in (x, dx) if array is not None]
    for number, (doutputs, *own) in enumerate(rows(job, dy, *wanted)):
        if dw is not None:
            add_product(xp, own[0].T, doutputs, dw, spare, first=number == 0)
        if dx is not None:
            xp.matmul(doutputs, w.T, out=own[-1])
