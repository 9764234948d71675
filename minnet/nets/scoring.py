"""The steps of a loss as it is written, and of the counts that go with it. See `Loss`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.engine.watched import POISON
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Typed
from minnet.losses import CrossEntropy, Loss
from minnet.losses.totals import BATCH, COUNTS, LOSS, Totals
from minnet.nets.blocks import Blocks
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, given
from minnet.nets.graph import Graph
from minnet.shapes import as_rows

Working = dict[tuple[type, str], int]  # how many working arrays each term's methods take
LOSS_COST = 10 * ELEMENT_COST  # for each output
OUTPUTS = {"forward": "loss", "add_up": "terms", "backward": "dy"}  # by method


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
        reads["classes"] = graph.table("classes", lambda: np.arange(width)[:, None], targets.dtype)
    if of_classes and class_weights is not None and loss.is_weighted:
        reads["class_weights"] = graph.table("class weights", lambda: class_weights)
    if count and (of_classes or loss.yes_no):
        sums["counts"] = _kept(graph, COUNTS, (3, width))
    if rows := sum(term.batch_sums for term in loss.terms):
        sums["batch"] = _kept(graph, BATCH, (rows, width))

    def add(
        name: str, reads: dict[str, Tensor], sums: dict[str, Tensor], dy: Tensor | None
    ) -> None:
        if not (graph.tuning.loss and graph.tuning.loss(graph, name, loss, reads, sums, dy)):
            add_plain_loss(graph, name, loss, reads, sums, dy)

    if not (rows and dy):
        add("loss", reads, sums, dy)
        return dy
    # The gradient waits for the batch's sums, which ends a pass as batch norm does. Only a sum that
    # is the program's own does so, and the host is given a copy.
    own = graph.once("loss.sums", (rows, width), EXACT)
    weight = graph.once("loss.weight", (1,), EXACT)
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


def add_plain_loss(
    graph: Builder,
    name: str,
    loss: Loss,
    reads: dict[str, Tensor],
    sums: dict[str, Tensor],
    dy: Tensor | None,
) -> None:
    y, of_classes = reads["y"], "classes" in reads
    working: Working = {}
    for term in loss.terms:
        for method in ("add_up" if term.batch_sums else "forward", "backward"):
            working[type(term), method] = _working_arrays(term, method)
    spares = max(working.values())
    spares += len(loss.terms) > 1  # for a second term's gradient
    spares = max(spares, 2 * loss.yes_no, int(of_classes))  # for counting

    def scratch(shape: Shape) -> Arrays:
        arrays: dict[str, Shape | Typed] = {"spares": (spares, *shape)} if spares else {}
        if sums:
            most = max(1, *(term.batch_sums for term in loss.terms))
            arrays["exact"] = Typed((most, *shape), EXACT)
        if of_classes:
            arrays |= {"truth": shape, "lines": (2, *shape[:-1])}
            arrays["guesses"] = Typed(shape[:-1], np.int64)
        return arrays

    score = partial(_score, loss=loss, working=working)
    blocks = Blocks(graph, score, y, reads, given({"dy": dy}), sums, scratch)
    blocks.add(name, cost=LOSS_COST * y.size, replay=not loss.written_by_user)


@dataclass
class _Rows:
    """One block, with a row for each sample or pixel."""

    xp: Backend
    working: Working
    y: Array  # (rows, outputs)
    targets: Array  # the same; one-hot for classes
    spares: Sequence[Array]  # working arrays of that shape
    labelled: Array = None  # for classes, (rows, 1): 1, or 0 in an ignored row
    weight: Array = None  # the same: that of the row's class

    def call(self, term: Loss, method: str, out: Array, *sums: Array) -> None:
        """A user's method is also checked to fill its output. A device is not waited for."""
        spares = list(self.spares)[: self.working[type(term), method]]
        title, name = f"{type(term).__name__}.{method}", OUTPUTS[method]
        checked = term.written_by_user and self.xp.host_arrays
        if checked:
            out.view(np.uint8).fill(POISON)
        if getattr(term, method)(self.xp, self.y, self.targets, out, *sums, *spares) is not None:
            raise UsageError(f"{title} returned a value. It must write into {name}, with out=.")
        if checked and (bits := out.view(f"u{out.itemsize}")).max() == np.iinfo(bits.dtype).max:
            raise UsageError(
                f"{title} left some of {name} unwritten, or read it before writing. Set it with "
                f"out=: `{name} = ...` only rebinds the name."
            )

    def weigh(self, array: Array, by: Array) -> None:
        if by is not None:
            self.xp.multiply(array, by, out=array)


def _score(
    xp: Backend,
    loss: Loss,
    working: Working,
    y: Array,
    targets: Array,
    spares: Array = None,
    exact: Array = None,
    totals: Array = None,
    counts: Array = None,
    batch: Array = None,
    batch_weight: Array = None,
    dy: Array = None,
    **labels: Array,
) -> None:
    """Fill whichever it is given of `totals`, `counts` and dy. `batch` goes with `totals`."""
    y = as_rows(y)
    rows = _Rows(xp, working, y, targets, () if spares is None else spares.reshape(-1, *y.shape))
    if labels:
        _one_hot(
            rows, labels["classes"], labels.get("class_weights"), labels["truth"], labels["lines"]
        )
    else:
        rows.targets = as_rows(targets)
    if totals is not None:
        exact = exact.reshape(-1, *y.shape)
        totals.fill(0)
        _sum_losses(rows, loss, exact, totals, batch)
        if labels:
            _count_classes(rows, labels["classes"], labels["guesses"], exact[0], totals, counts)
        elif loss.yes_no:
            _count_answers(rows, exact[0], totals, counts)
        else:
            totals[1:2].fill(y.size)
    for number, term in enumerate(loss.terms if dy is not None else ()):
        out = rows.spares[-1] if number else as_rows(dy)
        if term.batch_sums:
            rows.call(term, "backward", out, batch)
            rows.weigh(out, rows.labelled)
            rows.weigh(out, batch_weight)  # the update divides by it
        else:
            rows.call(term, "backward", out)
            rows.weigh(out, rows.weight)
        if number:
            xp.add(as_rows(dy), out, out=as_rows(dy))


def _one_hot(rows: _Rows, classes: Array, class_weights: Array, truth: Array, lines: Array) -> None:
    xp, labels = rows.xp, rows.targets.reshape(-1, 1)
    rows.targets, (rows.labelled, rows.weight) = as_rows(truth), lines.reshape(2, -1, 1)
    xp.equal(labels, classes.T, out=rows.targets)
    xp.greater_equal(labels, 0, out=rows.labelled)
    if class_weights is None:
        rows.weight = rows.labelled
    else:
        xp.matmul(rows.targets, class_weights[:, None], out=rows.weight)


def _sum_losses(rows: _Rows, loss: Loss, exact: Array, totals: Array, batch: Array) -> None:
    xp, total, share = rows.xp, totals[:1], totals[1:2]  # the weight's place is free as yet
    for number, term in enumerate(loss.terms):
        if term.batch_sums:
            rows.call(term, "add_up", exact)
            rows.weigh(exact, rows.labelled)
            xp.sum(exact, axis=1, out=batch)
            continue
        rows.call(term, "forward", exact[0])
        rows.weigh(exact[0], rows.weight)
        _sum(xp, exact[0], out=share if number else total)
        if number:
            xp.add(total, share, out=total)


def _count_classes(
    rows: _Rows, classes: Array, guesses: Array, exact: Array, totals: Array, counts: Array
) -> None:
    xp, guessed, (_, weight, right, labelled) = rows.xp, rows.spares[-1], totals.reshape(-1, 1)
    xp.argmax(rows.y, out=guesses.reshape(-1))
    xp.equal(guesses.reshape(-1, 1), classes.T, out=guessed)
    rows.weigh(guessed, rows.labelled)
    _count(xp, rows.targets, guessed, exact, counts)
    for figure, total in ((rows.weight, weight), (guessed, right), (rows.labelled, labelled)):
        xp.multiply(figure, rows.targets, out=exact)  # its value at the true class
        _sum(xp, exact, out=total)


def _count_answers(rows: _Rows, exact: Array, totals: Array, counts: Array) -> None:
    """An output above 0 is a guess of yes."""
    xp, true, guessed = rows.xp, rows.spares[0], rows.spares[-1]
    xp.greater(rows.targets, 0.5, out=true)
    xp.greater(rows.y, 0, out=guessed)
    _count(xp, true, guessed, exact, counts)
    totals[1:].fill(exact.size)
    xp.equal(guessed, true, out=exact)
    _sum(xp, exact, out=totals[2:3])


def _count(xp: Backend, true: Array, guessed: Array, exact: Array, counts: Array) -> None:
    """For each column: how many rows are true, guessed, and both."""
    if counts is not None:
        factors = (true, 1), (guessed, 1), (true, guessed)
        for (one, other), out in zip(factors, counts, strict=True):
            xp.multiply(one, other, out=exact)
            xp.sum(exact, axis=0, out=out)


def _sum(xp: Backend, values: Array, out: Array) -> None:
    xp.sum(values.reshape(1, -1), axis=1, out=out)


def _working_arrays(term: Loss, method: str) -> int:
    """How many a method takes after its own arguments."""
    function: Any = getattr(term, method, None)
    title = f"{type(term).__name__}.{method}"
    if not callable(function):
        raise UsageError(f"{title} is missing: a loss needs forward and backward")
    own = ["xp", "y", "targets", OUTPUTS[method]]
    if method == "backward" and term.batch_sums:
        own.append("sums")
    extra = len(inspect.signature(function).parameters) - len(own)
    if extra < 0:
        names = f"{', '.join(own[:-1])} and {own[-1]}"
        raise UsageError(f"{title} must take {names}, then any working arrays")
    return extra
