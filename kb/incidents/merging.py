"""Merging two incidents that a person has found to be the same fault."""

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.fleet.budgets import PHASE_ENDS
from kb.incidents.combining import account_of, combine, obstacle
from kb.incidents.storing import announce, apply_changes, lock, values_of
from kb.models.incident import Incident, TimelineEntry
from kb.notifications import hand_over
from trainkeep_site.core.errors import Conflict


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
    if reason := obstacle(kept, added):
        raise Conflict(f"These incidents cannot be merged. {reason}")

    values = combine(kept, added)
    values["title"] = into.title
    if values["cause"] != "sdc":
        values["nodes"] = sorted({*kept["nodes"], *added["nodes"]})
    _take_links(into, duplicate, values["nodes"])
    for phase in PHASE_ENDS:
        hand_over("budget_overrun", f"{duplicate.id}:{phase}", f"{into.id}:{phase}")
    apply_changes(into, values, actor=actor, text=f"Merged “{duplicate.title}” into this.")
    fold_into(duplicate, into, actor=actor)
    return into


def fold_into(duplicate: Incident, into: Incident, *, actor: str) -> None:
    """Hand a locked incident's evidence, comments and reports to another, and retire it."""
    duplicate.evidence.update(incident=into)
    duplicate.reports.update(incident=into)
    duplicate.merged.update(merged_into=into)
    # Copied, since a timeline is only ever added to.
    said = duplicate.timeline.filter(
        kind__in=[TimelineEntry.Kind.COMMENT, TimelineEntry.Kind.NOTE, TimelineEntry.Kind.REPORT]
    )
    TimelineEntry.objects.bulk_create(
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


def _take_links(into: Incident, duplicate: Incident, names: list[str]) -> None:
    """Carry over when nodes were cleared. A node that both name is down until the later time."""
    own = {link.node_id: link for link in into.node_links.all()}
    wanted = set(names)
    for link in duplicate.node_links.select_related("node"):
        twin = own.get(link.node_id)
        if twin is None:
            if link.node.name in wanted:
                link.pk, link.incident = None, into
                link.save(force_insert=True)
        elif twin.cleared_at and (
            not link.cleared_by or not link.cleared_at or link.cleared_at > twin.cleared_at
        ):
            twin.cleared_at, twin.cleared_by = link.cleared_at, link.cleared_by
            twin.holds |= link.holds
            twin.save()
