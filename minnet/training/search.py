"""Training with folds: k nets, each of which never sees one fold of the samples.

Their loss on those folds chooses the weight decay and the net, their predictions there give honest
scores and the width of intervals, and their mean is the model. Each fit is an ordinary run.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from minnet.backend import Array, get_backend
from minnet.errors import DataError
from minnet.losses.totals import Totals
from minnet.model.explaining import Errors, gives_intervals, is_table, log_losses, read_rows
from minnet.model.metrics import scores_for
from minnet.model.model import Model
from minnet.model.model_file import FOLDS_FOLDER, MODEL_FILE
from minnet.nets import Network
from minnet.notices import announce, quietly
from minnet.optim import SCG, Optimizer
from minnet.planning import Plan
from minnet.planning.fitting import make_plan
from minnet.training.automatic import tunes_decay
from minnet.training.candidates import mean_network, mean_weights
from minnet.training.checkpoint import Checkpoint
from minnet.training.folds import Fit, FoldTraining, Key
from minnet.training.hints import cure_for_divergence
from minnet.training.loop import training_steps
from minnet.training.peers import Peers
from minnet.training.run import Memory, Run
from minnet.training.scores import Folds, Scores, Trial, held_out_scores, scoring_resources
from minnet.training.steps import to_the_end

# A prior multiplies half the sum of squared weights, which is added to the summed loss.
PRIORS = (30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-5)
STRONGER_PRIORS = (100, 300, 1000, 10_000)  # where the first is best, as for many noisy columns
UNSETTLED_PRIOR = 1  # under a stronger one, a fit has come to rest within its epochs
WEAK_PRIOR, FRESH_PRIOR = 0.01, 1e-4
LONGER = (3, 6, 12, 24)  # times the epochs, for which the best nets train on while that pays
LEVEL, CLEAR, FAR, WORTH_MORE = 1.002, 1.01, 1.05, 1.1  # ratios of two losses
NEAR_ENOUGH = 0.01  # to a minimum, in the weights: that is at most the gradient over the decay
WAKING = 0.3  # times new random weights, added to wake the units that a stronger decay switched off
BIAS_SPREAD = 0.5  # of the first biases, so that the units do not all bend at one point
NOISELESS = 1e-5  # a loss


@dataclass(frozen=True)
class Outcome:
    """One net at one weight decay, over all the folds; or the mean of two such `members`."""

    number: int  # of the net
    prior: float
    trial: Trial
    runs: list[Run]
    members: tuple["Outcome", ...] = ()


class Search:
    """Follows the plan of a `FoldTraining`."""

    def __init__(self, plan: Plan) -> None:
        assert isinstance(plan.request, FoldTraining)
        self.plan, self.request, self.began = plan, plan.request, perf_counter()
        self.trials: list[Trial] = []
        self.plans: dict[Key, Plan] = {}
        self.linear: dict[str, Any] | None = None  # the linear model's scores
        self.peak = self.epochs = 0
        self.folder: Path | None = None  # for the fits' checkpoints

    def run(self) -> Run:
        request, folder = self.request, self.request.resources.checkpoint
        checkpoint = None if folder is None else Checkpoint(folder, request)
        with checkpoint.for_folds() if checkpoint else nullcontext() as self.folder:
            run = self._result(self._best())
            if checkpoint:
                run.model.save(checkpoint.folder / FOLDS_FOLDER / MODEL_FILE)
        return run

    def _best(self) -> Outcome:
        """Try each net. The best trains on, and is then averaged with another if that helps."""
        request, found = self.request, []
        for number, net in enumerate(request.nets):
            outcome = self._along_the_path(number)
            if number == 0 and len(request.nets) > 1 and outcome.trial.loss < math.inf:
                self.linear = self._scores(outcome)[0]
            if net.eligible and outcome.trial.loss < math.inf:
                found.append(outcome)
            if request.recipe.net_shape == "any":
                announce(f"Tried {outcome.trial}.")
        if not found:
            cure = cure_for_divergence(request)
            raise DataError("training diverged on a fold. Try " + cure + ".")
        best = alone = self._trained_on(min(found, key=lambda outcome: outcome.trial.loss))
        for other in found if alone.trial.loss > NOISELESS else ():
            if tuple(sorted((alone.number, other.number))) in request.pairs:
                pair = self._paired(alone, other)
                best = pair if pair.trial.loss * LEVEL < best.trial.loss else best
        return best

    def _trained_on(self, best: Outcome) -> Outcome:
        """For ever more epochs, while that pays."""
        request = self.request
        for times in LONGER if self._trains_on and best.prior <= UNSETTLED_PRIOR else ():
            before = best.trial.loss
            longer = self._try(best.number, best.prior, best, times * request.recipe.epochs)
            best = longer if longer.trial.loss < before else best
            if not best.trial.loss * WORTH_MORE < before:
                break
        return best

    @property
    def _trains_on(self) -> bool:
        return "epochs" in self.request.chosen and tunes_decay(self.request.recipe.optimizer)

    def _along_the_path(self, number: int) -> Outcome:
        """Weaken the decay, each time from the last weights, until the nets clearly overfit."""
        net = self.request.nets[number]
        if not tunes_decay(net.optimizer):
            return self._try(number, 0, None)
        best = last = self._try(number, PRIORS[0], None)
        strikes, linear = 0, len(net.network.net) == 1
        for prior in PRIORS[1:]:
            last = self._try(number, prior, last)
            ratio = last.trial.loss / max(best.trial.loss, 1e-300)
            best = last if ratio < 1 else best
            # A strong decay can hold a net on a plateau, which a weaker one lets it leave.
            in_vain = ratio > (CLEAR if prior > WEAK_PRIOR else 1 / CLEAR)
            strikes = strikes + 1 if in_vain else 0
            if strikes == 2 or ratio > FAR or (linear and ratio > 1 / LEVEL):
                break
        for prior in STRONGER_PRIORS if best.prior == PRIORS[0] else ():
            stronger = self._try(number, prior, best)
            if stronger.trial.loss >= best.trial.loss:
                break
            best = stronger
        if not linear and self._may_be_stuck(best, last):
            fresh = self._try(number, FRESH_PRIOR, None, net.optimizer.default_epochs)
            best = fresh if fresh.trial.loss < best.trial.loss else best
        return best

    def _may_be_stuck(self, best: Outcome, last: Outcome) -> bool:
        """It never overfit, is little better than linear, and no other net will make up for it."""
        level = last.prior < UNSETTLED_PRIOR and last.trial.loss <= FAR * best.trial.loss
        nearly_linear = self.linear is not None and best.trial.loss > self.linear["loss"] / 2
        alone = self.request.recipe.net_shape != "any"
        return level and nearly_linear and alone and self._trains_on

    def _try(
        self, number: int, prior: float, last: Outcome | None, epochs: int | None = None
    ) -> Outcome:
        request, runs = self.request, []
        for fold in range(len(request.parts)):
            start = last.runs[fold].model if last else None
            runs.append(self._fit(number, fold, prior, start, epochs))
        return Outcome(number, prior, self._trial(number, runs, runs[0].optimizer), runs)

    def _paired(self, first: Outcome, second: Outcome) -> Outcome:
        """Nets of different shapes make different errors, so their mean is often better."""
        runs, resources = [], scoring_resources(self.plan)
        for number, (_, fold) in enumerate(self.request.parts):
            model = self._mean((first, second), [number])
            held_out = {"test": model.evaluate(fold.dataset, **resources)}
            run = replace(first.runs[number], model=model, plan=self.plan, _held_out=held_out)
            runs.append(run)
        trial = self._trial(first.number, runs, first.trial.optimizer, partner=second.trial.net)
        return Outcome(first.number, first.prior, trial, runs, (first, second))

    def _mean(self, members: Sequence[Outcome], folds: Sequence[int]) -> Model:
        """One model that gives the mean of the members' nets for these folds."""
        request, xp = self.request, get_backend("numpy")
        nets = [request.nets[member.number] for member in members]
        states = [[member.runs[fold].model.state_dict() for fold in folds] for member in members]
        model = Model(mean_network(nets, len(folds)), request.schema, xp, request.recipe.loss)
        model.network.load_state_dict(model.vector, mean_weights(nets, states))
        return model if request.resources.backend is xp else model.on(request.resources.backend)

    def _trial(
        self, number: int, runs: list[Run], optimizer: Optimizer, partner: str | None = None
    ) -> Trial:
        """Record these runs' loss on their folds."""
        request = self.request
        sizes = [len(fold) for _, fold in request.parts]
        losses = [(run._held_out or {}).get("test", {}).get("loss", math.inf) for run in runs]
        loss = float(np.average(losses, weights=sizes))
        if request.class_weights is not None and is_table(request.schema) and loss < math.inf:
            labels = read_rows(request.in_folds, np.arange(sum(sizes)))[1]
            weights = np.where(labels >= 0, request.class_weights[labels], 0)
            loss = float(np.average(log_losses(self._predictions(runs), labels), weights=weights))
        name, loss = request.nets[number].name, math.inf if math.isnan(loss) else loss
        self.trials.append(Trial(name, optimizer, loss, partner))
        return self.trials[-1]

    def _fit(
        self, number: int, fold: int | None, prior: float, last: Model | None, epochs: int | None
    ) -> Run:
        """One ordinary run, with a checkpoint of its own. Given `epochs`, it goes on unshaken."""
        fit = self.request.fits[number, fold]
        if (number, fold) not in self.plans:
            self.plans[number, fold] = make_plan(
                fit.with_resources(budget=self.plan.peak), to_run=True
            )
        plan, optimizer, schema = self.plans[number, fold], fit.recipe.optimizer, fit.schema
        if prior:
            # A loss is a mean, over samples or over values; and squared error has no half in it.
            decay = prior / len(fit.source) * (1 if schema.classes else 2 / schema.outputs)
            settings = {"weight_decay": decay, "min_gradient": NEAR_ENOUGH * decay}
            if isinstance(optimizer, SCG):
                settings["undecayed"] = _last_biases(fit.network)
            optimizer = replace(optimizer, **settings)
        name = f"{len(self.trials) + 1}-{'all' if fold is None else fold + 1}"
        folder = self.folder / name if self.folder else None
        fit = replace(
            fit,
            recipe=replace(fit.recipe, optimizer=optimizer, epochs=epochs or fit.recipe.epochs),
            resources=replace(plan.request.resources, checkpoint=folder),
            start=last if last and epochs else self._start(number, fit, last),
        )
        with quietly():
            run = to_the_end(training_steps(Plan(fit, plan.layout, plan.budget), Peers(), False))
        self.peak, self.epochs = max(self.peak, run.memory.peak), self.epochs + len(run.usage)
        return run

    def _start(self, number: int, fit: Fit, last: Model | None) -> Model | None:
        """The last weights, shaken; or the user's model; or new ones. None leaves it to the run."""
        net, network, xp = self.request.nets[number], fit.network, get_backend("numpy")
        if last is None and fit.start and network is self.request.network:
            return fit.start
        if not (tunes_decay(net.optimizer) or net.fixed):
            return None
        random = np.random.default_rng([fit.recipe.seed, len(self.trials)])
        model = Model(network, fit.schema, xp, fit.recipe.loss)
        network.initialise(xp, model.vector, int(random.integers(2**31)))
        first = next(site for site in network.sites if site.slots and not site.frozen)
        if "bias" in first.slots:
            biases = first.slots["bias"].of(model.vector)
            biases[...] = random.normal(0, BIAS_SPREAD, biases.shape)
        network.load_state_dict(model.vector, net.fixed)
        if last:
            shake = WAKING * model.vector[: network.trained]
            model.vector[:] = last.host_vector()
            model.vector[: network.trained] += shake
        return model

    def _predictions(self, runs: list[Run]) -> Array:
        """For a table's rows in order: probabilities, or values in the user's units."""
        found = []
        for run, (_, fold) in zip(runs, self.request.parts, strict=True):
            predict = run.model.predict if gives_intervals(run.model) else run.model.predict_proba
            results = predict(fold.dataset, **scoring_resources(run.plan))
            found.append(results.reshape(len(fold), -1))
        return np.concatenate(found)[np.argsort(np.concatenate(self.request.rows))]

    def _scores(self, outcome: Outcome) -> tuple[dict[str, Any], Array | None]:
        """Over all the folds together: what `evaluate` gives, and the errors for intervals."""
        request, totals = self.request, Totals()
        scores = scores_for(request.schema, request.recipe.loss)
        samples = sum(len(fold) for _, fold in request.parts)
        errors = [Errors(request.schema, samples)] * gives_intervals(outcome.runs[0].model)
        for run, (_, fold) in zip(outcome.runs, request.parts, strict=True):
            resources = scoring_resources(run.plan)
            totals = totals.plus(run.model._tally(fold.dataset, [scores, *errors], resources))
        found = {"loss": totals.mean_loss, **scores.result()}
        return found, errors[0].result() if errors else None

    def _result(self, best: Outcome) -> Run:
        request, net, run = self.request, self.request.nets[best.number], best.runs[0]
        # Where there is no noise to average out, every sample is better spent on one net.
        exact = best.trial.loss < NOISELESS and request.may_start_over(net) and not best.members
        averaged = request.averages(net) and not exact
        if averaged:
            model = self._mean(best.members or [best], range(len(best.runs)))
            scores: Scores | None = held_out_scores(model, self.plan)
        else:
            last = run.model if best.prior else None
            epochs = LONGER[0] * request.recipe.epochs if last else net.optimizer.default_epochs
            longer = epochs if self._trains_on else None
            run = self._fit(best.number, None, best.prior, last, longer)
            model, scores = run.model, run._held_out
        out_of_fold, model.held_out_errors = self._scores(best)
        data = request.in_folds.dataset
        folds = Folds(
            count=len(best.runs),
            data=data,
            predictions=self._predictions(best.runs) if is_table(data) else None,
            trials=self.trials,
            chosen=best.trial,
            averaged=averaged,
            linear=self.linear,
            epochs_run=self.epochs,
            seconds=perf_counter() - self.began,
        )
        scores = None if scores is None else scores | {"folds": out_of_fold}
        memory = Memory(self.peak)
        return replace(
            run, model=model, plan=self.plan, memory=memory, folds=folds, _held_out=scores
        )


def _last_biases(network: Network) -> int:
    """How many end the trained weights. Decay would pull them towards equally common classes."""
    biases = network.sites[-1].slots.get("bias")
    return biases.size if biases and biases.start + biases.size == network.trained else 0
