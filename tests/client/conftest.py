import os
import uuid

import pytest
import torch

from tests.client.processes import Launcher
from tests.client.runs import Run
from tests.support.forks import FORKS


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests must mean the same inside a Slurm job or a pod."""
    launchers = ("TRAINKEEP_", "SLURM", "TORCHELASTIC_", "KUBERNETES_", "PET_", "OMPI_", "JOB_")
    for name in list(os.environ):
        is_set_by_launcher = name.startswith(launchers) or name in (
            "RANK",
            "WORLD_SIZE",
            "NODE_NAME",
        )
        if is_set_by_launcher and not name.startswith("TRAINKEEP_TEST_"):
            monkeypatch.delenv(name)
    # A busy machine must not leave events in the spool, or a verification undone.
    monkeypatch.setenv("TRAINKEEP_CLOSING_WAIT", "4m")
    monkeypatch.setenv("TRAINKEEP_RESUME_WAIT", "4m")
    # The tests that ran earlier in this process are no part of a trainer's start-up.
    monkeypatch.setattr("trainkeep.training.beginning._have_begun", {os.getpid()})
    torch.set_num_threads(1)


@pytest.fixture
def run(server, monkeypatch):
    """A new run on the shared server, with this process's environment pointing at it."""
    return Run(server, f"train-{uuid.uuid4().hex[:8]}", monkeypatch)


@pytest.fixture
def launch(tmp_path):
    """Starts real training processes, forked from one that has already imported torch."""
    launcher = Launcher(FORKS, tmp_path / "logs")
    yield launcher
    launcher.kill_all()
