"""The kernel of a loss's step. It calls the loss on a block of rows, and counts the guesses."""

import inspect
from dataclasses import dataclass, field

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine.watched import POISON
from minnet.errors import UsageError
from minnet.layers.activations import softmax
from minnet.layers.base import Arrays, Typed
from minnet.losses import Loss
from minnet.nets.builder import EXACT
from minnet.shapes import as_rows

OUTPUTS = {"forward": "loss", "add_up": "terms", "backward": "dy"}  # by method
IGNORED = -1  # a row's label. One below it is a class that the model lacks, and so a wrong guess


@dataclass
class Rows:
    """One block, with a row for each sample or pixel."""

    xp: Backend
    y: Array  # (rows, outputs)
    targets: Array  # the same; one-hot for classes
    spares: list[Array]  # working arrays of that shape
    softmax: dict[str, Array] = field(default_factory=dict)  # p and log_p
    labelled: Array = None  # for classes, (rows, 1): 1, or 0 in a row that has none of them
    weight: Array = None  # the same: that of the row's class

    def weigh(self, array: Array, by: Array) -> None:
        if by is not None:
            self.xp.multiply(array, by, out=array)


class Method:
    """One of a loss's, with the number of `working` arrays and the `keywords` that it takes."""

    def __init__(self, term: Loss, name: str) -> None:
        self.term, self.output, self.title = term, OUTPUTS[name], f"{type(term).__name__}.{name}"
        if not callable(function := getattr(term, name, None)):
            raise UsageError(f"{self.title} is missing: a loss needs forward and backward")
        own = ["xp", "y", "targets", self.output]
        if name == "backward" and term.batch_sums:
            own.append("sums")
        arguments = inspect.signature(function).parameters.values()
        named = [one for one in arguments if one.kind is one.KEYWORD_ONLY]
        self.keywords = [one.name for one in named if one.default is one.empty]
        self.function, self.working = function, len(arguments) - len(own) - len(named)
        if self.working < 0:
            names = f"{', '.join(own[:-1])} and {own[-1]}"
            raise UsageError(f"{self.title} must take {names}, then any working arrays")

    def __call__(self, rows: Rows, out: Array, *sums: Array) -> None:
        """A user's method is also checked to fill its output. A device is not waited for."""
        xp, title, name, spares = rows.xp, self.title, self.output, rows.spares[: self.working]
        checked = self.term.written_by_user and xp.host_arrays
        if checked:
            out.view(np.uint8).fill(POISON)
        keywords = {key: array for key, array in rows.softmax.items() if key in self.keywords}
        if self.function(xp, rows.y, rows.targets, out, *sums, *spares, **keywords) is not None:
            raise UsageError(f"{title} returned a value. It must write into {name}, with out=.")
        if checked and (bits := out.view(f"u{out.itemsize}")).max() == np.iinfo(bits.dtype).max:
            raise UsageError(
                f"{title} left some of {name} unwritten, or read it before writing. Set it with "
                f"out=: `{name} = ...` only rebinds the name."
            )


class OfValues:
    """Its scratch is `terms`, which the loss fills, and `planes`, a stack of working arrays."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.forwards = [Method(t, "add_up" if t.batch_sums else "forward") for t in loss.terms]
        self.backwards = [Method(term, "backward") for term in loss.terms]
        self.terms = max(1, *(term.batch_sums for term in loss.terms))
        self.spares = max(method.working for method in self.forwards + self.backwards)
        self.spares += len(loss.terms) > 1  # for a second term's gradient

    def scratch(self, shape: Shape) -> Arrays:
        planes = max(self.spares, 2 * self.loss.yes_no)  # two, for counting
        return {"terms": Typed((self.terms, *shape), EXACT), "planes": (planes, *shape)}

    def score(
        self, xp: Backend, y: Array, targets: Array, terms: Array, planes: Array, **more: Array
    ) -> None:
        """Fill whichever it is given of `totals`, `counts` and dy. `batch` goes with `totals`."""
        y = as_rows(y)
        terms, planes = (room.reshape(room.shape[1], *y.shape) for room in (terms, planes))
        rows = Rows(xp, y, as_rows(targets), list(planes))
        if "totals" in more:
            self.add_up(rows, terms, more["totals"], more.get("batch"))
            more["totals"][1:2].fill(y.size)
            if self.loss.yes_no:
                _count_answers(rows, terms[0], more["totals"], more.get("counts"))
        if "dy" in more:
            self.differentiate(rows, as_rows(more["dy"]), more)

    def add_up(self, rows: Rows, terms: Array, totals: Array, batch: Array) -> None:
        xp, total, share = rows.xp, totals[:1], totals[1:2]  # the weight's place is free as yet
        totals.fill(0)
        for number, method in enumerate(self.forwards):
            if method.term.batch_sums:
                method(rows, terms)
                rows.weigh(terms, rows.labelled)
                xp.sum(terms, axis=1, out=batch)
                continue
            method(rows, terms[0])
            rows.weigh(terms[0], rows.weight)
            _sum_all(xp, terms[0], out=share if number else total)
            if number:
                xp.add(total, share, out=total)

    def differentiate(self, rows: Rows, dy: Array, more: dict[str, Array]) -> None:
        for number, method in enumerate(self.backwards):
            out = rows.spares[-1] if number else dy
            if method.term.batch_sums:
                method(rows, out, more["batch"])
                rows.weigh(out, rows.labelled)
                rows.weigh(out, more["batch_weight"])  # the update divides by it
            else:
                method(rows, out)
                rows.weigh(out, rows.weight)
            if number:
                rows.xp.add(dy, out, out=dy)


class OfClasses(OfValues):
    """The built-in losses get arrays of the net's type that lie by class, where there are fewer
    classes than rows. Their loops then run along the many rows.
    """

    def scratch(self, shape: Shape) -> Arrays:
        terms = (self.terms, *shape)
        return {
            "terms": Typed(terms, EXACT) if self.loss.written_by_user else terms,
            "planes": (max(1, self.spares) + 3, *shape),  # with the one-hot targets, p and log_p
            "lines": (4, *shape[:-1]),
            "guesses": Typed(shape[:-1], np.int64),
        }

    def score(
        self, xp: Backend, y: Array, targets: Array, terms: Array, planes: Array, **more: Array
    ) -> None:
        y, labels = as_rows(y), targets.reshape(-1, 1)
        by_class = len(y) > y.shape[1] and not self.loss.written_by_user
        terms, (*spares, truth, p, log_p) = (
            room.reshape(-1, *y.T.shape).swapaxes(1, 2) if by_class else room.reshape(-1, *y.shape)
            for room in (terms, planes)
        )
        weight, right, judged, labelled = lines = more["lines"].reshape(4, -1, 1)
        xp.copyto(log_p, y)
        softmax(xp, log_p, p, weight[:, 0], log=log_p)
        xp.equal(labels, more["classes"], out=truth)
        xp.greater_equal(labels, 0, out=labelled)
        if "class_weights" in more:
            xp.matmul(truth, more["class_weights"][:, None], out=weight)
        else:
            xp.copyto(weight, labelled)
        rows = Rows(xp, y, truth, spares, {"p": p, "log_p": log_p}, labelled, weight)

        if "totals" in more:
            self.add_up(rows, terms, more["totals"], more.get("batch"))
            guesses = more["guesses"].reshape(-1, 1)
            xp.argmax(y, out=guesses[:, 0])
            xp.equal(guesses, labels, out=right)
            xp.not_equal(labels, IGNORED, out=judged)
            xp.sum(lines[:3, :, 0], axis=1, out=more["totals"][1:])  # in the order of `Totals`
        if "counts" in more:
            xp.equal(guesses, more["classes"], out=spares[0])
            rows.weigh(spares[0], judged)
            _count(xp, truth, spares[0], terms[0], more["counts"])
        if "dy" in more:
            self.differentiate(rows, terms[0] if by_class else as_rows(more["dy"]), more)
            if by_class:
                xp.copyto(as_rows(more["dy"]), terms[0])


def _count_answers(rows: Rows, spare: Array, totals: Array, counts: Array) -> None:
    """An output above 0 is a guess of yes."""
    xp, true, guessed = rows.xp, rows.spares[0], rows.spares[-1]
    xp.greater(rows.targets, 0.5, out=true)
    xp.greater(rows.y, 0, out=guessed)
    totals[1:].fill(spare.size)
    xp.equal(guessed, true, out=spare)
    _sum_all(xp, spare, out=totals[2:3])
    if counts is not None:
        _count(xp, true, guessed, spare, counts)


def _count(xp: Backend, true: Array, guessed: Array, spare: Array, counts: Array) -> None:
    """For each column: how many rows are true, guessed, and both. `guessed` is overwritten."""

    def count(marks: Array, out: Array) -> None:
        xp.sum(marks, axis=0, out=spare[0])  # a sum into another type is several times as slow
        xp.copyto(out, spare[0])

    count(true, counts[0])
    count(guessed, counts[1])
    xp.multiply(true, guessed, out=guessed)
    count(guessed, counts[2])


def _sum_all(xp: Backend, plane: Array, out: Array) -> None:
    xp.sum((plane if plane.flags.c_contiguous else plane.T).reshape(1, -1), axis=1, out=out)
