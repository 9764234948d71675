"""The training loop: epochs, validation, the best epoch, early stopping and callbacks."""

import math
from collections.abc import Generator
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import numpy as np

from minnet.advice import phrase
from minnet.backend import Array
from minnet.engine import Batch
from minnet.errors import DataError
from minnet.losses.totals import COUNTS, Totals, overlap_scores
from minnet.model.model import Model
from minnet.notices import counted, warn
from minnet.optim import Diverged
from minnet.planning import Plan
from minnet.runtime.progress import progress_bar
from minnet.runtime.session import Session, open_session
from minnet.training.balance import tell_of_missed_classes, tell_of_rare_class
from minnet.training.hints import cure_for_divergence
from minnet.training.keeper import Keeper, keeping
from minnet.training.objective import NO_WEIGHT, TrainingLoss
from minnet.training.peers import Peers
from minnet.training.request import BEST, Training, training_of
from minnet.training.run import Epoch, Memory, Run
from minnet.training.scores import held_out_scores, never_predicted
from minnet.training.signals import Terminated
from minnet.training.steps import Update, Updates, call_back, offer
from minnet.training.usage import Meter
from minnet.training.vectors import Vector


def training_steps(plan: Plan, peers: Peers, watched: bool) -> Updates:
    """Follow a plan, from its checkpoint if it has one. If `watched`, yield each update."""
    request = training_of(plan)
    start, network, xp = request.start, request.network, request.resources.backend
    model = start.arranged(network, xp) if start else Model(network, request.schema, xp)
    model.schema, model.loss, peers.xp = request.schema, request.recipe.loss, xp
    try:
        if not start:
            _draw_weights(model, request, peers)
        with (
            open_session(plan.layout, model.slab) as session,
            keeping(plan, session, peers) as keeper,
        ):
            run = yield from Trainer(plan, model, session, peers, keeper, watched).run()
        if not run.stop_reason.startswith("diverged"):
            run._held_out = held_out_scores(model, plan)
        return run
    except BaseException as error:
        on_error = getattr(getattr(error, "run", None), "model", None) is model
        if not (on_error or watched or request.resources.callbacks):  # then the user may have it
            model.slab.release()  # the traceback would otherwise keep the weights
        if isinstance(error, Terminated):
            error.end_process()
        raise


def _draw_weights(model: Model, request: Training, peers: Peers) -> None:
    network, recipe = request.network, request.recipe
    if network.frozen_layers and peers.rank == 0:
        warn(
            "The frozen layers will keep their random first weights. To begin with trained ones, "
            + phrase("train a model from minnet.build(net, data, weights=...).", "give --weights.")
        )
    network.initialise(model.backend, model.vector, recipe.seed)
    if spread := recipe.optimizer.bias_spread:  # of the first layer's biases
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
        watched: bool,
    ) -> None:
        self.request, self.plan, self.model = training_of(plan), plan, model
        self.session, self.peers, self.watched = session, peers, watched
        self.recipe, self.resources = self.request.recipe, self.request.resources
        self.keeper, self.at = keeper, keeper.at
        self.objective = TrainingLoss(self.request, session, peers, self.at)
        self.objective.runs_ahead = not session.xp.host_arrays and peers.size == 1
        self.meter = Meter(plan, session, peers)
        self.best_weights = Vector(session, BEST)
        self.counts: Array = None  # of each class's guesses, by the weights that will be returned
        if peers.size > 1:
            session.all_reduce = partial(peers.all_reduce, exchange=session.arrays["exchange"])

    def run(self) -> Updates:
        at, reason = self.at, self._stop_reason()
        self.keeper.announce_start(finished=bool(reason))
        self.meter.tell_of_uncaptured()
        steps = self.objective.steps_per_epoch
        show = self.resources.progress if self.peers.rank == 0 else False
        done = at.epoch * steps + at.batch
        try:
            with progress_bar(self.recipe.epochs * steps, "step", show, done) as bar:
                while not reason:
                    yield from self._steps(bar)
                    reason = self._end_epoch(bar) or self._stop_reason()
        except Diverged as error:
            return self._after_divergence(f"diverged in epoch {at.epoch + 1}: {error}")
        except GeneratorExit:  # the user has left the loop
            self.keeper.finish()
            raise
        except BaseException as error:
            if self.objective.settled:
                self._rescue(error)
            raise
        self.keeper.finish()
        self._take_best()
        self._tell_of_faults()
        return self._result(reason)

    def _steps(self, bar: Any) -> Generator[Update, None, None]:
        """The rest of the epoch."""
        at, objective, resumed = self.at, self.objective, bool(self.at.batch)
        objective.counts = None
        self.meter.start()
        # Setting the thread up once is quicker, but the user's code must not run under that.
        settings = nullcontext() if self.watched else self.session.xp.in_thread()
        steps = objective.epoch(partial(self._after_step, bar))
        with settings, closing(steps):  # its readers end before the arena does
            for number, loss in steps:
                if self.watched:
                    update = Update(number, at.epoch + 1, self.model, loss, objective.gradients)
                    yield from offer(update)
        if resumed:  # a class may be missing from the rest of an epoch alone
            objective.counts = None

    def _after_step(self, bar: Any) -> None:
        bar.update(1)
        self.keeper.after_step()

    def _end_epoch(self, bar: Any) -> str | None:
        """Score the model and call back. Returns a callback's reason to stop, if there is one."""
        at, (scores, counts) = self.at, self._scores()
        self.objective.settled = False
        for name, value in scores.items():
            at.history[name].append(value)
        at.epoch, at.batch, at.totals = at.epoch + 1, 0, Totals()
        if self.recipe.optimizer.moved(at) or at.best_epoch is None:
            self._track_best(scores[self._monitored])
        self.objective.settled = True
        if self._best_epoch in (None, at.epoch):
            self.counts = counts
        if at.epoch == 1 and self.peers.rank == 0:
            tell_of_rare_class(self.request, counts)
        self.meter.stop(at.epoch)
        text = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        bar.set_postfix_str(f"epoch {at.epoch}, {text}", refresh=False)
        callbacks = self.resources.callbacks if self.peers.rank == 0 else ()
        epoch = Epoch(at.epoch, scores, at.history, self.model)
        reason = self.peers.agree(call_back(callbacks, epoch))
        if self.resources.callbacks:  # which may have edited the weights
            self.peers.broadcast(self.model.vector)
        self.keeper.after_epoch()
        return reason

    def _scores(self) -> tuple[dict[str, float], Array | None]:
        """The epoch's entries in the history, and the guesses of each class if they are counted."""
        scores, counts = _means(self.at.totals), self.objective.counts
        if self.request.validation:
            sums = self._validate()
            held_out, counts = _means(self.recipe.loss.totals(sums)), sums.get(COUNTS)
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

    # The best epoch, and when to stop

    @property
    def _monitored(self) -> str:
        """The score that picks the best epoch. Patience needs one even if the last is returned."""
        if self.request.keeps_best:
            return self.recipe.monitor
        return "val_loss" if self.request.validation else "loss"

    @property
    def _best_epoch(self) -> int | None:
        """The one whose weights will be returned, unless those are the last."""
        return self.at.best_epoch if self.request.keeps_best else None

    def _track_best(self, score: float) -> None:
        at = self.at
        loss = score if self._monitored.endswith("loss") else -score  # the others should rise
        at.stale = 0 if loss < at.best_loss else at.stale + 1
        # A score such as accuracy can reach its top long before the net has finished learning.
        losses = at.history["val_loss" if self._monitored.startswith("val_") else "loss"]
        wins_tie = loss == at.best_loss and at.best_epoch and losses[-1] < losses[at.best_epoch - 1]
        if loss < at.best_loss or wins_tie:
            at.best_loss, at.best_epoch = loss, at.epoch
            if self.request.keeps_best:
                self.best_weights.write(0, self.model.vector)

    def _take_best(self) -> None:
        if self._best_epoch is not None:
            self.best_weights.read(0, self.model.vector)

    def _stop_reason(self) -> str | None:
        at, recipe = self.at, self.recipe
        if at.batch:
            return None  # an epoch is under way
        if recipe.patience and at.stale >= recipe.patience:
            score = self._monitored.replace("val_loss", "validation loss")
            if at.best_epoch is None:
                return f"the {score} has been a finite number in no epoch (patience)"
            return f"the {score} has not improved since epoch {at.best_epoch} (patience)"
        if reason := recipe.optimizer.stop_reason(at):
            return reason
        done = "its 1 epoch" if recipe.epochs == 1 else f"all {recipe.epochs} epochs"
        return f"finished {done}" if at.epoch >= recipe.epochs else None

    # The ways in which a run ends

    def _result(self, reason: str) -> Run:
        history, memory = self.at.history, Memory(self.session.arena.peak)
        run = Run(self.model, history, reason, self.plan, memory, self.meter.usage)
        run.best_epoch, run.rank = self._best_epoch, self.peers.rank
        if self.counts is not None:
            run._missed = never_predicted(overlap_scores(self.counts))
        return run

    def _tell_of_faults(self) -> None:
        """What no check before an update can find."""
        at, losses = self.at, self.at.history.get("val_loss")
        if self.counts is None and at.epoch and "val_accuracy" in self.request.score_names:
            self.counts = self._validate().get(COUNTS)  # its epoch came before the checkpoint
        if self.peers.rank or not at.epoch:
            return
        if self.counts is not None:
            tell_of_missed_classes(self.request, self.counts)
        if not at.updates:
            warn(f"The model is untrained: {NO_WEIGHT}, so no step was taken.")
        elif losses and not math.isfinite(losses[(self._best_epoch or at.epoch) - 1]):
            warn(
                "The model's validation loss is not finite. Look for huge values in that data, "
                "or try " + cure_for_divergence(self.request) + "."
            )

    def _after_divergence(self, reason: str) -> Run:
        if self.peers.rank == 0:
            which = "last finite" if self._best_epoch is None else "best epoch's"
            kept = f"Training {reason}. The {which} weights are kept."
            warn(f"{kept} Try " + cure_for_divergence(self.request) + ".")
        if self.at.epoch:  # otherwise a retry can use the same folder
            self.keeper.finish()
        self._take_best()
        return self._result(reason)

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


def _means(totals: Totals) -> dict[str, float]:
    return {
        "loss": totals.mean_loss,
        "accuracy": totals.right / totals.labelled if totals.labelled else math.nan,
    }
