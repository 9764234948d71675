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
from typing import Any, NoReturn

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine.program import Program
from minnet.engine.steps import Band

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


class _CannotRecord(Exception):
    """The kernel wants something that may differ between calls, or that a stand-in lacks."""


class Recorder:
    """Records kernels until its `room`, in bytes, is used up. `missed` counts those it did not."""

    def __init__(self, xp: Backend, room: int) -> None:
        self.xp, self.room, self.missed = xp, room, 0
        self._calls: list[Run] = []  # that the kernel at hand has made
        self._views: dict[Hashable, Array] = {}  # that those use

    def reserve(self, nbytes: int) -> bool:
        """Take so much of the room, if it is there."""
        fits = nbytes <= self.room
        if fits:
            self.room -= nbytes
        return fits

    def record(self, call: "partial[None]", allowed: bool) -> list[Run]:
        """The NumPy calls that `call`, a kernel with its arguments, makes; or else itself."""
        if allowed and self.room and self.xp.host_arrays:  # CuPy does not accept stand-ins
            room, (xp, job) = self.room, call.args
            arguments = {
                name: _ArrayStandIn(value, self) if isinstance(value, np.ndarray) else value
                for name, value in call.keywords.items()
            }
            try:
                call.func(_StandIn(xp), _StandIn(job), **arguments)
                return self._calls
            except (_CannotRecord, TypeError):  # a stand-in has no operators
                self.room = room if self.room >= 0 else 0  # once it has run out, none is tried
            finally:
                self._calls, self._views = [], {}
        self.missed += 1
        return [call]

    def note(self, function: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        keywords = {name: self._real(value) for name, value in keywords.items()}
        call = partial(function, *map(self._real, arguments), **keywords)
        self.room -= sum(map(getsizeof, (call, call.args, call.keywords))) + OVERHEAD
        if self.room < 0:
            raise _CannotRecord
        self._calls.append(call)

    def _real(self, value: Any) -> Any:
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

    __slots__ = ("array", "recorder")
    FACTS = frozenset({"shape", "ndim", "size", "strides", "flags", "dtype", "itemsize", "nbytes"})
    VIEWS = frozenset({"reshape", "transpose", "swapaxes", "view"})
    WRITE_TO_OUT = frozenset({"clip", "sum", "max", "min", "argmax", "take"})

    def __init__(self, array: Array, recorder: Recorder) -> None:
        self.array, self.recorder = array, recorder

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

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _CannotRecord

    __bool__ = __eq__ = __array__ = _refuse

    def fill(self, value: float) -> None:
        self.recorder.note(np.ndarray.fill, self, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> None:
        (keywords["out"],) = keywords.get("out", [None])
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        self._note_writing(function, *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> None:
        if function is np.copyto and isinstance(arguments[0], _ArrayStandIn):
            self.recorder.note(function, *arguments, **keywords)
        else:
            self._note_writing(function, *arguments, **keywords)

    def of_view(self, view: Array) -> "_ArrayStandIn":
        """A single element, or a copy, would hold today's values for ever."""
        if view.size and not np.may_share_memory(view, self.array):
            raise _CannotRecord
        return _ArrayStandIn(view, self.recorder)

    def _note_writing(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        if not isinstance(keywords.get("out"), _ArrayStandIn):
            raise _CannotRecord
        self.recorder.note(function, *arguments, **keywords)


class _StandIn:
    """The backend, a job or its band, without what changes from one batch or chunk to the next."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if name in ("batch", "start", "position", "top"):
            raise _CannotRecord
        found = getattr(self._real, name)
        return _StandIn(found) if isinstance(found, Band) else found

    def windows(self, array: _ArrayStandIn, *layout: Any) -> _ArrayStandIn:
        """The backend works on stand-ins, but for this one view, which needs an array's buffer."""
        return array.of_view(self._real.windows(array.array, *layout))
