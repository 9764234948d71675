"""A file's bytes as text: unpacked, decoded, and cut into chunks of whole lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import chardetng_py
import numpy as np

from minnet.advice import advice
from minnet.errors import DataError, MinnetError
from minnet.notices import announce, listing

CHUNK = 1 << 16  # characters
MAX_LINE = 8 << 20  # characters
MAX_EMPTY_LINES = 1 << 21  # twice the rows of a sheet, which may all be exported
CODE_PAGES = [
    *(f"cp{n}" for n in (*range(1250, 1259), 874, 932, 936, 949, 950)),
    "latin-1",
    "macroman",
]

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
def reading(path: Path, kind: str, cure: str = "Save it again") -> Iterator[None]:
    """Another library reads the file here, and may raise anything at all if it is damaged."""
    try:
        yield
    except (MinnetError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # which is all that a panic in Rust derives from
        raise DataError(
            f"{path.name} cannot be read as {kind}: {str(error) or type(error).__name__}. "
            f"It may be damaged or cut short. {cure}."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked. Its first bytes, not its name, say how."""
    with reading(path, "text"), open(path, "rb") as file:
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


def _telling_bytes(path: Path) -> bytes:
    """The first chunk of a file that is more than plain ASCII, which every encoding shares."""
    with _opened(path) as file:
        while chunk := file.read(CHUNK) + file.readline(MAX_LINE):
            if not chunk.isascii() or b"\0" in chunk:
                return bytes(chunk)
            if len(chunk) > MAX_LINE or not chunk.lstrip(b" \t\r\n,;|"):
                break  # reading may soon pass a limit
    return b""


def guess_encoding(path: Path, known: Sequence[str] = ()) -> tuple[str, str]:
    """The form of Unicode that the file declares; or else chardetng's guess, and a sentence on it.

    A code page in which the file spells more of the `known` words, such as a model's, comes first.
    """
    sample = _telling_bytes(path)
    words, symbols = _SYMBOL.subn(b" ", sample)
    guess: str = json.detect_encoding(sample)
    if guess == "utf-8":
        guess = codecs.lookup(chardetng_py.detect(words, allow_utf8=not symbols)).name
    if guess.startswith("utf"):
        return guess, ""
    known = [word for word in known if not word.isascii()][:500]
    texts = {page: sample.decode(page, "replace") for page in (guess, *CODE_PAGES)}
    guess = max(texts, key=lambda page: sum(word in texts[page] for word in known))
    shown = [cell for cell in re.split("[,;\t\n]", texts[guess]) if not cell.isascii()][:1]
    return guess, f"Not UTF-8, so read as {guess} ({listing(shown)})"


def read_text(path: Path) -> str:
    """A whole text file. A guess of its encoding is announced."""
    encoding, guess = guess_encoding(path)
    if guess:
        announce(f"{path.name}: {guess}.")
    with _decoded(path, encoding) as stream:
        return str(stream.read().removeprefix("\ufeff"))


@contextmanager
def _decoded(path: Path, encoding: str) -> Iterator[Any]:
    with _opened(path) as file, io.TextIOWrapper(file, encoding) as stream:
        try:
            yield stream
        except UnicodeError as error:
            problem = f"{path.name} is not a table or text in {encoding} ({error})."
            raise DataError(f"{problem} Save it in UTF-8, or pass " + advice("encoding")) from None


def read_chunks(path: Path, encoding: str, size: int = CHUNK) -> Iterator[Chunk]:
    """Whole lines, about `size` characters at a time. Of a chunk of empty lines, only the first."""
    number, empty = 1, 0
    with _decoded(path, encoding) as stream:
        while text := stream.read(size):
            text += stream.readline(MAX_LINE)
            if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
                raise DataError(
                    f"{path.name} has a line of over {MAX_LINE:,} characters, the limit. "
                    "A table has one sample on each line."
                )
            codes = np.frombuffer(text.encode(errors="replace"), np.uint8)
            count = int(np.count_nonzero(codes == ord("\n")))  # four times as fast as `str.count`
            if count > 1 and not text.lstrip(" \t\n,;|"):
                empty, text = empty + count, text[: text.index("\n") + 1]
            if empty > MAX_EMPTY_LINES:
                raise DataError(f"{path.name} is past the limit of {MAX_EMPTY_LINES:,} empty lines")
            yield Chunk(number, text.removeprefix("\ufeff") if number == 1 else text)
            number += count
