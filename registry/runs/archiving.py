"""Archiving a run, which ends its drills, scrubs and alerts. Its records and files stay."""

from django.db import transaction
from django.utils import timezone

from kb.models.run import Run
from registry.drills.finishing import cancel_drill
from registry.models.drill import UNFINISHED
from registry.models.policy import RunEvent
from registry.reliability import changes
from trainkeep_site.core.locks import lock_history


@transaction.atomic
def archive(run: Run, *, actor: str) -> None:
    lock_history()
    if Run.objects.filter(pk=run.pk, archived_at=None).update(archived_at=timezone.now()):
        RunEvent.objects.create(run=run, actor=actor, kind="archived", text="Archived the run.")
        changes.note_run(run)
    run.refresh_from_db(fields=["archived_at"])
    for drill in run.drills.filter(status__in=UNFINISHED):
        cancel_drill(drill, actor=actor)
