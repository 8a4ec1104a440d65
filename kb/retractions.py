"""Taking back a comment or an attachment. Its content is erased, and the timeline says so."""

from typing import Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction

from kb.exports.markdown import moment
from kb.incidents import add_note
from kb.incidents.storing import lock_surviving
from kb.models.evidence import Evidence
from kb.models.incident import Incident, TimelineEntry
from kb.search.index import reindex
from trainkeep_site.accounts.models import Role

REMOVED = "(A comment that was removed.)"


def may_remove(caller: Any, author: str) -> bool:
    """`caller` is a user or a token. An admin may remove anyone's, such as a leaked secret."""
    is_author = caller.get_username() == author and caller.has_role(Role.TRAINER)
    return bool(is_author or caller.has_role(Role.ADMIN))


@transaction.atomic
def remove_comment(entry: TimelineEntry, *, caller: Any) -> None:
    """The entry stays, emptied, so that the request that made it cannot bring it back."""
    incident = lock_surviving(entry.incident)
    entry.refresh_from_db()
    _require_author(caller, entry.actor)
    if entry.kind == TimelineEntry.Kind.NOTE and entry.text == REMOVED:
        return
    if entry.kind != TimelineEntry.Kind.COMMENT:
        raise ValidationError("Only a comment can be removed from the timeline.")
    # A merge copies comments, with their time and author.
    copies = TimelineEntry.objects.filter(
        kind=entry.kind, at=entry.at, actor=entry.actor, text=entry.text
    )
    holders = list(Incident.objects.filter(id__in=copies.values("incident")))
    copies.update(kind=TimelineEntry.Kind.NOTE, text=REMOVED)
    note = f"Removed {entry.actor}'s comment of {moment(entry.at)}."
    add_note(incident, note, actor=caller.get_username())
    for holder in holders:
        reindex(holder)


@transaction.atomic
def remove_evidence(evidence: Evidence, *, caller: Any) -> None:
    """What a log taught the incident, such as its cause, stays."""
    incident = lock_surviving(evidence.incident)
    _require_author(caller, evidence.author)
    if Evidence.objects.filter(id=evidence.id).delete()[0]:
        what = f"the {evidence.kind} “{evidence.title}” ({evidence.digest})"
        if evidence.url and evidence.url.startswith(evidence.title):
            # It was given no title, so the timeline has its address, which is its content.
            what = f"a link ({evidence.digest})"
            TimelineEntry.objects.filter(
                incident__in=[incident, *incident.merged.all()],
                kind=TimelineEntry.Kind.EVIDENCE,
                actor=evidence.author,
                text=evidence.title,
            ).update(text="A link")
        note = f"Removed {what}, which {evidence.author} added at {moment(evidence.added_at)}."
        add_note(incident, note, actor=caller.get_username())
        reindex(incident)


def _require_author(caller: Any, author: str) -> None:
    if not may_remove(caller, author):
        raise PermissionDenied(f"Only its author, {author}, or an admin may remove it.")
