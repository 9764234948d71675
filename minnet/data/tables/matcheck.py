"""Checking the structure of a MATLAB v5 file.

SciPy's compiled reader trusts each element's type and count, and one damaged byte there can end
the process. So the elements are walked here first, and their contents left to SciPy.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

_MATRIX, _COMPRESSED = 14, 15
_DATA_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _STRUCT, _OBJECT, _CHAR, _SPARSE, _LAST_NUMERIC = 1, 2, 3, 4, 5, 15
_COMPLEX = 0x800
_DEEPEST = 32


class _Element(NamedTuple):
    type: int
    data: memoryview


def check_structure(contents: bytes, room: int) -> None:
    """Raise ValueError if the file is unsound, or unpacks to more than `room` bytes."""
    if 0 in contents[:4]:  # version 4, which SciPy reads in Python
        return
    order = "<" if contents[126:128] == b"IM" else ">"
    for element in _elements(memoryview(contents)[128:], order, padded=False):
        if element.type == _COMPRESSED:
            unpacked = zlib.decompressobj().decompress(element.data, room + 1)
            room -= len(unpacked)
            if room < 0:
                raise MemoryError("it unpacks to more than the free memory")
            element = next(_elements(memoryview(unpacked), order, padded=False))
        _check_matrix(element, order, depth=0)


def _elements(data: memoryview, order: str, padded: bool = True) -> Iterator[_Element]:
    start = 0
    while start < len(data):
        kind, size = struct.unpack_from(f"{order}II", data, start)
        if kind >> 16:  # a small element holds its data in the tag
            _require(kind >> 16 <= 4)
            yield _Element(kind & 0xFFFF, data[start + 4 : start + 4 + (kind >> 16)])
            start += 8
        else:
            _require(start + 8 + size <= len(data))
            yield _Element(kind, data[start + 8 : start + 8 + size])
            start += 8 + size + (-size % 8 if padded else 0)


def _check_matrix(matrix: _Element, order: str, depth: int) -> None:
    _require(matrix.type == _MATRIX and depth < _DEEPEST)
    parts = list(_elements(matrix.data, order))
    if not parts:
        return
    _require(len(parts) >= 3 and len(parts[0].data) == 8)
    flags = struct.unpack_from(f"{order}I", parts[0].data)[0]
    kind = flags & 0xFF
    plain = sum(part.type != _MATRIX for part in parts)  # these come first, then any matrices
    _require(all(part.type in _DATA_TYPES for part in parts[:plain]))
    if kind <= _LAST_NUMERIC:
        shape = struct.unpack(f"{order}{len(parts[1].data) // 4}i", parts[1].data)
        _require(len(shape) >= 2 and min(shape) >= 0)
        inner = 0  # matrices that it should hold
        if kind == _CELL:
            expected, inner = 3, math.prod(shape)
        elif kind in (_STRUCT, _OBJECT):
            expected = 5 + (kind == _OBJECT)
            name_length = struct.unpack(f"{order}i", parts[expected - 2].data)[0]
            _require(name_length > 0)
            inner = math.prod(shape) * (len(parts[expected - 1].data) // name_length)
            _require(inner > 0 or math.prod(shape) < 1 << 20)
        else:
            expected = (6 if kind == _SPARSE else 4) + bool(flags & _COMPLEX and kind != _CHAR)
        _require(plain == expected and len(parts) == plain + inner)
    for part in parts[plain:]:
        _check_matrix(part, order, depth + 1)


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("its structure is broken")
