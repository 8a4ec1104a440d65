"""What the server tells a supervisor, and what it does with its decisions."""

import uuid

import pytest
from django.utils import timezone

from kb.models.fleet import Node
from kb.models.notification import Notification
from tests.kb.helpers import ok


@pytest.fixture
def trainer(api_as):
    return api_as("trainer")


def start(client, run, nodes):
    return ok(client.post(f"/api/v1/runs/{run}/attempts/", {"nodes": nodes}), 201)["id"]


def standing(client, run, attempt):
    return ok(client.get(f"/api/v1/runs/{run}/standing/?attempt={attempt}"))


def crash_and_exclude(client, run, node):
    attempt = start(client, run, [node])
    crash = {"title": "Xid", "cause": "gpu", "source": "crash", "run": run, "nodes": [node]}
    incident = ok(client.post("/api/v1/incidents/", crash | {"attempt": attempt}), 201)["id"]
    ok(client.patch(f"/api/v1/runs/{run}/attempts/{attempt}/", {"reason": "failed"}))
    body = {"id": str(uuid.uuid4()), "text": "Swapping.", "attempt": attempt, "exclude": [node]}
    for status in (201, 200):
        ok(client.post(f"/api/v1/runs/{run}/decisions/", body), status)
    return incident


def in_repair():
    return sorted(Node.objects.filter(state="in_repair").values_list("name", flat=True))


def test_all_supervisors_share_one_limit_and_a_dismissal_frees_a_place(trainer, api):
    incidents = [crash_and_exclude(trainer, f"run{n}", f"n{n}") for n in range(3)]
    assert in_repair() == ["n0", "n1"]
    assert Notification.objects.filter(event="needs_a_person").count() == 1

    ok(api.post(f"/api/v1/incidents/{incidents[0]}/dismiss/", {}))

    answer = standing(trainer, "run0", start(trainer, "run0", ["n0"]))
    assert (answer["barred"], answer["may_exclude"]) == (["n1"], 1)


def test_the_limit_of_a_large_fleet_is_a_twentieth(trainer, api):
    attempt = start(trainer, "big", "n[1-200]")
    assert standing(trainer, "big", attempt)["may_exclude"] == 10


def test_a_run_limited_token_takes_no_node_from_other_runs(api_as):
    crash_and_exclude(api_as("trainer", runs=["mine"]), "mine", "n1")
    assert in_repair() == []


def test_automatic_taint_stops_jobs_of_several_runs_only_once_it_is_confirmed(trainer, api):
    attempts = {run: start(trainer, run, ["shared", run]) for run in ("a", "b")}
    bystander = start(trainer, "c", ["c"])
    sdc = {"title": "Replicas differ", "cause": "sdc", "source": "guard", "nodes": ["shared"]}
    incident = ok(trainer.post("/api/v1/incidents/", sdc), 201)["id"]

    def waits():
        found = [standing(trainer, *each)["taint"] for each in attempts.items()]
        return [(taint["nodes"], taint["waits_for_person"]) for taint in found]

    assert waits() == [(["shared"], True)] * 2
    ok(api.post(f"/api/v1/incidents/{incident}/taint/confirm/"))
    assert waits() == [(["shared"], False)] * 2
    assert standing(trainer, "c", bystander)["taint"] is None


def test_a_rollback_completes_an_incident_that_names_no_run(trainer, api, log_incident):
    attempt = start(trainer, "a", ["n1", "n2"])
    incident = log_incident(cause="sdc", nodes=["n2"])["id"]
    assert not standing(trainer, "a", attempt)["taint"]["is_of_another_run"]

    ok(trainer.patch(f"/api/v1/runs/a/attempts/{attempt}/", {"reason": "cancelled"}))
    swap = {"text": "Rolling back.", "attempt": attempt, "incident": incident, "remedy": "swap"}
    ok(trainer.post("/api/v1/runs/a/decisions/", swap | {"id": str(uuid.uuid4())}), 201)
    again = start(trainer, "a", ["n1", "n3"])
    ok(trainer.patch(f"/api/v1/runs/a/attempts/{again}/", {"training_at": timezone.now()}))

    [only] = ok(api.get("/api/v1/incidents/"))["results"]
    assert (only["id"], only["status"], only["remedy"]) == (incident, "resolved", "swap")
    assert None not in (only["localized_at"], only["restarted_at"], only["recovered_at"])
    assert ok(api.get("/api/v1/nodes/n2/"))["state"] == "quarantined"
