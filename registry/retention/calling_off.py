"""Calling off the deletions that a restored or copied database had under way."""

from registry.checkpoints import pins, removals
from registry.checkpoints.status import lock_checkpoint, settle
from registry.models.checkpoint import Copy, Status
from registry.verification.queue import queue_verification


def call_off_deletions() -> None:
    """End every grace period, and keep what was about to go. Needs the history lock."""
    Copy.objects.exclude(delete_after=None).exclude(status=Status.DELETED).update(delete_after=None)
    for copy in Copy.objects.filter(id__in=list(removals.waiting_ids())):
        removals.cancel(copy)
        call_off_deletion(copy)


def call_off_deletion(copy: Copy) -> None:
    """Verification then says whether the files are still there. Needs the history lock."""
    checkpoint = lock_checkpoint(copy.checkpoint)
    Copy.objects.filter(id=copy.id).update(status=Status.PENDING, detail="", delete_after=None)
    settle(checkpoint)
    text = f"Did not delete {copy.uri}: this installation was restored or copied."
    pins.record(checkpoint, "kept", text, actor="retention")
    queue_verification(copy)
