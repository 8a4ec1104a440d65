"""What earlier releases stored still opens, and what was written against them still runs."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.record import RUN, run_script, try_script
from tests.support.server import Server
from tests.support.waiting import free_port

RELEASES = sorted(Path(__file__).parent.glob("release_*"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name),
]


def without_additions(now, then):
    """Today's answer, less the fields that it has gained since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def assert_same_answers(server, release):
    kept = json.loads((release / "answers.json").read_text())
    for route, then in kept["answers"].items():
        assert without_additions(server.get(route, token=kept["token"]).json(), then) == then, route


def test_its_data_directory_opens_and_its_script_resumes_from_its_checkpoints(release, tmp_path):
    with tarfile.open(release / "data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    # The checkpoints have moved, which a scrub would rightly note.
    server = Server(tmp_path, env={"TRAINKEEP_SCRUB_BYTES_PER_DAY": "0"})
    try:
        assert_same_answers(server.start(), release)

        directory = server.storage_root / RUN
        server.command("scan", directory, "--run", "moved")
        summary = run_script(release, server, directory, steps=16, TRAINKEEP_RUN="moved")
    finally:
        server.stop()

    assert summary == {
        # Step 12 was tainted where it lay before, and moving its files does not clean it.
        "first_step": 8,
        "newest_step": 16,
        "status": "verified",
        "causes": ["gpu", "gpu"],
        "interval": 1808,
    }


def test_its_backup_restores(release, tmp_path):
    server = Server(tmp_path, env={"TRAINKEEP_SCRUB_BYTES_PER_DAY": "0"})
    server.command("restore", release / "backup.tar.gz", "--replace")
    try:
        assert_same_answers(server.start(), release)
    finally:
        server.stop()


def test_its_library_works_with_this_server_and_its_spool_is_delivered(release, tmp_path):
    with tarfile.open(release / "library.tar.gz") as archive:
        archive.extractall(tmp_path / "library", filter="data")
    its_library = {"PYTHONPATH": str(tmp_path / "library")}
    outage = {
        "TRAINKEEP_URL": f"http://127.0.0.1:{free_port()}",
        "TRAINKEEP_OFFLINE_RESUME": "1",
        "TRAINKEEP_RESUME_WAIT": "0",
        "TRAINKEEP_CLOSING_WAIT": "0",
    }
    server = Server(tmp_path)
    ask = [sys.executable, "-c", "import trainkeep; print(trainkeep.__version__)"]
    version = subprocess.check_output(ask, env=server.env | its_library, text=True)
    assert release.name == "release_{}_{}".format(*version.split("."))
    directory = server.storage_root / RUN
    try:
        online = run_script(release, server.start(), directory, steps=8, **its_library)
        # It trains, and then fails where the script itself calls the server.
        offline = try_script(release, server, directory, steps=12, **its_library, **outage)
        assert list(directory.glob(".trainkeep/*/spool/*.json")), offline.stderr

        upgraded = run_script(release, server, directory, steps=16)
        checkpoints = server.get("checkpoints/").json()["results"]
        attempts = server.get(f"runs/{RUN}/attempts/").json()["results"]
    finally:
        server.stop()

    assert (online["first_step"], online["newest_step"], online["status"]) == (0, 8, "verified")
    assert (upgraded["first_step"], upgraded["newest_step"]) == (12, 16)
    assert [checkpoint["step"] for checkpoint in checkpoints] == [16, 12, 8, 4]
    assert [attempt["reason"] for attempt in attempts] == ["completed"] * 3
    assert not list(directory.glob(".trainkeep/*/refused/*"))
