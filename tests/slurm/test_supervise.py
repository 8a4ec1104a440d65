"""`trainkeep supervise` on a real Slurm. The recovery benchmark's short form has real ranks."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.slurm.site import TRAINER, Site
from tests.support.paths import ROOT

SLURM_NODES = 38
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
BUG = "Traceback (most recent call last):\nModuleNotFoundError: No module named 'apex'"
PLAIN = f"{sys.executable} {Path(__file__).with_name('plain_trainer.py')}"


@pytest.fixture(scope="module")
def site(slurm, start_server):
    settings = {**slurm.env, "TRAINKEEP_MAX_EXCLUDED_NODES": "20"}
    with slurm.entered(), start_server(env=settings) as server:
        yield Site(slurm, server)
        slurm.cancel_all()


class Job:
    def __init__(self, site, name, flags, *options, nodes=1, used=None, command=PLAIN):
        self.site, self.name, self.nodes = site, name, site.slurm.take(nodes)
        self.home = site.server.storage_root / name
        line = f'trainkeep supervise --no-selfcheck --checkpoint-dir "$CHECKPOINTS" {flags}'
        line = f"echo $$ > script-pid\n{line}"
        script = f"{line} -- {command}\nstatus=$?; echo $status >> statuses; exit $status"
        self.id = site.submit(name, script, self.nodes, "--no-kill", *options, count=used)

    def starts(self):
        """For each start, (node, step, pid) in the order of NODE_RANK."""
        path, found = self.home / "starts", {}
        for line in path.read_text().splitlines() if path.exists() else []:
            attempt, rank, node, step, pid = line.split()
            found.setdefault(attempt, {})[int(rank)] = (node, int(step), int(pid))
        return [[ranks[rank] for rank in sorted(ranks)] for ranks in found.values()]

    def await_start(self, number, size=1):
        """Returns its nodes."""
        self.wait(
            lambda: len(starts := self.starts()) >= number and len(starts[number - 1]) == size
        )
        return [node for node, _, _ in self.starts()[number - 1]]

    def save(self):
        """Returns the step, once its checkpoint is verified."""
        known = {each["id"] for each in self.checkpoints()}
        (self.home / "save").touch()
        new = self.wait(
            lambda: [
                c for c in self.checkpoints() if c["id"] not in known and c["status"] == "verified"
            ]
        )
        return new[0]["step"]

    def checkpoints(self):
        return self.site.get(f"checkpoints/?run={self.name}")["results"]

    def cause(self, fault, node, error=""):
        (self.home / "next").write_text(error)
        (self.home / "next").rename(self.home / f"{fault}.{node}")

    def decisions(self):
        events = self.site.get(f"runs/{self.name}/events/")["results"][::-1]
        return [each["text"] for each in events if each["kind"] == "supervisor"]

    def finish(self):
        (self.home / "done").touch()
        self.site.await_end(self.id)
        assert (self.home / "statuses").read_text().split()[-1] == "0", self.site.output(self.name)

    def wait(self, condition):
        return self.site.wait(condition, self.name)


def test_a_broken_node_gives_way_to_a_spare_and_then_to_a_requeue(site):
    job = Job(site, "swap", "--spares 1 --watch", nodes=6, used=3)
    first, second = job.await_start(1, size=2)
    saved = job.save()

    job.cause("crash", second, ECC)
    [_, spare] = nodes = job.await_start(2, size=2)
    assert nodes[0] == first and spare not in (first, second)
    assert [step for _, step, _ in job.starts()[1]] == [saved, saved]

    job.cause("crash", first, ECC)
    assert not {first, second} & {*job.await_start(3, size=2)}
    job.finish()

    assert site.slurm.states(job.id) == ["REQUEUED", "COMPLETED"]
    assert site.reasons("swap") == ["failed", "failed", "completed"]
    assert site.faults(run="swap") == [("gpu_memory", [second]), ("gpu_memory", [first])]
    incident = site.incidents(run="swap")[0]
    assert (incident["status"], incident["remedy"]) == ("resolved", "swap")
    assert f"Swapping in {spare} for {second}" in incident["recovery_action"]
    assert None not in [phase["seconds"] for phase in incident["phases"]]
    assert site.get(f"nodes/{second}/")["state"] == "in_repair"


def test_a_lost_node_is_swapped_within_the_allocation_and_scancel_is_final(site):
    job = Job(site, "lost", "--spares 1", nodes=3)
    first, second = job.await_start(1, size=2)

    site.slurm.set_node(second, "down", "fan")
    assert job.await_start(2, size=2) == [first, job.nodes[2]]
    site.slurm.run("scancel", job.id)
    site.await_end(job.id)

    assert site.slurm.states(job.id) == ["RESIZING", "CANCELLED"]
    site.sync()
    assert site.reasons("lost") == ["failed", "cancelled"]
    assert site.faults(run="lost") == site.faults(node=second) == [("host", [second])]


@pytest.mark.parametrize("is_dead", [False, True])
def test_the_job_comes_back_from_the_loss_of_the_supervisors_own_node(site, is_dead):
    job = Job(site, f"head-{is_dead}", "", nodes=3, used=2)
    first, _ = job.await_start(1, size=2)
    job.wait(
        lambda: len(site.slurm.run("squeue", "-h", "--steps", f"-j{job.id}").splitlines()) == 3
    )

    if is_dead:
        script = psutil.Process(int((job.home / "script-pid").read_text()))
        step = psutil.Process(job.starts()[0][0][2]).parent().parent()
        site.slurm.stop(first, kill=True)
        for daemon in (script.parent(), step):
            for process in [daemon, *daemon.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    site.slurm.set_node(first, "down", "psu")

    assert first not in job.await_start(2, size=2)
    job.finish()
    site.sync()
    assert site.faults(run=job.name) == [("host", [first])]


def test_a_drained_spare_is_not_used_and_a_node_that_was_asked_for_can_be_left(site):
    asked_for = site.slurm.free[0]
    job = Job(site, "drained", "--spares 1", f"--nodelist={asked_for}", nodes=4, used=2)
    assert job.await_start(1) == [asked_for]

    site.slurm.set_node(job.nodes[1], "drain", "NHC: bad GPU")
    job.cause("crash", asked_for, ECC)

    assert job.await_start(2)[0] in job.nodes[2:]
    job.finish()


def test_sdc_on_a_running_job_rolls_it_back_onto_a_spare(site):
    job = Job(site, "sdc", "--spares 1 --watch", nodes=3)
    first, second = job.await_start(1, size=2)
    clean = job.save()
    job.save()
    since = job.checkpoints()[0]["saved_at"]

    sdc = {"title": "Bad sums", "cause": "sdc", "nodes": [second], "suspect_since": since}
    incident = site.server.post("incidents/", sdc).json()["id"]

    assert job.await_start(2, size=2) == [first, job.nodes[2]]
    assert job.starts()[1][0][1] == clean
    job.finish()
    timeline = site.get(f"incidents/{incident}/timeline/")["results"]
    assert any("Rolling back" in entry["text"] for entry in timeline)
    assert site.incidents(run="sdc") == []
    closed = site.get(f"incidents/{incident}/")
    assert (closed["status"], closed["remedy"]) == ("resolved", "swap")
    assert site.get(f"nodes/{second}/")["state"] == "quarantined"


def test_a_bug_is_restarted_only_after_progress_and_then_holds_its_nodes(site):
    job = Job(site, "bug", "--hold 10m")
    [node] = job.await_start(1)
    # Without --watch, nobody registers this save while the job runs.
    (job.home / "save").touch()
    job.wait(lambda: not (job.home / "save").exists())

    job.cause("crash", node, BUG)
    held = job.wait(lambda: [text for text in job.decisions() if "keeps its nodes" in text])
    assert (len(job.starts()), site.slurm.states(job.id)) == (2, ["RUNNING"])
    assert job.starts()[1][0][1] > 0 and "No module named 'apex'" in held[0]

    (job.home / f"crash.{node}").unlink()
    Path(held[0].rpartition("touch ")[2]).touch()
    job.await_start(3)
    job.finish()
    assert [cause for cause, _ in site.faults(run="bug")] == ["software", "software"]


def test_a_preempted_job_saves_and_comes_back(site):
    trainer = (
        f"{sys.executable} {TRAINER} library --first-steps 100000 --steps 2 --save-every 100000"
    )
    job = Job(site, "preempt", "", command=trainer)
    job.wait(lambda: site.has_reached("preempt", 3))
    step = site.journal("preempt")[0][-1]["step"]

    site.submit("urgent", "true", job.nodes, "--partition=urgent")
    site.await_end(job.id)

    resumed_at = site.journal("preempt")[1][0]["step"]
    assert site.reasons("preempt") == ["preempted", "completed"]
    assert resumed_at > step
    assert site.incidents(run="preempt") == []


def test_near_the_time_limit_it_asks_for_a_save_and_requeues(site):
    job = Job(site, "limit", "--watch --save-signal USR1 --save-before 1m", "--time=5")
    job.await_start(1)

    # As `#SBATCH --signal=B:USR1` would, so that the test need not wait for the limit.
    supervisor_of(job).send_signal(signal.SIGUSR1)

    job.await_start(2)
    job.finish()
    assert site.slurm.states(job.id) == ["REQUEUED", "COMPLETED"]
    assert site.reasons("limit") == ["time_limit", "completed"]
    assert job.starts()[1][0][1] == job.checkpoints()[0]["step"] > 0


def supervisor_of(job):
    started = psutil.Process(int((job.home / "script-pid").read_text())).children()
    return next(each for each in started if "supervise" in each.cmdline())


def test_the_death_of_the_supervisor_leaves_no_orphan_and_loses_no_record(site):
    job = Job(site, "orphan", "", nodes=2, command=f"{PLAIN}; sleep 600")
    job.await_start(1, size=2)

    supervisor_of(job).kill()

    job.wait(lambda: not any(psutil.pid_exists(pid) for _, _, pid in job.starts()[0]))
    job.wait(lambda: site.reasons("orphan") == ["lost"])
    site.slurm.run("scancel", job.id)


def test_without_the_server_it_goes_on_and_rolls_back_if_that_was_unsafe(site):
    job = Job(site, "away", "--watch")
    [node] = job.await_start(1)
    older, newer = job.save(), job.save()
    index = job.home / "saves/.trainkeep/away/journal.json"
    job.wait(lambda: f'"step": {newer},' in index.read_text())
    since = job.checkpoints()[0]["saved_at"]
    attempt = site.attempts("away")[0]["id"]

    site.server.stop()
    job.cause("once", node, "Connection closed by peer")
    job.await_start(2)
    site.server.start()
    bad = {"title": "Bad loss", "cause": "numerics", "attempt": attempt, "suspect_since": since}
    assert site.server.post("incidents/", bad).status_code == 201

    job.await_start(3)
    job.finish()
    assert [start[0][1] for start in job.starts()] == [0, newer, older]
    assert site.slurm.states(job.id) == ["COMPLETED"]


def test_the_batch_script_of_the_docs_with_the_real_torchrun(site):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/supervise.md").read_text(), re.DOTALL)[1]
    (home := site.server.storage_root / "docs").mkdir()
    (home / "train.py").write_text("import os; open('rank' + os.environ['RANK'], 'w')")
    on = f"--nodelist={','.join(site.slurm.take(3))}"

    job = site.slurm.run("sbatch", "--parsable", on, input=script, env=site.trainer_env, cwd=home)
    site.await_end(job)

    assert site.slurm.states(job) == ["COMPLETED"], site.output("docs")
    assert sorted(path.name for path in home.glob("rank*")) == [f"rank{n}" for n in range(4)]
    assert [(a["node_count"], a["gpus"]) for a in site.attempts("llama-7b")] == [(2, 4)]


def test_a_game_day_on_the_nodes_of_a_job(site):
    play = f"TRAINKEEP_TOKEN={site.server.token} trainkeep gameday --output-dir=$PWD"
    nodes = site.slurm.take(4)
    job = site.submit("game", f"{play} --scenario=inject_sdc --detection-budget=5m", nodes)
    site.await_end(job)

    assert site.slurm.states(job) == ["COMPLETED"], site.output("game")
    assert site.faults(fleet="game-day") == [("sdc", [nodes[2]])], site.account(fleet="game-day")
    assert site.get(f"nodes/{nodes[2]}/")["state"] == "in_service"
