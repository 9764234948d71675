"""Writes out a program's passes under a policy: what is run, repeated, spilled and loaded."""

from collections.abc import Iterable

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
from minnet.engine.spilling import load, place_spills, spill
from minnet.engine.steps import Step, Tensor


def schedule(program: Program, policy: Policy) -> Schedule:
    """The steps in order, and each buffer's size and lifetime. The planner adds the offsets."""
    scheduler = _Scheduler(program, policy)
    passes = [arrange(program, policy, scheduler.write_pass(steps)) for steps in program.passes]
    result = Schedule(program, policy, passes, scheduler.buffers)
    result.spill_bytes = place_spills(result, list(scheduler.moves.values()))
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
        step.transfer, step.replay, step.backward = True, True, self.backward
        step.layer = self.program.writer[tensor].layer
        moves.setdefault(tensor, []).append(self.add(step, role))
