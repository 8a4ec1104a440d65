"""Deletes a run's records, once other jobs have removed its files."""

from datetime import timedelta

from registry.runs.deleting import finish_deletion
from trainkeep_site.core.jobs import Lease, Retry


def run(lease: Lease) -> None:
    if not finish_deletion(int(lease.job.key), **lease.payload):
        delay = timedelta(seconds=min(lease.job.tries, 60))
        raise Retry("Its files are still being removed.", delay)
