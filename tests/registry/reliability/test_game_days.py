import json
import sys
from datetime import timedelta

import pytest
from django.utils import timezone
from pytest import approx

from kb.models.incident import Incident
from kb.models.notification import Notification
from registry.game_days.reminders import remind

MINUTE = 1 / 60


class Play:
    """A run with checkpoints at hours 97 and 98 of the history, and a game day planned for it."""

    def __init__(self, history):
        self.history = history
        self.attempt = history.attempt("llm", 90)
        self.saves = {hours: history.checkpoint("llm", self.attempt, hours) for hours in (97, 98)}
        self.path = f"game-days/{history.post('game-days', run='llm')['id']}"

    def inject(self, kind, expect=200, **body):
        body = {"node": "n1", "at": self.history.at(99).isoformat(), **body}
        return self.history.post(f"{self.path}/scenarios/{kind}/inject", expect, **body)

    def notice(self, minutes=0.5, **body):
        detected = 99 + minutes * MINUTE
        return self.history.incident(99, detected_at=detected, run="llm", **body)

    def restart(self, minutes=5, saved=98, nodes=("n0", "n2")):
        resume = {"resumed_from": self.saves[saved]} if saved else {}
        self.history.attempt("llm", 99 + minutes * MINUTE, nodes=nodes, **resume)

    def score(self, kind):
        return self.history.post(f"{self.path}/scenarios/{kind}/score", 200)


@pytest.fixture
def play(history):
    return Play(history)


def test_a_well_handled_kill_passes_and_stays_out_of_the_metrics(history, play):
    play.inject("kill_node")
    play.notice(nodes=["n1"])
    play.restart()
    score = play.score("kill_node")
    assert (score["status"], score["rollback_correct"]) == ("passed", True)
    assert (score["detection_seconds"], score["recovery_seconds"]) == approx((30, 270))
    assert (score["detection_budget_seconds"], score["recovery_budget_seconds"]) == (60, 600)
    game_day = history.post(f"{play.path}/finish", 200)
    assert game_day["status"] == "passed"
    assert [each["status"] for each in game_day["scenarios"]] == ["passed", *["cancelled"] * 3]

    ettr = history.get("runs/llm/ettr")
    assert (ettr["ettr"], ettr["interruptions"]) == (1, 0)
    assert ettr["planned_seconds"] == approx(3600 + 300)
    assert history.get("fleets/pod/reliability")["failures"] == 0


def test_other_faults_still_count(history, play):
    earlier = history.incident(95, detected_at=95, recovered_at=96, run="llm")
    play.inject("kill_node")
    elsewhere = history.incident(99.1, nodes=["n7"])
    on_the_node = history.incident(99.1, nodes=["n1"])
    play.score("kill_node")
    later = history.incident(99.9, run="llm")
    marked = {str(each.id): each.game_day for each in Incident.objects.all()}
    assert marked == {earlier: False, elsewhere: False, on_the_node: True, later: False}


@pytest.mark.parametrize(
    ("notice", "restart", "problem"),
    [
        ({"minutes": 2}, {}, "Detection took 2 min; its budget is 60 s."),
        ({}, {"minutes": 20.5}, "Recovery took 20 min; its budget is 10 min."),
        ({}, {"saved": 97}, "It resumed from step 9700, though step 9800 was safe."),
        ({}, {"saved": None}, "It started again from nothing, though it had a checkpoint."),
    ],
)
def test_a_badly_handled_kill_fails(history, play, notice, restart, problem):
    play.inject("kill_node")
    play.notice(**notice)
    play.restart(**restart)
    assert play.score("kill_node")["problems"] == [problem]
    assert history.post(f"{play.path}/finish", 200)["status"] == "failed"


def test_an_unnoticed_fault_fails(play):
    play.inject("slow_node")
    assert play.score("slow_node")["problems"] == [
        "No incident was filed: the fault went unnoticed."
    ]


def test_resuming_from_after_the_corruption_fails(history, play):
    play.inject("inject_sdc")
    play.saves[99.01] = history.checkpoint("llm", play.attempt, 99.01)
    play.notice(1, cause="sdc", nodes=["n0"], suspect_since=history.at(99.02).isoformat())
    play.restart(saved=99.01, nodes=["n1"])
    assert play.score("inject_sdc")["problems"] == [
        "The incident does not name n1.",
        "The job went back onto n1.",
        "It resumed from step 9901, which was saved after the corruption.",
    ]


def test_other_weights_fail_the_day(history, play):
    play.inject("cut_link")
    play.notice(recovered_at=99.02)
    assert play.score("cut_link")["status"] == "passed"
    assert history.post(f"{play.path}/finish", 200, weights_match=False)["status"] == "failed"


def test_steps_out_of_order_are_refused(history, play):
    history.post(f"{play.path}/scenarios/kill_node/score", 409)
    history.post(f"{play.path}/finish", 409)
    play.inject("kill_node")
    assert "one fault at a time" in play.inject("cut_link", 409)["error"]["message"]
    assert history.post(f"{play.path}/cancel", 200)["status"] == "cancelled"
    play.inject("cut_link", 409)
    history.post("game-days", 409, run="llm", throwaway=True)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    note = [sys.executable, "-c", "import sys; print('hit', *sys.argv[1:])", "{node}", "{run}"]
    broken = [sys.executable, "-c", "raise SystemExit('no route')"]
    config = tmp_path / "trainkeep.toml"
    config.write_text(
        f"[game_day]\nkill_node = {json.dumps(note)}\ncut_link = {json.dumps(broken)}"
    )
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(config))


def test_a_worker_runs_the_operators_command(history, play, commands, run_jobs, api_as):
    def inject(kind, node="n1", client=history.api):
        path = f"/api/v1/{play.path}/scenarios/{kind}/inject/"
        return client.post(path, {"node": node, "by_command": True}).status_code

    assert inject("kill_node", client=api_as("oncall")) == 403
    assert (inject("slow_node"), inject("kill_node", node="n7")) == (400, 400)
    for kind in ("cut_link", "kill_node"):
        assert inject(kind) == 200
        run_jobs()
    killed, cut, *_ = history.get(play.path)["scenarios"]
    assert (killed["status"], killed["command_output"]) == ("running", "hit n1 llm")
    assert (cut["status"], cut["injected_at"]) == ("planned", None)
    assert "no route" in cut["command_output"]


def test_a_reminder_comes_each_quarter(history, play):
    reminders = Notification.objects.filter(event="game_day_due")
    play.inject("kill_node")
    history.post(f"{play.path}/finish", 200)
    remind(history.fleet)
    assert not reminders.exists()
    history.fleet.game_days.update(finished_at=timezone.now() - timedelta(days=92))
    remind(history.fleet)
    remind(history.fleet)
    assert reminders.get().title == "A game day is due for pod"


@pytest.mark.parametrize("cause", ["gpu", "sdc"])
def test_an_incident_of_a_game_day_is_announced_as_one(play, cause):
    play.inject("kill_node")

    play.notice(nodes=["n1"], cause=cause)

    assert Notification.objects.get(event="incident").title == "Game day: Fault"


def is_marked(incident):
    return Incident.objects.get(id=incident).game_day


def test_an_incident_written_up_afterwards_or_timed_to_the_minute_belongs_to_it(history, play):
    minute = history.at(99).replace(second=0)
    play.inject("kill_node", at=(minute + timedelta(seconds=40)).isoformat())
    history.post(f"{play.path}/finish", 200)

    def write_up(at):
        body = {"title": "Killed", "cause": "host", "nodes": ["n1"], "occurred_at": at.isoformat()}
        return history.api.post("/api/v1/incidents/", {**body, "detected_at": at}).json()["id"]

    assert is_marked(write_up(minute))
    assert not is_marked(write_up(minute - timedelta(minutes=10)))


def test_real_faults_during_it_stay_real(history, play):
    play.inject("kill_node")
    play.restart()
    other_node = history.incident(99.01, run="llm", nodes=["n0"])
    other_cause = history.incident(99.02, run="llm", cause="storage")
    after_the_restart = history.incident(99.3, run="llm", cause="hang")
    from_last_week = history.incident(-70, run="llm", nodes=["n1"])
    real = (other_node, other_cause, after_the_restart, from_last_week)
    assert list(map(is_marked, real)) == [False] * 4


def test_cancelling_gives_its_incidents_back(history, play):
    play.inject("kill_node")
    play.notice(nodes=["n1"])
    assert history.get("fleets/pod/reliability")["failures"] == 0
    history.post(f"{play.path}/cancel", 200)
    assert history.get("fleets/pod/reliability")["failures"] == 1


def test_a_cancelled_throwaway_run_does_not_hide_its_name(history):
    planned = history.post("game-days", run="next", fleet="pod", throwaway=True)
    history.post(f"game-days/{planned['id']}/cancel", 200)
    assert not is_marked(history.incident(99, run="next"))


def test_a_persons_word_stands(history, play, api_as):
    def mark(incident, game_day, client=history.api):
        return client.put(f"/api/v1/incidents/{incident}/game-day/", {"game_day": game_day})

    play.inject("kill_node")
    claimed, missed = play.notice(nodes=["n1"]), history.incident(99.01, nodes=["n7"])
    assert mark(claimed, False, api_as("trainer")).status_code == 403
    assert mark(claimed, False).json()["game_day"] is False
    assert mark(missed, True).json()["game_day"] is True
    history.api.patch(f"/api/v1/incidents/{claimed}/", {"title": "A real one"})
    assert "unnoticed" in play.score("kill_node")["problems"][0]
    history.post(f"{play.path}/cancel", 200)
    assert (is_marked(claimed), is_marked(missed)) == (False, True)


def test_unknown_nodes_and_runs_are_refused(history, play):
    assert list(play.inject("kill_node", 400, node="n1x")["error"]["fields"]) == ["node"]
    assert list(history.post("game-days", 400, run="lml")["error"]["fields"]) == ["run"]
    assert not history.fleet.runs.filter(name="lml").exists()


def test_an_incident_dated_just_before_its_injection_goes_to_that_scenario(history, play):
    play.inject("kill_node")
    play.score("kill_node")
    play.inject("slow_node", at=history.at(99.1).isoformat())
    slow = history.incident(99.09, detected_at=99.11, run="llm", cause="fail_slow", nodes=["n1"])
    assert play.score("slow_node")["incident"] == slow
