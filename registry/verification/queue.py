"""The order of verification: what a person asked for, then the newest save, then scrubs."""

from dataclasses import dataclass
from datetime import timedelta

from django.db import transaction
from django.db.models import Count, Min, QuerySet
from django.utils import timezone

from kb.models.run import Run
from registry.checkpoints.locations import SYNTHETIC
from registry.models.checkpoint import Checkpoint, Copy, Status
from registry.models.verification import ScanPart
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job

SCRUB_PRIORITY = -(2**60)
URGENT_PRIORITY = -1


@dataclass(frozen=True)
class Lag:
    """How far verification trails saving."""

    pending: int
    seconds: float


def queue_verification(
    copy: Copy, *, priority: int | None = None, delay: timedelta = timedelta()
) -> None:
    priority = _priority_of(copy) if priority is None else priority
    jobs.enqueue("verify", key=str(copy.id), priority=priority, delay=delay)


def queue_first_verification(copy: Copy) -> None:
    jobs.enqueue_first("verify", key=str(copy.id), priority=_priority_of(copy))


def _priority_of(copy: Copy) -> int:
    # Below zero, so that a backlog of reads never holds up alerts and other quick jobs.
    return int(min(copy.checkpoint.saved_at, timezone.now()).timestamp() * 1000) - 2**50


def shared_copies() -> QuerySet[Copy]:
    """The copies that lie where a worker can look, whether or not their files are still there."""
    return Copy.objects.filter(hosts={}).exclude(uri__startswith=SYNTHETIC)


def readable_copies() -> QuerySet[Copy]:
    """The copies whose files a worker can get at."""
    return shared_copies().exclude(status=Status.DELETED)


@transaction.atomic
def request_verification(checkpoint: Checkpoint) -> int:
    """Check every shared copy again, even a deleted one: its files may have been restored.

    Returns how many there are.
    """
    copies = shared_copies().filter(checkpoint=checkpoint)
    for copy in copies:
        queue_verification(copy, priority=URGENT_PRIORITY)
    return len(copies)


def verification_progress(checkpoint: Checkpoint) -> float | None:
    """The share that has been read, 0 while it waits, or None if no check is under way."""
    keys = [str(key) for key in checkpoint.copies.values_list("id", flat=True)]
    parts = ScanPart.objects.filter(copy__checkpoint=checkpoint)
    if total := sum(parts.values_list("size_bytes", flat=True)):
        return sum(parts.filter(scans__isnull=False).values_list("size_bytes", flat=True)) / total
    unfinished = Job.objects.filter(kind="verify", key__in=keys, state__in=jobs.UNFINISHED)
    shares = [share or 0.0 for share in unfinished.values_list("progress", flat=True)]
    return min(shares, default=None)


def verification_lag(run: Run | None = None) -> Lag:
    pending = Checkpoint.objects.filter(status=Status.PENDING)
    if run:
        pending = pending.filter(run=run)
    found = pending.aggregate(count=Count("id"), oldest=Min("registered_at"))
    waited = timezone.now() - found["oldest"] if found["oldest"] else timedelta()
    return Lag(found["count"], waited.total_seconds())
