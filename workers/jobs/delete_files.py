"""Removes the files of a copy that retention has already marked as deleted."""

from datetime import timedelta

from django.db import transaction

from registry.models.checkpoint import Copy, Status
from registry.retention.calling_off import call_off_deletion
from registry.retention.deletion import delete_files, record_failure, record_removal
from trainkeep.storage import Unreachable
from trainkeep_site.core import installation
from trainkeep_site.core.jobs import Lease, Retry
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Job


def run(lease: Lease) -> None:
    for copy in Copy.objects.filter(id=lease.job.key, status=Status.DELETED):
        if not installation.is_active():
            with transaction.atomic():
                lock_history()
                with lease.commit():
                    call_off_deletion(copy)
            return
        try:
            removal = delete_files(copy)
        except Unreachable as error:
            raise Retry(str(error), timedelta(seconds=min(10 * lease.job.tries, 3600))) from error
        with lease.commit():
            lock_history(shared=True)
            record_removal(copy, removal)


@transaction.atomic
def give_up(job: Job) -> None:
    lock_history(shared=True)
    for copy in Copy.objects.filter(id=job.key, status=Status.DELETED):
        record_failure(copy, job.note)
