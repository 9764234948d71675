"""No command replaces a file without --overwrite, and never one of its own inputs."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from minnet.errors import UsageError

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that exist, but never an input.")
]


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
