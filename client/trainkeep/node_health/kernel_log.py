"""Follow the kernel's log from its end: /dev/kmsg, or a plain file that grows."""

import contextlib
import math
import os
import re
import time
from pathlib import Path

from trainkeep.node_health.fault import Fault
from trainkeep.node_health.kernel_faults import KernelFaults
from trainkeep.node_health.oom_kills import OomKills

_READ_SIZE = 1 << 16
# A flood of messages must not cost the job a core. What is left waits for the next poll.
_MOST_BYTES_A_POLL = 1 << 20
_SECONDS_BEFORE_LOADING_RULES = 20  # A job that is starting needs the processors more.
_LONGEST_LINE = 1000
_RECORD_PRIORITY = re.compile(r"(\d{1,4}),\d+,\d+,[^;]*;")
_FIRST_USER_PRIORITY = 8


class KernelLog:
    seconds_between_polls = 0.25

    def __init__(self, path: Path, faults: KernelFaults, kills: OomKills) -> None:
        self._path = path
        self._faults = faults
        self._kills = kills
        self._unfinished_line = b""
        self._load_rules_at = time.monotonic() + _SECONDS_BEFORE_LOADING_RULES
        self._descriptor: int | None = None
        with contextlib.suppress(FileNotFoundError):  # A plain file may be made later.
            self._descriptor = self._open()
            with contextlib.suppress(OSError):  # A pipe has no end to seek.
                os.lseek(self._descriptor, 0, os.SEEK_END)

    def poll(self) -> list[Fault]:
        if self._descriptor is not None and time.monotonic() > self._load_rules_at:
            self._load_rules_at = math.inf
            self._faults.load_rules()
        data = self._read()
        if not data and self._reopen_if_rotated():
            data = self._read()
        *lines, rest = (self._unfinished_line + data).split(b"\n")
        self._unfinished_line = rest[-_READ_SIZE:]
        texts = [line[:_LONGEST_LINE].decode(errors="replace") for line in lines]
        texts = list(filter(_is_from_the_kernel, texts))
        return self._faults.find(texts) + self._kills.find(texts)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def _read(self) -> bytes:
        data = bytearray()
        while self._descriptor is not None and len(data) < _MOST_BYTES_A_POLL:
            try:
                piece = os.read(self._descriptor, _READ_SIZE)
            except BrokenPipeError:  # The kernel overwrote records before they were read.
                continue
            except BlockingIOError:
                break
            if not piece:
                break
            data += piece
        return bytes(data)

    def _reopen_if_rotated(self) -> bool:
        if not self._path.is_file():
            return False
        if self._descriptor is not None:
            named = self._path.stat()
            is_same = os.path.samestat(named, os.fstat(self._descriptor))
            if is_same and named.st_size >= os.lseek(self._descriptor, 0, os.SEEK_CUR):
                return False
        self.close()
        self._descriptor, self._unfinished_line = self._open(), b""
        return True


def _is_from_the_kernel(line: str) -> bool:
    """Programs may write to /dev/kmsg too. Indented lines hold a record's key-value pairs."""
    record = _RECORD_PRIORITY.match(line)
    if record:
        return int(record[1]) < _FIRST_USER_PRIORITY
    return bool(line) and not line.startswith((" SUBSYSTEM=", " DEVICE="))
