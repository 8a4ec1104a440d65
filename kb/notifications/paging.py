"""Keeps a pager's alert in step with its subject: triggered, acknowledged, then resolved."""

import uuid

from django.db.models import QuerySet

from kb.models.assignment import Assignment
from kb.models.incident import Incident
from kb.models.notification import Channel, Delivery
from kb.notifications.transports import TRANSPORTS
from trainkeep_site.core import jobs
from trainkeep_site.core.batches import batched

Action = Delivery.Action
_PAGERS = [kind for kind, transport in TRANSPORTS.items() if transport.keeps_alerts]


def subject_of(incident_id: uuid.UUID) -> str:
    return f"incident:{incident_id}"


def follow_incident(incident: Incident) -> None:
    """The alert of a merged incident lasts as long as the incident that it was merged into."""
    if not Channel.objects.filter(kind__in=_PAGERS).exists():
        return
    while incident.merged_into:
        incident = incident.merged_into
    if incident.status == Incident.Status.DISMISSED:
        resolve_waiting_taint(incident)
    if not (latest := _latest([subject_of(one) for one in _with_merged([incident.id])])):
        return
    if incident.status != Incident.Status.OPEN:
        _bring_to(Action.RESOLVE, latest)
    elif Assignment.objects.filter(incident=incident, acknowledged_at__isnull=False).exists():
        _bring_to(Action.ACKNOWLEDGE, [one for one in latest if one.action == Action.TRIGGER])
    else:
        _bring_to(Action.TRIGGER, [one for one in latest if one.action == Action.RESOLVE])


def resolve(*subjects: str) -> None:
    """End the alerts about conditions that have cleared. A subject is `EVENT:KEY`."""
    _bring_to(Action.RESOLVE, _latest(list(subjects)))


def resolve_waiting_taint(incident: Incident) -> None:
    """A person has decided, and so also for the incidents that were merged into this one."""
    resolve(*(f"taint_waiting:{one}" for one in _with_merged([incident.id])))


def is_overtaken(delivery: Delivery) -> bool:
    """Whether the alert was resolved while this waited, so that it would wake someone in vain."""
    later = _same_alert(delivery).filter(id__gt=delivery.id, action=Action.RESOLVE)
    return delivery.action != Action.RESOLVE and later.exists()


def must_wait(delivery: Delivery) -> bool:
    """A pager has to hear of one alert in order, or a late trigger would open it again."""
    return _same_alert(delivery).filter(id__lt=delivery.id, state=Delivery.State.PENDING).exists()


def _with_merged(ids: list[uuid.UUID]) -> list[uuid.UUID]:
    rows = Incident.objects.values_list("id", flat=True)
    merged = [one for batch in batched(ids) for one in rows.filter(merged_into__in=batch)]
    return ids + _with_merged(merged) if merged else ids


def _same_alert(delivery: Delivery) -> QuerySet[Delivery]:
    subject = delivery.notification.subject
    if delivery.channel.kind not in _PAGERS or not subject:
        return Delivery.objects.none()
    return delivery.channel.deliveries.filter(notification__subject=subject)


def _latest(subjects: list[str]) -> list[Delivery]:
    """The last thing that each pager was told about each of these."""
    told = Delivery.objects.filter(channel__kind__in=_PAGERS).order_by("id")
    told = told.select_related("notification", "channel")
    rows = (
        one for some in batched(subjects) for one in told.filter(notification__subject__in=some)
    )
    return list({(one.channel_id, one.notification.subject): one for one in rows}.values())


def _bring_to(action: str, latest: list[Delivery]) -> None:
    for last in latest:
        if last.action != action:
            last.notification.deliveries.create(channel=last.channel, action=action)
            # Those before it are hurried too: it cannot pass them.
            for waiting in _same_alert(last).filter(state=Delivery.State.PENDING).order_by("id"):
                jobs.enqueue("deliver", key=str(waiting.id), priority=10)
