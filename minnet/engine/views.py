"""Finds the arrays that a kernel is given: views of a schedule's buffers in the arena."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from minnet.backend import Array
from minnet.engine.bands import is_interior, lag_of
from minnet.engine.lifetimes import scratch_places
from minnet.engine.schedule import Buffer, Entry, Schedule
from minnet.engine.steps import Band, Batch, Tensor
from minnet.memory import Arena
from minnet.memory.spill import PAGE

Arrays = dict[str, Array]  # by a kernel's argument names


class Place(NamedTuple):
    """Where a pass's loop has got to: a chunk of samples, or one band of one sample."""

    batch: Batch
    first: int = 0
    samples: int = 1
    band: int | None = None


class Views:
    """Places a schedule's buffers in `arena`, from `floor` up, above the `residents`."""

    def __init__(
        self, schedule: Schedule, arena: Arena, floor: int, residents: Mapping[Tensor, Array]
    ) -> None:
        self.schedule, self.xp, self.residents = schedule, schedule.program.xp, residents
        self.arrays = place(schedule.buffers, arena, floor)
        self._fixed: dict[tuple[Entry, int, int], Arrays] = {}
        self._moving = {entry for entry in schedule.entries() if _moves(entry)}

    def whole(self, entry: Entry, tensor: Tensor) -> Array:
        """All that the arena holds of a tensor when this entry runs."""
        root = tensor.root
        array = self.residents[root] if root.resident else self.arrays[entry.buffers[root]]
        if tensor.per_sample:
            return array.reshape(len(array), *tensor.shape)
        return array.reshape(-1)[tensor.start : tensor.start + tensor.size].reshape(tensor.shape)

    def fixed(self, entry: Entry, thread: int, part: int) -> Arrays:
        """The arguments that hold no samples: weights, scratch, and room for shares of sums."""
        step, slot = entry.step, part if entry.slots > 1 else 0
        if (entry, thread, slot) not in self._fixed:
            named = (*step.reads.items(), *step.writes.items())
            arrays = {name: self.whole(entry, t) for name, t in named if not t.per_sample}
            row: Array = entry.scratch and self.arrays[entry.scratch][thread]
            places, _ = scratch_places(entry, self.xp.alignment)
            for name, scratch in step.scratch.items():
                arrays[name] = row[places[name, 0]].view(scratch.dtype)
            for name, total in self.totals(entry, 0).items() if entry.slots else ():
                arrays[name] = row[places[name, slot]].view(total.dtype).reshape(total.shape)
            self._fixed[entry, thread, slot] = arrays
        return self._fixed[entry, thread, slot]

    def totals(self, entry: Entry, part: int) -> Arrays:
        """The sums that one part adds its shares to."""
        totals = {name: self.whole(entry, tensor) for name, tensor in entry.step.sums.items()}
        if entry.step.splits_sums:
            return {name: total.reshape(entry.parts, -1)[part] for name, total in totals.items()}
        return totals

    def samples(self, entry: Entry, at: Place, grain: range, band: Band | None) -> Arrays:
        """The arguments that hold samples: one grain of the chunk, or one band."""
        step, first, arrays = entry.step, at.first % self.schedule.program.batch, {}
        if band:
            for name, tensor, scale, above, below in step.images:
                top = max(0, band.top * scale - above)
                bottom = min(tensor.shape[0], (band.top + band.rows) * scale + below)
                window, origin = self._window(entry.buffers[tensor], at)
                arrays[name] = window[:, top - origin : bottom - origin]
        for name, tensor in (*step.reads.items(), *step.writes.items()):
            if tensor.per_sample and name not in arrays:
                array, buffer = self.whole(entry, tensor), entry.buffers.get(tensor.root)
                if buffer is None or buffer.whole_batch:
                    array = array[first:]
                elif buffer.slack:
                    array = self.xp.shifted(array, buffer.shift(first))
                arrays[name] = array[grain.start : grain.stop]
        return arrays

    def carried(self, entry: Entry, at: Place) -> list[tuple[Array, Array]]:
        """Each window that an entry writes, with the rows that it carries from band to band."""
        written = (entry.buffers[tensor] for tensor in entry.step.outputs)
        return [(self._window(b, at)[0][0], self.arrays[b.carry]) for b in written if b.carry]

    def is_steady(self, entry: Entry, at: Place) -> bool:
        """Whether an entry gets the same views here as at all its other steady places."""
        if entry in self._moving:
            return False
        if at.band is not None:
            return not entry.step.band_rows or is_interior(entry, at.band)
        return at.first > 0 and at.samples == self.schedule.passes[entry.pass_number].chunk

    def _window(self, buffer: Buffer, at: Place) -> tuple[Array, int]:
        """The rows of a sample that a buffer holds for this band, and the number of the first."""
        array, sample = self.arrays[buffer], at.first % self.schedule.program.batch
        if not buffer.window:
            return array[sample : sample + 1], 0
        assert at.band is not None
        origin = (at.band + 1) * buffer.tensor.band_rows - lag_of(buffer) - buffer.window
        if buffer.slack:
            array = self.xp.shifted(array, buffer.shift(sample, origin))
        return array, origin


def _moves(entry: Entry) -> bool:
    """Whether each chunk or band finds some of its arrays at another address."""
    held = any(tensor.per_sample and tensor.resident for tensor in entry.step.tensors())
    return held or any(buffer.whole_batch or buffer.slack for buffer in entry.buffers.values())


def place(buffers: list[Buffer], arena: Arena, floor: int) -> dict[Buffer, Array]:
    """Walk through the lifetimes once, so that the arena checks each offset and sees the peak."""
    arrays: dict[Buffer, Array] = {}
    events = [(buffer.start, True, buffer) for buffer in buffers]
    events += [(buffer.end, False, buffer) for buffer in buffers]
    for _, begins, buffer in sorted(events, key=lambda event: event[:2]):
        if begins:
            tensor = buffer.tensor
            spare = PAGE * buffer.paged + buffer.slack
            length = prod(buffer.shape) + spare // tensor.dtype.itemsize
            arrays[buffer] = arena.place(
                floor + buffer.offset, length, tensor.dtype, name=tensor.name, kind=tensor.kind
            )
        else:
            arena.free(arrays[buffer])
    for buffer, flat in arrays.items():
        skip = -flat.ctypes.data % PAGE // flat.itemsize if buffer.paged else 0
        arrays[buffer] = flat[skip : skip + prod(buffer.shape)].reshape(buffer.shape)
    return arrays
