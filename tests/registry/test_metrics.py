"""Recording a checkpoint's metrics, and sorting and filtering by them."""

import math

import pytest

from registry.models.checkpoint import Checkpoint
from trainkeep.api.metrics import sendable

LOSSES = {1: 0.5, 2: None, 3: 0.25, 4: 0.5, 5: 10, 6: None, 7: 0.5, 8: -1e-9}


@pytest.fixture
def listed(story):
    for step, loss in LOSSES.items():
        story.save(step, step, verify=False, metrics={"val/loss": loss, "odd": step % 2})
    story.save(9, 9, run="other", verify=False, metrics={"val/loss": 0.3})

    def steps(query):
        found, link = [], f"/api/v1/checkpoints/?limit=2&{query}"
        while link:
            page = story.api.get(link).json()
            found, link = found + [row["step"] for row in page["results"]], page["next"]
            assert not link or link.startswith("http://127.0.0.1:8000/api/v1/checkpoints/?")
        return found

    return steps


def test_pages_follow_a_metric_through_ties_and_end_with_those_that_lack_it(listed):
    assert listed("run=llm&ordering=metrics.val/loss") == [8, 3, 1, 4, 7, 5, 6, 2]
    assert listed("run=llm&ordering=-metrics.val/loss") == [5, 7, 4, 1, 3, 8, 6, 2]
    assert listed("ordering=metrics.val/loss&step_min=3&step_max=9") == [8, 3, 9, 4, 7, 5, 6]
    assert listed("run=nobody&ordering=metrics.val/loss") == []


def test_the_next_page_is_at_the_public_url(listed, api, settings):
    settings.PUBLIC_URL = "https://trainkeep.example"
    link = api.get("/api/v1/checkpoints/?limit=2&ordering=metrics.odd").json()["next"]
    assert link.startswith("https://trainkeep.example/api/v1/checkpoints/?")


def test_conditions_filter(listed):
    assert listed("run=llm&metrics=val/loss<=0.5, odd=1") == [7, 3, 1]
    assert listed("run=llm&metrics=val/loss>0.25&ordering=-metrics.val/loss") == [5, 7, 4, 1]
    assert listed("run=llm&metrics=val/loss,odd<1") == [8, 4]


def test_a_bad_query_is_refused_by_name(api):
    for query, field in {
        "ordering=loss": "ordering",
        "ordering=metrics.": "ordering",
        "metrics=loss<nan": "metrics",
        "metrics=<3": "metrics",
        "ordering=metrics.loss&cursor=1_2": "cursor",
    }.items():
        answer = api.get(f"/api/v1/checkpoints/?{query}")
        assert (answer.status_code, list(answer.json()["error"]["fields"])) == (400, [field])


def test_a_bad_metric_is_refused_by_name_and_nothing_is_stored(story, api, root):
    saved = story.save(1, 1, verify=False, metrics={"loss": 2})
    new = f'"run": "llm", "step": 2, "uri": "{root}/2", '
    for bad, named in {
        '"loss": NaN': "metrics.loss",
        '"loss": 1e999': "metrics.loss",
        f'"loss": {10**400}': "metrics.loss",
        '"loss": "NaN"': "metrics.loss",
        '"loss": true': "metrics.loss",
        '"loss": [1]': "metrics.loss",
        '"a,b": 1': "'a,b'",
        '"": 1': "''",
    }.items():
        for method, path, more in (("POST", "", new), ("PATCH", f"{saved}/", "")):
            body = f'{{{more}"metrics": {{"fine": 1, {bad}}}}}'
            answer = api.generic(method, f"/api/v1/checkpoints/{path}", body, "application/json")
            assert answer.status_code == 400 and named in answer.json()["error"]["message"], bad
    assert Checkpoint.objects.get().metrics == {"loss": 2}


def test_a_trainer_adds_metrics_but_cannot_pin(story, api_as):
    path, trainer = f"/api/v1/checkpoints/{story.save(1, 1, verify=False)}/", api_as("trainer")
    assert trainer.patch(path, {"metrics": {"bleu": 31}}).json()["metrics"] == {"bleu": 31}
    assert trainer.patch(path, {"metrics": {"bleu": 0}, "pinned": True}).status_code == 403
    assert trainer.get(path).json()["metrics"] == {"bleu": 31}


def test_what_a_framework_logs_is_made_sendable():
    logged = {"acc,none": 1, "-x ": 2.5, "loss": math.nan, "name": "a", "curve": [1, 2], "": 3}
    assert sendable(logged) == {"acc_none": 1, "_x": 2.5, "loss": None}
