"""The time for which a fleet has a record. Outside it nothing is known, good or bad."""

import math
from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

Stretch = tuple[float, float]


def join_stretches(stretches: Iterable[Stretch], gap: float = 0.0) -> list[Stretch]:
    """In order, with those that lie at most `gap` apart made one."""
    joined: list[Stretch] = []
    for start, end in sorted(stretches):
        if joined and start - joined[-1][1] <= gap:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


class Observed:
    """Spans of (since, until), or all of time if none are given. Its clock stops between them."""

    def __init__(self, spans: Iterable[Stretch] | None = None) -> None:
        self._always = spans is None
        self.spans = join_stretches([(-math.inf, math.inf)] if spans is None else spans)
        if any(end < start for start, end in self.spans):
            raise ValueError("a span ends before it starts")
        self._starts, self._ends = np.array(self.spans or [(0.0, 0.0)], dtype=float).T
        self._before = np.concatenate(([0.0], np.cumsum(self._ends - self._starts)[:-1]))

    def clock(self, times: np.ndarray) -> np.ndarray:
        if self._always:
            return times
        which = np.maximum(0, np.searchsorted(self._starts, times, side="right") - 1)
        start = self._starts[which]
        return np.asarray(self._before[which] + np.clip(times, start, self._ends[which]) - start)

    def seconds(self, since: float, until: float) -> float:
        first, last = self.clock(np.array([since, until]))
        return max(0.0, float(last - first))

    def shifted(self, time: float, seconds: float) -> float:
        """The time that lies so many observed seconds later, or earlier."""
        if self._always:
            return time + seconds
        wanted = self.clock(np.array([time]))[0] + seconds
        which = max(0, int(np.searchsorted(self._before, wanted, side="right")) - 1)
        return float(self._starts[which] + wanted - self._before[which])

    def holds(self, since: float, until: float) -> bool:
        """Whether one span holds all of a stretch."""
        which = bisect_right(self.spans, (since, math.inf)) - 1
        return which >= 0 and until <= self.spans[which][1]

    def within(self, since: float, until: float) -> list[Stretch]:
        """The spans, cut to a window. One of no length stays, as it can hold a fault."""
        return [
            (max(start, since), min(end, until))
            for start, end in self.spans
            if since < until and start < until and (end > since or start == since)
        ]

    def gaps(self, since: float, until: float) -> list[Stretch]:
        edges = [since, *(edge for span in self.within(since, until) for edge in span), until]
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return join_stretches((start, end) for start, end in pairs if start < end)
