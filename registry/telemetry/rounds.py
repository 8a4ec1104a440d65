"""Gathers the ranks' steps, however they were batched, into rounds that can be compared."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, TypedDict

from trainkeep.reliability.stragglers import ROUNDS, STEPS_PER_ROUND

# How long a round waits for ranks that have not reported it, and how many rounds may wait.
_PATIENCE_SECONDS = 60
_MOST_OPEN = 500
_BUCKET_RATIO = 1.05


class Round(TypedDict):
    """Ranks are strings here, as the keys of stored JSON have to be. Times are Unix times."""

    step: int
    began: float
    at: float
    # By rank: the median compute time of a step, and the mean wait for its data.
    compute: dict[str, float]
    wait: dict[str, float]
    # Of the rank that waited longest, since all the others wait for that one.
    waited: float
    worked: float
    steps: int
    # How many steps' longest wait fell in each bucket of `wait_bucket`.
    waits: dict[str, int]


@dataclass
class Rounds:
    nodes: dict[str, str] = field(default_factory=dict)
    last_steps: dict[str, int] = field(default_factory=dict)
    # By round number: {"at": when it last grew, "ranks": {rank: {step: [compute, wait]}}}.
    open: dict[str, dict[str, Any]] = field(default_factory=dict)
    recent: list[Round] = field(default_factory=list)
    # In a job too large to report every rank: those that always report. The others come and go.
    sample: list[str] = field(default_factory=list)

    def add(
        self, ranks: list[dict[str, Any]], sent_at: float, world_size: int | None
    ) -> Iterator[Round]:
        """Take in a batch. Yields each round that it completes, once that is in `recent`."""
        first_open = self.recent[-1]["step"] // STEPS_PER_ROUND + 1 if self.recent else 0
        for entry in ranks:
            rank = str(entry["rank"])
            self.nodes[rank] = entry.get("node") or self.nodes.get(rank, "")
            if entry.get("role") == "sample" and rank not in self.sample:
                self.sample.append(rank)
            for step, compute, wait in entry["steps"]:
                self.last_steps[rank] = max(step, self.last_steps.get(rank, 0))
                if (number := step // STEPS_PER_ROUND) >= first_open:
                    gathered = self.open.setdefault(str(number), {"ranks": {}})
                    gathered["at"] = sent_at
                    gathered["ranks"].setdefault(rank, {})[str(step)] = [compute, wait]

        everyone = len(self.last_steps) >= (world_size or 0)
        reached = min(self.last_steps.values(), default=-1) if everyone else -1
        if self.sample:
            reached = min(self.last_steps.get(rank, -1) for rank in self.sample)
        for number in sorted(map(int, self.open)):
            complete = reached >= (number + 1) * STEPS_PER_ROUND - 1
            # The newest round is always still filling, however long its steps take.
            waited = sent_at - self.open[str(number)]["at"] > _PATIENCE_SECONDS
            if not (complete or (waited and len(self.open) > 1) or len(self.open) > _MOST_OPEN):
                break
            closed = self._close(number)
            self.recent = [*self.recent, closed][-ROUNDS:]
            yield closed
        if self.sample:
            self._forget_passing_ranks()

    def _forget_passing_ranks(self) -> None:
        present = set(self.sample).union(
            *(one["compute"] for one in self.recent), *(one["ranks"] for one in self.open.values())
        )
        for rank in self.nodes.keys() - present:
            del self.nodes[rank]
            self.last_steps.pop(rank, None)

    def _close(self, number: int) -> Round:
        gathered = self.open.pop(str(number))
        compute, wait, longest = {}, {}, dict[str, float]()
        for rank, steps in gathered["ranks"].items():
            compute[rank] = round(median(times[0] for times in steps.values()), 6)
            wait[rank] = round(fmean([times[1] for times in steps.values()]), 6)
            for step, times in steps.items():
                longest[step] = max(times[1], longest.get(step, 0))
        starved = gathered["ranks"][max(wait, key=wait.__getitem__)].values()
        waited, worked = sum(times[1] for times in starved), sum(times[0] for times in starved)
        at = max(gathered["at"], self.recent[-1]["at"]) if self.recent else gathered["at"]
        return Round(
            step=number * STEPS_PER_ROUND,
            began=self.recent[-1]["at"] if self.recent else at - waited - worked,
            at=at,
            compute=compute,
            wait=wait,
            waited=waited,
            worked=worked,
            steps=len(starved),
            waits=dict(Counter(wait_bucket(seconds) for seconds in longest.values())),
        )


def wait_bucket(seconds: float) -> str:
    """Buckets 5% wide, so that a percentile of any number of waits takes a few hundred counts."""
    return str(round(math.log(max(seconds, 1e-6), _BUCKET_RATIO)))


def wait_percentile(counts: dict[str, int], share: float) -> float:
    remaining = share * sum(counts.values())
    for bucket in sorted(counts, key=int):
        if (remaining := remaining - counts[bucket]) <= 0:
            return _BUCKET_RATIO ** int(bucket)
    return 0.0
