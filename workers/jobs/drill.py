"""Runs a drill."""

from django.db import transaction

from registry.drills.finishing import finish_drill
from registry.models.drill import UNFINISHED, Drill
from trainkeep.drill.verdict import INCONCLUSIVE, Verdict
from trainkeep_site.core.jobs import Lease
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Job
from workers.drills.conductor import conduct


def run(lease: Lease) -> None:
    for drill in Drill.objects.filter(id=lease.job.key, status__in=UNFINISHED):
        conduct(drill, lease)


@transaction.atomic
def give_up(job: Job) -> None:
    lock_history()
    for drill in Drill.objects.filter(id=job.key):
        summary = f"The drill's worker failed repeatedly. {job.note}"
        finish_drill(drill, Verdict(INCONCLUSIVE, "worker", summary))
