import os
from datetime import timedelta

import numpy
import pytest
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from kb.models.run import Run
from registry.checkpoints import pins
from registry.models.checkpoint import Checkpoint
from registry.retention.deletion import enforce
from tests.registry.story import describe, flip_bit, write_weights
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job
from workers.jobs import delete_files


@pytest.fixture
def saved(story):
    """Twelve checkpoints an hour apart. The plan keeps steps 11, 10, 9, 7, 2 and 0."""
    attempt = story.start(0)
    return [story.save(step, step + 1, attempt) for step in range(12)]


def steps(story, part):
    return [row["step"] for row in story.get("runs/llm/retention/")[part]]


def turn_on(story, grace_seconds=0):
    body = {"delete_enabled": True, "grace_seconds": grace_seconds}
    story.send("patch", "runs/llm/policy/", body)
    story.run_jobs()


def second_look():
    return enforce(Run.objects.get(name="llm"))


def let_days_pass(story, days):
    jobs.enqueue("plan_retention")
    story.run_jobs()
    Checkpoint.objects.update(uncounted_since=F("uncounted_since") - timedelta(days=days))


def events(story):
    return [row["text"] for row in story.get("runs/llm/events/")["results"]]


def on_disk(story, saved):
    return [step for step, checkpoint in enumerate(saved) if story.files[checkpoint].exists()][::-1]


def test_the_last_three_and_older_ones_at_growing_distances_are_kept(story, saved):
    assert steps(story, "keep") == [11, 10, 9, 7, 2, 0]
    assert story.get("runs/llm/retention/")["horizon_seconds"] == 11 * 3600


@pytest.mark.slow
def test_deleting_as_it_goes_still_leaves_old_fallbacks(story):
    attempt = story.start(0)
    for step in range(60):
        story.save(step, step + 1, attempt)
        for dropped in story.get("runs/llm/retention/")["delete"]:
            story.send("post", "runs/llm/rotated/", {"uri": dropped["uri"]})

    ages = [59 - step for step in steps(story, "keep")]
    assert len(ages) <= 9
    assert ages[-1] == 59
    assert all(older <= 4 * newer for newer, older in zip(ages[2:], ages[3:], strict=False))


@pytest.mark.parametrize("spellings", [("{}", "{}"), ("{}/", "file://{}"), ("{}-link", "{}")])
@pytest.mark.parametrize("claimed_steps", [(11, 11), (12, 13)])
def test_files_registered_three_times_count_once(story, saved, spellings, claimed_steps):
    path = story.files[saved[-1]]
    path.parent.with_name(f"{path.parent.name}-link").symlink_to(path.parent)
    for hour, spelling, step in zip((13, 14), spellings, claimed_steps, strict=True):
        story.save(step, hour, uri=spelling.format(path.parent), files=[describe(path)])

    kept = {row["step"]: row["reason"] for row in story.get("runs/llm/retention/")["keep"]}
    assert kept[10] == kept[9] == "one of the last 3 safe ones"


def test_nothing_is_deleted_unless_an_operator_turned_that_on(story, saved):
    assert second_look() == second_look() == 0
    assert len(on_disk(story, saved)) == 12


def test_nothing_is_deleted_within_the_grace_period(story, saved):
    turn_on(story, grace_seconds=3600)
    assert second_look() == 0
    assert story.checkpoint(saved[1])["copies"][0]["delete_after"]


def test_only_registered_and_unchanged_files_are_deleted(story, saved):
    notes = story.files[saved[1]].with_name("notes.txt")
    notes.write_text("mine")
    write_weights(story.files[saved[3]], seed=1234)
    turn_on(story)

    assert second_look() == 6
    story.run_jobs()

    assert on_disk(story, saved) == [11, 10, 9, 7, 3, 2, 0]
    assert notes.exists()
    assert not story.files[saved[4]].parent.exists()
    assert story.checkpoint(saved[4])["status"] == "deleted"


def test_a_file_that_was_left_for_its_new_mtime_is_not_called_deleted(story, saved):
    touched = story.files[saved[3]]
    os.utime(touched, (1e9, 1e9))
    turn_on(story)

    second_look()
    story.run_jobs()

    assert story.checkpoint(saved[3])["status"] == "verified"
    said = [text for text in events(story) if str(touched.parent) in text]
    assert said == [
        f"Did not delete {touched.parent}: model.safetensors changed after the last check."
    ]
    assert f"Deleted {story.files[saved[4]].parent}." in events(story)


def test_a_deletion_that_failed_is_not_called_deleted(story, saved):
    turn_on(story)
    second_look()
    job = Job.objects.get(kind="delete_files", key=saved[3])
    jobs.cancel(job.kind, job.key)
    job.note = "Permission denied"

    delete_files.give_up(job)
    story.run_jobs()

    assert story.checkpoint(saved[3])["status"] == "verified"
    assert f"Could not delete {story.files[saved[3]].parent}: Permission denied" in events(story)


@pytest.fixture
def started_afresh(story):
    """A run that completed weeks ago at step 4, and now has three saves of a start from nothing."""
    first = story.start(0)
    old = [story.save(step, step + 1, first) for step in range(5)]
    story.end(first, 6, reason="completed")
    second = story.start(1400)
    for step in range(3):
        story.save(step, 1401 + step, second)
    return old


def test_the_week_counts_from_when_a_checkpoint_stopped_counting(story, started_afresh):
    assert steps(story, "delete") == []
    let_days_pass(story, 6)
    assert steps(story, "delete") == []
    let_days_pass(story, 2)
    assert steps(story, "delete") == [3, 2, 1, 0]


def test_the_last_checkpoint_of_a_completed_attempt_waits_for_a_release(story, started_afresh):
    let_days_pass(story, 400)
    assert steps(story, "awaiting_release") == [4]

    story.send("patch", f"checkpoints/{started_afresh[4]}/", {"released": True})
    assert 4 not in steps(story, "delete")
    let_days_pass(story, 8)

    assert steps(story, "delete") == [4, 3, 2, 1, 0]


def test_a_trainer_cannot_release(story, started_afresh, api_as):
    route = f"/api/v1/checkpoints/{started_afresh[4]}/"
    assert api_as("trainer").patch(route, {"released": True}).status_code == 403


def test_only_proven_damage_leads_to_deletion(story, saved):
    attempt = story.checkpoint(saved[0])["attempt"]
    odd = story.save(12, 13, attempt, tensors={"fc1.weight": numpy.full((64, 64), numpy.nan)})
    for step in (13, 14, 15):
        story.save(step, step + 1, attempt)
    flip_bit(story.files[saved[11]])
    assert story.reverify(saved[11])["status"] == story.checkpoint(odd)["status"] == "corrupt"

    let_days_pass(story, 400)

    assert 11 in steps(story, "delete")
    assert steps(story, "awaiting_release") == [12]


def test_a_tainted_branch_is_kept_until_a_person_releases_it(story, saved):
    story.incident("numerics", 12.5, suspect_since=9)
    after = story.start(13, resumed_from=saved[7])
    for step in (20, 21, 22):
        story.save(step, step, after)
    tainted = sorted(story.checkpoint(key)["step"] for key in story.tainted())[::-1]
    let_days_pass(story, 400)
    assert 11 in tainted
    assert steps(story, "awaiting_release") == tainted

    story.send("post", "runs/llm/retention/release-suspects/")
    let_days_pass(story, 8)

    assert set(tainted) <= set(steps(story, "delete"))


def test_the_plan_is_the_same_with_one_save_dated_a_year_ahead(story):
    attempt = story.start(0)
    for step in range(12):
        story.save(step, 24 * 400 if step == 3 else step + 1, attempt)

    assert set(steps(story, "keep")) == {11, 10, 9, 7, 2, 0}


def test_taint_during_the_grace_period_saves_the_older_checkpoints(story, saved):
    turn_on(story)
    story.incident("numerics", 13, suspect_since=5.5)

    second_look()
    story.run_jobs()

    assert {4, 3, 2} <= set(on_disk(story, saved))
    assert story.resume_id() == saved[4]


def test_unverified_and_corrupt_checkpoints_do_not_count(story, saved):
    for checkpoint in saved[2:]:
        flip_bit(story.files[checkpoint])
        story.reverify(checkpoint)
    for step in (12, 13, 14):
        story.save(step, step + 1, verify=False)

    assert steps(story, "delete") == []


def test_what_is_pinned_held_forked_or_built_upon_is_spared(story, saved):
    story.send("patch", f"checkpoints/{saved[1]}/", {"pinned": True})
    pins.hold(Checkpoint.objects.get(id=saved[3]), key="drill", reason="in a drill")
    story.start(20, "fork", weights_from=saved[4])
    story.save(12, 13, base=saved[5])

    assert {1, 3, 4, 5} <= set(steps(story, "keep"))


def test_the_plan_does_not_name_a_run_that_forked_this_one(story, saved):
    story.start(20, "unannounced", weights_from=saved[4])
    plan = story.api.get("/api/v1/runs/llm/retention/").content.decode()
    assert "forked by another run" in plan and "unannounced" not in plan


def test_fewer_than_three_cannot_be_asked_for(story, saved):
    response = story.api.patch("/api/v1/runs/llm/policy/", {"keep_last": 2})
    assert "keep_last" in response.json()["error"]["fields"]


@pytest.mark.parametrize("way", ["as a file", "in a directory", "through a link"])
def test_files_that_another_checkpoint_needs_are_not_deleted(story, saved, way):
    path, run = story.files[saved[4]], "release"
    body = {"uri": str(path)}
    if way == "in a directory":
        files = [describe(path) | {"path": f"{path.parent.name}/{path.name}"}]
        body = {"uri": str(path.parent.parent), "files": files}
    elif way == "through a link":
        (story.root / "best").symlink_to(path.parent)
        body, run = {"uri": str(story.root / "best"), "saved_at": story.at(5.1)}, "llm"
    other = story.send("post", "checkpoints/", {"run": run, "step": 4, **body})["id"]
    story.send("patch", f"checkpoints/{other}/", {"pinned": True})
    turn_on(story)

    second_look()
    story.run_jobs()

    # Within the run they are one checkpoint, which is pinned.
    assert story.checkpoint(saved[4])["status"] == ("verified" if run == "llm" else "deleted")
    assert story.reverify(other)["status"] == "verified"
    assert not story.files[saved[3]].exists()


def test_planning_makes_the_same_queries_however_many_attempts_there_are(story):
    parent, counts = None, []
    for hour in range(8):
        attempt = story.start(hour, resumed_from=parent)
        parent = story.save(100 * hour, hour + 0.5, attempt)
        with CaptureQueriesContext(connection) as queries:
            story.get("runs/llm/retention/")
        counts.append(len(queries))

    assert counts[-1] == counts[3]
