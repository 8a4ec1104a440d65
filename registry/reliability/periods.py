"""A month, a quarter or any range. Months and quarters are in UTC, so that all see one report."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta

from dateutil.relativedelta import relativedelta
from django.core.exceptions import ValidationError

_EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR = r"(19[7-9]\d|2[01]\d\d)"
_MONTH = re.compile(rf"{_YEAR}-(0?[1-9]|1[0-2])", re.ASCII)
_QUARTER = re.compile(rf"{_YEAR}[- ]?Q([1-4])", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Period:
    """From `since` up to, but not including, `until`. An end that is None is the record's."""

    since: datetime | None = None
    until: datetime | None = None

    def __bool__(self) -> bool:
        return bool(self.since or self.until)

    @property
    def months(self) -> int | None:
        """How many calendar months it is, if it is made of whole ones."""
        if not (self.since and self.until):
            return None
        since, until = self.since.astimezone(UTC), self.until.astimezone(UTC)
        if any(end.day != 1 or end.time() != time() for end in (since, until)):
            return None
        return (until.year - since.year) * 12 + until.month - since.month

    @property
    def query(self) -> dict[str, str]:
        """How an address names it."""
        if self.since:
            first = self.since.astimezone(UTC)
            if self.months == 1:
                return {"month": f"{first:%Y-%m}"}
            if self.months == 3 and first.month % 3 == 1:
                return {"quarter": f"{first.year}-Q{first.month // 3 + 1}"}
        ends = {"since": (self.since, timedelta()), "until": (self.until, timedelta(days=1))}
        return {name: _written(end, less) for name, (end, less) in ends.items() if end}

    @property
    def label(self) -> str:
        query = self.query
        if self.since and "month" in query:
            return f"{self.since.astimezone(UTC):%B %Y}"
        if "quarter" in query:
            return query["quarter"].replace("-", " ")
        return self.dates

    @property
    def dates(self) -> str:
        """Its first and last day, or its times where it does not end with a day."""
        first = self.since and _spoken(self.since, timedelta())
        last = self.until and _spoken(self.until, timedelta(days=1))
        if first and last and first.startswith(f"{last} "):
            return f"{first} to 24:00"
        if first and last:
            return first if first == last else f"{first} to {last}"
        return f"From {first}" if first else f"Up to {last}" if last else "All records"

    def shifted(self, steps: int) -> "Period | None":
        """The period of the same length so many periods later, if it has both of its ends."""
        if not (self.since and self.until):
            return None
        step = relativedelta(months=self.months) if self.months else self.until - self.since
        since, until = (end.astimezone(UTC) + step * steps for end in (self.since, self.until))
        return Period(since, until) if since >= _EARLIEST else None


def month_of(moment: datetime, back: int = 0) -> Period:
    moment = moment.astimezone(UTC)
    return _months(moment.year, moment.month - back, 1)


def quarter_of(moment: datetime, back: int = 0) -> Period:
    moment = moment.astimezone(UTC)
    return _months(moment.year, moment.month - (moment.month - 1) % 3 - 3 * back, 3)


def read_period(
    *,
    month: str | None = None,
    quarter: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> Period:
    if sum(map(bool, (month, quarter, since or until))) > 1:
        message = "Give a month, a quarter, or since and until, but only one of these."
        raise ValidationError({"month" if month else "quarter": message})
    if month:
        if not (found := _MONTH.fullmatch(month.strip())):
            raise ValidationError({"month": "Expected a month such as 2025-01."})
        return _months(int(found[1]), int(found[2]), 1)
    if quarter:
        if not (found := _QUARTER.fullmatch(quarter.strip())):
            raise ValidationError({"quarter": "Expected a quarter such as 2025-Q1."})
        return _months(int(found[1]), 3 * int(found[2]) - 2, 3)
    if since and until and until <= since:
        raise ValidationError({"until": "It must lie after since."})
    return Period(since, until)


def _months(year: int, month: int, count: int) -> Period:
    first = datetime(year, 1, 1, tzinfo=UTC) + relativedelta(months=month - 1)
    return Period(first, first + relativedelta(months=count))


def _written(moment: datetime, less: timedelta) -> str:
    """Midnight is written as a date. As an end that is the day before, since a date is included."""
    moment = moment.astimezone(UTC)
    if moment.time() == time():
        return f"{moment - less:%Y-%m-%d}"
    return moment.isoformat().replace("+00:00", "Z")


def _spoken(moment: datetime, less: timedelta) -> str:
    moment = moment.astimezone(UTC)
    return f"{moment - less:%Y-%m-%d}" if moment.time() == time() else f"{moment:%Y-%m-%d %H:%M}"
