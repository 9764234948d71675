"""A finished run's scores in the user's own units, found once its arena has been given back."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.data import Dataset, Schema, Source
from minnet.errors import MinnetError
from minnet.model.explaining import Errors, gives_intervals
from minnet.model.model import Model
from minnet.notices import counted, some, warn
from minnet.optim import Optimizer
from minnet.planning import Plan
from minnet.planning.summary import table
from minnet.training.request import training_of

Scores = dict[str, dict[str, Any]]  # by part of the data, what `Model.evaluate` gave
MOST_NAMES = 12  # of targets or classes, in a summary
MEAN_CHUNK = 8  # samples in flight in the mean of the folds' nets, which is wider than any of them


@dataclass(frozen=True)
class Trial:
    """One net at one weight decay, trained once for each fold."""

    net: str  # in words
    optimizer: Optimizer  # with that weight decay
    loss: float  # on the rows that each net did not see
    partner: str | None = None  # another net, whose best trial is averaged with this one

    def __str__(self) -> str:
        decay = vars(self.optimizer).get("weight_decay")
        how = self.optimizer.name + (f" and a weight decay of {decay:.2g}" if decay else "")
        partner = f", averaged with {self.partner}" if self.partner else ""
        return f"{self.net}, with {how}{partner}: held-out loss {self.loss:.4g}"


@dataclass(frozen=True)
class Folds:
    """What a run with `folds` tried, and found."""

    count: int  # of folds. A table in date order has one: its latest rows
    data: Dataset  # the samples in them
    predictions: Array  # for each row of a table, out of fold: probabilities, or values
    trials: list[Trial]  # in the order in which they were made
    chosen: Trial
    averaged: bool  # the model is the mean of the folds' nets, and not one trained on everything
    linear: dict[str, Any] | None  # the scores of a linear model on the same folds of a table
    epochs_run: int  # by this call, over all the fits
    seconds: float

    def __str__(self) -> str:
        mean = f"the mean of those {self.count * (2 if self.chosen.partner else 1)} nets"
        return (
            f"Best of {counted(len(self.trials), 'trial')}: {self.chosen}. "
            f"The model is {mean if self.averaged else 'one such net, trained on all the samples'}."
        )


def held_out_scores(model: Model, plan: Plan) -> Scores:
    """Of the test data, and of validation data where the history does not say enough.

    A regression's loss is of scaled targets, and with folds the history is not the model's.
    """
    request = training_of(plan)
    validation = request.validation if request.scored_again or request.recipe.folds else None
    scores = _scores(model, plan, {"validation": validation, "test": request.test})
    if scores and gives_intervals(model) and not request.recipe.folds:
        data = parts_of(plan)[next(iter(scores))].dataset
        errors = Errors(model.schema, len(data))
        model._tally(data, [errors], scoring_resources(plan))
        model.held_out_errors = errors.result()
    return scores


def training_scores(model: Model, plan: Plan) -> Scores:
    """Of a regression that has no validation data, unless only crops of its samples fit."""
    request = training_of(plan)
    wanted = request.scored_again is request.source
    wanted = wanted and (not request.recipe.folds or request.recipe.net_shape == "same")
    return _scores(model, plan, {"training": request.source if wanted else None})


def _scores(model: Model, plan: Plan, parts: dict[str, Source | None]) -> Scores:
    scores = {}
    for name, source in parts.items():
        try:
            if source:
                scores[name] = model.evaluate(source.dataset, **scoring_resources(plan))
        except MinnetError as error:  # the model matters more
            warn(f"The model is trained, but the {name} data could not be scored: " + str(error))
    return scores


def scoring_resources(plan: Plan) -> dict[str, Any]:
    """No more samples are in flight than the run itself had room for."""
    given = plan.request.resources
    kept = {name: getattr(given, name) for name in ("band_rows", "spill", "prefetch", "reference")}
    request = training_of(plan)
    in_flight = min(plan.grain, request.share)
    if request.in_folds:
        in_flight = min(in_flight, MEAN_CHUNK)
    return kept | {"budget": plan.peak, "threads": given.most_threads, "chunk_size": in_flight}


def parts_of(plan: Plan) -> dict[str, Source]:
    """The parts of a run's data, from the one that judges the model best."""
    request = training_of(plan)
    parts = {"test": request.test, "folds": request.in_folds, "validation": request.validation}
    parts["training"] = request.source
    return {name: source for name, source in parts.items() if source}


def open_choices(plan: Plan) -> set[str]:
    """The options that were left for the folds to settle."""
    request = training_of(plan)
    return {"optimizer", "epochs"} & set(request.chosen) if request.recipe.folds else set()


def part_name(plan: Plan, part: str) -> str:
    """For people. The one fold of a table in date order is its latest rows."""
    return "latest rows" if part == "folds" and training_of(plan).recipe.split == "latest" else part


def describe_part(plan: Plan, part: str) -> str:
    """How large a part of the data is, and whether its scores can be trusted."""
    samples = counted(len(parts_of(plan)[part].dataset), "sample")
    if part == "training":
        return f"the training data, {samples}. No data was held out, so new data may score worse"
    request = training_of(plan)
    if part == "folds" and request.recipe.split == "latest":
        text = f"the latest {samples}, by a net trained on the earlier ones"
    elif part == "folds":
        text = f"the folds, {samples}, each by a net that did not train on it"
    else:
        chose = ", though they chose the best epoch" * (part == "validation" and request.keeps_best)
        text = f"the {part} data, {samples} that this run did not train on{chose}"
    seen = ". If the model that it began from did, new data may score worse"
    return text + seen * bool(request.start)


def scaled_note(schema: Schema) -> str:
    """What to add to "loss", where that is not in the user's units."""
    return " of scaled targets" if schema.classes is None and schema.targets.changes_values else ""


def output_names(schema: Schema) -> list[str]:
    """Of the classes, the yes/no labels or the targets."""
    return [str(name) for name in schema.classes or schema.target_names or range(schema.outputs)]


def never_predicted(scores: dict[str, Any]) -> list[int]:
    """The positions of the classes that are in the data, but among none of the predictions."""
    if "recall" not in scores:
        return []
    missed = np.isnan(scores["precision"]) & ~np.isnan(scores["recall"])
    return [int(position) for position in np.flatnonzero(missed)]


def missed_text(schema: Schema, missed: list[int]) -> str:
    names = output_names(schema)
    of_all = counted(len(names), "label" if schema.classes is None else "class")
    which = some([shortened(names[at], 30) for at in missed], MOST_NAMES)
    return f"Never predicted: {len(missed):,} of {of_all} ({which})."


def shortened(name: str, most: int) -> str:
    """On one printable line, and cut in the middle, as long names often differ only at the ends.

    A spreadsheet's heading may hold a line break, and a file's name need not be valid Unicode.
    """
    name = " ".join(name.split())
    name = "".join("?" if unicodedata.category(one) in ("Cc", "Cs") else one for one in name)
    half = (most - 3) // 2
    return name if len(name) <= most else f"{name[: most - 3 - half]}...{name[-half:]}"


def number_text(value: float) -> str:
    """Four digits, or all the whole ones if there are more."""
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e12 else f"{value:.4g}"


def guess_table(scores: Scores, schema: Schema) -> list[str]:
    """Accuracy by part of the data, and for masks the mean IoU."""
    overlap = len(schema.target_shape) > 1 and all("mean_iou" in one for one in scores.values())
    rows = [["data", "accuracy", *["mean IoU"] * overlap]]
    for part, found in scores.items():
        rows.append([part, f"{found['accuracy']:.1%}"])
        rows[-1] += [f"{found['mean_iou']:.3f}"] if overlap else []
    return table(rows, "<>" + ">" * overlap)


def error_table(scores: Scores, schema: Schema) -> list[str]:
    """RMSE, MAE and R² by part of the data and by target."""
    names = output_names(schema)
    rows: list[tuple[str, ...]] = [("data", "target", "RMSE", "MAE", "R2")]
    for part, found in scores.items():
        for at, name in enumerate(names[:MOST_NAMES]):
            figures = (number_text(found[f"{key}_each"][at]) for key in ("rmse", "mae", "r2"))
            rows.append((part, shortened(name, 40), *figures))
        if len(names) > MOST_NAMES:
            means = (number_text(found[key]) for key in ("rmse", "mae", "r2"))
            rows.append((part, f"mean of all {len(names):,}", *means))
    return table(rows, "<<>>>")
