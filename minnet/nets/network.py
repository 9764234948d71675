"""A net that has met its data: every shape, and each parameter's place in one flat vector."""

from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import DataError, UsageError
from minnet.layers import Parameter
from minnet.layers.sequential import Position, Sequential
from minnet.nets.freezing import frozen_positions
from minnet.nets.pytorch_order import flattened_images, in_pytorch_order
from minnet.nets.sites import Site, Slot, Survey

LAST_GAIN = 1 / 3  # PyTorch's, so that the first outputs are small
_PIECE = 16_384  # random numbers drawn at a time


class Network:
    """The vector holds the trained weights, then the frozen layers', then running statistics.

    `trained`, `frozen` and `statistics` are the lengths of those three parts. The gradient's
    vector leaves out the frozen part, and where the statistics lie it carries the batch's own.
    A sequence may be shorter than the `full_shape` that the weights are sized for.
    """

    def __init__(
        self,
        net: Sequential,
        input_shape: Shape,
        outputs: int,
        dtype: Any,
        frozen_layers: Collection[Position] = (),
        full_shape: Shape | None = None,
    ) -> None:
        self.net, self.input_shape, self.dtype = net, input_shape, np.dtype(dtype)
        self.full_shape = full_shape or input_shape
        survey = Survey(net, input_shape, outputs, self.full_shape)
        self.outputs, self.sites, self._at = outputs, survey.sites, survey.at
        self.output_shape = self.sites[-1].output_shape if self.sites else input_shape
        self.slots = [slot for site in self.sites for slot in site.slots.values()]
        for position in frozen_layers:
            self.site_at(position).frozen = True
        self.frozen_layers = [site.position for site in self.sites if site.frozen]
        frozen = [slot for site in self.sites if site.frozen for slot in site.slots.values()]
        live = [slot for site in self.sites if not site.frozen for slot in site.slots.values()]
        self.size = 0
        self.trained = self._place([slot for slot in live if slot.parameter.trained])
        self.frozen = self._place(frozen)
        self.statistics = self._place([slot for slot in live if not slot.parameter.trained])
        if not self.trained:
            raise UsageError(f"{net!r} has no weights to train. End it with Dense() or Conv2d().")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle is trusted only for what the network was made from."""
        made_from = state["net"], state["input_shape"], state["output_shape"][-1], state["dtype"]
        Network.__init__(self, *made_from, state.get("frozen_layers", ()), state.get("full_shape"))

    def _place(self, slots: list[Slot]) -> int:
        """Put these next in the vector, and return their length."""
        start = self.size
        for slot in slots:
            slot.start = self.size
            self.size += slot.size
        return self.size - start

    def freezing(self, freeze: Any) -> "Network":
        """The same network, with the layers that `freeze` names frozen, and no others."""
        positions = frozen_positions(self.sites, freeze)
        if positions == self.frozen_layers:
            return self
        return Network(
            self.net, self.input_shape, self.outputs, self.dtype, positions, self.full_shape
        )

    def shortened(self, length: int) -> "Network":
        """The same network and weights, for sequences of this length."""
        return Network(
            self.net, (length,), self.outputs, self.dtype, self.frozen_layers, self.full_shape
        )

    @property
    def weight_count(self) -> int:
        """Frozen or not, but without running statistics."""
        return sum(slot.size for slot in self.slots if slot.parameter.trained)

    @property
    def gradient_size(self) -> int:
        return self.trained + self.statistics

    def start_in_gradient(self, slot: Slot) -> int:
        return slot.start if slot.parameter.trained else slot.start - self.frozen

    def site_at(self, position: Position) -> Site:
        """By a position such as 3, -1 or "3.body.0". A nested Sequential gives its last layer."""
        count = len(self.net)
        from_the_end = isinstance(position, int) and -count <= position < 0
        site = self._at.get(str(int(position) + count if from_the_end else position))
        if site is None:
            inner = next((s.position for s in self.sites if isinstance(s.position, str)), None)
            raise UsageError(
                f"there is no layer {position!r}: this net's are 0 to {count - 1}"
                + (f', with others inside them such as "{inner}"' if inner else "")
            )
        return site

    def initialise(self, xp: Backend, vector: Array, seed: int) -> None:
        """Numbers are drawn on the host, so that every backend starts from the same ones."""
        for site in self.sites:
            for number, slot in enumerate(site.slots.values()):
                random = np.random.default_rng([seed, site.index, number])
                values, mean = slot.of(vector).reshape(-1), slot.parameter.mean
                std = self._std(site, slot.parameter)
                for start in range(0, slot.size, _PIECE):
                    part = values[start : start + _PIECE]
                    xp.upload(random.normal(mean, std, len(part)).astype(self.dtype), part)

    def _std(self, site: Site, parameter: Parameter) -> float:
        """The deviation of a parameter's first values: sqrt(gain / inputs).

        The gain is that of the layer which follows.
        """
        if parameter.std is not None:
            return parameter.std
        gain = self.sites[site.readers[0]].layer.init_gain if site.readers else LAST_GAIN
        return float(np.sqrt(gain / (parameter.fan_in or prod(parameter.shape[:-1]))))

    def state_dict(self, vector: Array, trained_only: bool = False) -> dict[str, Array]:
        """Copies of a host vector's parameters, in PyTorch's layouts."""
        return {
            slot.key: view.copy().reshape(shape)
            for slot, view, shape in self.pytorch_views(vector, trained_only)
        }

    def load_state_dict(self, vector: Array, state: Mapping[str, Any]) -> set[str]:
        """Write the given parameters into a host vector. Returns the keys that were not given."""
        keys = {slot.key for slot in self.slots}
        unknown = [k for k in state if k not in keys and not str(k).endswith("num_batches_tracked")]
        if unknown:
            known = ", ".join(slot.key for slot in self.slots[:6])
            raise DataError(f"this net has no weights named {unknown[0]!r}; its own begin {known}")
        for slot, view, shape in self.pytorch_views(vector):
            if slot.key in state:
                given = _checked(slot.key, state[slot.key], shape, self.dtype)
                view[...] = given.reshape(view.shape)
        return keys.difference(state)

    def pytorch_views(
        self, vector: Array, trained_only: bool = False
    ) -> Iterator[tuple[Slot, Array, Shape]]:
        """Each parameter with its elements in PyTorch's order, and the shape PyTorch gives it."""
        for site, image in zip(self.sites, flattened_images(self.sites), strict=True):
            for name, slot in site.slots.items():
                if trained_only and slot.start >= self.trained:
                    continue
                yield slot, *in_pytorch_order(site, name, slot.of(vector), image)


def as_numbers(key: str, given: Any) -> Array:
    """An array, a list or a PyTorch tensor as a NumPy array."""
    try:
        array = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"the weights {key!r} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "fiu":
        raise DataError(f"the weights {key!r} are not all finite numbers")
    return array


def _checked(key: str, given: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    array = as_numbers(key, given)
    if array.shape != shape:
        raise DataError(f"the weights {key!r} have shape {array.shape}, and this net's {shape}")
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if not largest <= float(np.finfo(dtype).max):  # which a NaN fails too
        raise DataError(f"the weights {key!r} are not all finite numbers in {dtype}")
    if key.endswith(".running_var") and (array < 0).any():
        raise DataError(f"the weights {key!r} are variances, and some are negative")
    return array
