"""The short form of the recovery benchmark, which starts a Slurm and a server of its own."""

import json
import subprocess
import sys

import pytest

from benchmarks.recovery_parts.scores import score
from tests.support.paths import ROOT
from tests.support.server import clean_environment

SLURM_NODES = 1


@pytest.mark.usefixtures("slurm")  # It skips where the benchmark could start no Slurm.
def test_a_supervised_job_survives_six_kinds_of_fault_and_ends_with_the_same_weights(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.recovery", "--short", f"--results={tmp_path}"],
        cwd=ROOT,
        env=clean_environment(),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    [saved] = tmp_path.glob("trainkeep-*.json")
    result = score(json.loads(saved.read_text()))
    assert len({each.kind for each in result.survived}) == 6
    assert len(result.named) == 4
    assert result.wrongly_named == 0
    assert result.equal_weights
