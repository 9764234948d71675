"""Lists the ways to run a program, by their estimated time. None of them changes its result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from minnet.engine.choices import OVERLAPPED, Proposal, Sketch, proposals
from minnet.engine.program import Program
from minnet.engine.schedule import KEEP, SPILL, Policy, Schedule

HALF_THE_THREADS = 1.7  # a batch takes so many times as long with half the threads
SMALLEST_CHUNKS = 1.05  # and with chunks of one grain, or one that is too large for the cache
REMAKING_CHEAP = 1.02  # and if activations are made again for backward
SKETCH_ERROR = 0.95  # a schedule needs at least this share of what its sketch stores


@dataclass(eq=False)
class Candidate:
    """A policy, with what is known of it so far."""

    policy: Policy
    slowdown: float = 1.0  # estimated time, against the first candidate's
    lower_bound: int = 0  # an estimate of the bytes that it needs at least
    smallest: "Candidate | None" = None  # the same choices with the least working space
    schedule: Schedule | None = None
    live_peak: int | None = None


class Candidates:
    """A program's policies, from the fastest to the slowest, each made when it is first needed.

    The first keeps everything. Then come smaller chunks, and then, by estimated time, fewer threads
    and the `proposals` of choices.py, each of which names tensors to recompute or spill.
    """

    def __init__(self, program: Program, most: Policy, recompute: bool, spill: bool) -> None:
        self.program, self.forced, self.means = program, most.choices, (recompute, spill)
        tensors = [t for step in program.steps for t in step.tensors() if t.per_sample]
        self._one_chunk = program.batch * max((tensor.nbytes for tensor in tensors), default=0)
        policy = replace(
            most,
            chunk_bytes=min(most.chunk_bytes, self._one_chunk),
            remake_cheap=any(choice != KEEP for choice in self.forced.values()),
            overlap=SPILL in self.forced.values() and program.xp.threaded,
        )
        self.first = Candidate(policy)

    def __iter__(self) -> Iterator[Candidate]:
        yield self.first
        yield from self._smaller_chunks
        yield from self._slower

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch(self.program, self.forced)

    @cached_property
    def _smaller_chunks(self) -> list[Candidate]:
        """Smaller chunks cost next to nothing while each thread has a grain or a part of one."""
        program, threads = self.program, self.first.policy.threads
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
        least = self._lower_bound(self.sketch.propose({}))
        return [Candidate(policy, lower_bound=least) for policy in policies]

    @cached_property
    def keeping(self) -> list[Candidate]:
        """Those that keep every tensor, but for the ones that the user has forced."""
        return self._variants(self._smaller_chunks[-1].policy, self.sketch.propose({}))

    @cached_property
    def _slower(self) -> list[Candidate]:
        """Those that give up threads, recompute or spill, by estimated time."""
        program, sketch, found = self.program, self.sketch, self.keeping[1:]
        usual, stores = self._smaller_chunks[-1].policy, len(program.passes) > 1
        choices = proposals(sketch, *self.means) if stores or program.first_backward else []
        if sketch.has_long_pass and (stores or program.first_backward) and any(self.means):
            usual, choices = replace(usual, remake_cheap=True), [sketch.propose({}), *choices]
        policies = [usual]
        # If the sums outweigh the samples, one chunk may take least: each sum then leaves at once.
        sums = sum(total.nbytes for step in program.steps for total in step.totals)
        can_leave = sketch.has_long_pass and not (program.shared or program.banded)
        if can_leave and sums > self._one_chunk > usual.chunk_bytes:
            policies.append(replace(usual, chunk_bytes=self._one_chunk))
        for proposal in choices:
            for policy in policies:
                variants = self._variants(policy, proposal)
                for candidate in variants[:-1]:
                    candidate.smallest = variants[-1]
                found += variants
        return sorted(found, key=lambda candidate: candidate.slowdown)

    def _lower_bound(self, proposal: Proposal) -> int:
        """About the bytes that it stores between passes. What the user forces is always tried."""
        if self.forced and proposal.choices == self.forced:
            return 0
        return int(SKETCH_ERROR * proposal.crossing) * self.program.batch

    def _variants(self, policy: Policy, proposal: Proposal) -> list[Candidate]:
        """One proposal with fewer filters, threads and samples in flight, in turn."""
        base, least, found = self.sketch.base, self._lower_bound(proposal), []
        stays_whole = policy.chunk_bytes > self._smaller_chunks[-1].policy.chunk_bytes
        policy = replace(policy, choices=proposal.choices)
        # Both are times, as multiples of that of the arithmetic with nothing repeated.
        arithmetic = proposal.arithmetic / base * (SMALLEST_CHUNKS if stays_whole else 1)
        arithmetic *= REMAKING_CHEAP if policy.remake_cheap > self.first.policy.remake_cheap else 1
        waiting = self.sketch.spill_cost * proposal.traffic / base
        while True:
            for per_chunk, factor in self._filter_factors.items():
                for overlap in (True, False) if waiting and self.sketch.can_overlap else (False,):
                    variant = replace(policy, filters_per_chunk=per_chunk, overlap=overlap)
                    slowdown = arithmetic * factor + waiting * (OVERLAPPED if overlap else 1)
                    found.append(Candidate(variant, slowdown, least))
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
            if step.looped and tensor in program.cheap and not tensor.per_sample
        ]
        return {False: 1.0, True: 1 + sum(costs) / self.sketch.base} if costs else {False: 1.0}
