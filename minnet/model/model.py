"""A net with weights, and the knowledge of its data that makes it usable."""

import io
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, get_backend
from minnet.data import Schema, Source
from minnet.data.scaling import Scaling
from minnet.data.screening import far_rows, warn_of_far_rows
from minnet.data.text import Vocabulary
from minnet.engine import Band
from minnet.errors import DataError, UsageError
from minnet.layers import Layer
from minnet.losses import Loss, usual_loss
from minnet.losses.totals import Totals
from minnet.memory import align, trip
from minnet.model.container import Container
from minnet.model.criteria import check_targets
from minnet.model.description import Description
from minnet.model.explaining import gives_intervals, half_width, importance
from minnet.model.generating import Generation
from minnet.model.metrics import scores_for
from minnet.model.model_file import model_bytes, read_description, read_weights, save_model
from minnet.model.results import Collector, blanking, check_finite, is_last, scoring, whole_samples
from minnet.model.shapes import network_for
from minnet.nets import Network, Position, Sequential, heads
from minnet.optim.settings import number
from minnet.options import data_as_one, one_pass_resources, whole_number
from minnet.planning import Plan
from minnet.planning.fitting import make_plan
from minnet.planning.request import Inference, Request
from minnet.runtime.progress import progress_bar
from minnet.runtime.remembered import LastRun

Head = Callable[..., Any]  # one of nets/heads.py, which makes what is handed out
_PIECE = 2**16  # weights moved at a time between backends


class Model(Description):
    """`train`, `build` and `load` make one. Between calls it holds its weights, and no arena.

    After a prediction that works in 64 KiB or less, it keeps those bytes for the next.
    Methods that compute take the resource options of `train`, such as `budget` and `threads`.
    """

    def __init__(
        self, network: Network, schema: Schema, backend: Backend, loss: Loss | None = None
    ) -> None:
        super().__init__(network, schema, loss or usual_loss(schema.task))
        trip("allocation")
        nbytes = align(network.size * network.dtype.itemsize, backend.alignment)
        self.backend, self.slab = backend, backend.allocate(nbytes)
        self.vector = self.slab.view(0, (network.size,), network.dtype)
        self._last_row, self._last_run = LastRow(), LastRun()

    @property
    def net(self) -> Sequential:
        """Its layers, without their weights."""
        return self.network.net

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of `predict_proba`'s last axis; None for regression."""
        return None if self.schema.classes is None else list(self.schema.classes)

    @property
    def scaling(self) -> dict[str, Array]:
        """The net sees (x - input_shift) * input_scale, where a gap in x is `input_fill`.

        A regression's result is output / target_scale + target_shift.
        """
        return self.schema.scaling()

    def predict(self, x: Any, *, out: Array = None, **resources: Any) -> Array:
        """Labels, masks or values, shaped like the training targets and in the same terms.

        Given `out`, an array or a memory map, it fills and returns that. Images of mixed sizes
        give a list of masks.
        """
        return self._collect(x, resources, self._head(), self.schema.decode, out)

    def predict_proba(self, x: Any, *, out: Array = None, **resources: Any) -> Array:
        """Each class's probability, or each yes/no label's, along the last axis."""
        return self._collect(x, resources, self._head(probabilities=True), out=out)

    def predict_interval(self, x: Any, level: float = 0.9, **resources: Any) -> tuple[Array, Array]:
        """(low, high), each shaped like `predict`'s result: bounds that hold with that probability.

        That is on average over new samples like those that training held out, in folds or as
        validation or test data. Each target has one width, whatever the sample.
        """
        margin, values = half_width(self, level), self.predict(x, **resources)
        return values - margin, values + margin

    def predict_chunks(
        self,
        x: Any,
        receive: Callable[[int, Array], None],
        *,
        probabilities: bool = False,
        **resources: Any,
    ) -> None:
        """For results too large to hold: calls `receive(start, out)` for each chunk, in order.

        `out` is valid during the call. It holds probabilities, or what `schema.decode` turns
        into the user's terms: class indices, or scaled values.
        """
        if not _is_empty(x):
            self._run(
                self._prediction(x, resources, self._head(probabilities)), whole_samples(receive)
            )

    def predict_rows(
        self,
        x: Any,
        receive: Callable[[int, int, Array], None],
        *,
        probabilities: bool = False,
        **resources: Any,
    ) -> None:
        """For masks too large to hold: calls `receive(sample, top, rows)` for each band, in order.

        `rows` are the mask's from row `top` on, and otherwise as in `predict_chunks`. An image that
        is not taken in bands comes in one call.
        """
        if len(self.network.output_shape) != 3:
            raise UsageError("this model's results are not images; use predict_chunks")

        def each(start: int, chunk: Array, band: Band | None) -> None:
            for sample, rows in enumerate(chunk, start):
                receive(sample, band.top if band else 0, rows)

        if not _is_empty(x):
            self._run(self._prediction(x, resources, self._head(probabilities)), each)

    def out_of_range(self, x: Any) -> Array:
        """For each row of a table, whether it lies where the model can only guess.

        That is, a value is beyond its column's range in training by over twice that range's width.
        """
        data = self.schema.source(x, targets=False).dataset
        marked = np.zeros(len(data), bool)
        for rows, _ in far_rows(self.schema, data):
            marked[rows] = True
        return marked

    def forward(self, x: Any, layer: Position | None = None, **resources: Any) -> Array:
        """The raw output of the net, or of the layer at a position such as 3 or "3.body.0"."""
        if not isinstance(layer, str | None):
            layer = whole_number("layer", layer, least=-len(self.net))
        layers = None if layer is None else self.network.site_at(layer).index + 1
        return self._collect(x, resources, heads.raw, layers=layers)

    def generate(
        self, prompt: Any, count: int, temperature: float = 1.0, seed: int = 0, **resources: Any
    ) -> Any:
        """The `count` tokens that follow a prompt, or text for text. Greedy at temperature 0.

        Each is drawn given all before it, or as many as the model's length. Up to that length a
        key-value cache makes each token cheap; past it, each costs a pass over the whole window.
        """
        request = self._generation(prompt, count, resources)
        temperature, seed = number("temperature", temperature), whole_number("seed", seed, least=0)
        tokens = request.run(self._where(request).slab, temperature, seed)
        vocabulary = Vocabulary.of(self.schema.details) if isinstance(prompt, str) else None
        return vocabulary.continuation(request.prompt, tokens) if vocabulary else tokens

    @data_as_one
    def evaluate(self, data: Any, **resources: Any) -> dict[str, Any]:
        """The loss, as in `run.history["val_loss"]`, and the scores that suit the task."""
        scores = scores_for(self.schema, self.loss)
        totals = self._tally(data, [scores], resources)
        if not totals.weight:
            raise DataError("no sample here has a label that the model knows")
        return {"loss": totals.mean_loss, **scores.result()}

    @data_as_one
    def importance(self, data: Any, **resources: Any) -> dict[str | int, float]:
        """By a table's column, largest first: how much shuffling it raises the RMSE or log loss.

        A category's indicators move together. Unnamed columns go by position. It takes a pass over
        up to 2,000 rows for each column, and says most on rows that training did not see.
        """
        twin = self.on(self.backend)  # which is given rows that are scaled already
        unscaled = Scaling.uniform(self.schema.input_shape[-1])
        twin.schema = replace(self.schema, inputs=unscaled, details={}, input_names=None, seen=None)
        predict = twin.forward if gives_intervals(self) else twin.predict_proba
        return importance(self, data, partial(predict, **resources))

    def plan(
        self, x: Any, *, evaluate: bool = False, generate: int | None = None, **resources: Any
    ) -> Plan:
        """The plan that `predict(x)`, `evaluate(x)` or `generate(x, generate)` would follow."""
        if generate is not None:
            return make_plan(self._generation(x, generate, resources), to_run=False)
        if evaluate:
            return make_plan(self._evaluation(x, resources), to_run=False)
        return make_plan(self._prediction(x, resources, self._head()), to_run=False)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights, named and laid out as in `torch.nn.Sequential`."""
        return self.network.state_dict(self.host_vector())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a safetensors file for `minnet.load`, and return its path. It may name a folder."""
        return save_model(path, self, self.host_vector())

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write an ONNX file that takes raw inputs, as `predict` does, and return its path."""
        from minnet.exchange.onnx_file import export_model

        return export_model(path, self, self.host_vector())

    def to_torch(self, module: Any = None) -> Any:
        """Put the weights back into the PyTorch module that they came from, and return that.

        With no module it returns a new one, in eval mode, with the keys of `state_dict()`. That
        computes `forward` from inputs that are scaled (see `scaling`) and have channels first.
        """
        from minnet.exchange import modules, to_torch

        if module is None:
            return to_torch.Writer(self).module()
        modules.put_back(self, module)
        return module

    def host_vector(self) -> Array:
        """The flat weights as a NumPy array: themselves on the CPU, otherwise a copy."""
        return self.backend.on_host(self.vector)

    def on(self, backend: str | Backend) -> "Model":
        """A copy of the model, on that backend."""
        copy = self.arranged(self.network, get_backend(backend))
        copy.held_out_errors = self.held_out_errors
        return copy

    def arranged(self, network: Network, xp: Backend) -> "Model":
        """A copy whose weights lie in the order of a network with other layers frozen."""
        copy = Model(self.network.freezing(network.frozen_layers), self.schema, xp, self.loss)
        for old, new in zip(self.network.slots, copy.network.slots, strict=True):
            source, target = old.of(self.vector).reshape(-1), new.of(copy.vector).reshape(-1)
            for start in range(0, old.size, _PIECE):
                piece = slice(start, start + _PIECE)
                xp.upload(self.backend.to_host(source[piece]), target[piece])
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's file, so it opens wherever that would."""
        return _unpickle, model_bytes(self, self.host_vector())

    def __repr__(self) -> str:
        shapes = f"{self.network.input_shape} -> {self.network.output_shape}"
        layers, weights = len(self.network.sites), self.network.weight_count
        return f"<Model: {layers} layers, {weights:,} weights, {shapes}>"

    def _head(self, probabilities: bool = False) -> Head:
        if not probabilities:
            return heads.for_prediction(self.schema.classes is not None, self.loss.yes_no)
        if self.schema.classes is None and not self.loss.yes_no:
            raise UsageError("a regression model has no probabilities; use predict")
        return heads.sigmoid if self.loss.yes_no else heads.probabilities

    def _prediction(
        self, x: Any, options: dict[str, Any], head: Head, layers: int | None = None
    ) -> Inference:
        resources = one_pass_resources(options, self.backend)
        source = self._last_row.source(self.schema, x)
        warn_of_far_rows(self.schema, source.dataset)
        network = network_for(self.net, self.schema, source, like=self.network)
        return Inference("prediction", network, source, resources, head, self.loss, layers)

    def _evaluation(self, data: Any, options: dict[str, Any]) -> Inference:
        resources, source = one_pass_resources(options, self.backend), self.schema.source(data)
        network = network_for(self.net, self.schema, source, like=self.network)
        return Inference("evaluation", network, source, resources, self._head(), self.loss)

    def _generation(self, prompt: Any, count: int, options: dict[str, Any]) -> Generation:
        count, resources = (
            whole_number("count", count, 0),
            one_pass_resources(options, self.backend),
        )
        return Generation.of(self.network, self.schema, prompt, count, resources)

    def _tally(self, data: Any, gatherers: Sequence[Any], options: dict[str, Any]) -> Totals:
        """Sum the loss, and `add` each chunk's outputs and targets to each of the gatherers."""
        request = self._evaluation(data, options)
        check_targets(self.loss, None, request.source)
        return self._run(request, scoring(self.schema, request.source, gatherers))

    def _collect(
        self,
        x: Any,
        options: dict[str, Any],
        head: Head,
        convert: Callable[[Array], Array] = np.asarray,
        out: Array = None,
        layers: int | None = None,
    ) -> Array:
        if _is_empty(x):  # there is nothing to plan for, but the result has a shape
            one_pass_resources(options, self.backend)
            network, sample = self.network, tuple(getattr(x, "shape", ())[1:])
            if len(network.input_shape) == 3 and len(sample) >= 2 and all(sample):
                image = (*sample[:2], network.input_shape[-1])
                network = Network(self.net, image, self.schema.outputs, network.dtype)
            none = np.empty((0, *network.sites[:layers][-1].output_shape), network.dtype)
            none = convert(none.argmax(axis=-1) if head is heads.best_class else none)
            return none if out is None else Collector(0, False, out).results
        request = self._prediction(x, options, head, layers)
        images = len(request.network.sites[:layers][-1].output_shape) == 3
        collector = Collector(len(request.source), request.source.own_sizes and images, out)
        self._run(request, lambda start, chunk, band: collector.add(start, convert(chunk), band))
        return collector.results

    def _where(self, request: Request) -> "Model":
        """This model, or a copy on the backend that the request names."""
        backend = request.resources.backend
        return self if backend is self.backend else self.on(backend)

    def _run(self, request: Inference, receive: Callable[..., None]) -> Totals:
        source, model = request.source, self._where(request)
        if request.purpose == "prediction" and request.head is not heads.raw:
            receive = blanking(self.schema, source, receive)
        with progress_bar(len(source), "sample", request.resources.progress or False) as bar:

            def hand_on(start: int, out: Array, band: Band | None, **targets: Array) -> None:
                if not targets:  # in scores, a sample that overflows counts as wrong
                    check_finite(start, out)
                receive(start, out, band, **targets)
                bar.update(len(out) * is_last(band))

            return model._last_run.run(request, model.slab, hand_on)


class LastRow(threading.local):
    """For predicting one row after another, where opening each as data would take most of the time.

    Its source reads a copy of the row, and so serves for the next of the same type and shape.
    """

    _row: Any = None
    _schema: Schema | None = None
    _source: Source

    def source(self, schema: Schema, x: Any) -> Source:
        plain = type(x) is np.ndarray and x.dtype.kind == "f" and schema.markers is None
        is_row = plain and x.shape == (1, *schema.input_shape) and x.ndim == 2
        if not (is_row and np.isfinite(x).all()):
            return schema.source(x, targets=False)
        if self._schema is not schema or self._row.dtype != x.dtype:
            self._row = x.copy()
            self._source, self._schema = schema.source(self._row, targets=False), schema
        self._row[...] = x
        return self._source


def _is_empty(x: Any) -> bool:
    return not x if isinstance(x, list | tuple) else tuple(getattr(x, "shape", ())[:1]) == (0,)


def read_model(file: Container, layers: Any, aside: Sequence[Layer] = ()) -> Model:
    """The model in an open file, on the CPU. `layers` are the user's own classes."""
    description = read_description(file, layers, aside)
    model = Model(description.network, description.schema, get_backend(), description.loss)
    model.held_out_errors = description.held_out_errors
    read_weights(file, model.network, model.vector)
    return model


def _unpickle(contents: bytes, aside: list[Layer]) -> Model:
    """Stored pickles name this function, so it must stay here under this name."""
    return read_model(Container(Path("the pickled model"), io.BytesIO(contents)), (), aside)
