"""How urgent a notification is, what it is about, and so which channels get it."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from kb.models.assignment import Assignment
from kb.models.incident import Incident
from kb.models.notification import Channel, Notification, Severity
from kb.models.run import Run
from kb.notifications.paging import subject_of
from kb.notifications.transports import TRANSPORTS

# Any other event is `info`.
_SEVERITIES = {
    "no_safe_checkpoint": Severity.CRITICAL,
    "start_refused": Severity.CRITICAL,
    "save_refused": Severity.CRITICAL,
    "needs_a_person": Severity.CRITICAL,
    "two_jobs": Severity.CRITICAL,
    "taint_waiting": Severity.CRITICAL,
    "checkpoint_corrupt": Severity.WARNING,
    "drill_failed": Severity.WARNING,
    "spares_short": Severity.WARNING,
    "node_command_failed": Severity.WARNING,
    "alias_unsafe": Severity.WARNING,
}
_OF_THE_INCIDENT = ("incident", "budget_overrun")


def route(notification: Notification, wanting: Callable[[str], list[Channel]]) -> list[Channel]:
    """Label a new notification, and choose among the channels that are `wanting` an event."""
    event, data = notification.event, notification.data
    incident = None
    if data.get("incident"):
        rows = Incident.objects.select_related("fleet")
        incident = rows.filter(id=data["incident"]).first()
    is_open = incident is not None and incident.status == Incident.Status.OPEN
    notification.severity = _SEVERITIES.get(event, Severity.INFO)
    notification.subject = f"{event}:{notification.key}"
    if incident and event in _OF_THE_INCIDENT:
        notification.severity = _severity_of(incident, is_over=event == "budget_overrun")
    if incident and (event in _OF_THE_INCIDENT or (event == "needs_a_person" and is_open)):
        notification.subject = subject_of(incident.id)
    notification.save(update_fields=["severity", "subject"])

    channels = wanting(event)
    if event == "budget_overrun":
        # Those that were spared the incident while it might still mend itself hear of it now.
        channels += [
            one
            for one in wanting("incident")
            if one not in channels and _was_spared(one, notification)
        ]
    if incident and event in _OF_THE_INCIDENT and not is_open:
        channels = [one for one in channels if not TRANSPORTS[one.kind].keeps_alerts]
    runs = [name for name in (data.get("run"), *data.get("runs", ())) if name]
    fleets = _fleets(incident.fleet.name if incident else data.get("fleet"), runs, channels)
    return [
        channel
        for channel in channels
        if _is_urgent_enough(notification.severity, channel)
        and _admits(channel.runs, runs)
        and (not fleets or _admits(channel.fleets, fleets))
    ]


def _severity_of(incident: Incident, *, is_over: bool) -> Severity:
    """Critical wakes someone. A fault that the service noticed first has its budget to recover."""
    if incident.kind != Incident.Kind.UNPLANNED:
        return Severity.INFO
    if incident.status != Incident.Status.OPEN:
        return Severity.WARNING if is_over or incident.cause == "sdc" else Severity.INFO
    by_a_person = incident.source in (Incident.Source.MANUAL, Incident.Source.API)
    if not (is_over or by_a_person or incident.cause == "sdc"):
        return Severity.WARNING
    in_hand = Assignment.objects.filter(incident=incident, acknowledged_at__isnull=False)
    return Severity.WARNING if in_hand.exists() else Severity.CRITICAL


def _was_spared(channel: Channel, notification: Notification) -> bool:
    told = channel.deliveries.filter(notification__subject=notification.subject)
    return channel.severity != Severity.INFO and not told.exists()


def _is_urgent_enough(severity: str, channel: Channel) -> bool:
    return Severity.values.index(severity) >= Severity.values.index(channel.severity)


def _fleets(named: str | None, runs: list[str], channels: list[Channel]) -> list[str]:
    if not any(channel.fleets for channel in channels):
        return []
    of_runs = Run.objects.filter(name__in=runs).values_list("fleet__name", flat=True)
    return [name for name in (named, *of_runs) if name]


def _admits(patterns: list[str], names: list[str]) -> bool:
    return not patterns or any(
        name == pattern or fnmatchcase(name, pattern) for pattern in patterns for name in names
    )
