"""Against a real server, with a real worker and real training processes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.waiting import free_port


def test_a_real_slowed_rank_is_named_and_a_real_hang_is_noticed(server):
    def found(cause):
        return server.get(f"incidents/?run=kb-slow&cause={cause}").json()["results"]

    environment = server.env | {
        "TRAINKEEP_RUN": "kb-slow",
        "TRAINKEEP_FLEET": "kb-live",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "3",
    }
    script = Path(__file__).with_name("slow_trainer.py")
    with ExitStack() as stack:
        for rank in range(3):
            process = subprocess.Popen(
                [sys.executable, script, server.storage_root / "kb-slow"],
                env=environment | {"RANK": str(rank), "TRAINKEEP_NODE": f"kb-node{rank}"},
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        assert process.stdout.readline() == b"hanging\n"

        (slow,) = server.wait_until(lambda: found("fail_slow"))
        assert slow["nodes"] == ["kb-node1"]
        assert server.command("nodes", "--exclude", "--fleet=kb-live").stdout == "kb-node1\n"
        listing = server.command("nodes", "--fleet=kb-live").stdout
        assert listing.split()[:2] == ["kb-node1", "suspect"]

        assert found("hang") == []
        budget = {"phase": "detect", "cause": "hang", "seconds": 10}
        assert server.post("fleets/kb-live/budgets/", budget).ok
        (hang,) = server.wait_until(lambda: found("hang"))
        assert (hang["source"], hang["step"]) == ("heartbeat", 80)


def test_crash_reports_from_every_node_at_once_make_one_incident(server):
    assert server.post("runs/kb-crash/attempts/", {"nodes": ["kb-crash[1-8]"]}).ok
    report = {"title": "Exit status 1", "run": "kb-crash", "source": "crash"}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: server.post("incidents/", report), range(8)))
    assert {answer.status_code for answer in answers} == {201}
    assert len({answer.json()["id"] for answer in answers}) == 1
