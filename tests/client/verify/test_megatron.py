"""Distributed checkpoints as megatron-core writes them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.verify.saves import alarms, alarms_at
from trainkeep.discovery.candidates import find_candidates
from trainkeep.discovery.readiness import examine
from trainkeep.storage import open_location
from trainkeep.verify import verify_checkpoint

pytestmark = pytest.mark.slow
SAVE = "iter_0000100"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    script = Path(__file__).with_name("megatron_save.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, script, root], check=True, env=env)
    return root


@pytest.fixture(params=["common_file", "common_state"])
def run(request, saves, tmp_path):
    return shutil.copytree(saves / request.param, tmp_path / "run")


def test_a_save_with_a_signal_in_its_arguments_and_uninitialised_padding_is_sound(run):
    report = verify_checkpoint(run / SAVE)
    assert (report.format, report.step, report.findings) == ("megatron", 100, [])


def test_nan_in_a_parameter_smaller_than_the_padding_is_found(saves):
    assert {code for code, _ in alarms_at(saves / "diverged" / SAVE)} == {"nan"}


def test_a_save_without_its_last_file_is_incomplete(run):
    (run / SAVE / "metadata.json").unlink()
    assert alarms(verify_checkpoint(run / SAVE)) == [("missing_metadata", "metadata.json")]


def test_a_save_is_ready_once_the_pointer_names_it(run):
    location = open_location(run)
    (candidate,) = find_candidates(location.files(), "run")
    assert examine(location, candidate).waiting_for == "latest_checkpointed_iteration.txt"

    (run / "latest_checkpointed_iteration.txt").write_text("100")
    assert examine(location, candidate)[:2] == (None, 100)
