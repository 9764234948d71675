"""Dialects, and the ways to write a number, a date or a length of time."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pytest
from support import extra

from minnet.data import Schema, fit_schema, read_table
from minnet.errors import DataError


def days(*dates):
    return [(date(*parts) - date(1970, 1, 1)).days for parts in dates]


def first_column(table):
    return [x[0] for x, _ in table]


@pytest.fixture
def column(write):
    def column(cells, name="v"):
        return write(f"{name}\ty", *(f"{cell}\t{'ab'[n % 2]}" for n, cell in enumerate(cells)))

    return column


QUARTERS = days((2020, 1, 1), (2020, 4, 1))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["20.5K", "950", "1.2M"], [20_500, 950, 1_200_000]),
        (["20.5K", "950"], [20_500, 950]),
        (["$1.5bn", "$300m", "$20k"], [1.5e9, 3e8, 2e4]),
        (["300 K", "295.5 K"], [300, 295.5]),
        (["1,2 Mio.", "800"], [1_200_000, 800]),
        (["$(1,200.50)", "$3.25", "($2.00)"], [-1200.5, 3.25, -2]),
        *((cells, QUARTERS) for cells in (["1Q20", "2Q20"], ["Q1-20", "Q2-20"])),
        (["January 2, 1970 at 6:00 PM", "January 3, 1970 at 6:00 AM"], [1.75, 2.25]),
        (["2.5B", "950"], [2.5e9, 950]),
        (["1.250", "2", "300.125"], [1.25, 2, 300.125]),
        (["5m", "7.5m"], [5, 7.5]),
        (["1 day", "3 days"], [1, 3]),
        (["1.5 million", "2 billion"], [1.5e6, 2e9]),
        (["1.2×10^3", "'5.5", "#WERT!", "2"], [1200, 5.5, np.nan, 2]),
        (["3 kg", "5 Kg"], [3, 5]),
        (["Wed Jan  1 00:00:00 2020", "Wed Apr  1 00:00:00 2020"], QUARTERS),
        (["1 hour 30 minutes", "10h30", "1.02:00:00"], [1.5, 10.5, 26]),
        (["USD 5", "USD 7.5"], [5, 7.5]),
        (["1.200,-", "12,50", "3,25-"], [1200, 12.5, -3.25]),
        (["5 kilograms", "7.5 kilograms"], [5, 7.5]),
        (["$1,200/mo", "$950.50/mo"], [1200, 950.5]),
        (["5 kg", "7", "6 kg"], [5, 7, 6]),
        (["TRUE", "0", "1", "FALSE"], [1, 0, 1, 0]),
        (["13/04/55", "14/04/01", "15/04/68"], days((1955, 4, 13), (2001, 4, 14), (1968, 4, 15))),
        (["13/04/20", "14/04/45"], days((2020, 4, 13), (2045, 4, 14))),
        (["Thu Jan 01 10:00:00 PST 1970", "Fri Jan 02 07:00:00 +0100 1970"], [0.75, 1.25]),
        (["Jan  2 1970  6:00AM", "Fri Jan 02 1970 13:00:00 GMT+0100 (CET)"], [1.25, 1.5]),
        (["1 de enero de 2020", "2020. 4. 1."], QUARTERS),
        (["43831", "43831", "2020-04-01"], [QUARTERS[0], *QUARTERS]),
        *((cells, QUARTERS) for cells in (["2020-01", "2020-04"], ["2020Q1", "2020Q2"])),
        *((cells, QUARTERS) for cells in (["Jan-20", "Apr-20"], ["Q1 2020", "Q2 2020"])),
        *((cells, QUARTERS) for cells in (["1/2020", "4/2020"], ["01JAN2020", "01APR2020"])),
        (["January 1st, 2020", "Wed, 1 Apr 2020"], QUARTERS),
        (["1. Januar 2020", "2020年4月1日"], QUARTERS),
        (["2020-01-01", "2020-04-01", "43922"], [*QUARTERS, QUARTERS[1]]),
        (["2020-W01", "2020-W02"], days((2019, 12, 30), (2020, 1, 6))),
        (["13/01/1970 14:00 +02:00", "1970-01-02 06:00:00 UTC"], [12.5, 1.25]),
        (["125:30:00", "-0:30:00", "1 day, 2:00:00", "0 days 01:30:00"], [125.5, -0.5, 26, 1.5]),
        (["1h 30m", "PT45M", "2d 3h"], [1.5, 0.75, 51]),
        (["1h 30m", "45m", "2h", "3h 15m"], [1.5, 0.75, 2, 3.25]),
        (["9 AM", "12:30 a.m.", "6:15 PM"], [9, 0.5, 18.25]),
        (["1:30.0", "2:24.0"], [0.025, 0.04]),
        (["23:30:00", "1899-12-30 00:00:00", "1900-01-01 02:00:00"], [23.5, 0, 26]),
    ],
)
def test_cells_are_read_as_meant(cells, values, column):
    table = read_table(column(cells))
    np.testing.assert_allclose(first_column(table), values)
    schema = Schema.from_saved(*fit_schema(table).to_saved())
    alone = schema.source(column(cells[-1:]), targets=False).dataset
    np.testing.assert_allclose(first_column(alone), values[-1:])


def test_a_heading_tells_kelvins_from_thousands_and_dates_from_numbers(column):
    assert first_column(read_table(column(["300K", "295K"], "temperature"))) == [300, 295]
    assert first_column(read_table(column(["20200101", "20200401"], "date"))) == QUARTERS
    assert first_column(read_table(column(["43831", "43922"], "Order date"))) == QUARTERS
    assert first_column(read_table(column(["20200101", "20200401"], "cost")))[0] == 20200101
    assert first_column(read_table(column(["1.5K", "2K"], "attempts"))) == [1500, 2000]
    for cells in (["202001", "202004"], ["01.2020", "04.2020"], ["2020.01", "2020.04"]):
        assert first_column(read_table(column(cells, "month"))) == QUARTERS
        assert first_column(read_table(column(cells, "cost"))) == [float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["500 g", "1 kg"] * 3, "line 3, column 'v': '1 kg' is not a number in g"),
        (["16GB", "1TB", "16GB"], "'1TB' is not a number in GB"),
        (["$5", "€7", "$9"], "'€7' is not a number in"),
        (["500 g", "1.2", "750 g"], "'500 g' is not a number"),
        (["1.2m", "950000", "3.4m"], "'1.2m' is not a number"),
        (["1.5 Lakh", "8.5", "7.5 Lakh"], "'1.5 Lakh' is not a number"),
        (["19M", "201k", "varies", "14M"] * 3, "'varies' is not a number"),
        (["1:30", "1.5", "2:15"], "'1.5' is not a time"),
        (["1.5", "2,5", "3.5"], "'2,5' is not a number"),
        (["0.7", "<0.5", "<0.1", "<0.5"], "'<0.5' is not a number"),
        (["13/01/2020", "01/13/2020"], "'01/13/2020' is not a date"),
        (["2020-01-05", "17", "2020-01-07"], "'17' is not a date"),
        (
            [*(f"2020-0{n}-01" for n in range(2, 6)), *(f"1{n}/01/2020" for n in range(3, 7))],
            "exchanged",
        ),
        (["1.000 €", "25.500 €", "300 €"], "a decimal mark or a thousands separator"),
        (["20-01-05", "21-02-07"], 'dates="ymd"'),
        (["45:30", "1:02:10"], "hours:minutes or minutes:seconds"),
        (["[1, 2]", "[3, 4]"], "'v' holds a list of numbers"),
    ],
)
def test_mixed_or_doubtful_notations_are_refused(cells, cause, column):
    with pytest.raises(DataError, match=cause):
        read_table(column(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd", "3rd"],
        ["2-door", "4-door"],
        ["1, 2, 10", "3, 4, 11"],
        ["12A", "14B", "12B"],
        ["2010-11", "2011-12", "2012-13"],
        ["Jan-29", "Jan-30", "Jan-31"],
    ],
)
def test_codes_that_start_with_a_number_are_categories(cells, column):
    assert read_table(column(cells * 2)).input_names == tuple(f"v={cell}" for cell in sorted(cells))


def test_a_cell_of_many_numbers_is_refused_by_name(write):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 2304))
    rows = (f"{n % 3},{' '.join(map(str, row))},Training" for n, row in enumerate(pixels))
    path = write("emotion,pixels,Usage", *rows)
    with pytest.raises(DataError, match="'pixels' holds a list of numbers"):
        read_table(path, "emotion")
    assert read_table(path, "emotion", drop="pixels").classes == [0, 1, 2]


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        (["<b>age</b>,y", "3,a", "5,b"], ("<b>age</b>",)),
        (["h (cm, net);w (g, net);y", "1,5;2,5;a", "2,5;3,5;b"], ("h (cm, net)", "w (g, net)")),
        (["a,b,y;;", "1.5,2,0;;", "2.5,3,1;;"], ("a", "b")),
        (
            ["air temp  place     y", "     1.5  New York  0", "     2.5  New York  1"],
            ("air temp", "place=New York"),
        ),
        (["g h  y", "a b  0", "a b  1"], ("g=a", "h=b")),
        (["2019 Sales,2020 Sales", "1.5,2.5", "2.5,3.5"], ("2019 Sales",)),
        (["a b y", "1,5 2,5 0", "2,5 3,5 1"], ("a", "b")),
        (["who,y", "Al B C,1", "Al B C,0"], ("who=Al B C",)),
        (["tags,y", "a|b|c,1", "a|b|c,0"], ("tags=a|b|c",)),
        (["n,who,y", "1,'Lee, K',0", "2,'Lee, K',1"], ("n", "who=Lee, K")),
        (["n,q,y", r'1,"a \"b\", c",0', r'2,"a \"b\", c",1'], ("n", 'q=a "b", c')),
        (['"n" , "y"', '"1.5" , "a"', '"2.5" , "b"'], ("n",)),
        (["p,y", r"C:\new,0", r"C:\new,1"], (r"p=C:\new",)),
        (["n\tq\ty", '1\t"big" one\t0', '2\t"big" one\t1'], ("n", 'q="big" one')),
    ],
)
def test_the_dialect_that_explains_every_line_is_chosen(lines, names, write):
    assert read_table(write(*lines)).input_names == names


def test_points_among_semicolons_may_group_thousands(write):
    path = write("x;y", "1.250;a", "980;b")
    with pytest.raises(DataError, match=r'line 2.*decimal=","'):
        read_table(path)
    assert first_column(read_table(path, decimal=",")) == [1250, 980]


def test_what_was_detected_is_printed_and_stored(write, capsys):
    table = read_table(write("Sales", "day;x;y", "31.01.2024;1,5;a", "01.02.2024;2;b"))
    line = 'Read with encoding="utf-8", separator=";", header=1, decimal=",", dates="dmy"'
    assert line in capsys.readouterr().err.splitlines()
    assert fit_schema(table).details["table"]["options"]["separator"] == ";"


@pytest.mark.parametrize("number_format", ["[h]:mm", "h:mm", "mm:ss", "d hh:mm"])
def test_lengths_of_time_are_hours_in_a_sheet_and_in_a_frame(number_format, tmp_path):
    book, hours = extra("openpyxl").Workbook(), [0, 1.5, 24, 26, 230]
    book.active.append(["took", "y"])
    for row, value in enumerate(hours, 2):
        book.active.append([value / 24, row % 2])
        book.active.cell(row, 1).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    frame = extra("pandas").DataFrame({"took": [timedelta(hours=n) for n in hours], "y": 1})
    for source in (tmp_path / "a.xlsx", frame):
        np.testing.assert_allclose(first_column(read_table(source)), hours)


def test_units_that_only_a_number_format_shows_must_agree(tmp_path):
    book = extra("openpyxl").Workbook()
    book.active.append(["cost", "mass", "y"])
    for row, unit in enumerate(["kg", "kg", "g", "kg"], 2):
        book.active.append([row / 4, row / 8, row % 2])
        book.active.cell(row, 1).number_format = "[$€-407] 0.00"
        book.active.cell(row, 2).number_format = f'0.0" {unit}"'
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match=r"row 4, column 'mass': '0\.5 \(g, below kg\)'"):
        read_table(tmp_path / "a.xlsx")
    assert first_column(read_table(tmp_path / "a.xlsx", drop="mass")) == [0.5, 0.75, 1, 1.25]


def test_a_sheet_may_hold_dates_and_times_as_text_too(tmp_path):
    book = extra("openpyxl").Workbook()
    rows = [[datetime(1970, 1, 20, 12), time(6), "a"], ["13/01/1970", "18:30", "b"]]
    for row in [["day", "at", "y"], *rows]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [x.tolist() for x, _ in read_table(tmp_path / "a.xlsx")] == [[19.5, 6], [12, 18.5]]
