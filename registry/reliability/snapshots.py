"""Stored metrics: when they can be trusted, and how they are brought up to date.

Pages show `stored` metrics with their age. The `current_` functions include every committed
write: they return the snapshot when it does, and otherwise compute on the spot.
"""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar, cast

from django.db import transaction
from django.db.models import Min
from django.utils import timezone

from kb.models.fleet import Fleet, Node
from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Status
from registry.models.snapshot import Change, FleetSnapshot, RunSnapshot
from registry.reliability import schemas, units
from registry.reliability.audit import audit_fleet, audit_period, audit_run
from registry.reliability.interval import trusted_node_mtbf
from registry.reliability.mtbf import faults_by_node, fleet_reliability, node_reliability
from registry.reliability.observed import MOST_LISTED
from registry.reliability.outages import read_outages
from registry.reliability.period_runs import read_period_runs
from registry.reliability.run_records import read_run
from registry.reliability.runs import compute_run, compute_runs, settings_of
from registry.reliability.spares import spare_advice
from trainkeep_site.core.batches import batched
from trainkeep_site.core.idempotency import request_digest

REFRESH_EVERY = timedelta(minutes=5)
Part = FleetSnapshot.Part
Metrics = TypeVar("Metrics")


def stored(fleet: Fleet, *parts: str) -> dict[str, FleetSnapshot]:
    """The named parts, in one query. A part that no worker has computed yet is absent."""
    return {snapshot.part: snapshot for snapshot in fleet.snapshots.filter(part__in=parts)}


def current_reliability(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> schemas.Reliability:
    def compute() -> schemas.Reliability:
        return fleet_reliability(read_outages(fleet, since, until))

    return compute() if since or until else _current(fleet, Part.RELIABILITY, compute)


def current_spares(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> schemas.Spares:
    def compute() -> schemas.Spares:
        return spare_advice(read_outages(fleet, since, until))

    return compute() if since or until else _current(fleet, Part.SPARES, compute)


def current_ettr(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> schemas.FleetEttr:
    if since or until:
        return read_period_runs(fleet, since, until).ettr
    return _current(fleet, Part.ETTR, lambda: compute_runs(fleet, None).ettr)


def current_node(
    node: Node, since: datetime | None = None, until: datetime | None = None
) -> schemas.NodeReliability:
    """Only when its fleet was observed comes from a snapshot, as that reads all of its records."""
    snapshot = _trusted(node.fleet, Part.RELIABILITY)
    listed = snapshot.data["observed"] if snapshot else []
    spans = [(units.read_iso(each["since"]), units.read_iso(each["until"])) for each in listed]
    return node_reliability(node, since, until, spans if 0 < len(spans) < MOST_LISTED else None)


def current_interval(run: Run) -> schemas.IntervalAdvice:
    return cast(schemas.IntervalAdvice, _current_run(run).interval)


def current_audit(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> schemas.Audit:
    """Compute the audit afresh.

    It is never taken from a snapshot, because it reads policies, drills and checks, which send no
    signal.
    """
    if since or until:
        reliability = current_reliability(fleet, since, until)
        period = read_period_runs(fleet, since, until)
        return audit_period(reliability, period, lambda: current_spares(fleet))
    reliability = current_reliability(fleet)
    runs = compute_runs(fleet, trusted_node_mtbf(reliability))
    return audit_fleet(fleet, reliability, current_spares(fleet), runs.snapshots)


def current_run_audit(run: Run) -> schemas.Audit:
    return audit_run(_current_run(run))


def _current_run(run: Run) -> RunSnapshot:
    return compute_run(read_run(run), trusted_node_mtbf(current_reliability(run.fleet)))


def _current(fleet: Fleet, part: str, compute: Callable[[], Metrics]) -> Metrics:
    snapshot = _trusted(fleet, part)
    return cast(Metrics, snapshot.data) if snapshot else compute()


def _trusted(fleet: Fleet, part: str) -> FleetSnapshot | None:
    """The snapshot, if it includes every committed write."""
    changes = Change.objects.filter(fleet_id=fleet.pk)
    if part != Part.ETTR:
        changes = changes.filter(outages=True)
    # Asked first: a refresh that ends in between removes changes only as it stores the snapshot.
    if changes.exists():
        return None
    snapshot = stored(fleet, part).get(part)
    if (
        snapshot is None
        or snapshot.computed_at < timezone.now() - 2 * REFRESH_EVERY
        or snapshot.basis != _basis(fleet)
        or (part == Part.ETTR and _unannounced_saves(fleet, snapshot.computed_at))
    ):
        return None
    return snapshot


def _basis(fleet: Fleet) -> str:
    return request_digest(
        {
            **settings_of(fleet),
            "spans": list(fleet.spans.order_by("pk").values_list("since", "until")),
            "first_job": Attempt.objects.filter(run__fleet=fleet).aggregate(at=Min("started_at")),
            "sizes": list(fleet.sizes.order_by("since").values_list("since", "nodes")),
            "nodes": fleet.nodes.count(),
            # An incident that moves to another fleet signals only its new fleet.
            "incidents": fleet.incidents.count(),
        }
    )


def _unannounced_saves(fleet: Fleet, since: datetime) -> bool:
    """Registration sends no signal; a checkpoint is announced when it stops being pending."""
    pending = Checkpoint.objects.filter(status=Status.PENDING, run__fleet=fleet)
    return pending.filter(registered_at__gte=since - timedelta(minutes=1)).exists()


def refresh(fleet: Fleet) -> None:
    """Compute and store a fleet's metrics here and now, as a worker would."""
    metrics = Refresh(fleet)
    with transaction.atomic():
        metrics.store()


class Refresh:
    """All of a fleet's metrics, computed outside any transaction and then stored in one."""

    def __init__(self, fleet: Fleet) -> None:
        began, self._at = time.monotonic(), timezone.now()
        self._fleet, self._basis = fleet, _basis(fleet)
        self._changes = list(Change.objects.filter(fleet_id=fleet.pk).values_list("pk", flat=True))
        outages = read_outages(fleet)
        reliability = fleet_reliability(outages)
        self.spares = spare_advice(outages)
        self._runs = compute_runs(fleet, trusted_node_mtbf(reliability))
        self._parts: dict[str, Any] = {
            Part.RELIABILITY: reliability,
            Part.NODES: faults_by_node(outages),
            Part.SPARES: self.spares,
            Part.ETTR: self._runs.ettr,
            Part.AUDIT: audit_fleet(fleet, reliability, self.spares, self._runs.snapshots),
        }
        self._seconds = time.monotonic() - began

    def store(self) -> None:
        """Call it inside a transaction."""
        if not Fleet.objects.filter(pk=self._fleet.pk).exists():
            return
        for part, data in self._parts.items():
            values = {"computed_at": self._at, "compute_seconds": self._seconds, "data": data}
            FleetSnapshot.objects.update_or_create(
                fleet=self._fleet, part=part, defaults={**values, "basis": self._basis}
            )
        remaining = set(self._fleet.runs.values_list("pk", flat=True))
        RunSnapshot.objects.bulk_create(
            [snapshot for snapshot in self._runs.snapshots if snapshot.pk in remaining],
            batch_size=100,
            update_conflicts=True,
            unique_fields=["run"],
            update_fields=[f.name for f in RunSnapshot._meta.fields if not f.primary_key],
        )
        for batch in batched(self._changes):
            Change.objects.filter(pk__in=batch).delete()
