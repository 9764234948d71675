"""Attention, with one kernel for the softmax between cuBLAS's products.

A tile of queries meets all its keys at once, so no sum is rescaled, and memory is still linear in
the length. Scores are held as (samples, heads, keys, queries), where neighbouring threads read
neighbouring elements.
"""

from collections.abc import Iterator
from typing import Any

from minnet.backend import Array
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.engine import Job, Scratch
from minnet.layers import Attention
from minnet.layers.attention import TILE
from minnet.layers.dense import linear, linear_backward
from minnet.nets.builder import EVERY_SAMPLE, Builder, Form, Node
from minnet.nets.plain import Plain
from minnet.shapes import carve, slices
from minnet.tuned.cuda.steps import stand_in

# A thread has one query of one head. `first` is the position of the tile's first query.
SIZES = "int keys, int queries, int first, int length, int causal, T scale"
QUERY = """
    const int head = at / queries, position = first + at % queries;
    const int start = head * keys * queries + at % queries, seen = causal ? position + 1 : keys;
    auto score = [&](int key) { return p[start + key * queries] * scale; };
"""
SOFTMAX = Kernel(
    "attention_softmax",
    f"T* p, T* log_sums, {SIZES}",
    QUERY
    + """
    T top = score(0), total = 0;
    for (int key = 1; key < seen; ++key) top = score(key) > top ? score(key) : top;
    for (int key = 0; key < seen; ++key) total += exp(score(key) - top);
    for (int key = 0; key < keys; ++key)
        p[start + key * queries] = key < seen ? exp(score(key) - top) / total : 0;
    if (log_sums) log_sums[head * length + position] = top + log(total);
    """,
)
SOFTMAX_BACKWARD = Kernel(  # finds p again, unless it was kept; dp becomes the gradient of q k
    "attention_softmax_backward",
    f"T* p, T* dp, const T* log_sums, {SIZES}",
    QUERY
    + """
    T mean = 0;
    for (int key = 0; key < keys; ++key) {
        const int k = start + key * queries;
        if (log_sums) p[k] = key < seen ? exp(score(key) - log_sums[head * length + position]) : 0;
        mean += p[k] * dp[k];
    }
    for (int k = start; k < start + keys * queries; k += queries)
        dp[k] = p[k] * (dp[k] - mean) * scale;
    """,
)


def attention(graph: Builder, node: Node) -> Form | None:
    assert isinstance(node.site.layer, Attention)
    return ByQueries(graph, node) if node.site.layer.blockwise and not graph.context else None


class ByQueries(Plain):
    layer: Attention

    def forward(self) -> None:
        super().forward()
        stand_in(self.graph, self._forward, self._scratch("p"))

    def backward(self) -> None:
        super().backward()
        stand_in(self.graph, self._backward, self._scratch("p", "dp", "dqkv", "dmixed"))

    def _scratch(self, *names: str) -> dict[str, Scratch]:
        x, length = self.node.x, self.node.x.shape[0]
        scores = self.layer.heads * length * min(length, TILE)
        sizes = {"p": scores, "dp": scores, "dqkv": 3 * x.size, "dmixed": x.size}
        return {name: Scratch(sizes[name], self.graph.dtype, EVERY_SAMPLE) for name in names}

    def _heads(self, array: Array, parts: int) -> Array:
        """A view of (n, T, parts * width) as (parts, n, heads, T, d)."""
        cut = array.reshape(*array.shape[:2], parts, self.layer.heads, -1)
        return cut.transpose(2, 0, 3, 1, 4)

    def _tiles(
        self, xp: CupyBackend, q: Array, k: Array, given: dict[str, Array]
    ) -> Iterator[tuple[slice, slice, Array, dict[str, Any]]]:
        """Each tile's queries, keys, their products and `SIZES`. The first has every key."""
        samples, heads, length, depth = q.shape
        room = given["scores" if "scores" in given else "p"].reshape(-1)  # short ones are kept
        for rows in reversed(slices(length, TILE)):
            keys, queries = rows.stop if self.layer.causal else length, rows.stop - rows.start
            p = carve(room, samples, heads, keys, queries)
            if not ("scores" in given and "dy" in given):
                _product(xp, k[:, :, :keys], q[:, :, rows].swapaxes(2, 3), p)
            sizes = {"keys": keys, "queries": queries, "first": rows.start, "length": length}
            yield rows, slice(keys), p, sizes | {"causal": self.layer.causal, "scale": depth**-0.5}

    def _forward(self, xp: CupyBackend, job: Job, /, **given: Array) -> None:
        linear(xp, given["x"], given["in_weight"], given["in_bias"], given["qkv"])
        (q, k, v), (out,) = self._heads(given["qkv"], 3), self._heads(given["mixed"], 1)
        for rows, keys, p, sizes in self._tiles(xp, q, k, given):
            SOFTMAX(xp, p[:, :, 0].size, p=p, log_sums=given.get("log_sums"), **sizes)
            _product(xp, p.swapaxes(2, 3), v[:, :, keys], out[:, :, rows])
        linear(xp, given["mixed"], given["out_weight"], given["out_bias"], given["y"])

    def _backward(self, xp: CupyBackend, job: Job, /, **given: Array) -> None:
        dqkv = carve(given["dqkv"], *given["qkv"].shape)
        dmixed = carve(given["dmixed"], *given["dy"].shape)
        gradients = given.get("dout_weight"), given.get("dout_bias"), dmixed
        linear_backward(xp, given["mixed"], given["out_weight"], given["dy"], *gradients)
        (q, k, v), (dq, dk, dv) = self._heads(given["qkv"], 3), self._heads(dqkv, 3)
        (dout,) = self._heads(dmixed, 1)
        for number, (rows, keys, p, sizes) in enumerate(self._tiles(xp, q, k, given)):
            dp = carve(given["dp"], *p.shape)
            _product(xp, v[:, :, keys], dout[:, :, rows].swapaxes(2, 3), dp)
            sizes["log_sums"] = given.get("log_sums")
            SOFTMAX_BACKWARD(xp, p[:, :, 0].size, p=p, dp=dp, **sizes)
            _product(xp, p, dout[:, :, rows], dv[:, :, keys], add=number > 0)
            _product(xp, dp, q[:, :, rows], dk[:, :, keys], add=number > 0)
            _product(xp, dp.swapaxes(2, 3), k[:, :, keys], dq[:, :, rows])
        gradients = given.get("din_weight"), given.get("din_bias"), given.get("dx")
        linear_backward(xp, given["x"], given["in_weight"], dqkv, *gradients)


def _product(xp: CupyBackend, a: Array, b: Array, out: Array, add: bool = False) -> None:
    """In each head of each sample. A stack has one axis, so the shorter of the two is a loop."""
    by_heads = a.shape[1] < a.shape[0]
    for stacks in zip(*(x.swapaxes(0, 1) if by_heads else x for x in (a, b, out)), strict=True):
        xp.matmul(stacks[0], stacks[1], stacks[2], add)
