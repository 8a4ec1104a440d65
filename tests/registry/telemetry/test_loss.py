"""The loss curve, and what the registry does about a divergence."""

import uuid

import pytest

from kb.models.notification import Notification
from registry.models.loss import LossCurve
from registry.telemetry.loss_curves import MAX_POINTS
from tests.kb.helpers import ok

RUN = "/api/v1/runs/llm/"


class Diverged:
    """Saves at steps 100 to 500, an hour apart, and a loss that has been high since step 250."""

    def __init__(self, story, trainer, **more):
        self.story, self.trainer = story, trainer
        self.attempt = story.start(0)
        self.saves = [story.save(100 * hour, hour, self.attempt) for hour in range(1, 6)]
        self.body = {
            **{"id": str(uuid.uuid4()), "attempt": self.attempt, "kind": "divergence"},
            **{"title": "The loss has diverged", "onset_step": 250, "step": 275},
            **{"occurred_at": story.at(2.5), "suspect_since": story.at(2.5), **more},
        }
        self.incident = ok(trainer.post(f"{RUN}loss-changes/", self.body), 201)["incident"]
        self.url = f"{RUN}loss-changes/{self.body['id']}/"

    def heal(self, outcome="came_back"):
        return self.trainer.post(f"{self.url}end/", {"outcome": outcome, "step": 510})

    def protected(self):
        kept = self.story.get("runs/llm/retention/spare/?last_safe=1")["spare"]
        return [each["step"] for each in kept if "before the loss rose" in each["reason"]]


@pytest.fixture
def diverged(story, api_as):
    return Diverged(story, api_as("trainer", runs=["llm"]))


def test_it_pages_and_taints_but_no_supervisor_stops_the_job_until_it_is_confirmed(diverged, api):
    def concern():
        return ok(api.get(f"{RUN}standing/?attempt={diverged.attempt}"))["taint"]

    ok(diverged.trainer.post(f"{RUN}loss-changes/", diverged.body), 200)

    assert diverged.story.resume_id() == diverged.saves[1]
    assert Notification.objects.filter(event="incident").count() == 1
    assert concern() is None
    ok(api.post(f"/api/v1/incidents/{diverged.incident}/taint/confirm/"))
    assert concern()["incident"] == diverged.incident


@pytest.mark.parametrize(("outcome", "protected"), [("came_back", []), ("settled", [200])])
def test_the_trainer_lifts_its_own_taint(diverged, api, outcome, protected):
    for _ in range(2):
        assert ok(diverged.heal(outcome))["outcome"] == outcome

    assert diverged.story.resume_id() == diverged.saves[-1]
    assert diverged.protected() == protected
    ok(api.post(f"{diverged.url}accept/", {}))
    assert diverged.protected() == []


@pytest.mark.parametrize("edit", [{"cause": "sdc"}, {"nodes": ["n1"]}, None])
def test_taint_that_a_person_has_taken_over_stays(diverged, api, edit):
    incident = f"/api/v1/incidents/{diverged.incident}/"
    ok(api.patch(incident, edit) if edit else api.post(f"{incident}taint/confirm/"))

    ok(diverged.heal())

    assert diverged.story.resume_id() == diverged.saves[1]


def test_a_trainer_neither_accepts_nor_lifts_what_stopped_its_job(story, api_as):
    diverged = Diverged(story, api_as("trainer"), has_stopped=True)

    assert diverged.heal().status_code == 409
    assert diverged.trainer.post(f"{diverged.url}accept/", {}).status_code == 403
    assert story.resume_id() == diverged.saves[1]


def test_a_repeat_taints_nothing_and_keeps_the_way_back_until_it_is_dismissed(story, api):
    diverged = Diverged(story, api, is_repeat=True)
    assert (story.resume_id(), diverged.protected()) == (diverged.saves[-1], [200])

    ok(api.post(f"/api/v1/incidents/{diverged.incident}/dismiss/", {}))

    assert diverged.protected() == []
    assert ok(api.get(f"{RUN}loss-changes/"))["results"][0]["outcome"] == "accepted"


def test_a_rise_that_began_before_the_attempt_taints_what_that_inherited(story, api):
    first = story.start(0)
    saves = [story.save(100 * hour, hour, first) for hour in (1, 2, 3)]
    story.end(first, 3.5, reason="time_limit")
    body = {"attempt": story.start(4, resumed_from=saves[-1]), "kind": "divergence", "title": "Up"}
    body |= {"onset_step": 150, "step": 320, "suspect_since": story.at(4.1)}

    ok(api.post(f"{RUN}loss-changes/", body), 201)

    assert story.resume_id() == saves[0]


def test_a_long_curve_keeps_its_means_and_its_spikes_in_few_points(story, api):
    attempt = story.start(0)
    for first in (2048, 0):
        rows = [[n, 90 if n == 1001 else 2, n % 2 or None] for n in range(first, first + 2048)]
        body = {"id": str(uuid.uuid4()), "attempt": attempt, "losses": rows}
        for status in (201, 200):
            ok(api.post(f"{RUN}telemetry/", body), status)

    curve = ok(api.get(f"{RUN}loss/"))

    assert (curve["stride"], len(curve["points"])) == (16, 256) and MAX_POINTS < 512
    assert curve["points"][1001 // 16] == pytest.approx(
        {"step": 1007, "loss": 7.5, "highest_loss": 90, "grad_norm": 1, "highest_grad_norm": 1}
    )


@pytest.mark.parametrize("losses", [{}, [[1, 2]], [[-1, 2, 3]], [[1, "nan", 3]], [[1, 10**400, 3]]])
def test_bad_losses_are_refused(story, api, losses):
    answer = api.post(f"{RUN}telemetry/", {"attempt": story.start(0), "losses": losses})

    assert answer.status_code == 400 and "losses" in answer.content.decode()
    assert not LossCurve.objects.exists()
