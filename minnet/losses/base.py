"""What a loss is. The built-in ones use nothing that yours cannot."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from minnet.backend import Array
from minnet.losses.totals import BATCH, LOSS, Totals


class Loss:
    """Subclass this with `forward(xp, y, targets, loss)` and `backward(xp, y, targets, dy)`.

    Each gets a few rows (samples, or pixels) at a time, in arrays of shape (rows, outputs).
    `forward` fills `loss` with each output's loss, and `backward` fills dy with the gradient of
    their sum. Any further argument is a working array of that shape. They write through `out=`
    and allocate nothing.

    Values come scaled, and the loss is the mean over all outputs. Classes come one-hot, and the
    loss is the mean over the labelled rows, by class weight, of each row's sum. A loss on classes
    may read the softmax of y and its logarithm, as the keyword-only arguments `p` and `log_p`.

    A loss that is no mean over rows, such as Dice, sets `batch_sums` and has these instead:

        add_up(xp, y, targets, terms)        fills terms (batch_sums, rows, outputs)
        of_sums(sums)                        the loss, from the terms' sums over the labelled rows
        backward(xp, y, targets, dy, sums)   its gradient
    """

    forward: Callable[..., None]
    backward: Callable[..., None]
    of_sums: Callable[..., float]
    task: ClassVar[str | None] = None  # "classification" or "regression", if it suits only one
    yes_no: ClassVar[bool] = False  # each output is the log-odds of a label of its own
    batch_sums: ClassVar[int] = 0

    @property
    def name(self) -> str:
        """Checkpoints and workers compare it, so it leaves out addresses in memory."""
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(self))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    @property
    def written_by_user(self) -> bool:
        return not type(self).__module__.startswith("minnet.")

    @property
    def terms(self) -> Sequence["Loss"]:
        """The losses that this is the sum of."""
        return (self,)

    @property
    def is_weighted(self) -> bool:
        """Whether class weights bear on it. They weigh rows."""
        return any(not term.batch_sums for term in self.terms)

    def totals(self, sums: Mapping[str, Array]) -> Totals:
        """From the host's copy of the sums over all samples; see totals.py."""
        totals = Totals(*sums[LOSS].tolist())
        rest = sum(term.of_sums(sums[BATCH]) for term in self.terms if term.batch_sums)
        return totals._replace(loss=totals.loss + totals.weight * rest)


@dataclass(frozen=True)
class Sum(Loss):
    """Several losses for one task, added up. At most one has `batch_sums`."""

    parts: tuple[Loss, ...]

    @property
    def terms(self) -> Sequence[Loss]:
        return self.parts

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def task(self) -> str | None:  # type: ignore[override]
        return self.parts[0].task
