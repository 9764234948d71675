"""The backend for one CUDA device. All work goes in order down the calling thread's stream."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from minnet.backend import system
from minnet.backend.base import ELEMENTWISE, Array, Backend, Shape
from minnet.backend.cuda.memory import (
    TO_DEVICE,
    TO_HOST,
    DeviceSlab,
    PinnedSlab,
    Selection,
    UploadRing,
)
from minnet.backend.cuda.products import Products
from minnet.backend.slab import Slab
from minnet.errors import BackendError

MIB = 2**20
# The margin is left free on the card. A quarter of it is cuBLAS's workspace, which is as much as
# cuBLAS asks for on any card, a quarter is the ring for uploads, and the rest holds loaded code.
MARGIN = 128 * MIB
# Without CUB, each output of a reduction gets one block of threads. So a few long rows are first
# reduced in pieces, into a workspace of 64 KiB.
FEW_ROWS, LONG_ROW, PIECES = 8, 2**16, 1023

_accelerators = system.fork_safe_lock()


class _Own(threading.local):
    """What each thread has for itself. The parts are made when they are first needed."""

    ring: UploadRing | None = None
    products: Products | None = None
    pieces: Slab | None = None
    tf32 = False


class CupyBackend(Backend):
    tuning = "cuda"
    alignment = 256
    operand_alignment = 16  # cuBLAS chooses between kernels by how wide a load it can use
    host_arrays = threaded = False
    staging_bytes = 16 * MIB
    largest_call = 2**31 - 1
    # These decide the rounding and the plan, so they are the same for every card. A sweep through
    # a block should take several times as long as the launch of its kernel.
    grain_bytes = 16 * MIB
    chunk_bytes = 128 * MIB
    block_bytes = 16 * MIB

    def __init__(self, name: str, cupy: Any, cublas: Any, index: int = 0) -> None:
        super().__init__(cupy)
        self.name, self.device = name, Selection(cupy, index)
        self.cublas, self._own, self.card_id = cublas, _Own(), self.device.card.pci_bus_id
        for function in ELEMENTWISE - {"copyto"}:
            setattr(self, function, partial(self._elementwise, getattr(cupy, function)))

    # Memory

    def allocate(self, nbytes: int) -> Slab:
        return DeviceSlab(self.library, self.device, nbytes)

    def allocate_host(self, nbytes: int) -> Slab:
        return PinnedSlab(self.library, self.device, nbytes)

    def upload(self, host: Array, out: Array) -> None:
        if host.shape != out.shape or not out.flags.c_contiguous:
            raise BackendError(f"upload needs a contiguous array of shape {host.shape} to fill")
        with self.device:
            own = self._own
            own.ring = own.ring or UploadRing(self.library, self.device, self._quarter() // 2)
            own.ring.upload(host.reshape(-1), out.reshape(-1))

    def download(self, array: Array, out: Array) -> None:
        with self.device:
            array.get(out=out)

    def stash(self, array: Array, host: Array) -> None:
        self._copy(host.ctypes.data, array.data.ptr, array.nbytes, TO_HOST)

    def unstash(self, host: Array, out: Array) -> None:
        self._copy(out.data.ptr, host.ctypes.data, out.nbytes, TO_DEVICE)

    def _copy(self, to: int, source: int, nbytes: int, kind: int) -> None:
        """By address, since CuPy's `get` and `set` refuse while a graph is being captured."""
        cuda = self.library.cuda
        with self.device:
            cuda.runtime.memcpyAsync(to, source, nbytes, kind, cuda.get_current_stream().ptr)

    def mark(self) -> Callable[[], None]:
        with self.device:
            event = self.library.cuda.Event(disable_timing=True)
            event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def memory(self) -> tuple[int, int]:
        """The card's free and total bytes, with every process on it counted."""
        with self.device:
            free, total = self.library.cuda.runtime.memGetInfo()
        return int(free), int(total)

    def readings(self) -> dict[str, float]:
        free, total = self.memory()
        return {"memory": total - free}

    def available(self, threads: int) -> tuple[int, str]:
        return max(0, self.memory()[0] - 4 * self._quarter()), f"the free memory of {self.name}"

    def outside(self, threads: int) -> dict[str, int]:
        quarter = self._quarter()
        return {
            "cuBLAS's workspace, on the device": quarter,
            "uploads under way, on the device": quarter,
            "loaded kernels and graphs, on the device": 2 * quarter,
            "uploads under way": MARGIN // 4,
        }

    def _quarter(self) -> int:
        """Of the margin, which on a small card is a sixteenth of its memory."""
        return min(MARGIN, self.memory()[1] // 16) // 4096 * 1024

    def capture(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """The first time, the calls are made, which loads their kernels, and then captured."""
        make_calls = super().capture(calls)
        graphs: list[Any] = []

        def replay() -> None:
            with self.device:
                if graphs:
                    graphs[0].launch()
                    return
                make_calls()
                with self.library.cuda.Stream(non_blocking=True) as stream:
                    stream.begin_capture()
                    try:
                        make_calls()
                    finally:
                        graph = stream.end_capture()
                graphs.append(graph)

        return replay

    # Settings

    def running(self) -> AbstractContextManager[None]:
        return self.device

    @contextmanager
    def in_thread(self, tf32: bool = False) -> Iterator[None]:
        before, self._own.tf32 = self._own.tf32, tf32
        try:
            with self.device, super().in_thread():
                yield
        finally:
            self._own.tf32 = before

    @contextmanager
    def device_allocations(self) -> Iterator[list[int]]:
        cuda, sizes = self.library.cuda, []
        usual = cuda.get_allocator()

        def counting(nbytes: int) -> Any:
            sizes.append(nbytes)
            return usual(nbytes)

        with cuda.using_allocator(counting):
            yield sizes

    # Arithmetic

    def _elementwise(self, function: Callable[..., Array], *arrays: Any, **options: Any) -> Array:
        """CuPy copies an input that overlaps `out`, unless it is the very same object."""
        out = options.get("out")
        if isinstance(out, self.library.ndarray):
            arrays = tuple(out if self._same_view(array, out) else array for array in arrays)
        with self.device:
            return function(*arrays, **options)

    def _same_view(self, array: Any, out: Array) -> bool:
        return array is out or (
            isinstance(array, self.library.ndarray)
            and (array.shape, array.strides, array.dtype) == (out.shape, out.strides, out.dtype)
            and array.data.ptr == out.data.ptr
        )

    def simulate(self, plain: Callable[..., None], /, **given: Any) -> None:
        """Says what the kernels just launched have computed. Only the simulator needs telling."""

    def copyto(self, out: Array, source: Any, **options: Any) -> None:
        if not self._same_view(source, out):
            with self.device:
                self.library.copyto(out, source, **options)

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        """With `add`, the product is added to `out`."""
        with self.device:
            own, cupy = self._own, self.library
            own.products = own.products or Products(
                cupy, self.cublas, DeviceSlab(cupy, self.device, self._quarter())
            )
            own.products.multiply(a, b, out, add, own.tf32)

    def windows(self, array: Array, shape: Shape, strides: Shape) -> Array:
        return self.library.ndarray(shape, array.dtype, memptr=array.data, strides=strides)

    def shifted(self, array: Array, nbytes: int) -> Array:
        return self.library.ndarray(array.shape, array.dtype, memptr=array.data + nbytes)

    def sum(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        self._reduce("sum", a, axis, out)

    def max(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        self._reduce("max", a, axis, out)

    def min(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        self._reduce("min", a, axis, out)

    def argmax(self, a: Array, *, out: Array) -> None:
        with self._without_cub():
            a.argmax(axis=-1, out=out)

    def _reduce(self, method: str, a: Array, axis: int | Shape | None, out: Array) -> None:
        with self._without_cub():
            along_rows = a.ndim == 2 and axis in (1, -1) and a.dtype.kind == "f"
            if along_rows and len(a) <= FEW_ROWS and a.shape[1] >= LONG_ROW:
                a = self._in_pieces(method, a)
            getattr(a, method)(axis=axis, out=out)

    def _in_pieces(self, method: str, a: Array) -> Array:
        """(rows, many) to (rows, PIECES + 1). The last piece is the rest, and is never empty."""
        own = self._own
        own.pieces = own.pieces or self.allocate(FEW_ROWS * (PIECES + 1) * 8)
        pieces = own.pieces.view(0, (len(a), PIECES + 1), a.dtype)
        whole = (a.shape[1] - 1) // PIECES * PIECES
        getattr(a[:, :whole].reshape(len(a), PIECES, -1), method)(axis=2, out=pieces[:, :PIECES])
        getattr(a[:, whole:], method)(axis=1, out=pieces[:, PIECES])
        return pieces

    @contextmanager
    def _without_cub(self) -> Iterator[None]:
        """CUB's reductions allocate. The switch is process-wide, so it is off for one call only."""
        core = self.library._core
        with _accelerators, self.device:
            routine, reduction = core.get_routine_accelerators(), core.get_reduction_accelerators()
            try:
                core.set_routine_accelerators([])
                core.set_reduction_accelerators([])
                yield
            finally:
                core.set_routine_accelerators(routine)
                core.set_reduction_accelerators(reduction)
