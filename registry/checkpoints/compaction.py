"""Shrinks the records of deleted checkpoints, which stay for ever as the run's history.

What remains is enough for lineage and taint, and to know the files if they are restored.
"""

import json
import uuid
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from registry.checkpoints import removals
from registry.models.checkpoint import (
    GONE,
    Checkpoint,
    Copy,
    HostReport,
    LinkTarget,
    Manifest,
    Status,
)
from registry.models.verification import ScanPart
from trainkeep_site.core import jobs
from trainkeep_site.core.locks import lock_history

# In bytes of JSON. A list of up to about 20 files stays, since it tells more than `contents`.
_FILE_LIST_BYTES = 3000
_FINDINGS_BYTES = 1200
_HOSTS_KEPT = 4


def compact_soon() -> None:
    jobs.enqueue("compact_records")


def uncompacted() -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(status=Status.DELETED, compacted=False)


@transaction.atomic
def compact(checkpoint_id: uuid.UUID) -> None:
    """Does nothing while its files are still to be removed."""
    lock_history(shared=True)
    checkpoint = uncompacted().select_for_update(no_key=True).filter(id=checkpoint_id).first()
    if checkpoint is None:
        return
    copies = list(checkpoint.copies.defer("versions"))
    if removals.is_waiting(*copies):
        return

    for copy in copies:
        # Some hosts stay, since a copy with none is taken to lie on shared storage.
        hosts = dict(islice(copy.hosts.items(), _HOSTS_KEPT))
        Copy.objects.filter(id=copy.id).update(
            versions={}, hosts=hosts, findings=_worst(copy.findings)
        )
    HostReport.objects.filter(copy__in=copies).delete()
    ScanPart.objects.filter(copy__in=copies).delete()
    LinkTarget.objects.filter(copy__in=copies).delete()
    manifest = Manifest.objects.filter(checkpoint=checkpoint)
    if len(json.dumps(manifest.values_list("files", flat=True).first())) > _FILE_LIST_BYTES:
        manifest.update(files=[])
    checkpoint.compacted = not _is_awaited_as_baseline(checkpoint)
    if checkpoint.compacted:
        manifest.update(profile=None)
    checkpoint.findings = _worst(checkpoint.findings)
    checkpoint.save(update_fields=["compacted", "findings"])


def _is_awaited_as_baseline(checkpoint: Checkpoint) -> bool:
    """Whether a later checkpoint has yet to be compared with this one's tensor statistics."""
    if not Manifest.objects.filter(checkpoint=checkpoint, profile__isnull=False).exists():
        return False
    later = Checkpoint.objects.filter(
        run=checkpoint.run_id,
        tier=checkpoint.tier,
        step__gt=checkpoint.step,
        registered_at__gt=checkpoint.registered_at,
    )
    # `has_optimizer` is set by a sound reading, and outlasts the statistics.
    if later.filter(has_optimizer__isnull=False, bad_contents=False).exists():
        return False
    return later.exclude(status__in=(*GONE, Status.VERIFIED)).exists()


def _worst(findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return as many findings as fit. They are stored worst first."""
    kept = findings[:10]
    while len(json.dumps(kept)) > _FINDINGS_BYTES:
        kept.pop()
    return kept
