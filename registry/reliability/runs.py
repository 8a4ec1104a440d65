"""The metrics of all of a fleet's runs, computing only those that can have changed."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Count
from django.utils import timezone

from kb.models.fleet import Fleet
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Status
from registry.models.snapshot import Change, RunSnapshot
from registry.reliability import ettr, schemas, units
from registry.reliability.interval import interval_advice
from registry.reliability.run_records import RunRecords, read_runs
from registry.reliability.tally import SLIDING_DAYS, Tally, tally_run
from trainkeep.reliability import DAY, Timeline
from trainkeep_site.core.idempotency import request_digest

# Increase this when a schema or a rule changes; every snapshot is then computed again.
FORMAT = 2


@dataclass(frozen=True)
class RunMetrics:
    """The fleet's ETTR, and the unsaved snapshots of the runs that had to be computed for it."""

    ettr: schemas.FleetEttr
    snapshots: list[RunSnapshot]


def settings_of(fleet: Fleet) -> dict[str, Any]:
    names = ("gpus_per_node", "ettr_objective", "price_per_gpu_hour", "currency")
    return {"format": FORMAT, **{name: getattr(fleet, name) for name in names}}


def compute_run(records: RunRecords, node_mtbf: float | None, basis: str = "") -> RunSnapshot:
    moment = timezone.now()
    now = moment.timestamp()
    timeline = records.timeline(now)
    tally = tally_run(records, timeline, *units.window(None, None), now)
    metrics = ettr.describe_run(records.run, tally, now)
    return RunSnapshot(
        run=records.run,
        computed_at=moment,
        basis=basis,
        settled=_last_active(records, timeline) < now - max(SLIDING_DAYS) * DAY,
        under_way=is_under_way(records, timeline, now),
        ettr=metrics["ettr"],
        metrics=metrics,
        interval=interval_advice(records, timeline, node_mtbf, now),
        tally=tally,
    )


def is_under_way(records: RunRecords, timeline: Timeline, now: float) -> bool:
    completed = records.attempts and records.attempts[-1].reason == Attempt.Reason.COMPLETED
    finished = records.from_scheduler or completed or records.run.archived_at
    return not finished and _last_active(records, timeline) > now - 7 * DAY


def _last_active(records: RunRecords, timeline: Timeline) -> float:
    if records.attempts:
        return timeline.end
    saved = (tier[-1].at for tier in records.saves.values())
    return max(saved, default=records.run.created_at.timestamp())


def compute_runs(fleet: Fleet, node_mtbf: float | None) -> RunMetrics:
    """Runs that ended long ago and have not changed since are taken from their snapshots."""
    now, settings = timezone.now().timestamp(), settings_of(fleet)
    changed = set(Change.objects.filter(fleet_id=fleet.pk).values_list("run_id", "outages"))
    pending = Checkpoint.objects.filter(status=Status.PENDING, run__fleet=fleet)
    unverified = set(pending.values_list("run_id", flat=True).distinct())
    runs = list(fleet.runs.annotate(logged=Count("incidents")))
    settled = RunSnapshot.objects.filter(run__fleet=fleet, settled=True)
    kept = {row[0]: row[1:] for row in settled.values_list("run_id", "basis", "tally")}

    tallies: dict[int, Tally] = {}
    bases = {run.pk: request_digest({**settings, "incidents": run.logged}) for run in runs}
    for key, basis in bases.items():
        touched = key in unverified or changed & {(key, True), (key, False), (None, False)}
        if not touched and key in kept and kept[key][0] == basis:
            tallies[key] = kept[key][1]
    snapshots = [
        compute_run(records, node_mtbf, bases[records.run.pk])
        for records in read_runs([run for run in runs if run.pk not in tallies])
    ]
    tallies.update((snapshot.pk, snapshot.tally) for snapshot in snapshots)
    counted = {run.name: tallies[run.pk] for run in runs if not run.game_day}
    return RunMetrics(ettr.describe_fleet(fleet, counted, now), snapshots)
