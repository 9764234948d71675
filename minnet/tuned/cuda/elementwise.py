"""Activations, dropout, joins and embedding: each a single launch, in either direction."""

from functools import partial
from math import prod

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job
from minnet.layers import GELU, Dropout
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Choice, Form
from minnet.tuned import chains, vocabulary
from minnet.tuned.cuda.steps import Fused, for_each, stand_in


def activation(name: str, value: str, slope: str, *settings: str) -> Choice:
    """From C expressions for y in terms of `in`, and for its slope in terms of x[at] or y[at].

    They may also use those `settings` of the layer.
    """
    extra = "".join(f", T {setting}" for setting in settings)
    forward = Kernel(name, "const T* x, T* y" + extra, f"const T in = x[at]; y[at] = {value};")
    parameters = "const T* dy, const T* x, const T* y, T* dx" + extra
    backward = Kernel(f"{name}_backward", parameters, f"dx[at] = dy[at] * ({slope});")

    def form(graph: Builder, node: Node) -> Form:
        own = {setting: getattr(node.site.layer, setting) for setting in settings}
        return Fused(graph, node, for_each("y", forward, **own), for_each("dx", backward, **own))

    return form


relu = activation("relu", "in < 0 ? 0 : in", "y[at] > 0")  # so written, a NaN stays one
tanh = activation("tanh", "tanh(in)", "1 - y[at] * y[at]")
sigmoid = activation("sigmoid", "1 / (1 + exp(-in))", "y[at] * (1 - y[at])")
leaky_relu = activation("leaky", "in < 0 ? slope * in : in", "y[at] > 0 ? 1 : slope", "slope")
silu = activation(
    "silu", "in / (1 + exp(-in))", "(1 + x[at] / (1 + exp(x[at]))) / (1 + exp(-x[at]))"
)

_NORMAL = "erfc(-x[at] * T(0.7071067811865476)) / 2"
_BELL = "exp(-x[at] * x[at] / 2) * T(0.3989422804014327)"
_TANH = f"tanh(x[at] * (T({GELU.A}) + T({GELU.B}) * x[at] * x[at]))"
_INNER_SLOPE = f"(T({GELU.A}) + T({3 * GELU.B}) * x[at] * x[at])"
gelu = activation(
    "gelu",
    f"in * (approximate ? (1 + {_TANH}) / 2 : {_NORMAL})",
    f"""approximate ? (1 + {_TANH}) * (1 + x[at] * (1 - {_TANH}) * {_INNER_SLOPE}) / 2
        : {_NORMAL} + x[at] * {_BELL}""",
    "approximate",
)


DROPOUT = Kernel(  # the hash is that of nets/draws.py
    "dropout",
    "const T* x, T* y, const unsigned* key, unsigned first, unsigned before, int each, "
    "unsigned least, T scale",
    """
    auto mix = [](unsigned bits) {
        bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
        bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
        return bits ^ bits >> 16;
    };
    const unsigned seed = mix(first + at / each + *key), element = before + at % each;
    y[at] = x[at] * (mix(element * 0x9E3779B1u ^ seed) >= least ? scale : 0);
    """,
)


def dropout(graph: Builder, node: Node) -> Form:
    assert isinstance(node.site.layer, Dropout)
    p, row = node.site.layer.p, prod(node.x.shape[1:])

    def launch(source: str, out: str, xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
        x, y, key = arrays[source], arrays[out], arrays["random key"]
        before = (job.band.top if job.band else 0) * row % 2**32
        place = {"first": job.position % 2**32, "before": before, "each": x.size // len(x)}
        DROPOUT(xp, x.size, x=x, y=y, key=key, least=int(p * 2**32), scale=1 / (1 - p), **place)

    if not graph.training:
        return chains.View(graph, node)
    return Fused(graph, node, partial(launch, "x", "y"), partial(launch, "dy", "dx"))


_WHICH_BRANCH = "const int pixel = at / (first + second), channel = at % (first + second);"
JOIN = Kernel(
    "join",
    "const T* x, const T* other, T* y, int first, int second",
    _WHICH_BRANCH
    + """
    y[at] = channel < first ? x[pixel * first + channel] : other[pixel * second + channel - first];
    """,
)
PART = Kernel(
    "part",
    "const T* dy, T* dx, T* dother, int first, int second",
    _WHICH_BRANCH
    + """
    if (dx && channel < first) dx[pixel * first + channel] = dy[at];
    if (dother && channel >= first) dother[pixel * second + channel - first] = dy[at];
    """,
)


def skip(graph: Builder, node: Node) -> Form:
    widths = {"first": node.x.shape[-1], "second": node.y.shape[-1] - node.x.shape[-1]}
    return Fused(graph, node, for_each("y", JOIN, **widths), for_each("dy", PART, **widths))


ADD = Kernel(
    "add_branches",
    "const T* x, const T* other, T* y, int relu",
    "const T sum = x[at] + other[at]; y[at] = relu && sum < 0 ? 0 : sum;",
)


class Sum(chains.Sum):
    def forward(self) -> None:
        super().forward()
        stand_in(self.graph, for_each("y", ADD, relu=self.relu))


TAKE = Kernel(
    "take",
    "const L* x, const T* weight, const T* positions, T* y, int length, int width, int start",
    """
    const int token = at / width, c = at % width;
    y[at] = weight[x[token] * width + c] + positions[(start + token % length) * width + c];
    """,
)


class Lookup(vocabulary.Lookup):
    def forward(self) -> None:
        length, width = self.node.y.shape

        def launch(xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
            start = job.batch.values["start"] if self.graph.context else 0
            TAKE(xp, arrays["y"].size, length=length, width=width, start=start, **arrays)

        super().forward()
        stand_in(self.graph, launch)
