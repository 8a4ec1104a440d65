from datetime import timedelta

import pytest
from django.utils import timezone
from pytest import approx

from kb.fleet import nodes
from registry.models.checkpoint import Checkpoint
from registry.models.drill import DrillSchedule
from registry.models.policy import RunPolicy


@pytest.fixture
def llm(history):
    """A run that does everything right."""
    attempt = history.attempt("llm", 0, gpus=512)
    for hours in (97, 98, 99):
        history.checkpoint("llm", attempt, hours)
    return history.fleet.runs.get()


def findings(history, of="fleets/pod"):
    return {finding["code"]: finding for finding in history.get(f"{of}/audit")["findings"]}


def test_good_practice_has_no_findings(history, llm):
    audit = history.get("fleets/pod/audit")
    assert (audit["findings"], audit["runs"], len(audit["needs"])) == ([], 1, 1)


def spare_without_a_check(history, run):
    nodes.set_state(history.nodes[7], "spare", actor="test")
    nodes.set_state(history.nodes[6], "spare", actor="test")
    nodes.record_check(history.nodes[6], kind="selfcheck", passed=True)


def incident(**body):
    return lambda history, run: history.incident(50, recovered_at=50.1, run="llm", **body)


def checkpoints(**change):
    return lambda history, run: Checkpoint.objects.filter(step=9900).update(**change)


LAPSES = {
    "nccl_timeout": incident(timeout_only=True),
    "few_checkpoints": checkpoints(tainted=True),
    "unchecked_spares": spare_without_a_check,
    "slow_node_restarted": incident(cause="fail_slow", recovery_action="Restarted the job"),
    "no_data_position": checkpoints(findings=[{"code": "resume_no_data_position"}]),
    "trained_on_after_spike": lambda history, run: history.incident(
        50,
        run="llm",
        cause="numerics",
        details={"armed": False},
        suspect_since=history.at(50).isoformat(),
        suspect_until=history.at(50).isoformat(),
    ),
    "unclassified_stops": incident(cause="unknown"),
    "unthrottled_restores": lambda history, run: RunPolicy.objects.create(
        run=run, restore_stagger_seconds=0
    ),
    "drill_overdue": lambda history, run: DrillSchedule.objects.update_or_create(
        run=run, defaults={"overdue_at": timezone.now() - timedelta(days=1)}
    ),
    "game_day_overdue": lambda history, run: history.post(
        "game-days", run="llm", planned_for=history.at(0).isoformat()
    ),
    "checkpoint_interval": lambda history, run: Checkpoint.objects.update(blocking_seconds=600),
}


@pytest.mark.parametrize("code", LAPSES)
def test_each_lapse_gives_its_finding_and_no_other(history, llm, code):
    LAPSES[code](history, llm)
    found = findings(history)
    assert list(found) == [code]
    assert found[code]["evidence"][0]["path"].startswith("/")


def test_a_swapped_slow_node_and_a_planned_stop_are_no_lapse(history, llm):
    history.incident(50, recovered_at=51, run="llm", cause="fail_slow", remedy="swap")
    history.incident(60, recovered_at=61, run="llm", cause="unknown", kind="planned")
    assert findings(history) == {}


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (100, set()),
        (1_000, {"low_ettr", "slow_detection"}),
        (
            10_000,
            {"low_ettr", "slow_detection", "slow_recovery", "spares_short", "game_day_overdue"},
        ),
        (
            100_000,
            {
                "low_ettr",
                "slow_detection",
                "slow_recovery",
                "spares_short",
                "game_day_overdue",
                "no_screening",
                "no_double_runs",
            },
        ),
    ],
)
def test_each_scale_is_held_to_its_own_needs(history, llm, gpus, expected):
    llm.attempts.update(gpus=gpus)
    history.fleet.sizes.update(nodes=gpus // 8)
    history.incident(10, detected_at=11, recovered_at=30, run="llm")
    assert set(findings(history)) == expected


def test_advice_is_ranked_by_gain_and_among_like_gains_by_cost(history, llm):
    history.fleet.price_per_gpu_hour = 2
    history.fleet.save()
    llm.attempts.update(gpus=1024)
    timeout = history.incident(
        10, detected_at=12.1, recovered_at=12.1, run="llm", cause="hang", timeout_only=True
    )
    history.incident(20, detected_at=20.25, recovered_at=20.25, run="llm", cause="unknown")
    for start in (30, 40, 50):
        history.incident(start, recovered_at=start + 1, run="llm", nodes=["n0"])
    for number in range(2, 8):
        history.incident(-9000 + number, recovered_at=-8990, nodes=[f"n{number}"])
    found = findings(history)
    assert [(code, each["gpu_hours_saved"]) for code, each in found.items()] == [
        ("nccl_timeout", approx(1024 * (2.1 - 5 / 60))),
        ("repeat_offenders", 3 * 1024),
        ("slow_detection", approx(1024 * 10 / 60)),
        ("unclassified_stops", None),
    ]
    assert found["repeat_offenders"]["cost_saved"] == 6 * 1024
    assert found["nccl_timeout"]["evidence"][0]["path"] == f"/incidents/{timeout}/"
    assert list(findings(history, "runs/llm")) == [
        code for code in found if code != "repeat_offenders"
    ]


def test_incidents_that_name_no_run_are_the_fleets_findings(history, llm):
    history.incident(50, recovered_at=51, nodes=["n5"], cause="hang", timeout_only=True)
    history.incident(60, recovered_at=61, nodes=["n6"], cause="fail_slow", remedy="restart")
    found = findings(history)
    assert {code: (each["run"], each["gpu_hours_saved"]) for code, each in found.items()} == {
        "nccl_timeout": (None, None),
        "slow_node_restarted": (None, None),
    }
    assert findings(history, "runs/llm") == {}


@pytest.mark.parametrize(
    ("stop", "explained"),
    [
        ({"occurred_at": 10}, True),
        ({"occurred_at": 9, "recovered_at": 12}, True),
        ({"occurred_at": 5, "recovered_at": 6}, False),
        ({"occurred_at": 11, "recovered_at": 12}, False),
    ],
)
def test_an_attempt_that_a_manual_stop_killed_is_classified(history, stop, explained):
    history.attempt("llm", 0, 10, "failed")
    history.incident(**stop, run="llm", cause="unknown", kind="manual")
    assert ("unclassified_stops" not in findings(history)) == explained
    assert history.get("runs/llm/ettr")["interruptions"] == int(not explained)
