"""What a kernel may ask of an array library. No operation here allocates: all write to `out`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend.slab import HostSlab, Slab
from minnet.errors import BackendError, UsageError

Array = Any  # a NumPy or CuPy array, as the backend has it
Shape = tuple[int, ...]  # an array's length along each axis

ELEMENTWISE = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "reciprocal", "absolute", "sign"}
    | {"maximum", "minimum", "square", "sqrt", "power", "exp", "expm1", "log", "log1p"}
    | {"tanh", "sin", "cos", "floor", "copyto"}
    | {"equal", "not_equal", "greater", "greater_equal", "less", "less_equal"}
    | {"logical_and", "logical_or", "logical_not"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
)


class Backend(ABC):
    """The `xp` of every kernel: the functions in `ELEMENTWISE`, by NumPy's names, and these.

    What is written here is for arrays on the host.
    """

    name: str
    tuning: str  # the package of minnet.tuned that holds its table
    alignment: int  # of every buffer, in bytes
    grain_bytes: int  # a grain's widest tensor is about this large
    chunk_bytes: int  # and a chunk's at most this large
    block_bytes: int  # a kernel works through its grain in blocks of about this size
    largest_call: int | None = None  # the most elements that an array in one call may have
    operand_alignment = 1  # a product's rounding may depend on its addresses modulo this
    host_arrays = True  # its arrays are NumPy's, so the host can read and fill them where they lie
    threaded = True  # several of the host's threads can share its work
    staging_bytes = 0  # the most host memory through which samples pass on their way in
    card_id = ""  # tells a card from the machine's others, whatever number a process knows it by

    def __init__(self, library: Any) -> None:
        self.library = library

    def __getattr__(self, name: str) -> Any:
        if name not in ELEMENTWISE:
            raise AttributeError(
                f"a backend has no {name!r}. It has matmul, sum, max, min, argmax, relu and "
                + ", ".join(sorted(ELEMENTWISE))
            )
        function = getattr(self.library, name)
        setattr(self, name, function)  # found directly from now on
        return function

    def __repr__(self) -> str:
        return f"<backend {self.name}>"

    # Memory

    def allocate(self, nbytes: int) -> Slab:
        """Committed memory where the arithmetic happens."""
        return HostSlab(nbytes)

    def allocate_host(self, nbytes: int) -> Slab:
        """Committed host memory from which `upload` is fast."""
        return HostSlab(nbytes)

    def upload(self, host: Array, out: Array) -> None:
        """Copy a contiguous NumPy array in. `host` may be reused as soon as this returns."""
        np.copyto(out, host)

    def download(self, array: Array, out: Array) -> None:
        """Copy a contiguous array out to NumPy, once all work on it is done."""
        np.copyto(out, array)

    # The same for memory from `allocate_host`, without waiting. See `mark`.
    stash, unstash = download, upload

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work queued so far. The host may then read its stashes."""
        return lambda: None

    def check_size(self, name: str, elements: int) -> None:
        """Refuse, while planning, an array that is too large for one call."""
        if self.largest_call is not None and elements > self.largest_call:
            raise UsageError(
                f"{name} would have {elements:,} elements in a single call, and {self.name} takes "
                f"at most {self.largest_call:,}. Use smaller samples or a narrower net; "
                + advice("band_rows", 32)
                + ", for images; or "
                + advice("backend", "numpy")
                + "."
            )

    @abstractmethod
    def available(self, threads: int) -> tuple[int, str]:
        """The bytes that an arena could take now, and what sets that limit."""

    @abstractmethod
    def outside(self, threads: int) -> dict[str, int]:
        """An allowance for what the library keeps outside any arena."""

    def sharing(self, workers: int) -> int:
        """Of so many workers on this machine, the most that draw on the same memory."""
        return workers

    def readings(self) -> dict[str, float]:
        """A device's memory in use, utilisation and power now, where they can be had."""
        return {}

    def to_host(self, array: Array) -> Array:
        """A new NumPy copy: for results and scalars, never inside a kernel."""
        copy = np.empty(array.shape, array.dtype)
        self.download(array, copy)
        return copy

    def on_host(self, array: Array) -> Array:
        """The values for the host to read: the array itself if it is NumPy's, or else a copy."""
        return array if self.host_arrays else self.to_host(array)

    def capture(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """One call that does all these in order, and will be made many times.

        They use fixed addresses and numbers, and never wait, so a GPU makes a graph of them.
        """
        return joined(calls)

    # Settings, all undone on the way out

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Process-wide settings for the length of a run."""

    def needs_running(self, operations: float) -> bool:
        """Whether steps of at most so many operations could tell if `running` were left out."""
        return True

    @contextmanager
    def in_thread(self, tf32: bool = False) -> Iterator[None]:
        """Settings that each computing thread needs for itself. Only a GPU heeds `tf32`."""
        with np.errstate(all="ignore"):  # the loop looks for divergence itself
            np.setbufsize(1024)  # bounds NumPy's cast buffers, and fixes how sums are cut
            yield

    @contextmanager
    def device_allocations(self) -> Iterator[list[int]]:
        """Collects the size of each device array that the library makes in this thread."""
        yield []

    # Operations whose good form differs between libraries

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array) -> None:
        """A product of matrices or of equal stacks; either input may be transposed."""

    def transform(self, matrix: Array, x: Array, out: Array) -> None:
        """out[i] = matrix @ x[i], for a small matrix and x of shape (stack, rows, many)."""
        self.matmul(matrix, x, out)

    def windows(self, array: Array, shape: Shape, strides: Shape) -> Array:
        """A view of a contiguous array, with any strides, to read from."""
        return np.ndarray(shape, array.dtype, array, 0, strides)

    def shifted(self, array: Array, nbytes: int) -> Array:
        """A view like `array`, `nbytes` further on, for `Buffer.shift`."""
        start = array.ctypes.data - array.base.ctypes.data + nbytes
        return np.ndarray(array.shape, array.dtype, array.base, start)

    def column_sums(self, a: Array, ones: Array, out: Array) -> None:
        """a (rows, columns), out (columns,). A product is far quicker than `sum` down columns."""
        self.matmul(ones[: len(a)].reshape(1, -1), a, out=out.reshape(1, -1))

    def copy_pixels(self, out: Array, source: Array) -> None:
        """`copyto` between views of one shape and type, each with its channels side by side."""
        self.copyto(out, source)

    def relu(self, x: Array, out: Array) -> None:
        self.maximum(x, 0, out=out)

    def sum(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        a.sum(axis=axis, out=out)

    def max(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        a.max(axis=axis, out=out)

    def min(self, a: Array, axis: int | Shape | None = None, *, out: Array) -> None:
        a.min(axis=axis, out=out)

    def argmax(self, a: Array, *, out: Array) -> None:
        """Along the last axis of a contiguous array; `out` is int64."""
        a.argmax(axis=-1, out=out)


def joined(calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def make_all() -> None:
        for call in calls:
            call()

    return calls[0] if len(calls) == 1 else make_all


def check_matrix(array: Array) -> None:
    """Refuse a layout that BLAS cannot take: NumPy would copy it where no tracer sees."""
    down, across = array.strides[-2:]
    rows, columns = array.shape[-2:]
    item = array.itemsize
    by_rows = (across == item or columns == 1) and (down >= columns * item or rows == 1)
    by_columns = (down == item or rows == 1) and (across >= rows * item or columns == 1)
    if not (by_rows or by_columns):
        raise BackendError(
            f"matmul would copy an operand of shape {array.shape} and strides {array.strides}. "
            "Copy it into scratch first."
        )
