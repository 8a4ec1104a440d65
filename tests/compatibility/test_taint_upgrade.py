"""A database of release 1.0 comes out with its taint derived anew."""

import contextlib
import json
import sqlite3
import tarfile
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.support.server import Server

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parent / "release_1_0"


def test_taint_that_release_1_0_missed_is_in_force_after_the_upgrade(tmp_path):
    with tarfile.open(RELEASE / "data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    # As it stored a window that lies between the first two saves: with no checkpoint tainted.
    with contextlib.closing(sqlite3.connect(tmp_path / "data" / "trainkeep.sqlite3")) as database:
        [(first,)] = database.execute("SELECT min(saved_at) FROM registry_checkpoint")
        window = [str(datetime.fromisoformat(first) + timedelta(microseconds=n)) for n in (1, 2)]
        database.execute(
            "UPDATE kb_incident SET suspect_since = ?, suspect_until = ? WHERE cause = 'numerics'",
            window,
        )
        database.execute("DELETE FROM registry_taint")
        database.execute("UPDATE registry_checkpoint SET tainted = 0")
        database.commit()

    server = Server(tmp_path, env={"TRAINKEEP_SCRUB_BYTES_PER_DAY": "0"})
    token = json.loads((RELEASE / "answers.json").read_text())["token"]
    try:
        rows = server.start().get("checkpoints/", token=token).json()["results"]
        answer = server.get("runs/kept/resume/", token=token).json()
    finally:
        server.stop()

    assert [row["tainted"] for row in rows] == [True, True, False]
    assert answer["checkpoint"]["id"] == rows[-1]["id"]
