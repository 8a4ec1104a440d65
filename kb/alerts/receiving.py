"""Alertmanager's webhook: alerts open incidents, join them and close them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb import incidents
from kb.alerts.reading import Firing, Ignored, read_alert
from kb.incidents.nearby import run_on
from kb.incidents.reports import JOIN_WINDOW
from kb.incidents.storing import lock_surviving
from kb.models.alert import Alert
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep.causes import HARDWARE_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.locks import lock_history

# Alerts of one name that blame no node are one fault, if they start this close together.
_TOGETHER = timedelta(minutes=5)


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
    receipt = Receipt(truncated=truncated)
    touched: dict[str, Incident] = {}
    for index, raw in enumerate(alerts):
        try:
            firing = read_alert(raw)
            # One transaction each: a delivery that is cut off comes again, and goes on from here.
            with transaction.atomic(), authority.reporting_new_fact():
                lock_history()
                incident = _store(firing, fleet, actor)
            touched[str(incident.id)] = incident
        except Ignored as reason:
            receipt.ignored.append({"index": index, "reason": str(reason)})
        except ValidationError as error:
            receipt.ignored.append({"index": index, "reason": " ".join(error.messages)})
    receipt.incidents = list(touched)
    if truncated and touched:
        _note_truncation(next(iter(touched.values())), truncated, actor)
    return receipt


def _store(firing: Firing, fleet: str | None, actor: str) -> Incident:
    alert = Alert.objects.select_related("incident").filter(key=firing.key).first()
    if alert is None:
        alert = Alert.objects.create(
            key=firing.key,
            incident=_incident_for(firing, fleet, actor),
            name=firing.name,
            host=firing.host,
            labels=firing.labels,
            started_at=firing.started_at,
            ends_fault=firing.ends_fault,
        )
    incident = lock_surviving(alert.incident)
    if firing.resolved_at and alert.resolved_at is None:
        alert.resolved_at = firing.resolved_at
        alert.save(update_fields=["resolved_at"])
        _resolve(alert, firing.resolved_at, incident, actor)
    return incident


def _incident_for(firing: Firing, fleet: str | None, actor: str) -> Incident:
    hosts = [firing.host] if firing.host else []
    # An idle GPU or a slow mount is seen on a node, and is not that node's failure.
    at_fault = hosts if firing.cause in HARDWARE_CAUSES | {"unknown"} else []
    run = Run.objects.filter(name=firing.labels.get("run", "")).first()
    if hosts and not at_fault and not run:
        run = run_on(hosts, firing.occurred_at)
    if not at_fault and not run and (sibling := _sibling(firing)):
        return sibling.incident
    now = timezone.now()
    # After this time, the alert is a repeat of one that people were notified of long ago.
    prompt = firing.started_at <= now <= firing.started_at + JOIN_WINDOW and not firing.resolved_at
    named = firing.labels.get("fleet") or fleet
    incident, _ = incidents.report_fault(
        key=firing.key,
        source=Incident.Source.ALERT,
        actor=actor,
        title=firing.title,
        cause=firing.cause,
        signature=firing.signature,
        advice=firing.advice,
        nodes=at_fault,
        run=run,
        fleet=None if run else named or Fleet.objects.filter(nodes__name=firing.host).first(),
        occurred_at=firing.occurred_at,
        detected_at=now if prompt else firing.started_at,
        details=firing.details,
    )
    return incident


def _sibling(firing: Firing) -> Alert | None:
    near = Alert.objects.filter(
        name=firing.name,
        started_at__range=(firing.started_at - _TOGETHER, firing.started_at + _TOGETHER),
        incident__status=Incident.Status.OPEN,
        incident__run=None,
        incident__cause=firing.cause,
    )
    fleet = firing.labels.get("fleet")
    return next((one for one in near[:100] if one.labels.get("fleet") == fleet), None)


def _resolve(alert: Alert, at: datetime, incident: Incident, actor: str) -> None:
    where = f" on {alert.host}" if alert.host else ""
    caution = (
        "" if alert.ends_fault else " A resolved alert does not show that the fault is repaired."
    )
    text = f"The alert {alert.name}{where} resolved at {at.isoformat(timespec='seconds')}.{caution}"
    incidents.add_note(incident, text, actor=actor)
    if incident.status != Incident.Status.OPEN or incident.cause == "sdc":
        return
    own = Alert.objects.filter(
        incident__in=[incident.id, *incident.merged.values_list("id", flat=True)]
    )
    alerts = list(own.only("host", "resolved_at", "ends_fault"))
    lasting = [other for other in alerts if not (other.resolved_at and other.ends_fault)]
    # If a crash or a person also reported the fault, the end of the alert does not resolve it.
    only_alerts = not incident.reports.exclude(source=Incident.Source.ALERT).exists()
    at = max(at, incident.occurred_at)
    down = incident.node_links.filter(cleared_at=None)
    blamed = down.filter(node__name=alert.host).exists()
    if blamed and all(other.host != alert.host for other in lasting):
        incidents.clear_nodes(
            incident, [alert.host], actor=actor, at=at, reason="Its alerts ended."
        )
    if only_alerts and not lasting and not down.exists():
        ends = [other.resolved_at for other in alerts if other.resolved_at]
        incidents.stamp_recovery(incident, max(ends), actor=actor)


def _note_truncation(incident: Incident, truncated: int, actor: str) -> None:
    text = f"Alertmanager left {truncated:,} more alerts out of this group. Raise its max_alerts."
    if not incident.timeline.filter(text=text).exists():
        incidents.add_note(incident, text, actor=actor)
