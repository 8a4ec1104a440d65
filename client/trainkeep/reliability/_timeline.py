"""A run's wall time cut into buckets, and the ETTR of any window of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainkeep.reliability._mtbf import Mtbf, estimate_mtbf
from trainkeep.reliability._records import Drag

BUCKETS = (
    "productive",
    "saving",
    "detection",
    "localization",
    "queue",
    "restart",
    "lost_work",
    "slowdown",
    "data_stall",
    "planned",
)
LOSS_BUCKETS = BUCKETS[1:-1]
_RUNNING_BUCKETS = ("productive", "saving", "lost_work", "slowdown", "data_stall")
DEFAULT_OBJECTIVE = 0.95


class Label(NamedTuple):
    """What a stretch of time was spent on, and the cause if it was lost."""

    bucket: str
    attempt: str | None = None
    incident: str | None = None
    cause: str | None = None


class Span(NamedTuple):
    start: float
    end: float
    label: Label


@dataclass(frozen=True)
class Ledger:
    """Seconds in each of BUCKETS, or GPU-seconds where runs are weighted."""

    seconds: dict[str, float]

    @property
    def counted(self) -> float:
        """All but planned and manual stops."""
        return self.seconds["productive"] + self.lost

    @property
    def lost(self) -> float:
        return sum(self.seconds[bucket] for bucket in LOSS_BUCKETS)

    @property
    def running(self) -> float:
        """The time in which a failure could strike the job."""
        return sum(self.seconds[bucket] for bucket in _RUNNING_BUCKETS)

    @property
    def ettr(self) -> float | None:
        return self.seconds["productive"] / self.counted if self.counted > 0 else None

    def budget_left(self, objective: float = DEFAULT_OBJECTIVE) -> float:
        """How much more could have been lost within the objective; negative once it is missed."""
        return (1 - objective) * self.counted - self.lost

    @classmethod
    def of(cls, entries: Iterable[tuple[Label, float]]) -> "Ledger":
        seconds = dict.fromkeys(BUCKETS, 0.0)
        for label, length in entries:
            seconds[label.bucket] += length
        return cls(seconds)


class Timeline:
    """Every instant of [start, end) under exactly one label. Made by `run_timeline`.

    Later spans are painted over earlier ones, so nothing can be counted twice.
    """

    def __init__(
        self,
        start: float,
        end: float,
        spans: Sequence[Span],
        drags: Sequence[Drag] = (),
        interruptions: Sequence[tuple[float, str]] = (),
    ) -> None:
        self.start, self.end = start, end
        self._interruptions = sorted(interruptions)
        times = [time for span in spans for time in (span.start, span.end)]
        times += [time for drag in drags for time in (drag.start, drag.end)]
        bounds = np.clip(times, start, end).reshape(-1, 2)
        self._edges = np.unique(bounds)
        cells = np.searchsorted(self._edges, bounds).tolist()
        numbers: dict[Label, int] = {}
        self._cells = np.zeros(max(0, len(self._edges) - 1), dtype=np.int64)
        for (first, last), span in zip(cells, spans, strict=False):
            self._cells[first:last] = numbers.setdefault(span.label, len(numbers))
        self._labels = list(numbers)
        # A slowdown takes a share of each productive cell; the cell's own label keeps the rest.
        self._kept = np.ones(len(self._cells))
        self._dragged: list[tuple[int, Label, float]] = []
        # A step waits for its slowest rank, so of two slowdowns of one kind only the worse counts.
        placed = zip(cells[len(spans) :], drags, strict=True)
        taken: set[tuple[int, str]] = set()
        for (first, last), drag in sorted(placed, key=lambda each: -each[1].share):
            cause = "fail_slow" if drag.bucket == "slowdown" else "dataloader"
            for cell in range(first, last):
                label = self._labels[self._cells[cell]]
                if label.bucket == "productive" and (cell, drag.bucket) not in taken:
                    taken.add((cell, drag.bucket))
                    share = float(self._kept[cell]) * min(1.0, max(0.0, drag.share))
                    self._kept[cell] -= share
                    blamed = Label(drag.bucket, label.attempt, drag.incident, cause)
                    self._dragged.append((cell, blamed, share))

    def entries(
        self, since: float = -math.inf, until: float = math.inf
    ) -> list[tuple[Label, float]]:
        """The seconds under each label within the window."""
        if since >= min(until, self.end) or until <= self.start:
            return []
        lengths = np.diff(np.clip(self._edges, since, until))
        sums = np.bincount(self._cells, lengths * self._kept, len(self._labels))
        totals = dict(zip(self._labels, sums.tolist(), strict=True))
        for cell, label, share in self._dragged:
            totals[label] = totals.get(label, 0.0) + float(lengths[cell]) * share
        return [entry for entry in totals.items() if entry[1] > 0]

    def series(
        self, times: Sequence[float], weights: Mapping[str, float]
    ) -> list[tuple[float, float]]:
        """(productive, counted) seconds between successive times, weighted by attempt."""
        if self.end <= self.start:
            return [(0.0, 0.0)] * (len(times) - 1)
        weight = np.array([weights[label.attempt or ""] for label in self._labels])
        bucket = np.array([label.bucket for label in self._labels])
        lengths = np.diff(self._edges) * weight[self._cells]
        productive, counted = (
            np.diff(
                np.interp(times, self._edges, np.append(0, np.cumsum(lengths * share)))
            ).tolist()
            for share in (
                (bucket == "productive")[self._cells] * self._kept,
                (bucket != "planned")[self._cells],
            )
        )
        return list(zip(productive, counted, strict=True))

    def ledger(self, since: float = -math.inf, until: float = math.inf) -> Ledger:
        return Ledger.of(self.entries(since, until))

    def spans(self) -> list[Span]:
        """The stretches in order, for drawing. Slowdowns are shares of the productive ones."""
        firsts = np.flatnonzero(np.diff(self._cells, prepend=-1))
        edges = [*self._edges[firsts].tolist(), self.end]
        return [
            Span(edges[index], edges[index + 1], self._labels[number])
            for index, number in enumerate(self._cells[firsts].tolist())
        ]

    def interruptions(
        self, since: float = -math.inf, until: float = math.inf
    ) -> list[tuple[float, str]]:
        """Return the time and cause of each unplanned interruption in (since, until].

        The window includes its end because an interruption belongs to the time that led up to it.
        """
        return [each for each in self._interruptions if since < each[0] <= until]

    def job_mtbf(self, since: float = -math.inf, until: float = math.inf) -> Mtbf:
        failures = len(self.interruptions(since, until))
        return estimate_mtbf(self.ledger(since, until).running, failures)
