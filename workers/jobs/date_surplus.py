"""Notes when checkpoints stop counting, in every run: a trainer may rotate by the plan too."""

from registry.retention.deletion import runs_with_surplus
from registry.retention.planning import plan
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    for each in runs_with_surplus().exclude(policy__delete_enabled=True):
        plan(each, store_dates=True)
        lease.progress(None, each.name)
