"""Pages show the metrics that workers stored, with their age, and never compute them."""

from typing import Any

from django.db.models import Count, Q, QuerySet

from kb.models.fleet import Fleet
from registry.models.snapshot import FleetSnapshot
from registry.reliability.snapshots import stored

# The fleet whose history the demo invents.
SYNTHETIC_FLEET = "synthetic-h100"


def fleet_metrics(fleet: Fleet, *parts: str) -> dict[str, Any]:
    """The named parts by name. One that no worker has computed yet is absent."""
    return {part: snapshot.data for part, snapshot in stored(fleet, *parts).items()}


def with_metrics(fleets: list[Fleet], *parts: str) -> list[dict[str, Any]]:
    """The same for several fleets in one query, each with its `fleet`."""
    rows: dict[int, dict[str, Any]] = {fleet.pk: {"fleet": fleet} for fleet in fleets}
    snapshots = FleetSnapshot.objects.filter(fleet__in=fleets, part__in=parts)
    for fleet_id, part, data in snapshots.values_list("fleet", "part", "data"):
        rows[fleet_id][part] = data
    return list(rows.values())


def fleets_in_order() -> QuerySet[Fleet]:
    """Those with runs first, as only they have an ETTR; then real ones before the demo's."""
    fleets = Fleet.objects.annotate(run_count=Count("runs")).alias(unused=Q(run_count=0))
    return fleets.order_by("unused", "demo", "-run_count", "name")
