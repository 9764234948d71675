"""Chooses the reader that suits a path, and gives it its flags."""

import os
from typing import Any

import numpy as np

import minnet
from minnet import older
from minnet.cli import values
from minnet.cli.flags import FILES, IMAGE, MASK, TABLE, Flags
from minnet.data import Dataset, Schema, as_dataset, fit_schema, images, tables
from minnet.data.dataset import MAX_CLASSES
from minnet.data.images.files import EXTENSIONS
from minnet.errors import DataError, UsageError

LABEL_FLAGS = ("labels", "target", "sheet", "separator", "encoding")  # of tables, for images too
COLUMN_FLAGS = ("target", "drop", "categorical", "keep", "keep_together")  # a model knows these


def labelled(flags: Flags, path: str, details: dict[str, Any], task: str | None) -> Dataset:
    """Data to train a new net on. `details` are those of the data of a run to resume, if any."""
    if not _holds_images(flags, path):
        options = flags.options(TABLE)
        begun: Dataset | None = older.table_of_run(path, details, task, options)
        return begun or minnet.read_table(path, task=task, **options)
    options, has_masks = older.with_recorded_names(_image_options(flags), details), "masks" in flags
    if older.has_first_defaults(details, "segmentation" if has_masks else "images"):
        return images.read_like(details, path, **options)
    return (images.read_segmentation if has_masks else images.read_images)(path, **options)


def for_model(flags: Flags, path: str, schema: Schema) -> Dataset:
    """Labelled data, read as the model's own was."""
    if schema.of_tokens:
        flags.refuse(FILES, f"{path} is read as text")
        return schema.source(path).dataset
    if not _holds_images(flags, path):
        return table_for_model(flags, path, schema, targets=True)
    if schema.masks != ("masks" in flags):
        need = "pixels, so it needs" if schema.masks else "samples, so it takes no"
        raise UsageError(f"this model labels {need} --masks")
    return images.read_like(image_details(schema), path, **_image_options(flags))


def table_for_model(flags: Flags, path: str, schema: Schema, targets: bool) -> Dataset:
    options = flags.options(TABLE)
    if len(schema.input_shape) == 1:
        return tables.read_like(path, schema, targets, **options)
    usual: dict[str, Any] = {"task": schema.task} if targets else {"target": False}
    return minnet.read_table(path, **usual | options)  # arrays of images


def validation(flags: Flags, data: Dataset, path: str | None) -> float | Dataset:
    """What --validation names: a fraction, which is 0 for none, or data to read as `data` was."""
    text = flags["validation"]
    try:
        fraction = 0.0 if values.means_none(text) else float(text)
    except ValueError:
        return _other_data(flags, data, path)
    if fraction >= 1 and os.path.exists(text):  # a folder named 2024
        return _other_data(flags, data, path)
    if not 0 <= fraction < 1:
        raise UsageError(f"--validation is a fraction from 0 to below 1, or a path; not {text}")
    if "validation_masks" in flags:
        raise UsageError("--validation-masks needs the folder of its images, as --validation")
    return fraction


def _other_data(flags: Flags, data: Dataset, first: str | None) -> Dataset:
    path, masks = flags["validation"], flags.get("validation_masks")
    if masks and not data.masks and os.path.isdir(masks):
        raise UsageError("--validation-masks cannot be used: the training data has no masks")
    if data.of_tokens:
        return for_model(flags, path, fit_schema(data))
    labels = {"labels": masks} if masks else {}
    if not is_images(path):
        schema = fit_schema(data, scale=None, dtype="float64")  # only its columns are needed
        known = ("labels", *COLUMN_FLAGS) if "table" in schema.details else ("labels",)
        return table_for_model(Flags(flags.without(known) | labels), path, schema, targets=True)
    like = {"input_shape": list(data.input_shape), "dtype": data.input_dtype.name} | data.details()
    if not data.masks:
        return images.read_like(like, path, **_label_options(flags) | labels)
    beside = first and "masks" in flags and os.path.samefile(first, flags["masks"])
    if not (masks or beside):
        raise UsageError(f"give the masks of {path} too, with --validation-masks")
    return images.read_like(like, path, masks or path)


def made_up(flags: Flags, kind: str, to_train: bool, task: str | None) -> Dataset:
    """Data of a --shape, with "labels", "masks" or "tokens". Only images can be learned."""
    shape = values.parse_shape(flags["shape"])
    samples, classes = flags.get("samples", 1000), flags.get("classes", 10)
    if kind == "tokens":
        if to_train or len(shape) > 1 or samples < 1:
            raise UsageError(
                "made-up tokens can only be planned, as with --shape 1024 --classes 50257"
            )
        tokens = np.broadcast_to(np.uint8(0), (samples * shape[0] + 1,))
        return minnet.sequences(tokens, shape[0], classes)
    if len(shape) > 1:
        return minnet.synthetic(samples, shape, classes, masks=kind == "masks")
    if to_train:
        raise UsageError("a made-up table can be planned, but has nothing to learn. Give DATA")
    if samples < 1 or not 1 <= classes <= MAX_CLASSES:
        raise UsageError(f"--samples is 1 or more, and --classes from 1 to {MAX_CLASSES:,}")
    x = np.broadcast_to(np.float32(0), (samples, *shape))  # four bytes, whatever its shape
    if task == "regression":
        return as_dataset((x, np.broadcast_to(x[0, 0], (samples, classes))), task)
    return as_dataset((x, np.arange(samples) % classes), task or "classification")


def is_images(path: str) -> bool:
    found = os.path.expanduser(path)
    if not os.path.exists(found) and "://" not in path:  # the table reader explains addresses
        raise DataError(f"there is no file or folder {path!r}")
    return os.path.isdir(found) or path.lower().endswith(EXTENSIONS)


def image_details(schema: Schema) -> dict[str, Any]:
    if len(schema.input_shape) == 1:
        raise DataError("this model was trained on a table, so it needs a table, not images")
    return schema.image_details


def _holds_images(flags: Flags, path: str) -> bool:
    """It also refuses the flags that are for the other kind of data."""
    if not is_images(path):
        flags.refuse(IMAGE | MASK, f"{path} is a table, not a folder of images")
        return False
    for_labels = LABEL_FLAGS if "labels" in flags and "masks" not in flags else ()
    flags.without(for_labels).refuse(TABLE, f"{path} holds images, not a table")
    if "masks" not in flags:
        flags.refuse(MASK, "there are no --masks")
    return True


def _image_options(flags: Flags) -> dict[str, Any]:
    return flags.options(IMAGE | MASK) | _label_options(flags)


def _label_options(flags: Flags) -> dict[str, Any]:
    target = {"target": ",".join(flags["target"])} if "target" in flags else {}
    return flags.options(LABEL_FLAGS) | target
