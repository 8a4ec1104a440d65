"""Make an import's corrections to the incidents on record, or take them back."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from kb.fleet import node_state
from kb.fleet.budgets import FleetBudgets
from kb.fleet.inventory import ensure_nodes, ensure_run
from kb.importers.corrections import FIELDS, changed, to_json, values_of
from kb.importers.matching import Known, load_known
from kb.incidents.history import past_link
from kb.incidents.storing import settle_status
from kb.models.imports import Import, ImportCorrection
from kb.models.incident import Incident, IncidentNode, IncidentTerms, TimelineEntry
from kb.search.index import reindex, terms_of
from kb.signals import incident_changed
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.names import SYSTEM_ACTOR

_STEP = 50
_SEARCHED = frozenset({"title", "cause", "root_cause", "recovery_action", "run", "nodes"})


@dataclass
class _Edit:
    known: Known
    incident: Incident
    # JSON values by field: all of them from before, and those that change.
    old: dict[str, Any]
    new: dict[str, Any]

    @property
    def nodes(self) -> dict[str, str | None]:
        return dict(self.new.get("nodes", self.old["nodes"]))

    @property
    def bears_on_taint(self) -> bool:
        return self.incident.cause in TAINTING_CAUSES or self.old["cause"] in TAINTING_CAUSES

    @property
    def shown(self) -> dict[str, list[Any]]:
        """As a timeline shows them."""
        pairs = {name: [self.old[name], new] for name, new in self.new.items()}
        pairs["nodes"] = [sorted(self.old["nodes"]), sorted(self.nodes)]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def correct(
    source: Import, derive_taint: Callable[[list[uuid.UUID]], object], *, undo: bool
) -> Iterator[None]:
    """Steps for `in_slices`. A value that someone has changed meanwhile stays as it is."""
    due = source.corrections.filter(applied=undo).order_by("-id" if undo else "id")
    actor = source.undone_by if undo else source.created_by
    text = f"{actor} undid {source}." if undo else f"Corrected by {source}, of {actor}."
    while corrections := list(due[:_STEP]):
        if edits := _edits(corrections, undo):
            _store(edits, actor, text)
            derive_taint([edit.incident.id for edit in edits if edit.bears_on_taint])
        done = ImportCorrection.objects.filter(id__in=[one.pk for one in corrections])
        done.delete() if undo else done.update(applied=True)
        yield


def _edits(corrections: list[ImportCorrection], undo: bool) -> list[_Edit]:
    found = load_known(Incident.objects.filter(id__in=[one.incident_id for one in corrections]))
    edits: dict[uuid.UUID, _Edit] = {}
    for correction in corrections:
        if not (known := found.get(correction.incident_id)):
            continue
        values = values_of(known.incident, known.nodes, known.run)
        old = {name: to_json(value) for name, value in values.items()}
        edit = edits.setdefault(known.incident.id, _Edit(known, known.incident, old, {}))
        for name, pair in correction.changes.items():
            expected, wanted = reversed(pair) if undo else pair
            if edit.new.get(name, old[name]) == expected:
                edit.new[name] = wanted
    return [
        _Edit(edit.known, incident, edit.old, edit.new)
        for edit in edits.values()
        if edit.new and (incident := changed(edit.incident, edit.new))
    ]


def _store(edits: list[_Edit], actor: str, text: str) -> None:
    for edit in edits:
        incident = edit.incident
        if "run" in edit.new:
            incident.run = ensure_run(edit.new["run"], incident.fleet) if edit.new["run"] else None
        if "cause" in edit.new:
            budgets = FleetBudgets(incident.fleet)
            incident.budgets = budgets.for_cause(incident.cause, incident.occurred_at)
        settle_status(incident)
        incident.version += 1
    # An upsert, as `bulk_update` takes twenty times as long.
    Incident.objects.bulk_create(
        [edit.incident for edit in edits],
        update_conflicts=True,
        unique_fields=["id"],
        update_fields=[*FIELDS, "run", "budgets", "version"],
    )
    _store_links([edit for edit in edits if "nodes" in edit.new], actor)
    _store_terms([edit for edit in edits if edit.shown.keys() & _SEARCHED])
    TimelineEntry.objects.bulk_create(
        TimelineEntry(
            incident_id=edit.incident.id,
            kind=TimelineEntry.Kind.NOTE,
            actor=SYSTEM_ACTOR,
            text=text,
            changes=edit.shown,
            version=edit.incident.version,
        )
        for edit in edits
    )
    for edit in edits:
        incident = edit.incident
        if edit.known.holds:
            linked = incident.node_links.values_list("node_id", flat=True)
            node_state.settle_states(linked, actor=actor, reason=text, incident=incident)
            incident_changed.send(Incident, incident=incident, created=False)


def _store_links(edits: list[_Edit], actor: str) -> None:
    node_ids: dict[str, int] = {}
    for fleet_id, edit in {edit.incident.fleet_id: edit for edit in edits}.items():
        names = sorted({n for one in edits if one.incident.fleet_id == fleet_id for n in one.nodes})
        nodes = ensure_nodes(names, edit.incident.fleet)
        node_ids |= {name: node.id for name, node in zip(names, nodes, strict=True)}
    links = []
    for edit in edits:
        wanted = {node_ids[name]: at for name, at in edit.nodes.items()}
        if edit.old["nodes"].keys() - edit.nodes.keys():
            edit.incident.node_links.exclude(node__in=wanted).delete()
        same = {node_ids[name] for name, _ in edit.nodes.items() & edit.old["nodes"].items()}
        links += [
            past_link(edit.incident, node_id, datetime.fromisoformat(at) if at else None, actor)
            for node_id, at in wanted.items()
            if node_id not in same
        ]
    IncidentNode.objects.bulk_create(
        links,
        update_conflicts=True,
        unique_fields=["incident", "node"],
        update_fields=["cleared_at", "cleared_by"],
    )


def _store_terms(edits: list[_Edit]) -> None:
    entries = TimelineEntry.objects.filter(incident__in=[edit.incident.id for edit in edits])
    with_more = set(entries.exclude(kind="note").values_list("incident", flat=True))
    IncidentTerms.objects.bulk_create(
        [
            IncidentTerms(incident_id=edit.incident.id, terms=terms_of(edit.incident, edit.nodes))
            for edit in edits
        ],
        update_conflicts=True,
        unique_fields=["incident"],
        update_fields=["terms"],
    )
    for edit in edits:
        if edit.incident.id in with_more:
            reindex(edit.incident)
