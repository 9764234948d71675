"""Dates as days since 1970, and times and durations as hours. None is for any other text."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_MONTH_NAMES = (  # in English, German, French and Spanish
    "january januar janvier enero",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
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
_SERIAL = re.compile(r"[345]\d{4}([.,]\d+)?")  # a sheet's count of days, from 1982 to 2064
_SERIAL_OF_1970 = 25_569
_DAY = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(\d{{1,4}}|{_WORD})(?:st|nd|rd|th)?(?:[-./年]|\.? |(?<=\d)(?=[a-z]{{3}}\d))"
    rf"(\d{{1,2}}|{_WORD})(?:st|nd|rd|th)?(?:[-./月]|[.,]? |(?<=[a-z]))(\d{{1,4}})日?"
    r"(?:,?[ t:_] ?(?:at )?(?P<time>.+?)"
    r" ?(?:z|utc|gmt)?(?: ?(?P<zone>[-+]\d\d):?(?P<minutes>\d\d)?)?)?"
)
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


def parse_date(text: str, order: str) -> float | None:
    """In UTC if no zone is given. `order` settles 01/02/2024."""
    if _SERIAL.fullmatch(text):
        return float(text.replace(",", ".")) - _SERIAL_OF_1970
    if _ISO.match(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() / 86_400
    with suppress(ValueError, OverflowError):
        text = re.sub(r" +(\d\d?) (\d\d:[\d:]+) (\d{4})$", r" \1 \3 \2", text.lower())  # C's ctime
        if day := _DAY.fullmatch(text):
            return _read_day(day, order)
        for period in filter(None, (pattern.fullmatch(text) for pattern in _PERIODS)):
            month = period.groupdict().get("m") or str(3 * int(period["q"]) - 2)
            return _midnight(period["y"], month, "1") / 86_400
    return None


def is_date(text: str) -> bool:
    """In some order. A bare number is one only among dates."""
    bare = re.fullmatch(r"\d+([.,]\d+)?", text)
    return not bare and any(parse_date(text, order) is not None for order in ("dmy", "mdy", "ymd"))


def is_time(text: str) -> bool:
    return parse_time(text, "ms") is not None


def _read_day(day: re.Match[str], order: str) -> float | None:
    if day[1].isalpha():
        order = "mdy"
    elif len(day[1]) == 4:
        order = "ymd"
    elif day[2].isalpha() and (order != "ymd" or len(day[3]) == 4):
        order = "dmy"
    parts = dict(zip(order, day.groups(), strict=False))
    hours = parse_time(day["time"]) if day["time"] else 0.0
    if len(parts["y"]) not in (2, 4) or hours is None:
        return None
    if zone := day["zone"]:
        hours -= int(zone) + int(zone[0] + (day["minutes"] or "0")) / 60
    return (_midnight(parts["y"], parts["m"], parts["d"]) + round(hours * 3600, 6)) / 86_400


def _midnight(year: str, month: str, day: str) -> float:
    """In seconds since 1970. A year of two digits is from 1969 to 2068, as in POSIX."""
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    number = _MONTHS.get(month) or int(month)
    return datetime(century + int(year), number, int(day), tzinfo=UTC).timestamp()
