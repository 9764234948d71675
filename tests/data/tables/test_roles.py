"""Identifiers, groups and date order; and runs that were stored before any were known."""

import numpy as np
import pyarrow.parquet
import pytest
from support import extra

import minnet
from minnet.data import as_dataset, fit_schema, read_table, split
from minnet.data.layout import Column, Layout
from minnet.data.tables import body
from minnet.older import as_begun

NOISE = np.random.default_rng(0).normal(size=40).round(2)


def rows(first, target=lambda n: "ab"[n // 20]):
    return [f"{first(n)},{NOISE[n]},{target(n)}" for n in range(40)]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("row", lambda n: n + 1),
        ("patient_id", lambda n: 1000 + n * n),
        ("Case No.", lambda n: n * 7 % 41),
        ("sample", lambda n: f"S{n:03}"),
        ("Lfd", lambda n: n + 1),
        ("ID", lambda n: f"00{n}" if n else "A17"),
    ],
)
def test_an_identifier_is_no_input(name, first, write):
    table = read_table(write(f"{name},v,y", *rows(first)))
    assert table.input_names == ("v",)
    assert table.identifiers() == {name: [str(first(n)) for n in range(40)]}


@pytest.mark.parametrize(
    ("name", "first", "target"),
    [
        ("x", int, lambda n: "ab"[n // 20]),
        ("dose", int, lambda n: n * n),
        ("Reynolds number", lambda n: 100 * n + 5, lambda n: n % 2),
        ("ID", lambda n: n + 0.5, lambda n: n % 2),
        ("store_id", lambda n: n % 3, lambda n: n % 2),
    ],
)
def test_a_grid_a_measurement_or_a_code_is_an_input(name, first, target, write):
    assert read_table(write(f"{name},v,y", *rows(first, target))).input_names == (name, "v")


@pytest.mark.parametrize(("name", "given"), [("plot", "plot"), ("patient_id", None)])
def test_rows_that_share_a_key_stay_on_one_side(name, given, write):
    path = write(f"{name},v,y", *rows(lambda n: n // 4, lambda n: n % 2))
    table = read_table(path, keep_together=given)
    assert table.input_names == ("v",) and table.groups().tolist() == [n // 4 for n in range(40)]
    rest, part = (set(side.indices // 4) for side in split(table, 0.3))
    assert part and not rest & part


@pytest.mark.parametrize("drop", [(), "day"])
@pytest.mark.parametrize(
    ("month", "ranks"),
    [
        (lambda n: n // 4 + 1, [n // 4 for n in range(40)]),
        (lambda n: 10 - n // 4, [9 - n // 4 for n in range(40)]),
        (lambda n: n // 4 + 1 if n < 39 else 1, None),
    ],
)
def test_rows_in_date_order_have_ranks(month, ranks, drop, write, monkeypatch):
    monkeypatch.setattr(body, "BLOCK_CELLS", 40)
    table = read_table(write("day,v,y", *rows(lambda n: f"2020-{month(n):02}")), drop=drop)
    order = table.time_order()
    assert (order if order is None else order.tolist()) == ranks


def test_rows_to_predict_keep_their_numbers_and_identifiers(write):
    schema = fit_schema(read_table(write("Lfd,v,y", *rows(lambda n: n + 1))))
    new = schema.source(write("v,Lfd", "1,007", "2,9", ",", "3,4"), targets=False).dataset
    assert new.row_numbers().tolist() == [2, 3, 5]
    assert new.identifiers() == {"Lfd": ["007", "9", "4"]}


def test_a_run_resumes_with_the_identifier_that_it_began_with(write, tmp_path):
    path = write("row,v,y", *rows(lambda n: n + 1))
    net, options = minnet.feedforward(2), {"optimizer": "adam", "checkpoint": tmp_path / "run"}
    minnet.train(net, read_table(path, keep="row"), epochs=1, **options)
    run = minnet.train(net, read_table(path), epochs=2, **options)
    assert len(run.usage) == 1 and run.model.schema.input_names == ("row", "v")


def test_a_recorded_layout_settles_each_columns_kind(write):
    path = write("month,size,y", "2020-01,20.5K,a", "2020-02,950,b")
    columns = (
        Column("month", "category", categories=("2020-01", "2020-02")),
        Column("size", unit="K"),
    )
    details = {"table": Layout(columns, True, 3, (0, 1), (2,), ()).to_json()}
    table = as_begun(read_table(path), {"details": details, "classes": ["a", "b"]})
    assert [x.tolist() for x, _ in table] == [[1, 0, 20.5], [0, 1, 950]]


def test_a_parquet_column_may_be_a_dictionary(tmp_path):
    kinds = pyarrow.array(list("abab")).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"c": kinds, "y": [0, 1, 0, 1]}), tmp_path / "a")
    assert read_table(tmp_path / "a").input_names == ("c=a", "c=b")


def test_a_model_of_a_frames_days_still_gets_days():
    frame = extra("pandas").DataFrame({"took": np.array([12, 36], "m8[h]"), "y": ["a", "b"]})
    schema = fit_schema(read_table(frame.assign(took=[1.0, 2.0])))
    assert [x[0] for x, _ in schema.source(frame).dataset] == [0.5, 1.5]


def test_a_grid_stays_an_input_when_the_targets_are_given_apart():
    frame = extra("pandas").DataFrame({"id": range(40), "dose": range(40), "v": NOISE})
    assert as_dataset((frame, NOISE)).input_names == ("dose", "v")


def test_a_run_resumes_with_the_identifier_of_a_frame(tmp_path):
    frame, y = extra("pandas").DataFrame({"id": range(40), "v": NOISE}), np.arange(40) % 2
    net, options = minnet.feedforward(2), {"optimizer": "adam", "checkpoint": tmp_path}
    minnet.train(net, (read_table(frame, target=False, keep="id"), y), epochs=1, **options)
    assert minnet.train(net, (frame, y), epochs=2, **options).model.schema.input_shape == (2,)


def test_a_table_that_was_read_as_written_is_so_at_each_resuming(write):
    path = write("g,x,y", "N,1.5,2", ",2.5,3", "S,3.5,7", ",4.5,1")
    details = read_table(path).details()
    del details["table"]["options"], details["table"]["former"]
    for _ in range(2):
        table = as_begun(read_table(path), {"details": details, "classes": None})
        details = table.details()
        assert np.isnan(table[1][0][0])
