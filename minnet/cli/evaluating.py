"""`minnet evaluate`."""

import math
from typing import Annotated, Any

import numpy as np
import typer

import minnet
from minnet.backend import Array
from minnet.cli.data_flags import ImageFlags, MaskFlags, TableFlags
from minnet.cli.outputs import Overwrite, check_outputs
from minnet.cli.predicting import SavedModel, model_file
from minnet.cli.reading import Reader
from minnet.cli.run_flags import ResourceFlags
from minnet.cli.terminal import Result, Terminal
from minnet.data import Dataset, Schema
from minnet.data.targets import class_positions
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.explaining import MOST_SHOWN_COLUMNS, gives_intervals, is_table
from minnet.model.files import as_path, replacing
from minnet.notices import counted
from minnet.planning.workload import LARGEST_CONFUSION
from minnet.training.scores import missed_text, never_predicted, output_names, shortened

_TITLES = {
    "loss": "loss",
    "accuracy": "accuracy",
    "mean_iou": "mean IoU",
    "mean_dice": "mean Dice",
    "mse": "MSE",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
}
_PER_CLASS = {"precision": "precision", "recall": "recall", "iou": "IoU", "dice": "Dice"}
WIDEST_MATRIX = 32  # classes; past it the matrix is unreadable, and its largest cells are listed
MOST_ROWS = 20  # of confusions, or of columns
PICTURES = (".png", ".svg", ".pdf")


def evaluate(
    terminal: Terminal,
    resources: ResourceFlags,
    table: TableFlags,
    image: ImageFlags,
    mask: MaskFlags,
    model: SavedModel,
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", show_default=False, help="Labelled data. It is read as in training."
        ),
    ],
    confusion: Annotated[
        bool, typer.Option("--confusion", help="Also print the confusion matrix.")
    ] = False,
    plot: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Also draw the scores: .png, .svg or .pdf."),
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Score a model on labelled data, overall and for each class."""
    picture = None if plot is None else as_path(plot, "--plot")
    if picture and picture.suffix.lower() not in PICTURES:
        raise UsageError(f"--plot takes a name that ends in {', '.join(PICTURES)}, not {plot}")
    loaded, options = minnet.load(model), resources.options(terminal.quiet)
    options.setdefault("progress", terminal.interactive)
    schema = loaded.schema
    dataset = Reader(table, image, mask).for_model(data, schema)
    if picture:
        folders = (as_path(path, "DATA").resolve() for path in (data, mask.masks) if path)
        among_data = any(map(picture.resolve().is_relative_to, folders))
        read = [model_file(model), data, mask.masks, *getattr(dataset, "paths", ())]
        check_outputs([picture], [*read, picture if among_data else None], overwrite)
    scores = loaded.evaluate(dataset, **options)
    overall = (f"{title} {scores[name]:.4g}" for name, title in _TITLES.items() if name in scores)
    samples = counted(len(dataset), "sample")
    terminal.say(f"{samples}: {', '.join(overall)}")
    if unknown := scores.get("unknown"):
        new = counted(unknown, "pixel" if schema.masks else "sample")
        terminal.say(f"That counts as wrong the {new} with a label that the model never saw.")
    terminal.say()
    result = {"samples": len(dataset), **scores}
    if loaded.loss.yes_no:
        result |= _show_labels(terminal, schema, scores)
    elif schema.classes is None:
        result |= _show_targets(terminal, schema, scores)
    elif not schema.of_tokens:
        result |= _show_classes(terminal, schema, scores, _counts(schema, scores, dataset))
    if "recall" in scores and (missed := never_predicted(scores)):
        terminal.say("\n" + missed_text(schema, missed))
    if is_table(schema) and len(dataset) - scores.get("unknown", 0) > 1:
        result |= _show_importance(terminal, loaded, dataset, options | {"progress": False})
    if confusion and "confusion" in scores:
        _show_confusion(terminal, schema.classes or [], scores["confusion"])
    elif confusion:
        terminal.warn(
            f"a confusion matrix is for classes, and up to {LARGEST_CONFUSION:,} of them."
        )
    if picture:
        from minnet.report import plot_scores

        figure = plot_scores(loaded, dataset, scores, **options | {"progress": False})
        with replacing(picture) as file:
            figure.savefig(file, format=picture.suffix[1:].lower())
        terminal.say(f"\nWrote {picture}")
        result["plot"] = str(picture)
    return result


def _show_importance(
    terminal: Terminal, model: Model, data: Dataset, resources: dict[str, Any]
) -> Result:
    if (columns := len(set(model.schema.column_names))) > MOST_SHOWN_COLUMNS:
        terminal.say(f"\nThe importance of {columns:,} columns is left to model.importance(data).")
        return {}
    rises = model.importance(data, **resources)
    score = "RMSE" if gives_intervals(model) else "log loss"
    terminal.say(f"\nImportance: how much shuffling a column raises the {score}.")
    rows = [[shortened(str(name), 40), f"{rise:.3g}"] for name, rise in rises.items()]
    terminal.table(["column", "importance"], rows[:MOST_ROWS])
    if len(rows) > MOST_ROWS:
        terminal.say(f"--json has all {len(rows)} columns.")
    return {"importance": rises}


def _show_confusion(terminal: Terminal, classes: list[Any], matrix: Array) -> None:
    if len(classes) <= WIDEST_MATRIX:
        terminal.say("\nRows are true classes, and columns predicted ones.")
        rows = zip(classes, matrix, strict=True)
        terminal.table(["", *map(str, classes)], ([label, *row] for label, row in rows))
        return
    true, guess = np.nonzero(matrix)
    true, guess = true[true != guess], guess[true != guess]
    counts = matrix[true, guess]
    commonest = np.argsort(-counts, kind="stable")[:MOST_ROWS]
    terminal.say(
        f"\nThe commonest confusions. --json has the matrix of all {len(classes)} classes."
    )
    cells = ([classes[true[at]], classes[guess[at]], f"{counts[at]:,}"] for at in commonest)
    terminal.table(["true", "predicted", "count"], cells, left=2)


def _show_labels(terminal: Terminal, schema: Schema, scores: dict[str, Any]) -> Result:
    names = output_names(schema)
    columns = {"accuracy_each": "accuracy", **_PER_CLASS}
    rows = [[name, *(_share(scores[n][at]) for n in columns)] for at, name in enumerate(names)]
    terminal.table(["label", *columns.values()], rows)
    return {"targets": names}


def _show_targets(terminal: Terminal, schema: Schema, scores: dict[str, Any]) -> Result:
    names = output_names(schema)
    errors = ("mse", "rmse", "mae")
    rows = [
        [name, *(f"{scores[f'{key}_each'][at]:.4g}" for key in errors), _share(r2)]
        for at, (name, r2) in enumerate(zip(names, scores["r2_each"], strict=False))
    ]
    terminal.table(["target", "MSE", "RMSE", "MAE", "R2"], rows)
    return {"targets": names}


def _show_classes(
    terminal: Terminal, schema: Schema, scores: dict[str, Any], counts: list[int]
) -> Result:
    classes = schema.classes or []
    rows = [
        [label, f"{counts[at]:,}", *(_share(scores[n][at]) for n in _PER_CLASS)]
        for at, label in enumerate(classes)
    ]
    unit = "pixels" if schema.masks else "samples"
    terminal.table(["class", unit, *_PER_CLASS.values()], rows)
    return {"classes": classes, "counts": counts}


def _counts(schema: Schema, scores: dict[str, Any], data: Dataset) -> list[int]:
    """How often each of the model's classes occurs."""
    if "confusion" in scores:
        return [int(count) for count in scores["confusion"].sum(axis=1)]
    positions = class_positions(data.classes or [], schema.classes or [])
    found = dict(zip(positions.tolist(), data.class_counts().counts.tolist(), strict=True))
    return [found.get(position, 0) for position in range(schema.outputs)]


def _share(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"
