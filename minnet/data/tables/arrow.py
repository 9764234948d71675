"""PyArrow splits and converts the bulk of a long text table."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from minnet.data.decoding import CHUNK, Chunk, read_chunks
from minnet.data.tables.body import Body
from minnet.data.tables.cells import MISSING_NUMBERS, MISSING_WORDS, parse_number
from minnet.data.tables.grid import Block, Cells, Coded, Needs
from minnet.data.tables.lines import Dialect

_PARSERS = 2  # threads that work ahead of the one that stores the rows
_WIDEST = 4096  # columns; PyArrow spends kilobytes on each
_GAPS = MISSING_WORDS | MISSING_NUMBERS


def read_blocks(body: Body, needs: Needs | None) -> Iterator[Block]:
    dialect = body.lines.dialect
    if not (needs and dialect and dialect.is_usual) or body.length > _WIDEST or body.grouped:
        return body.gather(body.lines.read(), whole=not body.former)
    return _in_chunks(body, dialect, {0: "." * body.counted} | needs)  # see `Body.is_odd`


def _in_chunks(body: Body, dialect: Dialect, needs: Needs) -> Iterator[Block]:
    """The same rows. Chunks that are not tidy are left to the body."""
    lines, size = body.lines, 5 * body.block_cells  # characters
    chunks = read_chunks(lines.request.origin, lines.options["encoding"], size)
    ahead: deque[tuple[Chunk, Future[Block | None]]] = deque()
    # Marks that begin as numbers do slow the parsing of every cell, so they wait to be needed.
    gaps = {gap for gap in _GAPS if not gap.startswith(("-", ".", "0"))}

    def slowly(chunks: Iterable[Chunk], to_end: bool) -> Iterator[Block]:
        return body.gather(dialect.split(chunks, lines.title), to_end)

    def finish(left: int) -> Iterator[Block]:
        while len(ahead) > left:
            chunk, tidy = ahead.popleft()
            yield from [block] if (block := tidy.result()) else slowly([chunk], False)

    with ThreadPoolExecutor(_PARSERS) as pool:
        for chunk, after in itertools.pairwise(itertools.chain(chunks, [Chunk(0, "")])):
            # The end may hold a footer, and an open quote may run on into the next chunk.
            if len(after.text) < min(size, CHUNK) or (
                '"' in chunk.text and chunk.text.count('"') % 2
            ):
                break
            numbers = range(chunk.number, after.number)
            tidy = pool.submit(_tidy, body, dialect, chunk.text, numbers, needs, gaps)
            ahead.append((chunk, tidy))
            yield from finish(_PARSERS)
        yield from finish(0)
    yield from slowly(itertools.chain([chunk, after], chunks), True)


def _tidy(
    body: Body, dialect: Dialect, text: str, numbers: range, needs: Needs, gaps: set[str]
) -> Block | None:
    """The text as a block, if each of its lines is one row of data. It may add to `gaps`."""
    text = dialect.unpadded(text)
    if dialect.separator == " " and '"' not in text:
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    if numbers.start < body.start or ('"' in text and ' "' in text):
        return None
    form = (text, dialect.separator, body.width, body.length)
    if not (columns := parse(*form, needs, gaps)) and gaps != _GAPS:
        gaps |= _GAPS
        columns = parse(*form, needs, gaps)
    if not (columns := columns or parse(*form, dict.fromkeys(needs, ""), gaps)):
        return None
    if isinstance(first := columns[0], Coded):
        odd = np.array([*map(body.is_odd, first.texts)])[first.codes]
    else:
        names = filter(None, (parse_number(name, needs[0]) for name in body.first_names))
        odd = np.isnan(first) | np.isin(first, [name.value for name in names])
    if len(odd) != len(numbers):
        return None
    suspects = itertools.compress(text.split("\n"), odd) if odd.any() else ()
    rows = dialect.split([Chunk(0, "\n".join(suspects))], "")
    if any(body.is_filler(line) or body.is_subtotal(line) for line in rows):
        return None
    return Block(columns, numbers)


def parse(
    text: str, separator: str, width: int, length: int, needs: Needs, gaps: set[str]
) -> list[Cells] | None:
    """The needed columns of rows of `length` cells, which are empty after the first `width`.

    None if some row is otherwise, or a column of numbers holds anything else.
    """
    import pyarrow as pa  # short files are spared loading it
    from pyarrow import csv

    words = pa.dictionary(pa.int32(), pa.string())  # each different cell is decoded once
    mark = next(iter(Counter(filter(None, needs.values())).most_common(1)), ".")[0]
    numeric = [at for at in needs if needs[at] == mark]
    types = {str(at): pa.float64() if needs[at] == mark else words for at in needs}
    types |= {str(at): pa.null() for at in range(width, length)}
    data, names = text.encode(), list(map(str, range(length)))
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=separator),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=list(gaps),
                decimal_point=mark,
            ),
            pa.system_memory_pool(),  # Arrow's own pool keeps what it has freed
        )
        (batch,) = table.combine_chunks().to_batches()
    except ValueError:
        return None
    found: dict[int, Cells] = {}
    if numeric:  # `to_numpy` would import pandas
        numbers = batch.select(list(map(str, numeric))).to_tensor(null_to_nan=True, row_major=False)
        found = dict(zip(numeric, np.asarray(numbers).T, strict=True))
    for at in needs.keys() - found.keys():
        column = batch[str(at)]
        found[at] = Coded(column.dictionary.to_pylist(), np.from_dlpack(column.indices))
    return [found.get(at, ()) for at in range(width)]
