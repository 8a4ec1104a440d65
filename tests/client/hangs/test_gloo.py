import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from trainkeep.cli import main
from trainkeep.hangs import probe, processes
from trainkeep.hangs.dumps import read_whole
from trainkeep.hangs.progress import movement
from trainkeep.hangs.recorder import summarise
from trainkeep.hangs.sampling import take_sample
from trainkeep.hangs.skimming import shown_entry, skim
from trainkeep.hangs.verdict import name_culprits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_network")]

SCRIPT = Path(__file__).with_name("stuck_jobs.py")


def line_of(comment):
    lines = SCRIPT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if comment in line)


@contextlib.contextmanager
def running(arguments, directory):
    base = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "50"}
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={**base, **probe.environment(directory, base)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            yield command
        finally:
            kill(process.pid for process in processes.tree(command.pid))


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Job:
    """Each rank counts as a node of its own."""

    def __init__(self, probes, pids, folder):
        self.probes, self.pids, self.folder = probes, pids, folder

    def samples(self, timeout=60):
        return [
            take_sample(self.probes, pid, f"n{rank}", timeout) for rank, pid in enumerate(self.pids)
        ]

    def settled(self, waiting):
        def settled_samples():
            samples = self.samples()
            groups = name_culprits(samples).groups
            found = sorted(r for one in groups if "waiting in" in one.state for r in one.ranks)
            still = not movement(samples, self.samples()).collectives
            return samples if found == waiting and still else None

        return wait_until(settled_samples)

    def dump(self):
        for form in ("pickles", "json"):
            (self.folder / form).mkdir()
        (self.folder / "dump").touch()
        wait_until(lambda: len(list(self.folder.glob("dumped*"))) == 3)


@pytest.fixture(scope="module")
def forker(private_network, tmp_path_factory):
    probes = tmp_path_factory.mktemp("probes")
    with running([SCRIPT], probes) as command:
        yield command, probes


@pytest.fixture
def start(forker, tmp_path):
    command, probes = forker
    pids = []

    def start(scenario):
        print(json.dumps([scenario, str(tmp_path)]), file=command.stdin, flush=True)
        pids.extend(json.loads(command.stdout.readline()))
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 3)
        return Job(probes, pids, tmp_path)

    yield start
    kill(pids)


def report_at(place, samples):
    """The report, once it mentions `place`: a rank may still be on its way there."""
    return wait_until(lambda: place in (report := name_culprits(samples())).summary and report)


CULPRITS_LINE = f"stuck_jobs.py:{line_of('The culprit')} in load_batch"


def test_under_torchrun_only_the_ranks_are_sampled_and_the_late_one_is_named(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with running([*torchrun, SCRIPT, tmp_path], tmp_path / "probes") as agent:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)

        def samples():
            return [take_sample(tmp_path / "probes", agent.pid, "gpu7", 60)]

        report_at("all_reduce 2", samples)
        report = report_at(CULPRITS_LINE, samples)

        assert len(processes.tree(agent.pid)) >= 5  # The agent, two ranks and their workers.
        assert [rank["rank"] for rank in samples()[0]["ranks"]] == [0, 1]
        assert (report.ranks, report.nodes) == ([1], ["gpu7"])
        assert report.summary.startswith("Rank 1 on gpu7 did not arrive at all_reduce 2 of group 0")


@pytest.mark.parametrize(
    ("scenario", "waiting", "culprit"),
    [("late", [0, 2], 1), ("chain", [0, 1], 2), ("pipeline", [0], 2)],
)
def test_the_rank_at_the_end_of_the_waits_is_named(start, scenario, waiting, culprit):
    job = start(scenario)
    job.settled(waiting)
    wait_until(lambda: len(name_culprits(job.samples()).ranks) < 2)

    report = report_at(CULPRITS_LINE, job.samples)

    assert (report.ranks, report.nodes) == ([culprit], [f"n{culprit}"])


def test_ranks_that_wait_for_each_other_name_nobody(start):
    report = name_culprits(start("crossed").settled([0, 1, 2]))

    assert (report.ranks, report.nodes) == ([], [])
    assert "different orders" in report.summary


def test_a_rank_that_holds_the_interpreters_lock_still_shows_its_line(start):
    job = start("holding_the_lock")

    report = report_at(f":{line_of('Waits for itself')} in", lambda: job.samples(timeout=0.5))

    assert (report.ranks, report.nodes) == ([1], ["n1"])
    assert "did not answer" in report.summary


def test_a_healthy_job_moves_until_a_rank_is_frozen(start):
    job = start("healthy")
    first = job.samples()
    wait_until(lambda: movement(first, job.samples()).collectives)

    os.kill(job.pids[2], signal.SIGSTOP)
    wait_until(lambda: processes.tree(job.pids[2])[0].state == "T")
    wait_until(lambda: movement(job.samples(), job.samples()).collectives is False)
    report = name_culprits(job.samples())

    assert (report.ranks, report.nodes) == ([2], ["n2"])
    assert report.summary.startswith("Rank 2 on n2 is frozen")


def test_a_silent_node_is_named_when_the_others_wait_for_its_rank(start):
    first, _, last = start("late").settled([0, 2])

    report = name_culprits([first, last], silent_nodes=["n1"])

    assert (report.ranks, report.nodes) == ([1], ["n1"])


def diagnose(capsys, *arguments):
    assert main(["diagnose", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_diagnose_reads_the_dumps_that_torch_writes(start, capsys, tmp_path):
    job = start("chain")
    job.settled([0, 1])
    job.dump()

    for form in ("pickles", "json"):
        answer = json.loads(diagnose(capsys, "--json", tmp_path / form))
        assert (answer["cause"], answer["rank"], answer["node"]) == ("hang", 2, None)
        assert answer["hang"]["dumps_read"] == 3
        for path in (tmp_path / form).iterdir():
            quick, whole = skim(path.read_bytes()), read_whole(path.read_bytes())
            assert len(quick["entries"]) < len(whole["entries"]) == 50
            groups = [summarise([dump])["groups"] for dump in (quick, whole)]
            assert sorted(map(json.dumps, groups[0])) == sorted(map(json.dumps, groups[1]))
            frames = [shown_entry(dump["entries"]).get("frames", []) for dump in (quick, whole)]
            assert frames[0] == frames[1]
    text = diagnose(capsys, tmp_path / "pickles")
    assert "hang: Ranks wait for rank 2" in text
    assert f"stuck_jobs.py:{line_of('group=groups[1, 2]')} in chain" in text
