"""Feedforward nets as scikit-learn estimators. They need the extra `sklearn`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from minnet.api import train
from minnet.backend import Array
from minnet.data import Dataset, as_dataset
from minnet.errors import DataError, UsageError, require
from minnet.model import Model
from minnet.nets import Network, Sequential, feedforward
from minnet.notices import quietly
from minnet.optim import LM, SCG, get_optimizer
from minnet.optim.lm import is_quick
from minnet.training import automatic
from minnet.training.checkpoint import stored_run

require("sklearn", "sklearn", "minnet.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["NetClassifier", "NetRegressor"]

PRIOR = 0.1  # one net's weight decay, times the rows: as a prior, it counts for less as they grow
FEW_CELLS = 2000  # with more, float32 is twice as quick
_INPUTS = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
_RECIPE = ("loss", "schedule", "epochs", "batch_size", "validation", "patience", "monitor", "folds")
_FOR_FITTING = ("shuffle", "dtype", "workers", "checkpoint", "callbacks", "force")
_RESOURCES = (
    "budget",
    "chunk_size",
    "threads",
    "backend",
    "recompute",
    "spill",
    "debug",
    "reference",
)


@dataclass(eq=False, repr=False)
class _Net(BaseEstimator):  # type: ignore[misc]
    """`hidden` and `activation` are `feedforward`'s, and the others options of `train`."""

    hidden: int | Sequence[int] | None = None
    activation: str | None = None
    optimizer: Any = "auto"
    loss: Any = None
    schedule: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    validation: float | None = None
    patience: int | None = None
    monitor: str | None = None
    scale: str | None = "auto"
    shuffle: bool = True
    dtype: str | None = None  # float64, but the folds of a larger table train in float32
    random_state: Any = None
    budget: int | str | None = None
    chunk_size: int | None = None
    threads: int | None = None
    backend: Any = None
    workers: int = 1
    recompute: bool | None = None
    spill: Any = None
    force: Any = None
    checkpoint: Any = None
    callbacks: Any = None
    debug: bool | None = None
    reference: bool | None = None
    folds: int | None = None

    def _fit(self, x: Array, y: Array, task: str, **options: Any) -> None:
        options |= self._given(*_RECIPE, *_RESOURCES, *_FOR_FITTING)
        if not (isinstance(self.optimizer, str) and self.optimizer == "auto"):
            options["optimizer"] = get_optimizer(self.optimizer)
        with quietly():
            data = as_dataset((x, y), task)
            widths, activation = automatic.usual_net(data, options)
            hidden = widths if self.hidden is None else self.hidden
            net = feedforward(hidden, self.activation or activation)
            if automatic.tries_folds(data, options):
                options["net_shape"] = "any" if self.hidden is None else "wider"
                options.setdefault("dtype", "float32" if x.size > FEW_CELLS else "float64")
            elif not automatic.is_left_open(data, options) and "optimizer" not in options:
                options = self._for_one_net(net, data) | options
            options.setdefault("dtype", "float64")
            run = train(net, data, seed=self._seed(), scale=self.scale, progress=False, **options)
        self.model_ = run.model if self.dtype else _in_float64(run.model)
        self.optimizer_ = run.optimizer
        self.history_, self.n_iter_ = run.history, run.epochs
        self.fold_scores_ = run.scores["folds"] if run.folds else None
        self.trials_ = run.folds.trials if run.folds else []
        if hasattr(self, "feature_names_in_"):
            names = tuple(self.feature_names_in_.tolist())
            self.model_.schema = replace(self.model_.schema, input_names=names)

    def _seed(self) -> int:
        """Without a number in `random_state`, a stored run goes on with the seed that it drew."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        drawn = check_random_state(self.random_state).randint(2**31 - 1)
        stored = stored_run(self.checkpoint)
        return int(stored.recipe["seed"] if stored else drawn)

    def _for_one_net(self, net: Sequential, data: Dataset) -> dict[str, Any]:
        """Where `epochs` or `validation` is given, but no optimizer."""
        if automatic.is_large(data):
            return automatic.FOR_LARGE_TABLES
        if self.batch_size or self.schedule:
            return automatic.IN_BATCHES | {"patience": None}
        if data.classes is None and self.loss in (None, "mse"):
            (outputs,) = data.target_shape or ()
            weights = Network(net, data.input_shape, outputs, np.float64).trained
            if is_quick(weights, len(data) * outputs):
                return {"optimizer": LM(bayes=True)}
        return {"optimizer": SCG(weight_decay=PRIOR / len(data), min_gradient=1e-4)}

    def _apply(self, method: str, x: Any, **arguments: Any) -> Any:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, **_INPUTS)
        with quietly():
            return getattr(self.model_, method)(x, **arguments, **self._given(*_RESOURCES))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def _in_float64(model: Model) -> Model:
    """So that a row's prediction hardly depends on the rows beside it."""
    old, schema = model.network, replace(model.schema, dtype=np.dtype(np.float64))
    network = Network(old.net, old.input_shape, old.outputs, schema.dtype)
    copy = Model(network, schema, model.backend, model.loss)
    vector = np.empty(network.size)
    network.load_state_dict(vector, model.state_dict())
    copy.backend.upload(vector, copy.vector)
    copy.held_out_errors = model.held_out_errors
    return copy


class NetRegressor(RegressorMixin, _Net):  # type: ignore[misc]
    """Predicts one or several values. By default, five folds choose the net and weight decay."""

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUTS)
        self._fit(x, np.asarray(y, np.float64), "regression")
        return self

    def predict(self, X: Any) -> Array:
        return self._apply("predict", X)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Low and high bounds, between which the true value lies with a probability of `level`."""
        low, high = self._apply("predict_interval", X, level=level)
        return low, high

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(eq=False, repr=False)
class NetClassifier(ClassifierMixin, _Net):  # type: ignore[misc]
    """Predicts a class for each row. By default, five folds choose the net and weight decay."""

    class_weights: Any = None

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, **_INPUTS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError("y has only one class, and telling classes apart needs two or more")
        weights = self.class_weights
        if isinstance(weights, dict):  # the net knows each class by its position
            positions = {label: at for at, label in enumerate(self.classes_.tolist())}
            if unknown := [label for label in weights if label not in positions]:
                raise UsageError(f"class_weights names {unknown[0]!r}, which is not a class of y")
            weights = [weights.get(label, 1.0) for label in positions]
        self._fit(x, labels, "classification", class_weights=weights)
        classes = self.classes_.tolist()
        if all(isinstance(label, bool | int | float | str) for label in classes):
            self.model_.schema = replace(self.model_.schema, classes=classes)
        return self

    def predict(self, X: Any) -> Array:
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        return self._apply("predict_proba", X)
