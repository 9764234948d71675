"""Chooses the reader that suits a path, and gives it its flags."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minnet.cli import values
from minnet.cli.data_flags import ImageFlags, MaskFlags, SyntheticFlags, TableFlags
from minnet.data import (
    Dataset,
    Schema,
    as_dataset,
    fit_schema,
    images,
    read_table,
    read_text,
    sequences,
    synthetic,
    tables,
)
from minnet.data.dataset import MAX_CLASSES
from minnet.data.images.files import EXTENSIONS
from minnet.errors import DataError, UsageError
from minnet.older import has_first_defaults

LABEL_FLAGS = ("labels", "target", "sheet", "separator", "encoding")  # of tables, for images too


@dataclass(frozen=True)
class Reader:
    table: TableFlags
    image: ImageFlags
    mask: MaskFlags

    def text(self, path: str, **options: Any) -> Dataset:
        self._refuse_for_text(path)
        return read_text(path, **options)

    def _refuse_for_text(self, path: str) -> None:
        for flags in (self.table, self.image, self.mask):
            flags.refuse(f"{path} is read as text")

    def labelled(self, path: str, stored: dict[str, Any], task: str | None) -> Dataset:
        """Data to train a new net on. `stored` is the saved schema of a run to resume, if any."""
        if not self._holds_images(path):
            return read_table(path, task=task, **self.table.options())
        options = self.image.given() | self.mask.options() | self._label_table()
        masks, details = self.mask.masks, stored.get("details", {})
        if has_first_defaults(details, "images" if masks is None else "segmentation"):
            return images.read_like(details, path, masks, **options)
        if masks is None:
            return images.read_images(path, **options)
        return images.read_segmentation(path, masks, **options)

    def for_model(self, path: str, schema: Schema) -> Dataset:
        """Labelled data, read as the model's own was."""
        if schema.of_tokens:
            self._refuse_for_text(path)
            return schema.source(path).dataset
        if not self._holds_images(path):
            return table_for_model(path, schema, self.table, targets=True)
        if schema.masks != (self.mask.masks is not None):
            need = "so it needs --masks" if schema.masks else "so it takes no --masks"
            raise UsageError(f"this model labels {'pixels' if schema.masks else 'samples'}, {need}")
        options = self.image.given() | self.mask.options() | self._label_table()
        return images.read_like(image_details(schema), path, self.mask.masks, **options)

    def validation(self, text: str, masks: str | None, data: Dataset, path: str | None) -> Any:
        """What --validation names: a fraction, nothing, or data to read as `data` was."""
        try:
            fraction = 0.0 if values.means_none(text) else float(text)
        except ValueError:
            return self._other_data(text, masks, data, path)
        if fraction >= 1 and os.path.exists(text):  # a folder named 2024
            return self._other_data(text, masks, data, path)
        if not 0 <= fraction < 1:
            raise UsageError(f"--validation is a fraction from 0 to below 1, or a path; not {text}")
        if masks is not None:
            raise UsageError("--validation-masks needs the folder of its images, as --validation")
        return fraction or None

    def _other_data(
        self, path: str, masks: str | None, data: Dataset, first: str | None
    ) -> Dataset:
        if masks is not None and not data.masks and os.path.isdir(masks):
            raise UsageError("--validation-masks cannot be used: the training data has no masks")
        if data.of_tokens:
            return self.for_model(path, fit_schema(data))
        if not is_images(path):
            return self._other_table(path, masks, data)
        if data.masks and masks is None:
            own_masks = self.mask.masks
            if not (first and own_masks and os.path.samefile(first, own_masks)):
                raise UsageError(f"give the masks of {path} too, with --validation-masks")
            masks = path  # beside their images, as in training
        like = {"input_shape": list(data.input_shape), "dtype": data.input_dtype.name}
        if not data.masks:  # then `masks` is a table of labels
            table = self._label_table() | ({"labels": masks} if masks else {})
            return images.read_like(like | data.details(), path, **table)
        return images.read_like(like | data.details(), path, masks)

    def _label_table(self) -> dict[str, Any]:
        given = self.table.options() | {"target": ",".join(self.table.target or ())}
        return {name: given[name] for name in LABEL_FLAGS if given.get(name)}

    def _other_table(self, path: str, labels: str | None, data: Dataset) -> Dataset:
        """With the training table's columns and categories; they do not depend on its scaling."""
        schema = fit_schema(data, scale=None, dtype="float64")
        file_options = replace(self.table, target=None, drop=None, categorical=None)
        file_options = replace(file_options, keep=None, keep_together=None)
        flags = file_options if "table" in schema.details else self.table
        return table_for_model(path, schema, replace(flags, labels=labels), targets=True)

    def _holds_images(self, path: str) -> bool:
        if is_images(path):
            labelled = self.table.labels is not None and self.mask.masks is None
            unused = replace(self.table, **dict.fromkeys(LABEL_FLAGS if labelled else ()))
            unused.refuse(f"{path} holds images, not a table")
            if self.mask.masks is None:
                self.mask.refuse("there are no --masks")
            return True
        for flags in (self.image, self.mask):
            flags.refuse(f"{path} is a table, not a folder of images")
        return False


def is_images(path: str) -> bool:
    found = os.path.expanduser(path)
    if not os.path.exists(found) and "://" not in path:  # the table reader explains addresses
        raise DataError(f"there is no file or folder {path!r}")
    return os.path.isdir(found) or path.lower().endswith(EXTENSIONS)


def image_details(schema: Schema) -> dict[str, Any]:
    if len(schema.input_shape) == 1:
        raise DataError("this model was trained on a table, so it needs a table, not images")
    return schema.image_details


def table_for_model(path: str, schema: Schema, flags: TableFlags, targets: bool) -> Dataset:
    if len(schema.input_shape) == 1:
        return tables.read_like(path, schema, targets, **flags.options())
    options = flags.options() if targets else {"target": False} | flags.options()
    return read_table(path, task=schema.task if targets else None, **options)  # arrays of images


def made_up(flags: SyntheticFlags, masks: bool, task: str | None, to_train: bool) -> Dataset:
    """Data of the given shape. Images can be learned; a table is only good for planning."""
    assert flags.shape is not None
    shape = values.parse_shape(flags.shape)
    if len(shape) > 1:
        return synthetic(flags.samples, shape, flags.classes, masks)
    if to_train:
        raise UsageError("a made-up table can be planned, but has nothing to learn. Give DATA")
    if flags.samples < 1 or not 1 <= flags.classes <= MAX_CLASSES:
        raise UsageError(f"--samples is 1 or more, and --classes from 1 to {MAX_CLASSES:,}")
    x = np.broadcast_to(np.float32(0), (flags.samples, *shape))  # four bytes, whatever its shape
    if task == "regression":
        return as_dataset((x, np.broadcast_to(x[0, 0], (flags.samples, flags.classes))), task)
    return as_dataset((x, np.arange(flags.samples) % flags.classes), task or "classification")


def made_up_text(flags: SyntheticFlags, to_train: bool) -> Dataset:
    length, *more = values.parse_shape(flags.shape or "")
    if to_train or more or flags.samples < 1:
        raise UsageError("made-up tokens can only be planned, as with --shape 1024 --classes 50257")
    tokens = np.broadcast_to(np.uint8(0), (flags.samples * length + 1,))
    return sequences(tokens, length, flags.classes)
