"""Keeps a tiny prediction's session for the next, since making it takes longer than using it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from minnet.backend import Slab, system
from minnet.memory.faults import any_armed
from minnet.planning.layout import Layout
from minnet.runtime.session import Session, open_session

MOST_KEPT = 64 * 2**10  # bytes beside the weights


class LastSession:
    """One model's. It holds a few pages and the views of them, but no thread, file or dataset.

    A call takes the session out while it runs, so threads and forked processes need no lock.
    """

    def __init__(self) -> None:
        self._idle: dict[str, Session] = {}

    @contextmanager
    def open(self, layout: Layout, weights: Slab) -> Iterator[Session]:
        """As `open_session`, for a layout that `LastPlan` gave."""
        session = self._idle.pop("session", None)
        if not _can_keep(layout, weights):
            with open_session(layout, weights) as session:
                yield session
            return
        if not (session and session.layout is layout):
            with ExitStack() as stack:  # the arena has done its work once the buffers are placed
                session = Session(layout, weights, stack, allocate=_LastingSlab)
        with session.xp.running():
            yield session
        self._idle["session"] = session


class _LastingSlab(system.HostSlab):
    def release(self) -> None:
        """Its pages go with the last view of them."""


def _can_keep(layout: Layout, weights: Slab) -> bool:
    workload = layout.workload
    return (
        layout.peak - weights.nbytes <= MOST_KEPT
        and not workload.sources  # `LastPlan` lets go of them if it will give this layout again
        and layout.threads == 1
        and workload.xp.host_arrays
        and not (layout.spill_bytes or workload.resources.debug)
        and not any_armed()  # `fail` counts on each run making the same allocations
    )
