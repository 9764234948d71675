"""Drawing the shapes that labelling tools save in place of a mask."""

import base64
import io
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minnet.data.dataset import IGNORED, Array
from minnet.data.images.raster import Raster, array_raster, check_pixels, reading
from minnet.data.windows import Size
from minnet.errors import DataError

UNSURE = "__ignore__"  # labelme's label for void
LINE_WIDTH, POINT_RADIUS = 10, 5  # in pixels, as labelme draws them


class Shape(NamedTuple):
    """The kinds are labelme's, and these, whose `points` are measured from pixels' corners:

    "area" has rings of points, with holes where they overlap. "box" and "oval" have two corners.
    "rows" and "columns" have two corners, and as `data` the runs of 0 and 1 between them.
    """

    label: str
    kind: str
    points: Any
    data: Any = None


def draw(path: str, drawing: bytes, names: Mapping[int, str]) -> Raster:
    """The shapes in order, each with the value that its label has in `names`."""
    from PIL import Image, ImageDraw

    values = {UNSURE: IGNORED} | {name: value for value, name in names.items()}
    sides, shapes = json.loads(drawing)
    check_pixels(path, size := Size(*sides))
    narrow = max(names) < 256 and all(values.get(shape[0], 0) >= 0 for shape in shapes)
    image = Image.new("L" if narrow else "I", (size.width, size.height))
    with reading(path):
        for shape in map(Shape._make, shapes):
            _draw(ImageDraw.Draw(image), shape, values.get(shape.label, 0), size, path)
    raster = array_raster(path, np.asarray(image))
    raster.held_bytes = 12 * size.pixels  # Pillow's copy, and a shape as large as the image
    return raster


def _draw(pen: Any, shape: Shape, value: int, size: Size, path: str) -> None:
    from PIL import Image

    def paste(corner: Iterable[float], patch: Array) -> None:
        if patch.size:
            pen.bitmap(tuple(map(int, corner)), Image.fromarray(patch > 0), fill=value)

    kind = shape.kind
    if kind == "area":
        return paste(*_inside(shape.points, size))
    points = [(float(x), float(y)) for x, y in shape.points]
    (left, top), (right, bottom) = np.min(points, axis=0), np.max(points, axis=0)
    if kind == "box":
        paste(*_inside([[left, top, right, top, right, bottom, left, bottom]], size))
    elif kind in ("rows", "columns"):
        sides = (int(bottom - top), int(right - left))
        runs = _run_lengths(shape.data) if isinstance(shape.data, str) else shape.data
        check_pixels(path, filled := Size(*sides) if kind == "rows" else size)
        if sum(runs) != filled.pixels or sides != filled:
            raise ValueError(f"the run lengths of a {shape.label} do not fill {filled}")
        flat = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        paste((left, top), flat.reshape(sides, order="C" if kind == "rows" else "F"))
    elif kind in ("polygon", "oriented_rectangle") or (kind == "rectangle" and len(points) == 4):
        pen.polygon(points, fill=value, outline=value)
    elif kind in ("rectangle", "oval"):  # from any corner to the opposite one
        (pen.ellipse if kind == "oval" else pen.rectangle)([left, top, right, bottom], fill=value)
    elif kind in ("circle", "point"):
        (x, y), radius = points[0], math.dist(*points) if kind == "circle" else POINT_RADIUS
        pen.ellipse([x - radius, y - radius, x + radius, y + radius], fill=value)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=value, width=LINE_WIDTH)
    elif kind == "mask":  # a small PNG, placed at the first point
        patch = Image.open(io.BytesIO(base64.b64decode(shape.data)), formats=["PNG"])
        paste(points[0], np.asarray(patch))
    else:
        raise DataError(f"{path} has a shape of the kind {kind!r}. Draw it as a polygon instead")


def _inside(rings: list[Any], size: Size) -> tuple[tuple[int, int], Array]:
    """A patch's corner, and which of its pixels have their centres inside, by the even-odd rule.

    Pillow would add the pixels that the outline touches.
    """
    corners = [np.reshape(ring, (-1, 2)) - 0.5 for ring in rings]  # so that centres are whole
    x0, y0, x1, y1 = np.vstack([np.c_[ring, np.roll(ring, -1, 0)] for ring in corners]).T
    left, right = np.ceil([x0.min(), x0.max()]).clip(0, size.width).astype(int)
    first, last = np.ceil(np.sort([y0, y1], axis=0)).clip(0, size.height).astype(int)
    # Each edge crosses the rows from first to last, and flips all that lies to its right.
    edge = np.repeat(np.arange(len(x0)), last - first)
    rows = np.arange(len(edge)) - np.cumsum(last - first)[edge] + last[edge]
    x = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    flips = np.zeros((last.max() - first.min(), right - left + 1), np.uint8)
    np.add.at(flips, (rows - first.min(), np.ceil(x).clip(left, right).astype(int) - left), 1)
    return (left, first.min()), flips.cumsum(axis=1, dtype=np.uint8)[:, :-1] % 2


def _run_lengths(text: str) -> list[int]:
    """COCO packs signed numbers 5 bits to a letter; from the fourth on they are differences."""
    runs: list[int] = []
    number = shift = 0
    for digit in (ord(letter) - ord("0") for letter in text):
        number, shift = number | (digit & 31) << shift, shift + 5
        if not digit & 32:  # the number's last letter, whose highest bit is its sign
            number -= (digit & 16) << (shift - 4)
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
