"""Background work as database rows under leases.

A queued row is reserved for a worker with a free slot and published as a Celery task. The task
claims the row, renews its lease while it works, and may write a result only while the lease is
its own. So a killed worker or an emptied broker loses nothing, and nothing counts twice.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Greatest, Least
from django.utils import timezone

from trainkeep_site.core.models.job import Job, Worker
from trainkeep_site.core.signals import job_enqueued

# Operators choose which of these a worker serves. A worker takes GPU drills before other drills.
QUEUES = ("default", "gpu", "drills")
LEASE = timedelta(seconds=20)
# A published job that has not started after this long is taken as lost, and is published again.
RESERVATION = timedelta(seconds=5)
WORKER_SILENCE = timedelta(seconds=45)
# A job that crashes its handler or its worker this often is given up, so that it cannot loop.
MAX_CRASHES = 8
KEEP_FINISHED = timedelta(days=2)
UNFINISHED = (Job.State.QUEUED, Job.State.RUNNING)


class Retry(Exception):
    """Raised by a handler to run again later. It does not count as a crash."""

    def __init__(self, reason: str, delay: timedelta = timedelta(seconds=10)) -> None:
        super().__init__(reason)
        self.reason = reason
        self.delay = delay


class LeaseLost(Exception):
    """The job was cancelled or handed to another worker. Its result must be dropped."""


def enqueue(
    kind: str,
    *,
    key: str = "",
    payload: dict[str, Any] | None = None,
    queue: str = "default",
    priority: int = 0,
    delay: timedelta = timedelta(),
    needs: str = "",
) -> None:
    """Queue a job, in the caller's transaction. Higher priorities run first.

    If a job of the same kind and key is already queued, no second one is added. The queued job
    keeps its payload and takes the earlier time and the higher priority.
    """
    job = Job(
        kind=kind, key=key, priority=priority, queue=queue, needs=needs, payload=payload or {}
    )
    job.run_after += delay
    queued = Job.objects.filter(kind=kind, key=key, state=Job.State.QUEUED)
    sooner = {
        "run_after": Least("run_after", Value(job.run_after)),
        "priority": Greatest("priority", Value(priority)),
    }
    # The update also locks the queued duplicate, so no worker starts it before our changes are
    # visible. An uncommitted duplicate escapes the update and displaces our row, hence the loop.
    with transaction.atomic(savepoint=False):
        while not queued.update(**sooner):
            Job.objects.bulk_create([job], ignore_conflicts=True)
    if not delay:
        _announce()


def enqueue_first(kind: str, *, key: str, priority: int) -> None:
    """Queue a job whose key is new, so that no duplicate can already be queued."""
    Job.objects.create(kind=kind, key=key, priority=priority)
    _announce()


def _announce() -> None:
    """Have the new job published, once the caller's transaction has committed."""
    transaction.on_commit(lambda: job_enqueued.send(Job), robust=True)


def cancel(kind: str, key: str) -> None:
    """Cancel a job. A running handler learns of it through `lease.lost`."""
    Job.objects.filter(kind=kind, key=key, state__in=UNFINISHED).update(
        state=Job.State.CANCELLED, finished_at=timezone.now(), lease_token=None
    )


def due_jobs() -> QuerySet[Job]:
    return Job.objects.filter(state=Job.State.QUEUED, run_after__lte=timezone.now())


def live_workers() -> QuerySet[Worker]:
    return Worker.objects.filter(last_seen_at__gte=timezone.now() - WORKER_SILENCE)


def ready_jobs() -> QuerySet[Job]:
    """The due jobs that could be published now."""
    return _without_running_twin(due_jobs()).exclude(lease_until__gt=timezone.now())


def slots_taken(worker: str) -> Counter[str]:
    """How many jobs of each kind a worker runs or has been sent."""
    in_hand = Q(state=Job.State.RUNNING) | Q(lease_until__gt=timezone.now())
    rows = Job.objects.filter(in_hand, worker=worker, state__in=UNFINISHED)
    return Counter(rows.values_list("kind", flat=True))


@transaction.atomic
def reserve(
    candidates: QuerySet[Job], worker: Worker, *, kinds: Collection[str], slots: int
) -> list[Job]:
    """Set the most urgent candidates aside for a worker that has `slots` for jobs of `kinds`."""
    # Locked so that two processes cannot both fill the same free slot.
    if not Worker.objects.filter(id=worker.id).select_for_update().exists():
        return []
    taken = slots_taken(worker.name)
    free = max(0, slots - sum(taken[kind] for kind in kinds))
    chosen = list(_most_urgent_first(candidates).select_for_update(skip_locked=True)[:free])
    Job.objects.filter(id__in=[job.id for job in chosen]).update(
        worker=worker.name, lease_until=timezone.now() + RESERVATION
    )
    return chosen


@transaction.atomic
def claim(candidates: QuerySet[Job], *, worker: str) -> "Lease | None":
    """Start the most urgent candidate. A job waits while one of the same kind and key runs."""
    waiting = _without_running_twin(candidates.filter(state=Job.State.QUEUED))
    if not (job := _most_urgent_first(waiting).select_for_update().first()):
        return None
    now = timezone.now()
    job.state, job.worker, job.started_at = Job.State.RUNNING, worker, now
    job.lease_token, job.lease_until = uuid.uuid4(), now + LEASE
    job.tries, job.progress = job.tries + 1, None
    job.save()
    return Lease(job)


def _without_running_twin(candidates: QuerySet[Job]) -> QuerySet[Job]:
    twin = Job.objects.filter(key=OuterRef("key"), kind=OuterRef("kind"), state=Job.State.RUNNING)
    return candidates.filter(~Exists(twin))


def _most_urgent_first(candidates: QuerySet[Job]) -> QuerySet[Job]:
    return candidates.order_by("-priority", "id")


class Lease:
    """A worker's right to run one job and to write its result."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.payload: dict[str, Any] = job.payload
        self.lost = threading.Event()
        self.finished = False
        self._progress: tuple[float | None, str] = (None, "")

    def progress(self, fraction: float | None, note: str = "") -> None:
        """Note how far the work is, from any thread. Raises LeaseLost if it should stop."""
        if self.lost.is_set():
            raise LeaseLost(str(self.job))
        self._progress = (fraction, note)

    def renew(self) -> bool:
        """Extend the lease and publish the progress. The worker calls this every second."""
        fraction, note = self._progress
        row = self._row()
        with transaction.atomic():
            # The handler may be storing a result. Waiting for it would let other leases run out.
            if row.select_for_update(skip_locked=True).exists():
                row.update(lease_until=timezone.now() + LEASE, progress=fraction, note=note)
                return True
        held = row.exists()
        if not held and not self.finished:
            self.lost.set()
        return held

    @contextmanager
    def held(self) -> Iterator[None]:
        """A transaction that runs only while the lease is ours, and leaves the job running."""
        with transaction.atomic():
            if not self._row().update(lease_until=timezone.now() + LEASE):
                self.lost.set()
                raise LeaseLost(str(self.job))
            yield

    @contextmanager
    def commit(self) -> Iterator[None]:
        """A transaction that stores the result and ends the job, or does neither."""
        with self.held():
            yield
            self._row().update(
                state=Job.State.DONE, finished_at=timezone.now(), lease_token=None, progress=1
            )
        self.finished = True

    def retry(self, reason: str, delay: timedelta) -> None:
        _requeue(self._row(), reason, delay)

    def crashed(self, reason: str) -> bool:
        """Record that the handler raised. Returns True if the job is now given up."""
        return _crash(self._row(), self.job, reason, timedelta(seconds=2**self.job.crashes))

    def _row(self) -> QuerySet[Job]:
        return Job.objects.filter(id=self.job.id, lease_token=self.job.lease_token)


def expired_jobs() -> QuerySet[Job]:
    return Job.objects.filter(state=Job.State.RUNNING, lease_until__lt=timezone.now())


def expire_leases(worker: str) -> None:
    """End the leases and reservations of a worker that is known to be dead."""
    Job.objects.filter(worker=worker, state__in=UNFINISHED).update(lease_until=timezone.now())


def requeue_expired() -> list[Job]:
    """Queue again what dead workers held. Returns the jobs that were given up instead."""
    expired = expired_jobs()
    return [
        job
        for job in expired
        if _crash(expired.filter(id=job.id), job, f"Worker {job.worker} went silent.", timedelta())
    ]


def forget_finished() -> None:
    Job.objects.exclude(state__in=UNFINISHED).filter(
        finished_at__lt=timezone.now() - KEEP_FINISHED
    ).delete()


def _crash(row: QuerySet[Job], job: Job, reason: str, delay: timedelta) -> bool:
    if job.crashes + 1 < MAX_CRASHES:
        _requeue(row, reason, delay, crashes=F("crashes") + 1)
        return False
    return bool(
        row.update(
            state=Job.State.FAILED, finished_at=timezone.now(), lease_token=None, note=reason
        )
    )


def _requeue(row: QuerySet[Job], reason: str, delay: timedelta, **changes: Any) -> None:
    now = timezone.now()
    try:
        with transaction.atomic():
            row.update(
                state=Job.State.QUEUED,
                run_after=now + delay,
                lease_token=None,
                lease_until=None,
                note=reason,
                **changes,
            )
    except IntegrityError:
        # The same work was asked for again meanwhile, and that row will do it.
        row.update(state=Job.State.CANCELLED, finished_at=now, lease_token=None, note=reason)
