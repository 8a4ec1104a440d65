"""Backtest the spare policies on a fault trace, and on seeded synthetic fleets.

    python -m benchmarks.spares fault_trace.json

The recommended policy is the best in hindsight, which flatters it. So the row "chosen daily"
picks the policy again each morning from the days before alone, as a user of the service would.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np

from tests.client.reliability.fleets import SHAPES, TRACE_END, read_trace, synthetic_faults
from trainkeep import reliability
from trainkeep.reliability import DAY, WARM_UP_DAYS, FleetHistory

TARGET_POOL = 16.5
SEEDS = range(100, 110)


def chosen_daily(history, until, results):
    starts = (WARM_UP_DAYS + np.arange(len(results[0].pools))) * DAY
    days = [history.down.time_at_each(start, min(until, start + DAY)) for start in starts]
    lengths = np.array([day.sum() for day in days])
    covered = {
        result.policy: np.array(
            [day[: pool + 1].sum() for day, pool in zip(days, result.pools, strict=True)]
        )
        for result in results
    }
    held = pooled = 0.0
    for today in range(len(days)):
        so_far = [
            dataclasses.replace(
                result,
                pools=result.pools[:today],
                coverage=covered[result.policy][:today].sum() / (today * DAY) if today else None,
                mean_pool=np.mean(result.pools[:today]) if today else None,
                today=result.pools[today],
            )
            for result in results
        ]
        choice = reliability.recommend_policy(so_far)
        held += covered[choice.policy][today]
        pooled += choice.today * lengths[today]
    return held / lengths.sum(), pooled / lengths.sum()


def synthetic(shape, seed):
    history, until = FleetHistory(synthetic_faults(seed, **SHAPES[shape]), 400), 360 * DAY
    results = reliability.backtest_spares(history, 0, until)
    best, fixed = reliability.recommend_policy(results), history.nodes_down(30 * DAY, until).p99
    return best.coverage, best.mean_pool, fixed, chosen_daily(history, until, results)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, help="the InfiniteHBD trace of 400 servers")
    history = FleetHistory(read_trace(parser.parse_args().trace), 400)
    results = reliability.backtest_spares(history, 0, TRACE_END)
    best = reliability.recommend_policy(results)
    print(f"{'policy':<30}coverage  mean pool")
    for result in results:
        mark = "  recommended" if result is best else ""
        print(f"{result.title:<30}{result.coverage:8.2%}{result.mean_pool:11.2f}{mark}")
    print(
        "{:<30}{:8.2%}{:11.2f}".format("chosen daily", *chosen_daily(history, TRACE_END, results))
    )

    met = best.coverage >= 0.99 and best.mean_pool <= TARGET_POOL
    print(
        f"\n{len(SEEDS)} fleets each    worst coverage  mean pool  fixed P99  chosen daily (worst)"
    )
    for shape in SHAPES:
        coverage, pool, fixed, daily = np.array([synthetic(shape, seed) for seed in SEEDS]).T
        met &= coverage.min() >= 0.99
        print(
            f"{shape:<18}{coverage.min():14.2%}{pool.mean():11.1f}{fixed.mean():11.1f}"
            f"{daily.mean():12.2%} ({daily.min():.2%})"
        )
    print(f"Target: 99%, on the trace with at most {TARGET_POOL}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
