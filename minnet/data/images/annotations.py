"""The files in which labelling tools save shapes, each translated to the terms of shapes.py."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from minnet.data.images.colors import read_names
from minnet.data.images.files import Paths
from minnet.data.images.opening import Catalog
from minnet.data.images.raster import reading
from minnet.data.images.shapes import UNSURE, Shape
from minnet.data.windows import Size
from minnet.errors import DataError
from minnet.notices import announce

TOOLS = "labelme's, COCO's, YOLO's, CVAT's, VIA's, QuPath's or Cityscapes'"
ITS_IMAGE = ""  # stands for the image's name in a file that is named after it
BACKGROUNDS = ("background", "_background_", "__background__")  # what no shape covers
YOLO_NAMES = ("classes.txt", "data.yaml", "dataset.yaml", "obj.names")  # here or in a folder above


class Drawing(NamedTuple):
    """What a file says of one image."""

    shapes: list[Shape]
    sides: tuple[Any, Any] = (None, None)  # the height and width, which some files leave out
    names: Mapping[int, str] = {}  # the file's list of classes, by mask value


def read_drawings(
    files: Paths, images: Catalog, known: Mapping[int, str], listed: Mapping[str, Drawing]
) -> tuple[tuple[bytes, ...], dict[int, str]]:
    """Each image's shapes, as `draw` takes them, and each label's mask value.

    Labels that are `known` keep their values. What is `listed` for an image has been read already.
    """
    yolo = files.name(0).lower().endswith(".txt")
    numbered = _yolo_names(files.root, known) if yolo else {}
    names = {} if yolo and known.get(0) not in BACKGROUNDS else known
    drawings, kinds, labels = [], Counter[str](), set[str]()
    for index in range(len(files)):
        file, size, image = files.file(index), images.size(index), images.paths[index].name
        drawing = _yolo(file, size, numbered) if yolo else listed.get(images.paths.name(index))
        if drawing is None:
            found = read_annotations(file)
            if (drawing := found.get(ITS_IMAGE) or found.get(image)) is None:
                raise DataError(f"{file} does not list the image {image}. Give its labels")
        names = names or {
            at: one for at, one in drawing.names.items() if one.lower() not in BACKGROUNDS
        }
        kinds.update(shape.kind for shape in drawing.shapes)
        labels.update(shape.label for shape in drawing.shapes)
        sides = [int(side or own) for side, own in zip(drawing.sides, size, strict=True)]
        drawings.append(json.dumps([sides, drawing.shapes], separators=(",", ":")).encode())
    if (boxes := kinds["box"]) == kinds.total():
        held = "only boxes, as for detecting objects" if boxes else "no shapes"
        raise DataError(f"{file} and its like hold {held}. Export outlines, or masks")
    if boxes:
        announce(f"{files.root}: {boxes:,} of the shapes are boxes, and are filled whole.")
    labels = {label for label in labels - {UNSURE} if label.lower() not in BACKGROUNDS}
    if names.get(0) in labels:  # a list of the shapes only
        names = {value + 1: name for value, name in names.items()}
    names = {0: BACKGROUNDS[0], **names}
    unnamed = enumerate(sorted(labels - set(names.values())), start=max(names) + 1)
    return tuple(drawings), names | dict(unnamed)


def read_annotations(path: str) -> dict[str, Drawing]:
    """By the image's name."""
    with reading(path):
        contents = Path(path).read_bytes()
        if path.lower().endswith(".xml"):
            if (root := ElementTree.fromstring(contents)).tag == "annotations":
                return _cvat(root)
        elif (found := _from_json(json.loads(contents))) is not None:
            return found
    raise DataError(f"{path} is not {TOOLS} file of outlines. Export one of those, or PNG masks")


def _from_json(document: Any) -> dict[str, Drawing] | None:
    def one(shapes: Any, height: Any = None, width: Any = None) -> dict[str, Drawing]:
        return {ITS_IMAGE: Drawing(list(shapes), (height, width))}

    match document:
        case {"shapes": list(shapes)}:
            sides = document.get("imageHeight"), document.get("imageWidth")
            return one(map(_labelme, shapes), *sides)
        case {"objects": list(objects), "imgHeight": height, "imgWidth": width}:  # Cityscapes
            kept = (item for item in objects if not item.get("deleted"))
            labelled = ((item["label"].removesuffix("group"), item["polygon"]) for item in kept)
            return one((Shape(label, "polygon", at) for label, at in labelled), height, width)
        case {"images": list(), "annotations": list(items), "categories": list()}:
            return None if items and "segments_info" in items[0] else _coco(document)
        case {"type": "FeatureCollection", "features": features} | [*features]:
            # Other programs' GeoJSON is measured in metres or degrees, and not in pixels.
            if all("objectType" in str(item.get("properties")) for item in features):
                return one(shape for feature in features for shape in _qupath(feature))
        case dict():
            entries = list(document.get("_via_img_metadata", document).values())
            if entries and all(isinstance(one, dict) and "regions" in one for one in entries):
                return {one["filename"]: Drawing(list(_via(one))) for one in entries}
    return None


def _labelme(shape: Mapping[str, Any]) -> Shape:
    kind = shape.get("shape_type") or "polygon"
    return Shape(str(shape["label"]), kind, shape["points"], shape.get("mask"))


def _coco(document: Mapping[str, Any]) -> dict[str, Drawing]:
    files = {image["id"]: image["file_name"] for image in document["images"]}
    labels = {category["id"]: str(category["name"]) for category in document["categories"]}
    shapes: dict[str, list[Shape]] = {file: [] for file in files.values()}
    for item in document["annotations"]:
        if item["image_id"] not in files or item["category_id"] not in labels:
            raise ValueError(f"annotation {item.get('id')} has an unlisted image or category")
        drawn, label = shapes[files[item["image_id"]]], labels[item["category_id"]]
        match item.get("segmentation"):
            case {"counts": runs, "size": [height, width]}:
                drawn.append(Shape(label, "columns", [(0, 0), (width, height)], runs))
            case ([int() | float(), *_] | [[int() | float(), _], *_]) as ring:  # not in a list
                drawn.append(Shape(label, "area", [ring]))
            case list(rings) if any(rings):
                drawn += [Shape(label, "area", [ring]) for ring in rings if ring]
            case _:
                x, y, width, height = map(float, item["bbox"])
                drawn.append(Shape(label, "box", [(x, y), (x + width, y + height)]))
    # Roboflow lists the project itself as a category, above all the others.
    used = {item["category_id"] for item in document["annotations"]}
    above = {category.get("supercategory") for category in document["categories"]}
    labels = {at: name for at, name in labels.items() if at in used or at or name not in above}
    if not all(isinstance(value, int) and 0 < value < 255 for value in labels):
        labels = dict(enumerate(labels.values(), start=1))
    names = dict(sorted(labels.items()))
    sizes = {one["file_name"]: (one.get("height"), one.get("width")) for one in document["images"]}
    return {file: Drawing(shapes[file], sizes[file], names) for file in shapes}


def _cvat(root: ElementTree.Element) -> dict[str, Drawing]:
    def shape(item: ElementTree.Element) -> Shape:
        def numbers(*names: str) -> list[float]:
            text = ",".join(item.attrib[name] for name in names)
            return [float(number) for number in text.replace(";", ",").split(",")]

        label, kind = item.attrib["label"], "turned " * bool(float(item.get("rotation", 0)))
        match kind + item.tag:
            case "polygon":
                return Shape(label, "area", [numbers("points")])
            case "polyline":
                return Shape(label, "linestrip", np.reshape(numbers("points"), (-1, 2)).tolist())
            case "box":
                return Shape(label, "box", [numbers("xtl", "ytl"), numbers("xbr", "ybr")])
            case "ellipse":
                return _oval(label, *numbers("cx", "cy", "rx", "ry"))
            case "mask":
                x, y, width, height = map(int, numbers("left", "top", "width", "height"))
                runs = list(map(int, numbers("rle")))
                return Shape(label, "rows", [(x, y), (x + width, y + height)], runs)
        return Shape(label, kind + item.tag, [(0, 0)])

    labels = (name.text or "" for name in root.iterfind("meta//label/name"))
    drawings, names = {}, dict(enumerate(labels, start=1))
    for image in root.iter("image"):
        items = sorted(image, key=lambda item: int(item.get("z_order", 0)))
        shapes = [shape(item) for item in items if item.tag != "tag"]
        sides = image.get("height"), image.get("width")
        drawings[image.attrib["name"]] = Drawing(shapes, sides, names)
    return drawings


def _via(entry: Mapping[str, Any]) -> Iterator[Shape]:
    regions = entry["regions"]
    for region in regions.values() if isinstance(regions, dict) else regions:
        said = [value for value in region.get("region_attributes", {}).values() if value]
        if len(said) > 1:
            raise ValueError(f"a region has several attributes, {said}, and needs one: its class")
        label = "+".join(said[0]) if said and isinstance(said[0], dict) else str(*said) or "object"
        match region["shape_attributes"]:
            case {"name": "polygon", "all_points_x": x, "all_points_y": y}:
                yield Shape(label, "area", [np.c_[x, y].tolist()])
            case {"x": x, "y": y, "width": width, "height": height}:
                yield Shape(label, "rectangle", [(x, y), (x + width - 1, y + height - 1)])
            case {"cx": x, "cy": y, "r": radius}:
                yield _oval(label, x, y, radius, radius)
            case {"cx": x, "cy": y, "rx": across, "ry": down} as oval if not oval.get("theta"):
                yield _oval(label, x, y, across, down)
            case other:
                yield Shape(label, other["name"], [(0, 0)])


def _oval(label: str, x: float, y: float, across: float, down: float) -> Shape:
    return Shape(label, "oval", [(x - across, y - down), (x + across, y + down)])


def _qupath(feature: Mapping[str, Any]) -> Iterator[Shape]:
    named = feature["properties"].get("classification", {})  # a derived class has several names
    label = named.get("name") or ": ".join(named.get("names", ["object"]))
    kind, parts = feature["geometry"]["type"], feature["geometry"]["coordinates"]
    for rings in parts if kind == "MultiPolygon" else [parts]:
        yield Shape(label, "area", rings) if "Polygon" in kind else Shape(label, kind, [(0, 0)])


def _yolo_names(folder: Path, known: Mapping[int, str]) -> Mapping[int, str]:
    """By mask value, which is one more than YOLO's number, as 0 is the background."""
    if not known or known.get(0) in BACKGROUNDS:  # a model's record, whose order may be another
        files = (above / name for above in (folder, *folder.parents[:2]) for name in YOLO_NAMES)
        if (file := next(filter(Path.is_file, files), None)) is None:
            return known
        if b"kpt_shape" in file.read_bytes():
            raise DataError(f"by {file}, these labels are key points. Export outlines, or masks")
        known = read_names(file)
    return {number + 1: name for number, name in known.items()}


def _yolo(path: str, size: Size, names: Mapping[int, str]) -> Drawing:
    """Each line has a class's number, then points or a box, as shares of the image's sides."""
    shapes = []
    with reading(path):
        for line in filter(str.strip, Path(path).read_text("utf-8-sig").splitlines()):
            number, *shares = map(float, line.split())
            if len(shares) < 4 or len(shares) % 2 or not -1 < min(shares) <= max(shares) < 2:
                raise ValueError(
                    f"{line[:60]!r} is not a class and an outline, as YOLO's lines are"
                )
            label = names.get(int(number) + 1, str(int(number)))
            points = np.reshape(shares, (-1, 2)) * size[::-1]
            if len(points) == 2:  # the middle and the sides
                points = points[0] + np.outer([-0.5, 0.5], points[1])
                shapes.append(Shape(label, "box", points.tolist()))
            else:
                shapes.append(Shape(label, "area", [points.tolist()]))
    return Drawing(shapes, names=names)
