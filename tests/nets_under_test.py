"""Layers set up with random weights, inputs and targets, so that each one's test is a line."""

from dataclasses import dataclass

import numpy as np
from oracle import assert_close, channels_first, torch_gradients, torch_twin

import minnet
from minnet import layers as kinds
from minnet.backend import get_backend
from minnet.layers import (
    GELU,
    Attention,
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    MaxPool,
    MaxUnpool,
    ReLU,
    Residual,
    Sigmoid,
    Skip,
    Tanh,
    Unembedding,
    Upsample,
)
from minnet.nets import Network

IMAGE = (22, 14, 8)
# For each built-in layer, some short nets for such images that end with it.
EXAMPLES = {
    Dense: [[Dense(5)]],
    kinds.Projection: [[kinds.Projection(5)]],
    Conv2d: [
        *([Conv2d(8)], [Conv2d(3, 1, bias=False)], [Conv2d(4, 4, 2)], [Conv2d(9, 7)]),
        *([Conv2d(8, padding=0)], [Conv2d(8, dilation=2)]),
    ],
    kinds.ConvTranspose2d: [[kinds.ConvTranspose2d(3)], [kinds.ConvTranspose2d(3, 4, padding=1)]],
    kinds.Standardise: [[kinds.Standardise()]],
    kinds.GroupNorm: [[kinds.GroupNorm(2)]],
    kinds.LeakyReLU: [[kinds.LeakyReLU(0.2)]],
    kinds.SiLU: [[kinds.SiLU()]],
    kinds.Softmax: [[kinds.Softmax()], [kinds.Softmax(log=True)]],
    kinds.ChannelDropout: [[kinds.ChannelDropout(0.3)]],
    kinds.AvgPool: [[kinds.AvgPool()], [kinds.AvgPool(3, 2, 1)], [kinds.AvgPool(3, 2, 0, True)]],
    kinds.GlobalMaxPool: [[kinds.GlobalMaxPool()]],
    kinds.Resize: [
        [kinds.Resize((9, 17))],
        [kinds.Resize(3, "nearest")],
        [kinds.Resize((5, 4), "area")],
    ],
    kinds.Pad: [[kinds.Pad((0, 1), (2, -3))], [kinds.Pad((-2, 1), channels=(1, 2))]],
    BatchNorm: [[BatchNorm()]],
    ReLU: [[ReLU()], [Tanh(), ReLU()]],
    LayerNorm: [[LayerNorm()]],
    GELU: [[GELU()], [GELU(approximate=True)]],
    Tanh: [[Tanh()]],
    Sigmoid: [[Sigmoid()]],
    Dropout: [[Dropout(0.3)]],
    Flatten: [[Flatten()]],
    GlobalAvgPool: [[GlobalAvgPool()]],
    MaxPool: [[MaxPool()], [MaxPool(3)], [MaxPool(), MaxPool(2, 2, 0)], [MaxPool(3, 1, 0)]],
    MaxUnpool: [[MaxPool(), MaxPool(), MaxUnpool()]],
    Upsample: [
        [MaxPool(), MaxPool(), Upsample()],
        [Skip(MaxPool(), Upsample())],
        [Skip(MaxPool(), Upsample("bilinear"))],
    ],
    Residual: [[Residual(Tanh())]],
    Skip: [[Skip(Conv2d(3, 1))]],
}
# The same for tokens. `random_case` then takes the images' height as the length.
TOKEN_EXAMPLES = {
    Embedding: [[Embedding(6), Dense()]],
    Attention: [[Embedding(6), Attention(2), Dense()]],
    Unembedding: [[Embedding(6), Unembedding()]],
}


@dataclass
class Case:
    """The targets are random, so the gradient that reaches the last layer is too."""

    model: minnet.Model
    x: np.ndarray
    y: np.ndarray

    def gradients(self, **resources):
        return minnet.gradients(self.model, (self.x, self.y), **resources)

    def with_weights(self, weights):
        return build(self.model.net, self.x, self.y, weights)


def build(net, x, y, weights=None):
    task = "regression" if y.dtype.kind == "f" else "classification"
    return minnet.build(net, (x, y), weights=weights, task=task, scale=None, dtype=x.dtype)


def random_case(layers, shape, dtype="float64", samples=3, first=False):
    """Unless the layers are to come `first`, one goes before them whose gradient needs their dx."""
    if getattr(layers[0], "takes_tokens", False):
        tokens = np.random.default_rng(0).integers(0, 600, samples * shape[0] + 1)
        data = minnet.sequences(tokens, shape[0])
        return Case(minnet.build(minnet.Sequential(*layers), data, dtype=dtype), data.x, data.y)
    before = [] if first else [Conv2d(shape[-1], 1) if len(shape) == 3 else Dense(shape[-1])]
    net, random = minnet.Sequential(*before, *layers), np.random.default_rng(0)
    x = random.normal(size=(samples, *shape)).astype(dtype)
    y = random.normal(size=(samples, *Network(net, shape, 1, dtype).output_shape)).astype(dtype)
    return Case(build(net, x, y, unsettled(build(net, x, y).state_dict())), x, y)


def unsettled(weights):
    """With no vector left all zeros or all ones, where it could hide a fault."""
    random = np.random.default_rng(1)
    return {
        key: array + random.uniform(-0.4, 0.4, array.shape) if array.ndim == 1 else array
        for key, array in weights.items()
    }


def resized(backend, **sizes):
    """A backend with other `block_bytes` or `grain_bytes`, so that small inputs are cut up."""
    original = get_backend(backend)
    twin = object.__new__(type(original))
    vars(twin).update(vars(original) | sizes)
    return twin


def check_differences(case, **resources):
    """Each parameter's gradient, along a random direction, against a central difference."""
    _, gradients = case.gradients(**resources)
    weights, random, step = case.model.state_dict(), np.random.default_rng(2), 1e-6
    largest = max(np.linalg.norm(gradient) for gradient in gradients.values())
    for key, gradient in gradients.items():
        direction = random.normal(size=gradient.shape)
        above, below = (
            Case(case.with_weights(weights | {key: moved}), case.x, case.y).gradients(**resources)
            for moved in (weights[key] + step * direction, weights[key] - step * direction)
        )
        slope = (above[0] - below[0]) / (2 * step)
        assert abs(slope - np.vdot(gradient, direction)) < 1e-7 * largest, key


def check_pytorch(case, rtol, class_weights=None, **resources):
    """The loss, the gradients, and the output in prediction mode."""
    loss, gradients = case.gradients(class_weights=class_weights, **resources)
    wanted_loss, wanted = torch_gradients(case.model, case.x, case.y, class_weights)
    assert abs(loss - wanted_loss) < rtol * wanted_loss
    assert_close(gradients, wanted, rtol)
    output = torch_twin(case.model).eval()(channels_first(case.x)).detach().numpy()
    got = case.model.forward(case.x, **resources)
    assert_close({"y": got.transpose(0, 3, 1, 2) if got.ndim == 4 else got}, {"y": output}, rtol)


def check_plain(case, rtol=1e-10, **resources):
    """The tuned kernels against those of `reference=True` on NumPy, training and predicting."""
    loss, gradients = case.gradients(**resources)
    wanted_loss, wanted = case.gradients(reference=True, backend="numpy")
    assert abs(loss - wanted_loss) < rtol * wanted_loss
    assert_close(gradients, wanted, rtol)
    output = case.model.forward(case.x, reference=True, backend="numpy")
    assert_close({"y": case.model.forward(case.x, **resources)}, {"y": output}, rtol)
