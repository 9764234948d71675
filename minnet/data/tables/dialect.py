"""Detecting how a text table is written: each dialect is tried on the first lines."""

import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minnet import older
from minnet.advice import advice
from minnet.data.decoding import CHUNK, Chunk, guess_encoding, read_chunks
from minnet.data.tables.cells import is_missing, is_value
from minnet.data.tables.lines import Dialect, Line, Lines, head_of, preamble, usual_length
from minnet.data.tables.options import Request, refusal
from minnet.errors import DataError

_SEPARATORS = "\t;|, "  # the later, the likelier to be part of a cell
_SAMPLE_LINES = 300
_NOTE_LINES = 3
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;]*\s*', re.IGNORECASE)  # as Excel understands


def text_lines(request: Request) -> Lines:
    path, options = request.origin, request.options
    encoding, guess = options.encoding, ""
    if encoding is None:
        encoding, guess = guess_encoding(path, request.known_words)
    notes: list[str] = [f"{guess}; " + advice("encoding") + " overrides."] if guess else []
    top = ""
    for chunk in read_chunks(path, encoding):
        top += chunk.text
        if top.count("\n") >= (_SAMPLE_LINES if len(top) < 4 * CHUNK else 4):
            break
    _refuse_other_formats(path, top[:4096])
    first = list(itertools.islice(io.StringIO(top), _SAMPLE_LINES))
    declared = _DECLARED.fullmatch(first[0]) if first else None
    given = options.separator or (declared[1] if declared else None)
    dialect = _detect(first[bool(declared) :], given, request)

    def read() -> Iterator[Line]:
        rows = dialect.split(read_chunks(path, encoding), path.name)
        return itertools.islice(rows, bool(declared), None)

    found = {"encoding": encoding, "separator": dialect.separator}
    return Lines(request, read, found, notes, dialect)


def _refuse_other_formats(path: Path, start: str) -> None:
    controls = len(re.findall(r"[\x01-\x08\x0e-\x19]", start)) + start.count("\0") / 8
    binary = controls > max(2, len(start) / 50)
    arff = re.search(r"^@attribute\s", start, re.IGNORECASE | re.MULTILINE)
    libsvm = re.match(r"[-+]?[\d.]+( +[1-9]\d*:[-+]?[\d.]+(e[-+]?\d+)?){3,} *\r?\n", start)
    if arff or libsvm:
        kind = "an ARFF" if arff else "a LIBSVM"
        raise DataError(f"{path.name} is {kind} file, which minnet does not read. Save it as CSV.")
    markup = r'<(\?xml|!doctype|!--|html|table|head|body|meta|div|svg)[\s>]|\{\s*"|\[\s*[\[{]|%PDF'
    if binary or re.match(markup, start.lstrip(), re.IGNORECASE):
        raise DataError(
            f"{path.name} is not a table that minnet reads: it starts with {start[:12]!r}. "
            "Save it as CSV, Parquet, .xlsx, .npy, .npz or .mat."
        )


def _detect(first: list[str], given: str | None, request: Request) -> Dialect:
    """The dialect that explains the lines best. Of one separator's, a tie goes to the plainest."""
    text = "".join(first)
    scores: dict[Dialect, float] = {}
    for separator in given or _SEPARATORS:
        padding = {";": ",", "\t": ",", ",": ";"}.get(separator, "")
        ends = [line.endswith(f"{padding}\n") for line in first] or [False]
        learnt = request.former and padding == ";"
        learnt = learnt or any(word.endswith(padding) for word in request.known_words)
        padded = (ends[0] or 2 * sum(ends) > len(ends)) and not learnt
        plain = Dialect(separator, padding=padding if padded else "")
        variants = [  # each is tried only if the text shows a sign of it
            (True, plain),
            ("\\" in text, replace(plain, escape="\\")),
            ('" ' in text and separator != " ", replace(plain, spaced=True)),
            ("'" in text, replace(plain, quote="'")),
            ('"' in text and separator == "\t", replace(plain, quote="")),
            ("  " in text and separator == " ", replace(plain, aligned=True)),
        ]
        scores |= {one: _score(one, text, request.former) for sign, one in variants if sign}
    best = max(scores, key=scores.__getitem__)
    if given or (request.former and scores[best] and request.options.decimal != ","):
        return best
    # One column may have decimal commas, or blanks in its dates, but then its name has none.
    named = bool(first) and not re.search(f"[{_SEPARATORS}]", first[0].strip())
    values = all(is_value(line.strip()) or is_missing(line.strip()) for line in first[1:])
    if len(first) > 1 and values and (named or request.options.decimal == ","):
        return Dialect(";")
    if not scores[best]:
        return Dialect(next((mark for mark in "\t;," if first and mark in first[0]), ";"))
    rivals = {d.separator: d for d in reversed(scores) if scores[d] == scores[best]}
    trained = str(dict(request.wanted.layout.options).get("separator")) if request.wanted else ""
    if len(rivals) > 1 and trained not in rivals:
        one, other = list(rivals)[:2]
        problem = f"{request.origin.name} can be split at {one!r} or at {other!r}. Pass "
        raise refusal(problem + advice("separator", one) + " or", separator=other)
    return rivals.get(trained, best)


def _score(dialect: Dialect, text: str, former: bool) -> float:
    """Most for rows of one length; then for a header of that length, and for clean cells."""
    rows: list[Line] = []
    with suppress(DataError):  # the sample may end inside a quoted cell
        for row in dialect.split([Chunk(1, text)], ""):
            rows.append(row)
    head = head_of(iter(rows)) if any(len(row.cells) > 1 for row in rows) else []
    del head[: preamble(head)]
    valued = [any(map(is_value, line.cells[:50])) for line in reversed(head[-_NOTE_LINES - 1 :])]
    if any(valued) and not former:  # notes below a table say nothing of its dialect
        del head[len(head) - valued.index(True) :]
    if not head or (length := usual_length(head)) < 2 or max(line.filled for line in head) < 2:
        return 0
    regular = [line for line in head if len(line.cells) == length]
    cells = [cell for line in regular[-10:] for cell in line.cells[:30] + line.cells[30:][-5:]]
    words = [cell for cell in cells if cell and not is_value(cell)]
    if former:
        return older.dialect_score(dialect, len(regular) / len(head), cells, words)
    rarer = _SEPARATORS[:-1].partition(dialect.separator)[0]
    unsplit = sum(
        any(mark in word for mark in rarer) + any(mark in word for mark in _SEPARATORS[:-1]) / 4
        for word in words
    )
    unsplit += sum(word.startswith('"') or '\\"' in word for word in words)
    unread = text.count("\n") - rows[-1].number - sum(c.count("\n") for c in rows[-1].cells)
    score = 2 + 2 * len(regular) / (len(head) + max(0, unread))
    score -= (len(words) + 2 * unsplit) / len(cells) / 4
    # A line of words, just above rows that have values, is their header under the right dialect.
    above = list(itertools.takewhile(lambda line: not any(map(is_value, line.cells[:50])), head))
    if len(above) < len(head) and any(len(line.cells) == length for line in above[-3:]):
        score += 0.5
    if dialect.aligned and len({str([c.count(" ") for c in r.cells]) for r in regular}) == 1:
        score -= 0.25  # single blanks that every line has in the same cells are separators too
    return score - 0.1 if dialect.separator == " " else score  # words and dates hold blanks too
