"""The stand-in for `cupy.ndarray`, and the kernels that work on it.

Each rule names the file of CuPy 14 that it comes from. Where CuPy would quietly make a new array,
this raises instead.
"""

from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from minnet.backend.base import Array, Shape
from minnet.backend.sim.card import Card
from minnet.errors import BackendError

SCALARS = (bool, int, float, np.generic)
REDUCTION_THREADS = 512  # in a block, each with an accumulator in shared memory
USE_OUT = "Call a function of xp with out=, and ask for working arrays with scratch()."


class Memory:
    """`cupy.cuda.UnownedMemory`."""

    def __init__(self, card: Card, ptr: int, size: int, owner: object, device_id: int) -> None:
        self.card, self.allocation, self.owner = card, card.allocations[ptr], owner


class MemoryPointer:
    def __init__(self, mem: Memory, offset: int) -> None:
        self.mem, self.ptr = mem, mem.allocation.address + offset

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.allocation.address + offset)


class DeviceArray:
    """Not a NumPy array, nor convertible to one: values cross only by `set` and `get`."""

    __slots__ = ("__weakref__", "_memory", "_values")
    __array_ufunc__ = None
    _memory: Memory
    _values: Array

    def __init__(
        self, shape: Shape, dtype: DTypeLike, memptr: MemoryPointer, strides: Shape | None = None
    ) -> None:
        allocation = memptr.mem.allocation
        self._memory, offset = memptr.mem, memptr.ptr - allocation.address
        self._values = np.ndarray(shape, dtype, allocation.bytes, offset, strides)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"):
            return getattr(self._values, name)
        if name in ("copy", "astype", "flatten", "mean", "var", "std", "dot", "clip", "take"):
            self._new_array()
        raise AttributeError(f"a simulated device array has no {name!r}")

    def __repr__(self) -> str:
        return f"<simulated device array {self.shape} {self.dtype}>"

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a device array does not turn into a NumPy one. Use xp.to_host(array).")

    def __len__(self) -> int:
        return len(self._values)

    @property
    def _card(self) -> Card:
        return self._memory.card

    @property
    def data(self) -> MemoryPointer:
        address = self._values.__array_interface__["data"][0]
        return MemoryPointer(self._memory, address - self._memory.allocation.address)

    # Views

    def _over(self, values: Array) -> "DeviceArray":
        view = DeviceArray.__new__(DeviceArray)
        view._memory, view._values = self._memory, values
        return view

    def __getitem__(self, index: Any) -> "DeviceArray":
        """A single element is an array of no axes, not a number (_routines_indexing.pyx)."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not basic or isinstance(part, bool):
                self._card.would_allocate(self.nbytes, "indexing by an array or a list.")
        return self._over(self._values[parts if ... in parts else (*parts, ...)])

    def __iter__(self) -> Iterator["DeviceArray"]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any) -> "DeviceArray":
        try:
            return self._over(self._values.reshape(*shape, copy=False))
        except ValueError:
            self._values.reshape(*shape)  # raises if the shape itself is wrong
        self._card.would_allocate(self.nbytes, "this reshape needs a copy.")

    def ravel(self) -> "DeviceArray":
        if not self.flags.c_contiguous:
            self._card.would_allocate(self.nbytes, "this ravel needs a copy.")
        return self.reshape(-1)

    def view(self, dtype: DTypeLike | None = None) -> "DeviceArray":
        return self._over(self._values.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._over(self._values.transpose(*axes))

    def swapaxes(self, axis1: int, axis2: int) -> "DeviceArray":
        return self._over(self._values.swapaxes(axis1, axis2))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    # Transfers (core.pyx)

    def set(self, arr: Array) -> None:
        self._check_host(arr)
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        self._card.enqueue(partial(self._card.upload, arr, live(self)))

    def get(self, *, out: Array = None) -> Array:
        out = np.empty(self.shape, self.dtype) if out is None else out
        self._check_host(out)
        if not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        if not any(self.flags[order] and out.flags[order] for order in "CF"):
            self._card.would_allocate(self.nbytes, "a strided download is packed first.")
        self._card.enqueue(partial(self._card.download, live(self), out, blocking=True))
        return out

    def _check_host(self, host: Array) -> None:
        if self._card.queue.captured is not None:
            raise RuntimeError("the current stream is capturing, so transfers are disallowed")
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"a transfer needs a NumPy array of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def __float__(self) -> float:
        return float(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __bool__(self) -> bool:
        return bool(self.get())

    # Kernels

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        self._card.launch(partial(live(self).fill, value), self.size, self.nbytes)

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        if not isinstance(value, DeviceArray):
            target.fill(value)
        elif _place(value) != _place(target):  # as after `a[s] += b`, there may be nothing to do
            copyto(target, value, casting="unsafe")

    def _reduce(self, method: str, axis: Any = None, *, out: Any = None) -> "DeviceArray":
        """With CUB on, some layouts allocate (cub.pyx, _cub_reduction.pyx); all are refused."""
        card = self._card
        if out is None:
            self._new_array()
        if any(card.accelerators.values()):
            card.would_allocate(out.nbytes, f"array.{method} goes through CUB. Use xp.{method}.")
        values, result = live(self), operand(out, self, arrays_only=True)
        if np.may_share_memory(values, result):  # _reduction.pyx does not look, and would race
            raise BackendError(f"{method}'s `out` lies among the bytes that it reads")
        accumulator = self.itemsize * (1 if method == "sum" else 2)  # a value, and an index
        reduce = partial(getattr(values, method), axis=axis, out=result)
        card.launch(reduce, self.size, _bytes(self, out), REDUCTION_THREADS * accumulator)
        return out  # type: ignore[no-any-return]

    sum = partialmethod(_reduce, "sum")
    max = partialmethod(_reduce, "max")
    min = partialmethod(_reduce, "min")
    argmax = partialmethod(_reduce, "argmax")

    def _in_place(self, function: np.ufunc, other: Any) -> "DeviceArray":
        return elementwise(function)(self, other, out=self)

    __iadd__ = partialmethod(_in_place, np.add)
    __isub__ = partialmethod(_in_place, np.subtract)
    __imul__ = partialmethod(_in_place, np.multiply)
    __itruediv__ = partialmethod(_in_place, np.divide)

    def _new_array(self, *arguments: Any) -> NoReturn:
        self._card.would_allocate(self.nbytes, f"the result is a new array. {USE_OUT}")

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = _new_array
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __abs__ = _new_array
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _new_array


def elementwise(function: np.ufunc) -> Callable[..., DeviceArray]:
    """A ufunc (_kernel.pyx). Its rules for scalars and for casting to `out` are NumPy 2's."""

    def call(*arguments: Any, out: Any = None, **options: Any) -> DeviceArray:
        if options.keys() - {"dtype", "casting"}:
            raise TypeError(f"Wrong arguments {options}")
        if out is None and len(arguments) > function.nin:
            *_, out = arguments
            arguments = arguments[:-1]
        if out is None:
            for argument in arguments:
                if isinstance(argument, DeviceArray):
                    argument._new_array()
        result = operand(out, out, arrays_only=True)
        inputs = [operand(argument, out) for argument in arguments]
        for argument in arguments:
            _refuse_overlap(function.__name__, argument, out)
        arithmetic = partial(function, *inputs, out=result, **options)
        out._card.launch(arithmetic, result.size, _bytes(*arguments, out))
        return out  # type: ignore[no-any-return]

    return call


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = None) -> None:
    """_manipulation/basic.py. An overlap is copied, or else goes unchecked into a memcpy."""
    result = operand(dst, dst, arrays_only=True)
    for source in (src, where):
        _refuse_overlap("copyto", source, dst)
    mask = True if where is None else operand(where, dst)
    arithmetic = partial(np.copyto, result, operand(src, dst), casting, mask)
    dst._card.launch(arithmetic, result.size, _bytes(src, where, dst))


def raw_kernel(code: str, name: str) -> Callable[..., None]:
    """It cannot run CUDA C, so it counts the launch. `SimBackend.simulate` gives the values."""

    def launch(grid: Shape, block: Shape, args: tuple[Any, ...]) -> None:
        arrays = [argument for argument in args if not isinstance(argument, np.generic)]
        largest = max(operand(array, arrays[0], arrays_only=True).size for array in arrays)
        arrays[0]._card.launch(lambda: None, largest, _bytes(*arrays))

    return launch


def may_share_memory(a: DeviceArray, b: DeviceArray) -> bool:
    """Whether the spans from first byte to last meet (_memory_range.pyx)."""
    return bool(np.may_share_memory(a._values, b._values))


def _refuse_overlap(name: str, array: Any, out: DeviceArray) -> None:
    if isinstance(array, DeviceArray) and array is not out and may_share_memory(array, out):
        why = f"an input of {name} lies among the bytes of its output, and so is copied first."
        out._card.would_allocate(array.nbytes, why)


def operand(value: Any, beside: DeviceArray, arrays_only: bool = False) -> Any:
    if isinstance(value, DeviceArray):
        if value._card is not beside._card:
            raise ValueError("these arrays are on different devices")
        return live(value)
    if arrays_only or not isinstance(value, SCALARS):
        raise TypeError(f"Unsupported type {type(value)}: a kernel on a device takes device arrays")
    return value


def live(array: DeviceArray) -> Array:
    """The NumPy array behind a device array."""
    if array._memory.allocation.freed:
        raise BackendError("this device memory has been released")
    return array._values


def _bytes(*operands: Any) -> int:
    return sum(one.nbytes for one in operands if isinstance(one, DeviceArray))


def _place(array: DeviceArray) -> tuple[Any, ...]:
    return array.data.ptr, array.shape, array.strides
