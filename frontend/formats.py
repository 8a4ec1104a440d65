"""Formats numbers, durations and times so that they can be read at a glance."""

import math
from datetime import datetime, timedelta
from typing import Any, TypeGuard

from django.utils import timezone

NOTHING = "–"


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: Any) -> str:
    if not _is_number(value):
        return str(value) if isinstance(value, float | str) and value != "" else NOTHING
    if 0 < abs(value) < 0.001:
        return "<0.001" if value > 0 else ">-0.001"
    if value == int(value) or abs(round(value, 1)) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def metric(value: Any) -> str:
    """Losses differ in their fourth digit, so a metric keeps six."""
    return f"{value:.6g}" if _is_number(value) else NOTHING


def percent(value: Any, decimals: int = 1) -> str:
    return f"{value:.{decimals}%}" if _is_number(value) else NOTHING


def duration(seconds: Any) -> str:
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if not _is_number(seconds):
        return NOTHING
    size = abs(seconds)
    if 0 < size < 1:
        return f"{seconds * 1000:.3g} ms" if size < 0.9995 else f"{seconds:.0f} s"
    for limit, unit, name in ((100, 1, "s"), (6000, 60, "min"), (172_800, 3600, "h")):
        if size < limit:
            return f"{round(seconds / unit, 1):g} {name}"
    count = seconds / 86_400
    return f"{count:,.0f} d" if abs(count) >= 1000 else f"{round(count, 1):g} d"


def hours(count: Any) -> str:
    return duration(count * 3600) if _is_number(count) else NOTHING


def days(count: Any) -> str:
    return hours(count * 24) if _is_number(count) else NOTHING


def size(count: Any) -> str:
    if not _is_number(count):
        return NOTHING
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.1f} {unit}"
    return f"{count:.0f} B"


def local_time(moment: datetime) -> str:
    return f"{timezone.localtime(moment):%Y-%m-%d %H:%M:%S}"


def age(moment: datetime) -> str:
    seconds = (timezone.now() - moment).total_seconds()
    if abs(seconds) < 10:
        return "just now"
    units = ((172_800, 86_400, "d"), (5400, 3600, "h"), (90, 60, "min"), (0, 1, "s"))
    unit, name = next((unit, name) for least, unit, name in units if abs(seconds) >= least)
    amount = f"{abs(seconds) / unit:,.0f} {name}"
    return f"{amount} ago" if seconds > 0 else f"in {amount}"


def words(name: Any) -> str:
    """`time_limit` as `Time limit`."""
    text = str(name).replace("_", " ")
    return text[:1].upper() + text[1:]
