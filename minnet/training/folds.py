"""A request to train with folds: its parts of the data, the fits that it needs, and their plan."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array
from minnet.data import Source, split, splitting
from minnet.data.subset import Subset
from minnet.nets import heads
from minnet.optim import SCG
from minnet.planning.layout import Layouts
from minnet.planning.request import Inference, Request
from minnet.planning.workload import BYTE, Workload
from minnet.training.automatic import PATH_EPOCHS
from minnet.training.candidates import Candidate, can_be_averaged, candidates, mean_network
from minnet.training.request import Training
from minnet.training.scores import MEAN_CHUNK

Key = tuple[int, int | None]  # a net's number, and a fold's; with None it trains on everything

HELD_SETS = 6  # of k nets, beside each candidate's best: the last, the next, two pairs, and starts
LATEST = 0.2  # the share that a table in date order holds out


@dataclass(frozen=True)
class Fit(Training):
    """One of the runs. Its `test` data is its fold."""

    reserved: int = 0  # bytes

    def _training(self, *arguments: Any, **options: Any) -> Workload:
        workload = super()._training(*arguments, **options)
        if self.reserved:
            workload.vector("room for the final model", "scratch", self.reserved, BYTE)
        return workload


@dataclass(frozen=True)
class FoldTraining(Training):
    """Its plan is that of its neediest fit. The others keep within that one's peak."""

    parts: tuple[tuple[Source, Source], ...] = ()  # for each fold: what to train on, and the fold
    rows: tuple[Array, ...] = ()  # each fold's positions in the data

    @staticmethod
    def of(request: Training) -> "FoldTraining":
        recipe, schema, data = request.recipe, request.schema, request.source.dataset
        if recipe.split == "latest":
            pairs = [split(data, LATEST, recipe.seed, split="latest")]
            held = [np.arange(len(pairs[0][1]))]
        else:
            held = splitting.folds(data, recipe.folds or 0, recipe.seed)
            rest = (np.delete(np.arange(len(data)), fold) for fold in held)
            pairs = [(Subset(data, a), Subset(data, b)) for a, b in zip(rest, held, strict=True)]
        parts = tuple(
            (schema.source(others, augment=recipe.augment, seed=recipe.seed), schema.source(fold))
            for others, fold in pairs
        )
        given = {item.name: getattr(request, item.name) for item in fields(request)}
        return FoldTraining(**given, parts=parts, rows=tuple(held))

    @cached_property
    def nets(self) -> list[Candidate]:
        return candidates(self)

    @cached_property
    def in_folds(self) -> Source:
        return self.source if len(self.parts) > 1 else self.parts[0][1]

    def averages(self, net: Candidate) -> bool:
        """Whether the model is the mean of the folds' nets, and not one trained on everything."""
        return self.recipe.net_shape != "same" and len(self.parts) > 1 and can_be_averaged(net)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The numbers of the nets that may be averaged with each other as well."""
        free = self.recipe.net_shape == "any" and self.nets[0].eligible
        numbers = [number for number, net in enumerate(self.nets) if free and self.averages(net)]
        return list(combinations(numbers, 2))

    @property
    def _means(self) -> list[list[Candidate]]:
        """The members of each mean that may be made."""
        alone = [[net] for net in self.nets if self.averages(net)]
        return alone + [[self.nets[number] for number in pair] for pair in self.pairs]

    def may_start_over(self, net: Candidate) -> bool:
        """Whether one such net may be trained on everything, once it is chosen."""
        unasked_bayes = net.optimizer != self.recipe.optimizer and net.optimizer.regularised
        return net.eligible and (unasked_bayes or not self.averages(net))

    @cached_property
    def fits(self) -> dict[Key, Fit]:
        """The neediest first."""
        nets, folds = list(enumerate(self.nets)), range(len(self.parts))
        fits: dict[Key, Fit] = {(n, k): self._fit(net, k) for n, net in nets for k in folds}
        neediest = max(fits, key=lambda key: (fits[key].layouts.minimum, len(fits[key].source)))
        # Which net will be chosen is not known, so one fit keeps room for whatever follows.
        finals: dict[Key, Fit] = {
            (n, None): self._fit(net, None) for n, net in nets if self.may_start_over(net)
        }
        needs = [fit.layouts.minimum for fit in finals.values()] + list(self._room_for_means())
        reserved = max(0, max(needs, default=0) - fits[neediest].layouts.minimum)
        return {neediest: replace(fits.pop(neediest), reserved=reserved), **fits, **finals}

    def make_layouts(self) -> Layouts:
        layouts, count = next(iter(self.fits.values())).layouts, len(self.parts)
        sizes = [net.network.size for net in self.nets]
        weights = count * (HELD_SETS * max(sizes) + 2 * sum(sizes))
        means = (mean_network(members, count).size for members in self._means)
        weights += 2 * max(means, default=0)  # the model, and the arrays that it is made from
        layouts.workload.outside["the folds' nets"] = weights * self.network.dtype.itemsize
        return layouts

    def other_ways(self) -> dict[str, Request]:
        ways = super().other_ways()
        if "folds" in self.chosen:  # naming an optimizer then asks for one net
            given = {item.name: getattr(self, item.name) for item in fields(Training)}
            ways[advice("optimizer", "scg")] = Training(**given)._with_recipe(folds=None)
        elif self.recipe.optimizer == SCG():  # and otherwise for no other
            chosen = tuple(name for name in self.chosen if name != "optimizer")
            ways[advice("optimizer", "scg")] = replace(self, chosen=chosen)
        return ways

    def _fit(self, net: Candidate, fold: int | None) -> Fit:
        source, test = (self.source, self.test) if fold is None else self.parts[fold]
        recipe = replace(self.recipe, optimizer=net.optimizer, seed=self.recipe.seed + (fold or 0))
        resources, validation = self.resources, self.validation
        if net.optimizer.whole_set:
            recipe = replace(recipe, batch_size=None, shuffle=False, schedule=None, clip=None)
            resources = replace(resources, progress=False)
        if net.network is not self.network:
            resources = replace(resources, force={})
        if not net.eligible:
            recipe = replace(recipe, epochs=PATH_EPOCHS, patience=None, monitor="last")
            resources, validation = replace(resources, callbacks=()), None
        held = self.schema, validation, self.class_weights, self.start, test
        return Fit(self.purpose, net.network, source, resources, recipe, *held)

    def _room_for_means(self) -> Iterator[int]:
        head = heads.for_prediction(self.schema.classes is not None, self.recipe.loss.yes_no)
        resources = replace(self.resources, force={}, chunk_size=MEAN_CHUNK)
        held_out = [(source, len(self.parts)) for source in (self.test, self.validation) if source]
        for members in self._means:
            for source, count in held_out + [(self.parts[0][1], 1)] * (len(members) > 1):
                network, loss = mean_network(members, count), self.recipe.loss
                scoring = Inference("evaluation", network, source, resources, head, loss)
                yield scoring.layouts.minimum
