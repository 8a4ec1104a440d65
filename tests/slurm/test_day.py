"""A day on a real Slurm, with the library and with the wrapper. All its jobs run side by side."""

import time
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from tests.slurm.site import seconds
from tests.support.server import trainkeep
from tests.support.slurm import GPUS_PER_NODE

SLURM_NODES = 26
STYLES = ("library", "wrapper")
FOR_EVER = ("--first-steps", 100_000)
REASONS = {
    "done": ["completed"],
    "crash": ["failed", "completed"],
    "node": ["failed", "completed"],
    "preempt": ["preempted", "completed"],
    "limit": ["time_limit"],
    "warned": ["time_limit"],
    "cancel": ["cancelled"],
    "array-1": ["completed"],
    "array-2": ["completed"],
    "outage": ["preempted", "completed"],
}


@dataclass
class Day:
    jobs: dict = field(default_factory=dict)
    nodes: dict = field(default_factory=dict)
    submitted_at: dict = field(default_factory=dict)
    # By run: the node that was taken down, when, and when it came back.
    lost: dict = field(default_factory=dict)
    # The record as the jobs left it, and after a sync.
    records: dict = field(default_factory=dict)


def submit_all(site, day):
    def submit(style, kind, *options, script=None, node_count=1, used=1):
        name, gpus = f"{style}-{kind}", f"--gres=gpu:{GPUS_PER_NODE}"
        day.nodes[name] = nodes = site.slurm.take(node_count)
        time.sleep(1 - time.time() % 1)  # Slurm keeps whole seconds.
        day.submitted_at[name] = time.time()
        script = script or srun(style, *FOR_EVER)
        day.jobs[name] = site.submit(name, script, nodes, gpus, *options, count=used)

    def srun(style, *options):
        return f"srun -K {site.trainer(style, *options)}"

    for style in STYLES:
        submit(style, "limit", "--time=1")
        submit(style, "warned", "--time=2", "--signal=USR1@30")
    # These have a minute in which to start, so the others must not take the cores from them.
    site.wait(lambda: all(site.has_reached(name, 1) for name in day.jobs), *day.jobs)
    for style in STYLES:
        crashing = srun(style, "--crash-at", 25, *FOR_EVER)
        submit(style, "outage")
        submit(style, "done", script=srun(style))
        submit(style, "crash", script=f"{crashing} || {crashing}", node_count=2, used=2)
        submit(style, "node", node_count=3, used=2)
        submit(style, "preempt")
        submit(style, "cancel")
        submit(style, "array", "--array=1-2", script=srun(style), node_count=2)


def strike(site, day):
    """Each fault comes once its job has saved."""
    slurm = site.slurm
    due = {f"{style}-{kind}" for style in STYLES for kind in ("node", "preempt", "cancel")}
    while due:
        name = site.wait(lambda: next((n for n in due if site.has_reached(n, 25)), None), *due)
        due.remove(name)
        if name.endswith("node"):
            nodes = site.await_attempt(name)["nodes"]
            # One job loses the node of its first task, and the other that of its last.
            node = sorted(nodes, key=slurm.nodes.index)[0 if "library" in name else -1]
            slurm.set_node(node, "down", "Power supply failed")
            day.lost[name] = [node, time.time()]
        elif name.endswith("preempt"):
            site.submit("urgent", "sleep 3", day.nodes[name], "--partition=urgent")
        else:
            slurm.run("scancel", day.jobs[name])


def requeue_while_the_server_is_down(site, day):
    jobs = [day.jobs[f"{style}-outage"] for style in STYLES]
    site.server.stop()
    site.slurm.run("scontrol", "requeue", ",".join(jobs))
    site.wait(lambda: all(site.slurm.states(job) == ["REQUEUED", "RUNNING"] for job in jobs))
    site.server.start()


def deliver_what_is_left(site):
    """A stopping job waits only 15 s for a server that this many jobs keep busy."""
    for spool in {
        path.parent for path in site.server.storage_root.glob("*/*/.trainkeep/*/spool/*")
    }:
        flags = (f"--checkpoint-dir={spool.parents[2]}", "--wait=4m")
        trainkeep("resume", spool.parent.name, *flags, env=site.trainer_env)


def read_record(site):
    runs = [f"{style}-{kind}" for style in STYLES for kind in REASONS]
    return {
        run: {
            "attempts": site.attempts(run),
            "incidents": site.incidents(run=run),
            "ettr": site.get(f"runs/{run}/ettr/"),
        }
        for run in runs
    }


@pytest.fixture(scope="module")
def day(site):
    day = Day()
    submit_all(site, day)
    strike(site, day)
    for name, job in day.jobs.items():
        if not name.endswith("outage"):
            site.await_end(job)
    for outage in day.lost.values():
        site.slurm.set_node(outage[0], "resume")
        outage.append(time.time())
    requeue_while_the_server_is_down(site, day)
    for job in day.jobs.values():
        site.await_end(job)
    deliver_what_is_left(site)
    day.records["own"] = read_record(site)
    site.sync()
    day.records["synced"] = read_record(site)
    return day


@pytest.fixture(params=["own", "synced"])
def record(day, request):
    return day.records[request.param]


@pytest.mark.parametrize("style", STYLES)
def test_each_attempt_has_the_right_reason(record, style):
    found = {kind: [a["reason"] for a in record[f"{style}-{kind}"]["attempts"]] for kind in REASONS}
    assert found == REASONS


@pytest.mark.parametrize("style", STYLES)
def test_each_fault_is_one_incident_on_the_right_node_and_is_closed(day, record, style):
    found = {
        kind: [(each["cause"], each["nodes"], each["status"]) for each in incidents]
        for kind in REASONS
        if (incidents := record[f"{style}-{kind}"]["incidents"])
    }
    assert found == {
        "crash": [("gpu_memory", day.nodes[f"{style}-crash"][-1:], "resolved")],
        "node": [("host", day.lost[f"{style}-node"][:1], "resolved")],
    }


def test_the_sync_adds_no_incident_or_run_and_gives_real_repair_times(site, day):
    assert len(site.incidents()) == 4
    assert len(site.get("runs/")["results"]) == len(STYLES) * len(REASONS)
    for run, (node, down_at, back_at) in day.lost.items():
        [incident] = day.records["synced"][run]["incidents"]
        assert seconds(incident["occurred_at"]) == pytest.approx(down_at, abs=5)
        assert seconds(incident["cleared_nodes"][node]) == pytest.approx(back_at, abs=3)


def test_a_second_sync_changes_nothing(site, day):
    assert "corrected: 0" in site.sync("--since=1d").stdout
    for run, now in read_record(site).items():
        before = day.records["synced"][run]
        assert (now["attempts"], now["incidents"]) == (before["attempts"], before["incidents"])


def test_attempts_have_their_gpus_and_their_time_in_the_queue(day, record):
    for run, facts in record.items():
        first = facts["attempts"][0]
        assert first["gpus"] == GPUS_PER_NODE * len(first["nodes"]), run
        submitted_at = day.submitted_at[run.removesuffix("-1").removesuffix("-2")]
        assert seconds(first["queued_at"]) == pytest.approx(submitted_at, abs=3), run
    # The second attempt of one job did not wait in the queue again.
    assert [record[f"{style}-crash"]["attempts"][1]["queued_at"] for style in STYLES] == [None] * 2


@pytest.mark.parametrize("style", STYLES)
def test_the_save_after_the_warning_is_registered(site, day, style):
    [start] = site.journal(f"{style}-warned")
    newest = site.get(f"checkpoints/?run={style}-warned")["results"][0]
    assert (start[-1]["event"], start[-1]["step"]) == ("saved", newest["step"])


def training_that_was_kept(starts, counts_saves):
    """Each start keeps what it did up to the save that the next one resumed from."""
    total = 0
    for start, following in pairwise([*starts, None]):
        kept = [e for e in start if following is None or e["step"] <= following[0]["step"]]
        total += kept[-1]["at"] - start[0]["at"]
        total -= sum(entry.get("seconds", 0) for entry in kept) if counts_saves else 0
    return total


@pytest.mark.parametrize("style", STYLES)
def test_the_ettr_is_within_one_point_of_the_jobs_own_clocks(site, day, record, style):
    productive = wall = booked = lost = 0
    for kind in REASONS:
        name, _, task = kind.partition("-")
        starts = site.journal(f"{style}-{name}", task)
        ettr = record[f"{style}-{kind}"]["ettr"]
        kept = training_that_was_kept(starts, counts_saves=style == "library")
        took = starts[-1][-1]["at"] - day.submitted_at[f"{style}-{name}"]
        print(kind, f"{kept:.1f} of {took:.1f} s", ettr["productive_seconds"], ettr["lost_seconds"])
        productive, wall = productive + kept, wall + took
        booked += ettr["productive_seconds"]
        lost += sum(ettr["lost_seconds"].values())
    print(f"By the jobs' clocks {productive / wall:.4f}; on record {booked / (booked + lost):.4f}")
    assert booked / (booked + lost) == pytest.approx(productive / wall, abs=0.01)
