"""Plans for images of mixed sizes: one arena, in which each size has a program of its own.

The plan shows the size that needs most. Another size's program is written when its image comes,
and is known by then to fit.
"""

from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import numpy as np

from minnet.advice import advice
from minnet.engine import Planner, Tensor
from minnet.errors import DataError, UsageError
from minnet.nets import Network
from minnet.planning.inputs import Samples, Size
from minnet.shapes import shape_text

USUAL_CROP = (256, 256)  # the largest that a message suggests

Tables = dict[str, Tensor]
PlannerFor = Callable[[Size, Tables], Planner]  # it adds the constants that it needs to the tables

# A refusal plans many variations of a run, and going through many sizes takes seconds each time.
_found: WeakKeyDictionary[Samples, dict[Hashable, list[Size]]] = WeakKeyDictionary()


def sizes_to_plan(source: Samples, planner_for: PlannerFor, key: Hashable) -> list[Size]:
    """Some that between them need every constant, and last the one that needs the most room.

    `key` stands for all else that the planners depend on.
    """
    known = _found.setdefault(source, {})
    if key in known:
        return known[key]
    tables: Tables = {}
    bounds, for_tables = {}, []
    for size in sorted(source.sizes(), reverse=True):
        before = [table.size for table in tables.values()]
        bounds[size] = planner_for(size, tables).quick_bound()
        if before != [table.size for table in tables.values()]:
            for_tables.append(size)
    # Packing well is slow, so skip the sizes whose rough bound is already covered.
    most = 0
    for size in sorted(bounds, key=lambda size: -bounds[size]):
        if bounds[size] > most and (least := planner_for(size, tables).leanest().peak) > most:
            neediest, most = size, least
    known[key] = [*for_tables, neediest]
    return known[key]


def network_at(network: Network, source: Samples, size: Size) -> Network:
    """The same net and weights, for those of the source's images that have this size."""
    shape = (*size, network.input_shape[-1])
    resized = Network(network.net, shape, network.outputs, network.dtype, network.frozen_layers)
    problem = None
    if [slot.parameter for slot in resized.slots] != [slot.parameter for slot in network.slots]:
        problem = f"the net's weights are sized for {shape_text(network.input_shape[:2])}"
    elif len(source.y_shape or ()) > 1:
        given, wanted = map(shape_text, (resized.output_shape[:2], source.target_size(size)))
        problem = None if given == wanted else f"the net makes {given} of them, not {wanted}"
    if problem:
        raise DataError(
            f"some of these images are {shape_text(size)}, and {problem}. Give them one "
            + advice("size")
            + ", or use a net that takes any, such as unet(...)."
        )
    return resized


def check_one_size(source: Samples) -> None:
    if source.own_sizes:
        height, width = np.min([*source.sizes(), USUAL_CROP], axis=0)
        raise UsageError(
            "a batch needs images of one size, and these keep their own. Train on crops, as with "
            + advice("augment", f"crop:{height}x{width}")
            + "; validation and prediction still take each image whole."
        )
