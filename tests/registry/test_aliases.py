"""Aliases give a safe checkpoint or a reason, keep their history, and tell people."""

import pytest

from kb.models.notification import Channel, Notification
from tests.registry.story import describe, flip_bit, write_weights
from trainkeep_site.core.jobs import enqueue


def alias(story, name, run="llm"):
    return story.get(f"runs/{run}/aliases/{name}/")


def step_of(story, name, run="llm"):
    return (alias(story, name, run)["checkpoint"] or {}).get("step")


def told(event):
    return [
        (each.data["alias"], each.data["step"])
        for each in Notification.objects.filter(event=event).order_by("created_at")
        if each.data["alias"] != "latest"
    ]


@pytest.fixture
def saves(story):
    """Steps 1 to 4, an hour apart. The loss is lowest at step 3."""
    attempt = story.start(0)
    losses = {1: 0.9, 2: 0.5, 3: 0.4, 4: 0.6}
    ids = {step: story.save(step, step, attempt, metrics={"loss": losses[step]}) for step in losses}
    story.send("put", "runs/llm/aliases/best/", {"metric": "loss", "mode": "min"})
    return {**ids, "attempt": attempt}


def test_a_rule_follows_metrics_that_arrive_later_and_the_earlier_wins_a_tie(story, saves):
    assert step_of(story, "best") == 3
    story.send("put", "runs/llm/aliases/top/", {"metric": "acc", "mode": "max"})
    assert alias(story, "top")["outcome"] == "empty"

    for step, acc in {1: 0.1, 2: 0.8, 4: 0.8}.items():
        story.send("patch", f"checkpoints/{saves[step]}/", {"metrics": {"acc": acc}})
    story.send("patch", f"checkpoints/{saves[3]}/", {"metrics": {"loss": None}})

    assert (step_of(story, "top"), step_of(story, "best")) == (2, 2)
    assert story.checkpoint(saves[2])["metrics"] == {"acc": 0.8, "loss": 0.5}


def test_taint_moves_a_rule_on_and_stops_an_alias_set_by_hand(story, saves):
    story.send("put", "runs/llm/aliases/release/", {"checkpoint": saves[3]})
    incident = story.incident("sdc", 4, nodes=["n1"], suspect_since=2.5)

    # Before any worker has run.
    assert (step_of(story, "best"), step_of(story, "latest")) == (2, 2)
    release = alias(story, "release")
    assert (release["checkpoint"], release["outcome"]) == (None, "unsafe")
    assert release["target"] == saves[3]
    assert release["reason"] == "Step 3 is tainted by the sdc incident “Fault”."
    story.run_jobs()
    story.save(5, 5, saves["attempt"])
    assert told("alias_unsafe") == [("best", 2), ("release", 3)]

    story.send("patch", f"incidents/{incident}/", {"cause": "software"})
    story.run_jobs()
    assert (step_of(story, "best"), step_of(story, "release")) == (3, 3)
    history = story.get("runs/llm/aliases/best/history/")["results"]
    assert [each["step"] for each in history] == [3, 2, 3]
    assert "tainted" in history[1]["text"]


def test_damage_moves_a_rule_on_and_cannot_be_given_an_alias(story, saves, api):
    flip_bit(story.files[saves[3]])
    story.reverify(saves[3])

    best = alias(story, "best")
    assert best["checkpoint"]["step"] == 2 and "Step 3 is corrupt" in best["reason"]
    refused = api.put("/api/v1/runs/llm/aliases/release/", {"checkpoint": saves[3]})
    assert refused.status_code == 400 and "corrupt" in refused.json()["error"]["message"]


def test_latest_follows_the_lineage_and_final_needs_a_completed_run(story, saves):
    assert alias(story, "final")["outcome"] == "empty"
    story.end(saves["attempt"], 5)
    second = story.start(6, resumed_from=saves[2])
    assert step_of(story, "latest") == 2
    last = story.save(3, 7, second)
    story.end(second, 8, reason="completed")
    assert [alias(story, name)["checkpoint"]["id"] for name in ("latest", "final")] == [last] * 2

    story.incident("numerics", 7.5, suspect_since=6.5)
    assert (step_of(story, "latest"), alias(story, "final")["outcome"]) == (2, "unsafe")
    story.start(9, run="fork", resumed_from=saves[1])
    assert alias(story, "latest", "fork")["outcome"] == "empty"


def test_an_unverified_checkpoint_is_not_given_but_is_spared(story, saves):
    pending = story.save(0, 0.5, saves["attempt"], verify=False, metrics={"loss": 0.1})
    story.send("put", "runs/llm/aliases/next/", {"checkpoint": pending})
    assert (step_of(story, "best"), alias(story, "next")["outcome"]) == (3, "undecided")
    story.send("delete", "runs/llm/aliases/next/")

    spared = story.get("runs/llm/retention/spare/?last_safe=1")["spare"]
    assert {each["step"] for each in spared} == {0, 3, 4}


def test_a_checkpoint_counts_once_it_has_a_copy_on_shared_storage(story, saves, root):
    path = write_weights(root / "durable" / "model.safetensors", 99)
    on_node = {"uri": "/dev/shm/5", "files": [describe(path) | {"host": "n1"}], "tier": "memory"}
    fast = story.save(5, 5, saves["attempt"], metrics={"loss": 0.1}, **on_node)
    report = {"host": "n1", "files": [describe(path)]}
    story.send("post", f"checkpoints/{fast}/copies/{fast}/report/", report)
    story.run_jobs()
    assert (step_of(story, "best"), step_of(story, "latest")) == (3, 4)
    refused = story.api.put("/api/v1/runs/llm/aliases/release/", {"checkpoint": fast})
    assert refused.status_code == 400 and "shared storage" in refused.json()["error"]["message"]

    story.send("post", f"checkpoints/{fast}/copies/", {"uri": str(path.parent), "tier": "remote"})
    story.send("put", "runs/llm/aliases/release/", {"checkpoint": fast})
    story.run_jobs()

    assert alias(story, "best")["checkpoint"]["uri"] == str(path.parent)
    assert story.get("runs/llm/aliases/best/history/")["results"][0]["step"] == 5


def test_retention_keeps_what_aliases_name(story, saves):
    for step in (5, 6, 7):
        story.save(step, step, saves["attempt"])
    story.send("patch", "runs/llm/policy/", {"keep_days": 0})
    story.send("put", "runs/llm/aliases/release/", {"checkpoint": saves[1]})

    plan = story.get("runs/llm/retention/")
    assert [each["step"] for each in plan["delete"]] == [4, 2]
    reasons = {each["step"]: each["reason"] for each in plan["keep"]}
    assert (reasons[1], reasons[3]) == ("named by the alias release", "named by the alias best")


def test_good_news_goes_only_to_a_channel_that_chose_it(story, saves, monkeypatch):
    monkeypatch.setattr("kb.notifications.jobs.enqueue", _but_deliveries())
    Channel.objects.create(name="all", kind="webhook", target="http://127.0.0.1/unused")
    events = ["alias_moved", "checkpoint_verified"]
    Channel.objects.create(name="eval", kind="webhook", target="http://127.0.0.1/", events=events)

    better = story.save(5, 5, saves["attempt"], metrics={"loss": 0.2})
    story.reverify(better)

    assert told("alias_moved") == [("best", 5)]
    verified = Notification.objects.get(event="checkpoint_verified")
    assert (verified.data["checkpoint"], verified.data["metrics"]) == (better, {"loss": 0.2})
    assert not Channel.objects.get(name="all").deliveries.exists()
    assert Channel.objects.get(name="eval").deliveries.count() == 3


def _but_deliveries():
    return lambda kind, **more: kind == "deliver" or enqueue(kind, **more)


def test_bad_aliases_are_refused_by_name(story, saves, api):
    other = story.save(1, 1, run="other")
    for name, body, field in [
        ("a@b", {"checkpoint": saves[1]}, "alias"),
        ("latest", {"checkpoint": saves[1]}, "alias"),
        ("x", {"checkpoint": other}, "checkpoint"),
        ("x", {"metric": "loss"}, "mode"),
        ("x", {"metric": "loss", "mode": "lowest"}, "mode"),
        ("x", {"metric": "a<b", "mode": "min"}, "metric"),
        ("x", {"metric": "loss", "mode": "min", "checkpoint": saves[1]}, "checkpoint"),
    ]:
        answer = api.put(f"/api/v1/runs/llm/aliases/{name}/", body)
        assert (answer.status_code, list(answer.json()["error"]["fields"])) == (400, [field])
    assert api.get("/api/v1/runs/llm/aliases/x/").status_code == 404
    listed = story.get("runs/llm/aliases/")["results"]
    assert [each["name"] for each in listed] == ["best", "final", "latest"]
