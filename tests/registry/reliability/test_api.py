from datetime import timedelta

import pytest
from django.utils import timezone
from pytest import approx

from kb.models.incident import Incident
from registry.models.snapshot import Change, FleetSnapshot, RunSnapshot
from registry.reliability import snapshots
from trainkeep_site.core.models.job import Job

HOUR = 3600


def worked_example(history, run="llm", **attempt):
    first = history.attempt(run, 1, 11, "failed", queued_at=0, **attempt)
    saved = history.checkpoint(run, first, 10)
    second = history.attempt(run, 11.5, 20, "cancelled", resumed_from=saved, **attempt)
    saved = history.checkpoint(run, second, 20)
    history.incident(20, recovered_at=22, run=run, kind="planned", cause="unknown")
    history.attempt(run, 22, 24, "completed", resumed_from=saved, **attempt)


def test_worked_example_through_the_api(history):
    worked_example(history)
    metrics = history.get("runs/llm/ettr")
    assert metrics["ettr"] == approx(19.5 / 22)
    assert (metrics["productive_seconds"], metrics["planned_seconds"]) == (19.5 * HOUR, 2 * HOUR)
    lost = {
        bucket: seconds / HOUR for bucket, seconds in metrics["lost_seconds"].items() if seconds
    }
    assert lost == {"queue": 1, "lost_work": 1, "restart": 0.5}
    assert (metrics["interruptions"], metrics["job_mtbf_hours"]) == (1, 20.5)
    assert metrics["error_budget_left_gpu_hours"] == approx((1.1 - 2.5) * 16)
    windows = [(8, 12), (10, 11), (12, 24), (20, 22)]
    ettrs = [history.get("runs/llm/ettr", since=a, until=b)["ettr"] for a, b in windows]
    assert ettrs == [0.625, 0, 1, None]
    assert [each["ettr"] for each in metrics["sliding"]] == approx([None, 19.5 / 22, 19.5 / 22])


def test_losses_are_priced_and_blamed_on_cause_and_node(history):
    history.fleet.price_per_gpu_hour = 2
    history.fleet.save()
    worked_example(history)
    history.incident(10.75, detected_at=11, localized_at=11.25, run="llm", nodes=["n0", "n1"])
    metrics = history.get("runs/llm/ettr")
    assert metrics["ettr"] == approx(19.5 / 22)
    assert metrics["lost_seconds"]["detection"] == metrics["lost_seconds"]["localization"] == 900
    by_cause = [(row["name"], row["gpu_hours"], row["cost"]) for row in metrics["by_cause"]]
    assert by_cause == [("gpu", 24, 48), ("queue", 16, 32)]
    assert [(row["name"], row["gpu_hours"]) for row in metrics["by_node"]] == [
        ("n0", 12),
        ("n1", 12),
    ]
    assert (metrics["interruptions"], metrics["mean_recovery_seconds"]) == (1, 0.75 * HOUR)


def test_fleet_ettr_is_weighted_by_gpus_and_leaves_game_days_out(history):
    worked_example(history, gpus=100)
    history.attempt("small", 0, 10, "completed", gpus=10)
    history.attempt("exercise", 0, 10, "failed", gpus=1000)
    history.fleet.runs.filter(name="exercise").update(game_day=True)
    metrics = history.get("fleets/pod/ettr")
    assert metrics["ettr"] == approx((1950 + 100) / (2200 + 100))
    assert (metrics["runs"], metrics["by_run"][0]["name"]) == (2, "llm")
    assert history.get("fleets/pod/ettr", since=8, until=12)["ettr"] == approx(270 / 420)
    assert sum(day["interruptions"] for day in metrics["daily"]) == 1


def test_a_slow_node_and_a_data_stall_cost_their_share(history):
    history.attempt("llm", 0, 10, "completed")
    for cause, share, start in (("fail_slow", 0.25, 1), ("dataloader", 0.5, 6)):
        details = {"lost_share": share}
        history.incident(start, recovered_at=start + 2, run="llm", cause=cause, details=details)
    metrics = history.get("runs/llm/ettr")
    assert (metrics["ettr"], metrics["interruptions"]) == (0.85, 0)
    assert metrics["lost_seconds"]["data_stall"] == HOUR


@pytest.mark.parametrize(
    "change",
    [
        {"status": "dismissed"},
        {"status": "merged"},
        {"game_day": True},
        {"kind": "planned"},
        {"kind": "manual"},
        {"details": {"armed": False}},
    ],
)
def test_what_is_not_a_failure(history, change):
    history.attempt("llm", 0, 10, "completed")
    incident = history.incident(2, recovered_at=3, run="llm", nodes=["n0"])

    def metrics():
        run = history.get("runs/llm/ettr")
        return history.get("fleets/pod/reliability")["failures"], run["interruptions"], run["ettr"]

    assert metrics() == (1, 1, 0.9)
    Incident.objects.filter(id=incident).update(**change)
    assert metrics() == (0, 0, 1)


def test_node_mtbf_by_cause_and_by_node(history):
    history.incident(10, recovered_at=20, nodes=["n0"])
    history.incident(15, recovered_at=30, nodes=["n0"], cause="network")
    history.incident(40, recovered_at=42, nodes=["n1"], cause="network")
    history.incident(45, nodes=["n2"])
    history.fleet.sizes.create(since=history.at(25), nodes=200)
    metrics = history.get("fleets/pod/reliability", until=50)
    exposure = 25 * 100 + 25 * 200 - 20 - 2 - 5
    assert metrics["failures"] == 3
    assert metrics["node_mtbf_days"] == approx(exposure / 3 / 24)
    assert metrics["job_mtbf_hours"] == approx(exposure / 3 / 200)
    assert metrics["repair_hours"] == approx(
        {"median": 11, "mean": 11, "p90": 18.2, "finished": 2, "unfinished": 1}
    )
    causes = [(row["cause"], row["failures"]) for row in metrics["by_cause"]]
    assert causes == [("gpu", 2), ("network", 1)]
    assert sum(period["failures"] for period in metrics["over_time"]) == 3
    assert [row["node"] for row in metrics["offenders"]] == ["n0", "n2", "n1"]
    node = history.get("nodes/n0/reliability")
    assert (node["faults"], node["node_mtbf_days"]) == (2, approx(80 / 24, rel=1e-3))


def test_a_fault_of_unknown_length_is_no_repair_time(history):
    history.incident(10, recovered_at=10, nodes=["n0"], details={"repair_unknown": True})
    metrics = history.get("fleets/pod/reliability")
    assert (metrics["failures"], metrics["repair_hours"]["median"]) == (1, None)


def test_too_little_history_gives_a_bound_and_says_so(history):
    metrics = history.get("fleets/pod/reliability", until=24)
    assert (metrics["failures"], metrics["node_mtbf_days"]) == (0, None)
    assert metrics["node_mtbf_ci95_days"] == [approx(33.38, abs=0.01), None]
    assert "lower bound" in metrics["notes"][0]
    spares = history.get("fleets/pod/spares", until=24)
    assert (spares["binomial_p99"], spares["binomial_p99_bound"]) == (None, 7)
    assert (spares["recommended"], spares["backtest"]) == (1, [])
    assert "untested" in spares["notes"][1]
    assert history.get("fleets/pod/spares", until=2)["recommended"] is None
    assert history.get("fleets/pod/ettr")["ettr"] is None
    before = history.get("fleets/pod/reliability", since=-9, until=-1)
    assert (before["node_mtbf_ci95_days"], before["nodes_down"]["p99"]) == ([None, None], None)


def test_a_fleet_without_a_size_says_what_it_assumed(history):
    history.fleet.sizes.all().delete()
    history.incident(10, recovered_at=11, nodes=["n0"])
    metrics = history.get("fleets/pod/reliability")
    assert (metrics["size_known"], metrics["nodes"], metrics["failures"]) == (False, 8, 1)
    assert "size is not set" in metrics["notes"][0]


def test_windows_are_read_as_people_send_them(history, api):
    route = "/api/v1/fleets/pod/reliability/"
    for query in ("since=&until=", "since=2024-03-30", "since=2024-03-30T02:00:00+02:00"):
        assert api.get(f"{route}?{query}").status_code == 200
    for query, field in (("since=soon", "since"), ("since=2025-02-01&until=2025-01-01", "until")):
        assert list(api.get(f"{route}?{query}").json()["error"]["fields"]) == [field]
    history.get("fleets/nowhere/spares", expect=404)


def test_writes_are_debounced_into_one_refresh_that_the_api_then_serves(
    history, run_jobs, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True):
        worked_example(history)
        history.incident(30, recovered_at=31, nodes=["n5"])
    assert Job.objects.filter(kind="refresh_metrics", state="queued").count() == 1
    run_jobs(delayed=True)
    stored = snapshots.stored(history.fleet, *FleetSnapshot.Part.values)
    assert set(stored) == set(FleetSnapshot.Part.values)
    assert history.get("fleets/pod/reliability") == stored["reliability"].data
    assert history.get("fleets/pod/ettr") == stored["ettr"].data
    assert RunSnapshot.objects.get().ettr == approx(19.5 / 22)
    assert not Change.objects.exists()


def test_an_answer_includes_what_was_just_written(history, api):
    incident = history.incident(30, recovered_at=31, nodes=["n5"])
    attempt = history.attempt("llm", 0, 10, "failed")

    snapshots.refresh(history.fleet)
    api.patch(f"/api/v1/incidents/{incident}/", {"recovered_at": history.at(35).isoformat()})
    assert history.get("fleets/pod/reliability")["repair_hours"]["mean"] == 5

    snapshots.refresh(history.fleet)
    history.fleet.sizes.update(nodes=50)
    assert history.get("fleets/pod/reliability")["nodes"] == 50

    snapshots.refresh(history.fleet)
    history.checkpoint("llm", attempt, 9, status="pending")
    assert history.get("fleets/pod/ettr")["ettr"] == 0.9


def test_a_write_during_a_refresh_is_not_forgotten(history):
    under_way = snapshots.Refresh(history.fleet)
    history.incident(30, nodes=["n5"])
    under_way.store()
    assert history.get("fleets/pod/reliability")["failures"] == 1


def test_an_old_run_is_computed_again_only_when_it_changes(history):
    history.attempt("old", -2000, -1990, "completed")
    snapshots.refresh(history.fleet)
    computed_at = RunSnapshot.objects.get().computed_at
    snapshots.refresh(history.fleet)
    assert RunSnapshot.objects.get().computed_at == computed_at
    history.incident(-1995, recovered_at=-1994, run="old")
    assert history.get("fleets/pod/ettr")["ettr"] == 0.9


def test_the_schedule_renews_old_snapshots(history, run_jobs, django_capture_on_commit_callbacks):
    snapshots.refresh(history.fleet)
    old = timezone.now() - timedelta(minutes=6)
    FleetSnapshot.objects.update(computed_at=old)
    Job.objects.create(kind="metrics_due")
    with django_capture_on_commit_callbacks(execute=True):
        run_jobs()
    run_jobs()
    assert not FleetSnapshot.objects.filter(computed_at=old).exists()


def test_interval_comes_from_measured_blocking_and_the_runs_own_mtbf(history):
    saved = None
    for start in (0, 8, 16):
        resume = {"resumed_from": saved} if saved else {}
        attempt = history.attempt("llm", start, start + 7.9, "failed", gpus=1024, **resume)
        for hours in (2, 4, 6):
            saved = history.checkpoint("llm", attempt, start + hours, blocking_seconds=60)
    history.checkpoint("llm", attempt, 23, blocking_seconds=1, tier="local")
    advice = history.get("runs/llm/interval")
    remote, local = advice["tiers"]
    assert (advice["job_mtbf_hours"], advice["in_use_seconds"]) == (approx(7.9), 7140)
    assert (advice["advised_seconds"], remote["young_seconds"]) == approx(
        (1807.6, 1847.4), abs=0.05
    )
    assert (remote["overhead"], remote["over_budget"]) == (approx(1 / 120), False)
    assert remote["gpu_hours_saved_a_day"] == approx(0.06446 * 1024 * 24, rel=1e-3)
    assert (local["tier"], local["young_seconds"]) == ("local", approx(238.5, abs=0.05))


def test_no_interval_is_advised_without_a_blocking_time(history, api_as):
    history.checkpoint("llm", history.attempt("llm", 0), 1)
    advice = api_as("trainer", runs=["llm"]).get("/api/v1/runs/llm/interval/").json()
    assert advice["advised_seconds"] is None
    assert "how long it blocked" in advice["notes"][-1]
    assert api_as("viewer", runs=["other"]).get("/api/v1/runs/llm/interval/").status_code == 403


def test_plan_takes_its_defaults_from_the_fleet(history, api):
    for number in range(5):
        history.incident(10 * number + 1, recovered_at=10 * number + 5, nodes=[f"n{number}"])
    plan = api.get("/api/v1/plan/?gpus=800&fleet=pod&save=30s").json()
    assert plan["job_mtbf_hours"] == approx((10_000 - 20) / 5 / 100, rel=1e-3)
    assert (plan["inputs"]["save"], plan["inputs"]["repair"]) == (30, 4 * HOUR)
    assert plan["sources"]["node_mtbf"] == "the fleet's 5 failures"
    assert plan["sources"]["recovery"].startswith("assumed")
    for query, field in (
        ("gpus=8&node_mtbf=0", "node_mtbf"),
        ("gpus=8&save=x", "save"),
        ("", "gpus"),
    ):
        assert list(api.get(f"/api/v1/plan/?{query}").json()["error"]["fields"]) == [field]


def test_a_node_of_a_fleet_with_no_size_is_at_risk_from_the_first_attempt(history):
    history.fleet.sizes.all().delete()
    history.attempt("llm", 0, 24, "completed")
    history.incident(24, nodes=["n0"])
    assert history.get("nodes/n0/reliability")["node_mtbf_days"] == approx(1)
