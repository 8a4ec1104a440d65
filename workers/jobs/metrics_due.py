"""Asks for the metrics of each fleet that has changed, or whose snapshot is getting old."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from kb.models.fleet import Fleet
from registry.models.snapshot import Change, FleetSnapshot
from registry.reliability.changes import request_refresh
from registry.reliability.snapshots import REFRESH_EVERY
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    fresh = FleetSnapshot.objects.filter(computed_at__gt=timezone.now() - REFRESH_EVERY)
    due = Fleet.objects.filter(
        Q(pk__in=Change.objects.values("fleet_id")) | ~Q(pk__in=fresh.values("fleet_id"))
    )
    with lease.commit():
        Change.objects.exclude(fleet_id__in=Fleet.objects.values("pk")).delete()
        for fleet_id in due.values_list("pk", flat=True):
            request_refresh(fleet_id, timedelta())
