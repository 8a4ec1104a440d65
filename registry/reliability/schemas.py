"""The metrics as they are stored and served. The API's schema is made from these.

Times are ISO 8601. None means that the history cannot say, and `notes` then gives the reason.
An interval is [low, high]; with no failure it is [the one-sided 95% bound, None].
"""

from typing import TypedDict

Interval = list[float | None]


class Dated(TypedDict):
    computed_at: str
    since: str | None
    until: str | None
    notes: list[str]


class Stretch(TypedDict):
    since: str
    until: str
    days: float


class Coverage(TypedDict):
    observed_days: float
    observed: list[Stretch]
    # The parts of the window that no source covers. They count as no time at all.
    gaps: list[Stretch]


class Windowed(Dated, Coverage):
    pass


class RepairHours(TypedDict):
    median: float | None
    mean: float | None
    p90: float | None
    finished: int
    unfinished: int


class NodesDown(TypedDict):
    mean: float | None
    p50: int | None
    p99: int | None
    max: int | None
    now: int


class Failures(TypedDict):
    failures: int
    node_mtbf_days: float | None
    node_mtbf_ci95_days: Interval
    repair_hours: RepairHours


class CauseFailures(Failures):
    cause: str
    share: float
    downtime_node_days: float


class PeriodFailures(Failures):
    since: str
    until: str


class NodeFailures(Failures):
    node: str
    recent_faults: int
    faults: int
    last_fault_at: str | None


class PredictedJob(TypedDict):
    nodes: int
    gpus: int
    mtbf_hours: float | None
    mtbf_ci95_hours: Interval


class Reliability(Windowed, Failures):
    fleet: str
    nodes: int
    gpus_per_node: int
    # False when no size was given, and the nodes that records mention stand in for it.
    size_known: bool
    exposure_node_days: float
    gpu_mtbf_days: float | None
    gpu_mtbf_ci95_days: Interval
    # For a job on the whole fleet; `jobs` has smaller ones.
    job_mtbf_hours: float | None
    job_mtbf_ci95_hours: Interval
    jobs: list[PredictedJob]
    nodes_down: NodesDown
    by_cause: list[CauseFailures]
    over_time: list[PeriodFailures]
    offenders: list[NodeFailures]
    # How many times as often as the fleet the top ten failed in the week after each ranking.
    offender_lift: float | None
    offender_lift_all_time: float | None


class NodeReliability(Windowed, NodeFailures):
    pass


class Backtest(TypedDict):
    policy: str
    title: str
    assumes: str
    coverage: float | None
    mean_pool: float | None
    default: bool
    today: int
    pools: list[int]


class Reserve(TypedDict):
    nodes: int
    coverage: float


class Spares(Windowed):
    fleet: str
    failures: int
    # The smallest reserve that, never resized, would have held for 99% of the window.
    fixed_reserve: int | None
    # The share of the window for which that and some other fixed reserves would have held.
    fixed_reserves: list[Reserve]
    # The whole reserve for the day after `until`: `nodes_down` in use, and `idle_needed` waiting.
    recommended: int | None
    nodes_down: int
    idle_needed: int | None
    policy: str | None
    binomial_p99: int | None
    # The same at the lower 95% bound of the MTBF: all that can be said of a short history.
    binomial_p99_bound: int | None
    binomial_exceeded: float | None
    backtest: list[Backtest]
    backtest_starts_at: str | None
    # When each day of the backtest starts. They skip the gaps.
    backtest_days: list[str]
    # The most nodes down on each day of the backtest.
    daily_peak_down: list[int]


class Loss(TypedDict):
    name: str
    gpu_hours: float
    cost: float | None


class CauseLoss(Loss):
    interruptions: int
    job_mtbf_hours: float | None
    job_mtbf_ci95_hours: Interval


class Standing(TypedDict):
    ettr: float | None
    meets_objective: bool | None
    # Negative once the objective is missed.
    error_budget_left: float | None
    error_budget_left_gpu_hours: float | None


class Sliding(Standing):
    days: int


class Day(TypedDict):
    date: str
    ettr: float | None
    interruptions: int


class Ettr(Dated, Standing):
    objective: float
    wall_seconds: float
    productive_seconds: float
    lost_seconds: dict[str, float]
    planned_seconds: float
    gpu_hours: dict[str, float]
    lost_gpu_hours: float
    lost_cost: float | None
    currency: str
    sliding: list[Sliding]
    daily: list[Day]
    by_cause: list[CauseLoss]
    by_node: list[Loss]
    interruptions: int
    job_mtbf_hours: float | None
    job_mtbf_ci95_hours: Interval
    mean_recovery_seconds: float | None
    mean_blocking_seconds: float | None
    attempts: int
    checkpoints: int
    incidents: int


class RunEttr(Ettr):
    run: str


class FleetEttr(Ettr):
    fleet: str
    runs: int
    by_run: list[Loss]


class TierInterval(TypedDict):
    tier: str
    saves: int
    blocking_seconds: float | None
    in_use_seconds: float | None
    young_seconds: float | None
    daly_seconds: float | None
    overhead: float | None
    advised_overhead: float | None
    over_budget: bool | None
    gpu_hours_saved_a_day: float | None


class IntervalAdvice(TypedDict):
    run: str
    computed_at: str
    # Daly's value for the tier that the run saves to most often, which is first in `tiers`.
    advised_seconds: float | None
    in_use_seconds: float | None
    overhead_budget: float
    gpus: int | None
    job_mtbf_hours: float | None
    job_mtbf_source: str | None
    interruptions: int
    tiers: list[TierInterval]
    notes: list[str]


class Spare(TypedDict):
    node: str
    # ready, unchecked, stale, failed, or held (by an incident).
    status: str
    reserved_at: str
    checked_at: str | None
    rotation_due: bool


class Pool(TypedDict):
    ready: int
    short: int
    next_to_rotate: str | None
    check_valid_hours: float
    rotation_days: float
    # Longest reserved first, which is the order in which they go into service.
    spares: list[Spare]


class SparesWithPool(Spares):
    pool: Pool


class Evidence(TypedDict):
    label: str
    # Of the page that shows it.
    path: str


class Finding(TypedDict):
    code: str
    run: str | None
    title: str
    remedy: str
    # What the remedy takes, cheapest first: setting, detection, spares, checkpoints, hardware.
    effort: str
    # Over the audited days, where it can be estimated.
    gpu_hours_saved: float | None
    cost_saved: float | None
    evidence: list[Evidence]
    evidence_count: int


class Audit(Dated):
    fleet: str
    run: str | None
    gpus: int
    # What a job or fleet of that size is held to.
    needs: list[str]
    runs: int
    currency: str
    findings: list[Finding]
    finding_count: int


class JobSpares(TypedDict):
    spares: int
    # The chance that they last until the job's time limit.
    suffice: float
    cost_gpu_hours_a_day: float
    saved_gpu_hours_a_day: float


class Plan(TypedDict):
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
    # The value for `trainkeep supervise --spares` with the largest net gain, and some others.
    job_spares: JobSpares
    job_spares_options: list[JobSpares]
    warnings: list[str]
    inputs: dict[str, float]
    sources: dict[str, str]
