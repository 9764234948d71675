"""Works out a kernel's NumPy calls once, so that from then on only those need be made.

A small kernel spends more time in Python, slicing its arrays and choosing its loops, than in its
arithmetic. But its choices depend on shapes alone, so on the same views it makes the same calls.

To learn them, the kernel is run on stand-ins for its arrays, which write down what is asked of them
and compute nothing. A kernel that wants anything else, such as an array's values or its place in
the batch, cannot be written down, and is called in the ordinary way each time.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from sys import getsizeof
from typing import Any

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine.program import Program
from minnet.engine.steps import Band, Job

Run = Callable[[], None]

KIB = 2**10
JOB_BYTES = 1280  # a kernel with its views bound, and the adding of its shares
OVERHEAD = 48  # of a recorded call, beside what `getsizeof` sees: its numbers, its place in a list
# The room for one program's calls. A recorded one takes about 400 bytes with its views.
ROOM_PER_STEP, MOST_FOR_STEPS = 32 * KIB, 512 * KIB
SHARE_OF_TENSORS = 1 / 48  # more, in training, since large tensors are cut into many blocks
ROOM_FOR_BANDS, MOST_ROOM = 6144 * KIB, 8192 * KIB


def recording_bytes(program: Program) -> int:
    """The most that a program's list of calls may take, outside the arena."""
    if program.banded:
        return ROOM_FOR_BANDS
    steps = program.steps
    room = min(MOST_FOR_STEPS, ROOM_PER_STEP * len(steps)) + 2 * JOB_BYTES * len(steps)
    if program.first_backward:
        roots = {t.root: t.nbytes for step in steps for t in step.tensors() if t.per_sample}
        room += int(SHARE_OF_TENSORS * sum(roots.values()) * program.batch)
    return min(MOST_ROOM, room)


class Recorder:
    """Records kernels until its `room`, in bytes, is used up. `missed` counts those it did not."""

    def __init__(self, xp: Backend, room: int) -> None:
        self.xp, self.room, self.missed = xp, room, 0

    def reserve(self, nbytes: int) -> bool:
        """Take so much of the room, if it is there."""
        fits = nbytes <= self.room
        if fits:
            self.room -= nbytes
        return fits

    def record(self, call: "partial[None]", allowed: bool) -> list[Run]:
        """The NumPy calls that `call`, a kernel with its arguments, makes; or else itself."""
        if allowed and self.room and self.xp.host_arrays:  # CuPy does not accept stand-ins
            notes, (xp, job) = _Notes(self.room), call.args
            arguments = {
                name: _ArrayStandIn(value, notes) if isinstance(value, np.ndarray) else value
                for name, value in call.keywords.items()
            }
            try:
                call.func(_BackendStandIn(xp), _JobStandIn(job), **arguments)
            except (_CannotRecord, TypeError):  # a stand-in has no operators
                if notes.room < 0:  # it has run out, so later kernels are not tried
                    self.room = 0
            else:
                self.room = notes.room
                return notes.calls
        self.missed += 1
        return [call]


class _CannotRecord(Exception):
    """The kernel wants something that may differ between calls, or that a stand-in lacks."""


class _Notes:
    """The calls that one kernel has made so far, and the bytes of room that they leave."""

    def __init__(self, room: int) -> None:
        self.calls: list[Run] = []
        self.room = room
        self._views: dict[Hashable, Array] = {}

    def add(self, function: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        keywords = {name: self.real(value) for name, value in keywords.items()}
        call = partial(function, *map(self.real, arguments), **keywords)
        self.room -= sum(map(getsizeof, (call, call.args, call.keywords))) + OVERHEAD
        if self.room < 0:
            raise _CannotRecord
        self.calls.append(call)

    def real(self, value: Any) -> Any:
        """The array behind a stand-in. Equal views, as of scratch in each block, are kept once."""
        if not isinstance(value, _ArrayStandIn):
            return value
        view = value.array
        key = (view.__array_interface__["data"], view.shape, view.strides, view.dtype)
        if key not in self._views:
            self._views[key] = view
            self.room -= getsizeof(view)
        return self._views[key]


class _ArrayStandIn:
    """Gives the shape and the views of an array, and notes the calls that would write to it.

    NumPy hands its calls over through `__array_ufunc__` and `__array_function__`.
    """

    __slots__ = ("array", "notes")
    FACTS = frozenset({"shape", "ndim", "size", "strides", "flags", "dtype", "itemsize", "nbytes"})
    VIEWS = frozenset({"reshape", "transpose", "swapaxes", "view"})
    WRITE_TO_OUT = frozenset({"clip", "sum", "max", "min", "argmax", "take"})

    def __init__(self, array: Array, notes: _Notes) -> None:
        self.array, self.notes = array, notes

    def __getattr__(self, name: str) -> Any:
        if name in self.FACTS:
            return getattr(self.array, name)
        if name in self.VIEWS:
            return lambda *arguments: self.of_view(getattr(self.array, name)(*arguments))
        if name in self.WRITE_TO_OUT:
            return partial(self._note_writing, getattr(np.ndarray, name), self)
        raise _CannotRecord

    @property
    def T(self) -> "_ArrayStandIn":
        return self.of_view(self.array.T)

    def __getitem__(self, index: Any) -> "_ArrayStandIn":
        return self.of_view(self.array[index])

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator["_ArrayStandIn"]:
        return map(self.of_view, self.array)

    def __bool__(self) -> bool:
        raise _CannotRecord

    def __eq__(self, other: object) -> bool:
        raise _CannotRecord

    def __array__(self, *arguments: Any, **keywords: Any) -> Array:
        raise _CannotRecord

    def fill(self, value: float) -> None:
        self.notes.add(np.ndarray.fill, self, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> None:
        (keywords["out"],) = keywords.get("out", [None])
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        self._note_writing(function, *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> None:
        if function is np.copyto and isinstance(arguments[0], _ArrayStandIn):
            self.notes.add(function, *arguments, **keywords)
        else:
            self._note_writing(function, *arguments, **keywords)

    def of_view(self, view: Array) -> "_ArrayStandIn":
        """A single element, or a copy, would hold today's values for ever."""
        if view.size and not np.may_share_memory(view, self.array):
            raise _CannotRecord
        return _ArrayStandIn(view, self.notes)

    def _note_writing(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        if not isinstance(keywords.get("out"), _ArrayStandIn):
            raise _CannotRecord
        self.notes.add(function, *arguments, **keywords)


class _BackendStandIn:
    """The backend itself works on stand-ins, but for the one view that needs an array's buffer."""

    def __init__(self, xp: Backend) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)

    def windows(self, array: _ArrayStandIn, *layout: Any) -> _ArrayStandIn:
        return array.of_view(self._xp.windows(array.array, *layout))


class _JobStandIn:
    """A job or its band, without what changes from one batch, chunk or band to the next."""

    def __init__(self, job: Job | Band) -> None:
        self._job = job

    def __getattr__(self, name: str) -> Any:
        if name in ("batch", "start", "position", "top"):
            raise _CannotRecord
        found = getattr(self._job, name)
        return _JobStandIn(found) if isinstance(found, Band) else found
