"""Text tables as people write them."""

import bz2
import gc
import gzip
import lzma
import os
import pickle
import sys
import warnings
from copy import deepcopy
from datetime import date

import numpy as np
import pytest
from data.reading import read_all
from hypothesis import given, settings
from hypothesis import strategies as st
from support import extra

from minnet.data import Schema, as_dataset, fit_schema, read_table, split
from minnet.data.tables import body, read_like, store
from minnet.errors import DataError, MinnetError, MinnetWarning, StorageError, UsageError

ROWS = [
    (-1234.5, "Zürich", date(2024, 1, 31), "good"),
    (0.25, "New York", date(2024, 2, 1), "bad"),
    (12.0, "Zürich", date(2023, 12, 5), "bad"),
    (7.125, "New York", date(2024, 3, 4), "good"),
    (3.5, "Zürich", date(2024, 3, 14), "good"),
]
INPUTS = [
    [value, city == "New York", city == "Zürich", (day - date(1970, 1, 1)).days]
    for value, city, day, _ in ROWS
]


def spelled(separator=",", number=str, day="%Y-%m-%d", cell=str, header=True, end="\n"):
    rows = [["price", "city", "day", "label"]] * header
    rows += [[number(value), city, when.strftime(day), label] for value, city, when, label in ROWS]
    return "".join(separator.join(map(cell, row)) + end for row in rows)


def with_commas(thousands):
    return lambda value: f"{value:,}".translate({44: thousands, 46: ","})


CLEAN = spelled()
SPELLINGS = {
    "no header": spelled(header=False),
    "tabs": spelled("\t"),
    "bars": spelled(" | "),
    "blanks": spelled("  ", cell='"{}"'.format),
    "padded": spelled(" , "),
    "old Mac": spelled(end="\r"),
    "trailing separator": spelled(end=",\r\n"),
    "decimal commas": spelled(";", with_commas("")),
    "thousands points": spelled(";", with_commas("."), "%d.%m.%Y"),
    "thousands spaces": spelled("\t", with_commas("\u202f"), "%d/%m/%y"),
    "quoted decimal commas": spelled(",", with_commas(""), cell='"{}"'.format),
    "money": spelled(",", "${:,}".format, "%b %d, %Y", '"{}"'.format),
    "accountant": spelled(number=lambda v: f"({-v})" if v < 0 else str(v), day="%m/%d/%Y"),
    "units": spelled(number=lambda v: f"{v} kg".replace("-", "−"), day="%d %B %Y"),
    "title": "Prices, spring\n\n" + CLEAN,
    "padded title": "Prices,,,\nExported,2024-05-01,,\n,,,\n" + CLEAN,
    "title, no header": "Prices\n" + spelled(header=False),
    "groups and units": "what,,when,\n" + CLEAN.replace("label\n", "label\nEUR,,date,\n"),
    "totals": CLEAN + "Total,,,\n,,,\n",
    "footer": CLEAN + "\nSource: our own shop\n",
    "comments": "# made up\n# " + CLEAN.replace("0.25", "# checked\n0.25"),
    "header again": CLEAN.replace("0.25", "price,city,day,label\n0.25"),
    "declared": "sep=:\n" + spelled(":"),
    "pandas index": "".join(
        f"{i - 1 if i else ''},{r}\n" for i, r in enumerate(CLEAN.splitlines())
    ),
    "R row names": "".join(f"{i}," * (i > 0) + f"{r}\n" for i, r in enumerate(CLEAN.splitlines())),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def inputs(table):
    return np.array([x for x, _ in table])


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_table(name, write):
    table = read_table(write(SPELLINGS[name]))
    assert inputs(table).tolist() == INPUTS
    assert [table.classes[y] for _, y in table] == [row[3] for row in ROWS]
    if "no header" not in name:
        assert table.input_names == ("price", "city=New York", "city=Zürich", "day")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp1251", ["плохой товар", "хороший товар"]), ("cp1252", ["größer", "süß"])],
)
def test_legacy_encodings(encoding, labels, write, capsys):
    text = "x,y\n" + "".join(f"{i},{labels[i % 2]}\n" for i in range(20))
    assert read_table(write(text.encode(encoding))).classes == labels
    assert "encoding=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1,2,3\n4,5,6\n7,8,9\n", 3),
        ("0,1,2\n0.5,1.5,1\n2.5,0.5,0\n", 2),
        ("400,410,420,class\n.1,.2,.3,1\n.4,.1,.2,0\n", 2),
        ("400,410,420,class\n.1,.2,.3,a\n.4,.1,.2,b\n.3,.3,.3,a\n.1,.1,.3,b\n", 4),
        ("x,y\n1,2\n", 1),
        ("colour,size\nred,big\nblue,big\nred,small\n", 3),
        ("red,big\nblue,big\nred,small\n", 3),
        ("red,big\nred,big\nblue,small\nblue,small\n", 4),
        ("?,2,a\n4,5,b\n7,8,a\n", 3),
        (",,,1,0\n1,2,3,4,1\n2,3,4,1,0\n", 3),
        ("x,c,y\n?,a,?\n1,a,0\n2,b,1\n", 3),
        ("# x y\n1 2\n3 4\n", 2),
        ("#,name,y\n1,a,0\n2,a,1\n", 2),
        ("tag,y\n#a,0\n#b,1\n#a,1\n", 3),
    ],
)
def test_headers_are_told_from_data(text, rows, write):
    assert len(read_table(write(text), target=False)) == rows


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        ("x;y\n1,234;0\n2,500;1\n", "line 2.*decimal=", {"decimal": ","}, [1.234]),
        ("x;y\n1,234;0\n2,500;1\n", "line 2.*decimal=", {"decimal": "."}, [1234]),
        ("x,y\n01/02/1970,0\n03/04/1970,1\n", "line 2.*dates=", {"dates": "dmy"}, [31]),
        ("x,y\n1.5,0\n2.5,1\nlow,0\n3.5,1\n", "line 4.*'x'.*'low'", {"missing": "low"}, [1.5]),
        ("x,y\n1.5,0\n-inf,1\n", "line 3.*infinite", {"missing": ["-inf"]}, [1.5]),
        ("1,2,0\n3,4,1\n", "no column 'x'", None, None),
    ],
)
def test_doubts_name_the_option_that_settles_them(text, message, option, first, write):
    with pytest.raises(DataError, match=message):
        read_table(write(text), drop=() if option else "x")
    if option:
        assert read_table(write(text), **option)[0][0].tolist() == first


BAD_FILES = {
    "empty": ("", "empty"),
    "header alone": ("a,b,c\n", "no rows"),
    "short last row": ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cell"),
    "short first row": ("a,b,c\n1,2\n4,5,6\n7,8,9\n1,1,1\n", "line 2 has 2 cell"),
    "long first row": ("a,b,c\n1,2,3,4\n4,5,6\n7,8,9\n1,1,1\n", "line 2 has 4 cell"),
    "short row, no header": ("1,2\n4,5,6\n7,8,9\n1,1,1\n", "line 1 has 2 cell"),
    "short header": ("a,b\n1,5,0\n2,5,1\n2,7,1\n", "header on line 1 has 2 names"),
    "open quote": ('a,b\n1,x\n2,"y\n3,x\n4,y\n', "line 3.*quote"),
    "mixed units": ("a,b\n1.5 kg,0\n2.5 kg,1\n300 g,0\n", "'300 g' is not a number in kg"),
    "one column": ("a\n1\n2\n", "no column left"),
    "json": ('{"a": [1, 2]}', "not a table"),
    "binary": (bytes(range(256)), "not a table"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-12], "cut short"),
    "xls": (b"\xd0\xcf\x11\xe0" + bytes(600), "Save it as .xlsx"),
    "too many columns": ("," * 300_000 + "1\n", "limit"),
    "endless line": (gzip.compress(b"1" * (9 << 20), 1), "limit"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_named(content, message, write):
    with pytest.raises(DataError, match=message):
        read_table(write(content))


def test_options(write):
    path = write("id,zip,a,b,y\n1,10,1_2,-200,0.5\n2,9,3_4,4,1.5\n3,10,1_2,,?\n4,9,NA,6,2.5\n")
    with pytest.warns(MinnetWarning, match="1 row.*line 4"):
        table = read_table(path, "Y", drop="0", categorical="zip", missing=-200)
    assert table.input_names == ("zip=9", "zip=10", "a=1_2", "a=3_4", "b")
    nan = np.nan
    expected = [[0, 1, 1, 0, nan], [1, 0, 0, 1, 4], [1, 0, nan, nan, 6]]
    np.testing.assert_array_equal(inputs(table), expected)
    assert read_table(path, target=[0, "zip"])[1][1].tolist() == [2, 9]
    wrong = {"target": True, "decimal": ";", "encoding": "hex", "header": "yes", "cache": True}
    for name, value in wrong.items():
        with pytest.raises(UsageError, match=name):
            read_table(path, **{name: value})


def test_labels_spelled_alike_get_a_warning(write):
    with pytest.warns(MinnetWarning, match="'yes', 'Yes'"):
        read_table(write("x,y\n1,yes\n2,no\n3,Yes\n4,no\n"))


@pytest.mark.parametrize("labels", [[-1, 1], [2, 4], ["=cmd", "b"], [False, True]])
def test_table_labels_come_back(labels, write):
    table = read_table(write("x,y\n" + "".join(f"{i},{labels[1 - i % 2]}\n" for i in range(6))))
    schema = fit_schema(table)
    decoded = schema.decode(read_all(schema.source(table))[1]).tolist()
    assert list(map(repr, decoded)) == list(map(repr, labels[::-1] * 3))


@pytest.fixture
def schema(write):
    fitted = fit_schema(read_table(write(CLEAN, "train.csv")), scale=None)
    return Schema.from_saved(*fitted.to_saved())


def test_columns_are_matched_by_name(schema, write):
    path = write(
        "Label;note;day;CITY;price\nbad;x;02/01/2024;Zürich;1,5\ngood;x;13/01/2024;Zürich;2\n"
    )
    expected = [[1.5, 0, 1, 19724], [2, 0, 1, 19735]]
    for data in (path, read_table(path), read_table(path, target="label")):
        x, y = read_all(schema.source(data))
        assert x.tolist() == expected and y.tolist() == [0, 1]
        assert read_all(schema.source(data, targets=False))[0].tolist() == expected


@pytest.mark.parametrize(
    "text",
    ["city,price,day\nZürich,2,1970-01-09\n", "2,Zürich,1970-01-09\n", "2,Zürich,1970-01-09,\n"],
)
def test_the_target_may_be_absent(text, schema, write):
    assert read_all(schema.source(write(text), targets=False))[0].tolist() == [[2, 0, 1, 8]]
    with pytest.raises(DataError, match="target"):
        schema.source(write(text))


def test_a_new_category_and_a_lacking_column(schema, write):
    with pytest.warns(MinnetWarning, match="'Oslo'.*'city'"):
        source = schema.source(write("price,city,day\n2,Oslo,1970-01-09\n"), targets=False)
    np.testing.assert_allclose(read_all(source)[0], [[2, 0.4, 0.6, 8]])
    with pytest.raises(DataError, match=r"lacks.*'day'"):
        schema.source(write("price,city\n2,Zürich\n"), targets=False)


def test_a_sample_typed_as_a_list(schema):
    source = schema.source([2, "Zürich", "1970-01-09"], targets=False)
    assert read_all(source)[0].tolist() == [[2, 0, 1, 8]]


def test_a_model_of_arrays_reads_files_by_position(write):
    schema = fit_schema(as_dataset(([[1, 2], [3, 4]], [5, 7])), scale=None)
    x, y = read_all(schema.source(write("a,b,c\n8,9,7\n")))
    assert x.tolist() == [[8, 9]] and y.tolist() == [1]


def test_matching_by_position_says_what_it_leaves_out(write, capsys):
    rows = "".join(f"{row},{row % 3}.5,{row % 4}.25,{row % 2}\n" for row in range(12))
    schema = fit_schema(read_table(write(rows), drop=0), scale=None)
    capsys.readouterr()

    def read(line, **options):
        return inputs(read_like(write(line * 3), schema, targets=False, **options))[0].tolist()

    assert read("1.5,2.25\n") == [1.5, 2.25] and capsys.readouterr().err == ""
    assert read("7,1.5,2.25,1\n") == [1.5, 2.25]
    assert "without columns 0, 3" in capsys.readouterr().err
    with pytest.warns(MinnetWarning, match="without column 0 .* drop="):
        assert read("7,1.5,2.25\n") == [1.5, 2.25]
    with warnings.catch_warnings(action="error"):
        assert read("1.5,2.25,1\n", drop=(2,)) == read("7,1.5,2.25\n", drop=(0,)) == [1.5, 2.25]
        assert read("7,1.5,2.25,1\n", drop=(0,)) == [1.5, 2.25]


def test_late_rows_settle_what_early_ones_leave_open(write, monkeypatch):
    monkeypatch.setattr(body, "BLOCK_CELLS", 16)
    text = "a;b;c;y\n" + "1;;01/02/1970;0\n" * 30 + "1,5;x;01/13/1970;1\n"
    np.testing.assert_array_equal(
        inputs(read_table(write(text)))[[0, -1]], [[1, np.nan, 1], [1.5, 1, 12]]
    )


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_long_files_give_the_same_in_blocks_of_any_size(separator, write, monkeypatch):
    rows = [f"k{i % 3},{i / 7},{i % 2}\n" for i in range(90)]
    rows[20], rows[31], rows[45], rows[52] = "\n", "c,x,y\n", "k1,?,1\n", '"k2",1e3,0\n'
    if separator != " ":
        rows[70] = '"two\nlines",2,0\n'
    text = ("c,x,y\n" + "".join(rows) + "Total,5,1\n").replace(",", separator)
    whole = read_table(write(text))
    monkeypatch.setattr(body, "BLOCK_CELLS", 16)
    assert len(whole) == 88 and read_table(write(text)).fingerprint() == whole.fingerprint()
    for wrong in ("inf", "1_0", "0x1"):
        with pytest.raises(DataError, match="line 65"):
            read_table(write(text.replace("9.0", wrong)))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_LIMIT", 1000)
    monkeypatch.setattr(body, "BLOCK_CELLS", 400)


@pytest.mark.parametrize("by_position", [True, False])
def test_a_large_table_lives_in_a_nameless_file_that_goes_with_it(
    by_position, write, tmp_path, request, monkeypatch
):
    path, cache = write(CLEAN + spelled(header=False) * 200), tmp_path / "cache"
    in_memory = read_table(path)
    assert len(pickle.dumps(in_memory)) < 1000
    request.getfixturevalue("small_limits")
    if not by_position:
        monkeypatch.delattr(os, "preadv", raising=False)
    with pytest.raises(StorageError, match="cache="):
        read_table(path, cache=cache)
    cache.mkdir()
    streamed = read_table(path, cache=cache)
    file, pickled = streamed.y.cache.file, pickle.dumps(streamed)
    assert len(pickled) < 1000
    assert sys.platform == "win32" or not list(cache.iterdir())
    del streamed
    gc.collect()
    assert file.closed and not list(cache.iterdir())
    copy = pickle.loads(pickled)
    assert copy.fingerprint() == pickle.loads(pickle.dumps(in_memory)).fingerprint()
    parts = [split(table, 0.3)[0] for table in (in_memory, copy)]
    expected, found = (read_all(fit_schema(part).source(part))[0] for part in parts)
    assert np.array_equal(expected, found)


def test_a_large_frame_pickles_as_it_was_read(small_limits):
    x = np.arange(1200.0).reshape(400, 3) / 7
    frame = extra("pandas").DataFrame(x).assign(kind=["a", "b"] * 200)
    table = read_table(frame, target=2)
    frame["added later"] = 1.0
    again = pickle.loads(pickle.dumps(table))
    assert again.fingerprint() == table.fingerprint()
    np.testing.assert_array_equal(inputs(again)[:, :2], x[:, :2])


def test_a_copy_of_a_table_needs_no_source(write, small_limits):
    path = write(CLEAN + spelled(header=False) * 200)
    table = read_table(path)
    os.remove(path)
    assert deepcopy(table).fingerprint() == table.fingerprint()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows does not fork")
def test_reading_a_large_table_leaves_the_position_that_forks_share(write, small_limits):
    table = read_table(write("a,y\n" + "".join(f"{row},{row % 2}\n" for row in range(500))))
    file = table.x.cache.file
    before = file.seek(8)
    assert [table[row][0][0] for row in (7, 499, 0)] == [7, 499, 0]
    assert table.x.take(np.array([9, 3])).tolist() == [[9], [3]]
    assert file.tell() == before


CELLS = st.sampled_from(
    [
        "",
        "1",
        "2.5",
        "1,5",
        "1.234",
        "-",
        "a",
        "B",
        "?",
        "#",
        '"',
        '"x"',
        "1e999",
        "²",
        "Total",
        "2024-01-31",
        "1/2/03",
        "9:30",
        "true",
        "3 kg",
        "\0",
        "\ufeff",
        " ",
        "(1)",
        "9" * 30,
    ]
)
TEXTS = st.builds(
    lambda rows, separator: "\n".join(separator.join(row) for row in rows).encode(),
    st.lists(st.lists(CELLS, min_size=2, max_size=3), max_size=6),
    st.sampled_from(",;\t "),
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "target": st.sampled_from([0, False, [0, 1], "a"]),
        "header": st.sampled_from([True, False, 1]),
        "categorical": st.sampled_from([0, -1]),
    },
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


@settings(max_examples=400)
@given(TEXTS | st.binary(max_size=40), OPTIONS)
def test_any_file_is_read_or_refused(scratch, content, options):
    scratch.write_bytes(content)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MinnetWarning)
        try:
            table = read_table(scratch, **options)
            schema = fit_schema(table)
            sources = [schema.source(table), schema.source(scratch, targets=False)]
        except MinnetError:
            return
    assert Schema.from_saved(*schema.to_saved()).details == schema.details
    assert all(np.isfinite(read_all(source)[0]).all() for source in sources)


def test_one_of_a_thing_is_named_in_the_singular(write, capsys):
    table = read_table(write("size,remark\n1.5,checked\n"))
    assert "into 1 class ('checked')" in capsys.readouterr().err
    assert "1 sample of" in repr(table) and repr(table).endswith(" 1 class>")
