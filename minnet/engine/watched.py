"""Checks on the kernels of a user's layer.

Every run checks on its first samples that each output is written in full. With `debug=True`, every
call is also checked for making new arrays, and for keeping the ones that it was given.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine.steps import Job, Step
from minnet.errors import UsageError
from minnet.memory import format_size

POISON = 0xFF  # as a float, a NaN that no arithmetic makes
CURE = "Write through out=, and ask for working arrays with scratch()."


class _Guard:
    """Refuses any array that is not a view of those that the kernel was given."""

    def __init__(self, step: Step, arrays: list[Array]) -> None:
        self.name, self.arrays = step.name, arrays

    def check(self, result: object) -> None:
        for array in result if isinstance(result, tuple) else (result,):
            if not isinstance(array, np.ndarray) or array.size <= 1:
                continue
            plain = _plain(array)
            if not any(np.may_share_memory(plain, given) for given in self.arrays):
                raise UsageError(
                    f"step {self.name} allocated {format_size(array.nbytes)} outside the arena, "
                    f"for an array of shape {array.shape}. {CURE}"
                )


class _Watched(np.ndarray[Any, Any]):
    """An array that has its guard check every array that NumPy derives from it."""

    guard: _Guard

    def __array_finalize__(self, source: object) -> None:
        if isinstance(source, _Watched):
            self.guard = source.guard
            self.guard.check(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.get("out")
        if out:
            options["out"] = tuple(map(_plain, out))
        if "where" in options:
            options["where"] = _plain(options["where"])
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        self.guard.check(result)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        self.guard.check(result)
        return result


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Watched) else value


def watching(step: Step) -> Callable[..., None]:
    """Wrap a kernel so that it fails if it allocates, keeps an array or skips an output."""

    def kernel(xp: Backend, job: Job, /, **arrays: Array) -> None:
        for name in step.sums:
            arrays[name].view(np.uint8).fill(POISON)
        guard = _Guard(step, list(arrays.values()))
        handed = {name: _watched(array, guard) for name, array in arrays.items()}
        step.kernel(xp, job, **handed)
        references = {name: weakref.ref(array) for name, array in handed.items()}
        handed.clear()
        for name, reference in references.items():
            if reference() is not None:
                raise UsageError(
                    f"step {step.name} kept {name} for later, when other tensors will have its "
                    "bytes. A layer has no state: backward can ask for x and y by name."
                )
        _check_written(step, arrays)

    return kernel


def probing(step: Step) -> Callable[..., None]:
    """Wrap a kernel so that its first call of a run fails if it leaves an output unwritten."""

    def kernel(xp: Backend, job: Job, /, **arrays: Array) -> None:
        if job.batch.number or job.start or (job.band and job.band.top):
            step.kernel(xp, job, **arrays)
            return
        for name in _outputs(step):
            arrays[name].view(np.uint8).fill(POISON)
        step.kernel(xp, job, **arrays)
        _check_written(step, arrays)

    return kernel


def _outputs(step: Step) -> list[str]:
    """Those that can be checked. A cache is written in part, and any bits are a valid integer."""
    whole = {name: tensor for name, tensor in step.writes.items() if not tensor.resident}
    return [name for name, tensor in {**whole, **step.sums}.items() if tensor.dtype.kind == "f"]


def _check_written(step: Step, arrays: dict[str, Array]) -> None:
    for name in _outputs(step):
        bits = arrays[name].view(f"u{arrays[name].itemsize}")
        if bits.max(initial=0) == np.iinfo(bits.dtype).max:
            raise UsageError(
                f"step {step.name} left some of {name} unwritten, or read it or its scratch "
                f"before writing. Set it with out=: `{name} = ...` only rebinds the name, and "
                f"`{name} += ...` adds to arbitrary bytes."
            )


def _watched(array: Array, guard: _Guard) -> _Watched:
    view: _Watched = array.view(_Watched)
    view.guard = guard
    return view
