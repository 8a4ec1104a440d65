"""What the supervisor does with a job whose resume is not exact."""

import subprocess
import sys

from tests.client.own_format import Trainer
from tests.support.paths import ROOT

SCRIPT = """
import pathlib, sys
from tests.client.own_format import Trainer
Trainer(forget="optimizer").run(pathlib.Path(sys.argv[1]), 9)
"""


def test_it_is_not_restarted_and_no_node_is_blamed(run):
    Trainer().run(run.directory, 5)
    run.verified()
    command = [sys.executable, "-m", "trainkeep", "supervise", "--no-selfcheck", "--spares=1"]
    command += ["--hold=0"]
    command += [f"--rehearse-on={run.name}-[1-2]", f"--checkpoint-dir={run.directory}", "--"]

    ended = subprocess.run(
        [*command, sys.executable, "-c", SCRIPT, run.directory], cwd=ROOT, timeout=600, check=False
    )

    assert ended.returncode != 0
    assert [each["reason"] for each in run.attempts()] == ["completed", "failed"]
    (incident,) = run.incidents()
    assert (incident["cause"], incident["nodes"]) == ("checkpoint", [])
    assert "StateMismatch" in incident["title"] and "(optimizer)" in incident["title"]
    assert run.server.get(f"nodes/{run.name}-1/").json()["state"] == "in_service"
    events = run.server.get(f"runs/{run.name}/events/").json()["results"]
    (decision,) = (each["text"] for each in events if each["kind"] == "supervisor")
    assert "A restart would meet the same" in decision
