"""The one place where a checkpoint's taint changes."""

import uuid

from django.db.models import Exists, OuterRef

from kb.batches import batched
from kb.models.incident import Incident
from kb.models.run import Run
from registry.models.checkpoint import Checkpoint
from registry.models.taint import Taint
from registry.signals import safety_changed


def replace_taint(incident: Incident, wanted: set[uuid.UUID]) -> None:
    """Make these the checkpoints that the incident taints."""
    stored = set(Taint.objects.filter(incident=incident).values_list("checkpoint", flat=True))
    store_taint(incident, added=wanted - stored, lifted=stored - wanted)


def store_taint(incident: Incident, *, added: set[uuid.UUID], lifted: set[uuid.UUID]) -> None:
    for batch in batched(lifted):
        Taint.objects.filter(incident=incident, checkpoint__in=batch).delete()
    new = [Taint(incident=incident, checkpoint_id=key) for key in added]
    Taint.objects.bulk_create(new, batch_size=5_000)

    run_ids: set[int] = set()
    for batch in batched(added | lifted):
        changed = Checkpoint.objects.filter(id__in=batch)
        changed.update(tainted=Exists(Taint.objects.filter(checkpoint=OuterRef("pk"))))
        run_ids.update(changed.values_list("run", flat=True))
    for run in Run.objects.in_bulk(run_ids).values():
        safety_changed.send(Run, run=run)
