"""Worked values that need no data, and the quantiles against SciPy's."""

import math

import pytest
from pytest import approx
from scipy import special, stats

from trainkeep import reliability as r
from trainkeep.reliability import DAY, HOUR, Fault, FleetHistory
from trainkeep.reliability._distributions import binomial_quantile, poisson_quantile


def test_no_failures_gives_only_a_lower_bound():
    mtbf = r.estimate_mtbf(1000, 0)
    assert (mtbf.value, round(mtbf.low, 1), mtbf.high) == (None, 333.8, None)


def test_no_exposure_gives_nothing():
    assert r.estimate_mtbf(0, 3) == r.Mtbf(3, 0, None, None, None)


def test_llama_3_job_mtbf():
    mtbf = r.estimate_mtbf(1296, 419)
    assert (mtbf.value, mtbf.low, mtbf.high) == approx((3.09, 2.81, 3.41), abs=0.005)


def test_availability_falls_with_scale():
    assert r.availability(7.9, 1) == approx(0.888, abs=5e-4)
    assert r.availability(7.9 / 8, 1) == approx(0.497, abs=5e-4)


@pytest.mark.parametrize(("minutes", "ettr"), [(60, 0.682), (30, 0.815), (5, 0.902)])
def test_first_order_ettr(minutes, ettr):
    mtbf = DAY / (2000 * 0.0065)
    assert r.first_order_ettr(minutes * 60, 10, mtbf, 300) == approx(ettr, abs=5e-4)


@pytest.mark.parametrize(
    ("save", "mtbf", "intervals", "efficiencies"),
    [
        (60, 28440, (1847.4, 1807.6, 1807.6), (0.91688, 0.91689, 0.91689)),
        (10, 3555, (266.6, 260.0, 260.0), (0.78290, 0.78291, 0.78291)),
        (300, 3555, (1460.5, 1267.3, 1267.7), (0.54151, 0.54348, 0.54348)),
        (7200, 3555, (7154.9, 3555.0, 3373.4), (0.03052, 0.04310, 0.04315)),
    ],
)
def test_young_daly_and_the_optimum(save, mtbf, intervals, efficiencies):
    found = [f(save, mtbf) for f in (r.young_interval, r.daly_interval, r.optimal_interval)]
    assert found == approx(intervals, abs=0.05)
    assert [r.efficiency(each, save, mtbf, 600) for each in found] == approx(efficiencies, abs=5e-6)
    assert found[2] == approx(mtbf * (1 + special.lambertw(-math.exp(-save / mtbf - 1)).real))


@pytest.mark.parametrize("p", [0.00117, 0.0012, 0.00125])
def test_byterobust_spares(p):
    assert [r.binomial_spares(nodes, p) for nodes in (128, 256, 512, 1024)] == [2, 2, 3, 4]


@pytest.mark.parametrize("n", [1, 2, 7, 150, 582, 100_000])
def test_interval_agrees_with_scipy(n):
    mtbf = r.estimate_mtbf(1000, n)
    assert mtbf.low == approx(2000 / stats.chi2.ppf(0.975, 2 * n + 2), rel=1e-8)
    assert mtbf.high == approx(2000 / stats.chi2.ppf(0.025, 2 * n), rel=1e-8)


@pytest.mark.parametrize("p", [1e-9, 0.0004, 0.023, 0.5, 0.999])
@pytest.mark.parametrize("n", [1, 3, 400, 12_500, 10_000_000])
def test_count_quantiles_agree_with_scipy(n, p):
    assert binomial_quantile(0.99, n, p) == stats.binom.ppf(0.99, n, p)
    assert poisson_quantile(0.99, n * p) == stats.poisson.ppf(0.99, n * p)


def test_overlapping_faults_are_one_outage():
    faults = [Fault("a", 3, 9), Fault("a", 0, 5, "gpu"), Fault("a", 4, 6), Fault("a", 9, 10)]
    assert FleetHistory(faults, 1).outages == [Fault("a", 0, 9, "gpu"), Fault("a", 9, 10)]


def test_an_earlier_outage_adds_downtime_and_no_failure():
    history = FleetHistory([Fault("a", 0, 15), Fault("b", 12, 30)], 4)
    assert history.node_mtbf(10, 20).failures == 1
    assert history.exposure(10, 20) == 40 - 5 - 8


def test_open_outages_are_failures_and_downtime_but_not_repairs():
    history = FleetHistory([Fault("a", 0, 2), Fault("b", 4), Fault("c", 5, 99)], 3)
    assert history.failures(0, 10) == 3
    assert history.exposure(0, 10) == 30 - 2 - 6 - 5
    assert history.repairs(0, 10) == r.Repairs(1, 2, 2, 2, 2)


def test_exposure_follows_a_fleet_that_grows():
    history = FleetHistory([Fault("a", 150 * HOUR, 151 * HOUR)], [(0, 10), (100 * HOUR, 30)])
    assert history.node_mtbf(0, 200 * HOUR).value == (1000 + 3000 - 1) * HOUR


def test_a_fleet_with_no_faults_has_a_bound_and_no_repair_time():
    history = FleetHistory([], 10)
    assert history.node_mtbf(0, 100 * DAY).low == approx(333.8 * DAY, rel=1e-4)
    assert history.repairs(0, 100 * DAY).median is None
    assert history.nodes_down(0, 100 * DAY) == r.NodesDown(0, 0, 0, 0)


def test_later_faults_settle_those_of_unknown_length():
    never_closed = [Fault("a", 0, None, timed=False), Fault("a", 5_000, None, timed=False)]
    assert FleetHistory(never_closed, 1).outages == [
        Fault("a", 0, 0, timed=False),
        Fault("a", 5_000),
    ]
    noted_twice = [Fault("a", 0, 0, "host", timed=False), Fault("a", 300, 9_000)]
    assert FleetHistory(noted_twice, 1).outages == [Fault("a", 0, 9_000, "host")]
