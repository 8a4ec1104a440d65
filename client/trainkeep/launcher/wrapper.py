"""Runs a command as one attempt of a run.

Forwards signals to it, relays its output and keeps the end of that output.
"""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

_LOG_TAIL_BYTES = 256 * 1024
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FORWARDED = (*_STOPS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Ending:
    # As a shell reports it: 128 plus the signal's number for a death by signal.
    status: int
    killed_by: int | None
    # The signals that came from outside while it ran.
    received: frozenset[int]
    log_tail: bytes

    @property
    def was_told_to_stop(self) -> bool:
        """Slurm's warning before a time limit is often SIGUSR1."""
        return bool(self.received & set(_STOPS)) or self.killed_by in self.received


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> Ending:
    received: set[int] = set()
    child: subprocess.Popen[bytes] | None = None

    def forward(number: int, _: FrameType | None) -> None:
        received.add(number)
        # A terminal sends Ctrl-C to the child itself, and a second one means "abort" to many.
        if child and not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):
            child.send_signal(number)

    wanted = [each for each in _FORWARDED if signal.getsignal(each) is not signal.SIG_IGN]
    earlier = {each: signal.signal(each, forward) for each in wanted}
    try:
        # It stays in this process group, so whatever kills the group kills it too.
        child = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for number in tuple(received):
            child.send_signal(number)
        with child:
            tail = _relay(child)
    except OSError as error:
        message = f"trainkeep run: {command[0]}: {error.strerror}\n".encode()
        _write_all(2, message)
        return Ending(126, None, frozenset(), message)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    killed_by = -child.returncode if child.returncode < 0 else None
    status = 128 + killed_by if killed_by else child.returncode
    return Ending(status, killed_by, frozenset(received), tail)


def _relay(child: "subprocess.Popen[bytes]") -> bytes:
    """Copy the child's output to ours until it has exited, and return the end of it."""
    assert child.stdout and child.stderr
    tail = bytearray()
    with selectors.DefaultSelector() as pipes:
        pipes.register(child.stdout, selectors.EVENT_READ, 1)
        pipes.register(child.stderr, selectors.EVENT_READ, 2)
        deadline = None
        while pipes.get_map() and (deadline is None or time.monotonic() < deadline):
            for pipe, _ in pipes.select(0.2):
                chunk = os.read(pipe.fd, 1 << 16)
                if not chunk:
                    pipes.unregister(pipe.fileobj)
                _write_all(pipe.data, chunk)
                tail += chunk
                del tail[:-_LOG_TAIL_BYTES]
            # A process that it left behind may hold the pipes open for ever.
            if deadline is None and child.poll() is not None:
                deadline = time.monotonic() + 2
    if deadline is None:
        child.wait()
    return bytes(tail)


def _write_all(descriptor: int, data: bytes) -> None:
    # A full log disk or a closed pipe is no reason to stop training.
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
