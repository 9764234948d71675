"""Layers that bring values to a mean of 0 and a variance of 1."""

from dataclasses import dataclass
from math import prod

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, Typed
from minnet.shapes import as_rows


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalises each channel over the whole batch, however that is chunked or shared out.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    In prediction, and when frozen, it uses running averages of the batches' mean and variance.
    Ioffe and Szegedy, "Batch Normalization" (arXiv:1502.03167).
    """

    eps: float = 1e-5
    reach, cheap = 0, True
    gain = 1 / 3  # PyTorch's. Any would do, since the layer undoes it

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        channels = shape[-1:]
        return {
            "weight": Parameter(channels, mean=1.0),
            "bias": Parameter(channels),
            "running_mean": Parameter(channels, trained=False),
            "running_var": Parameter(channels, mean=1.0, trained=False),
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


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalises each token, pixel or row over its own channels, so samples never meet.

        normal = (x - mean) / deviation,   where deviation = sqrt(variance + eps)
        y = weight normal + bias

    Ba, Kiros and Hinton, "Layer Normalization" (arXiv:1607.06450).
    """

    eps: float = 1e-5
    reach, cheap, gain = 0, True, 1 / 3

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
        self._standardise(xp, x, terms, deviation, out=y)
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
        """With d = dy weight, dx = (d - mean(d) - normal mean(d normal)) / deviation."""
        self._standardise(xp, x, terms, deviation, out=normal)
        xp.multiply(dy, normal, out=terms)
        if dweight is not None:
            xp.sum(as_rows(terms), axis=0, out=dweight)
            xp.sum(as_rows(dy), axis=0, out=dbias)
        if dx is not None:
            xp.multiply(terms, weight, out=terms)
            _channel_mean(xp, terms, out=mean)
            xp.multiply(normal, mean, out=normal)
            xp.multiply(dy, weight, out=dx)
            _channel_mean(xp, dx, out=mean)
            xp.subtract(dx, normal, out=dx)
            _normalise(xp, dx, mean, deviation, out=dx)

    def _standardise(
        self, xp: Backend, x: Array, squares: Array, deviation: Array, out: Array
    ) -> None:
        _channel_mean(xp, x, out=deviation)
        xp.subtract(x, deviation, out=out)
        xp.square(out, out=squares)
        _channel_mean(xp, squares, out=deviation)
        xp.add(deviation, self.eps, out=deviation)
        xp.sqrt(deviation, out=deviation)
        xp.divide(out, deviation, out=out)

    def __post_init__(self) -> None:
        check_eps(self, self.eps)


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
