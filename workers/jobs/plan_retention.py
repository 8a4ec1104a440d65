"""Records when each checkpoint stops being one that its run could fall back on.

This covers every run, because a trainer may also rotate by the retention plan.
"""

from kb.models.run import Run
from registry.retention.deletion import runs_with_surplus
from registry.retention.planning import plan
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    stale = Run.objects.filter(plan_summary__freeable_bytes__gt=0)
    for each in (runs_with_surplus() | stale).exclude(policy__delete_enabled=True):
        plan(each, store_dates=True)
        lease.progress(None, each.name)
