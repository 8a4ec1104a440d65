"""Times that lie in the future. They would block every later stamp, and hold off the pager.

Whoever can correct such a time is asked to. A machine's report is never refused for its clock.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.fleet.budgets import TIMES
from kb.models.incident import Incident
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core import authority

# How far ahead of the server's a clock may be, and still be taken at its word.
FAST_CLOCK = timedelta(minutes=5)
# A window may close in the future, but one that opens there would taint nothing.
PAST_TIMES = (*TIMES, "suspect_since")
_STATED = (None, Incident.Source.API, Incident.Source.MANUAL)


def is_ahead(time: datetime | None) -> bool:
    return time is not None and time > timezone.now() + FAST_CLOCK


def refuse_future(times: Mapping[str, datetime | None]) -> None:
    if ahead := [field for field, time in times.items() if is_ahead(time)]:
        now = timezone.now().isoformat(timespec="seconds")
        raise ValidationError(
            dict.fromkeys(ahead, f"This lies in the future: it is {now}. Check its date and zone.")
        )


def believable(fields: Mapping[str, Any], stored: Incident | None = None) -> dict[str, Any]:
    """What was sent for a new incident, or for a `stored` one, with no time in the future."""
    sent = {field: fields[field] for field in PAST_TIMES if fields.get(field)}
    sent = {field: at for field, at in sent.items() if at != getattr(stored, field, None)}
    kind, cause = (fields.get(field, getattr(stored, field, None)) for field in ("kind", "cause"))
    if kind == Incident.Kind.PLANNED or not any(map(is_ahead, sent.values())):
        return dict(fields)
    if authority.current().is_oncall and fields.get("source") in _STATED:
        refuse_future(sent)
    times = {field: at for field, at in sent.items() if field in TIMES}
    # Taint needs the times as they were stated, beside the stamps of that trainer's checkpoints.
    if cause in TAINTING_CAUSES or not any(map(is_ahead, times.values())):
        return dict(fields)
    now = timezone.now()
    if stored:
        latest = max(now, *filter(None, (getattr(stored, field) for field in TIMES)))
        return {**fields, **{field: min(at, latest) for field, at in times.items()}}
    lead = max(times.values()) - now
    # Times from one fast clock go back together, so that the phases keep their lengths. If they
    # lie further apart than the first is ahead, it is not the clock: the late ones become now.
    first = min(times.values())
    by = lead if max(times.values()) - first < first - now else timedelta()
    moved = {field: min(at - by, now) for field, at in times.items()}
    details = {**(fields.get("details") or {}), "clock_ahead_seconds": round(lead.total_seconds())}
    return {**fields, **moved, "details": details}
