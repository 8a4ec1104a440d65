"""The file in which the ranks say what they do. All times are seconds of the machine's uptime."""

import json
import os
import time
from pathlib import Path


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def started_at(pid):
    return int(_status(pid)[19]) / os.sysconf("SC_CLK_TCK")


def is_alive(pid):
    try:
        return _status(pid)[0] != "Z"
    except OSError:
        return False


def write(event, **facts):
    with Path("journal").open("a") as file:
        file.write(json.dumps({"event": event, "at": now(), "pid": os.getpid(), **facts}) + "\n")


class Journal:
    """Follows the file, and notes when each process in it ends."""

    def __init__(self, home):
        self.entries = []
        self.ranks = {}  # The `ready` entry of each rank's newest process.
        self.step = {"step": 0, "at": now(), "pid": None}  # The newest `step` entry.
        self._path, self._offset, self._alive = home / "journal", 0, set()
        self._path.touch()

    def follow(self):
        with self._path.open() as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith("\n")]
        self._offset += sum(map(len, lines))
        for entry in map(json.loads, lines):
            self.entries.append(entry)
            if entry["event"] == "process":
                self._alive |= {entry["pid"], entry["command"]}
            elif entry["event"] == "ready":
                self.ranks[entry["rank"]] = entry
            elif entry["event"] == "step":
                self.step = entry
        for pid in [pid for pid in self._alive if not is_alive(pid)]:
            self._alive.remove(pid)
            self.entries.append({"event": "ended", "at": now(), "pid": pid})

    def is_training(self):
        """Whether the newest processes all live, and have made a step."""
        pids = {entry["pid"] for entry in self.ranks.values()}
        return self.step["pid"] in pids and pids <= self._alive

    def since(self, moment, event):
        return [each for each in self.entries if each["at"] > moment and each["event"] == event]
