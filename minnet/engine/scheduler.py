"""Writes out a program's passes under a policy: what is run, repeated, spilled and loaded."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from minnet.engine.lifetimes import arrange, assign_lifetimes
from minnet.engine.program import Program
from minnet.engine.schedule import KEEP, REBUILD, RECOMPUTE, SPILL, Buffer, Entry, Policy, Schedule
from minnet.engine.spilling import moving, place_spills
from minnet.engine.steps import Step, Tensor


def walk(
    program: Any, choices: Mapping[Any, str], early: Iterable[Any], held: dict[Any, Any]
) -> Iterator[tuple[int, str, Any]]:
    """Yields (pass number, role, step) in the order of running; for a "load", its tensor instead.

    These are all the rules. A tensor that is not kept is dropped at the end of its pass, or if it
    is among the `early` ones, where backward begins. The first step that then misses it has it
    loaded, or made again from whatever is still there.

    `held` is the tensors in the arena. The caller enters those that are made, and the walk takes
    out those that are dropped. `program` may be a `Program`, or the sketch of one (choices.py).
    """
    # These are dropped at the end of every pass.
    passing = {tensor for tensor, choice in choices.items() if choice in (RECOMPUTE, SPILL)}
    for number, steps in enumerate(program.passes):
        to_rebuild = []
        for step in steps:
            if step is program.first_backward:
                _drop(held, [tensor for tensor in early if choices.get(tensor, KEEP) != KEEP])
                to_rebuild = [tensor for tensor in held if choices.get(tensor) == REBUILD]
                if step is steps[0]:  # or else this pass holds them anyway, for its forward steps
                    _drop(held, to_rebuild)
                    to_rebuild = []
            # A step that is repeated may miss inputs in turn, as far back as the net is deep.
            waiting = [(number, "compute", step)]
            while waiting:
                _, role, step = waiting[-1]
                for tensor in step.inputs:
                    if tensor in held:
                        continue
                    if choices.get(tensor) != SPILL:
                        writer = program.writer[tensor]
                        waiting.append((number, role if writer.cheap else "recompute", writer))
                        break
                    yield number, "load", tensor
                else:
                    yield waiting.pop()
        _drop(held, [*held.keys() & passing, *to_rebuild])


def _drop(held: dict[Any, Any], tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        held.pop(tensor, None)


def schedule(program: Program, policy: Policy) -> Schedule:
    """Each step of the walk gets an entry, and each tensor a new buffer whenever it is made."""
    chosen = {t: policy.choices[t.name] for t in program.writer if t.name in policy.choices}
    choices = dict.fromkeys(program.cheap, RECOMPUTE) | chosen
    early = [tensor for tensor in program.turning if tensor in chosen or policy.remake_cheap]
    if policy.remake_cheap and policy.filters_per_chunk:
        early += [tensor for tensor in program.cheap if not tensor.per_sample]
    entries: list[list[Entry]] = [[] for _ in program.passes]
    buffers: list[Buffer] = []
    held: dict[Tensor, Buffer] = {}
    moves: dict[Tensor, list[Entry]] = {}  # of each spilled tensor: its spill, then its loads

    def add(number: int, role: str, step: Step) -> Entry:
        entry = Entry(step, role, number, program.grain.get(step, 1), program.parts.get(step, 1))
        entries[number].append(entry)
        entry.buffers = {tensor: held[tensor] for tensor in step.inputs}
        for tensor in step.outputs + step.totals:
            entry.buffers[tensor] = Buffer(tensor, entry, entry)
            buffers.append(entry.buffers[tensor])
            held.setdefault(tensor, buffers[-1])
        return entry

    backward = False
    for number, role, what in walk(program, choices, early, held):
        if role == "load":
            load = moving(role, what, program.writer[what], backward)
            moves[what].append(add(number, role, load))
            continue
        backward |= what.backward
        if what.transfer:
            role = "data" if what.looped else "spill"
        add(number, role, what)
        for tensor in what.outputs:
            if choices.get(tensor) == SPILL and tensor not in moves:  # it leaves at once
                moves[tensor] = [add(number, "spill", moving("spill", tensor, what, backward))]
    result = Schedule(program, policy, [arrange(program, policy, one) for one in entries], buffers)
    result.spill_bytes = place_spills(result, list(moves.values()))
    assign_lifetimes(result)
    return result
