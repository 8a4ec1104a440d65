"""Checks fleets and runs against good practice, from their records."""

import math
from collections.abc import Iterable
from datetime import datetime

from django.utils import timezone

from kb.models.fleet import Fleet
from registry.models.snapshot import RunSnapshot
from registry.reliability import schemas, units
from registry.reliability.audit import handling, readiness, recoverability
from registry.reliability.audit.scope import EFFORTS, AuditedRun, Scope, needs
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
    found = [*readiness.findings(scope, reliability, spares), *handling.outside_runs(scope)]
    return _report(scope, gpus, None, found)


def audit_run(snapshot: RunSnapshot) -> schemas.Audit:
    scope = _scope(snapshot.run.fleet, [snapshot], timezone.now())
    return _report(scope, snapshot.interval["gpus"] or 0, snapshot.run.name, [])


def _scope(fleet: Fleet, snapshots: list[RunSnapshot], until: datetime) -> Scope:
    runs = {
        each.run.pk: AuditedRun(
            each.run,
            each.metrics,
            each.interval,
            slowdown_gpu_hours=each.tally.get("last_30_days", {}).get("slowdown", 0) / HOUR,
            recent_loss_by_node={
                node: amount / HOUR for node, amount in each.tally.get("recent_by_node", {}).items()
            },
            under_way=each.under_way,
        )
        for each in snapshots
    }
    return Scope(fleet, runs, until)


def _report(
    scope: Scope, gpus: int, run: str | None, of_fleet: Iterable[schemas.Finding]
) -> schemas.Audit:
    found = [*of_fleet, *handling.findings(scope), *recoverability.findings(scope)]
    found.sort(key=_rank)
    return {
        "fleet": scope.fleet.name,
        "run": run,
        "computed_at": units.iso(scope.until.timestamp()),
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
