"""From tokens to vectors, and from vectors back to a score for each token."""

from dataclasses import dataclass, replace

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, count
from minnet.layers.dense import first_weights, linear, linear_backward
from minnet.shapes import as_rows, carve


@dataclass(frozen=True)
class Embedding(Layer):
    """y[t] = weight[x[t]] + positions[t], for a sequence x of tokens. It begins a net.

    Taking rows of a table is multiplying it by one-hot rows. Written so, the gradient of a token
    that comes twice is added in a fixed order, on any device. `vocabulary` is the data's.
    """

    width: int = count()
    vocabulary: int | None = count(None)
    takes_tokens = True

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.width)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {
            "weight": first_weights(self.vocabulary or 0, self.width),
            "positions": first_weights(shape[0], self.width),
        }

    def constants(self, shape: Shape) -> dict[str, Array]:
        return {"ids": np.arange(self.vocabulary or 0, dtype=np.int64)}

    def scratch(self, shape: Shape) -> Arrays:
        return {"room": (*shape, self.vocabulary or 0)}

    def forward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        positions: Array,
        ids: Array,
        y: Array,
        room: Array,
        start: int | None = None,
    ) -> None:
        """x (n, T), weight (vocabulary, width), positions (length, width), y (n, T, width)."""
        xp.matmul(one_hot(xp, x, ids, room), weight, out=as_rows(y))
        xp.add(y, positions[start:][: x.shape[1]], out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        dy: Array,
        ids: Array,
        dweight: Array,
        dpositions: Array,
        room: Array,
    ) -> None:
        xp.matmul(one_hot(xp, x, ids, room).T, as_rows(dy), out=dweight)
        positions_backward(xp, dy, dpositions)

    def sized_for(self, outputs: int) -> Layer:
        if self.vocabulary not in (None, outputs):
            raise UsageError(
                f"the data's vocabulary has {outputs:,} tokens, so it cannot take {self!r}"
            )
        return replace(self, vocabulary=outputs)


def one_hot(xp: Backend, tokens: Array, ids: Array, room: Array) -> Array:
    """A matrix in `room`, with a row for each token and a 1 in the column of its id."""
    matrix = carve(room.reshape(-1), tokens.size, len(ids))
    xp.equal(tokens.reshape(-1, 1), ids, out=matrix)
    return matrix


def positions_backward(xp: Backend, dy: Array, dpositions: Array) -> None:
    """The sequences may be shorter than the table."""
    dpositions[dy.shape[1] :].fill(0)
    xp.sum(dy, axis=0, out=dpositions[: dy.shape[1]])


@dataclass(frozen=True)
class Unembedding(Layer):
    """y = x @ weight.T, with the `Embedding`'s own weight: a score for each token.

    Press and Wolf, "Using the Output Embedding to Improve Language Models" (arXiv:1608.05859).
    """

    vocabulary: int | None = None
    reach, tied = 0, ("weight",)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.vocabulary or 0)

    def forward(self, xp: Backend, x: Array, weight: Array, y: Array) -> None:
        linear(xp, x, weight, None, y)

    def backward(
        self, xp: Backend, x: Array, weight: Array, dy: Array, dx: Array, dweight: Array = None
    ) -> None:
        linear_backward(xp, x, weight, dy, dweight, None, dx)

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, vocabulary=outputs)
