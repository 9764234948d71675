"""Writes known tables in random dialects and layouts, and checks that they come back.

A file may be refused only if the message names an option, and its true value then gives the table;
or if a faulty cell was put in it, which the message must then name.
The tests run a few hundred seeds. To run many:

    python tests/data/tables/round_trip.py --seconds 3600 --first 1000
"""

import argparse
import csv
import gzip
import io
import logging
import random
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from unittest import mock

import numpy as np

from minnet.advice import advice_in
from minnet.data import read_table
from minnet.data.tables import body
from minnet.errors import DataError

NAMES = ["weight", "Price (net)", "größe", "<b>age</b>", "pH", "depth, top", "a;b", "run time"]
WORDS = [
    ["red", "green", "blue"],
    ["New York", "Zürich", "São João"],
    ["Smith, J.", "Lee, K.", "O'Neil, P."],
    ['5" pipe', "a;b", "c|d"],
    ["two\nlines", "one line"],
    ["18-25", "26-35", "65+"],
    ["Female", "Total", "Male"],
]
DAYS = {"%Y-%m-%d": None, "%d/%m/%Y": "dmy", "%m/%d/%Y": "mdy", "%d.%m.%y": "dmy"}
DAYS |= {"%d-%b-%Y": None, "%a, %B %d, %Y": None, "%y-%m-%d": "ymd", "%Y-%m-%d %H:%M UTC": None}
MONTHS = ["%Y-%m", "%b %Y", "%b-%y", "%m/%Y", "%YM%m"]
KINDS = ["real", "real", "whole", "money", "unit", "large", "word", "day", "month", "span", "flag"]


@dataclass
class Field:
    name: str
    values: list  # numbers as they should come back, or categories
    texts: list  # as a text file has them
    cells: list  # as a sheet has them


def make_field(pick, kind, name, rows, truth):
    def number(value, form):
        return format(value, form).translate({44: ".", 46: ","} if truth["decimal"] == "," else {})

    def draw(low, high):
        return [pick.randint(low, high) for _ in range(rows)]

    cells = None
    if kind in ("real", "money", "unit"):
        digits = pick.choice([1, 2, 3, 5])
        values = [n / 10**digits for n in draw(-(10 ** pick.randint(2, 7)), 10**6)]
        form = pick.choice(["", "", ","]) + f".{digits}f"
        wrap = {"real": ["{}"], "money": ["${}", "{} €"], "unit": ["{} kg", "{}mm"]}[kind]
        texts = list(map(pick.choice(wrap).format, (number(value, form) for value in values)))
        cells = values
    elif kind == "whole":
        values = cells = draw(2, 900)
        texts = list(map(str, values))
    elif kind == "large":
        parts = list(zip(draw(11, 999), [1, 2, *draw(0, 2)], strict=False))
        values = [n * (1, 100, 100_000)[size] for n, size in parts]
        texts = [number(n / 10, ".1f") + " KM"[size] if size else str(n) for n, size in parts]
    elif kind == "word":
        words = pick.choice(WORDS)
        values = texts = [words[row % len(words)] for row in range(rows)]
    elif kind in ("day", "month"):
        days = [date(2001, 1, 1) + timedelta(n) for n in draw(0, 9000)]
        days = days if kind == "day" else [day.replace(day=1) for day in days]
        forms = [form for form in DAYS if DAYS[form] in (None, truth["dates"])]
        form = pick.choice(forms if kind == "day" else MONTHS)
        values = [(day - date(1970, 1, 1)).days for day in days]
        texts, cells = [day.strftime(form) for day in days], days
    elif kind == "span":
        seconds = draw(0, pick.choice([86_399, 500_000]))
        cells = [timedelta(seconds=n) for n in seconds]
        values = [n / 3600 for n in seconds]
        form = pick.choice(["{}:{:02}:{:02}", "{}h {}m {}s", "PT{}H{}M{}S", None])
        clocks = [(n // 3600, n // 60 % 60, n % 60) for n in seconds]
        texts = [form.format(*clock) for clock in clocks] if form else list(map(str, cells))
    else:
        values = [row % 2 for row in range(rows)]
        texts, cells = [("FALSE", "TRUE")[value] for value in values], list(map(bool, values))
    field = Field(name, list(values), list(texts), list(cells or texts))
    if kind not in ("word", "large") and pick.random() < 0.3:
        row, gap = pick.randrange(rows), pick.choice(["", "NA", "?", "#N/A"])
        field.values[row], field.texts[row], field.cells[row] = np.nan, gap, gap or None
    return field


def lay_out(pick, fields, labels, sheet, truth):
    """The file's rows, the inputs' names as they should come back, and any merged cells."""
    names, width = [field.name for field in fields], len(fields) + 1
    above, merges = [[*names, "label"]], []
    if len(fields) >= 4 and pick.random() < 0.3:
        groups = pick.choice([["left", "", "right", ""], ["left", "left", "right", "right"]])
        above = [groups + [""] * (width - 4), ["x", "y", "x", "y", *names[4:], "label"]]
        names = ["left x", "left y", "right x", "right y", *names[4:]]
    if pick.random() < 0.2:
        units = [pick.choice(["m/s", "kg", "[mm]", "(%)"]) for _ in fields]
        above.append([*units, pick.choice(["", "-"])])
    titles = pick.choice([[], [], [["Results"]], [["Survey of 2024"], []], [["Lab notes"], ["v2"]]])
    if pick.random() < 0.15:
        titles = [["Instrument", "XR7"], ["Rate", "100"], []]
    truth["header"] = len(titles)
    columns = [field.cells if sheet else field.texts for field in fields]
    data = [list(row) for row in zip(*columns, labels, strict=True)]
    if sheet and pick.random() < 0.4:
        for row in range(0, len(data) - 1, 2):
            data[row + 1][-1] = None
            merges.append((len(titles) + len(above) + row, width - 1))
    elif pick.random() < 0.3:
        extra = pick.choice([[], [""] * width, above[-1], ["Subtotal", *[""] * (width - 2), "7"]])
        data.insert(2 * pick.randrange(1, len(data) // 2), extra)
    total = [pick.choice(["Total", "Mean", "Grand total"]), *["12"] * (width - 2), ""]
    below = pick.choice([[], [], [total], [[], ["Source: our own"]], [total, ["* not checked"]]])
    return [*titles, *above, *data, *below], names, merges


def write_text(pick, path, rows, truth):
    width, separator = max(map(len, rows)), truth["separator"]
    if pick.random() < 0.4:  # as a spreadsheet saves it
        rows = [row + [""] * (width - len(row)) for row in rows]
    quoting = pick.choice([{}, {}, {"quoting": csv.QUOTE_ALL}])
    if pick.random() < 0.1:
        quoting = {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"}
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **quoting).writerows(rows)
    encoding = pick.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
    content = text.getvalue().replace("\n", pick.choice(["\n", "\r\n"])).encode(encoding)
    path.write_bytes(gzip.compress(content) if pick.random() < 0.1 else content)


def write_sheet(path, rows, merges):
    import openpyxl

    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    for row, column in merges:
        book.active.merge_cells(None, row + 1, column + 1, row + 2, column + 1)
    book.save(path)


def check(seed, folder):
    """Returns "exact", "fault named", or the option without which the file was refused."""
    pick = random.Random(seed)
    truth = {"separator": pick.choice(",,;\t|"), "decimal": pick.choice("..,")}
    truth["dates"] = pick.choice(["dmy", "mdy", "ymd"])
    rows, sheet = pick.choice([6, 10, 30, 120]), pick.random() < 0.15
    kinds = ["real", *pick.choices(KINDS, k=pick.randint(1, 5))]
    pick.shuffle(kinds)
    headings = pick.sample(NAMES, len(kinds))
    fields = [make_field(pick, *pair, rows, truth) for pair in zip(kinds, headings, strict=True)]
    labels = [("no", "yes")[row // 2 % 2] for row in range(rows)]
    faulty = fields[kinds.index("real")] if rows >= 10 and pick.random() < 0.1 else None
    if faulty:
        row, fault = pick.randrange(2, rows - 2), pick.choice(["12 lb", "about 5", "<0.5", "7%"])
        faulty.texts[row] = faulty.cells[row] = fault
    lines, names, merges = lay_out(pick, fields, labels, sheet, truth)
    path = Path(folder) / ("table.xlsx" if sheet else "table.csv")
    if sheet:
        write_sheet(path, lines, merges)
    else:
        write_text(pick, path, lines, truth)

    expected = {}
    for name, kind, field in zip(names, kinds, fields, strict=True):
        if kind == "word":
            words = sorted(set(field.values))
            expected |= {f"{name}={w}": [value == w for value in field.values] for w in words}
        else:
            expected[name] = field.values
    options = {"header": truth["header"]} if pick.random() < 0.2 else {}
    outcome = "exact"
    with mock.patch.object(body, "BLOCK_CELLS", pick.choice([body.BLOCK_CELLS, 160])):
        while True:
            try:
                table = read_table(path, **options)
                break
            except DataError as error:
                if faulty and f"column {names[kinds.index('real')]!r}: {fault!r}" in str(error):
                    return "fault named"
                cures = {cure.option for cure in advice_in(error) if cure.value is not ...}
                cures = sorted(cures.intersection(("separator", "decimal", "dates")) - {*options})
                if not cures or not re.search("could have|can be split", str(error)):
                    raise
                outcome, options[cures[0]] = cures[0], truth[cures[0]]
        again = read_table(path, **dict(table.layout.options))
    assert not faulty, "a faulty cell was read"
    assert table.input_names == tuple(expected), (table.input_names, tuple(expected))
    found = table.x.take(np.arange(len(table)))
    np.testing.assert_allclose(found, np.array(list(expected.values()), float).T, rtol=1e-12)
    assert [table.classes[code] for code in table.labels()] == labels
    assert again.fingerprint() == table.fingerprint(), "the printed options read it otherwise"
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    logging.getLogger("minnet").setLevel("ERROR")
    warnings.simplefilter("error")
    seed, outcomes, end = arguments.first, Counter(), time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            try:
                outcomes[check(seed, folder)] += 1
            except Exception as error:
                outcomes["FAILED"] += 1
                text = " ".join("".join(traceback.format_exception_only(error)).split())
                print(f"seed {seed}: {text[:300]}", flush=True)
            seed += 1
            if seed % 1000 == 0:
                print(f"{datetime.now():%H:%M} up to seed {seed}: {dict(outcomes)}", flush=True)
    print(f"seeds {arguments.first} to {seed - 1}: {dict(outcomes)}")
    raise SystemExit(bool(outcomes["FAILED"]))


if __name__ == "__main__":
    main()
