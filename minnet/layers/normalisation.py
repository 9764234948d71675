"""Layers that bring values to a mean of 0 and a variance of 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, Typed, check_count, later
from minnet.shapes import as_rows

Average = Callable[[Backend, Array, Array], None]  # of x, into an array that broadcasts over it


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalises each channel over the whole batch, however that is chunked or shared out.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    In prediction, and when frozen, it uses running averages of the batches' mean and variance.
    A `momentum` fixes each batch's share in those; by default it is 0.1, or more in a short epoch.
    Ioffe and Szegedy, "Batch Normalization" (arXiv:1502.03167).
    """

    eps: float = 1e-5
    momentum: float | None = later(None)
    reach, cheap = 0, True
    init_gain = 1 / 3  # PyTorch's. Any would do, since the layer undoes it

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
        """In float32, squares of values far from zero would drown the variance."""
        return {"terms": Typed(shape, "float64")}

    def add_up(self, xp: Backend, x: Array, total: Array, squares: Array, terms: Array) -> None:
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
        count, variance = samples * prod(shape[:-1]), deviation
        if total is None:
            xp.copyto(mean, running_mean)
            xp.copyto(variance, running_var)
        else:
            xp.divide(total, count, out=mean)
            xp.multiply(total, mean, out=variance)  # variance = (Σx² - mean Σx) / count
            xp.subtract(squares, variance, out=variance)
            xp.divide(variance, count, out=variance)
            xp.maximum(variance, 0, out=variance)
            if count > 1:
                xp.copyto(new_running_mean, mean)
                xp.multiply(variance, count / (count - 1), out=new_running_var)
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
        """dx = weight / deviation (dy - (dbias + normal dweight) / count).

        The last term is there because every x moves the mean and the variance.
        """
        if dweight is None:  # frozen, so it does not
            xp.copyto(dx, dy)
        else:
            _normalise(xp, x, mean, deviation, out=dx)
            xp.multiply(dx, dweight, out=dx)
            xp.add(dx, dbias, out=dx)
            xp.divide(dx, samples * prod(shape[:-1]), out=dx)
            xp.subtract(dy, dx, out=dx)
        xp.multiply(dx, weight, out=dx)
        xp.divide(dx, deviation, out=dx)

    def __post_init__(self) -> None:
        check_eps(self, self.eps)
        if self.momentum is not None and not 0 <= self.momentum <= 1:
            raise UsageError(f"BatchNorm: momentum must be from 0 to 1, not {self.momentum!r}")


@dataclass(frozen=True)
class Standardise(BatchNorm):
    """Batch norm with no weight or bias: PyTorch's `affine=False`.

    The sums that would be their gradients are still needed, as `ddeviation` and `dmean`.
    """

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {name: one for name, one in super().parameters(shape).items() if not one.trained}

    def forward(self, xp: Backend, x: Array, mean: Array, deviation: Array, y: Array) -> None:  # type: ignore[override]
        _normalise(xp, x, mean, deviation, out=y)

    def add_up_gradients(
        self,
        xp: Backend,
        x: Array,
        dy: Array,
        mean: Array,
        deviation: Array,
        ddeviation: Array,
        dmean: Array,
        terms: Array,
    ) -> None:
        super().add_up_gradients(xp, x, dy, mean, deviation, ddeviation, dmean, terms)

    def backward(  # type: ignore[override]
        self,
        xp: Backend,
        samples: int,
        shape: Shape,
        x: Array,
        dy: Array,
        mean: Array,
        deviation: Array,
        dx: Array,
        ddeviation: Array = None,
        dmean: Array = None,
    ) -> None:
        super().backward(xp, samples, shape, x, dy, mean, deviation, 1, dx, ddeviation, dmean)


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalises each token, pixel or row over its own channels, so samples never meet.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    Ba, Kiros and Hinton, "Layer Normalization" (arXiv:1607.06450).
    """

    eps: float = 1e-5
    reach, cheap, init_gain = 0, True, 1 / 3

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter(shape[-1:], mean=1.0), "bias": Parameter(shape[-1:])}

    def scratch(self, shape: Shape) -> Arrays:
        each = (*shape[:-1], 1)
        return {"normal": shape, "terms": shape, "deviation": each, "mean": each}

    def forward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        bias: Array,
        y: Array,
        terms: Array,
        deviation: Array,
    ) -> None:
        _standardise(xp, _channel_mean, x, self.eps, terms, deviation, out=y)
        xp.multiply(y, weight, out=y)
        xp.add(y, bias, out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        dy: Array,
        normal: Array,
        terms: Array,
        deviation: Array,
        mean: Array,
        dweight: Array = None,
        dbias: Array = None,
        dx: Array = None,
    ) -> None:
        _standardise(xp, _channel_mean, x, self.eps, terms, deviation, out=normal)
        _gradients(
            xp, _channel_mean, weight, dy, normal, deviation, terms, mean, dweight, dbias, dx
        )

    def __post_init__(self) -> None:
        check_eps(self, self.eps)


@dataclass(frozen=True)
class GroupNorm(Layer):
    """`LayerNorm` over all of one sample's pixels, in each of `groups` groups of channels.

    Wu and He, "Group Normalization" (arXiv:1803.08494). It needs whole samples, so takes no bands.
    """

    groups: int
    eps: float = 1e-5
    affine: bool = True
    init_gain = 1 / 3

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise UsageError(f"GroupNorm cannot cut {shape[-1]} channels into {self.groups} groups")
        return shape

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        weights = {"weight": Parameter(shape[-1:], mean=1.0), "bias": Parameter(shape[-1:])}
        return weights if self.affine else {}

    def scratch(self, shape: Shape) -> Arrays:
        each = (*[1] * (len(shape) - 1), shape[-1])  # a group's value, in each of its channels
        rooms = {"deviation": each, "mean": each, "sums": (self.groups,)}
        return rooms | {"normal": shape, "terms": shape}

    def forward(
        self,
        xp: Backend,
        x: Array,
        y: Array,
        terms: Array,
        deviation: Array,
        sums: Array,
        weight: Array = None,
        bias: Array = None,
    ) -> None:
        _standardise(xp, partial(_group_mean, sums=sums), x, self.eps, terms, deviation, out=y)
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
        sums: Array,
        weight: Array = None,
        dweight: Array = None,
        dbias: Array = None,
        dx: Array = None,
    ) -> None:
        average = partial(_group_mean, sums=sums)
        _standardise(xp, average, x, self.eps, terms, deviation, out=normal)
        weight = 1 if weight is None else weight
        _gradients(xp, average, weight, dy, normal, deviation, terms, mean, dweight, dbias, dx)

    def __post_init__(self) -> None:
        check_count(self, "groups")
        check_eps(self, self.eps)


def _standardise(
    xp: Backend,
    average: Average,
    x: Array,
    eps: float,
    squares: Array,
    deviation: Array,
    out: Array,
) -> None:
    average(xp, x, deviation)
    xp.subtract(x, deviation, out=out)
    xp.square(out, out=squares)
    average(xp, squares, deviation)
    xp.add(deviation, eps, out=deviation)
    xp.sqrt(deviation, out=deviation)
    xp.divide(out, deviation, out=out)


def _gradients(
    xp: Backend,
    average: Average,
    weight: Array,
    dy: Array,
    normal: Array,
    deviation: Array,
    terms: Array,
    mean: Array,
    dweight: Array,
    dbias: Array,
    dx: Array,
) -> None:
    """With d = dy weight, dx = (d - mean(d) - normal mean(d normal)) / deviation."""
    xp.multiply(dy, normal, out=terms)
    if dweight is not None:
        xp.sum(as_rows(terms), axis=0, out=dweight)
        xp.sum(as_rows(dy), axis=0, out=dbias)
    if dx is not None:
        xp.multiply(terms, weight, out=terms)
        average(xp, terms, mean)
        xp.multiply(normal, mean, out=normal)
        xp.multiply(dy, weight, out=dx)
        average(xp, dx, mean)
        xp.subtract(dx, normal, out=dx)
        _normalise(xp, dx, mean, deviation, out=dx)


def _group_mean(xp: Backend, x: Array, out: Array, sums: Array) -> None:
    (samples, groups), channels = sums.shape, x.shape[-1]
    xp.sum(x.reshape(samples, -1, channels), axis=1, out=out.reshape(samples, channels))
    xp.sum(out.reshape(samples, groups, -1), axis=2, out=sums)
    xp.divide(sums[..., None], x.size // sums.size, out=out.reshape(samples, groups, -1))


def check_eps(layer: Layer, eps: object) -> None:
    if not isinstance(eps, float) or not 0 < eps < 1:
        raise UsageError(f"{type(layer).__name__}: eps must lie between 0 and 1, not {eps!r}")
    object.__setattr__(layer, "eps", float(eps))


def _channel_mean(xp: Backend, x: Array, out: Array) -> None:
    xp.sum(x, axis=-1, out=out[..., 0])
    xp.divide(out, x.shape[-1], out=out)


def _normalise(xp: Backend, x: Array, mean: Array, deviation: Array, out: Array) -> None:
    xp.subtract(x, mean, out=out)
    xp.divide(out, deviation, out=out)
