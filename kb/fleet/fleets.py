"""What an operator says about a fleet: its size through time, its price and its objective."""

import math
from datetime import datetime
from typing import Any, TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.models.fleet import Fleet, FleetSize
from kb.signals import history_changed
from trainkeep_site.core.locks import lock_history

MAX_SIZE = 10_000_000
# The bounds of each number, and how to say them.
_RANGES = {
    "gpus_per_node": (1, 1_024, "Must lie between 1 and 1,024."),
    "ettr_objective": (0.01, 0.9999, "Must be a fraction below 1, such as 0.95."),
    "price_per_gpu_hour": (0, 1e9, "Must be a price of zero or more."),
}


class FleetChanges(TypedDict, total=False):
    gpus_per_node: int
    ettr_objective: float
    price_per_gpu_hour: float | None
    currency: str


@transaction.atomic
def update_fleet(fleet: Fleet, **changes: Unpack[FleetChanges]) -> Fleet:
    lock_history()
    values: dict[str, Any] = dict(changes)
    for field, value in values.items():
        if field == "currency":
            if not (0 < len(value) <= 8 and value.isprintable()):
                raise ValidationError({field: "Give a code or a sign, such as USD."})
        elif value is not None or field != "price_per_gpu_hour":
            low, high, message = _RANGES[field]
            if value is None or not (math.isfinite(value) and low <= value <= high):
                raise ValidationError({field: message})
        setattr(fleet, field, value)
    fleet.save(update_fields=list(changes))
    history_changed.send(Fleet, fleet=fleet)
    return fleet


@transaction.atomic
def set_size(fleet: Fleet, nodes: int | None, since: datetime | None = None) -> None:
    """Say how many nodes the fleet has from a time on. None withdraws the entry at that time.

    Without a time, a first size covers all of the fleet's records, and a later one starts now.
    """
    lock_history()
    if nodes is None:
        if not since or not fleet.sizes.filter(since=since).delete()[0]:
            raise ValidationError({"since": "No size begins at this time."})
    elif not 0 <= nodes <= MAX_SIZE:
        raise ValidationError({"nodes": f"Must lie between 0 and {MAX_SIZE:,}."})
    else:
        since = since or (timezone.now() if fleet.sizes.exists() else _first_record(fleet))
        FleetSize.objects.update_or_create(fleet=fleet, since=since, defaults={"nodes": nodes})
    history_changed.send(Fleet, fleet=fleet)


def _first_record(fleet: Fleet) -> datetime:
    first = fleet.incidents.order_by("occurred_at").first()
    return min(first.occurred_at, fleet.created_at) if first else fleet.created_at
