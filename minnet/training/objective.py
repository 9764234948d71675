"""The loss over the training data, and the steps that lower it: by batches, or all at once."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.engine import Batch
from minnet.errors import DataError
from minnet.losses.totals import COUNTS, SUMS, Totals
from minnet.nets.draws import KEYS
from minnet.optim import Descent, Diverged, Position, WholeSet
from minnet.runtime.feed import Feed
from minnet.runtime.session import Session
from minnet.shapes import ceil_div
from minnet.training.peers import Peers
from minnet.training.request import Training
from minnet.training.updating import Controls, gradient_limit
from minnet.training.vectors import Vector

MOMENTUM = 0.1  # of batch norm's running statistics
HORIZON = 10  # steps that such an average looks back
NO_WEIGHT = "no training sample has a label with any class weight"

Steps = Generator[tuple[int, Callable[[], float]], None, None]  # each one's number, and its loss
Results = Callable[[], dict[str, Array]]  # waits for an update, and gives its controls and sums


def start_position(request: Training) -> Position:
    """That of a run which has not begun."""
    return Position(history={name: [] for name in request.score_names})


class TrainingLoss:
    """Runs the programs of a session. For SCG and LM it is the `Objective` of optim/base.py."""

    def __init__(self, request: Training, session: Session, peers: Peers, at: Position) -> None:
        self.request, self.session, self.peers, self.at = request, session, peers, at
        self.xp, self.trained, self.recipe = session.xp, request.network.trained, request.recipe
        self.arrays: Mapping[str, Array] = session.arrays
        self.settled = True  # the position and the arena agree, so the run could be saved
        self.samples, self.size = len(request.source), request.batch
        self.steps_per_epoch = ceil_div(self.samples, self.size)
        self.order = np.empty(self.samples, np.intp) if request.lists_order else None
        self.own, self.own_weights = peers.share(self.samples), peers.share(self.trained)
        self.counts: Array = None  # of each class's guesses in this epoch, if they are counted
        self.results: Results  # of the latest update
        self.preloaded = "input" in self.arrays
        self.runs_ahead = False  # whether a batch may begin before the last one's step is judged
        if self.preloaded and self.own and isinstance(self.recipe.optimizer, WholeSet):
            with session.feed(request.source, self.own) as feed, self.xp.in_thread():
                self._load(feed, len(self.own))

    def epoch(self, after_step: Callable[[], None]) -> Steps:
        """The rest of the current epoch. `after_step` is called where the run could be saved."""
        optimizer = self.recipe.optimizer
        if isinstance(optimizer, WholeSet):
            return self._search(optimizer, after_step)
        assert isinstance(optimizer, Descent)
        return self._descend(optimizer, after_step)

    def gradients(self) -> dict[str, Array]:
        """Copies of those behind the last step, keyed like `state_dict()`."""
        if isinstance(self.recipe.optimizer, WholeSet):
            name, factor = self.recipe.optimizer.gradient(self.at)
        else:
            name, factor = "gradients", Controls(*self.results()["controls"].tolist()).scale
        flat = Vector(self.session, name).to_host(self.trained)
        return self.request.network.state_dict(np.multiply(flat, factor, out=flat), True)

    # By batches

    def _descend(self, optimizer: Descent, after_step: Callable[[], None]) -> Steps:
        at = self.at
        at.rates[at.epoch :] = [optimizer.rate(at.epoch)]
        limit = gradient_limit(optimizer, at.rates[-1], self.request.network.dtype)
        while at.batch < self.steps_per_epoch:
            with self.session.feed(self.request.source, self._own_samples(), at.epoch) as feed:
                yield from self._batches(feed, limit, after_step)

    def _batches(self, feed: Feed, limit: float, after_step: Callable[[], None]) -> Steps:
        """A gradient moves no weight, so a GPU is given the next before the host hears of a step.

        Its random numbers then assume that the step was taken. If it was not, this ends early.
        """
        at, ahead = self.at, False
        for start in range(at.batch * self.size, self.samples, self.size):
            batch = self._batch(min(self.size, self.samples - start))
            batch.number += ahead
            try:
                if self.preloaded:
                    self._load(feed, batch.count)
                self.session.run("training", batch, feed=feed)
            finally:
                if ahead:
                    self._settle()
            if ahead:
                after_step()
                if batch.number != at.updates and KEYS in self.arrays:
                    return
            lr, number = at.rates[-1] * self._share_of_rate(), at.updates + 1
            self._update(Controls(lr, number, self._momentum(batch.total), limit))
            ahead = self.runs_ahead and start + self.size < self.samples
            if ahead:
                yield from self._unsettled(number)
                continue
            if (totals := self._settle()).weight:
                yield number, partial(float, totals.mean_loss)
            after_step()

    def _unsettled(self, number: int) -> Steps:
        """A step that the GPU may still be taking. If the loop is left here, it is waited for."""
        results, loss = cache(self.results), self.recipe.loss
        self.results = results
        try:
            yield number, lambda: loss.totals(results()).mean_loss
        except GeneratorExit:
            with suppress(Diverged):
                self._settle()
            raise

    def _load(self, feed: Feed, samples: int) -> None:
        began = perf_counter()
        feed.read(*(self.arrays[name][:samples] for name in ("input", "targets")))
        self.session.times.data += perf_counter() - began

    def _update(self, wanted: Controls) -> None:
        """Queue the update."""
        self.xp.upload(np.array(wanted), self.arrays["controls"])
        self.settled = False
        self.session.run("update", Batch(1, 1), own=self.own_weights)
        self.results = self.session.fetch(("controls", *SUMS))

    def _settle(self) -> Totals:
        """Wait for the update, and count its step."""
        at, results = self.at, self.results()
        outcome = Controls(*results["controls"].tolist())
        totals = self._totals(results)
        if outcome.go:
            self.peers.all_gather(self.arrays["weights"][: self.trained])
            at.updates, at.totals = at.updates + 1, at.totals.plus(totals)
        elif totals.weight:  # a batch with no label teaches nothing, but does no harm
            self.settled = True
            finite = math.isfinite(totals.loss)
            raise Diverged("the next step would overflow" if finite else "the loss is not finite")
        at.batch += 1
        self.settled = True
        return totals

    def _share_of_rate(self) -> float:
        """Half a cosine, from 1 at the first step to 0 after the last (Loshchilov and Hutter)."""
        if self.recipe.schedule is None:
            return 1.0
        steps = self.steps_per_epoch
        progress = (self.at.epoch * steps + self.at.batch) / (self.recipe.epochs * steps)
        return (1 + math.cos(math.pi * progress)) / 2

    def _momentum(self, samples: int) -> float:
        """As in PyTorch, but batch norm's running average is never staler than it need be.

        Once its first horizon has passed, it forgets the untrained net and starts afresh; and it
        looks back no further than one epoch, since older batches hold no other samples.
        """
        since = self.at.updates - HORIZON
        if since < 0:
            return MOMENTUM
        return max(MOMENTUM, samples / min(self.samples, (since + 1) * self.size))

    def _own_samples(self) -> Any:
        """What this process has yet to read in this epoch, in order."""
        order, recipe, done = self.order, self.recipe, self.at.batch * self.size
        if order is None:
            return range(done, self.samples)
        order.fill(1)  # 0, 1, 2, ... in place, since `arange` would take as much room again
        order[0] = 0
        np.cumsum(order, out=order)
        if recipe.shuffle:
            np.random.default_rng([recipe.seed, self.at.epoch, 2**32 - 1]).shuffle(order)
        if self.peers.size == 1:
            return order[done:]
        kept = 0
        for start in range(done, self.samples, self.size):
            share = self.peers.share(min(self.size, self.samples - start))
            order[kept : kept + len(share)] = order[start + share.start : start + share.stop]
            kept += len(share)
        return order[:kept]

    # All at once

    def _search(self, optimizer: WholeSet, after_step: Callable[[], None]) -> Steps:
        if not self.at.batch:  # or else it was saved between its one step and its validation
            with self.xp.in_thread():
                self.at.totals = optimizer.step(self)
            self.at.updates, self.at.batch, self.settled = self.at.updates + 1, 1, True
            yield self.at.updates, partial(float, self.at.totals.mean_loss)
            after_step()

    def whole_set(self, program: str = "training") -> Totals:
        batch = self._batch(self.samples)
        if self.preloaded:
            self.session.run(program, batch)
        else:
            with self.session.feed(self.request.source, self.own) as feed:
                self.session.run(program, batch, feed=feed)
        totals = self._totals(self.session.sums())
        if not totals.weight:
            raise DataError(NO_WEIGHT + ", so there is no loss to lower")
        return totals

    def run(self, program: str, batch: Batch, **values: Any) -> None:
        batch.count = 1  # its steps run once, not for each sample
        self.session.run(program, batch, **values)

    def take_statistics(self) -> None:
        """The weights end with batch norm's running statistics, the gradient with the batch's."""
        if count := self.request.network.statistics:
            self.xp.copyto(self.arrays["weights"][-count:], self.arrays["gradients"][-count:])

    # For both

    def _batch(self, samples: int) -> Batch:
        share = self.peers.share(samples)
        return Batch(len(share), samples, share.start, self.at.updates, self.recipe.seed)

    def _totals(self, sums: dict[str, Array]) -> Totals:
        if self.request.counts_in_training:
            self.counts = sums[COUNTS] if self.counts is None else self.counts + sums[COUNTS]
        return self.recipe.loss.totals(sums)
