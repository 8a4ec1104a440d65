"""Nodes that a supervisor took out of service. They stay out until someone puts them back."""

import math
from collections.abc import Sequence

from django.db.models import QuerySet
from django.utils import timezone

from kb.fleet import node_state
from kb.fleet.inventory import current_names
from kb.incidents import clear_nodes
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from trainkeep_site.core.config import config

_LEAST_LIMIT, _SHARE = 2, 0.05


def excluding_links() -> QuerySet[IncidentNode]:
    return node_state.holding_links().filter(excluded_at__isnull=False)


def room_in(fleet: Fleet) -> int:
    """How many more of its nodes may be excluded, so that a false alarm cannot empty it."""
    limit = config().max_excluded_nodes
    if limit is None:
        size = fleet.sizes.filter(since__lte=timezone.now()).order_by("since").last()
        nodes = size.nodes if size else fleet.nodes.count()
        limit = max(_LEAST_LIMIT, math.floor(_SHARE * nodes))
    excluded = excluding_links().filter(node__fleet=fleet).values("node").distinct().count()
    return max(0, limit - excluded)


def exclude(incident: Incident, names: Sequence[str], *, actor: str) -> list[str]:
    """Keep these of the incident's nodes out after the job is back. Needs the history lock.

    Returns those for which the fleet had no room.
    """
    wanted = set(current_names(names))
    free = incident.node_links.filter(excluded_at=None, cleared_by="").select_related("node")
    links = [link for link in free if link.node.name in wanted] if wanted else []
    room = room_in(incident.fleet)
    for link in links[:room]:
        link.excluded_at, link.cleared_at = timezone.now(), None
        link.save(update_fields=["excluded_at", "cleared_at"])
    node_ids = [link.node_id for link in links[:room]]
    node_state.settle_states(node_ids, actor=actor, reason=incident.title, incident=incident)
    return [link.node.name for link in links[room:]]


def release(run: Run, names: Sequence[str], *, actor: str, reason: str) -> None:
    """Clear nodes that only seemed slow in this run."""
    links = node_state.holding_links().filter(
        incident__run=run, incident__cause="fail_slow", out_since=None
    )
    wanted = set(current_names(names))
    for link in links.select_related("incident", "node") if wanted else ():
        if link.node.name in wanted:
            clear_nodes(link.incident, [link.node.name], actor=actor, reason=reason)
