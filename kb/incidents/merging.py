"""Merging two incidents that are the same fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.fleet.budgets import PHASE_ENDS
from kb.incidents.combining import Account, account_of, combine, obstacle
from kb.incidents.nearby import nearby_attempts
from kb.incidents.storing import announce, apply_changes, as_json, lock, values_of
from kb.models.assignment import Assignment
from kb.models.incident import Incident, IncidentNode, Merge, TimelineEntry
from kb.notifications import hand_over
from trainkeep.causes import CAUSES, TAINTING_CAUSES
from trainkeep_site.core.bulk import save_fields
from trainkeep_site.core.errors import Conflict

# What a link says of its node's outage.
OUTAGE_FIELDS = ("cleared_at", "cleared_by", "holds", "out_since", "excluded_at")
# The relations whose rows go over to the incident that is kept, each with its field.
HANDED_OVER = {
    "evidence": "incident",
    "reports": "incident",
    "spreads": "incident",
    "merged": "merged_into",
}


class _LosesTaint(Exception):
    pass


@transaction.atomic
def merge_incidents(duplicate: Incident, *, into: Incident, actor: str) -> Incident:
    """Merge into `into`, which gets the times, nodes, text, evidence and taint of both."""
    if duplicate.id == into.id:
        raise ValidationError({"into": "An incident cannot be merged into itself."})
    duplicate, into = lock(duplicate), lock(into)
    if duplicate.merged_into_id == into.id:
        return into
    for one in (duplicate, into):
        if one.status not in Incident.STANDING:
            raise Conflict(f"“{one.title}” is {one.status}, so it cannot take part in a merge.")
    kept, added = (account_of(one, values_of(one)) for one in (into, duplicate))
    if reason := _obstacle(kept, added, same_training=_in_same_training(into, duplicate)):
        raise Conflict(f"These incidents cannot be merged. {reason}")

    tainted = _tainted_by(into) | _tainted_by(duplicate)
    # The earliest times are the true ones, unless a window of suspicion rests on the later.
    for earliest in (True, False):
        values = combine(kept, added, earliest=earliest)
        values |= _rest_of_both(values, kept, added)
        values["game_day"] = into.game_day and duplicate.game_day
        try:
            with transaction.atomic():
                merged = _merge(lock(duplicate), lock(into), values, actor)
                if not tainted <= _tainted_by(merged):
                    raise _LosesTaint
        except _LosesTaint:
            continue
        return merged
    raise Conflict("These incidents cannot be merged. Together they would taint less than apart.")


@contextmanager
def previewed_merge(duplicate: Incident, *, into: Incident, actor: str) -> Iterator[Incident]:
    """The incident that a merge would leave, for as long as the block lasts. Nothing is kept."""
    with transaction.atomic():
        yield merge_incidents(duplicate, into=into, actor=actor)
        transaction.set_rollback(True)


def fold_into(duplicate: Incident, into: Incident, *, actor: str) -> dict[str, list[str]]:
    """Hand a locked incident's evidence, comments and reports to another, and retire it.

    Returns the keys of the rows that the other was given, by their relation.
    """
    given = {}
    for relation, field in HANDED_OVER.items():
        rows = getattr(duplicate, relation)
        given[relation] = [str(key) for key in rows.values_list("pk", flat=True)]
        rows.update(**{field: into})
    # Copied, since a timeline is only ever added to.
    said = duplicate.timeline.filter(
        kind__in=[TimelineEntry.Kind.COMMENT, TimelineEntry.Kind.NOTE, TimelineEntry.Kind.REPORT]
    )
    copies = TimelineEntry.objects.bulk_create(
        TimelineEntry(
            incident=into, kind=entry.kind, at=entry.at, actor=entry.actor, text=entry.text
        )
        for entry in said
    )
    duplicate.merged_into = into
    apply_changes(
        duplicate,
        {"status": Incident.Status.MERGED},
        actor=actor,
        text=f"Merged into “{into.title}”.",
    )
    announce(into, actor=actor)
    return given | {"timeline": [str(entry.id) for entry in copies]}


def join_links(kept: IncidentNode, other: IncidentNode) -> None:
    """Make one of two outages of a node, which lasts until the later of their ends."""
    if _join_outages(kept, other):
        kept.save()


def _join_outages(kept: IncidentNode, other: IncidentNode) -> bool:
    """Returns whether `kept` has changed. It is not saved."""
    before = outage_of(kept)
    if other.out_since and not kept.out_since and kept.incident.cause != "sdc":
        kept.out_since = other.out_since
        kept.cleared_at, kept.cleared_by = other.cleared_at, other.cleared_by
    elif kept.cleared_at and (not other.cleared_at or other.cleared_at > kept.cleared_at):
        kept.cleared_at, kept.cleared_by = other.cleared_at, other.cleared_by
        if kept.out_since and not other.out_since:
            kept.out_since = None
    kept.holds |= other.holds
    kept.excluded_at = kept.excluded_at or other.excluded_at
    is_vouched_for = kept.made_node and not other.made_node
    kept.made_node &= other.made_node
    return is_vouched_for or outage_of(kept) != before


def outage_of(link: IncidentNode) -> list[Any]:
    return [as_json(getattr(link, field)) for field in OUTAGE_FIELDS]


def state_of(incident: Incident, fields: list[str]) -> dict[str, Any]:
    """These fields as JSON, with the run by its name."""
    values = {field: as_json(getattr(incident, field)) for field in fields}
    return values | ({"run": incident.run and incident.run.name} if "run" in fields else {})


def _merge(duplicate: Incident, into: Incident, values: dict[str, Any], actor: str) -> Incident:
    fields = [field for field in values if field != "nodes"]
    before, links_before = state_of(into, fields), _outages(into)
    _take_links(into, duplicate, values["cause"])
    for phase in PHASE_ENDS:
        hand_over("budget_overrun", f"{duplicate.id}:{phase}", f"{into.id}:{phase}")
    owner = _take_assignment(into, duplicate)
    apply_changes(into, values, actor=actor, text=f"Merged “{duplicate.title}” into this.")
    rows = fold_into(duplicate, into, actor=actor)
    Merge.objects.create(
        duplicate=duplicate,
        into=into,
        fields=_differences(before, state_of(into, fields)),
        links=_differences(links_before, _outages(into)),
        rows=rows | {"assignment": owner},
    )
    return into


def _take_assignment(into: Incident, duplicate: Incident) -> list[str]:
    """Whoever had the duplicate in hand has the other, if nobody does. Returns them, or nobody."""
    given = Assignment.objects.filter(incident=duplicate).first()
    if given is None or Assignment.objects.filter(incident=into).exists():
        return []
    given.incident_id = into.id
    given.save(force_insert=True)
    return [given.owner, given.acknowledged_by]


def _outages(incident: Incident) -> dict[str, Any]:
    rows = incident.node_links.values_list("node", *OUTAGE_FIELDS)
    return {str(node_id): list(map(as_json, outage)) for node_id, *outage in rows}


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [before.get(key), new] for key, new in after.items() if before.get(key) != new}


def _obstacle(kept: Account, added: Account, *, same_training: bool) -> str | None:
    # A merge keeps every node, and not only those that a report blames.
    for one, other in ((kept, added), (added, kept)):
        if one["cause"] == "sdc" and not one["nodes"] and other["nodes"]:
            return "Naming a node would move the sdc incident's window. Name it there first."
    return obstacle(kept, added, same_training=same_training)


def _in_same_training(first: Incident, second: Incident) -> bool:
    """Whether one window can stand for both: that of their nodes, or of their one attempt."""
    if not {first.cause, second.cause} <= TAINTING_CAUSES:
        return False
    found = [
        {
            attempt.id
            for attempt in nearby_attempts(
                run_id=one.run_id, attempt_id=one.attempt_id, nodes=[], at=one.occurred_at
            )
        }
        for one in (first, second)
    ]
    on_nodes = all(one.cause == "sdc" and one.node_links.exists() for one in (first, second))
    return on_nodes or found[0] == found[1]


def _rest_of_both(values: Account, kept: Account, added: Account) -> dict[str, Any]:
    """An incident has one cause and one remedy. The other's are kept in its words."""
    causes = {kept["cause"], added["cause"]} - {values["cause"], "unknown"}
    remedies = {kept["remedy"], added["remedy"]} - {values["remedy"], ""}
    root_cause = [values["root_cause"], *(f"Also reported as: {CAUSES[one]}." for one in causes)]
    action = [values["recovery_action"], *(f"{Incident.Remedy(one).label}." for one in remedies)]
    is_fault = Incident.Kind.UNPLANNED in (kept["kind"], added["kind"])
    return {
        "title": kept["title"],
        "kind": Incident.Kind.UNPLANNED if is_fault else kept["kind"],
        "nodes": sorted({*kept["nodes"], *added["nodes"]}),
        "root_cause": "\n\n".join(filter(None, root_cause)),
        "recovery_action": "\n\n".join(filter(None, action)),
    }


def _tainted_by(incident: Incident) -> set[Any]:
    # The registry adds this relation.
    rows = Incident.objects.filter(id=incident.id).values_list("taints__checkpoint", flat=True)
    return set(rows) - {None}


def _take_links(into: Incident, duplicate: Incident, cause: str) -> None:
    """Carry over when nodes were cleared. Only a clearance of corruption counts for corruption."""
    own = {link.node_id: link for link in into.node_links.all()}
    taken = {link.node_id: link for link in duplicate.node_links.all()}
    changed, uncleared = set(), IncidentNode()
    for one, links, others in ((into, own, taken), (duplicate, taken, own)):
        for node_id, link in links.items() if cause == "sdc" != one.cause else ():
            accused = others.get(node_id, uncleared)
            link.cleared_at, link.cleared_by = accused.cleared_at, accused.cleared_by
            link.out_since = None
            if one is into:
                changed.add(node_id)
    for node_id in own.keys() & taken.keys():
        if _join_outages(own[node_id], taken.pop(node_id)):
            changed.add(node_id)
    save_fields([own[node_id] for node_id in changed], [*OUTAGE_FIELDS, "made_node"])
    for link in taken.values():
        link.pk, link.incident = None, into
    IncidentNode.objects.bulk_create(taken.values())
