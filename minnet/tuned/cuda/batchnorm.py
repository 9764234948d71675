"""A kernel for each step of tuned/batchnorm.py, which has the formulas.

Going back, the mask of a ReLU that follows is found again from x, so neither y nor the masked dy is
stored.
"""

from collections.abc import Callable, Collection
from typing import Any

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job
from minnet.layers import ReLU
from minnet.nets.builder import Builder, Node, Tensors
from minnet.tuned.batchnorm import Affine
from minnet.tuned.chains import absorbing
from minnet.tuned.cuda.steps import Partials, add_pieces, adds, for_each, stand_in

# Every kernel finds y by the same operations, so that they all agree on its sign.
AFFINE = """
    const int c = at % channels;
    const T mean = affine[c], scale = affine[channels + c], shift = affine[2 * channels + c];
    auto linear = [&](T value) { return fma(value, scale, shift); };
"""
KEEP_BOTH = """
    pieces[at / channels * 2 * channels + at % channels] = first;
    pieces[(at / channels * 2 + 1) * channels + at % channels] = second;
"""
MOMENTS = Kernel(
    "moments",
    "const T* x, double* pieces, int channels, int length",
    """
    double first = 0, second = 0;
    for (unsigned k = at; k < length; k += threads) first += x[k], second += double(x[k]) * x[k];
    """
    + KEEP_BOTH,
)
STATISTICS = Kernel(
    "statistics",
    "const T* weights, const T* running, const double* sums, double* stats, T* affine, T* seen, "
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
    const double deviation = sqrt(variance + eps);
    const T scale = weights[at] / deviation;
    stats[at] = mean, stats[channels + at] = deviation;
    affine[at] = mean, affine[channels + at] = scale;
    affine[2 * channels + at] = weights[channels + at] - scale * mean;
    """,
)
NORMALISE = Kernel(
    "normalise",
    "const T* x, const T* affine, T* y, int channels, int relu",
    AFFINE + "const T value = linear(x[at]); y[at] = relu && value < 0 ? 0 : value;",
)
GRADIENT_MOMENTS = Kernel(
    "gradient_moments",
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
GRADIENT_STATISTICS = Kernel(
    "gradient_statistics",
    "const double* dsums, const double* stats, T* dweight, T* dbias, T* line, int channels, "
    "double samples, double pixels",
    """
    const double count = samples * pixels, deviation = stats[channels + at];
    const double slope = -dsums[at] / deviation / deviation / count;
    dweight[at] = dsums[at] / deviation, dbias[at] = dsums[channels + at];
    line[at] = slope, line[channels + at] = -dsums[channels + at] / count - slope * stats[at];
    """,
)
INPUT_GRADIENT = Kernel(
    "input_gradient",
    "const T* x, const T* dy, const T* affine, const T* line, T* dx, int channels, int relu",
    AFFINE
    + """
    T passed = dy[at] * (!relu || linear(x[at]) > 0);
    if (line) passed += fma(line[c], x[at], line[channels + c]);
    dx[at] = scale * passed;
    """,
)
SUMMING = {kernel.name: kernel for kernel in (MOMENTS, GRADIENT_MOMENTS)}
PER_CHANNEL = {kernel.name: kernel for kernel in (STATISTICS, GRADIENT_STATISTICS)}
PER_ELEMENT = {kernel.name: kernel for kernel in (NORMALISE, INPUT_GRADIENT)}


def with_relu(graph: Builder, norm: Node, relu: Node) -> list[Node] | None:
    if ReLU in norm.absorbed:
        return None
    norm.output = relu.output
    return [absorbing(norm, relu)]


class Normalised(Affine):
    row, room = 1, 0

    @property
    def reads_x(self) -> bool:
        return super().reads_x or self.relu

    def passed(self, x: Array, dy: Array, affine: Array) -> Array:
        """Only the simulator calls it, on the host."""
        return dy * (x * affine[1] + affine[2] > 0) if self.relu else dy

    def add(
        self,
        kernel: Callable[..., None],
        part: str,
        makes: Collection[str],
        given: Tensors | None = None,
        **options: Any,
    ) -> None:
        """Each step gets the kernel that is named as its method is."""
        super().add(kernel, part, makes, given, **options)
        graph, name, (out, *_) = self.graph, kernel.__name__, makes
        numbers = {"channels": self.width, "relu": self.relu, "pixels": self.pixels}
        numbers["eps"] = vars(self.node.site.layer)["eps"]
        partials = Partials(graph, self.node.x, terms=2)

        def by_channel(xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
            PER_CHANNEL[name](xp, self.width, samples=job.total, **arrays, **numbers)

        def in_pieces(xp: CupyBackend, job: Job, /, room: Array, **arrays: Array) -> None:
            pieces, length = partials.carve(room, arrays["x"]), arrays["x"].size
            SUMMING[name](xp, pieces.size // 2, pieces=pieces, length=length, **arrays, **numbers)
            add_pieces(xp, pieces, arrays["adder"], arrays[out], adds(job))

        if name in SUMMING:
            stand_in(
                graph, in_pieces, {"room": partials.scratch}, partials.adder(), accumulates=True
            )
        elif name in PER_CHANNEL:
            stand_in(graph, by_channel)
        else:
            stand_in(graph, for_each(out, PER_ELEMENT[name], **numbers))
