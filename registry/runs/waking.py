"""Taking a run out of the archive. It lies below `archiving`, since any report may call it."""

from datetime import datetime

from django.db import transaction

from kb.models.run import Run
from registry import follow_ups
from registry.models.policy import RunEvent
from trainkeep_site.core.names import SYSTEM_ACTOR


@transaction.atomic
def unarchive(run: Run, *, actor: str, why: str = "") -> None:
    if Run.objects.filter(pk=run.pk, archived_at__isnull=False).update(archived_at=None):
        text = f"Took the run out of the archive. {why}".strip()
        RunEvent.objects.create(run=run, actor=actor, kind="unarchived", text=text)
        follow_ups.safety_changed(run)
    run.archived_at = None


def note_training(run: Run, at: datetime) -> None:
    """A run that trains again must not do so without its alerts."""
    if run.archived_at and at > run.archived_at:
        unarchive(run, actor=SYSTEM_ACTOR, why="It is training again.")
