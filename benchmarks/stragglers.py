"""How often a slowed rank is found, and how often a sound one is accused, in seeded simulations.

The peer is the obvious rule: accuse a rank that is 10% above the median in any one round.
Run from the repository's root: python -m benchmarks.stragglers
"""

import argparse
import statistics

import numpy as np

from tests.registry.telemetry.simulation import accusations, step_times, trial
from trainkeep.reliability.stragglers import SLOW_RATIO, STEPS_PER_ROUND

HEALTHY_STEPS = 1_000


def false_alarms(ranks: int, jitter: float, trials: int) -> tuple[int, int]:
    ours = peer = 0
    for seed in range(trials):
        times = step_times(np.random.default_rng([1, ranks, seed]), ranks, HEALTHY_STEPS, jitter)
        rounds = np.median(times.reshape(-1, STEPS_PER_ROUND, ranks), axis=1)
        ours += bool(accusations(times))
        peer += bool((rounds > SLOW_RATIO * np.median(rounds, axis=1, keepdims=True)).any())
    return ours, peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print("ranks  jitter  found at +20%  median steps  healthy runs accused  by the one-round rule")
    for ranks, jitter in ((2, 0.04), (8, 0.04), (64, 0.04), (256, 0.04), (64, 0.08), (64, 0.2)):
        delays = [trial([0, ranks, seed], ranks, 0.2, jitter)[0] for seed in range(trials)]
        found = [delay for delay in delays if delay is not None]
        ours, peer = false_alarms(ranks, jitter, trials)
        print(
            f"{ranks:5}  {jitter:6.0%}  {len(found) / trials:13.1%}  "
            f"{statistics.median(found) if found else float('nan'):12.0f}  "
            f"{ours / trials:20.1%}  {peer / trials:21.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
