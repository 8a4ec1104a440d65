"""The rules by which Slurm's word meets a job's own, in each order of arrival.

tests/slurm has the same on a real Slurm. These are the cases that are too many or too slow for it.
"""

import uuid
from datetime import timedelta
from itertools import permutations

import pytest
from django.db import transaction
from django.utils import timezone

from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.notification import Notification
from kb.models.run import Run
from registry.attempts.failures import close_recovered
from registry.models.attempt import Attempt
from tests.kb.helpers import ok

BEGAN = None


@pytest.fixture(autouse=True)
def began_within_the_hour(monkeypatch):
    """An older fault pages nobody, and a test may run long after it was collected."""
    began = timezone.now().replace(microsecond=0) - timedelta(minutes=50)
    monkeypatch.setitem(globals(), "BEGAN", began)


def at(second):
    return None if second is None else (BEGAN + timedelta(seconds=second)).isoformat()


class Record:
    def __init__(self, api_as):
        self.trainer, self.sync = api_as("trainer"), api_as("oncall")

    def start(self, second, nodes="n[1-2]", run="gpt", job="7", restart=0, cluster="lab", **more):
        environment = {"slurm_job_id": job, "slurm_cluster_name": cluster}
        body = {"nodes": nodes, "started_at": at(second), "id": str(uuid.uuid4()), **more}
        body["environment"] = environment | {"slurm_restart_count": restart}
        return ok(self.trainer.post(f"/api/v1/runs/{run}/attempts/", body), 201)["id"]

    def end(self, attempt, second, reason, run="gpt"):
        body = {"ended_at": at(second), "reason": reason}
        ok(self.trainer.patch(f"/api/v1/runs/{run}/attempts/{attempt}/", body))

    def crash(self, attempt, second, log="Connection closed by peer"):
        body = {"title": "Crash", "source": "crash", "attempt": attempt, "run": "gpt", "log": log}
        self.trainer.post("/api/v1/incidents/", {**body, "occurred_at": at(second)})

    def send(self, kind, *rows):
        return ok(self.sync.post(f"/api/v1/clusters/lab/{kind}/", {"rows": list(rows)}))

    def outage(self, node, start, end=None, reason="Not responding", **more):
        row = {"node": node, "started_at": at(start), "ended_at": at(end), "reason": reason}
        return self.send("outages", row | more)

    def ends(self):
        attempts = Attempt.objects.order_by("started_at")
        return [(a.reason, a.ended_at and (a.ended_at - BEGAN).total_seconds()) for a in attempts]

    def faults(self):
        standing = Incident.objects.filter(status__in=Incident.STANDING).order_by("occurred_at")
        return [(i.cause, sorted(i.nodes.values_list("name", flat=True))) for i in standing]


@pytest.fixture
def record(api_as):
    return Record(api_as)


def job(state, start=0, end=100, **more):
    times = {"queued_at": at(start - 30), "started_at": at(start), "ended_at": at(end)}
    return (
        {"id": "7", "raw_id": "7", "name": "gpt", "state": state, "nodes": "n[1-2]"} | times | more
    )


def in_every_order(*steps):
    for order in permutations(steps):
        with transaction.atomic():
            for step in order:
                step()
            yield
            transaction.set_rollback(True)


@pytest.mark.parametrize(
    ("own", "state", "ending"),
    [
        (None, "TIMEOUT", ("time_limit", 100)),
        (None, "COMPLETED", ("completed", 100)),
        (None, "A_NEW_STATE", ("", None)),
        ((103, "lost"), "PREEMPTED", ("preempted", 103)),
        ((103, "lost"), "COMPLETED", ("lost", 103)),
        ((103, "cancelled"), "FAILED", ("failed", 103)),
        ((103, "completed"), "TIMEOUT", ("time_limit", 103)),
        ((101, "failed"), "PREEMPTED", ("preempted", 101)),
        ((40, "completed"), "TIMEOUT", ("completed", 40)),
        ((40, "completed"), "FAILED", ("completed", 40)),
        ((40, "failed"), "CANCELLED", ("failed", 40)),
        ((95, "time_limit"), "REQUEUED", ("time_limit", 95)),
    ],
)
def test_the_end_is_the_same_whichever_witness_speaks_first(record, own, state, ending):
    attempt = record.start(10)
    steps = [lambda: record.send("jobs", job(state))]
    steps += [lambda: record.end(attempt, *own)] if own else []
    for _ in in_every_order(*steps):
        assert record.ends() == [ending]
        assert len(record.faults()) == (ending[0] in ("failed", "lost"))


@pytest.mark.slow
def test_a_lost_node_is_one_incident_with_its_real_repair_time_in_any_order(record):
    attempt = record.start(10)
    failed = job("NODE_FAIL", lost_nodes={"n2": at(100)})
    for _ in in_every_order(
        lambda: (record.crash(attempt, 101), record.end(attempt, 101, "failed")),
        lambda: record.send("jobs", failed),
        lambda: record.outage("n2", 100, 2000),
        lambda: record.start(230, "n[1,3]", restart=1, training_at=at(260)),
    ):
        assert record.faults() == [("host", ["n2"])]
        incident = Incident.objects.get(status="resolved")
        times = (incident.recovered_at, incident.node_links.get().cleared_at)
        assert [each.isoformat() for each in times] == [at(260), at(2000)]


def test_a_node_stays_out_after_its_job_is_back_until_slurm_returns_it(record):
    record.start(10)
    record.send("jobs", job("NODE_FAIL", lost_nodes={"n2": at(100)}))
    record.outage("n2", 100)
    record.start(230, "n[1,3]", restart=1, training_at=at(260))
    assert Node.objects.get(name="n2").state == "in_repair"
    # A later sync no longer sees the outage's first event.
    record.outage("n2", 900, 2000, "ticket 4711")
    assert (Node.objects.get(name="n2").state, len(record.faults())) == ("in_service", 1)
    record.outage("n2", 2100)
    assert (Node.objects.get(name="n2").state, len(record.faults())) == ("in_repair", 2)


def test_a_job_that_began_after_the_repair_does_not_blame_the_node(record):
    record.outage("n2", 0, 60)
    record.crash(record.start(70), 200, "ZeroDivisionError: division by zero")
    assert [nodes for _, nodes in record.faults()] == [["n2"], []]


def test_a_dismissed_outage_is_not_filed_again(record, api):
    record.outage("n2", 0)
    ok(api.post(f"/api/v1/incidents/{Incident.objects.get().id}/dismiss/", {}))
    record.outage("n2", 0)
    assert (record.faults(), Node.objects.get().state) == ([], "in_service")


def test_many_nodes_at_once_are_one_incident_and_old_or_planned_outages_page_nobody(record, api):
    ok(
        api.post(
            "/api/v1/channels/", {"name": "ops", "kind": "webhook", "target": "http://127.0.0.1:9/"}
        ),
        201,
    )
    rows = [{"node": f"n{n}", "started_at": at(0), "reason": "switch down"} for n in range(6)]
    record.send("outages", *rows)
    record.outage("old", -86_400)
    record.outage("patched", 5, planned=True)
    assert sorted(len(nodes) for _, nodes in record.faults()) == [1, 1, 6]
    assert Notification.objects.filter(event="incident").count() == 1


def test_attempts_are_matched_by_cluster_restart_and_time(record):
    record.start(5, run="elsewhere", cluster="other")
    # This node's clock is a minute slow, and was never compared with the server's.
    record.start(130 - 60, restart=1)
    record.start(10, run="first")
    record.send("jobs", job("PREEMPTED", restart=0), job("TIMEOUT", 125, 300, restart=1))
    assert record.ends() == [("", None), ("preempted", 100), ("time_limit", 300)]
    assert ok(record.sync.get("/api/v1/clusters/lab/"))["unsettled_jobs"] == []
    assert ok(record.sync.get("/api/v1/clusters/other/"))["unsettled_jobs"] == ["7"]


def test_only_the_last_attempt_of_a_job_ends_with_it_even_if_it_is_reported_late(record):
    record.start(10)
    record.send("jobs", job("TIMEOUT", gpus=8))
    record.start(50, "n1")
    record.send("jobs", job("TIMEOUT", gpus=8))
    assert record.ends() == [("lost", 50), ("time_limit", 100)]
    first, second = Attempt.objects.order_by("started_at")
    assert (first.gpus, second.gpus, first.queued_at.isoformat(), second.queued_at) == (
        8,
        4,
        at(-30),
        None,
    )


def test_a_job_is_one_attempt_whether_its_trainer_or_the_accounting_comes_first(record, load):
    row = job("NODE_FAIL", lost_nodes={"n2": at(100)})
    table = "JobID|JobName|State|Start|End|NodeList|FailedNode\n"
    table += f"7|gpt|NODE_FAIL|{at(0)}|{at(100)}|n[1-2]|n2\n"
    for _ in in_every_order(
        lambda: record.start(10),
        lambda: (record.send("jobs", row), record.send("other-jobs", row)),
        lambda: load("sacct", table),
    ):
        assert (record.ends(), record.faults()) == ([("failed", 100)], [("host", ["n2"])])
        assert [run.name for run in Run.objects.all()] == ["gpt"]


def test_a_file_in_an_unstated_zone_corrects_nothing_and_doubles_nothing(record, load):
    record.start(10)
    load("sacct", f"JobID|State|Start|End\n7|TIMEOUT|{at(-3600)[:19]}|{at(600)[:19]}\n")
    assert record.ends() == [("", None)]


def test_a_bad_row_holds_up_no_other(record):
    record.start(10)
    bad = [None, job("TIMEOUT", end=-5), job("TIMEOUT", nodes="n[1-"), job("TIMEOUT", id="x")]
    answer = record.send("jobs", *bad, job("CANCELLED"))
    assert [each["index"] for each in answer["skipped"]] == [0, 1, 2, 3]
    assert "ended_at" in answer["skipped"][1]["reason"]
    assert record.ends() == [("cancelled", 100)]


def test_a_run_limited_token_is_not_shown_the_output_of_a_job_that_it_names(record, api_as):
    record.trainer = api_as("trainer", runs=["gpt"])
    record.start(10)
    record.send("jobs", job("FAILED", log="torch.OutOfMemoryError: CUDA out of memory."))
    assert (record.faults(), Incident.objects.get().evidence.count()) == ([("gpu_oom", [])], 0)


def test_a_save_closes_the_incident_of_a_run_that_reports_no_first_step(
    record, api, settings, tmp_path
):
    settings.STORAGE_ROOTS = [str(tmp_path)]
    record.end(record.start(10), 100, "failed")
    again = record.start(200, restart=1)
    close_recovered()
    assert Incident.objects.get().status == "open"
    save = {"run": "gpt", "step": 5, "uri": str(tmp_path / "5"), "attempt": again}
    ok(record.trainer.post("/api/v1/checkpoints/", {**save, "saved_at": at(300)}), 201)
    close_recovered()
    assert Incident.objects.get().recovered_at.isoformat() == at(300)
    # The save shows that the job trained, and not when it began to.
    path = f"/api/v1/incidents/{Incident.objects.get().id}/"
    recover = ok(api.get(path))["phases"][-1]
    assert (recover["seconds"], recover["over"]) == (None, False)
    assert ok(api.patch(path, {"recovered_at": at(203)}))["phases"][-1]["seconds"] == 3


def test_runs_side_by_side_in_one_job_each_keep_their_start_up(record):
    for run, node in (("a", "n1"), ("b", "n2")):
        record.start(20, node, run, queued_at=at(-30), allocated_at=at(0))
    for _ in range(2):
        assert [each.allocated_at.isoformat() for each in Attempt.objects.all()] == [at(0)] * 2
        record.send("jobs", job("TIMEOUT"))


def test_a_planned_down_under_a_job_is_one_incident_that_the_return_ends(record):
    record.start(10)
    for _ in in_every_order(
        lambda: record.send("jobs", job("NODE_FAIL", lost_nodes={"n2": at(100)})),
        lambda: record.outage("n2", 100, reason="maintenance", planned=True),
    ):
        record.outage("n2", 100, 500, reason="maintenance", planned=True)
        assert record.faults() == [("host", ["n2"])]
        assert Node.objects.get(name="n2").state == "in_service"


def test_no_part_of_a_reported_job_is_recorded_as_another_job(record):
    record.start(10)
    record.send("other-jobs", job("COMPLETED", id="7+0"), job("COMPLETED", id="7+1", raw_id="8"))
    assert Attempt.objects.count() == 1


@pytest.mark.parametrize(("host", "blamed"), [("n2.example.org", ["n2"]), ("gpt-node-0-0", [])])
def test_a_log_blames_only_a_node_of_the_attempt(record, host, blamed):
    xid = (
        f"Dec 31 00:00:00 {host} kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus"
    )
    record.crash(record.start(10), 50, xid)
    assert record.faults() == [("gpu", blamed)]
