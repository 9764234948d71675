"""The steps that sum JᵀJ and Jᵀe, a grain at a time. J never exists whole.

e is output minus target, and J = de/dw has a row for each target of each sample. The sums are
float64 whatever the net's dtype, as JᵀJ has the square of J's condition number.
"""

from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import Layer
from minnet.nets.builder import ELEMENT_COST, EVERY_SAMPLE, Node
from minnet.nets.graph import Graph
from minnet.nets.network import Network
from minnet.shapes import carve


def unknown_layer(network: Network) -> Layer | None:
    """The first layer that these steps cannot go through. Samples must not affect each other."""
    for site in network.sites:
        layer = site.layer
        if (site.slots and not layer.each_gradient) or layer.is_random or hasattr(layer, "add_up"):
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
    reads = {f"{node.name} x": node.x.view((node.x.size,)) for node in learning}
    for target in range(y.size):
        dy = graph.gradient_of(y, f"output {target}")
        graph.add(f"choose output {target}", partial(_one_hot, target=target), writes={"dy": dy})
        graph.backward(dy)
        reads |= {f"{node.name} dy {target}": node.dy.view((node.dy.size,)) for node in learning}
    j = Tensor("jacobian", (y.size, gradient.size), hessian.dtype, "gradients", per_sample=True)
    fill, cost = partial(_fill, learning=learning), ELEMENT_COST * j.size
    graph.add("fill the jacobian", fill, reads=reads, writes={"j": j}, cost=cost)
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
    xp: Backend, job: Job, learning: dict[Node, dict[str, Tensor]], j: Array, **arrays: Array
) -> None:
    """j (n, targets, weights): each layer's gradients, before any sum over the samples.

    Its bytes are filled in the order of Jᵀ, so that every loop runs along the many samples.
    """
    for target, columns in enumerate(j.reshape(j.shape[::-1]).swapaxes(0, 1)):
        for node, gradients in learning.items():
            x, dy = arrays[f"{node.name} x"], arrays[f"{node.name} dy {target}"]
            outs = {
                f"d{name}": columns[one.start : one.start + one.size].reshape(*one.shape, -1)
                for name, one in gradients.items()
            }
            assert node.site.layer.each_gradient
            node.site.layer.each_gradient(xp, x.T, dy.T, **outs)


def _multiply(
    xp: Backend, job: Job, j: Array, y: Array, targets: Array, errors: Array, jj: Array, je: Array
) -> None:
    """jj (weights, weights) and je (weights,) are this grain's shares of JᵀJ and Jᵀe."""
    columns, e = j.reshape(len(je), -1), carve(errors, *y.T.shape)
    xp.subtract(y.T, targets.T, out=e)
    xp.matmul(columns, columns.T, out=jj)
    xp.matmul(columns, e.reshape(-1, 1), out=je[:, None])
