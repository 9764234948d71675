"""PyTorch's version of a minnet model."""

import numpy as np
from support import extra

from minnet import Sequential, layers


def torch_twin(model):
    """A `torch.nn.Sequential` with the model's weights, which takes channels first."""
    torch = extra("torch")
    torch.set_num_threads(1)  # on small tensors more threads only wait for each other
    nn = torch.nn

    pools, sizes = [], []  # the open pools of one call, and every image size that it has met

    class Chain(nn.Sequential):
        def forward(self, x):
            for module in self:
                sizes.append(x.shape[2:])
                if isinstance(module, nn.MaxPool2d) and module.return_indices:
                    x, indices = module(x)
                    pools.append((indices, sizes[-1]))
                elif isinstance(module, nn.MaxUnpool2d):
                    indices, size = pools.pop()
                    x = module(x, indices, output_size=size)
                elif isinstance(module, nn.Upsample):
                    earlier = [s for s in sizes if tuple(-(-n // 2) for n in s) == x.shape[2:]]
                    height, width = earlier[-1] if earlier else (None, None)
                    x = module(x)[:, :, :height, :width]
                else:
                    x = module(x.flatten(1) if isinstance(module, nn.Linear) else x)
            return x

    class Twin(Chain):
        def forward(self, x):
            del pools[:], sizes[:]
            return super().forward(x)

    class Branches(nn.Module):
        def __init__(self, body, shortcut=None):
            super().__init__()
            self.body, self.shortcut = body, shortcut

        def forward(self, x):
            y = self.body(x)
            return torch.cat([x, y], 1) if self.shortcut is None else y + self.shortcut(x)

    def chain(items, prefix, kind=Chain):
        return kind(*(nested(item, f"{prefix}{number}") for number, item in enumerate(items)))

    def nested(item, position):
        match item:
            case Sequential():
                return chain(item, f"{position}.")
            case layers.Residual(body, shortcut):
                shortcut = chain(shortcut, f"{position}.shortcut.")
                return Branches(chain(body, f"{position}.body."), shortcut)
            case layers.Skip(body):
                return Branches(chain(body, f"{position}.body."))
        return module(model.network.site_at(position))

    def module(site):
        layer, shape, width = site.layer, site.input_shape, site.output_shape[-1]
        match layer:
            case layers.Dense():
                return nn.Linear(int(np.prod(shape)), width, type(layer) is not layers.Projection)
            case layers.Conv2d(_, size, stride, bias, padding, apart):
                padding = (apart * (size - 1) + 1) // 2 if padding is None else padding
                return nn.Conv2d(shape[-1], width, size, stride, padding, apart, bias=bias)
            case layers.ConvTranspose2d(_, size, stride, bias, padding, extra):
                return nn.ConvTranspose2d(shape[-1], width, size, stride, padding, extra, bias=bias)
            case layers.BatchNorm():
                kind = nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d
                return kind(width, layer.eps, affine=type(layer) is not layers.Standardise)
            case layers.GroupNorm(groups, eps, affine):
                return nn.GroupNorm(groups, width, eps, affine)
            case layers.LeakyReLU(slope):
                return nn.LeakyReLU(slope)
            case layers.Softmax(log):
                return (nn.LogSoftmax if log else nn.Softmax)(1)
            case layers.AvgPool(size, stride, padding, ceil_mode):
                return nn.AvgPool2d(size, stride, padding, ceil_mode)
            case layers.MaxPool(size, stride, int(padding), ceil_mode):
                return nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode)
            case layers.GlobalMaxPool():
                return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
            case layers.Pad(rows, columns, channels):
                return nn.ZeroPad3d((*columns, *rows, *channels))
            case layers.Resize(size, mode, corners):
                sizes = (size, None) if isinstance(size, tuple) else (None, size)
                return nn.Sequential(nn.Upsample(*sizes, mode, corners or None))
            case layers.MaxPool(3):
                return nn.MaxPool2d(3, 2, 1)
            case layers.Upsample(mode, corners):
                return nn.Upsample(None, 2, mode, corners or None)
            case layers.MaxPool():
                return nn.MaxPool2d(2, ceil_mode=True, return_indices=True)
            case layers.MaxUnpool():
                return nn.MaxUnpool2d(2)
            case layers.GlobalAvgPool():
                return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return getattr(nn, type(layer).__name__)()

    with torch.device("meta"):  # no time goes on weights that are about to be replaced
        twin = chain(model.net, "", Twin)
    weights = {key: torch.from_numpy(array) for key, array in model.state_dict().items()}
    twin.load_state_dict(weights, assign=True)
    return twin


def channels_first(array):
    tensor = extra("torch").from_numpy(np.ascontiguousarray(array))
    return tensor.permute(0, 3, 1, 2).contiguous() if array.ndim == 4 else tensor


def torch_loss(twin, x, y, class_weights=None, loss=None):
    torch = extra("torch")
    functions, output = torch.nn.functional, twin(channels_first(x))
    if y.dtype.kind == "f":
        terms = {
            "mse": functions.mse_loss,
            "mae": functions.l1_loss,
            "huber": functions.huber_loss,
            "binary": functions.binary_cross_entropy_with_logits,
        }
        return sum(terms[name](output, channels_first(y)) for name in (loss or "mse").split("+"))
    weight = None if class_weights is None else torch.tensor(class_weights, dtype=output.dtype)
    labels = torch.from_numpy(y).long()
    if loss is None:
        return functions.cross_entropy(output, labels, weight, ignore_index=-1)

    scores, labels = output.movedim(1, -1)[labels >= 0], labels[labels >= 0]
    chances, truth = scores.softmax(1), functions.one_hot(labels, scores.shape[1])
    each = functions.cross_entropy(scores, labels, weight, reduction="none")
    count = len(labels) if weight is None else weight[labels].sum()
    overlap = 2 * (chances * truth).sum(0) / (chances + truth).sum(0)
    terms = {
        "cross_entropy": each.sum() / count,
        "focal": (each * (1 - (chances * truth).sum(1)) ** 2).sum() / count,
        "dice": (1 - overlap)[truth.sum(0) > 0].sum() / len(overlap),
    }
    return sum(terms[name.strip()] for name in loss.split("+"))


def torch_gradients(model, x, y, class_weights=None, loss=None):
    twin = torch_twin(model)
    loss = torch_loss(twin, x, y, class_weights, loss)
    loss.backward()
    return loss.item(), {key: p.grad.numpy() for key, p in twin.named_parameters()}


def root_mean_square(array):
    return float(np.linalg.norm(np.ravel(array))) / np.size(array) ** 0.5


def assert_close(got, wanted, rtol):
    """Two dicts of arrays, each within `rtol` of its own size, or of a tenth of the largest's."""
    assert set(got) == set(wanted)
    sizes = {key: root_mean_square(array) for key, array in wanted.items()}
    for key, array in wanted.items():
        assert got[key].shape == array.shape
        error, size = root_mean_square(got[key] - array), max(sizes[key], max(sizes.values()) / 10)
        assert error <= rtol * size, f"{key} is off by {error:.1e}, and its size is {size:.1e}"


def assert_same_bits(one, other):
    one, other = (m if isinstance(m, dict) else m.state_dict() for m in (one, other))
    assert one.keys() == other.keys()
    for key in one:
        assert one[key].tobytes() == other[key].tobytes(), key
