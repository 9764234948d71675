"""What a layer is. The built-in ones use nothing that yours cannot."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field
from fractions import Fraction
from math import inf
from numbers import Real
from typing import Any

from numpy.typing import DTypeLike

from minnet.backend import Array, Shape
from minnet.errors import UsageError


@dataclass(frozen=True)
class Parameter:
    """An array of weights, drawn from a normal distribution.

    With `std=None` the deviation is that of a dense layer with `fan_in` inputs. By default,
    `fan_in` is the product of all the axes but the last. With `trained=False` it is a running
    statistic, which no optimizer moves: see `Layer`. A `momentum` fixes each batch's share in it.
    """

    shape: Shape
    mean: float = 0.0
    std: float | None = 0.0
    trained: bool = True
    fan_in: int | None = None
    momentum: float | None = None


@dataclass(frozen=True)
class Typed:
    """The shape of an array that has another type than the net's, such as `bool` or "uint8"."""

    shape: Shape
    dtype: DTypeLike


Arrays = Mapping[str, Shape | Typed]  # by name; a shape leaves out the samples
METHODS = ("add_up", "prepare", "forward", "add_up_gradients", "backward")  # in the order they run


class Layer:
    """Subclass this with `forward` and `backward`. Each takes `xp`, which has NumPy's or CuPy's
    functions, and then the arrays that it wants, by name. dy is the loss's gradient in y.

        forward    writes y, and what the layer `saves`
        backward   writes dx, and `d` + each parameter's name. It may read y, dy and what was saved

    Both may take x, the parameters and the `scratch` arrays; `shape`, that of a whole sample of x;
    and `random`, uniform uint32 numbers shaped like x, which are the same in both directions. An
    argument whose default is None is left out where it has no use: dx in the first layer, the
    gradients in a frozen one, `random` and saved arrays in prediction.

    A call gets a few samples, and sums a parameter's gradient over those. It writes through `out=`,
    allocates nothing and keeps nothing, since it may be repeated or run beside another.

    Samples affect each other only through `batch_sums`, with three more methods:

        add_up             writes those sums over its samples. Training only
        prepare            once a batch: from the sums, the parameters and the number of `samples`,
                           writes the `batch_values`, and `new_` + each running statistic's name
        add_up_gradients   writes the parameters' gradients, so that `backward` may read the whole
                           batch's. Like the batch's sums, they come in float64
    """

    forward: Callable[..., None]
    backward: Callable[..., None]

    stride: int = 1
    """The rows of x for each row of y."""

    reach: int | None = None
    """How many rows of x, beyond its own `stride`, a row of y depends on above and below.

    A layer that sets it may be given some rows of an image as if they were an image. Its parameters
    and arithmetic must then not depend on the height. With None, it gets whole samples.
    """

    cheap: bool = False
    """Its output is quicker to make again than to store. For elementwise arithmetic only."""

    init_gain: float = 1.0
    """The weights before this layer start with a variance of `init_gain` / inputs."""

    output_range: tuple[float, float] = (-inf, inf)
    """The least and the greatest that y can be."""

    wants_batches: bool = False
    """By default, a net that has such a layer is trained on small batches."""

    each_gradient: Callable[..., None] | None = None
    """For Levenberg-Marquardt: from x and dy, each sample's own term of the parameters' gradients.

    It is called as `(xp, x, dy, dweight, ...)`. x and dy are flat, and all have their samples last.
    """

    undoes: tuple[str, ...] | None = None
    """Set by a layer that brings an image back to the size that it had before an earlier layer
    halved it: the names of the arrays that it takes from those which that layer saved.
    """

    size_of: int | str | None = None
    """The position of an earlier layer, or "input", whose height and width its output takes.

    A layer that sets it is replaced by its `to_size`, or left out if x already has that size.
    """

    to_size: Callable[[Shape, Shape], "Layer"]

    takes_tokens: bool = False
    """It begins a net, and x holds integers. Its parameters must serve shorter sequences too."""

    tied: tuple[str, ...] = ()
    """The parameters of the net's first layer that it uses as if they were its own."""

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one sample of y, from that of x."""
        return shape

    def parameters(self, shape: Shape) -> Mapping[str, Parameter]:
        """Its weights, by name."""
        return {}

    def scratch(self, shape: Shape) -> Arrays:
        """Working arrays, by the shape that one sample needs. They last for one call."""
        return {}

    def saves(self, shape: Shape) -> Arrays:
        """Arrays that `forward` fills for `backward`, each with the rows of y."""
        return {}

    def constants(self, shape: Shape) -> Mapping[str, Array]:
        """Small NumPy arrays, such as a mask, which the arena holds for its methods to read."""
        return {}

    def caches(self, shape: Shape) -> Mapping[str, Shape]:
        """Arrays that last from one token to the next in generation, given the longest shape.

        `forward` then also gets `start`, the position of x's first token. A layer can do without
        if it treats each token alone, and says so with `reach = 0`.
        """
        return {}

    def batch_sums(self, shape: Shape) -> Mapping[str, Shape]:
        """Sums over the whole batch that are needed before any sample can go on. In float64."""
        return {}

    def batch_values(self, shape: Shape) -> Arrays:
        """What `prepare` works out for all the samples."""
        return {}

    @property
    def row_scale(self) -> Fraction:
        """The rows of y for each row of x. A layer that enlarges images overrides it."""
        return Fraction(1, self.stride)

    def sized_for(self, outputs: int) -> "Layer":
        """This layer, with a width of None replaced by the data's number of outputs."""
        return self

    def for_tokens(self) -> "Layer":
        """This layer, or its form for the sequences (tokens, width) that follow an `Embedding`."""
        return self

    # What the engine asks of a layer. None of it needs overriding.

    def __init_subclass__(cls) -> None:
        """What a built-in layer declares of its arithmetic does not hold for a replacement."""
        if "forward" not in vars(cls):
            return
        for name in ("reach", "cheap", "output_range", "each_gradient"):
            declares = next(base for base in cls.__mro__ if name in vars(base))
            if _is_built_in(declares) and not _is_built_in(cls):
                setattr(cls, name, getattr(Layer, name))

    def __post_init__(self) -> None:
        """Hold a dataclass's fields to their rules: see `setting`."""
        for name, one in getattr(self, "__dataclass_fields__", {}).items():
            if "accepts" in one.metadata and (value := getattr(self, name)) is not one.default:
                if not one.metadata["accepts"](value):
                    wanted = one.metadata["wanted"]
                    raise UsageError(
                        f"{type(self).__name__}: {name} must be {wanted}, not {value!r}"
                    )
                object.__setattr__(self, name, one.metadata["kind"](value))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def is_random(self) -> bool:
        forward = getattr(self, "forward", None)
        return callable(forward) and "random" in inspect.signature(forward).parameters

    @property
    def built_in_base(self) -> type["Layer"]:
        """The nearest of minnet's own classes that this layer is an instance of."""
        return next(filter(_is_built_in, type(self).__mro__))

    def overrides(self, method: str) -> bool:
        own = getattr(self, method, None)
        return getattr(own, "__func__", own) is not getattr(self.built_in_base, method, None)

    @property
    def written_by_user(self) -> bool:
        return any(map(self.overrides, METHODS))


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("minnet.")


def setting(
    default: Any, wanted: str, accepts: Callable[[Any], bool], kind: Any, later: bool = False
) -> Any:
    """A field that takes its default, or a value that it `accepts` and stores as a `kind`.

    Files leave out the default of one that the layer gained `later`, so stored runs still match.
    """
    rule = {"wanted": wanted, "accepts": accepts, "kind": kind, "later": later}
    return field(default=default, metadata=rule)


def count(default: Any = MISSING, least: int = 1, later: bool = False) -> Any:
    """A whole number. `count(None)` is one that may be left as None."""

    def accepts(value: Any) -> bool:
        return not isinstance(value, bool) and hasattr(value, "__index__") and value >= least

    return setting(default, f"a whole number from {least} up", accepts, int, later)


def fraction(default: float | None, but: tuple[int, ...] = (), later: bool = False) -> Any:
    """A number from 0 to 1, `but` not these."""

    def accepts(value: Any) -> bool:
        return isinstance(value, Real) and 0 <= float(value) <= 1 and value not in but

    wanted = f"{'above' if 0 in but else 'at least'} 0 and {'below' if 1 in but else 'at most'} 1"
    return setting(default, wanted, accepts, float, later)


def choice(*choices: object, later: bool = False) -> Any:
    """The first is the default."""
    wanted, kind = " or ".join(map(repr, choices)), type(choices[0])
    return setting(choices[0], wanted, choices.__contains__, kind, later)


def check_image(layer: Layer, shape: Shape) -> None:
    if len(shape) != 3:
        raise UsageError(
            f"{type(layer).__name__} needs images (height, width, channels), but its input has "
            f"shape {shape}. For a table, use feedforward."
        )
