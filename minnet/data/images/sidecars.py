"""Where on Earth an image lies, and what else map programs keep in files beside it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from minnet.data.images.files import PathLike
from minnet.errors import DataError

Tag = tuple[int, int, int, Any]  # of a TIFF: code, type, count, value

# GeoTIFF's scale, control points, matrix and coordinate system; a satellite camera's polynomials.
PLACE_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
PLACE_ENDINGS = (".prj", ".tab", ".rpb", "_rpc.txt")  # in place of the image's extension
PLACE_ELEMENTS = ("SRS", "GeoTransform", "GCPList")  # of GDAL's .aux.xml
PLACE_DOMAINS = ("RPC", "GEOLOCATION", "xml:ESRI")  # of its Metadata elements
WORLD, AUXILIARY = "world file", ".aux.xml"


@dataclass(frozen=True)
class Position:
    """It holds for any image of the same size, so it is copied and never interpreted."""

    image: Path
    tags: tuple[Tag, ...]
    sidecars: dict[str, bytes]  # by ending

    def __bool__(self) -> bool:
        return bool(self.tags or self.sidecars)

    def beside(self, other: Path) -> dict[Path, bytes]:
        """The files that put an `other` image in this place, less any that the two share."""
        special = {WORLD: _world_endings(other.suffix)[0], AUXILIARY: other.suffix + AUXILIARY}
        shared = other.resolve().with_suffix("") == self.image.resolve().with_suffix("")
        old, new = (b'"%b"' % os.fsencode(file.name) for file in (self.image, other))  # in a .tab
        return {
            other.with_name(other.stem + special.get(ending, ending)): text.replace(old, new)
            for ending, text in self.sidecars.items()
            if ending in special or not shared
        }


def find_position(path: PathLike, tags: tuple[Tag, ...]) -> Position:
    stem, extension = os.path.splitext(path)
    spellings = {WORLD: _world_endings(extension)} | {end: [end] for end in PLACE_ENDINGS}
    sidecars = {}
    for kind, endings in spellings.items():
        names = (stem + case(ending) for ending in endings for case in (str.lower, str.upper))
        if found := next(filter(os.path.isfile, names), None):
            sidecars[kind] = Path(found).read_bytes()
    auxiliary = _auxiliary(path)  # its statistics and no-data value are not those of a mask
    auxiliary[:] = [
        one for one in auxiliary if one.tag in PLACE_ELEMENTS or one.get("domain") in PLACE_DOMAINS
    ]
    if len(auxiliary):
        sidecars[AUXILIARY] = ElementTree.tostring(auxiliary, "utf-8")
    return Position(Path(path), tags, sidecars)


def declared_no_data(path: PathLike) -> list[str]:
    """The no-data values in an image's .aux.xml, which take the place of its own."""
    return [element.text or "" for element in _auxiliary(path).iter("NoDataValue")]


def _world_endings(extension: str) -> list[str]:
    """For .png: .pgw, .pngw and .wld."""
    return [f".{extension[1:2]}{extension[-1:]}w", extension + "w", ".wld"]


def _auxiliary(path: PathLike) -> ElementTree.Element:
    file = os.fspath(path) + AUXILIARY
    if not os.path.isfile(file):
        return ElementTree.Element("PAMDataset")
    try:
        return ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise DataError(f"{file} is damaged ({error}). Replace or remove it") from error
