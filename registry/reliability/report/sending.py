"""Sends the report to the channels that want it, each month or when a person asks."""

import uuid
from datetime import timedelta
from urllib.parse import quote, urlencode

from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.notification import Delivery, Notification
from kb.notifications import is_wanted, notify
from registry.reliability.observed import read_observed
from registry.reliability.periods import Period, month_of
from registry.reliability.report import build_report, shapes, writing
from registry.reliability.units import window
from trainkeep.reliability import Observed

EVENT = "monthly_report"
# Reports of the month's last hours are still arriving.
_WAIT = timedelta(hours=6)


def due_month() -> Period:
    return month_of(timezone.now() - _WAIT, back=1)


def fleets_due(month: Period) -> list[Fleet]:
    """Those that were observed in the month and have not been reported on, if anybody listens."""
    if not is_wanted(EVENT):
        return []
    fleets = {_key(fleet, month): fleet for fleet in Fleet.objects.filter(demo=False)}
    sent = set(Notification.objects.filter(event=EVENT).values_list("key", flat=True))
    now, ends = timezone.now().timestamp(), window(month.since, month.until)
    return [
        fleet
        for key, fleet in fleets.items()
        if key not in sent and Observed(read_observed(fleet, now)).seconds(*ends)
    ]


def send_monthly(fleet: Fleet, month: Period, report: shapes.Report) -> None:
    _send(report, month, _key(fleet, month))


def send_now(fleet: Fleet, period: Period) -> int:
    """Returns the number of channels that it goes to."""
    key = str(uuid.uuid4())
    _send(build_report(fleet, period), period, key)
    return Delivery.objects.filter(notification__event=EVENT, notification__key=key).count()


def _key(fleet: Fleet, month: Period) -> str:
    return f"{fleet.pk}:{month.query['month']}"


def _send(report: shapes.Report, period: Period, key: str) -> None:
    notify(
        EVENT,
        key,
        title=writing.title(report),
        text=writing.as_text(report),
        path=f"/fleets/{quote(report['fleet'])}/report/?{urlencode(period.query)}".rstrip("?"),
        data=dict(report),
    )
