"""What a start makes of a directory that a scan has read."""

import subprocess
import sys

import pytest
import torch

from tests.client.verify.saves import orbax_saves
from trainkeep.cli import main


def start(run, directory):
    """`trainkeep run --watch`, on a command that prints the step to resume from."""
    command = [sys.executable, "-m", "trainkeep", "run", "--watch", "--checkpoint-dir", directory]
    command += ["--", "sh", "-c", "echo step=$TRAINKEEP_RESUME_STEP"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_job_resumes_from_orbax(run):
    started = start(run, orbax_saves(run.directory) / "adamw")
    assert "step=80" in started.stdout, started.stderr


@pytest.mark.parametrize("name", ["checkpoint_100", "last.pt"])
def test_saves_that_cannot_be_registered_are_not_taken_for_none(run, name):
    run.directory.mkdir()
    torch.save({"weight": torch.ones(3)}, run.directory / name)

    refused = start(run, run.directory)

    assert refused.returncode and "step=" not in refused.stdout
    assert f"{name!r} looks like a checkpoint" in refused.stderr


def test_the_message_of_a_refused_start_has_the_command_that_clears_it(run, capsys, monkeypatch):
    run.directory.mkdir()
    torch.save({"a.weight": torch.full((4,), torch.inf), "step": 7}, run.directory / "7.pt")
    assert main(["scan", str(run.directory), "--settle", "0"]) == 0
    [checkpoint] = run.verified()

    assert main(["resume", run.name]) == 1
    command = capsys.readouterr().err.split("run `trainkeep ")[1].partition("`")[0].split()
    assert command == ["accept", checkpoint["id"]]
    assert main(command) == 1  # A trainer's token may not.
    monkeypatch.setenv("TRAINKEEP_TOKEN", run.server.env["TRAINKEEP_TOKEN"])
    assert main(command) == 0

    assert main(["resume", run.name, "--wait", "120"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == checkpoint["uri"]
