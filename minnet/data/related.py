"""Finding the samples that belong together, so that no split can part them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minnet.data.arrays import ArrayDataset, to_array
from minnet.data.dataset import Array, Dataset
from minnet.data.fitting import pieces
from minnet.data.rows import PIECE, ArrayRows
from minnet.data.subset import View, whole_of
from minnet.errors import DataError
from minnet.notices import counted

GRID = 64  # images are compared at up to this many pixels each way
FEW_VALUES = 20  # a column with more than this is no category, grade or count
LIKELY = 0.1  # the chance of a twin, from which repeated rows are taken for coincidences
SAMPLE_ROWS = 2048  # that this chance is estimated from


def given_keys(keep_together: Any, samples: int) -> Array:
    """The user's key for each sample, of any type, as integers. Missing keys form one group."""
    keys = to_array(keep_together, "keep_together")
    if keys.shape != (samples,):
        raise DataError(
            f"keep_together needs one key for each of the {counted(samples, 'sample')}, and has "
            f"shape {keys.shape}. For a table's column, give its name to read_table."
        )
    return np.unique(keys.astype(str) if keys.dtype == object else keys, return_inverse=True)[1]


def repeats(data: Dataset) -> Array | None:
    """A key for each sample that its copies share, or None if there are none.

    Tables and arrays are searched. The reader of image files finds their copies itself.
    """
    whole, indices = whole_of(data)
    whole = whole.whole if isinstance(whole, View) else whole  # arrays, before any resizing
    table = len(data.input_shape) == 1
    if table:
        values = pieces(data, targets=False)
    elif isinstance(whole, ArrayDataset) and isinstance(whole.x, ArrayRows):
        down, across, deep = (math.ceil(side / GRID) for side in whole.input_shape)
        values = ArrayRows(whole.x.array[:, ::down, ::across, ::deep]).pieces(indices)
    else:
        return None
    hashes = _hashes(values, len(data))
    ordered = np.sort(hashes)
    distinct = 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))
    if distinct == len(hashes):
        return None
    if table:
        step = math.ceil(len(data) / min(SAMPLE_ROWS, max(2, PIECE // data.input_shape[0])))
        some = step * np.unique(hashes[::step], return_index=True)[1]
        if _repeat_by_chance(np.array([data.sample(at)[0] for at in some.tolist()]), distinct):
            return None
    return hashes


def _hashes(samples: Iterable[Array], count: int) -> Array:
    """64 bits for each sample: the sum of its values' bits, each times an odd random number."""
    hashes, start, factors = np.empty(count, np.uint64), 0, None
    for piece in samples:
        values = np.add(piece.reshape(len(piece), -1), 0.0, dtype=float, order="C")  # no -0.0
        bits = values.view(np.uint64)
        bits ^= bits >> 32  # round numbers differ only in their high bits
        if factors is None:
            factors = np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64)
        hashes[start : start + len(bits)] = bits @ (factors | 1)
        start += len(bits)
    return hashes


def _repeat_by_chance(sample: Array, distinct: int) -> bool:
    """Whether the columns allow so few rows that unrelated samples are often equal.

    New data will then repeat the training rows too, and to hold out every copy of a row would
    hide a whole case, such as one corner of XOR, from the net.
    """
    twins = float(distinct)  # expected of a new row, if the columns were independent
    for column in sample.T:
        counts = np.unique(column, return_counts=True)[1]
        twins *= np.square(counts / len(sample)).sum()
        if len(counts) > FEW_VALUES or twins < LIKELY:
            return False
    return True


def merged(*keyings: Array | None) -> Array | None:
    """Groups numbered from 0, in which samples that share any of their keys are together."""
    keys = [np.unique(key, return_inverse=True)[1] for key in keyings if key is not None]
    if len(keys) < 2:
        return keys[0] if keys else None
    # Union-find: each sample points at an earlier one of its group, until all point at the first.
    leader = np.arange(len(keys[0]))
    while True:
        before = leader.copy()
        for key in keys:
            np.minimum.at(leader, leader.copy(), least_of_each(key, leader)[key])
            while not np.array_equal(leader, leader[leader]):
                leader = leader[leader]
        if np.array_equal(leader, before):
            return np.unique(leader, return_inverse=True)[1]


def least_of_each(groups: Array, values: Array) -> Array:
    """The least value in each group. The groups are numbered from 0."""
    least = np.full(groups.max() + 1, values.max())
    np.minimum.at(least, groups, values)
    return least
