"""Self-attention, as the textbook has it and in tiles."""

from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, check_count
from minnet.layers.dense import first_weights, linear, linear_backward
from minnet.shapes import carve, slices

TILE = 128  # queries, and keys, in one tile of the scores


@dataclass(frozen=True)
class Attention(Layer):
    """Each token takes a weighted mean of the tokens' values, separately in each head.

        q, k, v = x @ in_weight.T + in_bias,   each cut into heads of d channels
        scores = softmax(q k.T / sqrt(d)),     over the keys; if `causal`, not over later ones
        y = (scores v) @ out_weight.T + out_bias

    Vaswani and others, "Attention Is All You Need" (arXiv:1706.03762). With `blockwise=False` it
    keeps all T x T scores for backward. By default it holds one tile of them, and backward makes
    each again, so memory is linear in T: Dao and others, "FlashAttention" (arXiv:2205.14135).
    """

    heads: int
    causal: bool = True
    blockwise: bool = True

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 2:
            raise UsageError(
                f"Attention needs sequences (tokens, width), but its input has shape {shape}. "
                "Begin the net with Embedding(width)."
            )
        if shape[1] % self.heads:
            raise UsageError(f"a width of {shape[1]} cannot be cut into {self.heads} equal heads")
        return shape

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        width = shape[1]
        return {
            "in_weight": first_weights(3 * width, width),
            "in_bias": Parameter((3 * width,)),
            "out_weight": first_weights(width, width),
            "out_bias": Parameter((width,)),
        }

    def constants(self, shape: Shape) -> dict[str, Array]:
        """Added to a tile on the diagonal, it hides each query's later keys."""
        side = min(shape[0], TILE)
        return {"mask": np.tril(np.full((side, side), -inf), -1)} if self.causal else {}

    def saves(self, shape: Shape) -> Arrays:
        length, width = shape
        both = {"qkv": (length, 3 * width), "mixed": shape}
        if self.blockwise and length > TILE // 2:  # a quarter of a tile is quicker to keep
            return both | {"log_sums": (self.heads, length, 1)}
        return both | {"scores": (self.heads, length, length)}

    def caches(self, shape: Shape) -> dict[str, Shape]:
        if not self.causal:
            raise UsageError("a net generates one token after another only if it is causal")
        return {"key_cache": shape, "value_cache": shape}

    def scratch(self, shape: Shape) -> Arrays:
        length, width = shape
        queries = min(length, TILE) if self.blockwise else length
        tile = (self.heads, queries, queries if length > 1 else TILE)  # one query may have a cache
        lines = (3, self.heads, length)
        gradients = {"dtile": tile, "dqkv": (length, 3 * width), "dmixed": shape}
        return {"tile": tile, "lines": lines, "spare": shape} | gradients

    def forward(
        self,
        xp: Backend,
        x: Array,
        in_weight: Array,
        in_bias: Array,
        out_weight: Array,
        out_bias: Array,
        y: Array,
        qkv: Array,
        mixed: Array,
        tile: Array,
        lines: Array,
        mask: Array = None,
        scores: Array = None,
        log_sums: Array = None,
        key_cache: Array = None,
        value_cache: Array = None,
        start: int | None = None,
    ) -> None:
        """x and y are (n, T, width); q, k, v and `out` are (n, heads, T, d)."""
        linear(xp, x, in_weight, in_bias, qkv)
        q, k, v = self._parted(qkv)
        xp.multiply(q, 1 / sqrt(q.shape[-1]), out=q)
        if start is not None:  # in generation, the earlier tokens' keys and values are at hand
            k, v = (
                self._extended(xp, key_cache, start, k),
                self._extended(xp, value_cache, start, v),
            )
        out, lines = self._in_heads(mixed), lines.reshape(3, *q.shape[:-1], 1)
        for rows in slices(x.shape[1], tile.shape[2]):
            top, total, before = lines[:, :, :, rows]
            first = (start or 0) + rows.start
            # With one tile this is the textbook's softmax. With more it is "online": each query has
            # its top score so far, and sums that are relative to that.
            for columns in self._seen(first + top.shape[2], k, tile):
                p = _scores(xp, q[:, :, rows], k[:, :, columns], first - columns.start, mask, tile)
                xp.max(p, axis=-1, out=top[..., 0])
                if columns.start:
                    _rescale(xp, before, top, total, out[:, :, rows])
                xp.subtract(p, top, out=p)
                xp.exp(p, out=p)
                xp.sum(p, axis=-1, out=(before if columns.start else total)[..., 0])
                if columns.start:
                    xp.add(total, before, out=total)
                _product(xp, p, v[:, :, columns], out[:, :, rows], y, adding=columns.start > 0)
                xp.copyto(before, top)
        top, total, _ = lines
        xp.divide(out, total, out=out)
        if scores is not None:
            xp.divide(p, total, out=scores.swapaxes(2, 3))  # by key, as in `_scores`
        if log_sums is not None:  # then a score is exp(q k - log_sum), with no other needed
            xp.log(total, out=log_sums)
            xp.add(log_sums, top, out=log_sums)
        linear(xp, mixed, out_weight, out_bias, y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        in_weight: Array,
        out_weight: Array,
        qkv: Array,
        mixed: Array,
        dy: Array,
        dqkv: Array,
        dmixed: Array,
        tile: Array,
        dtile: Array,
        lines: Array,
        spare: Array,
        mask: Array = None,
        scores: Array = None,
        log_sums: Array = None,
        din_weight: Array = None,
        din_bias: Array = None,
        dout_weight: Array = None,
        dout_bias: Array = None,
        dx: Array = None,
    ) -> None:
        """Through the softmax p, ds = p (dp - Σ p dp), and that sum equals Σ out dout."""
        linear_backward(xp, mixed, out_weight, dy, dout_weight, dout_bias, dmixed)
        (q, k, v), (dq, dk, dv) = self._parted(qkv), self._parted(dqkv)
        dout, sums = self._in_heads(dmixed), carve(lines.reshape(-1), *q.shape[:-1], 1)
        xp.multiply(mixed, dmixed, out=spare)
        xp.sum(self._in_heads(spare), axis=-1, out=sums[..., 0])
        for rows in slices(x.shape[1], tile.shape[2]):
            queries, douts = q[:, :, rows], dout[:, :, rows]
            for columns in self._seen(rows.stop, k, tile):
                if scores is None:
                    p = _scores(
                        xp, queries, k[:, :, columns], rows.start - columns.start, mask, tile
                    )
                    xp.subtract(p, log_sums[:, :, rows], out=p)
                    xp.exp(p, out=p)
                else:
                    p = scores.swapaxes(2, 3)
                ds = _scores(xp, douts, v[:, :, columns], 0, None, dtile)
                xp.subtract(ds, sums[:, :, rows], out=ds)
                xp.multiply(ds, p, out=ds)
                again = rows.start > (columns.start if self.causal else 0)  # these keys were seen
                _product(xp, p.swapaxes(2, 3), douts, dv[:, :, columns], spare, again)
                _product(xp, ds.swapaxes(2, 3), queries, dk[:, :, columns], spare, again)
                _product(xp, ds, k[:, :, columns], dq[:, :, rows], spare, columns.start > 0)
        xp.multiply(dq, 1 / sqrt(q.shape[-1]), out=dq)
        linear_backward(xp, x, in_weight, dqkv, din_weight, din_bias, dx)

    def _in_heads(self, array: Array) -> Array:
        """A view of (n, T, width) as (n, heads, T, d)."""
        return array.reshape(*array.shape[:2], self.heads, -1).swapaxes(1, 2)

    def _parted(self, qkv: Array) -> Array:
        """A view of (n, T, 3 width) as (3, n, heads, T, d)."""
        return qkv.reshape(*qkv.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)

    def _extended(self, xp: Backend, cache: Array, start: int, new: Array) -> Array:
        so_far = self._in_heads(cache[None, : start + new.shape[2]])
        xp.copyto(so_far[:, :, start:], new)
        return so_far

    def _seen(self, end: int, k: Array, tile: Array) -> list[slice]:
        """The tiles of keys that the queries before position `end` can see."""
        return slices(end if self.causal else k.shape[2], tile.shape[3])

    def __post_init__(self) -> None:
        check_count(self, "heads")
        if not (isinstance(self.causal, bool) and isinstance(self.blockwise, bool)):
            raise UsageError(f"{self!r}: causal and blockwise must be True or False")


def _scores(xp: Backend, q: Array, k: Array, ahead: int, mask: Array, room: Array) -> Array:
    """q k.T in `room`, as (n, heads, queries, keys). The first query is `ahead` of the first key.

    In memory the keys come first, since a sum over them is then a sum of a few long rows.
    """
    by_key = carve(room.reshape(-1), k.shape[2], *q.shape[:3])
    _product(xp, k, q.swapaxes(2, 3), by_key.transpose(1, 2, 0, 3))
    for rows in slices(len(by_key), len(mask)) if mask is not None and not ahead else ():
        keys, count = by_key[rows], rows.stop - rows.start
        keys[..., : rows.start].fill(-inf)
        xp.add(keys[..., rows], mask[:count, None, None, :count], out=keys[..., rows])
    return by_key.transpose(1, 2, 3, 0)


def _product(
    xp: Backend, a: Array, b: Array, out: Array, room: Array = None, adding: bool = False
) -> None:
    """out = a @ b in each head of each sample. If `adding`, out += a @ b by way of `room`."""
    result = carve(room.reshape(-1), *out.shape) if adding else out
    for sample in range(len(a)):
        xp.matmul(a[sample], b[sample], out=result[sample])
    if adding:
        xp.add(out, result, out=out)


def _rescale(xp: Backend, before: Array, top: Array, *sums: Array) -> None:
    """Raise `top` to at least `before`, and make the sums so far relative to it."""
    xp.maximum(top, before, out=top)
    xp.subtract(before, top, out=before)
    xp.exp(before, out=before)
    for so_far in sums:
        xp.multiply(so_far, before, out=so_far)
