"""The NumPy backend."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minnet.backend import blas, system
from minnet.backend.base import Array, Backend, check_matrix
from minnet.backend.blas import blas_kernel

KIB, MIB = 2**10, 2**20
SMALL_PRODUCT = 1_000_000  # terms, up to which these OpenBLAS kernels multiply without packing:
IN_PLACE_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")
NARROWEST = 48  # a strip of such a product is a multiple of this many rows or columns
SQUARE, SHORTEST_DOT = 32, 256  # for `_by_squares`: the side of a square, and the fewest terms
THIN = 16  # columns: one vector register of float32
HOLDS_THE_GIL = 500  # `matmul` does so for a result up to this size, however long it takes
LONG_SUM = 2**15  # elements: a shorter sum ends before another thread could take the GIL
UNSHARED_PRODUCT = 9216  # terms: OpenBLAS gives no shorter product to its threads

_this_thread = threading.local()


class NumpyBackend(Backend):
    name = "numpy"
    tuning = "cpu"
    alignment = 64
    grain_bytes = 1 * MIB
    chunk_bytes = 16 * MIB
    block_bytes = 512 * KIB  # near a core's own cache; much less, and threads queue for the GIL

    def __init__(self) -> None:
        super().__init__(np)
        self.strips = False  # cut long products into small ones; only some kernels repay it

    def __reduce__(self) -> str:
        return "NUMPY"

    def to_host(self, array: Array) -> Array:
        return array.copy()

    def available(self, threads: int) -> tuple[int, str]:
        headroom, addresses = system.available_memory(), system.address_space()
        if addresses is None:
            return headroom
        # A thread reserves a stack, a heap and a BLAS buffer, though it touches little of them.
        return min(
            headroom, (max(0, addresses - 32 * MIB - (threads + 1) * 112 * MIB), "ulimit -v")
        )

    def outside(self, threads: int) -> dict[str, int]:
        return {"BLAS buffers and thread stacks": threads * 4 * MIB}

    @contextmanager
    def running(self) -> Iterator[None]:
        with blas.one_thread_in_process():
            self.strips = blas_kernel().endswith(IN_PLACE_KERNELS)
            yield

    def needs_running(self, operations: float) -> bool:
        return operations >= 2 * UNSHARED_PRODUCT or not blas_kernel().startswith("openblas")

    @contextmanager
    def in_thread(self, tf32: bool = False) -> Iterator[None]:
        if getattr(_this_thread, "is_set", False):  # an optimizer's epoch runs many programs
            yield
            return
        with blas.one_thread_in_this_thread(), super().in_thread():
            try:
                _this_thread.is_set = True
                yield
            finally:
                _this_thread.is_set = False

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        plain = a.flags.forc and b.flags.forc and out.flags.c_contiguous
        if not plain:
            for operand in (a, b, out):
                check_matrix(operand)
        if plain and a.ndim == b.ndim == 2 and len(b) == 1:
            np.dot(a, b, out=out)  # `matmul` would not give an outer product to BLAS
        elif out.ndim > 2 or a.size * b.shape[1] < SMALL_PRODUCT // 16:
            np.matmul(a, b, out=out)
        elif plain and a.flags.c_contiguous and (out.size <= HOLDS_THE_GIL or self._is_thin(b)):
            rows = max(8, SMALL_PRODUCT // b.size // 8 * 8) if self.strips else len(a)
            for start in range(0, len(a), rows):
                np.dot(a[start : start + rows], b, out=out[start : start + rows])
        elif plain and out.size <= HOLDS_THE_GIL:
            np.dot(a, b, out=out)
        elif self.strips and _suits_squares(a, b):
            _by_squares(a, b, out)
        elif not self.strips or b.strides[1] != b.itemsize:
            np.matmul(a, b, out=out)
        elif a.size < b.size or len(a) < NARROWEST:
            self.transform(a, b[None], out[None])
        else:
            _by_rows(a, b, out)

    def _is_thin(self, b: Array) -> bool:
        """Whether a few rows at a time, as long dot products, beat packing for so few columns."""
        return self.strips and b.shape[1] <= THIN and len(b) >= THIN * NARROWEST

    def transform(self, matrix: Array, x: Array, out: Array) -> None:
        columns = x.shape[-1]
        width = SMALL_PRODUCT // matrix.size // NARROWEST * NARROWEST
        whole = columns - columns % width if self.strips and 0 < width < columns else 0
        if whole:  # as a stack of small products, which is up to twice as fast as one long one
            strips, results = (
                array[..., :whole].reshape(*array.shape[:-1], -1, width).swapaxes(-3, -2)
                for array in (x, out)
            )
            np.matmul(matrix, strips, out=results)
            x, out = x[..., whole:], out[..., whole:]
        if whole < columns:
            np.matmul(matrix, x, out=out)

    def column_sums(self, a: Array, ones: Array, out: Array) -> None:
        frees_the_gil = a.size >= LONG_SUM and a.flags.c_contiguous and a.dtype == out.dtype
        (np.dot if frees_the_gil else np.matmul)(ones[: len(a)], a, out=out)

    def copy_pixels(self, out: Array, source: Array) -> None:
        pixel = f"V{out.shape[-1] * out.itemsize}"  # as one element, which is twice as fast
        np.copyto(out.view(pixel), source.view(pixel))

    def relu(self, x: Array, out: Array) -> None:
        x.clip(0.0, np.inf, out=out)  # three times as fast as `maximum` with a scalar


def _suits_squares(a: Array, b: Array) -> bool:
    """Whether a @ b is long dot products of contiguous vectors, and `a` stays in the cache."""
    contiguous = a.strides[1] == b.strides[0] == a.itemsize
    whole = len(a) % SQUARE == b.shape[1] % SQUARE == 0
    terms = SHORTEST_DOT <= len(b) <= SMALL_PRODUCT // SQUARE**2
    return contiguous and whole and terms and a.nbytes <= NumpyBackend.block_bytes


def _by_squares(a: Array, b: Array, out: Array) -> None:
    """Such a product as a grid of small ones, each of which makes a square of `out`."""
    rows, columns = a.reshape(-1, SQUARE, len(b)), b.T.reshape(-1, 1, SQUARE, len(b))
    squares = out.reshape(len(rows), SQUARE, len(columns), SQUARE).transpose(2, 0, 1, 3)
    np.matmul(rows, columns.swapaxes(2, 3), out=squares)


def _by_rows(a: Array, b: Array, out: Array) -> None:
    """A tall product as a stack of small ones."""
    height = SMALL_PRODUCT // b.size // NARROWEST * NARROWEST
    whole = len(a) - len(a) % height if 0 < height < len(a) else 0
    if whole:
        strips = a[:whole].reshape(-1, height, len(b))
        np.matmul(strips, b, out=out[:whole].reshape(len(strips), height, -1))
    if whole < len(a):
        np.matmul(a[whole:], b, out=out[whole:])


NUMPY = NumpyBackend()
