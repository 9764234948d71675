"""`minnet evaluate`."""

import math
from typing import Annotated, Any

import numpy as np

import minnet
from minnet.backend import Array
from minnet.cli.flags import FILES, RESOURCE, Flags, Overwrite, SavedModel, argument, option
from minnet.cli.outputs import check_outputs
from minnet.cli.predicting import model_file
from minnet.cli.reading import for_model
from minnet.cli.terminal import Result, Terminal
from minnet.data import Dataset, Schema
from minnet.data.targets import class_positions
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.explaining import gives_intervals, importance_is_quick, is_table
from minnet.model.files import as_path, replacing
from minnet.notices import counted
from minnet.planning.workload import LARGEST_CONFUSION
from minnet.training.scores import missed_text, never_predicted, output_names, shortened

ERRORS = {"mse": "MSE", "rmse": "RMSE", "mae": "MAE", "r2": "R2"}
OVERALL = {"loss": "loss", "accuracy": "accuracy", "mean_iou": "mean IoU", "mean_dice": "mean Dice"}
SHARES = {"precision": "precision", "recall": "recall", "iou": "IoU", "dice": "Dice"}
EACH = {"accuracy_each": "accuracy", **SHARES, **{f"{key}_each": ERRORS[key] for key in ERRORS}}
WIDEST_MATRIX = 32  # classes; past it the matrix is unreadable, and its largest cells are listed
MOST_ROWS = 20  # of confusions, or of columns
PICTURES = (".png", ".svg", ".pdf")


def evaluate(
    terminal: Terminal,
    flags: Annotated[Flags, RESOURCE | FILES],
    model: SavedModel,
    data: Annotated[str, argument("DATA", "Labelled data. It is read as in training.")],
    confusion: Annotated[bool, option("--confusion", None, "Print the confusion matrix.")] = False,
    plot: Annotated[str | None, option("--plot", "FILE", "Draw in a .png, .svg or .pdf.")] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Score a model on labelled data, overall and for each class."""
    picture = None if plot is None else as_path(plot, "--plot")
    if picture and picture.suffix.lower() not in PICTURES:
        raise UsageError(f"--plot takes a name that ends in {', '.join(PICTURES)}, not {plot}")
    loaded, resources = minnet.load(model), flags.options(RESOURCE)
    schema, dataset = loaded.schema, for_model(flags, data, loaded.schema)
    if picture:  # any file within the data's folders counts as an input
        folders = [as_path(path, "DATA").resolve() for path in (data, flags.get("masks", data))]
        among_data = [picture] * any(map(picture.resolve().is_relative_to, folders))
        read = [model_file(model), *getattr(dataset, "paths", ()), *among_data]
        check_outputs([picture], read, overwrite)
    scores = loaded.evaluate(dataset, **{"progress": terminal.has_bar} | resources)
    resources["progress"] = False
    overall = (
        f"{name} {scores[key]:.4g}" for key, name in (OVERALL | ERRORS).items() if key in scores
    )
    terminal.say(f"{counted(len(dataset), 'sample')}: {', '.join(overall)}")
    if unknown := scores.get("unknown", 0):
        new = counted(unknown, "pixel" if schema.masks else "sample")
        terminal.say(f"That counts as wrong the {new} with a label that the model never saw.")
    result = {"samples": len(dataset), **scores}
    if not schema.of_tokens:
        result |= _show_each(terminal, loaded, scores, dataset)
    if missed := never_predicted(scores):
        terminal.say("\n" + missed_text(schema, missed))
    if is_table(schema) and len(dataset) - unknown > 1:
        result |= _show_importance(terminal, loaded, dataset, resources)
    if confusion and "confusion" in scores:
        _show_confusion(terminal, output_names(schema), scores["confusion"])
    elif confusion:
        terminal.warn(f"a confusion matrix is for up to {LARGEST_CONFUSION:,} classes.")
    if picture:
        from minnet.report import plot_scores  # which loads Matplotlib

        figure = plot_scores(loaded, dataset, scores, **resources)
        with replacing(picture) as file:
            figure.savefig(file, format=picture.suffix[1:].lower())
        terminal.say(f"\nWrote {picture}")
        result["plot"] = picture
    return result


def _show_each(terminal: Terminal, model: Model, scores: dict[str, Any], data: Dataset) -> Result:
    """A row for each class, yes/no label or target."""
    schema, names = model.schema, output_names(model.schema)
    columns = {"class" if schema.classes else "label" if model.loss.yes_no else "target": names}
    result: Result = {"targets": names}
    if schema.classes:
        result = {"classes": schema.classes, "counts": _counts(schema, scores, data)}
        columns["pixels" if schema.masks else "samples"] = [f"{n:,}" for n in result["counts"]]
    for key in (key for key in EACH if key in scores):
        form = ".4g" if EACH[key] in ("MSE", "RMSE", "MAE") else ".3f"
        columns[EACH[key]] = ["-" if math.isnan(one) else format(one, form) for one in scores[key]]
    terminal.say()
    terminal.table(list(columns), zip(*columns.values(), strict=False))
    return result


def _counts(schema: Schema, scores: dict[str, Any], data: Dataset) -> list[int]:
    """How often each of the model's classes occurs."""
    if "confusion" in scores:
        return [int(count) for count in scores["confusion"].sum(axis=1)]
    positions = class_positions(data.classes or [], schema.classes or [])
    found = dict(zip(positions.tolist(), data.class_counts().counts.tolist(), strict=True))
    return [found.get(position, 0) for position in range(schema.outputs)]


def _show_importance(
    terminal: Terminal, model: Model, data: Dataset, resources: dict[str, Any]
) -> Result:
    if not importance_is_quick(model.schema):
        terminal.say("\nThe columns' importance would be slow. model.importance(data) gives it.")
        return {}
    rises = model.importance(data, **resources)
    rmse = "RMSE" if model.schema.outputs == 1 else "RMSE of the scaled targets"
    score = rmse if gives_intervals(model) else "log loss"
    terminal.say(f"\nImportance: how much shuffling a column raises the {score}.")
    rows = [[shortened(str(name), 40), f"{rise:.3g}"] for name, rise in rises.items()]
    terminal.table(["column", "importance"], rows[:MOST_ROWS])
    if len(rows) > MOST_ROWS:
        terminal.say(f"--json has all {len(rows)} columns.")
    return {"importance": rises}


def _show_confusion(terminal: Terminal, names: list[str], matrix: Array) -> None:
    if len(names) <= WIDEST_MATRIX:
        terminal.say("\nRows are true classes, and columns predicted ones.")
        terminal.table(["", *names], ([names[at], *row] for at, row in enumerate(matrix)))
        return
    mistakes = [(matrix[a, b], a, b) for a, b in np.argwhere(matrix) if a != b]
    commonest = sorted(mistakes, key=lambda mistake: -mistake[0])[:MOST_ROWS]
    terminal.say(f"\nThe commonest confusions. --json has the matrix of all {len(names)} classes.")
    rows = ([names[true], names[guess], f"{count:,}"] for count, true, guess in commonest)
    terminal.table(["true", "predicted", "count"], rows, left=2)
