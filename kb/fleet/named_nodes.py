"""Incidents' nodes as plain rows. For 50,000 nodes, models would cost several times as much."""

import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.db.models import F

from kb.models.incident import Incident, IncidentNode
from trainkeep_site.core.batches import batched

_OF_THE_NODE = ("name", "fleet_id", "rack", "switch")


def nodes_by_incident(incidents: Iterable[Incident]) -> dict[uuid.UUID, list[Any]]:
    """Each row has a node's name, fleet and places, and its link's `cleared_at` and `made_node`."""
    found = defaultdict(list)
    links = IncidentNode.objects.annotate(**{name: F(f"node__{name}") for name in _OF_THE_NODE})
    columns = (*_OF_THE_NODE, "cleared_at", "made_node", "incident_id")
    for batch in batched(incident.id for incident in incidents):
        for row in links.filter(incident__in=batch).values_list(*columns, named=True):
            found[row.incident_id].append(row)
    return found


def named_nodes(incident: Incident) -> list[Any]:
    return nodes_by_incident([incident])[incident.id]
