"""What the text of one cell means. Each parser returns None for text that is not its kind."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from minnet.data.dataset import Array
from minnet.data.tables.dates import Duration, is_date, is_time

# Among words, "none" and "-" may be categories; among numbers they can only be gaps.
MISSING_WORDS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NaT", "NULL", "null", "<NA>", "\\N"]
) | {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
MISSING_NUMBERS = {word.lower() for word in MISSING_WORDS} | {
    *("-", "--", "---", "–", "—", ".", "..", "none", "nil", "missing", "n.a.", "-nan", "#nv"),
    "0000-00-00",
}
FLAGS = {"true": 1.0, "false": 0.0}

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\u200b\u200e\u200f\ufeff]")
_CURRENCY = r"(?:[$€£¥₹₩₽₺₪₱]|(?:US|[ACR])\$|USD|EUR|GBP|CHF|JPY|INR|Rs\.?)"
UNIT = re.compile(  # the usual ones: they tell 5g from a code such as 5G, and units from names
    rf"{_CURRENCY}|[%‰]|°[CF]?|(?:[kmcnµμu]?(?:m|g|s|l|L|mol)|[kMGTm]?(?:Hz|Pa|Wh)|[kMm][WVAJN]"
    r"|[kKMGT]i?B|lbs?|oz|ft|in|mi|h|hrs?|min|sec|mph|kph|rpm|ppm|ppb|m?bar|psi|deg[CF]?|dB|kcal"
    r"|(?:second|minute|hour|day|week|month|year)s?)[23²³]?(?:/\w{1,3})?"
)
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>{_CURRENCY}?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'’ ]*[0-9])?(?:[.,]-?)?)(?P<exponent>[eEdD][-+]?[0-9]+)?"
    rf"(?P<minus>-?) ?(?P<after>(?:{_CURRENCY}|[%‰]|°?[^\W\d_]{{1,12}}[23]?|°)?"
    r"(?:/[^\W\d_]{1,5}[23]?)?)"
)
_DIGITS = {  # thousands in threes, or in India's twos
    mark: re.compile(
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{other}'’ ][0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}][0-9]*)?"
    )
    for mark, other in (".,", ",.")
}
_BRACKETED = re.compile(rf"({_CURRENCY}?) *\((.+)\) ?({_CURRENCY}?|%)")  # a loss, in accounts
_MAGNITUDE = re.compile(r"(?<=[0-9]) ?([kKmMbBGT]|[mb]n|Mio|Mrd|thousand|[mb]illion)\b\.?(?!/)")
_POWERS = {"k": 3, "m": 6, "mn": 6, "mio": 6, "b": 9, "bn": 9, "g": 9, "mrd": 9, "t": 12}
_POWERS |= {"thousand": 3, "million": 6, "billion": 9}


class Exact(str):
    """The spelling of a number that a spreadsheet or DataFrame held as a number."""


class Quantity(NamedTuple):
    value: float
    unit: str = ""


def clean(cell: str) -> str:
    """Without the differences that nobody sees: padding, control codes, composed accents."""
    if type(cell) is not str and isinstance(cell, Exact | Duration):
        return cell
    if cell.isascii() and cell.isprintable():
        return cell.strip()
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).strip()


def loosely(text: str) -> str:
    """What is left when case, width, blanks and a final period do not count."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", text)).casefold().rstrip(".")


def is_missing(text: str) -> bool:
    """Whether clean text marks a gap in a column of numbers or dates."""
    return text.lower() in MISSING_NUMBERS or (text[0] == "#" and text[-1] == "!")  # as #WERT!


def is_value(text: str) -> bool:
    """Whether clean text is a number, date or time in any spelling. 2020 Sales is a name."""
    if number := any_number(text):
        return bool(re.fullmatch(r"[^/]{0,4}", number.unit) or UNIT.fullmatch(number.unit))
    return text.lower() in FLAGS or is_time(text) or is_date(text)


def plain_numbers(cells: Sequence[str], decimal: str) -> Array | None:
    """The quick way, for cells that are all bare numbers."""
    joined = "\0".join(cells)
    if "_" in joined or (decimal == "," and "." in joined):  # float("1_2") is 12
        return None
    texts = joined.replace(",", ".").split("\0") if decimal == "," and cells else cells
    try:
        return np.fromiter(map(float, texts), np.float64) if len(texts) == len(cells) else None
    except ValueError:
        return None


def any_number(text: str, magnitudes: bool = False) -> Quantity | None:
    """With whichever decimal mark fits."""
    return parse_number(text, ".", magnitudes) or parse_number(text, ",", magnitudes)


def parse_number(text: str, decimal: str, magnitudes: bool = False) -> Quantity | None:
    """Reads 1,234.5, 1e-3, (12), 12-, −3, $5, 45% and 3 kg; with `magnitudes`, 20.5K and $1bn."""
    if isinstance(text, Exact):
        return Quantity(float(text.removesuffix("%")), "%" * text.endswith("%"))
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return Quantity(float(text))
    if len(text) > 400:
        return None
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("–", "-")
    text, power = text.removeprefix("'"), ""  # which marks a sheet's cell as text
    if "^" in text:
        text = re.sub(r" ?[x×*] ?10\^", "e", text)
    if magnitudes and (magnitude := _MAGNITUDE.search(text)):
        text, power = _MAGNITUDE.sub("", text, 1), f"e{_POWERS[magnitude[1].lower()]}"
    bracketed = _BRACKETED.fullmatch(text)
    match = _QUANTITY.fullmatch("".join(bracketed.groups()) if bracketed else text)
    if not match or not _DIGITS[decimal].fullmatch(match["digits"].rstrip("-")):  # 950,- is 950
        return None
    signs = match["sign"] + match["inner_sign"] + match["minus"] + "-" * bool(bracketed)
    digits = re.sub(f"[^0-9{decimal}]", "", match["digits"]).replace(",", ".")
    if len(signs) > 1 or digits.count(".") > 1 or (power and match["exponent"]):
        return None
    value = float(digits + (match["exponent"] or power).lower().replace("d", "e"))
    return Quantity(-value if signs == "-" else value, match["before"] + match["after"])


def same_unit(one: str, other: str) -> bool:
    """Days are day, and Kg is kg; but mW is not MW, nor Gb GB."""
    if len(one + other) > 4:
        one, other = one.rstrip("s"), other.rstrip("s")
    return one == other or (one.lower() == other.lower() and not re.search("(?i)^m|b$", one))


def spell(value: object) -> str:
    """A cell of a spreadsheet or DataFrame as a text file would hold it."""
    if value is None:
        return ""
    if isinstance(value, timedelta):
        return Duration.of(value)
    if isinstance(value, float):
        return "" if value != value else Exact(repr(float(value)).removesuffix(".0"))
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
