"""From a net, its data and the user's options to a request that can be planned.

This is where the recipe's defaults are chosen, and the data is split and scaled.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from minnet import older
from minnet.advice import advice, phrase
from minnet.data import Dataset, Schema, as_dataset, fit_schema, split
from minnet.data.images.options import OWN
from minnet.data.screening import having_seen
from minnet.errors import DataError, UsageError
from minnet.layers import Layer
from minnet.losses import Loss
from minnet.model import Model
from minnet.model.criteria import check_monitor, check_targets, choose_loss, read_for, suit_schema
from minnet.model.shapes import network_for
from minnet.nets import Sequential
from minnet.notices import counted, warn
from minnet.optim import SCG, Adam, Optimizer
from minnet.options import RECIPE, RESOURCES, SEPARATE, Recipe, Resources, checked
from minnet.training.automatic import table_defaults, token_defaults
from minnet.training.checkpoint import stored_run
from minnet.training.request import Training

Options = dict[str, Any]


def request_training(subject: Sequential | Model, data: Any, options: Options) -> Training:
    """`subject` is a net, or a model to train on. `options` are the keywords of `train`."""
    options = checked(options, RECIPE | RESOURCES)
    given = {name: options.pop(name) for name in RECIPE if name in options}
    start = subject if isinstance(subject, Model) else None
    net = subject.net if isinstance(subject, Model) else check_net(subject)
    resources = Resources.of(options, start.backend if start else None)
    chosen = tuple(name for name in RECIPE if name not in given)

    # A stored run keeps the defaults that it began with, whatever today's are.
    stored = stored_run(resources.checkpoint)
    begun = stored.defaults if stored else {}
    if start:
        _check_kept(start.schema, given)
        given |= {"scale": start.schema.scale, "dtype": start.schema.dtype.name}
        loss = choose_loss(given.get("loss"), start.schema.task, start.loss)
        dataset = suit_schema(start.schema, loss).source(data).dataset
    else:
        if stored:
            data = older.as_begun(data, stored.schema)
            for name in given.keys() & {"validation", "test"}:
                given[name] = older.as_begun(given[name], stored.schema)
        dataset, loss = data_and_loss(data, given, begun)
    if not stored and dataset.of_tokens:
        begun = token_defaults(net, given, is_trained=bool(start))
    elif not stored and (given.get("folds") or not (start or "freeze" in given)):
        named = given | {"workers": resources.workers}
        begun = table_defaults(dataset, named, _optimizer(net, given, {}))
    recipe = _resolved(net, dataset, given | {"loss": loss, "task": dataset.task}, begun)

    dataset, validation, test = hold_out(dataset, vars(recipe))
    if start:
        schema = _at_own_size_if_read_so(having_seen(start.schema, dataset), dataset)
    else:
        schema = fit_schema(dataset, scale=recipe.scale, dtype=recipe.dtype)
    schema = suit_schema(schema, loss)
    source = schema.source(dataset, augment=recipe.augment, seed=recipe.seed)
    validation, test = (
        None if part is None else schema.source(part) for part in (validation, test)
    )
    network = network_for(net, schema, source, like=start.network if start else None)
    network = network.freezing(recipe.freeze)
    weights = schema.class_weights(recipe.class_weights, dataset)
    _check_last_layer(net, schema, loss)
    check_targets(loss, weights, source, validation, test)
    recipe = replace(
        recipe,
        validation=_share(recipe.validation),
        test=_share(recipe.test),
        freeze=list(network.frozen_layers) or None,
        class_weights=None if weights is None else weights.tolist(),
    )
    request = Training(
        "training", network, source, resources, recipe, schema, validation, weights, start, test
    )
    check_monitor(recipe.monitor, request.score_names)
    return replace(request, chosen=chosen)


def check_net(net: object) -> Sequential:
    if not isinstance(net, Sequential):
        raise UsageError(
            "the first argument must be a net, such as minnet.feedforward(10) or "
            f"minnet.Sequential(...), or a torch.nn.Module, not a {type(net).__name__}"
        )
    return net


def hold_out(data: Dataset, options: Mapping[str, Any]) -> tuple[Dataset, Any, Any]:
    """The training, validation and test data. Only the options that are fractions split it."""
    part = partial(split, seed=options.get("seed", 0), split=options.get("split"))
    validation, test = options.get("validation"), options.get("test")
    if isinstance(test, float):
        try:
            data, test = part(data, test)
        except DataError:  # which would advise on validation
            few = f"The data has {counted(len(data), 'sample')}, too few to set any aside. Leave "
            raise DataError(few + advice("test") + " out.") from None
    if isinstance(validation, float):
        data, validation = part(data, validation)
    return data, validation, test


def _share(held_out: Any) -> float | str | None:
    return held_out if isinstance(held_out, float | None) else SEPARATE


def data_and_loss(data: Any, given: Options, begun: Options) -> tuple[Dataset, Loss]:
    """The data for its task, and the loss that goes with that."""
    if "task" in begun and not given.keys() & {"task", "loss"}:
        with suppress(DataError):  # then it is other data, as the checkpoint will say
            dataset = as_dataset(data, begun["task"])
            return dataset, choose_loss(begun.get("loss"), dataset.task)
    dataset = read_for(given.get("loss"), given.get("task"), partial(as_dataset, data))
    usual = "binary" if dataset.details().get("yes_no") else None
    return dataset, choose_loss(given.get("loss") or usual, dataset.task)


def _resolved(net: Sequential, data: Dataset, given: Options, begun: Options) -> Recipe:
    """Each option as it was given, or as a stored run began with it, or else by default."""
    recipe = begun | given
    optimizer = recipe["optimizer"] = _optimizer(net, given, begun)
    if not recipe.get("folds"):
        recipe |= {"folds": None, "net_shape": None}
    validated = recipe.get("validation") is not None
    if optimizer.whole_set:
        recipe |= {"batch_size": None, "shuffle": False}
    else:
        recipe["batch_size"] = recipe.get("batch_size") or (4 if data.masks else 32)
    recipe.setdefault("epochs", optimizer.default_epochs)
    recipe.setdefault("patience", optimizer.default_patience if validated else None)
    if not validated and "monitor" not in given:
        recipe.pop("monitor", None)  # a stored run's may name a score that this one lacks
    unvalidated = "loss" if recipe["patience"] else "last"
    recipe.setdefault("monitor", "val_loss" if validated else unvalidated)
    if "split" not in recipe:
        recipe["split"] = "random" if data.time_order() is None else "latest"
    return Recipe(**recipe)


def _optimizer(net: Sequential, given: Options, begun: Options) -> Optimizer:
    """SCG for dense nets where nothing stands in its way, and otherwise Adam."""
    objection = _objection_to_whole_set(net, given)
    plain = not any(layer.wants_batches for layer in net.every_layer())
    usual = SCG() if plain and not objection else Adam()
    optimizer: Optimizer = (begun | given).get("optimizer", usual)
    if not (optimizer.whole_set and objection):
        return optimizer
    if "optimizer" not in given:
        return usual
    cure = ". Leave that out, or use " + advice("optimizer", "adam") + "."
    raise UsageError(f"{type(optimizer).__name__} " + objection + cure)


def _objection_to_whole_set(net: Sequential, given: Options) -> str | None:
    same = "compares two evaluations of one loss, and {} would change it between them"
    if "schedule" in given:
        return "has no learning rate for " + advice("schedule") + " to lower"
    if "clip" in given:
        return "finds the length of its steps by itself, so it takes no " + advice("clip")
    if "batch_size" in given:
        return (
            "takes every step from the whole training set, so it has no "
            + phrase("batch_size", "--batch-size")
            + " ("
            + advice("budget")
            + " and "
            + advice("chunk_size")
            + " limit its memory)"
        )
    if any(layer.is_random for layer in net.every_layer()):
        return same.format("dropout")
    return same.format("augment") if given.get("augment") else None


def _at_own_size_if_read_so(schema: Schema, data: Dataset) -> Schema:
    """A model that trains on with images at their own size then predicts at that size."""
    if data.details().get("size") != OWN:
        return schema
    return replace(schema, details=schema.details | {"size": OWN})


def _check_last_layer(net: Sequential, schema: Schema, loss: Loss) -> None:
    standardised = schema.scale != "minmax" and schema.targets.shift.any()
    *_, last = net.every_layer()
    if loss.yes_no and last.output_range[0] >= 0:
        raise UsageError(
            advice("loss", loss.name)
            + f" applies its own sigmoid, and an output below 0 means no. The last {last!r} gives "
            "none, so leave it out."
        )
    if standardised and last.output_range != Layer.output_range:
        warn(
            f"the targets are scaled to mean 0 and deviation 1, so the last {last!r} cannot "
            "reach them all. Leave it out, or pass " + advice("scale", "minmax") + "."
        )


def _check_kept(schema: Schema, given: Options) -> None:
    """A model trains on in its own terms."""
    for name, own in {
        "task": schema.task,
        "dtype": schema.dtype.name,
        "scale": schema.scale,
    }.items():
        if (value := given.get(name, own)) not in (own, "auto"):
            raise UsageError(
                "this model was built with "
                + advice(name, own)
                + ", and keeps it. For "
                + advice(name, value)
                + ", "
                + phrase(
                    f"make another: minnet.build(model.net, data, weights=model, {name}={value!r})",
                    "give it as --weights, and its net as --net",
                )
            )
