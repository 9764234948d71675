"""Neural nets that know their peak memory before they start."""

import importlib
from typing import TYPE_CHECKING

from minnet.errors import (
    BackendError,
    DataError,
    MinnetError,
    MinnetWarning,
    MissingExtraError,
    OutOfMemoryError,
    StorageError,
    UsageError,
    WorkerError,
)

if TYPE_CHECKING:
    from minnet import layers, memory
    from minnet.api import build, gradients, load, plan, steps, train
    from minnet.data import (
        Augment,
        read_images,
        read_segmentation,
        read_table,
        read_text,
        sequences,
        split,
        synthetic,
    )
    from minnet.layers import Layer
    from minnet.losses import Loss
    from minnet.memory import Arena
    from minnet.model import Model
    from minnet.nets import Sequential, cnn, feedforward, resnet18, segnet, transformer, unet
    from minnet.optim import LM, SCG, SGD, Adam, AdamW
    from minnet.planning import Plan
    from minnet.training import Epoch, Run, Update

__version__ = "0.3.0"

__all__ = [
    "LM",
    "SCG",
    "SGD",
    "Adam",
    "AdamW",
    "Arena",
    "Augment",
    "BackendError",
    "DataError",
    "Epoch",
    "Layer",
    "Loss",
    "MinnetError",
    "MinnetWarning",
    "MissingExtraError",
    "Model",
    "OutOfMemoryError",
    "Plan",
    "Run",
    "Sequential",
    "StorageError",
    "Update",
    "UsageError",
    "WorkerError",
    "build",
    "cnn",
    "feedforward",
    "gradients",
    "layers",
    "load",
    "memory",
    "plan",
    "read_images",
    "read_segmentation",
    "read_table",
    "read_text",
    "resnet18",
    "segnet",
    "sequences",
    "split",
    "steps",
    "synthetic",
    "train",
    "transformer",
    "unet",
]

# A name is imported when first used, so that `import minnet` is quick. It comes from the first of
# these modules that has it, and they go from the bottom of the package to the top.
_HOMES = (
    "memory",
    "data",
    "optim",
    "nets",
    "losses",
    "layers",
    "planning",
    "model",
    "training",
    "api",
)
_MODULES = {*_HOMES, "backend", "report", "sklearn", "testing"}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return importlib.import_module(f"minnet.{name}")
    for home in _HOMES if name in __all__ else ():
        found = getattr(importlib.import_module(f"minnet.{home}"), name, None)
        if callable(found):  # a function or class, and not a submodule of the same name
            return globals().setdefault(name, found)
    raise AttributeError(f"module 'minnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


importlib.import_module("minnet.older").stand_in_for_moved_modules()
