"""The steps of a loss as it is written, and of the counts that go with it. See `Loss`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.engine.watched import POISON
from minnet.errors import UsageError
from minnet.layers.activations import softmax
from minnet.layers.base import Arrays, Typed
from minnet.losses import CrossEntropy, Loss
from minnet.losses.totals import BATCH, COUNTS, LOSS, Totals
from minnet.nets.blocks import Blocks
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, present
from minnet.nets.graph import Graph
from minnet.shapes import as_rows

LOSS_COST = 10 * ELEMENT_COST  # for each output
LOSS_BLOCKS = 2  # of the backend's, for the working arrays, since a loss makes many calls
OUTPUTS = {"forward": "loss", "add_up": "terms", "backward": "dy"}  # by method
IGNORED = -1  # a row's label. One below it is a class that the model lacks, and so a wrong guess


def add_loss(
    graph: Graph, loss: Loss, y: Tensor, targets: Tensor, class_weights: Array, count: bool
) -> Tensor | None:
    """Add the steps that sum the loss, and with `count` the guesses of each class.

    In training, returns the gradient of that sum in y. Nothing is divided, since only the whole
    batch knows the count.
    """
    dy, width = graph.gradient_of(y) if graph.training else None, y.shape[-1]
    of_classes = targets.dtype.kind != "f"
    sums = {"totals": _kept(graph, LOSS, (len(Totals._fields),))}
    if type(loss) is CrossEntropy and class_weights is None:
        graph.guesses = next(reversed(graph.forms.values())).absorb_loss(targets, sums["totals"])
        if graph.guesses:
            return dy
    reads = {"y": y, "targets": targets}
    if of_classes:
        reads["classes"] = graph.table("classes", lambda: np.arange(width), targets.dtype)
    if of_classes and class_weights is not None and loss.is_weighted:
        reads["class_weights"] = graph.table("class weights", lambda: class_weights)
    if count and (of_classes or loss.yes_no):
        sums["counts"] = _kept(graph, COUNTS, (3, width))
    if rows := sum(term.batch_sums for term in loss.terms):
        sums["batch"] = _kept(graph, BATCH, (rows, width))

    scorer = _Scorer(loss, of_classes)

    def add(
        name: str, reads: dict[str, Tensor], sums: dict[str, Tensor], dy: Tensor | None
    ) -> None:
        writes, room = present({"dy": dy}), LOSS_BLOCKS * graph.xp.block_bytes
        blocks = Blocks(graph, scorer.score, y, reads, writes, sums, scorer.scratch, room=room)
        blocks.add(name, cost=LOSS_COST * y.size, replay=not loss.written_by_user)
        if graph.tuning.loss:
            graph.tuning.loss(graph, loss)

    if not (rows and dy):
        add("loss", reads, sums, dy)
        return dy
    # The gradient waits for the batch's sums, which ends a pass as batch norm does. Only a sum that
    # is the program's own does so, and the host is given a copy.
    own = graph.once("loss.sums", (rows, width), EXACT)
    weight = graph.once("loss.weight", (1,))
    add("loss", reads, sums | {"batch": own}, None)
    copies = {"kept": sums["batch"], "weight": weight}
    graph.add(
        "keep the loss's sums", _keep, reads={"own": own, "totals": sums["totals"]}, writes=copies
    )
    add("loss gradient", reads | {"batch": own, "batch_weight": weight}, {}, dy)
    return dy


def _kept(graph: Builder, name: str, shape: Shape) -> Tensor:
    """A sum that outlives its program, for the host to read."""
    return graph.tables.setdefault(name, Tensor(name, shape, EXACT, "scratch", resident=True))


def _keep(xp: Backend, job: Job, own: Array, totals: Array, kept: Array, weight: Array) -> None:
    xp.copyto(kept, own)
    xp.copyto(weight, totals[1:2])


@dataclass
class _Rows:
    """One block, with a row for each sample or pixel."""

    xp: Backend
    y: Array  # (rows, outputs)
    targets: Array  # the same; one-hot for classes
    spares: Sequence[Array]  # working arrays of that shape
    softmax: dict[str, Array] = field(default_factory=dict)  # p and log_p
    labelled: Array = None  # for classes, (rows, 1): 1, or 0 in a row that has none of them
    weight: Array = None  # the same: that of the row's class

    def weigh(self, array: Array, by: Array) -> None:
        if by is not None:
            self.xp.multiply(array, by, out=array)


class _Method:
    """One of a loss's, with the number of `working` arrays and the `keywords` that it takes."""

    def __init__(self, term: Loss, name: str) -> None:
        self.term, self.output, self.title = term, OUTPUTS[name], f"{type(term).__name__}.{name}"
        if not callable(function := getattr(term, name, None)):
            raise UsageError(f"{self.title} is missing: a loss needs forward and backward")
        arguments = inspect.signature(function).parameters.values()
        own = ["xp", "y", "targets", self.output] + ["sums"] * (
            name == "backward" and term.batch_sums > 0
        )
        self.function, self.keywords = (
            function,
            [a.name for a in arguments if a.kind is a.KEYWORD_ONLY],
        )
        self.working = len(arguments) - len(own) - len(self.keywords)
        if self.working < 0:
            names = f"{', '.join(own[:-1])} and {own[-1]}"
            raise UsageError(f"{self.title} must take {names}, then any working arrays")

    def __call__(self, rows: _Rows, out: Array, *sums: Array) -> None:
        """A user's method is also checked to fill its output. A device is not waited for."""
        xp, name, spares = rows.xp, self.output, rows.spares[: self.working]
        checked = self.term.written_by_user and xp.host_arrays
        if checked:
            out.view(np.uint8).fill(POISON)
        keywords = {key: array for key, array in rows.softmax.items() if key in self.keywords}
        if self.function(xp, rows.y, rows.targets, out, *sums, *spares, **keywords) is not None:
            raise UsageError(
                f"{self.title} returned a value. It must write into {name}, with out=."
            )
        if checked and (bits := out.view(f"u{out.itemsize}")).max() == np.iinfo(bits.dtype).max:
            raise UsageError(
                f"{self.title} left some of {name} unwritten, or read it before writing. Set it "
                f"with out=: `{name} = ...` only rebinds the name."
            )


class _Scorer:
    """Calls a loss's terms on a block, and adds up what they give."""

    def __init__(self, loss: Loss, of_classes: bool) -> None:
        self.loss, self.of_classes = loss, of_classes
        self.forwards = [_Method(t, "add_up" if t.batch_sums else "forward") for t in loss.terms]
        self.backwards = [_Method(term, "backward") for term in loss.terms]
        # The built-in losses on classes are bounded, and take their arrays in any layout.
        self.flexible = of_classes and not loss.written_by_user
        working = max(method.working for method in self.forwards + self.backwards)
        working += len(loss.terms) > 1  # for a second term's gradient
        self.spares = max(working, 2 * loss.yes_no, int(of_classes))  # or for counting

    def scratch(self, shape: Shape) -> Arrays:
        terms = (max(1, *(term.batch_sums for term in self.loss.terms)), *shape)
        arrays: dict[str, Shape | Typed] = {
            "terms": terms if self.flexible else Typed(terms, EXACT)
        }
        if planes := self.spares + 3 * self.of_classes:  # which are one-hot, p and log_p
            arrays["planes"] = (planes, *shape)
        if self.of_classes:
            arrays |= {"lines": (4, *shape[:-1]), "guesses": Typed(shape[:-1], np.int64)}
        return arrays

    def score(
        self,
        xp: Backend,
        y: Array,
        targets: Array,
        terms: Array,
        planes: Array = None,
        totals: Array = None,
        counts: Array = None,
        batch: Array = None,
        batch_weight: Array = None,
        dy: Array = None,
        **labels: Array,
    ) -> None:
        """Fill whichever it is given of `totals`, `counts` and dy. `batch` goes with `totals`."""
        y = as_rows(y)
        by_class = self.flexible and len(y) > y.shape[1]  # so that loops run along the many rows

        def stack(room: Array) -> Array:
            if by_class:
                return room.reshape(-1, *y.T.shape).swapaxes(1, 2)
            return room.reshape(-1, *y.shape)

        terms, spares = stack(terms), [] if planes is None else list(stack(planes))
        rows = _of_classes(xp, y, targets, spares, **labels) if labels else None
        rows = rows or _Rows(xp, y, as_rows(targets), spares)
        if totals is not None:
            self._sum(rows, terms, totals, batch)
            if labels:
                _count_classes(rows, targets.reshape(-1, 1), terms[0], totals, counts, **labels)
            elif self.loss.yes_no:
                _count_answers(rows, terms[0], totals, counts)
            else:
                totals[1:2].fill(y.size)
        if dy is not None:
            self._differentiate(rows, terms[0] if by_class else as_rows(dy), batch, batch_weight)
            if by_class:
                xp.copyto(as_rows(dy), terms[0])

    def _sum(self, rows: _Rows, terms: Array, totals: Array, batch: Array) -> None:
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

    def _differentiate(self, rows: _Rows, dy: Array, batch: Array, batch_weight: Array) -> None:
        for number, method in enumerate(self.backwards):
            out = rows.spares[-1] if number else dy
            if method.term.batch_sums:
                method(rows, out, batch)
                rows.weigh(out, rows.labelled)
                rows.weigh(out, batch_weight)  # the update divides by it
            else:
                method(rows, out)
                rows.weigh(out, rows.weight)
            if number:
                rows.xp.add(dy, out, out=dy)


def _of_classes(
    xp: Backend,
    y: Array,
    labels: Array,
    planes: list[Array],
    classes: Array,
    lines: Array,
    guesses: Array,
    class_weights: Array = None,
) -> _Rows:
    *spares, truth, p, log_p = planes
    labels, (weight, _, _, labelled) = labels.reshape(-1, 1), lines.reshape(4, -1, 1)
    xp.copyto(log_p, y)
    softmax(xp, log_p, p, weight[:, 0], log=log_p)
    xp.equal(labels, classes, out=truth)
    xp.greater_equal(labels, 0, out=labelled)
    if class_weights is None:
        xp.copyto(weight, labelled)
    else:
        xp.matmul(truth, class_weights[:, None], out=weight)
    return _Rows(xp, y, truth, spares, {"p": p, "log_p": log_p}, labelled, weight)


def _count_classes(
    rows: _Rows, labels: Array, spare: Array, totals: Array, counts: Array, **arrays: Array
) -> None:
    xp, guesses, lines = rows.xp, arrays["guesses"].reshape(-1, 1), arrays["lines"].reshape(4, -1)
    _, right, judged, _ = lines[..., None]  # after the weight, in the order of `Totals`
    xp.argmax(rows.y, out=guesses[:, 0])
    xp.equal(guesses, labels, out=right)
    xp.not_equal(labels, IGNORED, out=judged)
    xp.sum(lines[:3], axis=1, out=totals[1:])
    if counts is not None:
        xp.equal(guesses, arrays["classes"], out=rows.spares[0])
        rows.weigh(rows.spares[0], judged)
        _count(xp, rows.targets, rows.spares[0], spare, counts)


def _count_answers(rows: _Rows, spare: Array, totals: Array, counts: Array) -> None:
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
    _sum_columns(xp, true, spare[0], out=counts[0])
    _sum_columns(xp, guessed, spare[0], out=counts[1])
    xp.multiply(true, guessed, out=guessed)
    _sum_columns(xp, guessed, spare[0], out=counts[2])


def _sum_columns(xp: Backend, plane: Array, row: Array, out: Array) -> None:
    """By way of a spare row, since a sum into another type is several times as slow."""
    xp.sum(plane, axis=0, out=row)
    xp.copyto(out, row)


def _sum_all(xp: Backend, plane: Array, out: Array) -> None:
    xp.sum((plane if plane.flags.c_contiguous else plane.T).reshape(1, -1), axis=1, out=out)
