"""What each cause and each incident cost within a period."""

import heapq
import math
import uuid
from collections import Counter, defaultdict
from datetime import UTC, datetime

import numpy as np
from django.db.models import Q

from kb.models.incident import Incident, IncidentNode
from registry.reliability import schemas, units
from registry.reliability.ettr import cost
from registry.reliability.outages import OUTAGE_END, Outages, is_failure
from registry.reliability.period_runs import PeriodRuns
from registry.reliability.report import shapes
from registry.reliability.rows import Seconds, plain_rows, text
from trainkeep.reliability import HOUR

_LISTED = 10


def by_cause(
    outages: Outages, reliability: schemas.Reliability, ettr: schemas.FleetEttr
) -> list[shapes.Cause]:
    failures = {row["cause"]: row["failures"] for row in reliability["by_cause"]}
    losses = {row["name"]: row for row in ettr["by_cause"]}
    down = _down_gpu_hours(outages, [(o.cause, o.start, o.end) for o in outages.history.outages])
    rows: list[shapes.Cause] = []
    for cause in {*failures, *losses, *down}:
        loss = losses.get(cause)
        lost = None if ettr["ettr"] is None else loss["gpu_hours"] if loss else 0.0
        rows.append(
            {
                "cause": cause,
                "failures": failures.get(cause, 0),
                "interruptions": loss["interruptions"] if loss else 0,
                "lost_gpu_hours": lost,
                "lost_cost": None if lost is None else cost(outages.fleet, lost),
                "down_gpu_hours": down.get(cause, 0.0),
            }
        )
    return sorted(
        rows, key=lambda r: (-(r["lost_gpu_hours"] or 0), -r["down_gpu_hours"], r["cause"])
    )


def costliest(outages: Outages, runs: PeriodRuns) -> list[shapes.CostlyIncident]:
    """By what runs lost to them, then by how long their nodes were down."""
    lost = Counter[str]()
    for run in runs.tallied:
        lost.update(run.tally.get("by_incident", {}))
    since, until = (datetime.fromtimestamp(at, UTC) for at in (outages.since, outages.until))
    links = IncidentNode.objects.alias(back=OUTAGE_END).filter(
        is_failure("incident__"),
        Q(back=None) | Q(back__gte=since),
        incident__fleet=outages.fleet,
        incident__occurred_at__lte=until,
    )
    columns = ("node__name", text("incident"), Seconds("incident__occurred_at"))
    faults = outages.history.faults(-math.inf, outages.until)
    untimed = {(fault.node, fault.start) for fault in faults if not fault.timed}
    stretches = [
        (name, start, end)
        for node, name, start, end in plain_rows(links, *columns, Seconds(OUTAGE_END))
        if end is not None or (node, start) not in untimed
    ]
    down = _down_gpu_hours(outages, stretches)
    names = heapq.nlargest(
        _LISTED, {*lost, *down}, key=lambda name: (lost[name], down.get(name, 0), name)
    )
    found = Incident.objects.select_related("run").prefetch_related("nodes").in_bulk(names)
    rows: list[shapes.CostlyIncident] = []
    for name in names:
        if incident := found.get(uuid.UUID(name)):
            gpu_hours = None if runs.ettr["ettr"] is None else lost[name] / HOUR
            rows.append(
                {
                    "id": str(incident.id),
                    "title": incident.title,
                    "cause": incident.cause,
                    "occurred_at": units.iso(incident.occurred_at.timestamp()),
                    "run": incident.run.name if incident.run else None,
                    "nodes": sorted(node.name for node in incident.nodes.all()),
                    "lost_gpu_hours": gpu_hours,
                    "lost_cost": None if gpu_hours is None else cost(outages.fleet, gpu_hours),
                    "down_gpu_hours": down.get(name, 0.0),
                }
            )
    return rows


def _down_gpu_hours(
    outages: Outages, stretches: list[tuple[str, float, float | None]]
) -> dict[str, float]:
    """Sum (name, start, end) of nodes' outages by name, within the window's observed time."""
    ends = np.array([(start, np.inf if end is None else end) for _, start, end in stretches])
    clipped = np.clip(ends.reshape(-1, 2), outages.since, outages.until)
    lengths = np.diff(outages.history.observed.clock(clipped)).ravel().tolist()
    sums: defaultdict[str, float] = defaultdict(float)
    for (name, _, _), seconds in zip(stretches, lengths, strict=True):
        if seconds > 0:
            sums[name] += seconds * outages.fleet.gpus_per_node / HOUR
    return dict(sums)
