"""A server that is down or slow, or whose workers are."""

import json
import socket
import sqlite3
import time
import uuid
from contextlib import closing, nullcontext

import pytest

import trainkeep
from tests.client.loop import make_parts, spike_at, take_steps, train
from tests.client.runs import Run
from trainkeep.api.client import Client, RequestRefused, ServerUnavailable, timestamp
from trainkeep.api.spool import Spool
from trainkeep.cli import main


def freeze_worker(server):
    """It must not be frozen while it holds the database's write lock."""
    worker = server.child("worker")
    worker.suspend()
    [database] = server.data_dir.glob("*.sqlite3")
    with closing(sqlite3.connect(database, timeout=2)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            worker.resume()
            return False
    return True


def test_a_server_stopped_in_mid_run_loses_no_event_and_workers_are_not_waited_for(
    start_server, monkeypatch
):
    with start_server() as server:
        run, parts = Run(server, "outage", monkeypatch), make_parts()
        with parts.start(run.directory, save_every=5, heartbeat_seconds=0.1) as session:
            take_steps(session, parts, 7)
            server.stop()
            take_steps(session, parts, 22, spike_at(18))
            server.start()
            server.wait_until(lambda: len(run.checkpoints()) == 4)
            run.verified()
            server.wait_until(lambda: freeze_worker(server))
            take_steps(session, parts, 27)

        checkpoints = run.checkpoints()
        assert [each["step"] for each in checkpoints] == [5, 10, 15, 20, 25]
        assert sorted(checkpoints, key=lambda each: each["registered_at"]) == checkpoints
        assert [each["step"] for each in run.incidents()] == [18]
        assert server.get(f"checkpoints/{checkpoints[1]['id']}/witness/").status_code == 200
        assert not list(run.directory.glob(".trainkeep/*/spool/*")) and run.refusals() == []

        assert checkpoints[-1]["status"] == "pending"
        assert train(run.directory, 25, resume_wait=0.2).first_step == 25
        server.child("worker").resume()


def test_a_server_that_never_answers_holds_up_no_step(run, monkeypatch):
    parts = make_parts()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        session = parts.start(run.directory, save_every=5, heartbeat_seconds=0.01)
        client = session._job.context.client
        client.url, client.timeout = f"http://127.0.0.1:{silent.getsockname()[1]}", 10_000

        take_steps(session, parts, 20)

        client.url = run.server.url
    session.close()

    assert main(["resume", run.name, f"--checkpoint-dir={run.directory}", "--wait=2m"]) == 0
    assert [each["step"] for each in run.checkpoints()] == [5, 10, 15, 20]


def test_no_answer_never_looks_like_no_checkpoint(run, monkeypatch):
    run.disconnect()
    for offline in (False, True):
        with pytest.raises(trainkeep.ResumeUndecided):
            train(run.directory, 5, resume_wait=0, offline_resume=offline)
    run.reconnect()
    train(run.directory, 5)

    monkeypatch.delenv("TRAINKEEP_URL")
    with pytest.raises(trainkeep.ResumeUndecided, match="TRAINKEEP_URL is not set"):
        train(run.directory, 10)


def test_an_offline_resume_is_opt_in_knows_of_taint_and_is_reported_later(run, caplog):
    train(run.directory, 5)
    run.disconnect()
    offline = {"resume_wait": 0, "offline_resume": True, "armed": True}
    with pytest.raises(trainkeep.ResumeUndecided):
        train(run.directory, 20, resume_wait=0)
    with pytest.raises(trainkeep.GuardTripped):
        train(run.directory, 20, spoil=spike_at(16), **offline)

    assert train(run.directory, 12, **offline).first_step == 10
    assert "from what it said" in caplog.text and "Skipping step 15: tainted" in caplog.text

    run.reconnect()
    assert train(run.directory, 12).first_step == 10
    assert [each["reason"] for each in run.attempts()] == [
        "completed",
        "failed",
        "completed",
        "completed",
    ]
    assert [each["tainted"] for each in run.checkpoints()] == [False, False, True]


def test_taint_that_a_person_reported_reaches_the_journal(run):
    parts = make_parts()
    with parts.start(run.directory, save_every=5) as session:
        take_steps(session, parts, 10)
        run.server.wait_until(lambda: len(run.checkpoints()) == 2)
        since = run.checkpoints()[1]["saved_at"]
        incident = {"title": "Drift", "cause": "numerics", "run": run.name, "suspect_since": since}
        run.server.post("incidents/", incident)
        take_steps(session, parts, 15)
    run.disconnect()

    assert train(run.directory, 5, resume_wait=0, offline_resume=True).first_step == 5


def put_attempt(spool, run, **changes):
    body = {"id": str(uuid.uuid4()), "nodes": ["a"], "started_at": timestamp(), **changes}
    spool.put("POST", f"runs/{run.name}/attempts/", body)


def test_a_request_sent_twice_counts_once(run, tmp_path):
    spool = Spool(tmp_path)
    put_attempt(spool, run)
    [file] = spool.waiting()
    content = file.read_bytes()
    spool.deliver(Client())
    file.write_bytes(content)  # As after a kill between the answer and the removal.

    spool.deliver(Client())

    assert (len(run.attempts()), spool.waiting(), spool.refused()) == (1, [], [])


def test_refused_and_damaged_requests_are_set_aside_but_a_bad_token_loses_nothing(run, tmp_path):
    spool = Spool(tmp_path)
    put_attempt(spool, run, nodes="not a node!")
    put_attempt(spool, run)
    spool.waiting()[1].write_text('{"version": 1, "meth')
    put_attempt(spool, run)

    with pytest.raises(RequestRefused, match="TRAINKEEP_TOKEN"):
        spool.deliver(Client(token="expired"))
    assert (len(spool.waiting()), spool.refused()) == (3, [])
    spool.deliver(Client())

    assert (len(run.attempts()), spool.waiting(), len(spool.refused())) == (1, [], 2)


def test_order_survives_a_clock_that_is_behind(tmp_path, monkeypatch):
    Spool(tmp_path).put("POST", "first/", {})
    monkeypatch.setattr(time, "time_ns", lambda: 1)

    Spool(tmp_path).put("POST", "second/", {})

    assert ["first" in file.read_text() for file in Spool(tmp_path).waiting()] == [True, False]


def test_events_wait_in_memory_while_the_disk_is_full(run, tmp_path):
    (tmp_path / "spool").write_text("Nothing can be written below a file.")
    spool = Spool(tmp_path)
    put_attempt(spool, run)

    spool.deliver(Client())

    assert len(run.attempts()) == 1


class Faulty(Client):
    """A server with a fault that every request to a path with this in it meets."""

    def __init__(self, marker, status=500):
        super().__init__()
        self.marker, self.status = marker, status

    def _exchange(self, method, path, body):
        if self.marker in f"/api/v1/{path}":
            return self.status, b'{"error": {"code": "server_error", "message": "It failed."}}'
        return super()._exchange(method, path, body)


@pytest.mark.parametrize(
    ("marker", "status", "is_vital", "left"),
    [
        ("doomed", 500, False, 0),
        ("doomed", 500, True, 2),
        ("doomed", 503, False, 2),
        ("/", 500, False, 2),
    ],
    ids=["alone", "vital", "an outage", "every request"],
)
def test_a_request_that_always_fails_is_set_aside_where_that_is_safe(
    run, tmp_path, monkeypatch, marker, status, is_vital, left
):
    spool, client = Spool(tmp_path), Faulty(marker, status)
    spool.put("POST", "doomed/", {}, is_vital=is_vital)
    put_attempt(spool, run)
    for _ in range(3):
        with pytest.raises(ServerUnavailable):
            spool.deliver(client)
    monkeypatch.setattr("trainkeep.api.spool._PATIENCE_SECONDS", 0)

    with pytest.raises(ServerUnavailable) if left else nullcontext():
        Spool(tmp_path).deliver(client)

    assert (len(spool.waiting()), len(spool.refused())) == (left, 0 if left else 1)


def test_an_attempt_and_an_incident_that_taints_are_vital(run):
    train(run.directory, 5)
    run.disconnect()
    with pytest.raises(trainkeep.GuardTripped):
        offline = {"resume_wait": 0, "offline_resume": True}
        train(run.directory, 20, spoil=spike_at(16), armed=True, **offline)

    waiting = [json.loads(f.read_text()) for f in run.directory.glob(".trainkeep/*/spool/*")]
    vital = {request["path"] for request in waiting if request["is_vital"]}
    assert vital == {f"runs/{run.name}/attempts/", "incidents/"}
