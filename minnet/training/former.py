"""Opens the runs that minnet 0.1 pickled, which name modules that have since moved."""

import sys
from types import SimpleNamespace

from minnet import options
from minnet.data import windows
from minnet.losses import usual_loss
from minnet.nets import Network
from minnet.planning import plans
from minnet.training import request as training

MODULES = ("options", "plans", "problem", "training_request")  # that this one stands in for

Resources = options.Resources
Recipe = Problem = Training = SimpleNamespace  # they only carry their fields here


def _planned_again(old: SimpleNamespace, budget: int) -> plans.Plan:
    problem, schema = old.problem, old.problem.schema
    fields = vars(problem.recipe) | {
        "monitor": "val_loss" if problem.recipe.patience else "last",
        "split": "rows",
    }
    request = training.Training(
        old.purpose,
        Network(old.network.net, old.network.input_shape, schema.outputs, schema.dtype),
        problem.train,
        Resources(**vars(old.resources)),
        options.Recipe(loss=usual_loss(schema.task), **fields),
        schema,
        problem.validation,
        problem.class_weights,
        problem.start,
    )
    return plans.Plan(request, request.layouts.nearest(budget), budget)


def stand_in() -> None:
    """Let pickle find what it asks for under the old modules' names."""
    for name in MODULES:
        sys.modules[f"minnet.training.{name}"] = sys.modules[__name__]
    sys.modules["minnet.data.images.decode"] = windows  # for its Size
