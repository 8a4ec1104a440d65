"""The one place where a checkpoint's taint changes."""

import uuid

from django.core.exceptions import PermissionDenied
from django.db.models import Exists, OuterRef

from kb.incidents import add_note
from kb.models.incident import Incident
from kb.models.run import Run
from registry import follow_ups
from registry.checkpoints import metrics
from registry.models.checkpoint import Checkpoint
from registry.models.taint import Taint
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.names import SYSTEM_ACTOR
from trainkeep_site.core.text import counted


def replace_taint(incident: Incident, wanted: set[uuid.UUID]) -> None:
    """Make these the checkpoints that the incident taints."""
    stored = set(Taint.objects.filter(incident=incident).values_list("checkpoint", flat=True))
    store_taint(incident, added=wanted - stored, lifted=stored - wanted)


def store_taint(incident: Incident, *, added: set[uuid.UUID], lifted: set[uuid.UUID]) -> None:
    """Refuses a change that the caller of this request has no right to bring about."""
    caller = authority.current()
    if lifted and not caller.is_oncall:
        checkpoints = counted(len(lifted), "checkpoint")
        if not caller.reports_new_fact:
            raise PermissionDenied(
                f"This would lift the taint of {checkpoints}, which takes the oncall role."
            )
        text = f"A report that arrived late moved this incident's taint off {checkpoints}."
        add_note(incident, text, actor=SYSTEM_ACTOR)

    for batch in batched(lifted):
        Taint.objects.filter(incident=incident, checkpoint__in=batch).delete()
    new = [Taint(incident=incident, checkpoint_id=key) for key in added]
    Taint.objects.bulk_create(new, batch_size=5_000)

    run_ids: set[int] = set()
    for batch in batched(added | lifted):
        changed = Checkpoint.objects.filter(id__in=batch)
        changed.update(tainted=Exists(Taint.objects.filter(checkpoint=OuterRef("pk"))))
        metrics.follow_safety(batch)
        run_ids.update(changed.values_list("run", flat=True))
    runs = Run.objects.in_bulk(run_ids).values()
    caller.require_runs((run.name for run in runs), "change the taint of another run")
    for run in runs:
        follow_ups.safety_changed(run)
