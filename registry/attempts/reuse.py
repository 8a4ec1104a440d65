"""A node that a job trains on again is no longer down, though nobody has cleared it.

It stays on the list of nodes to exclude. But its next fault is a new outage, and counts as one.
"""

from django.db.models import Min, OuterRef, QuerySet, Subquery

from kb.fleet import node_state
from kb.models.fleet import Node
from kb.models.incident import Incident, IncidentNode
from registry.models.attempt import Attempt, AttemptNode
from registry.reliability.changes import note_change
from trainkeep_site.core.bulk import save_fields


def follow_attempt(attempt: Attempt) -> None:
    _derive(_kept_out().filter(node__attempt_links__attempt=attempt))


def follow_incident(incident: Incident) -> None:
    if incident.run_id and incident.status == Incident.Status.RESOLVED:
        _derive(_kept_out().filter(incident=incident))


def _kept_out() -> QuerySet[IncidentNode]:
    return IncidentNode.objects.filter(
        cleared_at=None,
        holds=True,
        out_since=None,
        incident__status=Incident.Status.RESOLVED,
        incident__cause__in=node_state.REPAIRED_CAUSES,
    ).exclude(node__assigned_state__in=Node.DRAINED_STATES)


def _derive(links: QuerySet[IncidentNode]) -> None:
    later = AttemptNode.objects.filter(
        node=OuterRef("node"), attempt__started_at__gt=OuterRef("incident__occurred_at")
    )
    first_use = later.values("node").annotate(at=Min("attempt__started_at")).values("at")
    changed = []
    for link in links.select_related("incident").annotate(used_at=Subquery(first_use)):
        until = link.used_at and max(link.used_at, link.incident.recovered_at or link.used_at)
        if until != link.down_until:
            link.down_until = until
            changed.append(link)
    save_fields(changed, ["down_until"])
    for fleet_id in {link.incident.fleet_id for link in changed}:
        note_change(fleet_id, outages=True)
