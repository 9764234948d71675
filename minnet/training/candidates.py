"""The nets that folds choose among, and the mean of several dense nets as one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from minnet import layers
from minnet.backend import Array
from minnet.layers.sequential import Branching
from minnet.model.explaining import is_table, read_rows
from minnet.nets import Network, Sequential
from minnet.nets.sites import Site
from minnet.optim import LM, SCG, Optimizer
from minnet.optim.lm import is_quick
from minnet.training.automatic import MOST_ROWS
from minnet.training.request import Training

State = dict[str, Array]  # weights, as in `Model.state_dict`

WIDTH = 32
FEW_COLUMNS = 12  # get six soft steps each; more get four, or what there is room for
MOST_STEPS = 256


@dataclass(frozen=True)
class Candidate:
    name: str
    network: Network
    optimizer: Optimizer
    fixed: State = field(default_factory=dict)  # a first layer that is frozen, and alike in all
    eligible: bool = True  # to be the model; otherwise it is only there to be compared with


def candidates(request: Training) -> list[Candidate]:
    """Simplest first. For a table the first is linear."""
    recipe, given, optimizer = request.recipe, request.network, request.recipe.optimizer
    found = [Candidate("the net as given", given, optimizer)]
    if not is_table(request.schema):
        return found

    def sized(items: Sequence[Any], fixed: State) -> Network:
        network = Network(Sequential(*items), given.input_shape, given.outputs, given.dtype)
        return network.freezing([0] if fixed else None)

    free = recipe.net_shape == "any" and not (request.start or given.frozen_layers)
    may_be_bayes = (
        "optimizer" in request.chosen and optimizer.whole_set and recipe.net_shape != "same"
    )
    quick = is_quick(given.trained, len(request.source) * given.outputs)
    bayes = [Candidate("the net as given", given, LM(bayes=True))]
    bayes *= may_be_bayes and quick and not request.objection_to_lm
    if free and not optimizer.needs_jacobian:
        own = [site.layer for site in given.sites if _is_activation(site)]
        first = next((layer for layer in own if not layer.is_random), layers.Tanh())
        second = layers.ReLU() if first == layers.Tanh() else first  # another is the user's choice
        shallow = [layers.Dense(WIDTH), first, layers.Dense()]
        deep = [layers.Dense(WIDTH), second, layers.Dense(WIDTH), second, layers.Dense()]
        shapes: dict[str, tuple[list[Any], State]] = {f"{WIDTH} units": (shallow, {})}
        if steps := soft_steps(request):
            front = [layers.Dense(len(steps["bias"])), layers.Tanh()]
            beside = [layers.Skip(*front), *shallow], _under("0.body.0.", steps)
            shapes[f"{WIDTH} units on steps"] = beside
            shapes[f"{WIDTH} x {WIDTH} units on steps"] = [*front, *deep], _under("0.", steps)
        else:
            shapes[f"{WIDTH} x {WIDTH} units"] = deep, {}
        found = [
            Candidate(name, sized(items, fixed), optimizer, fixed)
            for name, (items, fixed) in shapes.items()
        ]
        bayes = [replace(one, name=f"{given.sites[0].output_shape[0]} units") for one in bayes]
    linear = Candidate("linear", sized([layers.Dense()], {}), SCG(), eligible=free)
    return [linear, *found, *bayes]


def soft_steps(request: Training) -> State:
    """A first layer whose tanh units each rise between two neighbouring quantiles of one column.

    A net then bends, or jumps, along one column as easily as a tree does. This is a smooth form
    of the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (arXiv:2203.05556).
    """
    rows, columns = len(request.source), request.network.input_shape[0]
    count = min(6 if columns <= FEW_COLUMNS else 4, MOST_STEPS // columns)
    if count < 2:
        return {}
    x, _ = read_rows(request.source, np.arange(0, rows, -(-rows // MOST_ROWS)))
    weights, biases = [], []
    for unit, column in zip(np.eye(columns), x.T.astype(np.float64), strict=True):
        edges = np.unique(np.quantile(column, np.linspace(0, 1, count + 1), method="nearest"))
        for low, high in pairwise(edges):
            if high - low > 1e-4 * max(abs(low), abs(high), 1e-4):  # and not by rounding alone
                weights.append(unit * 2 / (high - low))  # tanh is given -1 at low, and 1 at high
                biases.append(-(high + low) / (high - low))
    return {"weight": np.array(weights), "bias": np.array(biases)} if weights else {}


def _is_activation(site: Site) -> bool:
    """Whether it treats each unit alone. Of a user's layer, that is known only between rows."""
    layer, unchanged = site.layer, site.input_shape == site.output_shape
    return layer.cheap and unchanged and not (site.slots or layer.written_by_user)


def can_be_averaged(candidate: Candidate) -> bool:
    """Whether it is a plain row of dense layers and activations, after any fixed layer."""
    network, dense = candidate.network, (layers.Dense, layers.Flatten)
    after_fixed = range(bool(candidate.fixed), len(network.net))
    if any(isinstance(network.net[at], Sequential | Branching) for at in after_fixed):
        return False
    sites = [network.site_at(at) for at in after_fixed]
    plain = all(type(site.layer) in dense or _is_activation(site) for site in sites)
    return plain and type(sites[-1].layer) is layers.Dense


def mean_network(members: Sequence[Candidate], count: int) -> Network:
    """With room for `count` nets of each member: of one, or of two whose outputs are added."""
    first, *second = (_widened(member, count) for member in members)
    net = Sequential(layers.Residual(*first, shortcut=second[0])) if second else Sequential(*first)
    like = members[0].network
    return Network(net, like.input_shape, like.outputs, like.dtype)


def mean_weights(members: Sequence[Candidate], nets: Sequence[list[State]]) -> State:
    """With which `mean_network` gives the mean of these nets' raw outputs."""
    places = ("0.body.", "0.shortcut.") if len(members) > 1 else ("",)
    state: State = {}
    for place, member, own in zip(places, members, nets, strict=True):
        state |= _under(place, _side_by_side(member, own, share=1 / len(members)))
    return state


def _under(position: str, state: State) -> State:
    return {position + key: values for key, values in state.items()}


def _widened(candidate: Candidate, count: int) -> list[Any]:
    """The layers of `count` nets side by side. They share a fixed first layer, and the last."""
    network, items = candidate.network, list(candidate.network.net)
    for at, layer in enumerate(items[:-1]):
        if isinstance(layer, layers.Dense) and f"{at}.weight" not in candidate.fixed:
            items[at] = layers.Dense(count * (layer.units or network.outputs))
    return items


def _side_by_side(candidate: Candidate, nets: list[State], share: float) -> State:
    """The weights with which those layers give a `share` of the nets' mean."""
    count, state = len(nets), dict(candidate.fixed)
    names = [key.removesuffix("weight") for key in nets[0] if key.endswith("weight")]
    names = [name for name in names if name + "weight" not in state]
    for name in names:
        weights, biases = (
            np.stack([net[name + key] for net in nets]) for key in ("weight", "bias")
        )
        _, units, inputs = weights.shape
        if name != names[0]:  # each net reads only its own units of the layer before
            blocks = np.zeros((count, units, count, inputs), weights.dtype)
            blocks[range(count), :, range(count)] = weights
            weights = blocks.reshape(count, units, -1)
        if name == names[-1]:
            weights, biases = share * weights.mean(axis=0), share * biases.mean(axis=0)
        state[name + "weight"] = weights.reshape(-1, weights.shape[-1])
        state[name + "bias"] = biases.reshape(-1)
    return state
