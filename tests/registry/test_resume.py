import pytest

from registry.checkpoints import pins
from registry.models.checkpoint import Checkpoint
from registry.models.resume import ResumeState
from registry.resume import candidates
from tests.registry.story import describe, flip_bit


def skipped(answer):
    return [(row["step"], row["reason"]) for row in answer["skipped"]]


def test_an_unknown_run_is_empty_and_not_an_error(story):
    answer = story.resume("nobody")
    assert (answer["checkpoint"], answer["skipped"], answer["exclude_nodes"]) == (None, [], [])
    assert answer["outcome"] == "empty"


def test_each_newer_checkpoint_is_explained(story):
    attempt = story.start(0)
    good = story.save(100, 1, attempt)
    flip_bit(story.files[story.save(200, 2, attempt, verify=False)])
    pins.set_drill_state(Checkpoint.objects.get(id=story.save(300, 3, attempt)), "failed")
    story.save(400, 4, attempt, verify=False)

    answer = story.resume()

    assert answer["checkpoint"]["id"] == good
    assert skipped(answer) == [(400, "pending"), (300, "drill_failed"), (200, "corrupt")]
    assert "model.safetensors" in answer["skipped"][2]["detail"]


def test_pending_is_undecided_and_corrupt_is_unsafe(story):
    flip_bit(story.files[story.save(100, 1, verify=False)])
    assert story.resume()["outcome"] == "undecided"
    story.run_jobs()
    assert story.resume()["outcome"] == ResumeState.objects.get().outcome == "unsafe"


def test_an_abandoned_branch_is_not_the_resume_point(story):
    first = story.start(0)
    fork_point = story.save(100, 1, first)
    story.save(900, 2, first)
    story.start(3, resumed_from=fork_point)
    story.start(4)

    assert story.resume_id() == fork_point


def test_the_lineage_crosses_runs_but_not_a_parent_that_gave_only_weights(story):
    parent = story.save(100, 1, story.start(0))
    story.start(2, "fork", resumed_from=parent)
    story.start(2, "tune", weights_from=parent)

    assert story.resume_id("fork") == parent
    assert story.resume("tune")["outcome"] == "empty"


@pytest.mark.slow
def test_a_long_lineage_is_walked_in_few_queries(story, django_assert_max_num_queries):
    parent = good = story.save(0, 0.5, story.start(0))
    for hour in range(1, 30):
        attempt = story.start(hour, resumed_from=parent)
        parent = story.save(hour, hour + 0.5, attempt, verify=False)

    with django_assert_max_num_queries(45):
        assert story.resume_id() == good


def test_a_safe_checkpoint_is_found_beyond_those_that_can_be_listed(story, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_SKIPPED", 5)
    good = story.save(0, 0)
    for step in range(1, 10):
        story.save(step, step, verify=False)

    answer = story.resume()

    assert (answer["checkpoint"]["id"], len(answer["skipped"])) == (good, 5)
    assert answer["skipped_more"]


def test_a_run_may_accept_a_pending_checkpoint_that_has_digests(story):
    committed = story.save(100, 1, verify=False)
    story.save(200, 2, verify=False, files=None)
    story.send("patch", "runs/llm/policy/", {"accept_pending": True})

    answer = story.resume()

    assert (answer["checkpoint"]["id"], answer["check_on_load"]) == (committed, True)


def test_a_differential_checkpoint_is_only_as_good_as_its_base(story):
    older, base = story.save(50, 0), story.save(100, 1)
    differential = story.save(110, 2, base=base)
    assert story.resume_id() == differential
    assert [row["id"] for row in story.resume()["bases"]] == [base]

    flip_bit(story.files[base])
    story.reverify(base)

    assert story.resume_id() == older
    assert skipped(story.resume()) == [(110, "base_unusable"), (100, "corrupt")]


def test_an_override_holds_until_training_has_saved_again(story):
    attempt = story.start(0)
    chosen = story.save(100, 1, attempt)
    story.save(200, 2, attempt)
    story.send("put", "runs/llm/resume/override/", {"checkpoint": chosen, "reason": "Bad data"})
    assert (story.resume_id(), skipped(story.resume())) == (chosen, [(200, "overridden")])
    assert "Bad data" in story.get("runs/llm/events/")["results"][0]["text"]

    resumed = story.start(24 * 61, resumed_from=chosen)
    fresh = story.save(200, 24 * 62, resumed)

    assert story.resume_id() == fresh


def test_an_override_never_gives_a_tainted_checkpoint(story):
    attempt = story.start(0)
    clean, chosen = story.save(100, 1, attempt), story.save(200, 2, attempt)
    body = {"checkpoint": chosen, "reason": "Looks fine"}
    story.send("put", "runs/llm/resume/override/", body)

    story.incident("numerics", 3, suspect_since=1.5)

    assert story.resume_id() == clean
    assert story.api.put("/api/v1/runs/llm/resume/override/", body).status_code == 400


@pytest.fixture
def local_copy(story):
    checkpoint = story.save(100, 1, story.start(0))
    body = {"uri": "/nvme/100", "tier": "local", "hosts": {"model.safetensors": "n1"}}
    copy = story.send("post", f"checkpoints/{checkpoint}/copies/", body)["id"]
    found = describe(story.files[checkpoint])

    def report(files):
        route = f"checkpoints/{checkpoint}/copies/{copy}/report/"
        return story.send("post", route, {"host": "n1", "files": files})["status"]

    assert story.resume(query="?nodes=n1")["copy"]["tier"] == "remote"
    assert report([found]) == "verified"
    return report, found


def test_the_nearest_copy_that_is_complete_from_the_new_nodes_is_given(story, local_copy):
    assert story.resume(query="?nodes=n[1-2]")["checkpoint"]["uri"] == "/nvme/100"

    moved = story.resume(query="?nodes=n[2-4]")

    assert moved["copy"]["tier"] == "remote"
    assert moved["restore"] == {
        "bytes_per_second": 2**30,
        "delay_seconds": {"n2": 0, "n3": 0.1, "n4": 0.2},
    }


def test_a_bad_local_shard_condemns_only_its_own_copy(story, local_copy):
    report, found = local_copy

    assert report([found | {"digest": "sha256:" + "0" * 64}]) == "corrupt"
    assert report([]) == "missing"
    answer = story.resume(query="?nodes=n1")
    assert (answer["checkpoint"]["status"], answer["copy"]["tier"]) == ("verified", "remote")
