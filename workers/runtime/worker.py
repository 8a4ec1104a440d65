"""One Celery worker process, with a task for each kind of job."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from celery import bootsteps, signals
from celery.worker.consumer import Consumer
from celery.worker.state import maybe_shutdown

from workers.runtime.app import app, queue_name, task_name
from workers.runtime.execution import RunningJobs
from workers.runtime.presence import Presence, take_name
from workers.tasks import TASKS

logger = logging.getLogger(__name__)


def run_worker(*, name: str | None, queues: Sequence[str] | None) -> int:
    """Work until SIGTERM. Without `queues`, serve those that this machine's devices suit."""
    name, name_lock = take_name(name)
    presence = Presence(name, queues)
    running = RunningJobs(presence)
    for kind in TASKS:
        _register_task(kind, running)
    app.steps["worker"].add(_StopJobs)
    signals.setup_logging.connect(_keep_our_logging)
    worker = app.Worker(
        hostname=f"trainkeep@{name}",
        queues=[queue_name(category, name) for category in presence.slots],
        # Threads share the storage read limit and the leases. torch runs in child processes.
        pool_cls="threads",
        # Each slot may have a task that is cleaning up, and the next one waiting for it.
        concurrency=2 * sum(presence.slots.values()),
        consumer_cls=_Consumer,
        running_jobs=running,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=not app.conf.worker_send_task_events,
    )
    with name_lock:
        running.start()
        try:
            worker.start()
        finally:
            running.stop()
    return int(worker.exitcode or 0)


def _register_task(kind: str, running: RunningJobs) -> None:
    def run_job(job_id: int, key: str) -> str:
        """`key` names what the job is about, for whoever watches the tasks."""
        return running.run(kind, job_id)

    # A handler's crash is already logged with its job. `throws` keeps Celery from repeating it.
    app.task(run_job, name=task_name(kind), shared=False, throws=(Exception,))


class _StopJobs(bootsteps.StartStopStep):
    """Celery's shutdown waits for running tasks, and a drill can take hours."""

    def __init__(self, parent: Any, running_jobs: RunningJobs, **options: Any) -> None:
        self._running = running_jobs

    def close(self, parent: Any) -> None:
        if not self._running.stop():
            logger.warning("exiting without waiting for a job that does not stop")
            os._exit(0)


class _Consumer(Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        """Try every two seconds. By itself, Celery backs off to half a minute."""

        def report(error: Exception, pause: float) -> None:
            if not pause:  # Only the first failure.
                logger.warning("jobs have to wait, as the broker is down: %s", error)

        conn.ensure_connection(report, interval_start=0, interval_max=2, callback=maybe_shutdown)
        return super().ensure_connected(conn)


def _keep_our_logging(**kwargs: object) -> None:
    """Celery leaves logging alone when this signal has a receiver."""
