"""y = x @ w.T + b, with w (out, in).

A large layer is divided among jobs by its units, so that a thread reads only some of the weights.
"""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch
from minnet.engine.grains import MOST_PARTS, THREAD_COST, power_of_two
from minnet.nets.builder import ELEMENT_COST
from minnet.shapes import carve
from minnet.tuned.chains import WithReLU

NARROW, MANY_ROWS = 32, 512  # inputs and units, and samples, for which `forward_narrow` is quicker
BIAS_ROWS = 64  # to which `forward_narrow` adds the bias in one loop
FEWEST_UNITS = 64  # in one thread's piece of a layer
USUAL_GRAIN = 256  # samples: the most that a layer worth sharing out meets at once


class ByUnits(WithReLU):
    def forward(self) -> None:
        graph, node = self.graph, self.node
        x, units, scratch = node.x.view((node.x.size,)), node.y.size, {}
        kernel: Callable[..., None] = forward
        if units > 1 and max(units, x.size) <= NARROW and graph.samples >= MANY_ROWS:
            kernel = forward_narrow
            scratch["spare"] = Scratch(units * max(x.size, BIAS_ROWS), graph.dtype)
        graph.add(
            node,
            partial(kernel, relu=self.relu),
            reads={"x": x, "w": node.weights["weight"], "b": node.weights["bias"]},
            writes={"y": node.y},
            scratch=scratch,
            **self._work(),
        )

    def backward_linear(self) -> None:
        graph, node, flat = self.graph, self.node, (self.node.x.size,)
        if node.gradients:
            ones = graph.ones(graph.samples)  # db = ones @ dy
            graph.add(
                node,
                weight_backward,
                "weight",
                reads={"x": node.x.view(flat), "dy": node.dy, "ones": ones},
                sums={"dw": node.gradients["weight"], "db": node.gradients["bias"]},
                **self._work(),
            )
        if node.dx:
            graph.add(
                node,
                input_backward,
                "input",
                reads={"w": node.weights["weight"], "dy": node.dy},
                writes={"dx": node.dx.view(flat)},
                **self._work(),
            )

    def _work(self) -> dict[str, Any]:
        """A step's cost and, if the product is large enough, its pieces for threads to share."""
        inputs, units = self.node.x.size, self.node.y.size
        cost = 2 * inputs * units + ELEMENT_COST * (inputs + units)
        worthwhile = cost * min(self.graph.samples, USUAL_GRAIN) / THREAD_COST
        pieces = gcd(units, power_of_two(min(worthwhile, units / FEWEST_UNITS, inputs, MOST_PARTS)))
        shared = {"blocks": lambda _: pieces, "splits_sums": True} if pieces > 1 else {}
        return {"cost": cost, **shared}


def forward(xp: Backend, job: Job, relu: bool, x: Array, w: Array, b: Array, y: Array) -> None:
    """x (n, in), w (out, in), b (out,), y (n, out)."""
    units = _own(job, len(w))
    outputs = y[:, units]
    xp.matmul(x, w[units].T, out=outputs)
    xp.add(outputs, b[units], out=outputs)
    if relu:
        xp.relu(outputs, out=outputs)


def forward_narrow(
    xp: Backend, job: Job, relu: bool, x: Array, w: Array, b: Array, y: Array, spare: Array
) -> None:
    """The same for many rows of a few units, where short loops would take most of the time."""
    transposed = carve(spare, *w.T.shape)
    xp.copyto(transposed, w.T)
    xp.matmul(x, transposed, out=y)
    biases, whole = carve(spare, BIAS_ROWS, len(b)), len(y) - len(y) % BIAS_ROWS
    xp.copyto(biases, b)
    several, rest = y[:whole].reshape(-1, biases.size), y[whole:]
    xp.add(several, biases.reshape(-1), out=several)
    xp.add(rest, b, out=rest)
    if relu:
        xp.relu(y, out=y)


def weight_backward(
    xp: Backend, job: Job, x: Array, dy: Array, ones: Array, dw: Array, db: Array
) -> None:
    """dw and db are this grain's shares for this job's units; the runner adds them."""
    doutputs = dy[:, _own(job, dy.shape[1])]
    xp.matmul(doutputs.T, x, out=dw.reshape(len(db), -1))
    xp.column_sums(doutputs, ones, out=db)


def input_backward(xp: Backend, job: Job, w: Array, dy: Array, dx: Array) -> None:
    """dx = dy @ w, for this job's columns of dx."""
    inputs = _own(job, w.shape[1])
    xp.matmul(dy, w[:, inputs], out=dx[:, inputs])


def _own(job: Job, count: int) -> slice:
    """This job's range among `count` units or inputs."""
    share = job.share(count)
    return slice(share.start, share.stop)
