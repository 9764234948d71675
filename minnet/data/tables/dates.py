"""Dates as days since 1970, and times and durations as hours. None is for any other text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np

from minnet.data.dataset import Array

_MONTH_NAMES = (  # in English, German, French, Spanish, Italian, Portuguese and Dutch
    "january januar janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MONTHS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, 5, None)
}
_WORD = r"[^\W\d_]{3,10}"
_YEAR = r"(?P<y>(?:1[6-9]|2[01])\d\d)"
_ISO = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d)|(19|20)\d{6}(T|$)")
_PLAIN = re.compile(r"([12]\d{3}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?)?", re.ASCII)
SERIAL = re.compile(r"[345]\d{4}([.,]\d+)?")  # a sheet's count of days, from 1982 to 2064
_SERIAL_OF_1970 = 25_569
_ZONES = {"": 0, "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2}  # hours east of Greenwich
_ZONES |= {"edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
_MOMENT = re.compile(  # a day with a time, which C's ctime puts before the year
    r"(?P<day>.{5,40}?),?[ t:_] ?(?:at )?"
    r"(?P<time>\d\d?(?:[:.h]\d\d)*(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?)"
    rf" ?(?P<zone>{'|'.join(_ZONES)}) ?(?:(?P<hours>[-+]\d\d?):?(?P<minutes>\d\d)?)?(?: \(.*\))?"
    r"(?P<year> \d{4})?"
)
_PART = rf"(\d{{1,4}}(?!\d)|{_WORD})(?:st|nd|rd|th)?(?:[-./年月년월]? *| of | de )"
_DAY = re.compile(rf"{_PART}{_PART}(?:, )?(\d{{1,4}})[.日일]?")
_PERIODS = [  # months and quarters, which stand for their first day
    re.compile(pattern)
    for pattern in (
        rf"{_YEAR}(?:(?:[-/m]|\.?(?=\d\d))(?P<m>\d\d?)|[- ]?q(?P<q>[1-4]))",
        rf"{_YEAR}[- 年](?P<m>{_WORD}|\d\d?(?=月))月?",
        rf"(?P<m>\d\d?)[-/.]{_YEAR}",
        r"(?=.?q)q?(?P<q>[1-4])(?:q[-/ ']?|[-/ ']|(?=\d{4}))(?P<y>(?:19|20)?\d\d)",
        rf"(?P<m>{_WORD})\.?(?:[-/ ]|, ){_YEAR}",
        rf"(?P<m>{_WORD})-(?P<y>\d\d)",  # as Excel shows a month
    )
]
_CLOCK = re.compile(
    # A sheet counts hours from the last day of 1899, and shows that date if it has no format.
    r"(?P<sign>-?)(?:(?P<days>\d+)(?: days?,? \+?|\.(?=\d\d:\d\d:))"
    r"|1899-12-3[01] |1900-01-(?P<day>\d\d) ?)?"
    r"(?:(?P<h>\d{1,5})(?::(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))"
    r" ?(?:(?P<half>[ap])\.?m\.?)?)?"
)
_LAP = re.compile(r"(\d{1,3}):([0-5]\d(?:[.,]\d+)?)")
_SPAN = re.compile(  # 1h 30m, and ISO 8601's PT1H30M
    r"(-?)p?(?:(\d+) ?d(?:ays?)? ?)?t?(?:(\d+) ?h(?:ou)?r?s? ?)?(?:(\d+) ?m(?:in(?:ute)?s?)? ?)?"
    r"(?:(\d+(?:\.\d+)?) ?s(?:ec(?:ond)?s?)?)?"
)


class Duration(str):
    """The spelling of a length of time that a spreadsheet or DataFrame held as one."""

    seconds: float

    @staticmethod
    def of(span: timedelta) -> "Duration":
        duration = Duration(span)
        duration.seconds = span.total_seconds()
        return duration


def parse_time(text: str, order: str = "", lone: bool = False) -> float | None:
    """18:30, 6:30 pm, 18.30.00, 125:30:00, 1 day, 2:00:00 or 1h 30m.

    `order` "ms" reads 3:45.2 as minutes and seconds. `lone` reads 45m, which might be metres.
    """
    if isinstance(text, Duration):
        return text.seconds / 3600
    text = re.sub(r"^(\d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3", text.lower().replace("\u202f", " "))
    text = re.sub(r"^(\d\d?)h(\d\d)$", r"\1:\2", text)
    if order == "ms" and (lap := _LAP.fullmatch(text)):
        return (int(lap[1]) * 60 + float(lap[2].replace(",", "."))) / 3600
    if (clock := _CLOCK.fullmatch(text)) and (clock["h"] or clock["day"]):
        hours: float = int(clock["h"] or 0)
        if clock["half"]:
            hours = hours % 12 + (12 if clock["half"] == "p" else 0)
        hours += int(clock["m"] or 0) / 60
        hours += float((clock["s"] or "0").replace(",", ".")) / 3600
        days, sign = int(clock["days"] or clock["day"] or 0), -1 if clock["sign"] else 1
        return sign * 24 * days + hours if days else sign * hours  # "-1 day, 23:00" is -1 hour
    span = _SPAN.fullmatch(text)
    if span and sum(map(bool, span.groups()[1:])) > (0 if lone or "pt" in text else 1):
        whole_days, hours, minutes, seconds = (float(part or 0) for part in span.groups()[1:])
        return (-1 if span[1] else 1) * (24 * whole_days + hours + minutes / 60 + seconds / 3600)
    return None


def parse_date(text: str, order: str, since: str = "") -> float | None:
    """In UTC if no zone is given.

    `order` settles 01/02/2024. Years of two digits begin at `since`, or as in POSIX at 1969.
    """
    if SERIAL.fullmatch(text):
        return float(text.replace(",", ".")) - _SERIAL_OF_1970
    if _ISO.match(text):
        with suppress(ValueError, OverflowError):
            iso = datetime.fromisoformat(text)
            return (iso if iso.tzinfo else iso.replace(tzinfo=UTC)).timestamp() / 86_400
    text, hours = _WEEKDAY.sub("", text.lower().replace("\u202f", " ")), 0.0
    if (moment := _MOMENT.fullmatch(text)) and (time := parse_time(moment["time"])) is not None:
        text, hours = moment["day"] + (moment["year"] or ""), time - _ZONES[moment["zone"]]
        if east := moment["hours"]:
            hours -= int(east) + int(east[0] + (moment["minutes"] or "0")) / 60
    with suppress(ValueError, OverflowError):
        year, month, day = _parts(text, order)
        first = int(since or 1969)
        full = int(year) if len(year) == 4 else first + (int(year) - first) % 100
        midnight = datetime(full, _MONTHS.get(month) or int(month), int(day), tzinfo=UTC)
        return (midnight.timestamp() + round(hours * 3600, 6)) / 86_400
    return None


def _parts(text: str, order: str) -> tuple[str, str, str]:
    """The year, month and day as written."""
    if day := _DAY.fullmatch(text):
        if day[1].isalpha():
            order = "mdy"
        elif len(day[1]) == 4:
            order = "ymd"
        elif day[2].isalpha() and (order != "ymd" or len(day[3]) == 4):
            order = "dmy"
        parts = dict(zip(order, day.groups(), strict=True))
        if len(parts["y"]) in (2, 4) and len(parts["d"]) <= 2:
            return parts["y"], parts["m"], parts["d"]
    for period in filter(None, (pattern.fullmatch(text) for pattern in _PERIODS)):
        return period["y"], period.groupdict().get("m") or str(3 * int(period["q"]) - 2), "1"
    raise ValueError(text)


def plain_dates(cells: Sequence[str]) -> Array | None:
    """The quick way, for cells that are all ISO dates with no zone."""
    if all(map(_PLAIN.fullmatch, cells)):
        with suppress(ValueError):
            since_1970 = np.array(cells, "M8[us]") - np.datetime64(0, "us")
            return np.asarray(since_1970 / np.timedelta64(1, "s") / 86_400)
    return None


def is_date(text: str) -> bool:
    """In some order. A bare number is one only among dates."""
    if len(text) > 80 or re.fullmatch(r"\D*|\d+([.,]\d+)?", text):
        return False
    return any(parse_date(text, order) is not None for order in ("dmy", "mdy", "ymd"))


def is_time(text: str) -> bool:
    return parse_time(text, "ms") is not None
