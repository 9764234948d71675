"""A plan made real: the arena, the threads and the spill store, and their release."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from minnet.backend import Array, Slab
from minnet.data import Source
from minnet.engine import Batch, Schedule, Tensor, Times
from minnet.engine.binding import Binder
from minnet.engine.debug import Inspector
from minnet.engine.runner import Runner
from minnet.engine.spilling import StoredVector
from minnet.engine.threads import Team
from minnet.engine.views import Views, place
from minnet.losses.totals import BATCH, LOSS, SUMS, Totals
from minnet.memory.arena import Arena
from minnet.memory.spill import HostStore, SpillFile
from minnet.planning.inputs import Size
from minnet.planning.layout import Layout
from minnet.runtime.feed import Feed, Prefetcher


class Session:
    """An arena, and a runner for each program. `arrays` holds the residents by name.

    Use `open_session`. `weights` is the model's own block of memory, which the arena begins with.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Slab,
        stack: ExitStack,
        allocate: Callable[[int], Slab] | None = None,
    ) -> None:
        self.layout, self.times, self._stack = layout, Times(), stack
        self.xp = xp = layout.workload.xp
        stack.enter_context(xp.running())
        self.stored: dict[str, StoredVector] = {}
        self.spill = self._open_spill_store() if layout.spill_bytes else None
        self.arena = stack.enter_context(Arena(layout.peak, xp, base=weights, allocate=allocate))
        schedules = layout.schedules.copy()
        for name in layout.workload.afterwards:  # they do not run here, but count in the peak
            place(schedules.pop(name).buffers, self.arena, layout.floor_of(name))
        self.residents = _placed(layout.residents, self.arena)
        if layout.on_host:
            host = stack.enter_context(Arena(layout.host_top, allocate=xp.allocate_host))
            self.residents |= _placed(layout.on_host, host)
        self.arrays = {tensor.name: array for tensor, array in self.residents.items()}
        self.team = stack.enter_context(closing(Team(xp, layout.threads)))
        self.runners = {name: self._runner(one) for name, one in schedules.items()}
        self.all_reduce: Callable[[Array], None] | None = None  # adds an array across workers
        self._latest: dict[tuple[str, Size], Runner] = {}
        self._fetched: dict[str, Array] = {}  # pinned copies of a device's residents

    def run(self, program: str, batch: Batch, **values: Any) -> None:
        """Run a program, such as "training" or "update". Kernels find `values` in their batch."""
        batch.values = {"spill": self.spill, "stored": self.stored, **values}
        runner, runner_for = self.runners[program], None
        runner.all_reduce = self.all_reduce
        if program in self.layout.workload.own_sizes:
            runner_for = partial(self._for_own_size, program, values["feed"])
        with self.xp.in_thread(self.layout.workload.tf32):
            runner.run(batch, runner_for)

    def spare(self, dtype: np.dtype[Any], most: int) -> Array:
        """Up to `most` elements above the residents. They are free until the next program runs."""
        top = self.layout.floor
        size = min(most, (self.layout.peak - top) // dtype.itemsize)
        return self.arena.raw(top, size * dtype.itemsize).view(dtype)

    def totals(self) -> Totals:
        """Those that the last loss left."""
        return self.layout.workload.loss.totals(self.sums((LOSS, BATCH)))

    def sums(self, names: tuple[str, ...] = SUMS) -> dict[str, Array]:
        """Copies of the last loss's raw sums, which may be added to those of other samples."""
        return {name: self.xp.to_host(self.arrays[name]) for name in names if name in self.arrays}

    def fetch(self, names: tuple[str, ...]) -> Callable[[], dict[str, Array]]:
        """Copy those small residents out. Call the result, before the next fetch, to get them."""
        arrays = {name: self.arrays[name] for name in names if name in self.arrays}
        if self.xp.host_arrays:
            copies = {name: array.copy() for name, array in arrays.items()}
            return lambda: copies
        for name, array in arrays.items():
            if name not in self._fetched:
                slab = self.xp.allocate_host(array.nbytes)
                self._stack.callback(slab.release)
                self._fetched[name] = slab.view(0, array.shape, array.dtype)
            self.xp.stash(array, self._fetched[name])
        wait = self.xp.mark()

        def fetched() -> dict[str, Array]:
            wait()
            return {name: self._fetched[name].copy() for name in arrays}

        return fetched

    def feed(self, source: Source, order: Any, epoch: int = 0) -> "closing[Feed]":
        """What a program's "read" step takes its samples from, in this order."""
        # Under debug, what a reader allocates would be blamed on the step that runs beside it.
        workload = self.layout.workload
        ahead = (
            source.slow and not workload.inputs.sources.get(source) and not workload.resources.debug
        )
        if ahead and "prefetch" in self.arrays:
            ring, readers = self.arrays["prefetch"], self.layout.readers
            return closing(Prefetcher(self.xp, source, order, epoch, ring, readers))
        return closing(Feed(self.xp, source, order, epoch, self.arrays.get("staging")))

    def _open_spill_store(self) -> SpillFile | HostStore:
        """The vectors that stay there lie one after another, above what the schedules spill."""
        nbytes, offset, workload = (
            self.layout.spill_bytes,
            self.layout.stored_from,
            self.layout.workload,
        )
        store: SpillFile | HostStore
        if self.xp.host_arrays:
            store = SpillFile(nbytes, workload.resources.spill_folder)
        else:
            store = HostStore(self.xp, nbytes, zeros=offset)
        for name, tensor in workload.stored.items():
            self.stored[name] = StoredVector(tensor, store, offset)
            offset += tensor.nbytes
        return self._stack.enter_context(closing(store))

    def _runner(self, schedule: Schedule) -> Runner:
        workload, floor, raw = self.layout.workload, self.layout.floor, self.arena.raw
        views, inspector = Views(schedule, self.arena, floor, self.residents), None
        if workload.resources.debug:
            places = self.layout.residents.items()
            residents = {t: raw(at.start, t.nbytes) for t, at in places if t.name != "prefetch"}
            inspector = Inspector(schedule, raw(floor, self.layout.peak - floor), residents)
        users = {site.position for site in workload.network.sites if site.layer.written_by_user}
        binder = Binder(views, self.team, users, inspector)
        return Runner(binder, self.times, often=workload.purpose == "training")

    def _for_own_size(self, program: str, feed: Feed, number: int) -> Runner:
        """For the feed's sample of that number. Only the latest size's runner is kept."""
        size = feed.source.size(int(feed.order[number]))
        if (program, size) not in self._latest:
            planner = self.layout.workload.own_sizes[program](size)
            schedule = planner.first_within(self.layout.peak - self.layout.floor)
            assert schedule, "planning has checked that every size fits"
            self._latest = {(program, size): self._runner(schedule)}
        return self._latest[program, size]

    def _forget(self) -> None:
        """Drop the views of the arena before it is released."""
        self._fetched.clear()
        self.runners, self.arrays, self.residents, self._latest = {}, {}, {}, {}


def _placed(places: dict[Tensor, range], arena: Arena) -> dict[Tensor, Array]:
    """The arrays of some residents, with their first values."""
    arrays = {
        t: arena.place(at.start, t.shape, t.dtype, t.name, t.kind) for t, at in places.items()
    }
    for tensor, array in arrays.items():
        if tensor.constant:
            arena.backend.upload(np.ascontiguousarray(tensor.constant(), tensor.dtype), array)
        elif tensor.kind in ("optimizer", "gradients"):
            array.fill(0)
    return arrays


@contextmanager
def open_session(layout: Layout, weights: Slab) -> Iterator[Session]:
    """However the block ends, no thread, file or page but the weights' is left."""
    with ExitStack() as stack:
        session = Session(layout, weights, stack)
        stack.callback(session._forget)
        yield session
