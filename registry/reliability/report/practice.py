"""How a period's incidents kept to their budgets, what was rehearsed, and what hardware is bad."""

from collections import defaultdict

import numpy as np
from django.db.models import Count, Min, Q, QuerySet

from kb.fleet import budgets
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident, IncidentNode
from registry.models.drill import Drill, DrillStatus
from registry.models.game_day import GameDay
from registry.reliability import schemas, units
from registry.reliability.audit.readiness import repeated_faults
from registry.reliability.outages import is_failure
from registry.reliability.periods import Period
from registry.reliability.report import shapes
from trainkeep.causes import HARDWARE_CAUSES
from trainkeep_site.core.text import counted

_MOST_NODES = 20
# Their times are those of a node's repair, which has no budget.
_NODE_OUTAGES = (Incident.Source.OUTAGE, Incident.Source.REPAIR)


def _within(period: Period, field: str) -> Q:
    ends = {f"{field}__gte": period.since, f"{field}__lt": period.until}
    return Q(**{lookup: end for lookup, end in ends.items() if end})


def _faults(fleet: Fleet, period: Period) -> QuerySet[Incident]:
    return Incident.objects.filter(is_failure(), _within(period, "occurred_at"), fleet=fleet)


def phases(fleet: Fleet, period: Period) -> list[shapes.Phase]:
    """An incident with no run, and no time but its start and end, is only a node's outage."""
    only_an_outage = Q(run=None, detected_at=None, localized_at=None, restarted_at=None)
    handled = _faults(fleet, period).exclude(only_an_outage).exclude(source__in=_NODE_OUTAGES)
    timed = defaultdict(list)
    for incident in handled.only("kind", "budgets", "details", *budgets.TIMES).iterator():
        for phase in budgets.phases(incident):
            if phase.seconds is not None:
                timed[phase.name].append(phase)
    return [_phase(name, timed[name]) for name in budgets.PHASE_ENDS]


def _phase(name: str, timed: list[budgets.Phase]) -> shapes.Phase:
    lengths = [phase.seconds or 0.0 for phase in timed]
    median, p90 = np.percentile(lengths, [50, 90]).tolist() if timed else (None, None)
    allowed = [phase.budget_seconds for phase in timed if phase.budget_seconds is not None]
    return {
        "phase": name,
        "incidents": len(timed),
        "over_budget": sum(phase.over for phase in timed),
        "median_seconds": median,
        "p90_seconds": p90,
        "least_budget_seconds": min(allowed, default=None),
        "most_budget_seconds": max(allowed, default=None),
    }


def send_back(
    fleet: Fleet, period: Period, reliability: schemas.Reliability
) -> list[shapes.NodeToReturn]:
    """Nodes that corrupted data, or failed too often for chance, unless they are retired."""
    repeated = repeated_faults(reliability)
    hardware = _faults(fleet, period).filter(cause__in=HARDWARE_CAUSES | {"unknown"})
    counts = (
        IncidentNode.objects.filter(incident__in=hardware)
        .exclude(node__state=Node.State.RETIRED)
        .values_list("node__name", "node__state")
        .annotate(faults=Count("pk"), corrupting=Count("pk", filter=Q(incident__cause="sdc")))
        .filter(Q(corrupting__gt=0) | Q(node__name__in=list(repeated)))
        .order_by("-corrupting", "-faults", "node__name")
    )
    return [
        {
            "node": node,
            "reason": "Named for silent data corruption"
            if corrupting
            else f"{counted(repeated[node], 'fault')} within 30 days",
            "faults": faults,
            "state": state,
        }
        for node, state, faults, corrupting in counts[:_MOST_NODES]
    ]


def drills(fleet: Fleet, period: Period) -> list[shapes.Drills]:
    held = Drill.objects.filter(_within(period, "finished_at"), run__fleet=fleet)
    rows = held.values_list("kind", "status").annotate(Count("pk")).order_by()
    counts = defaultdict(int, {(kind, status): count for kind, status, count in rows})
    return [
        {
            "kind": kind,
            "passed": counts[kind, DrillStatus.PASSED],
            "failed": counts[kind, DrillStatus.FAILED],
            "inconclusive": counts[kind, DrillStatus.INCONCLUSIVE],
        }
        for kind in Drill.Kind.values
    ]


def game_days(fleet: Fleet, period: Period) -> list[shapes.GameDay]:
    """Each is dated by its first fault, as it may have been written up later."""
    held = fleet.game_days.filter(status__in=GameDay.HELD).annotate(
        held_at=Min("scenarios__injected_at"),
        scored=Count("scenarios", filter=Q(scenarios__status__in=GameDay.HELD)),
        passed=Count("scenarios", filter=Q(scenarios__status=GameDay.Status.PASSED)),
    )
    return [
        {
            "id": str(day.id),
            "title": day.title,
            "held_at": units.iso((day.held_at or day.planned_for).timestamp()),
            "status": day.status,
            "scenarios": day.scored,
            "passed": day.passed,
        }
        for day in held.filter(_within(period, "held_at")).order_by("held_at")
    ]
