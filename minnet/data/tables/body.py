"""The rows of data in blocks, without blank rows, remarks, repeated headers, totals and notes."""

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from minnet.data.decoding import Chunk
from minnet.data.tables.cells import clean, is_missing, is_value, parse_number
from minnet.data.tables.grid import BLOCK_CELLS, Block, Coded, Needs
from minnet.data.tables.lines import Dialect, Line, Lines
from minnet.data.tables.options import Hints, refusal
from minnet.notices import counted, listing, plural

_WIDEST_FOR_ARROW = 4096  # columns; it spends kilobytes on each
_PARSERS = 2  # threads that work ahead of the one that stores the rows
_LONGEST_FOOTER = 30  # rows
_SUMMARY = re.compile(
    r"(?:(?:.+ |sub-?)?totals?|(?:sub-?)?totals? .+|sum|(?:zwischen|gesamt)?summe|(?:ins)?gesamt"
    r"|totale|totaal|mean|average|avg|median|mittelwert|moyenne|std?\.? ?dev\.?):?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?:min|max)(?:imum)?|count|n|sd|std|sem?|var(?:iance)?", re.IGNORECASE)


class Body:
    """`above` are the rows of the header, and `sample` the first rows of data."""

    def __init__(
        self,
        lines: Lines,
        start: int,
        width: int,
        above: list[Line],
        sample: list[Line],
        hints: Hints,
    ) -> None:
        self.lines, self.start, self.width, self.hints = lines, start, width, hints
        self.length = max(width, len(sample[len(sample) // 2].cells))  # with a margin at the end
        self.filled = min(width, sorted(line.filled for line in sample)[len(sample) // 2])
        self.headers = [line.cells[: line.filled] for line in above]
        self.first_names = {"", *(cells[0] for cells in self.headers)}
        full = [line for line in sample if line.filled >= self.filled]
        plain = [line for line in full if not _SUMMARY.fullmatch(_label(line)[1])]
        columns = list(itertools.islice(zip(*(r.cells for r in plain[:20]), strict=False), 50))
        self.valued = {at for at, c in enumerate(columns) if 2 * sum(map(is_value, c)) > len(c)}
        self.worded = {at for at, cells in enumerate(columns) if all(cells)} - self.valued
        counts = all(line.cells[0].isdecimal() for line in plain)
        self.first_mark = "." * counts  # the first column is always looked at: see Needs
        self.valued &= set(range(width))
        self.totals: set[str] = set()  # the labels of rows that are seen to add up others
        for at, line in enumerate(full):
            if line not in plain:
                parts = list(itertools.takewhile(plain.__contains__, reversed(full[:at]))) or plain
                self.totals |= {_label(line)[1]} if self._sums(parts, line) else set()
        # A word such as Average is a category if it stands in a row like any other, amid the data.
        plain = [line for line in plain if not _STATISTIC.fullmatch(_label(line)[1])]
        self.categories = {*hints.words, *(_label(line)[1] for line in plain)}
        amid = [line for line in full if plain and line.number < plain[-1].number]
        self.categories |= {_label(line)[1] for line in amid if not self._is_subtotal(line)}
        self.totals.difference_update(hints.words)

    def blocks(self, needs: Needs | None) -> Iterator[Block]:
        chunks, dialect = self.lines.chunks, self.lines.dialect
        plain = dialect and (dialect.quote, dialect.escape) == ('"', None)
        if needs is None or not (chunks and dialect and plain) or self.length > _WIDEST_FOR_ARROW:
            return self._gather(self.lines.read(), whole=True)
        return self._in_chunks(chunks, dialect, needs | {0: needs.get(0, self.first_mark)})

    def _in_chunks(
        self, read: Callable[[int], Iterator[Chunk]], dialect: Dialect, needs: Needs
    ) -> Iterator[Block]:
        """The same rows, with PyArrow splitting and converting every chunk that is tidy."""
        size = 5 * BLOCK_CELLS
        chunks = read(size)
        ahead: deque[tuple[Chunk, Future[Block | None]]] = deque()

        def slowly(chunks: Iterable[Chunk], to_end: bool) -> Iterator[Block]:
            return self._gather(dialect.split(chunks, self.lines.title), to_end)

        def finish(left: int) -> Iterator[Block]:
            while len(ahead) > left:
                chunk, tidy = ahead.popleft()
                yield from [block] if (block := tidy.result()) else slowly([chunk], False)

        with ThreadPoolExecutor(_PARSERS) as pool:
            for chunk, after in itertools.pairwise(itertools.chain(chunks, [Chunk(0, "")])):
                # The end may hold a footer, and an open quote may run on into the next chunk.
                if len(after.text) < size or ('"' in chunk.text and chunk.text.count('"') % 2):
                    break
                numbers = range(chunk.number, after.number)
                ahead.append((chunk, pool.submit(self._tidy, chunk, numbers, dialect, needs)))
                yield from finish(_PARSERS)
            yield from finish(0)
        yield from slowly(itertools.chain([chunk, after], chunks), True)

    def _tidy(self, chunk: Chunk, numbers: range, dialect: Dialect, needs: Needs) -> Block | None:
        """The chunk as a block, if each of its lines is one row of data."""
        from minnet.data.tables.arrow import parse  # short files are spared loading it

        text = dialect.unpadded(chunk.text)
        if dialect.separator == " " and '"' not in text:
            text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
        if chunk.number < self.start or ('"' in text and ' "' in text):
            return None
        form = (text, dialect.separator, self.width, self.length)
        columns = parse(*form, needs) or parse(*form, dict.fromkeys(needs, ""))
        if columns is None or len(first := columns[0]) != len(numbers):
            return None
        if isinstance(first, Coded):
            odd = np.array([*map(self._is_odd, first.texts)])[first.codes]
        else:
            names = filter(None, (parse_number(name, needs[0]) for name in self.first_names))
            odd = np.isnan(first) | np.isin(first, [name.value for name in names])
        texts = text.split("\n") if odd.any() else []
        rows = dialect.split([Chunk(0, "\n".join(texts[row] for row in np.flatnonzero(odd)))], "")
        if any(self._is_filler(line) or self._is_subtotal(line) for line in rows):
            return None
        return Block(columns, numbers)

    def _gather(
        self, lines: Iterator[Line], to_end: bool = True, whole: bool = False
    ) -> Iterator[Block]:
        rows, size = self._rows(lines, to_end), max(4, BLOCK_CELLS // max(self.width, 4))
        while part := list(itertools.islice(rows, size)):
            if whole and len(part) < size and self._ends_in_sums(part):
                self._skipped([part.pop()], "the sums")
            numbers, whole = [line.number for line in part], False
            yield Block(list(zip(*(line.cells for line in part), strict=True)), numbers)
            del part  # before the next is made

    def _rows(self, lines: Iterator[Line], to_end: bool) -> Iterator[Line]:
        footer: list[Line] = []  # rows that are a footer if no data follows them
        subtotals: list[Line] = []
        empty = 0  # the first row of empty cells, as against a blank line; -1 once it is noted

        def amid_the_data(rows: list[Line]) -> Iterator[Line]:
            for row in rows:
                if self.hints.as_written or not self._is_subtotal(row):
                    yield row if len(row.cells) == self.width else self._fit(row)
                elif len(subtotals) < _LONGEST_FOOTER:
                    subtotals.append(row)

        for line in lines:
            if line.number < self.start:
                continue
            cells = line.cells
            if footer or len(cells) != self.width or not cells[-1] or self._is_odd(cells[0]):
                if self._is_filler(line):
                    if not (empty or line.filled) and max(len(cells), 1) == self.width:
                        empty = line.number
                    continue
                if len(footer) < _LONGEST_FOOTER and self._may_be_footer(line, footer):
                    footer.append(line)
                    continue
                yield from amid_the_data([*footer, line])
                footer.clear()
            else:
                yield line
            if empty > 0:
                self._note(f"Skipped empty rows amid the data, from {self.lines.word} {empty}.")
                empty = -1
        if to_end:
            self._skipped(footer, "below the data")
        else:
            yield from amid_the_data(footer)
        self._skipped(subtotals, "totals")

    def _skipped(self, rows: list[Line], what: str) -> None:
        if rows:
            numbers = listing(row.number for row in rows)
            self._note(f"Skipped {plural(len(rows), self.lines.word)} {numbers} ({what}).")

    def _note(self, note: str) -> None:
        if note not in self.lines.notes and len(self.lines.notes) < 10:
            self.lines.notes.append(note)

    def _is_odd(self, first: str) -> bool:
        """Whether a full row that starts so needs a closer look."""
        first = first.strip()
        if first in self.first_names or first.startswith(("---", "===")):
            return True
        return first[0].isalpha() and bool(_SUMMARY.fullmatch(first) or _STATISTIC.fullmatch(first))

    def _is_filler(self, line: Line) -> bool:
        filled = line.filled
        if line.is_blank or (line.is_remark and (len(line.cells) != self.width or filled == 1)):
            return not (filled == 1 == self.width == len(line.cells))
        return list(map(clean, line.cells[:filled])) in self.headers

    def _is_subtotal(self, line: Line) -> bool:
        """A row labelled as a total that cannot be a sample, wherever it stands."""
        at, label = _label(line)
        if label in self.totals or label in self.categories or not _SUMMARY.fullmatch(label):
            return label in self.totals
        blanks = any(not clean(line.cells[at]) for at in self.worded if at < len(line.cells))
        of_what = re.sub(r"(?i)^total (for )?| total$", "", label)  # as in "North total"
        only_totals = of_what in self.categories or re.match("(?i)sub|zwischen|grand", label)
        return at in self.valued or blanks or line.filled < self.filled or bool(only_totals)

    def _may_be_footer(self, line: Line, footer: list[Line]) -> bool:
        at, label = _label(line)
        if _SUMMARY.fullmatch(label):
            return label in self.totals or label not in self.categories or line.filled < self.filled
        if _STATISTIC.fullmatch(label) and (footer or at in self.valued):
            return True
        texts = [text for text in map(clean, line.cells) if not is_missing(text)]
        if len(line.cells) == 1 < self.width and re.match(r"\(\d+ rows", label):  # from a database
            return True
        if self.width == 1 or not texts or is_value(label) or label in self.categories:
            return False
        if label.endswith(":") or re.match(r"\*|(?i:source|note)s?\b", label):
            return len(texts) < self.width or not any(map(is_value, texts))
        if len(texts) == 1:
            return " " in label or (at in self.valued and self.width > 2)
        return " " in label and len(line.cells) < self.width and not any(map(is_value, texts))

    def _ends_in_sums(self, rows: list[Line]) -> bool:
        """Whether the last row adds up the others, whatever it is labelled."""
        sums = self._sums(rows[:-1], rows[-1], least=4)
        return sums > 1 or (sums == 1 and not all(rows[-1].cells))

    def _sums(self, rows: list[Line], total: Line, least: int = 2) -> int:
        """How many columns `total` adds up, each of `least` numbers; 0 if one does not add up."""
        sums = 0
        for at in (at for at in self.valued if at < len(total.cells)):
            texts = [clean(row.cells[at]) for row in (total, *rows) if at < len(row.cells)]
            mark = "," if re.search(r",(\d\d?|\d{4,})\b", " ".join(texts)) else "."
            if stated := parse_number(texts[0], mark):
                values = [q.value for t in texts[1:] if (q := parse_number(t, mark)) and q.value]
                if len(values) < least or not math.isclose(sum(values), stated.value, rel_tol=1e-6):
                    return 0
                sums += 1
        return sums

    def _fit(self, line: Line) -> Line:
        """In a sheet, or a file saved from one, cells to the right of the header are remarks."""
        is_sheet, beyond = self.lines.dialect is None, line.filled > self.width
        if beyond and self.headers and (is_sheet or len(line.cells) == self.length):
            self._note(f"Skipped the cells to the right of the {self.width} named columns.")
        elif beyond or (len(line.cells) < self.width and not is_sheet):
            raise refusal(
                f"{self.lines.title}, {self.lines.word} {line.number} has "
                f"{counted(len(line.cells), 'cell')}, but the table has "
                f"{counted(self.width, 'column')}: "
                f"{listing(line.cells)}. Mend or remove it; a cell that holds the separator needs "
                "quotes. If the separator or header was misjudged, pass",
                separator=...,
                header=...,
            )
        return Line(line.number, (line.cells + [""] * self.width)[: self.width])


def _label(line: Line) -> tuple[int, str]:
    """The first cell that holds anything, and its position."""
    return next(((at, text) for at, text in enumerate(map(clean, line.cells)) if text), (0, ""))
