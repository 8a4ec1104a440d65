"""Reads one share of a large copy's files."""

from django.conf import settings

from registry.models.verification import ScanPart
from registry.verification.criteria import expected_files
from registry.verification.limits import limiter_for, reading_threads
from registry.verification.queue import queue_verification
from registry.verification.verdict import mark_unchecked
from trainkeep.verify import scan_files
from trainkeep_site.core.jobs import Lease
from trainkeep_site.core.models.job import Job


def run(lease: Lease) -> None:
    row = ScanPart.objects.filter(id=int(lease.job.key))
    part = row.select_related("copy__checkpoint").first()
    if part is None:
        return
    scans = scan_files(
        part.copy.uri,
        part.paths,
        expected=expected_files(part.copy.checkpoint),
        roots=settings.STORAGE_ROOTS,
        limiter=limiter_for(part.copy.uri),
        threads=reading_threads(),
        progress=lambda done, total: lease.progress(done / max(total, 1)),
    )
    with lease.commit():
        row.update(scans=scans)
        queue_verification(part.copy, priority=lease.job.priority)


def give_up(job: Job) -> None:
    for part in ScanPart.objects.filter(id=int(job.key)):
        mark_unchecked(part.copy, job.note)
