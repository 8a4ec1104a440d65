"""What a Celery task does around its job: claim the row, keep the lease, and let go of it."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from django.db import close_old_connections, connection

from trainkeep_site.core import jobs
from workers.drills.scratch import remove_abandoned
from workers.runtime import handlers
from workers.runtime.presence import Presence
from workers.runtime.publishing import Sweeper
from workers.tasks import TASKS

logger = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
# Beside a job that computes, another waits this long for the interpreter, several times for each
# query. With the default of 5 ms it would hold the history lock for a second.
_SWITCH_SECONDS = 0.0005
_ANNOUNCE_SECONDS = 10.0
_FINISH_GRACE_SECONDS = 2.0
_ABANDON_GRACE_SECONDS = 5.0


class RunningJobs:
    """The jobs that one worker process is running."""

    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._sweeper = Sweeper(presence.name)
        self._slots = {name: threading.Semaphore(n) for name, n in presence.slots.items()}
        self._leases: set[jobs.Lease] = set()
        self._stopping = threading.Event()

    def start(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        # An earlier process of this name may have been killed, leaving drills and leases behind.
        _log_errors(remove_abandoned)
        jobs.expire_leases(self._presence.name)
        self._presence.announce()
        connection.close()
        threading.Thread(target=self._keep_leases, name="leases", daemon=True).start()
        self._sweeper.listen()
        self._sweeper.wake()

    def run(self, kind: str, job_id: int) -> str:
        """Run one job in the calling thread of Celery's pool, and say how it ended."""
        # The database shows a cancelled job's slot as free while its handler is still cleaning up.
        slot = self._slots[TASKS[kind].category]
        if not slot.acquire(timeout=jobs.RESERVATION.total_seconds()):
            return "not started: no slot is free"
        try:
            return self._claim_and_run(job_id)
        finally:
            slot.release()
            self._sweeper.wake()

    def _claim_and_run(self, job_id: int) -> str:
        if self._stopping.is_set():
            return "not started: the worker is stopping"
        close_old_connections()
        reserved = jobs.due_jobs().filter(id=job_id, worker=self._presence.name)
        if not (lease := jobs.claim(reserved, worker=self._presence.name)):
            return "not started: the job was cancelled, or another task has taken it"
        self._leases.add(lease)
        try:
            return handlers.execute(lease)
        finally:
            self._leases.remove(lease)

    def stop(self) -> bool:
        """Let short jobs finish, and queue the others again. False if a handler does not stop."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._sweeper.stop()
            _log_errors(self._presence.withdraw)
            self._wait_until_idle(_FINISH_GRACE_SECONDS)
            for lease in list(self._leases):
                _log_errors(lease.retry, "The worker was stopped.", timedelta())
                lease.lost.set()
            self._wait_until_idle(_ABANDON_GRACE_SECONDS)
        return not self._leases

    def _wait_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._leases and time.monotonic() < deadline:
            time.sleep(0.05)

    def _keep_leases(self) -> None:
        """Renew leases apart from the sweeper, so that a hung broker cannot make one expire."""
        announced_at = time.monotonic()
        while not self._stopping.is_set():
            _log_errors(self._renew_and_requeue)
            if time.monotonic() - announced_at > _ANNOUNCE_SECONDS:
                _log_errors(self._presence.announce)
                announced_at = time.monotonic()
            self._stopping.wait(_RENEW_SECONDS)
        connection.close()

    def _renew_and_requeue(self) -> None:
        # Renewal comes first: after an outage of the database, our own leases look expired too.
        for lease in list(self._leases):
            lease.renew()
        if jobs.expired_jobs().exists():
            handlers.requeue_expired()
            self._sweeper.wake()


def _log_errors(step: Callable[..., object], *args: object) -> None:
    """Take a step whose failure must not end the worker."""
    try:
        close_old_connections()
        step(*args)
    except handlers.DATABASE_DOWN as error:
        logger.warning("the database is unavailable: %s", error)
    except Exception:
        logger.exception("a step of the worker failed")
