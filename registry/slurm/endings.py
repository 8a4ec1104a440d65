"""How an attempt ended, given its own report and Slurm's record of the job that held it.

The answer does not depend on which of the two arrived first.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

from registry.models.attempt import Attempt
from registry.models.slurm import Allocation
from registry.rules.facts import CLOCK_TOLERANCE
from registry.slurm.jobs import SLACK
from trainkeep.slurm.states import NODE_FAILURES, ending_of

Reason = Attempt.Reason
_UNEXPLAINED = ("", Reason.LOST)
# Slurm stops a job for these whatever the job is doing, so an error that follows is a side effect.
_IMPOSED = ("PREEMPTED", "TIMEOUT", "DEADLINE")


@dataclass(frozen=True)
class Ending:
    # Empty, with no time, if neither side knows of an end.
    reason: str
    at: datetime | None
    # For a failure that Slurm has seen: its cause, and the nodes that went down.
    cause: str | None = None
    nodes: tuple[str, ...] = ()


def ending_in(
    allocation: Allocation, attempt: Attempt, nodes: set[str], next_start: datetime | None
) -> Ending:
    """`next_start` is when the next attempt of the same job took over any of these `nodes`."""
    own = Ending(attempt.reported_reason, attempt.reported_ended_at)
    if lost := _nodes_lost_under(allocation, attempt, nodes, next_start):
        return Ending(Reason.FAILED, own.at or min(lost.values()), "host", tuple(sorted(lost)))
    if next_start or allocation.ended_at is None:
        return own
    over_at = allocation.ended_at
    at = own.at if own.at and own.at <= over_at + CLOCK_TOLERANCE else over_at
    reason, cause = ending_of(allocation.state)
    if reason == Reason.COMPLETED and allocation.had_failed_step:
        reason, cause = ending_of("FAILED")
    if allocation.state in NODE_FAILURES and (own.reason in _UNEXPLAINED or at >= over_at - SLACK):
        # The whole job ends with any of its nodes, even one that this attempt did not use.
        last = (name for name, down in allocation.lost_nodes.items() if _near(down, over_at))
        return Ending(reason, at, cause, tuple(sorted(last)))
    if _slurm_knows_better(own, reason, allocation.state, at >= over_at):
        return Ending(reason, at, cause)
    return Ending(own.reason, own.at and at, cause if own.reason == Reason.FAILED else None)


def _slurm_knows_better(own: Ending, reason: str, state: str, was_running: bool) -> bool:
    if reason == Reason.LOST:
        return False
    if not own.reason:
        return True
    if own.reason in (Reason.LOST, Reason.CANCELLED):
        # It was stopped, whatever the batch script did afterwards.
        return reason != Reason.COMPLETED
    if own.reason == Reason.FAILED:
        return was_running and state in _IMPOSED
    return was_running and state in (*_IMPOSED, "CANCELLED")


def _nodes_lost_under(
    allocation: Allocation, attempt: Attempt, nodes: set[str], next_start: datetime | None
) -> dict[str, datetime]:
    reported_end = attempt.reported_ended_at
    # Slurm notices a dead node minutes after its peers do, but an orderly end is the end.
    in_order = attempt.reported_reason not in (*_UNEXPLAINED, Reason.FAILED)
    until = reported_end + SLACK if reported_end and in_order else next_start
    if reported_end and not in_order:
        until = min(filter(None, [until, reported_end + 3 * CLOCK_TOLERANCE]))
    times = {
        name: datetime.fromtimestamp(down, UTC)
        for name, down in allocation.lost_nodes.items()
        if name in nodes
    }
    return {
        name: at
        for name, at in times.items()
        if attempt.started_at - SLACK <= at and (until is None or at <= until)
    }


def _near(seconds: float, moment: datetime) -> bool:
    return abs(seconds - moment.timestamp()) <= CLOCK_TOLERANCE.total_seconds()
