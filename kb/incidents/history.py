"""Incidents of the past, in bulk. They notify no one and take no node out of service."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db import transaction

from kb.fleet.budgets import TIMES, FleetBudgets
from kb.fleet.inventory import ensure_nodes
from kb.incidents.editing import clear_nodes, stamp_progress
from kb.incidents.evidence import attach_log
from kb.incidents.logs import Log, read_log
from kb.incidents.rules import check_incident
from kb.incidents.storing import settle_status
from kb.models.fleet import Fleet, NodeAlias
from kb.models.incident import Incident, IncidentNode, IncidentTerms
from kb.search.index import reindex, terms_of
from kb.signals import history_changed
from trainkeep_site.core.batches import batched
from trainkeep_site.core.masking.values import masked
from trainkeep_site.core.names import SYSTEM_ACTOR

_BATCH = 2_000
# In an incident's details: its nodes are back, but nobody knows since when.
REPAIR_UNKNOWN = "repair_unknown"


@dataclass
class PastIncident:
    """An unsaved incident, whose id should derive from its source so that it is stored once."""

    incident: Incident
    # Checked node names, each with the time that it was fit again, or None if it still is not.
    nodes: Mapping[str, datetime | None] = field(default_factory=dict)
    log: str | Log = ""
    # For an import: the name of its run, which may not exist yet.
    run: str = ""
    # Its source gave the id, so no incident with another id is the same one.
    has_own_id: bool = False
    # When nodes stopped counting as down before they were cleared.
    down_until: Mapping[str, datetime | None] = field(default_factory=dict)


@dataclass
class Stored:
    created: int = 0
    updated: int = 0
    unchanged: int = 0


@transaction.atomic
def store_history(fleet: Fleet, records: Sequence[PastIncident], *, actor: str) -> Stored:
    """Store all of the records or none. A known record only gains the end times that it lacked."""
    stored = Stored()
    unique = list({record.incident.id: record for record in records}.values())
    for batch in batched(unique, _BATCH):
        ids = [record.incident.id for record in batch]
        known = Incident.objects.prefetch_related("node_links__node").in_bulk(ids)
        new = [record for record in batch if record.incident.id not in known]
        prepare_history(fleet, new, actor=actor)
        nodes = ensure_nodes(list({name for record in new for name in record.nodes}), fleet)
        for record in new:
            check_incident(record.incident)
        insert_history(new, {node.name: node.id for node in nodes}, actor=actor)
        stored.created += len(new)
        stored.updated += sum(
            _complete(known[record.incident.id], record, actor)
            for record in batch
            if record.incident.id in known
        )
    stored.unchanged = len(records) - stored.created - stored.updated
    if stored.created or stored.updated:
        history_changed.send(Incident, fleet=fleet)
    return stored


def prepare_history(fleet: Fleet, records: Sequence[PastIncident], *, actor: str) -> None:
    """Give the records the values that they would be stored with. The fleet may be unsaved."""
    budgets = FleetBudgets(fleet) if fleet.pk else None
    merged = dict(NodeAlias.objects.values_list("name", "node__name"))
    for record in records:
        incident = record.incident
        incident.details = masked(incident.details, "details")
        incident.fleet_id = fleet.pk
        incident.demo |= fleet.demo
        incident.created_by = incident.created_by or actor
        usual = budgets.for_cause(incident.cause, incident.occurred_at) if budgets else {}
        incident.budgets = usual | incident.budgets
        settle_status(incident)
        if merged:
            record.nodes = {merged.get(name, name): at for name, at in record.nodes.items()}


def insert_history(
    records: Sequence[PastIncident], node_ids: Mapping[str, int], *, actor: str
) -> None:
    """Write records that are checked, prepared and new. Needs a transaction."""
    Incident.objects.bulk_create(record.incident for record in records)
    IncidentNode.objects.bulk_create(
        past_link(record.incident, node_ids[name], cleared_at, actor, record.down_until.get(name))
        for record in records
        for name, cleared_at in record.nodes.items()
    )
    IncidentTerms.objects.bulk_create(
        IncidentTerms(incident_id=record.incident.id, terms=terms_of(record.incident, record.nodes))
        for record in records
    )
    for record in records:
        if record.log:
            attach_log(record.incident, read_log(record.log), actor=SYSTEM_ACTOR)
            reindex(record.incident)


def past_link(
    incident: Incident,
    node_id: int,
    cleared_at: datetime | None,
    actor: str,
    down_until: datetime | None = None,
) -> IncidentNode:
    """An outage that says nothing about the node's state today."""
    return IncidentNode(
        incident_id=incident.id,
        node_id=node_id,
        cleared_at=cleared_at,
        cleared_by=(actor or "import") if cleared_at else "",
        down_until=down_until,
        holds=False,
    )


def _complete(incident: Incident, record: PastIncident, actor: str) -> bool:
    """Add end times from a later copy of the same source. Returns whether any was added."""
    if incident.status not in Incident.STANDING:
        return False
    changed = False
    for link in incident.node_links.all():
        cleared_at = record.nodes.get(link.node.name)
        if link.cleared_at is None and cleared_at and cleared_at >= incident.occurred_at:
            clear_nodes(incident, [link.node.name], actor=actor, at=cleared_at)
            changed = True
    times = {
        name: time
        for name in TIMES
        if (time := getattr(record.incident, name)) and not getattr(incident, name)
    }
    if times:
        changed |= stamp_progress(incident, actor=actor, **times).version != incident.version
    return changed
