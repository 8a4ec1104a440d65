"""Taking apart what turned out to be two faults: undoing a merge, and splitting nodes off."""

import uuid
from collections.abc import Iterable
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.fleet.inventory import current_names, node_names
from kb.incidents.editing import stamp_progress
from kb.incidents.merging import HANDED_OVER, OUTAGE_FIELDS, outage_of, state_of
from kb.incidents.rules import MAX_TITLE_LENGTH, names_any
from kb.incidents.spreading import narrow
from kb.incidents.storing import announce, apply_changes, lock, values_of
from kb.incidents.timeline import was_retitled
from kb.models.alert import Alert
from kb.models.assignment import Assignment
from kb.models.incident import Incident, IncidentNode, Merge, TimelineEntry
from trainkeep import hostlist
from trainkeep.causes import CAUSES, TAINTING_CAUSES
from trainkeep_site.core.batches import batched
from trainkeep_site.core.bulk import save_fields
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.names import SYSTEM_ACTOR

_LATER_TIMES = ("detected_at", "localized_at", "restarted_at", "recovered_at")


@transaction.atomic
def undo_merge(duplicate: Incident, *, actor: str) -> Incident:
    """Bring a merged incident back. The other keeps what was changed in it since the merge."""
    duplicate = lock(duplicate)
    if duplicate.merged_into is None:
        raise Conflict("This incident is not merged into another.")
    merge = Merge.objects.filter(duplicate=duplicate).first()
    if merge is None:
        raise Conflict("What this merge changed is not on record, so it cannot be undone.")
    into = lock(merge.into)
    if into.status == Incident.Status.MERGED:
        raise Conflict(f"“{into.title}” has been merged into another since. Undo that first.")
    later = Merge.objects.filter(into=into, id__gt=merge.id).select_related("duplicate")
    # Its record of what `into` was would still hold this one's values.
    if clash := next((one for one in later if one.fields.keys() & merge.fields.keys()), None):
        raise Conflict(f"“{clash.duplicate.title}” was merged in later. Undo that first.")

    for relation, field in HANDED_OVER.items():
        for batch in batched(merge.rows[relation]):
            getattr(into, relation).filter(pk__in=batch).update(**{field: duplicate})
    for batch in batched(merge.rows["timeline"]):
        into.timeline.filter(pk__in=batch).delete()
    if given := merge.rows.get("assignment"):
        Assignment.objects.filter(incident=into, owner=given[0], acknowledged_by=given[1]).delete()
    # This one stands again before the other lets go, so that no taint or node is free in between.
    duplicate.merged_into, duplicate.kept_apart = None, True
    was = duplicate.timeline.filter(changes__has_key="status").latest("version").changes["status"]
    text = f"Undid the merge into “{into.title}”."
    apply_changes(duplicate, {"status": was[0]}, actor=actor, text=text)
    if duplicate.run_id == into.run_id:
        # The job may have come back meanwhile, which only the other was told.
        stamps = {field: getattr(into, field) for field in ("restarted_at", "recovered_at")}
        known = {f: at for f, at in stamps.items() if at and at > merge.at}
        duplicate = stamp_progress(duplicate, actor=actor, **known)

    into.kept_apart = True
    changes = _unchanged_since(merge, into) | {"nodes": _restore_links(merge, into)}
    text = f"Undid the merge of “{duplicate.title}”."
    apply_changes(into, changes, actor=actor, text=text)
    merge.delete()
    return duplicate


def split_incident(
    incident: Incident,
    nodes: str | Iterable[str],
    *,
    actor: str,
    title: str = "",
    id: uuid.UUID | None = None,
) -> tuple[Incident, bool]:
    """Move some nodes, with their alerts, to an incident of their own that stopped no run."""
    asked = node_names(nodes)
    digest = request_digest({"incident": incident.id, "nodes": asked, "title": title})

    def create() -> Incident:
        whole, names = lock(incident), set(current_names(asked))
        links = _links_to_split(whole, names)
        part = _part_of(whole, title or _plain_title(whole, names))
        part.id, part.request_digest, part.created_by = id or uuid.uuid4(), digest, actor
        part.save(force_insert=True)
        text = f"Split off from “{whole.title}” ({whole.id})."
        part.timeline.create(kind=TimelineEntry.Kind.CREATED, actor=actor, text=text)
        for link in links:
            link.pk, link.incident = None, part
        IncidentNode.objects.bulk_create(links)
        for batch in batched(names):
            alerts = Alert.objects.filter(incident__in=[whole, *whole.merged.all()], host__in=batch)
            whole.reports.filter(key__in=alerts.values("key")).update(incident=part)
            alerts.update(incident=part)
        announce(part, actor=actor)
        rest = [name for name in values_of(whole)["nodes"] if name not in names]
        text = f"Split “{part.title}” ({part.id}) off."
        apply_changes(whole, {"nodes": rest}, actor=actor, text=text)
        narrow(whole, names)
        _retitle(whole, names, rest)
        return part

    return create_once(Incident, id, digest, create)


def _retitle(whole: Incident, moved: set[str], rest: list[str]) -> None:
    """A title that a report gave must not name a node that has left. A person's words stay."""
    is_stated = whole.source in (Incident.Source.MANUAL, Incident.Source.API)
    if names_any(whole.title, moved) and not is_stated and not was_retitled(whole):
        changes = {"title": _plain_title(whole, rest)}
        apply_changes(whole, changes, actor=SYSTEM_ACTOR, kind=TimelineEntry.Kind.REPORT)


def _plain_title(whole: Incident, names: Iterable[str]) -> str:
    return f"{CAUSES[whole.cause]} on {hostlist.compress(names)}"[:MAX_TITLE_LENGTH]


def _unchanged_since(merge: Merge, into: Incident) -> dict[str, Any]:
    """The earlier values of the fields that are still as the merge left them."""
    now = state_of(into, list(merge.fields))
    return {
        field: old if field == "run" else _read(Incident, field, old)
        for field, (old, new) in merge.fields.items()
        if now[field] == new
    }


def _restore_links(merge: Merge, into: Incident) -> list[str]:
    """Returns the names of the nodes that stay."""
    staying, restored, heirs = [], [], _later_merges_by_node(merge)
    for link in into.node_links.select_related("node"):
        key = str(link.node_id)
        old, new = merge.links.get(key, ([], None))
        if heir := new and heirs.get(link.node_id):
            # That one names the node too, so it is now the one that brought it.
            heir.links[key] = [old, outage_of(link)]
        elif old is None:
            continue
        elif outage_of(link) == new:
            for field, value in zip(OUTAGE_FIELDS, old, strict=True):
                setattr(link, field, _read(IncidentNode, field, value))
            restored.append(link)
        staying.append(link.node.name)
    save_fields(restored, list(OUTAGE_FIELDS))
    save_fields(list(set(heirs.values())), ["links"])
    return sorted(staying)


def _later_merges_by_node(merge: Merge) -> dict[int, Merge]:
    """For each node, the first merge after this one whose incident names it."""
    later = Merge.objects.filter(into=merge.into_id, id__gt=merge.id)
    by_id = later.in_bulk()
    named = later.order_by("-id").values_list("duplicate__node_links__node", "id")
    return {node_id: by_id[key] for node_id, key in named if node_id}


def _read(model: Any, field: str, value: Any) -> Any:
    return model._meta.get_field(field).to_python(value)


def _links_to_split(whole: Incident, names: set[str]) -> list[IncidentNode]:
    if whole.status not in Incident.STANDING:
        raise Conflict(f"This incident is {whole.status}, so it cannot be split.")
    if whole.cause in TAINTING_CAUSES:
        raise Conflict("Its taint rests on its nodes. Log another incident, then edit this one.")
    links = {link.node.name: link for link in whole.node_links.select_related("node")}
    if strangers := names - links.keys():
        raise ValidationError({"nodes": f"Not in this incident: {hostlist.compress(strangers)}."})
    if not names or len(names) == len(links):
        raise ValidationError({"nodes": "Name some of its nodes, and leave at least one."})
    return [links[name] for name in names]


def _part_of(whole: Incident, title: str) -> Incident:
    same = ["kind", "cause", "fleet", "signature", "advice", "budgets", "limited_to_runs", "source"]
    same += ["occurred_at", "status", "game_day", "demo", *_LATER_TIMES]
    part = Incident(**{field: getattr(whole, field) for field in same})
    part.title, part.kept_apart = " ".join(title.split())[:MAX_TITLE_LENGTH] or whole.title, True
    if whole.run_id:
        # The restart was the job's, which stays with the whole.
        part.restarted_at = None
        if whole.node_links.filter(cleared_at=None).exists():
            part.recovered_at, part.status = None, Incident.Status.OPEN
    return part
