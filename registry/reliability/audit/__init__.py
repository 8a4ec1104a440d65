"""Checks fleets and runs against good practice, from their records."""

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from django.utils import timezone

from kb.models.fleet import Fleet
from registry.models.snapshot import RunSnapshot
from registry.reliability import schemas, units
from registry.reliability.audit import handling, readiness, recoverability
from registry.reliability.audit.scope import AUDITED, EFFORTS, AuditedRun, Scope, needs
from registry.reliability.ettr import describe_run
from registry.reliability.interval import interval_advice, trusted_node_mtbf
from registry.reliability.period_runs import PeriodRun, PeriodRuns
from registry.reliability.runs import is_under_way
from trainkeep.reliability import HOUR

_LISTED = 200


def audit_fleet(
    fleet: Fleet,
    reliability: schemas.Reliability,
    spares: schemas.Spares,
    runs: Iterable[RunSnapshot],
) -> schemas.Audit:
    """The fleet, and each of its runs that was active in the audited days."""
    recent = [each for each in runs if not each.settled and not each.run.game_day]
    scope = _scope(fleet, recent, timezone.now())
    gpus = reliability["nodes"] * reliability["gpus_per_node"]
    found = [*readiness.findings(scope, reliability, spares), *_of_the_past(scope, reliability)]
    return _report(scope, gpus, None, found)


def audit_period(
    reliability: schemas.Reliability, runs: PeriodRuns, spares: Callable[[], schemas.Spares]
) -> schemas.Audit:
    """How a period's faults were handled. What is amiss today is added if it ended lately.

    `spares` gives today's advice.
    """
    now = timezone.now()
    until = min(runs.until or now, now)
    since = min(runs.since or datetime.fromisoformat(reliability["since"] or ""), until)
    is_recent, node_mtbf = until >= now - AUDITED, trusted_node_mtbf(reliability)
    audited = {
        run.records.run.pk: _in_period(run, node_mtbf, runs.now, is_recent) for run in runs.active
    }
    scope = Scope(runs.fleet, audited, since, until)
    found = list(_of_the_past(scope, reliability))
    if is_recent:
        found += readiness.findings(scope, reliability, spares())
    audit = _report(scope, reliability["nodes"] * reliability["gpus_per_node"], None, found)
    if not is_recent:
        audit["notes"].append("Settings, spares and drills are audited only for recent periods.")
    return audit


def _of_the_past(scope: Scope, reliability: schemas.Reliability) -> Iterator[schemas.Finding]:
    yield from readiness.offenders(scope, reliability)
    yield from handling.outside_runs(scope)


def _in_period(run: PeriodRun, node_mtbf: float | None, now: float, is_recent: bool) -> AuditedRun:
    metrics = describe_run(run.records.run, run.tally, now)
    return AuditedRun(
        run.records.run,
        metrics,
        interval_advice(run.records, run.timeline, node_mtbf, now),
        ettr=metrics["ettr"],
        slowdown_gpu_hours=metrics["gpu_hours"]["slowdown"],
        recent_loss_by_node=_hours(run.tally.get("recent_by_node", {})),
        under_way=is_recent and is_under_way(run.records, run.timeline, now),
    )


def _hours(table: dict[str, float]) -> dict[str, float]:
    return {name: amount / HOUR for name, amount in table.items()}


def audit_run(snapshot: RunSnapshot) -> schemas.Audit:
    scope = _scope(snapshot.run.fleet, [snapshot], timezone.now())
    return _report(scope, snapshot.interval["gpus"] or 0, snapshot.run.name, [])


def _scope(fleet: Fleet, snapshots: list[RunSnapshot], until: datetime) -> Scope:
    runs = {
        each.run.pk: AuditedRun(
            each.run,
            each.metrics,
            each.interval,
            ettr=each.metrics["sliding"][-1]["ettr"],
            slowdown_gpu_hours=each.tally.get("last_30_days", {}).get("slowdown", 0) / HOUR,
            recent_loss_by_node=_hours(each.tally.get("recent_by_node", {})),
            under_way=each.under_way,
        )
        for each in snapshots
    }
    return Scope(fleet, runs, until - AUDITED, until)


def _report(
    scope: Scope, gpus: int, run: str | None, of_fleet: Iterable[schemas.Finding]
) -> schemas.Audit:
    found = [*of_fleet, *handling.findings(scope), *recoverability.findings(scope)]
    found.sort(key=_rank)
    return {
        "fleet": scope.fleet.name,
        "run": run,
        "computed_at": units.iso(timezone.now().timestamp()),
        "since": units.iso(scope.since.timestamp()),
        "until": units.iso(scope.until.timestamp()),
        "notes": [] if scope.runs else ["No run was active in these days, so none was audited."],
        "gpus": gpus,
        "needs": needs(gpus),
        "runs": len(scope.runs),
        "currency": scope.fleet.currency,
        "findings": found[:_LISTED],
        "finding_count": len(found),
    }


def _rank(finding: schemas.Finding) -> tuple[float, int, float]:
    """Rank findings by gain.

    Estimates are rough, so among gains of the same power of two the cheapest remedy comes first.
    """
    gain = finding["gpu_hours_saved"]
    size = math.floor(math.log2(gain)) if gain else -math.inf
    return -size, EFFORTS.index(finding["effort"]), -(gain or 0)
