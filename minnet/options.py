"""The options of `train`, checked. A recipe decides the result; resources decide the time."""

import difflib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ParamSpec, TypeVar

import numpy as np

from minnet.advice import advice
from minnet.backend import Backend, default_backend, get_backend, system
from minnet.errors import UsageError
from minnet.memory import parse_size
from minnet.nets.loss import Loss
from minnet.optim import Optimizer

Given = ParamSpec("Given")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Recipe:
    """With its defaults filled in, which takes the net and the data: see recipe.py."""

    loss: Loss
    optimizer: Optimizer
    schedule: str | None
    epochs: int
    batch_size: int | None  # None where the batch is the whole training set
    validation: Any
    patience: int | None
    monitor: str | None
    scale: str | None
    class_weights: Any
    augment: Any
    task: str | None
    seed: int
    shuffle: bool
    dtype: str
    freeze: Any = field(default=None, kw_only=True)
    test: float | None = field(default=None, kw_only=True)  # the fraction, if one was given


@dataclass(frozen=True)
class Resources:
    budget: int | None = None
    chunk_size: int | None = None
    recompute: bool = True
    spill: bool | str = False  # or a folder
    force: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    prefetch: bool = True
    checkpoint: Any = None
    callbacks: tuple[Callable[..., Any], ...] = ()
    progress: bool | None = None  # None: on a terminal or in a notebook
    debug: bool = False
    backend: Backend = field(default_factory=default_backend)
    workers: int = 1
    reference: bool = False
    band_rows: int | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Resources":
        """From the user's keywords, where None asks for the default."""
        check_names(options, RESOURCES)
        given = {name: value for name, value in options.items() if value is not None}
        for name, value in given.items():
            if name in ("chunk_size", "band_rows", "threads", "workers"):
                given[name] = whole_number(name, value)
            elif name in ("recompute", "prefetch", "progress", "debug", "reference"):
                given[name] = flag(name, value)
            elif name in _READERS:
                given[name] = _READERS[name](value)
        return cls(**given)

    @property
    def most_threads(self) -> int:
        if self.backend.on_device:
            return 1
        return self.threads or max(1, system.usable_cores() // self.workers)

    @property
    def spill_folder(self) -> str | None:
        return self.spill if isinstance(self.spill, str) else None


RECIPE = tuple(item.name for item in fields(Recipe))
RESOURCES = tuple(item.name for item in fields(Resources))
ONLY_FOR_TRAINING = ("checkpoint", "callbacks", "workers")


def one_pass_resources(options: Mapping[str, Any], backend: Backend) -> Resources:
    """For prediction, evaluation and `gradients`, which run on `backend` unless told otherwise."""
    check_names(options, [name for name in RESOURCES if name not in ONLY_FOR_TRAINING])
    return Resources.of({**options, "backend": options.get("backend") or backend})


def check_names(options: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            if name in ("lr", "learning_rate", "momentum", "weight_decay"):
                hint = (
                    "Give it to the optimizer, as in " + advice("optimizer") + "minnet.SGD(lr=0.1)."
                )
            raise UsageError(f"there is no option {name!r} here. " + hint)


def data_as_one(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """For f(subject, data, ...): answers the habit of writing f(subject, x, y)."""

    @functools.wraps(function)
    def checked(*arguments: Given.args, **options: Given.kwargs) -> Result:
        if len(arguments) > 2:
            raise UsageError(
                f"{function.__name__} takes its data as one argument, such as the pair (x, y), "
                "and its options by name"
            )
        return function(*arguments, **options)

    return checked


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _spill(value: Any) -> bool | str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, bool):
        raise UsageError(f"spill must be True, False or a folder, not {value!r}")
    return value


def _force(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError(f'force must be a dict such as {{"0.conv2d.out": "spill"}}, not {value!r}')
    return dict(value)


def _callbacks(value: Any) -> tuple[Callable[..., Any], ...]:
    callbacks = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must be functions of one argument, not {value!r}")
    return callbacks


_READERS: dict[str, Callable[[Any], Any]] = {
    "budget": parse_size,
    "backend": get_backend,
    "spill": _spill,
    "force": _force,
    "callbacks": _callbacks,
}
