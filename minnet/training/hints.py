"""What a finished run has to say about its recipe: overfitting, divergence, a better optimizer."""

from dataclasses import replace
from math import prod

from minnet.advice import advice, joined, phrase
from minnet.notices import counted
from minnet.optim import LM
from minnet.optim.lm import is_quick
from minnet.planning import Plan
from minnet.training.request import Training, training_of

VALUES_PER_WEIGHT = 5  # with fewer targets than this to fit, a net can learn their noise
LONG_RUN = 100  # epochs: a shorter run has seldom got as far as the noise


def hints(plan: Plan, history: dict[str, list[float]]) -> list[str]:
    request = training_of(plan)
    if request.recipe.folds:
        return []
    found = [_overfitting(request, history), _bayes(request, plan.budget)]
    return [hint for hint in found if hint]


def cure_for_divergence(request: Training) -> str:
    """What follows "Try". SCG and LM reject a bad step, so only their data can be the cause."""
    cures = [] if request.recipe.optimizer.whole_set else ["a lower " + phrase("lr", "--lr")]
    if request.recipe.scale is None and not request.start:  # a model keeps its scaling
        cures.append(advice("scale", "standard"))
    return joined(", or ", cures or ["smaller values in the data"])


def _overfitting(request: Training, history: dict[str, list[float]]) -> str | None:
    optimizer = request.recipe.optimizer
    restrained = optimizer.regularised or vars(optimizer).get("weight_decay") or request.validation
    long = len(history["loss"]) >= (1 if optimizer.whole_set else LONG_RUN)
    weights = request.network.trained
    if restrained or not long or _values(request) >= VALUES_PER_WEIGHT * weights:
        return None
    cures = [advice("validation", 0.15), "a smaller net"]
    return (
        f"This model is likely to overfit: it has {counted(weights, 'weight')} for "
        f"{counted(len(request.source), 'sample')}, and no validation data stopped it. "
        "If the data is noisy, try " + joined(" or ", cures) + "."
    )


def _bayes(request: Training, budget: int) -> str | None:
    """Offered only where it would run as the recipe stands, quickly and within the budget."""
    optimizer = request.recipe.optimizer
    if optimizer.regularised or not optimizer.whole_set or request.objection_to_lm:
        return None
    if not is_quick(request.network.trained, _values(request)):
        return None
    other = replace(request, recipe=replace(request.recipe, optimizer=LM(bayes=True)))
    if not other.layouts.within(budget):
        return None
    return (
        "For a regression this small, "
        + advice("optimizer", "bayes")
        + " is usually more accurate, and needs no validation data."
    )


def _values(request: Training) -> int:
    """How many targets the training data has, over all its samples."""
    return len(request.source) * prod(request.source.y_shape or ())
