"""Pages show the metrics that workers stored, with their age. A period's are computed."""

from collections.abc import Callable
from typing import Any

from django.db.models import Count, Q, QuerySet

from kb.models.fleet import Fleet
from registry.models.snapshot import FleetSnapshot
from registry.reliability import snapshots
from registry.reliability.periods import Period

# The fleet whose history the demo invents.
SYNTHETIC_FLEET = "synthetic-h100"
_OF_A_PERIOD: dict[str, Callable[..., Any]] = {
    "reliability": snapshots.current_reliability,
    "spares": snapshots.current_spares,
    "ettr": snapshots.current_ettr,
    "audit": snapshots.current_audit,
}


def fleet_metrics(fleet: Fleet, *parts: str, period: Period | None = None) -> dict[str, Any]:
    """The named parts by name. One that no worker has computed yet is absent."""
    if period:
        return {part: _OF_A_PERIOD[part](fleet, period.since, period.until) for part in parts}
    return {part: snapshot.data for part, snapshot in snapshots.stored(fleet, *parts).items()}


def with_metrics(
    fleets: list[Fleet], *parts: str, period: Period | None = None
) -> list[dict[str, Any]]:
    """The same for several fleets in one query, each with its `fleet`."""
    if period:
        return [{"fleet": one, **fleet_metrics(one, *parts, period=period)} for one in fleets]
    rows: dict[int, dict[str, Any]] = {fleet.pk: {"fleet": fleet} for fleet in fleets}
    found = FleetSnapshot.objects.filter(fleet__in=fleets, part__in=parts)
    for fleet_id, part, data in found.values_list("fleet", "part", "data"):
        rows[fleet_id][part] = data
    return list(rows.values())


def fleets_in_order() -> QuerySet[Fleet]:
    """Those with runs first, as only they have an ETTR; then real ones before the demo's."""
    fleets = Fleet.objects.annotate(run_count=Count("runs")).alias(unused=Q(run_count=0))
    return fleets.order_by("unused", "demo", "-run_count", "name")
