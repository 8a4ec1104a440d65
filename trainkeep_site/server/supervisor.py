"""Keeping child processes alive, and ending them together."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import psutil

from trainkeep.errors import TrainkeepError

logger = logging.getLogger(__name__)

# -P: a folder named `workers` or `kb` in the current directory must not stand in for ours.
TRAINKEEP = (sys.executable, "-P", "-m", "trainkeep")

_PARENT_VARIABLE = "TRAINKEEP_SUPERVISOR_PID"
_STOP_GRACE = 10.0
_LONGEST_PAUSE = 10.0
_STEADY_AFTER = 10.0


class Child:
    """One `trainkeep` command, started again whenever it ends."""

    def __init__(self, *arguments: str, pass_fds: Sequence[int] = ()) -> None:
        self.name = arguments[0]
        self._command = [*TRAINKEEP, *arguments]
        self._pass_fds = pass_fds
        self._pause = 0.0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            pass_fds=self._pass_fds,
            env={**os.environ, _PARENT_VARIABLE: str(os.getpid())},
        )
        self._started_at = time.monotonic()
        self._restart_at = None

    def revive(self) -> None:
        now, status = time.monotonic(), self.process.poll()
        if status is not None and self._restart_at is None:
            # A process that fails by itself would fail again at once; one that was killed need not.
            failing = status >= 0 and now - self._started_at < _STEADY_AFTER
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause + 1) if failing else 0
            self._restart_at = now + self._pause
            logger.warning("%s ended with status %d; starting it again", self.name, status)
        if self._restart_at is not None and now >= self._restart_at:
            self._start()


class Supervisor:
    """Use as a context manager: on the way out, every child is ended."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self.stopping = False

    def __enter__(self) -> "Supervisor":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._ask_to_stop)
        return self

    def __exit__(self, *exception: object) -> None:
        descendants = psutil.Process().children(recursive=True)
        for child in self.children:
            child.process.terminate()
        deadline = time.monotonic() + _STOP_GRACE
        for child in self.children:
            try:
                child.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
        for stray in descendants:  # Such as the demo's trainer, or what a killed child started.
            with contextlib.suppress(psutil.Error):
                stray.kill()

    def _ask_to_stop(self, *details: object) -> None:
        self.stopping = True

    def require_alive(self) -> None:
        """Raise if a child has exited during start-up, since a restart would hit the same fault."""
        for child in self.children:
            if (child.process.poll() or 0) > 0 and not self.stopping:
                raise TrainkeepError(f"{child.name} could not start; its error is above")

    def watch(self) -> None:
        while not self.stopping:
            for child in self.children:
                child.revive()
            time.sleep(0.2)


def end_with_supervisor() -> None:
    """If a supervisor started this process and is then killed, do not outlive it."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)

    def watch() -> None:
        while os.getppid() == int(parent or 0):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if parent:
        threading.Thread(target=watch, daemon=True).start()
