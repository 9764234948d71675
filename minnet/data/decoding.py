"""A file's bytes as text: unpacked, decoded, and cut into chunks of whole lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import chardetng_py

from minnet.advice import advice
from minnet.data.foreign import reading
from minnet.errors import DataError
from minnet.notices import announce, listing

CHUNK = 1 << 16  # characters
MAX_LINE = 8 << 20  # characters
MAX_EMPTY_LINES = 1 << 21  # twice the rows of a sheet, which may all be exported

_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh.1AY&SY": bz2, b"\xfd7zXZ": lzma}
# In cp1252, a word such as °C, µm, ±, £ or m². It belongs to no language, and misleads a detector.
_SYMBOL = re.compile(
    rb"(?<![a-z\x80-\xff])([\xa3\xb0\xb1\xb5][a-z]?|[ck]?m[\xb2\xb3])(?![a-z\x80-\xff])",
    re.IGNORECASE,
)


class Chunk(NamedTuple):
    number: int  # of its first line
    text: str  # whole lines


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked. Its first bytes, not its name, say how."""
    with reading(path, "a text table"), open(path, "rb") as file:
        start = file.peek(10)
        packing = next((_PACKED[magic] for magic in _PACKED if re.match(magic, start)), None)
        if start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", n)]
            if len(names) != 1:
                found = listing(names) or "nothing"
                raise DataError(f"{path.name} holds {found}. Unpack the table first.")
            yield archive.open(names[0])
        else:
            yield packing.open(file) if packing else file


def telling_bytes(path: Path) -> bytes:
    """The first chunk of a file that is more than plain ASCII, which every encoding shares."""
    with _opened(path) as file:
        while chunk := file.read(CHUNK) + file.readline(MAX_LINE):
            if not chunk.isascii() or b"\0" in chunk:
                return bytes(chunk)
            if len(chunk) > MAX_LINE or not chunk.lstrip(b" \t\r\n,;|"):
                break  # reading may soon pass a limit
    return b""


def guess_encoding(sample: bytes) -> str:
    """The form of Unicode that the first bytes declare, or else chardetng's guess by the words."""
    declared = json.detect_encoding(sample)
    words, symbols = _SYMBOL.subn(b" ", sample)
    guess = chardetng_py.detect(words, allow_utf8=not symbols) if declared == "utf-8" else declared
    return codecs.lookup(guess).name


def read_text(path: Path) -> str:
    """A small text file. A guess of its encoding is announced."""
    encoding = guess_encoding(sample := telling_bytes(path))
    if not encoding.startswith("utf"):
        announce(f"{path.name}: {describe_guess(sample, encoding)}.")
    return "".join(chunk.text for chunk in read_chunks(path, encoding))


def describe_guess(sample: bytes, encoding: str) -> str:
    cells = re.split("[,;\t\n]", sample.decode(encoding, "replace"))
    shown = listing([cell for cell in cells if not cell.isascii()][:1])
    return f"Not UTF-8, so read as {encoding} ({shown})"


def read_chunks(path: Path, encoding: str, size: int = CHUNK) -> Iterator[Chunk]:
    """Whole lines, about `size` characters at a time. Of a chunk of empty lines, only the first."""
    number, empty = 1, 0
    with _opened(path) as file, io.TextIOWrapper(file, encoding) as stream:
        try:
            while text := stream.read(size):
                text += stream.readline(MAX_LINE)
                if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
                    raise DataError(
                        f"{path.name} has a line of over {MAX_LINE:,} characters, the limit. "
                        "A table has one sample on each line."
                    )
                count = len(text) - len(text.replace("\n", ""))  # quicker than text.count
                if count > 1 and not text.lstrip(" \t\n,;|"):
                    empty, text = empty + count, text[: text.index("\n") + 1]
                if empty > MAX_EMPTY_LINES:
                    raise DataError(
                        f"{path.name} is past the limit of {MAX_EMPTY_LINES:,} empty lines"
                    )
                yield Chunk(number, text.removeprefix("\ufeff") if number == 1 else text)
                number += count
        except UnicodeError as error:
            problem = f"{path.name} is not a table in {encoding} ({error}). Save it as CSV in "
            raise DataError(
                problem + "UTF-8; or if it is text, pass " + advice("encoding")
            ) from None
