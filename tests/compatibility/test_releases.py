"""What earlier releases stored still opens, and what was written against them still runs."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.record import RUN, run_script
from tests.support.server import Server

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
        summary = run_script(release, server, directory, steps=16, run="moved")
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
