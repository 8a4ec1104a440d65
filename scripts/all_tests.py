"""Every pass of the tests, arranged to keep the cores busy. `scripts/test --all` runs this."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IN_PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
NO_CACHE = ["-p", "no:cacheprovider"]
# Slurm's timeouts run on the clock, so its tests get five times the CPU share of the others.
NICENESS = 7


class Pass:
    """One run of pytest, which starts when the pass `after` has ended."""

    def __init__(self, name, arguments, *, after=None, niceness=NICENESS, env=None):
        self.name = name
        self.process = None
        self._arguments = [*arguments, "--durations=20"]
        self._after = after
        self._niceness = niceness
        self._env = {**os.environ, **(env or {})}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._shown = 0

    @property
    def ended(self):
        return self.process is not None and self.process.poll() is not None

    def start_if_due(self):
        if self.process or (self._after and not self._after.ended):
            return
        self.process = subprocess.Popen(
            ["nice", f"-n{self._niceness}", sys.executable, "-m", "pytest", *self._arguments],
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        # Linux may share the CPU between sessions first, and heed `nice` only within each.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/autogroup").write_text(str(self._niceness))

    def interrupt(self):
        if self.process and not self.ended:
            os.killpg(self.process.pid, signal.SIGINT)

    def show_more(self):
        if not self._shown and self._output():
            print(f"\n-- {self.name}", flush=True)
        self._shown += sys.stdout.buffer.write(self._output(self._shown))
        sys.stdout.flush()

    def failures(self):
        if self.process is None:
            return ["did not start"]
        if self.process.returncode == 0:
            return []
        summary = self._output().decode(errors="replace").partition("= short test summary info")[2]
        found = re.findall("^(?:FAILED|ERROR) .*", summary, re.MULTILINE)
        return found or [f"pytest ended with status {self.process.returncode}"]

    def _output(self, start=0):
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size - start, start)


def run(passes):
    """Show one pass after another, while later ones already run. Returns the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    unshown = list(passes)
    with contextlib.suppress(KeyboardInterrupt):
        while unshown:
            for each in passes:
                each.start_if_due()
            ended = unshown[0].ended
            unshown[0].show_more()
            if ended:
                del unshown[0]
            time.sleep(0.5)
    for each in unshown:
        each.interrupt()
    for each in unshown:
        if each.process:
            each.process.wait()
            each.show_more()

    failures = [f"{each.name}: {line[:200]}" for each in passes for line in each.failures()]
    print("\n== Failed" if failures else "\n== Every test passed", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    # The tests on Slurm and of the installation often wait, so SQLite's run beside them.
    slurm = Pass("Slurm", ["tests/slurm", *NO_CACHE], niceness=0)
    sqlite = Pass("SQLite", ["--ignore=tests/slurm", *IN_PARALLEL])
    installation = Pass(
        "Installation",
        ["tests/release", *NO_CACHE],
        after=slurm,
        env={"TRAINKEEP_TEST_RELEASE": "1"},
    )
    postgres = Pass("PostgreSQL", ["--postgres", *IN_PARALLEL, *NO_CACHE], after=installation)
    sys.exit(run([sqlite, slurm, installation, postgres]))
