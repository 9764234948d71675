"""Lists the ways to run a program, by their estimated time. None of them changes its result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from minnet.advice import phrase
from minnet.engine.choices import OVERLAPPED, Proposal, Sketch, proposals
from minnet.engine.program import Program
from minnet.engine.schedule import KEEP, REBUILD, RECOMPUTE, SPILL, Policy
from minnet.errors import UsageError

HALF_THE_THREADS = 1.7  # a batch takes so many times as long with half the threads
SMALLEST_CHUNKS = 1.05  # and with chunks of one grain, or one that is too large for the cache
REMAKING_CHEAP = 1.02  # and if activations are made again for backward
SKETCH_ERROR = 0.95  # a schedule needs at least this share of what its sketch stores


@dataclass(frozen=True)
class Allowed:
    """The user's limits on the planner: the most threads and bytes, and which means it may use."""

    threads: int
    chunk_bytes: int
    recompute: bool = True
    spill: bool = False
    forced: Mapping[str, str] = field(default_factory=dict)  # the user's choices, by tensor name
    run_ahead: bool = True


@dataclass(eq=False)
class Candidate:
    """A policy, with what is known of it before it is scheduled."""

    policy: Policy
    slowdown: float = 1.0  # estimated time, against the first candidate's
    lower_bound: int = 0  # an estimate of the bytes that it needs at least
    smallest: "Candidate | None" = None  # the same choices with the least working space


class Candidates:
    """A program's policies, from the fastest to the slowest, each made when it is first needed.

    The first keeps everything. Then come smaller chunks, and then, by estimated time, fewer threads
    and the `proposals` of choices.py, each of which names tensors to recompute or spill.
    """

    def __init__(self, program: Program, allowed: Allowed) -> None:
        self.program, self.allowed = program, allowed
        forced = allowed.forced
        if forced:
            _check_forced(program, self.sketch, forced)
        tensors = [t for step in program.steps for t in step.tensors() if t.per_sample]
        self._one_chunk = program.batch * max((tensor.nbytes for tensor in tensors), default=0)
        policy = Policy(
            min(allowed.chunk_bytes, self._one_chunk),
            allowed.threads,
            forced,
            remake_cheap=any(choice != KEEP for choice in forced.values()),
            run_ahead=allowed.run_ahead,
            overlap=SPILL in forced.values() and program.xp.threaded,
        )
        self.first = Candidate(policy)

    def __iter__(self) -> Iterator[Candidate]:
        yield self.first
        yield from self._smaller_chunks
        yield from self._slower

    @cached_property
    def sketch(self) -> Sketch:
        """The program as plain sizes and costs, to estimate a choice without scheduling it."""
        return Sketch.of(self.program, self.allowed.forced)

    @cached_property
    def _smaller_chunks(self) -> list[Candidate]:
        """Smaller chunks cost next to nothing while each thread has a grain or a part of one."""
        program, threads = self.program, self.allowed.threads
        shares = [
            program.grain[step] * tensor.nbytes // min(program.parts[step], threads)
            for step in program.steps
            for tensor in step.tensors()
            if tensor.per_sample and tensor.kind != "scratch"
        ]
        enough = threads * min(max(shares, default=0), program.xp.grain_bytes)
        policies = [replace(self.first.policy, run_ahead=False)]
        while (size := policies[-1].chunk_bytes) > enough:
            policies.append(replace(policies[-1], chunk_bytes=max(enough, size // 2)))
        return [Candidate(policy, lower_bound=self._least_kept) for policy in policies]

    @cached_property
    def _as_forced(self) -> Proposal:
        return self.sketch.proposal(self.sketch.start())

    @property
    def _least_kept(self) -> int:
        """What the user forces is always tried."""
        return 0 if self.allowed.forced else self._lower_bound(self._as_forced)

    @cached_property
    def keeping(self) -> list[Candidate]:
        """Those that keep every tensor, but for the ones that the user has forced."""
        policy = self._smaller_chunks[-1].policy
        return self._variants(policy, self._as_forced, self._least_kept)

    @cached_property
    def _slower(self) -> list[Candidate]:
        """Those that give up threads, recompute or spill, by estimated time."""
        program, allowed, found = self.program, self.allowed, self.keeping[1:]
        if not (program.first_backward or len(program.passes) > 1):
            return sorted(found, key=lambda candidate: candidate.slowdown)
        usual = self._smaller_chunks[-1].policy
        choices = proposals(self.sketch, allowed.recompute, allowed.spill)
        if self.sketch.has_long_pass and (allowed.recompute or allowed.spill):
            usual, choices = replace(usual, remake_cheap=True), [self._as_forced, *choices]
        policies = [usual]
        if self._sums_outweigh_samples:
            policies.append(replace(usual, chunk_bytes=self._one_chunk))
        for proposal in choices:
            for policy in policies:
                variants = self._variants(policy, proposal, self._lower_bound(proposal))
                for candidate in variants[:-1]:
                    candidate.smallest = variants[-1]
                found += variants
        return sorted(found, key=lambda candidate: candidate.slowdown)

    @property
    def _sums_outweigh_samples(self) -> bool:
        """Then one large chunk may take least, since each sum can leave as soon as it is made."""
        program = self.program
        sums = sum(total.nbytes for step in program.steps for total in step.totals)
        can_leave = self.sketch.has_long_pass and not (program.shared or program.banded)
        return can_leave and sums > self._one_chunk > self._smaller_chunks[-1].policy.chunk_bytes

    def _lower_bound(self, proposal: Proposal) -> int:
        """An estimate of the bytes that it stores between passes, which any schedule must hold."""
        return int(SKETCH_ERROR * proposal.cost.crossing) * self.program.batch

    def _variants(self, policy: Policy, proposal: Proposal, lower_bound: int) -> list[Candidate]:
        """One proposal with fewer filters, threads and samples in flight, in turn."""
        base, found = self.sketch.base, []
        stays_whole = policy.chunk_bytes > self._smaller_chunks[-1].policy.chunk_bytes
        policy = replace(policy, choices=proposal.choices, overlap=False)
        # Both are times, as multiples of that of the arithmetic with nothing repeated.
        arithmetic = proposal.cost.arithmetic / base * (SMALLEST_CHUNKS if stays_whole else 1)
        arithmetic *= REMAKING_CHEAP if policy.remake_cheap > self.first.policy.remake_cheap else 1
        waiting = self.sketch.spill_cost * proposal.cost.traffic / base
        can_overlap = waiting and self.sketch.can_overlap
        while True:
            for per_chunk, factor in self._filter_factors.items():
                for overlap in (True, False) if can_overlap else (False,):
                    variant = replace(policy, filters_per_chunk=per_chunk, overlap=overlap)
                    slowdown = arithmetic * factor + waiting * (OVERLAPPED if overlap else 1)
                    found.append(Candidate(variant, slowdown, lower_bound))
            if policy.threads > 1:
                size = policy.chunk_bytes // (1 if stays_whole else 2)
                policy = replace(policy, threads=policy.threads // 2, chunk_bytes=size)
                arithmetic *= HALF_THE_THREADS
            elif policy.chunk_bytes and not stays_whole:
                policy = replace(policy, chunk_bytes=0)
                arithmetic *= SMALLEST_CHUNKS
            else:
                return found

    @cached_property
    def _filter_factors(self) -> dict[bool, float]:
        """How much longer a batch takes, by whether each chunk transforms the filters again."""
        program = self.program
        costs = [
            program.writer[tensor].cost / (program.grain[step] * step.band_share)
            for step in program.steps
            for tensor in step.inputs
            if step.looped and program.is_cheap(tensor) and not tensor.per_sample
        ]
        return {False: 1.0, True: 1 + sum(costs) / self.sketch.base} if costs else {False: 1.0}


def _check_forced(program: Program, sketch: Sketch, forced: Mapping[str, str]) -> None:
    tensors = {tensor.name: tensor for tensor in sketch.tensors}
    option = phrase("force", "--force")
    for name, choice in forced.items():
        if choice not in (KEEP, REBUILD, RECOMPUTE, SPILL):
            raise UsageError(
                option + f': {choice!r} is not "{KEEP}", "{REBUILD}", "{RECOMPUTE}" or "{SPILL}"'
            )
        if name not in tensors:
            names = ", ".join(tensor.name for tensor in program.writer if tensor.per_sample)
            raise UsageError(option + f": {name!r} is not one of {names}")
        if choice in (REBUILD, RECOMPUTE) and not tensors[name].can_recompute:
            raise UsageError(option + f": {name} can be kept or spilled, but not made again")
