"""Pixels without data, and stored values that other programs show otherwise."""

import logging

import numpy as np
import pytest
import tifffile
from support import extra

from minnet.data import fit_schema
from minnet.data.images import read_like, read_photos, read_segmentation
from minnet.errors import DataError, MinnetWarning

pytestmark = pytest.mark.filterwarnings("error")

HALVES = np.arange(2, dtype=np.uint8).repeat(4)[None].repeat(6, 0)
COLLAR = np.pad(np.zeros((4, 6), bool), 1, constant_values=True)


@pytest.fixture
def read(tmp_path):
    """Writes an image and a mask with the no-data values that they declare, and reads them."""

    def write(image, mask=HALVES, marks=(None, None), tiff=None, **options):
        for folder, pixels, mark in zip("xy", (image, mask), marks, strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            tags = [] if mark is None else [(42113, "s", 0, str(mark))]
            more = tiff if tiff and folder == "x" else {}
            tifffile.imwrite(tmp_path / folder / "a.tif", pixels, extratags=tags, **more)
        return read_segmentation(tmp_path / "x", tmp_path / "y", **options)

    return write


@pytest.mark.parametrize(
    ("dtype", "stored", "declared"),
    [
        ("u2", 65535, 65535),
        ("u1", 0, 0),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", -1, "-1,0"),
        ("f4", -np.inf, "-1.#INF"),
    ],
)
def test_a_collar_is_left_out_of_scaling_classes_and_loss(dtype, stored, declared, read, caplog):
    image = np.where(COLLAR, stored, 100 + 20 * HALVES.astype(dtype)).astype(dtype)
    with caplog.at_level(logging.DEBUG, "tifffile"):
        data = read(image, np.where(COLLAR, np.uint8(9), HALVES), (declared, None))
        scaling = fit_schema(data).scaling()
    assert (scaling["input_shift"], scaling["input_scale"], data.classes) == (110, 0.1, [0, 1])
    np.testing.assert_array_equal(data[0][1], np.where(COLLAR, -1, HALVES.astype(int)))
    assert not [record for record in caplog.records if record.name == "tifffile"]
    assert not logging.getLogger("tifffile").filters


def test_an_option_adds_a_value_or_heeds_none_and_is_remembered(read, tmp_path):
    image = np.where(COLLAR, 0, 7).astype("u2")
    for marks, no_data, void in (((None, None), 0, COLLAR), ((0, None), False, COLLAR & False)):
        data = read(image, marks=marks, no_data=no_data)
        np.testing.assert_array_equal(data[0][1] < 0, void)
        again = read_photos(tmp_path / "x", data.details())
        np.testing.assert_array_equal(np.isnan(again[0][0][:, :, 0]), void)


def test_a_pure_colour_is_not_mistaken_for_no_data(read):
    image = np.dstack([~COLLAR * 200, HALVES * 0, HALVES * 0]).astype("u1")
    np.testing.assert_array_equal(np.isnan(read(image, marks=(0, None))[0][0]).any(2), COLLAR)


def test_an_alpha_band_after_many_others_marks_no_data(read):
    image = np.dstack([HALVES + 1] * 5 + [~COLLAR * 255]).astype("f4")
    layout = {"photometric": "minisblack", "planarconfig": "contig", "extrasamples": [0] * 4 + [2]}
    x, _ = read(image, tiff=layout)[0]
    np.testing.assert_array_equal(x, np.where(COLLAR[:, :, None], np.nan, image[:, :, :5]))


def test_infrared_marked_as_alpha_is_a_band_even_within_a_wide_collar(read):
    image = np.pad(np.full((2, 2, 4), 900, "u2"), ((2, 2), (3, 3), (0, 0)))
    assert read(image, marks=(0, None)).input_shape[2] == 4


def test_a_mask_may_keep_what_it_declares_and_a_declared_0_is_pointed_out(read, tmp_path):
    mask = np.where(COLLAR, np.uint8(15), HALVES)
    assert read(HALVES, mask, (None, 15)).classes == [0, 1]
    kept = read(HALVES, mask, (None, 15), ignore=False)
    assert kept.classes == [0, 1, 15]
    assert read_like(kept.details(), tmp_path / "x", tmp_path / "y").classes == [0, 1, 15]
    with pytest.warns(MinnetWarning, match="declares 0 as no data.*ignore=0"):
        assert read(HALVES, mask, (None, 0)).classes == [0, 1, 15]
    assert read(HALVES, mask, (None, 0), ignore=0).classes == [1, 15]


RAMP = np.tile(np.arange(256, dtype="u2") * 257, (3, 1))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {"photometric": "miniswhite"}) for dtype in ("?", "u1", "u2", "f4")),
        ("u1", {"colormap": RAMP[:, ::-1]}),
        ("u1", {"colormap": RAMP * np.uint16([[0], [1], [0]]), "imagej": True}),
    ],
)
def test_the_stored_values_are_read_however_they_are_shown(dtype, options, read):
    x, _ = read(HALVES.astype(dtype), tiff=options)[0]
    np.testing.assert_array_equal(x, HALVES[:, :, None] * np.uint8(255 if dtype == "?" else 1))


def test_an_older_model_still_gets_the_values_that_it_was_trained_on(read, tmp_path):
    like = read(HALVES, tiff={"photometric": "miniswhite"}).details()
    del like["edition"]
    np.testing.assert_array_equal(read_photos(tmp_path / "x", like)[0][0][:, :, 0], 255 - HALVES)


def test_one_files_no_data_value_stays_a_shade_in_the_others(read, tmp_path):
    like = read(HALVES).details()
    tifffile.imwrite(tmp_path / "x/b.tif", HALVES, extratags=[(42113, "s", 0, "1")])
    gaps = [np.isnan(x[:, :, 0]) for x, _ in read_photos(tmp_path / "x", like)]
    np.testing.assert_array_equal(gaps, [0 * HALVES, HALVES])


def test_gdals_mask_after_a_jpeg_marks_no_data(tmp_path):
    valid = ~COLLAR[:, :7] | HALVES[:, 1:].astype(bool)
    options = {"driver": "JPEG", "height": 6, "width": 7, "count": 1, "dtype": "uint8"}
    rasterio = extra("rasterio")
    options["transform"] = rasterio.Affine.scale(2, -2)
    with rasterio.open(tmp_path / "a.jpg", "w", **options) as file:
        file.write(HALVES[None, :, :7])
        file.write_mask(valid)
    x, _ = read_photos(tmp_path / "a.jpg", {"input_shape": [6, 7, 1]})[0]
    np.testing.assert_array_equal(np.isnan(x[:, :, 0]), ~valid)


@pytest.mark.parametrize(
    ("dtype", "collar", "options"),
    [
        ("float32", [np.nan], {"compress": "lerc"}),
        ("uint8", [255, 0, 255], {}),
        ("uint16", [9, 9, 9, 0], {"photometric": "rgb", "alpha": "yes"}),
        ("float32", [9, 9, 9, 0], {"photometric": "rgb", "alpha": "yes"}),
    ],
)
def test_gdals_other_marks_of_no_data(dtype, collar, options, tmp_path):
    rasterio, inside = extra("rasterio"), [255, 7, 255, 255][: len(collar)]
    pixels = np.where(COLLAR[:, :, None], collar, inside).astype(dtype)
    options = options | {"transform": rasterio.Affine.scale(2, -2), "crs": "EPSG:32633"}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 8, 6, len(collar), dtype=dtype, **options
    ) as file:
        file.write(np.moveaxis(pixels, 2, 0))
        file.update_tags(**{"NODATA_VALUES": "255 0 255"} if dtype == "uint8" else {})
    tifffile.imwrite(tmp_path / "mask.tif", HALVES)
    x, _ = read_segmentation(tmp_path / "a.tif", tmp_path / "mask.tif")[0]
    np.testing.assert_array_equal(x, np.where(COLLAR[:, :, None], np.nan, inside[:3]))


def test_a_warped_masks_transparent_collar_is_void(pairs):
    images, masks = pairs(np.dstack([HALVES, ~COLLAR * np.uint8(255)]))
    (masks / "0.pgw").write_text("2\n0\n0\n-2\n1\n1\n")
    expected = np.where(COLLAR, -1, HALVES.astype(int))
    np.testing.assert_array_equal(read_segmentation(images, masks)[0][1], expected)


def test_a_png_map_declares_no_data_by_its_transparent_value(pairs):
    images, masks = pairs(np.where(COLLAR, np.uint8(15), HALVES), transparency=15)
    assert read_segmentation(images, masks).classes == [0, 1, 15]
    (masks / "0.pgw").write_text("2\n0\n0\n-2\n1\n1\n")
    np.testing.assert_array_equal(read_segmentation(images, masks)[0][1] < 0, COLLAR)


def test_what_a_shift_brings_into_view_has_no_data(read):
    data = read(1000 + HALVES.astype("f4"))
    x, y = np.empty((8, 6, 8, 1), "f4"), np.empty((8, 6, 8), "i2")
    fit_schema(data).source(data, augment="shift:2,repeat:8").read(np.arange(8), x, y)
    assert (y < 0).any()
    np.testing.assert_array_equal(x[..., 0], np.where(y < 0, 0, 2 * y - 1))


@pytest.mark.parametrize("form", ["tags", "matrix", "world file", "auxiliary"])
def test_a_mask_must_lie_where_its_image_does(form, read, tmp_path):
    def tags(x):
        return [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, x, 900, 0))]

    def with_mask_at(x):
        matrix = [(34264, "d", 16, (2, 0, 0, x, 0, -2, 0, 900, *[0] * 7, 1))]
        own = {"tags": tags(x), "matrix": matrix}.get(form, [])
        tifffile.imwrite(tmp_path / "y/a.tif", HALVES, extratags=own)
        if form == "world file":  # which gives the first pixel's centre
            (tmp_path / "y/a.tfw").write_text(f"2\n0\n0\n-2\n{x + 1}\n899\n")
        if form == "auxiliary":
            text = f"<PAMDataset><GeoTransform>{x}, 2, 0, 900, 0, -2</GeoTransform></PAMDataset>"
            (tmp_path / "y/a.tif.aux.xml").write_text(text)
        return read_segmentation(tmp_path / "x", tmp_path / "y")

    assert read(HALVES, tiff={"description": "no position"}).classes == [0, 1]
    tifffile.imwrite(tmp_path / "x/a.tif", HALVES, extratags=tags(500))
    assert with_mask_at(500).classes == [0, 1]
    with pytest.raises(DataError, match=r"a\.tif lies up to 3\.\d pixels from its image"):
        with_mask_at(506)
