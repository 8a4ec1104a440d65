"""Starts that are refused, and names that do not tell two jobs apart."""

import os
import sys
import uuid
from datetime import UTC, datetime, timedelta

import pytest
import torch

import trainkeep
from tests.support.server import trainkeep as command
from tests.support.sign_in import signed_in
from trainkeep.api.run_name import find_run_name


def save_once(directory, **options):
    with trainkeep.start(directory, torch.nn.Linear(4, 4), **options) as session:
        session.end_step()
        session.save()
    return session


def wrap(*options, program="pass"):
    arguments = ("run", *map(str, options), "--", sys.executable, "-c", program)
    return command(*arguments, env=dict(os.environ), check=False)


def events(run, name=None):
    return run.server.get(f"runs/{name or run.name}/events/").json()["results"]


def quarantine(run):
    body = {"title": "Wrong sums", "cause": "sdc", "nodes": [f"{run.name}-host"]}
    run.server.post("incidents/", body).raise_for_status()


def test_the_library_and_the_wrapper_refuse_a_quarantined_node_until_it_is_allowed(run):
    quarantine(run)

    with pytest.raises(trainkeep.StartRefused, match=f"{run.name}-host, which is in quarantine"):
        save_once(run.directory)
    wrapped = wrap()
    assert (wrapped.returncode, "in quarantine" in wrapped.stderr) == (1, True)
    assert [each["kind"] for each in events(run)] == ["start_refused"]
    assert run.attempts() == []

    run.server.patch(f"runs/{run.name}/policy/", {"allow_quarantined_nodes": True})
    save_once(run.directory)
    assert [each["tainted"] for each in run.checkpoints()] == [True]


def test_the_api_records_an_attempt_on_a_quarantined_node(run):
    quarantine(run)

    answer = run.server.post(f"runs/{run.name}/attempts/", {"nodes": [f"{run.name}-host"]})

    assert answer.status_code == 201


def test_a_directory_outside_the_roots_fails_at_the_start_and_the_page_says_why(run, tmp_path):
    with pytest.raises(trainkeep.StartRefused, match="could be registered.*The roots are"):
        save_once(tmp_path)
    assert wrap("--watch", "--checkpoint-dir", tmp_path).returncode == 1

    assert (
        "could be registered"
        in signed_in(run.server.url, run.server.admin_password)
        .get(f"{run.server.url}/runs/{run.name}/")
        .text
    )


@pytest.fixture
def named_by_job(run, monkeypatch):
    monkeypatch.delenv("TRAINKEEP_RUN")
    monkeypatch.setenv("SLURM_JOB_NAME", run.name)
    save_once(run.directory / "first")
    run.verified()
    return run


@pytest.mark.parametrize("options", [{}, {"resume": False}])
def test_a_second_sweep_with_the_same_job_name_is_refused(named_by_job, options):
    with pytest.raises(
        trainkeep.StartRefused, match="give it a name of its own.*set TRAINKEEP_RUN"
    ):
        save_once(named_by_job.directory / "second", **options)

    assert save_once(named_by_job.directory / "first").resumed_from


def test_the_wrapper_does_not_make_an_inferred_name_look_chosen(named_by_job):
    second = named_by_job.directory / "second"
    assert wrap("--checkpoint-dir", second).returncode == 1

    inner = wrap(
        program=f"import torch, trainkeep; trainkeep.start({str(second)!r}, torch.nn.ReLU())"
    )

    assert "StartRefused" in inner.stderr


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"SLURM_JOB_NAME": "sweep"}, "sweep-3"),
        ({"TRAINKEEP_RUN": "sweep"}, "sweep-3"),
        ({"TRAINKEEP_RUN": "sweep-13"}, "sweep-13-3"),
        ({"TRAINKEEP_RUN": "sweep_003"}, "sweep_003"),
        ({"TRAINKEEP_RUN": "chain", "TRAINKEEP_ARRAY_SHARES_RUN": "1"}, "chain"),
    ],
)
def test_array_tasks_get_a_run_each(monkeypatch, variables, name):
    for variable, value in {"SLURM_ARRAY_TASK_ID": "3", **variables}.items():
        monkeypatch.setenv(variable, value)

    assert find_run_name(None, how_to_give="").name == name


def test_an_array_that_was_one_run_does_not_start_over_in_silence(run, monkeypatch):
    save_once(run.directory)
    run.verified()
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1000001")

    assert "TRAINKEEP_ARRAY_SHARES_RUN=1" in wrap().stderr

    monkeypatch.setenv("TRAINKEEP_ARRAY_SHARES_RUN", "1")
    assert save_once(run.directory).resumed_from


@pytest.mark.parametrize(("seconds_ago", "kinds"), [(0, ["two_jobs"]), (61, [])])
def test_a_heartbeat_from_after_the_next_start_shows_two_live_jobs(run, seconds_ago, kinds):
    def ago(seconds):
        return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()

    first = str(uuid.uuid4())
    for key, age in ((first, 600), (str(uuid.uuid4()), 60)):
        body = {"id": key, "nodes": [], "started_at": ago(age), "clock_offset_seconds": 0}
        run.server.post(f"runs/{run.name}/attempts/", body).raise_for_status()

    for _ in range(2):
        beat = {"attempt": first, "sent_at": ago(seconds_ago)}
        run.server.post(f"runs/{run.name}/telemetry/", beat).raise_for_status()

    assert [each["kind"] for each in events(run)] == kinds
