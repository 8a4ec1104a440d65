"""Against a real `trainkeep serve`."""

import json

import pytest
from pytest import approx


def test_the_real_trace_through_the_api(server, shared):
    trace = shared / "data/infinitehbd/fault_trace.json"
    server.command(
        "import", "infinitehbd", trace, "--fleet=hbd", "--nodes=400", "--start=2024-03-30"
    )
    metrics = server.get("fleets/hbd/reliability/").json()
    assert metrics["failures"] == 582
    assert metrics["node_mtbf_days"] == approx(234.30, abs=0.005)
    assert metrics["node_mtbf_ci95_days"] == approx([216.01, 254.56], abs=0.005)
    assert metrics["repair_hours"]["median"] == approx(20.4, abs=0.05)
    assert (metrics["nodes_down"]["p99"], metrics["nodes_down"]["max"]) == (31, 35)
    assert metrics["offender_lift"] == approx(5.38, abs=0.005)

    spares = server.get("fleets/hbd/spares/").json()
    (default,) = (policy for policy in spares["backtest"] if policy["default"])
    assert (spares["binomial_p99"], spares["binomial_exceeded"]) == (5, approx(0.609, abs=5e-4))
    assert (default["coverage"], default["mean_pool"]) == approx((0.9912, 16.12), rel=5e-4)
    assert (spares["fixed_reserve"], default["policy"]) == (31, "bursts_and_repairs")
    assert len(default["pools"]) == len(spares["daily_peak_down"]) == 319
    earlier = server.get("fleets/hbd/spares/?until=2024-08-31").json()
    for then, later in zip(earlier["backtest"], spares["backtest"], strict=True):
        assert then["pools"] == later["pools"][:125]

    # Once a worker has stored the figures, two requests get the same ones.
    def stored():
        first, second = (server.get("fleets/hbd/reliability/").json() for _ in range(2))
        return first == second and first

    assert server.wait_until(stored)["node_mtbf_days"] == metrics["node_mtbf_days"]


@pytest.mark.timeout(900)
def test_gameday_breaks_a_real_job_in_four_ways(server):
    done = server.command("gameday", "--json", "--detection-budget=30s", check=False)
    assert done.stdout, done.stderr
    game_day = json.loads(done.stdout)
    assert game_day["weights_match"] is True
    incidents = {}
    for scenario in game_day["scenarios"]:
        # A busy machine may overrun a budget; nothing else may go wrong.
        assert [each for each in scenario["problems"] if "its budget" not in each] == []
        assert scenario["rollback_correct"] is True
        incidents[scenario["kind"]] = server.get(f"incidents/{scenario['incident']}/").json()
    assert {kind: each["source"] for kind, each in incidents.items()} == {
        "kill_node": "crash",
        "cut_link": "crash",
        "slow_node": "telemetry",
        "inject_sdc": "guard",
    }
    causes = [each["cause"] for each in incidents.values()]
    assert causes == ["host", "hang", "fail_slow", "sdc"]
    assert done.returncode == (game_day["status"] != "passed")
    assert server.get("fleets/game-day/reliability/").json()["failures"] == 0
    assert server.get("fleets/game-day/ettr/").json()["runs"] == 0
