"""What to do about a fault. This only decides, and notes in the memory what it has counted."""

from dataclasses import dataclass, field, replace
from typing import Literal

from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES
from trainkeep.hostlist import compress
from trainkeep.supervisor.faults import Fault, Outcome
from trainkeep.supervisor.memory import Memory

_BUGS = ("software", "gpu_oom", "host_oom")
_RESTARTS_WITHOUT_PROGRESS = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 300.0
_HOUR = 3600.0


@dataclass(frozen=True)
class Means:
    """What there is to work with."""

    spares: list[str]
    may_exclude: int
    restarts_an_hour: int
    now: float
    can_requeue: bool = True
    # How many more nodes the job can do without, and whether it has given up some already.
    may_lose: int = 0
    is_short: bool = False


@dataclass(frozen=True)
class Decision:
    action: Literal["restart", "requeue", "give_up"]
    # What is done and why, as sentences for the incident's timeline.
    text: str
    remedy: str | None = None
    # Nodes that the job leaves, and of those the ones that the fleet should do without too.
    leave: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    pause: float = 0.0
    page: bool = False


def decide(outcome: Outcome, means: Means, memory: Memory) -> Decision:
    if outcome.has_saved:
        memory.failures_in_a_row = memory.storage_failures_in_a_row = 0
    fault = outcome.fault
    if fault is None:
        return _after_the_schedulers_stop(outcome, memory)
    if fault.cause == "storage":
        return _after_a_storage_failure(fault, memory)
    decision = _by_cause(fault, outcome.has_saved, means, memory)
    if decision.action == "give_up":
        if means.is_short and means.can_requeue and not fault.is_halted:
            memory.failures_in_a_row = 0
            text = f"{_sentence(fault)} It gets no further on fewer nodes, so requeueing the job."
            return Decision("requeue", text, "restart")
        return decision
    if (slow := outcome.slow) and decision.remedy != "swap" and can_swap(slow, means):
        # A plain restart would put the job on the slow node again.
        swap = _swap(slow, means, memory)
        decision = replace(swap, text=f"{decision.text} {swap.text}", pause=decision.pause)
    return _within_the_rate(decision, means, memory)


def can_swap(slow: Fault, means: Means) -> bool:
    return 0 < len(slow.nodes) <= min(len(means.spares), means.may_exclude)


def _after_the_schedulers_stop(outcome: Outcome, memory: Memory) -> Decision:
    if outcome.reason == "preempted":
        return Decision("requeue", "The job was preempted. Requeueing it.")
    memory.failures_in_a_row += not outcome.has_saved
    if memory.failures_in_a_row > _RESTARTS_WITHOUT_PROGRESS:
        why = f"The time limit came {memory.failures_in_a_row} times with nothing new saved."
        return _give_up(why)
    return Decision("requeue", "The time limit is near. Requeueing the job.")


def _after_a_storage_failure(fault: Fault, memory: Memory) -> Decision:
    memory.storage_failures_in_a_row += 1
    count = memory.storage_failures_in_a_row
    pause = _pause(count)
    text = f"{_sentence(fault)} Storage has failed, so restarting in place after {pause:g} s."
    return Decision(
        "restart", text, "restart", pause=pause, page=count == _RESTARTS_WITHOUT_PROGRESS
    )


def _by_cause(fault: Fault, has_saved: bool, means: Means, memory: Memory) -> Decision:
    said = _sentence(fault)
    if fault.is_halted:
        what = "checkpoint" if fault.cause == "checkpoint" else "data"
        return _give_up(f"{said} A restart would meet the same {what}.")
    if fault.cause == "hang":
        for node in fault.nodes:
            memory.named_in_hangs[node] = memory.named_in_hangs.get(node, 0) + 1
        twice = [node for node in fault.nodes if memory.named_in_hangs[node] >= 2]
        fault = replace(fault, nodes=twice)
        if twice:
            fault = replace(fault, title=f"{said} {compress(twice)} has now been named twice")
    at_limit = ""
    if fault.nodes and (fault.cause in HARDWARE_CAUSES or fault.cause == "hang"):
        # Slurm has already dropped a node that is down, and a start is refused on a corrupting one.
        has_room = len(fault.nodes) <= means.may_exclude
        has_way = means.can_requeue or len(fault.nodes) <= len(means.spares) + means.may_lose
        if fault.is_down_in_slurm or fault.cause == "sdc" or (has_room and has_way):
            return _swap(fault, means, memory)
        why = "no more nodes may be excluded" if has_way else "there is no other node"
        at_limit = f" {compress(fault.nodes)} stays in use: {why}."

    memory.failures_in_a_row += 1
    tries = memory.failures_in_a_row - 1
    if fault.cause in _BUGS and fault.is_sure and not has_saved:
        return _give_up(f"{said} It saved nothing new, so a restart would fail in the same way.")
    if not has_saved and tries >= _RESTARTS_WITHOUT_PROGRESS:
        return _give_up(f"{said}{at_limit} {tries} restarts have saved nothing new.")
    if fault.rolls_back or fault.cause in TAINTING_CAUSES:
        return Decision("restart", f"{said} Rolling back to the resume point.", "rollback")
    pause = _pause(tries)
    text = f"{said}{at_limit} Restarting in place{f' after {pause:g} s' if pause else ''}."
    return Decision("restart", text, "restart", pause=pause, page=bool(at_limit))


def _swap(fault: Fault, means: Means, memory: Memory) -> Decision:
    nodes, said = fault.nodes, _sentence(fault)
    for node in nodes:
        memory.named_in_hangs.pop(node, None)
    if fault.cause == "fail_slow":
        memory.slow_node, memory.slow_ranks = nodes[0], fault.ranks
        memory.has_just_swapped = True
    if fault.rolls_back or fault.cause in TAINTING_CAUSES:
        said += " Rolling back to the resume point."
    leave = [] if fault.is_down_in_slurm else nodes
    exclude = [] if fault.cause == "sdc" else leave
    if len(nodes) <= len(means.spares):
        text = f"{said} Swapping in {compress(means.spares[: len(nodes)])} for {compress(nodes)}."
        return Decision("restart", text, "swap", leave, exclude)
    if len(nodes) <= len(means.spares) + means.may_lose:
        text = f"{said} No spare is left, so going on with fewer nodes, without {compress(nodes)}."
        return Decision("restart", text, "swap", leave, exclude)
    text = f"{said} No spare is left, so requeueing the job without {compress(nodes)}."
    return Decision("requeue", text, "swap", leave, exclude)


def _within_the_rate(decision: Decision, means: Means, memory: Memory) -> Decision:
    memory.restarts = [at for at in memory.restarts if at > means.now - _HOUR]
    if means.restarts_an_hour == 0:
        return _give_up(f"{decision.text} But no restart is allowed.")
    if len(memory.restarts) >= means.restarts_an_hour:
        pause = memory.restarts[-means.restarts_an_hour] + _HOUR - means.now
        limit = (
            f"There have been {len(memory.restarts)} restarts within an hour, which is the limit, "
            f"so this one waits {pause / 60:.0f} min."
        )
        decision = replace(decision, text=f"{decision.text} {limit}", pause=pause, page=True)
    memory.restarts.append(means.now + decision.pause)
    return decision


def _give_up(why: str) -> Decision:
    return Decision("give_up", why, page=True)


def _pause(count: int) -> float:
    doubled = _FIRST_PAUSE_SECONDS * 2.0 ** min(count - 1, 10)
    return min(doubled, _LONGEST_PAUSE_SECONDS) if count else 0.0


def _sentence(fault: Fault) -> str:
    return f"{fault.title.rstrip('. ')[:1000]}."
