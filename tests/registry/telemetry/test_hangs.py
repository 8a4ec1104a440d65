from datetime import timedelta
from unittest import mock

import pytest
from django.utils import timezone

from registry.models.attempt import Attempt
from registry.telemetry.heartbeats import file_hangs
from registry.telemetry.uptime import note_listening
from tests.kb.helpers import WATCHDOG, at, change_attempt, listed, ok, start_attempt


class Clock:
    """Moves the server's time, with the web process and the watch ticking as they would."""

    def __init__(self):
        self.now = at(0)

    def pass_time(self, seconds, server_up=True):
        for _ in range(seconds // 10):
            self.now += timedelta(seconds=10)
            if server_up:
                note_listening()
            file_hangs()


@pytest.fixture
def clock(db):
    clock = Clock()
    with mock.patch.object(timezone, "now", lambda: clock.now):
        note_listening()
        yield clock


@pytest.fixture
def attempt(api, clock):
    return start_attempt(api, started_at=clock.now)


@pytest.fixture
def beat(api, clock, attempt):
    def send(phase="training", sent_at=None, seconds=1.0):
        ranks = [{"rank": 0, "node": "gpu1", "steps": [[7, seconds, 0]]}]
        body = {"attempt": attempt, "phase": phase, "step": 7, "ranks": ranks}
        ok(api.post("/api/v1/runs/llama/telemetry/", body | {"sent_at": sent_at or clock.now}), 201)

    return send


def test_a_silent_job_gets_one_hang_incident_within_its_budget(api, clock, beat):
    beat()
    clock.pass_time(270)
    assert listed(api) == []
    clock.pass_time(200)
    (hang,) = listed(api)
    assert (hang["cause"], hang["source"], hang["step"]) == ("hang", "heartbeat", 7)
    assert hang["phases"][0] == {
        "name": "detect",
        "seconds": 290,
        "budget_seconds": 300,
        "over": False,
    }


def test_a_tighter_budget_is_kept_too(api, clock, beat):
    ok(api.post("/api/v1/fleets/default/budgets/", {"phase": "detect", "seconds": 60}))
    beat()
    clock.pass_time(60)
    assert listed(api)[0]["phases"][0]["seconds"] == 50


def test_the_servers_own_outage_is_no_hang(api, clock, beat):
    beat()
    clock.pass_time(600, server_up=False)
    clock.pass_time(200)
    assert listed(api) == []
    clock.pass_time(100)
    assert len(listed(api)) == 1


@pytest.mark.parametrize(
    ("sent", "deadline"),
    [
        ({"phase": "startup"}, 1_800),
        ({"phase": "saving"}, 1_200),
        ({"phase": "evaluating"}, 3_600),
        ({"seconds": 200}, 600),
    ],
)
def test_long_phases_and_long_steps_have_longer_deadlines(api, clock, beat, sent, deadline):
    beat(**sent)
    clock.pass_time(deadline)
    assert listed(api) == []
    clock.pass_time(10)
    assert len(listed(api)) == 1


def test_an_attempt_that_sends_no_heartbeats_or_has_ended_is_not_watched(api, clock, attempt, beat):
    clock.pass_time(400)
    beat()
    change_attempt(api, attempt, reason="completed")
    clock.pass_time(400)
    assert listed(api) == []


def test_a_job_that_moves_again_resolves_its_hang_and_can_hang_anew(api, clock, beat):
    beat()
    clock.pass_time(400)
    beat()
    clock.pass_time(400)
    assert [hang["status"] for hang in listed(api)] == ["open", "resolved"]


def test_spooled_heartbeats_show_that_there_was_no_hang(api, clock, beat):
    beat()
    clock.pass_time(400)
    beat(sent_at=at(5))
    assert [hang["status"] for hang in listed(api, status="all")] == ["dismissed"]


def test_a_late_batch_does_not_turn_back_the_clock(clock, beat):
    clock.pass_time(100)
    beat()
    beat(sent_at=at(5), phase="startup")
    stored = Attempt.objects.get()
    assert (stored.last_seen_at, stored.heartbeat.phase) == (at(100), "training")


def test_a_hang_its_late_crash_and_the_restart_are_one_incident(api, clock, attempt, beat):
    beat()
    clock.pass_time(1_800)
    crash = {"title": "Exit 1", "run": "llama", "source": "crash", "log": WATCHDOG}
    ok(api.post("/api/v1/incidents/", crash), 201)
    change_attempt(api, attempt, reason="failed")
    clock.now = at(2_000)
    start_attempt(api, started_at=at(1_900), training_at=at(2_000))

    (incident,) = listed(api)
    assert (incident["source"], incident["timeout_only"]) == ("heartbeat", False)
    assert [phase["seconds"] for phase in incident["phases"]] == [290, None, 1_610, 100]
