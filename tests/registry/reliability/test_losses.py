"""Work thrown away for a fault is lost to that fault, however the job was stopped."""

import pytest
from pytest import approx

HOUR = 3600


def trained(history, reason):
    """Saves at hours 10, 50 and 81; stopped at 82."""
    attempt = history.attempt("llm", 0, 82, reason)
    return {hours: history.checkpoint("llm", attempt, hours) for hours in (10, 50, 81)}


def corruption(history, at=81.5, **body):
    since = history.at(11).isoformat()
    return history.incident(at, cause="sdc", nodes=["n1"], suspect_since=since, **body)


def restart(history, saved):
    history.attempt("llm", 83, 93, "completed", resumed_from=saved, nodes=["n0", "n2"])


def lost_hours(history):
    metrics = history.get("runs/llm/ettr")
    lost = {name: seconds / HOUR for name, seconds in metrics["lost_seconds"].items() if seconds}
    return lost, {row["name"]: row["gpu_hours"] / 16 for row in metrics["by_cause"]}


@pytest.mark.parametrize("at", [81.5, 82.5, 99], ids=["before", "between", "written up later"])
def test_a_rollback_for_corruption_on_a_node_is_lost_with_its_restart(history, at):
    saves = trained(history, "cancelled")
    corruption(history, at)
    restart(history, saves[10])

    assert lost_hours(history) == ({"lost_work": 72, "restart": 1}, {"sdc": 73})
    metrics = history.get("fleets/pod/ettr")
    assert (metrics["ettr"], metrics["interruptions"]) == (approx(20 / 93), 1)
    assert [(row["name"], row["gpu_hours"]) for row in metrics["by_node"]] == [("n1", 73 * 16)]


def test_it_is_lost_before_the_job_starts_again(history):
    trained(history, "cancelled")
    corruption(history)
    assert lost_hours(history)[0]["lost_work"] == 72


@pytest.mark.parametrize("reason", ["time_limit", "preempted", "completed", "failed"])
def test_whatever_ended_the_job(history, reason):
    saves = trained(history, reason)
    corruption(history)
    restart(history, saves[10])
    lost, by_cause = lost_hours(history)
    assert lost["lost_work"] == 72
    assert by_cause["sdc"] >= 72


def test_a_manual_stop_keeps_only_its_own_gap(history):
    saves = trained(history, "cancelled")
    history.incident(82, recovered_at=83, run="llm", kind="manual", cause="unknown")
    corruption(history)
    restart(history, saves[10])
    assert lost_hours(history) == ({"lost_work": 72}, {"sdc": 72})


def test_a_rollback_past_a_corrupt_checkpoint_is_lost_and_a_chosen_one_is_not(history):
    saves = trained(history, "cancelled")
    restart(history, saves[50])
    assert lost_hours(history) == ({}, {})
    history.fleet.runs.get().checkpoints.filter(id=saves[81]).update(status="corrupt")
    assert lost_hours(history) == ({"lost_work": 32}, {"checkpoint": 32})


def test_an_injected_or_dismissed_fault_loses_nothing(history, api):
    saves = trained(history, "cancelled")
    incident = corruption(history, game_day=True)
    restart(history, saves[10])
    assert lost_hours(history) == ({}, {})
    api.put(f"/api/v1/incidents/{incident}/game-day/", {"game_day": False})
    assert lost_hours(history)[1] == {"sdc": 73}
    history.post(f"incidents/{incident}/dismiss", 200, reason="A false alarm.")
    assert lost_hours(history) == ({}, {})


@pytest.mark.parametrize(
    ("at", "node", "by_cause"), [(81.5, "n1", {"gpu": 2}), (81.5, "n7", {}), (30, "n1", {})]
)
def test_a_node_fault_that_names_no_run_explains_the_stop_that_followed(
    history, at, node, by_cause
):
    saves = trained(history, "cancelled")
    history.incident(at, recovered_at=95, nodes=[node])
    restart(history, saves[81])
    assert lost_hours(history)[1] == by_cause
