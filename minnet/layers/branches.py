"""Layers that send their input down two branches, and join the results, x and `other`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.sequential import Branching, Item, check_items


@dataclass(frozen=True, init=False, repr=False)
class Residual(Branching):
    """body(x) + shortcut(x), where an empty shortcut is x itself.

    He, Zhang, Ren and Sun, "Deep Residual Learning for Image Recognition" (arXiv:1512.03385).
    """

    body: tuple[Item, ...]
    shortcut: tuple[Item, ...]
    reach = 0  # not cheap: to make it again would mean adding up every block before this one

    def __init__(self, *body: Item, shortcut: Item | Iterable[Item] = ()) -> None:
        items = shortcut if isinstance(shortcut, Iterable) else [shortcut]
        object.__setattr__(self, "body", check_items("Residual", body))
        object.__setattr__(self, "shortcut", check_items("shortcut", items, optional=True))

    def __repr__(self) -> str:
        shortcut = f", shortcut={self.shortcut!r}" if self.shortcut else ""
        return f"{type(self).__name__}({', '.join(map(repr, self.body))}{shortcut})"

    @property
    def branches(self) -> Mapping[str, Sequence[Item]]:
        return {"body": self.body, "shortcut": self.shortcut}

    def joined_shape(self, first: Shape, second: Shape) -> Shape:
        if first != second:
            raise UsageError(
                f"Residual adds its body's output, of shape {first}, to its "
                f"{'shortcut' if self.shortcut else 'input'}, of shape {second}. Give it a "
                "shortcut that makes the same shape, such as a 1x1 Conv2d with the body's stride."
            )
        return first

    def forward(self, xp: Backend, x: Array, other: Array, y: Array) -> None:
        xp.add(x, other, out=y)

    def backward(self, xp: Backend, dy: Array, dx: Array = None, dother: Array = None) -> None:
        for gradient in (dx, dother):
            if gradient is not None:
                xp.copyto(gradient, dy)


@dataclass(frozen=True, init=False, repr=False)
class Skip(Branching):
    """x, then body(x), joined along the channels: the skip connection of a U-Net."""

    body: tuple[Item, ...]
    reach, cheap = 0, True

    def __init__(self, *body: Item) -> None:
        object.__setattr__(self, "body", check_items("Skip", body))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.body))})"

    @property
    def branches(self) -> Mapping[str, Sequence[Item]]:
        return {"input": (), "body": self.body}

    def joined_shape(self, first: Shape, second: Shape) -> Shape:
        if first[:-1] != second[:-1]:
            raise UsageError(
                f"Skip joins its input, of shape {first}, to its body's output, of shape {second}, "
                "so they may differ only in their channels. Give the body an Upsample() for each "
                "pool or stride."
            )
        return (*first[:-1], first[-1] + second[-1])

    def forward(self, xp: Backend, x: Array, other: Array, y: Array) -> None:
        xp.copy_pixels(y[..., : x.shape[-1]], x)
        xp.copy_pixels(y[..., x.shape[-1] :], other)

    def backward(self, xp: Backend, dy: Array, dx: Array = None, dother: Array = None) -> None:
        """Each branch takes its own channels of dy."""
        if dx is not None:
            xp.copy_pixels(dx, dy[..., : dx.shape[-1]])
        if dother is not None:
            xp.copy_pixels(dother, dy[..., -dother.shape[-1] :])
