"""A fleet's outages, and what follows from them. Times are seconds on any one clock."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from trainkeep.reliability._mtbf import Mtbf, estimate_mtbf
from trainkeep.reliability._observed import Observed, Stretch


class Fault(NamedTuple):
    """One node out of service over [start, end); `end` is None while it still is.

    The source of a fault that is not `timed` does not say when it ends, so it is no repair time.
    With an `end` it is over. Without one it lasts, unless its node fails again.
    """

    node: str
    start: float
    end: float | None = None
    cause: str = "unknown"
    timed: bool = True


@dataclass(frozen=True)
class Repairs:
    """Lengths of finished outages. The `unfinished` ones are left out, and tend to be long."""

    finished: int
    unfinished: int
    median: float | None
    mean: float | None
    p90: float | None


@dataclass(frozen=True)
class NodesDown:
    """How many nodes were down at once, weighted by time."""

    mean: float
    p50: int
    p99: int
    max: int


_start = attrgetter("start")
# A scheduler and a person who note the same fault may be this many seconds apart.
_SAME_FAULT = 15 * 60


def _settle_unknown_lengths(faults: Iterable[Fault]) -> list[Fault]:
    """In order, with what their nodes' later faults tell of those that are not timed."""
    ordered = sorted(faults, key=_start)
    if all(fault.timed for fault in ordered):
        return ordered
    last_start = {fault.node: fault.start for fault in ordered}
    settled: list[Fault] = []
    # By node, the place of its latest fault if that has no known length.
    instants: dict[str, int] = {}
    for fault in ordered:
        if not fault.timed and fault.end is None:
            # A node that failed again had come back.
            is_over = last_start[fault.node] - fault.start > _SAME_FAULT
            fault = fault._replace(end=fault.start) if is_over else fault._replace(timed=True)
        index = instants.pop(fault.node, None)
        if index is not None and fault.timed and fault.start - settled[index].start <= _SAME_FAULT:
            # The same fault, from a source that knows its length.
            first = settled[index]
            cause = first.cause if fault.cause == "unknown" else fault.cause
            settled[index] = fault._replace(start=first.start, cause=cause)
            continue
        if not fault.timed:
            instants[fault.node] = len(settled)
        settled.append(fault)
    return settled


def _join_overlapping(ordered: Iterable[Fault]) -> list[Fault]:
    """Join each node's overlapping faults into outages, which keep their first fault's cause."""
    outages: list[Fault] = []
    latest: dict[str, int] = {}
    for fault in ordered:
        if fault.end is not None and fault.end < fault.start:
            raise ValueError(f"a fault of {fault.node} ends before it starts")
        if fault.node in latest:
            outage = outages[latest[fault.node]]
            if outage.end is None:
                continue
            if fault.start < outage.end or fault.start == outage.start:
                if fault.end is None or fault.end > outage.end:
                    outages[latest[fault.node]] = outage._replace(end=fault.end, timed=fault.timed)
                continue
        latest[fault.node] = len(outages)
        outages.append(fault)
    return outages


class Steps:
    """A whole number that changes at instants and is zero before the first."""

    def __init__(self, times: np.ndarray, values: np.ndarray, observed: Observed) -> None:
        self._times, self._observed = times, observed
        self._values = np.concatenate(([0], values)).astype(np.int64)

    def at(self, time: float) -> int:
        return int(self._values[np.searchsorted(self._times, time, side="right")])

    def stretches(self, since: float, until: float) -> tuple[np.ndarray, np.ndarray]:
        """The values held within [since, until), and for how much observed time."""
        first = np.searchsorted(self._times, since, side="right")
        last = max(first, np.searchsorted(self._times, until, side="left"))
        edges = np.concatenate(([since], self._times[first:last], [max(since, until)]))
        return self._values[first : last + 1], np.diff(self._observed.clock(edges))

    def integral(self, since: float, until: float) -> float:
        values, lengths = self.stretches(since, until)
        return float((values * lengths).sum())

    def time_at_each(self, since: float, until: float) -> np.ndarray:
        """Item k is the time for which the value was k."""
        values, lengths = self.stretches(since, until)
        return np.bincount(values[lengths > 0], lengths[lengths > 0], minlength=1)


def time_quantile(time_at_each: np.ndarray, q: float) -> int:
    """The smallest count that was not exceeded for a share `q` of the time."""
    sums = np.cumsum(time_at_each)
    return int(np.searchsorted(sums, q * sums[-1] * (1 - 1e-12)))


class FleetHistory:
    """The faults of a fleet of `size` nodes, or of one sized by (from when, nodes) pairs.

    A window holds the outages that start in it, and the downtime that lies in it. Given the
    (since, until) spans in which the fleet was `observed`, no other time counts as exposure.
    """

    def __init__(
        self,
        faults: Iterable[Fault],
        size: int | Sequence[tuple[float, int]],
        observed: Iterable[Stretch] | None = None,
    ) -> None:
        self.observed = Observed(observed)
        self._faults = _settle_unknown_lengths(faults)
        self.outages = _join_overlapping(self._faults)
        self._starts = np.array([outage.start for outage in self.outages], dtype=float)
        self._ends = np.array([math.inf if o.end is None else o.end for o in self.outages])
        sizes = [(-math.inf, size)] if isinstance(size, int) else sorted(size, key=lambda s: s[0])
        self.size = Steps(
            np.array([at for at, _ in sizes]), np.array([n for _, n in sizes]), self.observed
        )
        times, which = np.unique(np.concatenate((self._starts, self._ends)), return_inverse=True)
        changes = np.repeat([1, -1], len(self.outages))
        self.down = Steps(times, np.cumsum(np.bincount(which, changes, len(times))), self.observed)

    def started(self, since: float, until: float) -> list[Fault]:
        return self.outages[self._window(since, until)]

    def faults(self, since: float, until: float) -> list[Fault]:
        """Unlike `started`, these include faults that struck a node that was already down."""
        first, last = (bisect_left(self._faults, time, key=_start) for time in (since, until))
        return self._faults[first:last]

    def failures(self, since: float, until: float) -> int:
        window = self._window(since, until)
        return int(window.stop - window.start)

    def exposure(self, since: float, until: float) -> float:
        """Node-seconds in service."""
        return max(0.0, self.size.integral(since, until) - self.down.integral(since, until))

    def node_mtbf(self, since: float, until: float) -> Mtbf:
        return estimate_mtbf(self.exposure(since, until), self.failures(since, until))

    def repairs(self, since: float, until: float) -> Repairs:
        return summarize_repairs(self.started(since, until), until)

    def nodes_down(self, since: float, until: float) -> NodesDown | None:
        if not (seconds := self.observed.seconds(since, until)):
            return None
        time = self.down.time_at_each(since, until)
        mean = self.down.integral(since, until) / seconds
        return NodesDown(mean, time_quantile(time, 0.5), time_quantile(time, 0.99), len(time) - 1)

    def _window(self, since: float, until: float) -> slice:
        first, last = np.searchsorted(self._starts, [since, until])
        return slice(first, max(first, last))


def summarize_repairs(outages: Sequence[Fault], until: float) -> Repairs:
    """Repair times as they were known at `until`."""
    timed = [outage for outage in outages if outage.timed]
    lengths = [o.end - o.start for o in timed if o.end is not None and o.end <= until]
    unfinished = len(timed) - len(lengths)
    if not lengths:
        return Repairs(0, unfinished, None, None, None)
    median, p90 = np.percentile(lengths, [50, 90]).tolist()
    return Repairs(len(lengths), unfinished, median, sum(lengths) / len(lengths), p90)
