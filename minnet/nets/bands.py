"""Decides whether a net takes its images in bands of rows, and how many rows a band has.

Bands change the order of sums, and so the rounding. Like grains, they therefore depend on shapes
alone, and never on the budget. engine/bands.py says how they are run.
"""

from dataclasses import dataclass
from fractions import Fraction
from math import lcm, prod

from minnet.backend import Backend
from minnet.nets.network import Network
from minnet.nets.sites import INPUT, Site
from minnet.shapes import ceil_div

LARGE = 4  # an image is banded if one of its tensors is more than so many chunks large
LEAST_GAIN = 4  # and if what must stay whole is smaller than that by at least this factor
USUAL_ROWS = 32  # with fewer, the small images deep in a net fill their tiles poorly


@dataclass(frozen=True)
class Bands:
    """The rows in one band of a net's input, and of its output. 0 stands for the whole."""

    rows: int = 0
    output_rows: int = 0


def choose_bands(
    network: Network, xp: Backend, asked: int | None = None, layers: int | None = None
) -> Bands:
    """For the first `layers` layers. `asked` is the user's `band_rows`."""
    sites = network.sites[:layers]
    scales = _scales(sites) if len(network.input_shape) == 3 else {}
    banded = [site for site in sites if site.index in scales]
    if not banded:
        return Bands()
    height, item = network.input_shape[0], network.dtype.itemsize
    unit = lcm(*(scale.denominator for scale in scales.values()))  # whole rows at every size
    if asked:
        rows = ceil_div(asked, unit) * unit
    else:
        widest = item * max(map(_elements, banded))
        whole = item * max((_elements(s) for s in sites if s.index not in scales), default=0)
        if widest <= max(LARGE * xp.chunk_bytes, LEAST_GAIN * whole - 1):
            return Bands()
        rows = unit * max(2, ceil_div(USUAL_ROWS, unit))
        while 2 * rows * widest <= xp.chunk_bytes * height:
            rows *= 2
    if rows >= height:
        return Bands()
    last = sites[-1]
    return Bands(rows, int(rows * scales.get(last.index, 0)) if _is_image(last) else 0)


def in_the_way(network: Network) -> Site | None:
    """The first layer of the user's that gets an image and has not said how far it reaches."""
    layers = (site for site in network.sites if site.layer.written_by_user)
    return next((s for s in layers if len(s.input_shape) == 3 and s.layer.reach is None), None)


def _scales(sites: list[Site]) -> dict[int, Fraction]:
    """By the index of each layer that can take bands: its output's rows for a row of the input.

    Empty if some layer would have to join a band to a whole image.
    """
    scales, images = {INPUT: Fraction(1)}, {INPUT: Fraction(1)}
    for site in sites:
        given = {images.get(index) for index in site.inputs}
        if site.undone and site.layer.undoes:
            given.add(images.get(site.undone.index))
        if len(given) > 1:
            return {}
        scale, factor = given.pop(), site.row_scale
        if scale and factor:
            scales[site.index] = scale * factor
            if _is_image(site):
                images[site.index] = scale * factor
    return scales


def _is_image(site: Site) -> bool:
    return len(site.output_shape) == 3


def _elements(site: Site) -> int:
    return max(prod(site.input_shape), prod(site.output_shape))
