"""Safetensors files with a version and a checksum, written and read a piece at a time.

A file is 8 bytes of length, a JSON header that long, and the tensors' bytes. The safetensors
package copies whole tensors in both directions, which a run at its budget has no room for.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minnet.advice import phrase
from minnet.backend import Array, Backend, Shape
from minnet.errors import DataError, MinnetError, StorageError
from minnet.memory import format_size
from minnet.model.files import replacing

FORMAT = 1
MAX_HEADER_BYTES = 100_000_000  # the most that other readers of safetensors accept
MAX_FILE_BYTES = 64 * 2**30
DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F64": np.dtype("<f8")}
PIECE = 2**15  # elements moved at a time

# Parsing JSON can take ten times its bytes, so a long header must first look like one: each name
# has a table, of texts for the metadata, and otherwise of three texts or short lists of numbers.
LONG_HEADER = 2**20
_TEXT = rb'\s*+"[^"\\]*+(?:\\.[^"\\]*+)*+"\s*+'
_FIELD = rb"%b:(?:%b|\s*+\[[\d,\s]{0,999}+\]\s*+),?" % (_TEXT, _TEXT)
_METADATA = rb'\s*+"__metadata__"\s*+:\s*+\{(?:%b){0,999}+\}' % _FIELD
_TENSOR = rb"%b:\s*+\{(?:%b){3}\}" % (_TEXT, _FIELD)
_HEADER = rb"\{(?:(?:%b|%b)\s*+,?)*+\}\s*+" % (_METADATA, _TENSOR)


class BadFileError(StorageError, DataError):
    """A model file or checkpoint that is missing, damaged, foreign, too new or too large."""


@dataclass(frozen=True)
class Stored:
    """An array to write. It may be any view whose elements, in order, make up `shape`."""

    array: Array
    shape: Shape

    def pieces(self, to_fill: bool) -> Iterator[Array]:
        """Views that cover it in order, for the file to take its values from or to fill."""
        return _pieces(self.array)


def write(path: Path, texts: Mapping[str, str], tensors: Mapping[str, Stored], xp: Backend) -> None:
    """`texts` become the file's metadata. The arrays belong to `xp`."""
    with replacing(path) as file:
        dump(file, texts, tensors, xp, title=str(path))


def dump(
    file: BinaryIO,
    texts: Mapping[str, str],
    tensors: Mapping[str, Stored],
    xp: Backend,
    title: str = "the model",
) -> None:
    """As `write`, into a file that is open and empty."""
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(tensors):
        array, shape = tensors[name].array, list(tensors[name].shape)
        nbytes = prod(shape) * array.itemsize
        kind, place = f"F{8 * array.itemsize}", [end, end + nbytes]
        entries[name], end = {"dtype": kind, "shape": shape, "data_offsets": place}, place[1]
    texts = {"minnet.format": str(FORMAT), **texts}
    checksum = _start_checksum(texts, entries)
    metadata = {"minnet.sha256": "0" * 64, **texts}  # it stands first, and is filled in last
    file.write(bytes(8))  # for the header's length
    file.writelines(_encoded({"__metadata__": metadata, **entries}, separators=(",", ":")))
    file.write(b" " * (-file.tell() % 8))
    length = file.tell() - 8
    if excess := _excess(length, 8 + length + end):
        raise StorageError(f"{title} cannot be written: {excess}")
    for name, entry in entries.items():
        for piece in tensors[name].pieces(to_fill=False):
            raw = np.ascontiguousarray(xp.on_host(piece), DTYPES[entry["dtype"]]).data
            checksum.update(raw)
            file.write(raw)
    file.seek(0)
    file.write(length.to_bytes(8, "little"))
    file.write(f'{{"__metadata__":{{"minnet.sha256":"{checksum.hexdigest()}'.encode())


def _encoded(value: Any, **style: Any) -> Iterator[bytes]:
    """`json.dumps` in pieces, since a wide table's description is long and each copy counts."""
    for text in json.JSONEncoder(**style).iterencode(value):
        for start in range(0, len(text), PIECE):
            yield text[start : start + PIECE].encode()


class Container:
    """An open file that has passed every check. `reading` makes one."""

    def __init__(self, path: Path, file: BinaryIO, only_header: bool = False) -> None:
        self.path, self._file = path, file
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        header = self._read_header(size)
        self._start = file.tell()
        self.texts = self._own_texts(header.pop("__metadata__", None))
        self.entries = dict(sorted(header.items()))  # each tensor's dtype, shape and data_offsets
        self._check_entries(size)
        self.checksum = self.texts.pop("minnet.sha256", None)
        if not only_header:
            self._check_sum()

    def damaged(self, how: str) -> BadFileError:
        return BadFileError(f"{self.path} is damaged: {how}. Use another copy of it.")

    def json(self, key: str) -> dict[str, Any]:
        value = _parsed(self.texts.get(key, ""))
        if not isinstance(value, dict):
            raise self.damaged(f"its {key} is missing or unreadable")
        return value

    def span(self, name: str) -> range:
        """Where a tensor's bytes lie in the file."""
        return range(*(self._start + offset for offset in self.entries[name]["data_offsets"]))

    def read(self, name: str, into: Stored, xp: Backend) -> None:
        entry, dtype = self.entries.get(name), into.array.dtype.newbyteorder("<")
        if not entry or (tuple(entry["shape"]), DTYPES[entry["dtype"]]) != (into.shape, dtype):
            raise self.damaged(f"it has no {dtype.name} tensor {name!r} of shape {into.shape}")
        self._file.seek(self.span(name).start)
        for piece in into.pieces(to_fill=True):
            host = np.frombuffer(self._bytes(piece.nbytes), dtype).reshape(piece.shape)
            xp.upload(host, piece)

    def _bytes(self, count: int) -> bytes:
        raw = self._file.read(count)
        if len(raw) < count:
            raise self.damaged("it ends too soon")
        return raw

    def _read_header(self, size: int) -> dict[str, Any]:
        opening = self._file.read(9)
        if opening[8:] != b"{" or opening.startswith(b"PK\3\4"):
            raise BadFileError(f"{self.path} is not a minnet model: {_what_it_is(opening)}")
        length = int.from_bytes(opening[:8], "little")
        if 8 + length > size:
            raise self.damaged("it ends inside its header")
        if excess := _excess(length, size):
            raise BadFileError(f"{self.path} cannot be opened: {excess}")
        self._file.seek(8)
        raw = self._bytes(length)
        header = None
        if length < LONG_HEADER or re.fullmatch(_HEADER, raw):
            with suppress(UnicodeDecodeError):
                text = raw.decode()
                del raw  # or there would be three copies
                header = _parsed(text)
        if not isinstance(header, dict):
            raise self.damaged("its header is unreadable")
        return header

    def _own_texts(self, metadata: Any) -> dict[str, str]:
        if not isinstance(metadata, dict) or "minnet.format" not in metadata:
            raise BadFileError(
                f"{self.path} is a safetensors file that minnet did not write, so it describes no "
                "net. To use its weights, give "
                + phrase(
                    "its path to minnet.build(net, data, weights=...).",
                    "it to minnet train as --weights.",
                )
            )
        texts = {key: text for key, text in metadata.items() if key.startswith("minnet.")}
        if not all(isinstance(text, str) for text in texts.values()):
            raise self.damaged("its metadata is not text")
        version = texts["minnet.format"]
        if version.isdecimal() and len(version) < 9 and int(version) > FORMAT:
            raise BadFileError(
                f"{self.path} has format {version}, from a newer minnet. This one reads format "
                f"{FORMAT}: update it."
            )
        if version != str(FORMAT):
            raise self.damaged("its format number is unreadable")
        return texts

    def _check_entries(self, size: int) -> None:
        """The tensors must tile the rest of the file, so none can claim more than is there."""
        for name, entry in self.entries.items():
            if not _is_entry(entry):
                raise self.damaged(f"its header misdescribes the tensor {name[:60]!r}")
        reached = self._start
        for span in sorted(map(self.span, self.entries), key=lambda span: (span.start, span.stop)):
            if span.start != reached:
                raise self.damaged("its tensors overlap or leave a gap")
            reached = span.stop
        if reached != size:
            raise self.damaged(f"it has {size:,} bytes, and should have {reached:,}")

    def _check_sum(self) -> None:
        checksum = _start_checksum(self.texts, self.entries)
        for span in map(self.span, self.entries):
            self._file.seek(span.start)
            for start in span[:: 4 * PIECE]:
                checksum.update(self._bytes(min(4 * PIECE, span.stop - start)))
        if checksum.hexdigest() != self.checksum:
            raise self.damaged("its contents do not match its checksum")


@contextmanager
def reading(path: Path, only_header: bool = False) -> Iterator[Container]:
    try:
        if not path.is_file():
            raise BadFileError(f"there is no file {path}")
        with open(path, "rb") as file:
            yield Container(path, file, only_header)
    except MinnetError:
        raise
    except OSError as error:
        raise BadFileError(f"{path} cannot be read: {error.strerror or error}") from error


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": "F32" | "F64" as dtype, "shape": [*shape], "data_offsets": [start, end]}:
            whole = all(type(n) is int and 0 <= n < 2**62 for n in [*shape, start, end])
            return (
                whole and len(shape) <= 32 and prod(shape) * DTYPES[dtype].itemsize == end - start
            )
    return False


def _start_checksum(texts: Mapping[str, str], entries: Mapping[str, Any]) -> Any:
    """It covers what the file says, not where: another tool may reorder the tensors."""
    table = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    checksum = hashlib.sha256()
    for piece in _encoded([texts, table], sort_keys=True):
        checksum.update(piece)
    return checksum


def _pieces(array: Array) -> Iterator[Array]:
    """Views of at most PIECE elements, which cover the array in order."""
    if array.size <= PIECE:
        yield array
    elif rows := PIECE // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _pieces(row)


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _excess(header_bytes: int, file_bytes: int) -> str | None:
    if header_bytes > MAX_HEADER_BYTES:
        return f"its header has {header_bytes:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
    if file_bytes > MAX_FILE_BYTES:
        return f"it takes {format_size(file_bytes)}, and the limit is {format_size(MAX_FILE_BYTES)}"
    return None


def _what_it_is(opening: bytes) -> str:
    if not opening:
        return "it is empty."
    if opening.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        return (
            "it is a zip archive or a pickle, as torch.save writes, and minnet unpickles nothing. "
            "Load it yourself, and give the state dict to minnet.build(net, data, weights=...)."
        )
    if opening.startswith(b"version "):
        return "it is a Git LFS pointer. Fetch the file itself with git lfs pull."
    return "it is not a safetensors file, as Model.save writes."
