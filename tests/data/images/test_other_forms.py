"""Images and labels in the forms that drawing and labelling tools give them."""

import json
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from stored_images import PAGES, STORED, write_files
from support import extra

import minnet
from minnet.advice import advice_in
from minnet.data import fit_schema
from minnet.data.images import read_images, read_like, read_photos, read_segmentation
from minnet.errors import DataError, MinnetWarning

pytestmark = pytest.mark.filterwarnings("error")

DISC = np.hypot(*np.mgrid[-24:24, -24:24]) < 15
THIRDS = np.arange(3).repeat(4)[None].repeat(6, 0)
COLORS = np.array([(0, 0, 0), (200, 0, 0), (0, 90, 250)], np.uint8)


def followed(message):
    return {item.option: item.value for item in advice_in(message) if item.value is not ...}


def test_an_older_model_reads_its_files_as_it_did(tmp_path, capsys):
    model, (images, masks) = minnet.load(STORED / "model.safetensors"), write_files(tmp_path)
    expected = np.load(STORED / "probabilities.npy")
    np.testing.assert_allclose(model.predict_proba(images), expected, atol=1e-6)
    said = capsys.readouterr().err
    assert "first 3 bands of 4" in said and "1 further page left out" in said
    data = read_like(model.schema.details, images, masks)
    np.testing.assert_array_equal([x for x, _ in data], PAGES[..., :3])
    assert len(read_photos(images, model.schema.details, pages="samples")) == 3


@pytest.mark.parametrize("ink", [(0,), (255,), (0, 255)])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_drawing_on_a_transparent_background_is_kept(ink, bands, save, tmp_path):
    for level in ink:
        save(f"a/{level}.png", np.dstack([np.full(DISC.shape, level)] * bands + [DISC * 255]))
    data = read_images(tmp_path)
    for again in (data, read_photos(tmp_path, data.details())):
        for level, (x, _) in zip(ink, again, strict=True):
            np.testing.assert_array_equal(x[:, :, 0] == level, DISC)
    with Image.open(data.paths[0]) as image:
        given = fit_schema(read_images(tmp_path)).source(image, targets=False).dataset
        np.testing.assert_array_equal(given[0][0], data[0][0])
    assert not read_images(tmp_path, background="none")[0][0].std()
    np.testing.assert_array_equal(
        read_images(tmp_path, channels=bands + 1)[0][0][..., -1] > 0, DISC
    )


def test_a_mask_drawn_in_black_on_nothing_is_kept(pairs):
    folders = pairs(np.dstack([DISC * 0] * 3 + [DISC * 255]))
    data = read_segmentation(*folders)
    np.testing.assert_array_equal(data[0][1], DISC)
    np.testing.assert_array_equal(read_like(data.details(), *folders)[0][1], DISC)


def test_further_frames_are_mentioned(save, noise, tmp_path, capsys):
    save("a/a.gif", noise(4, 4), save_all=True, append_images=[Image.fromarray(noise(4, 4))])
    read_images(tmp_path)
    assert "only the first frame of 1 animation" in capsys.readouterr().err


@pytest.mark.parametrize("color", [(255, 0, 0), (128, 0, 0), (0, 0, 255), (1, 1, 1), (255,) * 3])
def test_faint_jpeg_masks_give_their_regions(color, pairs):
    folders = pairs(DISC[:, :, None] * color, extension="jpg", quality=95)
    with pytest.raises(DataError, match="is a JPEG") as error:
        read_segmentation(*folders)
    for options in (followed(error.value), {"threshold": 128}):
        data = read_segmentation(*folders, **options)
        assert (data[0][1] == DISC).mean() > 0.97
        np.testing.assert_array_equal(read_like(data.details(), *folders)[0][1], data[0][1])


@pytest.mark.parametrize("options", [{"threshold": 200}, {"size": 2}])
def test_a_set_left_with_one_class_gets_a_warning_and_a_cure(options, pairs):
    spot = np.pad([[90]], ((0, 7), (0, 7)))
    folders = pairs(spot)
    with pytest.warns(MinnetWarning, match="is of one class") as caught:
        read_segmentation(*folders, **options)
    cured = read_segmentation(*folders, **(options | followed(caught[0].message)))
    np.testing.assert_array_equal(cured[0][1], spot > 0)


@pytest.mark.parametrize("different", [1, 9])
def test_stray_pixels_are_ignored_and_counted(different, pairs):
    mask = COLORS[THIRDS.repeat(20, 0).repeat(10, 1)]
    mask[5, 10:100:10] = [(n % different + 1, 2, 3) for n in range(9)]
    with pytest.warns(MinnetWarning, match="ignoring 9 stray pixels"):
        data = read_segmentation(*pairs(mask))
    assert len(data.classes) == 3
    assert (data[0][1] == -1).sum() == 9 == mask[..., 0].size - data.class_counts().counts.sum()


def test_a_rare_class_number_is_no_stray(pairs):
    mask = THIRDS.repeat(20, 0).repeat(10, 1)
    mask[5, 5] = 3
    assert read_segmentation(*pairs(mask)).classes == [0, 1, 2, 3]


@pytest.mark.parametrize("sides", [(12,), (4, 3)])
def test_numbered_objects_get_a_warning_and_become_one_class(sides, pairs):
    grids = [np.pad(np.arange(1, n * n + 1).reshape(n, n), (0, 13 - n)) for n in sides]
    masks = [grid.repeat(3, 0).repeat(3, 1) for grid in grids]
    folders = pairs(*masks)
    with pytest.warns(MinnetWarning, match="number its objects") as caught:
        read_segmentation(*folders)
    data = read_segmentation(*folders, **followed(caught[0].message))
    np.testing.assert_array_equal([y for _, y in data], np.array(masks) > 0)


@pytest.mark.parametrize(("extension", "bands"), [("png", ()), ("jpg", (3,))])
def test_swapped_images_and_masks_are_refused(extension, bands, save, noise, tmp_path):
    save(f"images/a.{extension}", noise(48, 48, *bands))
    save("masks/a.png", DISC)
    with pytest.raises(DataError, match="swapped"):
        read_segmentation(tmp_path / "masks", tmp_path / "images")


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_masks_may_be_arrays(folder, save, noise, tmp_path):
    (tmp_path / folder).mkdir()
    for name, mask in (("a", THIRDS), ("b", THIRDS[:, :, None] * 1.0), ("c", THIRDS > 0)):
        save(f"images/{name}.png", noise(6, 12))
        np.save(tmp_path / folder / f"{name}_mask.npy", mask)
    data = read_segmentation(tmp_path / "images", tmp_path / folder)
    np.testing.assert_array_equal([y for _, y in data], [THIRDS, THIRDS, THIRDS > 0])
    np.save(tmp_path / folder / "c_mask.npy", np.eye(3)[THIRDS])
    with pytest.raises(DataError, match=r"c_mask\.npy.*argmax"):
        read_segmentation(tmp_path / "images", tmp_path / folder)


def test_labelme_shapes_are_drawn_and_keep_their_classes(save, noise, tmp_path):
    def annotate(name, *shapes):
        save(f"{name}.jpg", noise(48, 48, 3))
        keys = ("label", "shape_type", "points")
        shapes = [dict(zip(keys, shape, strict=True)) for shape in shapes]
        document = {"shapes": shapes, "imageHeight": 48, "imageWidth": 48}
        (tmp_path / f"{name}.json").write_text(json.dumps(document))

    sand = ("sand", "circle", [[24, 24], [24, 38.5]])
    annotate("one/a", ("coral", "polygon", [[2, 1], [9, 1], [9, 4], [2, 4]]), sand)
    annotate("one/b", ("sand", "rectangle", [[9, 4], [2, 1]]))
    annotate("two/a", sand)
    data = read_segmentation(tmp_path / "one", tmp_path / "one")
    assert data.classes == ["background", "coral", "sand"]
    box = np.pad(np.ones((4, 8)), ((1, 43), (2, 38)))
    np.testing.assert_array_equal([data[0][1] == 1, data[1][1] == 2], [box, box])
    assert ((data[0][1] == 2) == DISC).mean() > 0.97
    other = pickle.loads(pickle.dumps(read_like(data.details(), *[tmp_path / "two"] * 2)))
    np.testing.assert_array_equal(other[0][1], 2 * (data[0][1] == 2))
    (tmp_path / "two/a.json").write_text('{"images": [], "annotations": []}')
    with pytest.raises(DataError, match="not labelme's"):
        read_segmentation(tmp_path / "two", tmp_path / "two")


def saved_as(form, pairs):
    if form == "palette":
        return pairs(THIRDS, folder=form, palette=COLORS)
    if form == "optimised palette":
        return pairs(2 - THIRDS, folder=form, palette=COLORS[::-1])
    masks = {
        "numbers": THIRDS,
        "colours": COLORS[THIRDS],
        "greyed": np.asarray(Image.fromarray(COLORS[THIRDS]).convert("L")),
        "standard colours": np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)])[THIRDS],
        "0 and 1": THIRDS // 2,
        "0 and 255": THIRDS // 2 * 255,
        "thresholded": THIRDS // 2 * 200,
        "red on black": COLORS[THIRDS // 2],
    }
    return pairs(masks[form], folder=form)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        *(("palette", form) for form in ("numbers", "colours", "greyed", "optimised palette")),
        *(("colours", form) for form in ("palette", "greyed", "optimised palette")),
        *(("numbers", form) for form in ("palette", "standard colours")),
        ("0 and 1", "0 and 255"),
        ("thresholded", "0 and 1"),
        ("0 and 255", "0 and 1"),
        ("0 and 255", "red on black"),
        ("red on black", "0 and 255"),
    ],
)
def test_the_same_labels_saved_another_way_match_the_models(trained, given, pairs):
    data = read_segmentation(*saved_as(trained, pairs), threshold=trained == "thresholded")
    schema, folders = fit_schema(data), saved_as(given, pairs)
    for other in (read_like(schema.details, *folders), read_segmentation(*folders)):
        y = np.empty((1, 6, 12), np.int16)
        schema.source(other).read(np.arange(1), np.empty((1, 6, 12, 3), np.uint8), y)
        np.testing.assert_array_equal(y[0], data[0][1])


def test_class_numbers_match_a_model_of_listed_colours(pairs):
    colors = dict(zip("abc", COLORS, strict=True))
    like = read_segmentation(*saved_as("colours", pairs), colors=colors).details()
    np.testing.assert_array_equal(read_like(like, *saved_as("numbers", pairs))[0][1], THIRDS)


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_a_file_replaced_by_one_of_another_size_is_named(folder, pairs, save):
    data = read_segmentation(*pairs(THIRDS), size=4)
    save(f"set/{folder}/0.png", THIRDS[:, 1:])
    with pytest.raises(DataError, match=rf"{folder}.0\.png is 6x11, and was 6x12"):
        data[0]


@pytest.fixture
def loose(save, noise, tmp_path):
    """Three images, and a function that reads them with a table of that text."""
    for name in ("1.png", "2.jpg", "more/3.png"):
        save(f"photos/{name}", noise(4, 4))

    def read(text, **options):
        (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
        return read_images(tmp_path / "photos", labels=tmp_path / "labels.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "file,kind\nmore/3.png,ü\n1.png,ü\n2.jpg,b\n",
        "\ufeffLabel;id;note\r\nü;1;x, y\r\nb;2;\r\nü;3;\r\n",
        "C:\\photos\\1.png\tü\nphotos/2.jpg\tb\n3.png\tü",
        ",path,kind\n0,1.png,ü\n1,2.jpg,b\n2,3.png,ü\n",
        ",path,kind\n1,2.jpg,b\n2,1.png,ü\n3,3.png,ü\n",
    ],
)
def test_labels_may_come_from_a_table(text, loose):
    data = loose(text)
    assert [data.classes[y] for _, y in data] == ["ü", "b", "ü"]


def test_labels_that_are_numbers_are_classes_or_quantities(loose):
    data = loose("id,y\n1,10\n2,9\n3,10")
    assert (data.classes, data.with_task("regression")[1][1]) == ([9, 10], [9.0])
    assert [y for _, y in loose("id,y\n1,0.5\n2,9\n3,10")] == [[0.5], [9], [10]]


def test_a_table_of_labels_that_does_not_fit_is_explained(loose, tmp_path):
    with pytest.raises(DataError, match="which column") as error:
        loose(text := "id,age,sex\n1,4,f\n2,5,m\n3,5,f")
    assert loose(text, **followed(error.value)).classes == ["f", "m"]
    with pytest.raises(DataError, match=r"labels 1\.png both"):
        loose("id,y\n1,a\n1.png,b")
    with pytest.raises(DataError, match="names any of the images"):
        loose("id,y\n7,a")
    with pytest.warns(MinnetWarning) as caught:
        assert len(loose("id,y\n1,a\n2,b\n3,\n4,a")) == 2
    assert "more/3.png" in str(caught[0].message) and "'4'" in str(caught[1].message)


def test_labels_are_read_from_any_kind_of_table(loose, save, noise, tmp_path):
    assert loose("Survey of May\n\nfile|kind\n1.png|EU\n2.jpg|NA\n3.png|EU").classes == ["EU", "NA"]
    with pytest.warns(MinnetWarning, match=r"no label .* 2\.jpg"):
        assert [y for _, y in loose("id;y\n1;0,5\n2;NA\n3;7")] == [[0.5], [7]]
    for name in ("007.png", "010.png"):
        save(f"numbered/{name}", noise(4, 4))
    frame = extra("pandas").DataFrame({"id": [10, 7], "kind": ["b", "a"]})
    frame.to_parquet(tmp_path / "labels.parquet")
    frame.to_excel(tmp_path / "labels.xlsx")
    for table in ("labels.parquet", "labels.xlsx"):
        data = read_images(tmp_path / "numbered", labels=tmp_path / table)
        assert [data.classes[y] for _, y in data] == ["a", "b"]


def test_red_masks_among_white_ones_are_not_erased_unannounced(pairs):
    masks = [DISC[..., None] * np.uint8(color) for color in ((255, 255, 255), (255, 0, 0))]
    folders = pairs(*masks, 0 * masks[0], extension="jpg", quality=90)
    with pytest.warns(MinnetWarning, match="come out blank") as caught:
        read_segmentation(*folders, threshold=128)
    data = read_segmentation(*folders, **followed(caught[0].message))
    assert all((data[i][1] == drawn).mean() > 0.99 for i, drawn in enumerate([DISC, DISC, 0]))


def test_what_a_decoder_leaves_out_is_announced(pairs, tmp_path, capsys):
    frames = [Image.fromarray(np.uint8(255) * ~DISC)]
    read_segmentation(*pairs(DISC * 255, extension="gif", save_all=True, append_images=frames))
    assert "only its first frame" in capsys.readouterr().err
    (tmp_path / "deep" / "a").mkdir(parents=True)
    for highest, cut in ((4095, True), (255, False), (100, False)):
        (tmp_path / "deep/a/x.ppm").write_bytes(b"P6 2 2 %d\n" % highest + bytes(12 + 12 * cut))
        read_images(tmp_path / "deep")
        assert ("1 cut to 8 bits" in capsys.readouterr().err) == cut


def test_a_pickled_mask_is_not_called_damaged(save, noise, tmp_path):
    save("cells/a.png", noise(6, 12))
    np.save(tmp_path / "cells" / "a_seg.npy", {"masks": THIRDS})
    with pytest.raises(DataError, match=r"pickled objects.* labels alone"):
        read_segmentation(tmp_path / "cells", tmp_path / "cells")


def test_a_folder_around_the_classes_is_pointed_out(save, noise, tmp_path):
    for name in ("cat", "dog"):
        save(f"set/pets/{name}/1.png", noise(4, 4))
    with pytest.warns(MinnetWarning, match=r"only class.*read_images\(.*pets'\)"):
        read_images(tmp_path / "set")


def test_advice_to_join_pages_joins_those_of_a_hyperstack(noise, tmp_path):
    (tmp_path / "a").mkdir()
    stack = noise(3, 2, 8, 8)
    tifffile.imwrite(tmp_path / "a/x.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    assert len(read_images(tmp_path)) == 3
    joined = read_images(tmp_path, pages="channels")[0][0]
    np.testing.assert_array_equal(joined, stack.reshape(6, 8, 8).transpose(1, 2, 0))


def test_a_spare_band_in_some_pictures_is_left_out_and_announced(save, noise, tmp_path, capsys):
    save("a/0.png", noise(6, 8, 3))
    tifffile.imwrite(tmp_path / "a/1.tif", PAGES[0], photometric="rgb", extrasamples=[0])
    np.testing.assert_array_equal(read_images(tmp_path)[1][0], PAGES[0, :, :, :3])
    assert "first 3 bands of 4" in capsys.readouterr().err
