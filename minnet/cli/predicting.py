"""`minnet predict`: a row for each sample, or a mask for each image."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import minnet
from minnet.backend import Array
from minnet.cli.data_flags import ImageFlags, TableFlags
from minnet.cli.folder import RESULTS, is_run_folder
from minnet.cli.masks import MASK, OVERLAY, PROBABILITIES, find_inputs, without_masks, write_masks
from minnet.cli.outputs import Overwrite, check_outputs
from minnet.cli.reading import image_details, is_images, table_for_model
from minnet.cli.run_flags import ResourceFlags
from minnet.cli.spreadsheet import csv_line
from minnet.cli.terminal import Result, Terminal
from minnet.data import Dataset, read_photos
from minnet.data.images import Photos
from minnet.data.screening import far_rows
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.explaining import half_width
from minnet.model.files import as_path, replacing
from minnet.model.model_file import CHECKPOINT_FILE, file_at
from minnet.notices import counted, plural

Row = list[Any]
USUAL_LEVEL, FEWEST_ERRORS = 0.9, 9  # fewer held-out errors cannot vouch for that level
NOT_CSV = ".xlsx .xls .ods .json .mat .npy .npz .parquet .gz .zip .png"

SavedModel = Annotated[
    str,
    typer.Argument(metavar="MODEL", show_default=False, help="A model file, or a run's folder."),
]


def predict(
    terminal: Terminal,
    resources: ResourceFlags,
    table: TableFlags,
    image: ImageFlags,
    model: SavedModel,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...", show_default=False, help="A table, or images and folders of images."
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            metavar="PATH",
            help="A CSV file (default: stdout), or a folder for masks.",
        ),
    ] = None,
    probabilities: Annotated[
        bool,
        typer.Option("--probabilities", "--proba", help="Add a column, or a map, for each class."),
    ] = False,
    level: Annotated[
        float | None,
        typer.Option(
            "--level", metavar="X", help="How often a value's bounds should hold. Default: 0.9."
        ),
    ] = None,
    overlays: Annotated[
        bool, typer.Option("--overlays", "--overlay", help="Also lay each mask over its image.")
    ] = False,
    overwrite: Overwrite = False,
) -> Result:
    """Write a model's predictions: CSV for tables and images, PNG or TIFF files for masks."""
    loaded, options = minnet.load(model), resources.options(terminal.quiet)
    options.setdefault("progress", terminal.interactive and out is not None)
    schema = loaded.schema
    if schema.of_tokens:
        raise UsageError("this model continues a text: run minnet generate MODEL PROMPT")
    if probabilities and not (schema.classes or loaded.loss.yes_no):
        raise UsageError("--probabilities is for classes; this model predicts values")
    if schema.masks:
        if out is None:
            raise UsageError("this model predicts masks. Give --out a folder for them")
        table.refuse("this model reads images")
        folder = as_path(out, "--out")
        photos = _photos(loaded, without_masks(find_inputs(inputs, folder), schema.details), image)
        if image.size is None:
            photos.announce_resizing()
        extras = {OVERLAY: "overlay"} if overlays else {}
        extras |= {PROBABILITIES: "probability map"} if probabilities else {}
        write_masks(loaded, photos, folder, [MASK, *extras], overwrite, options)
        also = "".join(f" and {plural(len(photos), extra)}" for extra in extras.values())
        terminal.say(f"Wrote {counted(len(photos), 'mask')}{also} to {out}")
        return {"samples": len(photos), "out": folder, "classes": loaded.classes}
    if overlays:
        raise UsageError("--overlays is for a model that predicts masks")
    if len(schema.target_shape) > 1:
        raise UsageError("this model's outputs are images of values; use model.predict in Python")

    data = _open(loaded, inputs, table, image)
    rows = Predictions(loaded, data, probabilities, level, options)
    result: Result = {"samples": len(data), "columns": rows.header(), "out": None}
    if out is not None and out != "-":
        path, read = _csv_path(out), data.paths if isinstance(data, Photos) else inputs
        check_outputs([path], [model_file(model), table.labels, *read], overwrite)
        with replacing(path) as file:
            rows.write(lambda line: file.write(line.encode(errors="backslashreplace")))
        terminal.say(f"Wrote {counted(len(data), 'prediction')} to {path}")
        return result | {"out": path}
    if terminal.json:
        collected: list[Row] = []
        rows.each(collected.append)
        return result | {"rows": collected}
    rows.write(terminal.data)
    return result


class Predictions:
    """The rows of the result, made a chunk at a time."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        probabilities: bool,
        level: float | None,
        resources: dict[str, Any],
    ) -> None:
        self.model, self.data = model, data
        self.probabilities, self.resources = probabilities, resources
        errors = model.held_out_errors
        bounded = level is not None or (errors is not None and len(errors) >= FEWEST_ERRORS)
        self.margin = (
            half_width(model, USUAL_LEVEL if level is None else level) if bounded else None
        )
        self.before = _naming_columns(data)
        self.after: dict[str, Sequence[Any]] = {}
        marks = {
            row: model.schema.column_names[column]
            for rows, columns in far_rows(model.schema, data)
            for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
        }
        if marks:  # each with the name of a column that is out of range
            self.after["out_of_range"] = [marks.get(row, "") for row in range(len(data))]

    def header(self) -> list[str]:
        schema = self.model.schema
        count = schema.outputs if schema.classes is None else 1
        names = list(schema.target_names or ())
        if len(names) != count or not schema.details.get("table", {}).get("named", True):
            names = ["prediction"] if count == 1 else [f"prediction {n}" for n in range(count)]
        if self.probabilities:
            names += [f"p({label})" for label in schema.classes or names]
        elif schema.classes is not None:
            names.append("probability")
        elif self.margin is not None:
            names = [name + bound for name in names for bound in ("", " low", " high")]
        return [*self.before, *names, *self.after]

    def write(self, put: Callable[[str], object]) -> None:
        """The header comes with the first row, so that a refused run writes nothing."""
        pending = [csv_line(self.header())]
        self.each(lambda row: put((pending.pop() if pending else "") + csv_line(row)))

    def each(self, take: Callable[[Row], object]) -> None:
        def receive(start: int, out: Array) -> None:
            for index, row in enumerate(self._cells(out), start):
                before = (column[index] for column in self.before.values())
                take([*before, *row, *(column[index] for column in self.after.values())])

        shares = self.probabilities or self.model.classes is not None
        self.model.predict_chunks(self.data, receive, probabilities=shares, **self.resources)

    def _cells(self, out: Array) -> Iterable[Row]:
        schema = self.model.schema
        if schema.classes is None and self.probabilities:  # of yes/no labels
            return ([*(shares > 0.5).astype(int), *shares] for shares in out)
        if schema.classes is None:
            values = schema.decode(out).reshape(len(out), -1)
            if self.margin is not None:
                values = np.stack([values, values - self.margin, values + self.margin], axis=-1)
            return map(list, values.reshape(len(out), -1))
        if self.probabilities:  # out (samples, classes)
            return ([schema.classes[shares.argmax()], *shares] for shares in out)
        return ([schema.classes[shares.argmax()], shares.max()] for shares in out)


def _naming_columns(data: Dataset) -> dict[str, Any]:
    """The columns that say which sample a prediction is for, by heading."""
    if not isinstance(data, Photos):
        identifiers = data.identifiers()
        return {"file_row" if "row" in identifiers else "row": data.row_numbers(), **identifiers}
    samples = range(len(data))
    columns: dict[str, Any] = {"file": [data.paths.name(index) for index in samples]}
    if len(data.catalog.files()) < len(data):
        columns["page"] = [(data.catalog.place(index)[1] or (0,))[0] + 1 for index in samples]
    return columns


def model_file(model: str) -> Path:
    """The file that MODEL stands for."""
    return file_at(as_path(model, "the model"))


def _open(model: Model, inputs: list[str], table: TableFlags, image: ImageFlags) -> Dataset:
    if all(map(is_images, inputs)):
        table.refuse("the data is images, not a table")
        return _photos(model, inputs, image)
    if len(inputs) > 1:
        raise UsageError("give one table at a time, or any number of images and folders")
    image.refuse(f"{inputs[0]} is a table")
    return table_for_model(inputs[0], model.schema, table, targets=False)


def _photos(model: Model, paths: Iterable[str], image: ImageFlags) -> Photos:
    return read_photos(paths, image_details(model.schema), **image.given())


def _csv_path(out: str) -> Path:
    path = as_path(out, "--out")
    if path.is_dir() or out.endswith(("/", os.sep)):
        path /= "predictions.csv"
    if path.suffix.lower() in NOT_CSV.split():
        raise UsageError(
            f"predictions are written as CSV, which {path.name} would not open as. "
            f"Give --out {path.with_suffix('.csv')}"
        )
    if path.name in (*RESULTS, CHECKPOINT_FILE) and is_run_folder(str(path.parent)):
        raise UsageError(
            f"--out would replace {path}, which is a file of a run. Choose another name"
        )
    return path
