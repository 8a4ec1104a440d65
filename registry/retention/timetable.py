"""When the retention plans are carried out."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from trainkeep_site.core import jobs
from trainkeep_site.core.config import config
from trainkeep_site.core.models.job import Job


@dataclass(frozen=True)
class Timetable:
    every_seconds: int
    last_at: datetime | None
    # None while no worker is running.
    next_at: datetime | None


def timetable() -> Timetable:
    period, now = config().retention_seconds, timezone.now()
    done = Job.objects.filter(kind="retention", key="", state=Job.State.DONE).order_by("-id")
    last = done.values_list("finished_at", flat=True).first()
    due = max((last or now) + timedelta(seconds=period), now)
    return Timetable(period, last, due if jobs.live_workers().exists() else None)
