"""The program "update", which follows each batch's gradient: judge it, then move the weights.

All that changes from step to step is in one small resident, `Controls`, and the update obeys that
alone. So a GPU can queue a whole step without waiting to hear whether the gradient was finite.

The vectors are taken a piece at a time, which gives the same bits wherever they are. They may be
in the spill store. With workers, each keeps the state of its own slice of the weights, and moves
only those (the first stage of ZeRO: Rajbhandari and others, arXiv 1910.02054).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Step
from minnet.losses.totals import LOSS, Totals
from minnet.nets import Network
from minnet.optim import Descent
from minnet.planning.workload import Workload
from minnet.shapes import ceil_div, even_step
from minnet.tuned import table_for

UPDATE_COST = 200  # operations per weight, for the planner
SPILLED_PIECES = 16  # at least, so that spilling saves most of the memory, however small the net
KEPT_PIECES = 4  # at least, so that the working copy of a piece costs little
SHORTEST_KEPT = 2**14  # elements: shorter pieces are mostly overhead
SHORTEST_SPILLED = 2**8  # and a multiple of this lies aligned, so its sum rounds as a kept one's
FLUSH_EVERY = 64  # steps
CLIP_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_


class Controls(NamedTuple):
    """The resident "controls". The host writes the first four, and `judge` the rest."""

    lr: float
    number: float  # of this step, from 1
    momentum: float  # the batch's share in batch norm's running statistics
    limit: float  # the gradient's length from which the step could overflow
    length: float = 0.0  # of the mean gradient, before clipping
    scale: float = 0.0  # makes the summed gradient a mean, and clips it
    go: float = 0.0  # 0 if the batch has no label or the step is unsafe: then nothing moves


def gradient_limit(optimizer: Descent, lr: float, dtype: np.dtype[np.floating]) -> float:
    """Adam keeps a decaying sum of squared gradients. This leaves room for 64² of them."""
    limit = math.sqrt(np.finfo(dtype).max) / 64
    if optimizer.longest_move(lr, 0) >= limit:
        return 0.0
    return limit / max(1.0, optimizer.longest_move(lr, limit) / limit)


def add_update(workload: Workload, optimizer: Descent, clip: float | None) -> None:
    """Reserve the optimizer's state, and plan the program."""
    network, residents, spilled = workload.network, workload.residents, workload.streaming
    size, dtype = network.trained, network.dtype
    own = ceil_div(size, workload.resources.workers)
    block = workload.xp.block_bytes // dtype.itemsize
    short = min(block, size, ceil_div(size, SPILLED_PIECES * SHORTEST_SPILLED) * SHORTEST_SPILLED)
    piece = even_step(own, min(block, max(ceil_div(size, KEPT_PIECES), SHORTEST_KEPT)))
    # Only clipping lets the gradient's length into the result. Its sum must then be cut one way.
    measured = short if spilled or clip else size
    state = {name: workload.vector(name, "optimizer", own) for name in optimizer.state}
    controls = workload.vector("controls", "scratch", len(Controls._fields), np.dtype(np.float64))
    squares = workload.vector("squares", "scratch", ceil_div(size, measured) + 2)
    weights, gradient = residents["weights"], residents["gradients"]

    plain, tuned = (judge, move_statistics, partial(descend, optimizer=optimizer)), []
    if stand_in := table_for(workload.xp).update:
        tuned = [launch for function in plain if (launch := stand_in(function, optimizer))]
    judging, moving_statistics, move = tuned or plain

    # A spilled vector has only the room for a piece. The batch's statistics stay in the arena.
    whole = {} if spilled else {"g": gradient.view((size,))}
    rooms = {"g": Scratch(short, dtype)} if spilled else {}
    reads, writes = whole | {"totals": residents[LOSS]}, {"controls": controls, "squares": squares}
    if optimizer.weight_decay:
        reads["w"] = weights.view((size,))
    if count := network.statistics:
        reads["seen"] = gradient.view((count,), gradient.size - count)
        writes["running"] = weights.view((count,), weights.size - count)
    judging = partial(judging, clip=clip or math.inf, decay=optimizer.weight_decay)
    momenta = [(length, partial(moving_statistics, own=own)) for length, own in _momenta(network)]
    kernel = partial(_check, size=size, piece=measured, judge=judging, momenta=momenta)
    how: dict[str, Any] = {"transfer": spilled, "replay": bool(tuned)}  # the plain ones wait
    check = Step("check the gradient", kernel, reads, writes, scratch=rooms, **how)

    if spilled:
        piece, rooms, state = short, rooms | dict.fromkeys(state, rooms["g"]), {}
    update = Step(
        f"{type(optimizer).__name__} update",
        partial(_update, move=move, piece=piece),
        reads=whole | {"controls": controls},
        writes={"w": weights.view((size,)), **state},
        scratch=rooms | {"work": Scratch(piece, dtype)},
        blocks=None if spilled else lambda *_: ceil_div(own, piece),
        cost=UPDATE_COST * own,
        **how,
    )
    workload.add_program("update", [check, update])


def _momenta(network: Network) -> list[tuple[int, float]]:
    """The running statistics in stretches: the length of each, and its own momentum or -1."""
    first = network.size - network.statistics
    slots = (slot for slot in network.slots if slot.start >= first)
    stretches = groupby(slots, lambda slot: slot.parameter.momentum)
    return [(sum(s.size for s in some), -1.0 if own is None else own) for own, some in stretches]


def _check(
    xp: Backend,
    job: Job,
    size: int,
    piece: int,
    judge: Callable[..., None],
    momenta: Sequence[tuple[int, Callable[..., None]]],
    g: Array,
    totals: Array,
    controls: Array,
    squares: Array,
    w: Array = None,
    seen: Array = None,
    running: Array = None,
) -> None:
    """`squares` gets Σx² of the weights, of the statistics, and of each piece of the gradient."""
    squares.fill(0)
    pieces = _gradient_pieces(job, g, range(0, size, piece))
    for place, x in enumerate(chain([w, seen], pieces)):
        if x is not None:
            xp.column_sums(x[:, None], x, out=squares[place : place + 1])
    judge(xp, squares=squares, totals=totals, controls=controls)
    for length, move in momenta:
        move(xp, controls=controls, seen=seen[:length], running=running[:length])
        seen, running = seen[length:], running[length:]


def _gradient_pieces(job: Job, g: Array, starts: range) -> Iterator[Array]:
    """Each piece in turn: where it lies in `g`, or loaded into `g` from the spill store."""
    stored = job.batch.values["stored"].get("gradients")
    for start in starts:
        end = min(start + starts.step, starts.stop)
        if stored:
            stored.read(start, g[: end - start])
        yield g[: end - start] if stored else g[start:end]


def judge(
    xp: Backend, clip: float, decay: float, squares: Array, totals: Array, controls: Array
) -> None:
    """Fill in the gradient's length, the factor that averages and clips it, and the verdict."""
    now, batch = Controls(*xp.on_host(controls).tolist()), Totals(*xp.on_host(totals).tolist())
    if not batch.weight:
        return
    of_weights, of_statistics, *of_pieces = xp.on_host(squares).tolist()
    length = math.sqrt(sum(of_pieces)) / batch.weight
    clipped = min(1.0, clip / (length + CLIP_EPSILON))
    bound = (
        clipped * length + decay * math.sqrt(of_weights) + math.sqrt(of_statistics) / batch.weight
    )
    go = math.isfinite(batch.loss) and bound < now.limit
    xp.upload(np.array([length, clipped / batch.weight, go]), controls[-3:])


def move_statistics(xp: Backend, own: float, controls: Array, seen: Array, running: Array) -> None:
    """running = (1 - momentum) running + momentum seen."""
    now = Controls(*xp.on_host(controls).tolist())
    if now.go:
        xp.subtract(running, seen, out=running)
        xp.multiply(running, 1 - (now.momentum if own < 0 else own), out=running)
        xp.add(running, seen, out=running)


def _update(
    xp: Backend,
    job: Job,
    move: Callable[..., None],
    piece: int,
    controls: Array,
    w: Array,
    g: Array,
    work: Array,
    **state: Array,
) -> None:
    """Move this job's pieces of the worker's own slice, which is all that the state covers."""
    own, stored = job.batch.values["own"], job.batch.values["stored"]
    numbers = job.share(ceil_div(len(own), piece))
    starts = range(own.start, own.stop, piece)[numbers.start : numbers.stop]
    starts = range(starts.start, min(starts.stop, own.stop), piece)
    for start, gradient in zip(starts, _gradient_pieces(job, g, starts), strict=True):
        at, length, pieces = start - own.start, len(gradient), {}
        for name, vector in state.items():
            pieces[name] = vector[:length] if name in stored else vector[at : at + length]
            if name in stored:
                stored[name].read(at, pieces[name])
        move(xp, controls=controls, w=w[start:][:length], g=gradient, work=work[:length], **pieces)
        for name in pieces.keys() & stored.keys():
            stored[name].write(at, pieces[name])


def descend(
    xp: Backend,
    optimizer: Descent,
    controls: Array,
    w: Array,
    g: Array,
    work: Array,
    **state: Array,
) -> None:
    """The optimizer's update of one piece. The summed gradient g stays for the user to read."""
    now = Controls(*xp.on_host(controls).tolist())
    if not now.go:
        return
    if optimizer.weight_decay and not optimizer.decoupled:  # scale g + decay w, in one array
        xp.multiply(w, optimizer.weight_decay / now.scale, out=work)
        xp.add(work, g, out=work)
        g = work
    xp.multiply(g, now.scale, out=work)
    optimizer.update(xp, now.lr, int(now.number), w, work, **state)
    if state and now.number % FLUSH_EVERY == 0:
        # Round to zero what is about to decay into denormal numbers, on which a CPU is very slow.
        decaying = state[optimizer.state[0]]
        xp.add(decaying, 1e-25, out=decaying)
        xp.subtract(decaying, 1e-25, out=decaying)
