"""The steps that sum JᵀJ and Jᵀe for a dense net, a grain at a time. J never exists whole.

e is output minus target, and J = de/dw has a row for each target of each sample. The sums are
float64 whatever the net's dtype, as JᵀJ has the square of J's condition number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import Dense, Layer
from minnet.nets.builder import ELEMENT_COST, EVERY_SAMPLE
from minnet.nets.graph import Graph
from minnet.nets.network import Network
from minnet.shapes import carve


@dataclass(frozen=True)
class Derivative:
    """One dense layer's columns of J, for one target. `x` and `dy` name the kernel's arrays."""

    target: int
    x: str
    dy: str  # the derivative of that target's output by the layer's outputs
    weight: int  # the first column of each parameter
    bias: int


def unknown_layer(network: Network) -> Layer | None:
    """The first layer that these steps cannot go through: only dense ones may have weights."""
    for site in network.sites:
        layer = site.layer
        if type(layer) is not Dense and (site.slots or layer.is_random or hasattr(layer, "add_up")):
            return layer
    return None


def normal_equations(
    graph: Graph, y: Tensor, targets: Tensor, hessian: Tensor, gradient: Tensor
) -> None:
    """After the forward steps that made y: hessian = JᵀJ, and gradient = Jᵀe.

    It goes backward from each output in turn. The rows of J are the terms that the weights'
    gradients would add up, so it takes those gradients away from the layers, and reads x and dy.
    """
    learning = {node: node.gradients for node in graph.forms if node.gradients}
    for node in learning:
        node.gradients = {}
    reads: dict[str, Tensor] = {}
    derivatives = []
    for target in range(y.size):
        dy = graph.gradient_of(y, f"output {target}")
        graph.add(f"choose output {target}", partial(_one_hot, target=target), writes={"dy": dy})
        graph.backward(dy)
        for node, own in learning.items():
            names = f"x{node.site.index}", f"dy{node.site.index}_{target}"
            reads |= {names[0]: node.x.view((node.x.size,)), names[1]: node.dy}
            derivatives.append(Derivative(target, *names, own["weight"].start, own["bias"].start))
    j = Tensor("jacobian", (y.size, gradient.size), hessian.dtype, "gradients", per_sample=True)
    graph.add(
        "fill the jacobian",
        partial(_fill, derivatives=derivatives),
        reads=reads,
        writes={"j": j},
        cost=ELEMENT_COST * j.size,
    )
    graph.add(
        "sum the hessian",
        _multiply,
        reads={"j": j, "y": y, "targets": targets},
        sums={"jj": hessian, "je": gradient},
        scratch={"errors": Scratch(y.size, hessian.dtype, EVERY_SAMPLE)},
        cost=j.size * gradient.size,
    )


def _one_hot(xp: Backend, job: Job, target: int, dy: Array) -> None:
    """dy (n, targets). Backward from here gives the derivatives of one output alone."""
    dy.fill(0)
    dy[:, target].fill(1)


def _fill(
    xp: Backend, job: Job, derivatives: Sequence[Derivative], j: Array, **arrays: Array
) -> None:
    """j (n, targets, weights): each dense layer's gradient, before any sum over the samples.

    Its bytes are filled in the order of Jᵀ, so that every loop runs along the many samples.
    """
    columns = j.reshape(j.shape[::-1])
    for one in derivatives:
        x, dy = arrays[one.x].T, arrays[one.dy].T  # (inputs, n) and (units, n)
        dw = columns[one.weight : one.weight + len(dy) * len(x), one.target]
        xp.multiply(dy[:, None], x[None], out=dw.reshape(len(dy), len(x), -1))
        xp.copyto(columns[one.bias : one.bias + len(dy), one.target], dy)


def _multiply(
    xp: Backend, job: Job, j: Array, y: Array, targets: Array, errors: Array, jj: Array, je: Array
) -> None:
    """jj (weights, weights) and je (weights,) are this grain's shares of JᵀJ and Jᵀe."""
    columns, e = j.reshape(len(je), -1), carve(errors, *y.T.shape)
    xp.subtract(y.T, targets.T, out=e)
    xp.matmul(columns, columns.T, out=jj)
    xp.matmul(columns, e.reshape(-1, 1), out=je[:, None])
