"""The training loop: epochs, validation, early stopping and callbacks."""

import math
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from minnet.advice import phrase
from minnet.backend import Array, Backend, system
from minnet.engine import Batch, Times
from minnet.errors import DataError
from minnet.kernels.totals import COUNTS, Totals, finish, overlap_scores
from minnet.model.model import Model
from minnet.notices import announce, counted, warn
from minnet.optim import Diverged
from minnet.options import Recipe
from minnet.planning.plans import Plan
from minnet.runtime.session import Session, open_session
from minnet.training.balance import tell_of_missed_classes, tell_of_rare_class
from minnet.training.callbacks import call_back
from minnet.training.hints import cure_for_divergence
from minnet.training.keeper import Keeper, keeping
from minnet.training.objective import NO_WEIGHT, TrainingLoss
from minnet.training.peers import Peers
from minnet.training.request import training_of
from minnet.training.run import Epoch, Memory, Run, Usage
from minnet.training.scores import held_out_scores, missed_classes, never_predicted
from minnet.training.signals import Terminated

STARVED = 0.3  # of an epoch spent on data, past which the user is told
# Asking the system for the resident bytes would slow an epoch of fewer seconds, so few of them ask.
BRIEF, READ_EVERY = 0.02, 10


def run_training(plan: Plan, peers: Peers) -> Run:
    """Follow a plan for training, from its checkpoint if it has one."""
    request = training_of(plan)
    xp = request.resources.backend
    start, network = request.start, request.network
    model = start.arranged(network, xp) if start else Model(network, request.schema, xp)
    model.schema, model.loss = request.schema, request.recipe.loss
    if network.frozen_layers and not start and peers.rank == 0:
        warn(
            "The frozen layers will keep their random first weights. To begin with trained ones, "
            + phrase("train a model from minnet.build(net, data, weights=...).", "give --weights.")
        )
    try:
        if not start:
            network.initialise(xp, model.vector, request.recipe.seed)
            _spread_biases(model, request.recipe)
        with (
            open_session(plan.layout, model.slab) as session,
            keeping(plan, session, peers) as keeper,
        ):
            run = Trainer(plan, model, session, peers, keeper).run()
        if not run.stop_reason.startswith("diverged"):
            run._held_out = held_out_scores(model, plan)
            if 0 < (run.best_epoch or run.epochs) <= run.epochs - len(run.usage):
                run._missed = missed_classes(model, plan)
        return run
    except BaseException as error:
        on_error = getattr(getattr(error, "run", None), "model", None) is model
        if not (on_error or plan.request.resources.callbacks):  # which may have kept the model
            model.slab.release()  # the traceback would otherwise keep the weights
        if isinstance(error, Terminated):
            error.end_process()
        raise


def _spread_biases(model: Model, recipe: Recipe) -> None:
    """Draw the first layer's biases at random, if the optimizer asks for that."""
    if spread := recipe.optimizer.bias_spread:
        biases = model.network.slots[1].of(model.vector)
        drawn = np.random.default_rng(recipe.seed).normal(0, spread, biases.shape)
        model.backend.upload(drawn.astype(biases.dtype), biases)


class Trainer:
    """Runs the epochs of one plan, and scores the model after each.

    `at` is how far training has come, `keeper` saves that in the checkpoint, and `peers` are the
    processes that train together: usually this one alone.
    """

    def __init__(
        self,
        plan: Plan,
        model: Model,
        session: Session,
        peers: Peers,
        keeper: Keeper,
    ) -> None:
        self.request, self.plan, self.model = training_of(plan), plan, model
        self.session, self.peers, self.xp = session, peers, session.xp
        self.recipe, self.resources = self.request.recipe, self.request.resources
        self.keeper, self.at = keeper, keeper.at
        self.objective = TrainingLoss(self.request, session, peers, self.at)
        self.usage: list[Usage] = []
        self.told_of_data = False
        self.counts: Array = None  # of each class's guesses, by the weights that will be returned
        if peers.size > 1:
            for executor in session.executors.values():
                executor.all_reduce = partial(peers.all_reduce, exchange=session.arrays["exchange"])

    def run(self) -> Run:
        at = self.at
        self.keeper.announce_start(finished=bool(self._stop_reason()))
        steps, show = self.objective.steps_per_epoch, self.resources.progress
        done = at.epoch * steps + at.batch
        try:
            with self.peers.progress_bar(self.recipe.epochs * steps, "step", show, done) as bar:
                while not (reason := self._stop_reason() or self._epoch(bar)):
                    pass
        except Diverged as error:
            reason = f"diverged in epoch {at.epoch + 1}: {error}"
            if self.peers.rank == 0:
                which = "last finite" if self._best_epoch is None else "best epoch's"
                kept = f"Training {reason}. The {which} weights are kept."
                warn(f"{kept} Try " + cure_for_divergence(self.request) + ".")
        except BaseException as error:
            if self.objective.settled:
                self._rescue(error)
            raise
        diverged = reason.startswith("diverged")
        if at.epoch or not diverged:  # a retry can then use the same folder
            self.keeper.finish()
        self._take_best()
        if not diverged:
            self._tell_of_missed_classes()
            self._warn_of_no_result()
        return self._result(reason)

    @property
    def _best_epoch(self) -> int | None:
        return self.at.best_epoch if self.request.keeps_best else None

    def _take_best(self) -> None:
        if self._best_epoch is not None:
            self.xp.copyto(self.model.vector, self.session.arrays["best weights"])

    def _tell_of_missed_classes(self) -> None:
        if self.counts is None and self.at.epoch and "val_accuracy" in self.request.score_names:
            self.counts = self._validate()[COUNTS]  # the model's epoch came before the checkpoint
        if self.counts is not None and self.peers.rank == 0:
            tell_of_missed_classes(self.request, self.counts)

    def _warn_of_no_result(self) -> None:
        """What no check before an update can find."""
        at = self.at
        if self.peers.rank or not at.epoch:
            return
        held_out = at.history.get("val_loss")
        if not at.updates:
            warn(f"The model is untrained: {NO_WEIGHT}, so no step was taken.")
        elif held_out and not math.isfinite(held_out[(self._best_epoch or at.epoch) - 1]):
            warn(
                "The model's validation loss is not finite. Look for huge values in that data, "
                "or try " + cure_for_divergence(self.request) + "."
            )

    def _result(self, reason: str) -> Run:
        at = self.at
        memory, rank = Memory(self.session.arena.peak), self.peers.rank
        run = Run(
            self.model, at.history, reason, self.plan, memory, self.usage, self._best_epoch, rank
        )
        if self.counts is not None:
            run._missed = never_predicted(overlap_scores(self.counts))
        return run

    def _rescue(self, error: BaseException) -> None:
        """Keep the finished epochs: in the checkpoint, or else on an unreadable file's error."""
        self.keeper.rescue()
        unsaved = self.resources.checkpoint is None and self.peers.size == 1
        if unsaved and self.at.epoch and isinstance(error, DataError):
            self._take_best()
            vars(error)["run"] = self._result(f"failed after {self.at}: {error}")
            error.add_note(
                f"The work of {counted(self.at.epoch, 'finished epoch')} is not lost: this "
                "exception's `run` holds the model. At a prompt, that is sys.last_value.run.model."
            )

    def _stop_reason(self) -> str | None:
        at, recipe = self.at, self.recipe
        if at.batch:
            return None  # an epoch is under way
        if recipe.patience and at.stale >= recipe.patience:
            score = self._watched.replace("val_loss", "validation loss")
            if at.best_epoch is None:
                return f"the {score} has been a finite number in no epoch (patience)"
            return f"the {score} has not improved since epoch {at.best_epoch} (patience)"
        if reason := recipe.optimizer.stop_reason(at):
            return reason
        done = "its 1 epoch" if recipe.epochs == 1 else f"all {recipe.epochs} epochs"
        return f"finished {done}" if at.epoch >= recipe.epochs else None

    def _epoch(self, bar: Any) -> str | None:
        """Returns a callback's reason to stop, if there is one."""
        at, meter = self.at, _Meter(self.xp, self.session.times)
        self.objective.counts, from_its_start = None, not at.batch
        steps = self.recipe.optimizer.epoch(self.objective)
        try:
            for _ in steps:
                bar.update(1)
                self.keeper.after_step()
        finally:
            steps.close()  # its readers must end before the arena does
        if not from_its_start:  # a class may be missing from the rest of a resumed epoch alone
            self.objective.counts = None
        scores, counts = self._scores()
        self.objective.settled = False
        for name, value in scores.items():
            at.history[name].append(value)
        at.epoch, at.batch, at.totals = at.epoch + 1, 0, Totals()
        if (self.request.keeps_best or self.recipe.patience) and (
            self.recipe.optimizer.moved(at) or at.best_epoch is None
        ):
            self._track_best(scores)
        self.objective.settled = True
        if self._best_epoch in (None, at.epoch):
            self.counts = counts
        if at.epoch == 1 and self.peers.rank == 0:
            tell_of_rare_class(self.request, counts)
        self._record(meter.read(self.usage))
        text = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        bar.set_postfix_str(f"epoch {at.epoch}, {text}", refresh=False)
        reason = self.peers.agree(self._call_back(scores) if self.peers.rank == 0 else None)
        if self.resources.callbacks:  # which may have edited the weights
            self.peers.broadcast(self.model.vector)
        self.keeper.after_epoch()
        return reason

    def _scores(self) -> tuple[dict[str, float], Array | None]:
        """The epoch's entries in the history, and the guesses of each class if they are counted."""
        scores, counts = _means(self.at.totals), self.objective.counts
        if self.request.validation:
            sums = self._validate()
            held_out, counts = _means(finish(sums)), sums.get(COUNTS)
            if "val_mean_iou" in self.at.history:
                held_out["mean_iou"] = overlap_scores(counts)["mean_iou"]
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return {name: scores[name] for name in self.request.score_names}, counts

    def _validate(self) -> dict[str, Array]:
        source = self.request.validation
        assert source
        own = self.peers.share(len(source))
        with self.session.feed(source, own) as feed:
            self.session.run("validation", Batch(len(own), len(source), own.start), feed=feed)
        return self.session.sums()

    @property
    def _watched(self) -> str:
        if self.request.keeps_best:
            return self.recipe.monitor
        return "val_loss" if self.request.validation else "loss"

    def _track_best(self, scores: dict[str, float]) -> None:
        at, name = self.at, self._watched
        loss = scores[name] if name.endswith("loss") else -scores[name]  # the others should rise
        if loss < at.best_loss:
            at.best_loss, at.best_epoch, at.stale = loss, at.epoch, 0
            if self.request.keeps_best:
                self.xp.copyto(self.session.arrays["best weights"], self.model.vector)
        else:
            at.stale += 1

    def _record(self, usage: Usage) -> None:
        self.usage.append(usage)
        share = usage.times.data / usage.seconds
        if share > STARVED and usage.seconds > 1 and not self.told_of_data and not self.peers.rank:
            self.told_of_data = True
            announce(
                f"Data loading is the bottleneck: {share:.0%} of epoch {self.at.epoch} went to "
                f"waiting for samples. {self._cure_for_waiting()}."
            )

    def _cure_for_waiting(self) -> str:
        if not self.request.source.slow:  # nothing is decoded, so nothing is read ahead
            return "The net is so small that copying rows rivals it; arrays in memory are quickest"
        if not self.resources.prefetch:
            return "Leave prefetch on"
        if not self.plan.prefetch:
            return "A larger budget would leave room to read ahead"
        return "Smaller files or a faster disk would help"

    def _call_back(self, scores: dict[str, float]) -> str | None:
        epoch = Epoch(self.at.epoch, scores, self.at.history, self.model)
        return call_back(self.resources.callbacks, epoch)


def _means(totals: Totals) -> dict[str, float]:
    return {
        "loss": totals.loss / totals.weight if totals.weight else math.nan,
        "accuracy": totals.right / totals.labelled if totals.labelled else math.nan,
    }


class _Meter:
    def __init__(self, xp: Backend, times: Times) -> None:
        self.xp, self.times, self.before = xp, times, vars(times).copy()
        self.started, self.cpu = perf_counter(), system.cpu_seconds()

    def read(self, earlier: list[Usage]) -> Usage:
        seconds = max(perf_counter() - self.started, 1e-9)
        spent = {name: now - self.before[name] for name, now in vars(self.times).items()}
        cpu = (system.cpu_seconds() - self.cpu) / seconds
        skip = seconds < BRIEF and len(earlier) % READ_EVERY
        resident = earlier[-1].resident if skip else system.resident_bytes()
        return Usage(seconds, Times(**spent), resident, cpu, self.xp.readings())
