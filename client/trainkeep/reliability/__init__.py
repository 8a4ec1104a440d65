"""MTBF, ETTR, checkpoint intervals and spares, as functions of plain values in seconds."""

# ruff: noqa: F401

from trainkeep.reliability._ettr import run_timeline
from trainkeep.reliability._fleet import (
    Fault,
    FleetHistory,
    NodesDown,
    Repairs,
    summarize_repairs,
    time_quantile,
)
from trainkeep.reliability._interval import (
    OVERHEAD_BUDGET,
    daly_interval,
    efficiency,
    first_order_ettr,
    optimal_interval,
    save_overhead,
    young_interval,
)
from trainkeep.reliability._job_spares import JobSpares
from trainkeep.reliability._mtbf import (
    BURST_GAP,
    DAY,
    HOUR,
    Mtbf,
    availability,
    burst_starts,
    estimate_mtbf,
)
from trainkeep.reliability._observed import Observed, Stretch, join_stretches
from trainkeep.reliability._offenders import Offender, offender_lift, repeat_offenders
from trainkeep.reliability._plan import (
    PUBLISHED_DEFAULTS,
    Plan,
    PlanError,
    plan_job,
    spoken_duration,
)
from trainkeep.reliability._records import Attempt, Drag, Incident, Save
from trainkeep.reliability._spares import (
    MAX_BACKTEST_DAYS,
    TARGET_COVERAGE,
    WARM_UP_DAYS,
    PolicyResult,
    backtest_spares,
    binomial_spares,
    daily_failure_chance,
    observed_days,
    recommend_policy,
)
from trainkeep.reliability._timeline import (
    BUCKETS,
    DEFAULT_OBJECTIVE,
    LOSS_BUCKETS,
    Label,
    Ledger,
    Span,
    Timeline,
)

# The other names above are for trainkeep's own use, and may change.
__all__ = [
    "Attempt",
    "DAY",
    "Drag",
    "Fault",
    "FleetHistory",
    "HOUR",
    "Incident",
    "JobSpares",
    "Label",
    "Ledger",
    "Mtbf",
    "NodesDown",
    "Plan",
    "PlanError",
    "PolicyResult",
    "Repairs",
    "Save",
    "Span",
    "Timeline",
    "availability",
    "backtest_spares",
    "binomial_spares",
    "daly_interval",
    "efficiency",
    "estimate_mtbf",
    "first_order_ettr",
    "optimal_interval",
    "plan_job",
    "recommend_policy",
    "run_timeline",
    "young_interval",
]
