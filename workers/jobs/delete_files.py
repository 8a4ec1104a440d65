"""Removes the files of a copy that retention has already marked as deleted."""

from datetime import timedelta

from django.db import transaction

from kb import installation
from kb.jobs import Lease, Retry
from kb.locks import lock_history
from registry.models.checkpoint import Copy
from registry.retention.calling_off import call_off_deletion
from registry.retention.deletion import delete_files
from trainkeep.storage import Unreachable

LONG = True


def run(lease: Lease) -> None:
    for copy in Copy.objects.filter(id=lease.job.key):
        if not installation.is_active():
            with transaction.atomic():
                lock_history()
                with lease.commit():
                    call_off_deletion(copy)
            return
        try:
            delete_files(copy)
        except Unreachable as error:
            raise Retry(str(error), timedelta(seconds=min(10 * lease.job.tries, 3600))) from error
    with lease.commit():
        return
