"""How far a drill has come."""

from registry.drills import routing
from registry.models.drill import Drill
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job


def progress_of(drill: Drill) -> dict[str, float | str | None] | None:
    """The share that is done, where known, and what it is doing or waiting for."""
    if drill.finished:
        return None
    job = Job.objects.filter(kind=routing.JOB, key=str(drill.id), state__in=jobs.UNFINISHED).first()
    if job is None or job.state == Job.State.QUEUED:
        return {"fraction": None, "note": (job and job.note) or "Waiting for a worker."}
    return {"fraction": job.progress, "note": job.note}
