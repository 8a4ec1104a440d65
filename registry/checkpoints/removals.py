"""The jobs that remove the files of deleted copies."""

from django.db.models import QuerySet

from registry.models.checkpoint import Copy
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job

_JOB = "delete_files"


def queue(copy: Copy) -> None:
    jobs.enqueue(_JOB, key=str(copy.id))


def cancel(copy: Copy) -> None:
    jobs.cancel(_JOB, str(copy.id))


def waiting_ids() -> QuerySet[Job, str]:
    """The ids of the copies whose files are still to be removed."""
    unfinished = Job.objects.filter(kind=_JOB, state__in=jobs.UNFINISHED)
    return unfinished.values_list("key", flat=True)


def is_waiting(*copies: Copy) -> bool:
    """Whether the files of any of these are still to be removed."""
    return waiting_ids().filter(key__in=[str(copy.id) for copy in copies]).exists()
