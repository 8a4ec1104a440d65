"""Publishes due jobs as Celery tasks, most urgent first, to workers that have a free slot.

The backlog stays in the database and never builds up in the broker. So an urgent job takes the
next free slot however many others wait, and a job that is not started soon after it was published
must have been lost.
"""

import logging
import random
import threading
import time
from collections.abc import Iterator

from django.conf import settings
from django.db import close_old_connections, connection
from django.db.models import QuerySet
from kombu import Producer

from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker
from trainkeep_site.core.signals import job_enqueued
from workers.runtime.app import app, queue_name, task_name
from workers.runtime.presence import node_name
from workers.tasks import TASKS, Category

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1.0
_BETWEEN_ROUNDS_SECONDS = 0.1
_AFTER_FAILURE_SECONDS = 2.0


class Publisher:
    """Publishes from a background thread, so that no request ever waits for the broker."""

    def __init__(self) -> None:
        self._wanted = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._failing = False

    def listen(self) -> None:
        """From now on, publish whenever this process has enqueued a job."""
        job_enqueued.connect(self.wake, weak=False)

    def wake(self, **signal_arguments: object) -> None:
        self._wanted.set()
        with self._starting:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while self._wanted.wait():
            self._publish_round()
            time.sleep(_BETWEEN_ROUNDS_SECONDS)

    def _publish_round(self) -> None:
        self._wanted.clear()
        try:
            close_old_connections()
            self.publish()
        except Exception as error:
            if not self._failing:
                logger.warning("jobs have to wait, as they cannot be published: %s", error)
            self._failing = True
            time.sleep(_AFTER_FAILURE_SECONDS)
        else:
            self._failing = False

    def publish(self) -> None:
        # A job whose message was lost is left to the sweepers: its worker may be dead, though it
        # still counts as live, and would be chosen again.
        unpublished = jobs.ready_jobs().filter(lease_until=None)
        workers = jobs.live_workers()
        if not settings.REDIS_URL:  # Other machines do not read this one's on-disk broker.
            workers = workers.filter(node=node_name())
        for worker in sorted(workers, key=lambda _: random.random()):
            if not unpublished.exists():
                return
            _fill_slots(worker, unpublished)


class Sweeper(Publisher):
    """A worker's own publisher. It also looks every second for jobs that nothing announces.

    Those are delayed jobs, jobs that a command enqueued, and jobs whose message was lost.
    """

    def __init__(self, worker: str) -> None:
        super().__init__()
        self._worker = worker
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        job_enqueued.disconnect(self.wake)
        self._wanted.set()

    def _run(self) -> None:
        while not self._stopped:
            self._publish_round()
            self._wanted.wait(_SWEEP_SECONDS)
        connection.close()

    def publish(self) -> None:
        for worker in Worker.objects.filter(name=self._worker):
            _fill_slots(worker, jobs.ready_jobs())


def _fill_slots(worker: Worker, ready: QuerySet[Job]) -> None:
    taken = jobs.slots_taken(worker.name)
    for category, slots in worker.slots.items():
        kinds = [kind for kind, task in TASKS.items() if task.category == category]
        if sum(taken[kind] for kind in kinds) >= slots:
            continue
        for candidates in _candidates(worker, ready.filter(kind__in=kinds), category):
            if candidates.exists():
                _publish(worker, candidates, category, kinds)


def _candidates(worker: Worker, ready: QuerySet[Job], category: str) -> Iterator[QuerySet[Job]]:
    """The jobs that this worker is able to run, in the order in which it should take them."""
    suitable = ready.filter(needs__in=["", *worker.offers])
    if category == Category.SHORT:
        # These jobs are all in the default queue. Filtering on that would make the database search
        # that queue's backlog of long jobs, instead of looking them up by kind.
        yield suitable
    else:
        yield from (suitable.filter(queue=name) for name in jobs.QUEUES if name in worker.queues)


def _publish(worker: Worker, candidates: QuerySet[Job], category: str, kinds: list[str]) -> None:
    producer: Producer
    with app.producer_or_acquire() as producer:
        try:
            producer.connection.ensure_connection(max_retries=0)
            for job in jobs.reserve(candidates, worker, kinds=kinds, slots=worker.slots[category]):
                app.send_task(
                    task_name(job.kind),
                    kwargs={"job_id": job.id, "key": job.key},
                    queue=queue_name(category, worker.name),
                    producer=producer,
                    ignore_result=True,
                )
        except Exception:
            producer.connection.collect()  # So that the next round connects again.
            raise
