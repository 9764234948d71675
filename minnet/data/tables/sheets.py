"""Workbooks: .xlsx, .xls and .ods."""

import itertools
import operator
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from minnet.advice import advice
from minnet.data.decoding import reading
from minnet.data.tables.cells import UNIT, Exact, is_value, spell
from minnet.data.tables.lines import Line, Lines, head_of
from minnet.data.tables.options import Key, Request
from minnet.errors import DataError, require
from minnet.notices import listing

_MAX_ROWS = 1 << 20  # Excel's own limit
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

Merge = tuple[tuple[int, int], tuple[int, int]]  # its first and last (row, column), from 0


class _Sheet(NamedTuple):
    visible: bool
    rows: Iterator[list[str]]
    merges: Iterator[Merge]


@contextmanager
def _workbook(path: Path, kind: str, former: bool) -> Iterator[dict[str, _Sheet]]:
    """Only openpyxl knows a cell's number format, and reads a sheet in parts."""
    name = "openpyxl" if kind == "xlsx" else "python_calamine"
    library = require(name, "xlsx", "Reading workbooks")
    cure = "Save it as .xlsx or CSV, without a password"
    with reading(path, "a workbook", cure), open(path, "rb") as file:
        if kind == "xlsx":
            with closing(library.load_workbook(file, read_only=True, data_only=True)) as book:
                rows = partial(_xlsx_rows, former=former)
                yield {
                    p.title: _Sheet(p.sheet_state == "visible", rows(p), _xlsx_merges(p))
                    for p in book.worksheets
                }
        else:
            book, shown = library.load_workbook(file), library.SheetVisibleEnum.Visible
            merges = partial(_ods_merges, file) if kind == "ods" else partial(_merges, book)
            yield {
                p.name: _Sheet(p.visible == shown, _rows(book, p.name), merges(p.name))
                for p in book.sheets_metadata
            }


def sheet_lines(request: Request, kind: str) -> Lines:
    """The given sheet, or else the first that holds a table."""
    path, sheet, former = request.origin, request.options.sheet, request.former
    notes: list[str] = []
    with _workbook(path, kind, former) as book:
        if sheet is None:
            ranks = {title: _rank(page.rows) for title, page in book.items() if page.visible}
            name = max(ranks, key=lambda title: ranks[title])
            if others := [title for title, rank in ranks.items() if rank and title != name]:
                text = f"Read sheet {name!r}, not {listing(others)}; "
                notes.append(text + advice("sheet") + " overrides.")
        else:
            name = _named(path, list(book), sheet)
        merges = [] if former else list(book[name].merges)

    def read() -> Iterator[Line]:
        with _workbook(path, kind, former) as book:
            yield from map(Line, itertools.count(1), _filled(book[name].rows, merges))

    return Lines(request, read, {"sheet": name}, notes)


def _named(path: Path, names: list[str], sheet: Key) -> str:
    if isinstance(sheet, str) and sheet in names:
        return sheet
    for position, name in enumerate(names):
        if str(sheet).lower() in (name.lower() if isinstance(sheet, str) else None, str(position)):
            return name
    raise DataError(f"{path.name} has no sheet {sheet!r}. Its sheets are {listing(names, 30)}.")


def _rank(cells: Iterator[list[str]]) -> int:
    """0 for an empty sheet, 1 for notes, 2 for a small table, 3 for a table of some length."""
    head = head_of(Line(0, row) for row in cells)
    rows = [line for line in head if sum(map(bool, line.cells)) > 1]
    if len(rows) < 2:
        return 1 if head else 0
    with_values = sum(any(map(is_value, line.cells[:50])) for line in rows[:20])
    return 3 if with_values >= 5 or len(rows) >= 20 else 2


def _filled(rows: Iterable[list[str]], merges: list[Merge]) -> Iterator[list[str]]:
    """A merged cell's text in all that it covers. A wide one alone in its row is a title."""
    starting = defaultdict(list)
    for (top, left), (bottom, right) in merges:
        starting[top].append((bottom, left, right + 1))
    covering: list[tuple[int, int, int, str]] = []
    for number, row in enumerate(rows):
        covering = [merge for merge in covering if merge[0] >= number]
        for bottom, left, stop in starting.get(number, ()):
            is_title = stop - left > 1 and sum(map(bool, row)) + len(covering) <= 1
            if left < len(row) and row[left] and not is_title:
                covering.append((bottom, left, stop, row[left]))
        for _, left, stop, text in covering if any(row) else ():
            row += [""] * (stop - len(row))
            row[left:stop] = [text] * (stop - left)
        yield row


def _rows(book: Any, name: str) -> Iterator[list[str]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    yield from (list(map(spell, row)) for row in sheet.to_python(skip_empty_area=False))


def _merges(book: Any, name: str) -> Iterator[Merge]:
    yield from book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges


def _ods_merges(file: Any, name: str) -> Iterator[Merge]:
    """calamine knows only those of Excel's formats."""

    def count(element: Any, what: str) -> int:
        return int(element.get(f"{_ODS}number-{what}", 1))

    top, found, archive = 0, [], zipfile.ZipFile(file)
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        if element.tag == f"{_ODS}table-row":
            left = 0
            for cell in element:
                rows, columns = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                if rows * columns > 1:
                    found.append(((top, left), (top + rows - 1, left + columns - 1)))
                left += count(cell, "columns-repeated")
            top += count(element, "rows-repeated")
            element.clear()
        elif element.tag == f"{_ODS}table":
            yield from found if element.get(f"{_ODS}name") == name else ()
            top, found = 0, []


def _xlsx_merges(page: Any) -> Iterator[Merge]:
    """They follow the cells in the sheet's XML, where openpyxl's reading in parts drops them."""
    from openpyxl.utils import range_boundaries

    with page._get_source() as source:
        rest = b""
        while piece := source.read(1 << 20):
            tags, _, rest = (rest + piece).rpartition(b">")
            for cells in re.findall(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", tags):
                left, top, right, bottom = range_boundaries(cells.decode())
                yield (top - 1, left - 1), (bottom - 1, right - 1)


def _xlsx_rows(page: Any, former: bool) -> Iterator[list[str]]:
    from openpyxl.cell.read_only import EMPTY_CELL

    page.reset_dimensions()  # a sheet's own account of its size is often wrong
    units: dict[int, str] = {}  # the first that a number format shows in each column
    for row in itertools.islice(page.iter_rows(), _MAX_ROWS):
        # A row is padded up to its last formatted cell, which may be 16,000 columns away.
        cells = filter(partial(operator.is_not, EMPTY_CELL), row)
        end = max((cell.column for cell in cells if cell.value is not None), default=0)
        yield [_shown(cell, None if former else units) for cell in row[:end]]


def _shown(cell: Any, units: dict[int, str] | None) -> str:
    """A cell is read as shown, as from an exported CSV: 0.45 as 45%, and 1.5 days as 36 hours.

    Without `units`, only percentages are.
    """
    value = cell.value
    if type(value) in (int, float):
        codes, unit = _format(cell.number_format)
        if "%" in codes:
            return Exact(f"{Decimal(repr(value)).scaleb(2):f}%")
        if unit and units is not None and unit != units.setdefault(cell.column, unit):
            return f"{value} ({unit}, below {units[cell.column]})"  # which passes for no number
    elif isinstance(value, datetime) and units is not None and _shows_no_date(cell):
        from openpyxl.utils.datetime import to_excel

        days = to_excel(value, cell.parent.parent.epoch)
        if days < 366:  # later ones are moments, shown in part
            return spell(timedelta(seconds=round(days * 86_400, 3)))
    return spell(value)


def _shows_no_date(cell: Any) -> bool:
    return not re.search("y|mmm", _format(cell.number_format)[0])


@lru_cache(256)
def _format(number_format: str) -> tuple[str, str]:
    """Its codes, without what is only printed, such as a quoted %; and the unit that it prints."""
    printed = r'"([^"]*)"|([$€£¥])|\[\$([^]-]*)[^]]*]|\\(.)|[_*].|\[[^]]{3,}]'
    unit = "".join(map("".join, re.findall(printed, number_format.split(";")[0]))).strip()
    return re.sub(printed, "", number_format).lower(), unit if UNIT.fullmatch(unit) else ""
