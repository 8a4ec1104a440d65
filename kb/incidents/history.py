"""Incidents of the past, in bulk. They notify no one and take no node out of service."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db import transaction

from kb.fleet.budgets import TIMES, FleetBudgets
from kb.fleet.inventory import ensure_nodes
from kb.incidents.editing import clear_nodes, stamp_progress
from kb.incidents.evidence import attach_log
from kb.incidents.logs import read_log
from kb.incidents.rules import check_incident
from kb.incidents.storing import settle_status
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode, IncidentTerms
from kb.search.index import reindex, terms_of
from kb.signals import history_changed
from trainkeep_site.core.batches import batched
from trainkeep_site.core.masking.values import masked

_BATCH = 2_000


@dataclass
class PastIncident:
    """An unsaved incident, whose id should derive from its source so that it is stored once."""

    incident: Incident
    # Checked node names, each with the time that it was fit again, or None if it still is not.
    nodes: Mapping[str, datetime | None] = field(default_factory=dict)
    log: str = ""


@dataclass
class Stored:
    created: int = 0
    updated: int = 0
    unchanged: int = 0


@transaction.atomic
def store_history(fleet: Fleet, records: Sequence[PastIncident], *, actor: str) -> Stored:
    """Store all of the records or none. A known record only gains the end times that it lacked."""
    stored, budgets = Stored(), FleetBudgets(fleet)
    unique = list({record.incident.id: record for record in records}.values())
    for batch in batched(unique, _BATCH):
        ids = [record.incident.id for record in batch]
        known = Incident.objects.prefetch_related("node_links__node").in_bulk(ids)
        new = [record for record in batch if record.incident.id not in known]
        _insert(fleet, new, budgets, actor)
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


def _insert(fleet: Fleet, records: list[PastIncident], budgets: FleetBudgets, actor: str) -> None:
    for record in records:
        incident = record.incident
        check_incident(incident)
        incident.details = masked(incident.details, "details")
        incident.fleet = fleet
        incident.demo |= fleet.demo
        incident.created_by = incident.created_by or actor
        usual = budgets.for_cause(incident.cause, incident.occurred_at)
        incident.budgets = usual | incident.budgets
        settle_status(incident)
    Incident.objects.bulk_create(record.incident for record in records)
    names = list({name for record in records for name in record.nodes})
    nodes = {node.name: node for node in ensure_nodes(names, fleet)}
    IncidentNode.objects.bulk_create(
        IncidentNode(
            incident=record.incident,
            node=nodes[name],
            cleared_at=cleared_at,
            cleared_by=(actor or "import") if cleared_at else "",
            holds=False,
        )
        for record in records
        for name, cleared_at in record.nodes.items()
    )
    IncidentTerms.objects.bulk_create(
        IncidentTerms(incident=record.incident, terms=terms_of(record.incident, record.nodes))
        for record in records
    )
    for record in records:
        if record.log:
            attach_log(record.incident, read_log(record.log), actor=actor)
            reindex(record.incident)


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
