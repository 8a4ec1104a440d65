"""Stores a run's resume answer, and that of the runs which were forked from it.

Whatever can move a resume point can move an alias, so those are brought up to date too.
"""

from django.db.models import Q

from kb.models.run import Run
from registry.aliases.tracking import refresh_aliases
from registry.models.attempt import Attempt
from registry.resume.state import refresh_state
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    run_id = int(lease.job.key)
    forks = Attempt.objects.filter(parent__run=run_id, weights_only=False).values("run")
    runs = Run.objects.filter(Q(id=run_id) | Q(id__in=forks)).order_by("id")
    refresh_aliases(run_id)
    with lease.commit():
        for key in runs.values_list("id", flat=True):
            refresh_state(key)
