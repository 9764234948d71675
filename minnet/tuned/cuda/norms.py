"""Layer norm and group norm. Both normalise *sets* of elements, which never span two samples.

A set is `pixels` pixels of one of `groups` groups of channels; in layer norm, both are 1. Several
threads, its *lanes*, share its sums. A second kernel adds those up, and a third applies them.
"""

from math import prod

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job, Scratch
from minnet.layers import GroupNorm, LayerNorm
from minnet.nets.builder import EVERY_SAMPLE, EXACT, Builder, Node
from minnet.nets.plain import Plain
from minnet.shapes import ceil_div
from minnet.tuned.cuda.steps import Partials, add_pieces, in_a_call, stand_in

TERMS_PER_LANE, MOST_LANES = 32, 1024
SUMS = 4  # for each lane, and then as many figures for each set

SIZES = "int channels, int groups, int pixels, int lanes"
SETS = """
    const int wide = channels / groups, count = pixels * wide;
    auto element = [&](int set, int k) {
        return (set / groups * pixels + k / wide) * channels + set % groups * wide + k % wide;
    };
    auto set_of = [&](int k) { return k / channels / pixels * groups + k % channels / wide; };
"""

# With d = dy weight, and u = x less the set's first x, which keeps the digits of a small variance:
LANES = Kernel(  # Σu, Σu², Σd and Σdu
    "norm_lanes",
    f"const T* x, const T* dy, const T* weight, double* sums, {SIZES}",
    SETS
    + """
    const int set = at / lanes;
    double own[4] = {};
    for (int k = at % lanes; k < count; k += lanes) {
        const int from = element(set, k);
        const double u = x[from] - x[element(set, 0)];
        const double d = dy ? dy[from] * (weight ? weight[from % channels] : 1) : 0;
        own[0] += u, own[1] += u * u, own[2] += d, own[3] += d * u;
    }
    for (int n = 0; n < 4; ++n) sums[4 * at + n] = own[n];
    """,
)
FIGURES = Kernel(  # the mean, 1 / deviation, mean(d) and mean(d normal)
    "norm_figures",
    f"const T* x, const double* sums, T* figures, double eps, {SIZES}",
    SETS
    + """
    double mean[4] = {};
    for (int lane = 0; lane < lanes; ++lane)
        for (int n = 0; n < 4; ++n) mean[n] += sums[4 * (at * lanes + lane) + n];
    for (int n = 0; n < 4; ++n) mean[n] /= count;
    const double variance = mean[1] - mean[0] * mean[0];
    const double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + eps);
    figures[4 * at] = mean[0] + x[element(at, 0)];
    figures[4 * at + 1] = inverse;
    figures[4 * at + 2] = mean[2];
    figures[4 * at + 3] = (mean[3] - mean[0] * mean[2]) * inverse;
    """,
)
APPLY = Kernel(
    "norm",
    f"const T* x, const T* figures, const T* weight, const T* bias, const T* dy, T* out, {SIZES}",
    SETS
    + """
    const T* own = figures + 4 * set_of(at);
    const T normal = (x[at] - own[0]) * own[1], gain = weight ? weight[at % channels] : 1;
    if (dy) out[at] = (dy[at] * gain - own[2] - normal * own[3]) * own[1];
    else out[at] = normal * gain + (bias ? bias[at % channels] : 0);
    """,
)
GRADIENTS = Kernel(
    "norm_gradients",
    f"const T* x, const T* figures, const T* dy, T* pieces, int length, {SIZES}",
    SETS
    + """
    double dweight = 0, dbias = 0;
    for (unsigned k = at; k < length; k += threads) {
        const T* own = figures + 4 * set_of(k);
        dweight += dy[k] * (x[k] - own[0]) * own[1], dbias += dy[k];
    }
    pieces[at] = dweight, pieces[threads + at] = dbias;
    """,
)


class Norm(Plain):
    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node)
        assert isinstance(self.layer, LayerNorm | GroupNorm)
        *space, channels = node.x.shape
        groups, pixels, self.eps = 1, 1, self.layer.eps
        if isinstance(self.layer, GroupNorm):
            groups, pixels = self.layer.groups, prod(space)
        self.count = pixels * channels // groups  # in a set
        self.lanes = min(MOST_LANES, ceil_div(self.count, TERMS_PER_LANE))
        self.sizes = {"channels": channels, "groups": groups, "pixels": pixels, "lanes": self.lanes}
        sets = in_a_call(node.x) // self.count
        self.scratch = {
            "sums": Scratch(SUMS * sets * self.lanes, EXACT, EVERY_SAMPLE),
            "figures": Scratch(SUMS * sets, graph.dtype, EVERY_SAMPLE),
        }
        self.partials = Partials(graph, node.x, terms=2, dtype=graph.dtype)

    def forward(self) -> None:
        super().forward()
        stand_in(self.graph, self._launch, self.scratch)

    def backward(self) -> None:
        super().backward()
        scratch = self.scratch | {"room": self.partials.scratch}
        stand_in(self.graph, self._launch, scratch, self.partials.adder())

    def _launch(self, xp: CupyBackend, job: Job, /, **arrays: Array) -> None:
        x, given = arrays["x"], arrays | self.sizes
        sets, out = x.size // self.count, arrays.get("dx" if "dy" in arrays else "y")
        LANES(xp, sets * self.lanes, **given)
        FIGURES(xp, sets, eps=self.eps, **given)
        if out is not None:
            APPLY(xp, x.size, out=out, **given)
        if "dweight" in arrays:
            pieces = self.partials.carve(arrays["room"], x).reshape(2, -1, x.shape[-1])
            GRADIENTS(xp, pieces[0].size, pieces=pieces, length=x.size, **given)
            for name, own in zip(("dweight", "dbias"), pieces, strict=True):
                add_pieces(xp, own, arrays["adder"], arrays[name])
