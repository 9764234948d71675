"""What goes to the spill store: activations for a while, and long vectors for a whole run."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from minnet.backend import Array, Backend
from minnet.engine.schedule import Entry, Schedule
from minnet.engine.steps import Job, Step, Tensor
from minnet.memory import align, height, live_peak, pack
from minnet.memory.spill import PAGE, HostStore, SpillFile, is_large

ALIGNMENT = 16  # bytes. A GPU chooses a product's kernel by its operands' alignment up to this.


def moving(role: str, tensor: Tensor, writer: Step, backward: bool) -> Step:
    """The step that makes a "spill" or a "load". `place_spills` tells it where in the store."""
    rows = {"rows": tensor}
    reads, writes = (rows, {}) if role == "spill" else ({}, rows)
    step = Step(f"{role} {tensor.name}", partial(_move, writing=role == "spill"), reads, writes)
    step.transfer, step.replay, step.backward, step.layer = True, True, backward, writer.layer
    return step


def place_spills(result: Schedule, moves: list[list[Entry]]) -> int:
    """Give each spilled tensor its place in the spill store, and return the size of that."""
    program, spans, samples = result.program, [], []
    for entries in moves:
        first, last = entries[0].pass_number, entries[-1].pass_number
        samples.append(result.passes[first].chunk if first == last else program.batch)
        spans.append((first, last + 1, samples[-1] * entries[0].step.inputs[0].nbytes))
    paged = program.xp.host_arrays and is_large(live_peak(spans))
    spans = [(start, end, align(size, PAGE) if paged else size) for start, end, size in spans]
    offsets = pack(spans, effort=0)
    for entries, offset, count in zip(moves, offsets, samples, strict=True):
        in_one_pass = [entry for entry in entries if entry.pass_number == entries[0].pass_number]
        for entry in entries:
            entry.step.kernel = partial(entry.step.kernel, offset=offset, samples=count)
            # Rows that the same pass reads back must be in the store before it goes on.
            may_overlap = entry not in in_one_pass or len(in_one_pass) == 1
            repeats = result.passes[entry.pass_number].repeats
            entry.background = result.policy.overlap and may_overlap and repeats
            for buffer in entry.buffers.values():
                buffer.paged = paged
    return height(spans, offsets)


def _move(xp: Backend, job: Job, rows: Array, writing: bool, offset: int, samples: int) -> None:
    """Some samples, or a band of one. The tensor's place in the store holds `samples`."""
    store, start = job.batch.values["spill"], job.start % samples
    if band := job.band:
        offset += (start * band.height + band.top) * (rows.nbytes // band.rows)
    else:
        offset += start * (rows.nbytes // len(rows))
    (store.write if writing else store.read)(offset, rows)


@dataclass(frozen=True)
class StoredVector:
    """A vector at `offset` bytes into a store. Kernels find it in their batch's "stored"."""

    tensor: Tensor
    store: SpillFile | HostStore
    offset: int

    def read(self, start: int, into: Array) -> None:
        self.store.read(self.offset + start * self.tensor.dtype.itemsize, into)

    def write(self, start: int, values: Array) -> None:
        self.store.write(self.offset + start * self.tensor.dtype.itemsize, values)


def spill_when_written(steps: list[Step], vector: Tensor, stored: int, rest: Tensor) -> list[Step]:
    """The same steps, for a `vector` that they fill, and that begins in the store.

    Each piece of its first `stored` elements becomes a tensor of its own, which a new step spills
    after the last that uses it. What follows those stays in the arena, as the resident `rest`.
    """
    pieces: dict[tuple[int, int], Tensor] = {}  # by start and size in the vector
    last_user: dict[tuple[int, int], Step] = {}

    def moved(view: Tensor, step: Step) -> Tensor:
        if view.root is not vector:
            return view
        if view.start >= stored:
            return rest.view(view.shape, view.start - stored)
        key = view.start, view.size
        skip = view.start % (ALIGNMENT // view.dtype.itemsize)  # as it lay in the vector
        piece = Tensor(f"{step.name} {vector.name}", (skip + view.size,), view.dtype, vector.kind)
        last_user[key] = step
        return pieces.setdefault(key, piece).view(view.shape, skip)

    after: dict[Step, list[Step]] = {}
    for step in steps:
        groups = (step.reads, step.writes, step.sums)
        reads, writes, sums = ({n: moved(t, step) for n, t in g.items()} for g in groups)
        after[step] = [replace(step, reads=reads, writes=writes, sums=sums)]
    assert all(
        start + size <= following for (start, size), (following, _) in pairwise(sorted(pieces))
    )
    for (start, size), piece in pieces.items():
        step, values = last_user[start, size], piece.view((size,), piece.size - size)
        kernel = partial(_spill_piece, vector=vector.name, start=start)
        spill = Step(f"spill {piece.name}", kernel, {"piece": values})
        spill.transfer, spill.replay, spill.backward, spill.layer = True, True, True, step.layer
        after[step].append(spill)
    return [step for following in after.values() for step in following]


def _spill_piece(xp: Backend, job: Job, piece: Array, vector: str, start: int) -> None:
    job.batch.values["stored"][vector].write(start, piece)
