"""How good a model is, cut down to what a page or a figure can show legibly."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from minnet.backend import Array
from minnet.data import Dataset, Schema
from minnet.errors import MinnetError
from minnet.model.explaining import half_width, importance_is_quick, is_table
from minnet.model.model import Model
from minnet.notices import counted, some
from minnet.report.record import ClassScore, Confusion, Quality, TargetScore
from minnet.report.samples import MASKS, Thinned, evenly_spaced, reason, spaced
from minnet.training.baselines import compared
from minnet.training.run import Run
from minnet.training.scores import (
    MOST_NAMES,
    Folds,
    describe_part,
    missed_text,
    never_predicted,
    number_text,
    output_names,
    parts_of,
    scoring_resources,
    shortened,
)

CLASSES_IN_ORDER = 20  # with more, the worst come first and the matrix keeps the most confused
MOST_CONFUSED, MOST_IN_HEADER = 14, 3
MOST_CLASSES, MOST_TARGETS, MOST_POINTS = 200, 6, 500
INTERVAL = 0.9  # as the page says
WEAK_IOU = 0.1  # below this a class is flagged
POINTS_SIDE = 64  # of the grid that an image's points are picked from
# Input values that are read again, of training data and for the points. No epoch bounds these.
MOST_VALUES = 2**25


def run_quality(run: Run) -> Quality:
    """On the part of the data that judges the model best."""
    part, source = next(iter(parts_of(run.plan).items()))
    data, resources = source.dataset, scoring_resources(run.plan)
    note = f"Scored on {describe_part(run.plan, part)}."
    if part == "training" and part not in run.scores and len(data) > _affordable(data):
        data = evenly_spaced(data, _affordable(data))
        note += f" These scores are of {len(data):,} of them, evenly spaced."
    try:
        scores = run.scores.get(part) or run.model.evaluate(data, **resources)
        folds, where = run.folds if part == "folds" else None, f"the {part} data"
        if folds:
            where = "held-out folds" if folds.count > 1 else "the latest rows"
        return replace(
            _quality(run.model, data, scores, resources, where, folds),
            note=note,
            baselines=compared(scores, run.baselines, data, part),
            importance=_importance(run.model, data, resources),
            fingerprint=fingerprint(data),
        )
    except Exception as error:  # the data may be the user's own code, and may have gone since
        return Quality(note=f"The {part} data could not be scored. {reason(error)}")


def data_quality(
    model: Model, data: Any, scores: dict[str, Any] | None, resources: dict[str, Any]
) -> Quality:
    dataset = model.schema.source(data).dataset
    scores = scores or model.evaluate(dataset, **resources)
    return _quality(model, dataset, scores, resources, counted(len(dataset), "sample"))


def _quality(
    model: Model, data: Dataset, scores: Any, resources: Any, where: str, folds: Folds | None = None
) -> Quality:
    if "rmse" in scores:
        quality = _of_values(model, scores, _pairs(model, data, resources, folds), len(data))
    else:
        quality = _of_guesses(model.schema, scores)
    title, figure = next(iter(quality.figures.items()))
    return replace(quality, headline=f"{title} {figure} on {where}")


def fingerprint(data: Dataset) -> str:
    """Enough of it to tell two sets of samples apart."""
    try:
        return data.fingerprint()[:12]
    except Exception:  # as in `run_quality`
        return "unknown"


def _of_guesses(schema: Schema, scores: dict[str, Any]) -> Quality:
    names, matrix = output_names(schema), scores.get("confusion")
    by_pixel, missed = len(schema.target_shape) > 1, never_predicted(scores)
    noun = "label" if schema.classes is None else "class"
    figures = {"Mean IoU": f"{scores['mean_iou']:.3f}"} if by_pixel else {}
    figures["Pixel accuracy" if by_pixel else "Accuracy"] = f"{scores['accuracy']:.1%}"

    if schema.of_tokens:
        return Quality(figures=figures)
    weak = (scores["iou"] < WEAK_IOU) & ~np.isnan(scores["recall"])
    warnings = [missed_text(schema, missed)] if missed else []
    if seldom := [shortened(names[at], 30) for at in np.flatnonzero(weak) if at not in missed]:
        warnings.append(f"Seldom right, with an IoU under {WEAK_IOU}: {some(seldom, MOST_NAMES)}.")

    order, selection = list(range(len(names))), ""
    if len(names) > CLASSES_IN_ORDER:
        worst_first = np.lexsort((~np.isnan(scores["precision"]), scores["iou"]))  # NaN goes last
        order = worst_first[:MOST_CLASSES].tolist()
        selection = f"The worst of {counted(len(names), noun)} first."
    classes = [
        ClassScore(
            name=names[at],
            weak=bool(weak[at]),
            count=None if matrix is None else int(matrix[at].sum()),
            **{key: _finite(scores[key][at]) for key in ("recall", "precision", "iou")},
        )
        for at in order
    ]
    return Quality(
        figures=figures,
        warning=" ".join(warnings),
        unit="pixels" if by_pixel else "samples",
        noun=noun,
        selection=selection,
        classes=classes,
        confusion=None if matrix is None else _confusion(names, matrix),
    )


def _confusion(names: list[str], matrix: Array) -> Confusion:
    """Of many classes, those in the commonest mistakes; the rest share one row and one column."""
    if len(names) <= CLASSES_IN_ORDER:
        return Confusion(names=names, counts=matrix.tolist())
    true, guess = np.nonzero(matrix)
    mistakes = np.where(true == guess, 0, matrix[true, guess])
    pairs = np.column_stack([true, guess])[np.argsort(-mistakes, kind="stable")]
    involved, first_seen = np.unique(pairs.ravel(), return_index=True)
    kept = np.sort(involved[np.argsort(first_seen)][:MOST_CONFUSED])
    place = np.full(len(names), len(kept))
    place[kept] = np.arange(len(kept))
    counts = np.zeros((len(kept) + 1, len(kept) + 1), np.int64)
    np.add.at(counts, (place[true], place[guess]), matrix[true, guess])
    return Confusion(
        names=[*(names[at] for at in kept), f"{len(names) - len(kept):,} others"],
        counts=counts.tolist(),
        note=f"The {len(kept)} classes in the commonest mistakes.",
    )


def _of_values(model: Model, scores: dict[str, Any], pairs: Any, samples: int) -> Quality:
    names, selection = output_names(model.schema), []
    if not model.schema.target_names:
        names = [f"target {name}" for name in names] if len(names) > 1 else ["the target"]
    shown = np.arange(len(names))
    if len(names) > MOST_TARGETS:
        shown = np.argsort(scores["r2_each"], kind="stable")[:MOST_TARGETS]
        selection.append(f"The worst {MOST_TARGETS} of {len(names):,} targets, by R².")
    true, predicted = (_points(values, shown, len(names)) for values in pairs)
    if len(true) != samples:
        selection.append(f"{len(true):,} evenly spaced points are drawn.")
    margins = np.full(len(names), np.nan)
    with suppress(MinnetError):  # too little was held out to vouch for an interval
        margins = half_width(model, INTERVAL)
    finite = np.isfinite(true) & np.isfinite(predicted)
    targets = [
        TargetScore(
            name=names[at],
            margin=_finite(margins[at]),
            true=true[finite[:, column], column].tolist(),
            predicted=predicted[finite[:, column], column].tolist(),
            **{key: _finite(scores[f"{key}_each"][at]) for key in ("rmse", "mae", "r2")},
        )
        for column, at in enumerate(shown)
    ]
    if len(names) == 1:
        figures = {"RMSE": number_text(scores["rmse"]), "R²": f"{scores['r2']:.3f}"}
    else:  # errors in different units have no meaningful mean
        figures = {"Mean R²": f"{scores['r2']:.3f}"}
        if len(names) <= MOST_IN_HEADER:
            errors = zip(names, scores["rmse_each"], strict=True)
            figures |= {f"RMSE of {name}": number_text(error) for name, error in errors}
    return Quality(figures=figures, selection=" ".join(selection), targets=targets)


def _pairs(model: Model, data: Dataset, resources: Any, folds: Folds | None) -> tuple[Any, Any]:
    """The true and the predicted values of some samples."""
    if folds and folds.predictions is not None:
        rows = spaced(len(data), MOST_POINTS)
        return [data.target(row) for row in rows], folds.predictions[rows]
    if len(model.schema.target_shape) > 1:
        small = Thinned(evenly_spaced(data, min(_affordable(data), MASKS)), POINTS_SIDE)
        true = [small.target(row) for row in range(len(small.data))]
        return true, small.predictions(model, model.schema.decode, **resources)
    few = evenly_spaced(data, min(_affordable(data), MOST_POINTS))
    return [few.target(row) for row in range(len(few))], model.predict(few, **resources)


def _points(samples: Any, targets: Array, outputs: int) -> Array:
    """As (points, targets). An image of values gives many points."""
    rows = [np.reshape(sample, (-1, outputs)) for sample in samples] or [np.empty((0, outputs))]
    every = np.concatenate(rows, dtype=np.float64)
    return every[spaced(len(every), MOST_POINTS)][:, targets]


def _importance(model: Model, data: Dataset, resources: dict[str, Any]) -> dict[str, float]:
    if is_table(model.schema) and importance_is_quick(model.schema):
        with suppress(MinnetError):  # as with a single row
            rises = model.importance(data, **resources).items()
            finite = {str(name): rise for name, rise in rises if math.isfinite(rise)}
            return finite if len(rises) > 1 else {}
    return {}


def _affordable(data: Dataset) -> int:
    return max(1, MOST_VALUES // math.prod(data.input_shape))


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
