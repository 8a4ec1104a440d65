import subprocess
import sys

import pytest

from tests.support.server import Server, clean_environment
from trainkeep_site.demo.records import PROGRAM, RUN

pytestmark = pytest.mark.slow

OWN_CONFIG = '[recipes.mine]\ncommand = "true"\n'


def test_the_demo_recovers_bit_for_bit_and_can_be_removed(tmp_path):
    undisturbed = subprocess.run(
        [sys.executable, *PROGRAM, f"--output-dir={tmp_path / 'undisturbed'}"],
        env=clean_environment(),
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split()[-1]
    server = Server(tmp_path, config=OWN_CONFIG)
    try:
        server.spawn("serve", "--demo", f"--port={server.port}")
        server.wait_until(lambda: "Ctrl-C" in server.log, timeout=500)

        assert f"never interrupted: {undisturbed[:23]}" in server.log, server.log
        assert "Remove all demo records" in server.log, server.log
        drills = server.get(f"drills/?run={RUN}").json()["results"]
        assert {(drill["kind"], drill["status"]) for drill in drills} == {
            ("resume", "passed"),
            ("double_run", "passed"),
        }
        assert len(server.get(f"checkpoints/?run={RUN}&status=corrupt").json()["results"]) == 1
        [incident] = server.get(f"incidents/?run={RUN}").json()["results"]
        assert (incident["demo"], incident["status"]) == (True, "resolved")
        assert (incident["nodes"], incident["remedy"]) == (["demo-node-1"], "swap")
        assert 0 < server.get(f"runs/{RUN}/ettr/").json()["ettr"] < 1

        server.post("incidents/", {"title": "A real one", "run": "real", "nodes": ["gpu1"]})
        server.command("demo", "remove")

        assert [run["name"] for run in server.get("runs/").json()["results"]] == ["real"]
        assert [each["title"] for each in server.get("incidents/").json()["results"]] == [
            "A real one"
        ]
        assert server.get("checkpoints/").json()["results"] == []
        assert not (server.data_dir / "checkpoints" / RUN).exists()
        assert (server.data_dir / "trainkeep.toml").read_text() == OWN_CONFIG
    finally:
        server.stop()
