"""Times and durations as people type them.

dateutil reads the date. It guesses where a text could mean two things, so this module finds those
cases and refuses them.
"""

import functools
import math
import re
import unicodedata
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dateutil import parser

from trainkeep.errors import TrainkeepError

_MAX_TEXT = 100
_YEARS = range(1970, 2200)
# A typed clock time may be a little ahead of our own clock and still mean today.
_CLOCK_SKEW = timedelta(minutes=5)

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w wk wks week weeks",
        365.25 * 86400: "y yr yrs year years",
    }.items()
    for name in names.split()
}
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONE_HOURS = {
    **{"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "kst": 9},
    **{"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "sgt": 8, "hkt": 8},
}
_WORDS = parser.parserinfo()

_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+|an?\b)\s*([a-z]+)\.?(?:\s*(?:,|and\b))?\s*")
_SLURM_DURATION = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_OFFSET = re.compile(r"(?:utc|gmt)?\s*([+-])(\d{1,2})(?::?([0-5]\d))?", re.I)
_COMPACT = re.compile(r"^(\d{8})[Tt _-]?(\d\d):?(\d\d):?(\d\d)?(?!\d)")
# Not left to dateutil: it reads UTC+8 as eight hours behind UTC, and without the clock a date
# repeats from row to row, so a large import can cache it.
_CLOCK_AND_ZONE = re.compile(
    r"(?:(?<=\d)(?P<iso>t)|(?<!\d))"
    r"(?P<clock>(?P<h>\d{1,2})"
    r"(?::(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d+))?)?|(?=\s*[ap]\.?m\b))"
    r"(?:\s*(?P<half>[ap])\.?m\b\.?)?)"
    r"(?:\s*(?P<offset>(?:utc|gmt)?\s*[+-]\d{1,2}(?::?\d\d)?)(?!\d)(?:\s*\(?[a-z]{3,4}\b\)?$)?"
    r"|\s*(?P<name>[a-z]+(?:/[a-z_-]+)+|z\b|utc\b|(?!oct|sat|sept|last)[a-z]{2,3}t\b))?",
    re.I,
)
_END_OF_RANGE = re.compile(r"\s*(?:[-–—~]|to)\s*\d{1,2}(?::\d\d|\s*[ap]m|\s*$)", re.I)
_YEAR_FIRST = re.compile(r"(?<!\d)\d{4}(?:\D+\d\d?\D+\d\d?|\d{4})(?!\d)")
# dateutil fills in what a text leaves out from a default, so two defaults show what was written.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 15, 1, 1, 1))
_YEAR_LAST = re.compile(r"(?<![\d./:-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)(?!\d)")


class TimeError(TrainkeepError, ValueError):
    """A time, duration or zone that cannot be read, or could be read in two ways."""


def parse_duration(text: str) -> float:
    """Return the seconds in `42d`, `1h30m`, `10 min`, `2-03:00:00`, or a bare number of them."""
    rest = text.strip().lower()
    problem = TimeError(f"{text[:_MAX_TEXT]!r} is not a duration such as 30s, 10m, 1.5h or 42d")
    if not rest or len(rest) > _MAX_TEXT:
        raise problem
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", rest):
        return float(rest)
    if match := _SLURM_DURATION.fullmatch(rest):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    parts = []
    while rest:
        match = _AMOUNT.match(rest)
        if not match or match[2] not in _UNITS:
            raise problem
        parts.append((1.0 if match[1] in ("a", "an") else float(match[1])) * _UNITS[match[2]])
        rest = rest[match.end() :]
    return math.fsum(parts)


def parse_zone(zone: str | tzinfo | None) -> tzinfo:
    """Return the zone for `Europe/Paris`, `UTC` or `+08:00`; UTC for nothing."""
    if isinstance(zone, tzinfo):
        return zone
    name = (zone or "").strip()
    if name.lower() in ("", "z", "utc", "gmt"):
        return timezone.utc
    if (match := _OFFSET.fullmatch(name)) and int(match[2]) <= 14:
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    for spelling in (name, name.title()):
        try:
            return ZoneInfo(spelling)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            continue
    raise TimeError(f"{name[:_MAX_TEXT]!r} is not a time zone such as UTC, +08:00 or Europe/Paris")


def is_day_first(text: str) -> bool | None:
    """Say whether a date such as 30/03/2024 must have its day first; None if it does not show."""
    match = _YEAR_LAST.search(text[:_MAX_TEXT])
    if not match or (int(match[1]) > 12) == (int(match[3]) > 12):
        return None
    return int(match[1]) > 12


def parse_time(
    text: str,
    zone: str | tzinfo | None = None,
    now: datetime | None = None,
    *,
    day_first: bool | None = None,
    relative: bool = True,
    fold: int | None = None,
) -> datetime:
    """Return the instant that `text` names, in UTC.

    `zone` applies where the text has none. What is left out means the latest such time: `03:12`
    is today's or yesterday's. `relative=False` refuses all that depends on `now`. `day_first`
    settles 01/02/2024, and `fold` (0 or 1) the hour that happens twice when clocks go back.
    """
    local = parse_zone(zone)
    present = (now or datetime.now(timezone.utc)) if relative else None
    if present and present.tzinfo is None:
        present = present.replace(tzinfo=local)
    try:
        if len(text) > _MAX_TEXT:
            raise TimeError("is too long for a time")
        cleaned = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())
        instant = _read(cleaned, local, present, day_first, fold).astimezone(timezone.utc)
        if instant.year not in _YEARS:
            raise TimeError(f"is not between the years {_YEARS[0]} and {_YEARS[-1]}")
    except TimeError as error:
        raise TimeError(f"{text[:_MAX_TEXT]!r} {error}") from None
    except (ValueError, OverflowError) as error:
        raise TimeError(f"{text!r} is not a real time: {error}") from None
    return instant


def parse_until(text: str, zone: str | tzinfo | None = None) -> datetime:
    """Return the end of a span. A day with no time, such as `today`, is included whole."""
    instant = parse_time(text, zone)
    try:
        # Only a day alone can be followed by a time.
        parse_time(f"{text} 12:00", zone)
    except TimeError:
        return instant
    local = parse_zone(zone)
    next_day = instant.astimezone(local).date() + timedelta(days=1)
    return datetime.combine(next_day, time(), local).astimezone(timezone.utc)


def _read(
    text: str, zone: tzinfo, now: datetime | None, day_first: bool | None, fold: int | None
) -> datetime:
    if re.fullmatch(r"\d{9,10}(\.\d+)?|1\d{12}", text):
        seconds = float(text)
        return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, timezone.utc)
    if text.lower() in ("now", "just now"):
        return _need(now)
    if match := re.fullmatch(r"(.+?) ?ago|(?:now ?)?- ?(\d.*[a-z])", text, re.I):
        try:
            elapsed = timedelta(seconds=parse_duration(match[1] or match[2]))
        except TimeError:
            raise _unreadable() from None
        if not re.search("[a-z]", match[1] or match[2], re.I):
            raise TimeError("has no unit: write 10 min ago, or 10 h ago")
        return _need(now).astimezone(timezone.utc) - elapsed

    text = _COMPACT.sub(lambda m: f"{m[1]}T{m[2]}:{m[3]}:{m[4] or '00'}", text)
    text = re.sub(r"(?i)\bnoon\b", "12:00", re.sub(r"(?i)\bmidnight\b", "00:00", text))
    clock = None
    if match := _CLOCK_AND_ZONE.search(text):
        # After a `T` or after seconds, -11:00 is how programs write an offset.
        if not (match["iso"] or match["s"]) and _END_OF_RANGE.match(text, match.end("clock")):
            raise TimeError(
                "looks like a range: give one time. If you meant a time zone, write UTC before it"
            )
        clock = _clock(match)
        if written := match["offset"] or match["name"]:
            zone, fold = _written_zone(written, zone, fold)
        text = f"{text[: match.start()]} {text[match.end() :]}"
    day = _day(text.lower(), clock, now and now.astimezone(zone), day_first)
    return _localize(datetime.combine(day, clock or time()), zone, fold)


def _clock(match: re.Match[str]) -> time:
    hour = int(match["h"])
    if half := match["half"]:
        if hour > 12 and half in "aA":
            raise ValueError(f"there is no {hour} am")
        hour = hour % 12 + (12 if half in "pP" else 0)
    microseconds = int((match["f"] or "")[:6].ljust(6, "0"))
    return time(hour, int(match["m"] or 0), int(match["s"] or 0), microseconds)


def _written_zone(name: str, default: tzinfo, fold: int | None) -> tuple[tzinfo, int | None]:
    if name.lower() in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[name.lower()])), None
    for month in (1, 7):
        sample = datetime(2025, month, 15, tzinfo=default)
        if sample.tzname() == name.upper():
            return timezone(sample.utcoffset() or timedelta()), None
    try:
        return parse_zone(name), fold
    except TimeError:
        raise TimeError(
            f"has the unknown or ambiguous zone {name}: write an offset such as +08:00"
        ) from None


def _day(text: str, clock: time | None, now: datetime | None, day_first: bool | None) -> date:
    """The date that `text` names. What it leaves out is the latest such date up to `now`."""
    text = _without_filler(text)
    if text in ("today", "yesterday"):
        return _need(now).date() - timedelta(days=text == "yesterday")
    if re.search(r"\d", text):
        day, has_year = _calendar_date(text, clock is not None, day_first)
        if has_year:
            return day
        today = (_need(now) + _CLOCK_SKEW).date()
        return day.replace(year=today.year - ((day.month, day.day) > (today.month, today.day)))

    weekday = _WORDS.weekday(text)
    if weekday is None and (text or clock is None):
        raise _unreadable()
    latest = _need(now) + _CLOCK_SKEW
    day = latest.date() - timedelta(days=(clock or time()) > latest.time())
    return day if weekday is None else day - timedelta(days=(day.weekday() - weekday) % 7)


@functools.lru_cache(maxsize=4096)
def _without_filler(text: str) -> str:
    text = re.sub(r"\b(?:at|on|of|the|last)\b|[()@,日]", " ", re.sub("[年月]", "-", text))
    text = re.sub(r"\b(tue|wed|thu)(?:s|rs?)\b", r"\1", text)
    return " ".join(text.split()).strip(" .-")


@functools.lru_cache(maxsize=4096)
def _calendar_date(text: str, has_clock: bool, day_first: bool | None) -> tuple[date, bool]:
    """Return the date, and whether its year was written."""
    if re.search(r"[^a-z\d ./-]", text):
        raise _unreadable()
    if not any(map(_WORDS.month, re.findall("[a-z]+", text))):
        text = _year_first(text, day_first)
    try:
        one, other = (parser.parse(text, default=each, ignoretz=True) for each in _DEFAULTS)
    except parser.ParserError as error:
        raise error.__cause__ or _unreadable() from None
    times = [each.time() for each in _DEFAULTS]
    if (one.month, one.day) != (other.month, other.day) or [one.time(), other.time()] != times:
        raise _unreadable()
    has_year = one.year == other.year
    if has_year and not has_clock and not re.search(r"\d{4}|[-/.]\d\d$", text):
        raise TimeError("could end in a year or in an hour: write it as YYYY-MM-DD HH:MM")
    return one.date(), has_year


def _year_first(text: str, day_first: bool | None) -> str:
    """Rewrite a date of three numbers as year-month-day, so that dateutil need not guess."""
    if _YEAR_FIRST.search(text):
        return text
    if not (match := _YEAR_LAST.search(text)):
        raise _unreadable()
    first, second = int(match[1]), int(match[3])
    if day_first is None:
        day_first = is_day_first(match[0])
    if day_first is None and (match[2] == "." or first == second or first > 12):
        day_first = True  # Dots are written day first wherever they are used.
    if day_first is None:
        raise TimeError("could have the day or the month first: write it as YYYY-MM-DD")
    day, month = (first, second) if day_first else (second, first)
    return text.replace(match[0], date(_WORDS.convertyear(int(match[4])), month, day).isoformat())


def _localize(naive: datetime, zone: tzinfo, fold: int | None) -> datetime:
    first, second = (naive.replace(tzinfo=zone, fold=which) for which in (0, 1))
    before, after = first.utcoffset() or timedelta(), second.utcoffset() or timedelta()
    if before < after:
        raise TimeError(f"does not exist in {zone}: the clocks went forward then")
    if before > after and fold is None:
        raise TimeError(
            f"happened twice in {zone}, as the clocks went back: add {first:%z} or {second:%z}"
        )
    return second if fold else first


def _need(now: datetime | None) -> datetime:
    if now is None:
        raise TimeError("lacks a full date: write it as YYYY-MM-DD HH:MM")
    return now


def _unreadable() -> TimeError:
    return TimeError("is not a time such as 2025-03-30 14:05, yesterday 23:10 or 10 min ago")
