"""What the pages of checkpoints, aliases, retention and drills say."""

from datetime import timedelta

import pytest
from django.utils import timezone

from kb.models.incident import Incident
from kb.models.run import Run
from registry.drills.finishing import finish_drill
from registry.drills.schedules import schedule_of, start_due_drills
from registry.models.checkpoint import Copy
from registry.models.drill import Drill, DrillSchedule
from tests.frontend.reading import Document, submit, text_of
from tests.registry.conftest import root, story  # noqa: F401
from tests.registry.story import flip_bit
from trainkeep.drill.verdict import Verdict
from trainkeep_site.core import jobs
from workers.runtime.presence import Presence

# ruff: noqa: F811

pytestmark = pytest.mark.slow


@pytest.fixture
def saves(story):
    """Steps 1 to 3, then a rollback to step 2 and step 3 again."""
    first = story.start(0)
    saved = [story.save(step, step, first, metrics={"loss": 1 / step}) for step in (1, 2, 3)]
    story.end(first, 4, reason="cancelled")
    second = story.start(5, resumed_from=saved[1])
    return [*saved, story.save(3, 6, second, metrics={"loss": 0.4}, metadata={"tokens": "8B"})]


def listed(web, saves, query):
    page = web.get(f"/checkpoints/?{query}").text
    return sorted(
        (n for n, key in enumerate(saves) if key in page), key=lambda n: page.find(saves[n])
    )


def test_the_list_finds_counts_sorts_and_shows_the_lineage(web, saves):
    assert listed(web, saves, "run=LL&step=2-") == [3, 2, 1]
    assert listed(web, saves, "step=1") == [0]
    assert listed(web, saves, "run=llm&ordering=loss&metrics=loss<1") == [2, 3, 1]
    assert "The range ends before it begins" in text_of(web.get("/checkpoints/?step=5-2"))
    text = text_of(web.get("/checkpoints/?run=llm&step=3"))
    assert "2 checkpoints" in text
    assert text.index("On the lineage 0.4") < text.index("Off the lineage 0.333333")


def test_aliases_metrics_and_descendants_are_set_and_shown(web, story, saves):
    submit(web, "/runs/llm/aliases/new/", "metric", metric="loss")
    submit(web, f"/checkpoints/{saves[3]}/alias/", "alias", alias="release")
    story.start(7, "sft", weights_from=saves[3])

    text = text_of(web.get("/runs/llm/aliases/"))
    assert "best Lowest loss Step 3" in text and "Left behind by a rollback" in text
    text = text_of(web.get(f"/checkpoints/{saves[3]}/"))
    for fact in ('"tokens": "8B"', "loss0.4", "llm@release names it", "sft took the weights of"):
        assert fact in text

    assert "All quiet" in text_of(web.get("/"))
    flip_bit(story.files[saves[3]])
    story.reverify(saves[3])
    home = text_of(web.get("/"))
    assert "Corrupt llm, step 3" in home and "Unsafe alias llm@release" in home
    story.save(4, 8)
    assert "Corrupt llm" not in text_of(web.get("/"))


def test_retention_says_when_it_runs_and_a_pin_calls_a_deletion_off(web, story, saves):
    Copy.objects.update(delete_after=timezone.now() + timedelta(hours=1))
    page = f"/checkpoints/{saves[0]}/"
    assert "Retention deletes it" in text_of(web.get(page))
    assert "Retention deletes it" not in text_of(submit(web, page, "pinned"))
    assert story.checkpoint(saves[0])["copies"][0]["delete_after"] is None

    story.send("post", "runs/llm/rotated/", {"uri": str(story.files[saves[1]].parent)})
    assert story.api.patch(f"/api/v1/checkpoints/{saves[1]}/", {"pinned": True}).status_code == 409
    assert "/pin/" not in web.get(f"/checkpoints/{saves[1]}/").text

    story.send("patch", "runs/llm/policy/", {"delete_enabled": True})
    story.run_jobs()
    text = text_of(web.get("/runs/llm/retention/"))
    assert "carried out every 10 min, last" in text and "next at about" in text


def test_a_run_is_archived_and_deleted_from_its_page(web, saves):
    web.post("/runs/llm/archive/")
    assert "/runs/llm/" not in web.get("/runs/").text
    assert "/runs/llm/" in web.get("/runs/?q=ll").text
    assert "4 checkpoints" in text_of(web.get("/runs/llm/delete/"))
    assert submit(web, "/runs/llm/delete/", "name", name="lm").status_code == 400
    assert "No file was removed" in text_of(submit(web, "/runs/llm/delete/", "name", name="llm"))
    assert not Run.objects.exists()


def test_a_slip_in_one_recipe_is_shown_and_leaves_the_others(web, configure, tmp_path):
    configure('[recipes.good]\ncommand = "train"\n[recipes.bad]\ncomand = "train"\n')
    worker = Presence("w1", jobs.QUEUES)
    worker.announce()
    text = text_of(web.get("/drills/recipes/"))
    assert f"{tmp_path}/trainkeep.tomlgood" in text and "unknown key 'comand'" in text

    configure('[recipes.good\ncommand = "train"\n')
    worker.announce()
    assert all("Cannot read" in text_of(web.get(url)) for url in ("/", "/drills/"))


def test_only_a_drill_ends_overdue_and_a_skipped_one_is_shown(web, story, saves):
    run, late = Run.objects.get(), timezone.now() - timedelta(days=3)
    DrillSchedule.objects.create(
        run=run, next_drill_at=late + timedelta(days=20), next_double_run_at=late, overdue_at=late
    )
    start_due_drills()
    submit(web, "/runs/llm/drill-schedule/", "every_days", every_days="7")

    text = text_of(web.get("/runs/llm/"))
    assert "Drill overdue" in text and "Skipped The double-run that fell due" in text
    submit(web, "/runs/llm/drill-schedule/", "every_days", every_days="0")
    assert (schedule_of(run).next_drill_at, schedule_of(run).next_double_run_at) == (None, None)
    both = {"every_days": 0, "double_run_every_days": 5}
    assert story.send("patch", "runs/llm/drill-schedule/", both)["next_double_run_at"]


def test_a_weak_pass_and_a_cleared_failure_say_what_they_are(web, saves):
    def drilled(checkpoint, *verdict):
        drill = Drill.objects.create(
            run=Run.objects.get(), checkpoint_id=checkpoint, kind="resume", recipe="llama"
        )
        finish_drill(drill, Verdict(*verdict, "As it went."))
        return f"/drills/{drill.pk}/"

    assert "Passed in part" in text_of(web.get(drilled(saves[0], "passed", "no_witness")))
    failed = drilled(saves[1], "failed", "not_restored")
    submit(web, f"/checkpoints/{saves[1]}/clear-drill/", "reason", reason="Wrong recipe.")

    page = web.get(failed)
    assert "Cleared by admin: Wrong recipe." in text_of(page) and "badge bad" not in page.text
    assert Incident.objects.get(cause="checkpoint").status == "resolved"
    again = next(a["href"] for _, a in Document(page).tags if "/drill/?" in a.get("href", ""))
    assert Document(web.get(again)).form("recipe")["recipe"] == "llama"
