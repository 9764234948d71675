"""Levenberg-Marquardt (Hagan and Menhaj, 1994), and Bayesian regularisation (MacKay, 1992;
Foresee and Hagan, 1997).

With errors e, their Jacobian J and weights w, both lower F = β Σe² + α Σw² by steps d that solve

    (β JᵀJ + (α + μ) I) d = -(β Jᵀe + α w).

The damping μ rises until a step lowers F, and then falls. Plain LM has α = 0 and β = 1. Bayesian
regularisation estimates both again after each step, and so needs no validation data.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Batch, Job, Scratch, Step, Tensor
from minnet.errors import UsageError
from minnet.losses.totals import Totals
from minnet.optim import cholesky
from minnet.optim.base import (
    Diverged,
    Objective,
    Optimizer,
    Position,
    WholeSet,
    Workspace,
    are_numbers,
)
from minnet.optim.scg import SCG
from minnet.optim.settings import number

EXACT = np.dtype(np.float64)
LEAST_DAMPING, MOST_DAMPING, DAMPING_FACTOR = 1e-20, 1e10, 10
FIRST_ALPHA = 1e-4
# An untrained net's errors look like noise. Believed at once, they would flatten it for good.
MOST_DECAY_GROWTH = 2  # of α / β, in one epoch
CALM_EPOCHS = 5  # in a row, with changes within the tolerance, end the search
QUICK_WEIGHTS, QUICK_TERMS = 500, 2e9  # in JᵀJ's sums: about a tenth of a second


def is_quick(weights: int, values: int) -> bool:
    """Whether LM suits a net with so many weights, and so many targets over all the samples."""
    return weights <= QUICK_WEIGHTS and values * weights**2 <= QUICK_TERMS


@dataclass(frozen=True)
class LM(WholeSet):
    """For dense nets and squared error. Its memory grows with the square of the weights.

    It stops at a loss of `goal` or less, at a gradient no longer than `min_gradient`, or once
    several epochs in a row have each gained less than the fraction `tolerance`.
    `weight_decay` is as SCG's; with `bayes`, it finds its own.
    """

    bayes: bool = False
    goal: float = 0.0
    min_gradient: float = 1e-7
    damping: float | None = None  # the first μ: 0.001, or 0.005 with `bayes`
    tolerance: float | None = None  # 1e-6, or 1e-4 with `bayes`
    weight_decay: float = 0.0

    needs_jacobian = True

    def __post_init__(self) -> None:
        if not isinstance(self.bayes, bool | np.bool_):
            raise UsageError(f"bayes must be True or False, not {self.bayes!r}")
        if self.bayes and self.weight_decay:
            raise UsageError("Bayesian LM finds its own weight decay, so it takes none")
        damping, tolerance = (0.005, 1e-4) if self.bayes else (0.001, 1e-6)
        damping = damping if self.damping is None else self.damping
        tolerance = tolerance if self.tolerance is None else self.tolerance
        vars(self).update(
            bayes=bool(self.bayes),
            weight_decay=number("weight_decay", self.weight_decay),
            goal=number("goal", self.goal),
            min_gradient=number("min_gradient", self.min_gradient),
            damping=number("damping", damping, positive=True, below=MOST_DAMPING),
            tolerance=number("tolerance", tolerance, below=1),
        )

    @property
    def name(self) -> str:
        return "Bayesian LM" if self.bayes else "LM"

    @property
    def default_patience(self) -> int | None:
        return None if self.bayes else 6

    @property
    def regularised(self) -> bool:
        return self.bayes

    @property
    def bias_spread(self) -> float:
        """With no biases, tanh units all bend at one point, and a wavy curve passes for noise."""
        return 1.0 if self.bayes else 0.0

    def declare(self, workspace: Workspace) -> None:
        """Program "solve" finds (JᵀJ + shift I)⁻¹ g, and "estimate" that inverse's trace."""
        size = workspace.trained
        hessian, g = workspace.residents["hessian"], workspace.residents["gradients"]
        workspace.vector("weights before the step", "scratch", size, EXACT)
        step = workspace.vector("step", "scratch", size, EXACT)
        figure = workspace.vector("dot product", "scratch", 1, EXACT)
        r = Tensor("inverse cholesky", (size, size), EXACT, "optimizer")
        spare = {"spare": Scratch(cholesky.cholesky_spare(size), EXACT)}
        factor = Step(
            "factor the hessian", _factor, {"a": hessian}, {"r": r}, scratch=spare, cheap=True
        )
        if size <= cholesky.SMALL and workspace.xp.host_arrays:
            workspace.outside["LAPACK's copy of the hessian"] = hessian.nbytes
            spare = {"spare": Scratch(hessian.size, EXACT)}
            steps = [
                Step("solve", _solve_small, {"a": hessian, "b": g}, {"x": step}, scratch=spare)
            ]
        else:
            spare = {"spare": Scratch(size, EXACT)}
            solve = Step("solve", cholesky.solve, {"r": r, "b": g}, {"x": step}, scratch=spare)
            steps = [factor, solve]
        workspace.add_program("solve", steps)
        if self.bayes:
            trace = Step("count effective weights", cholesky.trace, {"r": r}, {"out": figure})
            workspace.add_program("estimate", [factor, trace])

    def step(self, objective: Objective) -> Totals:
        """One that lowers F, however many tries it takes."""
        at = objective.at
        first = Progress(self.damping or 0.0, alpha=FIRST_ALPHA if self.bayes else 0.0)
        search = Search(self, objective, Progress(**at.search) if at.search else first)
        totals = search.iterate()
        at.search = dict(vars(search.now))
        return totals

    def gradient(self, at: Position) -> tuple[str, float]:
        return "gradients", 2 / at.totals.weight  # Jᵀe is half the gradient of Σe²

    def stop_reason(self, at: Position) -> str | None:
        if not at.search:
            return None
        now = Progress(**at.search)
        if now.loss <= self.goal:
            return f"the loss reached the goal of {self.goal:g}"
        if now.gradient <= self.min_gradient:
            return f"the gradient fell to {self.min_gradient:g}"
        if now.damping > MOST_DAMPING:
            return "no step lowers the loss any further"
        if now.calm < CALM_EPOCHS:
            return None
        effective = f", with {now.effective:.1f} effective weights" if self.bayes else ""
        return f"the fit has settled{effective}"

    def moved(self, at: Position) -> bool:
        return bool(at.search["moved"])

    def leaner(self) -> Mapping[str, Optimizer]:
        return {"scg": SCG()}

    def is_search(self, saved: Any) -> bool:
        if isinstance(saved, dict) and set(saved) == set(vars(Progress(0.0, 0.0))):
            return are_numbers(list(saved.values())) and saved["damping"] > 0 and saved["beta"] > 0
        return super().is_search(saved)


@dataclass
class Progress:
    """All that the search remembers from one epoch to the next, beside the weights."""

    damping: float  # μ
    alpha: float
    beta: float = 1.0
    effective: float = 0.0  # γ: how many of the weights the data determines
    loss: float = math.inf
    gradient: float = math.inf  # its length, where the last epoch began
    moved: bool = False
    calm: int = 0  # epochs in a row that changed little


class Search:
    """Works in the arena. Every equation is divided by β, which leaves JᵀJ as it was summed."""

    def __init__(self, settings: LM, objective: Objective, now: Progress) -> None:
        self.settings, self.objective, self.now, self.xp = settings, objective, now, objective.xp
        arrays = objective.arrays
        self.w, self.g = arrays["weights"][: objective.trained], arrays["gradients"]
        self.origin, self.step = arrays["weights before the step"], arrays["step"]
        self.figure = arrays["dot product"]

    def iterate(self) -> Totals:
        """Returns the totals of the weights that it leaves."""
        xp, now = self.xp, self.now
        totals = self.objective.whole_set()
        if self.settings.weight_decay:  # which is added to the mean error, and α to the sum
            now.alpha = self.settings.weight_decay * totals.weight / 2
        decay = now.alpha / now.beta
        xp.copyto(self.origin, self.w)
        xp.multiply(self.origin, decay, out=self.step)
        xp.add(self.g, self.step, out=self.g)
        now.gradient = 2 * math.sqrt(self._square(self.g)) / totals.weight
        if not math.isfinite(totals.loss + now.gradient):
            raise Diverged("the loss is not finite")
        now.loss, now.moved = totals.mean_loss, False
        if now.loss <= self.settings.goal or now.gradient <= self.settings.min_gradient:
            return totals

        before = totals.loss + decay * self._size()
        self.objective.settled = False
        while now.damping <= MOST_DAMPING:
            trial, size = self._try(decay + now.damping / now.beta)
            if (after := trial.loss + decay * size) < before:  # never so for NaN
                self._accept(trial, size, gain=1 - after / before)
                return trial
            now.damping *= DAMPING_FACTOR
        xp.copyto(self.w, self.origin)
        return totals

    def _try(self, shift: float) -> tuple[Totals, float]:
        """Move the weights by the step for JᵀJ + shift I. Returns the totals there, and Σw²."""
        try:
            self.objective.run("solve", Batch(1, 1), shift=shift)
            self.xp.subtract(self.origin, self.step, out=self.step)
            self.xp.copyto(self.w, self.step)
            return self.objective.whole_set("trial"), self._size()
        except BaseException:  # go back to where the last epoch ended, so that it can be saved
            self.xp.copyto(self.w, self.origin)
            self.objective.settled = True
            raise

    def _accept(self, totals: Totals, size: float, gain: float) -> None:
        now = self.now
        now.loss, now.moved = totals.mean_loss, True
        now.damping = max(now.damping / DAMPING_FACTOR, LEAST_DAMPING)
        # F is flat near its minimum: it changes by about the square of what moves it.
        change = self._estimate(totals, size) ** 2 if self.settings.bayes else 0.0
        now.calm = now.calm + 1 if max(gain, change) < (self.settings.tolerance or 0) else 0

    def _estimate(self, totals: Totals, size: float) -> float:
        """The α and β that make the data likeliest. Returns the relative change in their ratio."""
        now, errors = self.now, totals.weight
        decay = now.alpha / now.beta
        self.objective.run("estimate", Batch(1, 1), shift=decay)
        effective = len(self.w) - decay * self._figure()
        if not (0 < effective < errors and size > 0 and totals.loss > 0):
            return 0.0  # the fit is exact, or as near as can be computed
        now.effective, now.beta = effective, (errors - effective) / (2 * totals.loss)
        now.alpha = min(effective / (2 * size), MOST_DECAY_GROWTH * decay * now.beta)
        return now.alpha / now.beta / decay - 1

    def _size(self) -> float:
        """Σw², where F has such a term."""
        if not self.now.alpha:
            return 0.0
        self.xp.copyto(self.step, self.w)
        return self._square(self.step)

    def _square(self, vector: Array) -> float:
        self.xp.matmul(vector[None], vector[:, None], out=self.figure[None])
        return self._figure()

    def _figure(self) -> float:
        return float(self.xp.to_host(self.figure)[0])


def _factor(xp: Backend, job: Job, a: Array, r: Array, spare: Array) -> None:
    cholesky.inverse_cholesky(xp, a, job.batch.values["shift"], r, spare)


def _solve_small(xp: Backend, job: Job, a: Array, b: Array, x: Array, spare: Array) -> None:
    cholesky.solve_small(a, job.batch.values["shift"], b, x, spare)
