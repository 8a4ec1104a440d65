"""A node whose clock is wrong, against a server whose clock is right."""

import json
import os
import time
import uuid
from contextlib import contextmanager
from datetime import datetime
from email.utils import formatdate

import pytest
import torch

import trainkeep
from tests.client.loop import make_parts, spike_at, take_steps, train
from trainkeep.api import clock
from trainkeep.api.client import Client
from trainkeep.api.offline_index import OfflineIndex
from trainkeep.api.spool import Spool
from trainkeep.cli import main

YEAR = 365 * 86_400
OFFLINE = {"resume_wait": 0, "offline_resume": True}
true_time = time.time


@contextmanager
def clock_ahead_by(seconds):
    """As for a process that starts on such a node. Files are still dated correctly, as on NFS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + seconds)
        patch.setattr(clock, "_BOOTED_AT", clock._BOOTED_AT + seconds)
        yield


def assert_times_are_true(run, began):
    records = [*run.attempts(), *run.checkpoints(), *run.incidents()]
    times = {
        (name, value): datetime.fromisoformat(value).timestamp()
        for record in records
        for name, value in record.items()
        if isinstance(value, str) and (name.endswith("_at") or name.startswith("suspect_"))
    }
    assert [key for key, moment in times.items() if not began - 5 < moment < true_time() + 1] == []
    assert run.refusals() == []


@pytest.mark.parametrize(
    ("asked_at", "answered_at", "offset"),
    [(1000.2, 1000.9, 0), (999.5, 1003, 0), (1120.25, 1120.5, -120.5), (400, 400.5, 599.5)],
)
def test_the_offset_ignores_what_a_date_cannot_resolve(asked_at, answered_at, offset):
    measured = clock.ServerOffset()
    measured.observe({}, asked_at, answered_at)
    measured.observe({"Date": "yesterday", "Trainkeep-Time": "nan"}, asked_at, answered_at)
    assert measured.seconds is None

    measured.observe({"Date": formatdate(1000, usegmt=True)}, asked_at, answered_at)
    measured.observe({"Date": formatdate(1010, usegmt=True)}, asked_at + 10.7, answered_at + 10.7)

    assert measured.seconds == offset


def test_the_servers_own_time_is_finer_than_a_date():
    measured = clock.ServerOffset()

    measured.observe({"Date": formatdate(1000), "Trainkeep-Time": "1000.25"}, 1000.5, 1000.75)

    assert measured.seconds == -0.5


@pytest.mark.parametrize("skew", [120, -3600, YEAR])
def test_every_reported_time_is_the_servers_and_a_rollback_is_exact(run, skew):
    began = true_time()
    with clock_ahead_by(skew), pytest.raises(trainkeep.GuardTripped):
        train(run.directory, 20, spoil=spike_at(16), armed=True)

    assert train(run.directory, 12).first_step == 10
    assert [each["tainted"] for each in run.checkpoints()] == [False, False, True]
    assert_times_are_true(run, began)


def test_a_clock_that_is_set_in_mid_run_moves_no_time(run, monkeypatch):
    began, parts = true_time(), make_parts()
    with parts.start(run.directory, save_every=5) as session:
        take_steps(session, parts, 5)
        monkeypatch.setattr(time, "time", lambda: true_time() - 3600)
        take_steps(session, parts, 10)

    assert [each["step"] for each in run.checkpoints()] == [5, 10]
    assert_times_are_true(run, began)


def test_what_was_stamped_offline_is_corrected_by_another_node(run, monkeypatch):
    began = true_time()
    train(run.directory, 5)
    run.disconnect()
    with clock_ahead_by(-7200), pytest.raises(trainkeep.GuardTripped):
        train(run.directory, 20, spoil=spike_at(16), armed=True, **OFFLINE)
    monkeypatch.setenv("TRAINKEEP_NODE", f"{run.name}-other")

    with clock_ahead_by(600):
        assert train(run.directory, 12, **OFFLINE).first_step == 10
        run.reconnect()
        assert train(run.directory, 12).first_step == 10

    assert {each["step"] for each in run.checkpoints() if each["tainted"]} == {15}
    assert_times_are_true(run, began)


def test_an_offline_request_that_is_sent_twice_keeps_one_body(run):
    train(run.directory, 5)
    run.disconnect()
    with clock_ahead_by(-500):
        train(run.directory, 10, **OFFLINE)
    run.reconnect()
    home = run.directory / ".trainkeep" / run.name
    waiting = {file: file.read_bytes() for file in Spool(home).waiting()}

    for skew in (90.3, -40.8):
        for file, content in waiting.items():
            file.write_bytes(content)
        with clock_ahead_by(skew):
            Spool(home).deliver(Client())

    assert (len(run.attempts()), len(run.checkpoints()), run.refusals()) == (2, 2, [])


def test_a_request_that_release_1_0_spooled_is_sent_as_it_is(run, tmp_path):
    body = {"id": str(uuid.uuid4()), "nodes": ["a"], "started_at": "2025-01-01T00:00:00Z"}
    request = {"version": 1, "method": "POST", "path": f"runs/{run.name}/attempts/", "body": body}
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool" / f"{1:020d}-0.json").write_text(json.dumps(request))

    with clock_ahead_by(300):
        Spool(tmp_path).deliver(Client())

    assert [each["started_at"] for each in run.attempts()] == [body["started_at"]]


def test_offline_a_trip_taints_nothing_that_a_faster_clock_saved_before(run):
    with clock_ahead_by(YEAR):
        train(run.directory, 5)
    run.disconnect()
    with pytest.raises(trainkeep.GuardTripped):
        train(run.directory, 30, spoil=spike_at(21), save_every=20, armed=True, **OFFLINE)

    assert train(run.directory, 5, **OFFLINE).first_step == 5


def test_the_journal_orders_saves_by_step(tmp_path):
    offline_index = OfflineIndex(tmp_path)
    for step, saved_at in ((10, 900.0), (30, 100.0), (20, 500.0)):
        offline_index.saved({"id": str(step), "step": step, "uri": f"/{step}"}, saved_at)

    assert [entry["step"] for entry in offline_index.read()["lineage"]] == [30, 20, 10]


def test_a_scan_corrects_the_storages_clock_and_registers_each_save_once(run, monkeypatch):
    began = true_time()
    (run.directory / "step-3").mkdir(parents=True)
    torch.save({"weight": torch.randn(8)}, run.directory / "step-3" / "model.pt")
    os.utime(run.directory / "step-3" / "model.pt", (began - 3600,) * 2)

    for measured in (-3600.0, -3600.4):  # No test can set a file system's clock.
        monkeypatch.setattr("trainkeep.discovery.registrar.storage_offset", lambda _, m=measured: m)
        assert main(["scan", str(run.directory), "--settle=0"]) == 0

    assert len(run.checkpoints()) == 1
    assert_times_are_true(run, began)


def test_a_scan_on_a_wrong_clock_leaves_right_file_times_alone(run):
    (run.directory / "step-3").mkdir(parents=True)
    torch.save({"weight": torch.randn(8)}, run.directory / "step-3" / "model.pt")
    os.utime(run.directory / "step-3" / "model.pt", (1735689600, 1735689600))

    with clock_ahead_by(900):
        assert main(["scan", str(run.directory), "--settle=0"]) == 0

    assert [each["saved_at"] for each in run.checkpoints()] == ["2025-01-01T00:00:00Z"]
