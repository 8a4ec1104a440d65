"""Put the probe of `site/sitecustomize.py` into a command's processes, and talk to it."""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainkeep.hangs import processes

# A real-time signal near the top of the range: trainers and schedulers use the named ones.
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 5
_SITE = str(Path(__file__).with_name("site"))
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)\n', re.MULTILINE)
_OWN_FILE = re.compile(r"(\d+)\.(?:ask|stack|answer|partial)")


def environment(directory: Path, base: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `base`, so that `take_sample` can ask the command's processes.

    `directory` must be on this node's own disk. It is made if it does not exist.
    """
    added = {}
    if not any(name in base for name in _BUFFER_SIZES):
        # Each version of torch reads one name or the other, and older ones record nothing unasked.
        added = dict.fromkeys(_BUFFER_SIZES, "2000")
    if sys.platform != "linux" or base.get("TRAINKEEP_PROBE") == "0":
        return added
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return added
    return {
        **added,
        "PYTHONPATH": os.pathsep.join(filter(None, (_SITE, base.get("PYTHONPATH")))),
        "TRAINKEEP_PROBE_DIR": str(directory.resolve()),
        "TRAINKEEP_PROBE_SIGNAL": str(_STACK_SIGNAL),
    }


def remove_leftovers(directory: Path, living: Collection[int]) -> None:
    """Remove the files of processes that were killed before they could."""
    with contextlib.suppress(OSError):
        for path in directory.iterdir():
            own = _OWN_FILE.fullmatch(path.name)
            if own and int(own[1]) not in living and not Path("/proc", own[1]).exists():
                path.unlink(missing_ok=True)


class Probe:
    """One request to the probe in one process."""

    def __init__(self, directory: Path, pid: int, request: str) -> None:
        self._stem = directory.resolve() / str(pid)
        self._pid = pid
        self._request = request
        self._stack_start: int | None = None

    def ask(self) -> bool:
        """Send the request. False if the process has no probe."""
        try:
            pipe = os.open(self._stem.with_suffix(".ask"), os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with contextlib.suppress(OSError):  # The pipe of a long-stopped process may be full.
            os.write(pipe, f"{self._request}\n".encode())
        os.close(pipe)
        return True

    def has_answered(self) -> bool:
        return self.about().get("request") == self._request

    def about(self) -> dict[str, Any]:
        """What the process last said about itself, to this request or to an earlier one."""
        try:
            with self._stem.with_suffix(".answer").open("rb") as answer:
                return json.loads(answer.readline())
        except (OSError, ValueError):
            return {}

    def recorder_dumps(self) -> list[bytes]:
        return self._read(".answer").split(b"\n")[1:]

    def thread_id(self) -> int | None:
        found = re.match(rb"\d+/task/(\d+)\n", self._read(".stack"))
        return int(found[1]) if found else None

    def signal_for_stack(self) -> None:
        """Ask in the way that needs no interpreter lock, unless that could harm the process."""
        stack_file = str(self._stem.with_suffix(".stack"))
        is_ready = stack_file in processes.open_files(self._pid).values()
        if self._stack_start is None and is_ready and processes.catches(self._pid, _STACK_SIGNAL):
            self._stack_start = len(self._read(".stack"))
            with contextlib.suppress(OSError):
                os.kill(self._pid, _STACK_SIGNAL)

    def signalled_stack(self) -> list[list[Any]]:
        if self._stack_start is None:
            return []
        text = self._read(".stack")[self._stack_start :].decode(errors="replace")
        latest = text.rpartition("most recent call first")[2]
        return [[file, int(line), function] for file, line, function in _FRAME.findall(latest)]

    def _read(self, suffix: str) -> bytes:
        try:
            return self._stem.with_suffix(suffix).read_bytes()
        except OSError:
            return b""
