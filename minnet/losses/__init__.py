"""The losses, each as a textbook has it, and `Loss` for writing your own in the same way."""

from typing import Any

from minnet.advice import phrase
from minnet.errors import UsageError
from minnet.losses.base import Loss, Sum
from minnet.losses.classes import CrossEntropy, Dice, Focal
from minnet.losses.values import AbsoluteError, Binary, Huber, SquaredError

FOR_CLASSES = {kind.name: kind for kind in (CrossEntropy, Focal, Dice)}
FOR_VALUES = {kind.name: kind for kind in (SquaredError, AbsoluteError, Huber)}
BUILT_IN = (*FOR_CLASSES.values(), *FOR_VALUES.values(), Binary, Sum)

__all__ = [
    "AbsoluteError",
    "Binary",
    "CrossEntropy",
    "Dice",
    "Focal",
    "Huber",
    "Loss",
    "SquaredError",
]


def usual_loss(task: str | None) -> Loss:
    return CrossEntropy() if task == "classification" else SquaredError()


def get_loss(loss: Any) -> Loss:
    """From a name, a sum of names, a subclass of `Loss`, or an object of one."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        try:
            return loss()
        except TypeError as error:
            raise UsageError(f"{loss.__name__} needs its settings: {error}") from None
    if isinstance(loss, Loss):
        return loss
    names = [name.strip().lower() for name in loss.split("+")] if isinstance(loss, str) else [""]
    for family in (FOR_CLASSES, FOR_VALUES, {Binary.name: Binary}):
        parts = tuple(kind() for name, kind in family.items() if name in names)
        if len(parts) == len(names):
            return Sum(parts) if len(parts) > 1 else parts[0]
    raise UsageError(
        f"there is no loss {loss!r:.80}. For classes there are {', '.join(FOR_CLASSES)} and their "
        f"sums, such as cross_entropy+dice; for values, {', '.join(FOR_VALUES)} and their sums; "
        "for several yes/no labels at once, binary"
        + phrase(". Or write a subclass of minnet.Loss.", ".")
    )
