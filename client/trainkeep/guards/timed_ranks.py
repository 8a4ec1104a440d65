"""Chooses whose step times are reported, so that a window is as small in a job of any size.

A small job reports all ranks. A large one reports a fixed sample, which shows what is usual, and
the ranks that have lately been slowest or have waited longest for data.
"""

import random
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

_SAMPLED, _SLOWEST, _MOST_STARVED = 48, 12, 4
_RECENT_STEPS = 20
# A rank keeps its place against one that is only this much slower, so that it can be followed.
_HOLDERS_LEAD = 1.03
# A bid is a time in microseconds, and below that a rank. A float holds both exactly.
_RANKS, _MOST_MICROSECONDS = 1 << 21, 1 << 31


class RankTimes(NamedTuple):
    rank: int
    # "sample" or "slowest"; None where all ranks are reported.
    role: str | None
    # Compute seconds and seconds of waiting for data, for each step.
    times: list[list[float]]


class TimedRanks:
    """Every rank makes an offer, and takes the maxima of all offers."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._is_sampled = size > _SAMPLED + _SLOWEST + _MOST_STARVED
        # At random, since a stride could meet only one pipeline stage, or one GPU of each node.
        chosen = random.Random(size).sample(range(size), _SAMPLED if self._is_sampled else size)
        self._sample = sorted(chosen)
        self._holders = [-1] * (_SLOWEST + _MOST_STARVED) if self._is_sampled else []
        self._recent: deque[list[float]] = deque(maxlen=_RECENT_STEPS)

    def offer(self, times: np.ndarray) -> np.ndarray:
        """`times` is [step, (compute, data wait)]."""
        reported = self._sample + self._holders
        table, bids = np.zeros((len(reported), *times.shape)), np.zeros(len(self._holders))
        if self._rank in reported:
            table[reported.index(self._rank)] = times
        if self._is_sampled and self._rank not in self._sample:
            self._recent.extend(times.tolist())
            compute, waits = zip(*self._recent, strict=True)
            for place, seconds in (
                (self._rank % _SLOWEST, statistics.median(compute)),
                (_SLOWEST + self._rank % _MOST_STARVED, statistics.fmean(waits)),
            ):
                seconds *= _HOLDERS_LEAD if self._holders[place] == self._rank else 1
                bids[place] = (
                    min(round(seconds * 1e6), _MOST_MICROSECONDS) * _RANKS + self._rank + 1
                )
        return np.concatenate([table.ravel(), bids])

    def take(self, maxima: np.ndarray) -> list[RankTimes]:
        """Return the times on rank 0, and nothing on the others."""
        reported, split = self._sample + self._holders, len(maxima) - len(self._holders)
        self._holders = [int(bid) % _RANKS - 1 for bid in maxima[split:]]
        if self._rank:
            return []
        table = maxima[:split].reshape(len(reported), -1, 2).round(6).tolist()
        roles = ("sample", "slowest") if self._is_sampled else (None, None)
        return [
            RankTimes(rank, roles[place >= len(self._sample)], table[place])
            for place, rank in enumerate(reported)
            if rank >= 0 and reported.index(rank) == place
        ]
