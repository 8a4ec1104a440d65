"""Reads a fleet's outages and sizes into plain values."""

import math
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter

from django.db.models import BooleanField, ExpressionWrapper, Min, Q, QuerySet
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode
from registry.models.attempt import Attempt
from registry.reliability import schemas, units
from registry.reliability.rows import Seconds, plain_rows
from trainkeep.reliability import Fault, FleetHistory


@dataclass(frozen=True)
class Outages:
    """A fleet's history, and the window of it that metrics are wanted for."""

    fleet: Fleet
    history: FleetHistory
    since: float
    until: float
    now: float
    size_known: bool
    notes: list[str]

    def dated(self, notes: list[str]) -> schemas.Dated:
        return {
            "computed_at": units.iso(self.now),
            "since": units.iso(self.since),
            "until": units.iso(self.until),
            "notes": self.notes + notes,
        }


def is_standing(prefix: str = "") -> Q:
    """Matches the incidents, reached through `prefix`, that are part of the metrics at all."""
    # A guard that is not armed only reports, and the job goes on. Corruption is real anyway.
    unarmed = Q(**{f"{prefix}details__has_key": "armed", f"{prefix}details__armed": False})
    corrupting = Q(**{f"{prefix}cause": "sdc"})
    # Put as a negation, or SQLite walks the index of statuses and with it every incident.
    withdrawn = Q(
        **{f"{prefix}status__in": sorted({*Incident.Status.values} - {*Incident.STANDING})}
    )
    return ~withdrawn & (~unarmed | corrupting)


def is_failure(prefix: str = "") -> Q:
    real = Q(**{f"{prefix}kind": Incident.Kind.UNPLANNED, f"{prefix}game_day": False})
    return is_standing(prefix) & real & ~Q(**{f"{prefix}cause": "preemption"})


def read_faults(links: QuerySet[IncidentNode]) -> list[Fault]:
    rows = plain_rows(
        links.filter(is_failure("incident__")),
        *("node__name", Seconds("incident__occurred_at"), Seconds("cleared_at"), "incident__cause"),
        ExpressionWrapper(Q(incident__details__has_key="repair_unknown"), BooleanField()),
    )
    # Sorted in full, so that of two faults at one instant the same one always names the outage.
    rows.sort(key=itemgetter(1, 3, 0))
    return [
        Fault(node, began, ended and max(began, ended), cause, not (unknown and ended == began))
        for node, began, ended, cause, unknown in rows
    ]


def read_outages(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> Outages:
    """A window never reaches past the recorded history, where nothing is known."""
    now = timezone.now().timestamp()
    faults = read_faults(IncidentNode.objects.filter(incident__fleet=fleet))
    starts = [fault.start for fault in faults]
    sizes = [(size.since.timestamp(), size.nodes) for size in fleet.sizes.order_by("since")]
    size_known, notes = bool(sizes), []
    if not sizes:
        sizes = [(first_record(fleet), fleet.nodes.count())]
        notes.append(
            f"The fleet's size is not set, so the {sizes[0][1]:,} nodes that records mention "
            "stand in for it. That understates the MTBF if there are others."
        )
    if starts and min(starts) < sizes[0][0]:
        sizes[0] = (min(starts), sizes[0][1])

    end = now
    if fleet.history_ends_at and max(starts, default=0) <= fleet.history_ends_at.timestamp():
        end = min(now, fleet.history_ends_at.timestamp())
    elif fleet.history_ends_at:
        notes.append(
            f"The imported trace ends on {fleet.history_ends_at:%Y-%m-%d} and later faults are on "
            "record. Any gap between them counts as time without failures: narrow the window."
        )
    if end in starts:
        # A window leaves its last instant out, yet the history's last fault must count.
        end = math.nextafter(end, math.inf)
    low, high = units.window(since, until)
    first = min(max(low, sizes[0][0]), end)
    last = max(first, min(high, end))
    if first == last:
        notes.append("There is no recorded history in this window.")
    return Outages(fleet, FleetHistory(faults, sizes), first, last, now, size_known, notes)


def first_record(fleet: Fleet) -> float:
    """Where the history of a fleet with no size begins, unless a fault is older."""
    started = Attempt.objects.filter(run__fleet=fleet).aggregate(first=Min("started_at"))["first"]
    return min(started or fleet.created_at, fleet.created_at).timestamp()
