"""Runs a command, relays its output and keeps the end of that output."""

import os
import selectors
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainkeep.launcher.signals import Signals
from trainkeep.slurm.signals import STOPS, WARNINGS

_LOG_TAIL_BYTES = 256 * 1024
_LONGEST_LINE_BYTES = 64 * 1024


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
        return bool(self.received & STOPS) or self.killed_by in self.received

    @property
    def was_warned(self) -> bool:
        return bool(self.received & WARNINGS)


def run_command(
    command: Sequence[str],
    environment: Mapping[str, str],
    signals: Signals,
    on_output: Callable[[bytes], None],
) -> Ending:
    try:
        # It stays in this process group, so whatever kills the group kills it too.
        child = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        message = f"trainkeep run: {command[0]}: {error.strerror}\n".encode()
        _write_all(2, message)
        return Ending(126, None, frozenset(), message)
    signals.pass_on_to(child)
    with child:
        tail = _relay(child, on_output)
    killed_by = -child.returncode if child.returncode < 0 else None
    status = 128 + killed_by if killed_by else child.returncode
    return Ending(status, killed_by, frozenset(signals.received), tail)


def _relay(child: "subprocess.Popen[bytes]", on_output: Callable[[bytes], None]) -> bytes:
    """Copy the child's output to ours until it has exited, and return the end of it.

    `on_output` gets whole lines, since a number that is cut in two reads as another.
    """
    assert child.stdout and child.stderr
    tail, unfinished = bytearray(), {1: b"", 2: b""}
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
                lines, unfinished[pipe.data] = _whole_lines(unfinished[pipe.data], chunk)
                on_output(lines)
                tail += chunk
                del tail[:-_LOG_TAIL_BYTES]
            # A process that it left behind may hold the pipes open for ever.
            if deadline is None and child.poll() is not None:
                deadline = time.monotonic() + 2
    if deadline is None:
        child.wait()
    return bytes(tail)


def _whole_lines(unfinished: bytes, chunk: bytes) -> tuple[bytes, bytes]:
    """The lines that are now whole, and the rest. A progress bar ends its line with a bracket."""
    text = unfinished + chunk
    if not chunk or text.rstrip(b" ").endswith(b"]") and b"\r" in text:
        return text, b""
    end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
    return text[:end], text[end:][:_LONGEST_LINE_BYTES]


def _write_all(descriptor: int, data: bytes) -> None:
    # A full log disk or a closed pipe is no reason to stop training.
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
