"""Listing a mask for each sample: a page of a file, or the shapes that a file gives the image."""

import json
from collections.abc import Mapping
from pathlib import Path

from minnet.advice import advice
from minnet.data.images.annotations import ITS_IMAGE, read_annotations, read_yolo
from minnet.data.images.catalog import Catalog, Reading, is_tiff
from minnet.data.images.colors import read_names
from minnet.data.images.files import ANNOTATION_EXTENSIONS, OTHER_EXTENSIONS, Paths
from minnet.data.images.pages import FIRST_PAGE, Pages, list_pages
from minnet.data.images.pairing import Pairs
from minnet.data.images.shapes import BACKGROUNDS
from minnet.data.images.survey import Survey
from minnet.data.images.tiff import open_tiff
from minnet.errors import DataError
from minnet.notices import announce, counted

YOLO_NAMES = ("classes.txt", "data.yaml", "dataset.yaml", "obj.names")  # here or in a folder above


def guess_pages(pairs: Pairs) -> str:
    """What the first image's pages are, going by how many pages its mask has."""
    image, masks = pairs.images.file(0), len(_pages(pairs.masks.file(0)))
    ways = ("auto", "samples", "channels")
    return next((way for way in ways if len(_pages(image, way)) == masks), "auto")


def _pages(path: str, meaning: str = "samples") -> list[Pages]:
    if path.lower().endswith(ANNOTATION_EXTENSIONS) or not is_tiff(path):
        return [FIRST_PAGE]
    with open_tiff(path) as file:
        return list_pages(path, file, meaning)[0]


def list_masks(
    pairs: Pairs, survey: Survey, known: Mapping[int, str] | None
) -> tuple[Catalog, Mapping[int, str] | None]:
    """The masks of the survey's images, and their values' names: `known`, or else the files'."""
    names: list[str] = []
    places: dict[int, Pages] = {}
    for position, images in enumerate(survey.images_in):
        file, image = pairs.masks.file(position), pairs.images.file(position)
        single = images == 1 and file.lower().endswith(OTHER_EXTENSIONS)  # so it is not opened
        found = [FIRST_PAGE] if single or survey.pages == "first" else _pages(file)
        if len(found) != images:
            cure = "Give a page of the mask for each"
            if len(found) == 1:
                cure += ", or read the image's pages as one with " + advice("pages", "channels")
            elif len(found) == len(_pages(image)):
                cure = "Read each page as a sample with " + advice("pages", "samples")
            raise DataError(
                f"the mask {file} has {counted(len(found), 'page')}, and {image} holds "
                f"{counted(images, 'image')}. " + cure
            )
        places |= {at: pages for at, pages in enumerate(found, len(names)) if pages != FIRST_PAGE}
        names += [pairs.masks.name(position)] * images
    drawings: tuple[bytes, ...] = ()
    if names[0].lower().endswith(ANNOTATION_EXTENSIONS[1:]):
        drawings, listed = _read_shapes(pairs, survey.catalog, known or {})
        known = known or listed
    how = Reading(labels=True, eager=True, former=survey.options.former)
    paths = Paths(pairs.masks.root, names)
    return Catalog(paths, survey.catalog.sizes, places, how, drawings=drawings), known


def _read_shapes(
    pairs: Pairs, images: Catalog, known: Mapping[int, str]
) -> tuple[tuple[bytes, ...], dict[int, str]]:
    """Each image's drawing, as `draw` takes it; and the classes that the files list."""
    names, drawings, kinds = dict[int, str](), [], list[str]()
    if yolo := pairs.masks.name(0).lower().endswith(".txt"):
        names = _yolo_names(pairs.masks.root, known)
    for index in range(len(images.paths)):
        file, size = pairs.masks.file(index), images.size(index)
        if yolo:
            sides, shapes = tuple(size), read_yolo(file, size, names)
        else:
            found, key = pairs.listed.get(pairs.images.name(index)) or (read_annotations(file), "")
            key = key or (ITS_IMAGE if ITS_IMAGE in found.shapes else images.paths[index].name)
            if key not in found.shapes:
                raise DataError(f"{file} does not list the image {key}. Give its labels")
            given = zip(found.sizes.get(key, size), size, strict=True)  # some files leave them out
            sides, shapes = tuple(int(side or own) for side, own in given), found.shapes[key]
            names = names or found.names
        kinds += [shape.kind for shape in shapes]
        drawings.append(json.dumps([sides, shapes], separators=(",", ":")).encode())
    if (boxes := kinds.count("box")) == len(kinds):
        held = "only boxes, as for detecting objects" if boxes else "no shapes"
        raise DataError(f"{file} and its like hold {held}. Export outlines, or masks")
    if boxes:
        announce(f"{pairs.masks.root}: {boxes:,} of the shapes are boxes, and are filled whole.")
    return tuple(drawings), {
        at: name for at, name in names.items() if name.lower() not in BACKGROUNDS
    }


def _yolo_names(folder: Path, known: Mapping[int, str]) -> dict[int, str]:
    """By mask value, which is one more than YOLO's number, as 0 is the background."""
    files = (above / name for above in (folder, *folder.parents[:2]) for name in YOLO_NAMES)
    if file := next(filter(Path.is_file, files), None):
        known = read_names(file)
    elif known.get(0, BACKGROUNDS[0]) in BACKGROUNDS and 0 in known:  # a model's record
        return dict(known)
    return {number + 1: name for number, name in known.items()}
