"""How often a run should save, from its measured blocking time and its rolling MTBF."""

from itertools import pairwise
from statistics import median

from registry.reliability import schemas, units
from registry.reliability.run_records import RunRecords
from trainkeep.reliability import (
    DAY,
    HOUR,
    OVERHEAD_BUDGET,
    PUBLISHED_DEFAULTS,
    Mtbf,
    Save,
    Timeline,
    daly_interval,
    efficiency,
    save_overhead,
    young_interval,
)

_ROLLING = 30 * DAY
_RECENT_SAVES = 20
_ENOUGH_INTERRUPTIONS = 3


def interval_advice(
    records: RunRecords, timeline: Timeline, node_mtbf: float | None, now: float
) -> schemas.IntervalAdvice:
    """`node_mtbf` is the fleet's, where its history is long enough to give one."""
    since = timeline.end - _ROLLING
    observed = timeline.job_mtbf(since)
    mtbf, source = _job_mtbf(observed, node_mtbf, records.latest_nodes)
    gpus = records.gpus[records.attempts[-1].id] if records.attempts else None
    ledger = timeline.ledger(since)
    restart = (ledger.counted - ledger.running) / observed.failures if observed.failures else 0
    # Without an attempt the job's size is unknown, and with it the MTBF.
    known = mtbf if records.attempts else None
    tiers = [
        _tier(tier, saves[-_RECENT_SAVES:], known, min(restart, mtbf), gpus or 0)
        for tier, saves in sorted(records.saves.items(), key=lambda item: -len(item[1]))
    ]
    notes = []
    if not records.attempts:
        notes.append("The run has reported no attempt, so its size and its MTBF are unknown.")
    elif observed.failures < _ENOUGH_INTERRUPTIONS:
        notes.append(f"The run has too few interruptions for an MTBF of its own: using {source}.")
    if not any(tier["blocking_seconds"] for tier in tiers):
        notes.append("No checkpoint has reported how long it blocked training.")
    return {
        "run": records.run.name,
        "computed_at": units.iso(now),
        "advised_seconds": tiers[0]["daly_seconds"] if tiers else None,
        "in_use_seconds": tiers[0]["in_use_seconds"] if tiers else None,
        "overhead_budget": OVERHEAD_BUDGET,
        "gpus": gpus,
        "job_mtbf_hours": units.per(known, HOUR),
        "job_mtbf_source": source if known else None,
        "interruptions": observed.failures,
        "tiers": tiers,
        "notes": notes,
    }


def trusted_node_mtbf(reliability: schemas.Reliability) -> float | None:
    days = reliability["node_mtbf_days"]
    return days * DAY if days and reliability["failures"] >= units.FEW_FAILURES else None


def _job_mtbf(observed: Mtbf, node_mtbf: float | None, nodes: int) -> tuple[float, str]:
    if observed.value and observed.failures >= _ENOUGH_INTERRUPTIONS:
        return observed.value, "the run's last 30 days"
    published, reference = PUBLISHED_DEFAULTS["node_mtbf"]
    predicted = (node_mtbf or published) / nodes
    # Even a short history of the run can rule out the predicted MTBF.
    if observed.high and predicted > observed.high:
        return observed.high, "the upper 95% bound of the run's own MTBF"
    if observed.low and predicted < observed.low:
        return observed.low, "the lower 95% bound of the run's own MTBF"
    return predicted, "the fleet's node MTBF over the run's nodes" if node_mtbf else reference


def _tier(
    tier: str, saves: list[Save], mtbf: float | None, restart: float, gpus: int
) -> schemas.TierInterval:
    measured = [save.blocking for save in saves if save.blocking > 0]
    gaps = [b.at - a.at - b.blocking for a, b in pairwise(saves) if a.attempt == b.attempt]
    blocking = median(measured) if measured else None
    in_use = max(0.0, median(gaps)) if gaps else None
    overhead = save_overhead(in_use, blocking) if blocking and in_use is not None else None
    row: schemas.TierInterval = {
        "tier": tier,
        "saves": len(saves),
        "blocking_seconds": blocking,
        "in_use_seconds": in_use,
        "young_seconds": None,
        "daly_seconds": None,
        "overhead": overhead,
        "advised_overhead": None,
        "over_budget": None if overhead is None else overhead > OVERHEAD_BUDGET,
        "gpu_hours_saved_a_day": None,
    }
    if blocking and mtbf:
        advised = daly_interval(blocking, mtbf)
        row["young_seconds"], row["daly_seconds"] = young_interval(blocking, mtbf), advised
        row["advised_overhead"] = save_overhead(advised, blocking)
        if in_use is not None:
            after, before = (
                efficiency(each, blocking, mtbf, restart) for each in (advised, in_use)
            )
            row["gpu_hours_saved_a_day"] = max(0.0, after - before) * gpus * 24
    return row
