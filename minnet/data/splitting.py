"""Holding out a part of the data, so that its score says how a net will do on new data.

Related samples stay on one side, and a table in date order is scored on its latest rows.
"""

import numbers
from typing import Any

import numpy as np

from minnet.advice import advice, phrase
from minnet.data.convert import as_dataset
from minnet.data.dataset import Array, Dataset, Indices
from minnet.data.related import given_keys, least_of_each, merged, repeats
from minnet.data.subset import Subset, check_seed
from minnet.errors import DataError, UsageError
from minnet.notices import announce, counted

SPLITS = ("random", "latest", "rows")
LARGE_CLASS = 0.1  # of the samples: such a class gives up a group, even if that is over its share
GROUPING_BYTES = 128  # for each sample, while groups or dates are sorted out
MOST_UNSCORED = 1 / 3  # of the samples may be in classes that have no group to spare


def split(
    data: Any,
    fraction: float,
    seed: int = 0,
    task: str | None = None,
    *,
    keep_together: Any = None,
    split: str | None = None,
) -> tuple[Subset, Subset]:
    """Set aside a `fraction` of the data. Returns (rest, part), both in the data's order.

    Related samples stay on one side, here and in any later split of the result: repeated rows,
    the reader's groups, and samples that share a key in `keep_together`. If the groups are too
    few, a block from the end of each class is set aside instead.

    `split="random"` draws from each class, and leaves every class a sample in the rest.
    `"latest"` takes the last rows, and is the default for a table in date order. `"rows"` draws
    single samples, related or not.
    """
    if hasattr(fraction, "__len__") and not isinstance(fraction, str):
        raise UsageError("split takes its data as one argument, as in split((x, y), 0.2)")
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise UsageError(f"the fraction to set aside must be between 0 and 1, not {fraction!r}")
    if split is not None and split not in SPLITS:
        raise UsageError(advice("split") + f' must be "random", "latest" or "rows", not {split!r}')
    check_seed(seed)
    dataset = as_dataset(data, task)
    keys = None
    if keep_together is not None:
        keys = merged(given_keys(keep_together, len(dataset)), dataset.groups())
    copies = groups = times = None
    if split != "rows":
        copies = None if dataset.of_tokens else repeats(dataset)
        groups = merged(dataset.groups() if keys is None else keys, copies)
        times = None if split == "random" else dataset.time_order()
    if split == "latest" and times is None:
        times = np.arange(len(dataset))
    if dataset.of_tokens and times is not None and groups is None:  # the end of the text
        held = np.arange(len(dataset)) >= max(1, int(len(dataset) * (1 - float(fraction))))
    else:
        held = None if times is None else _latest(times, groups, float(fraction))
    if held is None:
        held = _random(_labels(dataset), groups, copies, float(fraction), seed)
    if not held.any():
        raise DataError(
            f"The data has {counted(len(dataset), 'sample')}, too few to split: each class needs "
            "one to train on. Use more data, or " + phrase("no validation", "--validation 0") + "."
        )
    rest, part = (
        Subset(dataset, np.flatnonzero(side), None if keys is None else keys[side])
        for side in (~held, held)
    )
    if groups is not None or times is not None:
        rest.making_bytes = GROUPING_BYTES * len(dataset)
    return rest, part


def folds(dataset: Dataset, k: int, seed: int = 0) -> list[Indices]:
    """The samples of each of k folds, which share out every class and part no related samples.

    With fewer than k groups, each class is cut into k blocks instead.
    """
    check_seed(seed)
    if not 2 <= k <= len(dataset):
        raise DataError(f"{counted(len(dataset), 'sample')} cannot be cut into {k} folds")
    labels = _labels(dataset)
    groups = merged(dataset.groups(), repeats(dataset))
    if groups is None:
        groups = np.arange(len(dataset))
    if groups.max() + 1 < k:
        announce(f"Related samples form under {k} groups, so each class is cut into blocks.")
        fold = (_place_in_class(labels) * k).astype(np.intp)
    else:  # deal the groups out like cards: class by class, the largest first
        shuffled = np.random.default_rng(seed).permutation(groups.max() + 1)
        order = np.lexsort((shuffled, -np.bincount(groups), _group_classes(groups, labels)))
        fold = (np.argsort(order) % k)[groups]
    parts = (np.flatnonzero(fold == number) for number in range(k))
    return [part for part in parts if len(part)]


def _random(
    labels: Array, groups: Array | None, copies: Array | None, fraction: float, seed: int
) -> Array:
    """For each sample, whether it is set aside."""
    random, count = np.random.default_rng(seed), len(labels)
    if groups is None or groups.max() + 1 == count:
        return _drawn(labels, fraction, random)
    held = _drawn_groups(labels, groups, fraction, random)
    related = f"The {count:,} samples form {counted(groups.max() + 1, 'group')} of related ones"
    classes = np.unique(labels, return_inverse=True)[1]
    in_one_group = least_of_each(classes, groups) == -least_of_each(classes, -groups)
    unscored = in_one_group[classes] & (_class_sizes(labels) * fraction >= 1)
    if held.any() and unscored.mean() <= MOST_UNSCORED:
        announce(f"{related}, and whole groups are held out: {counted(held.sum(), 'sample')}.")
        return held
    announce(f"{related}: too few, so a block from the end of each class is held out.")
    return held | _last_blocks(labels, copies, fraction) & (unscored if held.any() else True)


def _labels(data: Dataset) -> Array:
    """Masks and values count as one class."""
    labels = data.labels()
    return np.zeros(len(data), np.int8) if labels is None else labels


def _drawn(labels: Array, fraction: float, random: np.random.Generator) -> Array:
    """A random share of each class."""
    sizes = np.unique(labels, return_counts=True)[1]
    order = np.arange(len(labels), dtype=np.min_scalar_type(len(labels)))
    random.shuffle(order)
    order = order[np.argsort(labels[order], kind="stable")]  # by class, at random within each
    return _ends(order, sizes, _shares(sizes, fraction, random))


def _drawn_groups(
    labels: Array, groups: Array, fraction: float, random: np.random.Generator
) -> Array:
    """A random share of each class's groups."""
    members, classes = np.bincount(groups), _group_classes(groups, labels)
    sizes, samples = np.bincount(classes), np.bincount(classes, members)
    large = (samples >= max(LARGE_CLASS * len(labels), 1 / fraction)) & (sizes > 1)
    shares = np.maximum(_shares(sizes, fraction, random), large)
    excess = np.maximum(members - 2 * fraction * samples[classes], 0)  # huge groups are drawn last
    order = np.lexsort((random.random(len(members)), -excess, classes))
    held = _ends(order, sizes, shares)
    for label in np.setdiff1d(labels, labels[~held[groups]]):  # each needs a sample to train on
        held[groups[np.argmax(labels == label)]] = False
    return held[groups]


def _latest(times: Array, groups: Array | None, fraction: float) -> Array | None:
    """The samples after the moment that comes nearest to leaving `fraction` of them, if any."""
    if groups is not None:  # a group is as old as its first sample
        times = least_of_each(groups, times)[groups]
    moments, counts = np.unique(times, return_counts=True)
    wanted, later = fraction * len(times), len(times) - np.cumsum(counts)[:-1]
    if groups is not None:  # where nearly all begin together, the few others are no fair test
        later = np.where(
            (wanted / 2 <= later) & (later <= len(times) * (1 + fraction) / 2), later, 0
        )
    if not later.any():
        announce(
            "Too few rows, or groups of related rows, begin after the rest, so some are drawn."
        )
        return None
    held: Array = times > moments[np.where(later, np.abs(later - wanted), np.inf).argmin()]
    announce(
        f"The latest {held.sum():,} of {counted(len(times), 'row')} are held out, as suits rows "
        "in date order; " + advice("split", "random") + " overrides."
    )
    return held


def _last_blocks(labels: Array, copies: Array | None, fraction: float) -> Array:
    """The end of each class. Exact copies follow the first of them, unless that leaves nothing."""
    sizes = np.unique(labels, return_counts=True)[1]
    shares = _shares(sizes, fraction, np.random.default_rng(0))
    held = _ends(np.argsort(labels, kind="stable"), sizes, shares)
    if (copies := merged(copies)) is not None and (
        new := least_of_each(copies, held)[copies]
    ).any():
        return new
    return held


def _ends(order: Array, sizes: Array, shares: Array) -> Array:
    """Marks the last `shares` of each class, in an `order` that has the classes in runs."""
    marked = np.zeros(len(order), bool)
    for end, share in zip(np.cumsum(sizes), shares, strict=True):
        marked[order[end - share : end]] = True
    return marked


def _shares(sizes: Array, fraction: float, random: np.random.Generator) -> Array:
    """How many of each class to set aside: rounded down, then up by the largest remainders."""
    exact = sizes * fraction
    shares: Array = np.minimum(exact.astype(np.intp), sizes - 1)
    lacking = max(1, round(float(exact.sum()))) - int(shares.sum())
    ranking = np.lexsort((random.random(len(sizes)), shares - exact))
    with_room = ranking[shares[ranking] < sizes[ranking] - 1]
    shares[with_room[:lacking]] += 1
    return shares


def _group_classes(groups: Array, labels: Array) -> Array:
    """Each group's class, numbered from 0. All groups of mixed labels make one further class."""
    low, high = least_of_each(groups, labels), -least_of_each(groups, -labels)
    return np.unique(np.where(low == high, low, np.intp(labels.max()) + 1), return_inverse=True)[1]


def _class_sizes(labels: Array) -> Array:
    """For each sample, the size of its class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return sizes[classes]


def _place_in_class(labels: Array) -> Array:
    """For each sample, the share of its class that comes before it."""
    order = np.argsort(labels, kind="stable")
    before = np.argsort(order) - np.searchsorted(labels[order], labels)
    places: Array = before / _class_sizes(labels)
    return places
