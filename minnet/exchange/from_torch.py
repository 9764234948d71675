"""The table from PyTorch's operations to layers.

The net is one flat `Sequential`, in the order that `forward` ran. Where an operation reads anything
but the last result, a `Reuse` fetches that, so the branches may be of any shape.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from minnet import layers
from minnet.errors import UsageError
from minnet.exchange.tracing import SAMPLES, Node, arguments, needed, operation, refusal, shape_of
from minnet.layers import Layer, Pad, Resize, Reuse
from minnet.nets import Position

ACTIVATIONS = {
    "relu": layers.ReLU,
    "tanh": layers.Tanh,
    "sigmoid": layers.Sigmoid,
    "silu": layers.SiLU,
}
COPIES = {"clone", "contiguous", "getitem", "to", "type_as"}
VIEWS = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
JOINS = {"add", "cat", "concat", "concatenate"}
WEIGHTS = ("weight", "bias", "running_mean", "running_var")
USUAL_MOMENTUM = 0.1


@dataclass(frozen=True)
class Value:
    """A tensor of the trace, as minnet has it."""

    position: Position  # of the layer that makes it
    is_image: bool
    is_reordered: bool = False  # it is a flattened image, whose elements PyTorch orders otherwise


class Translation:
    """A program's `layers`, and for the key of each of their weights, the module's in `keys`.

    A trace holds sizes as plain numbers. With `guessing`, an operation that brings an image to the
    size of the one that it joins, or of the input, is taken to do so at any size. With
    `one_size`, the net takes no other size than the trace's.
    """

    def __init__(self, program: Any, guessing: bool = False, one_size: bool = False) -> None:
        signature, self.guessing = program.graph_signature, guessing
        self.names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        self.layers: list[Layer] = []
        self.keys: dict[str, str] = {}
        self.in_eval: set[Position] = set()  # the batch norms that use their running statistics
        self.open_pools: list[Node] = []
        self.input = next(n for n in program.graph.nodes if n.name in signature.user_inputs)
        self.values = {self.input: Value("input", len(shape_of(self.input)) == 4)}
        if one_size:
            only = layers.OnlySize(*_size(self.input))
            self.values[self.input] = self._add(only, self.values[self.input])
        for node in needed(program.graph):
            try:
                self.values[node] = self._translate(node, operation(node), arguments(node))
            except UsageError as error:
                raise refusal(node, str(error)) from None
        if self.values[node].is_reordered:
            raise refusal(node, "the output is a flattened image. Return the image itself")

    def _translate(self, node: Node, name: str, given: dict[str, Any]) -> Value:
        if name in JOINS:
            return self._join(node, given)
        x = self._value(node.args[0])
        if name in VIEWS:
            return self._view(node, x)
        if name in COPIES:
            unpools = all(operation(user) == "max_unpool2d" for user in node.users)
            _insist(node.meta["val"].is_floating_point() or unpools, "its result is not of floats")
            return x
        if name.endswith("dropout") and not (given["train"] and given["p"]):
            return x
        if layer := _elementwise(name, given):
            return self._add(layer, x)
        _insist(
            len(shape_of(node.args[0])) == (4 if x.is_image else 2),
            "minnet has only rows (N, C) and images (N, C, H, W)",
        )
        if name in ("pad", "constant_pad_nd", "slice", "alias"):
            return self._pad(node, given, x)
        return self._add(self._layer(node, name, given, x), x, given)

    def _layer(self, node: Node, name: str, given: dict[str, Any], x: Value) -> Layer | None:
        before, channels = shape_of(node.args[0]), shape_of(node)[1:2]
        match name:
            case "linear":
                _insist(not x.is_image, "it is given an image. Flatten that first")
                return (layers.Dense if given["bias"] else layers.Projection)(*channels)
            case "conv2d" | "conv_transpose2d":
                return _convolution(node, given)
            case "batch_norm":
                _insist(given["running_mean"], "it keeps no running statistics")
                _insist(bool(given["weight"]) == bool(given["bias"]), "it has a weight but no bias")
                self.in_eval |= set() if given["training"] else {self._go_to(x)}
                own = None if given["momentum"] == USUAL_MOMENTUM else given["momentum"]
                kind = layers.BatchNorm if given["weight"] else layers.Standardise
                return kind(given["eps"], own)
            case "group_norm" | "instance_norm":
                _insist(not given.get("running_mean"), "it keeps running statistics")
                _insist(not x.is_reordered, "it is given a flattened image")
                _insist(bool(given["weight"]) == bool(given["bias"]), "it has a weight but no bias")
                groups = given.get("num_groups", before[1])
                return layers.GroupNorm(groups, given["eps"], bool(given["weight"]))
            case "layer_norm":
                _insist(
                    not x.is_image and given["bias"], "it must be of rows, with weight and bias"
                )
                return layers.LayerNorm(given["eps"])
            case "softmax" | "log_softmax":
                _insist(given["dim"] % len(before) == 1, "it is not over the channels")
                return layers.Softmax(log=name == "log_softmax")
            case "max_pool2d" | "max_pool2d_with_indices" | "avg_pool2d":
                return self._pool(node, given)
            case "max_unpool2d":
                pool: Node = self.open_pools.pop() if self.open_pools else None
                is_its = given["indices"].args[0] is pool
                undoes = is_its and shape_of(pool.args[0]) == shape_of(node)
                _insist(undoes, "it must undo the innermost open pool, back to the same size")
                return layers.MaxUnpool()
            case "adaptive_avg_pool2d" | "mean" | "adaptive_max_pool2d" | "amax":
                axes = {axis % len(before) for axis in given.get("dim", (2, 3)) or ()}
                _insist(axes == {2, 3}, "it is not over an image's height and width at once")
                if _is_global(node):
                    return layers.GlobalMaxPool() if "max" in name else layers.GlobalAvgPool()
                _insist("max" not in name, "it must give one pixel, which is then flattened")
                return Resize(_size(node), "area")
            case "upsample_nearest2d" | "upsample_bilinear2d":
                return self._resize(node, given, "nearest" if "nearest" in name else "bilinear")
        raise UsageError("it has no such layer")

    def _pool(self, node: Node, given: dict[str, Any]) -> Layer | None:
        is_max, sides = "dilation" in given, tuple(given["kernel_size"] * 2)[:2]
        padding = _square(given, "padding")
        _insist(not given.get("divisor_override"), "it has a divisor_override")
        _insist(not is_max or _square(given, "dilation") == 1, "it is dilated")
        if _is_global(node) and sides == _size(node.args[0]) and not padding:
            return layers.GlobalMaxPool() if is_max else layers.GlobalAvgPool()
        size = _square(given, "kernel_size")
        stride = _square(given, "stride") if given["stride"] else size
        if size == 1:
            return layers.AvgPool(1, stride) if stride > 1 else None
        if not is_max:
            _insist(given["count_include_pad"] or not padding, "it has count_include_pad=False")
            return layers.AvgPool(size, stride, padding, given["ceil_mode"] and stride > 1)
        unpools = (user for part in node.users for user in part.users)
        if any(operation(u) == "max_unpool2d" and u.args[1] in node.users for u in unpools):
            self.open_pools.append(node)
        return layers.MaxPool(size, stride, padding, given["ceil_mode"])

    def _resize(self, node: Node, given: dict[str, Any], mode: str) -> Layer | None:
        corners, before, size = given.get("align_corners", False), _size(node.args[0]), _size(node)
        if given["scale_factors"]:
            factor = _square(given, "scale_factors")
            if factor == 2:
                return layers.Upsample(mode, corners, crop=False)
            return Resize(factor, mode, corners)
        like_input = self.guessing and size == _size(self.input)
        like = self._partner(node) or (self.values[self.input] if like_input else None)
        if like:
            return Resize(mode=mode, align_corners=corners, size_of=like.position)
        return None if size == before else Resize(2, mode, corners).to_size(before, size)

    def _pad(self, node: Node, given: dict[str, Any], x: Value) -> Value:
        """Padding, or a crop. PyTorch slices one axis at a time, and those are taken together."""
        if _slices_on(node) or (not x.is_image and operation(node) == "alias"):
            return x
        cuts = [node]
        while _slices_on(cuts[0].args[0]):
            cuts.insert(0, cuts[0].args[0])
        before = shape_of(cuts[0].args[0])
        kept = [range(side) for side in before]
        for cut in (arguments(one) for one in cuts if operation(one) == "slice"):
            kept[cut["dim"]] = kept[cut["dim"]][cut["start"] : cut["end"] : cut["step"]]
        pads = given.get("pad", ())  # before and after, from the last axis back
        for axis, (first, last) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
            kept[-axis] = range(-first, before[-axis] + last)
        zeros = given.get("mode", "constant") == "constant" and not given.get("value")
        _insist(zeros, f"it pads with {given.get('value') or given.get('mode')!r}, and not zeros")
        _insist(x.is_image and kept[0] == range(SAMPLES), "it is not of an image's own axes")
        _insist(kept[1].step == 1 and kept[2].step == kept[3].step, "its steps differ by axis")
        amounts = [(-part.start, part.stop - side) for part, side in zip(kept, before, strict=True)]
        pad = Pad(rows=amounts[2], columns=amounts[3], channels=amounts[1])
        if (like := self._partner(node)) and pad == Pad().to_size(before[2:], _size(node)):
            pad = Pad(size_of=like.position)
        x = self._add(None if pad == Pad() else pad, x)
        return self._add(layers.AvgPool(1, kept[2].step) if kept[2].step > 1 else None, x)

    def _partner(self, node: Node) -> Value | None:
        """When guessing: the earlier tensor that this one is about to join."""
        joins = (user for user in node.users if self.guessing and operation(user) in JOINS)
        others = (self.values.get(other) for join in joins for other in join.all_input_nodes)
        return next(filter(None, others), None)

    def _view(self, node: Node, x: Value) -> Value:
        before, after = shape_of(node.args[0]), shape_of(node)
        _insist(after[:1] == (SAMPLES,), f"it makes {before} into {after}, which mixes samples")
        if x.is_image and len(after) <= 2:
            x = self._add(layers.Flatten(), x)
            return replace(x, is_reordered=1 < before[1] < after[-1])
        same = [side for side in before if side > 1] == [side for side in after if side > 1]
        same &= not x.is_image or len(after) < 4 or after == before
        _insist(same, f"it makes {before} into {after}, and only flattening is possible")
        return x

    def _join(self, node: Node, given: dict[str, Any]) -> Value:
        adds = operation(node) == "add"
        parts = [part for part in node.args[:2] if part != 0] if adds else given["tensors"]
        first, *others = values = [self._value(part) for part in parts]
        if adds:
            same = all(shape_of(part) == shape_of(node) for part in parts)
            _insist(same and given["alpha"] == 1, "it scales or broadcasts one side")
        else:
            axes = len(shape_of(node))
            channels = axes == (4 if first.is_image else 2) and given["dim"] % axes == 1
            _insist(channels, "it is not along the channels")
        _insist(not any(value.is_reordered for value in values), "it is given a flattened image")
        for other in others:
            first = self._add(
                (layers.Residual if adds else layers.Skip)(Reuse(other.position)), first
            )
        return first

    def _value(self, node: Any) -> Value:
        _insist(
            not isinstance(node, list) and node in self.values,
            f"it works on {node}, which is not made from the input by layers",
        )
        return self.values[node]

    def _go_to(self, x: Value) -> int:
        """Make x the net's last result. Returns the position of the layer that will read it."""
        last = self.layers[-1] if self.layers else Reuse("input")
        if x.position != (last.position if isinstance(last, Reuse) else len(self.layers) - 1):
            self.layers.append(Reuse(x.position))
        return len(self.layers)

    def _add(self, layer: Layer | None, x: Value, given: dict[str, Any] | None = None) -> Value:
        if layer is None:
            return x
        position = self._go_to(x)
        self.layers.append(layer)
        for name in WEIGHTS:
            if weight := (given or {}).get(name):
                _insist(weight.name in self.names, f"its {name} is not a parameter of the module")
                key = self.names[weight.name]
                _insist(
                    key not in self.keys.values(), f"{key} is used twice, and layers share none"
                )
                self.keys[f"{position}.{name}"] = key
        flattens = isinstance(layer, layers.Flatten | layers.GlobalAvgPool | layers.GlobalMaxPool)
        mixes = isinstance(layer, layers.Dense)
        return Value(position, x.is_image and not flattens, x.is_reordered and not mixes)


def _elementwise(name: str, given: dict[str, Any]) -> Layer | None:
    match name:
        case "leaky_relu":
            return layers.LeakyReLU(given["negative_slope"])
        case "gelu":
            return layers.GELU(given["approximate"] == "tanh")
        case "dropout":
            return layers.Dropout(given["p"])
        case "feature_dropout":
            return layers.ChannelDropout(given["p"])
    return ACTIVATIONS[name]() if name in ACTIVATIONS else None


def _convolution(node: Node, given: dict[str, Any]) -> Layer:
    _insist(given["groups"] == 1, f"it has {given['groups']} groups")
    size = _square({"kernel_size": shape_of(given["weight"])[2:]}, "kernel_size")
    common = shape_of(node)[1], size, _square(given, "stride"), bool(given["bias"])
    dilation = _square(given, "dilation")
    if "output_padding" in given:
        _insist(dilation == 1, "it is dilated")
        return layers.ConvTranspose2d(
            *common, _square(given, "padding"), _square(given, "output_padding")
        )
    centred = layers.Conv2d(*common, dilation=dilation)
    if given["padding"] == "same":
        _insist(centred.windows.span % 2, 'padding="same" is lopsided for an even kernel')
        return centred
    padding = 0 if given["padding"] == "valid" else _square(given, "padding")
    return centred if padding == centred.windows.padding else replace(centred, padding=padding)


def _is_global(pool: Node) -> bool:
    """It leaves one value for each channel, and nothing goes on to treat those as an image."""
    users = [
        u for user in pool.users for u in (user.users if operation(user) == "getitem" else [user])
    ]
    flattened = len(shape_of(pool)) == 2 or all(operation(user) in VIEWS for user in users)
    return flattened and prod(shape_of(pool)[2:]) == 1


def _slices_on(node: Node) -> bool:
    return [operation(one) for one in (node, *node.users)] == ["slice", "slice"]


def _size(node: Node) -> tuple[int, int]:
    return shape_of(node)[2], shape_of(node)[3]


def _square(given: dict[str, Any], name: str) -> Any:
    """A setting that PyTorch has for each axis, and minnet for both."""
    _insist(len(set(given[name])) == 1, f"its {name} is {tuple(given[name])}, which is not square")
    return given[name][0]


def _insist(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UsageError(otherwise)
