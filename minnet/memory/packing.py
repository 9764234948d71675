"""Give buffers offsets, so that two that are alive together never share a byte.

The lowest packing is NP-hard to find. `skyline.stack` quickly turns any order of preference into
a valid packing, so this file searches for a good order. It uses only seeded random numbers and
exactly rounded arithmetic, and never looks at the clock: every machine finds the same offsets.
"""

import operator
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from minnet.errors import UsageError
from minnet.memory.skyline import Item, stack

# Efforts, in steps. A step places one buffer once, and takes a few microseconds.
QUICK = 60_000
THOROUGH = 2_500_000  # the effort that `pack` makes by default

# The search's other numbers were found by trial, on the problems of benchmarks/packing.py.
_OPENING = 30  # attempts that `explore` gets before any go to `refine`
_SHORTEST_TRIAL, _LONGEST_TRIAL = 4, 256  # in attempts


def pack(items: Sequence[Item], effort: int = THOROUGH) -> list[int]:
    """An offset for each (start, end, size), where a lifetime includes `start` but not `end`.

    Each offset is a sum of sizes, so aligned sizes give aligned offsets. The search stops within
    1% of `live_peak`, or after about `effort` steps; it always makes one attempt.
    """
    items = _checked(items)
    if not isinstance(effort, int) or effort < 0:
        raise UsageError(f"effort={effort!r} is not a number of steps, such as {QUICK}.")
    offsets = [0] * len(items)
    real = [index for index, (start, end, size) in enumerate(items) if start < end and size]
    if not real:
        return offsets
    attempts = min(effort // len(real), len(real) ** 2)  # few buffers have few orders to try
    search = _Search([items[index] for index in real])
    search.explore(until=min(attempts, max(attempts // 2, _OPENING)))
    search.refine(until=attempts)
    for index, offset in zip(real, search.best.offsets, strict=True):
        offsets[index] = offset
    return offsets


def live_peak(items: Sequence[Item]) -> int:
    """The most bytes alive at once. No packing can be lower."""
    return _live_peak(_checked(items))


def height(items: Sequence[Item], offsets: Sequence[int]) -> int:
    """The bytes that a packing needs. A buffer that is never alive still has to lie inside."""
    if len(items) != len(offsets):
        raise UsageError(f"{len(items)} items need as many offsets, and there are {len(offsets)}.")
    pairs = zip(_checked(items), offsets, strict=True)
    return max((offset + size for (_, _, size), offset in pairs), default=0)


@dataclass(frozen=True)
class _Attempt:
    priorities: list[float]  # a buffer with a higher one is placed sooner
    offsets: list[int]
    height: int
    too_high: list[int]  # the buffers that reach above the live peak


class _Search:
    def __init__(self, items: list[Item]) -> None:
        # Only the order of the times matters, so number them 0, 1, 2, ...
        times = sorted({time for start, end, _ in items for time in (start, end)})
        number = {time: position for position, time in enumerate(times)}
        self.items = [(number[start], number[end], size) for start, end, size in items]
        self.last_time = len(times) - 1
        self.sizes = [size for _, _, size in items]
        self.lower_bound = _live_peak(items)
        self.random = random.Random(0).random  # the one method that Python keeps stable
        self.attempts = 1
        self.best = self._stacked(self._by_rule(length_power=4))

    def explore(self, until: int) -> None:
        """Start from each of three orders, and move the buffers that end up too high earlier.

        The first trials make a few large changes, which solves most problems. Later ones make
        many small changes, and so disturb less of what already fits.
        """
        trial_length = _SHORTEST_TRIAL
        while True:
            strength = max(32 / trial_length, 0.4)
            for length_power in (1, 0, 4):
                priorities = self._by_rule(length_power)
                if trial_length > _SHORTEST_TRIAL:
                    priorities = self._randomised(priorities, 5 * strength)
                for _ in range(trial_length):
                    if self._finished(until):
                        return
                    attempt = self._attempt(priorities)
                    priorities = priorities.copy()
                    for index in attempt.too_high:
                        priorities[index] *= 1 + strength * self.random()
            trial_length = min(trial_length * 5 // 4, _LONGEST_TRIAL)

    def refine(self, until: int) -> None:
        """Change the best order a few buffers at a time, and undo the changes that hurt."""
        current, tolerated = self.best, float(self.best.height - self.lower_bound)
        everyone = range(len(self.items))
        while not self._finished(until):
            priorities = current.priorities.copy()
            for _ in range(2):
                priorities[self._choose(current.too_high)] *= 1 + 3 * self.random()
                priorities[self._choose(everyone)] /= 1 + 3 * self.random()
            attempt = self._attempt(priorities)
            excess = attempt.height - self.lower_bound
            if excess <= tolerated:
                current, tolerated = attempt, excess
            else:
                tolerated *= 1.003  # accept worse orders while stuck, to leave a local minimum

    def _by_rule(self, length_power: int) -> list[float]:
        """Power 0 prefers large buffers, 1 large areas, and 4 long lifetimes."""
        return [float(size * (end - start) ** length_power) for start, end, size in self.items]

    def _randomised(self, priorities: list[float], strength: float) -> list[float]:
        """Most priorities raised a little and a few a lot, so that no two trials start alike."""
        randomised = []
        for priority in priorities:
            luck = self.random()
            randomised.append(priority * (1 + strength * luck * luck * luck * luck))
        return randomised

    def _attempt(self, priorities: list[float]) -> _Attempt:
        attempt = self._stacked(priorities)
        self.attempts += 1
        if attempt.height < self.best.height:
            self.best = attempt
        return attempt

    def _stacked(self, priorities: list[float]) -> _Attempt:
        order = sorted(range(len(priorities)), key=priorities.__getitem__, reverse=True)
        offsets = stack(self.items, order, self.last_time)
        tops = list(map(operator.add, offsets, self.sizes))
        too_high = [index for index, top in enumerate(tops) if top > self.lower_bound]
        return _Attempt(priorities, offsets, max(tops), too_high)

    def _finished(self, until: int) -> bool:
        return self.attempts >= until or self.best.height * 100 <= self.lower_bound * 101

    def _choose(self, indices: Sequence[int]) -> int:
        return indices[int(self.random() * len(indices))]


def _live_peak(items: list[Item]) -> int:
    changes = []
    for start, end, size in items:
        changes += [(start, size), (end, -size)]
    changes.sort()  # at one time, what ends comes before what starts
    return max(accumulate(change for _, change in changes), default=0)


def _checked(items: Sequence[Item]) -> list[Item]:
    checked = []
    for position, item in enumerate(items):
        try:
            start, end, size = map(operator.index, item)
        except (TypeError, ValueError):
            raise UsageError(
                f"Item {position} is {item!r}. Give three whole numbers: (start, end, size)."
            ) from None
        if end < start or size < 0:
            raise UsageError(
                f"Item {position} is {item!r}. Its end must not come before its start, "
                "and its size must not be negative."
            )
        checked.append((start, end, size))
    return checked
