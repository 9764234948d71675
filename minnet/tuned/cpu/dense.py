"""y = x @ weight.T + bias, with a weight of (units, inputs).

A large layer is divided among jobs by its units, so that a thread reads only some of the weights.
"""

from math import gcd
from typing import Any

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch
from minnet.engine.grains import MOST_PARTS, THREAD_COST, power_of_two
from minnet.nets.builder import ELEMENT_COST, Builder, Node
from minnet.shapes import carve
from minnet.tuned.chains import Host

NARROW, MANY_ROWS = 32, 512  # inputs and units, and samples, for which `_narrow_y` is quicker
BIAS_ROWS = 64  # to which `_narrow_y` adds the bias in one loop
FEWEST_UNITS = 64  # in one thread's piece of a layer
USUAL_GRAIN = 256  # samples: the most that a layer worth sharing out meets at once


class ByUnits(Host):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        inputs, units = node.x.size, node.y.size
        cost = 2 * inputs * units + ELEMENT_COST * (inputs + units)
        worthwhile = cost * min(graph.samples, USUAL_GRAIN) / THREAD_COST
        pieces = gcd(units, power_of_two(min(worthwhile, units / FEWEST_UNITS, inputs, MOST_PARTS)))
        self.options: dict[str, Any] = {"cost": cost}
        self.options |= {"blocks": lambda _: pieces, "splits_sums": True} if pieces > 1 else {}
        self.known["x"] = node.x.view((inputs,))
        self.scratch["spare"] = Scratch(units * max(inputs, BIAS_ROWS), graph.dtype)
        self.narrow = units > 1 and max(units, inputs) <= NARROW and graph.samples >= MANY_ROWS

    def forward(self) -> None:
        self.add(self._narrow_y if self.narrow else self._y, "", ["y"], **self.options)

    def backward(self) -> None:
        if self.node.gradients:
            given = {"ones": self.graph.ones(self.graph.samples)}
            self.add(_weight_gradients, "weight", ["dweight", "dbias"], given, **self.options)
        if self.node.dx:
            self.add(_input_gradient, "input", ["dx"], **self.options)

    def _y(self, xp: Backend, job: Job, x: Array, weight: Array, bias: Array, y: Array) -> None:
        units = _own(job, len(weight))
        outputs = y[:, units]
        xp.matmul(x, weight[units].T, out=outputs)
        xp.add(outputs, bias[units], out=outputs)
        self.activate(xp, outputs)

    def _narrow_y(
        self, xp: Backend, job: Job, x: Array, weight: Array, bias: Array, y: Array, spare: Array
    ) -> None:
        """The same for many rows of a few units, where short loops would take most of the time."""
        transposed = carve(spare, *weight.T.shape)
        xp.copyto(transposed, weight.T)
        xp.matmul(x, transposed, out=y)
        biases, whole = carve(spare, BIAS_ROWS, len(bias)), len(y) - len(y) % BIAS_ROWS
        xp.copyto(biases, bias)
        several, rest = y[:whole].reshape(-1, biases.size), y[whole:]
        xp.add(several, biases.reshape(-1), out=several)
        xp.add(rest, bias, out=rest)
        self.activate(xp, y)


def _weight_gradients(
    xp: Backend, job: Job, x: Array, dy: Array, ones: Array, dweight: Array, dbias: Array
) -> None:
    """It is given only the part of each sum that belongs to this job's units."""
    doutputs = dy[:, _own(job, dy.shape[1])]
    xp.matmul(doutputs.T, x, out=dweight.reshape(len(dbias), -1))
    xp.column_sums(doutputs, ones, out=dbias)


def _input_gradient(xp: Backend, job: Job, weight: Array, dy: Array, dx: Array) -> None:
    """dx = dy @ weight, for this job's columns of dx."""
    inputs = _own(job, weight.shape[1])
    xp.matmul(dy, weight[:, inputs], out=dx.reshape(len(dx), -1)[:, inputs])


def _own(job: Job, count: int) -> slice:
    """This job's range among `count` units or inputs."""
    share = job.share(count)
    return slice(share.start, share.stop)
