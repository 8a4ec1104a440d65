"""What people are told about incidents: that there is one, and that it is over its budget."""

from datetime import timedelta
from typing import Any

from django.utils import timezone

from kb.fleet import placement
from kb.fleet.budgets import PHASE_ENDS, Phase, phases, running_phase
from kb.fleet.named_nodes import named_nodes
from kb.models.incident import Incident
from kb.models.notification import Channel, Delivery, Notification
from kb.notifications import notify, paging, queue_deliveries, send_to_more
from kb.notifications.transports import TRANSPORTS
from trainkeep import hostlist
from trainkeep.causes import CAUSES, TAINTING_CAUSES

# An overrun that was written down long after the fact is not worth waking anyone for.
_FRESH = timedelta(hours=1)
_WATCHED = timedelta(days=2)
# How long a message waits for more nodes to report the same fault.
_SETTLING = timedelta(seconds=30)
_OF_NODES = (Incident.Source.ALERT, Incident.Source.OUTAGE)


def tell_of_change(incident: Incident, created: bool) -> None:
    if not created:
        paging.follow_incident(incident)
    if incident.demo or incident.source in (Incident.Source.IMPORT, Incident.Source.REPAIR):
        return
    if incident.status not in Incident.STANDING:
        return
    is_from_slurm = incident.source in (Incident.Source.SCHEDULER, Incident.Source.OUTAGE)
    is_old = incident.occurred_at < timezone.now() - _FRESH
    if is_from_slurm and (is_old or incident.kind == Incident.Kind.PLANNED):
        return
    taints = incident.cause in TAINTING_CAUSES
    key = f"{incident.id}:{incident.cause}" if taints else str(incident.id)
    if not created and incident.run and incident.status == Incident.Status.OPEN:
        _tell_its_run(key, incident, incident.run.name)
    # A failed drill sends its own notification. A fault that turns out to taint is notified again.
    if (created and incident.source != Incident.Source.DRILL) or taints:
        _notify("incident", key, incident, incident.title, delay=_wait_for_more(incident))
    if not incident.leaves_job_running:
        for phase in phases(incident):
            if phase.over and getattr(incident, PHASE_ENDS[phase.name]) > timezone.now() - _FRESH:
                _tell_of_overrun(incident, phase, "took")


def tell_of_running_overruns() -> None:
    """Notify about open incidents that are over budget.

    This runs periodically, because a job that stays down changes no record.
    """
    down = Incident.objects.filter(
        status=Incident.Status.OPEN, occurred_at__gte=timezone.now() - _WATCHED, demo=False
    )
    # An idle node that Slurm has taken out waits for its repair, which has no budget.
    down = down.exclude(run=None, source=Incident.Source.OUTAGE)
    for incident in down.exclude(source=Incident.Source.IMPORT):
        phase = running_phase(incident)
        if phase and phase.over:
            _tell_of_overrun(incident, phase, "has taken")


def _tell_of_overrun(incident: Incident, phase: Phase, verb: str) -> None:
    took, budget = phase.in_words()
    title = f"Over budget: {phase.name} {verb} {took} of {budget}: {incident.title}"
    _notify("budget_overrun", f"{incident.id}:{phase.name}", incident, title, phase=phase.name)


def tell_of_spread(incident: Incident, count: int) -> None:
    """Update the message of an incident that has grown, and drop those of what it took in.

    Who already has it gets it again, as an update: once it is on many nodes, and at each tenfold.
    """
    told = Notification.objects.filter(event="incident")
    folded = [str(key) for key in incident.merged.values_list("id", flat=True)[:1_000]]
    waiting = Delivery.objects.filter(state=Delivery.State.PENDING, action=Delivery.Action.TRIGGER)
    waiting.filter(notification__in=told.filter(key__in=folded)).delete()
    if (notification := told.filter(key=str(incident.id)).first()) is None:
        return
    news = notification.data.get("news_at_nodes", 0)
    revision = notification.data.get("revision", 0)
    # A channel that still waits for the message gets it as it is then.
    served = notification.deliveries.exclude(
        channel__in=waiting.filter(notification=notification).values("channel")
    )
    # A pager's alert links to the incident, and must not wake anyone twice.
    channels = [
        channel
        for channel in Channel.objects.filter(id__in=served.values("channel"))
        if not TRANSPORTS[channel.kind].keeps_alerts
    ]
    if count >= 10 * news:
        news, revision = count, revision + bool(channels)
        queue_deliveries(notification, channels, _SETTLING)
    message = _message(incident, incident.title)
    notification.title = ("Update: " if revision else "") + message["title"]
    notification.text = message["text"]
    notification.data = message["data"] | {"news_at_nodes": news, "revision": revision}
    notification.save()


def _tell_its_run(key: str, incident: Incident, run: str) -> None:
    """An alert names no run, so that run's channels hear of it when the crash report joins it."""
    told = Notification.objects.filter(event="incident", key=key).first()
    if told and told.data.get("run") != run:
        message = _message(incident, incident.title)
        told.text, told.data = message["text"], told.data | message["data"]
        told.save(update_fields=["text", "data"])
        send_to_more(told)


def _wait_for_more(incident: Incident) -> timedelta:
    """The second idle node with the same fault may be the second of a thousand."""
    if incident.run_id or incident.cause in TAINTING_CAUSES or incident.source not in _OF_NODES:
        return timedelta()
    like = Incident.objects.filter(
        fleet=incident.fleet_id,
        cause=incident.cause,
        occurred_at__range=(
            incident.occurred_at - 4 * _SETTLING,
            incident.occurred_at + 4 * _SETTLING,
        ),
        status=Incident.Status.OPEN,
        source__in=_OF_NODES,
    )
    return _SETTLING if like.exclude(id=incident.id).exists() else timedelta()


def _notify(
    event: str,
    key: str,
    incident: Incident,
    title: str,
    delay: timedelta = timedelta(),
    **more: str,
) -> None:
    if not Notification.objects.filter(event=event, key=key).exists():
        notify(event, key, delay=delay, **_message(incident, title, **more))


def _message(incident: Incident, title: str, **more: str) -> dict[str, Any]:
    named = named_nodes(incident)
    nodes = hostlist.compress([node.name for node in named])
    run = incident.run.name if incident.run else None
    facts = {"Cause": CAUSES[incident.cause], "Run": run, "Nodes": nodes[:500]}
    facts["They share"] = placement.in_words(placement.shared_by(named))
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    return {
        "title": f"Game day: {title}" if incident.game_day else title,
        "text": "\n".join([*lines, incident.advice]).strip(),
        "path": f"/incidents/{incident.id}/",
        "data": {
            "incident": str(incident.id),
            "kind": incident.kind,
            "cause": incident.cause,
            "fleet": incident.fleet.name,
            "run": run,
            "nodes": nodes,
            **more,
        },
    }
