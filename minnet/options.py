"""The table of options. A recipe decides the result; resources decide the time.

Each field of `Recipe` and `Resources` is one row. The row checks the keyword of `train`, makes the
flag and its help, and puts the value in a run's record, which is also a checkpoint's identity.
"""

# ruff: noqa: RUF009

import difflib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from minnet.advice import advice, joined, phrase
from minnet.backend import Backend, default_backend, get_backend, system
from minnet.data import Augment
from minnet.data.fitting import float_dtype
from minnet.data.splitting import SPLITS
from minnet.errors import UsageError
from minnet.losses import Loss, get_loss
from minnet.memory import parse_size
from minnet.optim import Optimizer, get_optimizer
from minnet.optim.settings import number

Given = ParamSpec("Given")
Result = TypeVar("Result")
Check = Callable[[str, Any], Any]  # from an option's name and value to the value that is used

SEPARATE = "separate data"  # what a recipe says of validation or test data that was given whole


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


_from_zero = functools.partial(whole_number, least=0)


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _by(read: Callable[[Any], Any]) -> Check:
    return lambda name, value: read(value)


def _against_the_data(name: str, value: Any) -> Any:
    """Checked later, in training/recipe.py, where the net and the data are known."""
    return value


def _one_of(*choices: str, otherwise: str = "") -> Check:
    def check(name: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        known = joined(", ", (advice(name, choice) for choice in choices))
        raise UsageError(f"there is no {name} {value!r}. There is " + known + otherwise)

    return check


def _fraction_or_data(name: str, value: Any) -> Any:
    if not isinstance(value, Real):
        return value
    if not 0 <= float(value) < 1:
        raise UsageError(f"{name} must be a fraction below 1, such as 0.2, or data: {value!r}")
    return float(value) or None


def _folds(name: str, value: Any) -> int:
    if _from_zero(name, value) == 1:
        raise UsageError(f"{name} must be 2 or more, or 0 for none: each net trains on the others")
    return int(value)


def _spill(name: str, value: Any) -> bool | str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, bool):
        raise UsageError(f"spill must be True, False or a folder, not {value!r}")
    return value


def _force(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError(f'force must be a dict such as {{"0.conv2d.out": "spill"}}, not {value!r}')
    return dict(value)


def _callbacks(name: str, value: Any) -> tuple[Callable[..., Any], ...]:
    callbacks = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must be functions of one argument, not {value!r}")
    return callbacks


@dataclass(frozen=True)
class Option:
    """One row of the table."""

    check: Check
    metavar: str | None  # of its flag: N is a whole number, X any number, and None a switch
    help: str
    can_be_off: bool = False  # None turns it off, where for the others it asks for the default
    rounds: bool = False  # a resource that may change the last digits of the result
    one_pass: bool = True  # a resource that prediction takes too


def _row(default: Any, check: Check, metavar: str | None, text: str, **marks: bool) -> Any:
    metadata = {Option: Option(check, metavar, text, **marks)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Recipe:
    """All that decides the result. training/recipe.py fills in what depends on the net and data."""

    loss: Loss = _row(
        None,
        _by(get_loss),
        "NAME",
        "cross_entropy (default), dice, focal, or a sum such as cross_entropy+dice; for values mse "
        "(default), mae or huber; binary for several yes/no labels.",
    )
    optimizer: Optimizer = _row(
        None,
        _by(get_optimizer),
        "NAME",
        "scg, lm, bayes, adam, adamw or sgd. Default: scg for feedforward nets, otherwise adam.",
    )
    schedule: str | None = _row(
        None,
        _one_of("cosine", otherwise=phrase(", and lr may be a function of the epoch", "")),
        "NAME",
        "cosine lowers the learning rate to zero over the epochs.",
    )
    clip: float | None = _row(
        None,
        functools.partial(number, positive=True),
        "X",
        "Scale the gradient down to this length where it is longer.",
    )
    epochs: int = _row(None, _from_zero, "N", "Default: 1000 for SCG and LM, otherwise 10.")
    batch_size: int | None = _row(
        None, whole_number, "N", "Default: 32, or 4 for masks. SCG and LM take all the data."
    )
    validation: float | str | None = _row(
        None,
        _fraction_or_data,
        "SHARE|DATA",
        "A fraction, 0 for none, or other data, to score after each epoch.",
    )
    test: float | str | None = _row(
        None, _fraction_or_data, "X", "A fraction to hold out first, and score once at the end."
    )
    split: str = _row(
        None,
        _one_of(*SPLITS),
        "HOW",
        "How a fraction is held out: latest (default for a table in date order); random (default "
        "otherwise), which keeps related samples together; or rows, which does not.",
    )
    patience: int | None = _row(
        None,
        whole_number,
        "N",
        "Stop after N epochs without gain. Default with validation: SCG 50, LM 6.",
        can_be_off=True,
    )
    monitor: str = _row(
        None,
        _against_the_data,
        "SCORE",
        "Return the epoch that is best by this score, such as val_mean_iou; or last. Default: "
        "val_loss with validation, loss with patience alone, otherwise last.",
    )
    folds: int | None = _row(
        None,
        _folds,
        "N",
        "Train this many nets, each without one fold of the rows: tunes the weight decay and "
        "gives honest scores. Default: 5 for a table of 10 to 10,000 rows, unless an optimizer, "
        "epochs or validation is named; 0 takes one split instead.",
    )
    net_shape: str | None = _row(
        None,
        _one_of("same", "wider", "any"),
        "HOW",
        "Of the model from folds: wider, the mean of their nets; same, one net trained on "
        "everything; or any, the mean for the best of several nets.",
    )
    scale: str | None = _row(
        "auto",
        _against_the_data,
        "HOW",
        "auto (default), minmax, standard or none.",
        can_be_off=True,
    )
    class_weights: Any = _row(
        None, _against_the_data, "WEIGHTS", "balanced, median, or one for each class: 1,9."
    )
    augment: Augment | None = _row(
        None, _by(Augment.parse), "HOW", "Such as flip,shift:10,crop:64x64."
    )
    freeze: Any = _row(
        None,
        _against_the_data,
        "LAYERS",
        "Leave untrained: encoder, or positions such as 0,3.body.",
    )
    task: str | None = _row(
        None, _against_the_data, "KIND", "classification or regression. Default: from the targets."
    )
    seed: int = _row(
        0, _from_zero, "N", "For first weights, split, order, dropout and augment. Default: 0."
    )
    shuffle: bool = _row(True, _switch, None, "A new order in each epoch. Default: on.")
    dtype: str = _row(
        "float32",
        _by(lambda dtype: float_dtype(dtype).name),
        "TYPE",
        "float32 (default) or float64.",
    )

    def plain(self) -> dict[str, Any]:
        """As values that JSON can hold, and that `train` takes back as its options."""
        return {name: getattr(self, name) for name in RECIPE} | {
            "loss": self.loss.name,
            "optimizer": self.optimizer.to_dict(),
            "augment": self.augment and self.augment.to_dict(),
        }

    def as_code(self) -> dict[str, str]:
        """The Python for each option that is in use. Data and functions stand as their names."""
        plain = self.plain()
        code = {
            name: f"{name}_data" if value == SEPARATE else repr(value)
            for name, value in plain.items()
            if value is not None or RECIPE[name].can_be_off
        }
        kind = plain["optimizer"].pop("name")
        settings = ", ".join(f"{name}={value}" for name, value in plain["optimizer"].items())
        own_loss = {"loss": self.loss.name} if self.loss.written_by_user else {}
        return code | own_loss | {"optimizer": f"minnet.{kind}({settings})"}


@dataclass(frozen=True)
class Resources:
    """All that decides the time, and where a run's work goes."""

    budget: int | None = _row(
        None, _by(parse_size), "SIZE", "Such as 256MiB. Default: a safe share of what is free."
    )
    chunk_size: int | None = _row(
        None, whole_number, "N", "The most samples in flight at once.", rounds=True
    )
    band_rows: int | None = _row(
        None,
        whole_number,
        "N",
        "Take images N rows at a time. Default: only large ones.",
        rounds=True,
    )
    recompute: bool = _row(True, _switch, None, "Recompute tensors to fit. Default: on.")
    spill: bool | str = _row(False, _spill, None, "Spill tensors to fit. Default: off.")
    force: Mapping[str, str] = _row(
        dict, _force, "TENSOR=HOW", "keep, rebuild, recompute or spill one tensor."
    )
    threads: int | None = _row(None, whole_number, "N", "At most. Default: the usable cores.")
    prefetch: bool = _row(True, _switch, None, "Read ahead. Default: on.")
    progress: bool | None = _row(None, _switch, None, "A bar. Default: on a terminal.")
    debug: bool = _row(False, _switch, None, "Check each step's use of memory.")
    backend: Backend = _row(
        default_backend,
        _by(get_backend),
        "NAME",
        "numpy (default), cupy, cupy:1, or sim:8gb and the like.",
        rounds=True,
    )
    precision: str = _row(
        "full",
        _one_of("full", "tf32"),
        "NAME",
        "tf32 lets a GPU round the operands of its float32 products to 10 bits.",
        rounds=True,
    )
    reference: bool = _row(
        False, _switch, None, "Plain kernels, and every output kept.", rounds=True
    )
    workers: int = _row(
        1, whole_number, "N", "Processes that share each batch.", rounds=True, one_pass=False
    )
    checkpoint: Any = _row(
        None, _against_the_data, "FOLDER", "Save the run here, and resume it.", one_pass=False
    )
    callbacks: tuple[Callable[..., Any], ...] = _row(
        (), _callbacks, "FUNCTIONS", "Called with an Epoch after each epoch.", one_pass=False
    )

    @classmethod
    def of(cls, options: Mapping[str, Any], backend: Backend | None = None) -> "Resources":
        """From the user's keywords. `backend` is the one to use unless they name another."""
        return cls(**checked({**options, "backend": options.get("backend") or backend}, RESOURCES))

    @property
    def most_threads(self) -> int:
        if not self.backend.threaded:
            return 1
        return self.threads or max(1, system.usable_cores() // self.workers)

    @property
    def spill_folder(self) -> str | None:
        return self.spill if isinstance(self.spill, str) else None

    def that_round(self) -> dict[str, Any]:
        """Those that may change the rounding and are not at their defaults, as plain values."""
        usual = Resources(backend=get_backend("numpy"))
        names = [name for name, row in RESOURCES.items() if row.rounds]
        return {
            name: self.backend.name if name == "backend" else getattr(self, name)
            for name in names
            if getattr(self, name) != getattr(usual, name)
        }


RECIPE: dict[str, Option] = {item.name: item.metadata[Option] for item in fields(Recipe)}
RESOURCES: dict[str, Option] = {item.name: item.metadata[Option] for item in fields(Resources)}
ONE_PASS = {name: row for name, row in RESOURCES.items() if row.one_pass}


def checked(options: Mapping[str, Any], rows: Mapping[str, Option]) -> dict[str, Any]:
    """The options that were given, each checked by its row."""
    check_names(options, rows)
    return {
        name: None if value is None else rows[name].check(name, value)
        for name, value in options.items()
        if value is not None or rows[name].can_be_off
    }


def one_pass_resources(options: Mapping[str, Any], backend: Backend) -> Resources:
    """For prediction, evaluation and `gradients`, which run on `backend` unless told otherwise."""
    check_names(options, ONE_PASS)
    return Resources.of(options, backend)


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
    def with_one(*arguments: Given.args, **options: Given.kwargs) -> Result:
        if len(arguments) > 2:
            raise UsageError(
                f"{function.__name__} takes its data as one argument, such as the pair (x, y), "
                "and its options by name"
            )
        return function(*arguments, **options)

    return with_one
