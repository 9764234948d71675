"""Cuts a list of steps into passes, and fixes how many samples each kernel call gets.

All that affects rounding is decided here and in grains.py, from shapes alone. Nothing here
knows the budget or the number of threads, which is why neither can change a result.
"""

from itertools import groupby

from minnet.backend import Backend
from minnet.engine.grains import grain_for, parts_for
from minnet.engine.steps import Step, Tensor


class Program:
    """Steps for a batch of `samples`, cut into `passes`, with their grains and parts.

    `chunk_size` is the user's limit on the samples in flight. If the batch is `shared` with other
    processes, each pass's sums are added to theirs when its loop ends.

    If no step waits for a sum over the batch, each sample can go through all the passes before the
    next begins, and nothing is stored for the others. A program runs so, `one_by_one`, if it is
    asked to or if it takes bands. `batch` is the samples that go through the passes together.
    """

    def __init__(
        self,
        name: str,
        steps: list[Step],
        xp: Backend,
        samples: int,
        chunk_size: int | None = None,
        one_by_one: bool = False,
        shared: bool = False,
    ) -> None:
        self.name, self.xp, self.samples, self.chunk_size = name, xp, samples, chunk_size
        self.steps, self.shared = steps, shared
        self.writer = _writers(steps)
        by_sums = _cut(steps)
        self.passes = [part for one in by_sums for part in _split_by_bands(one)]
        self.after_loop = {step for one in self.passes for step in one if not step.looped}
        self.first_backward = next((s for s in steps if s.backward and s.looped), None)
        self.turning = _turning(self.passes, self.first_backward)
        self.per_batch = {t.root: t.per_batch for s in steps for t in s.tensors() if t.per_batch}
        self.cost = max(1.0, sum(step.cost for step in steps if step.looped))  # for one sample
        self.banded = any(step.band_rows for step in steps)
        self.one_by_one = len(by_sums) == 1 and (one_by_one or self.banded)
        self.batch = 1 if self.one_by_one else samples
        self.pinned = _pinned(steps, self.writer) if self.banded else set()  # never recomputed
        # Made again by each pass, and not stored between passes, unless the user forces that
        self.cheap = {t for t, step in self.writer.items() if step.cheap and t not in self.pinned}
        self.grain = dict.fromkeys(steps, 1)
        for one in self.passes:
            loop = [step for step in one if step.looped]
            self.grain.update(dict.fromkeys(loop, grain_for(loop, xp, self.batch, chunk_size)))
        self.parts = {step: parts_for(step, xp, self.batch, self.grain[step]) for step in steps}
        # Refuse now any array that is too large for one call on this backend.
        for step, grain in self.grain.items():
            for tensor in step.tensors():
                share = step.band_share if tensor.band_rows else grain if tensor.per_sample else 1
                xp.check_size(tensor.name, int(tensor.size * share))
            for scratch in step.scratch.values():
                xp.check_size(f"{step.name} scratch", scratch.size * min(grain, scratch.samples))

    def can_recompute(self, tensor: Tensor) -> bool:
        step = self.writer[tensor]
        return not (step.backward or step.transfer or step.sums or tensor in self.pinned)


def _writers(steps: list[Step]) -> dict[Tensor, Step]:
    """The step that makes each tensor. Recomputing a tensor means repeating that one step."""
    writers: dict[Tensor, Step] = {}
    for step in steps:
        for tensor in step.outputs + step.totals:
            if writers.setdefault(tensor, step) is not step:
                raise ValueError(
                    f"{tensor.name} is written by both {writers[tensor].name} and {step.name}. "
                    "Give each step a tensor of its own, and add them in a third step."
                )
    return {tensor: step for tensor, step in writers.items() if tensor in step.outputs}


def _turning(passes: list[list[Step]], first_backward: Step | None) -> list[Tensor]:
    """What the forward steps make in the pass that turns back, and it could do without a while."""
    turning = (one[: one.index(first_backward)] for one in passes if first_backward in one)
    made = (tensor for step in next(turning, []) for tensor in step.outputs)
    return [tensor for tensor in made if tensor.per_sample and tensor.kind != "gradients"]


def _pinned(steps: list[Step], writer: dict[Tensor, Step]) -> set[Tensor]:
    """Tensors made in bands and read whole, or the reverse. Their readers cannot recompute them."""
    return {
        tensor
        for step in steps
        for tensor in step.inputs
        if tensor.per_sample and bool(writer[tensor].band_rows) != bool(step.band_rows)
    }


def _split_by_bands(steps: list[Step]) -> list[list[Step]]:
    """End a pass between steps that take bands and steps that need whole samples."""
    looped = (step for step in steps if step.looped)
    runs = [list(run) for _, run in groupby(looped, key=lambda step: bool(step.band_rows))]
    if len(runs) <= 1:
        return [steps]
    return [*runs[:-1], runs[-1] + [step for step in steps if not step.looped]]


def _cut(steps: list[Step]) -> list[list[Step]]:
    """Start a new pass wherever a step needs a sum over the whole batch.

    Batch norm does: it can normalise no sample until every chunk has added to the mean.
    """
    passes: list[list[Step]] = [[]]
    summed: set[Tensor] = set()  # sums, and all that is made from them
    unfinished: set[Tensor] = set()  # those of them that the current pass is still adding to
    for step in steps:
        if step.looped and unfinished.intersection(step.inputs):
            passes.append([])
            unfinished.clear()
        if not step.looped and step.outputs and not summed.intersection(step.inputs):
            continue  # made from the weights alone: the scheduler runs it where it is needed
        passes[-1].append(step)
        made = step.totals if step.looped else step.outputs
        summed.update(made)
        unfinished.update(made)
    return passes
