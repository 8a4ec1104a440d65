"""The nodes down over the next day, if faults come in bursts and repairs end at random.

This is the M^X/M/∞ queue, started from the nodes that are down now. Its distribution is worked
out from its generating function, at the roots of unity.
"""

import math

import numpy as np

# The middles of the parts of a day over which the distribution is averaged.
_MOMENTS = (np.arange(12) + 0.5) / 12


def nodes_down_quantile(
    q: float, *, down: int, bursts_a_day: float, burst_sizes: np.ndarray, repairs_a_day: float
) -> int:
    """The smallest count that is not exceeded for a share `q` of the next day.

    `burst_sizes[k]` is the chance that a burst takes k nodes. `repairs_a_day` is the rate at which
    one node that is down comes back.
    """
    sizes = np.flatnonzero(burst_sizes)
    mean, variance = (bursts_a_day * (burst_sizes[sizes] * sizes**n).sum() for n in (1, 2))
    reach = down + mean + 8 * math.sqrt(variance) + 3 * len(burst_sizes) + 16
    points = 2 ** math.ceil(math.log2(reach))
    roots = np.exp(-2j * np.pi * np.arange(points // 2 + 1) / points)
    one_node = 1 + np.exp(-repairs_a_day * _MOMENTS)[:, None] * (roots - 1)
    one_burst = np.full_like(one_node, -1)
    for size in sizes:
        one_burst += burst_sizes[size] * one_node**size
    arrived = bursts_a_day * (np.cumsum(one_burst, axis=0) - one_burst / 2) / len(_MOMENTS)
    chances = np.fft.irfft((one_node**down * np.exp(arrived)).mean(axis=0), points)
    return int(np.argmax(np.cumsum(chances) >= q))
