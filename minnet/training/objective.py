"""The loss over the training data, as an optimizer sees it: by batches, or all at once."""

import math
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.engine import Batch
from minnet.errors import DataError
from minnet.kernels.blocks import ceil_div
from minnet.kernels.totals import COUNTS, Totals
from minnet.optim import Position
from minnet.runtime.session import Session
from minnet.training.peers import Peers
from minnet.training.request import Training

MOMENTUM = 0.1  # of batch norm's running statistics
HORIZON = 10  # steps that such an average looks back
NO_WEIGHT = "no training sample has a label with any class weight"


def start_position(request: Training) -> Position:
    """That of a run which has not begun."""
    return Position(history={name: [] for name in request.score_names})


class TrainingLoss:
    """The `Objective` of optim/base.py, where its methods are described."""

    def __init__(self, request: Training, session: Session, peers: Peers, at: Position) -> None:
        self.request, self.session, self.peers, self.at = request, session, peers, at
        self.xp, self.trained, self.settled = session.xp, request.network.trained, True
        self.arrays: Mapping[str, Array] = session.arrays
        # The weights end with batch norm's running statistics, and the gradient with the batch's.
        self.running = self.arrays["weights"][self.trained + request.network.frozen :]
        self.streaming = bool(session.stored)
        self.seen = self.arrays["gradients"][0 if self.streaming else self.trained :]
        self.samples, self.size = len(request.source), request.batch
        self.steps_per_epoch = ceil_div(self.samples, self.size)
        self.order = np.empty(self.samples, np.intp) if request.lists_order else None
        self.own = peers.share(self.samples)
        self.counts: Array = None  # of each class's guesses in this epoch, if they are counted
        self.preloaded = "input" in self.arrays
        if self.preloaded and self.own:
            with session.feed(request.source, self.own) as feed, self.xp.in_thread():
                feed.read(*(self.arrays[name][: len(self.own)] for name in ("input", "targets")))

    def batches(self) -> closing[Generator[Batch, None, None]]:
        return closing(self._batches())

    def whole_set(self, program: str = "training") -> Totals:
        batch = self._batch(self.samples)
        if self.preloaded:
            self.session.run(program, batch)
        else:
            with self.session.feed(self.request.source, self.own) as feed:
                self.session.run(program, batch, feed=feed)
        totals = self.totals()
        if not totals.weight:
            raise DataError(NO_WEIGHT + ", so there is no loss to lower")
        return totals

    def totals(self) -> Totals:
        if self.request.counts_in_training:
            counts = self.session.sums((COUNTS,))[COUNTS]
            self.counts = counts if self.counts is None else self.counts + counts
        return self.session.totals()

    def share_of_rate(self) -> float:
        """Half a cosine, from 1 at the first step to 0 after the last (Loshchilov and Hutter)."""
        recipe, steps = self.request.recipe, self.steps_per_epoch
        if recipe.schedule is None:
            return 1.0
        progress = (self.at.epoch * steps + self.at.batch) / (recipe.epochs * steps)
        return (1 + math.cos(math.pi * progress)) / 2

    def run(self, program: str, batch: Batch, **values: Any) -> None:
        batch.count = 1  # its steps run once, not for each sample
        self.session.run(program, batch, **values)

    def move_statistics(self, samples: int) -> None:
        """As PyTorch does, but never let the average be staler than it need be.

        Once its first horizon has passed, it forgets the untrained net and starts afresh; and it
        looks back no further than one epoch, since older batches hold no other samples.
        """
        if not len(self.running):
            return
        momentum, since = MOMENTUM, self.at.updates - HORIZON
        if since >= 0:
            momentum = max(MOMENTUM, samples / min(self.samples, (since + 1) * self.size))
        with self.xp.in_thread():
            self.xp.multiply(self.seen, momentum, out=self.seen)
            self.xp.multiply(self.running, 1 - momentum, out=self.running)
            self.xp.add(self.running, self.seen, out=self.running)

    def take_statistics(self) -> None:
        if len(self.running):
            self.xp.copyto(self.running, self.seen)

    def _batches(self) -> Generator[Batch, None, None]:
        with self.session.feed(self.request.source, self._own_samples(), self.at.epoch) as feed:
            for start in range(self.at.batch * self.size, self.samples, self.size):
                batch = self._batch(min(self.size, self.samples - start))
                self.session.run("training", batch, feed=feed)
                yield batch

    def _batch(self, samples: int) -> Batch:
        share = self.peers.share(samples)
        return Batch(len(share), samples, share.start, self.at.updates, self.request.recipe.seed)

    def _own_samples(self) -> Any:
        """What this process has yet to read in this epoch, in order."""
        order, recipe, done = self.order, self.request.recipe, self.at.batch * self.size
        if order is None:
            return range(done, self.samples)
        order.fill(1)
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
