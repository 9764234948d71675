import numpy as np
import pytest
import tifffile
from PIL import Image

from minnet.data.images import class_colors, read_like, read_segmentation, write_mask, write_overlay
from minnet.errors import StorageError, UsageError

RED, GREEN, BLUE = (200, 0, 0), (0, 200, 0), (0, 0, 200)


def pixels(path, mode=None):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode) if mode else image).tolist()


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ([3, 15], [3, 15, 255]),
        ([0, 255], [0, 255, 254]),
        ([False, True], [0, 1, 255]),
        (["sky", "car"], [0, 1, 255]),
        ([-1, 1], [0, 1, 255]),
        ([0, 1000], [0, 1000, 255]),
    ],
)
def test_a_mask_holds_the_original_values_at_the_size_asked(classes, expected, tmp_path):
    write_mask(tmp_path / "new/a.png", np.array([[0, 1, -1]]), classes, {}, (2, 6))
    assert pixels(tmp_path / "new/a.png") == [np.repeat(expected, 2).tolist()] * 2
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["a.png"]


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ([[7, 2, 9]], {}),
        ([[7, 2, 9]], {"names": {2: "a", 7: "b", 9: "c"}}),
        ([[7, 2, 9]], {"groups": {"a": [9, 7], "b": [2]}}),
        ([[RED, GREEN, BLUE]], {}),
        ([[RED, GREEN, BLUE]], {"colors": {"r": RED, "g": GREEN, "b": BLUE}}),
        ([[RED, GREEN, BLUE]], {"groups": {"x": [BLUE, RED], "y": GREEN}}),
    ],
)
def test_a_written_mask_reads_back(mask, options, pairs):
    images, masks = pairs(mask)
    data = read_segmentation(images, masks, **options)
    indices = data[0][1][:, ::-1]
    write_mask(masks / "0.png", indices, data.classes, data.details(), (1, 3))
    again = read_like(data.details(), images, masks)
    assert again.classes == data.classes
    np.testing.assert_array_equal(again[0][1], indices)


def test_classes_keep_their_colours_and_the_rest_differ(pairs):
    data = read_segmentation(*pairs([[1, 2]], palette=[BLUE, RED, GREEN]))
    assert class_colors([2, 1], data.details()) == [GREEN, RED]
    assert class_colors([0, 255], {}) == [(0, 0, 0), (255, 255, 255)]
    assert class_colors(list(range(21)))[15] == (192, 128, 128)  # Pascal VOC's person
    assert len(set(class_colors(list(range(4096)), data.details()))) == 4096


def test_an_overlay_tints_the_upright_photo(save, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = save("photo.png", np.full((2, 4), 100), exif=exif)
    details = {"palette": [{"label": "a", "color": RED}]}
    write_overlay(tmp_path / "out.png", photo, np.array([[0], [-1]]), ["a"], details)
    assert pixels(tmp_path / "out.png") == [[[150, 50, 50]] * 2] * 2 + [[[100] * 3] * 2] * 2


def test_an_overlay_shows_a_dim_16_bit_photo(save, tmp_path):
    photo = save("photo.png", np.array([[291, 694]], np.uint16))
    write_overlay(tmp_path / "out.png", photo, np.array([[-1]]), ["a"], {})
    assert pixels(tmp_path / "out.png", "L") == [[0, 255]]


def test_a_mask_for_a_geotiff_keeps_its_position_or_is_refused(tmp_path):
    photo, name, zero = tmp_path / "a.tif", "Réseau géodésique|", np.array([[0]])
    tifffile.imwrite(photo, np.zeros((2, 3), "u1"), extratags=[(34737, "s", 0, name.encode())])
    write_mask(tmp_path / "b.tif", zero, [0], photo=photo)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert (file.pages[0].shape, file.pages[0].tags[34737].value) == ((2, 3), name)
    with pytest.raises(UsageError, match="cannot hold the position"):
        write_mask(tmp_path / "b.png", zero, [0], photo=photo)
    with pytest.raises(UsageError, match="must be 2x3"):
        write_mask(tmp_path / "b.tif", zero, [0], size=9, photo=photo)


def test_writing_goes_wrong_clearly(save, tmp_path):
    photo, zero = save("photo.png", [[1]]), np.array([[0]])
    with pytest.raises(UsageError, match="would replace the photo"):
        write_overlay(photo, photo, zero, [0], {})
    with pytest.raises(UsageError, match="not the labels themselves"):
        write_mask(tmp_path / "a.png", zero + 255, [0, 255])
    with pytest.raises(UsageError, match="PNG"):
        write_mask(tmp_path / "a.jpg", zero, [0])
    with pytest.raises(StorageError, match="cannot write"):
        write_mask(photo / "a.png", zero, [0])
