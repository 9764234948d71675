"""The progress bar."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minnet.backend import system

_drawing = system.fork_safe_lock()  # a fork could leave tqdm's own lock held


class _NoBar:
    def update(self, steps: int) -> None:
        pass

    def set_postfix_str(self, text: str, refresh: bool) -> None:
        pass


def shows_bar(show: bool | None) -> bool:
    """With `show=None` there is a bar on a terminal or in a notebook, and none in a log."""
    if show is None:
        return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return show


@contextmanager
def progress_bar(total: int, unit: str, show: bool | None, done: int = 0) -> Iterator[Any]:
    if not shows_bar(show):
        yield _NoBar()
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's watchdog thread would outlive the run

    Bar.set_lock(_drawing)
    with Bar(total=total, initial=done, unit=unit, dynamic_ncols=os.isatty(2)) as bar:
        yield bar
