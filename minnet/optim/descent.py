"""SGD, Adam and AdamW, with PyTorch's formulas and defaults.

Each treats every weight alone, so training/updating.py can give `update` the vectors a piece at a
time: on several threads or workers, or from the spill store.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from minnet.backend import Array, Backend
from minnet.optim.base import Optimizer, Position
from minnet.optim.settings import number

Rate = float | Callable[[int], float]


class Descent(Optimizer, ABC):
    """An optimizer that takes one step for each batch."""

    lr: Rate
    weight_decay: float
    decoupled: ClassVar[bool] = False  # decay shrinks the weights, and is not part of the gradient

    @property
    @abstractmethod
    def state(self) -> tuple[str, ...]:
        """The vectors that it keeps, each as long as the weights. They begin at 0."""

    @abstractmethod
    def update(self, xp: Backend, lr: float, t: int, w: Array, g: Array, **state: Array) -> None:
        """Take step number t, from 1. It may overwrite g.

        g is the batch's mean gradient, clipped, plus `weight_decay` w unless that is decoupled.
        """

    @abstractmethod
    def longest_move(self, lr: float, gradient: float) -> float:
        """A bound on any weight's change, given one on the gradient."""

    def rate(self, epoch: int) -> float:
        """The learning rate. Epochs count from 0 here, as in PyTorch's schedules."""
        return number(f"lr({epoch})", self.lr(epoch)) if callable(self.lr) else self.lr

    def conflict(self, at: Position) -> str | None:
        for epoch, rate in enumerate(at.rates[: at.begun]):
            if (now := self.rate(epoch)) != rate:
                return f"lr in epoch {epoch + 1} was {rate!r} and is now {now!r}"
        return None

    def _check(self, *fractions: str) -> None:
        """Check the settings. Those named in `fractions` must be below 1."""
        if not callable(self.lr):
            object.__setattr__(self, "lr", number("lr", self.lr))
        object.__setattr__(self, "weight_decay", number("weight_decay", self.weight_decay))
        for name in fractions:
            object.__setattr__(self, name, number(name, getattr(self, name), below=1))


@dataclass(frozen=True)
class SGD(Descent):
    """Gradient descent with momentum (Polyak, 1964). `lr` may be a function of the epoch.

    velocity = momentum velocity + g
    w = w - lr velocity
    """

    lr: Rate = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._check("momentum")

    @property
    def state(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, xp: Backend, lr: float, t: int, w: Array, g: Array, **state: Array) -> None:
        velocity = state.get("velocity", g)
        if self.momentum:
            xp.multiply(velocity, self.momentum, out=velocity)
            xp.add(velocity, g, out=velocity)
        xp.multiply(velocity, lr, out=g)
        xp.subtract(w, g, out=w)

    def longest_move(self, lr: float, gradient: float) -> float:
        return lr * gradient / (1 - self.momentum) ** 2


@dataclass(frozen=True)
class Adam(Descent):
    """Kingma and Ba's method (arXiv 1412.6980). `lr` may be a function of the epoch.

    mean = β1 mean + g          m = mean (1 - β1) / (1 - β1^t)
    square = β2 square + g²     v = square (1 - β2) / (1 - β2^t)
    w = w - lr m / (√v + eps)

    `mean` and `square` are decaying sums, and m and v the paper's unbiased averages.
    """

    lr: Rate = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._check("beta1", "beta2")
        object.__setattr__(self, "eps", number("eps", self.eps, positive=True))

    @property
    def state(self) -> tuple[str, ...]:
        return ("mean", "square")

    def update(self, xp: Backend, lr: float, t: int, w: Array, g: Array, **state: Array) -> None:
        mean, square = state["mean"], state["square"]
        xp.multiply(mean, self.beta1, out=mean)
        xp.add(mean, g, out=mean)
        xp.square(g, out=g)
        xp.multiply(square, self.beta2, out=square)
        xp.add(square, g, out=square)

        # m = to_m mean and √v = to_root √square. These factors go into lr and eps.
        to_m = (1 - self.beta1) / (1 - self.beta1**t)
        to_root = math.sqrt((1 - self.beta2) / (1 - self.beta2**t))
        xp.sqrt(square, out=g)
        xp.add(g, self.eps / to_root, out=g)
        xp.divide(mean, g, out=g)
        xp.multiply(g, lr * to_m / to_root, out=g)
        xp.subtract(w, g, out=w)

    def longest_move(self, lr: float, gradient: float) -> float:
        return lr / (1 - self.beta1) / math.sqrt(1 - self.beta2)

    def leaner(self) -> Mapping[str, Optimizer]:
        return {"sgd": SGD()}


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with Loshchilov and Hutter's decay (arXiv 1711.05101).

    w = w (1 - lr weight_decay), and then Adam's step
    """

    weight_decay: float = 0.01
    decoupled: ClassVar[bool] = True

    def update(self, xp: Backend, lr: float, t: int, w: Array, g: Array, **state: Array) -> None:
        xp.multiply(w, 1 - lr * self.weight_decay, out=w)
        super().update(xp, lr, t, w, g, **state)
