"""A node that a person sends to repair is down, so an incident has to stand for its outage."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from kb.importers.causes import cause_from_words
from kb.incidents import create_incident
from kb.incidents.storing import announce, lock
from kb.models.fleet import Node
from kb.models.incident import Incident
from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES

# A repair this soon after a fault is for that fault, though the job has recovered meanwhile.
_SAME_FAULT = timedelta(days=1)


def outage_for_repair(node: Node, *, actor: str, reason: str) -> Incident:
    """The incident for which the node is down, opened if there is none. Needs the history lock."""
    link = (
        node.incident_links.filter(
            Q(cleared_at=None, down_until=None)
            | Q(cleared_by="", incident__occurred_at__gte=timezone.now() - _SAME_FAULT),
            holds=True,
            incident__status__in=Incident.STANDING,
            incident__kind=Incident.Kind.UNPLANNED,
            incident__game_day=False,
        )
        .exclude(incident__cause="preemption")
        .order_by("-incident__occurred_at")
        .first()
    )
    if link is None:
        return _open(node, actor, reason)
    incident = lock(link.incident)
    if link.cleared_at or link.down_until:
        link.cleared_at = link.down_until = None
        link.save(update_fields=["cleared_at", "down_until"])
        announce(incident, actor=actor)
    return incident


def _open(node: Node, actor: str, reason: str) -> Incident:
    cause = cause_from_words(reason)
    return create_incident(
        actor=actor,
        source=Incident.Source.REPAIR,
        title=f"{node.name} was sent to repair" + (f": {reason[:250]}" if reason.strip() else ""),
        cause=cause if cause in HARDWARE_CAUSES - TAINTING_CAUSES else "unknown",
        fleet=node.fleet,
        nodes=[node.name],
    )[0]
