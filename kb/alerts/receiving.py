"""Alertmanager's webhook: alerts open incidents, join them and close them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction

from kb import incidents
from kb.alerts.filing import Filing
from kb.alerts.reading import Firing, Ignored, name_hosts, read_alert
from kb.alerts.resolving import resolve_alerts
from kb.incidents.storing import lock_surviving
from kb.models.alert import Alert
from kb.models.incident import Incident
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import lock_history

# The alerts of one transaction, so that no trainer waits long for the lock.
_AT_ONCE = 500


@dataclass
class Receipt:
    incidents: list[str] = field(default_factory=list)
    # Each with its place in the body, and the reason.
    ignored: list[dict[str, Any]] = field(default_factory=list)
    truncated: int = 0


def receive_alerts(
    alerts: Sequence[Any], *, actor: str, truncated: int = 0, fleet: str | None = None
) -> Receipt:
    """Store the alerts of one delivery. One that is odd never holds up the others."""
    reasons: dict[int, str] = {}
    firings: dict[int, Firing] = {}
    for index, raw in enumerate(alerts):
        try:
            firings[index] = read_alert(raw)
        except Ignored as reason:
            reasons[index] = str(reason)
        except ValidationError as error:
            reasons[index] = " ".join(error.messages)
    name_hosts(list(firings.values()))

    # A delivery that is cut off comes again, and goes on from the last transaction.
    filing = Filing(fleet, actor)
    waiting = filing.in_order(firings.values(), known=set(_incidents_of(firings.values())))
    while waiting:
        with _storing():
            filing.file_next(waiting, _AT_ONCE)
    ended = {one.key: one.resolved_at for one in firings.values() if one.resolved_at}
    _resolve(ended, actor)

    for index, firing in firings.items():
        if firing.key in filing.refused:
            reasons[index] = filing.refused[firing.key]
    filed_in = _incidents_of(firings.values())
    touched = dict.fromkeys(filed_in[one.key] for one in firings.values() if one.key in filed_in)
    if truncated and touched:
        _note_truncation(Incident.objects.get(id=next(iter(touched))), truncated, actor)
    ignored = [{"index": index, "reason": reasons[index]} for index in sorted(reasons)]
    return Receipt([str(key) for key in touched], ignored, truncated)


@contextmanager
def _storing() -> Iterator[None]:
    with transaction.atomic(), authority.reporting_new_fact():
        lock_history()
        yield


def _incidents_of(firings: Any) -> dict[str, Any]:
    """The id of the incident that each stored alert is now part of, by the alert's key."""
    return {
        key: merged_into or own
        for batch in batched(one.key for one in firings)
        for key, own, merged_into in Alert.objects.filter(key__in=batch).values_list(
            "key", "incident", "incident__merged_into"
        )
    }


def _resolve(ended: dict[str, datetime], actor: str) -> None:
    for batch in batched(ended, _AT_ONCE):
        firing = Alert.objects.filter(key__in=batch, resolved_at=None)
        if not firing.exists():
            continue
        with _storing():
            by_incident = defaultdict(list)
            for alert in firing:
                alert.resolved_at = ended[alert.key]
                by_incident[alert.incident_id].append(alert)
            for key, some in by_incident.items():
                resolve_alerts(lock_surviving(Incident(id=key)), some, actor=actor)


def _note_truncation(incident: Incident, truncated: int, actor: str) -> None:
    text = f"Alertmanager left {truncated:,} more alerts out of this group. Raise its max_alerts."
    if not incident.timeline.filter(text=text).exists():
        incidents.add_note(incident, text, actor=actor)
