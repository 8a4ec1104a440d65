"""ETTR and losses, of one run or of a fleet's runs weighted by their GPUs."""

import heapq
from collections.abc import Mapping
from datetime import date, datetime, timedelta

from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.run import Run
from registry.reliability import schemas, units
from registry.reliability.run_records import read_run
from registry.reliability.tally import SLIDING_DAYS, Tally, add_tallies, charted_dates, tally_run
from trainkeep.reliability import BUCKETS, HOUR, LOSS_BUCKETS, Ledger, estimate_mtbf

_LISTED = 25
_EPOCH = date(1970, 1, 1)


def run_ettr(
    run: Run, since: datetime | None = None, until: datetime | None = None
) -> schemas.RunEttr:
    now, records = timezone.now().timestamp(), read_run(run)
    tally = tally_run(records, records.timeline(now), *units.window(since, until), now)
    return describe_run(run, tally, now)


def describe_run(run: Run, tally: Tally, now: float) -> schemas.RunEttr:
    metrics = _describe(run.fleet, tally, now)
    # A run's own ETTR is of wall time, however its size changed between attempts.
    seconds = _ledger(tally, "seconds")
    metrics["ettr"] = seconds.ettr
    if seconds.ettr is not None:
        metrics["meets_objective"] = seconds.ettr >= run.fleet.ettr_objective
    return {"run": run.name, **metrics}


def describe_fleet(fleet: Fleet, tallies: Mapping[str, Tally], now: float) -> schemas.FleetEttr:
    total = add_tallies(tallies.values())
    by_run = {name: _ledger(tally, "gpu_seconds").lost for name, tally in tallies.items()}
    return {
        "fleet": fleet.name,
        **_describe(fleet, total, now),
        "runs": int(total.get("counts", {}).get("runs", 0)),
        "by_run": _largest_losses(fleet, by_run),
    }


def _ledger(tally: Tally, table: str) -> Ledger:
    return Ledger({**dict.fromkeys(BUCKETS, 0.0), **tally.get(table, {})})


def _describe(fleet: Fleet, tally: Tally, now: float) -> schemas.Ettr:
    seconds, weighted = _ledger(tally, "seconds"), _ledger(tally, "gpu_seconds")
    counts, span = tally.get("counts", {}), tally.get("span")
    mtbf = estimate_mtbf(seconds.running, int(sum(tally.get("interruptions", {}).values())))
    notes = units.thin_history_notes(mtbf, "unplanned interruption")
    if weighted.ettr is None:
        notes.append("No attempt was running in this time, so there is no ETTR.")
    if counts.get("without_saves"):
        notes.append(
            "A scheduler's records do not show checkpoints, so lost work is unknown for the runs "
            "imported from one, and the ETTR is an upper bound."
        )
    recovering, timed = counts.get("recovery_seconds"), counts.get("timed_saves")
    return {
        **_standing(weighted, fleet.ettr_objective),
        "objective": fleet.ettr_objective,
        "productive_seconds": seconds.seconds["productive"],
        "lost_seconds": {bucket: seconds.seconds[bucket] for bucket in LOSS_BUCKETS},
        "planned_seconds": seconds.seconds["planned"],
        "wall_seconds": sum(seconds.seconds.values()),
        "computed_at": units.iso(now),
        "since": units.iso(span["since"]) if span else None,
        "until": units.iso(span["until"]) if span else None,
        "notes": notes,
        "gpu_hours": {bucket: amount / HOUR for bucket, amount in weighted.seconds.items()},
        "lost_gpu_hours": weighted.lost / HOUR,
        "lost_cost": cost(fleet, weighted.lost / HOUR),
        "currency": fleet.currency,
        "sliding": [
            {"days": days, **_standing(_ledger(tally, f"last_{days}_days"), fleet.ettr_objective)}
            for days in SLIDING_DAYS
        ],
        "daily": [_day(tally, number) for number in charted_dates(tally)],
        "by_cause": _by_cause(fleet, tally, seconds.running),
        "by_node": _largest_losses(fleet, tally.get("by_node", {})),
        "interruptions": mtbf.failures,
        "job_mtbf_hours": units.per(mtbf.value, HOUR),
        "job_mtbf_ci95_hours": units.interval(mtbf, HOUR),
        "mean_recovery_seconds": units.per(recovering, mtbf.failures) if mtbf.failures else None,
        "mean_blocking_seconds": seconds.seconds["saving"] / timed if timed else None,
        "attempts": int(counts.get("attempts", 0)),
        "checkpoints": int(counts.get("checkpoints", 0)),
        "incidents": int(counts.get("incidents", 0)),
    }


def cost(fleet: Fleet, gpu_hours: float) -> float | None:
    return None if fleet.price_per_gpu_hour is None else gpu_hours * fleet.price_per_gpu_hour


def _standing(ledger: Ledger, objective: float) -> schemas.Standing:
    left, budget = ledger.budget_left(objective), (1 - objective) * ledger.counted
    return {
        "ettr": ledger.ettr,
        "meets_objective": None if ledger.ettr is None else ledger.ettr >= objective,
        "error_budget_left": left / budget if budget > 0 else None,
        "error_budget_left_gpu_hours": None if ledger.ettr is None else left / HOUR,
    }


def _day(tally: Tally, number: int) -> schemas.Day:
    key = str(number)
    counted = tally["daily_counted"].get(key, 0)
    return {
        "date": (_EPOCH + timedelta(days=number)).isoformat(),
        "ettr": min(1.0, tally["daily_productive"][key] / counted) if counted > 0 else None,
        "interruptions": int(tally.get("daily_interruptions", {}).get(key, 0)),
    }


def _loss(fleet: Fleet, name: str, gpu_seconds: float) -> schemas.Loss:
    return {"name": name, "gpu_hours": gpu_seconds / HOUR, "cost": cost(fleet, gpu_seconds / HOUR)}


def _largest_losses(fleet: Fleet, losses: Mapping[str, float]) -> list[schemas.Loss]:
    largest = heapq.nsmallest(_LISTED, losses.items(), key=lambda item: (-item[1], item[0]))
    return [_loss(fleet, name, amount) for name, amount in largest if amount > 0]


def _by_cause(fleet: Fleet, tally: Tally, running: float) -> list[schemas.CauseLoss]:
    interruptions = tally.get("interruptions", {})
    losses = {**dict.fromkeys(interruptions, 0.0), **tally.get("by_cause", {})}
    rows: list[schemas.CauseLoss] = []
    for cause, amount in sorted(losses.items(), key=lambda item: (-item[1], item[0])):
        mtbf = estimate_mtbf(running, int(interruptions.get(cause, 0)))
        rows.append(
            {
                **_loss(fleet, cause, amount),
                "interruptions": mtbf.failures,
                "job_mtbf_hours": units.per(mtbf.value, HOUR),
                "job_mtbf_ci95_hours": units.interval(mtbf, HOUR),
            }
        )
    return rows
