"""The table from layers to PyTorch's modules and functions."""

from collections.abc import Callable
from math import prod
from typing import Any

from minnet import layers
from minnet.backend import Shape
from minnet.errors import UsageError
from minnet.exchange.tracing import pytorch
from minnet.model import Model
from minnet.nets.pytorch_order import flattened_images
from minnet.nets.sites import INPUT, Site

Value = Any  # a torch.fx.Proxy, which records what is done to it


class Writer:
    """Builds a `torch.fx.GraphModule` with the keys of `state_dict()`. Its images are (N, C, H, W).

    `stand_in` gives the name of a further input, to replace a layer that PyTorch cannot run.
    """

    def __init__(self, model: Model, stand_in: Callable[[Site], str] | None = None) -> None:
        self.torch, self.model, sites = pytorch(), model, model.network.sites
        self.graph, self.parts = self.torch.fx.Graph(), dict[str, Any]()
        self.tracer = self.torch.fx.proxy.GraphAppendingTracer(self.graph)
        self.values = {INPUT: self._input("x")}
        self.indices: dict[Site, Value] = {}
        self.flattened = dict(zip(sites, flattened_images(sites), strict=True))
        for site in sites:
            with self.torch.device("meta"):  # so that no weights are drawn
                y = self._layer(site, *(self.values[index] for index in site.inputs))
            if y is None and stand_in is None:
                raise UsageError(f"layer {site.position}, {site.layer!r}, has no form in PyTorch")
            self.values[site.index] = self._input(stand_in(site)) if stand_in and y is None else y

    def module(self, every_layer: bool = False) -> Any:
        """In eval mode. It returns the net's output, or a list of each layer's."""
        outputs = [self.values[site.index].node for site in self.model.network.sites]
        self.graph.output(outputs if every_layer else outputs[-1])
        module = self.torch.fx.GraphModule(self.parts, self.graph, "Net")
        module.graph.eliminate_dead_code()
        module.recompile()
        state = self.model.state_dict().items()
        weights = {
            k: self.torch.from_numpy(a) for k, a in state if k.rpartition(".")[0] in self.parts
        }
        module.load_state_dict(weights, assign=True)
        return module.eval()

    def _input(self, name: str) -> Value:
        return self.tracer.proxy(self.graph.placeholder(name))

    def _layer(self, site: Site, x: Value, *other: Value) -> Value:
        nn, layer, shape = self.torch.nn, site.layer, site.input_shape
        is_image, width, image = len(shape) == 3, site.output_shape[-1], self.flattened[site]

        def apply(module: Any, *inputs: Value) -> Value:
            self.parts[str(site.position)] = module
            return self.tracer.create_proxy("call_module", str(site.position), inputs or (x,), {})

        def normalise(module: Any) -> Value:
            return _transposed(apply(module, x), image[2]) if image else apply(module)

        if image and isinstance(layer, layers.Dense | layers.BatchNorm | layers.LayerNorm):
            x = self._in_pytorch_order(self.model.network.sites[site.inputs[0]], image)
        match None if layer.written_by_user or len(shape) == 2 else layer:
            case layers.Dense():
                linear = nn.Linear(prod(shape), width, "bias" in site.slots)
                return apply(linear, x.flatten(1) if is_image else x)
            case layers.Conv2d(_, size, stride, bias, windows=windows):
                spacing = stride, windows.padding, windows.dilation
                return apply(nn.Conv2d(shape[2], width, size, *spacing, bias=bias))
            case layers.ConvTranspose2d(_, size, stride, bias, padding, extra):
                return apply(
                    nn.ConvTranspose2d(shape[2], width, size, stride, padding, extra, 1, bias)
                )
            case layers.BatchNorm(eps, momentum):
                kind = nn.BatchNorm2d if is_image else nn.BatchNorm1d
                own = {} if momentum is None else {"momentum": momentum}
                return normalise(kind(width, eps, affine="bias" in site.slots, **own))
            case layers.LayerNorm(eps) if is_image:
                return apply(nn.LayerNorm(width, eps), x.movedim(1, -1)).movedim(-1, 1)
            case layers.LayerNorm(eps):
                return normalise(nn.LayerNorm(width, eps))
            case layers.GroupNorm(groups, eps, affine):
                return apply(nn.GroupNorm(groups, width, eps, affine))
            case layers.ReLU() | layers.Tanh() | layers.Sigmoid() | layers.SiLU():
                return apply(getattr(nn, layer.built_in_base.__name__)())
            case layers.LeakyReLU(slope):
                return apply(nn.LeakyReLU(slope))
            case layers.GELU(approximate):
                return apply(nn.GELU("tanh" if approximate else "none"))
            case layers.Softmax(log):
                return x.log_softmax(1) if log else x.softmax(1)
            case layers.Dropout(p):
                by_channel = is_image and isinstance(layer, layers.ChannelDropout)
                return apply(nn.Dropout2d(p) if by_channel else nn.Dropout(p))
            case layers.Flatten():
                return x.movedim(1, -1).flatten(1)
            case layers.GlobalAvgPool():
                return x.mean((2, 3))
            case layers.GlobalMaxPool():
                return x.amax((2, 3))
            case layers.AvgPool(size, stride, padding, ceil_mode):
                return apply(nn.AvgPool2d(size, stride, padding, ceil_mode))
            case layers.MaxPool(size, stride, windows=windows, rounds_up=up):
                y = apply(nn.MaxPool2d(size, stride, windows.padding, 1, site.is_undone, up))
                if site.is_undone:
                    y, self.indices[site] = y[0], y[1]
                return y
            case layers.MaxUnpool() if site.undone:
                return apply(
                    nn.MaxUnpool2d(2), x, self.indices[site.undone], self._size(site.undone)
                )
            case layers.Upsample(mode, corners):
                y = apply(nn.Upsample(None, 2, mode, corners or None))
                kept = self._size(site.undone) if site.undone else None
                return y if kept is None else y[:, :, : kept[0], : kept[1]]
            case layers.Resize(size, mode, corners):
                sizes = (size, None) if isinstance(size, tuple) else (None, size)
                return apply(nn.Upsample(*sizes, mode, corners or None))
            case layers.Pad(rows, columns, channels):
                return nn.functional.pad(x, (*columns, *rows, *channels) if is_image else channels)
            case layers.Residual():
                return x + other[0]
            case layers.Skip():
                return self.torch.cat([x, *other], 1)
        return None

    def _in_pytorch_order(self, source: Site, image: Shape) -> Value:
        """A flattened image, in the order of the weights that follow it in `state_dict()`."""
        if len(source.input_shape) == 3:
            return self.values[source.inputs[0]].flatten(1)
        return _transposed(self.values[source.index], image[0] * image[1])

    def _size(self, halving: Site) -> Value:
        return self.values[halving.inputs[0]].shape[2:]


def _transposed(x: Value, rows: int) -> Value:
    """Each sample of x is a flattened matrix of so many rows."""
    return x.unflatten(1, (rows, -1)).transpose(1, 2).flatten(1)
