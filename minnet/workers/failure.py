"""An exception on its way from one process to another."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from minnet.advice import Message


@dataclass(frozen=True)
class Failure:
    """Holds pickles, so that an exception that cannot be rebuilt does not spoil the message."""

    rank: int
    forms: list[bytes]  # each a function that makes it, the most faithful first
    trace: str

    @classmethod
    def of(
        cls, error: BaseException, rank: int, dumps: Callable[[Any], bytes] = pickle.dumps
    ) -> "Failure":
        candidates: list[object] = [partial(_rebuild, type(error), error.args, vars(error))]
        if isinstance(error, OSError | ImportError | UnicodeError | SystemExit):
            candidates.insert(0, partial(copy, error))  # only their constructors set some fields
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        candidates += [partial(_rebuild, kind, (str(error),), {}) for kind in kinds]
        forms = []
        for candidate in candidates:
            with suppress(Exception):
                forms.append(dumps(candidate))
        return cls(rank, forms, "".join(traceback.format_exception(error)).rstrip())

    def error(self, loads: Callable[[bytes], Any] = pickle.loads) -> BaseException:
        """The same exception, or failing that its nearest base class, with the worker's number."""
        error: BaseException = RuntimeError()
        for form in self.forms:
            with suppress(Exception):
                error = loads(form)()
                break
        name_worker(error, self.rank)
        error.add_note(f"In worker {self.rank}:\n{self.trace}")
        return error


def name_worker(error: BaseException, rank: int) -> None:
    """Put the number in `error.worker`, and in the message unless that is a value, like a key."""
    vars(error)["worker"] = rank
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"worker {rank}: {error.strerror}"
    elif (
        len(error.args) == 1
        and str(error.args[0]) == str(error)
        and type(error.args[0]) in (str, Message)
    ):
        error.args = (f"worker {rank}: " + str(error),)
        if isinstance(error, ImportError):
            error.msg = error.args[0]


def _rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Without calling `__init__`, which may take anything."""
    builtin: Any = kind
    while builtin.__module__ != "builtins":
        builtin = builtin.__base__  # of several bases, the one that lays the object out
    error: BaseException = builtin.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error
