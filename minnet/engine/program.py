"""Cuts a list of steps into passes, and fixes how many samples each kernel call gets.

Everything that affects rounding is decided here, from shapes alone. Nothing here knows the budget
or the number of threads, which is why neither can change a result.
"""

from itertools import groupby

from minnet.backend import Backend
from minnet.engine.steps import Band, Step, Tensor

# Costs are in floating-point operations.
GRAIN_COST = 100e6  # about a millisecond: small enough to share out, large beside Python's overhead
PART_COST = 50e6  # the least work in one part of a grain
LARGE_PART_COST = 400e6  # the same, where threads have whole grains to share as well
THREAD_COST = 20e6  # less work than this does not repay waking a thread
MOST_PARTS = 16
USUAL_GRAIN = 256  # samples, on the CPU; only the narrowest nets need more to hide overhead
LARGEST_DEVICE_GRAIN = 2**15  # samples; the limit holds on the CPU too
GRAINS_PER_BATCH = 4  # enough to occupy a few threads; more would only add calls
WEIGHTS_PER_ACTIVATION = 4  # a grain grows until the weights are at most so many times its size,
ROWS_PER_WEIGHT_READ = 64  # or it has this many rows of a table, with which BLAS is at full speed,
IMAGES_PER_WEIGHT_READ = 2  # or this many images, each of which is many rows of a product already
NEARLY = 0.7  # a grain with this share of those rows is rounded up to them, not down to half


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
        self.per_batch = {t.root: t.per_batch for s in steps for t in s.tensors() if t.per_batch}
        self.banded = any(step.band_rows for step in steps)
        self.one_by_one = len(by_sums) == 1 and (one_by_one or self.banded)
        self.batch = 1 if self.one_by_one else samples
        self.pinned = _pinned(steps, self.writer) if self.banded else set()  # never recomputed
        self.grain = dict.fromkeys(steps, 1)
        for one in self.passes:
            loop = [step for step in one if step.looped]
            self.grain.update(dict.fromkeys(loop, self._grain(loop)))
        self.parts = {step: self._parts(step) for step in steps}
        # Refuse now any array that is too large for one call on this backend.
        for step, grain in self.grain.items():
            for tensor in step.tensors():
                share = step.band_share if tensor.band_rows else grain if tensor.per_sample else 1
                xp.check_size(tensor.name, int(tensor.size * share))
            for scratch in step.scratch.values():
                xp.check_size(f"{step.name} scratch", scratch.size * min(grain, scratch.samples))

    def is_cheap(self, tensor: Tensor) -> bool:
        """Whether it is made again, and not stored between passes, unless the user forces that."""
        return tensor in self.writer and self.writer[tensor].cheap and tensor not in self.pinned

    def _grain(self, loop: list[Step]) -> int:
        """The samples in one kernel call, for all the steps of a pass.

        1. Start with as many samples as make the widest tensor `grain_bytes` large, so that a
           step's output is still in the cache when the next step reads it.
        2. On the CPU, take no more than `USUAL_GRAIN`, unless all the pass's tensors together stay
           within `grain_bytes`; and fewer if the threads would have too few grains.
        3. Take more if the weights are large, since every call reads all of them.
        4. Stay within the batch, the user's `chunk_size` and the backend's largest call.

        A step that is repeated in a later pass keeps its grain, and so gives the same bits.
        """
        if not loop or loop[0].band_rows:
            return 1
        tensors = [tensor for step in loop for tensor in step.tensors()]
        widest = max((t for t in tensors if t.per_sample and t.kind != "scratch"), key=_bytes)
        is_image, cost = len(widest.shape) == 3, sum(step.cost for step in loop)
        # Where a good third of the work splits its sums, threads share one grain, not several.
        shared = sum(step.cost for step in loop if step.splits_sums) > cost / 3

        # Kernels cut images into blocks that fit the cache, so their grains can be larger.
        grain = self.xp.grain_bytes * (2 if is_image else 1) / widest.nbytes
        if not is_image and grain >= NEARLY * ROWS_PER_WEIGHT_READ:
            grain = max(grain, ROWS_PER_WEIGHT_READ)
        if self.xp.threaded:
            sample_bytes = sum({t.root: t.nbytes for t in tensors if t.per_sample}.values())
            grain = min(grain, max(USUAL_GRAIN, self.xp.grain_bytes / sample_bytes))
        if self.xp.threaded and not shared:
            grain = min(grain, max(GRAIN_COST / max(1, cost), self.batch / GRAINS_PER_BATCH))

        weights = max((t.nbytes for t in tensors if not t.per_sample), default=0)
        enough = IMAGES_PER_WEIGHT_READ * (2 if shared else 1) if is_image else ROWS_PER_WEIGHT_READ
        grain = max(grain, min(weights / WEIGHTS_PER_ACTIVATION / widest.nbytes, enough))

        whole_batch = 2 * self.batch - 1  # rounds down to the first power of two that holds it
        limit = min(self.chunk_size or whole_batch, whole_batch, LARGEST_DEVICE_GRAIN)
        if self.xp.largest_call:
            limit = min(limit, self.xp.largest_call // widest.size)
        return power_of_two(min(grain, limit))

    def _parts(self, step: Step) -> int:
        """Into how many jobs a grain of this step is cut, for threads to share."""
        if step.blocks is None or not self.xp.threaded:
            return 1
        samples, band = min(self.grain[step], self.batch), Band(0, step.band_rows, step.height)
        blocks = step.blocks(1, band) if step.band_rows else step.blocks(samples)
        if step.splits_sums:
            return blocks
        cost = step.cost * samples * step.band_share
        parts = cost / PART_COST if step.looped else step.cost / THREAD_COST
        if step.band_rows:  # there is no other grain for a second thread to take
            parts = max(parts, min(cost / THREAD_COST, 2))
        elif step.looped and self._grains_in_flight(step) >= GRAINS_PER_BATCH:
            parts = max(min(parts, 2), cost / LARGE_PART_COST)  # two, for a chunk of one grain
        return min(blocks, MOST_PARTS, power_of_two(parts))

    def _grains_in_flight(self, step: Step) -> int:
        """About how many a chunk holds when memory is plentiful."""
        widest = max(t.nbytes for t in step.tensors() if t.per_sample)
        return min(self.batch, self.xp.chunk_bytes // widest) // self.grain[step]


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


def power_of_two(limit: float) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << (max(1, int(limit)).bit_length() - 1)


def _bytes(tensor: Tensor) -> int:
    return tensor.nbytes
