"""Notices that the job is being stopped from outside, even while it waits inside a collective."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class StopWatcher:
    """Calls `on_stop` from a thread of its own at the first SIGTERM.

    Where SIGTERM would have killed the process, it still does, just after `on_stop`. Where the
    script or its framework handles the signal, that handler runs and decides.
    """

    def __init__(self, on_stop: Callable[[bool], None]) -> None:
        """`on_stop` is told whether the process is about to end."""
        self._on_stop = on_stop
        self._active = False
        # Whether the script handled a signal that Slurm may have sent before the time limit.
        self.was_warned = False
        self._handler = self._handle
        if threading.current_thread() is not threading.main_thread():
            return
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        # After an exception, Lightning puts back the handler of a session that has ended.
        earlier = getattr(self._previous, "__self__", None)
        if isinstance(earlier, StopWatcher) and not earlier._active:
            self._previous = earlier._previous
        if self._previous in (None, signal.SIG_IGN):
            return
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # Python's own handlers wait for the main thread, which may never come back.
        other = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._owns_wakeup = other == -1
        if not self._owns_wakeup:
            signal.set_wakeup_fd(other)
        signal.signal(signal.SIGTERM, self._handler)
        self._active = True
        # Loader workers and pools must die of SIGTERM as before, and must not report the job as
        # stopped.
        os.register_at_fork(after_in_child=self._uninstall)
        threading.Thread(target=self._watch, name="trainkeep-signals", daemon=True).start()

    def close(self) -> None:
        if self._active and threading.current_thread() is threading.main_thread():
            self._uninstall()
            os.close(self._writer)

    def _uninstall(self) -> None:
        if not self._active:
            return
        self._active = False
        if self._owns_wakeup:
            signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._active and not self._owns_wakeup:
            os.write(self._writer, bytes([number]))
        if callable(self._previous):
            self._previous(number, frame)
        elif not self._active and signal.getsignal(number) is self._handler:
            # A framework put this handler back after the session had ended.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _watch(self) -> None:
        while numbers := os.read(self._reader, 64):
            self.was_warned |= signal.SIGUSR1 in numbers or signal.SIGUSR2 in numbers
            if signal.SIGTERM in numbers:
                unhandled = signal.getsignal(signal.SIGTERM) is self._handler
                fatal = unhandled and not callable(self._previous)
                try:
                    self._on_stop(fatal)
                finally:
                    if fatal:
                        os._exit(128 + signal.SIGTERM)
        os.close(self._reader)
