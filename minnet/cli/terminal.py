"""All that a command prints. Results go to standard output, and the rest to standard error."""

import json
import logging
import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, is_dataclass
from typing import Any, TextIO

import numpy as np

from minnet.advice import for_the_shell, message_of
from minnet.errors import MinnetWarning

Result = dict[str, Any]

# Control characters but for tab and newline, marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BREAKS = str.maketrans({"\n": "\\n", "\t": "\\t"})


class Terminal:
    def __init__(self, json: bool) -> None:
        self.json = json
        self.stdout = sys.stdout
        self.quiet = False
        self.silent = False  # in all workers but the first
        self.warnings: list[str] = []
        self.advice = ""  # added to the message of a failure
        self.salvage: Result = {}  # added to the JSON of a failure
        self._said: set[str] = set()

    @property
    def has_bar(self) -> bool:
        """Whether to show progress, unless --progress says."""
        return sys.stderr.isatty() and not self.quiet

    def say(self, text: str = "") -> None:
        """A result for people. With --json the object takes its place."""
        if not (self.json or self.silent):
            _write(self.stdout, text)

    def data(self, text: str) -> None:
        """A result for programs: exact, and in UTF-8, unless it is going to a screen."""
        if self.stdout.isatty() or not hasattr(self.stdout, "buffer"):
            self.stdout.write(harmless(text, self.stdout.encoding or "utf-8"))
        else:
            self.stdout.buffer.write(text.encode(errors="backslashreplace"))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
        """The first `left` columns hold words, and the others numbers."""
        from rich.cells import cell_len  # a Chinese character takes two

        encoding = self.stdout.encoding or "utf-8"
        rows = (header, *rows)
        cells = [[harmless(str(one).translate(_BREAKS), encoding) for one in row] for row in rows]
        widths, lines = [max(map(cell_len, column)) for column in zip(*cells, strict=True)], []
        for row in cells:
            gaps = [" " * (width - cell_len(text)) for width, text in zip(widths, row, strict=True)]
            padded = (row[at] + gap if at < left else gap + row[at] for at, gap in enumerate(gaps))
            lines.append("   ".join(padded))
        self.say("\n".join([lines[0], "-" * cell_len(lines[0]), *lines[1:]]))

    def note(self, text: str) -> None:
        """Progress, or what was understood. Planning and training say the same; once is enough."""
        if not self.quiet and text not in self._said:
            self._said.add(text)
            self.write_error(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.write_error(f"Warning: {text}")

    def write_error(self, text: str) -> None:
        if not self.silent:
            with suppress(OSError):  # a closed log must not end a run
                _write(sys.stderr, text)

    def finish(self, result: Result) -> None:
        if self.json and not self.silent:
            print(as_json({"ok": True, **result, "warnings": self.warnings}), file=self.stdout)
        self.stdout.flush()

    def fail(self, kind: str, message: str, status: int, **figures: int) -> None:
        message = for_the_shell(message)
        message = f"{message}\n{self.advice}".strip()
        with suppress(OSError):
            _write(sys.stderr, f"minnet: {message}")
            error = {"type": kind, "message": message, "status": status, **figures}
            self.finish({"ok": False, **self.salvage, "error": error})

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Pass on the library's notices and warnings, in the shell's terms."""
        terminal, log = self, logging.getLogger("minnet")

        class Notices(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                terminal.note(for_the_shell(record.getMessage()))

        def show(message: Warning | str, *_: Any, **__: Any) -> None:
            self.warn(for_the_shell(message_of(message)))

        handler, level, propagate = Notices(), log.level, log.propagate
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            with (
                warnings.catch_warnings(),
                redirect_stdout(sys.stderr if self.json else sys.stdout),
            ):
                warnings.simplefilter("always", MinnetWarning)
                warnings.showwarning = show
                yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = propagate


def harmless(text: str, encoding: str = "utf-8") -> str:
    """Text in which whatever would steer a terminal, or cannot be encoded, is spelled out."""
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_json(value: Any) -> str:
    """Strict JSON, in which NaN and the infinities are null."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i":
        cells = ["0"] * len(value)  # a confusion matrix may have millions, nearly all of them 0
        for at in np.flatnonzero(value):
            cells[at] = str(value[at])
        return f"[{', '.join(cells)}]"
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        items = (f"{json.dumps(str(key))}: {as_json(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, float | np.floating):
        return str(value) if math.isfinite(value) else "null"  # a float32 has only its own digits
    return json.dumps(value.item() if isinstance(value, np.generic) else value, default=str)


def _write(stream: TextIO, text: str) -> None:
    print(harmless(text, stream.encoding or "utf-8"), file=stream, flush=True)
