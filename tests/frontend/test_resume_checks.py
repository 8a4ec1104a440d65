"""How the check of a resume is stored, and shown on its checkpoint."""

import uuid

import pytest

from tests.frontend.reading import text_of
from tests.registry.conftest import root, story  # noqa: F401

# ruff: noqa: F811

LOST = {"part": "optimizer", "message": "<b>0.weight.exp_avg</b> is missing.", "proven": True}
RATE = {"part": "lr", "message": "The learning rate is 0.1.", "proven": False}
UNSEEN = {"part": "data", "message": "The batches were not shown to trainkeep."}


@pytest.fixture
def saved(story):
    return story.save(1, 1, story.start(0))


def report(api, attempt, checkpoint, run="llm", **fields):
    body = {"checkpoint": checkpoint, "matched": [], "differences": [], "unchecked": []}
    body |= {"steps": 0, "has_stopped": False, "seconds": 0.5, **fields}
    return api.put(f"/api/v1/runs/{run}/attempts/{attempt}/resume-check/", body)


def test_the_last_report_of_an_attempt_holds_and_is_shown(api, web, story, saved):
    attempt = story.start(2, resumed_from=saved)
    loaded, stepped = {"matched": ["weights"]}, {"matched": ["weights"], "steps": 3}
    reports = [{}, loaded, stepped | {"unchecked": [UNSEEN]}, stepped, {"differences": [RATE]}]
    reports.append({"differences": [RATE, LOST], "matched": ["weights"], "has_stopped": True})

    statuses = [report(api, attempt, saved, **each).json()["status"] for each in reports]

    assert statuses == ["unchecked", "partial", "partial", "matched", "changed", "mismatch"]
    (listed,) = api.get(f"/api/v1/checkpoints/{saved}/").json()["resume_checks"]
    assert listed == api.get(f"/api/v1/runs/llm/attempts/{attempt}/resume-check/").json()
    assert (listed["attempt"], listed["differences"]) == (attempt, [RATE, LOST])
    text = text_of(web.get(f"/checkpoints/{saved}/"))
    assert "Not exact" in text and "The job was stopped" in text
    assert LOST["message"] in text and "The same: weights" in text


def test_a_report_that_makes_no_sense_is_refused(api, story, saved):
    attempt = story.start(2, resumed_from=saved)

    assert report(api, attempt, str(uuid.uuid4())).status_code == 400
    assert report(api, attempt, saved, differences=[{"part": "lr"}]).status_code == 400
    assert report(api, uuid.uuid4(), saved).status_code == 404
    assert api.get(f"/api/v1/runs/llm/attempts/{attempt}/resume-check/").status_code == 404


def test_a_limited_token_neither_marks_nor_sees_another_run(api, api_as, story, saved):
    branch = story.start(2, "branch", resumed_from=saved)

    assert report(api_as("trainer", runs=["branch"]), branch, saved, "branch").status_code == 403
    assert report(api, branch, saved, "branch", differences=[LOST]).status_code == 200
    shown = api_as("viewer", runs=["llm"]).get(f"/api/v1/checkpoints/{saved}/").json()
    assert shown["resume_checks"] == []
