"""What an optimizer declares, and what planning and training offer it in return."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Batch, Step, Tensor
from minnet.losses.totals import Totals


class Diverged(Exception):
    """The next update would not be finite, so it has not been made."""


@dataclass
class Position:
    """How far training has come. With the arena's residents, it is all there is to resume from."""

    epoch: int = 0  # finished
    batch: int = 0  # finished, in this epoch
    updates: int = 0
    totals: Totals = field(default_factory=Totals)  # this epoch's
    history: dict[str, list[float]] = field(default_factory=dict)
    best_loss: float = math.inf
    best_epoch: int | None = None
    stale: int = 0  # epochs since the best
    search: dict[str, Any] = field(default_factory=dict)  # the optimizer's own scalars, as JSON
    rates: list[float] = field(default_factory=list)  # the learning rate of each epoch begun

    @property
    def begun(self) -> int:
        """Epochs with at least one finished step."""
        return self.epoch + bool(self.batch)

    def __str__(self) -> str:
        return f"step {self.batch} of epoch {self.begun}" if self.batch else f"epoch {self.epoch}"


class Workspace(Protocol):
    """The run that is being planned. The program "training", which finds the gradient, is in it."""

    residents: dict[str, Tensor]
    outside: dict[str, int]  # bytes that will be used outside the arena, by what for

    @property
    def xp(self) -> Backend: ...

    @property
    def trained(self) -> int:
        """How many weights the optimizer moves. They come first in "weights" and "gradients"."""

    def vector(self, name: str, kind: str, size: int, dtype: np.dtype[Any] | None = None) -> Tensor:
        """Reserve a resident: a vector that stays for the whole run."""

    def add_program(self, name: str, steps: list[Step]) -> None:
        """Plan steps that touch no samples."""


class Objective(Protocol):
    """The run in progress: the loss to lower, and the arena in which to do it."""

    xp: Backend
    arrays: Mapping[str, Array]  # the residents, by name
    trained: int
    at: Position
    settled: bool  # the position and the arena agree, so the run could be saved

    def whole_set(self, program: str = "training") -> Totals:
        """Sum the loss and its gradient over all the training data. "trial" sums only the loss."""

    def run(self, program: str, batch: Batch, **values: Any) -> None:
        """Run a program that the optimizer added. Its kernels find `values` in their batch."""

    def take_statistics(self) -> None:
        """Replace batch norm's running statistics by those of the last evaluation."""


@dataclass(frozen=True)
class Optimizer:
    """Immutable settings, as a frozen dataclass. All state is in the arena and the `Position`."""

    whole_set: ClassVar[bool] = False  # it is a `WholeSet`, so there is no batch_size
    # Then "training" sums JᵀJ into "hessian" and Jᵀe into "gradients", and there is a "trial".
    needs_jacobian: ClassVar[bool] = False
    default_epochs: ClassVar[int] = 10

    @property
    def name(self) -> str:
        return type(self).__name__

    def to_dict(self) -> dict[str, Any]:
        """Its class's name and its settings, as JSON. A function is given by its name."""
        settings = {
            name: getattr(value, "__name__", "function") if callable(value) else value
            for name, value in vars(self).items()
        }
        return {"name": type(self).__name__, **settings}

    @property
    def default_patience(self) -> int | None:
        """Where there is validation data."""
        return None

    @property
    def regularised(self) -> bool:
        """Whether it finds for itself how closely to fit, and so needs no validation data."""
        return False

    @property
    def bias_spread(self) -> float:
        """The standard deviation of a new net's first biases."""
        return 0.0

    def stop_reason(self, at: Position) -> str | None:
        """Why no further epoch could help, if none could."""
        return None

    def moved(self, at: Position) -> bool:
        """Whether the last epoch changed the weights."""
        return True

    def leaner(self) -> "Mapping[str, Optimizer]":
        """Optimizers, by name, that a refusal may offer since they hold less."""
        return {}

    def conflict(self, at: Position) -> str | None:
        """How these settings contradict the steps that a stored run has taken, if they do."""
        return None

    def is_search(self, saved: Any) -> bool:
        """Whether a checkpoint's `Position.search` is one that this optimizer could have left."""
        return bool(saved == {})


class WholeSet(Optimizer, ABC):
    """An optimizer that takes each step from all the training data."""

    whole_set = True
    default_epochs = 1000

    @abstractmethod
    def declare(self, workspace: Workspace) -> None:
        """Add this optimizer's residents and programs to the plan."""

    @abstractmethod
    def step(self, objective: Objective) -> Totals:
        """Take an epoch's one step. Returns the totals of the weights that it leaves."""

    @abstractmethod
    def gradient(self, at: Position) -> tuple[str, float]:
        """The resident with its last gradient, and the factor that makes it the mean loss's."""


def are_numbers(values: Any, count: int | None = None) -> bool:
    """Whether this JSON is a list of numbers, and of `count` of them if that is given."""
    if not isinstance(values, list) or count not in (None, len(values)):
        return False
    return all(isinstance(v, float) or (isinstance(v, int) and abs(v) < 2**53) for v in values)
