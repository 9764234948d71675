"""Scaled conjugate gradient (Møller, Neural Networks 6:525-533, 1993).

Conjugate gradients with no line search: a probe along the direction gives the curvature, and a
damping term, raised after poor steps and lowered after good ones, keeps the step in check.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, get_backend
from minnet.losses.totals import Totals
from minnet.optim.base import (
    Diverged,
    Objective,
    Position,
    WholeSet,
    Workspace,
    are_numbers,
)
from minnet.optim.settings import number
from minnet.shapes import slices

Evaluate = Callable[[], float]

VECTORS = ("downhill", "direction", "origin")  # that it keeps, each as long as the weights
LEAST_DAMPING, MOST_DAMPING = 1e-15, 1e20
WORST_QUALITY = -100.0  # a step that went far worse would otherwise stall the search for long
LEAST_GRADIENT = 1e-100  # below it, the squares that a step divides by could round to zero
PROBE_SPACINGS = 256  # a probe moves the weights by at least this many roundings


@dataclass(frozen=True)
class SCG(WholeSet):
    """Stops at a loss of `goal` or less, or a gradient no longer than `min_gradient`.

    `weight_decay` adds half that times Σw² to the loss that it lowers, as SGD's does. It spares
    the last `undecayed` weights, such as the last layer's biases.
    """

    goal: float = 0.0
    min_gradient: float = 1e-6
    sigma: float = 5e-5  # the length of the probe
    damping: float = 5e-7  # Møller's first λ
    weight_decay: float = 0.0
    undecayed: int = 0

    def __post_init__(self) -> None:
        may_be_negative = isinstance(self.goal, Real) and self.goal < 0
        goal = float(self.goal) if may_be_negative else number("goal", self.goal)
        object.__setattr__(self, "goal", goal)
        for name in ("min_gradient", "weight_decay"):
            object.__setattr__(self, name, number(name, getattr(self, name)))
        object.__setattr__(self, "undecayed", int(number("undecayed", self.undecayed)))
        for name in ("sigma", "damping"):
            object.__setattr__(self, name, number(name, getattr(self, name), positive=True))

    @property
    def default_patience(self) -> int:
        """Its validation loss can stay level for dozens of iterations, and then fall far."""
        return 50

    def declare(self, workspace: Workspace) -> None:
        for name in VECTORS:
            workspace.vector(name, "optimizer", workspace.trained)
        block = min(workspace.trained, workspace.xp.block_bytes // 32)
        workspace.vector("dot products", "scratch", 1 + 2 * block, np.dtype(np.float64))

    def step(self, objective: Objective) -> Totals:
        """One iteration of the search."""
        at, xp, arrays = objective.at, objective.xp, objective.arrays
        w, g = arrays["weights"][: objective.trained], arrays["gradients"][: objective.trained]
        search = Search(self, xp, w, g, *(arrays[name] for name in (*VECTORS, "dot products")))
        totals = Totals()

        def evaluate() -> float:
            nonlocal totals
            totals = objective.whole_set()
            xp.multiply(g, 1 / totals.weight, out=g)
            return totals.mean_loss

        def try_point() -> float:
            try:
                return evaluate()
            except BaseException:  # go back to where the last epoch ended, so that it can be saved
                xp.copyto(w, search.origin)
                objective.settled = True
                raise

        def accept() -> None:
            at.search["totals"] = totals
            objective.take_statistics()

        objective.settled = False
        if at.search:
            search.progress = SearchProgress(**at.search["progress"])
        else:
            search.begin(evaluate)
            if not math.isfinite(search.progress.loss + search.progress.gradient_square):
                raise Diverged("the loss is not finite")
            accept()
        if not search.stop_reason:
            search.iterate(try_point)
            if search.progress.accepted:
                accept()
        at.search["progress"] = dict(vars(search.progress))
        return Totals(*at.search["totals"])

    def gradient(self, at: Position) -> tuple[str, float]:
        return "downhill", -1.0

    def stop_reason(self, at: Position) -> str | None:
        return SearchProgress(**at.search["progress"]).stop_reason(self) if at.search else None

    def moved(self, at: Position) -> bool:
        return bool(at.search["progress"]["accepted"])

    def is_search(self, saved: Any) -> bool:
        match saved:
            case {"totals": totals, "progress": dict(progress)}:
                known = set(progress) == set(vars(SearchProgress()))
                numbers = are_numbers(list(progress.values()))
                return known and numbers and are_numbers(totals, len(Totals()))
        return super().is_search(saved)

    def minimize(
        self, function: Callable[[Array], tuple[float, Array]], start: Array, iterations: int = 1000
    ) -> tuple[Array, float, str]:
        """Minimise any function that gives its value and gradient.

        Returns the point, the value and why it stopped. Use `goal=-inf` if values can be negative.
        """
        w = np.array(start, np.result_type(np.asarray(start), np.float32), ndmin=1)
        g, downhill, direction, origin = np.zeros((4, len(w)), w.dtype)

        def evaluate() -> float:
            value, g[:] = function(w)
            return float(value)

        exact = np.empty(1 + 2 * len(w))
        search = Search(self, get_backend("numpy"), w, g, downhill, direction, origin, exact)
        with np.errstate(all="ignore"):
            search.begin(evaluate)
            while not search.stop_reason and search.progress.iteration < iterations:
                search.iterate(evaluate)
        return w, search.progress.loss, search.stop_reason or f"reached {iterations} iterations"


@dataclass
class SearchProgress:
    """All that a search remembers beside its vectors."""

    loss: float = math.inf
    damping: float = 0.0
    iteration: int = 0
    accepted: bool = True  # the last step was
    gradient_square: float = 0.0
    direction_square: float = 0.0
    slope: float = 0.0  # direction · downhill
    curvature: float = 0.0  # direction · Hessian · direction

    def stop_reason(self, settings: SCG) -> str | None:
        if not math.isfinite(self.loss + self.gradient_square):
            return "the loss or its gradient is not finite"
        if self.loss <= settings.goal:
            return f"the loss reached the goal of {settings.goal:g}"
        least = max(settings.min_gradient, LEAST_GRADIENT)
        if math.sqrt(self.gradient_square) <= least:
            return f"the gradient fell to {least:g}"
        if self.damping > MOST_DAMPING:
            return "no step lowers the loss any further"
        return None


@dataclass
class Search:
    """Works in the vectors it is given. `evaluate` returns the loss at `w`, and fills `g`."""

    settings: SCG
    xp: Backend
    w: Array
    g: Array
    downhill: Array  # minus the gradient at the last accepted point
    direction: Array
    origin: Array  # that point, while `w` is tried elsewhere
    exact: Array  # float64 scratch for dot products: the result, and a block of each vector

    def __post_init__(self) -> None:
        self.progress = SearchProgress(damping=self.settings.damping)
        self.decayed = self.w[: max(0, len(self.w) - self.settings.undecayed)]

    @property
    def stop_reason(self) -> str | None:
        return self.progress.stop_reason(self.settings)

    def begin(self, evaluate: Evaluate) -> None:
        self.progress.loss = self._with_decay(evaluate())
        self.progress.gradient_square = self._dot(self.g, self.g)
        self.xp.negative(self.g, out=self.downhill)
        self.xp.copyto(self.direction, self.downhill)

    def iterate(self, evaluate: Evaluate) -> None:
        """Try one step. If it is rejected, `w` is left as it was."""
        now = self.progress
        now.iteration += 1
        if now.accepted:
            self.xp.copyto(self.origin, self.w)
            self._probe(evaluate)
        if now.curvature + now.damping * now.direction_square <= 0:  # make the bowl open upwards
            now.damping = -2 * now.curvature / now.direction_square
        damped = now.curvature + now.damping * now.direction_square
        step = now.slope / damped

        self._move(step)
        loss = self._with_decay(evaluate())
        gradient_square = self._dot(self.g, self.g)
        predicted_fall = max(step * now.slope / 2, 1e-300)
        quality = (now.loss - loss) / predicted_fall
        if not math.isfinite(loss + gradient_square) or not quality > WORST_QUALITY:
            quality = WORST_QUALITY
        now.accepted = quality >= 0
        if now.accepted:
            self._turn(gradient_square)
            now.loss, now.gradient_square = loss, gradient_square
        else:
            self.xp.copyto(self.w, self.origin)
        if quality >= 0.75:
            now.damping = max(now.damping / 4, LEAST_DAMPING)
        elif quality < 0.25:
            now.damping += damped * (1 - quality) / now.direction_square

    def _probe(self, evaluate: Evaluate) -> None:
        """The slope and curvature along the direction."""
        now = self.progress
        now.slope = self._dot(self.direction, self.downhill)
        now.direction_square = self._dot(self.direction, self.direction)
        if not (0 < now.slope < math.inf and 0 < now.direction_square < math.inf):
            self.xp.copyto(self.direction, self.downhill)  # start again from the steepest way down
            now.slope = now.direction_square = now.gradient_square
        rounding = float(np.finfo(self.w.dtype).eps) * math.sqrt(self._dot(self.w, self.w))
        step = max(self.settings.sigma, PROBE_SPACINGS * rounding) / math.sqrt(now.direction_square)
        self._move(step)
        evaluate()
        self._add_decay_to_gradient()
        curvature = (self._dot(self.direction, self.g) + now.slope) / step
        now.curvature = curvature if math.isfinite(curvature) else 0.0

    def _with_decay(self, loss: float) -> float:
        """Add weight decay to a loss that has just been evaluated, and to its gradient."""
        if not self.settings.weight_decay:
            return loss
        self._add_decay_to_gradient()
        return loss + self.settings.weight_decay / 2 * self._dot(self.decayed, self.decayed)

    def _add_decay_to_gradient(self) -> None:
        decay, spare = self.settings.weight_decay, self.exact[2:].view(self.w.dtype)
        for part in slices(len(self.decayed), len(spare)) if decay else ():
            pull = spare[: part.stop - part.start]
            self.xp.multiply(self.w[part], decay, out=pull)
            self.xp.add(self.g[part], pull, out=self.g[part])

    def _turn(self, gradient_square: float) -> None:
        """The next direction: downhill, and conjugate to the last one."""
        xp, now = self.xp, self.progress
        keep = (gradient_square + self._dot(self.g, self.downhill)) / now.slope
        xp.negative(self.g, out=self.downhill)
        xp.multiply(self.direction, keep if now.iteration % len(self.w) else 0, out=self.direction)
        xp.add(self.direction, self.downhill, out=self.direction)

    def _move(self, step: float) -> None:
        self.xp.multiply(self.direction, step, out=self.w)
        self.xp.add(self.w, self.origin, out=self.w)

    def _dot(self, a: Array, b: Array) -> float:
        """In float64, a block at a time."""
        xp, result, copies = self.xp, self.exact[:1], self.exact[1:].reshape(2, -1)
        total, block = 0.0, copies.shape[1]
        for start in range(0, len(a), block):
            left = right = copies[0, : len(a) - start]
            xp.copyto(left, a[start : start + block])
            if b is not a:
                right = copies[1, : len(left)]
                xp.copyto(right, b[start : start + block])
            xp.column_sums(left[:, None], right, out=result)  # weighted by `right`
            total += float(xp.to_host(result)[0])
        return total
