"""Worked values on the public InfiniteHBD trace."""

import math

import pytest
from pytest import approx

from tests.client.reliability.fleets import TRACE_END, read_trace
from trainkeep import reliability as r
from trainkeep.reliability import DAY, HOUR


@pytest.fixture
def faults(shared):
    return read_trace(shared / "data/infinitehbd/fault_trace.json")


@pytest.fixture
def trace(faults):
    return r.FleetHistory(faults, 400)


def rounded(mtbf, unit, digits=2):
    return [round(value / unit, digits) for value in (mtbf.value, mtbf.low, mtbf.high)]


def test_node_gpu_and_job_mtbf(faults, trace):
    mtbf = trace.node_mtbf(0, TRACE_END)
    assert (len(faults), mtbf.failures) == (584, 582)
    assert trace.down.integral(0, TRACE_END) / DAY == approx(3231.3, abs=0.05)
    assert mtbf.exposure / DAY == approx(136_360.6, abs=0.05)
    assert rounded(mtbf, DAY) == [234.30, 216.01, 254.56]
    assert rounded(mtbf.scaled(8), DAY, 1)[0] == 1874.4
    assert rounded(mtbf.scaled(1 / 128), HOUR) == [43.93, 40.50, 47.73]


def test_fleet_size_is_an_input(faults):
    assert rounded(r.FleetHistory(faults, 231).node_mtbf(0, TRACE_END), DAY)[0] == 132.96


def test_repairs_and_nodes_down(trace):
    repairs, down = trace.repairs(0, TRACE_END), trace.nodes_down(0, TRACE_END)
    hours = [round(value / HOUR, 1) for value in (repairs.median, repairs.mean, repairs.p90)]
    assert hours == [20.4, 133.3, 311.9]
    assert (round(down.mean, 2), down.p50, down.p99, down.max) == (9.26, 7, 31, 35)


def test_bursts(trace):
    starts = [outage.start for outage in trace.outages]
    assert (len(r.burst_starts(starts, 0)), len(r.burst_starts(starts))) == (528, 495)


def test_binomial_spares_are_exceeded_most_of_the_time(trace):
    daily = r.daily_failure_chance(trace.node_mtbf(0, TRACE_END).value)
    unavailability = trace.nodes_down(0, TRACE_END).mean / 400
    assert (daily, unavailability) == approx((0.00426, 0.02315), abs=5e-6)
    pools = [r.binomial_spares(400, p) for p in (daily, unavailability)]
    time = trace.down.time_at_each(0, TRACE_END)
    assert pools == [5, 17]
    assert [time[k + 1 :].sum() / TRACE_END for k in pools] == approx([0.609, 0.169], abs=5e-4)


def test_backtest_table(trace):
    results = r.backtest_spares(trace, 0, TRACE_END)[:5]
    assert [(round(x.coverage * 100, 2), round(x.mean_pool, 2)) for x in results] == [
        (35.91, 5.35),
        (94.18, 17.40),
        (94.97, 17.95),
        (99.04, 14.84),
        (99.39, 15.84),
    ]
    assert (trace.failures(70 * DAY, 100 * DAY), trace.down.at(100 * DAY)) == (79, 23)
    assert [result.pools[100 - 30] for result in results] == [7, 36, 33, 30, 31]
    assert {len(result.pools) for result in results} == {348 - 30 + 1}


@pytest.mark.parametrize(("days", "coverage"), [(3, 0.973), (7, 0.957)])
def test_a_pool_resized_less_often_covers_less(trace, days, coverage):
    result = r.backtest_spares(trace, 0, TRACE_END, resize_days=days)[4]
    assert result.coverage == approx(coverage, abs=5e-4)


def test_recommended_policy_holds_with_a_small_pool(trace):
    best = r.recommend_policy(r.backtest_spares(trace, 0, TRACE_END))
    assert best.coverage >= 0.99
    assert best.mean_pool <= 16.5


@pytest.mark.parametrize(
    ("start_day", "memory", "lift"),
    [(30, 30 * DAY, 5.38), (30, math.inf, 2.48), (90, 30 * DAY, 4.92), (90, math.inf, 1.38)],
)
def test_recent_faults_predict_best(trace, start_day, memory, lift):
    found = r.offender_lift(trace, 0, TRACE_END, memory=memory, warm_up=start_day * DAY)
    assert found == approx(lift, abs=0.005)
