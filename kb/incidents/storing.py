"""The only code that changes a stored incident: it locks, validates, records and announces."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kb.fleet import node_state
from kb.fleet.budgets import FleetBudgets
from kb.fleet.inventory import ensure_node_ids, ensure_run
from kb.incidents.limits import can_reach_other_runs, limit_for
from kb.incidents.rules import EDITABLE, check_incident
from kb.models.incident import Incident, IncidentNode, TimelineEntry
from kb.notifications.incidents import tell_of_change
from kb.search.index import reindex
from kb.signals import incident_changed
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

# No node's state depends on these, so editing them does not go through every node.
_WORDS = {"title", "root_cause", "recovery_action", "remedy", "signature", "advice"}


def lock(incident: Incident) -> Incident:
    """A fresh copy that no one else can change until the transaction ends."""
    lock_history()
    return Incident.objects.select_related("run", "fleet").get(id=incident.id)


def lock_surviving(incident: Incident) -> Incident:
    """Lock the incident or, if it was merged, the incident that it was merged into."""
    incident = lock(incident)
    return lock_surviving(incident.merged_into) if incident.merged_into else incident


def values_of(incident: Incident) -> dict[str, Any]:
    """The editable fields, with the run and the nodes by name."""
    values = {field: getattr(incident, field) for field in EDITABLE if field != "nodes"}
    values["run"] = incident.run.name if incident.run else None
    values["nodes"] = sorted(incident.node_links.values_list("node__name", flat=True))
    return values


def as_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    return str(value) if isinstance(value, uuid.UUID) else value


def apply_changes(
    incident: Incident,
    changes: Mapping[str, Any],
    *,
    actor: str,
    kind: str = TimelineEntry.Kind.EDIT,
    text: str = "",
) -> None:
    """Change a locked incident. With nothing new and nothing to say, nothing is written."""
    stored = values_of(incident)
    if not can_reach_other_runs(stored) and "limited_to_runs" not in changes:
        changes = {**changes, "limited_to_runs": limit_for({**stored, **changes})}
    before = {
        field: stored[field] if field in stored else getattr(incident, field) for field in changes
    }
    changed = {field: new for field, new in changes.items() if new != before[field]}
    if not changed and not text:
        return
    for field, new in changed.items():
        if field == "run":
            incident.run = ensure_run(new, incident.fleet) if new else None
            incident.fleet = incident.run.fleet if incident.run else incident.fleet
        elif field != "nodes":
            setattr(incident, field, new)
    check_incident(incident, changed)
    if changed.keys() & {"cause", "occurred_at", "run"}:
        incident.budgets = FleetBudgets(incident.fleet).for_cause(
            incident.cause, incident.occurred_at
        )
    settle_status(incident)
    incident.version += 1
    incident.save()
    dropped = link_nodes(incident, changed["nodes"]) if "nodes" in changed else []
    if changed.get("cause") == "sdc":
        # Only a person clears a node of corruption, whatever cleared it of the earlier cause.
        cleared = incident.node_links.filter(cleared_by=SYSTEM_ACTOR, holds=True)
        cleared.update(cleared_by="", out_since=None)
    incident.timeline.create(
        kind=kind,
        actor=actor,
        text=text,
        changes={field: [as_json(before[field]), as_json(new)] for field, new in changed.items()},
        version=incident.version,
    )
    new_recovery = "recovered_at" in changed and before["recovered_at"] is None
    # With a text it is a report or a merge, which may have changed the links themselves.
    only_words = not text and changed.keys() <= _WORDS
    announce(
        incident, actor=actor, dropped=dropped, new_recovery=new_recovery, only_words=only_words
    )


def settle_status(incident: Incident) -> None:
    """A standing incident is resolved exactly when it has recovered."""
    if incident.source == Incident.Source.IMPORT and incident.status == Incident.Status.RESOLVED:
        # History often says that a fault is over without saying when.
        return
    if incident.status in Incident.STANDING:
        recovered = incident.recovered_at is not None
        incident.status = Incident.Status.RESOLVED if recovered else Incident.Status.OPEN


def link_nodes(incident: Incident, names: list[str], *, hold: bool = True) -> list[int]:
    """Make these the incident's nodes. Returns the ids of the nodes that were dropped."""
    ids, unknown = ensure_node_ids(names, incident.fleet)
    wanted, made = set(ids.values()), {ids[name] for name in unknown}
    linked = set(incident.node_links.values_list("node_id", flat=True))
    dropped = sorted(linked - wanted)
    for batch in batched(dropped):
        incident.node_links.filter(node_id__in=batch).delete()
    IncidentNode.objects.bulk_create(
        IncidentNode(
            incident_id=incident.id, node_id=node_id, holds=hold, made_node=node_id in made
        )
        for node_id in sorted(wanted - linked)
    )
    return dropped


def add_links(incident: Incident, names: list[str]) -> dict[int, str]:
    """Add to the incident's nodes, without reading the others. Returns the new names, by id."""
    ids, unknown = ensure_node_ids(names, incident.fleet)
    new = {node_id: name for name, node_id in ids.items()}
    for batch in batched([node_id for node_id, name in new.items() if name not in unknown]):
        for node_id in incident.node_links.filter(node__in=batch).values_list("node", flat=True):
            del new[node_id]
    IncidentNode.objects.bulk_create(
        IncidentNode(incident_id=incident.id, node_id=node_id, made_node=name in unknown)
        for node_id, name in new.items()
    )
    return new


def announce(
    incident: Incident,
    *,
    actor: str,
    created: bool = False,
    dropped: list[int] | None = None,
    new_recovery: bool = False,
    only_words: bool = False,
) -> None:
    """Let the nodes, the search index and the registry follow a change, then tell people."""
    if not only_words:
        node_state.follow_incident(
            incident, dropped=dropped or [], actor=actor, new_recovery=new_recovery
        )
    reindex(incident)
    incident_changed.send(Incident, incident=incident, created=created)
    # Last, since the registry may have just marked it as part of a game day.
    tell_of_change(incident, created)
