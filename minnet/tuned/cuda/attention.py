"""Attention as in tuned/attention.py, with one kernel for the softmax between cuBLAS's products."""

from typing import Any

import numpy as np

from minnet.backend import Array, Shape
from minnet.backend.cuda.kernel import kernel
from minnet.layers.base import Arrays
from minnet.tuned.attention import InTiles, as_stacks


@kernel(
    "T* p, T* dp, int keys, int heads, int queries, int causal, int fresh, T scale",
    """
    const int across = heads * queries, start = at / across * keys * across + at % across;
    const int seen = start + (causal ? keys - queries + at % queries + 1 : keys) * across;
    const int end = start + keys * across;
    if (fresh) {
        T top = p[start], total = 0;
        for (int k = start; k < seen; k += across) top = p[k] > top ? p[k] : top;
        for (int k = start; k < seen; k += across) total += exp((p[k] - top) * scale);
        for (int k = start; k < end; k += across)
            p[k] = k < seen ? exp((p[k] - top) * scale) / total : 0;
    }
    if (dp) {
        T mean = 0;
        for (int k = start; k < seen; k += across) mean += p[k] * dp[k];
        for (int k = start; k < end; k += across) dp[k] = p[k] * (dp[k] - mean) * scale;
    }
    """,
)
def attention_softmax(p: Array, dp: Array, keys: int, queries: int, **given: Any) -> None:
    """p is (n, keys, heads, queries), and a thread has one query of one head."""
    if given["fresh"]:
        later = np.arange(keys)[:, None, None] > np.arange(keys - queries, keys)
        scores = np.where(later & given["causal"], -np.inf, p * given["scale"])
        p[...] = np.exp(scores - scores.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
    if dp is not None:
        dp[...] = p * (dp - (p * dp).sum(axis=1, keepdims=True)) * given["scale"]


class OnTheCard(InTiles):
    def constants(self, shape: Shape) -> dict[str, Array]:
        return {}

    def scratch(self, shape: Shape) -> Arrays:
        arrays = super().scratch(shape).items()
        return {name: one for name, one in arrays if name not in ("terms", "spare")}

    def softmax(
        self, xp: Any, p: Array, dp: Array, depth: int, fresh: bool, *unused: Array
    ) -> None:
        samples, heads, queries, keys = p.shape
        p, dp = (None if one is None else one.transpose(0, 3, 1, 2) for one in (p, dp))
        sizes = {"keys": keys, "heads": heads, "queries": queries, "scale": depth**-0.5}
        threads = samples * heads * queries
        attention_softmax(xp, threads, p=p, dp=dp, causal=self.causal, fresh=fresh, **sizes)

    def multiply(
        self, xp: Any, a: Array, b: Array, out: Array, add: bool = False, spare: Array = None
    ) -> None:
        for stacks in as_stacks(a, b, out):
            xp.matmul(*stacks, add)
