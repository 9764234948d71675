"""Colours as mask codes, and the files and mappings that name and group them.

A *code* is what a mask pixel says, as one integer: a grey level or palette index is itself, and a
colour other than grey is `COLOR` plus its three bytes.
"""

import csv
import json
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minnet.data.dataset import Label
from minnet.data.decoding import read_text
from minnet.data.images.files import PathLike, absolute
from minnet.errors import DataError, UsageError

Color = tuple[int, int, int]

COLOR = 1 << 24
VOID = 255  # what Pascal VOC, Cityscapes and many after them give to unlabelled pixels
MAX_TABLE_BYTES = 2**20
HEX_COLOR = re.compile(r"#[0-9a-fA-F]{6}\b")
TRIPLE = re.compile(r"\d{1,3}[\s,;]+\d{1,3}[\s,;]+\d{1,3}")
# A line of a table is a name, with numbers or #rrggbb before or after it. After a blank, fewer
# than three numbers belong to the name, as in "Type 2".
_GAP, _NUMBER = r"""[\s,;:=()\[\]"']""", r"(?:[\d.]+|#[0-9a-fA-F]{6})"
LINE = re.compile(
    rf"{_GAP}*(?P<before>(?:{_NUMBER}{_GAP}+)+)?(?P<name>.+?)(?P<after>"
    rf"(?:{_GAP}*[,;:=\t(\[]|\s(?=#))(?:{_GAP}*{_NUMBER}\b)+"
    rf"|(?(before)(?:\s+\d+){{3,4}}|(?:\s+\d+){{3}}))?{_GAP}*",
    re.DOTALL,
)
HEADING = re.compile(r"(id|index|value|pixel|code)\b\D*|\D*[,;:\t]\D*", re.IGNORECASE)
VALUE_TITLES = ("value", r"id$|idx|index|code|number|^label$")  # the first that any column has


def color_code(color: Sequence[int]) -> int:
    red, green, blue = color[:3]
    return red if red == green == blue else COLOR | red << 16 | green << 8 | blue


def code_color(code: int) -> Color:
    if code < COLOR:
        return (min(code, 255),) * 3
    return (code >> 16 & 255, code >> 8 & 255, code & 255)


def color_name(code: int) -> str:
    return "#" + bytes(code_color(code)).hex()


def parse_color(color: Any) -> int | None:
    """The code of (r, g, b), "r g b" or "#rrggbb"; None for anything else."""
    if isinstance(color, str):
        if HEX_COLOR.fullmatch(color):
            return color_code(bytes.fromhex(color[1:]))
        if not TRIPLE.fullmatch(color):
            return None
        color = [int(part) for part in re.findall(r"\d+", color)]
    try:
        parts = [operator.index(part) for part in color]
    except TypeError:
        return None
    return color_code(parts) if len(parts) == 3 and all(0 <= p <= 255 for p in parts) else None


def read_colors(colors: PathLike | Mapping[Any, Any]) -> dict[int, str]:
    """Names by code, from a file or a mapping: name to colour(s), or colour to name."""
    source = _load(colors, "colors")
    entries = source.items() if isinstance(source, Mapping) else _color_lines(source, colors)
    table: dict[int, str] = {}
    for key, value in entries:
        if isinstance(value, str) and parse_color(key) is not None and parse_color(value) is None:
            key, value = value, key
        several = isinstance(value, list | tuple) and parse_color(value) is None
        for color in value if several else [value]:
            code = parse_color(color)
            if code is None:
                raise DataError(
                    f"colors gives {value!r} for {key!r}. A colour is three whole numbers from "
                    '0 to 255, or "#rrggbb"'
                )
            if table.setdefault(code, str(key)) != str(key):
                raise DataError(f"colors gives {color_name(code)} to {table[code]} and to {key}")
    if not table:
        raise DataError(f"{colors} names no colours. Write one a line, as in: 128 64 128 Road")
    return table


def _color_lines(lines: list[Any], path: object) -> list[tuple[Any, Any]]:
    entries: list[tuple[Any, Any]] = []
    for number, line in enumerate(map(str, lines), start=1):
        if _is_comment(line) or not (entries or re.search(r"\d|#", line)):  # or a heading
            continue
        numbers, name = _parse_line(line)
        if len(numbers) < 3:
            raise DataError(
                f"line {number} of {path} is {line[:80]!r}. Expected a colour and a name, "
                "as in: 128 64 128 Road"
            )
        entries.append((name, " ".join(numbers[1:4] if len(numbers) > 3 else numbers)))
    return entries


def _is_comment(line: str) -> bool:
    return bool(re.fullmatch(rf"{_GAP}*(#(?![0-9a-fA-F]{{6}}\b).*)?", line))


def _parse_line(line: str) -> tuple[list[str], str]:
    """Its numbers, of which #rrggbb is three, and its name."""
    match = LINE.fullmatch(line[:300])
    assert match is not None
    text = f"{match['before'] or ''} {match['after'] or ''}"
    text = HEX_COLOR.sub(lambda color: str(list(bytes.fromhex(color[0][1:]))), text)
    return re.findall(r"[\d.]+", text), match["name"]


def read_names(names: PathLike | Mapping[Any, str] | Sequence[str]) -> dict[int, str]:
    """Names by mask value, from a mapping or a table, or from a list that starts at value 0."""
    source: Any = _load(names, "names")
    if isinstance(source, Mapping):  # perhaps another program's whole configuration
        inner = (source.get(key) for key in ("id2label", "names", "labels", "categories"))
        source = next((part for part in inner if isinstance(part, Mapping | list)), source)
    if isinstance(source, Mapping):
        rows = [(str(key), str(value)) for key, value in source.items()]
        rows = rows if _are_values([key for key, _ in rows]) else [row[::-1] for row in rows]
    elif all(isinstance(item, Mapping) for item in source):
        rows = [(str(item.get("id")), str(item.get("name"))) for item in source]
    else:
        lines = [str(line).strip() for line in source]
        lines = lines[lines[:1] == ["__ignore__"] :]  # labelme's name for -1
        table = [line for line in lines if not _is_comment(line)]
        rows = _titled_rows(table, names) or _numbered_rows(table)
        rows = rows or [(str(value), line) for value, line in enumerate(lines) if line]
    if not rows or not _are_values([value for value, _ in rows]):
        raise DataError(f'names must give mask values names, as in {{0: "sky"}}, and is {names!r}')
    return {int(value): name for value, name in rows}


def _titled_rows(lines: list[str], path: object) -> list[tuple[str, str]]:
    """The values and names of a table whose heading says which column has the values."""
    lines = [line[:1000].replace("\n", " ") for line in lines]  # which `csv` would not take
    for mark in ",;\t":
        rows = list(csv.reader(lines, delimiter=mark, skipinitialspace=True))
        if len(rows) < 2 or len(set(map(len, rows))) > 1:
            continue
        columns = {title.strip().lower(): cells for title, *cells in zip(*rows, strict=True)}
        words = [title for title in columns if not re.fullmatch(_NUMBER, columns[title][0])]
        words.sort(key=lambda title: not re.search("name|class|label", title))
        for pattern in VALUE_TITLES if words else ():
            titles = [t for t in columns if re.search(pattern, t) and t not in words]
            if len(titles) > 1:
                raise DataError(f"{path} has values in several columns, {titles}. Keep the masks'")
            if titles:
                return list(zip(columns[titles[0]], map(str.strip, columns[words[0]]), strict=True))
    return []


def _numbered_rows(lines: list[str]) -> list[tuple[str, str]]:
    """Those of lines that each have a value; or only a colour, in which case their order counts."""
    lines = lines[1:] if lines and HEADING.fullmatch(lines[0]) else lines
    rows = list(map(_parse_line, lines))
    if (counts := {len(numbers) for numbers, _ in rows}) == {3}:
        return [(str(value), name) for value, (_, name) in enumerate(rows)]
    if len(counts) == 1 and all(numbers and numbers[0].isdecimal() for numbers, _ in rows):
        return [(numbers[0], name) for numbers, name in rows]
    matches = [re.fullmatch(r"(\d+)[\s,;:=]+(.+)", line) for line in lines]  # as in "7 2 lanes"
    return [(match[1], match[2]) for match in matches if match] if all(matches) else []


def _are_values(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"[0-9]{1,7}", cell.strip()) for cell in cells)


def read_groups(groups: PathLike | Mapping[Any, Any]) -> dict[str, list[Any]]:
    """Each group's members, from a mapping or a file of lines such as "Car: Car, Truck"."""
    source = _load(groups, "groups")
    found: dict[str, list[Any]] = {}
    if isinstance(source, Mapping):
        for name, members in source.items():
            several = isinstance(members, Iterable) and not isinstance(members, str)
            found[str(name)] = list(members) if several else [members]
    else:
        for number, line in enumerate(map(str, source), start=1):
            name, colon, members = line.strip().partition(":")
            if not name or name.startswith("#"):
                continue
            if not colon:
                raise DataError(
                    f"line {number} of {groups} is {line[:80]!r}. Expected a group and its "
                    "members, as in: Car: Car, Truck"
                )
            listed = [member.strip() for member in members.split(",") if member.strip()]
            found.setdefault(name.strip(), []).extend(listed)
    if not found or not all(found.values()):
        raise DataError('groups must give each group members, as in {"Car": ["Car", "Truck"]}')
    return found


def _load(source: Any, option: str) -> Mapping[Any, Any] | list[Any]:
    """A mapping or list as it is; a JSON file's contents; another file's lines."""
    if isinstance(source, Mapping | list | tuple):
        return source if isinstance(source, Mapping) else list(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{option} is a file or a mapping, not {source!r}")
    try:
        too_long = os.path.getsize(absolute(source)) > MAX_TABLE_BYTES
    except OSError as error:
        raise DataError(f"cannot read {option} from {source}: {error.strerror}") from error
    if too_long:
        raise DataError(f"{source} is over {MAX_TABLE_BYTES:,} bytes: too long for {option}")
    text = read_text(absolute(source))
    if re.match(r"\s*<[?!]", text):
        raise DataError(f"{source} is XML. Give {option} as lines of text, CSV, JSON or YAML")
    is_yaml = os.fspath(source).lower().endswith((".yaml", ".yml"))
    if not is_yaml and not text.lstrip().startswith(("{", "[")):
        return text.splitlines()
    import yaml

    try:
        parsed = yaml.safe_load(text) if is_yaml else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise DataError(f"{source} is not valid JSON or YAML: {error}") from error
    return parsed if isinstance(parsed, Mapping | list) else []


def standard_color(number: int) -> Color:
    """Pascal VOC's colour for a number: its bits, dealt in turn to red, green and blue."""
    channels = [0, 0, 0]
    for bit in range(24):
        channels[bit % 3] |= (number >> bit & 1) << (7 - bit // 3)
    return (channels[0], channels[1], channels[2])


def palette_entries(details: Mapping[str, Any] | None) -> dict[Label, Mapping[str, Any]]:
    """The "color" and "value" that each label had in the masks, from a data set's `details()`."""
    try:
        entries = {entry["label"]: entry for entry in (details or {}).get("palette", ())}
        sound = all(
            (entry["color"] is None or len(bytes(list(entry["color"]))) == 3)
            and isinstance(entry.get("value"), int | None)
            for entry in entries.values()
        )
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise DataError("the model's record of its classes' colours is damaged")
    return entries


def class_colors(classes: Sequence[Label], details: Mapping[str, Any] | None = None) -> list[Color]:
    """An (r, g, b) for each class: the one its training masks had, or else a standard one."""
    known = {label: entry["color"] for label, entry in palette_entries(details).items()}
    if list(classes) == [0, 255]:
        known = {0: known.get(0) or (0, 0, 0), 255: known.get(255) or (255, 255, 255)}
    taken = {tuple(color) for color in known.values() if color}
    spare = (color for color in map(standard_color, range(COLOR)) if color not in taken)
    return [tuple(known.get(label) or next(spare)) for label in classes]  # type: ignore[misc]
