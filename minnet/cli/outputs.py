"""What commands write: never over an input, and with users' text kept as text."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from minnet.errors import UsageError
from minnet.model.files import as_path

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = re.compile(r"[\t\r]|[\s\x00]*[=+\-@＝＋－＠]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^$')  # some spreadsheets split at ; or tab


def check_outputs(
    outputs: Iterable[str | Path],
    inputs: Iterable[str | Path | None],
    overwrite: bool,
    renewable: Callable[[Path], bool] = lambda path: False,
) -> None:
    """Call this before any work, with every file that a command will write and will read.

    A file that is `renewable`, such as minnet's own report, is replaced without --overwrite.
    """
    existing = [Path(path) for path in outputs if os.path.exists(path)]
    if not existing:
        return
    sources = (os.path.expanduser(path) for path in inputs if path)
    read = {_identity(path) for path in sources if os.path.exists(path)}
    for path in existing:
        if _identity(path) in read:
            raise UsageError(f"this would replace {path}, which is an input. Choose another name")
    for path in existing:
        if not (overwrite or renewable(path)):
            raise UsageError(f"this would replace {path}. Choose another name, or pass --overwrite")


def _identity(path: str | Path) -> str:
    """The same for every name and link of one file."""
    status = os.stat(path)
    return f"{status.st_dev}:{status.st_ino}" if status.st_ino else os.path.realpath(path)


def out_file(out: str | None, usual_name: str) -> Path:
    """The file that --out names, or the usual one in the folder that it names."""
    path = as_path(out or usual_name, "--out")
    if path.is_dir() or not (path.suffix or path.exists()):
        return path / usual_name
    endings = (".html", ".htm") if usual_name.endswith(".html") else (Path(usual_name).suffix,)
    if path.suffix.lower() not in endings:  # so that it replaces no data and no model
        raise UsageError(f"--out must be a folder or end in {endings[0]}, and it is {out}")
    return path


def csv_line(cells: Iterable[object]) -> str:
    """No spreadsheet takes its text for a formula."""
    return ",".join(map(_cell, cells)) + "\n"


def _cell(value: object) -> str:
    text = str(value)
    if not isinstance(value, str):
        return text
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
