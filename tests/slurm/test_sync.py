"""What only `trainkeep slurm sync` can know, and the commands of docs/slurm.md, on a real Slurm."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.slurm.site import TRAINER, seconds
from tests.support.paths import ROOT
from trainkeep.slurm.node_events import NodeEvents

SLURM_NODES = 26
PAGE = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
WRAP = 'trainkeep run --checkpoint-dir "$CHECKPOINTS" --'
# It says when it runs, and ends by itself in a requeued job.
WAIT = """sh -c 'touch up.$SLURMD_NODENAME; test -n "$SLURM_RESTART_COUNT" || exec sleep 600'"""


def from_the_docs(words):
    [block] = [each for each in PAGE if words in each]
    return block


def await_start(site, name, nodes):
    home = site.server.storage_root / name
    site.wait(lambda: all((home / f"up.{node}").exists() for node in nodes), name)
    site.await_attempt(name)


def kill_after_printing(site, name, text, nodes, *options):
    """Returns the job, whose wrapper was killed once it had reported its start."""
    die = f"echo {shlex.quote(text)}; until test -e die; do sleep 0.1; done; kill -9 $PPID"
    job = site.submit(name, f"srun {WRAP} sh -c {shlex.quote(die)}; echo done", nodes, *options)
    site.wait(lambda: text in site.output(name), name)
    site.await_attempt(name)
    (site.server.storage_root / name / "die").touch()
    site.await_end(job)
    return job


def state_of(site, node):
    return site.get(f"nodes/{node}/")["state"]


def test_the_batch_script_and_the_sync_of_the_docs(site):
    (home := site.server.storage_root / "docs").mkdir()
    (home / "train.py").write_text(
        "import os, runpy, sys\n"
        "os.environ['CHECKPOINTS'] = 'checkpoints'\n"
        "sys.argv[1:] = ['wrapper', '--steps=20']\n"
        f"runpy.run_path({str(TRAINER)!r}, run_name='__main__')"
    )
    on = f"--nodelist={','.join(site.slurm.take(2))}"
    script = from_the_docs("#SBATCH")
    job = site.slurm.run("sbatch", "--parsable", on, input=script, env=site.trainer_env, cwd=home)
    site.await_end(job)
    site.slurm.run("sh", "-ec", from_the_docs("trainkeep slurm sync"), env=site.oncall_env)

    [attempt] = site.attempts("llama-7b")
    assert (attempt["reason"], attempt["slurm_state"], attempt["gpus"]) == (
        "completed",
        "COMPLETED",
        4,
    )
    assert [each["step"] for each in site.get("checkpoints/?run=llama-7b")["results"]] == [20]


def test_a_job_without_slurms_commands_is_lost_until_the_sync_says_that_it_was_preempted(site):
    nodes, tools = site.slurm.take(1), Path(sys.executable).parent
    script = WAIT.replace("sh -c", "/bin/sh -c").replace("touch", "PATH=/bin; touch")
    job = site.submit("blind", f"srun env PATH={tools} {WRAP} {script}", nodes)
    await_start(site, "blind", nodes)
    site.submit("urgent", "true", nodes, "--partition=urgent")
    site.await_end(job)
    assert site.reasons("blind") == ["lost", "completed"]
    assert site.get("runs/blind/ettr/")["planned_seconds"] == 0

    site.sync()

    assert site.reasons("blind") == ["preempted", "completed"]
    assert site.incidents(run="blind") == []


def test_the_second_sigterm_of_a_preemption_does_not_end_the_question_to_slurm(site, tmp_path):
    """It comes 10 to 200 ms after the first. Here it always finds `sacct` running."""
    (sacct := tmp_path / "sacct").write_text(
        f"#!{sys.executable}\nimport os, signal, sys\nos.kill(os.getpid(), signal.SIGTERM)\n"
        f"os.execv({shutil.which('sacct')!r}, sys.argv)\n"
    )
    sacct.chmod(0o755)
    nodes, trainer = site.slurm.take(1), site.trainer("library", "--first-steps", 100_000)
    job = site.submit("busy", f"srun env PATH={tmp_path}:$PATH {trainer}", nodes)
    site.wait(lambda: site.has_reached("busy", 1), "busy")
    site.await_attempt("busy")

    site.submit("urgent", "sleep 600", nodes, "--partition=urgent")

    assert site.wait(lambda: site.reasons("busy")[0], "busy") == "preempted"
    site.slurm.cancel_all()
    site.await_end(job)


def test_a_killed_job_gets_its_end_and_its_cause_from_its_output(site):
    [node] = site.slurm.take(1)
    kill_after_printing(
        site, "killed", f"{ECC}\ntoken=hunter2hunter2", [node], "--output=%x-%j.out"
    )
    assert site.reasons("killed") == [""]

    site.sync()

    [attempt], [incident] = site.attempts("killed"), site.incidents(run="killed")
    assert (attempt["reason"], attempt["slurm_state"]) == ("failed", "COMPLETED")
    assert (incident["cause"], incident["nodes"]) == ("gpu_memory", [node])
    [log] = site.get(f"incidents/{incident['id']}/evidence/")["results"]
    text = site.server.get(f"evidence/{log['id']}/content/").text
    assert ECC in text and "hunter2" not in text


def test_an_output_file_of_another_user_is_not_read(site):
    job = kill_after_printing(site, "nosy", ECC, site.slurm.take(1))
    shutil.chown(site.server.storage_root / f"nosy/slurm-{job}.out", "nobody")

    site.sync()

    assert site.faults(run="nosy") == [("unknown", [])]


def test_a_node_that_stops_answering_is_named_in_the_incident_of_its_job(site):
    """The job dies at once and blames nobody. Slurm marks the node down some time later."""
    nodes = site.slurm.take(2)
    job = site.submit("dead", f"srun -K {WRAP} {WAIT}", nodes)
    await_start(site, "dead", nodes)
    site.slurm.run("scancel", "--signal=KILL", f"{job}.0")
    site.await_end(job)
    site.sync()
    assert site.faults(run="dead") == [("unknown", [])]

    site.slurm.stop(nodes[1], kill=True)
    site.wait(lambda: "down" in site.slurm.run("sinfo", "-h", "-o%T", f"--nodes={nodes[1]}"))
    site.wait(lambda: site.sync() and state_of(site, nodes[1]) == "in_repair")

    assert site.faults(run="dead") == site.faults(node=nodes[1]) == [("host", [nodes[1]])]


def test_a_job_that_outlives_a_node_has_two_attempts_with_nodes_of_their_own(site):
    first, lost, spare = nodes = site.slurm.take(3)
    script = f"""
        srun -K -N2 -n2 -w {first},{lost} env SLURM_JOB_NODELIST= {WRAP} {WAIT}
        srun -K -N2 -n2 -w {first},{spare} {WRAP} true"""
    job = site.submit("spare", script, nodes, "--no-kill", "--gres=gpu:2")
    await_start(site, "spare", [first, lost])
    site.slurm.set_node(lost, "down", "Xid 79")
    site.await_end(job)
    assert site.slurm.states(job)[0] == "RESIZING"

    site.sync()

    found = [(a["reason"], set(a["nodes"]), a["gpus"]) for a in site.attempts("spare")]
    assert found == [("failed", {first, lost}, 4), ("completed", {first, spare}, 4)]
    assert [each["nodes"] for each in site.incidents(run="spare")] == [[lost]]
    assert len(site.incidents(node=lost)) == 1 and state_of(site, lost) == "in_repair"


def test_drains_are_outages_until_the_return_to_service(site):
    broken, patched, reserved, custom = site.slurm.take(4)
    slurm, drained_at = site.slurm, time.time()
    slurm.set_node(broken, "drain", "NHC: GPU 3 has | ECC errors")
    slurm.set_node(patched, "drain", "Kernel upgrade")
    slurm.set_node(custom, "drain", "CHG-1234")
    slurm.run(
        *("scontrol", "create", "reservation", "StartTime=now", "Duration=10", "Users=root"),
        *("Flags=MAINT", f"Nodes={reserved}"),
    )
    time.sleep(2)
    slurm.set_node(reserved, "down", "powered off")
    slurm.set_node(broken, "drain", "ticket 4711")

    def kinds():
        site.sync(r"--planned=upgrade|^chg-\d+")
        nodes = (broken, patched, reserved, custom)
        return [[each["kind"] for each in site.incidents(node=node)] for node in nodes]

    assert site.wait(lambda: all(found := kinds()) and found) == [["unplanned"], *[["planned"]] * 3]
    assert (site.faults(node=broken), state_of(site, broken)) == (
        [("gpu_memory", [broken])],
        "in_repair",
    )

    slurm.set_node(broken, "resume")
    back_at = time.time()
    site.wait(lambda: site.sync() and state_of(site, broken) == "in_service")

    [incident] = site.incidents(node=broken)
    assert incident["status"] == "resolved"
    assert seconds(incident["occurred_at"]) == pytest.approx(drained_at, abs=3)
    assert seconds(incident["cleared_nodes"][broken]) == pytest.approx(back_at, abs=3)


def test_a_reason_that_changes_in_the_second_of_a_sync_does_not_end_the_outage(site, monkeypatch):
    [node] = site.slurm.take(1)
    monkeypatch.setenv("SLURM_CONF", site.slurm.env["SLURM_CONF"])
    site.slurm.set_node(node, "drain", "fan failure")
    site.wait(lambda: f"{node}|" in site.slurm.run("sacctmgr", "-P", "show", "event"))
    for ticket in range(3):
        time.sleep(1 - time.time() % 1)
        site.slurm.set_node(node, "drain", f"ticket {ticket}")
        events = NodeEvents(0, re.compile("planned"), pytest.fail)
        assert [each.ended_at for each in events.outages(0) if each.node == node] == [None]


def test_a_drain_is_seen_while_a_job_still_runs_on_the_node(site):
    [node] = site.slurm.take(1)
    job = site.submit("draining", f"srun {WRAP} {WAIT}", [node])
    await_start(site, "draining", [node])

    site.slurm.set_node(node, "drain", "PSU failed, replacement scheduled")
    site.sync()
    assert [(i["kind"], i["status"]) for i in site.incidents(node=node)] == [("unplanned", "open")]
    site.slurm.set_node(node, "resume")
    site.sync()

    assert (state_of(site, node), len(site.incidents(node=node))) == ("in_service", 1)
    site.slurm.run("scancel", job)
    site.await_end(job)


def test_the_node_commands_of_the_docs_and_slurms_word_on_a_quarantine(site):
    [node], settings = site.slurm.take(1), site.server.data_dir / "trainkeep.toml"
    settings.write_text(from_the_docs("[node_commands]"))
    sdc = {"title": "Replicas differ", "cause": "sdc", "nodes": [node]}
    assert site.server.post("incidents/", sdc).status_code == 201

    def in_slurm():
        return site.slurm.run("sinfo", "-h", "-o%T", "-ptrain", f"--nodes={node}")

    site.wait(lambda: in_slurm() == "drained")
    site.wait(lambda: "outages found: 1" in site.sync().stdout)
    site.slurm.set_node(node, "resume")
    time.sleep(2)
    site.sync()
    assert (site.faults(node=node), state_of(site, node)) == ([("sdc", [node])], "quarantined")

    site.slurm.set_node(node, "drain", "by hand")
    assert site.server.patch(f"nodes/{node}/", {"state": "in_service"}).status_code == 200
    site.wait(lambda: in_slurm().startswith("idle"))
    settings.write_text("")


def test_a_watch_outlasts_outages_of_both_sides(site, tmp_path):
    [node], errors = site.slurm.take(1), tmp_path / "errors"
    site.slurm.stop("slurmdbd")
    assert site.sync(check=False).returncode == 2
    command = [sys.executable, "-m", "trainkeep", "slurm", "sync", "--watch", "--interval=0.5s"]
    with errors.open("w") as log:
        watch = subprocess.Popen(command, env=site.oncall_env, stderr=log)
    try:
        site.wait(lambda: "sacct" in errors.read_text())
        site.server.stop()
        site.slurm.set_node(node, "down", "fan failure")
        site.slurm.start("slurmdbd")
        site.wait(lambda: "No answer from" in errors.read_text())
        assert site.sync(check=False).returncode == 2
        site.server.start()
        site.wait(lambda: site.faults(node=node) == [("host", [node])])
    finally:
        watch.send_signal(signal.SIGTERM)
    assert watch.wait() == 0


def test_other_jobs_are_recorded_once_and_only_if_asked_for(site, tmp_path):
    nodes = site.slurm.take(2)
    jobs = [
        site.submit("plain", f"echo '{ECC}'; exit 1", nodes[:1]),
        site.submit("odd", "true", nodes[1:], "--job-name=a|b\n7|7|NODE_FAIL"),
        site.submit("sweep", f"srun {WRAP} true", nodes, "--array=4-5", count=1),
    ]
    for job in jobs:
        site.await_end(job)

    def runs():
        return {each["name"] for each in site.get("runs/?limit=1000")["results"]}

    reported = runs()
    site.sync()
    assert runs() == reported >= {"sweep-4", "sweep-5"}

    done = site.sync("--all-jobs")
    added = runs() - reported
    assert done.stderr == ""
    assert {name for name in added if not name.startswith("urgent")} == {
        f"plain-{jobs[0]}",
        f"a-b-7-7-NODE_FAIL-{jobs[1]}",
    }
    assert [each["cause"] for each in site.incidents(run=f"plain-{jobs[0]}")] == ["gpu_memory"]

    # The file has the same jobs, whether a trainer reported them or the sync did.
    export, importing = from_the_docs("import sacct").rsplit("\ntrainkeep", 1)
    environment = {**site.oncall_env, "TRAINKEEP_DATA_DIR": os.fspath(site.server.data_dir)}
    without_the_odd_one = f"sed -i '/^{jobs[1]}|/,+1d' jobs.txt"
    script = f"unset SLURM_TIME_FORMAT; {export}; {without_the_odd_one}; trainkeep{importing}"
    site.slurm.run("sh", "-ec", script, env=environment, cwd=tmp_path)
    assert "recorded: 0" in site.sync("--all-jobs", "--since=1d").stdout
    assert runs() == reported | added
    assert [len(site.attempts(run)) for run in ("sweep-4", f"plain-{jobs[0]}")] == [1, 1]
