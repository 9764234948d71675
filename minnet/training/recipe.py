"""Brings a net, data and a recipe together, and checks that they suit each other."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from minnet.advice import advice, phrase
from minnet.data import Augment, Dataset, Schema, as_dataset, fit_schema, split
from minnet.data.fitting import float_dtype
from minnet.data.images.options import OWN
from minnet.errors import DataError, UsageError
from minnet.layers import BatchNorm, Conv2d, Dropout, MaxPool, ReLU, Sigmoid, Tanh
from minnet.model import Model
from minnet.model.criteria import (
    check_monitor,
    check_targets,
    choose_loss,
    read_for,
    suit_schema,
)
from minnet.model.shapes import network_for
from minnet.nets import Sequential
from minnet.nets.loss import Loss
from minnet.notices import counted, warn
from minnet.optim import SCG, Adam, Optimizer, get_optimizer
from minnet.options import Recipe, Resources, flag, whole_number
from minnet.training.request import Training


def request_training(
    net: Sequential,
    start: Model | None,
    data: Any,
    options: Mapping[str, Any],
    resources: Resources,
) -> Training:
    """Fill in the recipe, split and scale the data, and size the net for it.

    `options` holds what the user gave of the recipe. `start` is the model to train on, if any.
    """
    check_net(net)
    if start:
        _check_kept(start.schema, options)
        loss = choose_loss(options.get("loss"), start.schema.task, start.loss)
        dataset = suit_schema(start.schema, loss).source(data).dataset
    else:
        dataset = read_for(options.get("loss"), options.get("task"), partial(as_dataset, data))
        loss = choose_loss(options.get("loss"), dataset.task)
    recipe = _recipe(net, dataset, loss, options, start.schema if start else None)

    held_out, test = recipe.validation, _fraction_or_data("test", options.get("test"))
    if isinstance(test, float):
        dataset, test = split_off_test(dataset, test, recipe.seed)
        recipe = replace(recipe, test=float(options["test"]))
    if isinstance(held_out, Real):
        dataset, held_out = split(dataset, float(held_out), recipe.seed)
    if start:
        schema = _at_own_size_if_read_so(start.schema, dataset)
    else:
        schema = fit_schema(dataset, scale=recipe.scale, dtype=recipe.dtype)
    schema = suit_schema(schema, loss)
    train = schema.source(dataset, augment=recipe.augment, seed=recipe.seed)
    validation = None if held_out is None else schema.source(held_out)
    network = network_for(net, schema, train, like=start.network if start else None)
    network = network.freezing(recipe.freeze)
    weights = schema.class_weights(recipe.class_weights, dataset)
    _check_last_layer(net, schema, loss)
    test = None if test is None else schema.source(test)
    check_targets(loss, weights, train, validation, test)
    request = Training(
        "training", network, train, resources, recipe, schema, validation, weights, start, test
    )
    check_monitor(recipe.monitor, request.score_names)
    return request


def split_off_test(data: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """As `split`, whose own refusal would advise on validation."""
    try:
        return split(data, fraction, seed)
    except DataError:
        raise DataError(
            f"The data has {counted(len(data), 'sample')}, too few to set any aside. Leave "
            + advice("test")
            + " out."
        ) from None


def check_net(net: object) -> Sequential:
    if not isinstance(net, Sequential):
        raise UsageError(
            "the first argument must be a net, such as minnet.feedforward(10) or "
            f"minnet.Sequential(...), not a {type(net).__name__}"
        )
    return net


def _at_own_size_if_read_so(schema: Schema, data: Dataset) -> Schema:
    """A model that trains on with images at their own size then predicts at that size."""
    if data.details().get("size") != OWN:
        return schema
    return replace(schema, details=schema.details | {"size": OWN})


def _check_last_layer(net: Sequential, schema: Schema, loss: Loss) -> None:
    standardised = schema.scale != "minmax" and schema.targets.shift.any()
    *_, last = net.every_layer()
    if loss.yes_no and isinstance(last, ReLU | Sigmoid):
        raise UsageError(
            advice("loss", loss.name)
            + f" applies its own sigmoid, and an output below 0 means no. The last {last!r} gives "
            "none, so leave it out."
        )
    if standardised and isinstance(last, ReLU | Sigmoid | Tanh):
        warn(
            f"the targets are scaled to mean 0 and deviation 1, so the last {last!r} cannot "
            "reach them all. Leave it out, or pass " + advice("scale", "minmax") + "."
        )


def _recipe(
    net: Sequential, data: Dataset, loss: Loss, options: Mapping[str, Any], kept: Schema | None
) -> Recipe:
    def given(name: str, default: Any) -> Any:
        return default if options.get(name) is None else options[name]

    augment = Augment.parse(options.get("augment"))
    objection = _objection_to_whole_set(net, options, augment)
    plain = not any(isinstance(layer, Conv2d | MaxPool | BatchNorm) for layer in net.every_layer())
    optimizer: Optimizer = get_optimizer(
        given("optimizer", SCG() if plain and not objection else Adam())
    )
    if optimizer.whole_set and objection:
        raise UsageError(
            f"{type(optimizer).__name__} "
            + objection
            + ". Leave that out, or use "
            + advice("optimizer", "adam")
            + "."
        )

    validation = _fraction_or_data("validation", options.get("validation"))
    patience = options.get("patience", None if validation is None else optimizer.default_patience)
    batch_size = whole_number("batch_size", given("batch_size", 4 if data.masks else 32))
    return Recipe(
        loss=loss,
        optimizer=optimizer,
        schedule=_schedule(options.get("schedule")),
        epochs=whole_number("epochs", given("epochs", optimizer.default_epochs), least=0),
        batch_size=None if optimizer.whole_set else batch_size,
        validation=validation,
        patience=None if patience is None else whole_number("patience", patience),
        monitor=options.get("monitor"),
        scale=kept.scale if kept else options.get("scale", "auto"),
        class_weights=options.get("class_weights"),
        augment=augment,
        freeze=options.get("freeze"),
        task=data.task,
        seed=whole_number("seed", given("seed", 0), least=0),
        shuffle=flag("shuffle", given("shuffle", True)) and not optimizer.whole_set,
        dtype=kept.dtype.name if kept else float_dtype(options.get("dtype")).name,
    )


def _schedule(given: Any) -> str | None:
    if given is None or (isinstance(given, str) and given == "cosine"):
        return given
    raise UsageError(
        f"there is no schedule {given!r}. There is "
        + advice("schedule", "cosine")
        + phrase(", and an optimizer's lr may be a function of the epoch", "")
    )


def _fraction_or_data(name: str, given: Any) -> Any:
    """None, a fraction, or data."""
    if not isinstance(given, Real):
        return given
    if not 0 <= float(given) < 1:
        raise UsageError(f"{name} must be a fraction below 1, such as 0.2, or data: {given!r}")
    return float(given) or None


def _objection_to_whole_set(
    net: Sequential, options: Mapping[str, Any], augment: Augment | None
) -> str | None:
    same = "compares two evaluations of one loss, and {} would change it between them"
    if options.get("schedule") is not None:
        return "has no learning rate for " + advice("schedule") + " to lower"
    if options.get("batch_size") is not None:
        return (
            "takes every step from the whole training set, so it has no "
            + phrase("batch_size", "--batch-size")
            + " ("
            + advice("budget")
            + " and "
            + advice("chunk_size")
            + " limit its memory)"
        )
    if any(isinstance(layer, Dropout) for layer in net.every_layer()):
        return same.format("dropout")
    return same.format("augment") if augment else None


def _check_kept(schema: Schema, options: Mapping[str, Any]) -> None:
    """A model trains on in its own terms."""
    asked = {name: options[name] for name in ("task", "dtype") if options.get(name) is not None}
    if "dtype" in asked:
        asked["dtype"] = float_dtype(asked["dtype"]).name
    if options.get("scale", "auto") != "auto":
        asked["scale"] = options["scale"]
    own = {"task": schema.task, "dtype": schema.dtype.name, "scale": schema.scale}
    for name, value in asked.items():
        if value != own[name]:
            raise UsageError(
                "this model was built with "
                + advice(name, own[name])
                + ", and keeps it. For "
                + advice(name, value)
                + ", "
                + phrase(
                    f"make another: minnet.build(model.net, data, weights=model, {name}={value!r})",
                    "give it as --weights, and its net as --net",
                )
            )
