"""Pooling, unpooling and upsampling. Three kernels serve them all, in both directions."""

from functools import partial

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job
from minnet.layers import AvgPool, MaxPool
from minnet.layers.windows import SQUARES, Windows
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form
from minnet.tuned.cuda.steps import Fused
from minnet.tuned.cuda.windows import FOR_A_PIXEL, FOR_A_WINDOW, GEOMETRY, geometry

LARGEST = Kernel(
    "largest",
    f"const T* large, T* small, unsigned char* indices, {GEOMETRY}",
    FOR_A_WINDOW
    + """
    T best = 0;
    int winner = -1;
    for (int tap = 0; tap < size * size; ++tap) {
        const int from = pixel(tap / size, tap % size);
        if (from < 0) continue;
        const T value = large[from];
        if (winner < 0 || value > best || value != value) best = value, winner = tap;
    }
    small[at] = best;
    if (indices) indices[at] = winner;
    """,
)
# These two are each other's transpose. With no indices, every tap counts as the winner.
SPREAD = Kernel(
    "spread",
    f"const T* small, const unsigned char* indices, T* large, T scale, {GEOMETRY}",
    FOR_A_PIXEL
    + """
    T sum = 0;
    for (int tap = 0; tap < size * size; ++tap) {
        const int seen_by = window(tap / size, tap % size), from = seen_by * channels + channel;
        if (seen_by >= 0 && (!indices || indices[from] == tap)) sum += small[from];
    }
    large[at] = sum * scale;
    """,
)
COLLECT = Kernel(
    "collect",
    f"const T* large, const unsigned char* indices, T* small, T scale, {GEOMETRY}",
    FOR_A_WINDOW
    + """
    T sum = 0;
    for (int tap = 0; tap < size * size; ++tap) {
        const int from = pixel(tap / size, tap % size);
        if (from >= 0 && (!indices || indices[at] == tap)) sum += large[from];
    }
    small[at] = sum * scale;
    """,
)


def pooling(graph: Builder, node: Node) -> Form | None:
    layer = node.site.layer
    assert isinstance(layer, MaxPool | AvgPool)
    if isinstance(layer, AvgPool) and layer.ceil_mode:  # its windows have no one scale
        return None
    kernel, scale = (LARGEST, 1) if isinstance(layer, MaxPool) else (COLLECT, 1 / layer.size**2)
    launch = partial(_launch, layer.windows, scale)
    return Fused(
        graph, node, partial(launch, kernel, "x", "y"), partial(launch, SPREAD, "dx", "dy")
    )


def doubling(graph: Builder, node: Node) -> Form | None:
    """`MaxUnpool`, and `Upsample`, which has no indices."""
    if getattr(node.site.layer, "mode", "nearest") != "nearest":
        return None
    launch = partial(_launch, SQUARES, 1)
    return Fused(
        graph, node, partial(launch, SPREAD, "y", "x"), partial(launch, COLLECT, "dy", "dx")
    )


def _launch(
    windows: Windows,
    scale: float,
    kernel: Kernel,
    large: str,
    small: str,
    xp: CupyBackend,
    job: Job,
    /,
    **arrays: Array,
) -> None:
    """`large` and `small` name the two images. In a band, the one that is read has the halo."""
    given = {"large": arrays[large], "small": arrays[small], "indices": arrays.get("indices")}
    out, top = small, job.band.above if job.band else 0
    if kernel is SPREAD:
        out, top = large, -top * windows.stride
    _, down, across, _ = arrays[small].shape
    place = geometry(windows, arrays[large], down, across, top)
    kernel(xp, arrays[out].size, scale=scale, **given, **place)
