"""A fleet's reliability over one period, in one document."""

from django.utils import timezone

from kb.models.fleet import Fleet
from registry.reliability import schemas, snapshots, units
from registry.reliability.audit import audit_period
from registry.reliability.mtbf import fleet_reliability
from registry.reliability.outages import Outages, read_record
from registry.reliability.period_runs import read_period_runs
from registry.reliability.periods import Period
from registry.reliability.report import costs, practice, shapes
from registry.reliability.report.recovery import recovery
from trainkeep.reliability import HOUR, LOSS_BUCKETS

_ADVICE = 5


def build_report(fleet: Fleet, period: Period) -> shapes.Report:
    before, record = period.shifted(-1), read_record(fleet)
    both = read_period_runs(fleet, (before or period).since, period.until)
    outages, runs = record.window(period.since, period.until), both.over(period.since, period.until)
    reliability, ettr = fleet_reliability(outages), runs.ettr
    audit = audit_period(reliability, runs, lambda: snapshots.current_spares(fleet))
    previous = None
    if before:
        then = record.window(before.since, before.until)
        ettr_then = both.over(before.since, before.until).ettr
        previous = _headline(before, then, fleet_reliability(then), ettr_then)
    notes = reliability["notes"] + ettr["notes"]
    if period.until and period.until > timezone.now():
        notes.insert(0, "The period is not over yet.")
    return {
        "fleet": fleet.name,
        **_headline(period, outages, reliability, ettr),
        "computed_at": reliability["computed_at"],
        "notes": notes,
        "observed": reliability["observed"],
        "gaps": reliability["gaps"],
        "nodes": reliability["nodes"],
        "currency": fleet.currency,
        "objective": fleet.ettr_objective,
        "meets_objective": ettr["meets_objective"],
        "previous": previous,
        "repair_hours": reliability["repair_hours"],
        "nodes_down": reliability["nodes_down"],
        "lost_gpu_hours_by_bucket": {bucket: ettr["gpu_hours"][bucket] for bucket in LOSS_BUCKETS},
        "daily": ettr["daily"],
        "by_cause": costs.by_cause(outages, reliability, ettr),
        "costliest": costs.costliest(outages, runs),
        "phases": practice.phases(fleet, period),
        "send_back": practice.send_back(fleet, period, reliability),
        "drills": practice.drills(fleet, period),
        "game_days": practice.game_days(fleet, period),
        "recovery": recovery(runs),
        "advice": audit["findings"][:_ADVICE],
    }


def _headline(
    period: Period, outages: Outages, reliability: schemas.Reliability, ettr: schemas.FleetEttr
) -> shapes.Headline:
    down = outages.history.down.integral(outages.since, outages.until) / HOUR
    has_runs, was_observed = ettr["ettr"] is not None, reliability["observed_days"] > 0
    return {
        "period": period.label,
        "since": units.iso(period.since.timestamp()) if period.since else reliability["since"],
        "until": units.iso(period.until.timestamp()) if period.until else reliability["until"],
        "observed_days": reliability["observed_days"],
        "failures": reliability["failures"],
        "node_mtbf_days": reliability["node_mtbf_days"],
        "node_mtbf_ci95_days": reliability["node_mtbf_ci95_days"],
        "ettr": ettr["ettr"],
        "interruptions": ettr["interruptions"],
        "job_mtbf_hours": ettr["job_mtbf_hours"],
        "job_mtbf_ci95_hours": ettr["job_mtbf_ci95_hours"],
        "lost_gpu_hours": ettr["lost_gpu_hours"] if has_runs else None,
        "lost_cost": ettr["lost_cost"] if has_runs else None,
        "down_gpu_hours": down * outages.fleet.gpus_per_node if was_observed else None,
    }
