"""Batch norm, with any ReLU after it. Each direction sums, finds coefficients, and applies them.

    y = (x - mean) scale + bias                 affine = (mean, scale, bias)
    dx = scale (dy + slope (x - mean) + offset)   line = (slope, offset)

Going back, the ReLU's mask is found again from x, so neither y nor the masked dy is stored.
"""

from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel, kernel
from minnet.engine import Job, Tensor
from minnet.layers import BatchNorm, ReLU
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, Form, Node
from minnet.shapes import as_rows
from minnet.tuned.cuda.steps import Partials, add_kernel, add_pieces, adds

# Every kernel finds y by the same operations, so that they all agree on its sign.
AFFINE = """
    const int c = at % channels;
    const T mean = affine[c], scale = affine[channels + c], bias = affine[2 * channels + c];
    auto linear = [&](T value) { return fma(value - mean, scale, bias); };
"""
KEEP_BOTH = """
    pieces[at / channels * 2 * channels + at % channels] = first;
    pieces[(at / channels * 2 + 1) * channels + at % channels] = second;
"""


def _linear(x: Array, affine: Array) -> Array:
    return (x - affine[0]) * affine[1] + affine[2]


def _passed(x: Array, dy: Array, affine: Array, relu: bool) -> Array:
    return dy * (_linear(x, affine) > 0) if relu else dy


def _keep(pieces: Array, *terms: Array) -> None:
    pieces.fill(0)
    pieces[0] = [as_rows(term).sum(axis=0, dtype=EXACT) for term in terms]


@kernel(
    "const T* x, double* pieces, int channels, int length",
    """
    double first = 0, second = 0;
    for (unsigned k = at; k < length; k += threads) first += x[k], second += double(x[k]) * x[k];
    """
    + KEEP_BOTH,
)
def moments(x: Array, pieces: Array, **unused: Any) -> None:
    _keep(pieces, x, x.astype(EXACT) ** 2)


@kernel(
    "const T* weights, const T* running, const double* sums, double* inverse, T* affine, T* seen, "
    "int channels, double samples, double pixels, double eps",
    """
    const double count = samples * pixels;
    double mean = running[at], variance = running[channels + at];
    if (sums) {
        seen[at] = mean, seen[channels + at] = variance;
        mean = sums[at] / count, variance = sums[channels + at] / count - mean * mean;
        if (variance < 0) variance = 0;
        if (count > 1) seen[at] = mean, seen[channels + at] = variance * count / (count - 1);
    }
    inverse[at] = 1 / sqrt(variance + eps);
    affine[at] = mean;
    affine[channels + at] = weights[at] * inverse[at];
    affine[2 * channels + at] = weights[channels + at];
    """,
)
def statistics(
    weights: Array,
    running: Array,
    inverse: Array,
    affine: Array,
    sums: Array = None,
    seen: Array = None,
    **given: float,
) -> None:
    """With no sums, it takes the running statistics. `inverse` is 1 / deviation."""
    count, (mean, variance) = given["samples"] * given["pixels"], running.astype(EXACT)
    if sums is not None:
        mean = sums[0] / count
        variance = np.maximum(sums[1] / count - mean**2, 0)
        seen[...] = (mean, variance * count / (count - 1)) if count > 1 else running
    inverse[...] = 1 / np.sqrt(variance + given["eps"])
    affine[...] = mean, weights[0] * inverse, weights[1]


@kernel(
    "const T* x, const T* affine, T* y, int channels, int relu",
    AFFINE + "const T value = linear(x[at]); y[at] = relu && value < 0 ? 0 : value;",
)
def normalise(x: Array, affine: Array, y: Array, relu: bool, **unused: Any) -> None:
    y[...] = np.maximum(_linear(x, affine), 0) if relu else _linear(x, affine)


@kernel(
    "const T* x, const T* dy, const T* affine, double* pieces, int channels, int length, int relu",
    AFFINE
    + """
    double first = 0, second = 0;
    for (unsigned k = at; k < length; k += threads) {
        const T passed = dy[k] * (!relu || linear(x[k]) > 0);
        first += passed * (x[k] - mean), second += passed;
    }
    """
    + KEEP_BOTH,
)
def gradient_moments(
    x: Array, dy: Array, affine: Array, pieces: Array, relu: bool, **unused: Any
) -> None:
    passed = _passed(x, dy, affine, relu)
    _keep(pieces, passed * (x - affine[0]), passed)


@kernel(
    "const double* sums, const double* inverse, T* dweight, T* dbias, T* line, int channels, "
    "double samples, double pixels",
    """
    dweight[at] = sums[at] * inverse[at];
    dbias[at] = sums[channels + at];
    line[at] = -sums[at] * inverse[at] * inverse[at] / (samples * pixels);
    line[channels + at] = -sums[channels + at] / (samples * pixels);
    """,
)
def gradient_statistics(
    sums: Array, inverse: Array, dweight: Array, dbias: Array, line: Array, **given: float
) -> None:
    dweight[...], dbias[...] = sums[0] * inverse, sums[1]
    line[...] = np.array([sums[0] * inverse**2, sums[1]]) / -(given["samples"] * given["pixels"])


@kernel(
    "const T* x, const T* dy, const T* affine, const T* line, T* dx, int channels, int relu",
    AFFINE
    + """
    T passed = dy[at] * (!relu || linear(x[at]) > 0);
    if (line) passed += line[c] * (x[at] - mean) + line[channels + c];
    dx[at] = scale * passed;
    """,
)
def normalise_backward(
    dy: Array, affine: Array, dx: Array, relu: bool, x: Array = None, line: Array = None, **_: Any
) -> None:
    """A frozen layer has no line, since its statistics do not depend on x."""
    through_statistics = 0 if line is None else line[0] * (x - affine[0]) + line[1]
    dx[...] = affine[1] * (_passed(x, dy, affine, relu) + through_statistics)


class Normalised(Form):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        assert isinstance(node.site.layer, BatchNorm)
        self.channels, self.relu = node.x.shape[-1], ReLU in node.absorbed
        self.numbers: dict[str, Any] = {"channels": self.channels, "relu": self.relu}
        self.numbers |= {"pixels": prod(node.x.shape[:-1]), "eps": node.site.layer.eps}
        self.affine = graph.once(f"{node.name}.affine", (3, self.channels))
        self.inverse = graph.once(f"{node.name}.inverse", (self.channels,), EXACT)

    def forward(self) -> None:
        node, affine, batch = self.node, self.affine, {}
        if node.gradients:  # the batch's statistics go where a gradient would, for the update
            seen = node.gradients["running_mean"].view((2, self.channels))
            batch = {"sums": self._sums("sums", moments, x=node.x), "seen": seen}
        pairs = {"weights": "weight", "running": "running_mean"}  # the bias and variance follow
        weights = {
            pair: node.weights[name].view((2, self.channels)) for pair, name in pairs.items()
        }
        writes = {"inverse": self.inverse, "affine": affine}
        self._add(statistics, "statistics", not batch, **weights, **writes, **batch)
        self._add(normalise, "", True, x=node.x, affine=affine, y=node.y)

    def backward(self) -> None:
        node, line = self.node, None
        reads = {"x": node.x, "dy": node.dy, "affine": self.affine}
        if node.gradients:
            sums = self._sums("dsums", gradient_moments, **reads)
            line = self.graph.once(f"{node.name}.line", (2, self.channels))
            writes = {"dweight": node.gradients["weight"], "dbias": node.gradients["bias"]}
            writes["line"] = line
            self._add(gradient_statistics, "statistics", sums=sums, inverse=self.inverse, **writes)
        elif not self.relu:
            del reads["x"]
        if node.dx:
            self._add(normalise_backward, "", False, **reads, line=line, dx=node.dx)

    def _add(self, kernel: Kernel, part: str, cheap: bool = False, /, **tensors: Any) -> None:
        add_kernel(self.graph, self.node, kernel, part, cheap, **tensors, **self.numbers)

    def _sums(self, name: str, kernel: Kernel, /, **reads: Tensor) -> Tensor:
        """Add the step in which the kernel adds up two things for each channel."""
        graph, node, partials = self.graph, self.node, Partials(self.graph, self.node.x, terms=2)

        def launch(
            xp: CupyBackend, job: Job, room: Array, ones: Array, sums: Array, **arrays: Array
        ) -> None:
            pieces, length = partials.carve(room, arrays["x"]), arrays["x"].size
            kernel(xp, pieces.size // 2, pieces=pieces, length=length, **arrays, **self.numbers)
            add_pieces(xp, pieces, ones, sums, adds(job))

        sums = graph.once(f"{node.name}.{name}", (2, self.channels), EXACT)
        graph.add(
            node,
            launch,
            "sum",
            reads=reads | {"ones": partials.ones()},
            sums={"sums": sums},
            scratch={"room": partials.scratch},
            cost=ELEMENT_COST * node.x.size,
            accumulates=True,
        )
        return sums
