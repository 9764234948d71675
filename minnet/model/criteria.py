"""Checks that the loss suits the data, and that the score which picks the best epoch exists."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minnet.advice import advice
from minnet.backend import Array
from minnet.data import Dataset, Schema, Source
from minnet.data.fitting import pieces
from minnet.data.scaling import Scaling
from minnet.errors import DataError, UsageError
from minnet.losses import Loss, get_loss, usual_loss
from minnet.notices import announce


def read_for(loss: Any, task: str | None, read: Callable[[str | None], Dataset]) -> Dataset:
    """Call `read` with the task. Unless the user names one, a loss on values means regression.

    A loss on classes settles nothing, since it would make a class of every measured value.
    """
    if task is not None or loss is None or get_loss(loss).task != "regression":
        return read(task)
    try:
        return read("regression")
    except DataError as error:
        if "regression" not in str(error):
            raise
        raise DataError(
            str(error)
            + ". "
            + advice("loss", get_loss(loss).name)
            + " reads the targets as numbers. For classes, even two, use "
            + advice("loss", "cross_entropy")
            + "."
        ) from error


def choose_loss(given: Any, task: str | None, kept: Loss | None = None) -> Loss:
    """`kept` is that of the model which is being trained on."""
    if given is None:
        return kept or usual_loss(task)
    loss = get_loss(given)
    if loss.task not in (None, task):
        raise UsageError(
            advice("loss", loss.name)
            + " needs a model and data for "
            + advice("task", loss.task)
            + f", and these are for {task}. Use "
            + advice("loss", usual_loss(task).name)
            + (", or begin a new model for that task." if kept else ", or name that task.")
        )
    return loss


def suit_schema(schema: Schema, loss: Loss) -> Schema:
    """Yes/no labels are read as values, but they must stay 0 and 1."""
    if loss.yes_no and schema.targets.changes_values:
        return replace(schema, targets=Scaling.uniform(schema.outputs))
    return schema


def check_targets(loss: Loss, class_weights: Array | None, *sources: Source | None) -> None:
    if class_weights is not None and not loss.is_weighted:
        announce(
            "Dice gives each class an equal say, and takes no class weights. For them to count, "
            "use " + advice("loss", "cross_entropy+dice") + "."
        )
    for source in filter(None, sources) if loss.yes_no else ():
        for piece in pieces(source.dataset, targets=True):
            if piece.min() < 0 or piece.max() > 1:
                raise DataError(
                    advice("loss", loss.name)
                    + " needs targets of 0 for no and 1 for yes, and these hold "
                    + f"{piece.max() if piece.max() > 1 else piece.min():g}. For one class out of "
                    + "several, use "
                    + advice("loss", "cross_entropy")
                    + "."
                )


def check_monitor(monitor: Any, scores: list[str]) -> None:
    if isinstance(monitor, str) and monitor in (*scores, "last"):
        return
    message = advice("monitor", monitor) + f" is none of this run's scores: {', '.join(scores)}."
    message += " For the last epoch, give " + advice("monitor", "last") + "."
    if str(monitor).startswith("val_") and "val_loss" not in scores:
        message += " Hold some data out, as with " + advice("validation", 0.15) + "."
    raise UsageError(message)
