"""What people hand over without thinking, from training to prediction."""

import pickle
import warnings

import numpy as np
import pytest
from PIL import Image
from support import extra, shared

import minnet
from minnet.errors import DataError, MinnetWarning

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
MASKS = RANDOM.integers(0, 3, (6, 8, 8))
LABELS = np.arange(6) % 2


def fit(net, data, **options):
    return minnet.train(net, data, epochs=2, **options).model


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize("as_object", [False, True])
def test_one_hot_masks_train_as_the_class_numbers_do(dtype, as_object, tmp_path):
    one_hot = np.eye(3, dtype=dtype)[MASKS]
    data = list(zip(IMAGES, one_hot, strict=True)) if as_object else (IMAGES, one_hot)
    options = {"validation": 0.3, "class_weights": "median", "augment": "flip"}
    plain = fit(minnet.segnet((2,)), (IMAGES, MASKS), **options)
    run = minnet.train(minnet.segnet((2,)), data, epochs=2, **options)
    model = minnet.load(run.model.save(tmp_path))
    assert model.classes == [0, 1, 2]
    np.testing.assert_array_equal(model.predict(IMAGES), np.eye(3)[plain.predict(IMAGES)])
    assert model.evaluate(data)["loss"] == plain.evaluate((IMAGES, MASKS))["loss"]


def test_one_hot_pixels_without_a_class_are_ignored_only_on_request():
    gaps = np.eye(3)[MASKS][..., :2]
    assert minnet.build(minnet.segnet((2,)), (IMAGES, gaps)).classes is None
    model = minnet.build(minnet.segnet((2,)), (IMAGES, gaps), task="classification")
    counted = model.evaluate((IMAGES, gaps))["confusion"].sum(axis=1)
    assert counted.tolist() == np.bincount(MASKS.ravel())[:2].tolist()


def test_255_in_mask_arrays_is_pointed_out(capsys):
    minnet.build(minnet.segnet((2,)), (IMAGES, np.where(MASKS == 2, 255, MASKS)))
    assert "255 is a class" in capsys.readouterr().err


def test_masks_that_do_not_fit_are_not_blamed_on_the_net():
    with pytest.raises(DataError, match=r"channels first.*moveaxis"):
        fit(minnet.segnet((2,)), (IMAGES.transpose(0, 3, 1, 2), MASKS))
    with pytest.raises(DataError, match="Channels come last"):  # too narrow to tell by itself
        fit(minnet.segnet((2,)), (IMAGES[:, :, :4].transpose(0, 3, 1, 2), MASKS[:, :, :4]))
    with pytest.raises(DataError, match=r"but the masks \(4, 8\)"):
        fit(minnet.segnet((2,)), (IMAGES, MASKS[:, :4]))


@pytest.mark.parametrize(("trained", "given"), [(IMAGES / 255, IMAGES), (IMAGES / 1, IMAGES / 255)])
def test_a_model_of_float_images_notices_another_scale(trained, given, tmp_path):
    model = minnet.load(minnet.build(minnet.cnn((2,)), (trained, LABELS)).save(tmp_path))
    with pytest.raises(DataError, match="Give them on the scale"):
        model.predict(given)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(trained[:1])


def test_pillow_images_are_read_as_their_files_are(tmp_path):
    model = minnet.build(minnet.cnn((2,)), (IMAGES, LABELS))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(IMAGES[0]).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(IMAGES[1]).quantize(16).save(tmp_path / "palette.png")
    for path in (tmp_path / "turned.png", tmp_path / "palette.png"):
        with Image.open(path) as image:
            np.testing.assert_array_equal(model.forward(image), model.forward(path))
            np.testing.assert_array_equal(model.forward([image]), model.forward(path))


def test_transparent_pillow_images_are_laid_on_white_unless_that_hides_them():
    model, ink = minnet.build(minnet.cnn((2,)), (IMAGES, LABELS)), MASKS[0] == 0
    black, white = (np.dstack([np.full((8, 8, 3), level), ink * 255]) for level in (0, 255))
    shown = np.where(ink[..., None], 0, white[..., :3])
    drawing = Image.fromarray(black.astype(np.uint8))
    np.testing.assert_array_equal(model.forward(drawing), model.forward(shown))
    with pytest.raises(DataError, match="white on transparent"):
        model.forward(Image.fromarray(white.astype(np.uint8)))


def test_a_folder_is_scored_as_the_training_folder_was_read(tmp_path):
    for index, image in enumerate(IMAGES):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / str(index % 2) / f"{index}.png")
    data = minnet.read_images(tmp_path, size=(4, 4))
    model = minnet.build(minnet.cnn((2,)), data)
    assert model.evaluate(tmp_path)["loss"] == model.evaluate(data)["loss"]


def test_images_beside_their_masks_do_not_pass_for_two_classes():
    with pytest.warns(MinnetWarning, match="If SegmentationClass holds the masks"):
        minnet.read_images(shared("voc"), size=(8, 8))


def test_a_few_rows_of_a_line_are_a_regression():
    x = np.arange(10)
    assert minnet.build(minnet.feedforward(2), (x, 2 * x)).classes is None
    assert minnet.build(minnet.feedforward(2), (x, x)).classes == list(range(10))


def test_a_file_without_labels_is_paired_with_them(tmp_path):
    x = IMAGES.reshape(6, -1).astype(float)
    np.save(tmp_path / "x.npy", x.T)
    with pytest.raises(DataError, match="transpose=True"):
        fit(minnet.feedforward(2), (minnet.read_table(tmp_path / "x.npy", target=False), LABELS))
    table = minnet.read_table(tmp_path / "x.npy", target=False, transpose=True)
    model, twin = (fit(minnet.feedforward(2), (given, LABELS)) for given in (table, x))
    np.testing.assert_array_equal(model.forward(table), twin.forward(x))
    assert model.evaluate((table, LABELS))["loss"] == twin.evaluate((x, LABELS))["loss"]


def test_pandas_pairs():
    frame = extra("pandas").DataFrame(IMAGES[:, 0, :4, 0] / 7, columns=list("abcd"))
    x, y = frame[["a", "b"]], frame[["c", "d"]]
    model = fit(minnet.feedforward(2), (x, y))
    assert model.evaluate((x, y[["d", "c"]]))["mse"] == model.evaluate((x, y))["mse"]
    with pytest.raises(DataError, match="different orders"):
        fit(minnet.feedforward(2), (x[::-1], y))
    with pytest.raises(DataError, match="'d' is an input too"):
        fit(minnet.feedforward(2), (frame, frame["d"]))
    with pytest.raises(DataError, match="a dict"):
        model.predict({"a": 1, "b": 2})


def test_small_things():
    assert minnet.synthetic(2, np.array([4, 5, 3]), 2).input_shape == (4, 5, 3)
    with pytest.raises(DataError, match=r"must be a pair \(x, y\), or"):
        fit(minnet.cnn((2,)), (IMAGES, LABELS, LABELS))
    run = minnet.train(minnet.cnn((2,)), (IMAGES, LABELS), epochs=1)
    assert run.stop_reason == "finished its 1 epoch"
    assert repr(run).startswith("<Run: 1 epoch,")


def test_a_pandas_category_is_classes_however_rare():
    y = extra("pandas").Series([10, 25, 70, 90, 300, 450], dtype="category")
    assert minnet.build(minnet.cnn((2,)), (IMAGES, y)).classes == [10, 25, 70, 90, 300, 450]


@pytest.mark.parametrize(("first", "rows"), [("450,532,kind", 12), ("0.35,0.2,rare", 13)])
def test_wavelengths_are_a_header_but_a_rare_label_is_not(first, rows, tmp_path):
    lines = [f"0.{n},0.{n * 7},{'uv'[n % 2]}" for n in range(12)]
    (tmp_path / "t.csv").write_text("\n".join([first, *lines]))
    assert len(minnet.read_table(tmp_path / "t.csv")) == rows


def test_a_label_column_that_is_not_last_is_pointed_out(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("label,p1,p2\n1,0,5\n0,3,0\n")
    minnet.read_table(tmp_path / "t.csv")
    assert 'pass target="label"' in capsys.readouterr().err


@pytest.mark.parametrize(("names", "row", "empty"), [("a", "5", ""), ("a,b", "5,6", ",")])
def test_empty_rows_do_not_shift_predictions_unannounced(names, row, empty, tmp_path, capsys):
    path = tmp_path / "t.csv"
    path.write_text(f"{names},y\n{row},u\n1{row},v\n")
    model = minnet.build(minnet.feedforward(2), minnet.read_table(path))
    path.write_text(f"{names}\n{row}\n{empty}\n{row}\n")
    assert model.schema.source(path, targets=False).dataset.row_numbers().tolist() == [2, 4]
    assert "empty rows amid the data, from line 3" in capsys.readouterr().err
    path.write_text(f"{names}\n{row}\n{empty.replace(',', 'NA,')}NA\n{row}\n{empty}\n")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(model.predict(path)) == 3


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("ARFF", "@relation r\n@attribute a numeric\n@attribute b {x,y}\n@data\n1,x\n2,y\n"),
        ("LIBSVM", "+1 1:0.5 2:1 4:-3e-2\n-1 1:0.25 3:1 4:2\n"),
    ],
)
def test_formats_that_only_look_like_tables_are_refused(tmp_path, kind, text):
    (tmp_path / "data.txt").write_text(text)
    with pytest.raises(DataError, match=kind):
        minnet.read_table(tmp_path / "data.txt")


def test_a_run_pickles_with_its_plan():
    run = minnet.train(minnet.cnn((4,)), (IMAGES, LABELS), epochs=2, validation=0.34)
    again = pickle.loads(pickle.dumps(run))
    assert again.history == run.history
    assert again.plan.buffers == run.plan.buffers
    assert (again.model.forward(IMAGES) == run.model.forward(IMAGES, backend="numpy")).all()


def shares(folder, last, unit="%"):
    lines = [f"{n}.5{unit},{n % 2}" for n in range(20)]
    (folder / "shares.csv").write_text("\n".join(["share,y", *lines, f"{last},0"]))
    return folder / "shares.csv"


@pytest.mark.parametrize(
    ("cell", "unit", "meant"), [("0.02", "%", "2%"), ("-1", "%", "-100%"), ("0.5", "‰", "500‰")]
)
def test_a_bare_fraction_among_percentages_is_refused(cell, unit, meant, tmp_path):
    with pytest.raises(DataError, match=f"line 22.*could mean {cell}{unit} or {meant}"):
        minnet.read_table(shares(tmp_path, cell, unit))


@pytest.mark.parametrize(("cell", "value"), [("0.5%", 0.5), ("45", 45), ("0", 0), ("-1.0", np.nan)])
def test_other_cells_among_percentages_are_read_as_written(cell, value, tmp_path):
    table = minnet.read_table(shares(tmp_path, cell), missing=-1)
    np.testing.assert_array_equal(table[20][0], [value])


def test_a_model_trained_on_percentages_refuses_fractions(tmp_path):
    model = minnet.build(minnet.feedforward(2), minnet.read_table(shares(tmp_path, "3%")))
    frame = extra("pandas").DataFrame({"share": [0.02, 0.155]})
    with pytest.raises(DataError, match=r"could mean 0\.02% or 2%"):
        model.predict(frame)
    assert len(model.predict(frame * 100)) == 2


@pytest.mark.parametrize("read", [minnet.read_table, str])
@pytest.mark.parametrize(
    ("trained", "scored"), [("2.5%", "0.025"), ("0.025", "2.5%"), ("2.5 kg", "2500.5 g")]
)
def test_a_target_in_another_unit_is_refused(trained, scored, read, tmp_path):
    for name, cell in (("old.csv", trained), ("new.csv", scored)):
        lines = [f"{n},{cell.replace('5', f'5{n}')}" for n in range(12)]
        (tmp_path / name).write_text("\n".join(["x,y", *lines]))
    built = minnet.build(minnet.feedforward(2), minnet.read_table(tmp_path / "old.csv"))
    model = minnet.load(built.save(tmp_path))
    assert model.evaluate(read(tmp_path / "old.csv")) == built.evaluate(str(tmp_path / "old.csv"))
    with pytest.raises(DataError, match=r"new\.csv, line 2.*'y'"):
        model.evaluate(read(tmp_path / "new.csv"))


@pytest.mark.parametrize(
    ("number_format", "factor"), [("0%", 100), ("0.00%", 100), ('0.0"%"', 1), (r"0.0\%", 1)]
)
def test_a_workbooks_percentages_are_read_as_shown(number_format, factor, tmp_path):
    book, values = extra("openpyxl").Workbook(), [0.07, 1.3, 2, 0.01234, -1e-7, 0]
    book.active.append(["share", "y"])
    for row, value in enumerate(values, 2):
        book.active.append([value, row % 2])
        book.active.cell(row, 1).number_format = number_format
    book.save(tmp_path / "shares.xlsx")
    table = minnet.read_table(tmp_path / "shares.xlsx")
    read = [table[row][0][0] for row in range(len(values))]
    np.testing.assert_allclose(read, np.multiply(values, factor), rtol=1e-6)
