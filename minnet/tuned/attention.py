"""Attention a tile of queries at a time, so that memory is linear in the length.

Backward makes each tile's scores again, as in Dao and others, "FlashAttention" (arXiv:2205.14135).
A tile meets all its keys at once, so no sum need be rescaled. In memory a sample's scores are
(keys, heads, queries), since a sum over the keys is then a sum of a few long rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from minnet.backend import Array, Backend, Shape
from minnet.layers import Attention
from minnet.layers.base import Arrays
from minnet.layers.dense import linear_backward
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form
from minnet.nets.plain import Plain
from minnet.shapes import carve, slices

TILE = 128  # queries


@dataclass(frozen=True)
class InTiles(Attention):
    room: int = 0  # scores in a tile, which has as many heads as fit

    @classmethod
    def form(cls, graph: Builder, node: Node) -> Form | None:
        layer = cls(**vars(node.site.layer), room=graph.block)
        return Plain(graph, node, layer) if layer.blockwise else None

    def constants(self, shape: Shape) -> dict[str, Array]:
        tile = super().constants((min(shape[0], TILE), shape[1]))
        return {name: mask.T.copy() for name, mask in tile.items()}  # by key, as the scores are

    def saves(self, shape: Shape) -> dict[str, Shape]:
        arrays = super().saves(shape).items()
        return {name: one for name, one in arrays if name != "scores" or _is_kept(shape[0])}

    def scratch(self, shape: Shape) -> Arrays:
        tile = (self._heads(shape[0]), min(shape[0], TILE), shape[0])
        tiles = dict.fromkeys(["dscores", "terms"] + ["scores"] * (not _is_kept(shape[0])), tile)
        return {**super().scratch(shape), **tiles, "spare": shape}

    def attend(
        self, xp: Backend, q: Array, k: Array, v: Array, out: Array, p: Array, *rest: Array
    ) -> None:
        for queries, keys in self._tiles(q, k):
            tile = _tile_in(p, q[queries], k[keys])
            self.multiply(xp, k[keys], q[queries].swapaxes(2, 3), out=tile.swapaxes(2, 3))
            self.softmax(xp, tile, None, q.shape[-1], True, *rest, None)
            self.multiply(xp, tile, v[keys], out=out[queries])

    def backward(  # type: ignore[override]
        self,
        xp: Backend,
        x: Array,
        in_weight: Array,
        out_weight: Array,
        qkv: Array,
        scores: Array,
        mixed: Array,
        dy: Array,
        dqkv: Array,
        dscores: Array,
        dmixed: Array,
        line: Array,
        terms: Array = None,
        spare: Array = None,
        mask: Array = None,
        din_weight: Array = None,
        din_bias: Array = None,
        dout_weight: Array = None,
        dout_bias: Array = None,
        dx: Array = None,
    ) -> None:
        linear_backward(xp, mixed, out_weight, dy, dout_weight, dout_bias, dmixed)
        (q, k, v), (dq, dk, dv) = self.in_heads(qkv, 3), self.in_heads(dqkv, 3)
        (dout,), again = self.in_heads(dmixed), not _is_kept(x.shape[1])
        for queries, keys in self._tiles(q, k):
            p, dp = (_tile_in(room, q[queries], k[keys]) for room in (scores, dscores))
            if again:
                self.multiply(xp, k[keys], q[queries].swapaxes(2, 3), out=p.swapaxes(2, 3))
            self.multiply(xp, v[keys], dout[queries].swapaxes(2, 3), out=dp.swapaxes(2, 3))
            self.softmax(xp, p, dp, q.shape[-1], again, line, mask, terms)
            add = queries[-1].stop < x.shape[1]  # a later tile has seen these keys
            self.multiply(xp, p.swapaxes(2, 3), dout[queries], dv[keys], add, spare)
            self.multiply(xp, dp.swapaxes(2, 3), q[queries], dk[keys], add, spare)
            self.multiply(xp, dp, k[keys], out=dq[queries])
        linear_backward(xp, x, in_weight, dqkv, din_weight, din_bias, dx)

    def softmax(self, xp: Any, p: Array, dp: Array, depth: int, fresh: bool, *rooms: Array) -> None:
        """If p is `fresh`, make it shares. If there is a dp, take that back through the softmax."""
        line, mask, terms = rooms
        line = carve(line.reshape(-1), *p.shape[:3])
        if fresh:
            self.to_shares(xp, p, depth, line, mask.T if self.causal else None)
        if dp is not None:
            self.from_shares(xp, p, dp, depth, _tile_in(terms, p, p.swapaxes(2, 3)), line)

    def multiply(
        self, xp: Any, a: Array, b: Array, out: Array, add: bool = False, spare: Array = None
    ) -> None:
        """In each head of each sample. With `add`, out += a @ b."""
        result = carve(spare.reshape(-1), *out.shape) if add else out
        for stacks in as_stacks(a, b, result):
            xp.matmul(*stacks)
        if add:
            xp.add(out, result, out=out)

    def _heads(self, length: int) -> int:
        fit = max(1, self.room // (TILE * length))
        return self.heads if _is_kept(length) else min(self.heads, fit)

    def _tiles(self, q: Array, k: Array) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """The indices of each tile's queries, and of the keys that they see. The first sees all."""
        length, earlier = q.shape[2], k.shape[2] - q.shape[2]
        groups, tiles = slices(self.heads, self._heads(length)), slices(length, TILE)[::-1]
        for heads, rows in product(groups, tiles):
            seen = slice(earlier + rows.stop if self.causal else None)
            yield (slice(None), heads, rows), (slice(None), heads, seen)


def _is_kept(length: int) -> bool:
    """A quarter of a tile is quicker to keep than to make again."""
    return length <= TILE // 2


def _tile_in(room: Array, q: Array, k: Array) -> Array:
    """A view of it as (n, heads, queries, keys)."""
    samples, heads, queries, _ = q.shape
    return carve(room.reshape(-1), samples, k.shape[2], heads, queries).transpose(0, 2, 3, 1)


def as_stacks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """A product's stack has one axis, so loop over the samples or heads, whichever are fewer."""
    by_heads = arrays[0].shape[1] < len(arrays[0])
    return zip(*(array.swapaxes(0, 1) if by_heads else array for array in arrays), strict=True)
