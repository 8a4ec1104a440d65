import numpy as np
import pytest

from tests.client.reliability.fleets import SHAPES, synthetic_faults
from trainkeep import reliability as r
from trainkeep.reliability import DAY, Fault, FleetHistory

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
    assert best.today == 1 + 2 + 1


def test_offenders_are_ranked_by_recent_faults():
    old = [Fault("old", day * DAY, day * DAY + 1) for day in range(5)]
    new = [Fault("new", day * DAY, day * DAY + 1) for day in (80, 90)]
    ranked = r.repeat_offenders(FleetHistory(old + new, 8), 0, 100 * DAY)
    assert [offender[:3] for offender in ranked] == [("new", 2, 2), ("old", 0, 5)]
