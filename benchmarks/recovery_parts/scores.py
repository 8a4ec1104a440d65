"""Turns what happened in a trial into figures."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.recovery_parts.schedule import HAS_CULPRIT, RANKS, REPAIR_SECONDS, SAVE_EVERY


@dataclass(frozen=True)
class Outcome:
    kind: str
    survived: bool
    seconds: float  # From the fault to the next step.
    node: str
    named: frozenset


@dataclass(frozen=True)
class Score:
    outcomes: list
    ettr: float
    reported_ettr: float | None
    equal_weights: bool
    command_gaps: list
    rank_gaps: list
    minutes: float
    load: float

    @property
    def survived(self):
        return [each for each in self.outcomes if each.survived]

    @property
    def with_culprit(self):
        return [each for each in self.outcomes if each.kind in HAS_CULPRIT]

    @property
    def named(self):
        return [each for each in self.with_culprit if each.node in each.named]

    @property
    def wrongly_named(self):
        return sum(len(each.named - {each.node}) for each in self.outcomes)


def score(result):
    seconds = _events(result, "finished")[-1]["at"] - result["submitted_at"]
    return Score(
        outcomes=_outcomes(result),
        ettr=_productive_seconds(result) / seconds,
        reported_ettr=result.get("reported", {}).get("ettr"),
        equal_weights=result["digests"] == [result["expected_digest"]] * RANKS,
        command_gaps=_gaps(result, "command", "command_started_at"),
        rank_gaps=_gaps(result, "pid", "started_at"),
        minutes=seconds / 60,
        load=result["load"],
    )


def _events(result, event):
    return [each for each in result["journal"] if each["event"] == event]


def _outcomes(result):
    """An incident belongs to the last fault before it, or if there is none to the first."""
    faults, outcomes = result["faults"], []
    edges = [-math.inf, *(each["at"] for each in faults[1:]), math.inf]
    for fault, (since, until) in zip(faults, pairwise(edges), strict=True):
        named = fault["named_in_output"]
        if "incidents" in result:
            # Slurm cuts its times to whole seconds.
            incidents = [each for each in result["incidents"] if since <= each["at"] + 1 < until]
            named = [node for each in incidents for node in each["nodes"]]
        seconds = fault["next_step_at"] - fault["at"]
        survived = "failure" not in fault
        outcomes.append(Outcome(fault["kind"], survived, seconds, fault["node"], frozenset(named)))
    return outcomes


def _productive_seconds(result):
    """Each step counts once, as it last ran. One that saved or was slowed counts as the median."""
    kept = {each["step"]: each for each in _events(result, "step")}.values()
    usual = median(each["at"] - each["began"] for each in kept)
    slow = [
        (each["at"], min(each["next_step_at"], each["at"] + REPAIR_SECONDS + 1))
        for each in result["faults"]
        if each["kind"] == "slow_node"
    ]

    def is_unusual(step):
        is_slowed = any(since < step["at"] and step["began"] < until for since, until in slow)
        return is_slowed or step["step"] % SAVE_EVERY == 0

    return sum(usual if is_unusual(each) else each["at"] - each["began"] for each in kept)


def _gaps(result, pid, started_at):
    """For each restart, the seconds from the end of the last old process to the last new one."""
    ended = {each["pid"]: each["at"] for each in _events(result, "ended")}
    starts = []
    for process in sorted(_events(result, "process"), key=lambda each: each["started_at"]):
        if not starts or len(starts[-1]) == RANKS or _follows(process, starts[-1], ended):
            starts.append([])
        starts[-1].append(process)
    return [
        max(each[started_at] for each in new) - max(ended[each[pid]] for each in old)
        for old, new in pairwise(starts)
        if not {each[pid] for each in old} & {each[pid] for each in new}
    ]


def _follows(process, start, ended):
    return all(ended.get(each["pid"], math.inf) < process["started_at"] for each in start)
