"""Lays a net's layers out in the order that they run, and works out every shape."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from minnet.backend import Array, Shape
from minnet.errors import UsageError
from minnet.layers.base import Layer, Parameter, check_image
from minnet.layers.sequential import Branching, Item, OnlySize, Position, Reuse, Sequential
from minnet.shapes import ceil_div, shape_text

INPUT = -1  # stands for the net's input, where a layer's index would


@dataclass(eq=False)
class Slot:
    """Where a parameter lies in the flat vector."""

    key: str  # as in state_dict
    parameter: Parameter
    start: int = 0

    @property
    def size(self) -> int:
        return prod(self.parameter.shape)

    def of(self, vector: Array) -> Array:
        return vector[self.start : self.start + self.size].reshape(self.parameter.shape)


@dataclass(eq=False)
class Site:
    """A layer at its place in a net, with its shapes. A join comes after the layers inside it."""

    index: int  # counts the layers in the order that they run
    position: Position
    layer: Layer
    inputs: tuple[int, ...]  # the indices of the layers whose outputs it reads
    input_shape: Shape
    output_shape: Shape
    readers: list[int] = field(default_factory=list)  # the layers that read its output
    undone: "Site | None" = None  # it brings images back to the size of this one's input
    is_undone: bool = False  # a later layer does so for this one, with what this one saves
    slots: dict[str, Slot] = field(default_factory=dict)
    frozen: bool = False  # training leaves its weights as they are

    @property
    def name(self) -> str:
        return f"{self.position}.{self.layer.kind}"

    @property
    def row_scale(self) -> Fraction:
        """The rows that it makes from each row of its input; 0 if it needs whole samples."""
        layer, given, made = self.layer, self.input_shape, self.output_shape
        if layer.reach is None or len(given) < 2:
            return Fraction(0)
        scale = layer.row_scale
        if len(made) == 1:  # a sum over the rows
            return Fraction(layer.reach == 0)
        # A user's reach says nothing of where the rows lie, if they are not in proportion.
        off = abs(made[0] - given[0] * scale)
        in_proportion = len(made) == len(given) and off < max(Fraction(1), scale)
        return scale if in_proportion or not layer.written_by_user else Fraction(0)


@dataclass(frozen=True)
class _Flow:
    """What reaches a layer."""

    source: int  # the index of the layer that made it
    shape: Shape
    halvings: tuple[Site, ...] = ()  # the pools and strides on its way that are not yet undone


class Survey:
    """The `sites` of a net, for samples of this shape. A width of None becomes `outputs`."""

    def __init__(self, net: Sequential, shape: Shape, outputs: int, full_shape: Shape) -> None:
        self.outputs, self.full_shape = outputs, full_shape
        self.sites: list[Site] = []
        self.at: dict[str, Site] = {}  # by position; for a nested Sequential, its last layer
        self._doubles: dict[Shape, Site] = {}  # by size: the latest whose input halves to it
        self._flows = {"input": _Flow(INPUT, shape)}  # by position
        last = self._through(net, "", self._flows["input"]).source
        for site in self.sites:
            if not site.readers and site.index != last:
                raise UsageError(
                    f"layer {site.position}'s output is never used, as a Reuse follows"
                )

    def _through(self, items: Iterable[Item], prefix: str, flow: _Flow) -> _Flow:
        for number, item in enumerate(items):
            position = f"{prefix}{number}" if prefix else number
            if isinstance(item, Sequential):
                flow = self._through(item, f"{position}.", flow)
            elif isinstance(item, Branching):
                ends = [
                    self._through(branch, f"{position}.{name}.", flow)
                    for name, branch in item.branches.items()
                ]
                flow = self._add(item, position, *ends)
            elif isinstance(item, Reuse):
                flow = self._earlier(item.position, position)
            elif isinstance(item, OnlySize):
                _check_size(item, flow.shape)
            elif item.size_of is None:
                flow = self._add(item.sized_for(self.outputs), position, flow)
            elif (size := self._earlier(item.size_of, position).shape[:2]) != flow.shape[:2]:
                check_image(item, flow.shape)
                flow = self._add(item.to_size(flow.shape, size), position, flow)
            self._flows[str(position)] = flow
            if flow.source != INPUT:
                self.at[str(position)] = self.sites[flow.source]
        return flow

    def _earlier(self, wanted: Position, position: Position) -> _Flow:
        if str(wanted) not in self._flows:
            raise UsageError(f"layer {position} refers to {wanted!r}, which is no layer before it")
        return self._flows[str(wanted)]

    def _add(self, layer: Layer, position: Position, *flows: _Flow) -> _Flow:
        flow, index = flows[0], len(self.sites)
        shape, inputs = flow.shape, tuple(one.source for one in flows)
        if index and self.sites[0].layer.takes_tokens and len(shape) == 2:
            layer = layer.for_tokens()
        site = Site(index, position, layer, inputs, shape, shape)
        try:
            _check_reach(layer)
            _check_place(site, self.sites[0] if index else None)
            if isinstance(layer, Branching):
                site.output_shape = layer.joined_shape(shape, flows[1].shape)
            else:
                what = f"{type(layer).__name__}.output_shape, for an input of {shape},"
                site.output_shape = _shape(layer.output_shape(shape), what)
            halvings = self._follow_size(site, flow.halvings)
        except UsageError as error:
            raise UsageError(f"layer {position}: " + str(error)) from None
        for name, parameter in layer.parameters(shape if index else self.full_shape).items():
            site.slots[name] = Slot(f"{position}.{name}", _parameter(layer, name, parameter))
        for source in inputs:
            if source != INPUT:
                self.sites[source].readers.append(index)
        self.sites.append(site)
        return _Flow(index, site.output_shape, halvings)

    def _follow_size(self, site: Site, halvings: tuple[Site, ...]) -> tuple[Site, ...]:
        """Give a layer that undoes a halving its size. Returns the halvings that are left."""
        layer, size = site.layer, site.input_shape[:2]
        if layer.undoes:
            site.undone = _saving_for(site, halvings)
            site.undone.is_undone = True
            halvings = halvings[: halvings.index(site.undone)]
        elif layer.undoes is not None:
            # Sizes alone cannot tell how often a single pixel was halved, so halvings come first.
            site.undone = self._doubles.get(size)
            if halvings and _halved(halvings[-1].input_shape) == size:
                site.undone, halvings = halvings[-1], halvings[:-1]
        elif layer.stride == 2 and layer.row_scale < 1:
            halvings = (*halvings, site)
        if site.undone:
            site.output_shape = (*site.undone.input_shape[:2], site.output_shape[2])
        if len(site.input_shape) == 3 and size != (1, 1):
            self._doubles[_halved(size)] = site
        return halvings


def _halved(shape: Shape) -> Shape:
    return (ceil_div(shape[0], 2), ceil_div(shape[1], 2))


def _saving_for(site: Site, halvings: tuple[Site, ...]) -> Site:
    """The innermost open halving that saves what this site's layer takes, as a pool does."""
    layer, name = site.layer, type(site.layer).__name__
    wanted = set(layer.undoes or ())
    saving = (s for s in reversed(halvings) if wanted <= set(s.layer.saves(s.input_shape)))
    pool = next(saving, None)
    if pool is None:
        raise UsageError(f"{name} has no MaxPool before it to undo")
    if pool.layer.reach != layer.reach or pool.layer.written_by_user > layer.written_by_user:
        raise UsageError(
            f"{name} undoes only the built-in 2x2 pool, and layer {pool.position} is "
            f"{pool.layer!r}. Use Upsample()."
        )
    if pool.output_shape != site.input_shape:
        raise UsageError(
            f"{name} gets shape {site.input_shape}, but the {type(pool.layer).__name__} that it "
            f"undoes (layer {pool.position}) gave {pool.output_shape}"
        )
    return pool


def _check_place(site: Site, first: Site | None) -> None:
    layer, name = site.layer, type(site.layer).__name__
    if first and (layer.takes_tokens or (first.layer.takes_tokens and INPUT in site.inputs)):
        raise UsageError("only a net's first layer can take the tokens")
    if layer.tied and not (first and first.layer.takes_tokens):
        raise UsageError(f"{name} needs a net that begins with Embedding(width)")
    if first and layer.tied and (width := first.output_shape[-1]) != site.input_shape[-1]:
        raise UsageError(f"{name} needs the embedding's width, {width}, not {site.input_shape[-1]}")


def _check_size(only: OnlySize, shape: Shape) -> None:
    if shape[:2] != (size := (only.height, only.width)):
        raise UsageError(
            f"this net takes only images of {shape_text(size)}, not {shape_text(shape[:2])}. If it "
            "came from a PyTorch module, that works out sizes in a way that minnet cannot follow: "
            "put the weights back with to_torch(module), and build from that at the new size."
        )


def _check_reach(layer: Layer) -> None:
    name, reach, stride = type(layer).__name__, layer.reach, layer.stride
    if reach is not None and (type(reach) is not int or reach < 0):
        raise UsageError(
            f"{name}.reach is the rows that it sees above and below a pixel: a whole number from 0 "
            f"up, or None for the whole image, not {reach!r}"
        )
    if reach is not None and (type(stride) is not int or stride < 1):
        raise UsageError(f"{name}.stride must be a whole number from 1 up, not {stride!r}")


def _parameter(layer: Layer, name: str, given: object) -> Parameter:
    what = f"{type(layer).__name__}'s parameter {name!r}"
    if not isinstance(given, Parameter):
        raise UsageError(f"{what} must be a minnet.layers.Parameter(shape, mean=, std=)")
    if not given.trained and not hasattr(layer, "prepare"):
        raise UsageError(f"{what} must be trained, unless a `prepare` writes new_{name}")
    return replace(given, shape=_shape(given.shape, what))


def _shape(given: Any, what: str) -> Shape:
    sizes = given if isinstance(given, tuple | list) else (given,)
    if not sizes or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise UsageError(f"{what} must give a shape of positive whole numbers, not {given!r}")
    return tuple(map(int, sizes))
