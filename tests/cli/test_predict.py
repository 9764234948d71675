"""`predict` and `evaluate`."""

import csv
import io
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import extra

import minnet
from minnet.cli.outputs import csv_line

MODEL = "m.safetensors"


def fit(net, data, **options):
    model = minnet.train(net, data, **options).model
    model.save(MODEL)
    return model


def parsed(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def labelled(text):
    """Predicted classes, without the probability beside each."""
    rows = parsed(text)
    assert rows[0][-1] == "probability"
    return [row[:-1] for row in rows]


def results(text):
    """The predictions for a table, without their row numbers."""
    assert parsed(text)[0][0] == "row"
    return [row[1:] for row in parsed(text)]


@pytest.fixture
def segmenter(cli, scenes):
    Path("names.txt").write_text("3 dark\n7 bright\n11 void\n")
    data = minnet.read_segmentation("photos", "masks", "void", (6, 8), names="names.txt")
    return fit(minnet.segnet((4,)), data, optimizer=minnet.Adam(0.05), epochs=8)


def test_labels_and_probabilities(cli, table):
    model = fit(minnet.feedforward(3), minnet.read_table(table, drop="value"), epochs=20)
    labels = model.predict(table).tolist()
    header, *rows = results(cli(f"predict {MODEL} t.csv").out)
    assert (header, [row[0] for row in rows]) == (["kind", "probability"], labels)
    assert [np.float32(row[1]) for row in rows] == model.predict_proba(table).max(axis=1).tolist()

    cli(f"predict {MODEL} t.csv --probabilities --out new/p.csv")
    header, *rows = results(Path("new/p.csv").read_text())
    assert header == ["kind", "p(down)", "p(up)"]
    assert [row[0] for row in rows] == labels
    shares = np.array([row[1:] for row in rows], np.float32)
    np.testing.assert_array_equal(shares, model.predict_proba(table))
    assert [row[1] for row in cli(f"predict {MODEL} t.csv --json").json["rows"]] == labels

    Path("odd.txt").write_text("b!a\n0.5!2\n0.5!-2\n")
    rows = labelled(cli(f"predict {MODEL} odd.txt --separator !").out)
    assert [row[1] for row in rows[1:]] == ["up", "down"]
    assert cli(f"predict {MODEL} t.csv --budget 10", status=3).out == ""


def test_no_file_is_replaced_unasked_and_no_input_ever(cli, table):
    extra("onnx")
    fit(minnet.feedforward(3), minnet.read_table(table, drop="value"), epochs=1)
    Path("link.csv").symlink_to("t.csv")
    inputs = {name: Path(name).read_bytes() for name in ("t.csv", "link.csv", MODEL)}
    for target in inputs:
        line = f"predict {MODEL} t.csv --out {target} --overwrite"
        assert "an input" in cli(line, status=2).err
    commands = {
        "mine.csv": f"predict {MODEL} t.csv --out mine.csv",
        "mine.png": f"evaluate {MODEL} t.csv --plot mine.png",
        "m.onnx": f"export {MODEL}",
    }
    for name, line in commands.items():
        Path(name).write_bytes(b"mine")
        assert "--overwrite" in cli(line, status=2).err and Path(name).read_bytes() == b"mine"
        cli(line, "--overwrite")
        assert Path(name).read_bytes() != b"mine"
    assert {name: Path(name).read_bytes() for name in inputs} == inputs


def test_a_plot_replaces_no_image_or_mask(cli, segmenter):
    for target in ("photos/0.png", "masks/0.png"):
        line = f"evaluate {MODEL} photos --masks masks --plot {target} --overwrite"
        assert "an input" in cli(line, status=2).err


def test_predictions_carry_their_row_and_identifier(cli, table):
    fit(minnet.feedforward(3), minnet.read_table(table, drop="value"), epochs=20)
    Path("new.csv").write_text("id,a,b\n007,2,0\n,,\n=A1,-2,0\n9,2,1\n")
    rows = [["2", "007", "up"], ["4", "'=A1", "down"], ["5", "9", "up"]]
    assert labelled(cli(f"predict {MODEL} new.csv").out) == [["row", "id", "kind"], *rows]


def test_a_row_far_outside_the_training_data_is_marked_and_counted(cli, table):
    fit(minnet.feedforward(3), minnet.read_table(table, drop="value"), epochs=1)
    Path("new.csv").write_text("a,b\n1,3\n0,5000\n-1,0\n")
    shown = cli(f"predict {MODEL} new.csv")
    assert [row[-1] for row in parsed(shown.out)] == ["out_of_range", "", "b", ""]
    assert "1 of 3 rows" in shown.err and "5000 in column 'b'" in shown.err


def test_negative_values_stay_numbers_and_are_scored_in_their_units(cli, table):
    data = minnet.read_table(table, "value", "kind")
    model = fit(minnet.feedforward(3), data, epochs=10)
    header, *rows = results(cli(f"predict {MODEL} t.csv").out)
    values = np.array(rows, float)[:, 0]
    assert header == ["value"]
    np.testing.assert_allclose(values, model.predict(table), rtol=1e-7)
    truth = np.loadtxt(table, delimiter=",", skiprows=1, usecols=2)
    shown = cli(f"evaluate {MODEL} t.csv --json").json
    assert shown["mse"] == pytest.approx(np.mean((values - truth) ** 2), rel=1e-3)
    assert "RMSE" in cli(f"evaluate {MODEL} t.csv").out
    cli(f"predict {MODEL} t.csv --probabilities", status=2)


@pytest.mark.parametrize(("origin", "digits"), [(0, 7), (1.7e9, 15)])
def test_values_get_the_digits_that_a_float32_net_can_give(cli, origin, digits):
    x = np.random.default_rng(0).normal(size=40)
    np.savetxt("t.csv", np.c_[x, origin + 10 * x], "%.4f", ",", header="a,when", comments="")
    data = minnet.read_table("t.csv", "when")
    model = fit(minnet.feedforward(2), data, epochs=2, validation=0.5)
    _, *rows = results(cli(f"predict {MODEL} t.csv").out)
    assert max(len(cell.lstrip("-0.").replace(".", "")) for row in rows for cell in row) == digits
    np.testing.assert_allclose(np.array(rows, float)[:, 0], model.predict(data), rtol=0, atol=1e-5)
    shown = cli(f"predict {MODEL} t.csv --json").json["rows"]
    assert [[str(value) for value in row[1:]] for row in shown] == rows


def test_users_text_stays_text(cli):
    labels = ["=1+1", "[/bold][red]x", "go\x9b2Jne", ":smile:"]
    rows = [f"{index % 4},{labels[index % 4]}" for index in range(40)]
    Path("t.csv").write_text("\n".join(["x,@kind", *rows]), encoding="utf-8")
    fit(minnet.feedforward(8), minnet.read_table("t.csv"), epochs=100)
    written = [row[:1] for row in results(cli(f"predict {MODEL} t.csv").out)]
    assert written[:5] == [["'@kind"], ["'=1+1"], *([label] for label in labels[1:])]
    shown = cli(f"evaluate {MODEL} t.csv --confusion").out
    assert all(label.replace("\x9b", "\\x9b") in shown for label in labels)
    assert "\x9b" not in shown
    assert set(cli(f"evaluate {MODEL} t.csv --json").json["classes"]) == set(labels)
    for line in ("plan", f"predict {MODEL}", "plan --net"):
        assert "\x1b" not in cli(line, "\x1b[2J[/b]", status=2).err


def test_spreadsheet_cells():
    formulas = ["=A1", "+A1", "-1+1", "@x", " =A1", "\t1", "\r=A1"]
    assert parsed(csv_line(formulas)) == [["'" + text for text in formulas]]
    assert csv_line([-1, -2.5e-7, "-1", "+1.5", "a-b"]) == "-1,-2.5e-07,-1,+1.5,a-b\n"
    assert csv_line(["a;=1", "a\r=1", 'a"b', ""]) == '"a;=1","a\r=1","a""b",""\n'


def test_images_get_a_row_each_by_file_name(cli):
    for name, level in (("dark", 10), ("light", 240)):
        Path("set", name).mkdir(parents=True)
        for index in range(2):
            Image.new("L", (4, 4), level + index).save(f"set/{name}/{index}.png")
    fit(minnet.feedforward(2), minnet.read_images("set"), epochs=20)
    expected = [[f"{name}/{index}.png", name] for name in ("dark", "light") for index in range(2)]
    assert labelled(cli(f"predict {MODEL} set").out) == [["file", "prediction"], *expected]
    assert cli(f"evaluate {MODEL} set --json").json["confusion"] == [[2, 0], [0, 2]]


def test_masks_have_each_images_size_and_the_training_masks_values(cli, segmenter):
    Path("new/sub").mkdir(parents=True)
    sizes = {"a.jpg": (24, 18), "a.png": (8, 6), "sub/b.bmp": (40, 10)}
    for name, size in sizes.items():
        Image.open("photos/0.png").resize(size).save(f"new/{name}")
    for _ in range(2):  # the second time its own masks lie among the photos
        shown = cli(f"predict {MODEL} new --out new/out --overlays --overwrite --json").json
        assert shown["samples"] == 3
    for stem, size in zip(("a.jpg", "a.png", "sub/b"), sizes.values(), strict=True):
        with Image.open(f"new/out/{stem}.png") as mask:
            assert (mask.mode, mask.size) == ("P", size)
        with Image.open(f"new/out/{stem}_overlay.png") as overlay:
            assert overlay.size == size
    expected = np.where(segmenter.predict("new/a.png")[0] == "bright", 7, 3)
    assert set(expected.flat) == {3, 7}
    np.testing.assert_array_equal(Image.open("new/out/a.png.png"), expected)


def test_masks_replace_no_input_and_no_true_mask(cli, segmenter):
    before = {path: path.read_bytes() for path in Path().glob("*/*.png")}
    assert "input" in cli(f"predict {MODEL} photos --out photos --overwrite", status=2).err
    assert "--overwrite" in cli(f"predict {MODEL} photos --out masks", status=2).err
    assert "--out" in cli(f"predict {MODEL} photos", status=2).err
    assert {path: path.read_bytes() for path in Path().glob("*/*.png")} == before
    cli(f"predict {MODEL} photos --out masks --overwrite")
    assert Path("masks/0.png").read_bytes() != before[Path("masks/0.png")]


def test_a_large_folder_takes_no_more_memory(cli, segmenter):
    def peak(count):
        Path(f"in{count}").mkdir()
        for index in range(count):
            shutil.copy("photos/0.png", f"in{count}/{index}.png")
        tracemalloc.start()
        try:
            cli(f"predict {MODEL} in{count} --size 128x128 --chunk-size 2 --out out{count}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(4), peak(64)
    assert many - few < 60 * 128 * 128 / 2  # half a byte for each further pixel


def test_evaluate_remembers_size_names_and_void(cli, segmenter):
    Path("names.txt").unlink()
    cli(f"predict {MODEL} photos --out written")
    truth, guess = (
        np.stack([Image.open(f"{folder}/{index}.png") for index in range(6)])
        for folder in ("masks", "written")
    )
    confusion = [[int(((truth == t) & (guess == g)).sum()) for g in (3, 7)] for t in (3, 7)]
    shown = cli(f"evaluate {MODEL} photos --masks masks --json").json
    assert (shown["classes"], shown["confusion"]) == (["dark", "bright"], confusion)
    row = cli(f"evaluate {MODEL} photos --masks masks").out.splitlines()[-1].split()
    assert row[:2] == ["bright", str(sum(confusion[1]))]
    assert row[3] == f"{confusion[1][1] / sum(confusion[1]):.3f}"
    assert "--masks" in cli(f"evaluate {MODEL} photos", status=2).err


def test_an_absent_class_has_null_scores(cli, table):
    fit(minnet.feedforward(3), minnet.read_table(table, drop="value"), epochs=20)
    Path("ups.csv").write_text("a,b,kind\n2,0,up\n3,1,up\n")
    assert cli(f"evaluate {MODEL} ups.csv --json").json["recall"] == [None, 1.0]


def test_masks_beside_their_images_are_not_predicted(cli, scenes):
    for mask in Path("masks").iterdir():
        mask.rename(f"photos/{mask.stem}_L.png")
    fit(minnet.segnet((2,)), minnet.read_segmentation("photos", "photos"), epochs=1)
    assert "Left out 6 masks named NAME_L" in cli(f"predict {MODEL} photos --out out").err
    assert sorted(path.name for path in Path("out").iterdir()) == [f"{n}.png" for n in range(6)]


def test_out_is_not_given_a_name_that_belies_it(cli, table):
    fit(minnet.feedforward(2), minnet.read_table(table), epochs=1)
    assert "--out p.csv" in cli(f"predict {MODEL} t.csv --out p.xlsx", status=2).err
    assert "--out net" in cli("train t.csv --out net.safetensors", status=2).err
    assert sorted(path.name for path in Path().iterdir()) == [MODEL, "t.csv"]


def test_labels_new_to_the_model_count_as_wrong(cli):
    rows = "x,kind\n" + "0.5,a\n1.5,b\n2.5,c\n" * 6
    Path("known.csv").write_text(rows)
    Path("renamed.csv").write_text(rows.replace(",c", ",d"))
    cli("train known.csv --validation 0 --epochs 50 --out kinds")
    assert cli("evaluate kinds known.csv --json").json["accuracy"] == 1
    scores = cli("evaluate kinds renamed.csv --json").json
    assert (scores["accuracy"], scores["unknown"], scores["precision"]) == (2 / 3, 6, [1, 1, 0])
    assert "as wrong the 6 samples" in cli("evaluate kinds renamed.csv").out


def test_a_stack_gets_a_mask_and_an_overlay_for_each_page(cli, segmenter):
    photos = [np.asarray(Image.open(f"photos/{index}.png").resize((8, 6))) for index in range(5)]
    tifffile.imwrite("stack.tif", np.array(photos))
    cli(f"predict {MODEL} stack.tif --out out --overlays")
    assert "--overwrite" in cli(f"predict {MODEL} stack.tif --out out", status=2).err
    expected = np.where(segmenter.predict(np.array(photos)) == "bright", 7, 3)
    np.testing.assert_array_equal(tifffile.imread("out/stack.tif"), expected)
    assert tifffile.imread("out/stack_overlay.tif").shape == (5, 6, 8, 3)


def test_one_image_and_its_mask_need_no_folders(cli):
    photo = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    truth = (photo[..., 0] > 127).astype(np.uint8)
    tifffile.imwrite("mosaic.tif", photo)
    tifffile.imwrite("truth.tif", truth)
    pair = "mosaic.tif --masks truth.tif"
    cli(f"train {pair} --size own --augment crop:16x16 --net unet:2,2 --validation 0 -o run")
    right = minnet.load("run").predict(photo)[0] == truth
    assert cli(f"evaluate run {pair} --json").json["accuracy"] == pytest.approx(right.mean())
    assert "give the folder" in cli("evaluate run mosaic.tif --masks mosaic.tif", status=2).err


def test_resizing_is_announced_and_its_cure_predicts_at_full_resolution(cli, segmenter):
    photo = np.asarray(Image.open("photos/0.png").resize((300, 270)))
    place = [(33550, "d", 3, (0.5, 0.5, 0.0), True), (34737, "s", 0, "WGS 84|", True)]
    tifffile.imwrite("mosaic.tif", photo, extratags=place)
    assert "to 6x8, the size in training. --size own" in cli(f"predict {MODEL} mosaic.tif -o a").err
    assert "Resized" not in cli(f"predict {MODEL} mosaic.tif --size own -o b").err
    with tifffile.TiffFile("b/mosaic.tif") as file:
        unresized = minnet.data.read_photos("mosaic.tif", segmenter.schema.details, own_size=True)
        expected = np.where(segmenter.predict(unresized)[0] == "bright", 7, 3)
        np.testing.assert_array_equal(file.asarray(), expected)
        assert [file.pages[0].tags[tag[0]].value for tag in place] == [tag[3] for tag in place]


@pytest.mark.parametrize(
    ("folders", "ending"),
    [(("images", "masks"), "_m"), (("seg_train/seg_train/", "seg_test/seg_test/"), "")],
)
def test_folders_that_are_no_classes_get_the_command_that_was_meant(folders, ending, cli):
    for folder, suffix in zip(folders, ("", ending), strict=True):
        for name in ("a", "b"):
            path = Path("set", folder + name * folder.endswith("/"), f"{name}{suffix}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.eye(8, dtype=np.uint8)).save(path)
    meant = " ".join(cli("plan set").err.split("meant")[1].split()[:3])
    assert ("--masks" if ending else "--validation") in meant
    said = cli(f"plan {meant}").err
    assert "meant" not in said and ("2 classes: 0, 1" if ending else "2 classes: a, b") in said


def test_labels_in_a_table_are_offered_trained_on_and_scored(cli):
    Path("set").mkdir()
    for index in range(4):
        Image.new("L", (4, 4), 80 * index).save(f"set/{index}.png")
    Path("y.csv").write_text("id,who,kind\n0,x,dark\n1,y,dark\n2,x,light\n3,y,light\n")
    assert "--labels" in cli("plan set", status=2).err
    cli("train set --labels y.csv --target kind --net feedforward:2 --validation set --out run")
    assert cli("evaluate run set --labels y.csv --json").json["confusion"] == [[2, 0], [0, 2]]
    tifffile.imwrite("stack.tif", np.array([0, 240], np.uint8).repeat(20).reshape(2, 4, 5))
    rows = [["file", "page", "prediction"], ["stack.tif", "1", "dark"], ["stack.tif", "2", "light"]]
    assert labelled(cli("predict run stack.tif").out) == rows


def test_many_classes_get_their_commonest_confusions(cli):
    labels = np.arange(300).repeat(3)
    np.savetxt("t.csv", np.c_[labels % 7, labels], "%d", ",", header="a,kind", comments="")
    model = fit(minnet.feedforward(2), minnet.read_table("t.csv"), epochs=0)
    shown = cli(f"evaluate {MODEL} t.csv --confusion").out.partition("commonest confusions")[2]
    rows = [line.split() for line in shown.splitlines()[3:]]
    matrix = model.evaluate("t.csv")["confusion"]
    assert len(rows) == 20
    assert all(a != b and matrix[int(a), int(b)] == int(count) == 3 for a, b, count in rows)


def test_several_yes_or_no_labels(cli):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt("t.csv", np.c_[x, x > 0], "%.3g", ",", header="a,b,east,north", comments="")
    cli("train t.csv --target east,north --loss binary --validation 0 --epochs 40 --out r")
    header, *rows = results(cli("predict r t.csv --probabilities").out)
    assert header == ["east", "north", "p(east)", "p(north)"]
    cells = np.array(rows, float)
    assert (cells[:, :2] == (x > 0)).all()
    assert (cells[:, 2:].round() == (x > 0)).all()
    assert results(cli("predict r t.csv").out)[1:] == [row[:2] for row in rows]
    assert cli("evaluate r t.csv --json").json["accuracy_each"] == [1, 1]
    assert "north" in cli("evaluate r t.csv").out
