"""One block of memory, handed out as arrays."""

import math
import operator
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend import Array, Backend, Slab, get_backend
from minnet.errors import OutOfMemoryError, UsageError
from minnet.memory.faults import trip
from minnet.memory.sizes import align, format_size, parse_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, slots=True)
class Block:
    """A live buffer. `size` includes the padding up to the alignment."""

    name: str
    offset: int
    size: int
    kind: str

    @property
    def end(self) -> int:
        return self.offset + self.size

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed block'} (bytes {self.offset} to {self.end})"


_OFFSET = operator.attrgetter("offset")
_unreleased: "weakref.WeakSet[Arena]" = weakref.WeakSet()


def live_arenas() -> int:
    """How many arenas have been neither released nor collected."""
    return len(_unreleased)


class Arena:
    """`capacity` bytes, taken from the system at once. One thread at a time may change it.

    `used` is the bytes in live blocks, and `peak` the highest address that was ever in use.
    `base` is an existing slab that serves the first offsets and outlives the arena.
    `allocate` takes the place of the backend's way to get a slab.
    """

    def __init__(
        self,
        capacity: int | str,
        backend: str | Backend = "numpy",
        *,
        base: Slab | None = None,
        allocate: Callable[[int], Slab] | None = None,
    ) -> None:
        self.capacity = parse_size(capacity)
        self.backend = get_backend(backend)
        self.alignment = self.backend.alignment
        self.used = 0
        self.peak = base.nbytes if base is not None else 0
        if self.peak > self.capacity:
            raise UsageError(
                f"An arena of {self.capacity} bytes cannot hold its base of {self.peak} bytes. "
                "The capacity includes the base."
            )
        self._base = base
        self._start = min(align(self.peak, self.alignment), self.capacity)  # just past the base
        self._blocks: list[Block] = []  # by offset, without the empty ones
        self._handed: dict[int, tuple[Block, Array]] = {}  # by its id, which no other can then take
        trip("allocation")
        self._slab: Slab | None = (allocate or self.backend.allocate)(self.capacity - self._start)
        _unreleased.add(self)

    @property
    def blocks(self) -> list[Block]:
        """The live blocks, by offset."""
        return sorted((block for block, _ in self._handed.values()), key=_OFFSET)

    @property
    def gaps(self) -> list[range]:
        """The free stretches, by offset."""
        return [gap for gap in self._gaps() if gap]

    @property
    def largest_gap(self) -> int:
        """The most bytes that one `alloc` could get now."""
        return max((len(gap) for gap in self._gaps()), default=0)

    @property
    def released(self) -> bool:
        return self._slab is None

    def alloc(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        name: str = "",
        kind: str = "",
    ) -> Array:
        """An uninitialised array in the first gap that holds it."""
        self._open_slab()
        shape, dtype = _checked_shape(shape), _checked_dtype(dtype)
        size = align(math.prod(shape) * dtype.itemsize, self.alignment)
        for gap in self._gaps():
            if len(gap) >= size:
                return self.place(gap.start, shape, dtype, name, kind)
        raise self._no_gap(name or f"An array of shape {shape}", size)

    def place(
        self,
        offset: int,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        name: str = "",
        kind: str = "",
    ) -> Array:
        """An array at a chosen offset, holding whatever bytes are there."""
        shape, dtype = _checked_shape(shape), _checked_dtype(dtype)
        size = align(math.prod(shape) * dtype.itemsize, self.alignment)
        block = Block(name, offset, size, kind)
        if offset % self.alignment:
            raise UsageError(f"{block} must start at a multiple of {self.alignment}.")
        if offset + size > self.capacity:
            raise OutOfMemoryError(
                f"{block} passes the end of an arena of {self.capacity} bytes.",
                needed=block.end,
                budget=self.capacity,
            )
        array = self._view(offset, shape, dtype)
        position = bisect_right(self._blocks, offset, key=_OFFSET)
        for other in self._blocks[max(position - 1, 0) : position + 1]:
            if size and other.offset < offset + size and offset < other.end:
                raise UsageError(f"{block} overlaps {other}, which has not been freed.")
        trip("allocation")
        self._handed[id(array)] = block, array
        if size:
            self._blocks.insert(position, block)
            self.used += size
            self.peak = max(self.peak, offset + size)
        return array

    def free(self, array: Array) -> None:
        """Take back an array that `alloc` or `place` gave. Do not use it afterwards."""
        self._open_slab()
        if id(array) not in self._handed:
            raise UsageError(
                "This array is not a live block of this arena: it was freed already, or it is "
                "a slice, a copy or another arena's. Free the very array that alloc gave, once."
            )
        block, _ = self._handed.pop(id(array))
        if block.size:
            del self._blocks[bisect_left(self._blocks, block.offset, key=_OFFSET)]
            self.used -= block.size

    def raw(self, offset: int, nbytes: int) -> Array:
        """Bytes of the arena, live or not, as a uint8 array that the arena does not track."""
        return self._view(offset, _checked_shape(nbytes), np.dtype(np.uint8))

    def release(self) -> None:
        """Give the memory back, even if arrays still point into it. Their contents are lost."""
        slab, self._slab, self._base = self._slab, None, None
        self._handed, self._blocks, self.used = {}, [], 0
        _unreleased.discard(self)
        if slab is not None:
            slab.release()

    def plot(self) -> "Figure":
        """The blocks and gaps as they lie now."""
        from minnet.report import plot_arena

        return plot_arena(self)

    def _repr_html_(self) -> str:
        from minnet.report import arena_html

        return arena_html(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        state = "released" if self.released else f"{format_size(self.used)} used"
        return f"<Arena of {format_size(self.capacity)}: {state}, peak {format_size(self.peak)}>"

    def __str__(self) -> str:
        rows = [(b.offset, b.size, f"{b.name or '(unnamed)'}  {b.kind}") for b in self.blocks]
        rows += [(gap.start, len(gap), "(free)") for gap in self.gaps]
        lines = [repr(self)[1:-1]]
        if rows:
            lines.append(f"{'offset':>12}  {'size':>10}  name")
        for offset, size, label in sorted(rows):
            lines.append(f"{offset:>12}  {format_size(size):>10}  {label.rstrip()}")
        return "\n".join(lines)

    def _open_slab(self) -> Slab:
        if self._slab is None:
            raise UsageError("This arena has been released. Make a new one.")
        return self._slab

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        slab = self._open_slab()
        end = offset + math.prod(shape) * dtype.itemsize
        if self._start <= offset and end <= self.capacity:
            return slab.view(offset - self._start, shape, dtype)
        if offset < 0 or end > self.capacity:
            raise UsageError(f"Bytes {offset} to {end} are outside an arena of {self.capacity}.")
        if self._base is None or end > self._base.nbytes:
            raise UsageError(
                f"Bytes {offset} to {end} cross the end of the arena's base. "
                f"Keep them within it, or start at {self._start} or later."
            )
        return self._base.view(offset, shape, dtype)

    def _gaps(self) -> Iterator[range]:
        """The free stretches in order, some of them empty. The base is never free."""
        if self.released:
            return
        start = self._start
        for block in self._blocks[bisect_left(self._blocks, start, key=_OFFSET) :]:
            yield range(start, block.offset)
            start = block.end
        yield range(start, self.capacity - self.capacity % self.alignment)

    def _no_gap(self, what: str, size: int) -> OutOfMemoryError:
        free = sum(len(gap) for gap in self._gaps())
        message = f"{what} needs {_exact(size)}, aligned to {self.alignment} bytes. "
        if free >= size:
            message += (
                f"The arena has {_exact(free)} free, but the largest gap is "
                f"{_exact(self.largest_gap)}: this is fragmentation. Free a block beside a gap, "
                "allocate long-lived arrays first, or plan the offsets with minnet.memory.pack."
            )
        else:
            message += (
                f"The arena has only {_exact(free)} free of {format_size(self.capacity)}. "
                "Free a block, or make a larger arena."
            )
        last_gap = list(self._gaps())[-1]
        return OutOfMemoryError(message, needed=last_gap.start + size, budget=self.capacity)


def _exact(nbytes: int) -> str:
    return format_size(nbytes) + (f" ({nbytes} bytes)" if nbytes >= 1024 else "")


def _checked_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        if min(lengths, default=0) >= 0:
            return lengths
    except TypeError:
        pass
    raise UsageError(f"{shape!r} is not a shape. Give whole numbers that are not negative.")


def _checked_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    try:
        checked: np.dtype[np.generic] = np.dtype(dtype)
        if checked.kind in "biufc":
            return checked
    except (TypeError, ValueError):
        pass
    raise UsageError(f'An arena holds numbers, such as "float32" or "uint8", and not {dtype!r}.')
