"""A table's numbers: in memory while they are few, in a temporary file otherwise."""

import io
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from minnet.advice import advice
from minnet.backend import system
from minnet.data.dataset import Array, Indices
from minnet.data.rows import ArrayRows, Rows, is_run
from minnet.errors import StorageError
from minnet.memory.spill import temporary_folder

MEMORY_LIMIT = 32 << 20  # bytes of one store that stay in memory
_PIECE = 32 << 10  # bytes of the temporaries that reading makes


class Store:
    """Collects blocks of float64 rows."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder, self.shape = folder, (0, 0)
        self.file: IO[bytes] = io.BytesIO()

    def add(self, block: Array) -> None:
        self.shape = (self.shape[0] + len(block), block.shape[1])
        try:
            self.file.write(np.ascontiguousarray(block).data)
            if isinstance(held := self.file, io.BytesIO) and held.tell() > MEMORY_LIMIT:
                folder = os.path.expanduser(self.folder or temporary_folder())
                self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                self.file.write(held.getvalue())
            self.file.flush()
        except OSError as error:
            raise StorageError(
                f"this table is too large for memory, and its temporary file cannot be written: "
                f"{error}. Free some space, or give " + advice("cache") + " a folder elsewhere."
            ) from None

    def finish(self) -> Rows:
        if isinstance(self.file, io.BytesIO):
            return ArrayRows(np.frombuffer(self.file.getvalue()).reshape(self.shape), owned=True)
        return FileRows(CacheFile(os.dup(self.file.fileno())), self.shape)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported
            self.file.close()


class CacheFile:
    """A file with no name, so that even a killed process leaves nothing behind."""

    def __init__(self, descriptor: int) -> None:
        self.file = io.FileIO(descriptor, "r+")
        self.release = weakref.finalize(self, self.file.close)

    def read(self, offset: int, memory: memoryview) -> None:
        while memory:
            count = system.read_at(self.file, offset, memory)
            if not count:
                raise StorageError("the table's temporary file was cut short. Read it again.")
            offset, memory = offset + count, memory[count:]

    def __reduce__(self) -> tuple[Any, ...]:
        """With no name to be found by, it pickles as its contents."""
        contents = bytearray(os.fstat(self.file.fileno()).st_size)
        self.read(0, memoryview(contents))
        return _refilled, (contents,)


def _refilled(contents: bytearray) -> CacheFile:
    with tempfile.TemporaryFile(dir=temporary_folder()) as file:
        file.write(contents)
        return CacheFile(os.dup(file.fileno()))


class FileRows(Rows):
    """Read by system calls, since the pages of a memory map would count as resident memory."""

    def __init__(self, cache: CacheFile, shape: tuple[int, int]) -> None:
        self.cache, self.shape, self.dtype = cache, shape, np.dtype(np.float64)

    def gather(self, indices: Indices, out: Array) -> None:
        size = 8 * self.shape[1]
        if out.dtype != self.dtype:
            step = max(1, _PIECE // size)
            for start in range(0, len(indices), step):
                out[start : start + step] = self.take(indices[start : start + step])
            return
        memory = out.data.cast("B")
        if is_run(indices):
            self.cache.read(int(indices[0]) * size, memory)
            return
        for position, index in enumerate(indices):
            self.cache.read(int(index) * size, memory[position * size : (position + 1) * size])


@dataclass(frozen=True)
class Span:
    """Stored columns start:stop as they are; or, with `lookup`, one column made one-hot."""

    start: int
    stop: int
    width: int  # in a sample
    lookup: Array | None = None  # the place of each stored code; -1 is read as missing


class SampleRows(Rows):
    """Stored rows as samples. Categories are stored as one number, and widened only when read."""

    def __init__(self, stored: Rows, spans: Sequence[Span]) -> None:
        self.stored, self.spans = stored, spans
        self.shape = (len(stored), sum(span.width for span in spans))
        self.dtype = np.dtype(np.float64)

    def gather(self, indices: Indices, out: Array) -> None:
        step = max(1, _PIECE // (8 * max(4, self.stored.shape[1])))
        for start in range(0, len(indices), step):
            stored = self.stored.take(indices[start : start + step])
            column = 0
            for span in self.spans:
                part = out[start : start + step, column : column + span.width]
                column += span.width
                if span.lookup is None:
                    part[...] = stored[:, span.start : span.stop]
                    continue
                codes = np.fmax(stored[:, span.start], -1).astype(np.intp)  # NaN becomes -1
                places = span.lookup[codes]
                part[...] = 0
                part[np.arange(len(part)), places] = 1
                part[places < 0] = np.nan

    def held(self) -> int:
        return self.stored.held() + 3 * max(_PIECE, 8 * self.stored.shape[1])
