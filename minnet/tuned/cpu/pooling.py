"""2x2 max pooling and its inverse, on all four corners of the windows at once."""

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.layers import MaxPool, MaxUnpool
from minnet.layers.base import Arrays, Typed
from minnet.layers.windows import Windows
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form
from minnet.tuned.chains import written_as
from minnet.tuned.side_by_side import SideBySide

ROOM = 2  # blocks in a call, since most of its sweeps are over a quarter of the image
SQUARES = SideBySide(2, 2)
CORNERS = {"corners": np.arange(4, dtype=np.uint8)[:, None]}


def max_pool(graph: Builder, node: Node) -> Form | None:
    assert isinstance(node.site.layer, MaxPool)
    suits = node.site.layer.windows == Windows(2, 2)
    return written_as(Pool, ROOM)(graph, node) if suits else None


class Pool(MaxPool):
    def constants(self, shape: Shape) -> dict[str, Array]:
        return CORNERS

    def scratch(self, shape: Shape) -> Arrays:
        return _scratch(self.output_shape(shape))

    def forward(  # type: ignore[override]
        self,
        xp: Backend,
        x: Array,
        y: Array,
        taps: Array,
        spare: Array,
        flags: Array,
        indices: Array = None,
    ) -> None:
        taps = SQUARES.unfold(xp, x, taps, border=float("-inf")).reshape(4, -1)
        pairs, largest = spare.reshape(4, -1)[:2], y.reshape(-1)
        xp.maximum(taps[:2], taps[2:], out=pairs)
        xp.maximum(pairs[0], pairs[1], out=largest)
        if indices is not None:  # count the corners that lose: first (1 + second (1 + third))
            lost = flags.reshape(4, -1)[:3]
            xp.not_equal(taps[:3], largest, out=lost)
            first, second, third = lost.view("uint8")
            xp.add(third, 1, out=third)
            xp.multiply(second, third, out=second)
            xp.add(second, 1, out=second)
            xp.multiply(first, second, out=indices.reshape(-1))

    def backward(  # type: ignore[override]
        self,
        xp: Backend,
        dy: Array,
        indices: Array,
        corners: Array,
        dx: Array,
        taps: Array,
        flags: Array,
    ) -> None:
        Unpool().forward(xp, dy, indices, corners, dx, taps, flags)


class Unpool(MaxUnpool):
    def constants(self, shape: Shape) -> dict[str, Array]:
        return CORNERS

    def scratch(self, shape: Shape) -> Arrays:
        return _scratch(shape)

    def forward(  # type: ignore[override]
        self,
        xp: Backend,
        x: Array,
        indices: Array,
        corners: Array,
        y: Array,
        taps: Array,
        flags: Array,
    ) -> None:
        won = _winners(xp, indices, corners, flags, out=taps)
        xp.multiply(won, x.reshape(-1), out=won)
        SQUARES.fold(xp, won.reshape(4, *x.shape), out=y)

    def backward(  # type: ignore[override]
        self,
        xp: Backend,
        dy: Array,
        indices: Array,
        corners: Array,
        dx: Array,
        taps: Array,
        spare: Array,
        flags: Array,
    ) -> None:
        taps = SQUARES.unfold(xp, dy, taps).reshape(4, -1)
        xp.multiply(taps, _winners(xp, indices, corners, flags, out=spare), out=taps)
        xp.add(taps[:2], taps[2:], out=taps[:2])
        xp.add(taps[0], taps[1], out=dx.reshape(-1))


def _scratch(pooled: Shape) -> Arrays:
    taps = SQUARES.scratch(pooled)
    return {"taps": taps, "spare": taps, "flags": Typed(taps, bool)}


def _winners(xp: Backend, indices: Array, corners: Array, flags: Array, out: Array) -> Array:
    """(4, windows), with a 1 at each window's index."""
    flags, out = flags.reshape(4, -1), out.reshape(4, -1)
    xp.equal(indices.reshape(-1), corners, out=flags)
    xp.copyto(out, flags)
    return out
