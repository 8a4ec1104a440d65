"""What was reported about attempts, checkpoints and incidents. None of it is a guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import UUID

# How far a node's clock may be wrong without anyone noticing.
CLOCK_TOLERANCE = timedelta(minutes=5)
# An attempt that has given no sign of life for this long is no longer taken to be running.
SILENCE_LIMIT = timedelta(days=3)


@dataclass(frozen=True, slots=True)
class Attempt:
    """A start of a run, as its trainer or its scheduler reported it."""

    id: UUID
    run: int
    # By the reporter's clock. None if it gave no time, and then `received_at` is the start.
    started_at: datetime | None
    # By the server's clock. None for imported history, whose times are taken on trust.
    received_at: datetime | None = None
    # The reporter had compared its clock with the server's, and corrected its times.
    clock_checked: bool = False
    # Only an end that was reported.
    ended_at: datetime | None = None
    last_seen_at: datetime | None = None
    # Empty if they are unknown.
    nodes: frozenset[int] = frozenset()
    # The checkpoint that it loaded.
    parent: UUID | None = None
    weights_only: bool = False


@dataclass(frozen=True, slots=True)
class Save:
    """A registered checkpoint."""

    id: UUID
    run: int
    step: int
    # By the reporter's clock. Equal to `received_at` if it gave no time.
    saved_at: datetime
    received_at: datetime
    # Only an attempt that the reporter named.
    attempt: UUID | None = None
    base: UUID | None = None
    # Equal for the same bytes at any place. Empty while they are unknown.
    contents: str = ""


@dataclass(frozen=True, slots=True)
class SuspectNode:
    """A node that an incident names."""

    cleared_at: datetime | None = None
    passed_checks: Sequence[datetime] = ()


@dataclass(frozen=True, slots=True)
class Fault:
    """A standing incident whose cause is `sdc` or `numerics`."""

    cause: str
    occurred_at: datetime
    # When the server first received it.
    received_at: datetime
    run: int | None = None
    # Only an attempt that the reporter named.
    attempt: UUID | None = None
    nodes: Mapping[int, SuspectNode] = field(default_factory=dict)
    suspect_since: datetime | None = None
    suspect_until: datetime | None = None
    detected_at: datetime | None = None
    restarted_at: datetime | None = None
    # The trainer reported it, so its times are on the same clock as those of the trainer's saves.
    from_trainer: bool = False
    # If set, it taints the checkpoints of these runs only.
    limited_to_runs: frozenset[int] | None = None

    @property
    def moment(self) -> datetime:
        """When the fault occurred. An incident that is logged late may give only its window."""
        return min(self.occurred_at, self.received_at, self.suspect_until or self.occurred_at)
