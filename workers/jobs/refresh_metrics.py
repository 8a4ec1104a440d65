"""Computes and stores one fleet's metrics."""

from datetime import timedelta

from django.utils import timezone

from kb.models.fleet import Fleet
from registry.reliability.pool import notify_if_short
from registry.reliability.snapshots import Refresh
from trainkeep_site.core.jobs import Lease, Retry

# However often a large fleet changes, its metrics take at most a fifth of one worker's time.
_REST = 5


def run(lease: Lease) -> None:
    fleet = Fleet.objects.filter(pk=int(lease.job.key)).first()
    if fleet is None:
        return
    if last := fleet.snapshots.values_list("computed_at", "compute_seconds").first():
        wait = last[0] + timedelta(seconds=_REST * last[1]) - timezone.now()
        if wait > timedelta(seconds=5):
            raise Retry("The metrics were computed a moment ago.", wait)
    refresh = Refresh(fleet)
    with lease.commit():
        refresh.store()
        notify_if_short(fleet, refresh.spares["idle_needed"])
