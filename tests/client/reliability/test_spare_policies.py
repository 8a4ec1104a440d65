import numpy as np
import pytest

from tests.client.reliability.fleets import SHAPES, synthetic_faults
from trainkeep import reliability as r
from trainkeep.reliability import DAY, Fault, FleetHistory
from trainkeep.reliability._repair_queue import nodes_down_quantile

END = 360 * DAY


@pytest.mark.parametrize("seed", [11, 12, 13])
@pytest.mark.parametrize("shape", SHAPES)
def test_recommendation_holds_without_needless_excess(shape, seed):
    faults = synthetic_faults(seed, **SHAPES[shape])
    history = FleetHistory(faults, 400)
    best = r.recommend_policy(r.backtest_spares(history, 0, END))

    # Scored again from the pools alone, by sampling every 10 minutes.
    times = np.arange(30 * DAY, END, 600)
    starts, ends = (np.sort([outage[field] for outage in history.outages]) for field in (1, 2))
    down = np.searchsorted(starts, times, "right") - np.searchsorted(ends, times, "right")
    covered = (down <= np.repeat(best.pools, 144)).mean()
    assert best.coverage >= 0.99
    assert covered == pytest.approx(best.coverage, abs=0.001)
    # The yardstick is the smallest fixed pool that would have held, chosen with hindsight.
    assert best.mean_pool <= 1.25 * np.quantile(down, 0.99) + 1


def test_no_policy_looks_ahead():
    faults, cut = synthetic_faults(1, days=150, burst=8), 100 * DAY
    known = [f._replace(end=f.end if f.end <= cut else None) for f in faults if f.start <= cut]
    full = r.backtest_spares(FleetHistory(faults, 400), 0, 150 * DAY)
    then = r.backtest_spares(FleetHistory(known, 400), 0, cut)
    for later, earlier in zip(full, then, strict=True):
        assert later.pools[:71] == [*earlier.pools, earlier.today]


def test_a_short_history_is_not_scored():
    results = r.backtest_spares(FleetHistory([Fault("a", DAY)], 16), 0, 5 * DAY)
    best = r.recommend_policy(results)
    assert (best.coverage, best.mean_pool, best.pools) == (None, None, [])
    # At 0.23 faults a day, over 1 more are down for 0.8% of the day, and over 2 for 0.05%.
    assert best.today == 1 + 2


def test_offenders_are_ranked_by_recent_faults():
    old = [Fault("old", day * DAY, day * DAY + 1) for day in range(5)]
    new = [Fault("new", day * DAY, day * DAY + 1) for day in (80, 90)]
    ranked = r.repeat_offenders(FleetHistory(old + new, 8), 0, 100 * DAY)
    assert [offender[:3] for offender in ranked] == [("new", 2, 2), ("old", 0, 5)]


@pytest.mark.parametrize("q", [0.5, 0.9, 0.995])
def test_the_repair_queue_agrees_with_a_simulated_day(q):
    random, days = np.random.default_rng(5), 200_000
    at = random.uniform(0, 1, days)
    down = random.binomial(20, np.exp(-0.5 * at))
    bursts = random.poisson(3 * at)
    day = np.repeat(np.arange(days), bursts)
    sizes = random.choice([1, 6], len(day), p=[0.8, 0.2])
    still_down = random.binomial(sizes, np.exp(-0.5 * random.uniform(0, at[day])))
    simulated = np.quantile(down + np.bincount(day, still_down, days), q)

    chances = np.array([0, 0.8, 0, 0, 0, 0, 0.2])
    found = nodes_down_quantile(q, down=20, bursts_a_day=3, burst_sizes=chances, repairs_a_day=0.5)
    assert found == simulated


def test_a_gap_in_the_record_changes_no_pool():
    faults = [f for f in synthetic_faults(2, days=100, repair_days=0.5) if f.end < 100 * DAY]
    faults = [f for f in faults if not f.start < 40 * DAY < f.end]
    moved = [
        f._replace(start=f.start + 500 * DAY, end=f.end + 500 * DAY) if f.start > 40 * DAY else f
        for f in faults
    ]
    broken = FleetHistory(moved, 400, [(0, 40 * DAY), (540 * DAY, 600 * DAY)])
    whole = r.backtest_spares(FleetHistory(faults, 400), 0, 100 * DAY)
    for one, other in zip(whole, r.backtest_spares(broken, 0, 600 * DAY), strict=True):
        assert (one.pools, one.coverage) == (other.pools, pytest.approx(other.coverage))


def test_a_jobs_own_spares_are_priced_as_a_simulated_job_finds():
    job = {"gpus": 2048, "gpus_per_node": 8, "node_mtbf": 128 * DAY, "save": 10, "recovery": 600}
    plan = r.plan_job(**job, time_limit=DAY, requeue=1800)
    random = np.random.default_rng(7)

    def waiting(spares):
        """The share of time in the queue, at two failures a day."""
        last_failure = random.gamma(spares + 1, 0.5, 400_000)
        waited = (last_failure < 1).sum() / 48
        return waited / (waited + np.minimum(last_failure, 1).sum())

    saved = [(waiting(0) - waiting(spares)) * 2048 * 24 for spares in range(9)]
    best = max(range(9), key=lambda spares: saved[spares] - spares * 8 * 24)
    assert (plan.job_spares.spares, plan.job_spares.cost_gpu_hours_a_day) == (best, best * 192)
    assert plan.job_spares.saved_gpu_hours_a_day == pytest.approx(saved[best], rel=0.01)
    assert r.plan_job(**{**job, "gpus": 16}).job_spares.spares == 0
