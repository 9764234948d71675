"""The dense layer, and flattening."""

from dataclasses import dataclass, replace
from math import prod

from minnet.backend import Array, Backend, Shape
from minnet.layers.base import Layer, Parameter, check_count


@dataclass(frozen=True)
class Dense(Layer):
    """y = x @ weight.T + bias. An image is flattened first.

    With `units=None` it has as many as the data has outputs.
    """

    units: int | None = None

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units or 0,)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        inputs, (units,) = prod(shape), self.output_shape(shape)
        weight = Parameter((units, inputs), std=None, fan_in=inputs)
        return {"weight": weight, "bias": Parameter((units,))}

    def forward(self, xp: Backend, x: Array, weight: Array, bias: Array, y: Array) -> None:
        """x (n, inputs), weight (units, inputs), bias (units,), y (n, units)."""
        xp.matmul(x.reshape(len(x), -1), weight.T, out=y)
        xp.add(y, bias, out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        dy: Array,
        dweight: Array = None,
        dbias: Array = None,
        dx: Array = None,
    ) -> None:
        if dweight is not None:
            xp.matmul(dy.T, x.reshape(len(x), -1), out=dweight)
            xp.sum(dy, axis=0, out=dbias)
        if dx is not None:
            xp.matmul(dy, weight, out=dx.reshape(len(dx), -1))

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, units=self.units or outputs)

    def __post_init__(self) -> None:
        check_count(self, "units", optional=True)


@dataclass(frozen=True)
class Flatten(Layer):
    """Gives each sample one axis."""

    def output_shape(self, shape: Shape) -> Shape:
        return (prod(shape),)

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.copyto(y, x.reshape(y.shape))

    def backward(self, xp: Backend, dy: Array, dx: Array) -> None:
        xp.copyto(dx, dy.reshape(dx.shape))
