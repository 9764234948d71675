"""Ways to save sweeps through memory that suit any backend: views, and layers done together."""

from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Job
from minnet.layers import BatchNorm, Conv2d, Dense, Layer, MaxPool, ReLU, Residual
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Choice, Form, Rewrite
from minnet.nets.plain import Plain


def written_as(kind: type[Layer], room: int = 0) -> Choice:
    """For a layer whose quicker form is just a subclass. `room` is as in `Form`."""

    def form(graph: Builder, node: Node) -> Form:
        plain = Plain(graph, node, kind(**vars(node.site.layer)))
        plain.room = room
        return plain

    return form


def absorbing(host: Node, guest: Node) -> Node:
    host.absorbed[type(guest.site.layer)] = guest
    return host


def relu_in_place(graph: Builder, host: Node, relu: Node, dx: str = "dlinear") -> list[Node]:
    """The host applies it while its output is still in the cache. Going back, it has its step."""
    relu.applied = f"{host.name}.{dx}"
    return [absorbing(host, relu), relu]


def fold(graph: Builder, conv: Node, norm: Node) -> list[Node] | None:
    """A batch norm with fixed statistics only gives the filters before it a scale, and a bias."""
    if norm.needs_dy or BatchNorm in conv.absorbed:
        return None
    each = conv.output_shape[-1:]
    affine = graph.once(f"{norm.name}.affine", (2, *each))
    reads = norm.weights | {"before": conv.weights.get("bias")}
    kernel = partial(_scale_and_shift, eps=vars(norm.site.layer)["eps"])
    graph.add(norm, kernel, "affine", reads=reads, writes={"affine": affine}, cheap=True)
    conv.weights |= {"scale": affine.view(each), "bias": affine.view(each, start=each[0])}
    conv.output = norm.output
    return [absorbing(conv, norm)]


def _scale_and_shift(
    xp: Backend, job: Job, eps: float, affine: Array, before: Array = 0, **norm: Array
) -> None:
    """`before` is the bias of the layer before the norm."""
    scale, shift = affine
    xp.add(norm["running_var"], eps, out=scale)
    xp.sqrt(scale, out=scale)
    xp.divide(norm["weight"], scale, out=scale)
    xp.subtract(before, norm["running_mean"], out=shift)
    xp.multiply(shift, scale, out=shift)
    xp.add(shift, norm["bias"], out=shift)


def pool_first(graph: Builder, relu: Node, pool: Node) -> list[Node] | None:
    """That leaves ReLU a quarter of the work.

    Any index that this changes is that of a zero, whose gradient ReLU stops; but an unpool would
    use it.
    """
    if pool.site.is_undone:
        return None
    relu.inputs, pool.inputs = pool.inputs, relu.inputs
    relu.output, pool.output = pool.output, relu.output
    relu.output_shape = pool.output_shape
    return [pool, relu]


class Host(Form):
    """The form of a layer that may have absorbed a ReLU."""

    @property
    def relu(self) -> bool:
        return ReLU in self.node.absorbed

    def activate(self, xp: Backend, y: Array) -> None:
        if self.relu:
            xp.relu(y, out=y)


class Sum(Host):
    """A `Residual`. Each branch gets dy as it is, so there is no step back."""

    def forward(self) -> None:
        self.add(self._y, "", ["y"])

    def _y(self, xp: Backend, x: Array, other: Array, y: Array) -> None:
        xp.add(x, other, out=y)
        self.activate(xp, y)

    def backward(self) -> None:
        node = self.node
        node.dx, node.dother = node.dx and node.dy, node.dother and node.dy


class View(Plain):
    """y is another view of x's bytes, so it has no steps."""

    def forward(self) -> None:
        x, y = self.node.x, self.node.y
        self.node.y = x if x.shape == y.shape else x.view(y.shape)

    def backward(self) -> None:
        node = self.node
        if node.dy.root.band_rows == node.x.root.band_rows:
            node.dx = node.dy.view(node.x.shape)
        else:  # a `Sum` has handed on its own dy, which cannot be taken in x's bands
            super().backward()


CHAINS: dict[tuple[type, type], Rewrite] = {
    (ReLU, MaxPool): pool_first,
    (Conv2d, BatchNorm): fold,
    (BatchNorm, ReLU): partial(relu_in_place, dx="dnormal"),
    **{(host, ReLU): relu_in_place for host in (Conv2d, Dense, Residual)},
}
