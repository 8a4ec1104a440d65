"""An incident with very many nodes, and what a 503 promises."""

import math
import sqlite3

import pytest
from django.db import OperationalError, connection, connections
from django.test import Client

from benchmarks.large_incident import Visit, visit_all
from kb.models.incident import Incident
from tests.kb.helpers import listed, ok, refused, start_attempt, url
from trainkeep_site.accounts.tokens import create_token


@pytest.fixture
def few_parameters(db):
    """SQLite takes 32,766. With that and the batches cut down, 500 nodes stand for 50,000."""
    if connection.vendor != "sqlite":
        yield
        return
    connection.ensure_connection()
    limit = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 450)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkeep_site.core.batches.batched.__defaults__", (70,))
        patch.setattr(connection.features, "max_query_params", 400)
        yield
    connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, limit)


def walk(api, client, nodes, cause):
    """Take an incident on these nodes through every route and page that reads or changes it."""
    attempt = start_attempt(api, nodes=[nodes])
    crash = {"title": "Dead switch", "cause": cause, "nodes": [nodes], "attempt": attempt}
    first = ok(api.post("/api/v1/incidents/", crash | {"source": "crash"}), 201)
    assert ok(api.post("/api/v1/incidents/", crash | {"source": "crash"}), 201)["id"] == first["id"]
    second = ok(api.post("/api/v1/incidents/", crash), 201)
    ok(api.post(url(second, "merge"), {"into": first["id"]}))
    ok(api.patch("/api/v1/nodes/", {"nodes": nodes, "switch": "spine1"}))
    ok(api.post(url(first, "comments"), {"text": "Replacing it"}), 201)
    for action in ("timeline", "similar", "evidence", "swaps", "postmortem"):
        assert api.get(url(first, action)).status_code == 200, action
    for path in ("excluded-nodes", "runs/llama/resume", "runs/llama/attempts", "runs/llama/ettr"):
        ok(api.get(f"/api/v1/{path}/"))
    ok(api.post("/api/v1/runs/llama/start-check/", {"nodes": [nodes]}))
    ok(api.post("/api/v1/runs/llama/resume/", {"nodes": [nodes]}))
    assert len(listed(api, node=nodes)) == 1
    page = f"/incidents/{first['id']}/"
    lists = ("/", "/incidents/", "/incidents/export.csv", "/nodes/", "/fleets/default/")
    for path in (*lists, "/nodes/g7/", "/runs/llama/", page, page + "edit/", page + "swap/"):
        answer = client.get(path)
        assert answer.status_code == 200 and answer.getvalue(), path
    for action in ("dismiss", "restore", "clear"):
        cleared = ok(api.post(url(first, action), {}))
    assert ok(api.patch(url(first), {"nodes": ["g7"]}))["nodes"] == ["g7"]
    return cleared


@pytest.mark.slow
def test_no_query_grows_with_the_nodes_of_corruption(api, client, make_user, few_parameters):
    client.force_login(make_user(role="admin"))
    assert len(walk(api, client, "g[1-500]", "sdc")["cleared_nodes"]) == 500


@pytest.mark.slow
def test_no_route_or_page_has_a_query_that_grows_with_the_nodes(make_user, few_parameters):
    _, secret = create_token(name="all", role="admin", actor="test")
    client = Client(headers={"Authorization": f"Bearer {secret}"})
    client.force_login(make_user(role="admin"))
    visit = Visit(client, least=math.inf)

    visit_all(visit, 500)

    assert visit.requests > 150
    assert sorted(one.nodes.count() for one in Incident.objects.all()) == [250, 250, 500]


def test_a_page_holds_1000_incidents_of_as_many_runs(api, log_incident):
    model = Incident.objects.get(id=log_incident(run="llama")["id"])
    runs = type(model.run).objects.bulk_create(
        type(model.run)(name=f"run{n}", fleet=model.fleet) for n in range(1_000)
    )
    Incident.objects.bulk_create(
        Incident(title="Crash", run=run, fleet=model.fleet, occurred_at=model.occurred_at)
        for run in runs
    )
    assert len({one["run"] for one in listed(api, limit=1_000)}) == 1_000


def test_the_limit_on_nodes_counts_repeats(api_as):
    answer = api_as("viewer").post("/api/v1/runs/llama/resume/", {"nodes": ["g[1-49999]"] * 200})
    assert refused(answer) == ["nodes"]


@pytest.mark.parametrize(
    ("fails", "status", "stored"),
    [("kb.incidents.storing.reindex", 503, 0), ("kb.api.incident_serializers.named_nodes", 500, 1)],
)
def test_a_503_means_that_nothing_was_stored(
    transactional_db, api, monkeypatch, fails, status, stored
):
    def go_away(*_):
        raise OperationalError("database is locked")

    monkeypatch.setattr(fails, go_away)
    answer = api.post("/api/v1/incidents/", {"title": "Crash"})
    assert (answer.status_code, Incident.objects.count()) == (status, stored)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has no answer to lose.")
def test_a_commit_whose_answer_is_lost_gives_no_503(transactional_db, api, monkeypatch):
    def commit_unanswered():
        connection.connection.commit()
        raise OperationalError("server closed the connection unexpectedly")

    with monkeypatch.context() as patch:
        patch.setattr(connections["default"], "_commit", commit_unanswered)
        answer = api.post("/api/v1/incidents/", {"title": "Crash"})
    assert (answer.status_code, Incident.objects.count()) == (500, 1)
