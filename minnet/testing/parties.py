"""The parties to a comparison: minnet on a backend, its plain layers, PyTorch and ONNX Runtime."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from minnet.api import gradients
from minnet.backend import Array, Backend, get_backend, present_backends
from minnet.errors import require
from minnet.exchange import onnx_layers, to_torch
from minnet.exchange.modules import Imported
from minnet.exchange.onnx_file import FLOAT, graph_model
from minnet.exchange.tracing import pytorch
from minnet.model import Model
from minnet.nets.sites import Site

PEERS = {"torch": ("torch",), "onnx": ("onnx", "onnxruntime")}  # and the packages that they need
TORCH_LOSSES = {
    "cross_entropy": "cross_entropy",
    "mse": "mse_loss",
    "mae": "l1_loss",
    "huber": "huber_loss",
    "binary": "binary_cross_entropy_with_logits",
}


def present_parties() -> list[str]:
    installed = [name for name, packages in PEERS.items() if all(map(find_spec, packages))]
    return [*present_backends(), "reference", *installed]


@dataclass
class Results:
    """What one party computed, and what it could not."""

    name: str
    outputs: dict[int, Array] = field(default_factory=dict)  # by the layer's index
    loss: float | None = None
    gradients: dict[str, Array] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


@dataclass
class Trial:
    """A model and its data, to be run by each party. `options` are minnet's resource options."""

    model: Model
    data: Any
    seed: int
    options: dict[str, Any]

    def run(self, party: str | Backend) -> Results:
        if party == "reference":
            return self._on_backend(party, get_backend("numpy"), self.options | {"reference": True})
        if party not in PEERS:
            return self._on_backend(get_backend(party).name, get_backend(party), self.options)
        results = Results(str(party))
        if self.model.network.sites[0].layer.takes_tokens:
            results.left_out.append("a net of tokens")
            return results
        inputs = {"x": self._scaled[0]}

        def stand_in(site: Site) -> str:
            """The peer goes on from minnet's output of a layer that it cannot run."""
            results.left_out.append(f"layer {site.position} ({type(site.layer).__name__})")
            inputs[f"layer_{site.index}"] = self._output(self.model, site, self.options)
            return f"layer_{site.index}"

        outputs = (self._in_torch if party == "torch" else self._in_onnx)(results, inputs, stand_in)
        results.outputs = {i: y for i, y in enumerate(outputs) if f"layer_{i}" not in inputs}
        return results

    def run_module(self, module: Any) -> Results:
        """The output of the module that the model came from, unless the loss took over its end."""
        network, results = self.model.network, Results("the module")
        if Imported(module, network.input_shape).network.net == network.net:
            x = _tensor(self._scaled[0])
            y = _array(copy.deepcopy(module).to("cpu", x.dtype).eval()(x))
            results.outputs[len(network.sites) - 1] = y.reshape(-1, *network.output_shape)
        return results

    def _on_backend(self, name: str, xp: Backend, options: dict[str, Any]) -> Results:
        model = self.model.on(xp)
        outputs = {site.index: self._output(model, site, options) for site in model.network.sites}
        return Results(name, outputs, *gradients(model, self.data, seed=self.seed, **options))

    def _output(self, model: Model, site: Site, options: dict[str, Any]) -> Array:
        x = self.data[0] if isinstance(self.data, tuple) else self.data
        return model.forward(x, site.position, **options)

    @cached_property
    def _scaled(self) -> tuple[Array, Array]:
        """The inputs and targets, as the net and the loss see them."""
        source = self.model.schema.source(self.data)
        x = np.empty((len(source), *source.x_shape), source.x_dtype)
        y = np.empty((len(source), *(source.y_shape or ())), source.y_dtype)
        source.read(np.arange(len(source)), x, y)
        source.close()
        return x.astype(self.model.schema.dtype) * source.x_scale, y

    def _in_torch(
        self, results: Results, inputs: dict[str, Array], stand_in: Callable[[Site], str]
    ) -> list[Array]:
        writer, terms = to_torch.Writer(self.model, stand_in), self.model.loss.terms
        module, tensors = writer.module(every_layer=True), list(map(_tensor, inputs.values()))
        outputs = list(map(_array, module(*tensors)))
        if results.left_out:
            results.left_out.append("the loss and gradients")
        elif any(layer.is_random for layer in self.model.net.every_layer()):
            results.left_out.append("the loss and gradients, as it draws other random numbers")
        elif any(term.written_by_user or term.name not in TORCH_LOSSES for term in terms):
            results.left_out.append(f"the loss and gradients, as it has no {self.model.loss.name}")
        else:
            functions = [getattr(writer.torch.nn.functional, TORCH_LOSSES[t.name]) for t in terms]
            targets = _tensor(self._scaled[1])
            if self.model.classes is not None:
                functions, targets = [partial(functions[0], ignore_index=-1)], targets.long()
            with writer.torch.enable_grad():
                y = module.train()(*tensors)[-1]
                loss: Any = sum(function(y, targets) for function in functions)
                loss.backward()
            results.loss = loss.item()
            results.gradients = {key: p.grad.numpy() for key, p in module.named_parameters()}
        return outputs

    def _in_onnx(
        self, results: Results, inputs: dict[str, Array], stand_in: Callable[[Site], str]
    ) -> list[Array]:
        onnx, runtime = (require(name, "onnxruntime", "this comparison") for name in PEERS["onnx"])
        writer, network = onnx_layers.Writer(onnx), self.model.network
        translation = onnx_layers.Layers(writer, network, self.model.host_vector(), stand_in)
        translation.through("x")
        names = [writer.op("Identity", translation.output_of(site)) for site in network.sites]
        info = onnx.helper.make_tensor_value_info
        model = graph_model(
            writer, *([info(n, FLOAT, None) for n in end] for end in (inputs, names))
        )
        for name, array in writer.constants.items():
            single = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
            model.graph.initializer.append(onnx.numpy_helper.from_array(single, name))
        session = runtime.InferenceSession(model.SerializeToString())
        return list(session.run(names, {n: x.astype(np.float32) for n, x in inputs.items()}))


def _tensor(array: Array) -> Any:
    return pytorch().from_numpy(np.moveaxis(array, -1, 1).copy() if array.ndim == 4 else array)


def _array(tensor: Any) -> Array:
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).detach().numpy()
