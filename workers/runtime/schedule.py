"""Celery beat's schedule: every task that has a period."""

import logging
from datetime import UTC, datetime
from typing import Any

from celery import beat
from django.db import DatabaseError, InterfaceError, close_old_connections

from trainkeep_site.core import jobs
from workers.tasks import TASKS

logger = logging.getLogger(__name__)


class Scheduler(beat.Scheduler):
    """Writes job rows instead of messages, because a task can only run a row that exists.

    It keeps no state: each job is enqueued once at start, and decides for itself what is due.
    """

    max_interval = 1
    producer = None

    def setup_schedule(self) -> None:
        self._owed: set[str] = set()
        long_ago = datetime(2000, 1, 1, tzinfo=UTC)
        for kind, task in TASKS.items():
            if task.every:
                self.add(name=kind, task=kind, schedule=task.every, last_run_at=long_ago)

    def apply_entry(self, entry: beat.ScheduleEntry, producer: Any = None) -> None:
        self._owed.add(entry.name)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        pause = float(super().tick(*args, **kwargs))
        try:
            for kind in sorted(self._owed):
                close_old_connections()
                jobs.enqueue(kind)
                self._owed.remove(kind)
        except (DatabaseError, InterfaceError) as error:
            logger.warning("the database is unavailable: %s", error)
        return pause
