"""Where on Earth an image lies, and what else map programs keep in files beside it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import PathLike, Paths
from minnet.errors import DataError

Tag = tuple[int, int, int, Any]  # of a TIFF: code, type, count, value

# GeoTIFF's scale, control points, matrix and coordinate system; a satellite camera's polynomials.
SCALE, POINTS, MATRIX = 33550, 33922, 34264
PLACE_TAGS = (SCALE, POINTS, MATRIX, 34735, 34736, 34737, 50844)
PLACE_ENDINGS = (".prj", ".tab", ".rpb", "_rpc.txt")  # in place of the image's extension
PLACE_ELEMENTS = ("SRS", "GeoTransform", "GCPList")  # of GDAL's .aux.xml
PLACE_DOMAINS = ("RPC", "GEOLOCATION", "xml:ESRI")  # of its Metadata elements
WORLD, AUXILIARY = "world file", ".aux.xml"


@dataclass(frozen=True)
class Position:
    """It holds for any image of the same size, so it is copied as it stands."""

    image: Path
    tags: tuple[Tag, ...]
    sidecars: dict[str, bytes]  # by ending

    def __bool__(self) -> bool:
        return bool(self.tags or self.sidecars)

    def beside(self, other: Path) -> dict[Path, bytes]:
        """The files that put an `other` image in this place, less any that the two share."""
        special = {WORLD: _world_endings(other)[0], AUXILIARY: other.suffix + AUXILIARY}
        shared = other.resolve().with_suffix("") == self.image.resolve().with_suffix("")
        old, new = (b'"%b"' % os.fsencode(file.name) for file in (self.image, other))  # in a .tab
        return {
            other.with_name(other.stem + special.get(ending, ending)): text.replace(old, new)
            for ending, text in self.sidecars.items()
            if ending in special or not shared
        }

    def grid(self) -> Array | None:
        """The (2, 3) matrix from a pixel's (column, row, 1) to the map's x and y, if it has one.

        The formats disagree by half a pixel, on whether that is the pixel's corner or its centre.
        """
        values, grid = {code: value for code, _, _, value in self.tags}, None
        auxiliary = ElementTree.fromstring(self.sidecars.get(AUXILIARY, b"<none/>"))
        with suppress(ValueError):  # what cannot be understood says nothing
            if text := auxiliary.findtext("GeoTransform"):
                grid = np.array(text.split(","), float).reshape(2, 3)[:, [1, 2, 0]]
            elif MATRIX in values:
                grid = np.reshape(values[MATRIX], (4, 4))[:2, [0, 1, 3]]
            elif SCALE in values and POINTS in values:
                (across, down, *_), (column, row, _, x, y, _) = values[SCALE], values[POINTS]
                grid = np.array([[across, 0, x - column * across], [0, -down, y + row * down]])
            elif WORLD in self.sidecars:
                grid = np.array(self.sidecars[WORLD].split(), float).reshape(3, 2).T
        unset = grid is None or not grid[:, :2].any() or (abs(grid) == np.eye(2, 3)).all()
        return None if unset else grid


def find_position(path: PathLike, tags: tuple[Tag, ...]) -> Position:
    stem, sidecars = os.path.splitext(path)[0], {}
    spellings = {end: [end] for end in PLACE_ENDINGS} | {WORLD: _world_endings(path)}
    for kind, endings in spellings.items():
        names = (stem + case(ending) for ending in endings for case in (str.lower, str.upper))
        if name := next((name for name in names if os.access(name, os.R_OK)), None):
            sidecars[kind] = Path(name).read_bytes()
    auxiliary = _auxiliary(path)  # its statistics and no-data value are not those of a mask
    auxiliary[:] = [
        one for one in auxiliary if one.tag in PLACE_ELEMENTS or one.get("domain") in PLACE_DOMAINS
    ]
    if len(auxiliary):
        sidecars[AUXILIARY] = ElementTree.tostring(auxiliary, "utf-8")
    return Position(Path(path), tags, sidecars)


def has_grid_files(paths: Paths) -> bool:
    """Whether the images' folders hold any file that may give a `grid`."""
    folders = {paths.name(index).rpartition("/")[0] for index in range(len(paths))}
    names = (name for folder in folders for name in os.listdir(os.path.join(paths.root, folder)))
    return any(name.lower().endswith(("w", ".wld", AUXILIARY)) for name in names)


def declared_no_data(path: PathLike) -> list[str]:
    """The no-data values in an image's .aux.xml, which take the place of its own."""
    if not len(auxiliary := _auxiliary(path)):
        return []
    color = auxiliary.findtext("Metadata/MDI[@key='NODATA_VALUES']", "").split()
    return color or [element.text or "" for element in auxiliary.iter("NoDataValue")]


def _world_endings(path: PathLike) -> list[str]:
    """For .png: .pgw, .pngw and .wld."""
    extension = os.path.splitext(path)[1]
    return [f".{extension[1:2]}{extension[-1:]}w", extension + "w", ".wld"]


def _auxiliary(path: PathLike) -> ElementTree.Element:
    file = os.fspath(path) + AUXILIARY
    if not os.access(file, os.F_OK):
        return ElementTree.Element("PAMDataset")
    try:
        return ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise DataError(f"{file} is damaged ({error}). Replace or remove it") from error
