"""The stand-in for cuBLAS. Like the real one it gets bare addresses, and reads by columns."""

import ctypes
from functools import partial
from typing import Any

import numpy as np

from minnet.backend.base import Array
from minnet.backend.cuda.products import AS_IT_IS, LONGEST_STACK, TF32_MATH, TRANSPOSED
from minnet.backend.sim.card import INDEX_LIMIT, Card
from minnet.errors import BackendError

TF32_MASK = 0xFFFFE000  # keeps 10 of float32's 23 bits of fraction


class Cublas:
    """The functions and their arguments have cuBLAS's own names. Each returns 0, for success."""

    def __init__(self, card: Card) -> None:
        self.card, self.tf32 = card, set[int]()  # the handles that are set to it
        self.cublasSgemmStridedBatched = partial(self._gemm, ctypes.c_float)
        self.cublasDgemmStridedBatched = partial(self._gemm, ctypes.c_double)
        self.cublasCreate_v2 = self.cublasDestroy_v2 = lambda handle: 0
        self.cublasSetStream_v2 = self.cublasSetWorkspace_v2 = lambda *arguments: 0

    def cublasSetMathMode(self, handle: Any, mode: int) -> int:
        (self.tf32.add if mode == TF32_MATH else self.tf32.discard)(id(handle))
        return 0

    # fmt: off
    def _gemm(
        self, kind: Any, handle: Any, transa: int, transb: int, m: int, n: int, k: int,
        alpha: int, A: int, lda: int, strideA: int, B: int, ldb: int, strideB: int,
        beta: int, C: int, ldc: int, strideC: int, batchCount: int,
    ) -> int:
        # fmt: on
        """C (m, n) = op(A) (m, k) @ op(B) (k, n) + beta C, for each of the stack."""
        if max(m, n, k, lda, ldb, ldc) >= INDEX_LIMIT:
            raise OverflowError("value too large to convert to int")
        if batchCount > LONGEST_STACK:
            raise BackendError(f"a stack of {batchCount:,} products is more than one launch takes")
        add = kind.from_address(beta).value
        if kind.from_address(alpha).value != 1 or add not in (0, 1):
            raise BackendError("the simulated cuBLAS takes only alpha = 1, and beta = 0 or 1")

        def stack(at: int, rows: int, columns: int, leading: int, stride: int, op: int) -> Array:
            """(batchCount, rows, columns), after the operation."""
            if op == TRANSPOSED:
                return stack(at, columns, rows, leading, stride, AS_IT_IS).mT
            allocation, item = self.card.allocation_at(at), ctypes.sizeof(kind)
            if leading < max(1, rows) or at % item:
                raise BackendError("CUBLAS_STATUS_INVALID_VALUE: a leading dimension or alignment")
            shape, strides = (batchCount, rows, columns), (stride * item, item, leading * item)
            return np.ndarray(shape, kind, allocation.bytes, at - allocation.address, strides)

        a, b = stack(A, m, k, lda, strideA, transa), stack(B, k, n, ldb, strideB, transb)
        c = stack(C, m, n, ldc, strideC, AS_IT_IS)
        if np.may_share_memory(a, c) or np.may_share_memory(b, c):
            raise BackendError("cuBLAS would overwrite its own input")
        copies = [batchCount if stride else 1 for stride in (strideA, strideB, strideC)]
        sizes = m * k * copies[0], k * n * copies[1], m * n * copies[2] * (1 + int(add))
        tf32 = id(handle) in self.tf32 and kind is ctypes.c_float
        product = partial(_product, b.mT, a.mT, c.mT, bool(add), tf32)
        self.card.launch(product, max(sizes), sum(sizes) * a.itemsize)
        return 0


def _product(a: Array, b: Array, out: Array, add: bool, tf32: bool) -> None:
    if tf32:  # to the nearest
        a, b = ((x.view("u4") + 0x1000 & TF32_MASK).view("f4") for x in (a, b))
    if add:
        out += a @ b
    else:
        np.matmul(a, b, out=out)
