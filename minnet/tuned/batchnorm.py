"""Batch norm in fewer sweeps, with its statistics folded into a few coefficients.

    y = x scale + shift                   affine = (mean, scale, shift)
    dx = scale (dy + slope x + offset)    line = (slope, offset)

The batch may not fit in memory at once, so each direction takes three steps: add up two sums for
each channel, turn those into coefficients, and apply them. Sums and `stats` are float64.

A loop over only a few dozen channels would be mostly overhead. So the coefficients are stored
several times over, to span `width` elements, and the images are taken as rows of that width.
"""

from math import prod

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Scratch
from minnet.layers import BatchNorm
from minnet.layers.base import Arrays
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, Node
from minnet.shapes import as_rows
from minnet.tuned.chains import Host

PIVOT_PIXELS = 64  # whose mean is near enough to all the others'


class Affine(Host):
    row = 2048  # elements: long enough to hide a loop's overhead, short enough to stay in the cache
    room = 2  # blocks, since each call also has work to do once for each channel

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        *space, channels = node.x.shape
        most, across = max(1, self.row // channels), prod(space[1:])  # a block is whole rows
        self.width = channels * next(n for n in range(most, 0, -1) if across % n == 0)
        self.pixels, self.sweep, pair = prod(space), ELEMENT_COST * node.x.size, (2, channels)
        self.known = {  # in the flat vector, the bias follows the weight, and the variance the mean
            "weights": node.weights["weight"].view(pair),
            "running": node.weights["running_mean"].view(pair),
            "stats": self.once("stats", pair, EXACT),
            "affine": self.once("affine", (3, self.width)),
        }
        if node.gradients:  # the batch's statistics go where a gradient would, for the update
            self.known["seen"] = node.gradients["running_mean"].view(pair)
            self.known |= {name: self.once(name, pair, EXACT) for name in ("sums", "dsums")}
            self.known["line"] = self.once("line", (2, self.width))
        self.scratch = {"pair": Scratch(2 * channels, graph.dtype)}
        self.scratch["pivots"] = Scratch(self.width, graph.dtype)

    def block_scratch(self, shape: Shape) -> Arrays:
        return {"terms": shape}

    def forward(self) -> None:
        learning = bool(self.node.gradients)
        if learning:
            self.add(self.moments, "sum", ["sums"], cost=1.5 * self.sweep)
        self.add(self.statistics, "statistics", ["affine", "stats", "seen"], cheap=not learning)
        self.add(self.normalise, "", ["y"], cost=1.5 * self.sweep, cheap=True)

    def backward(self) -> None:
        if self.node.gradients:
            self.add(self.gradient_moments, "sum", ["dsums"], cost=2 * self.sweep)
            self.add(self.gradient_statistics, "statistics", ["dweight", "dbias", "line"])
        if self.node.dx:
            given = {"x": self.node.x if self.reads_x else None}
            self.add(self.input_gradient, "", ["dx"], given, cost=2 * self.sweep)

    @property
    def reads_x(self) -> bool:
        """For dx. A frozen layer has no line, since its statistics do not depend on x."""
        return bool(self.node.gradients)

    def moments(
        self,
        xp: Backend,
        x: Array,
        ones: Array,
        sums: Array,
        terms: Array,
        pair: Array,
        pivots: Array,
    ) -> None:
        """Each channel's Σx and Σx².

        Squares of values far from zero would drown the variance in float32. So the mean of a few
        pixels, the pivot, is subtracted first, and put back in float64.
        """
        pixels, pair, (total, squares) = as_rows(x), pair.reshape(sums.shape), sums
        few, pivot = pixels[:PIVOT_PIXELS], pivots[: len(total)]
        xp.column_sums(few, ones, out=pair[0])
        xp.divide(pair[0], len(few), out=pivots.reshape(-1, len(total)))
        xp.subtract(self._wide(x), pivots, out=self._wide(terms))
        xp.column_sums(as_rows(terms), ones, out=pair[0])
        xp.square(terms, out=terms)
        xp.column_sums(as_rows(terms), ones, out=pair[1])
        # With d = x - pivot:  Σx = n pivot + Σd,  and  Σx² = pivot (Σx + Σd) + Σd².
        xp.copyto(total, pivot)
        xp.multiply(total, len(pixels), out=total)
        xp.add(total, pair[0], out=total)
        xp.add(total, pair[0], out=squares)
        xp.multiply(squares, pivot, out=squares)
        xp.add(squares, pair[1], out=squares)

    def statistics(
        self,
        xp: Backend,
        job: Job,
        weights: Array,
        running: Array,
        stats: Array,
        affine: Array,
        sums: Array = (),
        seen: Array = (),
    ) -> None:
        """`stats` are the layer's own mean and deviation."""
        layer = self.node.site.layer
        assert isinstance(layer, BatchNorm)
        layer.prepare(xp, job.total, self.node.x.shape, *running, *stats, *sums, *seen)
        (weight, bias), (mean, deviation) = weights, stats
        centre, scale, shift = affine.reshape(3, -1, len(mean))
        xp.copyto(centre, mean)
        xp.divide(weight, deviation, out=scale)
        xp.multiply(scale, mean, out=shift)
        xp.subtract(bias, shift, out=shift)

    def normalise(self, xp: Backend, x: Array, affine: Array, y: Array) -> None:
        y = self._wide(y)
        xp.multiply(self._wide(x), affine[1], out=y)
        xp.add(y, affine[2], out=y)
        self.activate(xp, y)

    def gradient_moments(
        self,
        xp: Backend,
        x: Array,
        dy: Array,
        affine: Array,
        ones: Array,
        dsums: Array,
        terms: Array,
        pair: Array,
    ) -> None:
        """Each channel's Σ dy (x - mean) and Σ dy."""
        dy, pair = self.passed(x, dy, affine), pair.reshape(dsums.shape)
        xp.subtract(self._wide(x), affine[0], out=self._wide(terms))
        xp.multiply(terms, dy, out=terms)
        xp.column_sums(as_rows(terms), ones, out=pair[0])
        xp.column_sums(as_rows(dy), ones, out=pair[1])
        xp.copyto(dsums, pair)

    def gradient_statistics(
        self,
        xp: Backend,
        job: Job,
        dsums: Array,
        stats: Array,
        dweight: Array,
        dbias: Array,
        line: Array,
    ) -> None:
        """slope = -dweight / deviation / count, and offset = -dbias / count - slope mean."""
        (mean, deviation), (slope, offset) = stats, line.reshape(2, -1, len(dbias))
        xp.divide(dsums[0], deviation, out=dweight)
        xp.copyto(dbias, dsums[1])
        xp.divide(dweight, deviation, out=slope)
        xp.multiply(slope, mean, out=offset)
        xp.subtract(dbias, offset, out=offset)
        xp.divide(line, -job.total * self.pixels, out=line)

    def input_gradient(
        self, xp: Backend, dy: Array, affine: Array, dx: Array, x: Array = None, line: Array = None
    ) -> None:
        dy, dx = self._wide(self.passed(x, dy, affine)), self._wide(dx)
        if line is not None:
            xp.multiply(self._wide(x), line[0], out=dx)
            xp.add(dx, line[1], out=dx)
            xp.add(dx, dy, out=dx)
        xp.multiply(dy if line is None else dx, affine[1], out=dx)

    def passed(self, x: Array, dy: Array, affine: Array) -> Array:
        """The gradient that comes back through any ReLU. Here its own step has found that."""
        return dy

    def _wide(self, images: Array) -> Array:
        return images.reshape(-1, self.width)
