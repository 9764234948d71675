"""Chooses which tensors to recompute or spill, so that less is stored for the backward steps.

Dropping activations and making them again in the backward pass is from Chen, Xu, Zhang and
Guestrin, "Training Deep Nets with Sublinear Memory Cost" (2016), arXiv:1604.06174. They keep one
activation in about sqrt(n), evenly spaced. Here tensors differ in size and cost, so unless the net
is very deep a greedy search is tried as well.

The searches try thousands of choices, so the scheduler's `walk` goes through a `Sketch`, which has
one step for each layer. Their results are only proposals, which the planner schedules and packs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, count, groupby
from math import inf, isqrt, sqrt
from typing import Any, NamedTuple

from minnet.engine.grains import power_of_two
from minnet.engine.program import Program
from minnet.engine.schedule import KEEP, REBUILD, RECOMPUTE, SPILL
from minnet.engine.scheduler import walk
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

Choices = Mapping[str, str]  # by tensor name; the rest are kept


@dataclass
class Proposal:
    """Some choices, with the memory and time that they lead to for one sample."""

    choices: Choices
    crossing: int  # the most bytes stored between one pass and the next
    peak: int  # the most stored at any moment, with those between passes counted for the batch
    pressure: float  # a smooth peak, which also falls when a nearly fullest moment gets emptier
    arithmetic: float  # operations, with those that are repeated
    traffic: float  # bytes to and from the spill store
    time: float  # of both, in operations
    crowded: list[str]  # the tensors stored at the fullest moment


class RoughStep(NamedTuple):
    """Several steps as one. Their cheap outputs, which are never stored, are left out."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cost: float
    cheap: bool = False


class Sketch:
    """A program for one sample, reduced to the tensors that could be stored for a later step.

    It has a step for each layer's forward and backward, or for each short pass.
    """

    def __init__(self, program: Program, forced: Choices) -> None:
        made = (tensor for tensor in program.writer if tensor.per_sample)
        stored = dict.fromkeys(t for t in made if t.name in forced or t not in program.cheap)
        self.forced, self.size = forced, {tensor.name: tensor.nbytes for tensor in stored}
        self.repeatable = [tensor.name for tensor in stored if program.can_recompute(tensor)]
        self.writer = {
            t.name: _rough(program, stored, [program.writer[t]])._replace(outputs=(t.name,))
            for t in stored
        }
        layers = [_by_layer(steps, len(program.passes) > 1) for steps in program.passes]
        self.passes = [[_rough(program, stored, layer) for layer in one] for one in layers]
        self.pass_of: list[range] = []  # for each step: the numbers of all those in its pass
        for one in layers:
            start = len(self.pass_of)
            self.pass_of += [range(start, start + len(one))] * len(one)
        # Where backward begins within a short pass, it is taken to begin with the next.
        pairs = zip(chain(*layers), chain(*self.passes), strict=True)
        back = ((layer[0], rough) for layer, rough in pairs if layer and layer[0].backward)
        first, rough = next(back, (None, None))
        self.first_backward: RoughStep | None = rough
        turning = program.turning if first is program.first_backward else []
        self.turning = [tensor.name for tensor in turning if tensor in stored]
        # About how many times more room a tensor takes if it outlives its pass
        heads = [one[0][0] for one in layers if len(one) > 1 and len(layers) > 1]
        in_flight = min((program.grain[step] * step.band_share for step in heads), default=inf)
        self.grains = power_of_two(program.batch / in_flight)
        self.has_long_pass = any(len(steps) > 1 for steps in self.passes)
        self.base = program.cost  # the arithmetic if nothing is repeated
        self.spill_cost = BAND_SPILL_COST if program.banded else SPILL_COST
        # A device queues its copies anyway, and within one pass a load must follow its spill.
        self.can_overlap = program.xp.threaded and len(program.passes) > 1

    def __eq__(self, other: object) -> bool:
        """Programs for many batch sizes have equal sketches, and so share their proposals."""
        return isinstance(other, Sketch) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.base)

    def propose(self, choices: Choices) -> Proposal:
        """Count the bytes and the work. Choices with no effect are left out; the user's hold."""
        choices, missed = {**choices, **self.forced}, set[str]()
        held: dict[str, list[Any]] = {}  # the latest span of each tensor in the arena
        spans: list[list[Any]] = []  # [tensor, first step, last step]
        now, arithmetic, traffic = 0, self.base, 0
        for _, role, what in walk(self, choices, self.turning, held):
            if role == "load":
                traffic += self.size[what] * (1 if what in missed else 2)  # it was written once
            else:
                for name in what.inputs:
                    held[name][2] = now
            made = (what,) if role == "load" else what.outputs
            for name in made:
                held[name] = span = [name, now, now]
                spans.append(span)
            if role == "compute":
                now += 1
            else:
                arithmetic += what.cost if role == "recompute" else 0
                missed.update(made)
        loads, crossing, crowded = self._measure([span for span in spans if span[1] < span[2]])
        waiting = self.spill_cost * traffic * (OVERLAPPED if self.can_overlap else 1)
        return Proposal(
            choices={n: choice for n, choice in choices.items() if n in missed or n in self.forced},
            crossing=max(crossing) // self.grains,
            peak=max(loads),
            pressure=_norm(loads) + _norm(crossing),
            arithmetic=arithmetic,
            traffic=traffic,
            time=arithmetic + waiting,
            crowded=crowded,
        )

    def _measure(self, spans: list[list[Any]]) -> tuple[list[int], list[int], list[str]]:
        """The bytes held at each step; those kept on for later passes; the fullest's tensors."""
        pass_of = self.pass_of
        load, crossing = [0] * (len(pass_of) + 1), [0] * (len(pass_of) + 1)
        starting: list[list[int]] = [[] for _ in pass_of]  # sizes, by a pass's first step
        for span in spans:
            born, dies = pass_of[span[1]], pass_of[span[2]]
            if born is not dies:  # it is there from the start of one loop to the end of another
                span[1:] = born.start, dies.stop - 1
                starting[born.start].append(self.size[span[0]])
        for name, first, last in spans:
            size, dies, end = self.size[name], pass_of[last], last + 1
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
        crowded = [name for name, first, last in spans if first <= fullest <= last]
        return loads, list(accumulate(crossing)), crowded


def _by_layer(steps: list[Step], one_of_several: bool) -> list[list[Step]]:
    """A pass's loop, cut into each layer's forward or backward steps unless it is short."""
    looped = [step for step in steps if step.looped]
    layers = [list(run) for _, run in groupby(looped, lambda step: (step.layer, step.backward))]
    return [looped] if one_of_several and len(layers) <= SHORT_PASS else layers


def _rough(program: Program, stored: Mapping[Tensor, None], steps: list[Step]) -> RoughStep:
    """With the cheap steps that lead to them, each counted once however many paths it is on."""
    inputs, outputs = set(), [t.name for step in steps for t in step.outputs if t in stored]
    cost, seen, waiting = 0.0, set(steps), steps.copy()
    while waiting:
        step = waiting.pop()
        cost += step.cost
        for tensor in step.inputs:
            if tensor in stored:
                inputs.add(tensor.name)
            elif tensor.per_sample and (writer := program.writer[tensor]) not in seen:
                seen.add(writer)
                waiting.append(writer)
    return RoughStep(tuple(sorted(inputs.difference(outputs))), tuple(outputs), cost)


def _norm(sizes: list[int]) -> float:
    """The 8-norm, a smooth maximum. Square roots are exactly rounded, so all machines agree."""
    return sqrt(sqrt(sqrt(sum([size**8 for size in sizes]))))


@lru_cache(maxsize=8)
def proposals(sketch: Sketch, recompute: bool, spill: bool) -> list[Proposal]:
    """Choices that store less and less, and take longer and longer."""
    # Allowing spills must never make a plan worse, so the proposals without any stay.
    found = proposals(sketch, recompute, False) if spill else []
    fresh = []
    if len(sketch.repeatable) <= DEEP:
        reached = _worth_trying(sketch, list(_greedy(sketch, recompute, spill)))
        fresh += [_pruned(sketch, one) for one in reached]
    fresh += _worth_trying(sketch, _evenly_spaced(sketch, recompute, spill))
    return found + [one for one in fresh if not spill or one.traffic]


def _worth_trying(sketch: Sketch, tried: list[Proposal]) -> list[Proposal]:
    """Those that need clearly less than any before them, and the one that needs least."""
    first = last = sketch.propose({}).peak
    least, found = min((one.peak for one in tried), default=first), []
    for one in tried:
        enough = LEAST_SAVING if one.peak > SMALL_PEAK * first else 0.5
        if one.peak < enough * last or least == one.peak < last:
            found.append(one)
            last = one.peak
    return found


def _greedy(sketch: Sketch, recompute: bool, spill: bool) -> Iterator[Proposal]:
    """Recompute or spill the tensor that saves most memory for its time, until none helps."""
    now = sketch.propose({})
    tried: dict[tuple[str, str], tuple[int, float]] = {}  # a move's last turn, and its gain then
    for turn in count():
        crowded = [name for name in now.crowded if name not in sketch.forced]
        crowded.sort(key=lambda name: -sketch.size[name])
        hopes = {}  # a move is expected to gain what it did, unless that was too long ago to trust
        for name in crowded:
            again = [REBUILD, RECOMPUTE] * (recompute and name in sketch.repeatable)
            for choice in again + [SPILL] * spill:
                when, gain = tried.get((name, choice), (turn, inf))
                if choice != now.choices.get(name):
                    hopes[name, choice] = gain if turn - when <= REMEMBERED_FOR else inf
        best, best_gain = None, 0.0
        for (name, choice), hope in sorted(hopes.items(), key=lambda item: -item[1]):
            small = sketch.size[name] < SMALL_TENSOR * sketch.size[crowded[0]]
            if best and (small or hope < best_gain):
                continue
            trial = sketch.propose({**now.choices, name: choice})
            delay = max(trial.time - now.time, LEAST_DELAY * sketch.base)
            affordable = trial.arithmetic <= MOST_ARITHMETIC * sketch.base
            gain = affordable * (now.pressure - trial.pressure) / delay
            tried[name, choice] = turn, gain
            if gain > best_gain:
                best, best_gain = trial, gain
        if not best:
            return
        yield (now := best)


def _pruned(sketch: Sketch, proposal: Proposal) -> Proposal:
    """Without the choices that cost time and no longer lower the peak."""
    for name, size in sketch.size.items():
        choice = proposal.choices.get(name)
        if choice and not (choice == SPILL and size > proposal.peak):
            trial = sketch.propose({**proposal.choices, name: KEEP})
            if trial.peak <= proposal.peak and trial.time < proposal.time:
                proposal = trial
    return proposal


def _evenly_spaced(sketch: Sketch, recompute: bool, spill: bool) -> list[Proposal]:
    """A few dozen regular patterns, the quickest first."""
    names = list(sketch.size)
    patterns: list[Choices] = [{}]
    if recompute and sketch.repeatable:
        patterns = [_segmented(sketch, stride) for stride in (1, *STRIDES)]
    if spill:
        patterns = [{**dict.fromkeys(names, SPILL), **pattern} for pattern in ({}, *patterns)]
    # Early tensors are held longest, so giving up only those saves most for the time.
    forward = names.index(sketch.repeatable[-1]) if sketch.repeatable else 0
    for end in (forward * share // SHARES for share in range(1, SHARES)):
        patterns.append({name: patterns[0].get(name, KEEP) for name in names[:end]})
    tried = sorted(map(sketch.propose, patterns), key=lambda one: (one.time, one.peak))
    return [one for one in tried if one.arithmetic <= MOST_ARITHMETIC * sketch.base]


def _segmented(sketch: Sketch, stride: int) -> Choices:
    """Cut the net into segments of equal bytes, and keep only what crosses from one to the next.

    The rest is rebuilt a segment at a time. Of that, one tensor in `stride` is stored, and those in
    between are recomputed. In a plain chain, segments of sqrt(tensors * stride) hold least.
    """
    repeatable = set(sketch.repeatable)
    sizes = (size * (name in repeatable) for name, size in sketch.size.items())
    place = dict(zip(sketch.size, accumulate(sizes), strict=True))
    # The place of the last tensor that is made again from each
    reach = place | {
        p: place[name] for name in sketch.repeatable for p in sketch.writer[name].inputs
    }
    apart = stride * ceil_div(max(place.values()), len(repeatable))  # bytes, between stored ones

    def pattern(segment: int) -> Choices:
        inside = (n for n in sketch.repeatable if place[n] // segment == reach[n] // segment)
        return {
            n: REBUILD if stride == 1 or place[n] // apart != reach[n] // apart else RECOMPUTE
            for n in inside
        }

    usual = isqrt(len(repeatable) // stride) + 1
    lengths = (usual - usual // 3, usual, usual * 3 // 2, usual * 2, len(repeatable) + 1)
    return min(
        (pattern(length * apart) for length in lengths), key=lambda p: sketch.propose(p).peak
    )
