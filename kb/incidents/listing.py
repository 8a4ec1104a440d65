"""Lists of incidents, narrowed the same way for the API, the pages and exports."""

import uuid
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from kb.fleet.inventory import current_names
from kb.fleet.placement import links_beside
from kb.models.fleet import Node
from kb.models.incident import Incident, IncidentNode
from kb.search.fulltext import search
from trainkeep import hostlist
from trainkeep_site.core.batches import batched

_NEAR = timedelta(minutes=15)


def list_incidents(
    *,
    q: str = "",
    status: str = "",
    run: str = "",
    fleet: str = "",
    node: str = "",
    cause: str = "",
    kind: str = "",
    source: str = "",
    timeout_only: bool | None = None,
    merged_into: uuid.UUID | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> QuerySet[Incident]:
    """Newest first. Dismissed and merged ones are left out unless `status` names them or `all`."""
    several = any(mark in node for mark in "[,")
    conditions = {
        "run__name": run,
        "fleet__name": fleet,
        "node_links__node__name": _as_stored(node) if node and not several else "",
        "cause": cause,
        "kind": kind,
        "source": source,
        "timeout_only": timeout_only,
        "merged_into": merged_into,
        "occurred_at__gte": since,
        "occurred_at__lt": until,
        "status": "" if status == "all" else status,
    }
    incidents = Incident.objects.filter(
        **{name: value for name, value in conditions.items() if value not in (None, "")}
    )
    if several:
        incidents = incidents.filter(id__in=_ids_on(node))
    if not status and not merged_into:
        # Excluding, unlike `IN`, leaves the database to walk the index of times.
        incidents = incidents.exclude(
            status__in=[Incident.Status.DISMISSED, Incident.Status.MERGED]
        )
    return search(incidents, q).order_by("-occurred_at", "-id")


def _as_stored(name: str) -> str:
    """`GPU017` finds `gpu017`, unless a node has that very name."""
    [name] = current_names([name])
    if Node.objects.filter(name=name).exists():
        return name
    return Node.objects.filter(name__iexact=name).values_list("name", flat=True).first() or name


def _ids_on(hosts: str) -> Iterable[Any]:
    """The ids of the incidents on any node of a host list."""
    try:
        names = current_names(hostlist.expand(hosts))
    except hostlist.HostlistError:
        return []  # Like any other name that no node has.
    links = IncidentNode.objects.values_list("incident", flat=True)
    parts = [links.filter(node__name__in=batch) for batch in batched(names)]
    return parts[0] if len(parts) == 1 else {key for part in parts for key in part.distinct()}


def incidents_beside(incident: Incident) -> QuerySet[Incident]:
    """Other faults of about the same time, in the racks or on the switches of this one's nodes."""
    at = incident.occurred_at
    links = links_beside(incident).filter(incident__occurred_at__range=(at - _NEAR, at + _NEAR))
    return Incident.objects.filter(id__in=links.values("incident")).order_by("occurred_at", "id")
