"""The dense layer, and flattening."""

from dataclasses import dataclass, replace
from math import prod, sqrt

from minnet.backend import Array, Backend, Shape
from minnet.layers.base import Layer, Parameter, count
from minnet.shapes import as_rows


@dataclass(frozen=True)
class Dense(Layer):
    """y = x @ weight.T + bias. An image is flattened first; tokens are taken one by one.

    With `units=None` it has as many as the data has outputs.
    """

    units: int | None = count(None)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units or 0,)  # by now `sized_for` has replaced a None

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        inputs, (units,) = prod(shape), self.output_shape(shape)
        weight = Parameter((units, inputs), std=None, fan_in=inputs)
        return {"weight": weight, "bias": Parameter((units,))}

    def forward(self, xp: Backend, x: Array, weight: Array, y: Array, bias: Array = None) -> None:
        """For n samples: x (n, inputs), weight (units, inputs), bias (units,), y (n, units)."""
        linear(xp, x, weight, bias, y)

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
        linear_backward(xp, x, weight, dy, dweight, dbias, dx)

    def each_gradient(
        self, xp: Backend, x: Array, dy: Array, dweight: Array, dbias: Array = None
    ) -> None:
        """For Levenberg-Marquardt. x (inputs, n), dy (units, n), dweight (units, inputs, n)."""
        xp.multiply(dy[:, None], x[None], out=dweight)
        if dbias is not None:
            xp.copyto(dbias, dy)

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, units=self.units or outputs)

    def for_tokens(self) -> Layer:
        return _TokenDense(self.units) if type(self) is Dense else self


@dataclass(frozen=True)
class Projection(Dense):
    """A dense layer with no bias."""

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": super().parameters(shape)["weight"]}

    def for_tokens(self) -> Layer:
        return _TokenProjection(self.units) if type(self) is Projection else self


class _TokenDense(Dense):
    """x (n, T, inputs), y (n, T, units)."""

    reach = 0

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], self.units or 0)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        units = self.units or 0
        return {"weight": first_weights(units, shape[1]), "bias": Parameter((units,))}


class _TokenProjection(Projection, _TokenDense):
    """The same, with no bias."""


_TokenDense.__name__, _TokenProjection.__name__ = "Dense", "Projection"  # in plans and messages


def first_weights(outputs: int, inputs: int) -> Parameter:
    """A matrix in a transformer. The deviation is PyTorch's, which at its width is GPT-2's."""
    return Parameter((outputs, inputs), std=sqrt(1 / (3 * inputs)))


def linear(xp: Backend, x: Array, weight: Array, bias: Array, y: Array) -> None:
    """y = x @ weight.T + bias, with a row for each sample or token."""
    xp.matmul(x.reshape(-1, weight.shape[1]), weight.T, out=as_rows(y))
    if bias is not None:
        xp.add(y, bias, out=y)


def linear_backward(
    xp: Backend, x: Array, weight: Array, dy: Array, dweight: Array, dbias: Array, dx: Array
) -> None:
    """dweight = dy.T @ x, dbias = Σ dy and dx = dy @ weight. One that is None is not needed."""
    dy = as_rows(dy)  # a matrix, with all the axes but the last made one
    if dweight is not None:
        xp.matmul(dy.T, x.reshape(len(dy), -1), out=dweight)
    if dbias is not None:
        xp.sum(dy, axis=0, out=dbias)
    if dx is not None:
        xp.matmul(dy, weight, out=dx.reshape(len(dy), -1))


@dataclass(frozen=True)
class Flatten(Layer):
    """Gives each sample one axis."""

    def output_shape(self, shape: Shape) -> Shape:
        return (prod(shape),)

    def forward(self, xp: Backend, x: Array, y: Array) -> None:
        xp.copyto(y, x.reshape(y.shape))

    def backward(self, xp: Backend, dy: Array, dx: Array) -> None:
        xp.copyto(dx, dy.reshape(dx.shape))
