"""A row's times as sheets hold them: dates beside times of day, night shifts and durations."""

import re
import unicodedata
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError

from kb.fleet.budgets import TIMES
from kb.importers.base import quote
from kb.importers.columns import DURATIONS, TIME_COLUMNS
from kb.importers.mapping import SECOND
from kb.importers.tables import NO_TIME, TimeReader
from trainkeep.times import TimeError, parse_duration

_ZONE = r"(?:z|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|utc|[a-z]{2,3}t)"
_HOUR = r"\d\d?(?:(?::|h)\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?| ?[ap]\.?m\.?)"
_CLOCK = re.compile(rf"(?i)(?:{_HOUR}|noon|midnight)(?: ?{_ZONE})?")
_SHIFT = re.compile(rf"(?i)({_HOUR}) ?(?:[-–—~]|to) ?({_HOUR})")
_OWN_ZONE = re.compile(rf"(?i):\d\d(?:[.,]\d+)?(?: ?[ap]m)? ?({_ZONE})$")
_MIDNIGHT = re.compile(r"(?i)[ T](?:0?0:00(?::00(?:\.0+)?)?|12:00(?::00)? ?am)$")
_FRACTION = re.compile(r"0[.,]\d{3,}")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?=([,.'’\s]))((?:\1\d{3})+)((?!\1)[.,]\d+)?")
_ONGOING = frozenset({"ongoing", "open", "still down", "in progress", "pending", "tbd"})
# A time of day that would come later than this after the one before it is more likely a slip.
_LONGEST_NIGHT = timedelta(hours=20)
_LONGEST_OUTAGE = timedelta(days=3_650)


@dataclass(slots=True)
class RowTimes:
    times: dict[str, datetime] = field(default_factory=dict)
    # The start names its zone, so the option `zone` has no bearing on it.
    has_own_zone: bool = False
    passes_midnight: bool = False
    # The row shows that the fault is over, but not when.
    is_over: bool = False
    has_unclear_duration: bool = False


def read_times(cells: dict[str, str], reader: TimeReader) -> RowTimes:
    found, zone, previous = RowTimes(), "", None
    time: datetime | None
    _split_shift(cells)
    for column in TIME_COLUMNS:
        if column not in cells and column + SECOND not in cells:
            continue
        day, clock = _parts(cells.get(column, ""), cells.get(column + SECOND, ""), column)
        if column == "occurred_at" and (written := _OWN_ZONE.search(clock or day)):
            found.has_own_zone, zone = True, written[1]
        if clock and previous and not day:
            time = _next_time(clock, zone, previous, column, reader, found)
        else:
            time = _joined(day, clock, column, reader)
        if time is None:
            continue
        if column == "recovered_at" and previous and not clock and ":" not in day:
            # Only the day of the end is known, and it is the day of the start.
            found.is_over = timedelta() < previous - time < timedelta(days=1)
            if found.is_over:
                continue
        found.times[column] = time
        previous = time if column in TIMES else previous
    if "recovered_at" not in found.times and "occurred_at" in found.times:
        _add_duration(cells, found)
    return found


def _split_shift(cells: dict[str, str]) -> None:
    """`22:00-02:00` in one cell is a start and an end."""
    if "occurred_at" + SECOND in cells and "recovered_at" not in cells:
        for key in ("occurred_at", "occurred_at" + SECOND):
            if shift := _SHIFT.fullmatch(cells.get(key, "")):
                cells[key], cells["recovered_at"] = shift.groups()


def _parts(first: str, second: str, column: str) -> tuple[str, str]:
    """Of the one or two cells of a time: the one with the date, and the bare time of day."""
    if not second and len(first) > 18:
        return first, ""
    cells = [cell for cell in (first, second) if cell.casefold() not in NO_TIME]
    if column != "occurred_at":
        cells = [cell for cell in cells if cell.casefold() not in _ONGOING]
    clocks = [cell for cell in cells if _CLOCK.fullmatch(cell) or _FRACTION.fullmatch(cell)]
    dated = [cell for cell in cells if cell not in clocks]
    if len(dated) == 2 and ":" not in "".join(dated) and not all(map(_may_be_day, dated)):
        odd = next(cell for cell in dated if not _may_be_day(cell))
        raise ValidationError({column: f"{quote(odd)} is not a time of day such as 14:05."})
    day = max(dated, key=lambda cell: ":" in _MIDNIGHT.sub("", cell), default="")
    if not clocks or ":" in _MIDNIGHT.sub("", day):
        return day, ""
    if _FRACTION.fullmatch(clock := clocks[0]):
        minutes, seconds = divmod(round(float(clock.replace(",", ".")) * 86_400), 60)
        clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return _MIDNIGHT.sub("", day), re.sub(r"(?i)(?<=\d)h(?=\d)", ":", clock)


def _may_be_day(cell: str) -> bool:
    return sum(map(str.isdecimal, cell)) >= 4 and (
        len(cell) > 5 or re.match(r"\d{5}", cell) is not None
    )


def _joined(day: str, clock: str, column: str, reader: TimeReader) -> datetime | None:
    if not (day and clock and (start := reader.read(day, column))):
        return reader.read(day or clock, column)
    date = start.astimezone(reader.zone).date()
    if re.match(r"24:00(?!:[0-9]?[1-9])", clock):
        date, clock = date + timedelta(days=1), f"00{clock[2:]}"
    return reader.read(f"{date} {clock}", column)


def _next_time(
    clock: str, zone: str, previous: datetime, column: str, reader: TimeReader, found: RowTimes
) -> datetime:
    """The first time that the clock shows this, from the row's previous time on."""
    text = clock if _OWN_ZONE.search(clock) or not zone else f"{clock} {zone}"
    date = previous.astimezone(reader.zone).date()
    # In a zone of the row's own, it may still be the day before.
    days = [date + timedelta(days=n) for n in range(-bool(_OWN_ZONE.search(text)), 3)]
    times = (_joined(str(day), text, column, reader) for day in days)
    time = next(one for one in times if one and one >= previous)
    if time.astimezone(reader.zone).date() > date:
        if time - previous > _LONGEST_NIGHT:
            raise ValidationError(
                {column: f"{quote(clock)} is before the start. If a day later, add the date."}
            )
        found.passes_midnight = True
    return time


def _add_duration(cells: dict[str, str], found: RowTimes) -> None:
    for column in cells.keys() & DURATIONS.keys():
        text = unicodedata.normalize("NFKC", cells[column]).casefold()
        if text in NO_TIME or text in _ONGOING:
            return
        seconds = _seconds(text, DURATIONS[column])
        if seconds is None or seconds > _LONGEST_OUTAGE.total_seconds():
            found.is_over = found.has_unclear_duration = True
        else:
            start = found.times["occurred_at"]
            found.times["recovered_at"] = start + timedelta(seconds=round(seconds))


def _seconds(text: str, unit: int | None) -> float | None:
    """None for what could mean two things, such as a bare number or `1,200`."""
    text = text.lstrip("~≈ ")
    if grouped := _GROUPED.fullmatch(text):
        mark, groups, decimals = grouped.groups()
        if mark in ".," and len(groups) == 4 and not decimals:
            # Only hours and days are often written with three decimals.
            if mark == "," or unit in (1, 60):
                return None
        else:
            text = text.replace(mark, "")
    elif re.search(r"[1-9],\d{3}(?!\d)", text):
        return None
    text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    if not re.fullmatch(r"[\d.]+(?:e[+-]?\d+)?", text):
        if text.count(":") == 1:
            text = f"0:{text}" if unit in (1, 60) else f"{text}:00"
        text = re.sub(r"^p(\d+d)?t?", r"\1", re.sub(r"(?<=\dh) ?(\d\d)$", r"\1m", text))
        text = re.sub(r"^(\d+) days?,? (?=\d+:)", r"\1-", text)
        text, unit = text.replace("小时", "h").replace("分钟", "m").replace("天", "d"), 1
    try:
        return parse_duration(text) * unit if unit else None
    except TimeError:
        return None
