"""Optimizers. Each is an immutable set of settings; its state lives in the arena."""

from minnet.advice import phrase
from minnet.errors import UsageError
from minnet.optim.base import Diverged, Optimizer, Position, WholeSet
from minnet.optim.descent import SGD, Adam, AdamW, Descent
from minnet.optim.lm import LM
from minnet.optim.scg import SCG

__all__ = [
    "LM",
    "SCG",
    "SGD",
    "Adam",
    "AdamW",
    "Descent",
    "Diverged",
    "Optimizer",
    "Position",
    "WholeSet",
    "get_optimizer",
]

BY_NAME: dict[str, Optimizer] = {
    "scg": SCG(),
    "lm": LM(),
    "bayes": LM(bayes=True),
    "adam": Adam(),
    "adamw": AdamW(),
    "sgd": SGD(),
}
_MATLAB_NAMES = {"trainscg": "scg", "trainlm": "lm", "trainbr": "bayes"}


def get_optimizer(optimizer: object) -> Optimizer:
    """From an object, a name, or what `Optimizer.to_dict` gave."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    if isinstance(optimizer, dict):
        settings = dict(optimizer)
        kind = type(get_optimizer(settings.pop("name", None)))
        if unknown := settings.keys() - vars(kind()).keys():
            raise UsageError(f"{kind.__name__} has no setting {unknown.pop()!r}")
        return kind(**settings)
    name = optimizer.lower() if isinstance(optimizer, str) else ""
    if named := BY_NAME.get(_MATLAB_NAMES.get(name, name)):
        return named
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        raise UsageError(f"optimizer needs an object, not a class: write {optimizer.__name__}()")
    raise UsageError(
        "optimizer must be one of "
        + ", ".join(f'"{name}"' for name in BY_NAME)
        + phrase(", or an object such as minnet.Adam(lr=1e-3)", "")
        + f", not {optimizer!r}"
    )
