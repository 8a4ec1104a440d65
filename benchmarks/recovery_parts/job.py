"""One training job on the benchmark's Slurm: its folder, its place in the queue and its record."""

import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.recovery_parts import ways
from benchmarks.recovery_parts.journal import Journal, now
from benchmarks.recovery_parts.schedule import RANKS
from tests.support.paths import ROOT
from tests.support.server import clean_environment
from tests.support.waiting import wait_until

RUN = "recovery"


class Job:
    def __init__(self, slurm, home, script, env=None):
        self.slurm, self.home, self.script = slurm, home, script
        for name in ("checkpoints", "faults"):
            (home / name).mkdir(parents=True)
        self.env = {
            **(env or clean_environment()),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{ROOT / 'client'}",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.journal = Journal(home)
        self.end_at(10**9)
        self.id = None
        self._seen_queued = 0

    def submit(self):
        options = (f"--job-name={RUN}", "--output=output", "--open-mode=append")
        self.id = self.slurm.submit(self.script, *options, env=self.env, cwd=self.home)

    def cancel(self):
        steps = self.slurm.run(*ways.LIST_STEPS.split(), f"--jobs={self.id}", check=False).split()
        self.slurm.run("scancel", self.id, check=False)
        self.slurm.run("scancel", "--signal=KILL", *steps, check=False)
        wait_until(lambda: not self.slurm.is_queued(self.id))

    def is_queued(self):
        """Slurm is asked once a second at most."""
        if now() - self._seen_queued > 1:
            if not self.slurm.is_queued(self.id):
                return False
            self._seen_queued = now()
        return True

    def batch_node(self):
        return self.slurm.run("squeue", "--noheader", f"--jobs={self.id}", "--format=%B")

    def end_at(self, step):
        self.tell("last-step", str(step))

    def tell(self, name, text):
        """Write a file that the ranks read, all at once."""
        (self.home / "draft").write_text(text)
        (self.home / "draft").rename(self.home / name)

    def output(self):
        path = self.home / "output"
        return path.read_text(errors="replace") if path.exists() else ""

    def checkpoints(self):
        """Each with its step, oldest first."""
        paths = sorted(self.home.glob("checkpoints/step-*"), key=lambda path: path.stat().st_mtime)
        return [(int(path.name[5:13]), path) for path in paths]

    def delete_checkpoints_from(self, first):
        for step, path in self.checkpoints():
            if step >= first:
                shutil.rmtree(path)

    def digests(self):
        """Of each rank's final weights."""
        return list({e["rank"]: e["digest"] for e in self.journal.since(0, "finished")}.values())

    def await_end(self, timeout=300):
        """A rank now and then hangs as it exits, so once all have finished they get 30 s."""
        deadline, finished_at = now() + timeout, None
        while self.is_queued():
            if len(self.digests()) == RANKS:
                finished_at = finished_at or now()
                if now() > finished_at + 30:
                    self.cancel()
                    break
            if now() > deadline:
                raise TimeoutError(
                    f"The job did not end. Its output ends:\n{self.output()[-3000:]}"
                )
            self.journal.follow()
            time.sleep(0.05)
        self.journal.follow()


def uninterrupted_digest(slurm, home, steps):
    """Of the weights after these steps, in a job that has no faults and does not use trainkeep."""
    job = Job(slurm, home, ways.uninterrupted())
    job.end_at(steps)
    job.submit()
    job.await_end()
    assert len(set(job.digests())) == 1, job.output()
    return job.digests()[0]
