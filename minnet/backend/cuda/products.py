"""Matrix products, straight through cuBLAS.

`cupy.matmul` copies a stack that is transposed, any operand that is sliced, and the terms of a 1x1
result. cuBLAS itself takes all of those where they lie, and is given nowhere to put a copy. It is
called through ctypes, since CuPy's binding refuses while a graph is being captured.
"""

import ctypes
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from minnet.backend.base import Array, check_matrix
from minnet.backend.cuda.memory import DeviceSlab
from minnet.errors import BackendError

LONGEST_STACK = 65_535  # a launch's grid has no more blocks along its last axis
AS_IT_IS, TRANSPOSED = 0, 1  # cublasOperation_t
EXACT_MATH, TF32_MATH = 0, 3  # cublasMath_t
_LETTERS: dict[Any, str] = {np.dtype(np.float32): "S", np.dtype(np.float64): "D"}
_ZERO_AND_ONE = {letter: np.array([0, 1], dtype) for dtype, letter in _LETTERS.items()}


@cache
def load_cublas() -> Any:
    """The library that CuPy itself would use."""
    from cuda import pathfinder

    library: Any = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    address, number = ctypes.c_void_p, ctypes.c_int
    operand = [address, number, ctypes.c_longlong]
    product = [address, *[number] * 5, address, *operand, *operand, address, *operand, number]
    library.cublasSgemmStridedBatched.argtypes = product
    library.cublasDgemmStridedBatched.argtypes = product
    library.cublasSetStream_v2.argtypes = [address, address]
    library.cublasSetWorkspace_v2.argtypes = [address, address, ctypes.c_size_t]
    return library


@dataclass(slots=True)
class Operand:
    """A matrix or a stack in the terms of BLAS. Distances are in elements."""

    address: int
    by_columns: bool
    leading: int  # from one row to the next, or from one column if `by_columns`
    stride: int  # from one matrix to the next; 0 shares one among the whole stack

    @classmethod
    def of(cls, array: Array) -> "Operand":
        check_matrix(array)
        rows, columns = array.shape[-2:]
        down, across = (stride // array.itemsize for stride in array.strides[-2:])
        stride = array.strides[0] // array.itemsize if array.ndim == 3 and len(array) > 1 else 0
        if stride < 0:
            raise BackendError("matmul cannot take a stack in reverse. Copy it into scratch first.")
        # An axis of length 1 may have any stride, but cuBLAS checks the leading dimension.
        if (across == 1 or columns == 1) and (down >= columns or rows == 1):
            return cls(array.data.ptr, False, down if rows > 1 else columns, stride)
        return cls(array.data.ptr, True, across if columns > 1 else rows, stride)


class Products:
    """One thread's handle to cuBLAS. With a workspace of its own, cuBLAS allocates nothing."""

    def __init__(self, cupy: Any, cublas: Any, workspace: DeviceSlab) -> None:
        self._cupy, self._cublas, self._handle = cupy, cublas, ctypes.c_void_p()
        self._workspace = workspace.view(0, (workspace.nbytes,), np.uint8)
        self._settings: tuple[int, bool] | None = None  # the handle's stream, and `tf32`
        _check_status(cublas.cublasCreate_v2(ctypes.byref(self._handle)))
        weakref.finalize(self, cublas.cublasDestroy_v2, self._handle).atexit = False

    def multiply(self, a: Array, b: Array, out: Array, add: bool, tf32: bool) -> None:
        """out = a @ b, or with `add`, out += a @ b. Beside a stack, either may be one matrix."""
        letter = _checked(self._cupy, a, b, out)
        if not (a.size and b.size):
            if not add:
                out.fill(0)
            return
        left, right, result = Operand.of(a), Operand.of(b), Operand.of(out)
        if result.by_columns:
            self.multiply(b.swapaxes(-1, -2), a.swapaxes(-1, -2), out.swapaxes(-1, -2), add, tf32)
            return
        self._set(self._cupy.cuda.get_current_stream().ptr, tf32)
        # cuBLAS reads by columns, and so sees each matrix transposed: ask it for outᵀ = bᵀ aᵀ.
        gemm = getattr(self._cublas, f"cublas{letter}gemmStridedBatched")
        turns = [TRANSPOSED if x.by_columns else AS_IT_IS for x in (right, left)]
        sizes = out.shape[-1], out.shape[-2], a.shape[-1]
        zero = _ZERO_AND_ONE[letter].ctypes.data
        one, stack = zero + out.itemsize, len(out) if out.ndim == 3 else 1
        for start in range(0, stack, LONGEST_STACK):
            first, second, third = (
                (x.address + start * x.stride * out.itemsize, x.leading, x.stride)
                for x in (right, left, result)
            )
            terms = one, *first, *second, one if add else zero, *third
            count = min(LONGEST_STACK, stack - start)
            _check_status(gemm(self._handle, *turns, *sizes, *terms, count))

    def _set(self, stream: int, tf32: bool) -> None:
        """Setting the stream makes cuBLAS forget its workspace, so that comes after."""
        if self._settings != (stream, tf32):
            cublas, handle, room = self._cublas, self._handle, self._workspace
            _check_status(cublas.cublasSetStream_v2(handle, stream))
            _check_status(cublas.cublasSetWorkspace_v2(handle, room.data.ptr, room.nbytes))
            _check_status(cublas.cublasSetMathMode(handle, TF32_MATH if tf32 else EXACT_MATH))
            self._settings = stream, tf32


def _check_status(status: int) -> None:
    if status:
        raise BackendError(f"cuBLAS failed with status {status}")


def _checked(cupy: Any, a: Array, b: Array, out: Array) -> str:
    """cuBLAS sees only addresses, so nothing after this would notice a mistake."""
    if not all(isinstance(array, cupy.ndarray) for array in (a, b, out)):
        raise BackendError("matmul was given a host array. On a device, make it a Parameter.")
    if not (a.dtype == b.dtype == out.dtype and out.dtype in _LETTERS):
        raise BackendError(
            f"matmul needs all float32 or all float64, not {a.dtype} @ {b.dtype} -> {out.dtype}"
        )
    stacks = {array.shape[:-2] for array in (a, b)} - {()} or {()}
    if not (
        all(array.ndim in (2, 3) for array in (a, b, out))
        and stacks == {out.shape[:-2]}
        and a.shape[-1] == b.shape[-2]
        and out.shape[-2:] == (a.shape[-2], b.shape[-1])
    ):
        raise BackendError(
            f"matmul takes matrices or equal stacks that fit, not {a.shape} @ {b.shape} "
            f"-> {out.shape}"
        )
    if cupy.may_share_memory(a, out) or cupy.may_share_memory(b, out):
        raise BackendError("matmul's `out` lies among the bytes of an input. Use scratch for it.")
    return _LETTERS[out.dtype]
