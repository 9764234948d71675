"""Runs a model forward over some samples, and remembers how for the next call.

Planning, and making a session, take far longer than predicting a few rows.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from math import inf

from minnet.backend import Slab
from minnet.backend.slab import HostSlab
from minnet.engine import Batch
from minnet.losses.totals import Totals
from minnet.memory.faults import any_armed
from minnet.planning.fitting import SAFE_SHARE, make_plan
from minnet.planning.layout import Layout
from minnet.planning.outside import yet_to_take
from minnet.planning.request import Inference
from minnet.runtime.session import Session, open_session

# Both are bytes beside the weights.
SMALL_ARENA = 2**20  # asking the system what is free takes longer than a run as small as this
MOST_KEPT = 2**16  # an arena that stays from one call to the next


@dataclass
class _Run:
    key: tuple[object, ...]
    layout: Layout
    beside: int  # bytes that it takes outside its arena
    for_data: dict[str, int]  # its data's part of those
    session: Session | None = None  # it holds a few pages, but no thread, file or data
    settings: Callable[[], AbstractContextManager[None]] = nullcontext  # to run that with


class LastRun:
    """One model's. A call takes it out meanwhile, so threads and forked processes need no lock."""

    def __init__(self) -> None:
        self._idle: dict[str, _Run] = {}

    def run(self, request: Inference, weights: Slab, receive: Callable[..., None]) -> Totals:
        """Results go to `receive`, a chunk or band at a time."""
        key, last = _key(request), self._idle.pop("run", None)
        if not (last and last.key == key and (last.session or _still_fits(last, request))):
            layout = make_plan(request, to_run=True).layout
            beside = yet_to_take(layout.workload, layout.threads)
            last = _Run(key, layout, beside, request.source.outside())
        layout = last.layout
        # A slower plan may owe to a shortage that will pass, and mixed sizes are their data's own.
        lasts = last.session or (layout.slowdown == 1 and not request.source.own_sizes)
        if any_armed():  # `fail` counts on each run making the same allocations
            last.session = None
        elif lasts and not last.session and _is_tiny(layout):
            with ExitStack() as stack:  # the arena has done its work once the buffers are placed
                last.session = Session(layout, weights, stack, allocate=_LastingSlab)
            last.settings = layout.workload.xp.running if _needs_running(layout) else nullcontext
        if last.session:
            with last.settings():
                totals = _forward(last.session, request, receive)
        else:
            with open_session(layout, weights) as session:
                totals = _forward(session, request, receive)
        if lasts:
            layout.workload.inputs.sources.clear()  # they lead to the user's data
            self._idle["run"] = last
        return totals


class _LastingSlab(HostSlab):
    def release(self) -> None:
        """Its pages go with the last view of them."""


def _forward(session: Session, request: Inference, receive: Callable[..., None]) -> Totals:
    source, count = request.source, len(request.source)
    with session.feed(source, range(count)) as feed:
        session.run(request.purpose, Batch(count, count), feed=feed, receive=receive)
    return Totals() if source.y_shape is None else session.totals()


def _key(request: Inference) -> tuple[object, ...]:
    """All that the plan depends on. For one model, the network follows from the samples' shape."""
    source = request.source
    return (
        (request.purpose, request.resources, request.head, request.loss, request.layers),
        (len(source), source.own_sizes, source.slow, source.parallel),
        (source.x_shape, source.x_dtype, source.x_scale, source.y_shape, source.y_dtype),
    )


def _still_fits(last: _Run, request: Inference) -> bool:
    layout, workload = last.layout, last.layout.workload
    if layout.peak - workload.weights.nbytes <= SMALL_ARENA:
        return True
    free, _ = workload.xp.available(workload.resources.most_threads)
    same_data = request.source.outside() == last.for_data
    return same_data and layout.peak <= SAFE_SHARE * (free - last.beside)


def _needs_running(layout: Layout) -> bool:
    """For one row, holding BLAS to one thread takes longer than all the arithmetic."""
    (program,) = (schedule.program for schedule in layout.schedules.values())
    work = [step for step in program.steps if not step.transfer]
    costs = (step.cost * program.samples if step.replay else inf for step in work)  # or a user's
    return program.xp.needs_running(max(costs, default=0))


def _is_tiny(layout: Layout) -> bool:
    workload = layout.workload
    alone = layout.threads == 1 and not (layout.spill_bytes or workload.resources.debug)
    return alone and workload.xp.host_arrays and layout.peak - workload.weights.nbytes <= MOST_KEPT
