"""Verifies one copy of a checkpoint, or judges the parts that other workers have read."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone

from registry.models.checkpoint import Copy, Status
from registry.models.verification import ScanPart
from registry.verification import parts
from registry.verification.criteria import Criteria, criteria_for
from registry.verification.identity import identify
from registry.verification.limits import limiter_for, reading_threads
from registry.verification.queue import (
    SCRUB_PRIORITY,
    URGENT_PRIORITY,
    queue_verification,
    readable_copies,
    shared_copies,
)
from registry.verification.verdict import mark_unchecked, record_report
from trainkeep.storage import OutsideRoots, RateLimiter, StorageError
from trainkeep.verify import Report, files_to_scan, judge_scans, verify_checkpoint
from trainkeep_site.core.jobs import Lease, Retry
from trainkeep_site.core.models.job import Job

# A shared file system can show a new file to another host up to a minute late.
_SLOW_TO_APPEAR = timedelta(seconds=90)


def run(lease: Lease) -> None:
    # A deleted copy is read only on request, to find out whether its files were restored.
    copies = shared_copies() if lease.job.priority == URGENT_PRIORITY else readable_copies()
    copy = copies.select_related("checkpoint").filter(id=lease.job.key).first()
    if copy is None:
        # Deleted meanwhile, so the parts that are left need no reading.
        ScanPart.objects.filter(copy__id=lease.job.key).delete()
        return
    scans: list[Any] = list(copy.parts.values_list("scans", flat=True))
    if None in scans:
        return  # The last part to finish will queue this job again.

    criteria = criteria_for(copy)
    limiter = None
    with suppress(OutsideRoots):  # The roots have changed since; the report will say so.
        limiter = limiter_for(copy.uri)
    if scans:
        found = [scan for part in scans for scan in part]
        report = judge_scans(copy.uri, found, **_arguments(copy, criteria))
    elif copy.status != Status.DELETED and _handed_out(lease, copy, criteria):
        return
    else:
        report = _read(lease, copy, criteria, limiter)
    _finish(lease, copy, report, criteria, limiter)


def give_up(job: Job) -> None:
    for copy in Copy.objects.filter(id=job.key):
        mark_unchecked(copy, job.note)


def _arguments(copy: Copy, criteria: Criteria) -> dict[str, Any]:
    return {**vars(criteria), "roots": settings.STORAGE_ROOTS, "step": copy.checkpoint.step}


def _handed_out(lease: Lease, copy: Copy, criteria: Criteria) -> bool:
    if criteria.expected and len(parts.shares(criteria.expected)) < 2:
        return False
    try:
        files = files_to_scan(copy.uri, expected=criteria.expected, roots=settings.STORAGE_ROOTS)
    except StorageError:
        return False
    groups = parts.shares(files)
    if len(groups) < 2:
        return False
    with lease.commit():
        parts.hand_out(copy, groups, lease.job.priority)
    return True


def _read(lease: Lease, copy: Copy, criteria: Criteria, limiter: RateLimiter | None) -> Report:
    return verify_checkpoint(
        copy.uri,
        limiter=limiter,
        threads=reading_threads(),
        progress=lambda done, total: lease.progress(done / max(total, 1)),
        **_arguments(copy, criteria),
    )


def _finish(
    lease: Lease, copy: Copy, report: Report, criteria: Criteria, limiter: RateLimiter | None
) -> None:
    is_expected = copy.status != Status.DELETED
    absent = report.gone or any(finding.code == "missing_file" for finding in report.findings)
    if absent and is_expected and lease.job.tries == 1:
        # A trainer removes an old checkpoint first and reports the rotation a moment later.
        raise Retry("Some files are missing. Checking once more.", timedelta(seconds=3))
    try:
        identity = identify(copy, report, limiter)
    except StorageError as problem:
        raise Retry(str(problem)) from problem

    unreachable = is_expected and report.status == "unreachable" and not report.gone
    with lease.held() if unreachable else lease.commit():
        record_report(copy, report, criteria, identity, scrub=lease.job.priority == SCRUB_PRIORITY)
        copy.parts.all().delete()
        if absent and is_expected and timezone.now() - copy.created_at < _SLOW_TO_APPEAR:
            queue_verification(copy, delay=timedelta(seconds=30))
    if unreachable:
        raise Retry(copy.detail, timedelta(seconds=min(3 * lease.job.tries, 600)))
