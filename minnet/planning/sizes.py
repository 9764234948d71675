"""Plans for images of mixed sizes: one arena, in which each size has a program of its own.

The plan shows the size that needs most. Another size's program is written when its image comes,
and is known by then to fit.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from minnet.advice import advice
from minnet.engine import Planner, Tensor, packed_peak
from minnet.errors import DataError
from minnet.nets import Network
from minnet.planning.inputs import Samples, Size
from minnet.shapes import shape_text

Tables = dict[str, Tensor]
PlannerFor = Callable[[Size, Tables], Planner]  # it adds the constants that it needs to the tables


@dataclass(frozen=True)
class Survey:
    """`neediest` needs the most room, and `for_tables` between them need every constant."""

    neediest: Size
    for_tables: list[Size]


# A refusal plans many variations of a run, and with many sizes each survey takes seconds.
_surveys: WeakKeyDictionary[Samples, dict[Hashable, Survey]] = WeakKeyDictionary()


def survey(source: Samples, planner_for: PlannerFor, key: Hashable) -> Survey:
    """Plan every size of image. `key` stands for all else that the planners depend on."""
    known = _surveys.setdefault(source, {})
    if key not in known:
        known[key] = _survey(sorted(source.sizes(), reverse=True), planner_for)
    return known[key]


def _survey(sizes: list[Size], planner_for: PlannerFor) -> Survey:
    tables: Tables = {}
    bounds, for_tables = {}, []
    for size in sizes:
        before = [table.size for table in tables.values()]
        bounds[size] = planner_for(size, tables).quick_bound()
        if before != [table.size for table in tables.values()]:
            for_tables.append(size)
    # Packing well is slow, so stop at the first size whose rough bound is already covered.
    neediest, most = sizes[0], 0
    for size in sorted(sizes, key=lambda size: -bounds[size]):
        if bounds[size] <= most:
            break
        if (least := packed_peak(planner_for(size, tables).leanest())) > most:
            neediest, most = size, least
    return Survey(neediest, for_tables)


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
