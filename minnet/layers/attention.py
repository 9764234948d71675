"""Self-attention."""

from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.activations import softmax, softmax_backward
from minnet.layers.base import Arrays, Layer, Parameter, choice, count
from minnet.layers.dense import first_weights, linear, linear_backward
from minnet.shapes import carve


@dataclass(frozen=True)
class Attention(Layer):
    """Each token takes a weighted mean of the tokens' values, separately in each head.

        q, k, v = x @ in_weight.T + in_bias,   each cut into heads of d channels
        scores = softmax(q k.T / sqrt(d)),     over the keys; if `causal`, not over later ones
        y = (scores v) @ out_weight.T + out_bias

    Vaswani and others, "Attention Is All You Need" (arXiv:1706.03762). As written here, it keeps
    all T x T scores for backward. With `blockwise`, a backend holds only a few queries' scores at
    a time and makes them again going back, so memory is linear in T.
    """

    heads: int = count()
    causal: bool = choice(True, False)
    blockwise: bool = choice(True, False)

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
        """Added to the scores, it hides each query's later keys."""
        return {"mask": np.triu(np.full((shape[0], shape[0]), -inf), 1)} if self.causal else {}

    def saves(self, shape: Shape) -> dict[str, Shape]:
        length, width = shape
        return {"qkv": (length, 3 * width), "scores": (self.heads, length, length), "mixed": shape}

    def caches(self, shape: Shape) -> dict[str, Shape]:
        if not self.causal:
            raise UsageError("a net generates one token after another only if it is causal")
        return {"key_cache": shape, "value_cache": shape, "new_scores": (self.heads * shape[0],)}

    def scratch(self, shape: Shape) -> Arrays:
        gradients = {f"d{name}": one for name, one in Attention.saves(self, shape).items()}
        return gradients | {"terms": gradients["dscores"], "line": (self.heads, shape[0])}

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
        scores: Array,
        mixed: Array,
        line: Array,
        mask: Array = None,
        key_cache: Array = None,
        value_cache: Array = None,
        new_scores: Array = None,
        start: int | None = None,
    ) -> None:
        """x and y are (n, T, width); q, k, v and `out` are (n, heads, T, d)."""
        linear(xp, x, in_weight, in_bias, qkv)
        (q, k, v), (out,) = self.in_heads(qkv, 3), self.in_heads(mixed)
        if start is not None:  # in generation, the earlier tokens' keys and values are at hand
            k = self._extended(xp, key_cache, start, k)
            v = self._extended(xp, value_cache, start, v)
            scores = carve(new_scores, 1, self.heads, 1, start + 1) if start else scores
        self.attend(xp, q, k, v, out, scores, line, mask)
        linear(xp, mixed, out_weight, out_bias, y)

    def attend(
        self, xp: Backend, q: Array, k: Array, v: Array, out: Array, p: Array, *rest: Array
    ) -> None:
        product(xp, q, k.swapaxes(2, 3), out=p)
        self.to_shares(xp, p, q.shape[-1], *rest)
        product(xp, p, v, out=out)

    def to_shares(self, xp: Backend, p: Array, depth: int, line: Array, mask: Array) -> None:
        """p (n, heads, queries, keys) holds q k.T. The queries are those of the last keys."""
        queries = p.shape[2]
        xp.multiply(p, 1 / sqrt(depth), out=p)
        if mask is not None:
            xp.add(p[..., -queries:], mask[:queries, :queries], out=p[..., -queries:])
        softmax(xp, p, p, line)

    def backward(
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
        terms: Array,
        line: Array,
        din_weight: Array = None,
        din_bias: Array = None,
        dout_weight: Array = None,
        dout_bias: Array = None,
        dx: Array = None,
    ) -> None:
        """Each line of `forward` in reverse."""
        linear_backward(xp, mixed, out_weight, dy, dout_weight, dout_bias, dmixed)
        (q, k, v), (dq, dk, dv) = self.in_heads(qkv, 3), self.in_heads(dqkv, 3)
        (dout,) = self.in_heads(dmixed)
        product(xp, scores.swapaxes(2, 3), dout, out=dv)
        product(xp, dout, v.swapaxes(2, 3), out=dscores)
        self.from_shares(xp, scores, dscores, q.shape[-1], terms, line)
        product(xp, dscores.swapaxes(2, 3), q, out=dk)
        product(xp, dscores, k, out=dq)
        linear_backward(xp, x, in_weight, dqkv, din_weight, din_bias, dx)

    def from_shares(
        self, xp: Backend, p: Array, dp: Array, depth: int, terms: Array, line: Array
    ) -> None:
        """dp becomes the gradient of q k.T."""
        softmax_backward(xp, p, dp, dp, terms, line)
        xp.multiply(dp, 1 / sqrt(depth), out=dp)

    def in_heads(self, array: Array, parts: int = 1) -> Array:
        """A view of (n, T, parts * width) as (parts, n, heads, T, d)."""
        return array.reshape(*array.shape[:2], parts, self.heads, -1).transpose(2, 0, 3, 1, 4)

    def _extended(self, xp: Backend, cache: Array, start: int, new: Array) -> Array:
        (so_far,) = self.in_heads(cache[None, : start + new.shape[2]])
        xp.copyto(so_far[:, :, start:], new)
        return so_far


def product(xp: Backend, a: Array, b: Array, out: Array) -> None:
    """out = a @ b, in each head of each sample."""
    for sample in range(len(a)):
        xp.matmul(a[sample], b[sample], out=out[sample])
