"""What follows the last layer in prediction: probabilities, or the best guess."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Tensor
from minnet.layers import activations
from minnet.layers.base import Arrays, Typed
from minnet.nets.blocks import Blocks
from minnet.nets.graph import Graph
from minnet.shapes import as_rows


def for_prediction(classes: bool, yes_no: bool) -> Callable[[Graph, Tensor], Tensor]:
    """The head whose output `predict` gives and `evaluate` scores."""
    if classes:
        return best_class
    return yes_or_no if yes_no else raw


def raw(graph: Graph, y: Tensor) -> Tensor:
    return y


def probabilities(graph: Graph, y: Tensor) -> Tensor:
    def scratch(shape: Shape) -> Arrays:
        return {"planes": shape, "line": shape[:-1]}

    out = y.like("probabilities", "activations", y.dtype)
    Blocks(graph, _softmax, y, {"y": y}, {"out": out}, scratch=scratch).add("softmax")
    return out


def _softmax(xp: Backend, y: Array, out: Array, planes: Array, line: Array) -> None:
    """It works transposed, so that each loop runs along the many rows and not the few classes."""
    by_class = planes.reshape(as_rows(y).T.shape).T
    xp.copyto(by_class, as_rows(y))
    activations.softmax(xp, by_class, by_class, line.reshape(-1))
    xp.copyto(as_rows(out), by_class)


def sigmoid(graph: Graph, y: Tensor) -> Tensor:
    """The probability of each yes/no label."""
    out = y.like("probabilities", "activations", y.dtype)
    Blocks(graph, activations.sigmoid, y, {"x": y}, {"out": out}).add("sigmoid")
    return out


def best_class(graph: Graph, y: Tensor) -> Tensor:
    """Each row's class, or -1 if its scores have overflowed."""

    def scratch(shape: Shape) -> Arrays:
        return {"sums": shape[:-1], "finite": Typed(shape[:-1], bool)}

    if graph.guesses:
        return graph.guesses
    out, width = y.like("labels", "indices", np.int64, y.shape[:-1]), y.shape[-1]
    reads = {
        "y": y,
        "shares": graph.table("class shares", partial(np.full, (width, 1), 0.5 / width)),
    }
    Blocks(graph, _best_class, y, reads, {"out": out}, scratch=scratch).add("best class")
    return out


def _best_class(
    xp: Backend, y: Array, shares: Array, out: Array, sums: Array, finite: Array
) -> None:
    """`shares` is a column of 1 / 2K, by which a row has a finite sum if its scores are finite."""
    xp.argmax(as_rows(y), out=out.reshape(-1))
    xp.matmul(as_rows(y), shares, out=sums.reshape(-1, 1))
    _mark_overflow(xp, sums, sums, finite, out)


def yes_or_no(graph: Graph, y: Tensor) -> Tensor:
    """1 or 0 for each yes/no label, or -1 if its score has overflowed."""

    def scratch(shape: Shape) -> Arrays:
        return {"spare": shape, "finite": Typed(shape, bool)}

    out = y.like("labels", "indices", np.int8)
    Blocks(graph, _yes_or_no, y, {"y": y}, {"out": out}, scratch=scratch).add("yes or no")
    return out


def _yes_or_no(xp: Backend, y: Array, out: Array, spare: Array, finite: Array) -> None:
    xp.greater(y, 0, out=out)
    _mark_overflow(xp, y, spare, finite, out)


def _mark_overflow(xp: Backend, values: Array, spare: Array, finite: Array, out: Array) -> None:
    """Set `out` to -1 wherever `values` is not finite, so that the host can say so."""
    xp.subtract(values, values, out=spare)
    xp.equal(spare, 0, out=finite)
    xp.add(out, 1, out=out)
    xp.multiply(out, finite, out=out)
    xp.subtract(out, 1, out=out)
