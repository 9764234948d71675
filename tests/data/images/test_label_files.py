"""The files of labels that other tools save."""

import json

import numpy as np
import pytest
from support import extra

import minnet
from minnet.advice import advice_in
from minnet.data.images import read_images, read_like, read_segmentation
from minnet.data.images.colors import read_colors, read_names
from minnet.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")

BOX = np.pad(np.ones((4, 8), bool), ((1, 35), (2, 40)))
RING = [[2, 1], [10, 1], [10, 5], [2, 5]]  # around BOX
INSIDE = [[2, 1], [9, 1], [9, 4], [2, 4]]  # through its outermost pixels


@pytest.fixture
def labelled(save, noise, tmp_path):
    """Reads a.jpg with a file of that name and contents beside it."""
    save("set/a.jpg", noise(*BOX.shape, 3))

    def read(name, contents, **options):
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (tmp_path / "set" / name).write_text(text)
        (tmp_path / "set/README.roboflow.txt").write_text("Exported on Monday")
        return read_segmentation(tmp_path / "set", tmp_path / "set", **options)

    return read


def coco(*outlines, files=("a.jpg",)):
    """As Roboflow writes it, with the project as category 0."""
    names = [("trees", "none"), ("oak", "trees"), ("ash", "trees")]
    return {
        "categories": [
            {"id": at, "name": a, "supercategory": b} for at, (a, b) in enumerate(names)
        ],
        "images": [
            {"id": at, "file_name": file, "height": 40, "width": 50}
            for at, file in enumerate(files)
        ],
        "annotations": [
            {"image_id": 0, "category_id": 2, "bbox": [2, 1, 8, 4], "segmentation": outline}
            for outline in outlines
        ],
    }


def test_coco_is_drawn_as_pycocotools_draws_it(labelled):
    tools, random = extra("pycocotools.mask"), np.random.default_rng(0)
    speckles = random.random(BOX.shape) < np.linspace(0, 1, 50) ** 9
    packed = tools.encode(np.asfortranarray(speckles, np.uint8))
    data = labelled("_annotations.coco.json", coco(packed | {"counts": packed["counts"].decode()}))
    assert data.classes == ["background", "oak", "ash"]
    np.testing.assert_array_equal(data[0][1], 2 * speckles)
    for _ in range(5):
        ring = random.uniform(-5, 50, 12).tolist()
        drawn = labelled("_annotations.coco.json", coco([ring]))[0][1] == 2
        expected = tools.frPyObjects([ring], *BOX.shape)[0]
        ours = tools.encode(np.asfortranarray(drawn, np.uint8))
        either, both = (tools.area(tools.merge([ours, expected], way)) for way in (False, True))
        assert either - both <= 20  # of 2,000: it first rounds the corners to a fifth of a pixel


def test_a_coco_file_may_be_given_itself_and_lists_every_image(labelled, save, noise, tmp_path):
    save("set/b.jpg", noise(*BOX.shape, 3))
    with pytest.raises(DataError, match=r"no mask in \S+ for b\.jpg"):
        labelled("x.json", coco([np.ravel(RING).tolist()]))
    like = labelled(
        "x.json", coco([[]], np.ravel(RING).tolist(), files=("a.jpg", "b.jpg"))
    ).details()
    data = read_like(like, tmp_path / "set", tmp_path / "set/x.json")
    np.testing.assert_array_equal([y for _, y in data], [2 * BOX, 0 * BOX])
    save("set/a_flip.jpg", noise(*BOX.shape, 3))  # which is no mask of a.jpg
    files = ("a.jpg", "b.jpg", "a_flip.jpg")
    assert len(labelled("x.json", coco([np.ravel(RING).tolist()], files=files))) == 3
    (tmp_path / "set/a_flip.jpg").unlink()
    with pytest.raises(DataError, match=r"a\.jpg is labelled twice"):
        labelled("y.json", coco())


VIA = {"name": "polygon", "all_points_x": [2, 10, 10, 2], "all_points_y": [1, 1, 5, 5]}
QUPATH = {"objectType": "annotation", "classification": {"name": "ash"}}
SHAPES = {
    "a.json": {"shapes": [{"label": "ash", "points": INSIDE}], "imageHeight": None},
    "a_gtFine_polygons.json": {
        "imgHeight": 40,
        "imgWidth": 50,
        "objects": [{"label": "ashgroup", "polygon": INSIDE}],
    },
    "via.json": {
        "a.jpg123": {
            "filename": "a.jpg",
            "regions": [{"shape_attributes": VIA, "region_attributes": {"kind": "ash"}}],
        }
    },
    "a.geojson": [{"geometry": {"type": "Polygon", "coordinates": [RING]}, "properties": QUPATH}],
    "a_ash.geojson": [
        {
            "geometry": {"type": "MultiPolygon", "coordinates": [[RING]]},
            "properties": QUPATH | {"classification": {"names": ["ash"]}},
        }
    ],
    "pairs.json": coco(RING) | {"categories": [{"id": 2, "name": "ash"}]},
    "annotations.xml": '<annotations><image name="a.jpg" width="50" height="40">'
    '<polygon label="ash" points="2,1;10,1;10,5;2,5"/></image></annotations>',
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_tools_polygon_covers_the_same_pixels(name, labelled):
    data = labelled(name, SHAPES[name])
    assert data.classes == ["background", "ash"]
    np.testing.assert_array_equal(data[0][1], BOX)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("x.json", coco([]), "only boxes"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "only boxes"),
        ("a.txt", "a tree in a field", r"a\.txt"),
        ("x.json", coco({"size": [40, 50], "counts": [7, 9]}), "do not fill 40x50"),
        ("x.json", coco({"size": [50, 40], "counts": [7, 1993]}), "do not fill 40x50"),
        ("a.xml", "<annotation><object/></annotation>", "not labelme's, COCO's"),
        ("a.geojson", {"type": "FeatureCollection", "features": [{"properties": {}}]}, "QuPath's"),
    ],
)
def test_what_gives_no_outlines_is_refused(name, contents, cause, labelled):
    with pytest.raises(DataError, match=cause):
        labelled(name, contents)


def test_labelmes_special_labels_are_no_classes(labelled):
    shapes = [{"label": "ash", "points": [[0, 0], [49, 38]], "shape_type": "rectangle"}]
    for label, index in (("__ignore__", -1), ("_background_", 0)):
        data = labelled("a.json", {"shapes": [*shapes, {"label": label, "points": INSIDE}]})
        np.testing.assert_array_equal(data[0][1][:-1], np.where(BOX, index, 1)[:-1])


@pytest.mark.parametrize("masks", ["images", "masks"])
@pytest.mark.parametrize("keys", [["x"], [f"ulm/ulm_{n:06}_000019" for n in range(3)]])
def test_several_kinds_of_mask_are_named_with_the_cure(keys, masks, save, noise, tmp_path):
    for key in keys:
        save(f"images/{key}_leftImg8bit.png", noise(*BOX.shape, 3))
        for value, kind in enumerate(("color", "instanceIds", "labelIds"), start=1):
            save(f"{masks}/{key}_gtFine_{kind}.png", BOX * value)
    folders = tmp_path / "images", tmp_path / masks
    with pytest.raises(DataError, match=r"3 kinds.*_color.*_instanceIds.*_labelIds") as error:
        read_segmentation(*folders)
    for suffix in (advice_in(error.value)[0].value, "labelIds"):
        data = read_segmentation(*folders, mask_suffix=suffix)
        assert (len(data), data.classes) == (len(keys), [0, 3])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, sky\n7, road side\n"),
        ("a.csv", '\ufeffname;id;colour\r\nsky;0;#000000\r\n"road side";7;#ffffff'),
        ("a.csv", "id,r,g,b,name\n0,1,1,1,sky\n7,2,2,2,road side"),
        ("a.txt", "Value Name\n0 sky\n7 road side"),
        ("a.txt", "# labels\nsky = 0\nroad side = 7"),
        ("config.json", '{"depth": 3, "id2label": {"0": "sky", "7": "road side"}}'),
        ("a.json", '[{"id": 0, "name": "sky"}, {"id": 7, "name": "road side"}]'),
        ("data.yaml", "path: ..\nnames:\n  0: sky\n  7: road side"),
        ("arcgis.csv", "OID,Value,Share,Class_name\n1,0,0.5,sky\n2,7,0.5,road side"),
        ("pandas.csv", ",id,color,name\n0,7,#ff0000,road side\n1,0,#000000,sky"),
        ("qgis.txt", "# QGIS\nINTERPOLATION:EXACT\n0,0,0,0,255,sky\n7,9,9,9,255,road side"),
        ("itksnap.label", '  0  0 0 0  0 0 0  "sky"\n  7  255 0 0  1 1 1  "road side"'),
        ("slicer.ctbl", "0 sky 0 0 0 0\n7 road side 128 174 128 255"),
    ],
)
def test_the_spellings_of_a_table_of_names_agree(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == {0: "sky", 7: "road side"}


def test_names_that_hold_numbers_are_names():
    for names in (["sky", "type 1", "type 2"], ["background", "1 lane", "2 lanes"], ["0", "5"]):
        assert read_names(names) == dict(enumerate(names))
    assert read_names(["0.5 mm", "1.0 mm"]) == {0: "0.5 mm", 1: "1.0 mm"}
    assert read_names(["3 type 1", "7 2 lanes"]) == {3: "type 1", 7: "2 lanes"}
    assert list(read_colors(["type 1 9 9 9", "type 2,8,8,8"]).items()) == [
        (9, "type 1"),
        (8, "type 2"),
    ]


def test_a_table_of_colours_names_values_in_its_order():
    for lines in (["sky:0,2,0::", "road:0,1,0::"], ["name,r,g,b", "sky,1,0,0", "road,0,0,0"]):
        assert read_names(lines) == {0: "sky", 1: "road"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("name,id,trainId\nsky,23,10", "several columns"), ("<!DOCTYPE qgis>\n<qgis/>", "is XML")],
)
def test_a_file_of_names_that_is_in_doubt_is_refused(text, cause, tmp_path):
    (tmp_path / "names").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_names(tmp_path / "names")


def test_yolos_classes_take_the_names_given_and_its_key_points_are_refused(labelled, tmp_path):
    line = "0 " + " ".join(map(str, np.ravel(np.divide(RING, BOX.shape[::-1]))))
    (tmp_path / "data.yaml").write_text("names: [tree]")
    assert labelled("a.txt", line, names=["ash"]).classes == ["background", "ash"]
    (tmp_path / "data.yaml").write_text("names: [tree]\nkpt_shape: [2, 2]")
    with pytest.raises(DataError, match="key points"):
        labelled("a.txt", line)


def test_columns_of_0_and_1_are_classes_or_yes_no_labels(save, tmp_path):
    for index in range(3):
        save(f"set/{index}.png", np.full((4, 4), 100 * index))
    table, head = (
        tmp_path / "set/_classes.csv",
        "filename, ash, elm, oak\n0.png, 0, 0, 1\n1.png, 1, 0, 0\n",
    )
    table.write_text(head + "2.png, 0, 1, 0\n")
    data = read_images(table.parent, labels=table)
    assert [data.classes[y] for _, y in data] == ["oak", "ash", "elm"]
    table.write_text(head + "2.png, 0, 1, 1\n")
    data, expected = read_images(table.parent, labels=table), [[0, 0, 1], [1, 0, 0], [0, 1, 1]]
    np.testing.assert_array_equal([y for _, y in data], expected)
    model = minnet.train(minnet.feedforward(8), data, epochs=1).model
    assert (model.loss.name, model.schema.target_names) == ("binary", ("ash", "elm", "oak"))
    table.write_text("oak,elm,ash,filename\n1,0,0,0.png\n0,0,1,1.png\n0,1,0,2.png\n")
    again = read_like(data.details(), table.parent, labels=table)
    np.testing.assert_array_equal([y for _, y in again], [*expected[:2], [0, 1, 0]])


def test_roboflows_masks_pair_up_and_an_orphan_is_not_blamed_on_other_files(save, noise, tmp_path):
    stems = [f"{key}_jpg.rf.{noise(16).tobytes().hex()}" for key in ("a", "a", "b-2")]
    for stem in stems:
        save(f"{stem}.jpg", noise(*BOX.shape, 3))
        save(f"{stem}_mask.png", BOX * 1)
    (tmp_path / "info.json").write_text("{}")
    data = read_segmentation(tmp_path, tmp_path)
    assert [path.stem for path in data.mask_paths] == [f"{stem}_mask" for stem in sorted(stems)]
    data.mask_paths[0].unlink()
    with pytest.raises(DataError, match=r"no mask in \S+ for a_jpg"):
        read_segmentation(tmp_path, tmp_path)
