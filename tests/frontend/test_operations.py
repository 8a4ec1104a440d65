"""What people do from the pages, over the synthetic history."""

import io
import zipfile

from django.core.files.uploadedfile import SimpleUploadedFile

from kb.fleet.budgets import FleetBudgets
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from kb.models.notification import Notification
from kb.models.run import Run
from kb.runbooks import runbook_for
from kb.signatures import diagnose_log
from registry.models.checkpoint import Checkpoint
from registry.models.game_day import GameDay
from registry.models.resume import ResumeState
from registry.policies import policy_of
from registry.resume import resume_point
from tests.frontend.reading import Document, submit, text_of
from trainkeep_site.accounts.tokens import find_token
from trainkeep_site.demo import history
from trainkeep_site.demo.history import definitions


def large_run():
    return Run.objects.get(name=definitions.LARGE.name)


def test_the_history_is_marked_harmless_and_removable(pages, run_jobs):
    statuses = dict(Checkpoint.objects.values_list("id", "status"))
    count = Incident.objects.count()

    fleet = history.create()
    run_jobs(delayed=True)

    assert Incident.objects.count() == count > 150
    assert dict(Checkpoint.objects.values_list("id", "status")) == statuses
    assert not Notification.objects.exists()
    assert not Incident.objects.filter(demo=False).exists()
    assert not Run.objects.filter(demo=False).exists()
    fleet.delete()
    assert not any(model.objects.exists() for model in (Run, Node, Incident, Checkpoint))


def test_home_lists_what_needs_attention(web, pages):
    labels = [item.label for item in web.get("/").context["attention"]]

    assert labels == ["No worker", "Corrupt", "Open incident", "Drill failed", "Short of spares"]


def test_home_names_a_run_with_no_safe_checkpoint_unless_it_has_finished(web, pages):
    ResumeState.objects.exclude(run__name=definitions.SMALL.name).update(outcome="unsafe")

    items = web.get("/").context["attention"]

    assert [item.text for item in items if item.label == "No safe checkpoint"] == [
        definitions.LARGE.name
    ]


def test_the_run_page_explains_each_skipped_checkpoint(web, pages):
    answer, text = resume_point(large_run()), text_of(web.get(pages["run"]))

    assert len(answer.skipped) >= 2
    for one in answer.skipped:
        assert f"Step {one.checkpoint.step} ▲Tainted" in text
    assert "Tainted by the sdc incident “One replica's weights differ" in text
    assert f"Resume point Step {answer.checkpoint.step}" in text


def test_dismissing_an_incident_gives_the_checkpoints_back(web, pages):
    submit(web, pages["incident-dismiss"], "reason", reason="A bad probe")

    assert resume_point(large_run()).skipped == []


def test_only_a_safe_checkpoint_can_be_made_the_resume_point(web, pages):
    older = large_run().checkpoints.filter(Checkpoint.SAFE).earliest("step")

    assert submit(web, pages["override"], "reason", reason="Try it").status_code == 400
    submit(web, f"/checkpoints/{older.pk}/resume-here/", "reason", reason="Bad data since")

    assert resume_point(large_run()).checkpoint == older


def test_the_first_difference_of_a_drill_is_marked(web, pages):
    steps = web.get(pages["drill"]).context["steps"]

    assert [step.first_difference for step in steps] == [False, True, False]


def test_saving_a_settings_form_untouched_changes_nothing(web, pages):
    for name, field in (("run-policy", "keep_last"), ("drill-schedule", "sample")):
        assert submit(web, pages[name], field).status_code == 200
    submit(web, pages["fleet-edit"], "currency")
    submit(web, pages["runbook-edit"], "text")

    assert not large_run().events.exists()
    assert Fleet.objects.get().ettr_objective == 0.95
    assert runbook_for("sdc").version == 0


def test_durations_are_typed_as_people_type_them(web, pages):
    submit(web, pages["run-policy"], "keep_last", grace_seconds="1h30m")
    submit(web, pages["fleet-budgets"], "phase", phase="detect", cause="network", seconds="2 min")

    assert policy_of(large_run()).grace_seconds == 5400
    assert FleetBudgets(Fleet.objects.get()).for_cause("network")["detect"] == 120


def test_a_spare_is_swapped_in_from_the_incident(web, pages):
    response = submit(web, pages["spare-swap"], "node", node=definitions.LEMONS[1])

    assert f"is in service for {definitions.LEMONS[1]}" in text_of(response)
    assert Incident.objects.get(cause="sdc").remedy == "swap"


def test_a_node_is_quarantined_and_its_evidence_downloaded(web, pages):
    submit(web, f"/nodes/{definitions.NODES[0]}/state/?state=quarantined", "state", reason="Smoke")
    pack = b"".join(web.get(f"/nodes/{definitions.NODES[0]}/evidence.zip").streaming_content)

    assert Node.objects.get(name=definitions.NODES[0]).state == "quarantined"
    assert "README.md" in zipfile.ZipFile(io.BytesIO(pack)).namelist()


def test_a_signature_is_made_from_a_log_and_tried_on_the_past(web, pages):
    values = Document(web.get(pages["signature-from-log"])).form("pattern")

    tried = web.post("/settings/signatures/try/", values)
    web.post(pages["signature-from-log"], values | {"name": "Our bus fault"})

    assert "It matches 2 incidents" in text_of(tried)
    log = definitions.BUS_LOG.format(node="syn9", at="2025-01-01 10:00:00", earlier="")
    assert diagnose_log(log).signature == "user:Our bus fault"


def test_a_game_day_is_planned_injected_and_scored(web, pages):
    planned = submit(
        web, "/game-days/new/", "run", run=definitions.LARGE.name, scenarios=["kill_node"]
    )
    day = planned.context["game_day"]

    submit(web, f"/game-days/scenarios/{day.scenarios.get().pk}/inject/", "node", node="syn001")
    web.post(f"/game-days/{day.pk}/finish/")

    assert GameDay.objects.get(pk=day.pk).status == "failed"


def test_an_import_is_previewed_before_it_is_stored(web, pages):
    def send(button, rows):
        upload = SimpleUploadedFile("faults.csv", f"title,occurred_at\n{rows}".encode())
        return text_of(web.post("/import/csv/", {"file": upload, "fleet": "old", button: "yes"}))

    assert "Line 3" in send("store", "Fan,2025-01-05 10:00\nPump,sometime\n")
    assert "1 new" in send("preview", "Fan,2025-01-05 10:00\n")
    assert not Incident.objects.filter(title="Fan").exists()
    assert "1 new" in send("store", "Fan,2025-01-05 10:00\n")
    assert Incident.objects.get(title="Fan").fleet.name == "old"


def test_a_token_is_shown_once(web, pages):
    secret = submit(web, pages["tokens"], "name", name="job", runs="a\r\nb").context["secret"]

    assert find_token(secret).runs == ["a", "b"]
    assert secret not in text_of(web.get(pages["tokens"]))


def test_the_planner_gives_the_worked_availability_and_names_a_bad_input(web, pages):
    # 7.9 h at 1,024 GPUs is 0.9875 h at 8,192: with an hour to recover, up 49.7% of the time.
    inputs = {"gpus": 8192, "node_mtbf": f"{7.9 * 128}h", "recovery": "60m"}

    assert "Availability49.7%" in text_of(web.get("/planner/", inputs))
    assert "GPUs: It must be between" in text_of(web.get("/planner/", {"gpus": 0}))
