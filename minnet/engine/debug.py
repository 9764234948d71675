"""`debug=True`: checks that each step writes only what it declares, and allocates nothing."""

import tracemalloc
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from minnet.backend import Array
from minnet.engine.schedule import Buffer, Entry, Schedule
from minnet.engine.steps import Tensor
from minnet.engine.views import Place
from minnet.engine.watched import CURE, POISON
from minnet.errors import UsageError
from minnet.memory import format_size

ALLOWANCE = 64 * 2**10  # per thread: NumPy's cast buffers take up to half, beside Python's objects


@dataclass
class Inspector:
    """Fills dead bytes with NaN, checksums what a step must not touch, and traces allocations."""

    schedule: Schedule
    top: Array  # the arena's bytes above the residents
    residents: Mapping[Tensor, Array]  # the bytes of each

    def around(self, entry: Entry, at: Place, run: Callable[[], None], users: bool) -> None:
        """Run one step, alone. One of the `users` own might also keep an array that it makes."""
        xp, step, untouched = self.schedule.program.xp, entry.step, self._prepare(entry, at)
        before = {name: self._checksum(pieces) for name, pieces in untouched.items()}
        with _tracing():
            held = _array_bytes() if users else 0
            tracemalloc.reset_peak()
            with xp.device_allocations() as device_arrays:
                run()
            # What stays is counted only if it is an array: Python's own tables grow now and then.
            remaining, highest = tracemalloc.get_traced_memory()
            cached = _array_bytes() - held if users else 0
        for name, pieces in untouched.items():
            if self._checksum(pieces) != before[name]:
                raise UsageError(
                    f"step {step.name} changed {name}. A layer may write only its outputs, "
                    "its parameters' gradients and its scratch."
                )
        # A device's arena is not host memory, which CuPy takes to compile and launch kernels.
        passing = highest - remaining if xp.host_arrays and not step.transfer else 0
        if cached > 0 or device_arrays or passing > ALLOWANCE * entry.threads:
            size = cached if cached > 0 else sum(device_arrays) or passing
            kept = ", and kept it" * (cached > 0)
            raise UsageError(
                f"step {step.name} allocated {format_size(size)} outside the arena{kept}. {CURE}"
            )

    def _prepare(self, entry: Entry, at: Place) -> dict[str, list[Array]]:
        """Poison the dead bytes and those about to be written. Returns those that must not be."""
        step, buffers = entry.step, self.schedule.buffers
        alive = [(b.offset, b.offset + b.size) for b in buffers if b.start <= entry.time < b.end]
        declared = [*step.writes.values(), *step.sums.values()]
        changed = [entry.buffers[tensor.root] for tensor in declared if not tensor.resident]
        changed += [buffer.carry for buffer in changed if buffer.carry]
        fresh = [entry.buffers[tensor] for tensor in step.outputs]
        if at.band is not None and step.band_rows:  # other bands have written to the rest
            fresh = [buffer for buffer in fresh if buffer.window]
        scratch = [entry.scratch] if entry.scratch else []
        for start, end in _gaps(alive, len(self.top)) + [self._own(b, at) for b in fresh + scratch]:
            self.top[start:end].fill(POISON)
        others = _gaps([self._own(buffer, at) for buffer in changed + scratch], len(self.top))
        untouched = {"bytes of other tensors": [self.top[a:b] for a, b in others]}
        for tensor, raw in self.residents.items():
            item, views = tensor.dtype.itemsize, [t for t in declared if t.root is tensor]
            own = [(view.start * item, (view.start + view.size) * item) for view in views]
            untouched[f"the {tensor.name}"] = [raw[a:b] for a, b in _gaps(own, len(raw))]
        return untouched

    def _own(self, buffer: Buffer, at: Place) -> tuple[int, int]:
        """The bytes of a buffer that one chunk may write."""
        if buffer.window or buffer.paged:
            return buffer.offset, buffer.offset + buffer.size
        row, first = buffer.tensor.nbytes, at.first % self.schedule.program.batch
        start = buffer.offset + (first * row if buffer.whole_batch else buffer.shift(first))
        return start, start + (at.samples * row if buffer.tensor.per_sample else row)

    def _checksum(self, pieces: list[Array]) -> int:
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(self.schedule.program.xp.on_host(piece), checksum)
        return checksum


def _gaps(spans: list[tuple[int, int]], length: int) -> list[tuple[int, int]]:
    """The (start, end) ranges of 0 to `length` that no span covers."""
    gaps, position = [], 0
    for start, end in [*sorted(spans), (length, length)]:
        if start > position:
            gaps.append((position, start))
        position = max(position, end)
    return gaps


@contextmanager
def _tracing() -> Iterator[None]:
    if tracemalloc.is_tracing():
        yield
        return
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def _array_bytes() -> int:
    """The total size of the NumPy arrays made since tracing began that still exist."""
    traces = tracemalloc.take_snapshot().traces
    return sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)
