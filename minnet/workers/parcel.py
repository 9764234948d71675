"""Pickles work for local workers, with its arrays in one file that they all map.

The file has no name, so nothing is left of it however the run ends. It holds the arrays, then
the pickle, then the pickle's offset.
"""

import importlib.machinery
import io
import mmap
import os
import pickle
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import FunctionType
from typing import IO, Any

import cloudpickle
import numpy as np

from minnet.advice import advice
from minnet.backend import Array, Shape
from minnet.data.rows import ArrayRows
from minnet.data.tables.store import CacheFile
from minnet.data.tables.table import Table
from minnet.errors import UsageError
from minnet.model.model import Model
from minnet.training.request import Training

SMALL = 256  # bytes of an array that costs no more to copy than to describe
_ALIGNMENT = 64
_PIECE = 2**16  # elements written at a time
_THE_MAP = "map"  # stands in the pickle for the mapped file


@dataclass(frozen=True)
class Work:
    """What the caller packs."""

    request: Training  # with the resources settled, and no callbacks or starting model
    start: Array | None  # that model's weights
    callbacks: bool
    watched: bool  # the caller wants to see each step


def pack(work: object, file: IO[bytes]) -> tuple[list[int], list[type]]:
    """Returns the descriptors that workers must inherit, the file's first, and the classes in it.

    A worker's replies name those classes by position.
    """
    stream = io.BytesIO()
    with ExitStack() as undo:
        packer = _Packer(stream, file, undo)
        try:
            packer.dump(work)
            packer.dump(list(packer.classes))
        except (TypeError, ValueError, pickle.PicklingError, RuntimeError) as error:
            raise UsageError(
                f"the net, data and recipe cannot be sent to workers: {error}. Open files, locks "
                "and connections when they are first used, not in __init__; or use "
                + advice("workers", 1)
                + "."
            ) from error
    offset = file.tell()
    file.write(stream.getbuffer())
    file.write(offset.to_bytes(8, "little"))
    file.flush()
    return [file.fileno(), *packer.descriptors], packer.classes


def unpack(descriptor: int, classes: list[type]) -> Any:
    """The work, with `classes` filled in. A worker that edits an array edits only its own copy."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    memory.seek(int.from_bytes(memory[-8:], "little"))
    unpickler = _Unpickler(memory, {_THE_MAP: memory})
    work = unpickler.load()
    classes += unpickler.load()
    return work


def dump_reply(reply: object, classes: list[type]) -> bytes:
    """Sent back by value, a script's class would be redefined under the script's feet."""

    class Replier(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return classes.index(value) if isinstance(value, type) and value in classes else None

    stream = io.BytesIO()
    Replier(stream).dump(reply)
    return stream.getvalue()


def load_reply(data: bytes, classes: list[type]) -> Any:
    return _Unpickler(io.BytesIO(data), classes).load()


def send_weights(connection: Connection, model: Model) -> None:
    for start in range(0, len(model.vector), _PIECE):
        piece = model.backend.on_host(model.vector[start : start + _PIECE])
        connection.send_bytes(piece.view(np.uint8).data)


def receive_weights(connection: Connection, model: Model) -> None:
    for start in range(0, len(model.vector), _PIECE):
        piece = np.frombuffer(connection.recv_bytes(), model.vector.dtype)
        model.backend.upload(piece, model.vector[start : start + _PIECE])


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, known: Any) -> None:
        super().__init__(file)
        self.known = known

    def persistent_load(self, key: Any) -> Any:
        return self.known[key]


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes], arrays: IO[bytes], undo: ExitStack) -> None:
        super().__init__(stream)
        self.arrays, self.undo = arrays, undo
        self.classes: list[type] = []
        self.descriptors: list[int] = []
        self.modules: set[str] = {"__main__"}  # that have been looked for
        self.written: dict[range, int] = {}  # the offset in the file of each span of addresses
        self.alive: list[Array] = []  # so that those addresses are not used again
        self.the_map = object()

    def persistent_id(self, value: object) -> str | None:
        return _THE_MAP if value is self.the_map else None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if type(value) is ArrayRows:
            return ArrayRows, (value.array, value.owned)
        if isinstance(value, Table):  # by itself, it would have each worker read the file again
            return object.__reduce_ex__(value, self.proto)
        if isinstance(value, CacheFile):
            self.descriptors.append(value.file.fileno())
            return _inherited, (value.file.fileno(),)
        if torch and type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
            return torch.from_numpy, (value.numpy(),)
        if isinstance(value, type):
            self.classes.append(value)
        if isinstance(value, type | FunctionType):
            self._carry_if_lost(value.__module__)
        return super().reducer_override(value)

    def _reduce_array(self, array: Array) -> Any:
        if array.dtype.hasobject or array.nbytes <= SMALL:
            return NotImplemented
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root, np.memmap) and _mirrors_its_file(root):
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _in_file, (str(root.filename), array.shape, array.dtype, offset, array.strides)

        addresses = range(*np.lib.array_utils.byte_bounds(array))
        if len(addresses) > array.nbytes:  # a view with gaps: write only what it shows
            return np.ndarray, (array.shape, array.dtype, self.the_map, self._write(array))
        if addresses not in self.written:
            self.written[addresses] = self._write(_bytes_under(array, addresses))
            self.alive.append(array)
        offset = self.written[addresses] + array.ctypes.data - addresses.start
        return np.ndarray, (array.shape, array.dtype, self.the_map, offset, array.strides)

    def _write(self, array: Array) -> int:
        self.arrays.write(bytes(-self.arrays.tell() % _ALIGNMENT))
        offset = self.arrays.tell()
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _PIECE):
            self.arrays.write(flat[start : start + _PIECE].tobytes())
        return offset

    def _carry_if_lost(self, name: str | None) -> None:
        """Send the code of a module that was loaded from a path, as pytest loads a test."""
        if name is None or name in self.modules or name not in sys.modules:
            return
        self.modules.add(name)
        if not _importable(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])


def _importable(name: str) -> bool:
    """Whether a new process with this `sys.path` would find the module's package."""
    package = name.partition(".")[0]
    if importlib.machinery.PathFinder.find_spec(package):
        return True
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _mirrors_its_file(array: "np.memmap[Any, Any]") -> bool:
    if not isinstance(array.base, mmap.mmap) or array.mode == "c":  # "c" keeps edits in memory
        return False
    path = array.filename
    return path is not None and os.path.isfile(path) and os.path.getsize(path) == array.base.size()


def _bytes_under(array: Array, addresses: range) -> Array:
    """The memory of a view with no gaps, in which elements may repeat, as windows do."""
    lowest = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
    first = np.asarray(lowest).reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (len(addresses),), (1,))


def _inherited(descriptor: int) -> CacheFile:
    return CacheFile(os.dup(descriptor))


def _in_file(path: str, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape) -> Array:
    """An array that lies in a map of the user's own file."""
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
