"""A verdict that rests on plausibility is said to, and costs no long rollback unattended."""

import numpy
import pytest

from kb.models.notification import Notification
from registry.checkpoints.status import set_copy_status
from registry.models.checkpoint import Checkpoint, Manifest, Status
from tests.registry.story import flip_bit
from trainkeep_site.accounts.users import create_user

INFINITE = {"fc1.weight": numpy.full((64, 64), numpy.inf, "float32")}
MOMENTS = {"optimizer.state.0.exp_avg": numpy.ones((64, 64), "float32")}


def pages():
    return list(Notification.objects.filter(event="checkpoint_corrupt").order_by("created_at"))


def accept(story, checkpoint):
    return story.send("post", f"checkpoints/{checkpoint}/accept/", {"reason": "Meant."})["accepted"]


def test_it_pages_at_once_and_a_short_rollback_says_how_to_undo_it(story):
    good = story.save(100, 1)
    doubted = story.save(200, 2, tensors=INFINITE)

    [page] = pages()
    assert "is likely corrupt" in page.title and f"trainkeep accept {doubted}" in page.text
    assert story.checkpoint(doubted)["findings"][0]["basis"] == "plausibility"
    answer = story.resume()
    assert answer["checkpoint"]["id"] == good and answer["skipped"][0]["only_likely"]
    assert f"trainkeep accept {doubted}" in answer["warnings"][0]


@pytest.mark.parametrize("decision", ["accept", "roll back"])
def test_a_long_rollback_waits_for_a_person(story, decision):
    good = story.save(100, 1)
    story.save(200, 5, tensors=INFINITE)
    newest = story.save(300, 9, tensors=INFINITE)

    answer = story.resume()
    waiting = answer["awaiting_confirmation"]
    assert (answer["outcome"], answer["checkpoint"]) == ("undecided", None)
    assert (waiting["rollback_hours"], waiting["fallback"]["id"]) == (8, good)
    assert "cannot start" in pages()[-1].title

    if decision == "accept":
        accept(story, newest)
        assert {each["reason"] for each in story.resume()["skipped"]} == {"pending"}
        story.run_jobs()
    else:
        story.send("put", "runs/llm/resume/override/", {"checkpoint": good, "reason": "Diverged."})
    assert story.resume_id() == (newest if decision == "accept" else good)


@pytest.mark.parametrize("proof", ["digest", "incident"])
def test_a_long_rollback_that_needs_no_guess_does_not_wait(story, proof):
    good = story.save(100, 1)
    bad = story.save(200, 20, tensors=INFINITE, verify=False)
    if proof == "digest":
        flip_bit(story.files[bad])
    else:
        story.incident("numerics", 21, suspect_since=10)
    story.run_jobs()

    assert story.resume_id() == good and not story.resume()["warnings"]


def test_one_step_accepts_more_findings_than_are_listed(story):
    tensors = {f"layer{number}.weight": INFINITE["fc1.weight"] for number in range(60)}
    only = story.save(100, 20, tensors=tensors | {"b.weight": INFINITE["fc1.weight"] * numpy.nan})
    assert story.resume()["outcome"] == "unsafe"

    assert accept(story, only) == ["inf:", "nan:b.weight"]
    story.run_jobs()
    assert story.resume_id() == only

    every_inf = story.get("runs/llm/")["accepted_findings"]
    every_inf = next(each["id"] for each in every_inf if each["key"] == "inf:")
    story.send("delete", f"runs/llm/accepted-findings/{every_inf}/")
    story.run_jobs()
    assert story.resume()["outcome"] == "unsafe"


def test_nothing_proven_is_accepted_along_with_the_rest(story):
    checkpoint = story.save(100, 1, verify=False)
    flip_bit(story.files[checkpoint])
    story.run_jobs()
    path = f"/api/v1/checkpoints/{checkpoint}/accept/"
    assert story.api.post(path, {"reason": "Please."}).status_code == 409


def test_the_runs_page_offers_both_ways_out(story, client):
    good, doubted = story.save(100, 1), story.save(200, 9, tensors=INFINITE)
    client.force_login(create_user(username="ann", role="oncall", password=None, actor="t"))

    page = client.get("/runs/llm/").content.decode()
    assert f"/checkpoints/{good}/resume-here/" in page and f"/checkpoints/{doubted}/accept/" in page
    assert b"do not prove it" in client.get(f"/checkpoints/{doubted}/").content

    assert client.post(f"/checkpoints/{doubted}/accept/", {"reason": "Meant."}).status_code == 302
    story.run_jobs()
    assert story.resume_id() == doubted


@pytest.mark.parametrize("has_digests", [True, False])
def test_verifying_again_brings_back_what_release_1_0_wrongly_condemned(story, has_digests):
    story.save(100, 1)
    condemned = story.save(200, 2, verify=False, **({} if has_digests else {"files": None}))
    story.run_jobs()
    finding = {"severity": "error", "code": "unsafe_pickle", "file": "a.pt", "tensor": None}
    finding |= {"message": "Loading it would run signal.Signals.", "key": "unsafe_pickle:a.pt"}
    Checkpoint.objects.filter(id=condemned).update(bad_contents=has_digests, has_optimizer=None)
    Manifest.objects.filter(pk=condemned).update(
        profile=None, **({} if has_digests else {"files": []})
    )
    set_copy_status(
        Checkpoint.objects.get(id=condemned).copies.get(), Status.CORRUPT, "", [finding]
    )
    assert story.checkpoint(condemned)["findings"][0]["basis"] == "plausibility"
    assert story.resume_id() != condemned

    assert story.reverify(condemned)["status"] == "verified"
    assert story.resume_id() == condemned


def test_weights_alone_are_sound_but_no_resume_point_beside_full_saves(story):
    full, bare = story.save(100, 1, tensors=MOMENTS), story.save(200, 2)

    assert story.checkpoint(bare)["status"] == "verified"
    answer = story.resume()
    assert answer["checkpoint"]["id"] == full and answer["abandoned"] is None
    assert [each["reason"] for each in answer["skipped"]] == ["weights_only"]

    story.send("put", "runs/llm/resume/override/", {"checkpoint": bare, "reason": "New stage."})
    assert story.resume_id() == bare


def test_a_full_save_is_compared_with_the_last_full_one(story):
    story.save(100, 1, tensors=MOMENTS)
    story.save(200, 2)
    leapt = story.save(300, 3, tensors={name: 1e6 * value for name, value in MOMENTS.items()})
    assert story.checkpoint(leapt)["findings"][0]["code"] == "value_leap"
