"""The resume point: the first safe checkpoint on a lineage, unless a person has to decide."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

Item = TypeVar("Item")
# "Could not check" says nothing about the bytes.
_UNDECIDED = ("pending", "unreachable")


class Outcome(StrEnum):
    RESUME = "resume"
    # The run has no checkpoint yet, so starting from step 0 is right.
    EMPTY = "empty"
    # It has checkpoints and none is safe.
    UNSAFE = "unsafe"
    # Some are pending or unreachable and none is safe, or the rollback waits for a person.
    UNDECIDED = "undecided"


@dataclass(frozen=True, slots=True)
class Cost:
    """An amount of training."""

    hours: float = 0
    gpu_hours: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.hours + other.hours, self.gpu_hours + other.gpu_hours)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.hours - other.hours, self.gpu_hours - other.gpu_hours)


@dataclass(frozen=True, slots=True)
class Candidate(Generic[Item]):
    """A checkpoint on the lineage. The last has no checkpoint, and stands for step 0."""

    checkpoint: Item | None
    # The training that lies between it and the newest checkpoint of the lineage.
    behind: Cost
    # Why no start may be given it: a status, "tainted", and so on. None if it is safe.
    obstacle: str | None = None
    # Its only obstacle is taint that trainkeep raised by itself and nobody has confirmed.
    unconfirmed: bool = False
    # It would be safe, but for such taint and for findings that make damage only likely.
    only_likely: bool = False


@dataclass(slots=True)
class Decision(Generic[Item]):
    outcome: Outcome = Outcome.EMPTY
    checkpoint: Item | None = None
    skipped: list[Item] = field(default_factory=list)
    # The rollback that waits for a person, if there is one.
    awaiting: Cost | None = None
    # The checkpoint that it would lead to.
    fallback: Item | None = None


def decide(candidates: Iterable[Candidate[Item]], *, limit_hours: float) -> Decision[Item]:
    """Go up the lineage, newest first. It is read no further than the resume point.

    No start is given a suspect checkpoint. But one false alarm must not undo weeks of training
    unattended, so unconfirmed taint and likely damage roll a run back by `limit_hours` at most.
    """
    decision: Decision[Item] = Decision()
    # Where the run would resume if the unconfirmed incidents were dismissed.
    without_alarm: Cost | None = None
    # Where it would resume if the likely findings were accepted too.
    without_doubt: Cost | None = None
    for candidate in candidates:
        if candidate.checkpoint is not None and candidate.obstacle:
            decision.skipped.append(candidate.checkpoint)
            if candidate.unconfirmed and without_alarm is None:
                without_alarm = candidate.behind
            if (candidate.unconfirmed or candidate.only_likely) and without_doubt is None:
                without_doubt = candidate.behind
            if candidate.obstacle in _UNDECIDED:
                decision.outcome = Outcome.UNDECIDED
            elif decision.outcome == Outcome.EMPTY:
                decision.outcome = Outcome.UNSAFE
            continue
        # A run that is left with nothing is unsafe, which stops its starts as well.
        doubted = without_alarm if candidate.checkpoint is None else without_doubt
        rollback = candidate.behind - (doubted or candidate.behind)
        if rollback.hours > limit_hours:
            decision.outcome, decision.awaiting = Outcome.UNDECIDED, rollback
            decision.fallback = candidate.checkpoint
        elif candidate.checkpoint is not None:
            decision.outcome, decision.checkpoint = Outcome.RESUME, candidate.checkpoint
        break
    return decision
