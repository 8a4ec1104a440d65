"""What a job of a given size would go through."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainkeep.errors import TrainkeepError
from trainkeep.reliability._interval import (
    OVERHEAD_BUDGET,
    daly_interval,
    efficiency,
    save_overhead,
    young_interval,
)
from trainkeep.reliability._job_spares import JobSpares, job_spares
from trainkeep.reliability._mtbf import DAY, HOUR, availability
from trainkeep.reliability._spares import binomial_spares, daily_failure_chance
from trainkeep.reliability._timeline import DEFAULT_OBJECTIVE

MAX_GPUS = 100_000_000
_LONGEST = 1e6 * 365 * DAY
_SHORTEST = 1e-3
# Each input's value, and its source, where there is no history to take it from.
PUBLISHED_DEFAULTS: dict[str, tuple[float, str]] = {
    "gpus_per_node": (8, "assumed: the usual training server"),
    "node_mtbf": (DAY / 0.0065, "6.5 failures in 1,000 node-days (Meta, arXiv 2410.21680)"),
    "save": (10.0, "assumed: an asynchronous save that blocks for 10 s"),
    "recovery": (600.0, "assumed: the default recovery budget of 10 min"),
    "time_limit": (DAY, "assumed: the job gets a new allocation every 24 h"),
    "requeue": (1800.0, "assumed: a job that has run out of spares waits 30 min for new nodes"),
}


class PlanError(TrainkeepError, ValueError):
    """An input that no job could have. `field` names it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field, self.problem = field, problem


@dataclass(frozen=True)
class Plan:
    """`expected_ettr` is the exact efficiency at `interval_seconds`, by default Daly's."""

    gpus: int
    nodes: int
    job_mtbf_hours: float
    availability: float
    interval_seconds: float
    young_interval_seconds: float
    save_overhead: float
    expected_ettr: float
    objective: float
    meets_objective: bool
    lost_gpu_hours_a_day: float
    spares: int
    spares_assume: str
    warnings: list[str]
    # Idle nodes inside the job's own allocation, whereas `spares` is the cluster's reserve for it.
    job_spares: JobSpares
    job_spares_options: list[JobSpares]


def plan_job(
    *,
    gpus: int,
    gpus_per_node: int,
    node_mtbf: float,
    save: float,
    recovery: float,
    repair: float | None = None,
    interval: float | None = None,
    objective: float = DEFAULT_OBJECTIVE,
    time_limit: float = PUBLISHED_DEFAULTS["time_limit"][0],
    requeue: float = PUBLISHED_DEFAULTS["requeue"][0],
) -> Plan:
    """Times are seconds. `repair` is the mean time for which a failed node stays out.

    `time_limit` is how long an allocation lasts, and `requeue` the wait for a new one.
    """
    _require("gpus", gpus, 1, MAX_GPUS)
    _require("gpus_per_node", gpus_per_node, 1, MAX_GPUS)
    _require("node_mtbf", node_mtbf, 1, _LONGEST, " seconds")
    _require("save", save, 0, _LONGEST, " seconds")
    _require("recovery", recovery, 0, _LONGEST, " seconds")
    _require("repair", repair, 0, _LONGEST, " seconds")
    _require("interval", interval, _SHORTEST, _LONGEST, " seconds")
    _require("objective", objective, 0, 1)
    _require("time_limit", time_limit, 1, _LONGEST, " seconds")
    _require("requeue", requeue, 0, _LONGEST, " seconds")

    nodes = math.ceil(gpus / gpus_per_node)
    mtbf = node_mtbf / nodes
    chosen = daly_interval(save, mtbf) if interval is None else interval
    ettr = efficiency(chosen, save, mtbf, recovery)
    overhead = save_overhead(chosen, save)
    warnings = []
    if ettr < objective:
        warnings.append(
            f"An ETTR of {ettr:.1%} misses the objective of {objective:.1%}. "
            + _remedy(mtbf, save, recovery, objective)
        )
    if overhead > OVERHEAD_BUDGET:
        warnings.append(
            f"Saving blocks {overhead:.1%} of the time, over the budget of {OVERHEAD_BUDGET:.0%}. "
            "Save asynchronously, or to a nearer tier."
        )
    if repair is None:
        out = daily_failure_chance(node_mtbf)
        assume = "independent failures, each repaired by the next day; real repairs take longer"
    else:
        out = repair / (node_mtbf + repair)
        assume = f"independent failures, repaired in {spoken_duration(repair)}; bursts need more"
    advised, options = job_spares(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        node_mtbf=node_mtbf,
        time_limit=time_limit,
        requeue=requeue,
    )
    return Plan(
        gpus=gpus,
        nodes=nodes,
        job_mtbf_hours=mtbf / HOUR,
        availability=availability(mtbf, recovery),
        interval_seconds=chosen,
        young_interval_seconds=young_interval(save, mtbf),
        save_overhead=overhead,
        expected_ettr=ettr,
        objective=objective,
        meets_objective=ettr >= objective,
        lost_gpu_hours_a_day=(1 - ettr) * gpus * 24,
        spares=binomial_spares(nodes, out),
        spares_assume=assume,
        warnings=warnings,
        job_spares=advised,
        job_spares_options=options,
    )


def spoken_duration(seconds: float) -> str:
    """Three significant figures in the unit that a person would use."""
    for unit, length in (("d", DAY), ("h", HOUR), ("min", 60.0)):
        if seconds >= 2 * length:
            return f"{_three_figures(seconds / length)} {unit}"
    return f"{_three_figures(seconds)} s"


def _three_figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _require(field: str, value: float | None, low: float, high: float, unit: str = "") -> None:
    if value is not None and not low <= value <= high:
        raise PlanError(field, f"must be between {low:g} and {high:,.0f}{unit}")


def _remedy(mtbf: float, save: float, recovery: float, objective: float) -> str:
    def meets(save: float, recovery: float) -> bool:
        return efficiency(daly_interval(save, mtbf), save, mtbf, recovery) >= objective

    if meets(save, recovery):
        return f"Saving every {spoken_duration(daly_interval(save, mtbf))} would meet it."
    ways = []
    if meets(save, 0):
        limit = recovery * _largest_share(lambda share: meets(save, recovery * share))
        ways.append(f"recovery within {spoken_duration(limit)}")
    if meets(0, recovery):
        limit = save * _largest_share(lambda share: meets(save * share, recovery))
        ways.append(f"a save that blocks for at most {spoken_duration(limit)}")
    if not ways and (share := _largest_share(lambda s: meets(save * s, recovery * s))):
        ways.append(
            f"both recovery within {spoken_duration(recovery * share)} and a save that blocks "
            f"for at most {spoken_duration(save * share)}"
        )
    return f"It needs {', or '.join(ways)}." if ways else "No job that can fail meets it."


def _largest_share(meets: Callable[[float], bool]) -> float:
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low
