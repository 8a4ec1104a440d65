"""Carries out the retention plans of the runs that have deletion turned on."""

from kb.models.run import Run
from registry.retention.deletion import enforce
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    for each in Run.objects.filter(policy__delete_enabled=True):
        with lease.held():
            enforce(each)
