"""Backtest the daily advice on spares, on a fault trace and on seeded synthetic fleets.

    python -m benchmarks.spares fault_trace.json

Every pool is set from earlier days alone, by one rule that is the same for every fleet. It was
chosen on seeds 0 to 4, which are not among these.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from tests.client.reliability.fleets import SHAPES, TRACE_END, read_trace, synthetic_faults
from trainkeep import reliability
from trainkeep.reliability import DAY, FleetHistory

TARGET_POOL = 16.5
SEEDS = range(100, 110)
PEER = "down_plus_poisson_plus_one"
FLEETS = {
    "steady": {},
    **SHAPES,
    "slow_repairs": {"repair_days": 14},
    "32_nodes": {"nodes": 32, "rate": 0.15, "repair_days": 5},
    "4000_nodes": {"nodes": 4000, "rate": 20, "burst": 8},
}


def synthetic(shape, seed):
    history = FleetHistory(synthetic_faults(seed, **shape), shape.get("nodes", 400))
    results = reliability.backtest_spares(history, 0, 360 * DAY)
    advised = reliability.recommend_policy(results)
    peer = next(result for result in results if result.policy == PEER)
    fixed = history.nodes_down(30 * DAY, 360 * DAY).p99
    return advised.coverage, advised.mean_pool, fixed, peer.coverage, peer.mean_pool


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, help="the InfiniteHBD trace of 400 servers")
    history = FleetHistory(read_trace(parser.parse_args().trace), 400)
    results = reliability.backtest_spares(history, 0, TRACE_END)
    advised = reliability.recommend_policy(results)
    print(f"{'policy':<30}coverage  mean pool")
    for result in results:
        mark = "  advised" if result is advised else ""
        print(f"{result.title:<30}{result.coverage:8.2%}{result.mean_pool:11.2f}{mark}")
    print(f"The fixed reserve for 99% is {history.nodes_down(0, TRACE_END).p99}.")

    met = advised.coverage >= 0.99 and advised.mean_pool <= TARGET_POOL
    print(f"\n{len(SEEDS)} fleets each  coverage   worst  mean pool  fixed P99  Poisson + 1")
    for name, shape in FLEETS.items():
        rows = np.array([synthetic(shape, seed) for seed in SEEDS])
        coverage, pool, fixed, peer_coverage, peer_pool = rows.mean(axis=0)
        worst = rows[:, 0].min()
        met &= worst >= 0.99
        print(
            f"{name:<16}{coverage:8.2%}{worst:8.2%}{pool:11.1f}{fixed:11.1f}"
            f"  {peer_coverage:.2%} with {peer_pool:.1f}"
        )
    print(f"Target: 99%, on the trace with at most {TARGET_POOL}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
