"""`train`, `plan`, `build`, `gradients` and `load`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array, Backend, default_backend, get_backend
from minnet.data import fit_schema
from minnet.engine import Batch
from minnet.errors import DataError, UsageError
from minnet.exchange.modules import Imported, is_module
from minnet.exchange.weights import set_weights
from minnet.layers import Layer
from minnet.losses import Loss
from minnet.model.container import reading
from minnet.model.criteria import check_targets, choose_loss, suit_schema
from minnet.model.files import as_path
from minnet.model.model import Model, read_model
from minnet.model.model_file import file_at
from minnet.model.shapes import network_for
from minnet.nets import Sequential
from minnet.options import (
    RECIPE,
    RESOURCES,
    checked,
    data_as_one,
    one_pass_resources,
    whole_number,
)
from minnet.planning import Plan
from minnet.planning.fitting import make_plan
from minnet.planning.request import Gradient
from minnet.runtime.session import open_session
from minnet.training.folds import FoldTraining
from minnet.training.keeper import check_folder
from minnet.training.loop import training_steps
from minnet.training.peers import Peers
from minnet.training.recipe import check_net, data_and_loss, hold_out, request_training
from minnet.training.request import Training
from minnet.training.run import Run
from minnet.training.search import Search
from minnet.training.steps import Updates, to_the_end
from minnet.workers import (
    job_to_join,
    plan_joined,
    plan_worker,
    train_joined,
    train_locally,
)

Net = Sequential | Any  # the other is a torch.nn.Module


@data_as_one
def train(net_or_model: Net | Model, data: Any, **options: Any) -> Run:
    """Train a net, or a copy of a model or of a `torch.nn.Module`, within a memory budget.

    The options are those of `minnet.options.Recipe`, which decide the result, and of `Resources`,
    which decide the time. With validation data, the model has the best epoch's weights.

    A table, given no optimizer, epochs or validation, gets its weight decay from five folds.

    `workers=4` starts four processes, each with this `budget`. Under mpiexec or srun the call joins
    the ranks of the job instead, unless it says `workers=1`.
    """
    if job := job_to_join(options.get("workers")):
        return to_the_end(_joined(net_or_model, data, options, job, watched=False))
    request = _request(net_or_model, data, options)
    if request.recipe.folds:
        return Search(make_plan(request, to_run=True)).run()
    return to_the_end(_training(request, watched=False))


@data_as_one
def steps(net_or_model: Net | Model, data: Any, **options: Any) -> Updates:
    """`train` as a generator, which yields an `Update` after each step.

    Leaving the loop frees the arena, and saves the `checkpoint` if there is one. The model then
    has its newest weights; if the loop runs to its end, it has those that `train` returns.
    """
    if job := job_to_join(options.get("workers")):
        return _joined(net_or_model, data, options, job, watched=True)
    return _training(_request(net_or_model, data, options, one_net=True), watched=True)


def _request(
    subject: Sequential | Model, data: Any, options: dict[str, Any], one_net: bool = False
) -> Training:
    if options.get("folds") and (one_net or options.get("workers") not in (None, 1)):
        raise UsageError(
            advice("folds")
            + " trains several nets in turn, in one process, so it goes with neither steps nor "
            + advice("workers")
            + ". Leave one of them out."
        )
    if is_module(subject):
        imported, subject = _imported(subject, data, checked(options, RECIPE | RESOURCES))
        if "freeze" not in options and (frozen := imported.frozen()):
            options = options | {"freeze": frozen}
    request = request_training(subject, data, options | {"folds": 0} if one_net else options)
    return FoldTraining.of(request) if request.recipe.folds else request


def _imported(module: Any, data: Any, given: dict[str, Any]) -> tuple[Imported, Model]:
    """`given` holds checked options."""
    dataset, loss = data_and_loss(data, given, begun={})
    scale, augment, shape = given.get("scale", "auto"), given.get("augment"), dataset.input_shape
    imported = Imported(module, tuple(augment.shape(shape)) if augment and augment.crop else shape)
    if not given.keys() & {"task", "loss"} and (task := imported.other_task(dataset)):
        with suppress(DataError):  # then the shapes do not fit, as the model will say
            dataset, loss = data_and_loss(data, {"task": task}, begun={})
    if scale not in ("auto", None):  # which is fitted on the training part alone
        dataset = hold_out(dataset, given)[0]
    return imported, imported.model(dataset, loss, scale, given.get("dtype"), augment)


def _joined(
    subject: Sequential | Model, data: Any, options: dict[str, Any], job: Any, watched: bool
) -> Updates:
    return train_joined(lambda: _request(subject, data, options, one_net=True), job, watched)


def _training(request: Training, watched: bool) -> Updates:
    if request.resources.workers > 1:
        return train_locally(plan_worker(request, request.resources.workers), watched)
    return training_steps(make_plan(request, to_run=True), Peers(), watched)


@data_as_one
def plan(net_or_model: Net | Model, data: Any, **options: Any) -> Plan:
    """The plan that `train` would follow with these arguments. It allocates no tensor."""
    job = job_to_join(options.get("workers"))
    request = _request(net_or_model, data, options, one_net=bool(job))
    if job:
        result = plan_joined(request, job)
    elif request.resources.workers > 1:
        result = plan_worker(request, request.resources.workers)
    else:
        result = make_plan(request, to_run=False)
    check_folder(result)
    return result


def build(
    net: Net,
    data: Any,
    seed: int = 0,
    weights: Mapping[str, Any] | Model | str | os.PathLike[str] | None = None,
    *,
    loss: Any = None,
    task: str | None = None,
    scale: str | None = "auto",
    dtype: Any = None,
    backend: str | Backend | None = None,
) -> Model:
    """A model sized and scaled for the data, untrained.

    `weights` is a state dict or a safetensors file, named as `state_dict()` or as torchvision's
    vgg16_bn or resnet18; or a model on Hugging Face, as in "hf:timm/resnet18.a1_in1k". A last layer
    of another size is drawn anew. A minnet model, or its file, also brings its scaling unless
    `scale` is given.

    A `torch.nn.Module` brings its own layers and weights, and is not changed. Its inputs are
    unscaled unless `scale` names a method, but 8-bit images are divided by 255. `dtype` is by
    default float32, or float64 for a module that has it.
    """
    given = checked({"loss": loss, "task": task}, RECIPE)
    if is_module(net):
        if weights is not None:
            raise UsageError("a module brings its own weights. Give it these by load_state_dict")
        model = _imported(net, data, given | {"scale": scale, "dtype": dtype})[1]
    else:
        dataset, loss = data_and_loss(data, given, begun={})
        schema = suit_schema(fit_schema(dataset, scale=scale, dtype=dtype), loss)
        network = network_for(check_net(net), schema, schema.source(dataset), like=None)
        model = Model(network, schema, get_backend(), loss)
        network.initialise(model.backend, model.vector, whole_number("seed", seed, least=0))
    if weights is not None:
        set_weights(model, weights)
        model.schema = suit_schema(model.schema, loss)  # the weights may have brought a scaling
    xp = get_backend(backend) if backend else default_backend()
    return model if xp is model.backend else model.on(xp)


@data_as_one
def gradients(
    model: Model,
    data: Any,
    *,
    loss: Any = None,
    class_weights: Any = None,
    seed: int = 0,
    freeze: Any = None,
    **resources: Any,
) -> tuple[float, dict[str, Array]]:
    """The loss over all of `data` as one batch, in training mode, and its gradients.

    They are keyed like `state_dict()`, less the layers in `freeze`. `loss` is by default the
    model's own, and `seed` decides dropout. The model is left as it was.
    """
    if not isinstance(model, Model):
        raise UsageError("gradients needs a model: make one with minnet.build(net, data)")
    options = one_pass_resources(resources, model.backend)
    loss = choose_loss(loss, model.schema.task, model.loss)
    schema = suit_schema(model.schema, loss)
    source, xp = schema.source(data), options.backend
    network = network_for(model.net, schema, source, like=model.network).freezing(freeze)
    weights = schema.class_weights(class_weights, source.dataset)
    check_targets(loss, weights, source)
    request = Gradient("training", network, source, options, loss, weights)
    layout = make_plan(request, to_run=True).layout
    batch = Batch(len(source), len(source), seed=whole_number("seed", seed, least=0))
    if xp is not model.backend or network.frozen_layers != model.network.frozen_layers:
        model = model.arranged(network, xp)
    with open_session(layout, model.slab) as session:
        with session.feed(source, range(len(source))) as feed:
            session.run("training", batch, feed=feed)
        totals = session.totals()
        if not totals.weight:
            raise DataError("no sample here has a label with any weight, so there is no loss")
        sums = session.arrays["gradients"]
        result = network.state_dict(xp.on_host(sums), trained_only=True)
    for gradient in result.values():
        np.divide(gradient, totals.weight, out=gradient)
    return totals.mean_loss, result


def load(
    path: str | os.PathLike[str],
    layers: Sequence[type[Layer | Loss]] = (),
    *,
    backend: str | Backend | None = None,
) -> Model:
    """Open a model file, a checkpoint, or a folder that holds either.

    `layers` lists the classes of your own layers and loss. Nothing in the file is unpickled or
    executed.
    """
    xp = get_backend(backend) if backend else default_backend()
    with reading(file_at(as_path(path, "the model to load"))) as file:
        model = read_model(file, layers)
    return model if xp is model.backend else model.on(xp)
