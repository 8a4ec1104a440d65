"""Checks a run's files at the place that they were moved to, and then records the move."""

from django.db import transaction

from registry.models.storage import Relocation
from registry.runs.relocating import Refused, check_files, record_moves, record_refusal
from trainkeep_site.core.jobs import Lease
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Job


def run(lease: Lease) -> None:
    for relocation in Relocation.objects.filter(id=lease.job.key):
        try:
            moves = check_files(relocation, lease.progress)
        except Refused as error:
            with lease.commit():
                record_refusal(relocation, str(error))
        else:
            with transaction.atomic():
                lock_history()
                with lease.commit():
                    record_moves(relocation, moves)


@transaction.atomic
def give_up(job: Job) -> None:
    for relocation in Relocation.objects.filter(id=job.key):
        record_refusal(relocation, f"The check failed: {job.note}")
