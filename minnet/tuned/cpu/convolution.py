"""Chooses each convolution's algorithm.

Algorithms round differently, so the choice may depend on shapes and on nothing else.
"""

from minnet.layers import Upsample
from minnet.nets.builder import Builder, Node
from minnet.tuned.chains import absorbing
from minnet.tuned.convolution import Convolution, Pointwise, keeps_size, windows_of
from minnet.tuned.cpu.columns import Columns
from minnet.tuned.cpu.staged import Staged
from minnet.tuned.cpu.strips import Strips
from minnet.tuned.cpu.tiled import Tiled
from minnet.tuned.winograd import Transform

TILES = {3: (2, 4, 5, 6), 5: (4, 8), 7: (4, 8)}  # by kernel size: the output tiles worth trying
FEWEST_CHANNELS = 8  # with fewer inputs there are too few products to repay the transforms
NARROW = 24  # C K / (C + K), up to which transforming across costs more than it saves
WIDE = 2**16  # C K, from which the products outweigh all else
FEW_TILES = 256  # an image with no more than this is not worth cutting up for such filters


def quickest(graph: Builder, node: Node) -> Convolution:
    """The algorithm with the lowest estimated cost."""
    if keeps_size(windows := windows_of(node)) and windows.size == 1:
        return Pointwise(graph, node)
    columns = Columns(graph, node)
    tiles = [tile for tile in _tiles(node) if tile % 2 == 0 or Upsample not in node.absorbed]
    tilings = [_tiling(graph, node, Transform(tile, windows.size)) for tile in tiles]
    best = min(tilings, key=lambda tiled: tiled.estimate, default=None)
    return best if best and (node.other or best.estimate < columns.cost) else columns


def _tiles(conv: Node) -> tuple[int, ...]:
    """The sizes that are worth considering."""
    size, _, channels, _ = conv.weights["weight"].shape
    if channels < FEWEST_CHANNELS or size == 1 or not keeps_size(windows_of(conv)):
        return ()
    return TILES.get(size, (size + 1,))


def _tiling(graph: Builder, node: Node, transform: Transform) -> Tiled:
    channels, outputs = node.weights["weight"].shape[2:]
    if transform.kernel == 3 and channels * outputs <= NARROW * (channels + outputs):
        return Strips(graph, node, transform)
    tiled = Tiled(graph, node, transform)
    few = tiled.tiles <= FEW_TILES and not node.x.band_rows
    return Staged(graph, node, transform) if few and channels * outputs >= WIDE else tiled


def read_both_branches(graph: Builder, skip: Node, conv: Node) -> list[Node] | None:
    """Tiles can read a Skip's two branches where they lie, so that they are never joined."""
    if not _tiles(conv):
        return None
    conv.inputs = skip.inputs
    return [absorbing(conv, skip)]


def upsample_in_tiles(graph: Builder, upsample: Node, conv: Node) -> list[Node] | None:
    """Repeating pixels is linear, so the second branch's own matrices can do it."""
    is_cropped = any(side % 2 for side in upsample.output_shape[:2])
    # In bands, a larger filter would need different halos at the two sizes.
    same_halo = not graph.banded or windows_of(conv).size == 3
    repeats = upsample.site.layer.reach == 0
    if conv.inputs[1:] != (upsample.output,) or is_cropped or not same_halo or not repeats:
        return None
    conv.inputs = (conv.inputs[0], *upsample.inputs)
    return [absorbing(conv, upsample)]
