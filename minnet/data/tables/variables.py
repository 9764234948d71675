"""The arrays in .npy, .npz and .mat files. Nothing in them is unpickled."""

import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from minnet.backend.system import available_memory
from minnet.data.dataset import Array
from minnet.data.decoding import reading
from minnet.data.tables.matcheck import check_structure
from minnet.errors import DataError, require

_NUMERIC = ("double", "single", "logical", "int", "uint")  # how MATLAB's classes begin
_ALL = slice(None)


@dataclass(frozen=True)
class Variable:
    """An array, of which `read(rows, columns)` gives a part. A vector is one column."""

    name: str
    shape: tuple[int, ...]
    numeric: bool
    read: Callable[[slice, slice], Array]

    @staticmethod
    def of(name: str, array: Array) -> "Variable":
        array = array.reshape(-1, 1) if array.ndim < 2 else array
        numeric = array.dtype.kind in "biuf"
        return Variable(name, array.shape, numeric, lambda rows, columns: array[rows, columns])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> Array:
        return self.read(_ALL, _ALL)

    def transposed(self) -> "Variable":
        return replace(self, shape=self.shape[::-1], read=lambda *at: self.read(*at[::-1]).T)

    def last_axis_first(self) -> "Variable":
        return Variable.of(self.name, np.moveaxis(self.whole(), -1, 0))

    def __str__(self) -> str:
        return f"{self.name} ({'x'.join(map(str, self.shape))})"


def npy_variables(path: Path) -> list[Variable]:
    def mapped() -> Variable:  # afresh for each part, so that what was read leaves memory again
        with reading(path, "a NumPy array without Python objects"):
            return Variable.of(path.stem, np.load(path, mmap_mode="r", allow_pickle=False))

    return [replace(mapped(), read=lambda *at: mapped().read(*at))]


def npz_variables(path: Path) -> list[Variable]:
    with reading(path, "NumPy arrays without Python objects"), open(path, "rb") as file:
        _check_room(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        file.seek(0)
        arrays = np.load(file, allow_pickle=False)
        return [Variable.of(name, np.asarray(arrays[name])) for name in arrays.files]


def mat_variables(path: Path) -> list[Variable]:
    """MATLAB's formats up to v7."""
    scipy_io = require("scipy.io", "mat", "Reading .mat files")
    with reading(path, "a MATLAB file"), open(path, "rb") as file:
        _check_room(path, path.stat().st_size)
        check_structure(file.read(), available_memory().bytes)
        file.seek(0)
        contents = scipy_io.loadmat(file)
        named = [(name, value) for name, value in contents.items() if not name.startswith("__")]
        return [variable for name, value in named for variable in _unpack(name, value)]


def _unpack(name: str, value: Any) -> Iterator[Variable]:
    """A struct gives its fields, and a cell array its text or numbers."""
    if hasattr(value, "tocsr"):
        if hasattr(value, "check_format"):
            value.check_format(full_check=True)
        _check_room(Path(name), 8 * max(value.shape))
        sparse = value.tocsr()
        yield Variable(name, sparse.shape, True, lambda *at: sparse[at].toarray())
    elif not isinstance(value, np.ndarray) or type(value).__name__.startswith("Matlab"):
        return
    elif value.dtype.names:
        for field in value.dtype.names if value.size == 1 else ():
            yield from _unpack(f"{name}.{field}", value[field].item())
    elif value.dtype.kind != "O":
        yield Variable.of(name, value)
    elif all(isinstance(cell, np.ndarray) and cell.size <= 1 for cell in value.flat):
        cells = [str(cell.item()) if cell.size else "" for cell in value.flat]
        yield Variable.of(name, np.array(cells).reshape(value.shape))


def hdf5_variables(path: Path) -> list[Variable]:
    """MATLAB's v7.3, whose axes are stored in reverse. Numbers stay in the file until needed."""
    h5py = require("h5py", "mat", "Reading MATLAB v7.3 files")
    found: list[Variable] = []

    def visit(key: str, node: Any) -> None:
        if key.startswith("#") or not isinstance(node, h5py.Dataset) or node.ndim < 2:
            return
        if node.external or node.is_virtual or "MATLAB_empty" in node.attrs:
            return
        name = key.replace("/", ".")
        kind = node.attrs.get("MATLAB_class", b"double")
        kind = kind.decode() if isinstance(kind, bytes) else str(kind)
        if kind.startswith(_NUMERIC) and node.dtype.kind in "biuf":
            found.append(Variable(name, node.shape[::-1], True, part_of(key)))
        elif kind == "char":
            _check_room(path, 8 * node.size)
            found.append(Variable.of(name, np.array([_text(row) for row in node[()].T])))
        elif kind == "cell" and min(node.shape) == 1:
            _check_room(path, 64 * node.size)
            cells = [node.file[reference] for reference in node[()].flat]
            if all(cell.attrs.get("MATLAB_class") == b"char" for cell in cells):
                texts = ["" if "MATLAB_empty" in c.attrs else _text(c[()]) for c in cells]
                found.append(Variable.of(name, np.array(texts)))

    def part_of(key: str) -> Callable[[slice, slice], Array]:
        def read(rows: slice, columns: slice) -> Array:
            with reading(path, "a MATLAB file"), h5py.File(path, "r") as file:
                return np.asarray(file[key][..., columns, rows]).T

        return read

    with reading(path, "a MATLAB file"), h5py.File(path, "r") as file:
        file.visititems(visit)  # follows no link out of the file
    return found


def _text(codes: Array) -> str:
    return codes.astype("<u2").tobytes().decode("utf-16-le", "replace")


def _check_room(path: Path, nbytes: int) -> None:
    if nbytes > available_memory().bytes:
        raise DataError(
            f"{path.name} unpacks to {nbytes:,} bytes or more, which is more than the free memory. "
            "Save it as .npy, CSV or MATLAB v7.3, which are read a part at a time."
        )
