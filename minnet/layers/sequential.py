"""A net as a description: layers in order, with no weights and no sizes until it meets data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from minnet.backend import Shape
from minnet.errors import UsageError
from minnet.layers.base import Layer, count

Position = int | str  # of a layer: 3 in the net itself, or "3.body.0" inside its item 3
MAX_NESTING = 50  # comparing, copying or saving a net recurses once for each level


class Sequential:
    """Layers, applied one after another. An item may itself be a `Sequential`."""

    def __init__(self, *layers: "Item") -> None:
        self._layers = check_items("Sequential", layers)

    @property
    def layers(self) -> tuple["Item", ...]:
        return self._layers

    def every_layer(self) -> Iterator[Layer]:
        """All the layers, those inside others too."""
        return (item for _, item in self.walk() if isinstance(item, Layer))

    def walk(self) -> Iterator[tuple[Position, "Item"]]:
        """Every item with its position, in the order that they run: each after those inside it."""
        for number, item in enumerate(self._layers):
            yield from _walk(number, item)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator["Item"]:
        return iter(self._layers)

    def __getitem__(self, index: int) -> "Item":
        return self._layers[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequential) and self._layers == other._layers

    def __hash__(self) -> int:
        return hash(self._layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"


Item = Layer | Sequential


@dataclass(frozen=True)
class Reuse(Layer):
    """Goes on from the output of the layer at an earlier `position`, or from the "input".

    So `Residual(Reuse(3))` adds layer 3's output, and branches that do not nest can be written.
    """

    position: Position


@dataclass(frozen=True)
class OnlySize(Layer):
    """Computes nothing, and refuses images of any other size.

    A net that comes from a PyTorch module begins with one if it could differ from it at another.
    """

    height: int = count()
    width: int = count()


class Branching(Layer, ABC):
    """A layer that holds others, and joins two branches.

    Its methods get the first branch's output as x, and the second's as `other`, with `dother`.
    """

    @property
    @abstractmethod
    def branches(self) -> Mapping[str, Sequence[Item]]:
        """The two, in the order of joining, by their names in keys. An empty one is x itself."""

    @abstractmethod
    def joined_shape(self, first: Shape, second: Shape) -> Shape:
        """The shape of its output, from those of the two branches."""


def check_items(owner: str, items: Iterable[Item], optional: bool = False) -> tuple[Item, ...]:
    items = tuple(items)
    if not items and not optional:
        raise UsageError(f"{owner} needs at least one layer")
    for index, item in enumerate(items):
        if not isinstance(item, Item):
            hint = f"Write {owner}(*layers)." if isinstance(item, list | tuple) else ""
            hint = f"Write {item.__name__}()." if isinstance(item, type) else hint
            raise UsageError(f"item {index} of {owner}, {item!r}, is not a layer. {hint}")
    level, depth = list(items), 0
    while level:
        level, depth = [inner for item in level for _, inner in inside(item)], depth + 1
    if depth > MAX_NESTING:
        raise UsageError(
            f"layers may be nested at most {MAX_NESTING} deep. To lengthen a net, write "
            "Sequential(*net, layer)."
        )
    return items


def inside(item: Item) -> list[tuple[str, Item]]:
    """The items that this one holds itself, each with the rest of its position, as in "body.0"."""
    if isinstance(item, Branching):
        branches = item.branches.items()
        return [(f"{name}.{n}", inner) for name, held in branches for n, inner in enumerate(held)]
    return [(str(n), inner) for n, inner in enumerate(item)] if isinstance(item, Sequential) else []


def _walk(position: Position, item: Item) -> Iterator[tuple[Position, Item]]:
    for rest, inner in inside(item):
        yield from _walk(f"{position}.{rest}", inner)
    yield position, item
