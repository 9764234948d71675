"""The two ends of a language model, where a large vocabulary would take most of the memory.

GPT-2's scores for one sequence take 196 MiB, and its table's gradient 147 MiB. So the loss makes
the scores of a few tokens at a time, and keeps only the log of each token's sum. The table's
gradient waits for the last step of backward, when no activation is left. That step makes the scores
again, a slice of the vocabulary at a time, and adds up both of the table's uses in place.
Wijmans and others, "Cut Your Losses in Large-Vocabulary Language Models" (arXiv:2411.09009).
"""

from functools import partial
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Scratch, Tensor
from minnet.layers import Embedding
from minnet.layers.base import Arrays, Typed
from minnet.layers.embedding import one_hot, positions_backward
from minnet.nets.blocks import Blocks
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, Node
from minnet.nets.plain import Plain
from minnet.shapes import as_rows, carve, slices

MOST_TOKENS = 128  # whose scores are made together: enough to repay reading the whole table
SLICE = 512  # tokens of the vocabulary whose gradient is made at a time


class Scores(Plain):
    """An `Unembedding`."""

    dx: Tensor | None = None  # set if the loss has made it

    def absorb_loss(self, targets: Tensor, totals: Tensor) -> Tensor:
        graph, node, weight = self.graph, self.node, self.node.weights["weight"]
        vocabulary, width = weight.shape
        graph.steps.pop()  # which would have made the scores whole
        writes = {"guesses": targets.like("labels", "indices", np.int64)}
        if node.needs_dy:
            self.dx = writes["dx"] = graph.gradient_of(node.x)
            writes["log_sums"] = targets.like("loss.log_sums", "activations", graph.dtype)
            node.tied_to.saved = {"h": node.x, "targets": targets, "log_sums": writes["log_sums"]}
            node.gradients.clear()

        def scratch(shape: Shape) -> Arrays:
            scores = (shape[0], vocabulary)
            exact = Typed(shape[:1], EXACT)
            return {"scores": scores, "truth": scores, "lines": (3, shape[0]), "exact": exact}

        reads = {"x": node.x, "weight": weight, "targets": targets, "ids": _ids(graph, vocabulary)}
        room = min(width, MOST_TOKENS) * vocabulary * graph.dtype.itemsize
        blocks = Blocks(graph, _loss, node.x, reads, writes, {"totals": totals}, scratch, room=room)
        blocks.add("loss", products=2 * node.x.size * vocabulary * (1 + node.needs_dy), replay=True)
        return writes["guesses"]

    def backward(self) -> None:
        if self.dx:
            self.node.dx = self.dx
        else:
            super().backward()


def _loss(
    xp: Backend,
    x: Array,
    weight: Array,
    targets: Array,
    ids: Array,
    guesses: Array,
    totals: Array,
    scores: Array,
    truth: Array,
    lines: Array,
    exact: Array,
    dx: Array = None,
    log_sums: Array = None,
) -> None:
    """The cross-entropy of x @ weight.T, and dx = (softmax - truth) @ weight."""
    scores, exact, (top, total, own) = as_rows(scores), exact.reshape(1, -1), lines.reshape(3, -1)
    xp.matmul(as_rows(x), weight.T, out=scores)
    totals[1:].fill(targets.size)
    xp.argmax(scores, out=guesses.reshape(-1))
    xp.equal(guesses.reshape(-1), targets.reshape(-1), out=exact)
    xp.sum(exact, axis=1, out=totals[2:3])

    xp.max(scores, axis=1, out=top)
    xp.subtract(scores, top[:, None], out=scores)
    truth = one_hot(xp, targets, ids, truth)
    xp.matmul(scores[:, None], truth[..., None], out=own[:, None, None])  # each target's score
    xp.exp(scores, out=scores)
    xp.sum(scores, axis=1, out=total)
    if dx is not None:
        xp.divide(scores, total[:, None], out=scores)
        xp.subtract(scores, truth, out=scores)
        xp.matmul(scores, weight, out=as_rows(dx))
    xp.log(total, out=total)
    xp.subtract(total, own, out=exact)
    xp.sum(exact, axis=1, out=totals[:1])
    if log_sums is not None:
        xp.add(total, top, out=log_sums.reshape(-1))


class Taken(Embedding):
    """It takes the table's rows by their numbers."""

    def constants(self, shape: Shape) -> dict[str, Array]:
        return {}

    def forward(  # type: ignore[override]
        self, xp: Backend, x: Array, weight: Array, positions: Array, y: Array, start: Any = None
    ) -> None:
        weight.take(x, axis=0, out=y, mode="clip")  # any other mode goes through a copy
        xp.add(y, positions[start:][: x.shape[1]], out=y)


class Lookup(Plain):
    """An `Embedding`. On the host, a large table's gradient is added up a row at a time."""

    def __init__(self, graph: Builder, node: Node) -> None:
        super().__init__(graph, node, Taken(**vars(node.site.layer)))
        self.parts = slices(node.weights["weight"].shape[0], SLICE)
        self.by_index = graph.xp.host_arrays and len(self.parts) > 1

    def backward(self) -> None:
        graph, node, weight = self.graph, self.node, self.node.weights["weight"]
        (vocabulary, width), (length,) = weight.shape, node.x.shape
        self.add(positions_backward, "positions", ["dpositions"])
        tile = Scratch(length * self.parts[0].stop, graph.dtype, graph.samples)
        self.scratch = {"room": tile, "share": Scratch(self.parts[0].stop * width, graph.dtype)}
        self.scratch |= {"scores": tile} if node.saved else {}
        products = 2 * bool(node.saved) + (not self.by_index)
        self.add(
            self._table_gradient,
            "weight",
            ["dweight"],
            {"ids": _ids(graph, vocabulary), **node.saved},
            accumulates=True,
            blocks=lambda _: len(self.parts),
            cost=2 * products * length * weight.size + ELEMENT_COST * node.y.size,
            replay=not self.by_index,
        )

    def _table_gradient(
        self,
        xp: Backend,
        job: Job,
        x: Array,
        dy: Array,
        weight: Array,
        ids: Array,
        dweight: Array,
        room: Array,
        share: Array,
        scores: Array = None,
        **loss: Array,
    ) -> None:
        """dweight += one_hot(x).T @ dy + (softmax - truth).T @ h, if an `Unembedding` took h."""
        parts = [self.parts[number] for number in job.share(len(self.parts))]
        own = slice(parts[0].start, parts[-1].stop)
        if not job.start:
            dweight[own].fill(0)

        def add_product(part: slice, by_token: Array, vectors: Array) -> None:
            product = carve(share, *weight[part].shape)
            xp.matmul(by_token.T, as_rows(vectors), out=product)
            xp.add(dweight[part], product, out=dweight[part])

        for part in parts:
            if loss:
                p = carve(scores, x.size, part.stop - part.start)
                xp.matmul(as_rows(loss["h"]), weight[part].T, out=p)
                xp.subtract(p, loss["log_sums"].reshape(-1, 1), out=p)
                xp.exp(p, out=p)
                xp.subtract(p, one_hot(xp, loss["targets"], ids[part], room), out=p)
                add_product(part, p, loss["h"])
            if not self.by_index:
                add_product(part, one_hot(xp, x, ids[part], room), dy)
        for token, row in zip(x.reshape(-1), as_rows(dy), strict=True) if self.by_index else ():
            if own.start <= token < own.stop:
                dweight[token] += row


def _ids(graph: Builder, vocabulary: int) -> Tensor:
    return graph.table(f"ids of {vocabulary}", partial(np.arange, vocabulary), np.int64)
