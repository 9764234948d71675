"""Merged cells, headers of several rows, totals and notes."""

import numpy as np
import pytest
from support import extra

from minnet.data import fit_schema, read_table
from minnet.errors import DataError, MinnetWarning

ROWS = [f"{n}.5,{n * n}.25,{n % 3}.5,{9 - n}.5,{'ab'[n % 2]}" for n in range(8)]
SIDES = ("left x", "left y", "right x", "right y")


@pytest.mark.parametrize("header", [None, 0])
@pytest.mark.parametrize(
    ("top", "names"),
    [
        (["left,,right,,", "x,y,x,y,kind"], SIDES),
        (["left,,right,,kind", "x,y,x,y,"], SIDES),
        (["left,left,right,right,kind", "x,y,x,y,", "m,m,m,m,"], SIDES),
        (["in,,out,,kind", "2019,2020,2019,2020,"], ("in 2019", "in 2020", "out 2019", "out 2020")),
        (["left,left,right,right,kind", "x,y,x,y,kind"], SIDES),
        (["2020-01,2020-02,2020-03,2020-04,kind"], ("2020-01", "2020-02", "2020-03", "2020-04")),
        (["a,size,,,kind", ",w,h,d,"], tuple("awhd")),
        (["a,b,c,d,kind", "m/s,kg,-,°C,"], tuple("abcd")),
        (["a,b,c,d,kind", "(1),(2),(3),(4),(5)"], tuple("abcd")),
        (["a,b,c,d,kind", "1/s,10^3 kg,m,m,"], tuple("abcd")),
        (["a,a,c,d,kind", "m/s,kg,s,mm,-"], ("a", "a (2)", "c", "d")),
    ],
)
def test_the_rows_of_a_header_make_its_names(top, names, header, write):
    table = read_table(write(*top, *ROWS), header=header)
    assert (table.input_names, table.target_names, len(table)) == (names, ("kind",), 8)


def test_groups_below_settings_are_no_setting(write):
    top = ["Rate,100", "", "left,,right,", "x,y,x,y,kind"]
    assert read_table(write(*top, *ROWS)).input_names == SIDES


def test_a_model_that_knows_only_the_lower_names_finds_them(write):
    schema = fit_schema(read_table(write("x,y,x,y,kind", *ROWS)))
    new = schema.source(write("left,,right,,", "x,y,x,y,kind", *ROWS)).dataset
    assert new[1][0].tolist() == [1.5, 1.25, 1.5, 8.5]


@pytest.mark.parametrize(
    "below",
    [
        ["32,142,11,48,"],
        ["Yhteensä,142,11,48,"],
        ["Mean,1,2,3,", "Min,1,2,3,", "Max,1,2,3,"],
        [",,,,", "Source:,our own,,,", "* provisional,,,,"],
        ["", "Notes", "1. Measured twice, by hand"],
    ],
)
def test_totals_and_notes_below_the_data_are_skipped(below, write, capsys):
    assert len(read_table(write("a,b,c,d,kind", *ROWS, *below))) == 8
    assert "Skipped line" in capsys.readouterr().err


def test_subtotals_are_skipped_but_a_category_called_average_is_not(write):
    rows = ["Good,1.5,3", "Good,2.5,4", "Good total,4,7", "Average,1.5,2", "Poor,3.5,9"]
    table = read_table(write("rating,x,y", *rows, "Average,0.5,1", "Total,9.5,19"))
    assert [x[-1] for x, _ in table] == [1.5, 2.5, 1.5, 3.5, 0.5]
    assert len(fit_schema(table).source(write("rating,x", "Average,1"), targets=False)) == 1


def test_a_remark_beside_the_table_is_not_the_target(write):
    rows = [row + (",,checked twice" if n == 2 else ",,") for n, row in enumerate(ROWS)]
    table = read_table(write("a,b,c,d,kind,,", *rows))
    assert (table.target_names, len(table)) == (("kind",), 8)


def test_a_legend_beside_the_table_is_no_column_unless_it_is_named(write):
    legend = [",,a,ash", ",,b,elm", *[",,,"] * 6]
    path = write("a,b,c,d,kind,,code,meaning", *map(str.__add__, ROWS, legend))
    table = read_table(path)
    assert (table.input_names, table.target_names, len(table)) == (tuple("abcd"), ("kind",), 8)
    with pytest.warns(MinnetWarning, match="6 rows without a target"):
        assert read_table(path, "meaning").classes == ["ash", "elm"]


def test_rising_numbers_far_from_the_data_are_a_header(write):
    table = read_table(write("400.5,410.2,420.1", *(f"0.{n},1.{n},0.{9 - n}" for n in range(9))))
    assert (table.input_names, len(table)) == (("400.5", "410.2"), 9)


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_merged_cell_fills_all_that_it_covers(suffix, tmp_path):
    extra("python_calamine"), extra("odf")
    path, kinds, values = tmp_path / f"a.{suffix}", ["ash"] * 4 + ["elm"] * 4, [0.5, 1.5] * 4
    if suffix == "xls":
        sheet = (book := extra("xlwt").Workbook()).add_sheet("data")
        sheet.write_merge(0, 0, 0, 1, "A title")
        sheet.write(1, 0, "kind"), sheet.write(1, 1, "x")
        sheet.write_merge(2, 5, 0, 0, "ash"), sheet.write_merge(6, 9, 0, 0, "elm")
        for row, value in enumerate(values, 2):
            sheet.write(row, 1, value)
        book.save(path)
    else:
        frame = extra("pandas").DataFrame({"kind": kinds, "x": values, "z": 1})
        frame.set_index(["kind", "x"]).to_excel(path)
    table = read_table(path, target="kind")
    assert [table.classes[y] for _, y in table] == kinds and [x[0] for x, _ in table] == values


@pytest.mark.parametrize(
    "top",
    [
        ["Instrument,XR7", "Rate,100", ""],
        ["Rate,100,,,", ",,,,"],
        ["TOA5,logger,CR1000,Std.32,CPU:a,one,two,Table1"],
        [f"k{n}: {n}" for n in range(30)],
    ],
)
def test_settings_above_the_header_are_skipped(top, write):
    table = read_table(write(*top, "a,b,c,d,kind", *ROWS))
    assert (table.input_names, len(table)) == (tuple("abcd"), 8)


@pytest.mark.parametrize(
    "rows",
    [
        ["Total,11,13", "N,1.5,2", "N,2.5,3", "S,3.5,7", "S,3.5,1"],
        ["N,1.5,2", "N,2.5,3", "Total,4,5", "S,3.5,7", "S,3.5,1", "Total,7,8"],
        ["World,11,13", "N,1.5,2", "N,2.5,3", "S,3.5,7", "S,3.5,1"],
        ["N,1.5,2", "N,2.5,3", ",4,5", "S,3.5,7", "S,3.5,1", ",7,8"],
        ["N,1.5,2", "N,2.5,3", "N summa,4,5", "S,3.5,7", "S,3.5,1", "S summa,7,8", "Alla,11,13"],
        ["N,1.5,2", "N,2.5,3", "S,3.5,7", "S,3.5,1", "", "Medel,2.75,3.25"],
    ],
)
def test_a_total_is_known_by_its_sums_wherever_it_stands(rows, write):
    assert [x[-1] for x, _ in read_table(write("g,x,y", *rows))] == [1.5, 2.5, 3.5, 3.5]


def test_rows_that_add_up_by_chance_or_by_design_stay(write):
    unnamed = ["N,1,1", "N,2,2", ",3,3", "S,5,1", "S,1,2", ",4,9", "N,1,1", ",7,1"]
    centred = ["N,-1,-1", "N,1,-1", "S,-1,1", "S,1,1", "N,0,0"]
    for rows in ([*unnamed, *["S,9,4"] * 5], centred):
        assert len(read_table(write("g,x,y", *rows))) == len(rows)


@pytest.mark.parametrize(
    ("firsts", "read"),
    [
        ("N,,,S,,", [[1, 0]] * 3 + [[0, 1]] * 3),
        ("2020,,,2021,,", [[2020]] * 3 + [[2021]] * 3),
        ("1,,,2,,", [[1]] * 3 + [[2]] * 3),
        ("N,,N,S,,S", [[1, 0], [np.nan] * 2, [1, 0], [0, 1], [np.nan] * 2, [0, 1]]),
        ("1.5,,,4,,", [[1.5], [np.nan], [np.nan], [4], [np.nan], [np.nan]]),
    ],
)
def test_a_name_that_is_written_once_holds_for_its_group(firsts, read, write):
    table = read_table(
        write("g,y", *(f"{g},{n * n % 5}.5" for n, g in enumerate(firsts.split(","))))
    )
    np.testing.assert_array_equal([x for x, _ in table], read)


def test_groups_within_groups_are_filled_too(write):
    rows = ["N,a,1.5", ",,2.5", ",b,0.5", ",,7.5", "S,a,3.5", ",,1.5", ",b,9.5", ",,2"]
    table = read_table(write("g,season,y", *rows))
    assert [x.tolist() for x, _ in table][1::2] == [
        [n, 1 - n, s, 1 - s] for n in (1, 0) for s in (1, 0)
    ]


def test_a_merged_label_holds_though_its_first_row_is_otherwise_empty(tmp_path):
    book = extra("openpyxl").Workbook()
    for row in [["x", "y"], [1.5, "ash"], [2.5], [None, "elm"], [3.5]]:
        book.active.append(row)
    book.active.merge_cells("B2:B3"), book.active.merge_cells("B4:B5")
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").labels().tolist() == [0, 0, 1, 1]


def test_tables_side_by_side_or_lying_down_are_refused(write):
    path = write("a,kind,,a,kind", *["1.5,u,,2.5,v", "3.5,v,,0.5,u"] * 2)
    with pytest.raises(DataError, match="side by side"):
        read_table(path)
    assert read_table(path, drop=[3, 4], target="kind").input_names == ("a",)
    with pytest.raises(DataError, match="a row for each sample"):
        read_table(path, transpose=True)


def test_a_header_is_not_taken_for_a_title_when_commas_split_the_numbers(write):
    with pytest.raises(DataError, match="2 names, but the rows have 4 cells"):
        read_table(write("a,b", *["1,5,2,5", "3,5,4,5"] * 3))


def test_a_note_below_the_table_does_not_choose_its_separator(write):
    rows = [f"{n}.25\t{n * n}\t{'ab'[n % 2]}" for n in range(8)]
    table = read_table(write("w\tv\ty", *rows, "Grand total\t12\t", "* not checked"))
    assert (len(table), table.input_names) == (8, ("w", "v"))


def test_a_dated_row_after_a_blank_line_is_no_sum(write):
    above = ["2020-03-01,1.5,a", "2020-01-02,2.5,b"]
    below = ["2020-02-03,4.0,a", "2020-01-04,9.5,b", "2020-05-05,0.5,a"]
    assert len(read_table(write("day,v,y", *above, "", *below))) == 5


def test_a_row_that_is_only_near_a_sum_is_kept(write):
    rows = ["1,2496.77,no", "7,1238.91,no", "3,2237.02,yes", "9,524.99,yes"]
    assert len(read_table(write("a,b,y", *rows, ",6478.93,no"))) == 5
    assert len(read_table(write("a,b,y", *rows, ",6497.70,no"))) == 4  # 6497.69, but for rounding


def test_a_category_called_total_is_kept_though_one_of_its_rows_is_a_sum_by_chance(write):
    values = iter([5, 40, 7, 9, 16, 3, 8, 70, 2, 6, 31, 4])
    rows = [f"{sex},{next(values)},{y}" for y in "abab" for sex in ("Female", "Total", "Male")]
    assert len(read_table(write("sex,n,y", *rows))) == 12


def test_months_that_repeat_in_no_order_are_not_taken_for_days(write):
    months = ["Dec-18", "Dec-23", "Dec-15", "Aug-08", "Aug-14", "Aug-23"]
    table = read_table(write("month,y", *(f"{m},{at % 2}" for at, m in enumerate(months))))
    assert table.input_names == ("month",)
