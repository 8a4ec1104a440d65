"""The signals that reach `trainkeep run`. It outlives them all, to say how its command ended."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from trainkeep.launcher import leftovers
from trainkeep.slurm.signals import FOR_THE_TRAINER, STOPS, WARNINGS


class Signals:
    """Passes them on to `child`. The first request to stop also calls `on_stop`, in a thread."""

    def __init__(self, on_stop: Callable[[], None]) -> None:
        self.received: set[int] = set()
        # What this process itself has sent, or will send once there is a child.
        self._sent: set[int] = set()
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._await_stop, args=[on_stop], daemon=True)

    def __enter__(self) -> "Signals":
        wanted = [each for each in FOR_THE_TRAINER if signal.getsignal(each) is not signal.SIG_IGN]
        self._earlier = {each: signal.signal(each, self._forward) for each in wanted}
        self._thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.settle()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def pass_on_to(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child
        for number in self.received | self._sent:
            child.send_signal(number)

    def send(self, number: int) -> None:
        self._sent.add(number)
        if self._child:
            self._child.send_signal(number)

    def end_child(self, started_by: str, grace: float) -> None:
        """SIGTERM now, and after `grace` SIGKILL, also to the processes that it has started."""

        def kill() -> None:
            self.send(signal.SIGKILL)
            leftovers.kill_all(started_by)

        self.send(signal.SIGTERM)
        timer = threading.Timer(grace, kill)
        timer.daemon = True
        timer.start()

    @property
    def was_told_to_stop(self) -> bool:
        return bool(self.received & STOPS)

    @property
    def was_warned(self) -> bool:
        return bool(self.received & WARNINGS)

    def sleep(self, seconds: float) -> None:
        """Wait, unless a request to stop comes."""
        self._stopping.wait(seconds)

    def settle(self) -> None:
        """Wait until `on_stop` has returned, if it was called. It is not called after this."""
        self._stopping.set()
        self._thread.join()

    def _forward(self, number: int, _: FrameType | None) -> None:
        is_first_stop = number in STOPS and not self.received & STOPS
        self.received.add(number)
        if is_first_stop:
            self._stopping.set()
        # A terminal sends Ctrl-C to the child itself, and a second one means "abort" to many.
        if self._child and not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):
            self._child.send_signal(number)

    def _await_stop(self, on_stop: Callable[[], None]) -> None:
        self._stopping.wait()
        if self.was_told_to_stop:
            on_stop()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
