"""A copy's status, and the checkpoint's, which follows from its copies."""

from typing import Any

from django.utils import timezone

from registry import follow_ups, notifications
from registry.checkpoints import metrics
from registry.checkpoints.compaction import compact_soon
from registry.models.checkpoint import Checkpoint, Copy, Status
from registry.models.drill import Witness
from registry.reliability.changes import note_change

_BEST_FIRST = list(Status)


def lock_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Lock and re-read the checkpoint, blocking verdicts on its other copies until commit."""
    return Checkpoint.objects.select_for_update(no_key=True).get(id=checkpoint.id)


def set_copy_status(
    copy: Copy,
    status: str,
    detail: str = "",
    findings: list[dict[str, Any]] | None = None,
    *,
    revive: bool = False,
) -> None:
    """Store a verdict on a copy. Needs the shared history lock.

    A deleted copy stays as it is, unless `revive` says that its files were looked at since.
    """
    checkpoint = lock_checkpoint(copy.checkpoint)
    previous = Copy.objects.values_list("status", flat=True).get(id=copy.id)
    if previous == Status.DELETED and not revive:
        return
    copy.checkpoint, copy.status, copy.detail = checkpoint, status, detail
    changed = ["status", "detail"]
    if previous == Status.DELETED:
        copy.delete_after = None
        changed.append("delete_after")
    if findings is not None:
        copy.findings, copy.checked_at = findings, timezone.now()
        changed += ["findings", "checked_at"]
    copy.save(update_fields=changed)
    status_before = checkpoint.status
    settle(checkpoint)
    if status != previous and not copy.hosts and checkpoint.status == Status.VERIFIED:
        # Aliases and evaluations need a copy on shared storage, which may come after the first.
        if status_before == Status.VERIFIED:
            follow_ups.refresh_resume_soon(checkpoint.run_id)
        if status == Status.VERIFIED:
            notifications.tell_of_verified(copy)
    if status != previous and status in (Status.CORRUPT, Status.MISSING):
        notifications.tell_of_bad_copy(copy)


def settle(checkpoint: Checkpoint) -> None:
    """Give a locked checkpoint the status and the findings of its best copy."""
    copies = list(checkpoint.copies.defer("hosts", "versions"))
    previous = checkpoint.status
    best = min(copies, key=lambda copy: (_BEST_FIRST.index(Status(copy.status)), not copy.findings))
    if checkpoint.bad_contents and best.status != Status.DELETED:
        best = next((copy for copy in copies if copy.status == Status.CORRUPT), best)
        checkpoint.status = Status.CORRUPT
    else:
        checkpoint.status = best.status
    if best.findings or not checkpoint.bad_contents:
        checkpoint.findings = best.findings
    checkpoint.checked_at = best.checked_at
    changed = ["status", "findings", "checked_at"]
    if checkpoint.status != previous:
        checkpoint.compacted, checkpoint.uncounted_since = False, None
        changed += ["compacted", "uncounted_since"]
    checkpoint.save(update_fields=changed)
    if checkpoint.status != previous:
        _follow_status(checkpoint, previous)


def _follow_status(checkpoint: Checkpoint, previous: str) -> None:
    if previous == Status.VERIFIED:
        follow_ups.safety_changed(checkpoint.run)
    else:
        follow_ups.refresh_resume_soon(checkpoint.run_id)
        # Too frequent to refresh the metrics for each: the schedule sees it within a minute.
        note_change(checkpoint.run.fleet_id, checkpoint.run_id, outages=False)
    if Status.DELETED in (previous, checkpoint.status):
        metrics.follow_safety([checkpoint.id])
    if checkpoint.status == Status.DELETED:
        # A witness can be hundreds of kilobytes, and is no use without its checkpoint.
        Witness.objects.filter(checkpoint=checkpoint).delete()
        compact_soon()
