"""`trainkeep supervise` outside Slurm. tests/slurm has it on real nodes."""

import os
import subprocess
import sys

import pytest

from tests.support.waiting import wait_until

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=4242, GPU has fallen off the bus.\n"
# The first start leaves a file, and every later one finishes at once.
ONCE = "test -e started.$NODE_RANK && exit; touch started.$NODE_RANK"


@pytest.fixture
def supervise(run, tmp_path):
    started = []

    def start(script, *flags, **env):
        command = [sys.executable, "-m", "trainkeep", "supervise", "--no-selfcheck", *flags]
        command += [f"--checkpoint-dir={run.directory}", "--", "sh", "-c", script]
        started.append(subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **env}))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def decisions(run):
    events = run.server.get(f"runs/{run.name}/events/").json().get("results", [])[::-1]
    return [each["text"] for each in events if each["kind"] == "supervisor"]


def reasons(run):
    return [each["reason"] for each in run.attempts()]


def test_a_hang_is_restarted_after_the_users_timeout(run, supervise):
    script = f"{ONCE}; echo 'step 1 loss 2.5'; exec sleep 600"
    assert supervise(script, "--hang-timeout=2s").wait(120) == 0
    assert reasons(run) == ["failed", "completed"]
    assert [(each["cause"], each["step"]) for each in run.incidents()] == [("hang", 1)]


def test_an_announced_evaluation_and_a_first_compile_are_no_hang(run, supervise):
    # As in a real job, it still computes when it prints its first step. The evaluation then idles.
    compiling = "timeout 6 sh -c 'while :; do :; done' & sleep 3"
    script = f"{compiling}; echo 'step 1 loss 2.5'; echo 'Running evaluation'; sleep 8"
    assert supervise(script, "--hang-timeout=2s").wait(120) == 0
    assert (reasons(run), decisions(run)) == (["completed"], [])


def test_observing_records_the_decision_and_takes_none(run, supervise):
    nodes = f"--rehearse-on={run.name}-[1-2]"
    assert supervise(f"echo '{ECC}'; exit 7", "--observe", "--spares=1", nodes).wait(120) == 7
    [decision] = decisions(run)
    assert decision.startswith("Observed, and not done") and f"Swapping in {run.name}-2" in decision
    assert reasons(run) == ["failed"]
    assert run.server.get(f"nodes/{run.name}-1/").json()["state"] == "suspect"


def test_a_fatal_xid_swaps_the_node_before_the_job_has_noticed(run, supervise, tmp_path):
    (log := tmp_path / "kernel.log").touch()
    flags = (f"--rehearse-on={run.name}-[1-2]", "--spares=1", f"--fleet={run.name}")
    supervisor = supervise(f"{ONCE}; exec sleep 600", *flags, TRAINKEEP_KERNEL_LOG=str(log))
    wait_until((tmp_path / "started.0").exists)

    log.write_text(XID)

    assert supervisor.wait(120) == 0
    assert [each["nodes"] for each in run.attempts()] == [[f"{run.name}-1"], [f"{run.name}-2"]]
    assert [(i["cause"], i["nodes"]) for i in run.incidents()] == [("gpu", [f"{run.name}-1"])]


def test_a_false_alarm_excludes_only_two_nodes_and_then_pages(run, supervise):
    flags = (f"--rehearse-on={run.name}-[1-5]", "--spares=4", f"--fleet={run.name}", "--hold=0")
    script = f"echo x >> starts; test $(wc -l < starts) = 4 || {{ echo '{ECC}'; exit 1; }}"
    assert supervise(script, *flags).wait(120) == 0

    assert [each["nodes"][0][-1] for each in run.attempts()] == ["1", "2", "3", "3"]
    assert "no more nodes may be excluded" in decisions(run)[-1]
    out = run.server.get(f"nodes/?fleet={run.name}&state=in_repair").json()["results"]
    assert len(out) == 2


def test_it_waits_for_a_server_that_it_has_never_heard_from(run, supervise, tmp_path):
    run.disconnect()
    supervisor = supervise("touch started", "--wait=0")
    wait_until(lambda: list(run.directory.glob(".trainkeep/*/spool/*")))
    assert supervisor.poll() is None and not (tmp_path / "started").exists()


def test_sigterm_is_final(run, supervise, tmp_path):
    supervisor = supervise(f"{ONCE}; exec sleep 600")
    wait_until((tmp_path / "started.0").exists)
    supervisor.terminate()
    assert supervisor.wait(120) != 0
    assert reasons(run) == ["cancelled"]
