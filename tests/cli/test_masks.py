"""The masks that `predict` writes, and `evaluate` scores."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import extra

import minnet
from minnet.layers import Conv2d

PLACE = [(33550, "d", 3, (0.5, 0.5, 0.0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
LINES = (np.arange(32) % 8 < 3)[None].repeat(32, 0)
COLLAR = np.pad(np.zeros((24, 24), bool), 4, constant_values=True)


def fit(size=None, names=("dark", "<é>")):
    """A net that looks at one pixel at a time learns what is bright."""
    data = minnet.read_segmentation("x", "y", size=size, names=names)
    net = minnet.Sequential(Conv2d(2, 1))
    model = minnet.train(net, data, epochs=30, optimizer=minnet.Adam(0.3)).model
    model.save("m.safetensors")
    return model


@pytest.fixture
def lines(cli):
    """A 16-bit map with a collar of no data, and its mask."""
    for folder in "xy":
        Path(folder).mkdir()
    image = np.where(COLLAR, 65535, 1000 + 500 * LINES).astype("u2")
    tifffile.imwrite("x/a.tif", image, extratags=[*PLACE, (42113, "s", 0, "65535")], byteorder=">")
    Image.fromarray(LINES.astype("u1")).save("y/a.png")
    return image


def test_a_mosaic_is_predicted_at_its_own_size(cli, lines):
    fit()
    tifffile.imwrite("mosaic.tif", np.tile(lines, (3, 2)))
    cli("predict m.safetensors mosaic.tif -o out")
    expected = np.tile(np.where(COLLAR, 255, LINES), (3, 2))
    np.testing.assert_array_equal(tifffile.imread("out/mosaic.tif"), expected)


@pytest.mark.parametrize("options", ["", "--band-rows 3"])
def test_evaluate_scores_the_masks_that_predict_writes(options, cli, lines):
    model = fit(size=8, names=None)
    cli(f"predict m.safetensors x -o out {options}")
    with tifffile.TiffFile("out/a.tif") as file:
        written, tags = file.asarray(), file.pages[0].tags
        assert [tags[code].value for code in (33550, 33922, 42113)] == [
            PLACE[0][3],
            PLACE[1][3],
            "255",
        ]
    np.testing.assert_array_equal(written == 255, COLLAR)
    right = (written == LINES)[~COLLAR].mean()
    assert 0.5 < right < 0.9
    assert cli(f"evaluate m.safetensors x --masks y --json {options}").json["accuracy"] == right
    assert model.evaluate((lines[None], LINES[None].astype(int)))["accuracy"] == right


@pytest.mark.parametrize("size", [None, 16])
def test_files_arrays_and_onnx_agree_where_there_is_data(size, lines):
    model = fit(size)
    shares = model.predict_proba("x")
    blank = np.isnan(shares).all(axis=3)
    assert blank[0, 0].all() and 0.2 < blank.mean() < 0.5
    np.testing.assert_array_equal(model.predict("x") == "", blank)
    np.testing.assert_array_equal(model.predict_proba(lines), shares)
    session = extra("onnxruntime").InferenceSession(model.export("m.onnx"))
    (exported,) = session.run(None, {"input": lines[None, :, :, None].astype("f4")})
    np.testing.assert_allclose(exported[~blank], shares[~blank], atol=1e-3)


def test_8_bit_arrays_are_refused_by_a_model_of_16_bit_maps(lines):
    with pytest.raises(minnet.MinnetError, match="bits"):
        fit().predict((lines >> 4).astype("u1"))


def test_probability_maps_have_a_named_band_for_each_class(cli, lines):
    model = fit()
    assert "probability map" in cli("predict m.safetensors x -o out --probabilities --overlays").out
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), np.where(COLLAR, 255, LINES))
    with extra("rasterio").open("out/a_probabilities.tif") as file:
        assert (file.descriptions, file.transform.c) == (("dark", "<é>"), 5e5)
        np.testing.assert_array_equal(np.moveaxis(file.read(), 0, 2), model.predict_proba("x")[0])


def test_a_world_file_follows_its_image_and_replaces_nothing(cli, scenes):
    data = minnet.read_segmentation("photos", "masks")
    minnet.build(minnet.segnet((2,)), data).save("m.safetensors")
    Image.open("photos/0.png").save("a.jpg")
    Path("out").mkdir()
    for name in ("a.jgw", "a.prj", "out/a.prj"):
        Path(name).write_text(name)
    assert "a.prj" in cli("predict m.safetensors a.jpg -o out", status=2).err
    assert [path.read_text() for path in Path("out").iterdir()] == ["out/a.prj"]
    cli("predict m.safetensors a.jpg -o .")
    assert [Path(name).read_text() for name in ("a.pgw", "a.prj")] == ["a.jgw", "a.prj"]


def test_a_name_for_one_picture_is_not_taken_for_the_folder(cli, scenes):
    cli("train photos --masks masks --net unet:2 --epochs 1 --augment none --out r")
    assert "takes a folder" in cli("predict r photos/0.png --out mask.png", status=2).err
    assert not (scenes / "mask.png").exists()
