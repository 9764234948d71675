"""A model file: the tensors of `state_dict()` and no others, and a description in the metadata."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minnet import older
from minnet.backend import Array, get_backend
from minnet.errors import UsageError
from minnet.layers import Layer
from minnet.model import container
from minnet.model.container import BadFileError, Container, Stored
from minnet.model.description import KEY, Description, described, mismatch
from minnet.model.files import as_path
from minnet.nets import Network
from minnet.notices import warn

MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
FOLDS_FOLDER = "checkpoint-folds"  # with folds, it holds the fits, and then their model
POSITION = "minnet.position"  # the metadata that only a checkpoint has
SUPERSEDES = "minnet.supersedes"  # the checksum of the model file that it was written beside
# The endings of other formats
OTHER_FORMATS = {  # by the endings that would mislead
    ".onnx": "ONNX",
    ".mat": "MATLAB",
    ".keras": "Keras",
    ".json": "JSON",
    ".tflite": "TensorFlow Lite",
    ".pb": "TensorFlow",
    **dict.fromkeys((".pt", ".pth", ".ckpt"), "PyTorch"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".npy", ".npz"), "NumPy"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "pickle"),
}


def save_model(path: Any, description: Description, vector: Array) -> Path:
    """`vector` is on the host. A folder gets a model.safetensors."""
    target = as_path(path, "the place to save a model")
    if os.path.isdir(target) or os.fsdecode(path).endswith(("/", os.sep)):
        target /= MODEL_FILE
    if target.name == CHECKPOINT_FILE:
        raise UsageError(f"the name {CHECKPOINT_FILE} is kept for checkpoints. Choose another.")
    if other := OTHER_FORMATS.get(target.suffix.lower()):
        warn(
            f"save writes safetensors, so {target.name} is no {other} file, whatever its name. "
            'Name it .safetensors; or for ONNX, use model.export("model.onnx").'
        )
    texts = {KEY: json.dumps(description.to_json())}
    container.write(target, texts, parameter_views(description.network, vector), get_backend())
    return target


def model_bytes(description: Description, vector: Array) -> tuple[bytes, list[Layer]]:
    """What `save_model` would write, but with the user's own layers set aside as they are.

    They may hold things that a file cannot, and pickle can.
    """
    aside: list[Layer] = []
    texts, file = {KEY: json.dumps(description.to_json(aside))}, io.BytesIO()
    container.dump(file, texts, parameter_views(description.network, vector), get_backend())
    return file.getvalue(), aside


def parameter_views(network: Network, vector: Array) -> dict[str, Stored]:
    """As `state_dict()`, without the copies."""
    return {slot.key: Stored(view, shape) for slot, view, shape in network.pytorch_views(vector)}


def file_at(path: Path) -> Path:
    """The path itself; or for a folder, the model or the checkpoint in it, whichever is newer."""
    if not os.path.isdir(path):
        return path
    model, checkpoint = path / MODEL_FILE, path / CHECKPOINT_FILE
    if os.path.exists(model) and not _has_trained_on(checkpoint, model):
        return model
    if os.path.exists(checkpoint):
        of_folds = path / FOLDS_FOLDER / MODEL_FILE
        return of_folds if os.path.exists(of_folds) else checkpoint
    raise BadFileError(f"the folder {path} holds neither {MODEL_FILE} nor {CHECKPOINT_FILE}")


def checksum_of(path: Path) -> str:
    """As the file's header states it, or "" if there is no such file."""
    with suppress(BadFileError), container.reading(path, only_header=True) as file:
        return file.checksum or ""
    return ""


def _has_trained_on(checkpoint: Path, model: Path) -> bool:
    """A checkpoint names the model that lay beside it, since copying a folder loses its dates."""
    with suppress(BadFileError), container.reading(checkpoint, only_header=True) as file:
        if not file.entries:  # it only names a run with folds
            return False
        if SUPERSEDES not in file.texts:
            return older.is_newer(checkpoint, model)
        return file.texts[SUPERSEDES] == checksum_of(model) != ""
    return False


def read_description(file: Container, layers: Any, aside: Sequence[Layer] = ()) -> Description:
    """The file's net and data, checked against its weights before anything is allocated."""
    description, whole_vector = described(file, layers, aside), _vector_name(file)
    network = description.network
    if whole_vector and not file.entries:
        raise UsageError(
            f"{file.path} is of a run with folds, and holds no weights. Its folder has the "
            "model once the run has ended. If it was cut short, the same training will resume it."
        )
    nbytes = sum(len(file.span(name)) for name in file.entries if whole_vector in (None, name))
    if nbytes != network.size * network.dtype.itemsize:
        how = f"its {nbytes:,} bytes of weights are not what its net needs"
        raise mismatch(file, how, map(type, network.net.every_layer()))
    return description


def read_weights(file: Container, network: Network, vector: Array) -> None:
    """Fill a vector on the host."""
    whole = _vector_name(file)
    views = {whole: Stored(vector, vector.shape)} if whole else parameter_views(network, vector)
    for name, view in views.items():
        file.read(name, view, get_backend())


def _vector_name(file: Container) -> str | None:
    """In a checkpoint, the weights that `train` would return."""
    if POSITION not in file.texts:
        return None
    return "best weights" if "best weights" in file.entries else "weights"
