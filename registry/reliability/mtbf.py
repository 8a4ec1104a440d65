"""A fleet's MTBF and repair times: in all, by cause, over time and by node."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import numpy as np
from django.utils import timezone

from kb.models.fleet import Node
from registry.reliability import schemas, units
from registry.reliability.observed import read_observed
from registry.reliability.outages import FleetRecord, Outages, carried_exposure, read_faults
from trainkeep.reliability import (
    DAY,
    HOUR,
    MAX_BACKTEST_DAYS,
    Fault,
    FleetHistory,
    Mtbf,
    Stretch,
    estimate_mtbf,
    offender_lift,
    repeat_offenders,
    summarize_repairs,
)

_OFFENDERS = 20
_MOST_PERIODS = 60
_JOB_NODES = (16, 128, 1024, 8192)


def fleet_reliability(outages: Outages) -> schemas.Reliability:
    history, since, until = outages.history, outages.since, outages.until
    started = history.started(since, until)
    exposure, notes = carried_exposure(outages)
    mtbf, down = estimate_mtbf(exposure, len(started)), history.nodes_down(since, until)
    size, per_node = history.size.at(until), outages.fleet.gpus_per_node
    jobs = [_job(mtbf, nodes, per_node) for nodes in (*_JOB_NODES, size) if 0 < nodes < size]
    whole = _job(mtbf, size, per_node)
    metrics = _failures(started, mtbf.exposure, until)
    notes += units.thin_history_notes(mtbf, "node failure")
    if unfinished := metrics["repair_hours"]["unfinished"]:
        notes.append(f"Repair times leave out the outages that are still open: {unfinished:,}.")
    # Rankings go back no further than a backtest does, even if a mistyped year asks for more.
    ranked_since = max(since, until - MAX_BACKTEST_DAYS * DAY)
    return {
        "fleet": outages.fleet.name,
        **metrics,
        **outages.dated(notes),
        "nodes": size,
        "gpus_per_node": per_node,
        "size_known": outages.size_known,
        "exposure_node_days": history.exposure(since, until) / DAY,
        "gpu_mtbf_days": units.per(mtbf.scaled(per_node).value, DAY),
        "gpu_mtbf_ci95_days": units.interval(mtbf.scaled(per_node), DAY),
        "job_mtbf_hours": whole["mtbf_hours"],
        "job_mtbf_ci95_hours": whole["mtbf_ci95_hours"],
        "jobs": [*jobs, whole] if size else [],
        "nodes_down": {
            "mean": down.mean if down else None,
            "p50": down.p50 if down else None,
            "p99": down.p99 if down else None,
            "max": down.max if down else None,
            "now": history.down.at(until),
        },
        "by_cause": _by_cause(history, started, mtbf.exposure, until),
        "over_time": _over_time(history, since, until) if exposure else [],
        "offenders": [
            _node_failures(node, _alone(outages, faults))
            for node, faults in _worst_nodes(history, since, until).items()
        ],
        "offender_lift": offender_lift(history, ranked_since, until),
        "offender_lift_all_time": offender_lift(history, ranked_since, until, memory=math.inf),
    }


def faults_by_node(outages: Outages) -> dict[str, list[int]]:
    """{node: [faults in the last 30 days, faults in all]} for the nodes that have any."""
    ranked = repeat_offenders(outages.history, outages.since, outages.until)
    return {each.node: [each.recent_faults, each.faults] for each in ranked}


def node_reliability(
    node: Node,
    since: datetime | None = None,
    until: datetime | None = None,
    observed: list[Stretch] | None = None,
) -> schemas.NodeReliability:
    """One node's record, taking it to have been in its fleet whenever that was `observed`."""
    now = timezone.now().timestamp()
    observed = read_observed(node.fleet, now) if observed is None else observed
    faults = read_faults(node.incident_links.all())
    # A fault from the node's time in another fleet counts too.
    history = FleetHistory(faults, 1, [*observed, *((f.start, f.start) for f in faults)])
    outages = FleetRecord(node.fleet, history, now, size_known=True).window(since, until)
    exposure, notes = carried_exposure(outages)
    mtbf = estimate_mtbf(exposure, history.failures(outages.since, outages.until))
    return {
        **_node_failures(node.name, outages),
        **outages.dated(notes + units.thin_history_notes(mtbf, "failure")),
    }


def _failures(started: Sequence[Fault], exposure: float, until: float) -> schemas.Failures:
    mtbf = estimate_mtbf(exposure if exposure >= DAY else 0, len(started))
    repairs = summarize_repairs(started, until)
    return {
        "failures": mtbf.failures,
        "node_mtbf_days": units.per(mtbf.value, DAY),
        "node_mtbf_ci95_days": units.interval(mtbf, DAY),
        "repair_hours": {
            "median": units.per(repairs.median, HOUR),
            "mean": units.per(repairs.mean, HOUR),
            "p90": units.per(repairs.p90, HOUR),
            "finished": repairs.finished,
            "unfinished": repairs.unfinished,
        },
    }


def _job(node_mtbf: Mtbf, nodes: int, gpus_per_node: int) -> schemas.PredictedJob:
    mtbf = node_mtbf.scaled(1 / nodes if nodes else 0)
    return {
        "nodes": nodes,
        "gpus": nodes * gpus_per_node,
        "mtbf_hours": units.per(mtbf.value, HOUR),
        "mtbf_ci95_hours": units.interval(mtbf, HOUR),
    }


def _downtime(history: FleetHistory, outages: Sequence[Fault], until: float) -> float:
    """The observed node-seconds for which these outages lasted, up to a time."""
    ends = [(outage.start, min(outage.end or until, until)) for outage in outages]
    return float(np.diff(history.observed.clock(np.array(ends).reshape(-1, 2))).sum())


def _by_cause(
    history: FleetHistory, started: list[Fault], exposure: float, until: float
) -> list[schemas.CauseFailures]:
    groups = defaultdict(list)
    for outage in started:
        groups[outage.cause].append(outage)
    return [
        {
            "cause": cause,
            **_failures(group, exposure, until),
            "share": len(group) / len(started),
            "downtime_node_days": _downtime(history, group, until) / DAY,
        }
        for cause, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    ]


def _over_time(history: FleetHistory, since: float, until: float) -> list[schemas.PeriodFailures]:
    """Periods are counted back from the end, so that the newest is a whole one."""
    span = until - since
    days = next((days for days in (1, 7, 30) if span <= 26 * days * DAY), None)
    length = days * DAY if days else max(30 * DAY, span / _MOST_PERIODS)
    ends = [until - number * length for number in reversed(range(math.ceil(span / length)))]
    return [
        {
            "since": units.iso(start),
            "until": units.iso(end),
            **_failures(history.started(start, end), history.exposure(start, end), until),
        }
        for start, end in zip([since, *ends], ends, strict=False)
    ]


def _worst_nodes(history: FleetHistory, since: float, until: float) -> dict[str, list[Fault]]:
    ranked = repeat_offenders(history, since, until)[:_OFFENDERS]
    worst: dict[str, list[Fault]] = {offender.node: [] for offender in ranked}
    for fault in history.faults(-math.inf, until):
        if fault.node in worst:
            worst[fault.node].append(fault)
    return worst


def _alone(outages: Outages, faults: list[Fault]) -> Outages:
    return replace(outages, history=FleetHistory(faults, 1, outages.history.observed.spans))


def _node_failures(node: str, outages: Outages) -> schemas.NodeFailures:
    history, since, until = outages.history, outages.since, outages.until
    ranked = repeat_offenders(history, since, until)
    return {
        "node": node,
        "recent_faults": ranked[0].recent_faults if ranked else 0,
        "faults": ranked[0].faults if ranked else 0,
        "last_fault_at": units.iso(ranked[0].last_fault) if ranked else None,
        **_failures(history.started(since, until), carried_exposure(outages)[0], until),
    }
