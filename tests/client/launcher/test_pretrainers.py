"""torchtitan and megatron-core, started by the example scripts, killed and resumed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.launcher import megatron_on_cpu, torchtitan_on_cpu
from tests.client.processes import EXAMPLES


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*command, status=0, **env):
        with (log := tmp_path / "output").open("w") as output:
            env = {**os.environ, "OMP_NUM_THREADS": "1", "RELAYED_TO": str(log), **env}
            done = subprocess.run(command, stdout=output, stderr=output, cwd=tmp_path, env=env)
        assert done.returncode == status, log.read_text()
        return log.read_text()

    return run


def curve(run):
    """The steps that each attempt has drawn."""
    paths = (f"runs/{run.name}/loss/?attempt={each['id']}" for each in run.attempts())
    return [[each["step"] for each in run.server.get(path).json()["points"]] for path in paths]


def test_torchtitan_is_killed_then_rolled_back_from_nan_and_ends_the_same(run, start, tmp_path):
    trainer = [
        sys.executable,
        torchtitan_on_cpu.__file__,
        *torchtitan_on_cpu.write_corpus(tmp_path),
    ]
    trainer += ["--training.steps=60", "--checkpoint.interval=10", "--metrics.log_freq=2"]
    wrapped = [EXAMPLES / "torchtitan.sh", run.directory, *trainer]

    start(*wrapped, FAULT="kill:15", status=137)
    stopped = start(*wrapped, FAULT="nan:29", status=1)
    last = start(*wrapped, UNBROKEN_TOO="1")

    assert "Training starts at step 11" in stopped and "Training starts at step 21" in last
    attempts = run.attempts()
    assert [each["reason"] for each in attempts] == ["failed", "failed", "completed"]
    tainted = {
        (c["step"], c["tainted"]) for c in run.verified() if c["attempt"] == attempts[1]["id"]
    }
    assert tainted >= {(20, False), (30, True)}
    assert [each[0] for each in curve(run)] == [1, 12, 22] and curve(run)[-1][-1] == 60
    unbroken, resumed = re.findall(r"final weights (\w+)", last)
    assert resumed == unbroken


def test_megatron_core_is_killed_and_ends_the_same(run, start):
    wrapped = [EXAMPLES / "megatron.sh", run.directory, sys.executable, megatron_on_cpu.__file__]

    start(*wrapped, "--kill-at=8", status=137)
    resumed, straight = re.search(r"resumed (\w+) straight (\w+)", start(*wrapped)).groups()

    assert resumed == straight
    [checkpoint] = run.verified()
    assert run.attempts()[1]["resumed_from"] == checkpoint["id"]
    assert curve(run) == [[1, 2, 3, 4, 5, 6, 7], [6, 7, 8, 9]]
