import json
import pickle
import shutil
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support import shared

from minnet.data import fit_schema
from minnet.data.images import photo_size, read_images, read_like, read_photos
from minnet.errors import DataError, MinnetWarning, UsageError

pytestmark = pytest.mark.filterwarnings("error")


def own(path, channels=3, dtype="uint8"):
    like = {"input_shape": [1, 1, channels], "dtype": dtype}
    return read_photos(path, like, own_size=True)[0][0]


def test_subfolders_are_the_classes(save, noise, tmp_path, capsys):
    pictures = {name: noise(6, 8, 3) for name in ("cat/a.png", "cat/old/b.bmp", "dog/ü.tif")}
    for name, pixels in pictures.items():
        save(name, pixels)
    data = read_images(tmp_path)
    assert data.classes == ["cat", "dog"]
    assert [y for _, y in data] == list(data.labels()) == [0, 0, 1]
    assert list(data.class_counts(np.array([1, 2])).counts) == [1, 1]
    assert list(data.paths) == [tmp_path / name for name in pictures]
    np.testing.assert_array_equal([x for x, _ in data], list(pictures.values()))
    assert json.loads(json.dumps(data.details()))["size"] is None
    assert "3 images as 6x8 8-bit colour; 2 classes: cat, dog" in capsys.readouterr().err


def test_mixed_sizes_take_the_commonest(save, noise, tmp_path, capsys):
    for name, side in (("a/1.png", 4), ("a/2.png", 9), ("b/3.png", 9), ("b/4.png", 30)):
        save(name, noise(side, side + 1))
    data = read_images(tmp_path)
    assert {x.shape for x, _ in data} == {(9, 10, 1)}
    assert data.details()["size"] == [9, 10]
    assert "resized from 3 sizes" in capsys.readouterr().err
    assert read_images(tmp_path, "5x7")[0][0].shape == (5, 7, 1)


def test_system_files_are_ignored(save, noise, tmp_path):
    save("cat/a.JPG", noise(4, 4, 3))
    save("dog/b.png", noise(4, 4, 3))
    for folder in ("", "cat/"):
        save(f"{folder}.ipynb_checkpoints/a.png", noise(4, 4, 3))
        save(f"{folder}__MACOSX/cat/a.png", noise(4, 4, 3))
        for name in (".DS_Store", "._a.png", "Thumbs.db"):
            (tmp_path / folder / name).write_bytes(b"\0\5\26\7")
    data = read_images(tmp_path)
    assert [path.name for path in data.paths] == ["a.JPG", "b.png"]
    assert data.classes == ["cat", "dog"]


def test_linked_folders_are_followed_once(save, noise, tmp_path):
    save("elsewhere/a.png", noise(4, 4))
    save("set/dog/b.png", noise(4, 4))
    (tmp_path / "set/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/dog/loop").symlink_to(tmp_path / "set")
    assert [path.name for path in read_images(tmp_path / "set").paths] == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "b/1.png", "loose.png"], "loose.png"),
        (["a/1.png", "b/1.png", "c/notes.txt"], "are not classes: c"),
        (["a/1.png", "b/1.png", "b/2.heic"], "convert b/2.heic"),
        (["train/a/1.png", "val/a/1.png"], "sound like splits"),
    ],
)
def test_what_is_left_out_or_odd_is_named(names, message, save, noise, tmp_path):
    for name in names:
        save(name, noise(4, 4), format="PNG")
    with pytest.warns(MinnetWarning, match=message):
        assert len(read_images(tmp_path)) == 2


def test_wrong_folders_and_options_are_explained(save, noise, tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        read_images(tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        read_images(tmp_path / "absent")
    with pytest.raises(DataError, match="is a file"):
        read_images(save("a.png", noise(4, 4)))
    with pytest.raises(DataError, match="no subfolders"):
        read_images(tmp_path)
    for size in (0, (4, -1), (1, 2, 3), "big", 1.5, True, (10**6, 10**6)):
        with pytest.raises(UsageError, match="size"):
            read_images(tmp_path, size)
    with pytest.raises(UsageError, match="no image file holds"):
        read_photos(tmp_path, {"input_shape": [13]})


def test_photos_are_upright_in_training_and_prediction(tmp_path):
    shutil.copytree(shared("exif"), tmp_path / "portraits")
    data = read_images(tmp_path, (90, 60))
    training = [x.astype(float) for x, _ in data]
    for turned in training[1:]:  # the three differ in a printed digit
        assert np.abs(turned - training[0]).mean() < 2
    assert np.abs(training[0][::-1, ::-1] - training[0]).mean() > 20
    photos = read_photos(shared("exif"), data.details())
    np.testing.assert_array_equal([x for x, _ in photos], training)
    assert {photo_size(path) for path in photos.paths} == {(1800, 1200)}


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
def test_every_orientation_matches_pillow(extension, save, noise):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = save(f"{orientation}.{extension}", noise(5, 7, 3), exif=exif)
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image))
        assert expected.shape[:2] == ((7, 5) if orientation > 4 else (5, 7))
        np.testing.assert_array_equal(own(path), expected)


def test_every_format_loads_and_they_mix(tmp_path):
    for folder in ("formats", "pngsuite"):
        shutil.copytree(shared(folder), tmp_path / folder)
    data = read_images(tmp_path)
    assert (len(data), data.input_shape, data.input_dtype) == (168, (32, 32, 3), np.uint16)
    samples = {path.name: x for path, (x, _) in zip(data.paths, data, strict=True)}
    assert len(np.unique(samples["16bit.cropped.tif"])) > 100
    twins = [(name, name.replace("basi", "basn")) for name in samples if name.startswith("basi")]
    assert len(twins) == 15
    for one, other in twins:  # interlaced and not
        np.testing.assert_array_equal(samples[one], samples[other])
    for name, x in samples.items():
        if name.endswith(".png") and x.shape[:2] == photo_size(shared("pngsuite") / name):
            with Image.open(shared("pngsuite") / name) as image:
                plain = np.asarray(image if image.mode == "I;16" else image.convert("RGBA"))
            high = plain[:, :, :3] if plain.ndim == 3 else np.dstack([plain >> 8] * 3)
            np.testing.assert_array_equal(x >> 8, high, name)


def test_one_picture_in_two_formats_reads_alike():
    folder = shared("formats")
    tiffs = [own(path, 1, "uint16") for path in sorted(folder.glob("16bit*.tif"))]
    assert [(x.min(), x.max()) for x in tiffs] == [(291, 694)] * 3
    assert all(np.array_equal(x, tiffs[0]) for x in tiffs)
    cmyk, rgb = own(folder / "pil_sample_cmyk.jpg"), own(folder / "pil_sample_rgb.jpg")
    assert np.abs(cmyk.astype(float) - rgb).mean() < 12  # an inverted reading is over 100 away


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_pngs_keep_every_bit(channels, raw_png, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 7, channels), np.uint16)
    raw_png("class/a.png", pixels)
    np.testing.assert_array_equal(
        read_images(tmp_path)[0][0], pixels[..., : 1 + 2 * (channels > 2)]
    )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_16_bit_colour_tiffs_keep_every_bit(order, deflate, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 4096, (5, 7, 3), np.uint16)
    body = pixels.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if deflate else body

    def write(planar):
        tags = {256: 7, 257: 5, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 256, 277: 3}
        tags |= {278: 5, 279: len(body), 284: planar}
        head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
        head += b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, n) for tag, n in tags.items())
        (tmp_path / "a.tif").write_bytes(head.ljust(256, b"\0") + body)
        return tmp_path / "a.tif"

    np.testing.assert_array_equal(own(write(planar=1), 3, "uint16"), pixels)
    with pytest.raises(DataError, match=r"a\.tif"):  # it claims three planes, and has one
        own(write(planar=2), 3, "uint16")


def test_white_is_white_at_either_depth(save, tmp_path):
    save("a/8.png", [[0, 128, 255]])
    deep = save("a/16.png", np.array([[0, 128 * 257, 65535]], np.uint16))
    assert [x.ravel().tolist() for x, _ in read_images(tmp_path)] == [[0, 32896, 65535]] * 2
    assert own(deep, 1).ravel().tolist() == [0, 128, 255]


def test_dim_16_bit_images_are_standardised(save, tmp_path):
    for brightest, shift in ((693, 492), (40_000, 0)):
        save("a/1.png", np.array([[291, brightest]], np.uint16))
        assert fit_schema(read_images(tmp_path)).scaling()["input_shift"] == [shift]


@pytest.mark.parametrize(("trained", "given"), [("camera", "bytes"), ("bytes", "camera")])
def test_12_bit_and_8_bit_images_match_only_once_bits_is_given(trained, given, save, tmp_path):
    levels = {"bytes": np.uint8([[0, 51, 255]]), "camera": np.uint16([[0, 819, 4095]])}
    for folder, pixels in levels.items():
        save(f"{folder}/a/1.png", pixels)
    like = read_images(tmp_path / trained).details()
    with pytest.raises(DataError, match=r"reach only 4,095.*bits=12"):
        read_photos(tmp_path / given, like)
    with pytest.raises(DataError, match="bits=12"):
        read_images(tmp_path)
    np.testing.assert_array_equal(
        read_photos(tmp_path / given, like, bits=12)[0][0][:, :, 0], levels[trained]
    )
    assert [x.ravel().tolist() for x, _ in read_images(tmp_path, bits=12)] == [[0, 819, 4095]] * 2


def test_copies_of_an_image_and_pages_of_a_stack_are_groups(save, noise, tmp_path):
    related = [
        [f"a/x_jpg.rf.{digit * 32}.jpg" for digit in "01f"],
        ["a/y.png", "a/y_aug1.png", "a/y_flip_rot90.png", "a/y - Copy (2).png"],
        ["a/rot1.png"],
        ["a/z_aug_2019.png"],
        ["a/z_aug_2020.png"],
        [f"b/x_jpg.rf.{'2' * 32}.jpg"],
    ]
    for name in (name for names in related for name in names):
        save(name, noise(4, 4))
    shutil.copy(save("b/1.png", noise(4, 4)), tmp_path / "b/2.png")
    save("b/2_flip.png", noise(4, 4))
    save("b/s.tif", noise(4, 4), save_all=True, append_images=[Image.fromarray(noise(4, 4))])
    data, found = read_images(tmp_path), {}
    for index, key in enumerate(data.groups()):
        found.setdefault(key, []).append(data.paths.name(index))
    expected = [*related, ["b/1.png", "b/2.png", "b/2_flip.png"], ["b/s.tif"] * 2]
    assert sorted(found.values()) == sorted(map(sorted, expected))


def test_photos_come_from_a_file_a_list_or_a_folder(save, noise, tmp_path):
    first, second = save("x/b.png", noise(4, 6, 3)), save("x/deep/a.jpg", noise(9, 9))
    like = {"input_shape": [5, 3]}
    assert list(read_photos(tmp_path, like).paths) == [first, second]
    assert list(read_photos([second, str(first)], like).paths) == [second, first]
    photos = read_photos(first, like)
    assert (photos[0][0].shape, photos[0][1], photos.target_shape) == ((5, 3, 1), None, None)
    assert own(first, 4).shape == (4, 6, 4)
    shapes = [x.shape for x, _ in read_photos(tmp_path, like, own_size=True)]
    assert shapes == [(4, 6, 1), (9, 9, 1)]
    with pytest.raises(DataError, match=r"absent\.png"):
        read_photos(tmp_path / "absent.png", like)


def test_another_folder_is_read_like_the_first(save, noise, tmp_path):
    save("one/a/1.png", noise(4, 6, 3))
    save("two/a/1.png", noise(9, 9))
    like = read_images(tmp_path / "one").details()
    assert read_like(like, tmp_path / "two")[0][0].shape == (4, 6, 3)


def test_threads_and_copies_read_the_same(save, noise, tmp_path, monkeypatch):
    for index in range(12):
        save(f"set/{index % 2}/{index}.png", noise(40, 40, 3))
    monkeypatch.chdir(tmp_path)
    data = read_images("set", 16)
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(pickle.dumps(data))
    with ThreadPoolExecutor(4) as pool:
        threaded = [x for x, _ in pool.map(copy.__getitem__, list(range(12)) * 4)]
    np.testing.assert_array_equal(threaded, [x for x, _ in data] * 4)


def test_the_fingerprint_follows_the_files_and_not_the_folder(save, noise, tmp_path):
    for index in range(40):
        save(f"one/a/{index:02}.png", noise(4, 4))
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    original = read_images(tmp_path / "one").fingerprint()
    assert read_images(tmp_path / "two").fingerprint() == original
    save("two/a/01.png", np.zeros((4, 4), np.uint8))
    assert read_images(tmp_path / "two").fingerprint() != original


def test_the_fingerprint_never_holds_a_large_image_whole(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        tifffile.imwrite(
            tmp_path / name / "x.tif", np.zeros((4096, 4096), np.uint8), tile=(256, 256)
        )
    data = read_images(tmp_path)
    tracemalloc.start()
    try:
        data.fingerprint()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 4096  # the bytes of one image
