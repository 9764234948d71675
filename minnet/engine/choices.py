"""Chooses which tensors to recompute or spill, so that less is stored for the backward steps.

Dropping activations and making them again in the backward pass is from Chen, Xu, Zhang and
Guestrin, "Training Deep Nets with Sublinear Memory Cost" (2016), arXiv:1604.06174. They keep one
activation in about sqrt(n), evenly spaced. Here tensors differ in size and cost, so unless the net
is very deep a greedy search is tried as well.

The searches try thousands of choices, so they work on a `Sketch`: the scheduler's rules, applied to
plain numbers. Their results are only proposals, each of which the planner schedules and packs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from math import inf, isqrt, sqrt
from typing import NamedTuple

from minnet.engine.grains import power_of_two
from minnet.engine.program import Program
from minnet.engine.schedule import KEEP, REBUILD, RECOMPUTE, SPILL
from minnet.engine.steps import Step, Tensor
from minnet.shapes import ceil_div

SPILL_COST = 200  # operations that take as long as moving one byte to or from the spill store
BAND_SPILL_COST = 50  # lower, as the transfers of many small bands hide behind the arithmetic
OVERLAPPED = 0.5  # the share of spilling's time that is still waited for, with overlap
MOST_ARITHMETIC = 3.0  # times that of keeping everything
LEAST_SAVING = 0.96  # a proposal's peak must be below this share of the one before
SMALL_PEAK = 1 / 32  # of the first peak: below it, each proposal must halve the one before
SMALL_TENSOR = 1 / 16  # of the largest: tried only if no larger tensor helps
LEAST_DELAY = 1 / 500  # of a step's time, so that moves that cost nothing rank by what they save
REMEMBERED_FOR = 5  # moves, during which a poor move is not tried again
DEEP = 48  # tensors that can be made again: a net with more is not searched greedily
STRIDES = (2, 4, 6, 8)  # in a deep net's segment, one tensor in so many may be stored
SHARES = 6  # a deep net may give up the tensors of its first sixth, two sixths, and so on
SHORT_PASS = 8  # layers, forward or backward: what such a pass holds only for itself is ignored

Numbers = tuple[int, ...]  # positions in a sketch's list of tensors


@dataclass
class Cost:
    """The memory and time that some choices lead to, for one sample."""

    crossing: int  # the most bytes stored between one pass and the next
    peak: int  # the most stored at any moment, with those between passes counted for the batch
    pressure: float  # a smooth peak, which also falls when a nearly fullest moment gets emptier
    arithmetic: float  # operations, with those that are repeated
    traffic: float  # bytes to and from the spill store
    time: float  # of both, in operations
    crowded: list[int]  # the tensors stored at the fullest moment
    missed: set[int]  # those that had to be made again, or loaded


@dataclass(frozen=True)
class Proposal:
    choices: Mapping[str, str]  # by tensor name; the rest are kept
    cost: Cost


class Storable(NamedTuple):
    """A tensor that could be stored for a later step."""

    name: str
    size: int
    parents: Numbers  # what it is made from
    cost: float  # of making it from them
    can_recompute: bool
    forced: str | None


class Moment(NamedTuple):
    """The work of one layer, or a whole short pass."""

    its_pass: range  # the moments of that
    needed: Numbers
    made: Numbers
    unwanted: Numbers  # dropped before it, unless they are kept: backward begins here


@dataclass(frozen=True)
class Sketch:
    """A program reduced to its storable tensors, for one sample, so it suits many batch sizes."""

    tensors: tuple[Storable, ...]
    moments: tuple[Moment, ...]
    turn: int  # the first moment of the first pass that is all backward
    base: float  # the arithmetic if nothing is repeated
    spill_cost: float  # for each byte
    can_overlap: bool  # whether spills and loads can run beside the arithmetic
    grains: int  # about how many times more room a tensor takes if it outlives its pass

    @classmethod
    def of(cls, program: Program, forced: Mapping[str, str]) -> "Sketch":
        made = [tensor for tensor in program.writer if tensor.per_sample]
        storable = [t for t in made if t.name in forced or not program.is_cheap(t)]
        number = {tensor: position for position, tensor in enumerate(storable)}
        tensors = []
        for tensor in storable:
            step, name = program.writer[tensor], tensor.name
            parents, cost = _sources(program, number, step)
            again = not (step.backward or step.transfer or step.sums or tensor in program.pinned)
            tensors.append(Storable(name, tensor.nbytes, parents, cost, again, forced.get(name)))
        moments: list[Moment] = []
        turn, grains = 0, 1
        for steps in program.passes:
            looped = [step for step in steps if step.looped]
            layers = [list(run) for _, run in groupby(looped, lambda s: (s.layer, s.backward))]
            if len(layers) <= SHORT_PASS and len(program.passes) > 1:
                layers = [looped]
            elif len(program.passes) > 1:
                in_flight = program.grain[looped[0]] * looped[0].band_share
                grains = max(grains, power_of_two(program.batch / in_flight))
            moments += _moments(program, number, layers, len(moments))
            turn = turn if all(step.backward for step in looped) else len(moments)
        spill_cost = BAND_SPILL_COST if program.banded else SPILL_COST
        # A device queues its copies anyway, and within one pass a load must follow its spill.
        overlap = program.xp.threaded and len(program.passes) > 1
        return cls(tuple(tensors), tuple(moments), turn, program.cost, spill_cost, overlap, grains)

    @property
    def has_long_pass(self) -> bool:
        return any(len(moment.its_pass) > 1 for moment in self.moments)

    def start(self) -> list[str]:
        """A choice for each tensor: to keep it, unless the user has forced another."""
        return [tensor.forced or KEEP for tensor in self.tensors]

    def proposal(self, choices: list[str]) -> Proposal:
        """Those of these choices that have any effect, and the user's in place of them."""
        choices = [t.forced or choice for t, choice in zip(self.tensors, choices, strict=True)]
        cost = self.cost_of(choices)
        chosen = [n for n, tensor in enumerate(self.tensors) if tensor.forced or n in cost.missed]
        return Proposal({self.tensors[n].name: choices[n] for n in chosen}, cost)

    def cost_of(self, choices: list[str]) -> Cost:
        """Go through the steps as the scheduler would, counting bytes and work."""
        tensors, arithmetic, traffic = self.tensors, self.base, 0
        held: list[list[int] | None] = [None] * len(choices)  # [tensor, first moment, last]
        spans: list[list[int]] = []
        fresh: list[int] = []  # made or loaded in this pass
        missed: set[int] = set()
        for now, (its_pass, needed, made, unwanted) in enumerate(self.moments):
            if now == self.turn:
                for number, choice in enumerate(choices):
                    if choice == REBUILD and number not in missed:
                        held[number] = None
            for number in unwanted:
                if choices[number] != KEEP:
                    held[number] = None
            for number in made:
                held[number] = span = [number, now, now]
                spans.append(span)
            fresh += made
            wanted = [*needed]
            while wanted:
                if found := held[number := wanted.pop()]:
                    found[2] = now
                    continue
                if choices[number] == SPILL:
                    traffic += tensors[number].size * (1 if number in missed else 2)
                else:
                    arithmetic += tensors[number].cost
                    wanted += tensors[number].parents
                held[number] = span = [number, now, now]
                spans.append(span)
                fresh.append(number)
                missed.add(number)
            if now + 1 == its_pass.stop:
                for number in fresh:
                    if choices[number] in (RECOMPUTE, SPILL):
                        held[number] = None
                fresh = []
        loads, crossing, crowded = self._measure([span for span in spans if span[1] < span[2]])
        waiting = self.spill_cost * traffic * (OVERLAPPED if self.can_overlap else 1)
        pressure, time = _norm(loads) + _norm(crossing), arithmetic + waiting
        between = max(crossing) // self.grains
        return Cost(between, max(loads), pressure, arithmetic, traffic, time, crowded, missed)

    def _measure(self, spans: list[list[int]]) -> tuple[list[int], list[int], list[int]]:
        """The bytes held at each moment; those kept on for later passes; the fullest's tensors."""
        moments, tensors = self.moments, self.tensors
        load, crossing = [0] * (len(moments) + 1), [0] * (len(moments) + 1)
        starting: list[list[int]] = [[] for _ in moments]  # sizes, by a pass's first moment
        for span in spans:
            born, dies = moments[span[1]].its_pass, moments[span[2]].its_pass
            if born is not dies:  # it is there from the start of one loop to the end of another
                span[1:] = born.start, dies.stop - 1
                starting[born.start].append(tensors[span[0]].size)
        for number, first, last in spans:
            size, dies, end = tensors[number].size, moments[last].its_pass, last + 1
            if first < dies.start:
                if size in starting[dies.start]:  # a tensor of its size takes over its bytes
                    starting[dies.start].remove(size)
                    end = dies.start
                size *= self.grains
                crossing[first] += size
                crossing[dies.start] -= size
            load[first] += size
            load[end] -= size
        loads = list(accumulate(load))
        fullest = loads.index(max(loads))
        crowded = [number for number, first, last in spans if first <= fullest <= last]
        return loads, list(accumulate(crossing)), crowded


def _moments(
    program: Program, number: dict[Tensor, int], layers: list[list[Step]], first: int
) -> list[Moment]:
    """Those of one pass, which has these steps for each of its layers."""
    its_pass, moments = range(first, first + len(layers)), []
    forward: list[int] = []
    for steps in layers:
        made = [tensor for step in steps for tensor in step.outputs if tensor in number]
        needed = {n for step in steps for n in _sources(program, number, step)[0]}
        unwanted = tuple(forward) if steps and steps[0] is program.first_backward else ()
        outputs = tuple(number[tensor] for tensor in made)
        moments.append(Moment(its_pass, tuple(sorted(needed - {*outputs})), outputs, unwanted))
        forward += [number[tensor] for tensor in made if tensor.kind != "gradients"]
    return moments


def _norm(sizes: list[int]) -> float:
    """The 8-norm, a smooth maximum. Square roots are exactly rounded, so all machines agree."""
    return sqrt(sqrt(sqrt(sum([size**8 for size in sizes]))))


def _sources(program: Program, number: dict[Tensor, int], step: Step) -> tuple[Numbers, float]:
    """The storable tensors that a step depends on, and the cost of getting from them through it.

    Cheap steps on the way count once each, however many paths lead to them.
    """
    sources: dict[int, None] = {}  # a set that keeps its order
    cost, seen, waiting = 0.0, {step}, [step]
    while waiting:
        step = waiting.pop()
        cost += step.cost
        for tensor in step.inputs:
            if tensor in number:
                sources[number[tensor]] = None
            elif tensor.per_sample and (writer := program.writer[tensor]) not in seen:
                seen.add(writer)
                waiting.append(writer)
    return tuple(sources), cost


@lru_cache(maxsize=8)
def proposals(sketch: Sketch, recompute: bool, spill: bool) -> list[Proposal]:
    """Choices that store less and less, and take longer and longer."""
    # Allowing spills must never make a plan worse, so the proposals without any stay.
    found = proposals(sketch, recompute, False) if spill else []
    count = sum(tensor.can_recompute for tensor in sketch.tensors)
    fresh = _greedy(sketch, recompute, spill) if count <= DEEP else []
    fresh += _evenly_spaced(sketch, recompute and count > 0, spill)
    return found + [one for one in fresh if not spill or one.cost.traffic]


def _greedy(sketch: Sketch, recompute: bool, spill: bool) -> list[Proposal]:
    """Recompute or spill the tensor that saves most memory for its time, and repeat.

    Returns the choices reached along the way, by falling peak.
    """
    search = _Search(sketch, recompute, spill)
    first = last = search.cost.peak
    found = []
    while search.advance():
        if _saves_enough(search.cost.peak, last, first):
            found.append(search.proposal())
            last = search.cost.peak
    if search.cost.peak < last:
        found.append(search.proposal())
    return found


def _saves_enough(peak: int, last: int, first: int) -> bool:
    return peak < last * (LEAST_SAVING if peak > SMALL_PEAK * first else 0.5)


def _evenly_spaced(sketch: Sketch, recompute: bool, spill: bool) -> list[Proposal]:
    """Try a few dozen regular patterns, and return those that no quicker one beats, by peak."""
    keeping = sketch.start()
    patterns = _segmented(sketch) if recompute else [keeping]
    if spill:
        patterns = [
            [SPILL if choice == KEEP else choice for choice in pattern]
            for pattern in (keeping, *patterns)
        ]
    # Early tensors are held longest, so giving up only those saves most for the time.
    forward = max((n for n, t in enumerate(sketch.tensors) if t.can_recompute), default=0)
    ends = [forward * share // SHARES for share in range(1, SHARES)]
    patterns += [patterns[0][:end] + keeping[end:] for end in ends]
    tried = [sketch.proposal(pattern) for pattern in patterns]
    tried = [one for one in tried if one.cost.arithmetic <= MOST_ARITHMETIC * sketch.base]
    first = last = sketch.cost_of(keeping).peak
    least = min((one.cost.peak for one in tried), default=first)
    found = []
    for one in sorted(tried, key=lambda one: (one.cost.time, one.cost.peak)):
        if _saves_enough(one.cost.peak, last, first) or least == one.cost.peak < last:
            found.append(one)
            last = one.cost.peak
    return found


def _segmented(sketch: Sketch) -> list[list[str]]:
    """Cut the net into segments of equal bytes, and keep only what crosses from one to the next.

    The first pattern rebuilds all the rest, a segment at a time. The others store only some of
    each segment as they do, and recompute the tensors in between.
    """
    tensors = sketch.tensors
    place = list(accumulate(tensor.size * tensor.can_recompute for tensor in tensors))
    reach = place.copy()  # the place of the last tensor that is made again from each
    for number, tensor in enumerate(tensors):
        for parent in tensor.parents if tensor.can_recompute else ():
            reach[parent] = place[number]

    def pattern(segment: int, stride: int) -> list[str]:
        choices = sketch.start()
        for number, (start, end) in enumerate(zip(place, reach, strict=True)):
            if tensors[number].can_recompute and start // segment == end // segment:
                stored = stride == 1 or start // (stride * usual) != end // (stride * usual)
                choices[number] = REBUILD if stored else RECOMPUTE
        return choices

    def leanest(stride: int) -> list[str]:
        """In a plain chain, segments of sqrt(count * stride) tensors hold least."""
        strides = isqrt(count // stride) + 1
        lengths = (strides - strides // 3, strides, strides * 3 // 2, strides * 2, count + 1)
        patterns = (pattern(length * stride * usual, stride) for length in lengths)
        return min(patterns, key=lambda choices: sketch.cost_of(choices).peak)

    count = sum(tensor.can_recompute for tensor in tensors)
    usual = ceil_div(place[-1], count)  # the bytes of an average tensor
    return [leanest(stride) for stride in (1, *STRIDES)]


class _Search:
    def __init__(self, sketch: Sketch, recompute: bool, spill: bool) -> None:
        self.sketch, self.choices = sketch, sketch.start()
        self.cost = sketch.cost_of(self.choices)
        self.moves = [
            [REBUILD, RECOMPUTE] * (recompute and tensor.can_recompute) + [SPILL] * spill
            for tensor in sketch.tensors
        ]
        self.made = 0  # moves so far
        self.gains: dict[tuple[int, str], float] = {}  # of each tensor and move, when last tried
        self.tried: dict[tuple[int, str], int] = {}  # and when that was

    def advance(self) -> bool:
        """Change the choice for one tensor, the best there is. False if no change helps."""
        tensors = self.sketch.tensors
        crowded = [number for number in self.cost.crowded if not tensors[number].forced]
        crowded.sort(key=lambda number: -tensors[number].size)
        trials = [(n, move) for n in crowded for move in self.moves[n] if move != self.choices[n]]
        trials.sort(key=self._expected_gain, reverse=True)
        best, best_gain = None, 0.0
        for trial in trials:
            number, move = trial
            small = tensors[number].size < SMALL_TENSOR * tensors[crowded[0]].size
            if best and (small or self._expected_gain(trial) < best_gain):
                continue
            choices = self.choices.copy()
            choices[number] = move
            cost = self.sketch.cost_of(choices)
            self.gains[trial], self.tried[trial] = self._gain(cost), self.made
            if self.gains[trial] > best_gain:
                best, best_gain = (choices, cost), self.gains[trial]
        if best:
            self.choices, self.cost = best
            self.made += 1
        return best is not None

    def proposal(self) -> Proposal:
        """The choices so far, less those that cost time and no longer lower the peak."""
        choices, cost, tensors = self.choices, self.cost, self.sketch.tensors
        for number, tensor in enumerate(tensors):
            kept_is_too_much = choices[number] == SPILL and tensor.size > cost.peak
            if choices[number] == KEEP or tensor.forced or kept_is_too_much:
                continue
            trial = choices.copy()
            trial[number] = KEEP
            lighter = self.sketch.cost_of(trial)
            if lighter.peak <= cost.peak and lighter.time < cost.time:
                choices, cost = trial, lighter
        return self.sketch.proposal(choices)

    def _expected_gain(self, trial: tuple[int, str]) -> float:
        """What the move gained when last tried; unlimited if that was too long ago to trust."""
        recent = trial in self.tried and self.made - self.tried[trial] <= REMEMBERED_FOR
        return self.gains[trial] if recent else inf

    def _gain(self, cost: Cost) -> float:
        """Memory saved for each unit of time lost."""
        if cost.arithmetic > MOST_ARITHMETIC * self.sketch.base:
            return 0.0
        delay = max(cost.time - self.cost.time, LEAST_DELAY * self.sketch.base)
        return (self.cost.pressure - cost.pressure) / delay
