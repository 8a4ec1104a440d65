import uuid

import pytest

from kb.models.fleet import Node
from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from tests.registry.story import describe, write_weights
from trainkeep_site.core.models.job import Job

URL = "/api/v1/checkpoints/"
FILE = {"path": "a", "size": 1, "digest": "sha256:" + "0" * 64}


@pytest.fixture
def body(root):
    path = write_weights(root / "step-1" / "model.safetensors", 0)
    return {"run": "llm", "step": 1, "uri": str(path.parent), "files": [describe(path)]}


def test_the_same_body_again_is_the_same_checkpoint(api, body):
    first, second = api.post(URL, body), api.post(URL, body)

    assert (first.status_code, second.status_code) == (201, 200)
    assert first.json() == second.json() == {"id": first.json()["id"], "status": "pending"}
    assert Checkpoint.objects.count() == Job.objects.filter(kind="verify").count() == 1


def test_an_id_cannot_be_used_for_another_body(api, body):
    body["id"] = str(uuid.uuid4())

    assert api.post(URL, body).json()["id"] == body["id"]
    assert api.post(URL, body).status_code == 200
    assert api.post(URL, body | {"step": 2}).status_code == 409
    assert Checkpoint.objects.get().step == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("run", ""),
        ("run", "a/b"),
        ("step", -1),
        ("step", "ten"),
        ("step", 2**64),
        ("uri", "/etc/passwd"),
        ("uri", "relative/path"),
        ("uri", "{root}/../elsewhere"),
        ("uri", "{root}-sibling/a"),
        ("uri", "http://example.org/a"),
        ("attempt", str(uuid.UUID(int=1))),
        ("base", str(uuid.UUID(int=1))),
        ("saved_at", "yesterday"),
        ("saved_at", "0001-01-01T00:00:00+05:00"),
        ("blocking_seconds", -1),
        ("blocking_seconds", "NaN"),
        ("files", "all"),
        ("files", [FILE, FILE]),
        ("files", [FILE | {"path": "../a"}]),
        ("files", [FILE | {"path": "/a"}]),
        ("files", [FILE | {"digest": "md5:00"}]),
        ("files", [FILE | {"size": -1}]),
        ("files", [FILE | {"host": "n1"}, FILE | {"path": "b"}]),
        ("metadata", {"note": "\0"}),
        ("stepp", 1),
    ],
)
def test_a_malformed_field_is_named_and_nothing_is_stored(api, body, root, field, value):
    body[field] = value.format(root=root) if isinstance(value, str) else value

    response = api.post(URL, body)

    assert response.status_code == 400
    assert list(response.json()["error"]["fields"]) == [field]
    assert not (Run.objects.exists() or Attempt.objects.exists() or Job.objects.exists())


def test_twenty_thousand_files_are_taken(api, body):
    body["files"] = [FILE | {"path": f"shard-{index}"} for index in range(20_000)]

    checkpoint = api.post(URL, body).json()["id"]

    assert len(api.get(f"{URL}{checkpoint}/").json()["files"]) == 20_000


def test_the_list_is_newest_first_and_paged(story):
    for step in range(5):
        story.save(step, step, verify=False)
    story.save(9, 9, run="other", verify=False)

    first = story.get("checkpoints/?run=llm&limit=3")
    second = story.api.get(first["next"]).json()

    assert [row["step"] for row in first["results"] + second["results"]] == [4, 3, 2, 1, 0]
    assert second["next"] is None


def test_a_checkpoint_without_an_attempt_joins_the_one_that_was_running(story):
    first = story.start(0)
    story.end(first, 2)
    story.start(3)

    assert story.checkpoint(story.save(10, 1))["attempt"] == first


def test_an_attempt_on_12500_nodes_is_taken(story):
    attempt = story.start(0, nodes=["gpu[00001-12500]"])

    assert (
        story.get(f"runs/llm/attempts/{attempt}/")["node_count"] == Node.objects.count() == 12_500
    )


def test_an_attempt_with_an_unknown_parent_stores_nothing(api):
    body = {"nodes": ["n1"], "resumed_from": str(uuid.uuid4())}

    response = api.post("/api/v1/runs/llm/attempts/", body)

    assert "resumed_from" in response.json()["error"]["fields"]
    assert not (Run.objects.exists() or Node.objects.exists())


def test_an_attempt_cannot_descend_from_itself(story):
    first = story.start(0)
    second = story.start(2, resumed_from=story.save(10, 1, first))
    later = story.save(20, 3, second)

    response = story.api.patch(f"/api/v1/runs/llm/attempts/{first}/", {"resumed_from": later})

    assert response.status_code == 400


def test_the_next_start_closes_an_attempt_that_never_reported_its_end(story):
    killed = story.start(0)
    story.start(5)
    assert story.get(f"runs/llm/attempts/{killed}/")["reason"] == "lost"

    story.end(killed, 4, reason="preempted")
    assert story.get(f"runs/llm/attempts/{killed}/")["reason"] == "preempted"


def test_a_token_limited_to_one_run_cannot_reach_another(story, api_as):
    theirs = story.save(1, 1, run="theirs")
    limited = api_as("trainer", runs=["ours"])

    fork = limited.post("/api/v1/runs/ours/attempts/", {"nodes": [], "resumed_from": theirs})

    assert fork.status_code == limited.get(f"{URL}{theirs}/").status_code == 403
    assert limited.get(URL).json()["results"] == []
