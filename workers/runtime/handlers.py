"""Running a job's handler, and recording how it ended."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta

from django.db import InterfaceError, OperationalError, close_old_connections, transaction

from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job
from workers.tasks import TASKS

logger = logging.getLogger(__name__)

DATABASE_DOWN = (OperationalError, InterfaceError)


def run_handler(lease: jobs.Lease) -> str:
    """Run a claimed job to its end or its next try, and say which. A crash is raised."""
    try:
        TASKS[lease.job.kind].run(lease)
        if not lease.finished:
            with lease.commit():
                pass
    except jobs.Retry as retry:
        lease.retry(retry.reason, retry.delay)
        return f"will run again: {retry.reason}"
    except jobs.LeaseLost:
        return "dropped: the job was cancelled or handed to another worker"
    return "done"


def execute(lease: jobs.Lease) -> str:
    """Run a claimed job. A failure is recorded in its row, then raised so that Celery sees it."""
    job, began = lease.job, time.monotonic()
    about = {"job": job.pk, "kind": job.kind}
    try:
        outcome = run_handler(lease)
    except DATABASE_DOWN as error:
        logger.warning("%s will run again: the database failed: %s", job, error, extra=about)
        _persist(lambda: lease.retry("The database was unavailable.", timedelta(seconds=2)))
        raise
    except Exception as error:
        logger.exception("%s crashed", job, extra=about)
        reason = repr(error)[:2000]
        _persist(lambda: _record_crash(lease, reason))
        raise
    seconds = round(time.monotonic() - began, 3)
    logger.info("ran %s: %s", job, outcome, extra={**about, "seconds": seconds})
    return outcome


def requeue_expired() -> None:
    # One transaction, so that a job is never given up without its handler being told.
    with transaction.atomic():
        for job in jobs.requeue_expired():
            _give_up(job)


@transaction.atomic
def _record_crash(lease: jobs.Lease, reason: str) -> None:
    if lease.crashed(reason):
        _give_up(lease.job)


def _give_up(job: Job) -> None:
    logger.error("gave up %s after %d crashes", job, jobs.MAX_CRASHES)
    if job.kind in TASKS and (give_up := TASKS[job.kind].give_up):
        job.refresh_from_db()
        try:
            with transaction.atomic():
                give_up(job)
        except DATABASE_DOWN:
            raise
        except Exception:
            logger.exception("give_up of %s crashed", job)


def _persist(write: Callable[[], None]) -> None:
    """Retry through a database restart.

    If that fails too, the lease expires and the job is requeued.
    """
    deadline = time.monotonic() + jobs.LEASE.total_seconds()
    while time.monotonic() < deadline:
        close_old_connections()
        try:
            return write()
        except DATABASE_DOWN:
            time.sleep(1)
    return None
