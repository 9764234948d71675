"""Images from a camera with fewer bits than the model's had."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import minnet
from minnet.cli import main
from minnet.data import read_photos
from minnet.errors import DataError

NET, LABELS = minnet.feedforward(3), ["a", "b"] * 3
BYTES = np.random.default_rng(0).integers(1, 256, (6, 6, 6), np.uint8)
FULL, TWELVE = BYTES * np.uint16(257), np.rint(BYTES * (4095 / 255)).astype(np.uint16)


@pytest.fixture
def folder(tmp_path):
    def write(name, images, no_data=False):
        for index, (image, label) in enumerate(zip(images, LABELS, strict=False)):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            image = np.where(np.arange(6) == 0, 0, image) if no_data else image
            tags = [(42113, "s", 0, "0")] * no_data
            tifffile.imwrite(tmp_path / name / label / f"{index}.tif", image, extratags=tags)
        return tmp_path / name

    return write


@pytest.mark.parametrize("trained", ["arrays", "files", "no data", "cut to 8", "8", "8, no data"])
def test_12_bit_images_are_refused_at_every_door_until_bits_is_given(trained, folder):
    gaps = "no data" in trained
    own = folder("own", BYTES if trained.startswith("8") else FULL, gaps)
    data = minnet.read_images(own, bits=8 if trained == "cut to 8" else None)
    model = minnet.build(NET, (FULL, LABELS) if trained == "arrays" else data, scale="standard")
    twelve = folder("twelve", TWELVE, gaps)
    doors = [TWELVE, TWELVE[0], TWELVE.astype(int), [Image.fromarray(TWELVE[0])], twelve]
    doors += [twelve / "a" / "0.tif", minnet.read_images(twelve)]
    for given in doors:
        with pytest.raises(DataError, match="bits"):
            model.predict(given)
    for given in ((TWELVE, LABELS), minnet.read_images(twelve)):
        with pytest.raises(DataError, match="bits"):
            model.evaluate(given)
    told = read_photos(twelve, model.schema.image_details, bits=12)
    for given in (told, minnet.read_images(twelve, bits=12)):
        np.testing.assert_allclose(model.forward(given), model.forward(own), atol=2e-3)


def test_the_command_and_borrowed_weights_know_the_depth_too(folder, tmp_path, capsys):
    model, twelve = minnet.build(NET, (FULL, LABELS)), folder("twelve", TWELVE)
    command = ["predict", str(model.save(tmp_path)), str(twelve)]
    assert main(command) and "--bits 12" in capsys.readouterr().err
    assert not main([*command, "--bits", "12"])
    with pytest.raises(DataError, match="bits=12"):
        minnet.build(NET, (TWELVE, LABELS), weights=model).predict(TWELVE)


def test_images_as_dark_as_some_in_training_are_not_refused(folder):
    mixed = np.concatenate([FULL[:5], FULL[5:] // 25])
    for data in ((mixed, LABELS), minnet.read_images(folder("mixed", mixed))):
        model = minnet.build(NET, data)
        for given in (FULL[0] // 30, FULL // 20, folder("dark", FULL // 20), 0 * FULL):
            assert len(model.predict(given))
        with pytest.raises(DataError, match="bits=12"):  # the darkest is darker than any then
            model.predict(mixed // 16)
    model = minnet.build(NET, (FULL, LABELS))
    assert len(model.predict(np.stack([FULL[0] // 99, FULL[1]]))) == 2
    dark = minnet.read_images(folder("dark", FULL[::2] // 20), bits=16)
    np.testing.assert_allclose(model.forward(dark[0][0] * 1.0), model.forward(dark)[:1], atol=1e-6)
