"""Comments and notes on an incident's timeline."""

import uuid

from kb.incidents.storing import lock_surviving
from kb.models.incident import Incident, TimelineEntry
from kb.search.index import reindex
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.names import SYSTEM_ACTOR
from trainkeep_site.core.text import clean_text


def add_comment(
    incident: Incident, text: str, *, actor: str, id: uuid.UUID | None = None
) -> tuple[TimelineEntry, bool]:
    """Add what a person or a trainer has to say. Returns the entry, and whether it is new."""
    text = clean_text(text, "text", required=True)
    digest = request_digest({"text": text})

    def create() -> TimelineEntry:
        target = lock_surviving(incident)
        entry = target.timeline.create(
            id=id or uuid.uuid4(),
            request_digest=digest,
            kind=TimelineEntry.Kind.COMMENT,
            actor=actor,
            text=text,
            version=target.version,
        )
        reindex(target)
        return entry

    return create_once(TimelineEntry, id, digest, create)


def add_note(incident: Incident, text: str, *, actor: str) -> TimelineEntry:
    """Record something that was done, such as swapping in a spare."""
    return incident.timeline.create(
        kind=TimelineEntry.Kind.NOTE,
        actor=actor,
        text=clean_text(text, "text"),
        version=incident.version,
    )


def is_untouched(incident: Incident) -> bool:
    """Whether all that is on record about it came from the service itself."""
    return not incident.timeline.exclude(actor=SYSTEM_ACTOR).exists()


def was_retitled(incident: Incident) -> bool:
    """Whether its title comes from an edit, and not from a report."""
    return incident.timeline.filter(kind=TimelineEntry.Kind.EDIT, changes__has_key="title").exists()
