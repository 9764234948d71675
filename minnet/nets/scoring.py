"""The steps of a loss, and the sums that they leave. scorers.py has their kernel."""

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.engine import Job, Tensor
from minnet.losses import CrossEntropy, Loss
from minnet.losses.totals import BATCH, COUNTS, LOSS, Totals
from minnet.nets.blocks import Blocks
from minnet.nets.builder import ELEMENT_COST, EXACT, Builder, present
from minnet.nets.graph import Graph
from minnet.nets.scorers import OfClasses, OfValues

LOSS_COST = 10 * ELEMENT_COST  # for each output
LOSS_BLOCKS = 2  # of the backend's, for the working arrays, since a loss makes many calls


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

    scorer = (OfClasses if of_classes else OfValues)(loss)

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
