"""The exceptions and the warning that minnet raises."""

import importlib
from types import ModuleType

from minnet.advice import Message

_PACKAGES = {  # of each extra
    "mat": "scipy h5py",
    "xlsx": "openpyxl python-calamine",
    "hub": "huggingface_hub",
    "text": "tokenizers",
    "onnx": "onnx",
    "onnxruntime": "onnx onnxruntime",
    "torch": "torch",
    "sklearn": "scikit-learn",
    "mpi": "mpi4py mpich cloudpickle",
}


class MinnetError(Exception):
    """The base of every error that minnet raises on purpose."""


class UsageError(MinnetError, ValueError):
    """An option, a net or a call that cannot work as given."""


class DataError(MinnetError, ValueError):
    """Data or a file that cannot be used. The message names the file, row or column."""


class BackendError(MinnetError, RuntimeError):
    """A backend that is missing, or a call that it refuses."""


class StorageError(MinnetError, OSError):
    """A spill file, model file or checkpoint that cannot be written or read back."""


class MissingExtraError(MinnetError, ImportError):
    """An optional package that is not installed."""


class OutOfMemoryError(MinnetError, MemoryError):
    """Work that needs `needed` bytes where only `budget` are to be had."""

    def __init__(self, message: str, needed: int = 0, budget: int = 0) -> None:
        super().__init__(message)
        self.needed = needed
        self.budget = budget


class WorkerError(MinnetError, RuntimeError):
    """A worker that died, could not start or fell out of step. `worker` is its number, if known."""

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker


class MinnetWarning(UserWarning):
    """Something that works, but probably not as the user meant."""

    def __init__(self, *args: object) -> None:
        """Its advice is kept apart, since pytest-xdist can report only a warning of plain text."""
        self.message = Message(str(Warning(*args)))
        super().__init__(*(arg[:] if isinstance(arg, str) else arg for arg in args))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'In a clone of minnet, run pip install ".[{extra}]"; '
            f"otherwise pip install {_PACKAGES[extra]}"
        ) from error
