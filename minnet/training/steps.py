"""Where the user's code joins in: after each step of `minnet.steps`, and in callbacks."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from minnet.backend import Array
from minnet.errors import UsageError
from minnet.model.model import Model
from minnet.training.run import Epoch, Run


@dataclass
class Update:
    """One step of training, just after the weights have moved."""

    number: int  # from 1, over the whole run
    epoch: int  # from 1
    model: Model  # with the weights as they are now; `model.on("numpy")` keeps a copy
    _loss: Callable[[], float] = field(repr=False)
    _fetch: Callable[[], dict[str, Array]] | None = field(repr=False)

    @property
    def loss(self) -> float:
        """The batch's mean, before the step; for SCG and LM, after it.

        Only reading it waits for a GPU. So there a batch that turns out not to move the weights,
        as it has no label or has diverged, is yielded too.
        """
        return self._loss()

    def gradients(self) -> dict[str, Array]:
        """Copies of the gradients that the step followed, keyed like `state_dict()`.

        They are of the batch's mean loss, after `clip`. SCG gives those at its new weights.
        """
        if self._fetch is None:
            raise UsageError(
                f"the gradients of step {self.number} are gone. Ask for them inside the loop, "
                "before the next step."
            )
        return self._fetch()


Updates = Generator[Update, None, Run]


def offer(update: Update) -> Generator[Update, None, None]:
    """Yield an update, whose gradients last only until the loop goes on."""
    try:
        yield update
    finally:
        update._fetch = None


def to_the_end(updates: Updates) -> Run:
    """Take every step."""
    with closing(updates):
        try:
            while True:
                next(updates)
        except StopIteration as end:
            run: Run = end.value
            return run


def call_back(callbacks: Iterable[Callable[[Epoch], Any]], epoch: Epoch) -> str | None:
    """Returns a reason to stop, if one of them called `epoch.stop` or answered True."""
    for callback in callbacks:
        answer = callback(epoch)
        if getattr(answer, "dtype", type(answer)) == bool and answer:  # noqa: E721
            epoch.stop()
    return epoch.stop_reason
