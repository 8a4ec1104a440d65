"""What a row changes in the incident that it stands for. It overwrites no one's edit."""

import copy
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.core.exceptions import ValidationError

from kb.fleet.budgets import TIMES
from kb.importers.matching import Known
from kb.incidents.history import REPAIR_UNKNOWN, PastIncident
from kb.incidents.rules import WINDOW, check_incident
from kb.incidents.storing import as_json
from kb.models.incident import Incident, TimelineEntry
from trainkeep_site.core.names import SYSTEM_ACTOR

FIELDS = (
    *("title", "kind", "cause", "status", "attempt_id", "step", *TIMES, *WINDOW, "taints_nothing"),
    *("root_cause", "recovery_action", "remedy", "timeout_only", "game_day", "details"),
)
# {field: [old, new]}, as JSON.
Changes = dict[str, list[Any]]


def values_of(incident: Incident, nodes: Any, run: str) -> dict[str, Any]:
    return {name: getattr(incident, name) for name in FIELDS} | {"nodes": nodes, "run": run}


def to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: as_json(one) for name, one in value.items()}
    return as_json(value)


def differences(record: PastIncident, known: Known, *, erases: bool) -> dict[str, Any]:
    """The row's values that the incident lacks. An empty cell says nothing, unless it `erases`."""
    old = values_of(known.incident, known.nodes, known.run)
    new = values_of(record.incident, record.nodes, record.run)
    if new == old or Incident.Status.MERGED in (old["status"], new["status"]):
        return {}
    if not erases:
        new = _stated(new, old)
    return {name: value for name, value in new.items() if value != old[name]}


def edited_fields(incidents: Iterable[Incident]) -> dict[uuid.UUID, set[str]]:
    """What people and live reports have changed. An import's own corrections are only notes."""
    edited: dict[uuid.UUID, set[str]] = defaultdict(set)
    entries = TimelineEntry.objects.filter(incident__in=[one.id for one in incidents])
    own = entries.exclude(kind=TimelineEntry.Kind.NOTE, actor=SYSTEM_ACTOR)
    for key, kind, changes in own.values_list("incident", "kind", "changes"):
        # A note is left by clearing or swapping a node.
        if kind == TimelineEntry.Kind.NOTE or "recovered_at" in changes:
            edited[key].add("nodes")
        edited[key].update(changes)
    return edited


def allowed(wanted: dict[str, Any], known: Known, edited: set[str] | None) -> Changes:
    """The changes that may be made. With None for `edited`, it only gains the ends it lacked."""
    old = values_of(known.incident, known.nodes, known.run)
    if edited is None:
        new = {name: wanted[name] for name in TIMES if name in wanted and old[name] is None}
        if new.get("recovered_at") and old["status"] == Incident.Status.OPEN:
            new["status"] = Incident.Status.RESOLVED
    else:
        new = {name: value for name, value in wanted.items() if name not in edited}
    if "nodes" in wanted and (edited is None or "nodes" in edited or known.holds):
        new["nodes"] = {name: at or wanted["nodes"].get(name) for name, at in known.nodes.items()}
    changes = {name: [to_json(old[name]), to_json(new[name])] for name in new}
    changes = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    return changes if changed(known.incident, {n: new for n, (_, new) in changes.items()}) else {}


def changed(incident: Incident, values: dict[str, Any]) -> Incident | None:
    """A copy with these JSON values, or None if they do not fit with its others."""
    result = copy.copy(incident)
    for name in values.keys() & FIELDS:
        setattr(result, name, Incident._meta.get_field(name).to_python(values[name]))  # type: ignore[union-attr]
    try:
        check_incident(result)
    except ValidationError:
        return None
    return result


def _stated(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    stated = {name: value for name, value in new.items() if value or type(value) is int}
    details = old["details"] | new["details"]
    if new["cause"] == "unknown" and "cause_as_written" not in new["details"]:
        del stated["cause"]
        if new["kind"] == Incident.Kind.UNPLANNED:
            del stated["kind"]
    elif new["cause"] != old["cause"] and "cause_as_written" not in new["details"]:
        details.pop("cause_as_written", None)
    if (new["status"], old["status"]) == (Incident.Status.OPEN, Incident.Status.RESOLVED):
        del stated["status"]

    nodes = new["nodes"]
    knew_repair = REPAIR_UNKNOWN not in old["details"] and any(old["nodes"].values())
    if REPAIR_UNKNOWN in new["details"] and knew_repair:
        nodes = dict.fromkeys(nodes)
        del details[REPAIR_UNKNOWN]
    elif REPAIR_UNKNOWN not in new["details"] and any(nodes.values()):
        details.pop(REPAIR_UNKNOWN, None)
    if nodes:
        stated["nodes"] = {name: at or old["nodes"].get(name) for name, at in nodes.items()}
    return stated | {"details": details}
