"""Tells the user when accuracy flatters a model: a class is rare, or is never predicted."""

import numpy as np

from minnet.advice import advice, joined
from minnet.backend import Array
from minnet.data.dataset import count_classes
from minnet.notices import announce, listing, plural
from minnet.training.request import Training

LOPSIDED = 20  # the commonest class occurs this many times as often as the rarest


def tell_of_rare_class(request: Training, counts: Array | None) -> None:
    """Nothing is said if the recipe already allows for a rare one."""
    cures, classes, data = _cures(request), request.schema.classes, request.source.dataset
    if classes is None or len(cures) < 2 or "focal" in request.recipe.loss.name:
        return
    if counts is not None and request.schema.masks:
        true = counts[0]
    elif (labels := data.labels()) is not None and data.classes:
        true, classes = count_classes(labels, data.classes), data.classes
    else:
        return  # counting would read every sample again
    rarest = int(np.where(true > 0, true, np.inf).argmin())
    if true.any() and true.max() >= LOPSIDED * true[rarest]:
        unit = "pixels" if request.schema.masks else "samples"
        announce(
            f"The classes are badly out of balance: {listing([classes[rarest]])} has "
            f"{100 * true[rarest] / true.sum():.2g}% of the {unit}, so a model that never predicts "
            "it can still have a high accuracy. Try " + joined(" or ", cures) + "."
        )


def tell_of_missed_classes(request: Training, counts: Array) -> None:
    """`counts` are those of the model that the run returns: see losses/totals.py."""
    true, guessed, _ = counts
    schema = request.schema
    noun = "label" if schema.classes is None else "class"
    names = schema.classes or schema.target_names or range(len(true))
    missed = [name for at, name in enumerate(names) if true[at] and not guessed[at]]
    if missed:
        data = "validation" if request.validation else "training"
        announce(
            f"The {plural(len(missed), noun)} {listing(missed)} "
            f"{'is' if len(missed) == 1 else 'are'} in the {data} data but never predicted. "
            + cure_for_missed_classes(request)
        )


def cure_for_missed_classes(request: Training) -> str:
    labels = request.schema.classes is None
    cures = ["a threshold below 0.5 on the probabilities"] if labels else _cures(request)
    return "Try " + joined(", or ", [*cures, "more epochs"]) + "."


def _cures(request: Training) -> list[str]:
    """Those that the recipe does not use yet."""
    cures: list[str] = []
    loss = request.recipe.loss.name
    if request.class_weights is None and loss != "dice":  # which takes no weights
        cures.append(advice("class_weights", "balanced"))
    if "dice" not in loss or loss == "dice":
        cures.append(advice("loss", "cross_entropy+dice"))
    return cures
