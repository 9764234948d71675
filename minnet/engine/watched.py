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


def checked(step: Step, debug: bool) -> Callable[..., None]:
    """The step's kernel, with those checks."""
    # A cache is written in part, and any bits are a valid integer.
    whole = {name: tensor for name, tensor in step.writes.items() if not tensor.resident}
    outputs = [name for name, tensor in {**whole, **step.sums}.items() if tensor.dtype.kind == "f"]

    def kernel(xp: Backend, job: Job, /, **arrays: Array) -> None:
        if not debug and (job.batch.number or job.start or (job.band and job.band.top)):
            step.kernel(xp, job, **arrays)
            return
        for name in outputs:
            arrays[name].view(np.uint8).fill(POISON)
        if debug:
            _watch(step, xp, job, arrays)
        else:
            step.kernel(xp, job, **arrays)
        for name in outputs:
            bits = arrays[name].view(f"u{arrays[name].itemsize}")
            if bits.max(initial=0) == np.iinfo(bits.dtype).max:
                raise UsageError(
                    f"step {step.name} left some of {name} unwritten, or read it or its scratch "
                    f"before writing. Set it with out=: `{name} = ...` only rebinds the name, and "
                    f"`{name} += ...` adds to arbitrary bytes."
                )

    return kernel


def _watch(step: Step, xp: Backend, job: Job, arrays: dict[str, Array]) -> None:
    """Call a kernel, and refuse any array that is not a view of those that it was given."""

    def check(result: object) -> None:
        for array in result if isinstance(result, tuple) else (result,):
            is_array = isinstance(array, np.ndarray) and array.size > 1
            if is_array and not any(np.may_share_memory(_plain(array), a) for a in arrays.values()):
                raise UsageError(
                    f"step {step.name} allocated {format_size(array.nbytes)} outside the arena, "
                    f"for an array of shape {array.shape}. {CURE}"
                )

    handed = {name: array.view(_Watched) for name, array in arrays.items()}
    for name in arrays:
        handed[name].check = check
    step.kernel(xp, job, **handed)
    kept = weakref.WeakValueDictionary(handed)
    handed.clear()
    for name in kept:
        raise UsageError(
            f"step {step.name} kept {name} for later, when other tensors will have its bytes. "
            "A layer has no state: backward can ask for x and y by name."
        )


class _Watched(np.ndarray[Any, Any]):
    """An array that has every array that NumPy derives from it checked."""

    check: Callable[[object], None]

    def __array_finalize__(self, source: object) -> None:
        if isinstance(source, _Watched):
            self.check = source.check
            self.check(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.get("out")
        if out:
            options["out"] = tuple(map(_plain, out))
        if "where" in options:
            options["where"] = _plain(options["where"])
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        self.check(result)
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        self.check(result)
        return result


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Watched) else value
