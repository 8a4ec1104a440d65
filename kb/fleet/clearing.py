"""What ends the outage of a node that was at fault: a check, the scheduler, or a person."""

from collections import defaultdict
from datetime import datetime

from django.db.models import Q, QuerySet

from kb.fleet import node_state
from kb.incidents import clear_nodes, stamp_recovery
from kb.models.fleet import Node, NodeCheck
from kb.models.incident import Incident, IncidentNode
from trainkeep_site.core.names import SYSTEM_ACTOR

Source = Incident.Source
# What a person logs without a run may still be about a job, whose recovery they will stamp.
_OF_NODES_ALONE = (Source.OUTAGE, Source.ALERT, Source.REPAIR, Source.SELFCHECK)


def after_pass(check: NodeCheck) -> None:
    """Clear the node of the faults that were known before a check that it passed."""
    waiting = _waiting().filter(node=check.node_id).select_related("incident")
    for link in waiting.order_by("incident"):
        passes = node_state.first_passes(link.incident, node=check.node_id)
        if at := passes.get(check.node_id):
            _clear(link.incident, [check.node.name], "It passed a check.", at)


def after_repair(returned: dict[str, datetime], out_since: datetime) -> None:
    """Clear nodes that the scheduler has returned, of the faults from before it took them out."""
    earlier = _waiting().filter(incident__occurred_at__lte=out_since).select_related("incident")
    names = defaultdict(list)
    for link in earlier.select_related("node"):
        if at := returned.get(link.node.name):
            names[link.incident, at].append(link.node.name)
    for (incident, at), some in names.items():
        _clear(incident, some, "Slurm returned it to service.", at)


def by_hand(node: Node, *, actor: str, reason: str) -> list[Incident]:
    """Clear a node in every incident that keeps it out, and return those. It settles no state."""
    holding = node_state.holding_links().filter(node=node)
    # An outage that lasted only because an operator kept the node out ends here too.
    lasting = node.incident_links.filter(
        Q(incident__status=Incident.Status.RESOLVED)
        | Q(incident__status=Incident.Status.OPEN, incident__source=Incident.Source.REPAIR),
        cleared_at=None,
        holds=True,
    )
    incidents = Incident.objects.filter(
        Q(id__in=holding.values("incident")) | Q(id__in=lasting.values("incident"))
    )
    return [
        clear_nodes(incident, [node.name], actor=actor, reason=reason, settle=False)
        for incident in incidents.order_by("id")
    ]


def close_if_over(incident: Incident, *, actor: str) -> Incident:
    """With no job to come back, an incident is over once its nodes are."""
    if incident.run_id or incident.source not in _OF_NODES_ALONE or incident.cause == "sdc":
        return incident
    ends = list(incident.node_links.values_list("cleared_at", flat=True))
    if not ends or not all(ends):
        return incident
    return stamp_recovery(incident, max(filter(None, ends)), actor=actor)


def _waiting() -> QuerySet[IncidentNode]:
    """The links that need no person. Corruption comes and goes, so no one test rules it out."""
    return (
        node_state.accusing_links()
        .filter(out_since=None, incident__kind=Incident.Kind.UNPLANNED)
        .filter(incident__cause__in=node_state.REPAIRED_CAUSES)
        .exclude(node__assigned_state__in=Node.UNFIT_STATES)
    )


def _clear(incident: Incident, names: list[str], reason: str, at: datetime) -> None:
    incident = clear_nodes(incident, names, actor=SYSTEM_ACTOR, at=at, reason=reason)
    close_if_over(incident, actor=SYSTEM_ACTOR)
