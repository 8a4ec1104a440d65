"""The report as it is served. None means that the records cannot say."""

from typing import TypedDict

from registry.reliability import schemas


class Headline(TypedDict):
    period: str
    since: str | None
    until: str | None
    observed_days: float
    failures: int
    node_mtbf_days: float | None
    node_mtbf_ci95_days: schemas.Interval
    ettr: float | None
    interruptions: int
    job_mtbf_hours: float | None
    job_mtbf_ci95_hours: schemas.Interval
    # By runs, so None where no run is on record.
    lost_gpu_hours: float | None
    lost_cost: float | None
    # Of the nodes that were down, whether or not a job wanted them.
    down_gpu_hours: float | None


class Cause(TypedDict):
    # A cause of faults, or else `saving`, `queue`, `restart` or `time_limit`.
    cause: str
    failures: int
    interruptions: int
    lost_gpu_hours: float | None
    lost_cost: float | None
    down_gpu_hours: float


class CostlyIncident(TypedDict):
    id: str
    title: str
    cause: str
    occurred_at: str
    run: str | None
    nodes: list[str]
    # Within the period.
    lost_gpu_hours: float | None
    lost_cost: float | None
    down_gpu_hours: float


class Phase(TypedDict):
    phase: str
    # The incidents in which it was timed, and those of them in which it ran over its budget.
    incidents: int
    over_budget: int
    median_seconds: float | None
    p90_seconds: float | None
    # Budgets differ by cause and through time.
    least_budget_seconds: float | None
    most_budget_seconds: float | None


class NodeToReturn(TypedDict):
    node: str
    reason: str
    faults: int
    state: str


class Drills(TypedDict):
    kind: str
    passed: int
    failed: int
    inconclusive: int


class GameDay(TypedDict):
    id: str
    title: str
    held_at: str
    status: str
    scenarios: int
    passed: int


class Way(TypedDict):
    way: str
    interruptions: int
    # From the stop to training again.
    median_seconds: float | None


class Recovery(TypedDict):
    interruptions: int
    unattended: int
    unattended_share: float | None
    ways: list[Way]


class Report(Headline):
    fleet: str
    computed_at: str
    notes: list[str]
    observed: list[schemas.Stretch]
    gaps: list[schemas.Stretch]
    nodes: int
    currency: str
    objective: float
    meets_objective: bool | None
    # The period of the same length before it. None unless both ends were given.
    previous: Headline | None
    repair_hours: schemas.RepairHours
    nodes_down: schemas.NodesDown
    lost_gpu_hours_by_bucket: dict[str, float]
    daily: list[schemas.Day]
    by_cause: list[Cause]
    costliest: list[CostlyIncident]
    phases: list[Phase]
    send_back: list[NodeToReturn]
    drills: list[Drills]
    game_days: list[GameDay]
    recovery: Recovery
    advice: list[schemas.Finding]
