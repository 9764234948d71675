"""Layers that bring values to a mean of 0 and a variance of 1.

Batch norm needs the whole batch, and a call gets only a few samples. So each direction has two
sweeps: `add_up`, `prepare` once, and `forward`; then `add_up_gradients`, and `backward`.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, Typed, choice, count, fraction
from minnet.shapes import as_rows


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalises each channel over the whole batch, however that is chunked or shared out.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    In prediction, and when frozen, it uses running averages of the batches' mean and variance.
    A `momentum` fixes each batch's share in those; by default it is 0.1, or more in a short epoch.
    Ioffe and Szegedy, "Batch Normalization" (arXiv:1502.03167).
    """

    eps: float = fraction(1e-5, but=(0, 1))
    momentum: float | None = fraction(None, later=True)
    reach, cheap, wants_batches = 0, True, True
    init_gain = 1 / 3  # as in PyTorch, though this layer undoes the scale of the weights before it

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        channels = shape[-1:]
        return {
            "weight": Parameter(channels, mean=1.0),
            "bias": Parameter(channels),
            "running_mean": Parameter(channels, trained=False, momentum=self.momentum),
            "running_var": Parameter(channels, mean=1.0, trained=False, momentum=self.momentum),
        }

    def batch_sums(self, shape: Shape) -> dict[str, Shape]:
        return {"total": shape[-1:], "squares": shape[-1:]}

    def batch_values(self, shape: Shape) -> Arrays:
        return dict.fromkeys(("mean", "deviation"), Typed(shape[-1:], "float64"))

    def scratch(self, shape: Shape) -> Arrays:
        """For the terms of each sum. In float32, large squares would drown the variance."""
        return {"terms": Typed(shape, "float64")}

    def add_up(self, xp: Backend, x: Array, total: Array, squares: Array, terms: Array) -> None:
        """For each channel: total = Σ x, and squares = Σ x²."""
        xp.copyto(terms, x)
        xp.sum(as_rows(terms), axis=0, out=total)
        xp.square(terms, out=terms)
        xp.sum(as_rows(terms), axis=0, out=squares)

    def prepare(
        self,
        xp: Backend,
        samples: int,
        shape: Shape,
        running_mean: Array,
        running_var: Array,
        mean: Array,
        deviation: Array,
        total: Array = None,
        squares: Array = None,
        new_running_mean: Array = None,
        new_running_var: Array = None,
    ) -> None:
        """The mean and deviation to use, and the batch's own figures for the running averages."""
        values = samples * prod(shape[:-1])  # in each channel, over the whole batch
        variance = deviation  # the same array, until its root is taken
        if total is None:  # in prediction, or frozen
            xp.copyto(mean, running_mean)
            xp.copyto(variance, running_var)
        else:
            xp.divide(total, values, out=mean)
            xp.multiply(total, mean, out=variance)  # variance = (Σx² - mean Σx) / values
            xp.subtract(squares, variance, out=variance)
            xp.divide(variance, values, out=variance)
            xp.maximum(variance, 0, out=variance)  # rounding can leave it just below
            if values > 1:
                xp.copyto(new_running_mean, mean)
                xp.multiply(variance, values / (values - 1), out=new_running_var)
            else:  # one value says nothing of the spread
                xp.copyto(new_running_mean, running_mean)
                xp.copyto(new_running_var, running_var)
        xp.add(variance, self.eps, out=deviation)
        xp.sqrt(deviation, out=deviation)

    def forward(
        self,
        xp: Backend,
        x: Array,
        mean: Array,
        deviation: Array,
        weight: Array,
        bias: Array,
        y: Array,
    ) -> None:
        _normalise(xp, x, mean, deviation, out=y)
        xp.multiply(y, weight, out=y)
        xp.add(y, bias, out=y)

    def add_up_gradients(
        self,
        xp: Backend,
        x: Array,
        dy: Array,
        mean: Array,
        deviation: Array,
        dweight: Array,
        dbias: Array,
        terms: Array,
    ) -> None:
        """dbias = Σ dy, and dweight = Σ dy normal."""
        xp.copyto(terms, dy)
        xp.sum(as_rows(terms), axis=0, out=dbias)
        _normalise(xp, x, mean, deviation, out=terms)
        xp.multiply(terms, dy, out=terms)
        xp.sum(as_rows(terms), axis=0, out=dweight)

    def backward(
        self,
        xp: Backend,
        samples: int,
        shape: Shape,
        x: Array,
        dy: Array,
        mean: Array,
        deviation: Array,
        weight: Array,
        dx: Array,
        dweight: Array = None,
        dbias: Array = None,
    ) -> None:
        """dx = weight / deviation (dy - (dbias + normal dweight) / values).

        The last term is there because every x moves the mean and the variance. Here dweight and
        dbias are read and not written: they are the whole batch's, from `add_up_gradients`.
        """
        if dweight is None:  # frozen, so no x moves them
            xp.copyto(dx, dy)
        else:
            _normalise(xp, x, mean, deviation, out=dx)
            xp.multiply(dx, dweight, out=dx)
            xp.add(dx, dbias, out=dx)
            xp.divide(dx, samples * prod(shape[:-1]), out=dx)
            xp.subtract(dy, dx, out=dx)
        xp.multiply(dx, weight, out=dx)
        xp.divide(dx, deviation, out=dx)


@dataclass(frozen=True)
class Standardise(BatchNorm):
    """Batch norm with its weight fixed at 1 and its bias at 0: PyTorch's `affine=False`."""

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {name: one for name, one in super().parameters(shape).items() if not one.trained}

    def constants(self, shape: Shape) -> dict[str, Array]:
        return {"weight": np.ones(shape[-1]), "bias": np.zeros(shape[-1])}


class WithinSamples(Layer):
    """What layer norm and group norm share. They differ only in which elements they `average`."""

    eps: float
    init_gain = 1 / 3

    def average(self, xp: Backend, x: Array, out: Array, sums: Array) -> None:
        """Means of x, in a shape that broadcasts over it. `sums` is scratch, if it asks for any."""
        raise NotImplementedError

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter(shape[-1:], mean=1.0), "bias": Parameter(shape[-1:])}

    def forward(
        self,
        xp: Backend,
        x: Array,
        y: Array,
        terms: Array,
        deviation: Array,
        sums: Array = None,
        weight: Array = None,
        bias: Array = None,
    ) -> None:
        self.average(xp, x, deviation, sums)  # the mean, for now
        xp.subtract(x, deviation, out=y)
        xp.square(y, out=terms)
        self.average(xp, terms, deviation, sums)
        xp.add(deviation, self.eps, out=deviation)
        xp.sqrt(deviation, out=deviation)
        xp.divide(y, deviation, out=y)
        if weight is not None:
            xp.multiply(y, weight, out=y)
            xp.add(y, bias, out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        dy: Array,
        normal: Array,
        terms: Array,
        deviation: Array,
        mean: Array,
        sums: Array = None,
        weight: Array = None,
        dweight: Array = None,
        dbias: Array = None,
        dx: Array = None,
    ) -> None:
        """With d = dy weight, dx = (d - mean(d) - normal mean(d normal)) / deviation."""
        # With no weight, `forward` makes `normal` and the deviation again.
        WithinSamples.forward(self, xp, x, normal, terms, deviation, sums)
        if dweight is not None:
            xp.multiply(dy, normal, out=terms)
            xp.sum(as_rows(terms), axis=0, out=dweight)
            xp.sum(as_rows(dy), axis=0, out=dbias)
        if dx is not None:
            xp.multiply(dy, 1 if weight is None else weight, out=dx)
            xp.multiply(dx, normal, out=terms)
            self.average(xp, terms, mean, sums)
            xp.multiply(normal, mean, out=normal)
            self.average(xp, dx, mean, sums)
            xp.subtract(dx, normal, out=dx)
            xp.subtract(dx, mean, out=dx)
            xp.divide(dx, deviation, out=dx)


@dataclass(frozen=True)
class LayerNorm(WithinSamples):
    """Normalises each token, pixel or row over its own channels, so samples never meet.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    Ba, Kiros and Hinton, "Layer Normalization" (arXiv:1607.06450).
    """

    eps: float = fraction(1e-5, but=(0, 1))
    reach, cheap = 0, True

    def scratch(self, shape: Shape) -> Arrays:
        each = (*shape[:-1], 1)  # one value for each token, pixel or row
        return {"normal": shape, "terms": shape, "deviation": each, "mean": each}

    def average(self, xp: Backend, x: Array, out: Array, sums: Array) -> None:
        xp.sum(x, axis=-1, out=out[..., 0])
        xp.divide(out, x.shape[-1], out=out)


@dataclass(frozen=True)
class GroupNorm(WithinSamples):
    """`LayerNorm` over all of one sample's pixels, in each of `groups` groups of channels.

    Wu and He, "Group Normalization" (arXiv:1803.08494). It needs whole samples, so takes no bands.
    """

    groups: int = count()
    eps: float = fraction(1e-5, but=(0, 1))
    affine: bool = choice(True, False)

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise UsageError(f"GroupNorm cannot cut {shape[-1]} channels into {self.groups} groups")
        return shape

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return super().parameters(shape) if self.affine else {}

    def scratch(self, shape: Shape) -> Arrays:
        each = (*[1] * (len(shape) - 1), shape[-1])  # a group's value, in each of its channels
        small = {"deviation": each, "mean": each, "sums": (self.groups,)}
        return small | {"normal": shape, "terms": shape}

    def average(self, xp: Backend, x: Array, out: Array, sums: Array) -> None:
        samples, channels = len(x), x.shape[-1]
        by_group = out.reshape(samples, self.groups, -1)
        xp.sum(x.reshape(samples, -1, channels), axis=1, out=out.reshape(samples, channels))
        xp.sum(by_group, axis=2, out=sums)
        xp.divide(sums[..., None], x.size // sums.size, out=by_group)


def _normalise(xp: Backend, x: Array, mean: Array, deviation: Array, out: Array) -> None:
    xp.subtract(x, mean, out=out)
    xp.divide(out, deviation, out=out)
