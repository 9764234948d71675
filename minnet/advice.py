"""Messages that carry their advice as data, so that Python and the shell can each spell it.

    raise UsageError(f"{path} is too large. Try " + advice("budget", "2MiB") + ".")

reads `budget="2MiB"` in Python, and the command line shows `--budget 2MiB`. Join the pieces with
`+` or `joined`: an f-string would flatten them to plain text.
"""

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

SPLIT_AT_COMMAS = ("target", "drop", "missing", "categorical", "ignore")


@dataclass(frozen=True)
class Advice:
    """An option to set. A `value` of `...` names the option alone."""

    option: str
    value: Any = ...

    def __str__(self) -> str:
        return f"{self.option}={'' if self.value is ... else _literal(self.value)}"


@dataclass(frozen=True)
class Phrase:
    """Words that differ between Python and the shell by more than an option's spelling."""

    python: str
    shell: str

    def __str__(self) -> str:
        return self.python


Part = str | Advice | Phrase


class Message(str):
    """Text as Python shows it, which remembers the `parts` that it was made from."""

    parts: tuple[Part, ...]

    def __new__(cls, *pieces: Part) -> "Message":
        parts = tuple(part for piece in pieces for part in getattr(piece, "parts", (piece,)))
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)

    def __str__(self) -> str:
        return self  # so that str(error) keeps the parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.parts


def advice(option: str, value: Any = ...) -> Message:
    """`option=value` in Python, and `--option value` in the shell."""
    return Message(Advice(option, value))


def phrase(python: str, shell: str) -> Message:
    """One wording for Python and another for the shell."""
    return Message(Phrase(python, shell))


def joined(separator: str, messages: Iterable[str]) -> Message:
    """As `separator.join(messages)`, but keeping their advice."""
    return Message(*[piece for message in messages for piece in (separator, message)][1:])


def message_of(said: object) -> Message:
    """The text of a message, an error or a warning, with its advice."""
    return Message(str(getattr(said, "message", said) if isinstance(said, Warning) else said))


def advice_in(said: object) -> list[Advice]:
    """The options that a message, an error or a warning suggests."""
    return [part for part in message_of(said).parts if isinstance(part, Advice)]


def _literal(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value)


def for_the_shell(message: str) -> str:
    """Only its advice and phrases change. Its plain text, which may be the user's, stays."""
    return "".join(map(_spelled, Message(message).parts))


def _spelled(part: Part) -> str:
    if isinstance(part, Advice):
        return _as_flags(part.option, part.value)
    return part.shell if isinstance(part, Phrase) else part


def _as_flags(option: str, value: object) -> str:
    flag = "--out" if option == "checkpoint" else "--" + option.replace("_", "-")
    if option == "spill" and not isinstance(value, bool):
        flag = "--spill-folder"
    if value is ...:
        return flag
    if option == "header" and isinstance(value, bool):
        return f"{flag} {'yes' if value else 'no'}"
    if isinstance(value, bool) and option not in SPLIT_AT_COMMAS:
        return flag if value else f"--no-{flag[2:]}"
    if value is None or value is False or value == []:
        return f"{flag} none"
    items = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if option in SPLIT_AT_COMMAS:
        items = [_as_one_item(item) for item in items]
    return " ".join(f"{flag} {shlex.quote(item)}" for item in items)


def _as_one_item(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text
