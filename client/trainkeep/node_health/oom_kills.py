"""Tell the kernel's out-of-memory kills of this job's processes from those of others."""

import os
import re
from pathlib import Path

from trainkeep.node_health.fault import Fault

_KILL = re.compile(r"out of memory.*: Kill(?:ed)? process (\d+)\b[^(]*\((.{1,15}?)\)", re.I)
_PROC = Path("/proc")
_POLLS_REMEMBERED = 15


class OomKills:
    """Keeps a list of this process's descendants, since a victim is gone when its line is read."""

    seconds_between_polls = 2.0

    def __init__(self) -> None:
        self._strangers: set[int] = set()
        self._own = {os.getpid()}
        self._polls = 0
        # By id and name, since in a container the kernel's ids are not the ones seen here.
        self._last_seen: dict[tuple[int, str], int] = {}

    def poll(self) -> list[Fault]:
        self._polls += 1
        with os.scandir(_PROC) as entries:
            living = {int(entry.name) for entry in entries if entry.name.isdecimal()}
        self._strangers &= living
        self._own &= living
        described = {pid: _name_and_parent(pid) for pid in living - self._strangers}
        while born := {
            pid for pid, (_, parent) in described.items() if parent in self._own
        }.difference(self._own):
            self._own |= born
        self._strangers = living - self._own
        recent = self._polls - _POLLS_REMEMBERED
        self._last_seen = {key: poll for key, poll in self._last_seen.items() if poll > recent}
        self._last_seen.update({(pid, described[pid][0]): self._polls for pid in self._own})
        return []

    def find(self, lines: list[str]) -> list[Fault]:
        faults = []
        for line in lines:
            kill = _KILL.search(line)
            if kill and self._last_seen.pop((int(kill[1]), kill[2]), None):
                title = f"Process {kill[1]} ({kill[2]}) was killed for lack of host memory"
                # The job may do without that process. If it cannot, it ends by itself.
                faults.append(Fault("host_oom", title, line, is_fatal=False))
        return faults

    def close(self) -> None:
        """Nothing is held open."""


def _name_and_parent(pid: int) -> tuple[str, int]:
    try:
        start, _, rest = (_PROC / f"{pid}/stat").read_text(errors="replace").rpartition(")")
        return start.partition("(")[2], int(rest.split()[1])
    except (OSError, IndexError):
        return "", 0
