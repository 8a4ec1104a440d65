"""Archiving and deleting runs, and the bytes that they hold."""

import shutil
from datetime import timedelta

import pytest
from django.utils import timezone

from kb.models.incident import Incident
from kb.models.notification import Notification
from kb.models.run import Run
from registry.activation import activate
from registry.drills.schedules import overdue_schedules, start_due_drills
from registry.models.checkpoint import Copy
from registry.models.drill import Drill, DrillSchedule
from registry.verification.scrub import scrub
from tests.registry.story import flip_bit
from trainkeep_site.core import jobs
from trainkeep_site.core.models.installation import Installation


@pytest.fixture
def saves(story):
    attempt = story.start(0)
    saved = [story.save(step, step, attempt, metrics={"loss": step}) for step in (1, 2)]
    story.end(attempt, 3, reason="cancelled")
    return saved


def test_an_archived_run_has_no_drills_scrubs_or_alerts_until_it_trains_again(story, saves):
    long_ago = timezone.now() - timedelta(days=9)
    Copy.objects.update(checked_at=long_ago)
    DrillSchedule.objects.create(run=Run.objects.get(), next_drill_at=long_ago, overdue_at=long_ago)
    story.send("post", f"checkpoints/{saves[0]}/drills/", {"kind": "load"})

    assert story.send("put", "runs/llm/archive/")["archived_at"]

    start_due_drills()
    assert [drill.status for drill in Drill.objects.all()] == ["cancelled"]
    assert (scrub(timedelta(hours=1)), overdue_schedules().count()) == (0, 0)
    flip_bit(story.files[saves[1]])
    assert story.reverify(saves[1])["status"] == "corrupt"
    assert not Notification.objects.exists()
    assert story.get("runs/?archived=false")["results"] == []

    story.send("post", "runs/llm/attempts/", {"nodes": ["n1"], "resumed_from": saves[0]})
    assert story.get("runs/llm/")["archived_at"] is None
    assert (scrub(timedelta(hours=1)), overdue_schedules().count()) == (1, 1)


def test_deleting_takes_an_admin_and_keeps_files_and_incidents(story, saves, api_as):
    story.send("put", "runs/llm/aliases/release/", {"checkpoint": saves[0]})
    story.incident("numerics", 2.5, nodes=["n1"], suspect_since=1.5)
    bystander = story.save(1, 2.4, story.start(0.1, "other", ["n1"]), "other")
    preview = story.get("runs/llm/deletion/")
    assert (preview["checkpoints"], preview["aliases"], preview["refusals"]) == (2, ["release"], [])
    assert api_as("oncall").delete("/api/v1/runs/llm/").status_code == 403

    assert story.api.delete("/api/v1/runs/llm/").status_code == 204

    story.run_jobs(delayed=True)
    assert [run.name for run in Run.objects.all()] == ["other"]
    assert all(path.exists() for path in story.files.values())
    assert Incident.objects.get(cause="numerics").run is None
    assert not story.checkpoint(bystander)["tainted"]


def test_it_is_refused_while_another_run_descends_from_it(story, saves):
    story.start(4, "sft", weights_from=saves[0])

    answer = story.api.delete("/api/v1/runs/llm/?files=true")

    assert answer.status_code == 409 and "sft" in answer.json()["error"]["message"]
    story.run_jobs(delayed=True)
    assert story.resume_id() == saves[1] and story.get("runs/llm/")["archived_at"] is None
    story.send("delete", "runs/sft/")
    story.send("delete", "runs/llm/")


def test_it_is_refused_where_another_run_would_lose_its_taint(story, saves, root):
    shutil.copytree(story.files[saves[1]].parent, root / "export")
    story.send("post", "checkpoints/", {"run": "export", "step": 2, "uri": str(root / "export")})
    story.run_jobs()
    story.incident("sdc", 2.5, run=None, nodes=["n1"], suspect_since=1.5)
    tainted = story.tainted()

    assert story.api.delete("/api/v1/runs/llm/").status_code == 409
    assert story.tainted() == tainted and len(tainted) == 2


def test_asked_to_it_removes_its_own_files_and_no_others(story, saves):
    note = story.files[saves[0]].with_name("notes.log")
    note.write_text("mine")
    shared = {"run": "other", "step": 2, "uri": str(story.files[saves[1]].parent)}
    story.send("post", "checkpoints/", shared)
    story.run_jobs()

    assert story.api.delete("/api/v1/runs/llm/?files=true").status_code == 202

    story.run_jobs()
    assert [run.name for run in Run.objects.all()] == ["other"]
    assert [story.files[each].exists() for each in saves] == [False, True] and note.exists()


@pytest.mark.parametrize("link", ["directory", "files", "unread directory"])
def test_it_leaves_files_that_another_run_registered_through_a_link(story, root, saves, link):
    target, release = story.files[saves[1]], root / "release"
    if link == "files":
        release.mkdir()
        (release / target.name).symlink_to(target)
    else:
        release.symlink_to(target.parent)
    story.send("post", "checkpoints/", {"run": "other", "step": 2, "uri": str(release)})
    if link == "unread directory":
        jobs.cancel("verify", str(Copy.objects.get(checkpoint__run__name="other").id))
    story.run_jobs()

    story.send("delete", "runs/llm/?files=true")
    story.run_jobs()

    assert [run.name for run in Run.objects.all()] == ["other"]
    assert [story.files[each].exists() for each in saves] == [False, True]


@pytest.mark.parametrize("is_read", [True, False])
def test_it_leaves_the_part_that_another_run_links_to(story, root, saves, is_read):
    target, release = story.files[saves[1]], root / "release"
    (release / "base").mkdir(parents=True)
    (release / "base" / target.name).symlink_to(target)
    (release / "notes.txt").write_text("Other contents than the checkpoint that it links to.")
    story.send("post", "checkpoints/", {"run": "other", "step": 2, "uri": str(release)})
    if not is_read:
        jobs.cancel("verify", str(Copy.objects.get(checkpoint__run__name="other").id))
    story.run_jobs()

    story.send("delete", "runs/llm/?files=true")
    story.run_jobs()

    assert [run.name for run in Run.objects.all()] == ["other"]
    assert [story.files[each].exists() for each in saves] == [False, True]


def test_a_copy_that_is_known_to_differ_stays_and_does_not_stop_the_deletion(story, saves):
    flip_bit(story.files[saves[0]], keep_mtime=False)
    assert story.reverify(saves[0])["status"] == "corrupt"
    preview = story.get("runs/llm/deletion/")
    assert (preview["removable_copies"], preview["other_copies"]) == (1, 1)

    story.send("delete", "runs/llm/?files=true")
    story.run_jobs()

    assert not Run.objects.exists()
    assert [story.files[each].exists() for each in saves] == [True, False]


def test_no_file_goes_if_one_has_changed_unseen(story, saves):
    flip_bit(story.files[saves[0]], keep_mtime=False)
    story.send("delete", "runs/llm/?files=true")
    story.run_jobs()

    assert all(path.exists() for path in story.files.values())
    assert "The run was not deleted" in story.get("runs/llm/events/")["results"][0]["text"]
    assert story.resume_id() == saves[1]

    story.send("delete", "runs/llm/?files=true")
    story.run_jobs()
    assert not Run.objects.exists()
    assert [story.files[each].exists() for each in saves] == [True, False]


@pytest.mark.parametrize("is_activated", [False, True])
def test_a_restored_database_does_not_go_on_with_a_deletion(story, saves, is_activated):
    story.send("delete", "runs/llm/?files=true")
    Installation.objects.update_or_create(pk=1, defaults={"restored_at": timezone.now()})
    if is_activated:
        activate(actor="ada")
    story.run_jobs()

    assert all(path.exists() for path in story.files.values())
    assert story.resume_id() == saves[1]


@pytest.mark.slow
def test_bytes_by_tier_and_what_retention_would_free(story, root):
    attempt = story.start(0)
    saves = [story.save(step, step, attempt) for step in range(1, 7)]
    size = story.files[saves[0]].stat().st_size
    shutil.copytree(story.files[saves[5]].parent, root / "fast")
    story.send("post", f"checkpoints/{saves[5]}/copies/", {"uri": f"{root}/fast", "tier": "local"})
    story.send("post", "runs/llm/rotated/", {"uri": str(story.files[saves[0]].parent)})
    again = {"run": "llm", "step": 5, "uri": str(story.files[saves[4]].parent)}
    story.send("post", "checkpoints/", again | {"saved_at": story.at(5.1)})
    story.send("patch", "runs/llm/policy/", {"keep_days": 0})
    story.run_jobs()
    jobs.enqueue("plan_retention")
    story.run_jobs()

    for usage in (story.get("runs/llm/storage/"), *story.get("storage/")["results"]):
        assert usage["bytes_by_tier"] == {"memory": 0, "local": size, "remote": 5 * size}
        assert usage["freeable_bytes"] == 2 * size
