"""The quantiles that the metrics need, so that the client does without SciPy."""

import math
from functools import lru_cache

import numpy as np

# Mass further than this many standard deviations from the mean is below float precision.
_REACH = 12


def binomial_quantile(q: float, trials: int, p: float) -> int:
    """The smallest k with P(Binomial(trials, p) <= k) >= q."""
    if p <= 0 or trials <= 0:
        return 0
    if p >= 1:
        return trials
    counts = _likely_counts(trials * p)
    counts = counts[counts <= trials]
    ratios = (trials - counts[:-1]) / counts[1:] * (p / (1 - p))
    return int(counts[np.searchsorted(_cumulative(ratios), q)])


def poisson_quantile(q: float, mean: float) -> int:
    """The smallest k with P(Poisson(mean) <= k) >= q."""
    if mean <= 0:
        return 0
    counts = _likely_counts(mean)
    return int(counts[np.searchsorted(_cumulative(mean / counts[1:]), q)])


def poisson_tail(mean: float, length: int) -> np.ndarray:
    """P(Poisson(mean) > k) for each k below `length`."""
    if mean - _REACH * (math.sqrt(mean) + 2) >= length:
        return np.ones(length)
    counts = _likely_counts(mean)
    above = 1 - _cumulative(mean / counts[1:])
    return np.interp(np.arange(length), counts, above, left=1.0, right=0.0)


@lru_cache(maxsize=4096)
def gamma_quantile(q: float, shape: int) -> float:
    """The q-quantile of Gamma(shape, 1), which is half that of chi-squared with 2 * shape."""
    low = max(0.0, shape - _REACH * math.sqrt(shape))
    high = shape + _REACH * (math.sqrt(shape) + 1)
    while high - low > 1e-10 * high:
        middle = (low + high) / 2
        # The shape-th arrival comes after `middle` exactly when fewer came before it.
        counts = _likely_counts(middle)
        fewer = np.searchsorted(counts, shape)
        later = _cumulative(middle / counts[1:])[fewer - 1] if fewer else 0.0
        low, high = (middle, high) if 1 - later < q else (low, middle)
    return (low + high) / 2


def _likely_counts(mean: float) -> np.ndarray:
    reach = _REACH * (math.sqrt(mean) + 2)
    return np.arange(max(0, int(mean - reach)), int(mean + reach))


def _cumulative(ratios: np.ndarray) -> np.ndarray:
    """A distribution function, from the ratio of each probability to the one before."""
    logs = np.concatenate(([0.0], np.cumsum(np.log(ratios))))
    sums = np.cumsum(np.exp(logs - logs.max()))
    return sums / sums[-1]
