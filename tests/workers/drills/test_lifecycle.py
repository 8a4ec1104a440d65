"""Starting, ending, scheduling and bisecting. Verdicts are handed in, or come from the lab."""

import uuid
from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from kb.models.incident import Incident
from registry.drills import routing, schedules
from registry.drills.bisecting import next_probe
from registry.drills.finishing import finish_drill
from registry.models.checkpoint import Copy, Hold
from registry.models.drill import Drill, DrillSchedule, Witness
from tests.client.drill import lab
from trainkeep.drill.verdict import Verdict
from trainkeep_site.core.models.job import Job, Worker


@pytest.fixture
def checkpoint(bench, healthy):
    return bench.register(healthy)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Eight checkpoints of a run whose hardware went bad at step 22."""
    return lab.train(tmp_path_factory.mktemp("history"), "--bad-from=22", steps=35)


def end(drill, verdict):
    with transaction.atomic():
        Job.objects.filter(kind="drill", key=str(drill)).delete()
        finish_drill(Drill.objects.get(id=drill), verdict)


def conclude(bench, checkpoint, kind, status):
    end(bench.start(checkpoint, kind), Verdict(status, "test", f"It {status}."))
    return bench.get("runs/toy-run/resume/")["checkpoint"] is not None


def after(monkeypatch, days):
    later = timezone.now() + timedelta(days=days)
    monkeypatch.setattr(timezone, "now", lambda: later)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"kind": "resume", "recipe": "rm -rf /"}, "recipe"),
        ({"kind": "resume"}, "recipe"),
        ({"kind": "resume", "command": "true"}, "command"),
        ({"kind": "fire"}, "kind"),
        ({"kind": "resume", "recipe": "toy", "inject": {"target": "weight"}}, "inject"),
        ({"kind": "double_run", "recipe": "toy", "inject": {"target": "bias"}}, "inject.target"),
        (
            {"kind": "double_run", "recipe": "toy", "inject": {"target": "weight", "worker": "x"}},
            "inject",
        ),
    ],
)
def test_a_bad_request_names_its_field_and_stores_nothing(bench, checkpoint, body, field):
    answer = bench.api.post(f"/api/v1/checkpoints/{checkpoint}/drills/", body)
    assert (answer.status_code, [*answer.json()["error"]["fields"]]) == (400, [field])
    assert not Drill.objects.exists()


def test_a_repeated_request_starts_one_drill(bench, checkpoint, api_as):
    path, body = f"/api/v1/checkpoints/{checkpoint}/drills/", {"id": uuid.uuid4(), "kind": "load"}
    bodies = [body, body, {**body, "kind": "resume", "recipe": "toy"}]
    assert [bench.api.post(path, each).status_code for each in bodies] == [202, 200, 409]
    assert api_as("viewer").post(path, body).status_code == 403
    assert api_as("trainer", runs=["other"]).get(f"/api/v1/drills/{body['id']}/").status_code == 403
    assert [each["id"] for each in bench.get("drills/?run=toy-run")["results"]] == [str(body["id"])]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda witness: witness.update(version=2),
        lambda witness: witness["steps"][0].pop("lr"),
        lambda witness: witness["steps"][0].update(loss="high"),
        lambda witness: witness["start"]["tensors"]["weights"].update(x=3),
        lambda witness: witness["fingerprint"].pop("deterministic"),
    ],
)
def test_a_malformed_witness_is_refused(bench, healthy, spoil):
    checkpoint, witness = bench.register(healthy, witness=False), healthy.witness
    spoil(witness)
    assert bench.api.put(f"/api/v1/checkpoints/{checkpoint}/witness/", witness).status_code == 400
    assert not Witness.objects.exists()


def test_a_witness_is_kept_as_sent_until_its_checkpoint_goes(bench, checkpoint, healthy):
    assert bench.get(f"checkpoints/{checkpoint}/witness/") == healthy.witness
    bench.api.post("/api/v1/runs/toy-run/rotated/", {"uri": str(healthy.path)})
    assert not Witness.objects.exists()
    assert (
        bench.api.post(f"/api/v1/checkpoints/{checkpoint}/drills/", {"kind": "load"}).status_code
        == 409
    )


def test_a_failure_stands_until_an_equal_proof_passes(bench, checkpoint):
    assert not conclude(bench, checkpoint, "resume", "failed")
    assert not conclude(bench, checkpoint, "resume", "failed")
    assert Incident.objects.get().evidence.count() == 2
    for kind, status in (("load", "passed"), ("double_run", "passed"), ("resume", "inconclusive")):
        assert not conclude(bench, checkpoint, kind, status)
    assert conclude(bench, checkpoint, "resume", "passed")


def test_an_operator_can_clear_a_failure_with_a_reason(bench, checkpoint):
    conclude(bench, checkpoint, "resume", "failed")
    path = f"/api/v1/checkpoints/{checkpoint}/drills/clear/"
    assert bench.api.post(path, {"reason": " "}).status_code == 400
    assert bench.api.post(path, {"reason": "The data set moved."}).status_code == 204
    assert bench.get("runs/toy-run/resume/")["checkpoint"]["id"] == checkpoint
    assert Incident.objects.get().timeline.filter(text__contains="The data set moved.").exists()


def test_a_cancelled_drill_never_runs_and_lets_retention_go_on(bench, checkpoint):
    drill = bench.start(checkpoint)
    assert Hold.objects.exists()
    for _ in range(2):
        assert bench.api.post(f"/api/v1/drills/{drill}/cancel/").json()["status"] == "cancelled"
    assert "drill" not in bench.run_jobs()
    assert not Hold.objects.exists()


def test_drills_go_to_the_gpu_queue_while_a_worker_with_the_recipe_serves_it(bench, checkpoint):
    Worker.objects.update(queues=["default", "drills"])
    gpu = Worker.objects.create(name="gpu7", node="gpu7", queues=["gpu"], recipes=["other"])
    drills = [bench.start(checkpoint, "load"), bench.start(checkpoint, "resume")]

    def queues():
        return [Job.objects.get(key=drill).queue for drill in drills]

    assert queues() == ["gpu", "drills"]
    gpu.delete()
    routing.reroute_stranded()
    assert queues() == ["drills", "drills"]


def test_missed_months_are_made_up_once_and_show_until_a_drill_decides(
    bench, checkpoint, monkeypatch
):
    schedules.start_due_drills()
    assert not Drill.objects.exists()
    after(monkeypatch, days=100)
    for _ in range(2):
        schedules.start_due_drills()
    drill = Drill.objects.get()
    assert (drill.kind, drill.trigger) == ("load", "schedule")
    assert DrillSchedule.objects.get().next_drill_at == timezone.now() + timedelta(days=30)
    assert [each["run"] for each in bench.get("drills/overdue/")["results"]] == ["toy-run"]
    end(drill.id, Verdict("passed", "loaded", "Loaded."))
    assert not bench.get("drills/overdue/")["results"]


def test_a_schedule_draws_from_each_tier_and_its_seed_repeats_the_draw(bench, history, monkeypatch):
    for index, saved in enumerate(history):
        bench.register(saved, tier=("local", "remote")[index % 2])
    path = "/api/v1/runs/toy-run/drill-schedule/"
    assert bench.api.patch(path, {"recipe": "absent"}).status_code == 400
    assert bench.api.patch(path, {"every_days": -1}).status_code == 400
    assert bench.api.patch(path, {"recipe": "toy", "every_days": 7, "sample": 2}).status_code == 200
    after(monkeypatch, days=8)
    schedules.start_due_drills()

    resumes = Drill.objects.filter(kind="resume")
    assert sorted(drill.copy.tier for drill in resumes) == ["local", "local", "remote", "remote"]
    run, seed = resumes[0].run, resumes[0].seed
    assert {*schedules.draw(run, seed=seed, count=2, prefer_witness=True)} == {
        d.copy for d in resumes
    }
    assert Drill.objects.filter(kind="double_run").count() == 2
    ever = {
        c
        for seed in range(30)
        for c in schedules.draw(run, seed=seed, count=1, prefer_witness=True)
    }
    assert ever == set(Copy.objects.all())


def test_a_schedule_can_be_turned_off(bench, checkpoint, monkeypatch):
    bench.api.patch("/api/v1/runs/toy-run/drill-schedule/", {"every_days": 0})
    after(monkeypatch, days=100)
    schedules.start_due_drills()
    assert not Drill.objects.exists()
    assert not bench.get("drills/overdue/")["results"]


def test_bisection_finds_the_first_checkpoint_that_does_not_replay(bench, history):
    saved_as = {bench.register(saved): saved for saved in history}
    started = bench.api.post("/api/v1/runs/toy-run/bisections/", {"recipe": "toy"}).json()
    while drill := Drill.objects.filter(status="queued").first():
        end(drill.id, lab.resume_drill(saved_as[str(drill.checkpoint_id)]))
    found = bench.get(f"bisections/{started['id']}/")
    assert found["status"] == "failed"
    assert (saved_as[found["last_good"]].step, saved_as[found["first_bad"]].step) == (16, 20)
    assert (Drill.objects.count(), Incident.objects.count()) == (4, 1)


def test_a_bisection_can_be_cancelled(bench, checkpoint):
    started = bench.api.post("/api/v1/runs/toy-run/bisections/", {"recipe": "toy"}).json()
    assert (
        bench.api.post(f"/api/v1/bisections/{started['id']}/cancel/").json()["status"]
        == "cancelled"
    )
    assert Drill.objects.get().status == "cancelled"


@pytest.mark.parametrize("lasting", [True, False])
@pytest.mark.parametrize("bad", range(9))
def test_the_search_finds_a_lasting_or_a_passing_fault_past_an_undecided_drill(bad, lasting):
    results = {}
    while (index := next_probe(9, results)) is not None:
        assert index not in results
        failed = index == bad or (lasting and index > bad)
        results[index] = "failed" if failed else "inconclusive" if index == 4 else "passed"
    assert min(index for index, status in results.items() if status == "failed") == bad
