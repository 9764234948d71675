"""`minnet predict`, `generate` and `export`: putting a model to use."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import minnet
from minnet.backend import Array
from minnet.cli.flags import IMAGE, RESOURCE, TABLE, Flags, Overwrite, SavedModel, argument, option
from minnet.cli.folder import RESULTS, is_run_folder
from minnet.cli.masks import MASK, OVERLAY, PROBABILITIES, find_inputs, without_masks, write_masks
from minnet.cli.outputs import check_outputs, csv_line
from minnet.cli.reading import image_details, is_images, table_for_model
from minnet.cli.terminal import Result, Terminal
from minnet.data import Dataset, Schema, read_photos
from minnet.data.images import Photos
from minnet.data.screening import far_rows
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.explaining import half_width
from minnet.model.files import as_path, replacing
from minnet.model.model_file import CHECKPOINT_FILE, file_at
from minnet.notices import counted, plural

Columns = list[tuple[str, Any]]  # each heading with its cells; headings may repeat
USUAL_LEVEL, FEWEST_ERRORS = 0.9, 9  # fewer held-out errors cannot vouch for that level
FLOAT32_DIGITS = 7
NOT_CSV = ".xlsx .xls .ods .json .mat .npy .npz .parquet .gz .zip .png"
OUT = "A CSV file (default: stdout), or a folder for masks."
SHARES = "Add a column, or a map, for each class."
LEVEL = "How often a value's bounds should hold. Default: 0.9."


def predict(
    terminal: Terminal,
    flags: Annotated[Flags, RESOURCE | TABLE | IMAGE],
    model: SavedModel,
    inputs: Annotated[list[str], argument("DATA...", "A table, or images and folders of images.")],
    out: Annotated[str | None, option("--out -o", "PATH", OUT)] = None,
    probabilities: Annotated[bool, option("--probabilities --proba", None, SHARES)] = False,
    level: Annotated[float | None, option("--level", "X", LEVEL)] = None,
    overlays: Annotated[
        bool, option("--overlays --overlay", None, "Also lay each mask over its image.")
    ] = False,
    overwrite: Overwrite = False,
) -> Result:
    """Write a model's predictions: CSV for tables and images, PNG or TIFF files for masks."""
    loaded = minnet.load(model)
    resources = {"progress": terminal.has_bar and out is not None} | flags.options(RESOURCE)
    schema = loaded.schema
    if schema.of_tokens:
        raise UsageError("this model continues a text: run minnet generate MODEL PROMPT")
    if probabilities and not (schema.classes or loaded.loss.yes_no):
        raise UsageError("--probabilities is for classes; this model predicts values")
    if schema.masks:
        if out is None:
            raise UsageError("this model predicts masks. Give --out a folder for them")
        folder = as_path(out, "--out")
        if folder.suffix.lower() in (".png", ".tif", ".tiff") and not folder.is_dir():
            raise UsageError(
                f"--out takes a folder, where each mask gets its image's name, not {out}"
            )
        photos = _photos(flags, without_masks(find_inputs(inputs, folder), schema.details), schema)
        if "size" not in flags:
            photos.announce_resizing()
        extras = {OVERLAY: "overlay"} if overlays else {}
        extras |= {PROBABILITIES: "probability map"} if probabilities else {}
        write_masks(loaded, photos, folder, [MASK, *extras], overwrite, resources)
        also = "".join(f" and {plural(len(photos), extra)}" for extra in extras.values())
        terminal.say(f"Wrote {counted(len(photos), 'mask')}{also} to {out}")
        return {"samples": len(photos), "out": folder, "classes": loaded.classes}
    if overlays:
        raise UsageError("--overlays is for a model that predicts masks")
    if len(schema.target_shape) > 1:
        raise UsageError("this model's outputs are images of values; use model.predict in Python")

    data = _open(flags, inputs, schema)
    result: Result = {"samples": len(data), "out": None}

    def predict_into(put: Callable[[Sequence[Any]], object]) -> None:
        result["columns"] = _predict_rows(loaded, data, probabilities, level, resources, put)

    if out is not None and out != "-":
        result["out"] = path = _csv_path(out)
        read = data.paths if isinstance(data, Photos) else inputs
        check_outputs([path], [model_file(model), flags.get("labels"), *read], overwrite)
        with replacing(path) as file:
            predict_into(lambda row: file.write(csv_line(row).encode(errors="backslashreplace")))
        terminal.say(f"Wrote {counted(len(data), 'prediction')} to {path}")
    elif terminal.json:
        rows: list[Sequence[Any]] = []
        predict_into(rows.append)
        result["rows"] = rows[1:]
    else:
        predict_into(lambda row: terminal.data(csv_line(row)))
    return result


def _predict_rows(
    model: Model,
    data: Dataset,
    probabilities: bool,
    level: float | None,
    resources: dict[str, Any],
    put: Callable[[Sequence[Any]], object],
) -> list[str]:
    """`put` the headings, then a row for each sample; or if the run is refused, nothing."""
    if level is None and model.held_out_errors is not None:
        level = USUAL_LEVEL if len(model.held_out_errors) >= FEWEST_ERRORS else None
    margin = None if level is None else half_width(model, level)
    before, after, headings = _naming_columns(data), _range_column(model.schema, data), list[str]()

    def receive(start: int, out: Array) -> None:
        own, end = _result_columns(model.schema, out, probabilities, margin), start + len(out)
        if not headings:
            headings.extend(heading for heading, _ in before + own + after)
            put(headings)
        first, last = ([cells[start:end] for _, cells in columns] for columns in (before, after))
        for row in zip(*first, *(cells for _, cells in own), *last, strict=True):
            put(row)

    shares = probabilities or model.classes is not None
    model.predict_chunks(data, receive, probabilities=shares, **resources)
    return headings


def _result_columns(schema: Schema, out: Array, probabilities: bool, margin: Array) -> Columns:
    """For one chunk. `out` is (samples, outputs): probabilities, or values in the net's scale."""
    count = 1 if schema.classes else schema.outputs
    names = list(schema.target_names or ())
    if len(names) != count or not schema.details.get("table", {}).get("named", True):
        names = ["prediction"] if count == 1 else [f"prediction {n}" for n in range(count)]
    shares = list(zip((f"p({name})" for name in schema.classes or names), out.T, strict=True))
    if classes := schema.classes:
        guesses = names[0], [classes[at] for at in out.argmax(axis=1)]
        return [guesses, *(shares if probabilities else [("probability", out.max(axis=1))])]
    if probabilities:  # of yes/no labels
        return [*zip(names, (out > 0.5).astype(int).T, strict=True), *shares]
    values = schema.decode(out).reshape(len(out), -1)
    bounds = {"": values}
    if margin is not None:
        bounds |= {" low": values - margin, " high": values + margin}
    return [
        (name + bound, _meaningful(found[:, at], schema, at))
        for at, name in enumerate(names)
        for bound, found in bounds.items()
    ]


def _meaningful(values: Array, schema: Schema, target: int) -> Sequence[Any]:
    """Rounded to a float32 net's digits, and those of a mean far above the targets' spread."""
    if schema.dtype != np.float32 or values.dtype != np.float64:
        return list(values)
    mean = abs(schema.targets.shift[target] * schema.targets.scale[target])
    digits = FLOAT32_DIGITS + int(np.log10(max(1, mean)))
    return [float(f"{value:.{digits}g}") for value in values]


def _naming_columns(data: Dataset) -> Columns:
    """Those that say which sample a prediction is for."""
    if not isinstance(data, Photos):
        identifiers = data.identifiers()
        numbers = "file_row" if "row" in identifiers else "row", data.row_numbers()
        return [numbers, *identifiers.items()]
    samples = range(len(data))
    columns: Columns = [("file", [data.paths.name(index) for index in samples])]
    if len(data.catalog.files()) < len(data):
        columns.append(("page", [(data.catalog.pages.get(at) or (0,))[0] + 1 for at in samples]))
    return columns


def _range_column(schema: Schema, data: Dataset) -> Columns:
    """If any row is far from the training data: for each such row, a column in which it is."""
    marks = {
        row: schema.column_names[column]
        for rows, columns in far_rows(schema, data)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
    }
    return [("out_of_range", [marks.get(row, "") for row in range(len(data))])] if marks else []


def _open(flags: Flags, inputs: list[str], schema: Schema) -> Dataset:
    if all(map(is_images, inputs)):
        return _photos(flags, inputs, schema)
    if len(inputs) > 1:
        raise UsageError("give one table at a time, or any number of images and folders")
    flags.refuse(IMAGE, f"{inputs[0]} is a table")
    return table_for_model(flags, inputs[0], schema, targets=False)


def _photos(flags: Flags, paths: list[str], schema: Schema) -> Photos:
    flags.refuse(TABLE, "the data is images, not a table")
    return read_photos(paths, image_details(schema), **flags.options(IMAGE))


def _csv_path(out: str) -> Path:
    path = as_path(out, "--out")
    if path.is_dir() or out.endswith(("/", os.sep)):
        path /= "predictions.csv"
    if path.suffix.lower() in NOT_CSV.split():
        raise UsageError(
            f"predictions are written as CSV, which {path.name} would not open as. "
            f"Give --out {path.with_suffix('.csv')}"
        )
    if path.name in (*RESULTS, CHECKPOINT_FILE) and is_run_folder(path.parent):
        raise UsageError(f"--out would replace {path}, a file of a run. Choose another name")
    return path


def model_file(model: str) -> Path:
    """The file that MODEL stands for."""
    return file_at(as_path(model, "the model"))


def generate(
    terminal: Terminal,
    flags: Annotated[Flags, RESOURCE],
    model: SavedModel,
    prompt: Annotated[str | None, argument("[PROMPT]", "The text to continue.")] = None,
    named: Annotated[str | None, option("--prompt", "TEXT", "The same as PROMPT.")] = None,
    count: Annotated[int, option("--count", "N", "Tokens to add. Default: 200.")] = 200,
    temperature: Annotated[
        float, option("--temperature", "X", "0 always takes the likeliest. Default: 1.")
    ] = 1.0,
    seed: Annotated[int, option("--seed", "N", "For the draws. Default: 0.")] = 0,
) -> Result:
    """Continue a text with a language model."""
    if (prompt is None) == (named is None):
        raise UsageError("give the text to continue once: as PROMPT, or with --prompt")
    prompt = prompt or named or ""
    resources = {"progress": terminal.has_bar} | flags.options(RESOURCE)
    text = minnet.load(model).generate(prompt, count, temperature, seed, **resources)
    terminal.say(prompt + text)
    return {"prompt": prompt, "text": text}


def export(
    terminal: Terminal,
    model: SavedModel,
    file: Annotated[
        str | None, argument("[FILE]", "The .onnx file. Default: beside MODEL.")
    ] = None,
    out: Annotated[str | None, option("--out -o", "FILE", "The same as FILE.")] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Write a model as ONNX, which treats raw inputs as the model does."""
    if file is not None and out is not None:
        raise UsageError("name the file to write once: as FILE, or with --out")
    source = model_file(model)
    target = as_path(file or out or source.with_suffix(".onnx"), "the file to write")
    check_outputs([target], [source], overwrite)
    written = minnet.load(source).export(target)
    terminal.say(f"Wrote {written}")
    return {"out": written}
