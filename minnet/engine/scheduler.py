"""Writes out a program's passes under a policy: what is run, repeated, spilled and loaded."""

from collections.abc import Iterable
from functools import partial

from minnet.backend import Array, Backend
from minnet.engine.lifetimes import arrange, assign_lifetimes
from minnet.engine.program import Program
from minnet.engine.schedule import (
    KEEP,
    REBUILD,
    RECOMPUTE,
    SPILL,
    Buffer,
    Entry,
    Policy,
    Schedule,
)
from minnet.engine.steps import Job, Step, Tensor
from minnet.memory import align, height, live_peak, pack
from minnet.memory.spill import PAGE, is_large


def schedule(program: Program, policy: Policy) -> Schedule:
    """The steps in order, and each buffer's size and lifetime. The planner adds the offsets."""
    scheduler = _Scheduler(program, policy)
    passes = [arrange(program, policy, scheduler.write_pass(steps)) for steps in program.passes]
    result = Schedule(program, policy, passes, scheduler.buffers)
    result.spill_bytes = _place_spills(result, list(scheduler.moves.values()))
    assign_lifetimes(result)
    return result


class _Scheduler:
    """Goes through the steps in order, keeping track of which tensors are in the arena.

    A tensor that is not kept is dropped at the end of its pass, or where backward begins. The first
    step that then misses it has it loaded or made again, from whatever is still there.
    """

    def __init__(self, program: Program, policy: Policy) -> None:
        self.program, self.policy = program, policy
        self.buffers: list[Buffer] = []
        self.held: dict[Tensor, Buffer] = {}
        self.moves: dict[Tensor, list[Entry]] = {}  # of each spilled tensor: its spill, its loads
        self.entries: list[Entry] = []  # of the pass at hand
        self.pass_number, self.backward = -1, False

    def choice(self, tensor: Tensor) -> str:
        usual = RECOMPUTE if self.program.is_cheap(tensor) else KEEP
        return self.policy.choices.get(tensor.name, usual)

    def write_pass(self, steps: list[Step]) -> list[Entry]:
        self.entries, self.pass_number = [], self.pass_number + 1
        to_rebuild = []
        for number, step in enumerate(steps):
            if step is self.program.first_backward:
                self.backward = True
                self.drop(self.unwanted_by_backward(steps[:number]))
                to_rebuild = [tensor for tensor in self.held if self.choice(tensor) == REBUILD]
                if number == 0:  # or else this pass holds them anyway, for its forward steps
                    self.drop(to_rebuild)
                    to_rebuild = []
            self.add_with_inputs(step)
        made = (tensor for entry in self.entries for tensor in entry.step.outputs)
        self.drop([*to_rebuild, *(t for t in made if self.choice(t) in (RECOMPUTE, SPILL))])
        return self.entries

    def unwanted_by_backward(self, forward: list[Step]) -> list[Tensor]:
        """What the forward steps of a pass need not hold for the backward steps of the same one."""
        policy, is_cheap = self.policy, self.program.is_cheap
        made = [t for step in forward for t in step.outputs if t.per_sample]
        named = [t for t in made if t.name in policy.choices or policy.remake_cheap]
        unwanted = [t for t in named if self.choice(t) != KEEP and t.kind != "gradients"]
        if policy.filters_per_chunk and policy.remake_cheap:
            unwanted += [t for t in self.held if is_cheap(t) and not t.per_sample]
        return unwanted

    def drop(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.held.pop(tensor, None)

    def add_with_inputs(self, step: Step) -> None:
        """Add a step, after the steps that recompute or load its missing inputs.

        Those may miss inputs in turn, as far back as the net is deep, so they wait on a stack.
        """
        moves = "data" if step.looped else "spill"
        waiting = [(step, moves if step.transfer else "compute")]
        while waiting:
            step, role = waiting[-1]
            missing = next((tensor for tensor in step.inputs if tensor not in self.held), None)
            if missing is None:
                self.add(*waiting.pop())
            elif missing in self.moves:
                self.add_move("load", missing)
            else:
                writer = self.program.writer[missing]
                repeated = role == "recompute" or not writer.cheap
                waiting.append((writer, "recompute" if repeated else "compute"))

    def add(self, step: Step, role: str) -> Entry:
        """Each of the step's outputs gets a new buffer, and is spilled at once if it is to be."""
        grain, parts = self.program.grain.get(step, 1), self.program.parts.get(step, 1)
        entry = Entry(step, role, self.pass_number, grain, parts)
        self.entries.append(entry)
        entry.buffers = {tensor: self.held[tensor] for tensor in step.inputs}
        for tensor in step.outputs + step.totals:
            entry.buffers[tensor] = buffer = Buffer(tensor, entry, entry)
            self.buffers.append(buffer)
            self.held.setdefault(tensor, buffer)
            if self.policy.choices.get(tensor.name) == SPILL and tensor not in self.moves:
                self.add_move("spill", tensor)
        return entry

    def add_move(self, role: str, tensor: Tensor) -> None:
        name, rows, moves = f"{role} {tensor.name}", {"rows": tensor}, self.moves
        step = Step(name, spill, reads=rows) if role == "spill" else Step(name, load, writes=rows)
        step.transfer, step.backward = True, self.backward
        step.layer = self.program.writer[tensor].layer
        moves.setdefault(tensor, []).append(self.add(step, role))


def _place_spills(result: Schedule, moves: list[list[Entry]]) -> int:
    """Give each spilled tensor its place in the spill store, and return the size of that."""
    program, spans, samples = result.program, [], []
    for entries in moves:
        first, last = entries[0].pass_number, entries[-1].pass_number
        samples.append(result.passes[first].chunk if first == last else program.batch)
        spans.append((first, last + 1, samples[-1] * entries[0].step.inputs[0].nbytes))
    paged = program.xp.spills_to == "disk" and is_large(live_peak(spans))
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


def _position(job: Job, rows: Array, samples: int) -> int:
    """The bytes before these samples, or this band of one, in a place that holds `samples`."""
    start = job.start % samples
    if band := job.band:
        return int((start * band.height + band.top) * (rows.nbytes // band.rows))
    return int(start * (rows.nbytes // len(rows)))


def spill(xp: Backend, job: Job, rows: Array, offset: int, samples: int) -> None:
    job.batch.values["spill"].write(offset + _position(job, rows, samples), rows)


def load(xp: Backend, job: Job, rows: Array, offset: int, samples: int) -> None:
    job.batch.values["spill"].read(offset + _position(job, rows, samples), rows)
