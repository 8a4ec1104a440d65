"""Has a run's files removed by other jobs, and then deletes its records."""

from datetime import timedelta

from registry.runs.deleting import continue_deletion
from trainkeep_site.core.jobs import Lease, Retry


def run(lease: Lease) -> None:
    if not continue_deletion(int(lease.job.key), **lease.payload):
        delay = timedelta(seconds=min(lease.job.tries, 60))
        raise Retry("Its files are still being removed.", delay)
