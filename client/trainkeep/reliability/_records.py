"""What is known about a run, as plain values. Times are seconds on any one clock."""

import math
from typing import NamedTuple


class Attempt(NamedTuple):
    """One stretch of a run. `resumed_from` is a save's id; `training_at`, its first step.

    `allocated_at` is when it got its nodes, and `last_seen_at` its last heartbeat.
    """

    id: str
    started_at: float
    ended_at: float | None = None
    reason: str = ""
    resumed_from: str | None = None
    queued_at: float | None = None
    training_at: float | None = None
    allocated_at: float | None = None
    last_seen_at: float | None = None


class Save(NamedTuple):
    """A checkpoint, which blocked training for `blocking` seconds up to `at`.

    `spoiled_by` is the id of an incident that taints it.
    """

    id: str
    at: float
    step: int = 0
    blocking: float = 0.0
    attempt: str | None = None
    usable: bool = True
    spoiled_by: str | None = None


class Incident(NamedTuple):
    """Any of the times may be unknown. A `planned` one counts on neither side of ETTR.

    One that does not `halt` the job (a slow node, a drill's finding) costs no time to detect.
    An `outside` one was not filed on this run, but struck its nodes or tainted its checkpoints. It
    can explain a stop or a rollback, and says nothing about when the job stood still.
    """

    id: str
    occurred_at: float | None = None
    detected_at: float | None = None
    localized_at: float | None = None
    restarted_at: float | None = None
    recovered_at: float | None = None
    cause: str = "unknown"
    planned: bool = False
    attempt: str | None = None
    halts: bool = True
    outside: bool = False

    @property
    def times(self) -> list[float]:
        return [time for time in self[1:6] if isinstance(time, (int, float))]

    @property
    def began(self) -> float:
        """The earliest time that is known, or infinity."""
        return min(self.times, default=math.inf) if self.occurred_at is None else self.occurred_at

    @property
    def over_at(self) -> float | None:
        return self.restarted_at if self.recovered_at is None else self.recovered_at


class Drag(NamedTuple):
    """Training went on over [start, end), but lost `share` of its time.

    `bucket` is "slowdown" or "data_stall".
    """

    start: float
    end: float
    share: float
    bucket: str = "slowdown"
    incident: str | None = None
