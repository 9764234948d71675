"""Tables as scientists keep them: other formats, two files, legacy text, and advice that works."""

import gzip
import pickle
import warnings
from datetime import date

import numpy as np
import pytest
from data.reading import read_all
from support import extra, shared

import minnet
from minnet.advice import advice_in
from minnet.data import as_dataset, fit_schema, read_table
from minnet.data.generated import Synthetic
from minnet.data.tables import arrow, body, read_like, table
from minnet.data.tables.options import Options, Request
from minnet.data.tables.sheets import sheet_lines
from minnet.errors import DataError, MinnetWarning, OutOfMemoryError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 12, 3), dtype=np.uint8)
LABELS = np.arange(6) % 2


@pytest.fixture
def write(tmp_path):
    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def said(monkeypatch):
    """What is announced, with its advice."""
    messages = []
    monkeypatch.setattr(table, "announce", messages.append)
    return messages


def inputs(data):
    return np.array([x for x, _ in data])


def labels(data):
    return [data.classes[y] for _, y in data]


def cures(message):
    return {cure.option: cure.value for cure in advice_in(message) if cure.value is not ...}


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
def test_channels_that_come_first_are_refused(channels, tmp_path):
    x = np.zeros((6, channels, 32, 32), np.uint8)
    np.savez(tmp_path / "a.npz", x=x, y=LABELS)
    for read in (lambda: as_dataset((x, LABELS)), lambda: read_table(tmp_path / "a.npz")):
        with pytest.raises(DataError, match=r"np\.moveaxis\(x, -3, -1\)"):
            read()
    with warnings.catch_warnings(action="error"):
        assert as_dataset((np.moveaxis(x, -3, -1), LABELS)).input_shape == (32, 32, channels)


@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0], IMAGES[:, :6]])
def test_matlab_images_have_their_samples_last(images, tmp_path):
    extra("scipy.io").savemat(tmp_path / "a.mat", {"X": np.moveaxis(images, 0, -1), "y": LABELS})
    data = read_table(tmp_path / "a.mat")
    assert np.array_equal(inputs(data).squeeze(), images) and labels(data) == LABELS.tolist()


def test_matlab_masks_and_unlabelled_images_have_their_samples_last(tmp_path):
    x, masks = np.moveaxis(IMAGES, 0, -1), IMAGES[..., 0] % 3
    extra("scipy.io").savemat(tmp_path / "a.mat", {"X": x, "Y": np.moveaxis(masks, 0, -1)})
    assert np.array_equal([y for _, y in read_table(tmp_path / "a.mat")], masks)
    extra("scipy.io").savemat(tmp_path / "b.mat", {"X": x})
    assert np.array_equal(inputs(read_table(tmp_path / "b.mat", target=False)), IMAGES)


@pytest.mark.parametrize("end", [";;", ""])
def test_a_spreadsheets_padding_is_no_column(end, write):
    rows = [f"1,5;2,25;3,75{end},,", f"2;3,5;4,5{end},,,", f"1;2;0,5{end},,,,"] * 4
    data = read_table(write("\n".join([f"a;b;c{end},,,,,", *rows, ""])))
    assert (data.input_names, data.target_names) == (("a", "b"), ("c",))
    assert inputs(data)[0].tolist() == [1.5, 2.25] and data[2][1].tolist() == [0.5]


def test_a_model_that_learnt_the_padding_still_finds_it(write):
    schema = fit_schema(
        read_table(extra("pandas").DataFrame({"a": [1, 2], "b": 3, ",,": [",", ",,"]}))
    )
    _, y = read_all(schema.source(write("a;b;,,\n1,5;2;,\n2;3;,,\n")))
    assert y.tolist() == [0, 1]


def test_a_header_with_another_separator_is_not_lost(write):
    data = read_table(write("a,b,y\n" + "1\t2\t0\n3\t4\t1\n" * 4))
    assert data.input_names == ("a", "b") and len(data) == 8


def test_a_class_called_na_is_named_and_the_advice_keeps_it(write):
    rows = "".join(f"{i % 2},{i / 7},{('EU', 'NA', 'APAC')[i % 3]}\n" for i in range(30))
    path = write("zip,x,region\n" + rows)
    with pytest.warns(MinnetWarning, match="10 rows.*'NA'.*categorical") as caught:
        read_table(path, categorical="zip")
    with warnings.catch_warnings(action="error"):
        data = read_table(path, **cures(caught[0].message))
        assert data.classes == ["APAC", "EU", "NA"] and data.input_names == ("zip=0", "zip=1", "x")
        assert len(fit_schema(data).source(path)) == 30


def test_a_category_called_na_is_named_and_the_advice_keeps_it(write, said):
    path = write("region,y\n" + "EU,a\nNA,b\nEU,b\n" * 3)
    read_table(path)
    assert read_table(path, **cures(said[0])).input_names == ("region=EU", "region=NA")


@pytest.mark.parametrize(("header", "step"), [("PassengerId,x,y\n", 3), ("n,x,y\n", 1), ("", 1)])
def test_row_numbers_are_no_input_unless_asked_for(header, step, write, said):
    path = write(header + "".join(f"{i * step + 1},{i % 3}.5,{'ab'[i // 6]}\n" for i in range(12)))
    assert inputs(read_table(path))[:2].tolist() == [[0.5], [1.5]]
    assert inputs(read_table(path, **cures(said[0])))[:2].tolist() == [[1, 0.5], [1 + step, 1.5]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x;z;y\n1,234;1;0\n2,500;5;1\n", {}),
        ("x,z,y\n01/02/1970,1,0\n03/04/1970,5,1\n", {}),
        ("w,x,z,y\n1,1.5,-9,0\n1,2.5,?,1\n1,low,2,0\n1,3.5,7,1\n", {"drop": "w"}),
        ("x,z,y\n1.5,1.5,0\n2.5,void,1\n-inf,2.5,0\n3.5,3.5,1\n", {"missing": "void"}),
        ("x,z,y\n" + "".join(f"{i},{i % 2},name{i}\n" for i in range(9)), {}),
        ("Some,title\n" + "1,5,0\n2,5,1\n2,7,1\n", {}),
    ],
)
def test_each_piece_of_advice_cures_its_error(text, options, write):
    with pytest.raises(DataError) as caught:
        read_table(write(text), **options)
    assert cures(caught.value)
    for option, value in cures(caught.value).items():
        data = read_table(write(text), **{**options, option: value})
        assert "w" not in data.input_names


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", ["Warszawa", "Łódź"]),
        ("cp1250", ["T (°C)", "Łódź"]),
        ("cp1254", ["Muğla", "İzmir"]),
        ("cp1252", ["Bern", "Genève"]),
        ("cp1252", ["crème", "lait"]),
        ("cp1252", ["Porto", "São João"]),
        ("cp1252", ["T (°C)", "p"]),
        ("cp932", ["大阪", "東京"]),
    ],
)
def test_legacy_text_is_read_and_the_guess_announced(encoding, words, write, said):
    text = "x,y\n" + "".join(f"{i}.5,{words[i % 2]}\n" for i in range(20))
    assert read_table(write(text, encoding=encoding)).classes == words
    assert "Not UTF-8" in said[0] and any(
        repr(word) in said[0].split("Not UTF-8")[1] for word in words
    )
    assert cures(said[0])["encoding"] in (encoding, "shift_jis")


@pytest.mark.parametrize(
    "header", ["T (°C);p;y", "°C;µm;y", "T (°C);d (µm);y", "µg/m³;A (m²);y", "£;Größe;y"]
)
def test_units_in_a_legacy_header_are_read(header, write):
    data = read_table(write(header + "\n1,5;2;yes\n3;4;no" * 5, encoding="cp1252"))
    assert data.input_names == tuple(header.split(";")[:2])


def test_pounds_in_legacy_text_are_money(write):
    data = read_table(write("price,y" + "\n£5,yes\n£7,no" * 10, encoding="cp1252"))
    assert inputs(data)[:2].tolist() == [[5], [7]]


@pytest.mark.parametrize("trained_as", ["cp1250", "cp1252"])
def test_a_model_reads_legacy_text_as_it_did_in_training(trained_as, write, said):
    path = write("city,y\n" + "Łódź,0\nPlzeň,1\n" * 3, encoding="cp1250")
    schema = fit_schema(data := read_table(path, encoding=trained_as))
    for text in ("Łódź,0\nPlzeň,1\n", "Plzeň,1\n"):
        x, _ = read_all(schema.source(write("city,y\n" + text, "new.csv", "cp1250")))
        assert x[-1].tolist() == data[1][0].tolist() and trained_as[2:] in said[-1]


def save_xls(frame, path):
    xlwt = extra("xlwt")
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    for row, cells in enumerate([frame.columns, *frame.to_numpy().tolist()]):
        for column, cell in enumerate(cells):
            style = xlwt.easyxf(num_format_str="yyyy-mm-dd" if isinstance(cell, date) else "0.0")
            if cell == cell:
                sheet.write(row, column, cell, style)
    book.save(path)


@pytest.mark.parametrize("suffix", ["parquet", "xls", "ods"])
def test_other_formats_give_what_the_frame_does(suffix, tmp_path):
    extra("python_calamine"), extra("odf")
    columns = {"x": [1.234, np.nan, -3, 4], "n": [1, 2, 4, 8], "city": ["Łódź", "b", "b", "b"]}
    columns |= {"day": [date(2024, 2, day) for day in (1, 2, 3, 4)], "ok": [True, False] * 2}
    frame, path = extra("pandas").DataFrame(columns, index=[7, 3, 5, 4]), tmp_path / f"a.{suffix}"
    {
        "parquet": lambda: frame.to_parquet(path),
        "xls": lambda: save_xls(frame, path),
        "ods": lambda: frame.to_excel(path, index=False),
    }[suffix]()
    data = read_table(path)
    assert data.input_names == ("x", "n", "city=b", "city=Łódź", "day")
    assert inputs(data)[0].tolist() == [1.234, 1, 0, 1, 19754]
    assert data.fingerprint() == read_table(frame).fingerprint()
    assert list(map(repr, data.classes)) == ["False", "True"]
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(DataError, match="cut short"):
        read_table(path)


@pytest.mark.parametrize("x_file", ["x.csv", "bare.csv", "x.npy", "turned.npy"])
@pytest.mark.parametrize("y_file", ["y.csv", "y.txt", "y.npy"])
def test_targets_in_a_file_of_their_own(x_file, y_file, write, tmp_path):
    x, y = np.arange(18).reshape(6, 3) / 4, [3, 5, 5, 3, 3, 5]
    write("a,b,c\n" + (rows := "".join(f"{a},{b},{c}\n" for a, b, c in x)), "x.csv")
    write(rows, "bare.csv")
    write("kind\n" + (cells := "\n".join(map(str, y))), "y.csv")
    write(cells, "y.txt")
    for name, array in {"x": x, "turned": x.T, "y": y}.items():
        np.save(tmp_path / name, array)
    data = read_table(tmp_path / x_file, labels=tmp_path / y_file)
    schema = fit_schema(data)
    scored = read_like(tmp_path / x_file, schema, True, labels=tmp_path / y_file)
    for found in (data, scored, pickle.loads(pickle.dumps(data)), schema.source(data).dataset):
        assert np.array_equal(inputs(found), x) and labels(found) == y
    assert np.array_equal(inputs(read_like(tmp_path / x_file, schema, False)), x)


def test_two_files_must_agree(write):
    x = write("id,a\n7,0.5\n9,1.5\n8,2.5\n", "x.csv")
    with pytest.raises(DataError) as caught:
        read_table(x, target=str(write("id,y\n7,u\n9,v\n8,u\n")))
    assert labels(read_table(x, **cures(caught.value))) == ["u", "v", "u"]
    with pytest.raises(DataError, match=r"line 3, column 'id' is '9', but table\.csv has '8'"):
        read_table(x, labels=write("id,y\n7,u\n8,u\n9,v\n"))
    for rows in (2, 4):
        with pytest.raises(DataError, match=rf"3 rows, but table\.csv has {rows}"):
            read_table(x, labels=write("y\n" + "1\n" * rows))


def test_any_draw_of_abalone_is_a_regression():
    rings, random = read_table(shared("tables/abalone.csv")).y.array, np.random.default_rng(0)
    for _ in range(100):
        assert as_dataset((np.zeros(300), random.choice(rings, 300, False))).classes is None


@pytest.mark.parametrize(
    "counts",
    [[20] * 15, range(60, 0, -4), [245, 44, 15, 15, 13, 25, 3, 2, 9, 50, 4, 5, 22], [3, 50, 4] * 5],
)
def test_many_uneven_classes_stay_classes(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    assert len(as_dataset((np.zeros(len(y)), y)).classes) == len(counts)


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), ("  ", ".")])
def test_arrow_reads_the_bulk_and_agrees_with_the_rest(separator, mark, write, monkeypatch):
    rows = [[i / 7, "NA" if i % 9 else i, ("u", "NA", "é")[i % 3], i % 2] for i in range(400)]
    rows[150], rows[200], rows[250] = ["a", "b", "c", "y"], [""] * 4, ["?", "(3)", "u", 1]
    text = "".join(separator.join(map(str, row)) + "\n" for row in [rows[150], *rows])
    path, parsed, parse = write(text.replace(".", mark)), [], arrow.parse
    whole = read_table(path)
    monkeypatch.setattr(body, "BLOCK_CELLS", 60)
    monkeypatch.setattr(arrow, "parse", lambda *a: parsed.append(parse(*a)) or parsed[-1])
    with warnings.catch_warnings(action="error"):
        assert read_table(path).fingerprint() == whole.fingerprint() and len(whole) == 398
    assert sum(len(part[0]) for part in parsed if part and isinstance(part[0], np.ndarray)) > 300


def test_arrow_takes_a_dash_for_a_gap_once_it_has_met_one(write, monkeypatch):
    path = write("x,y\n" + "".join(f"{'-' if i % 9 == 8 else i / 4},{i % 2}\n" for i in range(400)))
    whole, parsed, parse = read_table(path), [], arrow.parse
    monkeypatch.setattr(body, "BLOCK_CELLS", 60)
    monkeypatch.setattr(arrow, "parse", lambda *a: parsed.append(parse(*a)) or parsed[-1])
    assert read_table(path).fingerprint() == whole.fingerprint()
    assert 1 <= sum(part is None for part in parsed) <= 2 < len(parsed) / 2  # once for each thread


def test_empty_lines_are_passed_over_up_to_a_limit(tmp_path):
    path = tmp_path / "a.csv.gz"
    path.write_bytes(gzip.compress(b"x,y\n1,a\n2,b\n" + b",\n" * 2**20 + b"3\n", 1))
    with pytest.raises(DataError, match=f"line {2**20 + 4} has 1 cell"):
        read_table(path)
    path.write_bytes(gzip.compress(b"\n" * 3_000_000, 1))
    with pytest.raises(DataError, match="limit of 2,097,152 empty lines"):
        read_table(path)


def test_formatted_empty_cells_are_no_part_of_a_sheet(tmp_path):
    book = extra("openpyxl").Workbook()
    for row in range(1, 9):
        book.active.append([row / 2, row % 2])
        book.active.cell(row, 16_384).number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    lines = sheet_lines(Request(tmp_path / "a.xlsx", Options()), "xlsx")
    assert {len(row.cells) for row in lines.read()} == {2}


@pytest.mark.parametrize("masks", [False, True])
def test_planning_makes_no_synthetic_sample(masks, monkeypatch):
    monkeypatch.setattr(Synthetic, "sample", lambda *_: pytest.fail("a sample was made"))
    net = minnet.segnet((2,)) if masks else minnet.cnn((2,))
    with pytest.raises(OutOfMemoryError):
        minnet.plan(net, minnet.synthetic(4, (3600, 3600, 3), 3, masks), budget="64KiB")


@pytest.mark.parametrize("header", ["", "y\n"])
def test_a_column_of_targets_may_have_decimal_commas(header, write):
    data = read_table(write("a;b\n1;2,5\n3;4\n", "x.csv"), labels=write(header + "1,5\n2,25\n"))
    assert [y.tolist() for _, y in data] == [[1.5], [2.25]]


def test_a_mean_for_each_channel_is_no_label(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, mean=np.ones(3), kinds=LABELS)
    assert labels(read_table(tmp_path / "a.npz")) == LABELS.tolist()


def test_a_column_that_is_named_settles_the_encoding(write):
    data = read_table(write("T °C;µm\n1;2,5\n3;4\n", encoding="cp1252"), target="T °C")
    assert data.input_names == ("µm",)


def test_a_run_that_began_with_classes_resumes_with_them(tmp_path):
    y = np.repeat(np.arange(15), 8 - np.abs(np.arange(15) - 7))
    data, net = (y / 7, y), minnet.feedforward(2)
    assert minnet.build(net, data).classes is None
    minnet.train(net, data, epochs=1, task="classification", checkpoint=tmp_path)
    assert minnet.train(net, data, epochs=2, checkpoint=tmp_path).model.classes == list(range(15))


def test_labels_in_a_file_of_their_own_may_hold_blanks(write):
    x = write("a,b\n" + "1,2\n3,4\n" * 3)
    data = read_table(x, labels=write("big cat\nsmall dog\n" * 3, "y.txt"))
    assert data.classes == ["big cat", "small dog"]
    assert read_table(x, labels=write("0.5 1.5\n2.5 3\n" * 3, "y.txt")).target_shape == (2,)


def test_a_run_resumes_in_the_encoding_that_it_began_with(write, tmp_path):
    path = write("x,y\n" + "0.5,Łódź\n1.5,Warszawa\n" * 3, encoding="cp1250")
    net, options = minnet.feedforward([2]), {"optimizer": "adam", "checkpoint": tmp_path / "run"}
    minnet.train(net, read_table(path, encoding="cp1252"), epochs=1, **options)
    run = minnet.train(net, read_table(path), epochs=2, **options)
    assert len(run.usage) == 1 and run.model.classes == ["Warszawa", "£ódŸ"]
