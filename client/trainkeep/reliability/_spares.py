"""Policies that size a pool of hot spares, and their walk-forward backtest.

A pool is the whole reserve: it includes the spares that already stand in for a node.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainkeep.reliability._distributions import binomial_quantile, poisson_quantile
from trainkeep.reliability._fleet import FleetHistory, time_quantile
from trainkeep.reliability._mtbf import BURST_GAP, DAY
from trainkeep.reliability._repair_queue import nodes_down_quantile

TARGET_COVERAGE = 0.99
WARM_UP_DAYS = 30
MAX_BACKTEST_DAYS = 3660
# A measured policy looks further back, as bursts are rare, and aims above the target, as the
# next months will differ from the last.
_MEMORY_DAYS = 120
_MEASURED_QUANTILE = 0.995
ADVISED_POLICY = "bursts_and_repairs"
# It plans for half of the shortfall that the target allows, and keeps half for being wrong.
_ADVISED_QUANTILE = 1 - (1 - TARGET_COVERAGE) / 2
_BURST_MEMORY = 365 * DAY


def binomial_spares(nodes: int, p: float, coverage: float = TARGET_COVERAGE) -> int:
    """The spares that suffice with probability `coverage` if each node is out with chance `p`."""
    return binomial_quantile(coverage, nodes, p)


def daily_failure_chance(node_mtbf: float) -> float:
    return -math.expm1(-DAY / node_mtbf)


def observed_days(history: FleetHistory, since: float, until: float) -> list[float]:
    """When each day of a backtest starts. Its days skip the time that was not observed."""
    count = math.ceil(history.observed.seconds(since, until) / DAY)
    return [history.observed.shifted(since, number * DAY) for number in range(count)]


class _Bursts:
    """The outages of a window, chained into bursts, and when each was repaired."""

    def __init__(self, history: FleetHistory, since: float, until: float) -> None:
        self._starts = np.array([outage.start for outage in history.started(since, until)])
        self._firsts = np.flatnonzero(np.diff(self._starts, prepend=-math.inf) > BURST_GAP)
        self._ends = np.sort([o.end for o in history.outages if o.end is not None])

    def sizes(self, since: float, until: float) -> np.ndarray:
        """The size of each burst that began in a window, as far as it had got by the end."""
        first, last = np.searchsorted(self._starts, [since, until])
        begun = self._firsts[slice(*np.searchsorted(self._firsts, [first, last]))]
        return np.diff(begun, append=last)

    def repaired(self, since: float, until: float) -> int:
        return int(np.diff(np.searchsorted(self._ends, [since, until]))[0])


class _Days:
    """Observed days, and the time that each spent at each count of nodes down."""

    def __init__(self, history: FleetHistory, since: float, until: float) -> None:
        self.starts = observed_days(history, since, until)
        self.ends = [*self.starts[1:], until][: len(self.starts)]
        self.times = list(map(history.down.time_at_each, self.starts, self.ends))
        levels = [np.flatnonzero(time) for time in self.times]
        sizes = [len(each) for each in levels]
        self._firsts = np.cumsum([0, *sizes])
        self._levels = np.concatenate([*levels, []]).astype(int)
        self._lengths = np.concatenate([*map(np.take, self.times, levels), []])
        at_start = np.repeat([history.down.at(start) for start in self.starts], sizes)
        self._rises = np.maximum(0, self._levels - at_start).astype(int)

    def before(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the time at each count of nodes down, and at each rise within a day.

        Only the days before this one are included, and a rise is measured from the start of its
        day.
        """
        past = slice(self._firsts[max(0, number - _MEMORY_DAYS)], self._firsts[number])
        lengths = self._lengths[past]
        return np.bincount(self._levels[past], lengths, 1), np.bincount(
            self._rises[past], lengths, 1
        )


@dataclass(frozen=True)
class _Outlook:
    """All that a policy may know when it sets the pool: nothing from after that instant."""

    size: int
    down: int
    failures: int
    downtime: float
    fleet_time: float
    time_at_each: np.ndarray
    time_at_each_level: np.ndarray
    time_at_each_rise: np.ndarray
    bursts: int
    repaired: int
    # Of a longer past than the rest, as large bursts are rare.
    burst_sizes: np.ndarray

    @property
    def failures_a_day(self) -> float:
        return self.failures * DAY * self.size / self.fleet_time if self.fleet_time else 0.0


def _binomial_daily(seen: _Outlook) -> int:
    if not seen.failures:
        return 0
    exposure = seen.fleet_time - seen.downtime
    chance = daily_failure_chance(exposure / seen.failures) if exposure > 0 else 1.0
    return binomial_spares(seen.size, chance)


def _binomial_unavailability(seen: _Outlook) -> int:
    return binomial_spares(seen.size, seen.downtime / seen.fleet_time if seen.fleet_time else 0)


def _poisson(seen: _Outlook) -> int:
    return seen.down + poisson_quantile(TARGET_COVERAGE, seen.failures_a_day)


def _measured_level(seen: _Outlook) -> int:
    return max(seen.down, time_quantile(seen.time_at_each_level, _MEASURED_QUANTILE))


def _measured_rise(seen: _Outlook) -> int:
    return seen.down + time_quantile(seen.time_at_each_rise, _MEASURED_QUANTILE)


def _bursts_and_repairs(seen: _Outlook) -> int:
    sizes = seen.burst_sizes if len(seen.burst_sizes) else np.array([1])
    days = seen.fleet_time / seen.size / DAY if seen.size else 0.0
    # Faults of unknown length leave no downtime, and are taken to last the day.
    repairs = seen.repaired * DAY / seen.downtime if seen.downtime else 0.0
    needed = nodes_down_quantile(
        _ADVISED_QUANTILE,
        down=seen.down,
        # One a month more than was seen, as a quiet month does not show that nothing can fail.
        bursts_a_day=(seen.bursts / days if days else 0.0) + 1 / WARM_UP_DAYS,
        burst_sizes=np.bincount(sizes) / len(sizes),
        repairs_a_day=repairs,
    )
    # One spare always waits, and no fleet needs more than it has nodes.
    return max(seen.down, min(seen.size, max(needed, seen.down + 1)))


class _Policy(NamedTuple):
    name: str
    title: str
    assumes: str
    pool: Callable[[_Outlook], int]


_POLICIES = (
    _Policy(
        "binomial_daily",
        "Binomial, daily",
        "Nodes fail independently, and each is repaired by the next day.",
        _binomial_daily,
    ),
    _Policy(
        "binomial_unavailability",
        "Binomial, unavailability",
        "Nodes are down independently, for the same share of time as in the last 30 days.",
        _binomial_unavailability,
    ),
    _Policy(
        "empirical_p99",
        "Empirical P99",
        "Tomorrow is like the last 30 days, whatever is down now.",
        lambda seen: time_quantile(seen.time_at_each, TARGET_COVERAGE),
    ),
    _Policy(
        "down_plus_poisson",
        "Down now + Poisson",
        "The pool is topped up daily, and new failures come singly at the last 30 days' rate.",
        _poisson,
    ),
    _Policy(
        "down_plus_poisson_plus_one",
        "Down now + Poisson + 1",
        "The pool is topped up daily; one more spare allows for small bursts.",
        lambda seen: _poisson(seen) + 1,
    ),
    _Policy(
        "measured_level",
        "Measured level",
        "Repairs are short and the rate is steady: P99.5 of nodes down in the last 120 days.",
        _measured_level,
    ),
    _Policy(
        "down_plus_measured_rise",
        "Down now + measured rise",
        "The pool is topped up daily, and bursts are like those of the last 120 days: P99.5 of "
        "the rise within a day.",
        _measured_rise,
    ),
    _Policy(
        "down_plus_largest_rise",
        "Down now + largest rise",
        "The pool is topped up daily, and no day is worse than the worst of the last 120.",
        lambda seen: max(seen.down + len(seen.time_at_each_rise) - 1, _poisson(seen) + 1),
    ),
    _Policy(
        ADVISED_POLICY,
        "Bursts and repairs",
        "The pool is topped up daily. Bursts come and repairs end at the last 30 days' rates, and "
        "bursts are as large as in the last year.",
        _bursts_and_repairs,
    ),
)


@dataclass(frozen=True)
class PolicyResult:
    """One policy's record. `pools` has one pool a day; `today` is its pool at the end."""

    policy: str
    title: str
    assumes: str
    pools: list[int]
    coverage: float | None
    mean_pool: float | None
    today: int


def backtest_spares(
    history: FleetHistory, since: float, until: float, *, resize_days: int = 1
) -> list[PolicyResult]:
    """Replay each policy from 30 days after `since`, setting its pool from the past alone.

    Coverage is the share of time with no more nodes down than the pool. With under 30 days of
    history there is nothing to replay, and only `today` has a value.
    """
    if history.observed.seconds(since, until) > MAX_BACKTEST_DAYS * DAY:
        raise ValueError(f"a backtest covers at most {MAX_BACKTEST_DAYS} days")
    pools: list[list[int]] = [[] for _ in _POLICIES]
    covered, held = np.zeros(len(_POLICIES)), np.zeros(len(_POLICIES))
    days, bursts = _Days(history, since, until), _Bursts(history, since, until)
    for number in range(WARM_UP_DAYS, len(days.starts)):
        if (number - WARM_UP_DAYS) % resize_days == 0:
            seen = _outlook(history, bursts, since, days.starts[number], days.before(number))
            current = [policy.pool(seen) for policy in _POLICIES]
        within = np.cumsum(days.times[number])
        covered += within[np.minimum(current, len(within) - 1)]
        held += np.multiply(current, within[-1])
        for record, pool in zip(pools, current, strict=True):
            record.append(pool)

    tested = history.observed.seconds(since, until) - WARM_UP_DAYS * DAY
    seen = _outlook(history, bursts, since, until, days.before(len(days.starts)))
    return [
        PolicyResult(
            policy.name,
            policy.title,
            policy.assumes,
            pools[index],
            min(1.0, float(covered[index] / tested)) if tested > 0 else None,
            float(held[index] / tested) if tested > 0 else None,
            policy.pool(seen),
        )
        for index, policy in enumerate(_POLICIES)
    ]


def recommend_policy(results: list[PolicyResult]) -> PolicyResult:
    """Always the same one: the policy that did best on a past is flattered by that past."""
    return next(result for result in results if result.policy == ADVISED_POLICY)


def _outlook(
    history: FleetHistory,
    bursts: _Bursts,
    since: float,
    now: float,
    past: tuple[np.ndarray, np.ndarray],
) -> _Outlook:
    start = max(since, history.observed.shifted(now, -WARM_UP_DAYS * DAY))
    time = history.down.time_at_each(start, now)
    return _Outlook(
        size=history.size.at(now),
        down=history.down.at(now),
        failures=history.failures(start, now),
        downtime=float((time * np.arange(len(time))).sum()),
        fleet_time=history.size.integral(start, now),
        time_at_each=time,
        time_at_each_level=past[0],
        time_at_each_rise=past[1],
        bursts=len(bursts.sizes(start, now)),
        repaired=bursts.repaired(start, now),
        burst_sizes=bursts.sizes(history.observed.shifted(now, -_BURST_MEMORY), now),
    )
