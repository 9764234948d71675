"""How many samples one kernel call gets, and into how many parts threads cut that.

A small grain stays in the cache from one step to the next, and gives threads many jobs to share. A
large one hides Python's overhead, and reads the weights less often.
"""

from minnet.backend import Backend
from minnet.engine.steps import Band, Step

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


def grain_for(loop: list[Step], xp: Backend, batch: int, chunk_size: int | None) -> int:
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
    samples = [tensor for tensor in tensors if tensor.per_sample and tensor.kind != "scratch"]
    widest = max(samples, key=lambda tensor: tensor.nbytes)
    is_image, cost = len(widest.shape) == 3, sum(step.cost for step in loop)
    # Where a good third of the work splits its sums, threads share one grain, not several.
    shared = sum(step.cost for step in loop if step.splits_sums) > cost / 3

    # Kernels cut images into blocks that fit the cache, so their grains can be larger.
    grain = xp.grain_bytes * (2 if is_image else 1) / widest.nbytes
    if not is_image and grain >= NEARLY * ROWS_PER_WEIGHT_READ:
        grain = max(grain, ROWS_PER_WEIGHT_READ)
    if xp.threaded:
        sample_bytes = sum({t.root: t.nbytes for t in tensors if t.per_sample}.values())
        grain = min(grain, max(USUAL_GRAIN, xp.grain_bytes / sample_bytes))
    if xp.threaded and not shared:
        grain = min(grain, max(GRAIN_COST / max(1, cost), batch / GRAINS_PER_BATCH))

    weights = max((t.nbytes for t in tensors if not t.per_sample), default=0)
    enough = IMAGES_PER_WEIGHT_READ * (2 if shared else 1) if is_image else ROWS_PER_WEIGHT_READ
    grain = max(grain, min(weights / WEIGHTS_PER_ACTIVATION / widest.nbytes, enough))

    whole_batch = 2 * batch - 1  # rounds down to the first power of two that holds it
    limit = min(chunk_size or whole_batch, whole_batch, LARGEST_DEVICE_GRAIN)
    if xp.largest_call:
        limit = min(limit, xp.largest_call // widest.size)
    most = max(1, int(min(grain, limit)))
    # A grain holds only a few sequences, so rounding it down would lose much.
    return most if len(widest.shape) == 2 and batch % most == 0 else power_of_two(most)


def parts_for(step: Step, xp: Backend, batch: int, grain: int) -> int:
    """Into how many jobs a grain of this step is cut, for threads to share."""
    if step.blocks is None or not xp.threaded:
        return 1
    samples, band = min(grain, batch), Band(0, step.band_rows, step.height)
    blocks = step.blocks(1, band) if step.band_rows else step.blocks(samples)
    if step.splits_sums:
        return blocks
    cost = step.cost * samples * step.band_share
    parts = cost / PART_COST if step.looped else step.cost / THREAD_COST
    if step.band_rows:  # there is no other grain for a second thread to take
        parts = max(parts, min(cost / THREAD_COST, 2))
    elif step.looped:
        widest = max(t.nbytes for t in step.tensors() if t.per_sample)
        if min(batch, xp.chunk_bytes // widest) // grain >= GRAINS_PER_BATCH:  # in a roomy chunk
            parts = max(min(parts, 2), cost / LARGE_PART_COST)  # two, for a chunk of one grain
    return min(blocks, MOST_PARTS, power_of_two(parts))


def power_of_two(limit: float) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << (max(1, int(limit)).bit_length() - 1)
